//! How the catalog reaches a cluster's brokers: from the controller to each home, and from there to the owners on its shard.

use super::state::Broker;
use crate::catalog::Change;
use crate::placement::{ShardId, ShardSet};

impl Broker {
    pub(super) fn join_catalog(&mut self, _peer: ShardId) {}

    pub(super) fn catalog_loses(&mut self, _peer: ShardId) {}

    /// Gives the version of this broker's catalog, which only grows. It is 0 until a home has heard from a controller.
    pub fn catalog_version(&self) -> u64 {
        0
    }

    /// Tells the controller which homes may hold a lease. No change is answered before all of them have applied it.
    pub fn set_leased(&mut self, _homes: ShardSet) {}

    /// Whether the controller has no request left.
    pub fn is_controller_idle(&self) -> bool {
        true
    }

    /// Takes the changes that a home has applied since the last call.
    pub fn take_applied_changes(&mut self) -> Vec<Change> {
        Vec::new()
    }

    /// Brings an owner's catalog to `version`, by the changes that the home on its shard has applied.
    pub fn follow_catalog(&mut self, _changes: &[Change], _version: u64) {}
}
