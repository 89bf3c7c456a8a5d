//! This module owns the clients of a cluster's run, which are those of the other scenarios, and chooses their nodes.

use std::collections::BTreeSet;
use std::time::Instant;

use fastrand::Rng;

use super::node::Node;
use crate::simulator::amqp::Applications;
use crate::simulator::peer::Peer;
use crate::simulator::publisher::{Model, Publisher};
use crate::simulator::server::Server;
use crate::simulator::subscriber::Subscriber;
use crate::simulator::wire::Wires;
use crate::simulator::{streams, world};

pub struct Clients {
    pub model: Model,
    pub publishers: Vec<Publisher>,
    pub subscribers: Vec<Subscriber>,
    /// These subscribers take nothing for now, so that their messages stay in the logs, where a loss can show.
    pub paused: BTreeSet<usize>,
    pub amqp: Option<Applications>,
    pub streams: Option<streams::Client>,
    /// New connections of publishers, and of subscribers, go only to this node.
    pub pinned: [Option<usize>; 2],
    /// A disk has been full, so counts of deliveries may have been lost.
    pub was_full: bool,
}

/// Chooses a node for a new connection. It is mostly one that lets clients in, as a client would soon find.
pub fn choose<'a>(nodes: &'a mut [Node], pinned: Option<usize>, rng: &mut Rng) -> Option<&'a mut Server> {
    let open = Vec::from_iter((0..nodes.len()).filter(|&it| nodes[it].is_open()));
    let any = rng.usize(..8 * nodes.len());
    nodes.get_mut(pinned.or((any >= nodes.len()).then(|| rng.choice(open)).flatten()).unwrap_or(any))?.server.as_mut()
}

impl Clients {
    pub fn new(now: Instant, rng: &mut Rng) -> Self {
        let mut clients = Self {
            publishers: (0..2).map(|number| Publisher::new(Peer::new(now, rng), number)).collect(),
            subscribers: world::SUBSCRIBERS
                .map(|(pattern, role)| Subscriber::new(Peer::new(now, rng), pattern, role))
                .into(),
            paused: (0..world::SUBSCRIBERS.len()).filter(|_| rng.u8(..3) == 0).collect(),
            model: Model::default(),
            amqp: None,
            streams: None,
            pinned: [None; 2],
            was_full: false,
        };
        clients.subscribers.iter_mut().for_each(|subscriber| subscriber.is_in_cluster = true);
        clients
    }

    pub fn is_set_up(&self) -> bool {
        self.subscribers.iter().all(Subscriber::is_subscribed)
            && self.amqp.iter().all(|amqp| amqp.publisher.is_declared)
            && self.streams.iter().all(streams::Client::is_answered)
    }

    /// Has one of the clients publish a few messages.
    pub fn publish(&mut self, wires: &mut Wires, rng: &mut Rng) {
        let (count, publisher) = (rng.u8(1..6), rng.usize(..self.publishers.len()));
        match (&mut self.amqp, &mut self.streams) {
            (Some(amqp), _) if rng.u8(..4) == 0 => (0..count).for_each(|_| amqp.publisher.publish(rng)),
            (_, Some(streams)) if rng.bool() => (0..count).for_each(|_| streams.publish(wires, rng)),
            _ => (0..count).for_each(|_| self.publishers[publisher].publish(&mut self.model, rng)),
        }
    }

    /// Gives some of the clients a step.
    pub fn step(&mut self, nodes: &mut [Node], now: Instant, wires: &mut Wires, rng: &mut Rng) {
        let drive = |peer: &mut Peer, nodes: &mut [Node], pinned, wires: &mut Wires, rng: &mut Rng| {
            let server = peer.wire().is_none().then(|| choose(nodes, pinned, rng)).flatten();
            peer.drive(now, server, wires, rng);
        };
        let publisher = rng.choice(&mut self.publishers).unwrap();
        drive(&mut publisher.peer, nodes, self.pinned[0], wires, rng);
        publisher.take_answers(&mut self.model);
        for _ in 0..3 {
            let index = rng.usize(..self.subscribers.len());
            let subscriber = &mut self.subscribers[index];
            subscriber.subscribe_and_poll(rng);
            drive(&mut subscriber.peer, nodes, self.pinned[1], wires, rng);
            _ = !self.paused.contains(&index) && subscriber.consume(&self.model, !self.was_full, rng);
        }
        if let Some((amqp, server)) = self.amqp.as_mut().and_then(|it| Some((it, choose(nodes, None, rng)?))) {
            // Another node may still hold messages for an earlier connection, so the order across connections is not checked.
            amqp.consumer.has_been_cut = true;
            amqp.step((now, server, wires), self.was_full, rng);
        }
        if let Some((streams, server)) =
            self.streams.as_mut().filter(|_| rng.bool()).and_then(|it| Some((it, choose(nodes, None, rng)?)))
        {
            streams.step(now, server, wires, rng);
            // An answer is lost with its inbox's partition, as a plain message is. A NATS client times out and asks again.
            if !streams.is_answered() && rng.u16(..512) == 0 {
                streams.wire.take().into_iter().for_each(|wire| wires[wire].cut(rng));
            }
        }
    }

    /// Breaks one client's connection.
    pub fn cut_one(&mut self, now: Instant, wires: &mut Wires, rng: &mut Rng) {
        match (rng.u8(..4), &mut self.amqp, &mut self.streams) {
            (0, Some(amqp), _) => amqp.cut(wires, rng),
            (0, _, Some(streams)) => streams.wire.take().into_iter().for_each(|wire| wires[wire].cut(rng)),
            (0 | 1, ..) => rng.choice(&mut self.publishers).unwrap().peer.cut(now, wires, rng),
            _ => rng.choice(&mut self.subscribers).unwrap().peer.cut(now, wires, rng),
        }
    }

    /// Makes the nodes notice every connection that no client uses any more.
    pub fn hang_up_unused(&self, wires: &mut Wires) {
        let peers = self.publishers.iter().map(|it| &it.peer).chain(self.subscribers.iter().map(|it| &it.peer));
        let used =
            BTreeSet::from_iter(peers.filter_map(Peer::wire).chain(self.streams.iter().filter_map(|it| it.wire)));
        for (index, wire) in wires.iter_mut().enumerate() {
            wire.is_hung_up |= !used.contains(&index) && !self.amqp.iter().any(|amqp| amqp.is_on(index));
        }
    }

    /// Describes an answer or a message that is still due.
    pub fn missing(&self) -> Option<String> {
        let of_streams = || self.streams.as_ref()?.missing();
        world::missing(&self.model, &self.publishers, &self.subscribers, self.amqp.as_ref(), |_| true)
            .or_else(of_streams)
    }
}
