//! One turn of a shard. The event loop, the simulator, the tests and the benchmarks all run this one.

use std::time::Instant;

use super::sessions::{Action, Sessions};
use crate::connections::{Output, Slot};
use crate::mesh::Batch;
use crate::partition::store::Job;
use crate::placement::ShardId;

/// A shard's sockets, its peers and its disk, whether they are real or simulated.
///
/// What has arrived since the last turn is given to the sessions beforehand: finished sends, batches and finished jobs.
pub trait Io {
    fn sessions(&mut self) -> &mut Sessions;

    /// Gives the sessions the input of the connection whose turn it is. Says whether there was one.
    fn read(&mut self) -> bool;

    fn act(&mut self, slot: Slot, action: Action);

    /// Starts to send an output, which must go back to [`Sessions::sent`].
    fn send(&mut self, slot: Slot, output: Output);

    fn send_batch(&mut self, to: ShardId, batch: Batch);

    fn start_job(&mut self, job: Job);

    /// Whether a closing socket still has bytes that its peer has not acknowledged.
    fn is_unacknowledged(&mut self, _slot: Slot) -> bool {
        false
    }

    /// This and [`Io::after_sending`] serve a transport that works on all its connections together, as UDP does.
    fn before_reading(&mut self) {}

    fn after_sending(&mut self) {}
}

/// Works through the peers' batches and the connections' input, each up to a budget, and then flushes once.
pub fn turn(io: &mut impl Io, now: Instant) {
    io.sessions().set_time(now);
    io.sessions().broker.start_turn();
    start_actions(io);
    io.sessions().attend();
    io.before_reading();
    while !io.sessions().broker.is_busy() && io.read() {}
    while let Some(slot) = io.sessions().expire(now) {
        let is_unacknowledged = io.is_unacknowledged(slot);
        io.sessions().linger(now, slot, is_unacknowledged);
    }
    io.sessions().advance_stop(now);
    io.sessions().broker.end_turn();

    while let Some((slot, output)) = io.sessions().broker.next_output() {
        io.send(slot, output);
    }
    io.after_sending();
    start_actions(io);
    while let Some((to, batch)) = io.sessions().broker.next_batch() {
        io.send_batch(to, batch);
    }
    io.sessions().finish_stop(now);
    while let Some(job) = io.sessions().broker.next_job() {
        io.start_job(job);
    }
}

/// Starts what the sessions want of their sockets.
pub fn start_actions(io: &mut impl Io) {
    while let Some((slot, action)) = io.sessions().next_action() {
        io.act(slot, action);
    }
}
