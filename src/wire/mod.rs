//! Frame codecs, and no more. Both ends of a connection use them.

pub mod native;
pub mod nats;
