//! Puts each publisher's numbered messages back in the order in which they were sent.
//!
//! They come through several owners, and each owner keeps its own in order. They are held until the publisher's shard
//! says that all up to some number have arrived, and are then merged. Nothing blocks, so nothing can deadlock, and
//! what is held stays within its publisher's credit.
//!
//! In a cluster a release may never come, so there the messages are also released by a timer. And once a channel has
//! broken, a flush may end while a message is still on its way. So a cluster's home remembers how far it has let each
//! publisher through, and drops a message that comes after later ones.

use std::collections::VecDeque;
use std::mem;

use foldhash::HashMap;

use crate::context::Context;
use crate::mesh::{Sequence, ToPublishers, Transit};
use crate::message::{ConnectionId, LARGE, Message, MessageRef, SharedMessage};
use crate::placement::{ShardId, ShardSet};
use crate::routing::SubscriptionKey;

const MAX_SPARE_LANES: usize = 4;
/// For how many ticks messages are held without a release, if their publisher's home has no channel to this one.
const TICKS_UNLINKED: u8 = 2;
/// The same if it has one. The release may then be waiting for an election, which has to be given its time.
const TICKS_LINKED: u8 = 20;
/// For how many ticks it is remembered how far a publisher has been let through. A broken channel may still deliver
/// for two timeouts, which can be a minute each.
const TICKS_REMEMBERED: u8 = 250;

/// Whom a held message is for.
#[derive(Clone, Copy)]
pub enum Target {
    Listener(SubscriptionKey),
    /// It is for several listeners, which are found again on release, since a list of them could be huge.
    Listeners,
    /// A member's message is counted on arrival, so that one past the member's maximum goes to another member at once.
    Member(SubscriptionKey),
}

#[derive(Clone, Copy)]
pub struct Held {
    pub transit: Transit,
    pub target: Target,
    /// The count of numbered messages that had arrived at this shard with this one.
    pub arrival: u64,
}

/// Something that waits until all the numbered messages that have arrived so far are released.
pub enum Waiter {
    Subscription(SubscriptionKey),
    Connection(ConnectionId),
}

#[derive(Default)]
pub struct Reorder {
    publishers: HashMap<ConnectionId, Publisher>,
    arrivals: u64,
    /// The releases to carry out, each with the shard that waits for an answer and the last number that it covers.
    releases: VecDeque<(ConnectionId, Option<ShardId>, Sequence)>,
    /// A cluster's home keeps the sequence that each publisher has been let through to, and the ticks since then.
    passed: Option<HashMap<ConnectionId, (Sequence, u8)>>,
    /// The waiters at the current barrier, how many publishers it waits for, and the waiters for the next.
    waiters: Vec<Waiter>,
    publishers_due: usize,
    next_waiters: Vec<Waiter>,
    spare: Vec<Lane>,
}

#[derive(Default)]
struct Publisher {
    lanes: Vec<(ShardId, Lane)>,
    /// The highest number that has arrived, whether or not the message was held.
    highest: Sequence,
    /// The last run that has begun. The earlier messages that are still held can no longer be delivered in order.
    last_run: Sequence,
    /// The number that it has been released through.
    released: Sequence,
    /// The number that the current barrier waits for.
    barrier: Option<Sequence>,
    /// The number that the timer runs for, and the ticks since it began.
    timed: Sequence,
    ticks: u8,
}

/// One publisher's held messages from one owner.
#[derive(Default)]
struct Lane {
    /// Each has the length of its message in `bytes`, or 0 if the message is in `large`.
    entries: VecDeque<(Held, u32)>,
    bytes: Vec<u8>,
    read: usize,
    large: VecDeque<SharedMessage>,
}

impl Reorder {
    pub fn new(is_in_cluster: bool) -> Self {
        Self { passed: is_in_cluster.then(HashMap::default), ..Self::default() }
    }

    /// Gives the count of arrivals that the next numbered message will have.
    #[inline]
    pub fn next_arrival(&self) -> u64 {
        self.arrivals + 1
    }

    pub fn is_empty(&self) -> bool {
        self.publishers.is_empty()
    }

    /// Notes a message that is not numbered. Says whether it is to be delivered, which it is unless a later one has been.
    #[inline(always)]
    pub fn admit_unnumbered(&mut self, id: ConnectionId, run: Sequence) -> bool {
        let Some(passed) = self.passed.as_mut().filter(|_| run != Sequence::NONE) else { return true };
        let last = match passed.get_mut(&id) {
            Some(last) if run < last.0 => return false,
            Some(last) => last,
            None if run == Sequence::FIRST_RUN => return true,
            None => passed.entry(id).or_default(),
        };
        if mem::replace(last, (run, 0)).0 < run {
            self.publishers.entry(id).and_modify(|publisher| publisher.last_run = run);
        }
        true
    }

