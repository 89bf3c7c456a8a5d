//! The stored state of a partition's streams: which messages each has, and how far its consumers have come.
//!
//! A stream's newer messages are in the log, and have an index in memory. Its older ones are *filed*: they are in the
//! stream's own files, whose indexes are read when they are needed. Reading and writing those is left to
//! `store::files`. What a stream's settings allow, and who gets its messages, is left to `partition::streams`.

mod entry;
mod file;
mod file_list;
mod keyed;
mod messages;
mod record;
mod schedules;
mod search;
mod state;
mod subjects;

pub use entry::Entry;
pub use file::{Content, Extent, FileId, Layout, Part, Row, Section, StreamFile, Summary, Unread};
pub use keyed::Keyed;
pub use messages::Messages;
pub use record::{Appended, Cursor, Delivered, Expiry, Head, StreamRecord};
pub use schedules::Schedules;
pub use search::Search;
pub use state::{CheckpointAt, StoredConsumer, StoredStream, StoredStreams};
pub use subjects::SubjectKey;
