//! What waits to go to one receiver.

use std::collections::VecDeque;
use std::mem;
use std::rc::Rc;

use foldhash::HashMap;

use super::output::Output;
use super::subscription::SubscriptionKey;
use super::ticket::{Answer, Confirms};
use super::window::Receipt;
use crate::message::{Delivery, Held, Parcel};

/// A session's name for one of its subscriptions. The broker only hands it back.
pub type Label = Rc<[u8]>;

/// News for a connection, in order with its messages.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    /// Every owner knows of it.
    Subscribed,
    /// Nothing more will come for it.
    Unsubscribed,
    /// This many of its messages were dropped here.
    Missed(u64),
    /// Nobody was subscribed to this request, of which only the addresses are kept.
    NoResponders(Held),
    /// Its durable has been deleted. [`Notice::Unsubscribed`] follows.
    Deleted,
    /// These two are about publishes. They have no label, except an answer to a reply address.
    Stored(Confirms),
    Answer(Box<Answer>),
}

/// Turns what the broker has for a connection into that connection's protocol.
pub trait Encoder {
    fn message(&mut self, label: &[u8], parcel: &Parcel<'_>, delivery: &Delivery, out: &mut Output);
    fn notice(&mut self, label: &[u8], notice: &Notice, out: &mut Vec<u8>);
}

/// A queue that feeds a byte buffer. While the socket keeps up, the queue is empty and is bypassed.
///
/// When the queue is full, new messages are dropped and counted. Notices, replies and messages from backlogs are
/// never dropped.
pub struct Outbox {
    encoder: Box<dyn Encoder>,
    buffer: Output,
    stage: Stage,
    queue: VecDeque<Entry>,
    queued_bytes: usize,
    /// The part of `queued_bytes` that answers the client's own requests.
    reply_bytes: usize,
    limit: usize,
    /// Each subscription's drops since its last entry was queued.
    missed: HashMap<Label, u64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// There is no buffer.
    Resting,
    /// The buffer is being filled, and will be sent at the end of the turn.
    Filling,
    /// The socket has the buffer.
    Sending,
}

enum Entry {
    Message(Label, Held),
    /// From a backlog. With a key, sending it settles it.
    Kept(Label, Held, Receipt, Option<SubscriptionKey>),
    Notice(Label, Notice),
    Reply(Box<[u8]>),
}

impl Entry {
    /// What an entry costs beside its bytes.
    const OVERHEAD: usize = 64;

    fn size(&self) -> usize {
        Self::OVERHEAD
            + match self {
                Self::Message(_, message) | Self::Kept(_, message, ..) => message.as_bytes().len(),
                Self::Notice(_, Notice::Answer(answer)) => answer.message.as_bytes().len(),
                Self::Notice(_, Notice::NoResponders(request)) => request.as_bytes().len(),
                Self::Notice(..) => 0,
                Self::Reply(bytes) => bytes.len(),
            }
    }

    /// The size, if the client itself asked for the entry.
    fn reply_size(&self) -> usize {
        match self {
            Self::Message(..) | Self::Kept(..) | Self::Notice(_, Notice::Missed(_)) => 0,
            _ => self.size(),
        }
    }
}

impl Outbox {
    /// The buffer takes no more once it holds this much.
    pub const BUFFER_BYTES: usize = 512 * 1024;

    pub fn new(encoder: Box<dyn Encoder>, limit: usize) -> Self {
        let (buffer, queue, missed) = Default::default();
        Self { encoder, buffer, stage: Stage::Resting, queue, queued_bytes: 0, reply_bytes: 0, limit, missed }
    }

    pub fn set_encoder(&mut self, encoder: Box<dyn Encoder>) {
        self.encoder = encoder;
    }

    /// Whether there is nothing to send and no send under way.
    pub fn is_idle(&self) -> bool {
        self.is_resting() && self.queue.is_empty()
    }

    /// Whether the outbox needs [`Outbox::start_filling`] before it will send anything.
    #[inline]
    pub fn is_resting(&self) -> bool {
        self.stage == Stage::Resting
    }

    /// Whether the client has left so many answers unread that it must be closed.
    pub fn is_overrun(&self) -> bool {
        self.reply_bytes > self.limit
    }

