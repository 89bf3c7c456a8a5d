//! Passes frames, notes and changes of duty between a shard's links, its mesh and its [`Failover`].

use std::mem;
use std::time::Instant;

use super::EventLoop;
use crate::cluster::frame::{BadFrame, Body, LinkKind, Sender};
use crate::cluster::{self, ClusterIo, Failover, GroupReport, NodeId, Note};
use crate::placement::ShardId;
use crate::session::Sessions;
use crate::shard::links::{Links, NewLink, Receiver};
use crate::shard::mesh::MeshMessage;
use crate::shard::ring::{Completion, Token};
use crate::shard::tenures::Tenures;

pub struct Cluster {
    pub(super) failover: Failover,
    links: Links,
    tenures: Tenures,
    /// The tenure that the control thread has been told of.
    told: Option<u64>,
    has_new_clock: bool,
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

fn parts(cluster: &mut Option<Box<Cluster>>) -> &mut Cluster {
    cluster.as_mut().expect("the node is in a cluster")
}

impl EventLoop {
    pub(super) fn turn_in_cluster(&mut self, now: Instant) {
        cluster::turn(self, now);
        let cluster = parts(&mut self.cluster);
        cluster.links.flush(&mut self.ring);
        if mem::replace(&mut cluster.told, cluster.failover.tenure()) != cluster.told {
            cluster.tenures.set(self.mesh.shard(), cluster.told);
            cluster.has_new_clock = true;
        }
    }

    pub(super) fn on_link_completion(&mut self, done: &Completion) {
        let Cluster { failover, links, .. } = parts(&mut self.cluster);
        let (ring, receiver) = (&mut self.ring, &mut (failover, self.now));
        match done.token {
            Token::LinkReceive(key) => links.on_received(ring, key as usize, done.result(), receiver),
            Token::LinkSend(key) => links.on_sent(ring, key as usize, done.result(), receiver),
            token => unreachable!("{token:?} is not a link's"),
        }
    }

    pub fn adopt_link(&mut self, link: NewLink) {
        let Cluster { failover, links, .. } = parts(&mut self.cluster);
        links.adopt(&mut self.ring, link, &mut (failover, self.now));
    }

    pub fn report_group(&self) -> Option<GroupReport> {
        self.cluster.as_ref().map(|cluster| cluster.failover.report(&self.sessions))
    }

    /// Lets clients in, if the shard still serves in this tenure.
    pub fn open_tenure(&mut self, term: u64) {
        let is_current = parts(&mut self.cluster).failover.tenure() == Some(term);
        self.sessions.broker.cluster.iter_mut().for_each(|view| view.is_open = is_current);
    }
}

impl ClusterIo for EventLoop {
    fn cluster(&mut self) -> (&mut Failover, &mut Sessions, &mut dyn cluster::Links) {
        let Cluster { failover, links, .. } = parts(&mut self.cluster);
        (failover, &mut self.sessions, links)
    }

    fn send_note(&mut self, to: ShardId, note: Note) {
        self.mesh.send(to, MeshMessage::Note(note));
    }
}
