//! A conversation in the core NATS protocol.

mod encoder;
mod handshake;
mod publish;

use std::fmt::Display;

pub use encoder::NatsEncoder;
use encoder::refused_subscription;
pub use handshake::put_greeting_without_room;
use handshake::{Options, log_in};

use super::conversation::{Call, Close, Conversation, Endpoints, Halt, Peer};
use super::input::Stop;
use crate::connections::{SubscribeError, SubscribeOptions, Wait};
use crate::transport::tls::Tls;
use crate::wire::native::CloseReason;
use crate::wire::nats::subject::Invalid;
use crate::wire::nats::{Command, OK, PARSER_ERROR, PING, PONG, Parsed, Publish, put_error, subject};

#[derive(Default)]
pub struct Nats {
    options: Options,
    /// Set by the first command, since CONNECT is optional.
    peer: Option<Peer>,
    /// A SUB has yet to get its +OK, which must wait until the subscription is live.
    owes_ok: bool,
    /// It has published a request since it last flushed, so a "no responders" may be on its way.
    has_open_request: bool,
}

impl Conversation for Nats {
    fn greet(&self, call: &mut Call<'_>, endpoints: Endpoints, tls: Option<&Tls>) {
        handshake::greet(call, endpoints, tls);
    }

    #[inline(always)]
    fn step(&mut self, call: &mut Call<'_>, bytes: &[u8]) -> Result<usize, Stop<Halt>> {
        match Publish::bare(bytes, call.broker.limits().max_payload) {
            Some((publish, size)) if self.peer.is_some() && !self.owes_ok && !call.broker.is_busy() => {
                self.publish(call, &publish).map(|()| size)
            }
            _ => self.act_on_command(call, bytes),
        }
    }

    fn peer(&self) -> Option<&Peer> {
        self.peer.as_ref()
    }

    fn heartbeat(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(PING);
    }

    fn farewell(&self, close: &Close, out: &mut Vec<u8>) {
        match close.reason {
            CloseReason::HANDSHAKE_TIMEOUT | CloseReason::HEARTBEAT_TIMEOUT => put_error("Stale Connection", out),
            CloseReason::LIMIT => put_error("maximum connections exceeded", out),
            CloseReason::TLS_REQUIRED => put_error("Secure Connection - TLS Required", out),
            CloseReason::LOGIN_REFUSED => put_error("Authorization Violation", out),
            // A protocol error has had its -ERR. The other reasons get none, because nats.go and nats-py never
            // reconnect after an -ERR that they do not know, and "Slow Consumer" is one of those.
            _ => {}
        }
    }
}

impl Nats {
    /// Apart from [`Conversation::step`], to keep the loop over a feed's commands small.
    #[inline(never)]
    fn act_on_command(&mut self, call: &mut Call<'_>, bytes: &[u8]) -> Result<usize, Stop<Halt>> {
        if self.owes_ok {
            call.broker.flush()?;
            self.owes_ok = false;
            self.confirm(call);
        }
        let (command, size) = match Command::parse(bytes, call.broker.limits().max_payload) {
            Ok(Parsed::Whole(command, size)) => (command, size),
            Ok(Parsed::Need(need)) => return Err(Stop::Need(need)),
            Err(violation) => return Err(self.fail(call, violation.nats_text(), violation)),
        };
        if call.broker.is_busy() {
            return Err(Stop::Halt(Halt::Yield));
        }
        if self.peer.is_none() && !matches!(command, Command::Connect(_)) {
            log_in(call, "", "")?;
            self.peer = Some(Peer::new(None, call.broker.limits().heartbeat));
        }
        match command {
            Command::Publish(publish) => self.publish(call, &publish)?,
            Command::Subscribe { subject, group, sid } => {
                // The connection's own messages may yet bring a subscription with this sid to its maximum.
                self.catch_up(call, call.broker.is_subscribed(sid))?;
                self.subscribe(call, subject, group, sid)?;
            }
            Command::Unsubscribe { sid, max } => {
                // The connection's own earlier messages are due to the subscription, whatever the maximum.
                self.catch_up(call, max > 0)?;
                call.broker.admit_unsubscribe(sid)?;
                call.broker.unsubscribe_after(sid, max);
                self.confirm(call);
            }
            Command::Ping => {
                self.catch_up(call, true)?;
                call.reply(|out| out.extend_from_slice(PONG));
            }
            Command::Connect(json) => self.connect(call, json)?,
            Command::Remark => call.broker.count_input(size),
        }
        Ok(size)
    }

    /// nats-server has finished each command before it reads the next. This flushes where a client could tell otherwise.
    fn catch_up(&mut self, call: &mut Call<'_>, is_needed: bool) -> Result<(), Wait> {
        if is_needed || self.has_open_request {
            call.broker.flush()?;
            self.has_open_request = false;
        }
        Ok(())
    }

    fn subscribe(&mut self, call: &mut Call<'_>, subject: &[u8], group: Option<&[u8]>, sid: &[u8]) -> Result<(), Wait> {
        let group = group.map(String::from_utf8_lossy);
        let refusal =
            |why: &dyn Display| refused_subscription(&String::from_utf8_lossy(subject), group.as_deref(), why);
        let filter = subject::filter(subject).map_err(|invalid| match invalid {
            Invalid::Subject(error) => refuse(call, "Invalid Subject", error),
            error => call.reply(|out| put_error(refusal(&error), out)),
        });
        let Ok(filter) = filter else { return Ok(()) };
        call.broker.admit_subscription(&filter)?;
        let options =
            SubscribeOptions { group: group.as_deref(), echo: self.options.echo, ..SubscribeOptions::new(filter) };
        match call.broker.subscribe(sid, options) {
            // nats-server, too, keeps the first subscription and says nothing.
            Ok(()) | Err(SubscribeError::LabelInUse) => self.owes_ok = self.options.verbose,
            // nats.go knows the start, and the other clients find the permissions violation behind it.
            Err(error @ SubscribeError::TooMany(_)) => refuse(call, "maximum subscriptions exceeded", refusal(&error)),
            Err(error) => call.reply(|out| put_error(refusal(&error), out)),
        }
        Ok(())
    }

    /// Ends the connection. The client gets nats-server's exact text, and the log gets the cause.
    #[cold]
    fn fail(&self, call: &mut Call<'_>, nats_text: &str, why: impl Display) -> Stop<Halt> {
        // A client that is connected would never come back after this -ERR, as it does after nats-server's bare close.
        if nats_text != PARSER_ERROR || self.peer.is_none() {
            call.reply(|out| put_error(nats_text, out));
        }
        Close::new(CloseReason::PROTOCOL_ERROR, why).into()
    }

    #[inline]
    fn confirm(&self, call: &mut Call<'_>) {
        if self.options.verbose {
            call.reply(|out| out.extend_from_slice(OK));
        }
    }
}

/// Refuses one command. Clients match on `start`, and people read the rest.
#[cold]
fn refuse(call: &mut Call<'_>, start: &str, why: impl Display) {
    call.reply(|out| put_error(format_args!("{start}: {why}"), out));
}
