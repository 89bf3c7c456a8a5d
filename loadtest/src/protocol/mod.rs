//! Encodes and decodes the wire protocols, as far as the load generator needs them. All I/O is left to `net`.

mod amqp;
mod bare;
mod jetstream;
mod keeping;
mod native;
mod native_keeping;
mod native_last_values;
mod native_lossy;
mod nats;
mod requesting;

use std::time::Duration;

pub use amqp::Amqp;
use anyhow::Result;
pub use bare::Bare;
use corecast::message::ConnectionId;
pub use keeping::{Backlog, Event, Keeping, Kind, Placement, QueueType, Request};
pub use native::Native;
pub use native_last_values::Joining;
pub use native_lossy::Lossy;
pub use nats::Nats;
pub use requesting::Requesting;

use crate::login::Login;

/// A client's half of a protocol. Scenarios are generic over it, so no message costs a dynamic call.
///
/// The encoders append to `out`. The decoders take one frame off the front of `input`, or leave it as it is.
pub trait Protocol {
    /// Whether messages may be lost, so long as [`Notice::Lost`] counts them.
    const IS_LOSSY: bool = false;

    /// What stands in for the greeting of a server that says nothing of its own, and so answers no flush either.
    fn silent_greeting() -> Option<Greeting> {
        None
    }

    /// The first bytes of a connection.
    fn hello(login: &Login, out: &mut Vec<u8>);

    /// Writes the first bytes of a connection that will use [`Self::publish_latest`].
    fn hello_for_latest(login: &Login, out: &mut Vec<u8>) {
        Self::hello(login, out);
    }

    /// The steps that follow a hello, in a protocol that has to wait for the server between them. The greeting lets
    /// the first go, and a [`Notice::Proceed`] each of the others.
    fn handshake(_: &Login) -> Vec<Vec<u8>> {
        Vec::new()
    }

    /// Subscribes to `pattern`, in which `*` is one word and all else is literal.
    fn subscribe(id: u32, pattern: &str, out: &mut Vec<u8>);

    fn unsubscribe(id: u32, out: &mut Vec<u8>);

    /// Asks for [`Notice::Flushed`] once everything sent before has taken effect.
    fn flush(out: &mut Vec<u8>);

    /// Shows the server that the client is alive, when asked or when the [`Greeting`] says that it is time.
    fn heartbeat(out: &mut Vec<u8>);

    /// A frame that publishes `size` zeros.
    fn publish(subject: &str, size: usize) -> Template;

    /// Returns a publishing frame for subscribers with wildcards, which some protocols reach in another way.
    fn publish_to_wildcards(subject: &str, size: usize) -> Template {
        Self::publish(subject, size)
    }

    /// Returns a frame for a message that replaces a waiting one of its subject, on a server that can do that.
    fn publish_latest(subject: &str, size: usize) -> Template {
        Self::publish_to_wildcards(subject, size)
    }

    /// The payload of the next frame, if that is a whole and well-formed message. This is the hot path.
    fn take_message<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]>;

    /// The next frame, where [`Self::take_message`] found no message; `None` if more bytes are needed.
    ///
    /// Whatever spoils a measurement is an error: a refusal, a report of loss, or bytes that are not a frame.
    fn take_notice(input: &mut &[u8]) -> Result<Option<Notice>>;
}

/// A publishing frame, whose payload and subject may be overwritten by others of the same length.
pub struct Template {
    pub frame: Vec<u8>,
    pub subject_at: usize,
    pub payload_at: usize,
}

/// A frame from the server that is not a message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    Greeting(Greeting),
    /// The server is ready for the next step of the handshake.
    Proceed,
    Flushed,
    /// This many lossy messages, from the connection or for it, have not arrived.
    Lost(u64),
    /// The server wants a heartbeat now.
    Ping,
    /// Nothing needs doing.
    Other,
}

/// The errors that a slow subscriber has to expect. They spoil a measurement on any other connection.
#[derive(Debug, thiserror::Error)]
pub enum SlowConsumerError {
    #[error("the server dropped {0} messages from a full outbox; lower --window or enlarge its outboxes")]
    Missed(u64),
    #[error("{0}")]
    Closed(String),
}

/// What a server tells a new connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Greeting {
    pub product: String,
    pub max_payload: usize,
    /// How often the server expects a heartbeat that it has not asked for.
    pub heartbeat: Option<Duration>,
    pub connection: Option<ConnectionId>,
}
