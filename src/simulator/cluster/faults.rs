//! This module owns the runs of a cluster: one with faults at random, and some that each aim at one danger.

use std::time::Duration;

use super::damage::{self, Damage};
use super::{Cluster, Shape, TIMEOUT};
use crate::catalog::NodeId;
use crate::config::Storage;
use crate::simulator::peer::Peer;

const ROUNDS: u32 = 1500;

/// Panics if the cluster breaks a guarantee.
pub fn run(seed: u64) -> u64 {
    let shape = Shape::random(if seed % 8 == 7 { 5 } else { 3 }, seed);
    run_with(seed, Shape { spares: if seed % 4 == 2 { 2 } else { 0 }, ..shape })
}

/// The same with 9 nodes and 64 partitions.
pub fn large(seed: u64) -> u64 {
    run_with(seed, Shape { founders: 9, spares: 0, shards: 2, partitions: 64, copies: 3 })
}

fn run_with(seed: u64, shape: Shape) -> u64 {
    let mut cluster = Cluster::new(seed, shape, true);
    let rng = &mut cluster.rng;
    // Damage may go unnoticed for long, so only one node of a run has any. Other runs wipe any node of a whole cluster.
    let victim = rng.bool().then(|| rng.usize(..cluster.nodes.len()));
    let (odds, may_fill) = (rng.choice([30, 80, 200]).unwrap(), cluster.clients.streams.is_none() && rng.u8(..3) == 0);
    for _ in 0..ROUNDS {
        if cluster.rng.u32(..odds) == 0 {
            cluster.inject_fault(victim, may_fill);
        }
        cluster.round_with_load();
    }
    cluster.finish(victim)
}

/// All the nodes lose their power at the same moment, again and again.
pub fn power_cut_on_all(seed: u64) -> u64 {
    let mut cluster = Cluster::new(seed, Shape::random(3, seed), false);
    for _ in 0..3 {
        cluster.load(60);
        cluster.cut_power_to_all();
        cluster.until("a node serves", |it| it.serving().is_some());
    }
    cluster.finish(None)
}

/// The founder loses its disk as soon as the partitions serve, and the others their power.
pub fn lost_founder(seed: u64) -> u64 {
    let mut cluster = Cluster::founded(seed, Shape::random(3, seed), false);
    let founder = cluster.nodes.iter().position(|node| node.disk.state().used() > 0).unwrap();
    cluster.until("all partitions serve", |it| (0..it.shape.partitions).all(|group| it.leader(group).is_some()));
    cluster.cut_power_to_all();
    damage::deal(&mut cluster.nodes[founder], Damage::Wiped, None, &mut cluster.rng);
    cluster.until("the clients are set up", |it| it.clients.is_set_up());
    cluster.load(60);
    cluster.finish(None)
}

/// Of three nodes, one misses some messages, and one has them damaged. The third is then cut off while those two vote.
pub fn damaged_minority(seed: u64) -> u64 {
    let mut cluster = Cluster::new(seed, Shape::random(3, seed), false);
    let leader = cluster.leader(0).unwrap();
    let [behind, damaged] = [1, 2].map(|step| (leader + step) % 3);
    cluster.isolate(behind, Duration::from_secs(3600));
    cluster.load(100);
    cluster.wait(TIMEOUT);
    cluster.network.heal();
    cluster.isolate(leader, Duration::from_secs(3600));
    let Cluster { nodes, wires, rng, shape, .. } = &mut cluster;
    nodes[damaged].crash(false, wires, rng);
    for shard in 0..shape.partitions {
        let place = damage::place_in_log(&nodes[damaged].disk, shard, rng);
        damage::deal(&mut nodes[damaged], damage::ALL[seed as usize % 3], place, rng);
    }
    cluster.wait(8 * TIMEOUT);
    cluster.finish(Some(damaged))
}

/// A leader is cut off under load.
pub fn isolated_leader(seed: u64) -> u64 {
    let mut cluster = Cluster::new(seed, Shape::random(3, seed), false);
    let leader = cluster.leader(0).unwrap();
    cluster.load(200);
    cluster.isolate(leader, 4 * TIMEOUT);
    cluster.load(100);
    cluster.finish(None)
}

