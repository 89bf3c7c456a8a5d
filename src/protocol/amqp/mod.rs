//! Serves AMQP 0-9-1 as RabbitMQ does. This file owns the connection: its frames, its channels and its errors.
//!
//! A method that waits for the broker leaves its frame unread, and is looked at again with the reply. Every method but
//! a publish or an acknowledgement first waits until all before it has taken effect, so a channel keeps its order.

mod acknowledge;
mod authorize;
mod binding;
pub mod bridge;
mod call;
mod channel;
mod confirms;
mod consume;
mod death;
mod dispatch;
mod due;
mod encoder;
pub mod equivalence;
mod exchange;
mod exchanges;
mod fault;
mod handshake;
mod hashing;
mod outbound;
mod publish;
mod queue;
mod release;
mod rights;
mod routes;
mod scheduling;
mod shared;
mod transaction;
mod unacked;
mod uncommitted;

use std::rc::Rc;

use call::ChannelCall;
use channel::{Channel, State};
use confirms::Confirms;
pub use death::origin;
use encoder::AmqpEncoder;
pub use exchanges::Exchanges;
use fault::{Exception, Fault, Outcome, fault};
use foldhash::HashMap;
use handshake::{Handshake, Stage};
use outbound::{Outbound, OutboundChannel};
use shared::{Progress, Shared};
use tracing::warn;

use super::conversation::{Call, Close, Conversation, Peer, Stop};
use crate::connections::Encoder;
use crate::wire::amqp::methods::{ChannelOpenOk, CloseOk, UpdateSecretOk};
use crate::wire::amqp::{BASIC, Code, Frame, FrameError, HEARTBEAT, METHOD, Method, MethodError};
use crate::wire::native::CloseReason;

/// The class and number of basic.publish. An error in a message's frames is reported against that method.
const PUBLISH: (u16, u16) = (BASIC, 40);
/// The largest frame before the two sides have agreed.
const FIRST_FRAME_MAX: usize = 16 * 1024;

#[derive(Default)]
struct Amqp {
    handshake: Handshake,
    shared: Shared,
    channels: HashMap<u16, Channel>,
    /// The bytes that the channels hold in unfinished messages and transactions.
    held: usize,
    /// An error that closes a channel once all that came before it has taken effect.
    exception: Option<(u16, Exception)>,
    /// A method has been begun, and its frame is still unread. No channel is closed under it.
    is_in_method: bool,
}

pub fn start(exchanges: Rc<Exchanges>) -> (Box<dyn Conversation>, Box<dyn Encoder>) {
    let shared = Shared { exchanges, ..Shared::default() };
    shared.outbound.borrow_mut().frame_max = FIRST_FRAME_MAX;
    let encoder = AmqpEncoder(shared.outbound.clone());
    (Box::new(Amqp { shared, ..Amqp::default() }), Box::new(encoder))
}

impl Conversation for Amqp {
    #[inline]
    fn step(&mut self, call: &mut Call<'_>, bytes: &[u8]) -> Result<usize, Stop> {
        if matches!(self.handshake.stage, Stage::Preface) {
            return self.handshake.read_preface(call, bytes);
        }
        if self.exception.is_some() || !self.shared.outbound.borrow().timed_out.is_empty() {
            self.attend(call)?;
        }
        let frame_max = self.shared.outbound.borrow().frame_max;
        let frame = match Frame::parse(bytes, frame_max) {
            Ok(frame) => frame,
            Err(FrameError::Need(need)) => return Err(Stop::Need(need)),
            Err(error) => return Err(self.fail(call, Exception::new(Code::FrameError, error))),
        };
        call.yield_if_busy()?;
        let (mut id, mut rest) = ((0, 0), &bytes[frame.size()..]);
        let outcome = self.on_frame(call, frame, &mut id, &mut rest);
        self.is_in_method = matches!(outcome, Err(Fault::Again | Fault::Stop(_))) && frame.kind == METHOD;
        match outcome {
            Ok(()) => {}
            Err(Fault::Again) => return Ok(0),
            Err(Fault::Stop(stop)) => return Err(*stop),
            Err(Fault::Error(exception)) if exception.code.is_soft() && frame.channel > 0 => {
                self.exception = Some((frame.channel, Exception { id, ..*exception }));
            }
            Err(Fault::Error(exception)) => return Err(self.fail(call, Exception { id, ..*exception })),
        }
        self.shared.progress = Progress::Fresh;
        Ok(bytes.len() - rest.len())
    }

