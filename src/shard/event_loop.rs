//! A shard's loop. One turn reaps completions, works through the mesh and the sockets' input, and then flushes once:
//! one batch for each peer, one send for each connection, and one write to the log. Batches grow with the load; there
//! is no linger timer.

mod tcp;
mod udp;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use io_uring::cqueue;
use rustix::time::{ClockId, clock_gettime};

use super::acceptor::Acceptor;
use super::buffers::Buffers;
use super::controls::Desk;
use super::disk::DiskThreads;
use super::layer::Layers;
use super::mesh::{Mail, Mesh};
use super::ring::{Completion, Ring, Token};
use super::socket::Socket;
use super::udp::Udp;
use super::vitals::Vitals;
use crate::broker::{ShardId, Slot, Tuning};
use crate::session::Sessions;
use crate::time::Clock;
use crate::transport::tls::Tls;

const ACCEPTING_SHARD: ShardId = ShardId(0);
/// How soon to try a full channel again.
const MESH_RETRY: Duration = Duration::from_micros(200);
/// Deadlines may be this late, so that those of many idle connections share a wake-up.
const TIMER_SLACK: Duration = Duration::from_millis(20);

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
    /// Its connections have slots, and no sockets.
    udp: Option<Box<Udp>>,
    udp_input: Vec<u8>,
    /// Connections with input, in the order of their turns.
    inputs: VecDeque<(Slot, Input)>,
    /// Connections that wait for a receive buffer, in the order of their turns.
    starved: VecDeque<Slot>,
    stage: Stage,
    now: Instant,
    clock: Clock,
}

enum Input {
    Tcp(tcp::Input),
    Udp,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Serving,
    /// Waiting, until a deadline, for the last messages from the other shards.
    Stopping(Instant),
    /// Waiting for the connections to close, and then for the log.
    Closing,
    Stopped,
}

