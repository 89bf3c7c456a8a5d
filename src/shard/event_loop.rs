//! A shard's loop. It sleeps on the ring, gives the sessions what has arrived, and runs a turn over the real sockets,
//! the mesh and the disk. Batches grow with the load by themselves, so there is no linger timer.

mod cluster;
mod tcp;
mod udp;

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use cluster::Cluster;
use io_uring::cqueue;
use rustix::time::{ClockId, clock_gettime};

use super::acceptor::Acceptor;
use super::buffers::Buffers;
use super::controls::ControlReceiver;
use super::disk::DiskThreads;
use super::layer::Layers;
use super::links::NewLink;
use super::mesh::{Mesh, MeshMessage};
use super::read_queue::ReadQueue;
use super::ring::{Completion, Ring, Token};
use super::socket::Socket;
use super::stats::ShardStats;
use super::udp::Udp;
use crate::broker::Summary;
use crate::catalog::{Roster, Tuning};
use crate::cluster::{ClusterIo, GroupReport, Member, Note};
use crate::connections::Output;
use crate::connections::Slot;
use crate::mesh::Batch;
use crate::partition::store::Job;
use crate::placement::ShardId;
use crate::session::{Action, Io, Phase, Sessions, turn};
use crate::time::{Reading, Timestamp};
use crate::transport::tls::Tls;

const ACCEPTING_SHARD: ShardId = ShardId(0);
/// How soon to try a full channel again.
const MESH_RETRY: Duration = Duration::from_micros(200);
/// Deadlines may be this late, so that those of many idle connections share a wake-up.
const TIMER_SLACK: Duration = Duration::from_millis(20);

/// After a turn that is no longer than this, a shard keeps a core that it shares.
const SHORT_TURN: Duration = Duration::from_micros(20);

pub struct EventLoop {
    ring: Ring,
    buffers: Buffers,
    bulk: Buffers,
    mesh: Mesh,
    disk: DiskThreads,
    /// It has listeners only on the accepting shard.
    acceptor: Acceptor,
    sessions: Sessions,
    sockets: Vec<Option<Socket>>,
    layers: Layers,
    /// UDP connections have slots as TCP ones do, but no entries in `sockets`.
    udp: Option<Box<Udp>>,
    udp_input: Vec<u8>,
    /// Connections with input, in the order of their turns.
    inputs: ReadQueue<(Slot, Input)>,
    /// Connections that wait for a receive buffer, in the order of their turns.
    starved: ReadQueue<Slot>,
    /// The results of sends whose long outputs wait for their turns to go on.
    long_sends: VecDeque<(Slot, io::Result<usize>)>,
    now: Instant,
    /// A shard of a node that is one of several has this.
    cluster: Option<Box<Cluster>>,
}

enum Input {
    Tcp(tcp::Input),
    Udp,
}

impl EventLoop {
    pub fn new(
        ring: Ring,
        [buffers, bulk]: [Buffers; 2],
        mesh: Mesh,
        disk: DiskThreads,
        acceptor: Acceptor,
        sessions: Sessions,
        cluster: Option<Box<Cluster>>,
    ) -> Self {
        let (sockets, layers, udp, udp_input, inputs, starved, long_sends) = Default::default();
        let now = Instant::now();
        Self {
            ring,
            buffers,
            bulk,
            mesh,
            disk,
            acceptor,
            sessions,
            sockets,
            layers,
            udp,
            udp_input,
            inputs,
            starved,
            long_sends,
            now,
            cluster,
        }
    }

    /// Connections that are open keep the TLS settings that they were accepted with.
    pub fn retune(&mut self, tuning: Tuning, tls: Option<Tls>) {
        (self.sessions.tls, self.acceptor.limit) = (tls, tuning.limits.connections);
        match &mut self.cluster {
            Some(cluster) => cluster.member.retune(&mut self.sessions, tuning),
            None => self.sessions.broker.retune(tuning),
        }
    }

    pub fn stats(&self) -> ShardStats {
        let mut summary = Summary::of(&self.sessions.broker);
        // A cluster's logs are not in the home's broker.
        for (_, report) in self.report_groups() {
            summary.disk_bytes += report.disk_bytes;
            summary.is_disk_full |= report.is_disk_full;
        }
        ShardStats {
            summary,
            cpu: clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default(),
            syncs: self.disk.syncs,
            connection_limit: self.acceptor.most(),
        }
    }

    pub fn start_accepting(&mut self) {
        self.acceptor.start(self.now);
    }

