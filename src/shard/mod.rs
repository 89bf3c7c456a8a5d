//! Runs the shards: a pinned thread for each, with its glommio executor and its io_uring. It owns all their I/O, and
//! leaves what the bytes mean to `session`.
//!
//! This is the only code that knows glommio and io-uring, and the only code that is `unsafe`.
#![allow(unsafe_code)]

mod acceptor;
mod buffers;
pub mod control_port;
mod controls;
mod disk;
mod event_loop;
pub mod host;
mod layer;
mod links;
mod mesh;
mod pace;
mod read_queue;
mod ring;
mod service;
mod socket;
mod stats;
mod tenures;
mod udp;
mod waker;

use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use acceptor::Acceptor;
pub use acceptor::Listener;
use controls::ControlReceiver;
pub use controls::{Controls, Pending, Stopped};
use disk::DiskThreads;
pub use disk::FATAL_TARGET;
use event_loop::{Cluster, EventLoop};
use glommio::{LocalExecutorBuilder, PoolPlacement};
pub use host::{StartError, default_shard_count, room_for_http, run_only_when_idle};
pub use links::NewLink;
pub use service::Service;
pub use stats::{ShardStats, Syncs};
use tenures::Tenures;
pub use udp::UdpPort;
use waker::Waker;

use crate::access::Authenticator;
use crate::broker::Setup;
use crate::catalog::Tuning;
use crate::cluster::{self, Member, ShardStart};
use crate::log::Disk;
use crate::partition::store::Store;
use crate::placement::ShardId;
use crate::session::Sessions;
use crate::time::{Clock, Reading};

/// The running shards.
pub struct Shards {
    threads: Vec<JoinHandle<()>>,
    wakers: Arc<[Waker]>,
    pub controls: Controls,
}

/// What the shards have recovered.
pub enum Recovered {
    Alone(Box<Setup>, Vec<Store>),
    InCluster(Box<cluster::Start>),
}

/// All that one shard's thread starts from.
struct Start {
    shard: ShardId,
    core: usize,
    /// How many shards there are for each core.
    per_core: usize,
    ends: mesh::Ends,
    listeners: Vec<Listener>,
    tuning: Tuning,
    content: Content,
    disk: DiskThreads,
    clock: Clock,
    control: ControlReceiver,
}

/// What one shard has recovered.
enum Content {
    Alone(Box<(Setup, Store)>),
    InCluster(Box<ShardStart>, Tenures),
}

impl Shards {
    /// Returns once every shard runs. After an error the process must exit: some threads may wait for ever.
    pub fn start(
        tuning: &Tuning,
        recovered: Recovered,
        disk: &Arc<dyn Disk>,
        mut listeners: Vec<Listener>,
        authenticator: &Authenticator,
    ) -> Result<Self, StartError> {
        let (contents, logs, last, tenures): (Vec<_>, _, _, _) = match recovered {
            Recovered::Alone(setup, stores) => {
                let (logs, last) = (stores.len(), Store::last_reading(&stores));
                (
                    stores.into_iter().map(|it| Content::Alone(Box::new((Setup::clone(&setup), it)))).collect(),
                    logs,
                    last,
                    None,
                )
            }
            Recovered::InCluster(start) => {
                let (logs, tenures) = (start.copies.len(), Tenures::new(start.roster.clone()));
                let contents =
                    start.split().into_iter().map(|it| Content::InCluster(Box::new(it), tenures.clone())).collect();
                (contents, logs, Reading::default(), Some(tenures))
            }
        };
        let (count, clock) = (contents.len(), Clock::start(last));
        host::raise_limits();
        host::merge_freed_memory_at_once();
        host::check_memlock(count).and(host::check_files(count.max(logs)))?;
        let wakers: Arc<[Waker]> =
            (0..count).map(|_| Waker::new(count)).collect::<Result<_, _>>().map_err(StartError::explain)?;
        let (report, reports) = mpsc::channel();
        let (mut threads, cores) = (Vec::new(), host::cores());
        let (controls, receivers) = Controls::new(&wakers, clock, authenticator, tenures);
        let parts = controls.shards().zip(mesh::make_ends(&wakers)).zip(contents.into_iter().zip(receivers));
        for (((shard, ends), (content, control)), core) in parts.zip(cores.iter().copied().cycle()) {
            // The first shard takes the listeners.
            let (listeners, disk) =
                (std::mem::take(&mut listeners), DiskThreads::new(shard, disk.clone(), wakers.clone()));
            let (tuning, per_core) = (tuning.clone(), count.div_ceil(cores.len()));

            let start = Start { shard, core, per_core, ends, listeners, tuning, content, disk, clock, control };
            let report = report.clone();
            let thread = thread::Builder::new().name(format!("shard-{shard}")).spawn(move || {
                if let Err(error) = start.run(|| _ = report.send(Ok(()))) {
                    _ = report.send(Err(error));
                }
            });
            threads.push(thread.map_err(StartError::explain)?);
        }
        reports.iter().take(count).collect::<Result<(), _>>()?;
        Ok(Self { threads, wakers, controls })
    }

    /// Stops listening, sends what is pending within the drain timeout, and closes every connection.
    pub fn stop(self) {
        self.wakers.iter().for_each(Waker::ask_to_stop);
        self.threads.into_iter().for_each(|thread| thread.join().expect("a panic aborts the process"));
    }
}

impl Start {
    fn run(self, ready: impl FnOnce()) -> Result<(), StartError> {
        // The shard's own ring is made first, to give an error where io_uring is blocked and glommio would panic.
        let (ring, buffers) = host::make_ring()?;
        // The executor does no I/O of its own, so it gets the least of locked memory that it accepts.
        let executor = LocalExecutorBuilder::new(glommio::Placement::Fixed(self.core))
            .blocking_thread_pool_placement(PoolPlacement::Unbound(1))
            .io_memory(0)
            .ring_depth(8)
            .make()
            .map_err(|error| StartError::explain(error.into()))?;
        executor.run(async move {
            let mesh = self.ends.connect().await;
            let shards = mesh.shard_count();
            let mut acceptor = Acceptor::new(self.listeners, shards, self.tuning.limits.connections);
            let (sessions, cluster) = match self.content {
                Content::Alone(it) => (Sessions::new(self.shard, it.0, it.1, self.clock, Instant::now()), None),
                Content::InCluster(start, tenures) => {
                    let (member, home) = Member::new(*start, self.tuning, self.clock, Instant::now());
                    acceptor.set_aside(host::files_for_cluster(member.roster()));
                    (home, Some(Cluster::new(member, tenures)))
                }
            };
            ready();
            EventLoop::new(ring, buffers, mesh, self.disk, acceptor, sessions, cluster)
                .run(self.control, self.per_core)
                .await;
        });
        Ok(())
    }
}
