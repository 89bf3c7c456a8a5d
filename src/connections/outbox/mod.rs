//! An outbox owns what waits to go to one receiver: a queue that feeds a byte buffer, which is never reordered. The
//! bytes of each frame are left to the protocol's encoder, and sending them to the shard.
//!
//! While the socket keeps up there is no queue, and a message is encoded straight into the buffer.

mod lane;
mod line;
mod queue;
#[cfg(test)]
mod tests;

use std::mem;
use std::rc::Rc;
use std::time::Duration;

use foldhash::HashMap;
use line::{Entry, Kept, Line, Room};
pub use line::{Losses, NoRoom};
use queue::{Next, Note, Queue};

use super::encoder::{Encoder, Label, Notice};
use super::meter::{Charge, Meter};
use super::output::Output;
use crate::context::Counter;
use crate::context::budget::SEND_BYTES;
use crate::mesh::Receipt;
use crate::message::stored::LastValue;
use crate::message::{Delivery, LARGE, MessageRef};
use crate::time::Time;

/// Notices, replies and messages from backlogs are never dropped.
pub struct Outbox {
    pub encoder: Box<dyn Encoder>,
    buffer: Output,
    stage: Stage,
    queue: Option<Box<Queue>>,
    /// The operator's cap on all that waits.
    limit: Option<usize>,
    /// How much to take from the queue for one send. It is small while the socket is slow, since what is encoded can
    /// no longer be overtaken, replaced or shed.
    refill: usize,
    /// The charge for the buffer while the socket has it.
    sending: Charge,
    /// The bytes of the large messages in that buffer. Each has a charge of its own.
    sending_large: usize,
    /// The losses of its earlier queues. A queue is dropped whenever it is empty.
    losses: Losses,
    pub delivered: u64,
    /// When the socket got its last buffer, and how long that was.
    handed_over: (Time, usize),
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    /// There is no buffer.
    #[default]
    Resting,
    /// The buffer is being filled, and will be sent at the end of the turn.
    Filling,
    /// The socket has had the buffer since this turn.
    Sending(u32),
}

impl Outbox {
    /// How many bytes of sheddable messages may wait, unless the operator has set a limit.
    const SHEDDABLE_BYTES: usize = 32 * 1024 * 1024;
    const MIN_REFILL: usize = 4 * 1024;
    /// A socket that blocks for no longer than this counts as fast. With small sends, its queue would never empty
    /// again.
    const HICCUP: Duration = Duration::from_millis(5);

    pub fn new(encoder: Box<dyn Encoder>, limit: Option<usize>, meter: &Rc<Meter>) -> Self {
        let (buffer, stage, queue, losses, delivered, sending_large, handed_over) = Default::default();
        let (refill, sending) = (SEND_BYTES, meter.charge());
        Self { encoder, buffer, stage, queue, limit, refill, sending, sending_large, losses, delivered, handed_over }
    }

    pub fn set_limit(&mut self, limit: Option<usize>) {
        self.limit = limit;
        self.change_if_queued(|queue, _| queue.line.room = Self::room(limit));
    }

    fn room(limit: Option<usize>) -> Room {
        Room { sheddable: limit.unwrap_or(Self::SHEDDABLE_BYTES), total: limit.unwrap_or(usize::MAX) }
    }

    /// Frees all that it holds, once its socket is gone.
    pub fn reset(&mut self) {
        (self.buffer, self.queue, self.stage) = (Output::default(), None, Stage::Resting);
        self.sending.set(0);
    }

    /// Whether there is nothing to send and no send under way.
    pub fn is_idle(&self) -> bool {
        self.is_resting() && self.queue.is_none()
    }

    /// Whether the queue has something that may be sent now.
    pub fn is_ready(&self) -> bool {
        self.queue.as_ref().is_some_and(|queue| queue.is_ready())
    }

    /// Whether the outbox needs [`Outbox::start_filling`] before it will send anything.
    #[inline]
    pub fn is_resting(&self) -> bool {
        self.stage == Stage::Resting
    }

    /// Whether the client has left so many answers unread that it must be closed.
    pub fn is_overrun(&self) -> bool {
        self.queue.as_ref().is_some_and(|queue| queue.note_bytes > queue.line.room.sheddable)
    }

    /// Whether so much waits that backlogs should be granted no credit for now.
    pub fn is_congested(&self) -> bool {
        let most = (Self::room(self.limit).sheddable / 2).min(self.refill.max(64 * 1024) * 2);
        self.queue.as_ref().is_some_and(|queue| queue.line.bytes > most)
    }

    #[inline]
    pub fn is_overfull(&self) -> bool {
        self.queue.as_ref().is_some_and(|queue| queue.line.bytes > queue.line.room.sheddable)
    }

    pub fn queued_bytes(&self) -> usize {
        self.queue.as_ref().map_or(0, |queue| queue.bytes())
    }

