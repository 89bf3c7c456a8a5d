//! One turn of a shard in a cluster. The event loop and the simulator both run this one.

use std::time::Instant;

use super::failover::Failover;
use super::note::Note;
use super::peers::Links;
use crate::placement::ShardId;
use crate::session::{self, Io, Sessions};

/// What has arrived since the last turn is given to the [`Failover`] beforehand: frames, notes, batches and finished jobs.
pub trait ClusterIo: Io {
    fn cluster(&mut self) -> (&mut Failover, &mut Sessions, &mut dyn Links);

    fn send_note(&mut self, to: ShardId, note: Note);
}

/// Runs the sessions' turn between two rounds of the cluster's own work.
pub fn turn(io: &mut impl ClusterIo, now: Instant) {
    let (failover, sessions, _) = io.cluster();
    sessions.set_time(now);
    failover.work(now, sessions);
    pass_on(io);
    session::turn(io, now);
    let (failover, sessions, links) = io.cluster();
    failover.send(now, sessions, links);
    pass_on(io);
}

fn pass_on(io: &mut impl ClusterIo) {
    while let Some((to, note)) = io.cluster().0.next_note() {
        io.send_note(to, note);
    }
    while let (failover, sessions, _) = io.cluster()
        && let Some(job) = failover.next_job(sessions)
    {
        io.start_job(job);
    }
}