impl EventLoop {
    pub fn new(
        ring: Ring,
        [buffers, bulk]: [Buffers; 2],
        mesh: Mesh,
        disk: DiskThreads,
        acceptor: Acceptor,
        sessions: Sessions,
        clock: Clock,
    ) -> Self {
        let (sockets, layers, udp, udp_input, inputs, starved) = Default::default();
        let (stage, now) = (Stage::Serving, Instant::now());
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
            stage,
            now,
            clock,
        }
    }

    pub fn sessions(&mut self) -> &mut Sessions {
        &mut self.sessions
    }

    /// Connections that are open keep the TLS settings that they were accepted with.
    pub fn retune(&mut self, tuning: Tuning, tls: Option<Tls>) {
        (self.sessions.tls, self.acceptor.limit) = (tls, tuning.limits.connections);
        self.sessions.broker.retune(tuning);
    }

    pub fn vitals(&self) -> Vitals {
        Vitals {
            summary: self.sessions.broker.summary(),
            cpu: clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default(),
            syncs: self.disk.syncs,
            connection_limit: self.acceptor.most(),
        }
    }

    pub fn start_accepting(&mut self) {
        self.acceptor.start(self.now);
    }

    pub async fn run(mut self, desk: Desk) {
        let (mut completions, mut mail) = (Vec::new(), Vec::new());
        let mut reading = self.clock.read();
        self.mesh.bell().listen(&mut self.ring);
        while self.stage != Stage::Stopped
            || self.mesh.is_behind()
            || self.udp.as_ref().is_some_and(|udp| udp.is_sending())
        {
            self.enter_kernel();
            self.now = Instant::now();
            let time = self.clock.time(self.now);
            self.sessions.broker.set_time(time);
            self.ring.reap(&mut completions);
            completions.drain(..).for_each(|completion| self.on_completion(&completion));
            self.mesh.receive(&mut mail).await;
            mail.drain(..).for_each(|(from, mail)| self.on_mail(from, mail));

            self.sessions.broker.start_turn(time);
            while let Some(done) = self.disk.next_done() {
                self.sessions.broker.job_done(done);
            }
            // The system's clock is read at most once in a millisecond, however short the turns are.
            if reading.time < time {
                reading = self.clock.read();
            }
            if matches!(self.stage, Stage::Serving | Stage::Stopping(_)) {
                self.sessions.broker.note_clock(reading);
            }
            desk.receive(&mut self);
            self.act();
            self.tend_udp();
            self.read_inputs();
            desk.send_login_requests(&mut self.sessions.broker);
            self.sessions.expire(self.now, |slot| match udp::peers_with(&mut self.udp, slot) {
                Some(peers) => peers.is_unacknowledged(slot),
                None => tcp::socket(&mut self.sockets, slot).is_unacknowledged(),
            });
            self.acceptor.expire(self.now, &mut self.ring);
            self.advance_stop();
            self.flush();
            if self.sessions.broker.is_burst_over() {
                super::host::give_memory_back();
            }
        }
    }

    /// Submits the last turn's operations, and sleeps if there is nothing to do.
    fn enter_kernel(&mut self) {
        // The broker is drained by the end of a turn, which only the next one acts on.
        let can_close = matches!(self.stage, Stage::Stopping(_)) && self.sessions.broker.is_drained();
        let has_work = self.sessions.broker.has_work() || self.udp.as_ref().is_some_and(|udp| udp.has_work());
        if self.inputs.is_empty() && self.starved.is_empty() && !has_work && !can_close {
            let deadlines = [
                self.sessions.next_deadline().map(|deadline| deadline + TIMER_SLACK),
                self.sessions.broker.next_deadline().and_then(|time| self.clock.instant(time)),
                self.acceptor.next_deadline(),
                self.udp.as_ref().and_then(|udp| udp.peers.next_deadline()),
                self.mesh.is_behind().then(|| self.now + MESH_RETRY),
                if let Stage::Stopping(deadline) = self.stage { Some(deadline) } else { None },
            ];
            let deadline = deadlines.into_iter().flatten().min();
            if !self.poll_busily(deadline) {
                let timeout = deadline.map(|at| at.saturating_duration_since(self.now));
                self.mesh.bell().sleep_unless_rung(|| self.ring.submit_and_wait(timeout));
            }
        }
        self.ring.submit();
    }

    /// Stays awake for the configured time, to save the next message a wake-up. Says whether there is work.
    fn poll_busily(&mut self, deadline: Option<Instant>) -> bool {
        let period = self.sessions.broker.configured().busy_poll;
        if period.is_zero() {
            return false;
        }
        self.ring.submit();
        let until = Instant::now() + period;
        while !(self.ring.has_news() || self.mesh.bell().is_rung()) {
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
            Token::Bell if !cqueue::more(done.flags) => self.mesh.bell().listen(&mut self.ring),
            Token::Bell => {}
            Token::Accept(listener) => {
                if let Some((shard, stream, service)) =
                    self.acceptor.on_accepted(self.now, listener, done, &self.sessions)
                {
                    self.post(shard, Mail::Connection(stream, service));
                }
            }
            Token::Packets => self.on_packets(done),
            Token::PacketsSent(key) => self.udp.as_mut().expect("UDP is on").socket.on_sent(key, done.result()),
            Token::Receive(slot) => self.on_received(slot, done),
            Token::Send(slot) => self.on_sent(slot, done),
        }
    }

    fn post(&mut self, to: ShardId, mail: Mail) {
        if to == self.mesh.shard() { self.on_mail(to, mail) } else { self.mesh.send(to, mail) }
    }

    fn on_mail(&mut self, from: ShardId, mail: Mail) {
        match mail {
            Mail::Batch(batch) => self.sessions.broker.accept_batch(from, batch),
            Mail::Connection(stream, service) => self.adopt(stream, service),
            Mail::Closed => self.acceptor.on_closed(from),
            Mail::AskForRoom(peer) => {
                let has_room = self.acceptor.admit(self.now, from);
                self.post(from, Mail::Room(peer, has_room));
            }
            Mail::Room(peer, has_room) => self.on_udp_answer(peer, has_room),
        }
    }

    fn read_inputs(&mut self) {
        while !self.sessions.broker.is_busy() {
            match self.inputs.pop_front() {
                Some((slot, Input::Tcp(input))) => self.read_tcp(slot, input),
                Some((slot, Input::Udp)) => self.read_udp(slot),
                None => break,
            }
        }
    }

    fn advance_stop(&mut self) {
        if self.stage == Stage::Serving && self.mesh.bell().is_asked_to_stop() {
            self.stage = Stage::Stopping(self.now + self.sessions.broker.limits().drain_timeout);
            self.acceptor.close();
            self.sessions.stop();
        }
        if let Stage::Stopping(deadline) = self.stage
            && (self.sessions.broker.is_drained() || deadline <= self.now)
        {
            self.stage = Stage::Closing;
            self.sessions.close_all(self.now, deadline);
        }
    }

    fn flush(&mut self) {
        self.sessions.broker.end_turn();
        while let Some((slot, output)) = self.sessions.broker.next_output() {
            match udp::peers_with(&mut self.udp, slot) {
                Some(peers) => peers.send(slot, output),
                None => self.send_tcp(slot, output),
            }
        }
        self.flush_udp();
        self.act();
        while let Some((to, batch)) = self.sessions.broker.next_batch() {
            self.mesh.send(to, Mail::Batch(batch));
        }
        self.mesh.flush();
        if self.stage == Stage::Closing && self.sessions.is_empty() && self.sessions.broker.close() {
            self.stage = Stage::Stopped;
        }
        while let Some(job) = self.sessions.broker.next_job() {
            self.disk.start(job);
        }
        self.feed_starved();
    }

    fn act(&mut self) {
        while let Some((slot, action)) = self.sessions.next_action() {
            match udp::peers_with(&mut self.udp, slot) {
                Some(peers) => udp::act(peers, slot, action),
                None => self.act_on_tcp(slot, action),
            }
        }
    }
}