    pub fn sending_bytes(&self) -> usize {
        self.sending.bytes() + self.sending_large
    }

    /// The length of the buffer that the socket has not wholly taken.
    pub fn unsent_bytes(&self) -> usize {
        if matches!(self.stage, Stage::Sending(_)) { self.handed_over.1 } else { 0 }
    }

    /// Since when the oldest of what is unsent has waited.
    pub fn behind_since(&self) -> Option<Time> {
        let in_socket = matches!(self.stage, Stage::Sending(_)).then_some(self.handed_over.0);
        in_socket.into_iter().chain(self.queue.as_ref().and_then(|queue| queue.line.since())).min()
    }

    /// Adds `bytes` to the charge for the buffer that the socket has.
    pub fn hold_copy(&mut self, bytes: usize) {
        self.sending.set(self.sending.bytes() + bytes);
    }

    pub fn losses(&self) -> Losses {
        let (old, new) = (self.losses, self.queue.as_ref().map(|queue| queue.line.losses).unwrap_or_default());
        Losses { shed: old.shed + new.shed, expired: old.expired + new.expired, replaced: old.replaced + new.replaced }
    }

    pub fn start_filling(&mut self, buffer: Output) {
        self.stage = Stage::Filling;
        self.buffer = buffer;
    }

    #[inline]
    fn flows(&self) -> bool {
        self.stage == Stage::Filling && self.queue.is_none() && self.buffer.len() < SEND_BYTES
    }

    /// Changes the queue, which is made if need be.
    #[inline]
    fn change<T>(&mut self, change: impl FnOnce(&mut Queue, &Rc<Meter>) -> T) -> T {
        let meter = self.sending.meter();
        let new =
            || Box::new(Queue::new(meter.charge(), Line::new(Self::room(self.limit), self.encoder.reports_discards())));
        let queue = self.queue.get_or_insert_with(new);
        let result = change(queue, meter);
        queue.recharge();
        result
    }

    /// Encodes a message, or queues it if the socket is behind. After an error the receiver must be closed.
    #[inline(always)]
    pub fn deliver(&mut self, label: &Label, message: &MessageRef<'_>) -> Result<(), NoRoom> {
        if !self.flows() {
            return self.deliver_later(label, message);
        }
        self.encode(label, message, &Delivery::default());
        Ok(())
    }

    #[inline(never)]
    fn deliver_later(&mut self, label: &Label, message: &MessageRef<'_>) -> Result<(), NoRoom> {
        self.change(|queue, meter| queue.line.offer(label, message, meter))
    }

    /// Delivers a message from a backlog. If sending settles it, its receipt goes with the output.
    #[inline]
    pub fn deliver_kept(&mut self, label: &Label, message: &MessageRef<'_>, kept: Kept) {
        if self.flows() {
            return self.encode_kept(label, message, kept);
        }
        let kept = Some(Box::new(kept));
        self.change(|queue, meter| queue.line.push(Entry { label: label.clone(), message: meter.hold(message), kept }));
    }

    #[inline]
    fn encode_kept(&mut self, label: &[u8], message: &MessageRef<'_>, (Receipt { id, deliveries }, key): Kept) {
        let to_settle = key.is_none().then_some((id.0, deliveries));
        self.encode(label, message, &Delivery { redelivered: deliveries > 1, to_settle, ..Delivery::default() });
        self.buffer.receipts.extend(key.map(|key| (key, id)));
    }

    #[inline(always)]
    fn encode(&mut self, label: &[u8], message: &MessageRef<'_>, delivery: &Delivery) {
        self.encoder.message(label, message, delivery, &mut self.buffer);
        self.delivered += 1;
        let counters = &self.sending.meter().counters;
        counters.add(Counter::MessagesOut, 1);
        counters.add(Counter::BytesOut, message.payload().len() as u64);
        if message.size() >= LARGE {
            self.buffer.large.push(self.sending.meter().hold(message));
        }
    }

    pub fn notify(&mut self, label: &Label, notice: Notice) {
        if self.flows() {
            return self.encoder.notice(label, &notice, self.buffer.bytes());
        }
        // These two notices mark the end of a subscription's messages, so they must not overtake those.
        let is_urgent = !matches!(notice, Notice::Unsubscribed | Notice::Deleted);
        self.change(|queue, _| queue.note(Note::Notice(label.clone(), notice), is_urgent));
    }

    /// Tells a subscription of messages that were discarded elsewhere. Counts that wait are added up.
    pub fn report_discarded(&mut self, label: &Label, count: u64) {
        if self.flows() {
            return self.notify(label, Notice::Discarded(count));
        }
        self.change(|queue, _| *queue.line.discarded.entry(label.clone()).or_default() += count);
    }

    /// Takes the counts of discarded messages that have not been sent, so that they can be told in another way.
    pub fn take_discarded(&mut self) -> HashMap<Label, u64> {
        self.change_if_queued(|queue, _| mem::take(&mut queue.line.discarded))
    }