    /// Closes the channel that has an error, and then those where a delivery has timed out.
    #[cold]
    fn attend(&mut self, call: &mut Call<'_>) -> Result<(), Stop> {
        self.close_channel(call)?;
        while !self.is_in_method {
            let Some((number, queue)) = self.shared.outbound.borrow_mut().timed_out.pop_first() else { break };
            let timeout = call.broker.catalog().policies().queues.config_of(&queue).rules.ack_timeout;
            let text = format!(
                "delivery acknowledgement on channel {number} timed out. Timeout value used: {} ms. This timeout value \
                 can be configured, see consumers doc guide to learn more",
                timeout.unwrap_or_default().as_millis()
            );
            self.exception = Some((number, Exception::new(Code::PreconditionFailed, text)));
            self.close_channel(call)?;
        }
        Ok(())
    }

    fn peer(&self) -> Option<&Peer> {
        if let Stage::Open(peer) = &self.handshake.stage { Some(peer) } else { None }
    }

    fn held_bytes(&self) -> usize {
        self.held + self.shared.outbound.borrow().unconfirmed * Confirms::BYTES_EACH
    }

    fn may_be_blocked(&self) -> bool {
        true
    }

    fn heartbeat(&self, out: &mut Vec<u8>) {
        Frame::put(HEARTBEAT, 0, out, |_| {});
    }

    fn farewell(&self, close: &Close, out: &mut Vec<u8>) {
        let code = match close.reason {
            CloseReason::SHUTDOWN | CloseReason::UNAVAILABLE | CloseReason::LOGIN_REFUSED | CloseReason::KICKED => {
                Code::ConnectionForced
            }
            CloseReason::TLS_REQUIRED => Code::AccessRefused,
            CloseReason::SLOW_CONSUMER => Code::ResourceError,
            CloseReason::LIMIT => Code::NotAllowed,
            // After a protocol error connection.close has been sent already, and a silent client would not read it.
            _ => return,
        };
        Exception::new(code, &close.text).put_close(0, out);
    }

    fn answer_to_farewell(&self) -> Option<&'static [u8]> {
        const CLOSE_OK: &[u8] = b"\x01\0\0\0\0\0\x04\0\x0a\0\x33\xce";
        (!matches!(self.handshake.stage, Stage::Preface)).then_some(CLOSE_OK)
    }
}

impl Amqp {
    /// Sets `id` to the method that an error would be about. It may take further frames from `rest`.
    #[inline]
    fn on_frame(&mut self, call: &mut Call<'_>, frame: Frame<'_>, id: &mut (u16, u16), rest: &mut &[u8]) -> Outcome {
        let method = (frame.kind == METHOD).then(|| Method::decode(frame.payload).map_err(unreadable)).transpose()?;
        let Some(channel) = self.channels.get_mut(&frame.channel).filter(|_| frame.kind != HEARTBEAT) else {
            call.broker.count_input(frame.size());
            *id = method.as_ref().map_or((0, 0), Method::id);
            return match (method, frame.channel) {
                (None, 0) if frame.kind == HEARTBEAT => Ok(()),
                (Some(method), 0) => self.on_connection_method(call, method),
                (Some(method), number) if self.peer().is_some() => self.open_channel(call, number, method),
                (_, number) => Err(fault!(UnexpectedFrame, "type {} on channel {number} is out of turn", frame.kind)),
            };
        };
        let before = channel.held_bytes();
        *id = method.as_ref().filter(|_| channel.content.is_none()).map_or(PUBLISH, Method::id);
        let result =
            dispatch::on_frame(&mut ChannelCall { call, shared: &mut self.shared, channel }, frame, method, rest);
        self.held = self.held + channel.held_bytes() - before;
        if channel.state == State::Closed {
            self.channels.remove(&frame.channel);
        }
        result
    }

