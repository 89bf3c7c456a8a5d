//! The broker composes one shard's components: `connections`, `routing`, a `partition` and the `catalog`.
//!
//! It owns only the paths between them. It routes each message, and hands each post to its recipient. Protocols reach
//! it through a [`Handle`], and operators through an [`Admin`]. A cluster uses [`ChannelEvents`], [`AsHome`] and
//! [`AsOwner`]. The broker does no I/O, and knows no wire format.

mod ack_run;
mod admin;
mod catalog_sync;
mod channels;
mod cluster;
mod families;
mod handle;
mod home_channels;
mod home_timer;
mod joins;
mod owner_channels;
mod posts;
mod publish;
mod route;
mod setup;
mod state;
mod streams;
mod subscribe;
mod taps;
mod watches;

pub use admin::{Admin, Summary};
pub use channels::ChannelEvents;
pub use cluster::{ClusterView, CopyHealth, Node};
pub use families::FamilyRow;
pub use handle::Handle;
pub use home_channels::AsHome;
pub use owner_channels::AsOwner;
pub use setup::Setup;
pub use state::{Broker, Operator};
pub use streams::StreamHandle;
pub use taps::Catch;