/// The only partition's leader is cut off while its clock stands still, so it never learns of its successor. Subscribers
/// that have had messages from that successor then come back to it.
pub fn deposed_leader(seed: u64) -> u64 {
    let mut cluster = Cluster::new(seed, Shape { partitions: 1, ..Shape::random(3, seed) }, false);
    let old = cluster.leader(0).unwrap();
    cluster.isolate(old, Duration::from_secs(3600));
    cluster.nodes[old].clock_stopped_until = cluster.now + Duration::from_secs(3600);
    let other = |it: &Cluster| it.leader(0).filter(|&node| node != old && it.nodes[node].is_open());
    cluster.until("another node serves", |it| other(it).is_some());
    let new = other(&cluster);
    cluster.clients.paused = (0..cluster.clients.subscribers.len()).collect();
    cluster.move_clients([new, new]);
    cluster.load(200);
    cluster.move_clients([new, Some(old)]);
    cluster.clients.paused.clear();
    cluster.wait(3 * TIMEOUT);
    cluster.move_clients([new, new]);
    cluster.finish(None)
}

impl Cluster {
    fn load(&mut self, rounds: u32) {
        (0..rounds).for_each(|_| self.round_with_load());
    }

    /// Breaks the native clients' connections, and has the publishers and the subscribers connect to these nodes.
    pub(super) fn move_clients(&mut self, pinned: [Option<usize>; 2]) {
        let Self { clients, wires, rng, now, .. } = self;
        clients.pinned = pinned;
        let peers = clients.publishers.iter_mut().map(|it| &mut it.peer);
        peers.chain(clients.subscribers.iter_mut().map(|it| &mut it.peer)).for_each(|peer| peer.cut(*now, wires, rng));
        clients.hang_up_unused(wires);
    }

    fn isolate(&mut self, node: usize, time: Duration) {
        for other in 0..self.nodes.len() {
            [(node, other), (other, node)]
                .into_iter()
                .for_each(|(from, to)| self.network.cut(from, to, self.now + time));
        }
    }

    pub(super) fn inject_fault(&mut self, victim: Option<usize>, may_fill: bool) {
        let [any, other] = [(); 2].map(|()| self.rng.usize(..self.nodes.len()));
        let group = self.rng.usize(..self.shape.partitions);
        let index = self.leader(group).filter(|_| self.rng.bool()).unwrap_or(any);
        let (time, is_whole) = (TIMEOUT.mul_f64(4.0 * self.rng.f64()), self.is_whole());
        let (now, Self { nodes, clients, network, wires, rng, shape, operator, .. }) = (self.now, &mut *self);
        let (node, until, subscriber) = (&mut nodes[index], now + time, rng.usize(..clients.subscribers.len()));
        match rng.u8(..if shape.spares > 0 { 30 } else { 25 }) {
            0..3 => clients.cut_one(now, wires, rng),
            3 => {
                clients.subscribers[subscriber].peer.cut(now, wires, rng);
                clients.subscribers[subscriber].restart(Peer::new(now, rng), false);
            }
            4 => _ = clients.paused.remove(&subscriber) || clients.paused.insert(subscriber),
            5 | 6 => network.reset_one(rng),
            7 => network.cut(index, other, until),
            8 => network.cut(other, index, until),
            9 => [(index, other), (other, index)].into_iter().for_each(|(from, to)| network.cut(from, to, until)),
            10 => self.isolate(index, time),
            // The node stops now, or in the middle of some job.
            11 | 12 => _ = node.disk.state().fail_at.get_or_insert(rng.u32(..12)),
            13 => node.is_stopping = node.server.is_some(),
            14 => node.paused_until = until,
            // A virtual machine that is suspended does not count that time.
            15 => (node.paused_until, node.clock_stopped_until) = (until, until),
            16 => {
                node.clock_stopped_until = until + 2 * TIMEOUT;
                self.isolate(index, time + 2 * TIMEOUT);
            }
            // A step back may put expiries off by as much, so the steps of a run must add up to less than its time limit.
            17 => node.wall.0 = node.wall.0.saturating_add_signed(rng.i64(-10_000..10_000)),
            18 if rng.bool() => self.cut_power_to_all(),
            19 | 20 if may_fill => {
                let mut disk = node.disk.state();
                disk.capacity = (rng.u8(..4) > 0).then(|| disk.used() + rng.usize(..4) * Storage::MIN_SEGMENT);
                clients.was_full = true;
            }
            24 => operator.balance(nodes, rng),
            25..28 => operator.grow(nodes, rng),
            28 | 29 => operator.remove(nodes, NodeId(any as u8), rng),
            21..24 if victim.is_some() || is_whole => {
                let node = &mut nodes[victim.unwrap_or(index)];
                let damage = if victim.is_some() { rng.choice(damage::ALL).unwrap() } else { Damage::Wiped };
                if !matches!(damage, Damage::FlippedBit) || rng.bool() {
                    node.crash(rng.bool(), wires, rng);
                }
                damage::deal(node, damage, damage::any_place(&node.disk, shape.partitions, rng), rng);
            }
            _ => {}
        }
    }
}
