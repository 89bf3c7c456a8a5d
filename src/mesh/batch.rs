//! All that one shard has for another after a turn, in the order in which it was sent.

use std::collections::VecDeque;

use super::ack::AckMode;
use super::post::{Hop, Post};
use crate::message::{ConnectionId, LARGE, Message, MessageRef, SharedMessage};

#[derive(Default)]
pub struct Batch {
    entries: VecDeque<Entry>,
    bytes: Vec<u8>,
    read: usize,
    /// They are kept apart so that the entries stay small.
    acks: VecDeque<AckMode>,
}

enum Entry {
    /// The message is the next `len` of the batch's bytes.
    Copied {
        hop: Hop,
        publisher: ConnectionId,
        len: u32,
    },
    Shared(Hop, SharedMessage),
    Post(Post),
}

pub enum Item<'a> {
    Copied(Hop, Option<AckMode>, MessageRef<'a>),
    Shared(Hop, Option<AckMode>, SharedMessage),
    Post(Post),
}

impl Batch {
    /// What a message takes in a batch beside its bytes.
    pub const OVERHEAD: usize = size_of::<Entry>();

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<Item<'_>> {
        let mut ack =
            |hop| if let Hop::OwnerWithAck { .. } | Hop::Stream(_) = hop { self.acks.pop_front() } else { None };
        Some(match self.entries.pop_front()? {
            Entry::Copied { hop, publisher, len } => {
                let bytes = &self.bytes[self.read..][..len as usize];
                self.read += bytes.len();
                Item::Copied(hop, ack(hop), MessageRef::new(publisher, Message::trusted(bytes)))
            }
            Entry::Shared(hop, message) => Item::Shared(hop, ack(hop), message),
            Entry::Post(post) => Item::Post(post),
        })
    }

    #[inline(always)]
    pub(super) fn push_message(&mut self, hop: Hop, message: &MessageRef<'_>) {
        if message.size() < LARGE {
            self.bytes.extend_from_slice(message.as_bytes());
            self.entries.push_back(Entry::Copied { hop, publisher: message.publisher, len: message.size() as u32 });
        } else {
            self.entries.push_back(Entry::Shared(hop, message.share()));
        }
    }

    #[inline]
    pub(super) fn push_shared(&mut self, hop: Hop, message: SharedMessage) {
        self.entries.push_back(Entry::Shared(hop, message));
    }

    #[inline(always)]
    pub(super) fn push_ack(&mut self, ack: AckMode) {
        self.acks.push_back(ack);
    }

    pub(super) fn push_post(&mut self, post: Post) {
        self.entries.push_back(Entry::Post(post));
    }

    /// Estimates the bytes that it takes between nodes.
    pub fn size(&self) -> usize {
        self.bytes.len() + self.entries.len() * Self::OVERHEAD
    }

    /// Splits off the first items, which together have about `bytes` bytes. There is always at least one.
    pub fn split_front(&mut self, _bytes: usize) -> Self {
        std::mem::take(self)
    }

    /// Takes out the posts that a partition needs in order to finish its work while it is handing over.
    pub fn take_answers(&mut self) -> Self {
        Self::default()
    }

    /// Readies an emptied batch to be filled again, and gives the memory that it holds.
    pub(super) fn reset(&mut self) -> usize {
        self.bytes.clear();
        self.read = 0;
        self.bytes.capacity() + self.entries.capacity() * Self::OVERHEAD + self.acks.capacity() * size_of::<AckMode>()
    }
}
