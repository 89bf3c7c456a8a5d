//! What a partition knows of a stream's consumer beside what is stored: its receivers, its timers and its count.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use super::latest::Latest;
use super::receiver::Receiver;
use crate::access::User;
use crate::catalog::stream::{ConsumerConfig, ConsumerState, Position};
use crate::context::Deadlines;
use crate::context::budget::{Budget, STEP};
use crate::message::SequenceMap;
use crate::partition::store::Cause;
use crate::partition::store::streams::{Entry, Messages, Search, StoredConsumer, StoredStream, Unread};
use crate::placement::ShardId;
use crate::time::{Time, Timestamp};

#[derive(Default)]
pub struct Consumer {
    /// The waiting pulls in the order of their turns, or a push consumer's one receiver.
    pub receivers: VecDeque<Receiver>,
    /// It has this many messages ahead of its cursor, up to the number `counted_through`.
    pub pending: u64,
    pub counted_through: u64,
    /// It wants none of the messages between its cursor and this number.
    pub search_from: u64,
    /// It has these while it is among the messages of which it takes only the last of each subject.
    latest: Option<Box<Latest>>,
    /// When each unacknowledged message was sent, and when it is due again unless it is due already.
    timing: SequenceMap<(Time, Option<Time>)>,
    timeouts: Deadlines<Time, u64>,
    /// The messages that are to be delivered again.
    pub redeliveries: SequenceMap<()>,
    /// The messages with order keys that were acknowledged for an earlier delivery. They do not come yet again.
    pub acknowledged_late: SequenceMap<()>,
    pub dead_letters: DeadLetters,
    pub trimmed: u64,
    /// When a client last showed that it is there.
    pub active_at: Time,
    pub delivered_at: Option<Timestamp>,
    pub acknowledged_at: Option<Timestamp>,
    pub pace: Pace,
    pub flow: Flow,
    pub pin: Option<Pin>,
    /// The last user who was found to have the right to pull and to acknowledge.
    pub allowed: Option<Arc<User>>,
    /// It counts the acknowledgements in per cent, and one is reported each time that this passes 100.
    pub sampled: u32,
}

/// Slows a consumer to its limit on the rate, or to the pace at which the messages first came.
#[derive(Default)]
pub struct Pace {
    /// The next message may leave at this time.
    pub next_at: Timestamp,
    /// When the last message left, and when that had come.
    pub last: Option<(Timestamp, Timestamp)>,
}

/// A push consumer's flow control, by which its client says how far it has worked through its messages.
#[derive(Default)]
pub struct Flow {
    pub unconfirmed_bytes: usize,
    /// The number of the request that has no answer yet, and how many bytes that covers.
    pub request: Option<(u64, usize)>,
}

/// The one client that gets a consumer's messages, for as long as it keeps pulling.
pub struct Pin {
    pub id: Arc<str>,
    pub since: Timestamp,
    pub ends_at: Time,
}

/// The messages that a consumer has given up, and whose letters are not stored yet.
#[derive(Default)]
pub struct DeadLetters {
    pub waiting: BTreeMap<u64, Cause>,
    /// Each has the size of its letter, and the partition that it goes to.
    pub under_way: BTreeMap<u64, (Cause, usize, ShardId)>,
    pub bytes_under_way: usize,
    pub retry_at: Option<Time>,
}

impl DeadLetters {
    #[inline]
    pub fn contains(&self, sequence: u64) -> bool {
        self.waiting.contains_key(&sequence) || self.under_way.contains_key(&sequence)
    }
}

/// Gives how long a client has for a message that has now been delivered this often.
#[inline]
pub fn ack_wait(config: &ConsumerConfig, deliveries: u32) -> Duration {
    let step = config.backoff.get(deliveries.saturating_sub(1) as usize).or(config.backoff.last());
    step.unwrap_or(&config.ack_wait).get().unwrap_or_default()
}

impl Consumer {
    /// Starts on what is stored. Its clients may still have its unacknowledged messages, so their time starts anew.
    /// Those that were waiting after a failed delivery wait on.
    pub fn new(stored: &StoredConsumer, now: Time) -> Self {
        let mut consumer = Self { active_at: now, trimmed: stored.cursor.trimmed, ..Self::default() };
        consumer.count_again(stored);
        for (sequence, delivered) in stored.unacked.iter_from(0) {
            let timeout = now + ack_wait(&stored.definition.config, delivered.deliveries);
            consumer.set_due(sequence, now, stored.delays.get(sequence).copied().unwrap_or(timeout));
        }
        consumer
    }

