//! What a shard's loop has beside the rest in a cluster: its links and its [`Failover`].

use std::mem;
use std::time::Instant;

use crate::cluster::frame::{BadFrame, Body, LinkKind, Sender};
use crate::cluster::{Failover, NodeId};
use crate::shard::links::{Links, Receiver};
use crate::shard::tenures::Tenures;

pub struct Cluster {
    pub(super) failover: Failover,
    pub(super) links: Links,
    pub(super) tenures: Tenures,
    /// The tenure that the control thread has been told of.
    pub(super) told: Option<u64>,
    pub(super) has_new_clock: bool,
}

impl Cluster {
    pub fn new(failover: Failover, tenures: Tenures) -> Box<Self> {
        Box::new(Self { failover, links: Links::default(), tenures, told: None, has_new_clock: false })
    }

    /// Says once that the sessions have a new clock, so that a reading of the old one means nothing.
    pub(super) fn has_new_clock(&mut self) -> bool {
        mem::take(&mut self.has_new_clock)
    }
}

impl Receiver for (&mut Failover, Instant) {
    fn on_frame(&mut self, node: NodeId, frame: (Sender, Body)) -> Result<(), BadFrame> {
        self.0.receive(self.1, node, frame)
    }

    fn set_link(&mut self, node: NodeId, kind: LinkKind, is_up: bool) {
        self.0.set_link(node, kind, is_up);
    }
}
