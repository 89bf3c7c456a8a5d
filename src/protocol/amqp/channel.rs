//! Holds one channel's state, with its unfinished message and its transaction. Acting on frames is left to `dispatch`.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;

use super::fault::{Fault, fault};
use super::unacked::Delivered;
use crate::catalog::{DurableId, Queue};
use crate::message::{Disposition, Message};

/// The most bytes of messages in a transaction, unless one alone is larger.
const MAX_BYTES: usize = 256 * 1024 * 1024;
/// What a message in a transaction costs beside its bytes.
pub const OVERHEAD: usize = 64;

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
    pub fn new(number: u16) -> Self {
        Self { number, ..Self::default() }
    }

    pub fn transaction(&mut self) -> Result<&mut Transaction, Fault> {
        match &mut self.mode {
            Mode::Transactional(transaction) => Ok(transaction),
            _ => Err(fault!(PreconditionFailed, "channel is not transactional")),
        }
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.state == State::Closed
    }

    #[inline]
    pub fn held_bytes(&self) -> usize {
        let transaction = if let Mode::Transactional(transaction) = &self.mode { transaction.bytes } else { 0 };
        transaction + self.content.as_ref().map_or(0, Content::held_bytes)
    }
}

/// A message in the broker's encoding, as far as it has arrived.
pub struct Content {
    pub bytes: Vec<u8>,
    pub is_mandatory: bool,
    /// How much of the body is still to come, once the header has said.
    pub missing: Option<usize>,
}

impl Content {
    #[inline]
    pub fn held_bytes(&self) -> usize {
        self.bytes.capacity()
    }
}

#[derive(Default)]
pub struct Transaction {
    /// Each message, and whether it is mandatory.
    pub publishes: VecDeque<(Box<[u8]>, bool)>,
    pub bytes: usize,
    /// Why the commit fails. It is reported once the messages that were sent before have their answers.
    pub fault: Option<Fault>,
    pub settlements: VecDeque<Settlement>,
}

impl Transaction {
    pub fn push(&mut self, message: Message<'_>, is_mandatory: bool) -> Result<(), Fault> {
        let size = OVERHEAD + message.as_bytes().len();
        if self.bytes > 0 && self.bytes + size > MAX_BYTES {
            return Err(fault!(
                PreconditionFailed,
                "the transaction is larger than {MAX_BYTES} bytes; commit more often"
            ));
        }
        self.bytes += size;
        self.publishes.push_back((message.as_bytes().into(), is_mandatory));
        Ok(())
    }
}

/// What a client has said of one delivery.
#[derive(Clone, Copy)]
pub struct Settlement {
    pub tag: u64,
    pub delivered: Delivered,
    pub disposition: Disposition,
}
