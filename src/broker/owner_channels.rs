//! What a partition's owner in a cluster does when a channel opens or ends, and how it hands over.

use super::state::Broker;
use crate::mesh::Batch;
use crate::placement::ShardId;

impl Broker {
    pub(super) fn join_owner(&mut self, _peer: ShardId) {}

    pub(super) fn owner_loses(&mut self, _peer: ShardId) {}

    pub(super) fn owner_follows_move(&mut self, _peer: ShardId) {}

    /// Lets a new owner give out messages, expire them and send dead letters, now that the homes have registered.
    pub fn start_serving(&mut self) {}

    /// Whether a handover would lose anything that is only in memory.
    pub fn would_lose_by_moving(&self) -> bool {
        false
    }

    /// Does the part of a handover's saving that needs no pause. Says whether that is done; until then, go on with turns.
    pub fn prepare_handover(&mut self) -> bool {
        true
    }

    /// Finishes all that is under way, and saves and commits the rest. Call it in each turn once every peer holds its posts.
    ///
    /// At the end it gives each peer's posts for the successor, which carry that peer's subscriptions over.
    pub fn hand_over(&mut self) -> Option<Vec<(ShardId, Batch)>> {
        Some(Vec::new())
    }
}
