//! Gives a consumer's messages to its receivers: first those that are due again, then the held ones whose turn has come,
//! and then new ones in their order.
//!
//! Only committed messages leave, so no reader sees a number that a crash could give to another message. The
//! consumer's own progress is logged without waiting, so after a crash some messages may come again. A message with an
//! order key is the exception: it leaves only once its delivery is committed, and with that all earlier acknowledgements.
//! Otherwise a crash could take its key back to an older message while a worker still has this one. In a cluster, all that is
//! to be acknowledged waits so.

use std::sync::Arc;
use std::time::Duration;

use super::answers::Answers;
use super::append::subject_of;
use super::call::{StreamCall, stored};
use super::consumer::{Consumer, Pin, ack_wait};
use super::headers::{self, Builder};
use super::order::Order;
use super::pulls;
use super::receiver::Receiver;
use super::removal::{self, Why};
use super::retention;
use super::settling::settle;
use super::stream::Pause;
use crate::access::{Hint, User};
use crate::address::Subject;
use crate::catalog::stream::{AckPolicy, ConsumerConfig, PriorityPolicy, ReplayPolicy, StreamId, SubjectFilter};
use crate::context::Context;
use crate::context::budget::STEP;
use crate::message::{Draft, Message};
use crate::partition::store::streams::{Cursor, Delivered, Entry, Search, StreamRecord};
use crate::time::Timestamp;

/// The most unacknowledged messages of a consumer whose settings give no limit.
const MAX_UNACKED: u64 = 1 << 20;
/// The most messages that one receiver gets in a row while others wait. Runs travel as one post, which is faster.
const MAX_RUN: u64 = 256;
/// The most deliveries in one record.
const MAX_ROUND: usize = 4 * STEP;
/// With flow control, a client is asked to answer after the first of these many bytes, and waited for at the second.
const FLOW_BYTES: (usize, usize) = (1024 * 1024, 4 * 1024 * 1024);
/// How much of the log is kept in memory ahead of a consumer whose messages lie close together.
const READ_AHEAD: u64 = 2 * 1024 * 1024;
/// How many pages of a file are kept in memory ahead of a consumer.
const PAGES_AHEAD: usize = 12;

/// Why a consumer has stopped delivering for now.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rest {
    /// It has no message that it may give.
    Exhausted,
    /// No receiver has room.
    Full,
    Until(Timestamp),
    Paused(Pause),
}

/// The deliveries of one call, which are logged as one record.
struct Round<'c> {
    id: u64,
    config: &'c ConsumerConfig,
    cursor: Cursor,
    delivered: Vec<(u64, Delivered)>,
    /// How many messages have been delivered for the first time.
    new: u64,
    order: Order,
    /// The delivered messages that must wait for the round's record, because of an order key or a cluster.
    waiting: Vec<u64>,
    /// The messages up to this number are in files.
    last_filed: u64,
    /// How many messages in a row the receiver whose turn it is has had.
    run: u64,
    /// It starts with what all the reply subjects have in common, which has `prefix_len` bytes.
    reply: Vec<u8>,
    prefix_len: usize,
    /// The user of the last receiver, and where its read list last matched.
    reader: Option<(Arc<User>, Hint)>,
}

