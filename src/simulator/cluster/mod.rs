//! This scenario owns whole clusters: their nodes, the network between those, and the clients of the other scenarios.
//!
//! The clients check, as they do against one broker, that nothing acknowledged is lost and that nothing comes twice.

mod clients;
mod damage;
mod faults;
mod jobs;
mod ledger;
mod moves;
mod network;
mod node;
mod operator;

use std::time::{Duration, Instant};

use clients::Clients;
use fastrand::Rng;
pub use faults::{damaged_minority, deposed_leader, isolated_leader, large, lost_founder, power_cut_on_all, run};
pub use jobs::jobs;
use ledger::Ledger;
pub use moves::maintenance;
use network::Network;
use node::Node;
use operator::Operator;

use super::amqp::Applications;
use super::jobs::FAMILY;
use super::replay::{self, Omissions};
use super::server::Server;
use super::wire::Wires;
use super::world;
use crate::cluster::{CopyState, GroupReport, NodeId};
use crate::config::{Config, Storage};
use crate::data_dir::cluster::{Charter, Founders, Holding, found, holding};
use crate::data_dir::{self, DataDirError, Layout};
use crate::log::DiskError;
use crate::time::Clock;

/// A round takes 3 ms on average, and a commit about six rounds.
const TIMEOUT: Duration = Duration::from_millis(250);
/// How long the cluster may take to finish, in the simulator's time, once nothing goes wrong any more.
const TIME_LIMIT: Duration = Duration::from_secs(40);

/// How large a cluster is at its founding, and how many more nodes could join.
#[derive(Clone, Copy)]
struct Shape {
    founders: usize,
    spares: usize,
    shards: usize,
    partitions: usize,
    copies: usize,
}

impl Shape {
    fn random(founders: usize, seed: u64) -> Self {
        let mut rng = Rng::with_seed(!seed);
        let (shards, partitions) = (rng.usize(1..=2), rng.choice([1, 2, 3, 3, 4]).unwrap());
        Self { founders, spares: 0, shards, partitions, copies: if founders >= 5 && rng.bool() { 5 } else { 3 } }
    }
}

struct Cluster {
    rng: Rng,
    shape: Shape,
    operator: Operator,
    now: Instant,
    config: Config,
    charter: Charter,
    nodes: Vec<Node>,
    /// The directory of each node's logs, as of its last start.
    logs: Vec<String>,
    network: Network,
    wires: Wires,
    clients: Clients,
    ledger: Ledger,
    /// A node's start may be cut off too.
    has_faults: bool,
}

impl Cluster {
    /// Founds a cluster, and sets its clients up. Only one that `is_varied` has faults meanwhile, and all kinds of clients.
    fn new(seed: u64, shape: Shape, is_varied: bool) -> Self {
        let mut cluster = Self::founded(seed, shape, is_varied);
        cluster.until("the cluster is whole", Self::is_whole);
        cluster.until("the clients are set up", |it| it.clients.is_set_up());
        if !is_varied {
            cluster.until("the leaders are spread", Self::is_balanced);
        }
        cluster.clients.streams.iter_mut().for_each(|streams| streams.next_pull = Some(cluster.now));
        cluster
    }

