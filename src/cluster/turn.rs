//! One turn of a shard in a cluster. The event loop and the simulator both run this one.

use std::time::Instant;

use super::member::Member;
use super::note::Note;
use super::peers::Links;
use crate::partition::store::Job;
use crate::placement::ShardId;
use crate::session::{self, Io, Sessions};
use crate::time::Reading;

/// What has arrived since the last turn is given to the [`Member`] beforehand: frames, notes and finished jobs.
///
/// Its sessions are the shard's home, whose batches must go to [`Member::post`].
pub trait ClusterIo: Io {
    fn cluster(&mut self) -> (&mut Member, &mut Sessions, &mut dyn Links);

    fn send_note(&mut self, to: ShardId, note: Note);

    fn start_job_of(&mut self, group: ShardId, job: Job);
}

/// Runs the home's turn, and then those of the owners. `reading` is that of the home's clock and the system's.
pub fn turn(io: &mut impl ClusterIo, now: Instant, reading: Option<Reading>) {
    let (member, home, _) = io.cluster();
    home.set_time(now);
    let (time, is_tick) = (home.broker.now(), member.start_turn(now, home));
    // A reading of a clock that has just been replaced means nothing.
    let reading = reading.filter(|_| home.broker.now() == time);
    session::turn(io, now);
    let (member, home, _) = io.cluster();
    member.run_groups(now, home, is_tick, reading);
    pass_on(io);
    let (member, home, links) = io.cluster();
    member.send(now, home, links);
    pass_on(io);
}

fn pass_on(io: &mut impl ClusterIo) {
    while let Some((to, note)) = io.cluster().0.next_note() {
        io.send_note(to, note);
    }
    while let (member, home, _) = io.cluster()
        && let Some((group, job)) = member.next_job(home)
    {
        io.start_job_of(group, job);
    }
}
