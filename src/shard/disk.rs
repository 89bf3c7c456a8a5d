//! Owns the threads that run the log's blocking jobs, so that a shard never waits for the disk. What a job does is left
//! to `log`.
//!
//! There is one for each lane of the shard's log, started when it is first needed, on the shard's own core. The
//! kernel would hand a ring's syncs to such threads too; this way the simulator runs the very code that does the I/O.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{process, thread};

use super::stats::Syncs;
use super::waker::Waker;
use crate::log::{Disk, Lane};
use crate::partition::store::{Done, Job};
use crate::placement::ShardId;

/// The log target of the reason why the process ends. Such a line must be written out before the call returns.
pub const FATAL_TARGET: &str = "fatal";

pub struct DiskThreads {
    shard: ShardId,
    disk: Arc<dyn Disk>,
    wakers: Arc<[Waker]>,
    lanes: Vec<((ShardId, Lane), Sender<Job>)>,
    /// Each result comes with its log, and with the time that its job took, if that synced.
    report: Sender<(ShardId, Done, Option<Duration>)>,
    results: Receiver<(ShardId, Done, Option<Duration>)>,
    under_way: usize,
    pub syncs: Syncs,
}

impl DiskThreads {
    pub fn new(shard: ShardId, disk: Arc<dyn Disk>, wakers: Arc<[Waker]>) -> Self {
        let (report, results) = mpsc::channel();
        Self { shard, disk, wakers, lanes: Vec::new(), report, results, under_way: 0, syncs: Syncs::default() }
    }

    /// `log` is the job's partition. A shard in a cluster has several, and each has its own threads.
    pub fn start(&mut self, log: ShardId, job: Job) {
        let lane = (log, job.lane());
        let index = self.lanes.iter().position(|(known, _)| *known == lane).unwrap_or_else(|| self.open_lane(lane));
        self.lanes[index].1.send(job).expect("a lane's thread outlives its shard");
        self.under_way += 1;
    }

    #[inline]
    pub fn next_done(&mut self) -> Option<(ShardId, Done)> {
        let (log, done, sync_time) = (self.under_way > 0).then(|| self.results.try_recv().ok())??;
        self.under_way -= 1;
        sync_time.into_iter().for_each(|time| self.syncs.note(time));
        Some((log, done))
    }

    fn open_lane(&mut self, (log, lane): (ShardId, Lane)) -> usize {
        let (jobs, to_do) = mpsc::channel::<Job>();
        let (shard, disk, wakers, report) = (self.shard, self.disk.clone(), self.wakers.clone(), self.report.clone());
        let work = move || {
            for job in to_do {
                let start = job.syncs().then(Instant::now);
                let done = job.run(&*disk).unwrap_or_else(|error| stop(error));
                _ = report.send((log, done, start.map(|start| start.elapsed())));
                wakers[shard.index()].wake();
            }
        };
        let name = format!("{lane:?}-{log}").to_lowercase();
        if let Err(error) = thread::Builder::new().name(name).spawn(work) {
            stop(format!("cannot start a thread for the log: {error}; raise `ulimit -u` or TasksMax="));
        }
        self.lanes.push(((log, lane), jobs));
        self.lanes.len() - 1
    }
}

/// Ends the process after a failure of the disk. Nothing more may be acknowledged, since no later sync could be
/// trusted, and the next start recovers what is safe.
fn stop(error: impl std::fmt::Display) -> ! {
    tracing::error!(target: FATAL_TARGET, "{error}");
    process::exit(1)
}
