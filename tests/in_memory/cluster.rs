//! Runs a broker's shards and their clients in one thread, on the real turn, with sockets and mesh in memory.
//!
//! The allocation tests, the benchmarks and the fuzz targets use it too.
#![allow(dead_code, reason = "each program that includes this uses a part of it")]

use std::collections::VecDeque;
use std::hint::black_box;
use std::mem;
use std::time::{Duration, Instant};

use corecast::address::Subject;
use corecast::broker::{Setup, Summary};
use corecast::catalog::CONTROLLER;
use corecast::config::{Config, Storage};
use corecast::connections::{Output, Slot};
use corecast::data_dir::{self, DataDirError, Layout, Opened};
use corecast::log::Disk;
use corecast::mesh::Batch;
use corecast::partition::store::Job;
use corecast::placement::{Placement, ShardId};
use corecast::protocol::{Endpoints, Protocol};
use corecast::session::{self, Action, Io, Sessions};
use corecast::time::{Clock, Time};

/// What a client does with the bytes that it is sent.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Receiver {
    #[default]
    Keeps,
    Discards,
    /// It does not read, so a send to it does not finish.
    Stalls,
}

#[derive(Default)]
pub struct Client {
    /// What the broker has not read yet.
    pub to_broker: Vec<u8>,
    pub from_broker: Vec<u8>,
    pub receiver: Receiver,
    /// The broker finds the connection ended once it has read the rest.
    pub is_hung_up: bool,
    /// Its socket reports bytes that the client has not acknowledged.
    pub is_unacknowledged: bool,
    /// The broker has closed its sending side.
    pub is_finished: bool,
    pub is_aborted: bool,
    pub shard: usize,
    pub slot: Option<Slot>,
    /// The read or the resumption that the session has asked for. There is none while the broker keeps it waiting.
    pub asked: Option<Action>,
}

pub struct Shard {
    pub sessions: Sessions,
    /// The batches that it has sent and that have not arrived, by receiver.
    pub links: Vec<VecDeque<Batch>>,
    /// The index of each slot's client.
    clients: Vec<Option<usize>>,
    next_reader: usize,
    sending: Vec<(Slot, Output)>,
    aborted: Vec<Slot>,
    jobs: Vec<Job>,
}

pub struct Cluster<'a> {
    pub clients: Vec<Client>,
    pub shards: Vec<Shard>,
    pub placement: Placement,
    /// The most that one read takes.
    pub read_bytes: usize,
    /// While this is set, no job of a log finishes.
    pub is_disk_stalled: bool,
    pub now: Instant,
    disk: &'a dyn Disk,
}

pub fn open(disk: &dyn Disk, shards: usize) -> Result<Opened, DataDirError> {
    open_with(disk, shards, &small_segments().storage)
}

fn open_with(disk: &dyn Disk, shards: usize, storage: &Storage) -> Result<Opened, DataDirError> {
    data_dir::open(disk, &Layout { shards: None, default_shards: shards, spreads: Default::default() }, storage, 1)
}

/// Gives the default settings, with a log that takes little memory.
pub fn small_segments() -> Config {
    Config { storage: Storage { segment: Storage::MIN_SEGMENT, ..Storage::default() }, ..Config::default() }
}

impl<'a> Cluster<'a> {
    pub fn new(disk: &'a dyn Disk, shards: usize) -> Self {
        Self::with_config(disk, shards, &small_segments())
    }