    /// Whether backlogs had better keep their messages for now.
    pub fn is_congested(&self) -> bool {
        self.queued_bytes > (self.limit / 2).min(2 * Self::BUFFER_BYTES)
    }

    #[inline]
    pub fn is_overfull(&self) -> bool {
        self.queued_bytes > self.limit
    }

    pub fn start_filling(&mut self, buffer: Output) {
        self.stage = Stage::Filling;
        self.buffer = buffer;
    }

    #[inline]
    fn flows(&self) -> bool {
        self.stage == Stage::Filling && self.queue.is_empty() && self.buffer.len() < Self::BUFFER_BYTES
    }

    #[inline]
    pub fn deliver(&mut self, label: &Label, parcel: &Parcel<'_>) {
        if self.flows() {
            self.encoder.message(label, parcel, &Delivery::default(), &mut self.buffer);
        } else {
            self.deliver_later(label, parcel);
        }
    }

    fn deliver_later(&mut self, label: &Label, parcel: &Parcel<'_>) {
        // One message always fits, however large.
        if self.queue.is_empty() || self.queued_bytes + parcel.size() + Entry::OVERHEAD <= self.limit {
            self.enqueue(Entry::Message(label.clone(), parcel.hold()));
        } else if let Some(count) = self.missed.get_mut(label) {
            *count += 1;
        } else {
            self.missed.insert(label.clone(), 1);
        }
    }

    /// Delivers a message from a backlog. With `settles_on_sending`, its receipt goes with the output.
    #[inline]
    pub fn deliver_kept(
        &mut self,
        label: &Label,
        parcel: &Parcel<'_>,
        receipt: Receipt,
        settles_on_sending: Option<SubscriptionKey>,
    ) {
        if self.flows() {
            self.encode_kept(label, parcel, receipt, settles_on_sending);
        } else {
            self.enqueue(Entry::Kept(label.clone(), parcel.hold(), receipt, settles_on_sending));
        }
    }

    #[inline]
    fn encode_kept(&mut self, label: &[u8], parcel: &Parcel<'_>, receipt: Receipt, key: Option<SubscriptionKey>) {
        let Receipt { id, deliveries } = receipt;
        let delivery = Delivery { redelivered: deliveries > 1, to_settle: key.is_none().then_some((id.0, deliveries)) };
        self.encoder.message(label, parcel, &delivery, &mut self.buffer);
        self.buffer.receipts.extend(key.map(|key| (key, id)));
    }

    pub fn notify(&mut self, label: &Label, notice: Notice) {
        if self.flows() {
            self.encoder.notice(label, &notice, self.buffer.bytes());
        } else {
            self.enqueue(Entry::Notice(label.clone(), notice));
        }
    }

    /// Adds the bytes that `write` appends, behind all that is waiting.
    pub fn reply(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        if self.flows() {
            write(self.buffer.bytes());
        } else {
            let mut bytes = Vec::new();
            write(&mut bytes);
            self.enqueue(Entry::Reply(bytes.into()));
        }
    }

    #[inline]
    fn enqueue(&mut self, entry: Entry) {
        // Only this subscription's count goes ahead. Queueing all of them each time would grow without bound.
        if !self.missed.is_empty()
            && let Entry::Message(label, _) | Entry::Notice(label, _) = &entry
            && let Some(count) = self.missed.remove(label)
        {
            self.enqueue(Entry::Notice(label.clone(), Notice::Missed(count)));
        }
        self.queued_bytes += entry.size();
        self.reply_bytes += entry.reply_size();
        self.queue.push_back(entry);
    }

    #[cold]
    fn enqueue_missed(&mut self) {
        for (label, count) in mem::take(&mut self.missed) {
            self.enqueue(Entry::Notice(label, Notice::Missed(count)));
        }
    }

