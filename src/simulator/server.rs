//! A broker's shards in one thread. The simulator chooses when each has a turn, and how long everything takes.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use fastrand::Rng;

use super::disk::FakeDisk;
use crate::broker::{Broker, Setup};
use crate::config::Config;
use crate::connections::{Output, Slot};
use crate::data_dir::Opened;
use crate::log::{DiskError, Done, Job};
use crate::mesh::Batch;
use crate::placement::ShardId;
use crate::protocol::{Endpoints, Protocol};
use crate::session::{Action, Sessions};
use crate::time::Clock;

/// One connection's bytes on their way.
#[derive(Default)]
pub struct Wire {
    pub to_broker: Vec<u8>,
    pub to_client: Vec<u8>,
    /// The broker finds the connection ended once it has read the rest.
    pub is_hung_up: bool,
    /// The client likewise.
    pub is_closed: bool,
}

pub type Wires = Vec<Wire>;

#[derive(Default)]
struct Socket {
    wire: usize,
    is_reading: bool,
    is_resuming: bool,
    is_aborted: bool,
    sending: Option<Output>,
}

struct Shard {
    sessions: Sessions,
    sockets: BTreeMap<Slot, Socket>,
    /// By sender.
    mail: BTreeMap<ShardId, VecDeque<Batch>>,
    jobs: Vec<Job>,
    done: Vec<Done>,
    has_news: bool,
}

pub struct Server {
    shards: Vec<Shard>,
    clock: Clock,
}

/// Takes all of some bytes, or their start.
pub fn take_some(bytes: &mut Vec<u8>, rng: &mut Rng) -> Vec<u8> {
    let len = if bytes.is_empty() || rng.u8(..4) > 0 { bytes.len() } else { rng.usize(1..=bytes.len()) };
    let rest = bytes.split_off(len);
    std::mem::replace(bytes, rest)
}

impl Server {
    pub fn new(Opened { boot, placement, stores }: Opened, config: &Config, clock: Clock, now: Instant) -> Self {
        let setup = Setup { placement, tuning: config.into(), boot, secret: [0; 16] };
        let shard = |(id, store)| {
            let (sessions, (sockets, mail, jobs, done)) =
                (Sessions::new(Broker::new(id, setup.clone(), store, clock.time(now))), Default::default());
            Shard { sessions, sockets, mail, jobs, done, has_news: true }
        };
        Self { shards: setup.placement.shards().zip(stores).map(shard).collect(), clock }
    }

    pub fn accept(&mut self, now: Instant, protocol: Protocol, wire: usize, rng: &mut Rng) {
        let (shard, address) = (rng.choice(&mut self.shards).unwrap(), ([127, 0, 0, 1], 1).into());
        let slot = shard.sessions.open(now, protocol, Endpoints { local: address, peer: address });
        shard.sockets.insert(slot, Socket { wire, ..Socket::default() });
        shard.has_news = true;
    }

    /// Whether no shard has a connection, a subscription or a message.
    pub fn is_empty(&self) -> bool {
        self.shards.iter().all(|shard| shard.sessions.is_empty() && shard.sessions.broker.is_empty())
    }

    /// Runs one of the disk's jobs, if there is any. Says whether there was.
    pub fn run_job(&mut self, disk: &FakeDisk, rng: &mut Rng) -> Result<bool, DiskError> {
        let busy: Vec<_> = self.shards.iter_mut().filter(|shard| !shard.jobs.is_empty()).collect();
        let Some(shard) = rng.choice(busy) else { return Ok(false) };
        let job = shard.jobs.swap_remove(rng.usize(..shard.jobs.len()));
        shard.done.push(job.run(disk)?);
        Ok(true)
    }

