//! What a connection's conversation and its encoder both keep track of.
//!
//! The broker may call the encoder at any time, so nobody holds the ledger across a call to the broker.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::confirms::Confirms;
use super::handshake::FIRST_FRAME_MAX;
use crate::catalog::{DurableId, Queue};
use crate::message::stored::MessageId;

pub struct Ledger {
    pub frame_max: usize,
    pub hears_of_cancels: bool,
    pub hears_of_blocking: bool,
    /// Of the open channels.
    pub books: HashMap<u16, Book>,
    /// By their numbers, which are their labels. Each stays until its last message has been encoded.
    pub subscriptions: HashMap<u64, Subscription>,
    /// How many publishes all the books have not yet confirmed.
    pub unconfirmed: usize,
}

#[derive(Default)]
pub struct Book {
    pub last_tag: u64,
    /// By delivery tag.
    pub unacknowledged: BTreeMap<u64, Delivered>,
    /// The subscriptions' numbers, by consumer tag.
    pub consumers: HashMap<Box<[u8]>, u64>,
    subscriptions: HashSet<u64>,
    pub confirms: Confirms,
}

#[derive(Clone, Copy)]
pub struct Delivered {
    pub subscription: u64,
    pub id: MessageId,
}

pub struct Subscription {
    pub channel: u16,
    /// `None` if it takes the queue messages of subjects.
    pub queue: Option<Arc<Queue>>,
    /// Whether a redelivery says in a header how many came before it.
    pub counts_deliveries: bool,
    pub role: Role,
}

pub enum Role {
    /// With its consumer tag.
    Consumer(Box<[u8]>),
    /// With how many messages its next one leaves waiting.
    Fetcher(u32),
}

impl Default for Ledger {
    fn default() -> Self {
        let (hears_of_cancels, hears_of_blocking, books, subscriptions, unconfirmed) = Default::default();
        Self { frame_max: FIRST_FRAME_MAX, hears_of_cancels, hears_of_blocking, books, subscriptions, unconfirmed }
    }
}

impl Ledger {
    pub fn open(&mut self, channel: u16) {
        self.books.insert(channel, Book::default());
    }

    #[inline]
    pub fn book(&mut self, channel: u16) -> &mut Book {
        self.books.get_mut(&channel).expect("the channel is open")
    }

    pub fn add(&mut self, serial: u64, subscription: Subscription) {
        let book = self.book(subscription.channel);
        book.subscriptions.insert(serial);
        if let Role::Consumer(tag) = &subscription.role {
            book.consumers.insert(tag.clone(), serial);
        }
        self.subscriptions.insert(serial, subscription);
    }

    pub fn find_consumer(&mut self, channel: u16, tag: &[u8]) -> Option<(u64, Option<Arc<Queue>>)> {
        let serial = *self.book(channel).consumers.get(tag)?;
        Some((serial, self.subscriptions.get(&serial)?.queue.clone()))
    }

    /// Frees the tags of a channel's consumers of one queue, so that the encoder does not announce their end.
    pub fn take_consumers(&mut self, channel: u16, queue: DurableId) -> Vec<Box<[u8]>> {
        let is_its =
            |serial: &u64| self.subscriptions.get(serial).and_then(|it| Some(it.queue.as_ref()?.id)) == Some(queue);
        let consumers = self.books.get_mut(&channel).map(|book| book.consumers.extract_if(|_, serial| is_its(serial)));
        consumers.into_iter().flatten().map(|(tag, _)| tag).collect()
    }

    pub fn remove(&mut self, serial: u64) {
        if let Some(Subscription { channel, .. }) = self.subscriptions.remove(&serial) {
            self.book(channel).subscriptions.remove(&serial);
        }
    }

    /// Gives the subscriptions that may have messages, with the queues of those that still consume.
    pub fn close(&mut self, channel: u16) -> BTreeMap<u64, Option<Arc<Queue>>> {
        let book = self.books.remove(&channel).unwrap_or_default();
        self.unconfirmed -= book.confirms.len();
        let mut all = BTreeMap::new();
        all.extend(book.unacknowledged.values().map(|delivered| (delivered.subscription, None)));
        for serial in book.subscriptions {
            let consumer = self.subscriptions.remove(&serial).filter(|it| matches!(it.role, Role::Consumer(_)));
            all.insert(serial, consumer.and_then(|consumer| consumer.queue));
        }
        all
    }

    /// Makes the encoder say nothing more.
    pub fn close_all(&mut self) {
        *self = Self::default();
    }

    /// What can grow with the client's input alone.
    pub fn held_bytes(&self) -> usize {
        self.unconfirmed * Confirms::BYTES_EACH
    }
}
