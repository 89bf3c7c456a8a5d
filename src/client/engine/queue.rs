//! Queues one subscription's unread messages, packed into batches.
//!
//! ```text
//! length u32 | publisher u64 | deliveries u32 | [ID u64] | message
//! ```
//!
//! They are copied out of the socket's buffer. A slice of it would let a few unread messages pin all the bytes that
//! came around them, and no limit on unread bytes would then limit memory.

use std::collections::VecDeque;
use std::mem;

use bytes::{Buf, BufMut, Bytes, BytesMut};

use crate::client::{ConnectionId, Message};
use crate::message::{Delivery, Message as Encoded};

/// The size of a batch, unless one message is larger.
const BATCH_BYTES: usize = 64 * 1024;
const RECORD_HEAD: usize = 4 + 8 + 4;
/// A flag in `deliveries` for a message that has no ID to settle it by.
const UNTRACKED: u32 = 1 << 31;
/// With [`UNTRACKED`], the low bits of `deliveries` hold these flags in place of a count.
const REDELIVERED: u32 = 1;
const LAST_VALUE: u32 = 2;

#[derive(Default)]
pub struct Queue {
    full: VecDeque<Bytes>,
    filling: BytesMut,
    len: usize,
}

/// Some messages of one subscription, in order, in one buffer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Batch(Bytes);

impl Queue {
    /// The bytes that the unread messages take.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Adds a message, and gives the bytes that it takes.
    #[inline]
    pub fn push(&mut self, publisher: ConnectionId, delivery: Delivery, message: Encoded<'_>) -> usize {
        let message = message.as_bytes();
        let size = RECORD_HEAD + delivery.to_settle.map_or(0, |_| 8) + message.len();
        if !self.filling.is_empty() && self.filling.len() + size > BATCH_BYTES {
            let fresh = BytesMut::with_capacity(size.max(BATCH_BYTES));
            self.full.push_back(mem::replace(&mut self.filling, fresh).freeze());
        }
        self.filling.reserve(size);
        self.filling.put_u32_le(message.len() as u32);
        self.filling.put_u64_le(publisher.0);
        match delivery.to_settle {
            Some((id, deliveries)) => {
                self.filling.put_u32_le(deliveries.min(UNTRACKED - 1));
                self.filling.put_u64_le(id);
            }
            None => self.filling.put_u32_le(
                UNTRACKED
                    | if delivery.redelivered { REDELIVERED } else { 0 }
                    | delivery.last_value.map_or(0, |_| LAST_VALUE),
            ),
        }
        self.filling.extend_from_slice(message);
        self.len += size;
        size
    }

    pub fn pop(&mut self) -> Option<Batch> {
        let bytes = match self.full.pop_front() {
            Some(bytes) => bytes,
            None if self.filling.is_empty() => return None,
            // A buffer that grew for one large message is given away with it, and an ordinary buffer is used again.
            None if self.filling.len() > BATCH_BYTES => mem::take(&mut self.filling).freeze(),
            None => self.filling.split().freeze(),
        };
        self.len -= bytes.len();
        Some(Batch(bytes))
    }
}

impl Iterator for Batch {
    type Item = Message;

    #[inline]
    fn next(&mut self) -> Option<Message> {
        let len = self.0.try_get_u32_le().ok()? as usize;
        let publisher = ConnectionId(self.0.get_u64_le());
        let delivery = match self.0.get_u32_le() {
            deliveries @ ..UNTRACKED => Delivery {
                redelivered: deliveries > 1,
                to_settle: Some((self.0.get_u64_le(), deliveries)),
                last_value: None,
            },
            flags => Delivery {
                redelivered: flags & REDELIVERED != 0,
                to_settle: None,
                last_value: (flags & LAST_VALUE != 0).then_some(false),
            },
        };
        Some(Message::trusted(publisher, delivery, self.0.split_to(len)))
    }
}
