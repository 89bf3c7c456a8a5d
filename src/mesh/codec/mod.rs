//! The bytes of the batches that one broker sends to the brokers of another node.
//!
//! ```text
//! all     count | batch ...
//! batch   length | the copied messages, as one run | count | entry ... | count | ack mode ...
//! entry   COPIED | hop | [publisher u64] | length in the run
//!         SHARED | hop | [publisher u64] | 0 | length | message, or the number of an earlier one, from 1
//!         DELIVERIES | 0 or the member's key + 1 | 0 | value, or the number of earlier ones, from 1
//!         POST | value
//! value   length u32 | what `to_bytes` writes
//! ```
//!
//! Other numbers are varints. An entry's kind, the kind of its hop, and whether its publisher differs from the last
//! message's share one byte.

mod ack;
mod hop;
#[cfg(test)]
mod tests;
mod value;

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;

use super::batch::{Batch, Entry, has_ack};
pub use super::format::{from_bytes, to_bytes};
use super::post::{Hop, Post, ToPartition, ToShard, ToSubscriptions};
use super::stream::Deliveries;
use crate::message::varint::{number, put};
use crate::message::{ConnectionId, Message, MessageRef, Reader, SharedMessage};
use crate::routing::SubscriptionKey;

const COPIED: u8 = 0x00;
const SHARED: u8 = 0x10;
const DELIVERIES: u8 = 0x20;
const POST: u8 = 0x30;
const NEW_PUBLISHER: u8 = 0x80;
const HOP_BITS: u8 = 0x0f;

/// Appends the batches to `out`. A message that several of them share is written once.
pub fn encode(batches: impl AsRef<[Batch]>, out: &mut Vec<u8>) {
    let (messages, deliveries) = Default::default();
    let mut encoder = Encoder { out, publisher: ConnectionId::BROKER, messages, deliveries };
    put(encoder.out, batches.as_ref().len() as u64);
    batches.as_ref().iter().for_each(|batch| encoder.batch(batch));
}

/// Reads what [`encode`] has written, and gives `None` for any other bytes.
pub fn decode(bytes: &[u8]) -> Option<Vec<Batch>> {
    let (messages, deliveries) = Default::default();
    let mut decoder = Decoder { input: Reader::new(bytes), publisher: ConnectionId::BROKER, messages, deliveries };
    let batches = (0..decoder.count()?).map(|_| decoder.batch()).collect::<Option<_>>()?;
    decoder.input.is_empty().then_some(batches)
}

struct Encoder<'a> {
    out: &'a mut Vec<u8>,
    publisher: ConnectionId,
    messages: Written,
    deliveries: Written,
}

/// Numbers the shared values that have been written. The batches hold them meanwhile, so no address comes twice.
#[derive(Default)]
struct Written {
    by_address: HashMap<usize, u64>,
    count: u64,
}

impl Written {
    /// Gives the number of a value that has been written already, and otherwise counts it and gives 0.
    #[inline]
    fn number(&mut self, address: usize, is_unique: bool) -> u64 {
        let next = self.count + 1;
        let number = if is_unique { next } else { *self.by_address.entry(address).or_insert(next) };
        self.count = self.count.max(number);
        if number == next { 0 } else { number }
    }
}

impl Encoder<'_> {
    fn batch(&mut self, batch: &Batch) {
        let (entries, run, acks) = batch.parts();
        self.out.reserve(run.len() + 16 * entries.len());
        put(self.out, run.len() as u64);
        self.out.extend_from_slice(run);
        put(self.out, entries.len() as u64);
        for entry in entries {
            match entry {
                Entry::Copied { hop, publisher, len } => {
                    self.head(COPIED, hop, *publisher);
                    put(self.out, (*len).into());
                }
                Entry::Shared(hop, message) => self.shared(hop, message),
                Entry::Post(post) => self.post(post),
            }
        }
        put(self.out, acks.len() as u64);
        acks.iter().for_each(|mode| ack::write(mode, self.out));
    }

    #[inline(always)]
    fn head(&mut self, mut kind: u8, hop: &Hop, publisher: ConnectionId) {
        if publisher != self.publisher {
            (kind, self.publisher) = (kind | NEW_PUBLISHER, publisher);
        }
        hop::write(kind, hop, self.out);
        if kind & NEW_PUBLISHER != 0 {
            self.out.extend_from_slice(&publisher.0.to_le_bytes());
        }
    }

    fn shared(&mut self, hop: &Hop, message: &SharedMessage) {
        self.head(SHARED, hop, message.view().publisher);
        let bytes = message.as_bytes();
        let earlier = self.messages.number(bytes.as_ptr().addr(), message.is_unique());
        put(self.out, earlier);
        if earlier == 0 {
            put(self.out, bytes.len() as u64);
            self.out.extend_from_slice(bytes);
        }
    }

    fn post(&mut self, post: &Post) {
        if let Post::Subscriptions(ToSubscriptions::Deliveries(member, deliveries)) = post {
            let earlier = self.deliveries.number(Arc::as_ptr(deliveries).addr(), Arc::strong_count(deliveries) == 1);
            self.out.push(DELIVERIES);
            put(self.out, member.map_or(0, |key| u64::from(key.0) + 1));
            put(self.out, earlier);
            if earlier == 0 {
                value::write_short(deliveries, self.out);
            }
            return;
        }
        self.out.push(POST);
        match post {
            // These come in nearly every turn, and hold no type that skips a field.
            Post::Publishers(_) | Post::Partition(ToPartition::Settle(..)) | Post::Shard(ToShard::Flush { .. }) => {
                value::write_short(post, self.out);
            }
            _ => value::write(post, self.out),
        }
    }
}