    /// Adds the bytes that `write` appends: behind all that is waiting, or if it `is_urgent`, ahead of it.
    pub fn reply(&mut self, is_urgent: bool, write: impl FnOnce(&mut Vec<u8>)) {
        if self.flows() {
            return write(self.buffer.bytes());
        }
        let mut bytes = Vec::new();
        write(&mut bytes);
        self.change(|queue, _| queue.note(Note::Reply(bytes.into()), is_urgent));
    }

    /// Holds back all messages until a subscription's last values have arrived and been sent.
    pub fn start_snapshot(&mut self, label: &Label, is_asked: bool) {
        self.change(|queue, meter| queue.start_snapshot(label, is_asked, meter.now.get()));
    }

    pub fn add_to_snapshot(&mut self, label: &Label, values: Vec<LastValue>, is_whole: bool) {
        self.change(|queue, _| queue.add_to_snapshot(label, values, is_whole));
    }

    /// Drops the snapshot of one subscription, or of all.
    pub fn drop_snapshots(&mut self, label: Option<&Label>) {
        self.change_if_queued(|queue, _| queue.drop_snapshots(label));
    }

    /// Ages the snapshots, and says whether to call it again. Call it once a second after a snapshot has started.
    pub fn age_snapshots(&mut self) -> bool {
        self.change_if_queued(|queue, meter| queue.age(meter.now.get()))
    }

    /// Drops messages until at most `bytes` of them wait, as far as the rules allow.
    pub fn trim(&mut self, bytes: usize) {
        self.change_if_queued(|queue, meter| {
            queue.line.expire(meter.now.get());
            queue.line.trim(bytes);
        });
    }

    /// Drops the messages from backlogs that sending would settle. Call it as the connection's subscriptions are
    /// abandoned: those messages go back to their backlogs, and must not be delivered here too.
    pub fn drop_unacknowledgeable(&mut self) {
        self.change_if_queued(|queue, _| queue.line.drop_unacknowledgeable());
    }

    /// Drops every waiting message.
    pub fn clear(&mut self) {
        self.drop_snapshots(None);
        self.change_if_queued(|queue, _| queue.line.clear());
    }

    fn change_if_queued<T: Default>(&mut self, change: impl FnOnce(&mut Queue, &Rc<Meter>) -> T) -> T {
        if self.queue.is_some() { self.change(change) } else { T::default() }
    }

    /// Tops the buffer up from the queue, to `most` bytes or so, and hands it over until [`Outbox::sent`].
    pub fn start_sending(&mut self, most: usize, turn: u32) -> Option<Output> {
        if self.stage != Stage::Filling {
            return None;
        }
        if let Some(mut queue) = self.queue.take() {
            self.take_from(&mut queue, most.min(self.refill));
            queue.recharge();
            let is_empty = queue.is_empty();
            self.queue = Some(queue);
            if is_empty {
                (self.losses, self.queue) = (self.losses(), None);
            }
        }
        (self.stage, self.handed_over) = (Stage::Sending(turn), (self.sending.meter().now.get(), self.buffer.len()));
        self.sending.set(self.buffer.capacity());
        self.sending_large = self.buffer.large.iter().map(|message| message.held.as_bytes().len()).sum();
        Some(mem::take(&mut self.buffer))
    }

    fn take_from(&mut self, queue: &mut Queue, fill: usize) {
        let now = self.sending.meter().now.get();
        queue.line.expire(now);
        while self.buffer.len() < fill
            && let Some(next) = queue.next(now)
        {
            match next {
                Next::Message(Entry { label, message, kept }) => match kept {
                    None => self.encode(&label, &message.held.view(), &Delivery::default()),
                    Some(kept) => self.encode_kept(&label, &message.held.view(), *kept),
                },
                Next::LastValue(label, value, is_final) => {
                    let delivery = Delivery { last_value: Some(is_final), ..Delivery::default() };
                    self.encode(&label, &value.message.view(), &delivery);
                }
                Next::Note(Note::Notice(label, notice)) => self.encoder.notice(&label, &notice, self.buffer.bytes()),
                Next::Note(Note::Reply(bytes)) => self.buffer.bytes().extend_from_slice(&bytes),
            }
        }
    }

    /// Notes that the socket has taken the buffer. If that took until a later turn, the socket had blocked.
    pub fn sent(&mut self, turn: u32) {
        let had_blocked = mem::replace(&mut self.stage, Stage::Resting) != Stage::Sending(turn);
        let is_slow = had_blocked && self.sending.meter().now.get() > self.handed_over.0 + Self::HICCUP;
        self.refill = if is_slow { Self::MIN_REFILL } else { (2 * self.refill).min(SEND_BYTES) };
        self.sending.set(0);
        self.sending_large = 0;
    }
}