    /// Goes only as far as the founder's directory.
    fn founded(seed: u64, shape: Shape, is_varied: bool) -> Self {
        let (mut rng, now, mut wires) = (Rng::with_seed(seed), Instant::now(), Wires::new());
        let mut config = Config::parse(world::CONFIG.as_bytes()).unwrap();
        config.storage.cache = rng.choice([0, 20_000, 1 << 20]).unwrap();
        config.storage.stream_file = rng.choice([4 << 10, 4 << 10, 32 << 10]).unwrap();
        config.limits.drain_timeout = TIMEOUT;
        let mut clients = Clients::new(now, &mut rng);
        clients.amqp = (is_varied && seed % 3 == 1).then(Applications::default);
        clients.streams = (is_varied && seed % 3 == 2).then(Default::default);
        clients.streams.iter_mut().for_each(|streams| streams.set_up(&mut wires));
        let count = shape.founders + shape.spares;
        let nodes = Vec::from_iter((0..count as u8).map(|id| Node::new(NodeId(id), now)));
        let Shape { shards, partitions, copies, .. } = shape;
        let charter = Charter { id: 0, founding: 0, boot: 0, shards, partitions, copies, spreads: [].into() };
        let (network, logs, (operator, ledger)) =
            (Network::new(count, shape.shards), vec![String::new(); count], Default::default());
        let has_faults = is_varied;
        let mut cluster = Self {
            rng,
            shape,
            operator,
            now,
            config,
            charter,
            nodes,
            logs,
            network,
            wires,
            clients,
            ledger,
            has_faults,
        };
        let founder = cluster.rng.usize(..shape.founders);
        if is_varied && cluster.rng.u8(..3) == 0 {
            cluster.run_alone(founder);
        }
        cluster.found(founder);
        cluster
    }

    fn layout(&self) -> Layout {
        Layout { shards: Some(self.shape.shards), default_shards: 1, spreads: Default::default() }
    }

    /// Gives the founder data, by running it as a single node first.
    fn run_alone(&mut self, founder: usize) {
        let layout = Layout { shards: Some(self.rng.usize(1..=3)), ..self.layout() };
        let (now, Self { nodes, clients, wires, rng, config, .. }, mut rounds) = (self.now, self, 0);
        let opened = data_dir::open(&nodes[founder].disk, &layout, &config.storage, rng.u64(..)).unwrap();
        let mut server = Server::new(opened, config, Clock::new(now, nodes[founder].wall), now);
        // The clients take any broker that has a view of a cluster and is open for one that serves.
        let view = crate::broker::ClusterView { nodes: vec![Default::default()], is_open: true, ..Default::default() };
        server.shards.iter_mut().for_each(|shard| shard.sessions.broker.cluster = Some(Box::new(view.clone())));
        nodes[founder].server = Some(server);
        while rounds < 200 {
            if rounds > 0 || clients.is_set_up() {
                rounds += 1;
                (rng.u8(..6) == 0).then(|| clients.publish(wires, rng));
            }
            nodes[founder].step(now, wires, rng);
            clients.step(nodes, now, wires, rng);
        }
        nodes[founder].crash(true, wires, rng);
    }

    fn found(&mut self, founder: usize) {
        let (Shape { founders, partitions, copies, .. }, layout) = (self.shape, self.layout());
        let addresses = self.nodes[..founders].iter().map(|it| it.address.clone()).collect();
        let founders = Founders { addresses, partitions: Some(partitions), copies: Some(copies), protocol: 1 };
        let (node, rng) = (&mut self.nodes[founder], &mut self.rng);
        self.charter = loop {
            if let Holding::Cluster(charter) = holding(&node.disk, &node.address).unwrap() {
                self.operator = Operator::new(data_dir::cluster::standing(&node.disk).unwrap().roster);
                break charter;
            }
            node.disk.state().fail_at = (self.has_faults && rng.u8(..3) == 0).then(|| rng.u32(1..60));
            if let Err(error) =
                found(&node.disk, &layout, &self.config.storage, (&founders, &node.address), rng.u64(..))
            {
                assert!(node.disk.state().has_stopped(), "{error}");
            }
            node.crash(true, &mut self.wires, rng);
        };
    }

