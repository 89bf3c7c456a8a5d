//! All that one shard has for another after a turn, in the order in which it was sent.

use std::collections::VecDeque;
use std::mem;

use super::ack::AckMode;
use super::format::encoded_len;
use super::post::{Hop, Post, ToPartition, ToPublishers, ToShard};
use super::registration::Registration;
use crate::catalog::ToController;
use crate::message::{ConnectionId, LARGE, Message, MessageRef, SharedMessage};

#[derive(Default)]
pub struct Batch {
    entries: VecDeque<Entry>,
    bytes: Vec<u8>,
    read: usize,
    /// They are kept apart so that the entries stay small.
    acks: VecDeque<AckMode>,
}

pub(super) enum Entry {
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
        let mut ack = |hop| if has_ack(hop) { self.acks.pop_front() } else { None };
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

    pub fn push_post(&mut self, post: Post) {
        self.entries.push_back(Entry::Post(post));
    }

    /// Gives what has not been popped: the entries, the bytes of the copied messages, and the ack modes.
    pub(super) fn parts(&self) -> (&VecDeque<Entry>, &[u8], &VecDeque<AckMode>) {
        (&self.entries, &self.bytes[self.read..], &self.acks)
    }

    /// The bytes must be valid messages of the lengths that the entries give.
    pub(super) fn from_parts(entries: VecDeque<Entry>, bytes: Vec<u8>, acks: VecDeque<AckMode>) -> Self {
        Self { entries, bytes, read: 0, acks }
    }

    /// Estimates the bytes that it takes between nodes. This looks at every item.
    pub fn size(&self) -> usize {
        self.sizes().sum()
    }

    fn sizes(&self) -> impl Iterator<Item = usize> {
        let mut acks = self.acks.iter();
        self.entries.iter().map(move |entry| {
            let ack = if entry.has_ack() { acks.next().map_or(0, ack_size) } else { 0 };
            Self::OVERHEAD + ack + entry.size()
        })
    }

    /// Splits off as many of the first items as fit into `bytes`, and at least one. If all fit, nothing is copied.
    pub fn split_front(&mut self, bytes: usize) -> Self {
        let mut left = Some(bytes);
        let fits = |size: &usize| {
            left = left.and_then(|left| left.checked_sub(*size));
            left.is_some()
        };
        let count = self.sizes().take_while(fits).count().max(1);
        if count >= self.entries.len() {
            return mem::take(self);
        }
        let entries = VecDeque::from_iter(self.entries.drain(..count));
        let acks = self.acks.drain(..entries.iter().filter(|entry| entry.has_ack()).count()).collect();
        let copied = entries.iter().filter(|entry| matches!(entry, Entry::Copied { .. })).map(Entry::size).sum();
        let bytes = self.bytes[self.read..][..copied].to_vec();
        self.read += copied;
        Self::from_parts(entries, bytes, acks)
    }

    /// Takes out the posts that a partition needs in order to finish its work while it is handing over.
    pub fn take_answers(&mut self) -> Self {
        let mut answers = Self::default();
        if self.entries.iter().any(Entry::is_answer) {
            (answers.entries, self.entries) = self.entries.drain(..).partition(Entry::is_answer);
        }
        answers
    }

    /// Readies a batch that has been read or encoded to be filled again, and gives the memory that it holds.
    pub(super) fn reset(&mut self) -> usize {
        if !self.is_empty() {
            self.entries.clear();
            self.acks.clear();
        }
        self.bytes.clear();
        self.read = 0;
        self.bytes.capacity() + self.entries.capacity() * Self::OVERHEAD + self.acks.capacity() * size_of::<AckMode>()
    }
}

impl Entry {
    #[inline]
    fn has_ack(&self) -> bool {
        matches!(*self, Self::Copied { hop, .. } | Self::Shared(hop, _) if has_ack(hop))
    }

    #[inline]
    fn size(&self) -> usize {
        match self {
            Self::Copied { len, .. } => *len as usize,
            Self::Shared(_, message) => message.as_bytes().len(),
            Self::Post(post) => post_size(post),
        }
    }

    fn is_answer(&self) -> bool {
        let Self::Post(post) = self else { return false };
        match post {
            Post::Shard(ToShard::Probed(..) | ToShard::Undelivered(..)) => true,
            Post::Partition(ToPartition::DeadLettered(..)) => true,
            Post::Controller(post) => {
                matches!(**post, ToController::Applied(..) | ToController::Counted(..) | ToController::Logged(..))
            }
            _ => false,
        }
    }
}

/// Whether a message with this hop has the next of the batch's ack modes.
#[inline(always)]
pub(super) fn has_ack(hop: Hop) -> bool {
    matches!(hop, Hop::OwnerWithAck { .. } | Hop::Stream(_))
}

/// Estimates what an ack mode takes beyond [`Batch::OVERHEAD`].
#[inline]
fn ack_size(ack: &AckMode) -> usize {
    match ack {
        AckMode::Reply(request) => request.as_bytes().len(),
        AckMode::Blocking { queues, mandatory, .. } => {
            size_of_val(&**queues) + mandatory.as_ref().map_or(0, |mandatory| mandatory.1.as_bytes().len())
        }
        _ => 0,
    }
}

/// Estimates what a post takes beyond [`Batch::OVERHEAD`]. Only those that come in nearly every turn are not measured.
fn post_size(post: &Post) -> usize {
    match post {
        Post::Shard(ToShard::Flush { .. } | ToShard::Probe(..) | ToShard::Probed(..))
        | Post::Partition(ToPartition::Grant(..))
        | Post::Publishers(ToPublishers::Confirmed(..) | ToPublishers::Flushed(..)) => 0,
        Post::Partition(ToPartition::Settle(_, _, ids)) => size_of::<Registration>() + size_of_val(&**ids),
        _ => encoded_len(post),
    }
}
