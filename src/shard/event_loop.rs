//! A shard's loop. One turn reaps completions, works through the mesh and the sockets' input, and then flushes once:
//! one batch for each peer, one send for each connection, and one write to the log. Batches grow with the load; there
//! is no linger timer.

mod udp;

use std::collections::VecDeque;
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use io_uring::cqueue;
use rustix::time::{ClockId, clock_gettime};

use super::acceptor::Acceptor;
use super::buffers::{Buffers, Filled};
use super::controls::Desk;
use super::disk::DiskThreads;
use super::layer::{Layer, Layers};
use super::mesh::{Mail, Mesh};
use super::ring::{Completion, Ring, Token};
use super::service::Service;
use super::socket::Socket;
use super::udp::Udp;
use super::vitals::Vitals;
use crate::broker::{ShardId, Slot, Tuning};
use crate::session::{Action, Endpoints, Sessions};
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
    Received(Filled),
    /// What the session has kept from before.
    Kept,
    Ended(Option<io::Error>),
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
        buffers: Buffers,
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
        self.mesh.bell().listen(&mut self.ring);
        while self.stage != Stage::Stopped
            || self.mesh.is_behind()
            || self.udp.as_ref().is_some_and(|udp| udp.is_sending())
        {
            self.enter_kernel();
            self.now = Instant::now();
            self.ring.reap(&mut completions);
            completions.drain(..).for_each(|completion| self.on_completion(&completion));
            self.mesh.receive(&mut mail).await;
            mail.drain(..).for_each(|(from, mail)| self.on_mail(from, mail));

            self.sessions.broker.start_turn(self.clock.time(self.now));
            while let Some(done) = self.disk.next_done() {
                self.sessions.broker.job_done(done);
            }
            desk.receive(&mut self);
            self.act();
            self.tend_udp();
            self.read_inputs();
            desk.send_knocks(&mut self.sessions.broker);
            self.sessions.expire(self.now, |slot| match udp::peers_with(&mut self.udp, slot) {
                Some(peers) => peers.is_unacknowledged(slot),
                None => socket(&mut self.sockets, slot).is_unacknowledged(),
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
            let timeout = deadlines.into_iter().flatten().min().map(|at| at.saturating_duration_since(self.now));
            self.mesh.bell().sleep_unless_rung(|| self.ring.submit_and_wait(timeout));
        }
        self.ring.submit();
    }

    fn on_completion(&mut self, done: &Completion) {
        match done.token {
            Token::Bell if !cqueue::more(done.flags) => self.mesh.bell().listen(&mut self.ring),
            Token::Bell => {}
            Token::Accept(listener) => {
                if let Some((shard, stream, service)) = self.acceptor.on_accepted(self.now, listener, done) {
                    self.post(shard, Mail::Connection(stream, service));
                }
            }
            Token::Packets => self.on_packets(done),
            Token::PacketsSent(key) => self.udp.as_mut().expect("UDP is on").socket.on_sent(key, done.result()),
            Token::Receive(slot) => self.on_received(slot, done),
            Token::Send(slot) => {
                let socket = socket(&mut self.sockets, slot);
                let Some(sent) = socket.on_sent(&mut self.ring, done.result()) else { return };
                if let Some((output, is_sent)) = self.layers.on_sent(socket, &mut self.ring, sent) {
                    self.sessions.sent(self.now, slot, output, is_sent);
                }
                self.release_if_done(slot);
            }
        }
    }

    fn on_received(&mut self, slot: Slot, done: &Completion) {
        let result = done.result();
        let len = *result.as_ref().unwrap_or(&0);
        // SAFETY: both come from this completion, which is handled once.
        let filled = cqueue::buffer_select(done.flags).map(|id| unsafe { self.buffers.take(id, len) });
        let input = match (filled, result) {
            (Some(filled), Ok(1..)) => {
                socket(&mut self.sockets, slot).has_more = cqueue::sock_nonempty(done.flags);
                Input::Received(filled)
            }
            (_, Err(error)) if error.raw_os_error() == Some(libc::ENOBUFS) => {
                self.buffers.grow();
                return self.starved.push_back(slot);
            }
            (filled, result) => {
                if let Some(filled) = filled {
                    self.buffers.give_back(filled);
                }
                Input::Ended(result.err())
            }
        };
        self.inputs.push_back((slot, input));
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

    fn adopt(&mut self, stream: TcpStream, service: Service) {
        if self.stage != Stage::Serving {
            return;
        }
        // A client that has reset the connection has no address any more, but what it sent can still be read.
        let unknown = SocketAddr::from(([0, 0, 0, 0], 0));
        let local = stream.local_addr().unwrap_or(unknown);
        let peer =
            stream.peer_addr().unwrap_or(if local.ip().is_loopback() { (local.ip(), 0).into() } else { unknown });
        let slot = self.sessions.open(self.now, service.protocol(), Endpoints { local, peer });
        if self.sockets.len() <= slot.index() {
            self.sockets.resize_with(slot.index() + 1, || None);
        }
        let layer = service.transport(&self.sessions, peer.ip()).map(Layer::new);
        self.sockets[slot.index()] = Some(Socket::new(stream, slot, layer));
    }

    fn read_inputs(&mut self) {
        while !self.sessions.broker.is_busy() {
            let Some((slot, input)) = self.inputs.pop_front() else { break };
            if !matches!(input, Input::Udp) {
                socket(&mut self.sockets, slot).reading = false;
            }
            match input {
                Input::Udp => {
                    self.read_udp(slot);
                    continue;
                }
                Input::Received(filled) => {
                    let (socket, bytes) = (socket(&mut self.sockets, slot), self.buffers.bytes(&filled));
                    self.layers.receive(self.now, socket, &mut self.ring, &mut self.sessions, bytes);
                    self.buffers.give_back(filled);
                }
                Input::Kept => {
                    let socket = socket(&mut self.sockets, slot);
                    self.layers.receive(self.now, socket, &mut self.ring, &mut self.sessions, &[]);
                }
                Input::Ended(None) => self.sessions.hang_up(self.now, slot, "closed by the client"),
                Input::Ended(Some(error)) => self.sessions.hang_up(self.now, slot, error),
            }
            self.release_if_done(slot);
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
            if let Some(peers) = udp::peers_with(&mut self.udp, slot) {
                peers.send(slot, output);
                continue;
            }
            let socket = socket(&mut self.sockets, slot);
            if let Some(unsent) = self.layers.send(socket, &mut self.ring, &mut self.sessions.broker, output) {
                self.sessions.sent(self.now, slot, unsent, false);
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
        for slot in self.starved.drain(..self.starved.len().min(self.buffers.available())) {
            socket(&mut self.sockets, slot).receive(&mut self.ring);
        }
    }

    fn act(&mut self) {
        while let Some((slot, action)) = self.sessions.next_action() {
            if let Some(peers) = udp::peers_with(&mut self.udp, slot) {
                udp::act(peers, slot, action);
                continue;
            }
            let socket = socket(&mut self.sockets, slot);
            match action {
                Action::Read if self.starved.is_empty() => socket.receive(&mut self.ring),
                // Or those that were just served would take every freed buffer straight back.
                Action::Read => {
                    socket.reading = true;
                    self.starved.push_back(slot);
                }
                Action::Resume => {
                    socket.reading = true;
                    self.inputs.push_back((slot, Input::Kept));
                }
                Action::Probe if !socket.reading && socket.is_closed_by_peer() => {
                    self.sessions.hang_up(self.now, slot, "closed by the client while it was blocked");
                }
                Action::Probe => {}
                Action::Finish => self.layers.finish(socket, &mut self.ring),
                Action::Abort => {
                    Layers::abort(socket);
                    self.release_if_done(slot);
                }
            }
        }
    }

    fn release_if_done(&mut self, slot: Slot) {
        if self.sockets[slot.index()].take_if(|socket| socket.is_done()).is_some() {
            self.sessions.release(slot);
            self.post(ACCEPTING_SHARD, Mail::Closed);
        }
    }
}

fn socket(sockets: &mut [Option<Socket>], slot: Slot) -> &mut Socket {
    sockets[slot.index()].as_mut().expect("the slot is in use")
}