    /// Lets a few milliseconds pass, in which every node, link and client may take a step.
    fn round(&mut self) {
        let millis = self.rng.u64(1..=5);
        self.now += Duration::from_millis(millis);
        let Self { rng, now, nodes, wires, .. } = self;
        for (node, logs) in nodes.iter_mut().zip(&mut self.logs) {
            node.pass_time(*now, millis);
            if !self.operator.roster.nodes.iter().any(|it| it.id == node.id) {
                // A node that has been removed stops, and may come back empty.
                if node.server.is_some() && !node.has_exited() {
                    node.is_stopping = true;
                    node.step(*now, wires, rng);
                } else if node.roster.take().is_some() {
                    node.crash(false, wires, rng);
                    node.disk = Default::default();
                }
            } else if node.has_exited() {
                node.crash(rng.bool(), wires, rng);
                node.down_until = *now + TIMEOUT.mul_f64(3.0 * rng.f64() * rng.f64());
            } else if node.server.is_none() && node.down_until <= *now {
                node.disk.state().fail_at = (self.has_faults && rng.u8(..6) == 0).then(|| rng.u32(1..60));
                match node.start((&self.charter, &self.operator.roster), &self.config, *now, rng) {
                    Ok(()) => *logs = damage::logs_of(&node.disk).unwrap_or_default(),
                    Err(_) if node.disk.state().has_stopped() => {}
                    // Nothing shows any more that the directory was a cluster's, so its operator empties it.
                    Err(DataDirError::Disk(DiskError::Damaged(_)))
                        if !damage::has_whole_manifest(&node.disk, self.shape.partitions) =>
                    {
                        node.disk = Default::default()
                    }
                    Err(error) => {
                        assert!(node.disk.state().capacity.is_some(), "{error}");
                        node.down_until = *now + TIMEOUT;
                    }
                }
            } else {
                node.step(*now, wires, rng);
                self.ledger.check(node, logs);
                // A disk that fails while a log grows looks full.
                self.clients.was_full |=
                    node.disk.state().has_stopped() && node.reports().iter().any(|it| it.is_disk_full);
            }
        }
        self.network.step(nodes, *now, rng);
        self.operator.step(nodes, rng);
        self.clients.step(nodes, *now, wires, rng);
    }

    fn round_with_load(&mut self) {
        // Clients that can reach nobody publish less, or they would only pile up messages for the end.
        if self.rng.u8(..if self.serving().is_some() { 8 } else { 64 }) == 0 {
            self.clients.publish(&mut self.wires, &mut self.rng);
        }
        self.round();
    }

    fn wait(&mut self, time: Duration) {
        let end = self.now + time;
        self.until("the time is up", |it| it.now >= end);
    }

    fn until(&mut self, what: &str, is_done: impl Fn(&Self) -> bool) {
        self.run_until(what, is_done, Self::round);
    }

    fn run_until(&mut self, what: &str, is_done: impl Fn(&Self) -> bool, round: impl Fn(&mut Self)) {
        let deadline = self.now + TIME_LIMIT;
        while !is_done(self) {
            let reports = || Vec::from_iter(self.nodes.iter().map(Node::describe));
            assert!(self.now < deadline, "gave up waiting until {what}: {:?} {:?}", self.clients.missing(), reports());
            (0..8).for_each(|_| round(self));
        }
    }

    fn serving(&self) -> Option<usize> {
        self.nodes.iter().position(Node::is_open)
    }

    /// Gives the node whose owner of a partition serves in the latest term.
    fn leader(&self, group: usize) -> Option<usize> {
        let term =
            |node: &Node| node.groups().get(group).map(|it| it.report()).filter(|it| it.is_serving).map(|it| it.term);
        self.nodes
            .iter()
            .enumerate()
            .filter_map(|(place, node)| Some((term(node)?, place)))
            .max()
            .map(|(_, place)| place)
    }

    /// Whether every node serves, and every group has just its wanted copies in step, as `corecast cluster status` would find.
    fn is_whole(&self) -> bool {
        let (roster, all) = (&self.operator.roster, Vec::from_iter(self.nodes.iter().map(Node::reports)));
        let is_in_step = |(group, wanted): (usize, &Vec<NodeId>)| {
            let Some(leader): Option<&GroupReport> = self.leader(group).map(|node| &all[node][group]) else {
                return false;
            };
            leader.copies.len() == wanted.len()
                && leader.copies.iter().all(|copy| {
                    let own = all[copy.node.index()].get(group).map(|it| (it.id, it.term));
                    wanted.contains(&copy.node)
                        && copy.state == CopyState::InStep
                        && own == Some((copy.id, leader.term))
                })
        };
        roster.nodes.iter().all(|it| !it.is_leaving && self.nodes[it.id.index()].is_open())
            && roster.copies.iter().enumerate().all(is_in_step)
    }