    pub fn count_again(&mut self, stored: &StoredConsumer) {
        (self.pending, self.counted_through, self.search_from) = (0, stored.cursor.stream_sequence, 0);
        self.latest = (stored.cursor.stream_sequence < stored.latest_through).then(Box::default);
    }

    /// Whether it takes a message that is ahead of its cursor.
    #[inline]
    pub fn wants(&self, stored: &StoredConsumer, messages: &Messages, sequence: u64, entry: Entry) -> bool {
        messages.passes(stored.definition.config.filters(), entry)
            && (sequence > stored.latest_through || self.latest.as_ref().is_some_and(|it| it.may_have(sequence)))
    }

    /// Stops counting a message ahead of its cursor that is about to be removed. Says whether it would have taken it.
    #[inline]
    pub fn give_up(&mut self, stored: &StoredConsumer, messages: &Messages, sequence: u64, entry: Entry) -> bool {
        let is_wanted = match sequence > stored.latest_through {
            true => messages.passes(stored.definition.config.filters(), entry),
            false => self.latest.as_mut().is_some_and(|it| it.sequences.remove(sequence)),
        };
        self.pending = self.pending.saturating_sub((is_wanted && sequence <= self.counted_through).into());
        is_wanted
    }

    /// Forgets unacknowledged and held messages that are about to be removed. A trimmed one that was held is missed.
    pub fn give_up_passed(&mut self, stored: &StoredConsumer, sequences: &[u64], are_trimmed: bool) {
        for &sequence in sequences {
            self.forget(sequence);
            self.trimmed += u64::from(are_trimmed && stored.keyed.held().contains(sequence));
        }
    }

    /// Has its messages counted anew, since all those in a range are about to be removed.
    pub fn give_up_all(&mut self, stored: &StoredConsumer, range: RangeInclusive<u64>) {
        (self.pending, self.counted_through) = (0, stored.cursor.stream_sequence);
        self.latest.iter_mut().for_each(|it| _ = it.sequences.remove_range(range.clone()));
    }

    /// Notes that the cursor has passed a message, which has been delivered or is held.
    #[inline]
    pub fn pass(&mut self, sequence: u64) {
        self.pending -= 1;
        self.latest.iter_mut().for_each(|it| _ = it.sequences.remove(sequence));
    }

    /// The memory that it takes for the last messages of subjects.
    pub fn latest_bytes(&self) -> usize {
        self.latest.as_ref().map_or(0, |it| it.sequences.serialized_size())
    }

