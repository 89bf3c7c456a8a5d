//! Owns a connection's state in the core NATS protocol, and turns each command into calls on the broker. The commands'
//! bytes are left to `wire::nats`.

mod encoder;
mod errors;
mod handshake;
mod publish;

use std::fmt::Display;

use super::conversation::{Call, Close, Conversation, Endpoints, Peer, Stop};
use crate::connections::{SubscribeError, SubscribeOptions, Wait};
use crate::protocol::jetstream::JetStream;
use crate::transport::tls::Tls;
use crate::wire::native::CloseReason;
use crate::wire::nats::subject::Invalid;
use crate::wire::nats::{Command, OK, PING, PONG, Parsed, Publish, put_error, subject};
pub use encoder::NatsEncoder;
use encoder::refused_subscription;
use errors::{fail, refuse_subject};
pub use handshake::info_without_room;
use handshake::{Connect, Options};
use publish::publish;

#[derive(Default)]
pub struct Nats {
    options: Options,
    /// The first command of any kind sets it, since CONNECT is optional.
    peer: Option<Peer>,
    /// A SUB has yet to get its +OK, which must wait until the subscription is live.
    owes_ok: bool,
    /// The client has published a request since it last flushed, so a "no responders" may be on its way.
    has_open_request: bool,
    jetstream: JetStream,
}

impl Conversation for Nats {
    fn greet(&self, call: &mut Call<'_>, endpoints: Endpoints, tls: Option<&Tls>) {
        let broker = &call.broker;
        let info = handshake::info(broker, broker.connection_id(), broker.wants_password(call.from), endpoints, tls);
        call.reply(|out| out.extend(info));
    }

    #[inline(always)]
    fn step(&mut self, call: &mut Call<'_>, bytes: &[u8]) -> Result<usize, Stop> {
        match Publish::bare(bytes, call.broker.limits().max_payload) {
            Some((command, size)) if self.peer.is_some() && !self.owes_ok && !call.broker.is_busy() => {
                publish(call, &self.options, &command, &mut self.has_open_request, &mut self.jetstream).map(|()| size)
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
            CloseReason::UNAVAILABLE if self.peer.is_none() => put_error(format!("unavailable: {}", close.text), out),
            // A protocol error has had its -ERR. The other reasons get none, because nats.go and nats-py never
            // reconnect after an -ERR that they do not know, and "Slow Consumer" is one of those.
            _ => {}
        }
    }
}

impl Nats {
    /// Acts on any command but a plain PUB. It is kept out of [`Conversation::step`] so that the hot loop stays small.
    #[inline(never)]
    fn act_on_command(&mut self, call: &mut Call<'_>, bytes: &[u8]) -> Result<usize, Stop> {
        if self.owes_ok {
            call.broker.flush()?;
            self.owes_ok = false;
            self.confirm(call);
        }
        let (command, size) = match Command::parse(bytes, call.broker.limits().max_payload) {
            Ok(Parsed::Whole(command, size)) => (command, size),
            Ok(Parsed::Need(need)) => return Err(Stop::Need(need)),
            Err(violation) => return Err(fail(call, self.peer.is_some(), violation.nats_text(), violation)),
        };
        call.yield_if_busy()?;
        if self.peer.is_none() && !matches!(command, Command::Connect(_)) {
            call.log_in(b"", b"")?.map_err(Close::from)?;
            self.peer = Some(Peer::new(None, call.broker.limits().heartbeat));
        }
        match command {
            Command::Publish(command) => {
                publish(call, &self.options, &command, &mut self.has_open_request, &mut self.jetstream)?
            }
            Command::Subscribe { subject, group, sid } => {
                // The connection's own messages may yet bring a subscription with this sid to its maximum.
                self.catch_up(call, call.broker.is_subscribed(sid))?;
                self.subscribe(call, subject, group, sid)?;
            }
            Command::Unsubscribe { sid, max } => {
                // The connection's own earlier messages must reach the subscription before a maximum can end it.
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

    fn connect(&mut self, call: &mut Call<'_>, json: &[u8]) -> Result<(), Stop> {
        call.broker.count_input(json.len());
        let Connect { options, name, user, password } = handshake::read_connect(json, self.options)
            .map_err(|(nats_text, why)| fail(call, self.peer.is_some(), nats_text, why))?;
        // A second CONNECT cannot change the connection's user.
        if self.peer.is_none() {
            call.log_in(user.as_bytes(), password.as_bytes())?.map_err(Close::from)?;
        }
        call.broker.set_encoder(Box::new(NatsEncoder::new(options)));
        (self.options, self.peer) = (options, Some(Peer::new(name.as_deref(), call.broker.limits().heartbeat)));
        self.confirm(call);
        Ok(())
    }

    /// Flushes if that `is_needed` or a request is open. nats-server finishes each command before it reads the next,
    /// and in these cases a client could notice if the broker did not.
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
            Invalid::Subject(error) => refuse_subject(call, "Invalid Subject", error),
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
            Err(error @ SubscribeError::TooMany(_)) => {
                call.reply(|out| put_error(format_args!("maximum subscriptions exceeded: {}", refusal(&error)), out))
            }
            Err(error) => call.reply(|out| put_error(refusal(&error), out)),
        }
        Ok(())
    }

    #[inline]
    fn confirm(&self, call: &mut Call<'_>) {
        if self.options.verbose {
            call.reply(|out| out.extend_from_slice(OK));
        }
    }
}