/// Delivers for as long as it can, and says why it has stopped.
pub fn deliver(on: &mut StreamCall<'_, '_>, id: u64) -> Rest {
    let (stream, definition) = (stored(on.store, on.id()), on.stored_consumer(id).definition.clone());
    let (config, cursor) = (&definition.config, stream.consumers[&id].cursor);
    let mut consumer = std::mem::take(on.stream.consumers.get_mut(&id).expect("the consumer is open"));
    let is_counted = consumer.count(stream, &stream.consumers[&id], &mut on.env.cx.budget);
    let reply = if consumer.receivers.is_empty() {
        String::new()
    } else {
        format!("$JS.ACK.{}.{}", on.config().name, config.name)
    };
    let (prefix_len, reply) = (reply.len(), reply.into_bytes());
    let last_filed = stream.messages.files().last();
    let mut round = Round {
        id,
        config,
        cursor,
        delivered: Vec::new(),
        new: 0,
        order: Order::new(&on.store.streams, &stream.consumers[&id], on.env.cx.memory_share()),
        waiting: Vec::new(),
        last_filed,
        run: 0,
        reply,
        prefix_len,
        reader: None,
    };
    let rest = match (is_counted, config.pause_until.filter(|&until| until > on.env.cx.wall)) {
        (Err(unread), _) => Rest::Paused(on.fetch(unread, true)),
        (Ok(false), _) => Rest::Paused(Pause::Step),
        (Ok(true), Some(until)) => Rest::Until(until),
        (Ok(true), None) => {
            std::iter::repeat_with(|| round.deliver_one(on, &mut consumer)).find_map(Result::err).unwrap_or(Rest::Full)
        }
    };
    let Round { mut cursor, delivered, waiting, order: Order { keys, dropped, .. }, .. } = round;
    if rest == Rest::Paused(Pause::Disk) || !delivered.is_empty() {
        let next = consumer.search_from.max(cursor.stream_sequence + 1);
        on.store.read_files_ahead(on.id(), config.filters(), next, PAGES_AHEAD);
    }
    cursor.trimmed = consumer.trimmed;
    consumer.delivered_at = if delivered.is_empty() { consumer.delivered_at } else { Some(on.env.cx.wall) };
    *on.consumer(id) = consumer;
    if config.ack_policy != AckPolicy::None || delivered.is_empty() {
        if !keys.is_empty() {
            on.commit_for(id, StreamRecord::Keyed { id, cursor, keys: keys.into(), unacked: delivered.into() });
        } else if cursor != on.stored_consumer(id).cursor {
            on.commit_for(id, StreamRecord::Delivered(id, cursor, delivered.into()));
        }
        if !waiting.is_empty() {
            // Their time to be acknowledged starts when they leave, or a slow disk would send them to a second worker.
            let consumer = on.consumer(id);
            waiting.iter().for_each(|&sequence| _ = consumer.forget(sequence));
            on.shared.answers.end_round(&mut on.store.log, waiting);
        }
        if dropped.is_empty() {
            return rest;
        }
        settle(on, id, &dropped);
        retention::sweep_if_by_interest(on);
        return Rest::Paused(Pause::Step);
    }
    on.commit_for(id, StreamRecord::Delivered(id, cursor, [][..].into()));
    let consumed = retention::consumed(on, id, &Vec::from_iter(delivered.iter().map(|it| it.0)));
    removal::remove(on, &consumed, Why::Requested);
    rest
}

