//! A simulated node owns its disk, its clocks and, while it runs, its shards. It does what the control thread would.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::TIMEOUT;
use crate::catalog::{NodeId, Roster};
use crate::cluster::{Founding, Group, GroupReport, Member, Start};
use crate::config::Config;
use crate::data_dir::DataDirError;
use crate::data_dir::cluster::{self, Charter, Holding};
use crate::log::DiskError;
use crate::session::Phase;
use crate::simulator::disk::FakeDisk;
use crate::simulator::server::Server;
use crate::simulator::shard::{Outputs, Shard};
use crate::simulator::wire::Wires;
use crate::time::{Clock, Time};

pub struct Node {
    pub id: NodeId,
    pub address: String,
    /// The latest roster that it knows, unless it has never started.
    pub roster: Option<Arc<Roster>>,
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
            address: format!("{}:1", char::from(b'a' + id.0)),
            roster: None,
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

    /// Starts the process, which fails if the disk stops or is full. A node that has known no roster is told `latest`.
    pub fn start(
        &mut self,
        (charter, latest): (&Charter, &Arc<Roster>),
        config: &Config,
        now: Instant,
        rng: &mut Rng,
    ) -> Result<(), DataDirError> {
        if !matches!(cluster::holding(&self.disk, &self.address)?, Holding::Cluster(_)) {
            cluster::join(&self.disk, charter, latest, &self.address, rng.u64(..))?;
            self.roster = None;
        }
        let (copies, roster) =
            (cluster::open(&self.disk, &config.storage, rng.u64(..))?, self.roster.get_or_insert(latest.clone()));
        let founding = Founding { id: charter.id, boot: charter.boot, placement: charter.placement(), secret: [0; 16] };
        let start =
            Start { founding, node: self.id, roster: roster.clone(), timeout: TIMEOUT, copies, seed: rng.u64(..) };
        let shard = |start| {
            let (member, home) = Member::new(start, config.into(), Clock::new(now, self.wall), now);
            let mut shard = Shard::new(home);
            shard.cluster = Some((member, Outputs::default()));
            shard
        };
        let server = self.server.insert(Server::of_shards(start.split().into_iter().map(shard).collect()));
        (server.wall, self.starts) = (Some(self.wall), self.starts + 1);
        Ok(())
    }

    /// Takes a roster from another node's greeting, or from one of its own shards.
    pub fn learn(&mut self, roster: &Arc<Roster>) {
        if self.roster.as_ref().is_some_and(|known| known.version < roster.version) {
            self.roster = Some(roster.clone());
            for Shard { sessions, cluster, .. } in self.server.iter_mut().flat_map(|it| &mut it.shards) {
                cluster.iter_mut().for_each(|(member, _)| member.set_roster(sessions, roster));
            }
        }
    }

    /// Whether its roster has another node.
    pub fn knows(&self, other: NodeId) -> bool {
        self.roster.as_ref().is_some_and(|roster| roster.node(other).is_some())
    }

    fn members(&self) -> impl Iterator<Item = &Member> {
        self.server.iter().flat_map(|it| &it.shards).filter_map(|it| Some(&it.cluster.as_ref()?.0))
    }

    /// Gives its part in each group, in the order of the partitions.
    pub fn groups(&self) -> Vec<&Group> {
        let mut all = Vec::from_iter(self.members().flat_map(Member::groups));
        all.sort_by_key(|group| group.seat().group);
        all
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
        let is_leased = server.shards.iter().all(|it| it.cluster.as_ref().is_none_or(|it| it.0.is_leased()));
        for Shard { sessions, cluster, is_woken, .. } in &mut server.shards {
            sessions.broker.cluster.as_mut().unwrap().is_open |= is_leased;
            if self.is_stopping && sessions.phase == Phase::Serving {
                cluster.as_mut().unwrap().0.stop(now - server.lag, sessions);
                *is_woken = true;
            }
        }
        let latest = self.members().map(Member::roster).max_by_key(|it| it.version).cloned();
        latest.iter().for_each(|roster| self.learn(roster));
    }

    /// Whether its process has ended by itself.
    pub fn has_exited(&self) -> bool {
        self.has_failed
            || self.disk.state().has_stopped()
            || self.server.is_some() && self.members().all(Member::has_stopped)
    }

    pub fn reports(&self) -> Vec<GroupReport> {
        self.groups().into_iter().map(Group::report).collect()
    }

    /// Gives each group's term, and on its leader whether it serves and how the copies are doing.
    pub fn describe(&self) -> String {
        let group = |it: GroupReport| {
            let copies = Vec::from_iter(it.copies.iter().map(|copy| (copy.node.0, copy.state)));
            if copies.is_empty() { it.term.to_string() } else { format!("{} {} {copies:?}", it.term, it.is_serving) }
        };
        format!("open {}: {}", self.is_open(), Vec::from_iter(self.reports().into_iter().map(group)).join("; "))
    }

    /// Whether it lets clients in, though its lease may have been outlived.
    pub fn is_open(&self) -> bool {
        let is_open =
            |it: &Shard| it.sessions.phase == Phase::Serving && it.sessions.broker.cluster.as_ref().unwrap().is_open;
        self.server.as_ref().is_some_and(|server| server.shards.iter().all(is_open))
    }
}
