//! The stored state of a partition's streams: which messages each has, and how far its consumers have come.
//!
//! What a stream's settings allow, and who gets its messages, is left to `partition::streams`.

mod messages;
mod record;
mod state;

pub use messages::{Entry, Messages, Search};
pub use record::{Appended, Cursor, Delivered, Expiry, Head, StreamRecord};
pub use state::{StoredConsumer, StoredStream, StoredStreams};
