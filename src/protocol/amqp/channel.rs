//! Holds one channel's state, with its unfinished message. Acting on frames is left to `dispatch`.

use std::sync::Arc;

use foldhash::HashMap;

use super::fault::{Outcome, fault};
use super::uncommitted::Transaction;
use crate::catalog::{DurableId, Queue};

#[derive(Default)]
pub struct Channel {
    pub number: u16,
    pub state: State,
    pub mode: Mode,
    /// The message that is arriving.
    pub content: Option<Content>,
    /// The prefetch of each new consumer, where 0 means no limit.
    pub prefetch: u16,
    /// The queue that an empty name stands for.
    pub last_queue: Option<Arc<str>>,
    /// The subscriptions that basic.get uses, by queue and no-ack.
    pub fetchers: HashMap<(DurableId, bool), u64>,
    /// The queue behind direct reply-to, and its consumer.
    pub reply_queue: Option<(Arc<Queue>, u64)>,
    /// The tags of its consumers of the queue that it is deleting. Clients expect to hear of them after delete-ok.
    pub deleted_consumers: Vec<Box<[u8]>>,
    /// The auto-delete queues that it has stopped consuming. That may have deleted them, and every shard must know
    /// so before the channel's next method.
    pub left_queues: Vec<Arc<Queue>>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum State {
    #[default]
    Open,
    /// Its consumers and deliveries have been released, and only the close handshake is left.
    Released,
    Closed,
}

#[derive(Default)]
pub enum Mode {
    #[default]
    Plain,
    Confirming,
    Transactional(Transaction),
}

impl Channel {
    /// Notes that a consumer of this queue has ended.
    pub fn leave(&mut self, queue: Option<Arc<Queue>>) {
        self.left_queues.extend(queue.filter(|queue| queue.is_auto_delete));
    }

    pub fn transaction(&mut self) -> Outcome<&mut Transaction> {
        match &mut self.mode {
            Mode::Transactional(transaction) => Ok(transaction),
            _ => Err(fault!(PreconditionFailed, "channel is not transactional")),
        }
    }

    #[inline]
    pub fn held_bytes(&self) -> usize {
        let transaction = if let Mode::Transactional(transaction) = &self.mode { transaction.bytes } else { 0 };
        transaction + self.content.as_ref().map_or(0, |content| content.bytes.capacity())
    }
}

/// A message in the broker's encoding, as far as it has arrived.
pub struct Content {
    pub bytes: Vec<u8>,
    pub is_mandatory: bool,
    /// How much of the body is still to come, once the header has said.
    pub missing: Option<usize>,
}