    /// Notes a numbered message, and holds it if it has a target.
    #[inline]
    pub fn arrive(&mut self, owner: ShardId, transit: Transit, target: Option<Target>, message: &MessageRef<'_>) {
        self.arrivals += 1;
        if self.passed.as_ref().and_then(|all| all.get(&message.publisher)).is_some_and(|it| transit.sequence < it.0) {
            return;
        }
        let Publisher { lanes, highest, .. } = self.publishers.entry(message.publisher).or_default();
        *highest = transit.sequence.max(*highest);
        let Some(target) = target else { return };
        let index = lanes.iter().position(|(shard, _)| *shard == owner).unwrap_or_else(|| {
            lanes.push((owner, self.spare.pop().unwrap_or_default()));
            lanes.len() - 1
        });
        let (lane, held) = (&mut lanes[index].1, Held { transit, target, arrival: self.arrivals });
        if message.size() < LARGE {
            lane.bytes.extend_from_slice(message.as_bytes());
            lane.entries.push_back((held, message.size() as u32));
        } else {
            lane.large.push_back(message.share());
            lane.entries.push_back((held, 0));
        }
    }

    pub fn release(&mut self, id: ConnectionId, asker: Option<ShardId>, through: Sequence) {
        self.releases.push_back((id, asker, through));
        if let Some(passed) = self.passed.as_mut().filter(|_| self.publishers.contains_key(&id)) {
            let last = passed.entry(id).or_default();
            *last = (through.max(last.0), 0);
        }
    }

    /// Releases all that is held of the publishers of a cluster's home, whose channel has ended.
    pub fn lose_home(&mut self, home: ShardId) {
        self.releases.iter_mut().for_each(|(_, asker, _)| _ = asker.take_if(|asker| *asker == home));
        let lost = self.publishers.iter().filter(|(id, _)| id.home() == home);
        self.release_unasked(lost.map(|(&id, publisher)| (id, publisher.highest)).collect());
    }

    pub fn needs_ticks(&self) -> bool {
        self.passed.as_ref().is_some_and(|passed| !passed.is_empty() || !self.publishers.is_empty())
    }

    /// Releases what a cluster's home has held for too long. Call it twice a second.
    pub fn tick(&mut self, linked: &ShardSet) {
        let (Some(passed), mut overdue) = (&mut self.passed, Vec::new()) else { return };
        for (&id, publisher) in &mut self.publishers {
            publisher.ticks += 1;
            if publisher.released < publisher.timed {
                if publisher.ticks < if linked.contains(id.home()) { TICKS_LINKED } else { TICKS_UNLINKED } {
                    continue;
                }
                overdue.push((id, publisher.timed));
            }
            (publisher.timed, publisher.ticks) = (publisher.highest, 0);
        }
        passed.retain(|_, (_, ticks)| {
            *ticks += 1;
            *ticks < TICKS_REMEMBERED
        });
        self.release_unasked(overdue);
    }

    fn release_unasked(&mut self, mut releases: Vec<(ConnectionId, Sequence)>) {
        // The order is fixed, so that the simulator can repeat a run.
        releases.sort_unstable();
        releases.into_iter().for_each(|(id, through)| self.release(id, None, through));
    }

    pub fn has_work(&self) -> bool {
        !self.releases.is_empty() || self.publishers_due == 0 && !self.waiters.is_empty()
    }

