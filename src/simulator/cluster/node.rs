//! A simulated node owns its disk, its clocks and, while it runs, its shards. It does what the control thread would.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::{ADDRESSES, TIMEOUT};
use crate::broker::{self, ClusterView};
use crate::catalog::Catalog;
use crate::cluster::{Failover, Founding, GroupReport, NodeId, Seat};
use crate::config::Config;
use crate::data_dir::DataDirError;
use crate::data_dir::cluster::{self, Charter, Holding};
use crate::log::DiskError;
use crate::partition::store::replicated;
use crate::placement::ShardId;
use crate::session::{Phase, Sessions};
use crate::simulator::disk::FakeDisk;
use crate::simulator::server::Server;
use crate::simulator::shard::{Outputs, Shard};
use crate::simulator::wire::Wires;
use crate::time::{Clock, Time};

pub struct Node {
    pub id: NodeId,
    pub disk: FakeDisk,
    pub server: Option<Server>,
    /// It counts the node's starts, so that a link knows whether its other end is still the same process.
    pub starts: u32,
    /// It does not start, does nothing, and has a monotonic clock that stands still, each until this time.
    pub down_until: Instant,
    pub paused_until: Instant,
    pub clock_stopped_until: Instant,
    /// What its system's clock shows.
    pub wall: Time,
    /// It has been asked to stop, as by SIGTERM.
    pub is_stopping: bool,
    has_failed: bool,
}

impl Node {
    pub fn new(id: NodeId, now: Instant) -> Self {
        let (disk, server, starts, is_stopping, has_failed) = Default::default();
        let wall = Time(1_800_000_000_000);
        Self {
            id,
            disk,
            server,
            starts,
            down_until: now,
            paused_until: now,
            clock_stopped_until: now,
            wall,
            is_stopping,
            has_failed,
        }
    }

    pub fn address(&self) -> &'static str {
        ADDRESSES[self.id.index()]
    }

    pub fn pass_time(&mut self, now: Instant, millis: u64) {
        let lost = if now <= self.clock_stopped_until { millis } else { 0 };
        self.wall.0 += millis - lost;
        if let Some(server) = &mut self.server {
            server.lag += Duration::from_millis(lost);
            server.wall = Some(self.wall);
        }
    }

    /// Ends the process at once. With `loses_power`, any part of what is not synced is gone.
    pub fn crash(&mut self, loses_power: bool, wires: &mut Wires, rng: &mut Rng) {
        let shards = self.server.take().into_iter().flat_map(|server| server.shards);
        shards.for_each(|shard| shard.wires().for_each(|wire| wires[wire].is_closed = true));
        self.disk.state().recover(loses_power, rng);
        (self.is_stopping, self.has_failed) = (false, false);
    }

    /// Starts the process, which fails if the disk stops or is full.
    pub fn start(
        &mut self,
        (charter, roster): (&Charter, &crate::catalog::Roster),
        config: &Config,
        now: Instant,
        rng: &mut Rng,
    ) -> Result<(), DataDirError> {
        if !matches!(cluster::holding(&self.disk, self.address())?, Holding::Cluster(_)) {
            cluster::join(&self.disk, charter, roster, self.address(), rng.u64(..))?;
        }
        let copies = cluster::open(&self.disk, &config.storage, rng.u64(..))?;
        let founding = Founding { id: charter.id, boot: charter.boot, placement: charter.placement(), secret: [0; 16] };
        let nodes = Vec::from_iter(
            roster.nodes.iter().map(|it| broker::Node { address: it.address.clone(), urls: Vec::new() }),
        );
        let shard = |(shard, copy)| {
            let setup = Failover::standby_setup(&founding, config.into(), &Catalog::default());
            let mut sessions =
                Sessions::new(ShardId(0), setup, replicated::no_store(), Clock::new(now, self.wall), now);
            sessions.broker.cluster =
                Some(Box::new(ClusterView { nodes: nodes.clone(), own: self.id.index(), ..Default::default() }));
            let (mut new, seat) = (Shard::new(sessions), Seat { node: self.id, group: shard, timeout: TIMEOUT });
            new.cluster = Some((
                Failover::new(
                    seat,
                    &Vec::from_iter((0..nodes.len() as u8).map(NodeId)),
                    founding.clone(),
                    copy,
                    rng.u64(..),
                    now,
                ),
                Outputs::default(),
            ));
            new
        };
        let server =
            self.server.insert(Server::of_shards(founding.placement.shards().zip(copies).map(shard).collect()));
        (server.wall, self.starts) = (Some(self.wall), self.starts + 1);
        Ok(())
    }

    pub fn is_running(&self, now: Instant) -> bool {
        self.server.is_some() && self.paused_until <= now
    }

    /// Gives some of its shards a turn, and runs some of its disk's jobs.
    pub fn step(&mut self, now: Instant, wires: &mut Wires, rng: &mut Rng) {
        let Some(server) = self.server.as_mut().filter(|_| self.paused_until <= now) else { return };
        for _ in 0..server.shards.len() {
            server.run_turn(now, wires, rng);
            match server.run_job(&self.disk, rng) {
                Ok(_) => {}
                // A damaged copy needs room for a new manifest. Without that the process ends, as its start would.
                Err(DiskError::Io { action: "create", path, cause })
                    if cause.kind() == ErrorKind::StorageFull && path.ends_with(".manifest.new") =>
                {
                    return self.has_failed = true;
                }
                Err(error) => return assert!(self.disk.state().has_stopped(), "{error}"),
            }
        }
        let tenure = |shard: &Shard| shard.cluster.as_ref()?.0.tenure();
        let is_serving =
            tenure(&server.shards[0]).is_some_and(|term| server.shards.iter().all(|it| tenure(it) == Some(term)));
        for Shard { sessions, cluster, is_woken, .. } in &mut server.shards {
            sessions.broker.cluster.as_mut().unwrap().is_open |= is_serving;
            if self.is_stopping && sessions.phase == Phase::Serving {
                cluster.as_mut().unwrap().0.stop(now - server.lag, sessions);
                *is_woken = true;
            }
        }
    }

    /// Whether its process has ended by itself.
    pub fn has_exited(&self) -> bool {
        let has_stopped = |server: &Server| server.shards.iter().all(|shard| shard.sessions.phase == Phase::Stopped);
        self.has_failed || self.disk.state().has_stopped() || self.server.as_ref().is_some_and(has_stopped)
    }

    pub fn reports(&self) -> Vec<GroupReport> {
        let shards = self.server.iter().flat_map(|server| &server.shards);
        shards.map(|shard| shard.cluster.as_ref().unwrap().0.report(&shard.sessions)).collect()
    }

    /// Whether it lets clients in, though it may have been replaced.
    pub fn is_open(&self) -> bool {
        self.server.as_ref().is_some_and(|server| server.brokers().all(|it| it.cluster.as_ref().unwrap().is_open))
    }
}
