//! One node of a cluster, in memory, whose two peers send whatever a test or a fuzzer makes up.

use std::time::{Duration, Instant};

use corecast::cluster::frame::LinkKind;
use corecast::cluster::{self, ClusterIo, Founding, GroupReport, LinkQueues, Links, Member, NodeId, Note, Start};
use corecast::config::Config;
use corecast::connections::{Output, Slot};
use corecast::data_dir::{self, Layout};
use corecast::log::{Entry, Group, Manifest, register};
use corecast::mesh::Batch;
use corecast::partition::store::{Done, Job};
use corecast::placement::ShardId;
use corecast::session::{Action, Io, Sessions};
use corecast::time::{Clock, Time};

use crate::disk::FakeDisk;

const TIMEOUT: Duration = Duration::from_secs(1);

pub struct Target {
    member: Member,
    sessions: Sessions,
    disk: FakeDisk,
    done: Vec<Done>,
    output: Sink,
    now: Instant,
    salt: u64,
}

struct Sink(Vec<u8>, LinkQueues);

impl Target {
    /// A founder leads at once, and any other node starts as an empty follower.
    pub fn new(is_founder: bool) -> Self {
        let (mut disk, now, peers) = (FakeDisk::default(), Instant::now(), ["a", "b", "c"].map(String::from));
        let config = Config::parse(b"storage.segment = '64 KiB'").unwrap();
        let layout = Layout { shards: None, default_shards: 1, spreads: Default::default() };
        let founders =
            data_dir::cluster::Founders { addresses: peers.into(), partitions: Some(1), copies: None, protocol: 1 };
        let charter = data_dir::cluster::found(&disk, &layout, &config.storage, (&founders, "a"), 1).unwrap();
        let roster = data_dir::cluster::standing(&disk).unwrap().roster;
        let salt = register::read::<Manifest>(&disk, "logs-1/000.manifest").unwrap().salt;
        if !is_founder {
            disk = FakeDisk::default();
            data_dir::cluster::join(&disk, &charter, &roster, "a", 1).unwrap();
        }
        // A peer may ask for any amount of room.
        disk.state().capacity = Some(1 << 20);
        let copies = data_dir::cluster::open(&disk, &config.storage, 1).unwrap();
        let founding = Founding { id: charter.id, boot: 0, placement: charter.placement(), secret: [0; 16] };
        let start = Start { founding, node: NodeId(0), roster, timeout: TIMEOUT, copies, seed: 1 }.split().remove(0);
        let (mut member, sessions) = Member::new(start, (&config).into(), Clock::new(now, Time(1)), now);
        [1, 2]
            .map(NodeId)
            .into_iter()
            .for_each(|node| LinkKind::ALL.into_iter().for_each(|link| member.set_link(node, link, true)));
        let mut target = Self {
            member,
            sessions,
            disk,
            done: Vec::new(),
            output: Sink(Vec::new(), LinkQueues::default()),
            now,
            salt,
        };
        (0..25).for_each(|_| target.tick());
        target
    }

    pub fn report(&self) -> GroupReport {
        self.member.reports().next().unwrap().1
    }

    fn tick(&mut self) {
        self.now += TIMEOUT / 10;
        self.run_turns();
    }

    fn run_turns(&mut self) {
        for _ in 0..1000 {
            self.done.drain(..).for_each(|done| self.member.job_done(&self.sessions, self.now, ShardId(0), done));
            cluster::turn(self, self.now, None);
            self.output.0.clear();
            if self.done.is_empty() && !self.member.has_work(&self.sessions) {
                return;
            }
        }
        panic!("the node never comes to rest");
    }

    /// Acts on one step of a script. Most become frames with small numbers, since only those get far.
    pub fn step(&mut self, what: u8, bytes: &[u8]) {
        let small: [u64; 10] = std::array::from_fn(|place| bytes.get(place).map_or(0, |&it| u64::from(it % 8)));
        let [term, log_term, index, commit, commit_term, reject, hint, first, count, through] = small;
        let (node, own) = (what / 16 % 2 + 1, self.report().id);
        let kind = match what % 16 {
            0 => return (0..=2 * term).for_each(|_| self.tick()),
            1 => {
                if hint == 7 {
                    8
                } else {
                    2
                }
            }
            2 => bytes.first().copied().unwrap_or(0) % 32,
            3..7 => 16,
            other => other + 9,
        };
        let mut body = vec![kind, 0, if through == 0 { 4 } else { 2 }];
        put_all(&mut body, &[256 + u64::from(what / 128) * 256 + u64::from(node), 1 << 20, first << 16, through, 0]);
        match kind {
            _ if what % 16 == 2 => body.extend(bytes.iter().skip(1)),
            8 => put_all(&mut body, &[own, term, index]),
            2 => {
                put_all(&mut body, &[own, term, 64 << 10, first * 4096, index, log_term]);
                let voters = [257, 258, if reject == 0 { own } else { 0 }, 0, 0];
                body.extend([self.salt].into_iter().chain(voters).chain([0; 10]).flat_map(u64::to_le_bytes));
            }
            _ => {
                put_all(&mut body, &[own, term, log_term, index, commit, commit_term, reject / 6, hint, 0]);
                for place in (0..count % 3).filter(|_| kind == 16) {
                    let entry =
                        Entry { term, index: index + 1 + place, commit: 0, start: hint * 4096, holds_members: false };
                    let position = (index + first / 6 + place).saturating_sub(1) * 4096;
                    body.extend(
                        Group { salt: self.salt, position, synced: 0, len: 80, digest: 0, entry: Some(entry) }.encode(),
                    );
                }
            }
        }
        for link in LinkKind::ALL {
            let mut input = [&(body.len() as u32).to_le_bytes(), &body[..]].concat()[..].into();
            _ = self.member.receive(self.now, NodeId(node), link, &mut input);
        }
        self.run_turns();
    }
}

impl Links for Sink {
    fn output(&mut self, _: NodeId, _: LinkKind) -> Option<&mut Vec<u8>> {
        Some(&mut self.0)
    }

    fn queues(&mut self) -> &mut LinkQueues {
        &mut self.1
    }
}

impl ClusterIo for Target {
    fn cluster(&mut self) -> (&mut Member, &mut Sessions, &mut dyn Links) {
        (&mut self.member, &mut self.sessions, &mut self.output)
    }

    fn start_job_of(&mut self, _: ShardId, job: Job) {
        self.done.push(job.run(&self.disk).unwrap());
    }

    fn send_note(&mut self, _: ShardId, _: Note) {
        unreachable!("there is one shard");
    }
}

impl Io for Target {
    fn sessions(&mut self) -> &mut Sessions {
        &mut self.sessions
    }

    fn read(&mut self) -> bool {
        false
    }

    fn act(&mut self, _: Slot, _: Action) {
        unreachable!("there is no client");
    }

    fn send(&mut self, _: Slot, _: Output) {
        unreachable!("there is no client");
    }

    fn send_batch(&mut self, to: ShardId, batch: Batch) {
        self.member.post(&self.sessions, to, batch);
    }

    fn start_job(&mut self, _: Job) {
        unreachable!("a home has no log");
    }
}

fn put_all(out: &mut Vec<u8>, numbers: &[u64]) {
    out.extend(numbers.iter().flat_map(|&number| integer_encoding::VarInt::encode_var_vec(number)));
}