impl Round<'_> {
    #[inline]
    fn deliver_one(&mut self, on: &mut StreamCall<'_, '_>, consumer: &mut Consumer) -> Result<(), Rest> {
        let turn = self.choose_receiver(on, consumer);
        let turn =
            turn.ok_or(if consumer.receivers.iter().all(Receiver::has_room) { Rest::Exhausted } else { Rest::Full })?;
        if consumer.flow.unconfirmed_bytes >= FLOW_BYTES.1 {
            return Err(Rest::Full);
        } else if on.env.cx.is_busy() || self.delivered.len() + self.order.keys.len() >= MAX_ROUND {
            return Err(Rest::Paused(Pause::Step));
        }
        let Some((sequence, entry, earlier)) = self.next_message(on, consumer)? else { return Ok(()) };
        let (wall, is_new) = (on.env.cx.wall, sequence > self.cursor.stream_sequence);
        let replays = self.config.replay_policy == ReplayPolicy::Original && is_new;
        let due = consumer.pace.last.filter(|_| replays).map(|(left, came)| left + entry.time().since(came));
        if let Some(at) = due.into_iter().chain([consumer.pace.next_at]).max().filter(|&at| at > wall) {
            return Err(Rest::Until(at));
        }
        if entry.place().is_some_and(|place| !on.store.log.commit(place.end())) {
            return Err(Rest::Paused(Pause::Disk));
        }
        if !self.may_read(on, &consumer.receivers[turn], entry) {
            // A push consumer waits for its maker's rights to come back, since passing the message over would lose it.
            if self.config.deliver_subject.is_some() {
                return Err(Rest::Until(wall + Duration::from_secs(1)));
            }
            consumer
                .receivers
                .remove(turn)
                .into_iter()
                .for_each(|it| it.end(on.env.cx, &mut on.shared.answers, Some(Builder::status(pulls::FORBIDDEN))));
            return Ok(());
        }
        let needs_pin = self.config.priority_policy == PriorityPolicy::PinnedClient && consumer.pin.is_none();
        let pin_serial = needs_pin.then(|| on.next_serial());
        let Some(message) = on.store.load_entry(on.id(), sequence, entry) else {
            let pause = on.fetch_message(sequence, entry);
            if entry.place().is_some() && is_new {
                self.read_log_ahead(on, sequence);
            }
            return Err(Rest::Paused(pause));
        };
        let key = if is_new { self.order.key_of(on.env.catalog.policies_mut(), message) } else { None };
        if let Some(key) = key.filter(|&key| self.order.is_taken(on.stored_consumer(self.id), key)) {
            on.env.cx.budget.spend_on_stored(4);
            if !self.order.hold(sequence, key) {
                return Err(Rest::Exhausted);
            }
            consumer.pass(sequence);
            self.cursor.stream_sequence = sequence;
            return Ok(());
        }
        // A client learns of its pin from a message, so it is pinned only now that it gets one.
        if let Some(serial) = pin_serial {
            let id = format!("{:x}{serial:x}", wall.0);
            let ends_at = on.env.cx.now + self.config.priority_timeout.get().unwrap_or_default();
            consumer.receivers[turn].pull.pin = Some(id.as_str().into());
            consumer.pin = Some(Pin { id: id.into(), since: wall, ends_at });
        }
        let Some(mut size) = self.give(on.env.cx, consumer, turn, (sequence, entry.time(), message), earlier) else {
            let end = |it: Receiver| (it.unfilled("409 Message Size Exceeds MaxBytes"), it);
            consumer
                .receivers
                .remove(turn)
                .map(end)
                .into_iter()
                .for_each(|(status, it)| it.end(on.env.cx, &mut on.shared.answers, Some(status)));
            return Ok(());
        };
        // A leader that does not know of its successor could deliver what has been acknowledged there. On a full disk the
        // record may never come, and consumers must go on to make room.
        let (log, is_acknowledged) = (&on.store.log, self.config.ack_policy != AckPolicy::None);
        let needs_lead = is_acknowledged && log.is_replicated() && !log.is_short_of_space();
        let waits = needs_lead || key.is_some() || !is_new && on.stored_consumer(self.id).keyed.contains(sequence);
        if waits {
            let stream = on.id();
            self.wait_for_record(&mut on.shared.answers, stream, sequence);
        }
        if is_new {
            key.into_iter().for_each(|key| self.order.take(sequence, key));
            consumer.pace.last = (replays && consumer.pending > 0).then(|| (due.unwrap_or(wall), entry.time()));
            size += self.give_following(on, consumer, turn, size);
        }
        self.count_sent(on, consumer, turn, size);
        Ok(())
    }

    /// Gives a receiver the new messages that follow, for as long as none needs a decision or a lookup of its own.
    ///
    /// `size` is that of the message that it has just had. Returns the size of all that it has added.
    #[inline]
    fn give_following(
        &mut self,
        on: &mut StreamCall<'_, '_>,
        consumer: &mut Consumer,
        turn: usize,
        size: usize,
    ) -> usize {
        let (config, last) = (self.config, self.cursor.stream_sequence);
        let is_steady = config.rate_limit_bps == 0 && config.replay_policy == ReplayPolicy::Instant;
        let is_for_one = config.priority_policy == PriorityPolicy::None && config.deliver_group.is_empty();
        if consumer.pending == 0 || !is_steady || !is_for_one || last < on.stored_consumer(self.id).latest_through {
            return 0;
        }
        let rooms = [
            consumer.receivers[turn].pull.batch,
            consumer.pending,
            self.room_in_run(consumer, turn),
            self.room_for_unacked(on),
        ];
        let mut left = rooms.into_iter().fold(MAX_ROUND.saturating_sub(self.delivered.len()) as u64, u64::min);
        let Some((user, mut hint)) = self.reader.take_if(|_| left > 0) else { return 0 };
        consumer.receivers[turn].reserve(left as usize * (size + 16));
        let (id, mut sum) = (on.id(), 0);
        let own = &stored(on.store, id).consumers[&self.id];
        on.store.visit_loaded(id, last + 1, |sequence, time, message| {
            let subject = Subject::trusted(subject_of(message));
            let may =
                SubjectFilter::any_matches(config.filters(), subject) && user.read.allows(subject.into(), &mut hint);
            let has_room = consumer.receivers[turn].has_room() && !on.env.cx.is_busy();
            let key = self.order.key_of(on.env.catalog.policies_mut(), message);
            if !may || !has_room || key.is_some_and(|key| self.order.is_taken(own, key)) {
                return false;
            }
            let Some(size) = self.give(on.env.cx, consumer, turn, (sequence, time, message), None) else {
                return false;
            };
            key.into_iter().for_each(|key| self.order.take(sequence, key));
            if key.is_some() || !self.waiting.is_empty() {
                self.wait_for_record(&mut on.shared.answers, id, sequence);
            }
            (sum, left) = (sum + size, left - 1);
            left > 0
        });
        self.reader = Some((user, hint));
        sum
    }

    /// Gives a message to a receiver and counts it as delivered, unless it is too large for the pull. Says how large it is.
    #[inline(always)]
    fn give(
        &mut self,
        cx: &mut Context,
        consumer: &mut Consumer,
        turn: usize,
        (sequence, time, message): (u64, Timestamp, Message<'_>),
        earlier: Option<Delivered>,
    ) -> Option<usize> {
        let consumer_sequence = self.cursor.consumer_sequence + 1;
        let delivered = earlier.map_or(Delivered { consumer_sequence, deliveries: 1 }, |it| Delivered {
            deliveries: it.deliveries.saturating_add(1),
            ..it
        });
        let pending = consumer.pending + self.order.held - u64::from(earlier.is_none());
        let size = self.push(
            consumer,
            turn,
            message,
            [delivered.deliveries.into(), sequence, consumer_sequence, time.0, pending],
        )?;
        cx.budget.spend_on_input(size / 2);
        cx.budget.spend_on_history(if sequence <= self.last_filed { size } else { 0 });
        (consumer.trimmed, self.cursor.consumer_sequence, self.run) = (0, consumer_sequence, self.run + 1);
        if sequence > self.cursor.stream_sequence {
            consumer.pass(sequence);
            (self.cursor.stream_sequence, self.new) = (sequence, self.new + 1);
        } else if earlier.is_none() {
            self.order.release(sequence);
            self.new += 1;
        }
        if self.config.ack_policy != AckPolicy::None {
            consumer.set_due(sequence, cx.now, cx.now + ack_wait(self.config, delivered.deliveries));
        }
        self.delivered.push((sequence, delivered));
        Some(size)
    }

    /// Keeps a message from leaving before the round's record is committed. Call it before any flush.
    fn wait_for_record(&mut self, answers: &mut Answers, stream: StreamId, sequence: u64) {
        // A consumer that is only in memory has no record, and ends with its broker.
        if self.config.mem_storage {
            return;
        }
        if self.waiting.is_empty() {
            answers.begin_round((stream, self.id));
        }
        self.waiting.push(sequence);
    }

    /// Gives how many more messages a receiver may have before the turn passes on.
    #[inline]
    fn room_in_run(&self, consumer: &Consumer, turn: usize) -> u64 {
        let count = consumer.receivers.len();
        if turn + 1 < count {
            ((consumer.pending + self.order.ready) / count as u64).min(MAX_RUN).saturating_sub(self.run)
        } else {
            u64::MAX
        }
    }

    /// Gives how many new messages may be delivered before some are acknowledged.
    #[inline]
    fn room_for_unacked(&self, on: &StreamCall<'_, '_>) -> u64 {
        let most = self.config.max_ack_pending.get().unwrap_or(MAX_UNACKED).min(MAX_UNACKED);
        match self.config.ack_policy {
            AckPolicy::None => u64::MAX,
            _ => most.saturating_sub(on.stored_consumer(self.id).unacked.len() as u64 + self.new),
        }
    }

    /// Gives the place of the receiver whose turn it is.
    #[inline]
    fn choose_receiver(&self, on: &mut StreamCall<'_, '_>, consumer: &Consumer) -> Option<usize> {
        let mut able = consumer.receivers.iter().enumerate().filter(|(_, it)| it.has_room());
        if self.config.priority_policy != PriorityPolicy::None {
            on.env.cx.budget.spend_on_matching(consumer.receivers.len());
        }
        let chosen = match self.config.priority_policy {
            PriorityPolicy::None => able.next(),
            PriorityPolicy::Prioritized => able.min_by_key(|(_, it)| it.pull.priority),
            PriorityPolicy::PinnedClient => {
                able.find(|(_, it)| it.pull.pin.as_deref() == consumer.pin.as_ref().map(|it| &*it.id))
            }
            PriorityPolicy::Overflow => {
                let unacked = on.stored_consumer(self.id).unacked.len() as u64 + self.new;
                able.find(|(_, Receiver { pull, .. })| {
                    let asks = [(pull.min_pending, consumer.pending + self.order.held), (pull.min_unacked, unacked)];
                    asks.iter().all(|(least, _)| least.is_none())
                        || asks.iter().any(|&(least, count)| least.is_some_and(|it| count >= it))
                })
            }
        };
        chosen.map(|(place, _)| place)
    }

    /// Gives the next message with its earlier deliveries, or `None` after a step that has not found one.
    #[inline]
    fn next_message(
        &mut self,
        on: &mut StreamCall<'_, '_>,
        consumer: &mut Consumer,
    ) -> Result<Option<(u64, Entry, Option<Delivered>)>, Rest> {
        let stream = stored(on.store, on.id());
        let own = &stream.consumers[&self.id];
        if let Some(sequence) = consumer.redeliveries.first() {
            // A message that this round has delivered is not stored as such yet, and so waits for the next.
            let is_in_round = self.delivered.iter().any(|it| it.0 == sequence);
            let earlier = own.unacked.get(sequence).copied();
            let found = on.entry(sequence).map_err(Rest::Paused)?.zip(earlier).filter(|_| !is_in_round);
            return found
                .map(|(entry, earlier)| Some((sequence, entry, Some(earlier))))
                .ok_or(Rest::Paused(Pause::Step));
        }
        if self.room_for_unacked(on) == 0 {
            return Err(Rest::Exhausted);
        }
        if let Some(sequence) = self.order.next_ready(own) {
            on.env.cx.budget.spend_on_stored(2);
            let entry = on.entry(sequence).map_err(Rest::Paused)?;
            // A crash or a repair may have removed it without telling the consumer, or the filters may have changed.
            let entry = entry.filter(|&it| on.stored().messages.passes(self.config.filters(), it));
            if entry.is_none() {
                self.order.release(sequence);
                self.order.dropped.push(sequence);
            }
            return Ok(entry.map(|entry| (sequence, entry, None)));
        }
        let found = consumer.search(stream, own, self.cursor.stream_sequence, &mut on.env.cx.budget);
        match found.map_err(|unread| Rest::Paused(on.fetch(unread, !self.config.filters().is_empty())))? {
            Search::Found(sequence) => {
                Ok(on.entry(sequence).map_err(Rest::Paused)?.map(|entry| (sequence, entry, None)))
            }
            Search::Paused(_) => Ok(None),
            Search::None => Err(Rest::Exhausted),
        }
    }

    /// Whether a receiver's user may read a message now, and for a push consumer write where that delivers.
    #[inline]
    fn may_read(&mut self, on: &StreamCall<'_, '_>, receiver: &Receiver, entry: Entry) -> bool {
        if self.reader.as_ref().is_none_or(|(user, _)| user.name != receiver.user) {
            let inbox = Subject::trusted(&receiver.inbox);
            let is_vouched_for = self.config.deliver_subject.is_none() || inbox.inbox().is_some();
            let may_write = |user: &Arc<User>| is_vouched_for || user.write.allows(inbox.into(), &mut Hint::default());
            self.reader = on.user(&receiver.user).filter(may_write).map(|user| (user, Hint::default()));
        }
        let subject = on.stored().messages.subject_of(entry);
        self.reader.as_mut().is_some_and(|(user, hint)| user.read.allows(subject.into(), hint))
    }

    /// Asks for the records in the log that the consumer will want from the message `first` on.
    #[cold]
    fn read_log_ahead(&self, on: &mut StreamCall<'_, '_>, first: u64) {
        let (messages, mut places, mut next, mut bytes) = (&stored(on.store, on.id()).messages, Vec::new(), first, 0);
        while let Ok(Search::Found(found)) = messages.search(self.config.filters(), next, &mut on.env.cx.budget)
            && let Some(place) = messages.logged().get(found).and_then(|entry| entry.place())
            && places.len() < 16 * STEP
            && bytes < READ_AHEAD
            && !on.env.cx.is_busy()
        {
            places.push(place);
            (next, bytes) = (found + 1, bytes + u64::from(place.size));
        }
        _ = places.iter().all(|place| on.store.log.read_ahead(place.position, place.size.into()));
    }

    /// Gives a message to a receiver, unless it is too large for the pull. Says how large it is to its client.
    #[inline(always)]
    fn push(&mut self, consumer: &mut Consumer, turn: usize, message: Message<'_>, numbers: [u64; 5]) -> Option<usize> {
        self.reply.truncate(self.prefix_len);
        for number in numbers {
            self.reply.push(b'.');
            match number {
                0..10 => self.reply.push(b'0' + number as u8),
                _ => self.reply.extend_from_slice(itoa::Buffer::new().format(number).as_bytes()),
            }
        }
        let mut draft = Draft { reply: Some(Subject::trusted(&self.reply)), ..message.draft() };
        let own;
        if self.config.headers_only || consumer.pin.is_some() || consumer.trimmed > 0 {
            let size = self.config.headers_only.then(|| std::mem::take(&mut draft.payload).len());
            let added = Builder::default()
                .maybe(headers::PAYLOAD_SIZE, size)
                .maybe(headers::PIN, consumer.pin.as_ref().map(|it| &it.id));
            own = added
                .maybe(headers::TRIMMED, Some(consumer.trimmed).filter(|&it| it > 0))
                .with_own(draft.headers, |name| name != headers::TRIMMED);
            draft.headers = own.as_ref();
        }
        let size = draft.address.as_bytes().len()
            + self.reply.len()
            + headers::block_size(draft.headers)
            + draft.payload.len();
        let receiver = &mut consumer.receivers[turn];
        if let Some(left) = &mut receiver.pull.max_bytes {
            *left = left.checked_sub(size as u64)?;
        }
        receiver.push(&draft);
        (receiver.pull.batch, receiver.has_had_any) = (receiver.pull.batch - 1, true);
        Some(size)
    }

    /// Counts bytes against the limits on the rate and the flow, and passes the turn on once the receiver has had its share.
    #[inline]
    fn count_sent(&mut self, on: &mut StreamCall<'_, '_>, consumer: &mut Consumer, turn: usize, size: usize) {
        if self.config.rate_limit_bps > 0 {
            // Timers are late by up to a few milliseconds, which the next messages may make up for.
            let earliest = Timestamp(on.env.cx.wall.0.saturating_sub(20_000_000));
            let time = Duration::from_secs_f64(8.0 * size as f64 / self.config.rate_limit_bps as f64);
            consumer.pace.next_at = consumer.pace.next_at.max(earliest) + time;
        }
        if self.config.flow_control {
            consumer.flow.unconfirmed_bytes += size;
            ask_for_flow(on, self.id, consumer);
        }
        let (is_run_over, receiver) = (self.room_in_run(consumer, turn) == 0, &mut consumer.receivers[turn]);
        // Each message for a group needs a post of its own. And two pulls may be one client's, which must get the
        // messages in their order, so what has gathered leaves before another receiver can have its turn.
        let may_switch = is_run_over || !receiver.has_room() || self.config.priority_policy != PriorityPolicy::None;
        if may_switch || !self.config.deliver_group.is_empty() {
            receiver.flush(on.env.cx, &mut on.shared.answers);
            self.run = 0;
        }
        if receiver.pull.batch == 0 || receiver.pull.max_bytes == Some(0) {
            let status =
                receiver.pull.max_bytes.filter(|&left| left > 0).map(|_| receiver.unfilled("409 Batch Completed"));
            consumer
                .receivers
                .remove(turn)
                .into_iter()
                .zip([status])
                .for_each(|(it, status)| it.end(on.env.cx, &mut on.shared.answers, status));
        } else if is_run_over {
            consumer.receivers.remove(turn).into_iter().for_each(|it| consumer.receivers.push_back(it));
        }
    }
}

/// Asks a push consumer's client to say when it has come this far, if enough has gone to it since it last did.
pub fn ask_for_flow(on: &mut StreamCall<'_, '_>, id: u64, consumer: &mut Consumer) {
    if consumer.flow.request.is_none() && consumer.flow.unconfirmed_bytes >= FLOW_BYTES.0 {
        let number = on.next_serial();
        let (subject, status) = (pulls::flow_subject(on, id, number), Builder::status("100 FlowControl Request"));
        consumer.flow.request = Some((number, consumer.flow.unconfirmed_bytes));
        consumer
            .receivers
            .iter_mut()
            .for_each(|it| it.push_status(&status, Some(Subject::trusted(subject.as_bytes()))));
    }
}
