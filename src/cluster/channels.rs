//! One broker's channels to all the others. A channel is ordered, and loses nothing until it ends.
//!
//! Every parcel names both ends of its channel, so one that comes late is dropped. A broker that finds that its peer has
//! a new end cleans up after the old channel before it opens the next.

use std::collections::{BTreeMap, VecDeque};
use std::mem;

use super::TICKS;
use super::parcel::{End, Head, Kind, Parcel};
use super::router::Router;
use crate::broker::{Broker, ChannelEvents};
use crate::catalog::{CONTROLLER, NodeId};
use crate::mesh::Batch;
use crate::placement::{ShardId, ShardSet};

/// Posts wait for a partition that has no channel for at most this many ticks.
const MAX_WAIT: u32 = 5 * TICKS;
/// A batch is sent in parts of about this size, so that each fits in a frame.
const PART_BYTES: usize = 4 * 1024 * 1024;

pub struct Channels {
    id: ShardId,
    /// Each of its ends is this one with another nonce.
    end: End,
    random: fastrand::Rng,
    all: BTreeMap<ShardId, Channel>,
    /// The channels that have parcels for the broker.
    filled: ShardSet,
    pub stage: Stage,
    /// What the channels have brought for the broker's host, each with its peer.
    pub news: Vec<(ShardId, News)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// A new owner is given only its peers' fronts.
    Gathering,
    Open,
    /// No channel opens any more.
    Closing,
}

pub enum News {
    Opened(NodeId),
    Ended,
    /// A parcel that is not about the channel itself, or a [`Kind::Bye`] that has ended it.
    Said(Kind),
}

#[derive(Default)]
struct Channel {
    own: End,
    theirs: End,
    /// The peer's node, while the channel is open.
    node: Option<NodeId>,
    received: VecDeque<Parcel>,
    /// The peer's front has been received.
    is_ready: bool,
    /// The last attempt to move for which the peer has held its posts.
    held_for: u32,
    /// The peer is about to move. A hello from its successor may overtake its last parcels, and then waits here.
    is_holding: bool,
    early_hello: Option<Parcel>,
    /// What is for a partition's next channel: the front, the term of the owner that has made it, and the later posts.
    front: Vec<Batch>,
    inherited_from: Option<u64>,
    waiting: Vec<Batch>,
    waited: u32,
}

impl Channels {
    /// `end` has an owner's terms, and is the default for a home.
    pub fn new(id: ShardId, end: End, random: fastrand::Rng) -> Self {
        let stage = if end.term == 0 { Stage::Open } else { Stage::Gathering };
        Self { id, end, random, all: BTreeMap::new(), filled: ShardSet::default(), stage, news: Vec::new() }
    }

    fn channel(&mut self, peer: ShardId) -> &mut Channel {
        let own = || Channel { own: End { nonce: self.random.u64(1..), ..self.end }, ..Channel::default() };
        self.all.entry(peer).or_insert_with(own)
    }

    pub fn is_open(&self, peer: ShardId) -> bool {
        self.all.get(&peer).is_some_and(|channel| channel.node.is_some())
    }

    pub fn open_peers(&self) -> ShardSet {
        self.all.iter().filter(|(_, channel)| channel.node.is_some()).map(|(&peer, _)| peer).collect()
    }

    /// Whether the broker has read the fronts of all homes that are within reach.
    pub fn has_all_fronts(&self, broker: &Broker, router: &Router) -> bool {
        let is_read = |home| self.all.get(&home).is_some_and(|it| it.is_ready) && !broker.has_unread_from(home);
        router.nodes().flat_map(|node| router.roster.homes(node)).all(is_read)
    }

    /// Whether every peer holds its posts for this attempt to move, and the broker has read all the earlier ones.
    pub fn are_all_held(&self, broker: &Broker, attempt: u32) -> bool {
        self.open_peers().all(|peer| self.all[&peer].held_for == attempt && !broker.has_unread_from(peer))
    }

    /// Whether some partition is moving, or has only just moved, so that this broker keeps posts for its successor.
    pub fn awaits_successor(&self) -> bool {
        self.all.values().any(|it| it.is_holding || it.inherited_from.is_some() && it.waited <= TICKS)
    }

    /// Keeps further posts for the successor of a peer that has asked for that.
    pub fn hold(&mut self, broker: &mut Broker, router: &mut Router, peer: ShardId, attempt: u32) {
        self.collect(broker, router);
        self.say(router, peer, 0, Kind::Held(attempt));
        self.channel(peer).is_holding = self.is_open(peer);
    }

    pub fn say_to_all(&mut self, router: &mut Router, kind: &Kind) {
        self.open_peers().for_each(|peer| self.say(router, peer, 0, kind.clone()));
    }

    /// Asks every broker that has no channel for one. A partition may be on any node.
    pub fn greet(&mut self, router: &mut Router) {
        let (roster, nodes) = (router.roster.clone(), Vec::from_iter(router.nodes()));
        for node in nodes.into_iter().filter(|_| self.stage != Stage::Closing).collect::<Vec<_>>() {
            for peer in (0..roster.copies.len()).map(|it| ShardId(it as u8)).chain(roster.homes(node)) {
                if peer != self.id && !self.is_open(peer) {
                    self.put(router, (peer, node), 0, Kind::Hello, Batch::default());
                }
            }
        }
    }

