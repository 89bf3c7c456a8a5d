//! Streams and their consumers as they are defined, and what can be asked of them. Their messages are left to
//! `partition`.

mod check;
mod config;
mod consumer;
mod consumer_check;
mod error;
mod filter;
mod index;
mod json;
mod plan;
mod relations;
mod request;
mod rights;
mod transform;
mod values;

pub use check::is_valid_name;
pub use config::{
    Compression, ConsumerLimits, Discard, PersistMode, Republish, Retention, Source, StorageKind, Stream, StreamConfig,
    StreamId,
};
pub use consumer::{AckPolicy, ConsumerConfig, DeliverPolicy, PriorityPolicy, ReplayPolicy, StreamConsumer};
pub use consumer_check::check_group;
pub use error::{StreamError, refuse_first};
pub use filter::SubjectFilter;
pub(super) use index::StreamIndex;
pub use json::{SERVER_METADATA, from_json};
pub(super) use plan::settle;
pub use request::{
    Action, ConsumerState, Gap, Lookup, OriginState, Position, Start, StoredMessage, StreamReply, StreamRequest,
    StreamState, Usage,
};
pub use transform::{Transform, TransformError};
pub use values::{Limit, Nanos};
