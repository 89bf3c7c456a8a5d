//! The mesh owns what the components say to each other, and the queues that carry it.
//!
//! A component never calls another: it sends a post, also within its own shard. Posts from one shard to another arrive
//! in order, and none is dropped. Moving the batches between threads is left to `shard`.

mod ack;
mod batch;
pub mod codec;
mod fields;
mod format;
pub mod handover;
mod outgoing;
mod post;
mod probes;
mod registration;
mod sequence;
pub mod stream;

pub use ack::{AckKind, AckMode, Confirms, DeadLetter, LetterSource, Mandatory, PublishAck, Report};
pub use batch::{Batch, Item};
pub use outgoing::Mesh;
pub use post::{
    Backpressure, CreditNews, HoldBack, Hop, Post, QueueRequest, Receipt, ToPartition, ToPublishers, ToShard,
    ToSubscriptions, Transit,
};
pub use probes::Probes;
pub use registration::{Lineage, QueueConsumer, Registration, Snapshot, Source, SubscriptionId};
pub use sequence::Sequence;
pub use stream::{PartResult, Watch};
