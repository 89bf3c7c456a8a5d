//! In a cluster, a broker's posts to another go over a *channel*, which is ordered and loses nothing until it ends.
//!
//! Posts for a home that has no channel are dropped. Those for a partition wait for its next channel.

use super::home_channels::AsHome;
use super::owner_channels::AsOwner;
use super::state::Broker;
use crate::context::Role;
use crate::mesh::Batch;
use crate::placement::ShardId;

/// Tells a broker what has become of its channels.
pub struct ChannelEvents<'a>(pub &'a mut Broker);

impl ChannelEvents<'_> {
    /// Takes note of a channel that has opened.
    pub fn on_joined(&mut self, peer: ShardId) {
        self.0.cx.linked.insert(peer);
        self.0.catalog_keeper().on_joined(peer);
        if self.0.cx.role == Role::Owner {
            AsOwner(self.0).on_joined(peer)
        }
        self.0.drain();
    }

    /// Cleans up after a channel that has ended. Any of the posts that were under way, in either direction, may be lost.
    ///
    /// It is also called for a partition that has had no channel for too long, and the posts that waited for it are lost.
    /// The posts that this makes for a partition are the first on its next channel.
    pub fn on_lost(&mut self, peer: ShardId) {
        self.0.cx.linked.remove(peer);
        self.0.incoming.retain(|(from, _)| *from != peer);
        self.0.cx.mesh.take_for(peer);
        if self.0.cx.role == Role::Owner {
            AsOwner(self.0).on_lost(peer)
        } else {
            AsHome(self.0).on_lost(peer)
        }
        self.0.catalog_keeper().on_lost(peer);
        self.0.drain();
    }

    /// Takes note of a channel that a partition has ended in order to move, once this broker has read all that came over it.
    pub fn on_moved(&mut self, peer: ShardId) {
        self.0.cx.linked.remove(peer);
        if self.0.cx.role == Role::Owner {
            AsOwner(self.0).on_moved(peer)
        } else {
            AsHome(self.0).on_moved(peer)
        }
        self.0.drain();
    }

    /// Takes the posts that this turn has made so far for one peer.
    pub fn take_batch_for(&mut self, peer: ShardId) -> Option<Batch> {
        self.0.cx.mesh.take_for(peer)
    }
}
