//! A broker's shards and their clients in one thread, with no sockets. The fuzz targets use it too.

use std::mem;
use std::time::{Duration, Instant};

use corecast::broker::{Broker, Setup};
use corecast::config::{Config, Storage};
use corecast::connections::Slot;
use corecast::data_dir::{self, DataDirError, Layout, Opened};
use corecast::log::Disk;
use corecast::placement::{Placement, ShardId};
use corecast::protocol::{Endpoints, Protocol};
use corecast::session::{Action, Sessions};
use corecast::time::{Clock, Time};

pub struct Client {
    /// What the broker has not read yet.
    pub to_broker: Vec<u8>,
    pub from_broker: Vec<u8>,
    /// The broker finds the connection ended once it has read the rest.
    pub is_hung_up: bool,
    shard: usize,
    /// Until the broker has let go of it.
    slot: Option<Slot>,
    /// What the session has asked for, and not got yet.
    asked: Option<Action>,
}

pub struct Cluster<'a> {
    pub clients: Vec<Client>,
    pub placement: Placement,
    /// The most that one read takes.
    pub read_bytes: usize,
    shards: Vec<Sessions>,
    disk: &'a dyn Disk,
    clock: Clock,
    now: Instant,
}

pub fn open(disk: &dyn Disk, shards: usize) -> Result<Opened, DataDirError> {
    let layout = Layout { shards: None, default_shards: shards, spreads: Default::default() };
    data_dir::open(disk, &layout, &Storage { segment: Storage::MIN_SEGMENT, ..Storage::default() }, 1)
}

impl<'a> Cluster<'a> {
    pub fn new(disk: &'a dyn Disk, shards: usize) -> Self {
        let Opened { boot, placement, stores } = open(disk, shards).unwrap();
        let setup = Setup { placement: placement.clone(), tuning: (&Config::default()).into(), boot, secret: [0; 16] };
        let shard = |(id, store)| Sessions::new(Broker::new(id, setup.clone(), store, Time(0)));
        let (shards, now) = (placement.shards().zip(stores).map(shard).collect(), Instant::now());
        Self { clients: vec![], placement, read_bytes: 64 * 1024, shards, disk, clock: Clock::new(now, Time(0)), now }
    }

    /// Returns the client's index, once the broker has acted on its `first` bytes.
    pub fn connect(&mut self, shard: usize, protocol: Protocol, first: Vec<u8>) -> usize {
        let address = ([127, 0, 0, 1], 1).into();
        let slot = Some(self.shards[shard].open(self.now, protocol, Endpoints { local: address, peer: address }));
        self.clients.push(Client {
            to_broker: first,
            from_broker: vec![],
            is_hung_up: false,
            shard,
            slot,
            asked: None,
        });
        self.wait(Duration::ZERO);
        self.clients.len() - 1
    }

    /// Lets time pass, and then works until there is nothing to do.
    pub fn wait(&mut self, time: Duration) {
        self.now += time;
        while (0..self.shards.len()).filter(|&shard| self.turn(shard)).count() > 0 {}
    }

    /// Hangs up on every client, and says whether the broker then forgets them all.
    pub fn hang_up(&mut self) -> bool {
        self.clients.iter_mut().for_each(|client| client.is_hung_up = true);
        (0..4).for_each(|_| self.wait(Duration::from_secs(60)));
        self.shards.iter().all(Sessions::is_empty)
    }

    /// Says whether anything happened.
    fn turn(&mut self, shard: usize) -> bool {
        let (now, sessions, mut is_busy) = (self.now, &mut self.shards[shard], false);
        sessions.broker.start_turn(self.clock.time(now));
        for client in self.clients.iter_mut().filter(|client| client.shard == shard) {
            let Some(slot) = client.slot else { continue };
            match mem::take(&mut client.asked) {
                Some(Action::Resume) => sessions.receive(now, slot, &[]),
                Some(Action::Read) if !client.to_broker.is_empty() => {
                    let read = client.to_broker.drain(..client.to_broker.len().min(self.read_bytes));
                    sessions.receive(now, slot, read.as_slice());
                }
                Some(Action::Read) if client.is_hung_up => sessions.hang_up(now, slot, "closed"),
                asked => {
                    client.asked = asked;
                    continue;
                }
            }
            is_busy = true;
        }
        sessions.expire(now, |_| false);
        sessions.broker.end_turn();

        let index = |clients: &[Client], slot| {
            clients.iter().position(|client| (client.shard, client.slot) == (shard, Some(slot))).unwrap()
        };
        while let Some((slot, output)) = sessions.broker.next_output() {
            let index = index(&self.clients, slot);
            output.chunks(0).for_each(|chunk| self.clients[index].from_broker.extend_from_slice(chunk));
            sessions.sent(now, slot, output, true);
            is_busy = true;
        }
        while let Some((slot, action)) = sessions.next_action() {
            let index = index(&self.clients, slot);
            match action {
                Action::Read | Action::Resume => self.clients[index].asked = Some(action),
                Action::Probe | Action::Finish => continue,
                Action::Abort => {
                    self.clients[index].slot = None;
                    sessions.release(slot);
                }
            }
            is_busy = true;
        }
        while let Some(job) = sessions.broker.next_job() {
            sessions.broker.job_done(job.run(self.disk).unwrap());
            is_busy = true;
        }
        while let Some((to, batch)) = self.shards[shard].broker.next_batch() {
            self.shards[to.index()].broker.accept_batch(ShardId(shard as u8), batch);
            is_busy = true;
        }
        is_busy || self.shards[shard].broker.has_work()
    }
}