struct Decoder<'a> {
    input: Reader<'a>,
    publisher: ConnectionId,
    messages: Vec<SharedMessage>,
    deliveries: Vec<Arc<Deliveries>>,
}

impl<'a> Decoder<'a> {
    /// Reads how many items follow. Each takes at least a byte, which bounds the room that is reserved for them.
    fn count(&mut self) -> Option<usize> {
        number(&mut self.input).filter(|&count| count <= self.input.rest().len())
    }

    fn bytes(&mut self) -> Option<&'a [u8]> {
        number(&mut self.input).and_then(|len| self.input.take(len))
    }

    fn batch(&mut self) -> Option<Batch> {
        let (run, count) = (self.bytes()?, self.count()?);
        let (mut unread, mut entries, mut with_ack) = (Reader::new(run), VecDeque::with_capacity(count), 0);
        for _ in 0..count {
            let kind = self.input.u8()?;
            entries.push_back(match kind {
                POST => Entry::Post(value::read(&mut self.input)?),
                DELIVERIES => Entry::Post(self.deliveries()?.into()),
                _ => {
                    let hop = hop::read(kind & HOP_BITS, &mut self.input)?;
                    with_ack += usize::from(has_ack(hop));
                    self.message(kind, hop, &mut unread)?
                }
            });
        }
        (unread.is_empty() && self.count()? == with_ack).then_some(())?;
        let mut acks = VecDeque::with_capacity(with_ack);
        for _ in 0..with_ack {
            acks.push_back(ack::read(&mut self.input)?);
        }
        Some(Batch::from_parts(entries, run.to_vec(), acks))
    }

    #[inline(always)]
    fn message(&mut self, kind: u8, hop: Hop, run: &mut Reader<'_>) -> Option<Entry> {
        if kind & NEW_PUBLISHER != 0 {
            self.publisher = ConnectionId(self.input.u64()?);
        }
        match kind & !(NEW_PUBLISHER | HOP_BITS) {
            COPIED => {
                let len: u32 = number(&mut self.input)?;
                Message::from_peer(run.take(len as usize)?)?;
                Some(Entry::Copied { hop, publisher: self.publisher, len })
            }
            SHARED => Some(Entry::Shared(hop, self.shared()?)),
            _ => None,
        }
    }

    fn shared(&mut self) -> Option<SharedMessage> {
        if let Some(earlier) = number::<usize>(&mut self.input)?.checked_sub(1) {
            return self.messages.get(earlier).cloned();
        }
        let message = MessageRef::new(self.publisher, Message::from_peer(self.bytes()?)?).share();
        self.messages.push(message.clone());
        Some(message)
    }

    fn deliveries(&mut self) -> Option<ToSubscriptions> {
        let member = number::<u64>(&mut self.input)?.checked_sub(1).map(u32::try_from).transpose().ok()?;
        let earlier = number::<usize>(&mut self.input)?.checked_sub(1);
        if earlier.is_none() {
            self.deliveries.push(value::read(&mut self.input)?);
        }
        let deliveries = earlier.map_or(self.deliveries.last(), |earlier| self.deliveries.get(earlier))?;
        Some(ToSubscriptions::Deliveries(member.map(SubscriptionKey), deliveries.clone()))
    }
}
