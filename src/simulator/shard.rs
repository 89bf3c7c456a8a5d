//! A simulated shard owns its sockets, its incoming batches and its disk jobs, and runs the real [`turn`] over them.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::disk::FakeDisk;
use super::wire::{Wire, Wires, take_some};
use crate::cluster::frame::LinkKind;
use crate::cluster::{self, ClusterIo, Links, Member, NodeId, Note};
use crate::connections::{Output, Slot};
use crate::log::DiskError;
use crate::mesh::Batch;
use crate::partition::store::{Done, Job};
use crate::placement::ShardId;
use crate::protocol::{Endpoints, Protocol};
use crate::session::{Action, Io, Sessions, turn};
use crate::time::{Reading, Time, Timestamp};

pub struct Shard {
    pub sessions: Sessions,
    sockets: BTreeMap<Slot, Socket>,
    /// Each sender's batches are in order, and each has the step at which it may arrive.
    mail: BTreeMap<ShardId, VecDeque<(u64, Mail)>>,
    /// In a cluster, each of these has the number of its log.
    jobs: Vec<(ShardId, Job)>,
    done: Vec<(ShardId, Done)>,
    /// A shard of a cluster's node has this.
    pub cluster: Option<(Member, Outputs)>,
    /// Frames or news of a link have come since its last turn.
    pub is_woken: bool,
}

pub enum Mail {
    Batch(Batch),
    Note(Note),
}

/// The bytes that are under way on each of a shard's links that is up.
#[derive(Default)]
pub struct Outputs(pub BTreeMap<(NodeId, LinkKind), Vec<u8>>, crate::cluster::LinkQueues);

impl Links for Outputs {
    fn queues(&mut self) -> &mut crate::cluster::LinkQueues {
        &mut self.1
    }

    fn output(&mut self, node: NodeId, link: LinkKind) -> Option<&mut Vec<u8>> {
        self.0.get_mut(&(node, link)).filter(|bytes| bytes.len() < 64 * 1024)
    }
}

#[derive(Default)]
struct Socket {
    wire: usize,
    is_reading: bool,
    is_resuming: bool,
    is_aborted: bool,
    sending: Option<Output>,
}

/// A shard with the network that it uses during one turn.
struct ShardIo<'a> {
    shard: &'a mut Shard,
    now: Instant,
    wires: &'a mut Wires,
    rng: &'a mut Rng,
    /// The sockets that are yet to be read in this turn.
    inputs: Vec<Slot>,
    batches: Vec<(ShardId, Mail)>,
}

impl Socket {
    fn has_input(&self, wires: &Wires) -> bool {
        let Wire { is_hung_up, to_broker, .. } = &wires[self.wire];
        !self.is_aborted && (self.is_resuming || self.is_reading && (*is_hung_up || !to_broker.is_empty()))
    }
}

impl Shard {
    pub fn new(sessions: Sessions) -> Self {
        let (sockets, mail, jobs, done, cluster, is_woken) = Default::default();
        Self { sessions, sockets, mail, jobs, done, cluster, is_woken }
    }

    /// Lists the wires of its connections.
    pub fn wires(&self) -> impl Iterator<Item = usize> {
        self.sockets.values().map(|socket| socket.wire)
    }

    pub fn accept(&mut self, now: Instant, protocol: Protocol, wire: usize) {
        let address = ([127, 0, 0, 1], 1).into();
        let slot = self.sessions.open(now, protocol, Endpoints { local: address, peer: address });
        self.sockets.insert(slot, Socket { wire, ..Socket::default() });
    }

    /// Queues a batch, which arrives no earlier than at `step`.
    pub fn post(&mut self, from: ShardId, step: u64, batch: Mail) {
        self.mail.entry(from).or_default().push_back((step, batch));
    }

    pub fn has_mail(&self) -> bool {
        self.mail.values().any(|batches| !batches.is_empty())
    }

    pub fn has_jobs(&self) -> bool {
        !self.jobs.is_empty()
    }

    /// Runs any one of the jobs, since the real disk threads finish theirs in any order.
    pub fn run_job(&mut self, disk: &FakeDisk, rng: &mut Rng) -> Result<(), DiskError> {
        let (log, job) = self.jobs.swap_remove(rng.usize(..self.jobs.len()));
        job.run(disk).map(|done| self.done.push((log, done)))
    }

    /// Whether the real event loop would run a turn now. No other turns are given, so a missed wake-up is a hang.
    pub fn is_awake(&self, now: Instant, step: u64, wires: &Wires) -> bool {
        let is_due = |it: &Member| it.has_work(&self.sessions) || it.next_deadline(&self.sessions) <= now;
        self.sessions.has_work()
            || self.is_woken
            || self.cluster.as_ref().is_some_and(|(member, _)| is_due(member))
            || self.sessions.next_deadline(Duration::ZERO).is_some_and(|at| at <= now)
            || !self.done.is_empty()
            || self.mail.values().any(|batches| batches.front().is_some_and(|&(due, _)| due <= step))
            || self.sockets.values().any(|socket| socket.sending.is_some() || socket.has_input(wires))
    }

