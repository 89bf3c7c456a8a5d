//! Subscriptions as a partition sees them: whose turn it is, who has credit, and which messages each one has.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::mem;

use foldhash::HashMap;
use slab::Slab;

use super::store::BacklogKey;
use crate::context::Context;
use crate::context::index_by;
pub use crate::mesh::handover::{Credit, SingleActive};
use crate::mesh::{CreditNews, Lineage, SubscriptionId, ToSubscriptions};
use crate::message::IdMap;
use crate::message::stored::MessageId;
use crate::placement::ShardId;
use crate::routing::matcher::FilterId;
use crate::routing::{SubscriptionKey, Takes};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConsumerKey(pub u32);

/// A set of consumers that take messages in turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RoundRobin {
    /// These have one filter, and may take the same of the queue messages that match it.
    Filter(FilterId, Takes),
    /// These consume one durable or named queue.
    Backlog(BacklogKey),
    /// It has no consumers. A queue that matches very many filters waits here for any consumer at all.
    Any,
}

/// A place in the line of a round robin's consumers, or in that of its backlogs. A lower number has waited longer.
pub type Position = (RoundRobin, u64);

/// The lowest of a set becomes active: the one with the highest priority, and then the oldest.
///
/// The age is a serial number from the owner that first had the consumer, and then the present one.
type Standby = (SingleActive, Reverse<i16>, (u64, u64));

#[derive(Default)]
pub struct Consumer {
    pub home: ShardId,
    pub subscription: SubscriptionKey,
    /// It tells the consumer from a later one with the same key.
    pub serial: u64,
    pub credit: Credit,
    /// Its round robins, each with its number while it is in line.
    places: [Option<(RoundRobin, Option<u64>)>; 2],
    /// The messages that it has from each backlog.
    holdings: HashMap<BacklogKey, IdMap<()>>,
    /// The backlogs that wait for the answer to its request for credit.
    pub waiters: Vec<BacklogKey>,
    pub is_unregistered: bool,
    /// The high bits of its numbers in line, so that a higher priority always comes first.
    rank: u64,
    pub(super) standby: Option<Box<Standby>>,
}

#[derive(Default)]
pub struct Consumers {
    pub(super) all: Slab<Consumer>,
    by_subscription: BTreeMap<SubscriptionId, ConsumerKey>,
    /// The latest consumer of each lineage, with its connection's epoch.
    pub lineages: HashMap<Lineage, (u32, ConsumerKey)>,
    /// The single-active consumers, each with the round robin that it joins, and the active one of each set.
    pub(super) standby: BTreeMap<Standby, (ConsumerKey, RoundRobin)>,
    pub(super) active: HashMap<SingleActive, ConsumerKey>,
    /// None becomes active while a new owner may not know of the one that is.
    pub(super) is_paused: bool,
    /// The consumers that have become active, until the partition has acted on that.
    pub activated: Vec<(ConsumerKey, u64)>,
    /// The consumers that may have room, and the backlogs that have found none.
    ready: BTreeMap<Position, ConsumerKey>,
    waiting: BTreeMap<Position, BacklogKey>,
    /// The round robins that may have both.
    matched: VecDeque<RoundRobin>,
    /// The subscriptions whose homes want their unused credit back.
    pub recalled: Vec<SubscriptionId>,
    pub(super) numbers: u64,
}

fn line<T: Copy>(lines: &BTreeMap<Position, T>, robin: RoundRobin) -> impl Iterator<Item = (Position, T)> {
    lines.range((robin, 0)..=(robin, u64::MAX)).map(|(&position, &who)| (position, who))
}

impl Consumer {
    pub fn holdings(&self) -> &HashMap<BacklogKey, IdMap<()>> {
        &self.holdings
    }

    pub fn hold(&mut self, backlog: BacklogKey, ids: impl Iterator<Item = MessageId>) {
        let held = self.holdings.entry(backlog).or_default();
        ids.for_each(|id| _ = held.insert(id, ()));
    }

    pub fn tell(&self, cx: &mut Context, news: CreditNews) {
        cx.send(self.home, ToSubscriptions::Credit(self.subscription, news));
    }

    /// Notes what is left of its grant. It asks for more even if nothing waits, so that the next message finds credit.
    #[inline]
    pub fn keep_credit(&mut self, cx: &mut Context, messages: u32, bytes: usize) {
        self.credit = Credit::Granted { messages, bytes };
        if messages == 0 || bytes == 0 {
            self.request_credit(cx);
        }
    }

    /// Asks the home for credit, unless it has been asked already.
    pub fn request_credit(&mut self, cx: &mut Context) {
        match mem::replace(&mut self.credit, Credit::Asked) {
            Credit::Asked => {}
            Credit::Granted { messages, .. } => self.tell(cx, CreditNews::Request { unused: messages }),
            _ => self.tell(cx, CreditNews::Request { unused: 0 }),
        }
    }
}