    pub fn with_config(disk: &'a dyn Disk, count: usize, config: &Config) -> Self {
        let Opened { boot, directory_id, placement, stores } = open_with(disk, count, &config.storage).unwrap();
        let (catalog, now) = (stores[CONTROLLER.index()].catalog().clone(), Instant::now());
        let setup = Setup {
            role: Default::default(),
            placement,
            tuning: config.into(),
            catalog,
            boot,
            directory_id,
            secret: [0; 16],
        };
        let shard = |(id, store)| {
            let sessions = Sessions::new(id, setup.clone(), store, Clock::new(now, Time(0)), now);
            let (clients, next_reader, sending, aborted, jobs) = Default::default();
            let links = (0..count).map(|_| VecDeque::new()).collect();
            Shard { sessions, links, clients, next_reader, sending, aborted, jobs }
        };
        let (shards, placement) = (setup.placement.shards().zip(stores).map(shard).collect(), setup.placement.clone());
        Self { clients: vec![], shards, placement, read_bytes: 64 * 1024, is_disk_stalled: false, now, disk }
    }

    /// Gives a subject whose family `shard` owns.
    pub fn subject_on(&self, shard: usize) -> String {
        name_where(|name| self.placement.owner(Subject::new(name).unwrap().into()).index() == shard)
    }

    /// Gives the name of an AMQP queue that `shard` would own.
    pub fn queue_on(&self, shard: usize) -> String {
        name_where(|name| self.placement.owner_of_queue("/", name).index() == shard)
    }

    pub fn summary(&self, shard: usize) -> Summary {
        Summary::of(&self.shards[shard].sessions.broker)
    }

    /// Gives a new client's index. The broker has not read its `first` bytes yet.
    pub fn accept(&mut self, shard: usize, protocol: Protocol, first: Vec<u8>) -> usize {
        let (address, Shard { sessions, clients, .. }) = (([127, 0, 0, 1], 1).into(), &mut self.shards[shard]);
        let slot = sessions.open(self.now, protocol, Endpoints { local: address, peer: address });
        clients.resize(clients.len().max(slot.index() + 1), None);
        clients[slot.index()] = Some(self.clients.len());
        self.clients.push(Client { to_broker: first, shard, slot: Some(slot), ..Client::default() });
        self.clients.len() - 1
    }

    /// Gives a new client's index, once the broker has acted on its `first` bytes.
    pub fn connect(&mut self, shard: usize, protocol: Protocol, first: Vec<u8>) -> usize {
        let client = self.accept(shard, protocol, first);
        self.wait(Duration::ZERO);
        client
    }

    /// Lets time pass, and then works until there is nothing to do.
    pub fn wait(&mut self, time: Duration) {
        self.now += time;
        while self.round() {}
    }

    /// Gives each shard one turn, and lets its batches arrive at once. Says whether anything happened.
    pub fn round(&mut self) -> bool {
        let mut is_busy = false;
        for from in 0..self.shards.len() {
            is_busy |= self.turn(from);
            for to in 0..self.shards.len() {
                while self.deliver(from, to) {
                    is_busy = true;
                }
            }
        }
        is_busy
    }

    /// Lets one shard work until it has nothing to do, while no batch arrives anywhere.
    pub fn work(&mut self, shard: usize) {
        while self.turn(shard) {}
    }

    /// Lets the oldest batch on a link arrive. Says whether there was one.
    pub fn deliver(&mut self, from: usize, to: usize) -> bool {
        let batch = self.shards[from].links[to].pop_front();
        batch.map(|batch| self.shards[to].sessions.broker.accept_batch(ShardId(from as u8), batch)).is_some()
    }

    /// Hangs up on every client, and says whether the broker then forgets them all.
    pub fn hang_up(&mut self) -> bool {
        self.clients.iter_mut().for_each(|client| client.is_hung_up = true);
        (0..4).for_each(|_| self.wait(Duration::from_secs(60)));
        self.shards.iter().all(|shard| shard.sessions.is_empty())
    }

    /// Runs one turn, and finishes the sends and the jobs that it has started. Says whether another may have work.
    pub fn turn(&mut self, shard: usize) -> bool {
        let (shard, clients, now) = (&mut self.shards[shard], &mut self.clients[..], self.now);
        let mut io = MemoryIo { shard, clients, now, read_bytes: self.read_bytes, is_busy: false };
        session::turn(&mut io, now);
        io.finish_sends();
        for job in io.shard.jobs.extract_if(.., |_| !self.is_disk_stalled) {
            io.shard.sessions.broker.job_done(job.run(self.disk).unwrap());
            io.is_busy = true;
        }
        io.is_busy || io.shard.sessions.has_work()
    }
}

