//! The protocols that a connection may speak.

use std::fmt::{self, Display};

use super::conversation::{Close, Conversation};
use super::{Endpoints, Sessions, amqp, native, nats};
use crate::wire::native::CloseReason;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Native,
    Nats,
    Amqp,
}

impl Protocol {
    /// All that is said to a connection for which there is no room.
    pub fn turn_away(self, sessions: &Sessions, endpoints: Endpoints, text: &str) -> Vec<u8> {
        let (close, mut bytes) = (Close::new(CloseReason::LIMIT, text), Vec::new());
        match self {
            Self::Native => native::Native::default().farewell(&close, &mut bytes),
            Self::Nats => {
                nats::put_greeting_without_room(&sessions.broker, endpoints, sessions.tls.as_ref(), &mut bytes);
                nats::Nats::default().farewell(&close, &mut bytes);
            }
            Self::Amqp => amqp::Amqp::default().farewell(&close, &mut bytes),
        }
        bytes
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
