//! The batches that a shard is filling: one for each peer, and one for its own components.

use std::mem;

use super::ack::AckMode;
use super::batch::Batch;
use super::post::ToPartition;
use super::post::{Hop, Post, ToShard};
use super::sequence::Sequence;
use super::stream::{DeliveryReceipt, ToStream};
use crate::catalog::{Requester, Response};
use crate::message::{MessageRef, SharedMessage};
use crate::placement::{ShardId, ShardSet};

const MAX_SPARE: usize = 8;
const MAX_SPARE_BYTES: usize = 1024 * 1024;

pub struct Mesh {
    shard: ShardId,
    batches: Vec<Batch>,
    filled: ShardSet,
    /// Whether this shard's own batch has anything, which is asked after every message.
    has_local: bool,
    /// Emptied batches are filled again, so that a steady flow allocates nothing.
    spare: Vec<Batch>,
}

impl Mesh {
    pub fn new(shard: ShardId, shards: usize) -> Self {
        let batches = (0..shards).map(|_| Batch::default()).collect();
        Self { shard, batches, filled: ShardSet::default(), has_local: false, spare: Vec::new() }
    }

    #[inline(always)]
    pub fn send_message(&mut self, to: ShardId, hop: Hop, message: &MessageRef<'_>) {
        self.batch(to).push_message(hop, message);
    }

    /// Sends a message without copying it, whatever its size, so that it goes once to a node that needs it on several
    /// shards. The hop must be one without an ack mode.
    #[inline]
    pub fn send_shared(&mut self, to: ShardId, hop: Hop, message: SharedMessage) {
        self.batch(to).push_shared(hop, message);
    }

    #[inline(always)]
    pub fn send_to_owner(&mut self, owner: ShardId, ack: AckMode, sequence: Sequence, message: &MessageRef<'_>) {
        if let AckMode::OnRefusal(number) = ack {
            self.send_message(owner, Hop::Owner { number, sequence }, message);
        } else {
            self.send_with_ack(owner, Hop::OwnerWithAck { sequence }, ack, message);
        }
    }

    #[inline]
    pub fn send_with_ack(&mut self, to: ShardId, hop: Hop, ack: AckMode, message: &MessageRef<'_>) {
        self.send_message(to, hop, message);
        self.batch(to).push_ack(ack);
    }

    pub fn send(&mut self, to: ShardId, post: Post) {
        self.batch(to).push_post(post);
    }

    pub fn send_receipt(&mut self, DeliveryReceipt { owner, recipient, bytes }: DeliveryReceipt) {
        self.send(owner, ToPartition::Stream(recipient.stream, Box::new(ToStream::Sent(recipient, bytes))).into());
    }

    /// Answers a request, if anyone waits for that.
    pub fn respond(&mut self, requester: Option<Requester>, response: Response) {
        if let Some(Requester { home, id, .. }) = requester {
            self.send(home, ToShard::Respond(id, Box::new(response)).into());
        }
    }

    #[inline(always)]
    fn batch(&mut self, to: ShardId) -> &mut Batch {
        if self.batches[to.index()].is_empty() {
            self.start_batch(to);
        }
        &mut self.batches[to.index()]
    }

    #[inline(never)]
    fn start_batch(&mut self, to: ShardId) {
        if to == self.shard {
            self.has_local = true
        } else {
            self.filled.insert(to)
        }
        self.batches[to.index()] = self.spare.pop().unwrap_or_default();
    }

    #[inline(always)]
    pub fn has_local(&self) -> bool {
        self.has_local
    }

    /// Takes what this shard's components have sent to each other.
    pub fn take_local(&mut self) -> Option<Batch> {
        mem::take(&mut self.has_local).then(|| mem::take(&mut self.batches[self.shard.index()]))
    }

    pub fn has_remote(&self) -> bool {
        !self.filled.is_empty()
    }

    /// Takes a batch that is ready to go to a peer.
    pub fn take_remote(&mut self) -> Option<(ShardId, Batch)> {
        let to = self.filled.next()?;
        Some((to, mem::take(&mut self.batches[to.index()])))
    }

    /// Takes the batch for one peer, if there is any.
    pub fn take_for(&mut self, to: ShardId) -> Option<Batch> {
        self.filled.remove(to);
        Some(mem::take(&mut self.batches[to.index()])).filter(|batch| !batch.is_empty())
    }

    pub fn recycle(&mut self, mut batch: Batch) {
        if self.spare.len() < MAX_SPARE && batch.reset() <= MAX_SPARE_BYTES {
            self.spare.push(batch);
        }
    }
}