fn name_where(is_wanted: impl Fn(&str) -> bool) -> String {
    (0..).map(|number| format!("f{number}")).find(|name| is_wanted(name)).unwrap()
}

/// One shard's surroundings during a turn.
struct MemoryIo<'a> {
    shard: &'a mut Shard,
    clients: &'a mut [Client],
    now: Instant,
    read_bytes: usize,
    is_busy: bool,
}

impl MemoryIo<'_> {
    fn client(&mut self, slot: Slot) -> &mut Client {
        &mut self.clients[self.shard.clients[slot.index()].unwrap()]
    }

    fn finish_sends(&mut self) {
        let mut sending = mem::take(&mut self.shard.sending);
        for index in (0..sending.len()).rev() {
            let client = self.client(sending[index].0);
            if client.receiver == Receiver::Stalls && !client.is_aborted {
                continue;
            }
            let ((slot, output), is_sent) = (sending.swap_remove(index), !client.is_aborted);
            if is_sent && client.receiver == Receiver::Keeps {
                output.chunks(0).for_each(|chunk| client.from_broker.extend_from_slice(chunk));
            }
            self.shard.sessions.sent(self.now, slot, black_box(output), is_sent);
            self.is_busy = true;
        }
        self.shard.sending = sending;
        while let Some(slot) = self.shard.aborted.pop() {
            (self.client(slot).slot, self.shard.clients[slot.index()]) = (None, None);
            self.shard.sessions.release(slot);
        }
    }
}

impl Io for MemoryIo<'_> {
    fn sessions(&mut self) -> &mut Sessions {
        &mut self.shard.sessions
    }

    fn read(&mut self) -> bool {
        let Shard { sessions, clients, next_reader, .. } = self.shard;
        for _ in 0..clients.len() {
            *next_reader = (*next_reader + 1) % clients.len();
            let Some(client) = clients[*next_reader].map(|index| &mut self.clients[index]) else { continue };
            let slot = Slot(*next_reader as u32);
            match client.asked {
                Some(Action::Resume) => sessions.receive(self.now, slot, &[]),
                Some(Action::Read) if !client.to_broker.is_empty() => {
                    let read = client.to_broker.drain(..client.to_broker.len().min(self.read_bytes));
                    sessions.handle(slot).note_read(read.len());
                    sessions.receive(self.now, slot, read.as_slice());
                }
                Some(Action::Read) if client.is_hung_up => sessions.hang_up(self.now, slot, "closed"),
                _ => continue,
            }
            (client.asked, self.is_busy) = (None, true);
            return true;
        }
        false
    }

    fn act(&mut self, slot: Slot, action: Action) {
        let client = self.client(slot);
        match action {
            Action::Read | Action::Resume => client.asked = Some(action),
            Action::Probe if client.is_hung_up && client.asked.is_none() => {
                self.shard.sessions.hang_up(self.now, slot, "closed")
            }
            Action::Probe => return,
            Action::Finish => client.is_finished = true,
            Action::Abort => {
                (client.is_aborted, client.asked) = (true, None);
                self.shard.aborted.push(slot);
            }
        }
        self.is_busy = true;
    }

    fn send(&mut self, slot: Slot, output: Output) {
        self.shard.sending.push((slot, output));
    }

    fn send_batch(&mut self, to: ShardId, batch: Batch) {
        self.shard.links[to.index()].push_back(batch);
    }

    fn start_job(&mut self, job: Job) {
        self.shard.jobs.push(job);
    }

    fn is_unacknowledged(&mut self, slot: Slot) -> bool {
        self.client(slot).is_unacknowledged
    }
}