    /// Tops the buffer up to about `fill` bytes from the queue, and hands it over until [`Outbox::sent`].
    pub fn start_sending(&mut self, fill: usize) -> Option<Output> {
        if self.stage != Stage::Filling {
            return None;
        }
        while self.buffer.len() < fill {
            let Some(entry) = self.queue.pop_front() else { break };
            self.queued_bytes -= entry.size();
            self.reply_bytes -= entry.reply_size();
            match entry {
                Entry::Message(label, message) => {
                    self.encoder.message(&label, &message.parcel(), &Delivery::default(), &mut self.buffer)
                }
                Entry::Kept(label, message, receipt, key) => self.encode_kept(&label, &message.parcel(), receipt, key),
                Entry::Notice(label, notice) => self.encoder.notice(&label, &notice, self.buffer.bytes()),
                Entry::Reply(bytes) => self.buffer.bytes().extend_from_slice(&bytes),
            }
            if self.queue.is_empty() && !self.missed.is_empty() {
                self.enqueue_missed();
            }
        }
        if self.queue.is_empty() {
            // The room that a burst needed is given back.
            self.queue = VecDeque::new();
        }
        self.stage = Stage::Sending;
        Some(mem::take(&mut self.buffer))
    }

    pub fn sent(&mut self) {
        self.stage = Stage::Resting;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::address::Subject;
    use crate::broker::tests::Transcript;
    use crate::message::{ConnectionId, Draft};

    /// An outbox with room for two small messages, whose socket is busy.
    fn congested() -> Outbox {
        let mut outbox = Outbox::new(Box::new(Transcript), 2 * (Entry::OVERHEAD + 4));
        outbox.start_filling(Output::default());
        outbox.reply(|out| out.push(b'!'));
        assert_eq!(outbox.start_sending(1).unwrap().len(), 1);
        outbox
    }

    fn deliver(outbox: &mut Outbox, label: &str, payload: &str) {
        let mut encoded = Vec::new();
        let message = Draft::new(Subject::new("s").unwrap(), payload.as_bytes()).encode(&mut encoded);
        outbox.deliver(&label.as_bytes().into(), &Parcel::new(ConnectionId(1), message));
    }

    fn drain(outbox: &mut Outbox, fill: usize) -> String {
        outbox.sent();
        outbox.start_filling(Output::default());
        String::from_utf8(outbox.start_sending(fill).unwrap().bytes().clone()).unwrap()
    }

    #[test]
    fn a_full_outbox_drops_the_newest_and_says_how_many_even_if_no_more_come() {
        let mut outbox = congested();
        ["1", "2", "3", "4", "5"].iter().for_each(|payload| deliver(&mut outbox, "a", payload));
        assert_eq!(drain(&mut outbox, 999), "a s 1\na s 2\na Missed(3)\n");
        outbox.sent();
        assert!(outbox.is_idle());
    }

    #[test]
    fn the_count_of_missed_messages_stands_at_the_gap() {
        let mut outbox = congested();
        ["1", "2", "3"].iter().for_each(|payload| deliver(&mut outbox, "a", payload));
        assert_eq!(drain(&mut outbox, 1), "a s 1\n");
        deliver(&mut outbox, "a", "4");
        assert_eq!(drain(&mut outbox, 999), "a s 2\na Missed(1)\na s 4\n");
    }

    #[test]
    fn replies_do_not_multiply_the_counts_of_missed_messages() {
        let mut outbox = congested();
        ["1", "2"].iter().for_each(|payload| deliver(&mut outbox, "a", payload));
        for _ in 0..2 {
            deliver(&mut outbox, "a", "dropped");
            outbox.reply(|out| out.push(b'+'));
        }
        assert_eq!(drain(&mut outbox, 999), "a s 1\na s 2\n++a Missed(2)\n");
    }

    #[test]
    fn a_message_larger_than_the_limit_still_gets_through_alone() {
        let mut outbox = congested();
        deliver(&mut outbox, "a", &"x".repeat(1000));
        assert_eq!(drain(&mut outbox, 999), format!("a s {}\n", "x".repeat(1000)));
    }

    #[test]
    fn replies_wait_behind_messages_and_overrun_the_outbox_rather_than_being_dropped() {
        let mut outbox = congested();
        ["1", "2"].iter().for_each(|payload| deliver(&mut outbox, "a", payload));
        for _ in 0..3 {
            assert!(!outbox.is_overrun());
            outbox.reply(|out| out.push(b'+'));
        }
        assert!(outbox.is_overrun());
        assert_eq!(drain(&mut outbox, 999), "a s 1\na s 2\n+++");
    }
}