    pub fn tick(&mut self, broker: &mut Broker, router: &mut Router) {
        let mut overdue = ShardSet::default();
        for (&peer, channel) in &mut self.all {
            let is_waiting = !channel.waiting.is_empty() || channel.inherited_from.is_some();
            channel.waited = if is_waiting { channel.waited + 1 } else { 0 };
            (channel.waited > MAX_WAIT).then(|| overdue.insert(peer));
        }
        overdue.for_each(|peer| self.lose(broker, router, peer));
        self.greet(router);
    }

    fn put(&mut self, router: &mut Router, (to, node): (ShardId, NodeId), catalog: u64, kind: Kind, batch: Batch) {
        let (from, channel) = (self.id, self.channel(to));
        let head = Head { from, to, sender: channel.own, receiver: channel.theirs, catalog, kind };
        router.send(Parcel { node, head, batch });
    }

    /// Sends a parcel without posts, if the channel is open. It is read once the peer's catalog has the version `catalog`.
    pub fn say(&mut self, router: &mut Router, to: ShardId, catalog: u64, kind: Kind) {
        if let Some(node) = self.channel(to).node {
            self.put(router, (to, node), catalog, kind, Batch::default());
        }
    }

    /// Sends posts over a channel that is open, and otherwise drops them.
    pub fn send(&mut self, broker: &Broker, router: &mut Router, to: ShardId, kind: &Kind, mut batch: Batch) {
        // The controller's posts are what brings a home's catalog up to date.
        let is_catalog = self.id == CONTROLLER && router.roster.node_of_home(to).is_some();
        let catalog = if is_catalog { 0 } else { broker.catalog_version() };
        while let Some(node) = self.channel(to).node.filter(|_| !batch.is_empty()) {
            let part = batch.split_front(PART_BYTES);
            self.put(router, (to, node), catalog, kind.clone(), part);
        }
    }

    /// Sends one of the broker's batches, or keeps it for a partition's next channel.
    pub fn post(&mut self, broker: &Broker, router: &mut Router, to: ShardId, mut batch: Batch) {
        let channel = self.channel(to);
        let now = match channel.node {
            Some(_) if channel.is_holding => batch.take_answers(),
            Some(_) => mem::take(&mut batch),
            None => Batch::default(),
        };
        channel.waiting.extend((!batch.is_empty() && router.roster.node_of_home(to).is_none()).then_some(batch));
        self.send(broker, router, to, &Kind::Posts, now);
    }

    /// Passes on all that the broker has for its peers.
    pub fn collect(&mut self, broker: &mut Broker, router: &mut Router) {
        while let Some((to, batch)) = broker.next_batch() {
            self.post(broker, router, to, batch);
        }
    }

    pub fn receive(&mut self, broker: &mut Broker, router: &mut Router, parcel: Parcel) {
        let (Head { from, sender, receiver, .. }, is_own) = (parcel.head.clone(), parcel.head.from == self.id);
        let channel = self.channel(from);
        if parcel.head.kind == Kind::Hello && !is_own {
            self.on_hello(broker, router, parcel);
        } else if channel.node.is_some() && (channel.theirs, channel.own) == (sender, receiver) {
            channel.received.push_back(parcel);
            self.filled.insert(from);
        }
    }

    fn on_hello(&mut self, broker: &mut Broker, router: &mut Router, hello: Parcel) {
        let (Head { from: peer, sender, receiver, .. }, node) = (hello.head.clone(), hello.node);
        let (is_welcome, channel) = (self.stage != Stage::Closing && router.reaches(node), self.channel(peer));
        if sender.term > channel.theirs.term && channel.is_holding {
            return channel.early_hello = Some(hello);
        } else if sender.term < channel.theirs.term {
            return;
        }
        // A front that an owner has made is good only for the very next one.
        let is_front_stale = channel.inherited_from.is_some_and(|term| sender.predecessor > term);
        if sender != channel.theirs && channel.node.is_some() || is_front_stale {
            self.lose(broker, router, peer);
        }
        let (nonce, channel) = (self.random.u64(1..), self.channel(peer));
        if !is_welcome || channel.inherited_from == Some(sender.term) {
            // The peer may take the channel for open, and what it sends is dropped. A new end tells it so.
            channel.own.nonce = if channel.node.is_none() { nonce } else { channel.own.nonce };
            return;
        }
        channel.theirs = sender;
        let (is_known, is_open) = (receiver == channel.own, channel.node.is_some());
        if !is_open {
            self.put(router, (peer, node), 0, Kind::Hello, Batch::default());
        }
        if is_known && !is_open {
            self.open(broker, router, peer, node);
        }
    }

