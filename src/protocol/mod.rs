//! Each protocol has a folder here, which owns its conversation: frames in, calls on a broker's `Handle` out.
//!
//! No protocol knows another's insides. The bytes of frames are left to `wire`, and a connection's life to `session`.

pub mod amqp;
mod conversation;
mod input;
mod jetstream;
mod native;
mod nats;

use std::fmt::{self, Display};
use std::rc::Rc;

pub use conversation::{Call, Close, Conversation, Endpoints, Peer, Scratch, Stop};
pub use input::Input;

use crate::broker::Broker;
use crate::connections::Encoder;
use crate::partition::QueueProtocol;
use crate::transport::tls::Tls;
use crate::transport::websocket::Route;
use crate::wire::native::CloseReason;

/// The error for a client that connects without TLS where the broker requires it.
pub const TLS_REQUIRED: &str =
    "this broker requires TLS; connect with corecast+tls://, tls:// for NATS, or amqps:// for AMQP";

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Protocol {
    Native,
    Nats,
    Amqp,
}

/// Starts conversations, and holds the state that a protocol shares among a shard's connections.
#[derive(Default)]
pub struct Protocols {
    exchanges: Rc<amqp::Exchanges>,
}

impl Protocols {
    /// Gives the protocol that declares named queues.
    pub fn for_queues(&self) -> Rc<dyn QueueProtocol> {
        self.exchanges.clone()
    }

    pub fn start(&self, protocol: Protocol) -> (Box<dyn Conversation>, Box<dyn Encoder>) {
        match protocol {
            Protocol::Native => (Box::<native::Native>::default(), Box::new(native::NativeEncoder)),
            Protocol::Nats => (Box::<nats::Nats>::default(), Box::<nats::NatsEncoder>::default()),
            Protocol::Amqp => amqp::start(self.exchanges.clone()),
        }
    }

    /// Returns the bytes that refuse a connection when the broker has too many.
    pub fn turn_away(
        &self,
        protocol: Protocol,
        broker: &Broker,
        endpoints: Endpoints,
        tls: Option<&Tls>,
        text: &str,
    ) -> Vec<u8> {
        let mut bytes =
            if protocol == Protocol::Nats { nats::info_without_room(broker, endpoints, tls) } else { Vec::new() };
        self.start(protocol).0.farewell(&Close::new(CloseReason::LIMIT, text), &mut bytes);
        bytes
    }
}

impl From<Route> for Protocol {
    fn from(route: Route) -> Self {
        match route {
            Route::Native => Self::Native,
            Route::Nats => Self::Nats,
            Route::Amqp => Self::Amqp,
        }
    }
}

impl Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Native => "native",
            Self::Nats => "nats",
            Self::Amqp => "amqp",
        })
    }
}
