//! What a partition knows of a stream's consumer beside what is stored: its receivers, its timers and its count.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::receiver::Receiver;
use crate::access::User;
use crate::catalog::stream::{ConsumerConfig, ConsumerState, Position};
use crate::context::Deadlines;
use crate::context::budget::{Budget, STEP};
use crate::message::SequenceMap;
use crate::partition::store::streams::{Entry, Messages, Search, StoredConsumer, StoredStream};
use crate::time::{Time, Timestamp};

#[derive(Default)]
pub struct Consumer {
    /// The waiting pulls in the order of their turns, or a push consumer's one receiver.
    pub receivers: VecDeque<Receiver>,
    /// It has this many messages still to deliver for the first time, up to the number `counted_through`.
    pub pending: u64,
    pub counted_through: u64,
    /// It wants none of the messages between its cursor and this number.
    pub search_from: u64,
    /// When each unacknowledged message was sent, and when it is due again unless it is due already.
    timing: SequenceMap<(Time, Option<Time>)>,
    timeouts: Deadlines<Time, u64>,
    /// The messages that are to be delivered again.
    pub redeliveries: SequenceMap<()>,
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

/// Whether a consumer takes a message, wherever its cursor is.
#[inline]
pub fn wants(stored: &StoredConsumer, messages: &Messages, sequence: u64, entry: Entry) -> bool {
    let is_latest = || messages.siblings_of(entry).last_through(stored.latest_through) == Some(sequence);
    messages.passes(stored.definition.config.filters(), entry) && (sequence > stored.latest_through || is_latest())
}

/// Gives how long a client has for a message that has now been delivered this often.
#[inline]
pub fn ack_wait(config: &ConsumerConfig, deliveries: u32) -> Duration {
    let step = config.backoff.get(deliveries.saturating_sub(1) as usize).or(config.backoff.last());
    step.unwrap_or(&config.ack_wait).get().unwrap_or_default()
}

impl Consumer {
    /// Starts on what is stored. Its clients may still have its unacknowledged messages, so their time starts anew.
    pub fn new(stored: &StoredConsumer, now: Time) -> Self {
        let mut consumer = Self { active_at: now, trimmed: stored.cursor.trimmed, ..Self::default() };
        consumer.count_again(stored);
        for (sequence, delivered) in stored.unacked.iter_from(0) {
            consumer.set_due(sequence, now, now + ack_wait(&stored.definition.config, delivered.deliveries));
        }
        consumer
    }

    pub fn count_again(&mut self, stored: &StoredConsumer) {
        (self.pending, self.counted_through, self.search_from) = (0, stored.cursor.stream_sequence, 0);
    }

    /// Counts the messages that have come since it last looked. Says whether it got through them in this turn.
    pub fn count(&mut self, stream: &StoredStream, stored: &StoredConsumer, budget: &mut Budget) -> bool {
        let (messages, filters, first) =
            (&stream.messages, stored.definition.config.filters(), self.counted_through + 1);
        if first > stream.head.last {
            return true;
        }
        let listed = match filters {
            _ if first <= stored.latest_through => None,
            [] => Some(messages.entries().count_from(first)),
            [only] => {
                only.literal().map(|it| messages.on_subject(it.as_bytes()).map_or(0, |all| all.count_from(first)))
            }
            _ => None,
        };
        budget.spend_on_matching(listed.unwrap_or(0) / 64);
        self.pending += listed.unwrap_or(0) as u64;
        for (sequence, &entry) in messages.entries().iter_from(first).take_while(|_| listed.is_none()) {
            if budget.is_spent() {
                return false;
            }
            budget.spend_on_matching(2 + filters.len());
            self.pending += u64::from(wants(stored, messages, sequence, entry));
            self.counted_through = sequence;
        }
        self.counted_through = stream.head.last;
        true
    }

    /// Takes one step towards its first message behind `cursor`.
    #[inline]
    pub fn search(
        &mut self,
        stream: &StoredStream,
        stored: &StoredConsumer,
        cursor: u64,
        budget: &mut Budget,
    ) -> Search {
        if self.pending == 0 {
            self.search_from = self.counted_through + 1;
            return Search::None;
        }
        let (messages, first) = (&stream.messages, self.search_from.max(cursor + 1));
        let search = match messages.search(stored.definition.config.filters(), first, budget) {
            Search::Found(it) if it <= stored.latest_through => {
                budget.spend_on_stored(1);
                let is_wanted = messages.get(it).is_some_and(|entry| wants(stored, messages, it, entry));
                if is_wanted { Search::Found(it) } else { Search::Paused(it + 1) }
            }
            other => other,
        };
        if let Search::Found(next) | Search::Paused(next) = search {
            self.search_from = next;
        }
        search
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

    /// Forgets a message's timer, and says when the message was last sent.
    #[inline]
    pub fn forget(&mut self, sequence: u64) -> Option<Time> {
        let (sent_at, due) = self.timing.remove(sequence)?;
        self.timeouts.reset(sequence, due, None);
        self.redeliveries.remove(sequence);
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

    pub fn next_timeout(&self) -> Option<Time> {
        self.timeouts.next()
    }

    /// Whether a client waits for its messages.
    pub fn has_client(&self) -> bool {
        self.receivers.iter().any(Receiver::is_present)
    }

    pub fn state(&self, stored: &StoredConsumer) -> ConsumerState {
        let (cursor, is_push) = (stored.cursor, stored.definition.config.deliver_subject.is_some());
        let (stream_floor, consumer_floor) = match stored.unacked.iter_from(0).next() {
            Some((sequence, first)) => (sequence - 1, first.consumer_sequence - 1),

            None => (cursor.stream_sequence, cursor.consumer_sequence),
        };
        let at =
            |stream_sequence, consumer_sequence, active_at| Position { consumer_sequence, stream_sequence, active_at };
        ConsumerState {
            consumer: stored.definition.clone(),
            delivered: at(cursor.stream_sequence, cursor.consumer_sequence, self.delivered_at),
            ack_floor: at(stream_floor, consumer_floor, self.acknowledged_at),
            pending: self.pending,
            unacked: stored.unacked.len(),
            redelivered: stored.redelivered,
            trimmed_unacked: cursor.trimmed_unacked,
            waiting_pulls: if is_push { 0 } else { self.receivers.len() },
            is_bound: is_push && self.has_client(),
            pinned: self.pin.as_ref().map(|pin| (pin.id.clone(), pin.since)),
        }
    }
}