    /// Gives a turn to one of the shards that the real event loop would have woken. Says whether there was one.
    pub fn run_turn(&mut self, now: Instant, wires: &mut Wires, rng: &mut Rng) -> bool {
        let awake: Vec<_> = (0..self.shards.len()).filter(|&index| self.is_awake(index, now, wires)).collect();
        let Some(index) = rng.choice(awake) else { return false };
        self.shards[index].turn(now, self.clock, wires, rng);
        while let Some((to, batch)) = self.shards[index].sessions.broker.next_batch() {
            self.shards[to.index()].mail.entry(ShardId(index as u8)).or_default().push_back(batch);
        }
        true
    }

    fn is_awake(&self, index: usize, now: Instant, wires: &Wires) -> bool {
        let Shard { sessions, sockets, mail, done, has_news, .. } = &self.shards[index];
        let has_input = |wire: &Wire| wire.is_hung_up || !wire.to_broker.is_empty();
        let is_ready =
            |it: &Socket| it.is_resuming || it.sending.is_some() || it.is_reading && has_input(&wires[it.wire]);
        *has_news
            || sessions.broker.has_work()
            || sessions.broker.next_deadline().is_some_and(|at| at <= self.clock.time(now))
            || sessions.next_deadline().is_some_and(|at| at <= now)
            || !done.is_empty()
            || mail.values().any(|batches| !batches.is_empty())
            || sockets.values().any(is_ready)
    }
}

impl Shard {
    fn turn(&mut self, now: Instant, clock: Clock, wires: &mut Wires, rng: &mut Rng) {
        self.has_news = false;
        for (&slot, socket) in &mut self.sockets {
            if let Some(output) = socket.sending.take_if(|_| rng.u8(..4) > 0) {
                output.chunks(0).for_each(|chunk| wires[socket.wire].to_client.extend_from_slice(chunk));
                self.sessions.sent(now, slot, output, true);
            }
        }
        for (&from, batches) in &mut self.mail {
            batches
                .drain(..rng.usize(..=batches.len()))
                .for_each(|batch| self.sessions.broker.accept_batch(from, batch));
        }
        self.sessions.broker.start_turn(clock.time(now));
        self.done.drain(..rng.usize(..=self.done.len())).for_each(|done| self.sessions.broker.job_done(done));
        self.act(now, wires);
        for (&slot, socket) in &mut self.sockets {
            let wire = &mut wires[socket.wire];
            if rng.u8(..4) == 0 {
                continue;
            } else if std::mem::take(&mut socket.is_resuming) {
                self.sessions.receive(now, slot, &[]);
            } else if socket.is_reading && !wire.to_broker.is_empty() {
                socket.is_reading = false;
                self.sessions.receive(now, slot, &take_some(&mut wire.to_broker, rng));
            } else if socket.is_reading && wire.is_hung_up {
                socket.is_reading = false;
                self.sessions.hang_up(now, slot, "closed");
            }
        }
        self.sessions.expire(now, |_| false);
        self.sessions.broker.end_turn();
        while let Some((slot, output)) = self.sessions.broker.next_output() {
            self.sockets.get_mut(&slot).unwrap().sending = Some(output);
        }
        self.act(now, wires);
        self.jobs.extend(std::iter::from_fn(|| self.sessions.broker.next_job()));
    }

    fn act(&mut self, now: Instant, wires: &mut Wires) {
        while let Some((slot, action)) = self.sessions.next_action() {
            let socket = self.sockets.get_mut(&slot).unwrap();
            match action {
                Action::Read => socket.is_reading = true,
                Action::Resume => socket.is_resuming = true,
                Action::Probe if wires[socket.wire].is_hung_up && !socket.is_resuming => {
                    self.sessions.hang_up(now, slot, "closed")
                }
                Action::Probe => {}
                Action::Finish => wires[socket.wire].is_closed = true,
                Action::Abort => (socket.is_aborted, wires[socket.wire].is_closed) = (true, true),
            }
        }
        for (slot, _) in self.sockets.extract_if(.., |_, socket| socket.is_aborted && socket.sending.is_none()) {
            self.sessions.release(slot);
        }
    }
}
