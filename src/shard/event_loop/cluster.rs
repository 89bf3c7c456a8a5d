//! What a shard's loop has beside the rest in a cluster: its links and its [`Member`].

use std::mem;
use std::time::Instant;

use bytes::BytesMut;

use crate::cluster::frame::{BadFrame, LinkKind};
use crate::cluster::{Member, NodeId};
use crate::placement::ShardId;
use crate::shard::links::{Links, Receiver};
use crate::shard::tenures::Tenures;

pub struct Cluster {
    pub(super) member: Member,
    pub(super) links: Links,
    tenures: Tenures,
    /// What the control thread has been told of the shard's lease, and the version of the roster.
    told: (bool, u64),
}

impl Cluster {
    pub fn new(member: Member, tenures: Tenures) -> Box<Self> {
        Box::new(Self { told: (false, member.roster().version), member, links: Links::default(), tenures })
    }

    /// Tells the control thread what has changed.
    pub(super) fn report(&mut self, shard: ShardId) {
        let (is_leased, roster) = (self.member.is_leased(), self.member.roster());
        if mem::replace(&mut self.told, (is_leased, roster.version)) != self.told {
            self.tenures.set(shard, is_leased, roster);
        }
    }
}

impl Receiver for (&mut Member, Instant) {
    fn on_input(&mut self, node: NodeId, kind: LinkKind, input: &mut BytesMut) -> Result<(), BadFrame> {
        self.0.receive(self.1, node, kind, input)
    }

    fn set_link(&mut self, node: NodeId, kind: LinkKind, is_up: bool) {
        self.0.set_link(node, kind, is_up);
    }
}