impl Consumers {
    pub fn add(&mut self, id: SubscriptionId, robins: [Option<RoundRobin>; 2], priority: i16) -> ConsumerKey {
        let (serial, places) = (self.number(), robins.map(|robin| robin.map(|robin| (robin, None))));
        let ((home, subscription), rank) = (id, u64::from(i16::MAX.abs_diff(priority)) << 48);
        let consumer = Consumer { home, subscription, serial, places, rank, ..Consumer::default() };
        let key = ConsumerKey(self.all.insert(consumer) as u32);
        self.by_subscription.insert(id, key);
        self.line_up(key);
        key
    }

    pub fn find(&self, id: SubscriptionId) -> Option<ConsumerKey> {
        self.by_subscription.get(&id).copied()
    }

    /// Gives the consumer with this key and serial number, if it is still there.
    #[inline]
    pub fn get(&self, (key, serial): (ConsumerKey, u64)) -> Option<&Consumer> {
        self.all.get(key.0 as usize).filter(|consumer| consumer.serial == serial)
    }

    /// Takes messages from a consumer, and forgets the consumer once nothing is left of it.
    pub fn release(&mut self, key: ConsumerKey, backlog: BacklogKey, ids: impl IntoIterator<Item = MessageId>) {
        let holdings = &mut self[key].holdings;
        let held = holdings.get_mut(&backlog).expect("the consumer has messages from there");
        ids.into_iter().for_each(|id| _ = held.remove(id));
        if held.is_empty() {
            holdings.remove(&backlog);
            self.finish_if_idle(key);
        }
    }

    /// Gives a consumer nothing more, ever.
    pub fn end(&mut self, key: ConsumerKey) {
        self[key].credit = Credit::Ended;
        self.leave_lines(key);
        self.finish_if_idle(key);
    }

    /// Notes that a consumer's subscription has ended. The consumer stays for as long as it has messages.
    pub fn unregister(&mut self, key: ConsumerKey) {
        self[key].is_unregistered = true;
        self.finish_if_idle(key);
    }

    /// Makes a home's consumers ones that its posts can no longer name, and gives each with its serial number.
    pub fn forget_home(&mut self, home: ShardId) -> Vec<(ConsumerKey, u64)> {
        self.by_subscription.retain(|id, _| id.0 != home);
        self.recalled.retain(|id| id.0 != home);
        let its = self.all.iter().filter(|(_, it)| it.home == home);
        its.map(|(index, it)| (ConsumerKey(index as u32), it.serial)).collect()
    }

    fn finish_if_idle(&mut self, key: ConsumerKey) {
        if !self[key].holdings.is_empty() {
            return;
        }
        match self[key].standby.as_deref() {
            Some(_) if self[key].credit == Credit::Ended => self.leave_standby(key),
            Some((set, ..)) => self.elect(set.clone()),
            None => {}
        }
        if self[key].is_unregistered {
            let consumer = self.all.remove(key.0 as usize);
            // Returning its messages may have taken so long that its home has given the key to a new subscription.
            if self.find((consumer.home, consumer.subscription)) == Some(key) {
                self.by_subscription.remove(&(consumer.home, consumer.subscription));
            }
        }
    }

    /// Has a consumer that is in no round robin join one, once it is the first of its single-active set.
    pub fn join_standby(&mut self, key: ConsumerKey, robin: RoundRobin, set: SingleActive, priority: i16) {
        let standby = (set.clone(), Reverse(priority), (self[key].serial, self[key].serial));
        self.standby.insert(standby.clone(), (key, robin));
        self[key].standby = Some(Box::new(standby));
        self.elect(set);
    }

    /// Takes a consumer out of its single-active set, whatever messages it has.
    pub fn leave_standby(&mut self, key: ConsumerKey) {
        let Some(standby) = self[key].standby.take() else { return };
        self.standby.remove(&standby);
        if self.active.get(&standby.0) == Some(&key) {
            self.active.remove(&standby.0);
        }
        self.elect(standby.0);
    }

    /// Makes the first of a set active. It must not get later messages while earlier ones may still come back, so the
    /// one that is active now is only stopped until it has settled all that it has.
    pub(super) fn elect(&mut self, set: SingleActive) {
        let first = self.standby.range((set.clone(), Reverse(i16::MAX), (0, 0))..).next().filter(|(it, _)| it.0 == set);
        let Some((_, &(first, robin))) = first.filter(|_| !self.is_paused) else { return };
        if let Some(&active) = self.active.get(&set).filter(|&&active| active != first) {
            self.leave_lines(active);
            self[active].places[0] = None;
            if !self[active].holdings.is_empty() {
                return;
            }
        }
        self.active.insert(set, first);
        if self[first].places[0].is_none() && self[first].credit != Credit::Ended {
            self[first].places[0] = Some((robin, None));
            self.activated.push((first, self[first].serial));
            // A consumer that has no room lines up when its home grants again.
            if self[first].credit != Credit::Refused {
                self.line_up(first);
            }
        }
    }

