//! Frame codecs, and no more. Both ends of a connection use them.

#[cfg(feature = "server")]
pub mod amqp;
pub mod native;
pub mod nats;
