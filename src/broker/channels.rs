//! In a cluster, a broker's posts to another go over a *channel*, which is ordered and loses nothing until it ends.
//!
//! Posts for a home that has no channel are dropped. Those for a partition wait for its next channel.

use super::state::Broker;
use crate::context::{Counts, Role};
use crate::placement::ShardId;

impl Broker {
    /// Takes note of a channel that has opened.
    pub fn on_joined(&mut self, peer: ShardId) {
        self.cx.linked.insert(peer);
        self.join_catalog(peer);
        if self.cx.role == Role::Owner {
            self.join_owner(peer)
        }
        self.drain();
    }

    /// Cleans up after a channel that has ended. Any of the posts that were under way, in either direction, may be lost.
    ///
    /// It is also called for a partition that has had no channel for too long, and the posts that waited for it are lost.
    /// The posts that this makes for a partition are the first on its next channel.
    pub fn on_lost(&mut self, peer: ShardId) {
        self.cx.linked.remove(peer);
        self.incoming.retain(|(from, _)| *from != peer);
        self.cx.mesh.take_for(peer);
        if self.cx.role == Role::Owner {
            self.owner_loses(peer)
        } else {
            self.home_loses(peer)
        }
        self.catalog_loses(peer);
        self.drain();
    }

    /// Takes note of a channel that a partition has ended in order to move, once this broker has read all that came over it.
    pub fn on_moved(&mut self, peer: ShardId) {
        self.cx.linked.remove(peer);
        if self.cx.role == Role::Owner {
            self.owner_follows_move(peer)
        } else {
            self.home_follows_move(peer)
        }
        self.drain();
    }

    /// Takes the posts that this turn has made so far for one peer.
    pub fn take_batch_for(&mut self, peer: ShardId) -> Option<crate::mesh::Batch> {
        self.cx.mesh.take_for(peer)
    }

    pub fn counts(&self) -> Counts {
        self.cx.counters.read()
    }

    /// Has a home keep what an owner on its shard has counted, so that the node's counters do not fall when that ends.
    pub fn add_counts(&self, counts: Counts) {
        self.cx.counters.add_all(counts);
    }

    /// Whether some batch from `peer` has not been worked through yet.
    pub fn has_unread_from(&self, peer: ShardId) -> bool {
        self.incoming.iter().any(|(from, _)| *from == peer)
    }
}