    /// `per_core` is how many shards take turns on this one's core.
    pub async fn run(mut self, control: ControlReceiver, per_core: usize) {
        self.sessions.share_core(per_core);
        let (mut completions, mut messages) = (Vec::new(), Vec::new());
        let mut reading = self.sessions.clock().read();
        self.mesh.waker().listen(&mut self.ring);
        while !self.cluster.as_ref().map_or(self.sessions.phase == Phase::Stopped, |it| it.member.has_stopped())
            || self.mesh.is_behind()
            || self.udp.as_ref().is_some_and(|udp| udp.is_sending())
        {
            self.enter_kernel();
            self.now = Instant::now();
            self.sessions.set_time(self.now);
            self.ring.reap(&mut completions);
            completions.drain(..).for_each(|completion| self.on_completion(&completion));
            self.continue_long_sends();
            self.mesh.receive(&mut messages).await;
            messages.drain(..).for_each(|(from, message)| self.on_mesh_message(from, message));
            while let Some((log, done)) = self.disk.next_done() {
                match &mut self.cluster {
                    Some(cluster) => cluster.member.job_done(&self.sessions, self.now, log, done),
                    None => self.sessions.broker.job_done(done),
                }
            }
            // The system's clock is read at most once in a millisecond, unless a cluster may have set the home's clock.
            if reading.time < self.sessions.broker.now() || self.cluster.is_some() {
                reading = self.sessions.clock().read();
            }
            if self.cluster.is_none() {
                self.sessions.note_clock(reading);
            }
            self.sessions.broker.set_wall(Timestamp::now());
            control.receive(&mut self);
            self.acceptor.expire(self.now, &mut self.ring);
            if self.sessions.phase == Phase::Serving && self.mesh.waker().is_asked_to_stop() {
                self.acceptor.close();
                match &mut self.cluster {
                    Some(cluster) => cluster.member.stop(self.now, &mut self.sessions),
                    None => self.sessions.stop(self.now),
                }
            }

            let now = self.now;
            if self.cluster.is_some() {
                self.turn_in_cluster(now, reading)
            } else {
                turn(&mut self, now)
            }
            self.mesh.flush();
            self.feed_starved();
            control.send_login_requests(&mut self.sessions.broker);
            if self.sessions.broker.is_burst_over() {
                super::host::give_memory_back();
            }
            // The kernel would let a busy shard run for milliseconds, while a message waits on the one beside it.
            if per_core > 1 && self.now.elapsed() > SHORT_TURN {
                self.ring.submit();
                std::thread::yield_now();
            }
        }
    }

    /// Submits the last turn's operations, and sleeps if there is nothing to do.
    fn enter_kernel(&mut self) {
        let has_work = self.sessions.has_work()
            || self.udp.as_ref().is_some_and(|udp| udp.has_work())
            || self.cluster.as_ref().is_some_and(|it| it.member.has_work(&self.sessions));
        if self.inputs.is_empty() && self.starved.is_empty() && self.long_sends.is_empty() && !has_work {
            let deadlines = [
                self.sessions.next_deadline(TIMER_SLACK),
                self.acceptor.next_deadline(),
                self.cluster.as_ref().map(|it| it.member.next_deadline(&self.sessions)),
                self.udp.as_ref().and_then(|udp| udp.peers.next_deadline()),
                self.mesh.is_behind().then(|| self.now + MESH_RETRY),
            ];
            let deadline = deadlines.into_iter().flatten().min();
            if !self.poll_busily(deadline) {
                let timeout = deadline.map(|at| at.saturating_duration_since(self.now));
                self.mesh.waker().sleep_unless_notified(|| self.ring.submit_and_wait(timeout));
            }
        }
        self.ring.submit();
    }

    /// Stays awake for the configured time, to save the next message a wake-up. Says whether there is work.
    fn poll_busily(&mut self, deadline: Option<Instant>) -> bool {
        let period = self.sessions.broker.catalog().configured().busy_poll;
        if period.is_zero() {
            return false;
        }
        self.ring.submit();
        let until = Instant::now() + period;
        while !(self.ring.has_completions() || self.mesh.waker().is_notified()) {
            self.now = Instant::now();
            if self.now >= until || deadline.is_some_and(|at| self.now >= at) {
                return false;
            }
            // The log's threads share the core.
            std::thread::yield_now();
        }
        true
    }

    fn on_completion(&mut self, done: &Completion) {
        match done.token {
            Token::Waker if !cqueue::more(done.flags) => self.mesh.waker().listen(&mut self.ring),
            Token::Waker => {}
            Token::Accept(listener) => {
                if let Some((shard, stream, service)) =
                    self.acceptor.on_accepted(self.now, listener, done, &self.sessions)
                {
                    self.post(shard, MeshMessage::Connection(stream, service));
                }
            }
            Token::Packets => self.on_packets(done),
            Token::PacketsSent(key) => self.udp.as_mut().expect("UDP is on").socket.on_sent(key, done.result()),
            Token::Receive(slot) => self.on_received(slot, done),
            Token::Send(slot) => self.on_sent(slot, done),
            Token::LinkReceive(_) | Token::LinkSend(_) => self.on_link_completion(done),
        }
    }

    fn post(&mut self, to: ShardId, message: MeshMessage) {
        if to == self.mesh.shard() { self.on_mesh_message(to, message) } else { self.mesh.send(to, message) }
    }

