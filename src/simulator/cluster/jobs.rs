//! This scenario owns a cluster that runs the scheduled, retried and ordered jobs through the faults of `faults::run`.

use std::collections::BTreeSet;
use std::time::Instant;

use super::clients::choose;
use super::{Cluster, Shape, TIME_LIMIT};
use crate::address::Subject;
use crate::partition::store::Store;
use crate::simulator::jobs::{self, Clients, Clocks, FAMILY, Stage};

const ROUNDS: u32 = 1000;
/// How many milliseconds a home's clock may be behind the cluster's, and so one owner's time behind the next one's.
const MAX_LAG: u64 = 250;

struct Run {
    cluster: Cluster,
    clients: Clients,
    /// The partition that has all the jobs.
    group: usize,
    started: Instant,
    /// The terms in which that partition has had an owner, and the nodes that had one after the last round.
    terms: BTreeSet<u64>,
    owners: Vec<usize>,
    /// What each node's wall clock showed after the last round.
    walls: Vec<u64>,
    /// The sum of all the steps of the nodes' wall clocks, and of the times for which their clocks have stood still.
    skew: u64,
    /// How far the changes of owner may have moved the jobs' time on, all in all.
    leeway: u64,
    /// What the owner's wall clock has last shown. Of two owners, the one that is ahead counts.
    owners_wall: u64,
    /// The most that any node's wall clock has shown.
    highest_wall: u64,
}

/// Panics if the cluster breaks a guarantee.
pub fn jobs(seed: u64) -> u64 {
    let mut run = Run::new(seed);
    run.until("the jobs' clients are set up", |it| it.clients.is_set_up());
    run.clients.publish_stuck(&mut run.cluster.rng);

    run.cluster.has_faults = true;
    let rng = &mut run.cluster.rng;
    let (victim, odds) = (rng.bool().then(|| rng.usize(..3)), rng.choice([60, 150]).unwrap());
    for round in 0..ROUNDS {
        let Run { cluster, clients, group, .. } = &mut run;
        if cluster.rng.u32(..odds) == 0 {
            cluster.inject_fault(victim, false);
        }
        if cluster.rng.u32(..4 * odds) == 0 {
            clients.cut_one(cluster.now, &mut cluster.wires, &mut cluster.rng);
        }
        if cluster.rng.u8(..16) == 0 {
            clients.publish(&mut cluster.rng);
        }
        // Every run has a failover, whatever the other faults hit.
        if let Some(leader) = (round == ROUNDS / 2).then(|| cluster.leader(*group)).flatten() {
            cluster.nodes[leader].disk.state().fail_at = Some(0);
        }
        run.round();
    }

    run.cluster.end_faults();
    // The operator sets the clocks, or a set time by a clock that was ahead would hold the run up for long.
    run.cluster.nodes.iter_mut().for_each(|node| node.wall.0 = run.highest_wall);
    run.clients.stage = Stage::Finishing;
    run.until("all but the stuck key's jobs are done", |it| it.clients.missing().is_none());
    run.clients.stage = Stage::Unstuck;
    run.until("all jobs are done", |it| {
        it.cluster.is_whole() && it.store_of(it.group).is_some_and(|store| it.clients.is_done(store))
    });
    run.clients.check_stream((0..run.cluster.shape.partitions).filter_map(|group| run.store_of(group)));
    run.cluster.finish(victim)
}

impl Run {
    /// The cluster's usual clients are there too, and publish nothing.
    fn new(seed: u64) -> Self {
        let mut cluster = Cluster::founded(seed, Shape::random(3, seed), false);
        cluster.config = jobs::config(&mut cluster.rng);
        cluster.until("the cluster is whole", Cluster::is_whole);
        cluster.until("the clients are set up", |it| it.clients.is_set_up() && it.is_balanced());
        let Cluster { nodes, now, wires, rng, charter, .. } = &mut cluster;
        let mut clients = Clients::new(*now, rng);
        clients.create_stream(*now, nodes[0].server.as_mut().unwrap(), wires, rng);
        let group = charter.placement().owner(Subject::new(FAMILY).unwrap().into()).index();
        let (started, walls) = (*now, Vec::from_iter(nodes.iter().map(|node| node.wall.0)));
        let (terms, owners, skew, leeway, owners_wall, highest_wall) = Default::default();
        Self { cluster, clients, group, started, terms, owners, walls, skew, leeway, owners_wall, highest_wall }
    }

    fn store_of(&self, group: usize) -> Option<&Store> {
        let node = &self.cluster.nodes[self.cluster.leader(group)?];
        Some(node.groups()[group].store())
    }

    fn round(&mut self) {
        let before = self.cluster.now;
        self.cluster.round();
        let clocks = self.read_clocks((self.cluster.now - before).as_millis() as u64);
        let Cluster { nodes, now, wires, rng, .. } = &mut self.cluster;
        self.clients.step(clocks, wires, rng, |peer, wires, rng| {
            let server = if peer.wire().is_none() { choose(nodes, None, rng) } else { None };
            peer.drive(*now, server, wires, rng);
        });
    }

    /// Gives the most that an owner's clocks may have shown in a round, which has taken `millis`.
    fn read_clocks(&mut self, millis: u64) -> Clocks {
        let nodes = &self.cluster.nodes;
        for (node, wall) in nodes.iter().zip(&mut self.walls) {
            self.skew += node.wall.0.abs_diff(*wall + millis);
            (*wall, self.highest_wall) = (node.wall.0, node.wall.0.max(self.highest_wall));
        }
        let mut owners = Vec::new();
        for (index, node) in nodes.iter().enumerate() {
            let Some(group) = node.groups().get(self.group).copied().filter(|it| it.owner().is_some()) else {
                continue;
            };
            owners.push(index);
            // An owner's time runs evenly, so only a new one can be ahead. No home's clock is ever set back, so each
            // fault of a clock may show at every later change of owner.
            if self.terms.insert(group.report().term) {
                self.leeway += MAX_LAG + self.skew;
            }
        }
        // An owner may have fired a job in the round in which it has ended.
        let walls = self.owners.iter().chain(&owners).map(|&index| nodes[index].wall.0);
        self.owners_wall = walls.max().unwrap_or(self.owners_wall);
        self.owners = owners;
        Clocks { time: (self.cluster.now - self.started).as_millis() as u64 + self.leeway, wall: self.owners_wall }
    }

    fn until(&mut self, what: &str, is_done: impl Fn(&Self) -> bool) {
        let deadline = self.cluster.now + TIME_LIMIT;
        while !is_done(self) {
            assert!(self.cluster.now < deadline, "gave up waiting until {what}: {:?}", self.clients.missing());
            (0..8).for_each(|_| self.round());
        }
    }
}