    /// Runs a turn with a random part of what has arrived, and gives the batches for the other shards.
    ///
    /// `wall` is what the system's clock shows, if that is not the broker's time.
    pub fn turn(
        &mut self,
        now: Instant,
        step: u64,
        wires: &mut Wires,
        rng: &mut Rng,
        wall: Option<Time>,
    ) -> Vec<(ShardId, Mail)> {
        self.sessions.set_time(now);
        let time = self.sessions.broker.now();
        self.sessions.broker.set_wall(Timestamp(wall.unwrap_or(time).0 * 1_000_000));
        let reading = wall.map(|wall| Reading { time, wall });
        reading.filter(|_| self.cluster.is_none()).into_iter().for_each(|it| self.sessions.note_clock(it));
        self.is_woken = false;
        for (&slot, socket) in &mut self.sockets {
            if let Some(output) = socket.sending.take_if(|_| rng.u8(..4) > 0) {
                output.chunks(0).for_each(|chunk| wires[socket.wire].to_client.extend_from_slice(chunk));
                self.sessions.sent(now, slot, output, true);
            }
        }
        self.release_aborted();
        for (&from, batches) in &mut self.mail {
            let due = batches.iter().take_while(|&&(due, _)| due <= step).count();
            for (_, mail) in batches.drain(..rng.usize(..=due)) {
                match mail {
                    Mail::Batch(batch) => self.sessions.broker.accept_batch(from, batch),
                    Mail::Note(note) => self.cluster.as_mut().unwrap().0.on_note(from, note),
                }
            }
        }
        for (log, done) in self.done.drain(..rng.usize(..=self.done.len())) {
            match &mut self.cluster {
                Some((member, _)) => member.job_done(&self.sessions, now, log, done),
                None => self.sessions.broker.job_done(done),
            }
        }

        let mut inputs = Vec::from_iter(self.sockets.keys().copied().filter(|_| rng.u8(..4) > 0));
        rng.shuffle(&mut inputs);
        let mut io = ShardIo { shard: self, now, wires, rng, inputs, batches: Vec::new() };
        if io.shard.cluster.is_some() {
            cluster::turn(&mut io, now, reading)
        } else {
            turn(&mut io, now)
        }
        io.batches
    }

    fn release_aborted(&mut self) {
        for (slot, _) in self.sockets.extract_if(.., |_, socket| socket.is_aborted && socket.sending.is_none()) {
            self.sessions.release(slot);
        }
    }
}

impl ClusterIo for ShardIo<'_> {
    fn cluster(&mut self) -> (&mut Member, &mut Sessions, &mut dyn Links) {
        let (member, outputs) = self.shard.cluster.as_mut().expect("the shard is in a cluster");
        (member, &mut self.shard.sessions, outputs)
    }

    fn send_note(&mut self, to: ShardId, note: Note) {
        self.batches.push((to, Mail::Note(note)));
    }

    fn start_job_of(&mut self, group: ShardId, job: Job) {
        self.shard.jobs.push((group, job));
    }
}

impl Io for ShardIo<'_> {
    fn sessions(&mut self) -> &mut Sessions {
        &mut self.shard.sessions
    }

    fn read(&mut self) -> bool {
        let Some(slot) = self.inputs.pop() else { return false };
        let Shard { sessions, sockets, .. } = self.shard;
        let Some(socket) = sockets.get_mut(&slot).filter(|socket| socket.has_input(self.wires)) else { return true };
        if mem::take(&mut socket.is_resuming) {
            sessions.receive(self.now, slot, &[]);
            return true;
        }
        socket.is_reading = false;
        match &take_some(&mut self.wires[socket.wire].to_broker, self.rng)[..] {
            [] => sessions.hang_up(self.now, slot, "closed"),
            bytes => {
                sessions.handle(slot).note_read(bytes.len());
                sessions.receive(self.now, slot, bytes);
            }
        }
        true
    }

    fn act(&mut self, slot: Slot, action: Action) {
        let socket = self.shard.sockets.get_mut(&slot).expect("no action follows an abort");
        let wire = &mut self.wires[socket.wire];
        match action {
            Action::Read => socket.is_reading = true,
            Action::Resume => socket.is_resuming = true,
            Action::Probe if wire.is_hung_up && !socket.is_resuming => {
                self.shard.sessions.hang_up(self.now, slot, "closed")
            }
            Action::Probe => {}
            Action::Finish => wire.is_closed = true,
            Action::Abort => {
                (socket.is_aborted, wire.is_closed) = (true, true);
                self.shard.release_aborted();
            }
        }
    }

    fn send(&mut self, slot: Slot, output: Output) {
        let socket = self.shard.sockets.get_mut(&slot).expect("no output follows an abort");
        assert!(socket.sending.replace(output).is_none(), "a socket has two sends under way");
    }

    fn send_batch(&mut self, to: ShardId, batch: Batch) {
        match &mut self.shard.cluster {
            Some((member, _)) => member.post(&self.shard.sessions, to, batch),
            None => self.batches.push((to, Mail::Batch(batch))),
        }
    }

    fn start_job(&mut self, job: Job) {
        self.shard.jobs.push((ShardId(0), job));
    }
}