    /// Gives released messages to `deliver`, each with its owner, until the turn's budget is spent.
    #[inline]
    pub fn deliver(&mut self, cx: &mut Context, mut deliver: impl FnMut(&mut Context, ShardId, Held, &MessageRef<'_>)) {
        while let Some(&(id, asker, through)) = self.releases.front() {
            let (lanes, last_run) = match self.publishers.get_mut(&id) {
                Some(publisher) => (&mut publisher.lanes[..], publisher.last_run),
                None => (&mut [][..], Sequence::NONE),
            };
            let front = |(_, lane): &(ShardId, Lane)| {
                lane.entries.front().map_or(Sequence(u64::MAX), |it| it.0.transit.sequence)
            };
            while let Some((owner, lane)) =
                lanes.iter_mut().min_by_key(|it| front(it)).filter(|it| front(it) <= through)
            {
                let Some((held, len)) = (!cx.is_busy()).then(|| lane.entries.pop_front()).flatten() else { return };
                let is_in_order = held.transit.sequence > last_run;
                if len > 0 {
                    lane.read += len as usize;
                    let message = Message::trusted(&lane.bytes[lane.read - len as usize..lane.read]);
                    is_in_order.then(|| deliver(cx, *owner, held, &MessageRef::new(id, message)));
                } else if let Some(message) = lane.large.pop_front().filter(|_| is_in_order) {
                    deliver(cx, *owner, held, &message.view());
                }
            }
            self.releases.pop_front();
            let has_more = self.finish_release(id, through);
            asker.into_iter().for_each(|home| cx.send(home, ToPublishers::Released { id, has_more }));
        }
    }

    /// Frees what has been delivered, and says whether later messages of the publisher have arrived.
    fn finish_release(&mut self, id: ConnectionId, through: Sequence) -> bool {
        let Some(publisher) = self.publishers.get_mut(&id) else { return false };
        publisher.released = through.max(publisher.released);
        self.publishers_due -= usize::from(publisher.barrier.take_if(|number| *number <= through).is_some());
        for (_, lane) in &mut publisher.lanes {
            lane.bytes.drain(..mem::take(&mut lane.read));
        }
        if publisher.highest > through {
            return true;
        }
        let lanes = self.publishers.remove(&id).into_iter().flat_map(|publisher| publisher.lanes);
        self.spare.extend(lanes.map(|(_, lane)| lane).take(MAX_SPARE_LANES - self.spare.len()));
        false
    }

    /// Has [`Reorder::next_waiter`] give `waiter` once all that has arrived so far is released.
    pub fn wait(&mut self, waiter: Waiter) {
        self.next_waiters.push(waiter);
        self.start_barrier();
    }

    pub fn next_waiter(&mut self) -> Option<Waiter> {
        let waiter = (self.publishers_due == 0).then(|| self.waiters.pop())?;
        self.start_barrier();
        waiter
    }

    /// One barrier serves all who began to wait before it, so that its cost does not grow with their number.
    fn start_barrier(&mut self) {
        if self.waiters.is_empty() && !self.next_waiters.is_empty() {
            (self.waiters, self.publishers_due) = (mem::take(&mut self.next_waiters), self.publishers.len());
            self.publishers.values_mut().for_each(|publisher| publisher.barrier = Some(publisher.highest));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::address::Subject;
    use crate::config::Limits;
    use crate::context::Role;
    use crate::message::Draft;
    use crate::placement::Placement;
    use crate::time::Time;

    const ID: ConnectionId = ConnectionId(3);
    const HOME: ShardId = ShardId(2);

    fn hold(reorder: &mut Reorder, sequence: u64) {
        let (transit, mut bytes) =
            (Transit { sequence: Sequence(sequence), home: HOME, request: Default::default() }, vec![]);
        let message = MessageRef::new(ID, Draft::new(Subject::new("a").unwrap(), b"").encode(&mut bytes));
        reorder.arrive(ShardId(0), transit, Some(Target::Listeners), &message);
    }

    fn release(reorder: &mut Reorder, through: u64) -> Vec<u64> {
        let mut cx = Context::new(HOME, Role::Home { shards: 1 }, Placement::new(2, []), Limits::default(), Time(0));
        let mut delivered = Vec::new();
        reorder.release(ID, None, Sequence(through));
        reorder.deliver(&mut cx, |_, _, held, _| delivered.push(held.transit.sequence.0));
        delivered
    }

    #[test]
    fn a_message_that_comes_after_a_later_one_is_dropped() {
        let mut reorder = Reorder::new(true);
        assert!(reorder.admit_unnumbered(ID, Sequence::FIRST_RUN) && !reorder.needs_ticks());
        hold(&mut reorder, 5);
        assert_eq!(release(&mut reorder, 5), [5]);
        hold(&mut reorder, 3);
        assert_eq!(release(&mut reorder, 5), [0; 0]);
        let admitted = [2, 6, 6, 8, 6, 0].map(|run| reorder.admit_unnumbered(ID, Sequence(run)));
        assert_eq!(admitted, [false, true, true, true, false, true]);
    }

    #[test]
    fn a_held_message_that_a_later_run_has_passed_is_dropped() {
        let mut reorder = Reorder::new(true);
        [3, 5].into_iter().for_each(|sequence| hold(&mut reorder, sequence));
        assert!(reorder.admit_unnumbered(ID, Sequence(4)));
        assert_eq!(release(&mut reorder, 5), [5]);
        assert!(reorder.is_empty());
    }
}
