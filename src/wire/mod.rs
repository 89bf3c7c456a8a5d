//! The frame codecs of each protocol, for both ends of a connection. They do no I/O, and leave acting on frames to the
//! sessions and the client.

#[cfg(feature = "server")]
pub mod amqp;
pub mod native;
pub mod nats;