    /// Gives the round robin that a consumer has joined by its filter or its named queue.
    pub fn round_robin_of(&self, key: ConsumerKey) -> Option<RoundRobin> {
        self[key].places[0].map(|(robin, _)| robin)
    }

    /// Puts a consumer at the end of those of its lines that it is not in.
    pub fn line_up(&mut self, key: ConsumerKey) {
        let number = self.number() | self[key].rank;
        for (robin, place) in self.all[key.0 as usize].places.iter_mut().flatten() {
            self.ready.insert((*robin, *place.get_or_insert(number)), key);
        }
        self.match_waiting(key);
    }

    pub fn leave_lines(&mut self, key: ConsumerKey) {
        for (robin, place) in self.all[key.0 as usize].places.iter_mut().flatten() {
            place.take().into_iter().for_each(|number| _ = self.ready.remove(&(*robin, number)));
        }
        // The next in line may have room.
        self.match_waiting(key);
    }

    /// Moves the consumer at this position to the end of its line.
    pub fn take_turn(&mut self, position @ (robin, _): Position) {
        let key = self.ready.remove(&position).expect("a consumer is at the position");
        let number = self.number() | self[key].rank;
        self.ready.insert((robin, number), key);
        self[key].places.iter_mut().flatten().filter(|place| place.0 == robin).for_each(|place| place.1 = Some(number));
    }

    /// Gives the consumer that has waited longest in any of the round robins, and whether it is the only one.
    pub fn first_ready(&self, robins: &[RoundRobin]) -> Option<(Position, ConsumerKey, bool)> {
        let (mut first, mut count) = (None::<(Position, ConsumerKey)>, 0);
        for (position, key) in robins.iter().flat_map(|&robin| line(&self.ready, robin).take(2)) {
            first = first.filter(|(first, _)| first.1 <= position.1).or(Some((position, key)));
            count += 1;
        }
        first.map(|(position, key)| (position, key, count == 1))
    }

    /// Puts a backlog in line for a consumer of any of its round robins.
    pub fn wait(&mut self, robins: &[RoundRobin], backlog: BacklogKey) -> Vec<Position> {
        const MAX_POSITIONS: usize = 16;
        let (robins, number) = (if robins.len() > MAX_POSITIONS { &[RoundRobin::Any] } else { robins }, self.number());
        self.waiting.extend(robins.iter().map(|&robin| ((robin, number), backlog)));
        robins.iter().map(|&robin| (robin, number)).collect()
    }

    /// Takes the backlogs that wait for any consumer out of their line.
    pub fn take_waiting_for_any(&mut self) -> impl Iterator<Item = BacklogKey> {
        self.waiting.extract_if((RoundRobin::Any, 0).., |_, _| true).map(|(_, backlog)| backlog)
    }

    #[inline]
    pub fn stop_waiting(&mut self, positions: &mut Vec<Position>) {
        positions.drain(..).for_each(|position| _ = self.waiting.remove(&position));
    }

    /// Gives a waiting backlog for which there may be a consumer now. They come one at a time, for as long as there is.
    pub fn next_matched(&mut self) -> Option<BacklogKey> {
        while let Some(robin) = self.matched.pop_front() {
            let has_consumer =
                line(&self.ready, robin).next().is_some_and(|(_, key)| self[key].credit != Credit::Asked);
            if let Some((_, backlog)) = line(&self.waiting, robin).next().filter(|_| has_consumer) {
                self.matched.push_back(robin);
                return Some(backlog);
            }
        }
        None
    }

    pub fn has_work(&self) -> bool {
        !self.matched.is_empty() || !self.recalled.is_empty() || !self.activated.is_empty()
    }

    fn match_waiting(&mut self, key: ConsumerKey) {
        let mut places = self[key].places;
        // Neither a durable's own messages nor queue messages always go first.
        places.rotate_left((self.number() / 2 % 2) as usize);
        let awaited = places.into_iter().flatten().filter(|&(robin, _)| line(&self.waiting, robin).next().is_some());
        self.matched.extend(awaited.map(|(robin, _)| robin));
    }

    fn number(&mut self) -> u64 {
        self.numbers += 1;
        self.numbers
    }

    pub fn is_empty(&self) -> bool {
        let has_standby = !self.standby.is_empty() || !self.active.is_empty();
        self.all.is_empty() && self.ready.is_empty() && self.lineages.is_empty() && !has_standby
    }
}

index_by!(Consumers, ConsumerKey => Consumer, |consumers, key| consumers.all[key.0 as usize]);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_consumer_that_outlives_its_subscription_leaves_the_next_one_with_that_key_alone() {
        let (mut consumers, id) = (Consumers::default(), (ShardId(0), SubscriptionKey(7)));
        let old = consumers.add(id, [None, None], 0);
        consumers[old].hold(BacklogKey(0), [MessageId(1)].into_iter());
        consumers.end(old);
        consumers.unregister(old);
        let new = consumers.add(id, [None, None], 0);

        consumers.release(old, BacklogKey(0), [MessageId(1)]);

        assert_eq!(consumers.find(id), Some(new));
    }
}