    fn is_balanced(&self) -> bool {
        let leads = |(group, nodes): (usize, &Vec<NodeId>)| self.leader(group) == Some(nodes[0].index());
        self.is_whole() && self.operator.roster.copies.iter().enumerate().all(leads)
    }

    fn cut_power_to_all(&mut self) {
        self.nodes.iter_mut().for_each(|node| node.crash(true, &mut self.wires, &mut self.rng));
    }

    fn end_faults(&mut self) {
        self.network.heal();
        for node in &mut self.nodes {
            (node.paused_until, node.clock_stopped_until, node.disk.state().capacity) = (self.now, self.now, None);
            node.disk.state().fail_at.take_if(|left| *left > 0);
        }
        (self.has_faults, self.clients.pinned, self.clients.paused) = Default::default();
        self.clients.hang_up_unused(&mut self.wires);
    }

    /// Ends the faults, and checks that all arrives, and that every node but a damaged `victim` then has all the data.
    fn finish(mut self, victim: Option<usize>) -> u64 {
        self.end_faults();
        self.until("all is delivered", |it| it.clients.missing().is_none());
        for stamp in self.clients.subscribers.iter().flat_map(|subscriber| &subscriber.seen) {
            assert_eq!(self.clients.model.0[stamp].answer, Some(true), "{stamp:?} was delivered");
        }
        self.clients.streams.iter_mut().for_each(|streams| streams.next_pull = None);
        self.until("the cluster is whole", Self::is_whole);
        self.wait(4 * TIMEOUT);
        self.until("every copy has all", |it| it.is_whole() && it.is_quiet() && it.clients.missing().is_none());
        self.check_disks(victim);
        self.rng.get_seed()
    }

    /// Whether every copy knows all of its leader's log to be committed and has deleted the same, and no other node has any.
    fn is_quiet(&self) -> bool {
        self.operator.roster.copies.iter().enumerate().all(|(group, wanted)| {
            let range = |node: &NodeId| {
                let log = &self.nodes[node.index()].groups()[group].store().log;
                (log.is_idle() && !log.owes() && log.committed() == log.end())
                    .then(|| (log.manifest().start, log.end()))
            };
            let others = self.operator.roster.nodes.iter().filter(|it| !wanted.contains(&it.id));
            range(&wanted[0]).is_some()
                && wanted.iter().all(|node| range(node) == range(&wanted[0]))
                && others.into_iter().all(|it| !self.nodes[it.id.index()].reports()[group].has_copy)
        })
    }

    /// Checks that each copy's disk gives its owner's state, and after a power cut is whole and small.
    fn check_disks(&mut self, victim: Option<usize>) {
        let roster = &self.operator.roster;
        let omissions = Omissions { counts: self.clients.was_full, keys: true, ..Omissions::default() };
        for (group, wanted) in roster.copies.iter().enumerate().filter(|&(group, _)| self.leader(group) != victim) {
            let owner = &self.nodes[self.leader(group).unwrap()].groups()[group].owner().unwrap().sessions.broker;
            for node in wanted.iter().filter(|node| Some(node.index()) != victim) {
                replay::check(&self.nodes[node.index()].disk, group, owner.store(), owner.catalog(), omissions);
            }
        }
        let healthy =
            || self.nodes.iter().filter(|node| Some(node.id.index()) != victim && roster.node(node.id).is_some());
        let stored = self.clients.streams.as_ref().map(|streams| streams.check_stored());
        for node in healthy() {
            node.disk.state().recover(true, &mut self.rng);
            let report = data_dir::check(&node.disk, &self.config.storage).unwrap();
            assert_eq!(report.damage, []);
            if roster.copies.iter().all(|wanted| wanted.contains(&node.id)) {
                let durables = report.durables.keys().filter(|it| &*it.name != FAMILY).count();
                assert_eq!((durables, report.streams.get("all").copied()), (5, stored));
            }
            let used = node.disk.state().used();
            assert!(used <= report.shards * 30 * Storage::MIN_SEGMENT, "{used} bytes are left");
        }
    }
}