    /// Counts the messages that have come since it last looked. Says whether it got through them in this turn.
    pub fn count(
        &mut self,
        stream: &StoredStream,
        stored: &StoredConsumer,
        budget: &mut Budget,
    ) -> Result<bool, Unread> {
        let (messages, mut filters) = (&stream.messages, stored.definition.config.filters());
        if let Some(latest) = self.latest.as_mut().filter(|_| self.counted_through < stored.latest_through) {
            if !latest.complete(messages, filters, (self.counted_through + 1, stored.latest_through), budget)? {
                return Ok(false);
            }
            (self.pending, self.counted_through) = (latest.sequences.len(), stored.latest_through);
        }
        if messages.is_filed(self.counted_through + 1) && messages.all_pass(filters, budget) {
            filters = &[];
        }
        while self.counted_through < stream.head.last {
            let (count, next) = messages.count_some(filters, self.counted_through + 1, budget)?;
            (self.pending, self.counted_through) = (self.pending + count, next.map_or(stream.head.last, |it| it - 1));
            if next.is_some() && budget.is_spent() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Takes one step towards its first message after `cursor`.
    #[inline]
    pub fn search(
        &mut self,
        stream: &StoredStream,
        stored: &StoredConsumer,
        cursor: u64,
        budget: &mut Budget,
    ) -> Result<Search, Unread> {
        if self.pending == 0 {
            self.search_from = self.counted_through + 1;
            return Ok(Search::None);
        }
        let search = match self.latest.as_ref().and_then(|it| it.sequences.min()) {
            Some(sequence) => Search::Found(sequence),
            None => {
                let first = self.search_from.max(cursor.max(stored.latest_through) + 1);
                stream.messages.search(stored.definition.config.filters(), first, budget)?
            }
        };
        match search {
            Search::Found(next) | Search::Paused(next) => self.search_from = next,
            // The messages of a damaged file were counted without knowing their subjects.
            Search::None => self.pending = 0,
        }
        Ok(search)
    }

    /// Notes that a message was sent, or is being worked on, at `now`, and is to be delivered again at `due`.
    #[inline]
    pub fn set_due(&mut self, sequence: u64, now: Time, due: Time) {
        // The broker's time is rounded down, and a message must not come again early.
        let due = if due > now { Time(due.0.saturating_add(1)) } else { due };
        let old = self.timing.insert(sequence, (now, Some(due)));
        self.timeouts.reset(sequence, old.and_then(|(_, due)| due), Some(due));
        self.redeliveries.remove(sequence);
    }

    /// Whether an unacknowledged message has yet to leave, and so has no timer.
    pub fn is_unsent(&self, sequence: u64) -> bool {
        !self.timing.contains(sequence) && !self.dead_letters.contains(sequence)
    }

    /// Forgets a message's timer, and says when the message was last sent.
    #[inline]
    pub fn forget(&mut self, sequence: u64) -> Option<Time> {
        let (sent_at, due) = self.timing.remove(sequence)?;
        self.timeouts.reset(sequence, due, None);
        self.redeliveries.remove(sequence);
        self.acknowledged_late.remove(sequence);
        Some(sent_at)
    }

    /// Makes a step's worth of the messages whose time is up due again, and gives them in rising order.
    pub fn time_out(&mut self, now: Time) -> Vec<u64> {
        let mut late = Vec::new();
        while let Some(sequence) = self.timeouts.due(now).filter(|_| late.len() < STEP) {
            let due = self.timing.get_mut(sequence).and_then(|(_, due)| due.take());
            self.timeouts.reset(sequence, due, None);
            self.redeliveries.insert(sequence, ());
            late.push(sequence);
        }
        late.sort_unstable();
        late
    }

    /// Gives each message that has a timer, with the time at which it is due again unless it is due already.
    pub fn due_times(&self) -> impl Iterator<Item = (u64, Option<Time>)> {
        self.timing.iter_from(0).map(|(sequence, &(_, due))| (sequence, due))
    }

    pub fn next_timeout(&self) -> Option<Time> {
        self.timeouts.next()
    }

    /// Whether a client waits for its messages.
    pub fn has_client(&self) -> bool {
        self.receivers.iter().any(Receiver::is_present)
    }

    pub fn state(&self, stored: &StoredConsumer) -> ConsumerState {
        let (cursor, is_push) = (stored.cursor, stored.definition.config.deliver_subject.is_some());
        let oldest = stored.unacked.first().into_iter().chain(stored.keyed.held().first()).min();
        let stream_floor = oldest.map_or(cursor.stream_sequence, |it| it - 1);
        // A message that was held is delivered after newer ones, so the oldest need not have been the first.
        let candidates = stored.unacked.iter_from(0).take(1 + stored.keyed.count() - stored.keyed.held().len());
        let earliest = candidates.map(|(_, it)| it.consumer_sequence).min();
        let consumer_floor = earliest.map_or(cursor.consumer_sequence, |it| it - 1);
        let at =
            |stream_sequence, consumer_sequence, active_at| Position { consumer_sequence, stream_sequence, active_at };
        ConsumerState {
            consumer: stored.definition.clone(),
            delivered: at(cursor.stream_sequence, cursor.consumer_sequence, self.delivered_at),
            ack_floor: at(stream_floor, consumer_floor, self.acknowledged_at),
            pending: self.pending + stored.keyed.held().len() as u64,
            unacked: stored.unacked.len(),
            redelivered: stored.redelivered,
            trimmed_unacked: cursor.trimmed_unacked,
            waiting_pulls: if is_push { 0 } else { self.receivers.len() },
            is_bound: is_push && self.has_client(),
            pinned: self.pin.as_ref().map(|pin| (pin.id.clone(), pin.since)),
        }
    }
}
