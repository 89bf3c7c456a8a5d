//! The catalog owns what operators and clients define: users, policies, virtual hosts, durables, exchanges, named
//! queues and bindings. It holds no messages.
//!
//! The [`Controller`] decides on each change. Every shard has a [`CatalogCache`], which changes only when the
//! controller announces that. Writing the changes to the disk is left to `partition`.

mod amqp;
mod cache;
mod census;
mod concerns;
mod controller;
mod durable;
mod entries;
mod plan;
mod policies;
mod queue_config;
mod request;
mod roster;
mod roster_plan;
mod setting;
mod snapshot;
pub mod stream;
mod users;

pub use amqp::{
    Binding, Definition, Destination, Exchange, ExchangeKind, HashOn, Matching, QUEUE_ARGUMENTS, Queue, ReadFilter,
    ReadFrom, Resource, Topology, declared_config, give_default_type, read_age, read_arguments, read_timeout,
    read_weight,
};
pub use cache::{CatalogCache, Tuning};
pub use concerns::Concerns;
pub use controller::{Answer, CONTROLLER, CatalogUpdate, Command, Controller, ToController};
pub use durable::{Durable, DurableId, DurableName};
pub use entries::{Catalog, Change};
pub use policies::Policies;
pub use queue_config::{MAX_MILLIS, QueueConfig};
pub use request::{CatalogError, Reply, Request, Requester, Response, Tallies, Tally};
pub use roster::{MAX_NODES, NodeId, Roster, RosterNode};
pub use roster_plan::RosterError;
pub use setting::{Setting, SettingName};
pub use snapshot::Snapshot;
pub use users::{Forbidden, Identified, Users};