    fn on_connection_method(&mut self, call: &mut Call<'_>, method: Method<'_>) -> Outcome {
        match method {
            Method::Close(_) => {
                call.broker.take_response()?;
                call.broker.flush()?;
                // The order is fixed, so that the simulator can repeat a run.
                let mut channels = Vec::from_iter(self.channels.values_mut());
                channels.sort_unstable_by_key(|channel| channel.number);
                release::release(call, &self.shared, &mut channels)?;
                call.broker.flush()?;
                if call.broker.release_queues() {
                    return Err(Fault::Again);
                }
                self.shared.outbound.borrow_mut().wants_blocked = false;
                call.reply(|out| CloseOk {}.put(0, out));
                Err(Stop::Done.into())
            }
            _ if self.peer().is_none() => self.handshake.on_method(call, &mut self.shared, method),
            // Passwords do not expire, so a new secret needs no check.
            Method::UpdateSecret(_) => {
                call.reply(|out| UpdateSecretOk {}.put(0, out));
                Ok(())
            }
            _ => Err(fault!(ChannelError, "unexpected method in connection state running")),
        }
    }

    fn open_channel(&mut self, call: &mut Call<'_>, number: u16, method: Method<'_>) -> Outcome {
        let (count, max) = (self.channels.len(), self.handshake.channel_max);
        match method {
            Method::ChannelOpen(_) if count >= max.into() => Err(fault!(
                NotAllowed,
                "number of channels opened ({count}) has reached the negotiated channel_max ({max})"
            )),
            Method::ChannelOpen(_) => {
                self.channels.insert(number, Channel { number, ..Channel::default() });
                self.shared.outbound.borrow_mut().channels.insert(number, OutboundChannel::default());
                call.reply(|out| ChannelOpenOk::default().put(number, out));
                Ok(())
            }
            // Both sides closed the channel at once, and this answers the broker's close.
            Method::ChannelCloseOk(_) => Ok(()),
            _ => Err(fault!(ChannelError, "expected 'channel.open'")),
        }
    }

    #[cold]
    fn close_channel(&mut self, call: &mut Call<'_>) -> Result<(), Stop> {
        let Some((number, exception)) = &self.exception else { return Ok(()) };
        call.broker.flush()?;
        if let Some(channel) = self.channels.get_mut(number) {
            let held = channel.held_bytes();
            release::release(call, &self.shared, &mut [channel])?;
            self.held -= held;
            let (id, text) = (call.broker.connection_id(), exception.text.escape_debug());
            warn!(%id, channel = number, "closing a channel: {text}");
            call.reply(|out| exception.put_close(*number, out));
        }
        self.exception = None;
        Ok(())
    }

    #[cold]
    fn fail(&mut self, call: &mut Call<'_>, exception: Exception) -> Stop {
        // The encoder writes nothing more once every channel is forgotten.
        self.shared.outbound.replace(Outbound::default());
        call.reply(|out| exception.put_close(0, out));
        let reason = if exception.code == Code::ConnectionForced {
            CloseReason::UNAVAILABLE
        } else {
            CloseReason::PROTOCOL_ERROR
        };
        Close::new(reason, exception.text.escape_debug()).into()
    }
}

#[cold]
fn unreadable(error: MethodError) -> Fault {
    match error {
        MethodError::Unknown(..) => fault!(CommandInvalid, "{error}"),
        _ => fault!(FrameError, "cannot decode: {error}"),
    }
}