    fn open(&mut self, broker: &mut Broker, router: &mut Router, peer: ShardId, node: NodeId) {
        self.collect(broker, router);
        let channel = self.channel(peer);
        channel.node = Some(node);
        let (front, waiting) = (mem::take(&mut channel.front), mem::take(&mut channel.waiting));
        let kind = Kind::Front { inherited: channel.inherited_from.take().is_some() };
        front.into_iter().for_each(|batch| self.send(broker, router, peer, &kind, batch));
        self.say(router, peer, 0, Kind::Ready);
        waiting.into_iter().for_each(|batch| self.send(broker, router, peer, &Kind::Posts, batch));
        ChannelEvents(broker).on_joined(peer);
        self.news.push((peer, News::Opened(node)));
    }

    /// Gives a channel a new end, and gives back what it has had.
    fn end(&mut self, peer: ShardId) -> Channel {
        let old = self.all.remove(&peer).unwrap_or_default();
        self.channel(peer).theirs = End { nonce: 0, ..old.theirs };
        self.news.extend(old.node.map(|_| (peer, News::Ended)));
        old
    }

    fn lose(&mut self, broker: &mut Broker, router: &mut Router, peer: ShardId) {
        let old = self.end(peer);
        ChannelEvents(broker).on_lost(peer);
        let front = ChannelEvents(broker).take_batch_for(peer).filter(|_| router.roster.node_of_home(peer).is_none());
        self.channel(peer).front.extend(front);
        old.early_hello.into_iter().for_each(|hello| self.on_hello(broker, router, hello));
    }

    /// Ends the channels to a node that has gone out of reach.
    pub fn lose_node(&mut self, broker: &mut Broker, router: &mut Router, node: NodeId) {
        let peers = self.all.iter().filter(|(_, it)| it.node == Some(node)).map(|(&peer, _)| peer);
        ShardSet::from_iter(peers).for_each(|peer| self.lose(broker, router, peer));
    }

    /// Gives the broker the parcels that it may have by now. Says whether there were any.
    pub fn deliver(&mut self, broker: &mut Broker, router: &mut Router) -> bool {
        let mut has_delivered = false;
        for peer in self.filled.clone() {
            while self.may_deliver(broker, peer)
                && let Some(Parcel { head, batch, .. }) = self.channel(peer).received.pop_front()
            {
                self.read(broker, router, peer, head.kind, batch);
                has_delivered = true;
            }
            self.channel(peer).received.is_empty().then(|| self.filled.remove(peer));
        }
        has_delivered
    }

    fn may_deliver(&self, broker: &Broker, peer: ShardId) -> bool {
        self.all.get(&peer).and_then(|channel| channel.received.front()).is_some_and(|Parcel { head, .. }| {
            head.catalog <= broker.catalog_version()
                && match head.kind {
                    Kind::Posts => self.stage != Stage::Gathering,
                    Kind::Moved | Kind::Bye => !broker.has_unread_from(peer),
                    _ => true,
                }
        })
    }

    fn read(&mut self, broker: &mut Broker, router: &mut Router, peer: ShardId, kind: Kind, batch: Batch) {
        match kind {
            // The messages that such a front names may have gone to other receivers by now.
            Kind::Front { inherited: true } if self.stage != Stage::Gathering => {
                self.lose(broker, router, peer);
                self.greet(router);
            }
            Kind::Front { .. } | Kind::Posts => broker.accept_batch(peer, batch),
            Kind::Ready => self.channel(peer).is_ready = true,
            // An owner that is about to move itself must first settle which of the two goes first.
            Kind::Hold(attempt) if self.stage != Stage::Closing => self.hold(broker, router, peer, attempt),
            Kind::Held(attempt) => self.channel(peer).held_for = attempt,
            Kind::GoOn => {
                self.news.retain(|it| !matches!(*it, (from, News::Said(Kind::Hold(_))) if from == peer));
                self.channel(peer).is_holding = false;
                let waiting = mem::take(&mut self.channel(peer).waiting);
                waiting.into_iter().for_each(|batch| self.send(broker, router, peer, &Kind::Posts, batch));
            }
            Kind::ForSuccessor => self.channel(peer).front.push(batch),
            Kind::Moved => {
                let Channel { theirs, front, waiting, early_hello, .. } = self.end(peer);
                let channel = self.channel(peer);
                (channel.front, channel.waiting, channel.inherited_from) = (front, waiting, Some(theirs.term));
                ChannelEvents(broker).on_moved(peer);
                early_hello.into_iter().for_each(|hello| self.on_hello(broker, router, hello));
            }
            Kind::Bye => {
                self.lose(broker, router, peer);
                self.news.push((peer, News::Said(kind)));
            }
            Kind::Hello | Kind::Hold(_) | Kind::Renew(_) | Kind::Renewed(..) | Kind::Copies(_) => {
                self.news.push((peer, News::Said(kind)))
            }
        }
    }

    /// Says the last word on every channel, which is [`Kind::Bye`] or [`Kind::Moved`].
    pub fn close(&mut self, router: &mut Router, kind: &Kind) {
        self.say_to_all(router, kind);
        self.all.clear();
        self.stage = Stage::Closing;
    }

    pub fn has_work(&self, broker: &Broker) -> bool {
        !self.news.is_empty() || self.filled.clone().any(|peer| self.may_deliver(broker, peer))
    }
}