    fn on_mesh_message(&mut self, from: ShardId, message: MeshMessage) {
        match message {
            MeshMessage::Batch(batch) => self.sessions.broker.accept_batch(from, batch),
            MeshMessage::Note(note) => parts(&mut self.cluster).member.on_note(from, note),
            MeshMessage::Connection(stream, service) => self.adopt(stream, service),
            MeshMessage::Closed => self.acceptor.on_closed(from),
            MeshMessage::AskForRoom(peer) => {
                let has_room = self.acceptor.admit(self.now, from);
                self.post(from, MeshMessage::Room(peer, has_room));
            }
            MeshMessage::Room(peer, has_room) => self.on_udp_answer(peer, has_room),
        }
    }
}

impl Io for EventLoop {
    #[inline]
    fn sessions(&mut self) -> &mut Sessions {
        &mut self.sessions
    }

    fn before_reading(&mut self) {
        self.update_udp();
    }

    fn read(&mut self) -> bool {
        match self.inputs.pop() {
            Some((slot, Input::Tcp(input))) => self.read_tcp(slot, input),
            Some((slot, Input::Udp)) => self.read_udp(slot),
            None => return false,
        }
        true
    }

    fn act(&mut self, slot: Slot, action: Action) {
        match udp::peers_with(&mut self.udp, slot) {
            Some(peers) => udp::act(peers, slot, action),
            None => self.act_on_tcp(slot, action),
        }
    }

    fn send(&mut self, slot: Slot, output: Output) {
        match udp::peers_with(&mut self.udp, slot) {
            Some(peers) => peers.send(slot, output),
            None => self.send_tcp(slot, output),
        }
    }

    fn after_sending(&mut self) {
        self.flush_udp();
    }

    fn send_batch(&mut self, to: ShardId, batch: Batch) {
        match &mut self.cluster {
            Some(cluster) => cluster.member.post(&self.sessions, to, batch),
            None => self.mesh.send(to, MeshMessage::Batch(batch)),
        }
    }

    fn start_job(&mut self, job: Job) {
        self.disk.start(self.mesh.shard(), job);
    }

    fn is_unacknowledged(&mut self, slot: Slot) -> bool {
        match udp::peers_with(&mut self.udp, slot) {
            Some(peers) => peers.is_unacknowledged(slot),
            None => tcp::socket(&mut self.sockets, slot).is_unacknowledged(),
        }
    }
}

fn parts(cluster: &mut Option<Box<Cluster>>) -> &mut Cluster {
    cluster.as_mut().expect("the node is in a cluster")
}

impl EventLoop {
    fn turn_in_cluster(&mut self, now: Instant, reading: Reading) {
        crate::cluster::turn(self, now, Some(reading));
        let cluster = parts(&mut self.cluster);
        cluster.links.flush(&mut self.ring);
        cluster.report(self.mesh.shard());
    }

    fn on_link_completion(&mut self, done: &Completion) {
        let Cluster { member, links, .. } = parts(&mut self.cluster);
        let (ring, receiver) = (&mut self.ring, &mut (member, self.now));
        match done.token {
            Token::LinkReceive(key) => links.on_received(ring, key as usize, done.result(), receiver),
            Token::LinkSend(key) => links.on_sent(ring, key as usize, done.result(), receiver),
            token => unreachable!("{token:?} is not a link's"),
        }
    }

    pub fn adopt_link(&mut self, link: NewLink) {
        let Cluster { member, links, .. } = parts(&mut self.cluster);
        links.adopt(&mut self.ring, link, &mut (member, self.now));
    }

    pub fn report_groups(&self) -> Vec<(ShardId, GroupReport)> {
        self.cluster.iter().flat_map(|cluster| cluster.member.reports()).collect()
    }

    pub fn set_roster(&mut self, roster: &Arc<Roster>) {
        parts(&mut self.cluster).member.set_roster(&mut self.sessions, roster);
    }

    /// Lets clients in, if the shard still has its lease.
    pub fn let_clients_in(&mut self) {
        let is_leased = parts(&mut self.cluster).member.is_leased();
        self.sessions.broker.cluster.iter_mut().for_each(|view| view.is_open = is_leased);
    }

    /// Gives a partition's owner, if that is on this shard.
    pub fn owner(&mut self, partition: ShardId) -> Option<&mut Sessions> {
        match &mut self.cluster {
            Some(cluster) => cluster.member.owner(partition),
            None => Some(&mut self.sessions),
        }
    }
}

impl ClusterIo for EventLoop {
    fn start_job_of(&mut self, group: ShardId, job: Job) {
        self.disk.start(group, job);
    }
    fn cluster(&mut self) -> (&mut Member, &mut Sessions, &mut dyn crate::cluster::Links) {
        let Cluster { member, links, .. } = parts(&mut self.cluster);
        (member, &mut self.sessions, links)
    }

    fn send_note(&mut self, to: ShardId, note: Note) {
        self.mesh.send(to, MeshMessage::Note(note));
    }
}
