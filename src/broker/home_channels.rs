//! What a cluster's home does when a channel opens or ends.

use super::state::Broker;
use crate::placement::ShardId;

impl Broker {
    pub(super) fn join_home(&mut self, _peer: ShardId) {}

    pub(super) fn home_loses(&mut self, _peer: ShardId) {}

    pub(super) fn home_follows_move(&mut self, _peer: ShardId) {}
}
