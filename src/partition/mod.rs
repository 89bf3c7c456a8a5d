//! A partition owns one log and all that is stored in it: backlogs, their dispatch and dead letters, last values, and
//! what stops a resent message from being stored twice.
//!
//! It knows no connection and no protocol. Consumers and publishers are on the other side of posts, and the format of
//! a named queue's messages is left to a [`QueueProtocol`].

mod acks;
mod admission;
mod backlog_state;
mod carried_consumers;
mod catalog_log;
mod closing;
mod collectors;
mod commit_queue;
mod consumers;
mod consumption;
mod dead_letter;
mod dispatch;
mod engine;
mod env;
mod firing;
mod handover;
mod intake;
mod letter;
mod operator;
mod order_key;
mod owner;
mod passed_over;
mod peers;
mod phase;
mod readers;
mod scans;
mod schedule;
mod schedule_admission;
mod scheduler;
mod serve;
mod stats;
pub mod store;
mod stream_queues;
mod streams;
mod tasks;
mod under_way;

pub use admission::Publish;
pub use env::{Death, Env, QueueProtocol, Recipients, Terms};
pub use intake::{Committed, Forward};
pub use letter::Origin;
pub use operator::PartitionAdmin;
pub use owner::Partition;
pub use passed_over::PassedOver;
pub use stats::{BacklogId, BacklogRow, PeekedMessage, Title};
