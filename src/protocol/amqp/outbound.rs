//! Holds the state that a connection's conversation and its encoder share: consumers, deliveries and confirms.
//!
//! The broker may call the encoder during any call, so nobody borrows this state across a call to the broker.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::confirms::Confirms;
use super::unacked::Unacked;
use crate::catalog::{DurableId, Queue};

/// The largest frame before the two sides have agreed.
const FIRST_FRAME_MAX: usize = 16 * 1024;

pub struct Outbound {
    pub frame_max: usize,
    pub wants_cancels: bool,
    pub wants_blocked: bool,
    /// The open channels, by number.
    pub channels: HashMap<u16, OutboundChannel>,
    /// The subscriptions by their numbers, which are their labels. Each stays until it has ended and is settled.
    pub subscriptions: HashMap<u64, Subscription>,
    /// How many publishes are not yet confirmed, on all channels together.
    pub unconfirmed: usize,
}

#[derive(Default)]
pub struct OutboundChannel {
    pub last_tag: u64,
    pub unacked: Unacked,
    /// The subscriptions' numbers, by consumer tag.
    pub consumers: HashMap<Box<[u8]>, u64>,
    subscriptions: HashSet<u64>,
    pub confirms: Confirms,
}

pub struct Subscription {
    pub channel: u16,
    /// It is `None` if the subscription takes the queue messages of subjects.
    pub queue: Option<Arc<Queue>>,
    /// Whether a redelivery says in a header how many came before it.
    pub counts_deliveries: bool,
    pub role: Role,
    /// How many of its deliveries the broker has yet to be told the fate of, including those in a transaction.
    pub unsettled: usize,
    /// It gets no more messages, and is kept only until its deliveries are settled.
    pub is_ended: bool,
}

pub enum Role {
    /// It serves basic.consume, under this consumer tag.
    Consumer(Box<[u8]>),
    /// It serves basic.get, and its next message leaves this many waiting.
    Fetcher(u32),
}

impl Default for Outbound {
    fn default() -> Self {
        let (wants_cancels, wants_blocked, channels, subscriptions, unconfirmed) = Default::default();
        Self { frame_max: FIRST_FRAME_MAX, wants_cancels, wants_blocked, channels, subscriptions, unconfirmed }
    }
}

impl Outbound {
    pub fn open(&mut self, channel: u16) {
        self.channels.insert(channel, OutboundChannel::default());
    }

    #[inline]
    pub fn channel(&mut self, channel: u16) -> &mut OutboundChannel {
        self.channels.get_mut(&channel).expect("the channel is open")
    }

    pub fn add(&mut self, serial: u64, subscription: Subscription) {
        let state = self.channel(subscription.channel);
        state.subscriptions.insert(serial);
        if let Role::Consumer(tag) = &subscription.role {
            state.consumers.insert(tag.clone(), serial);
        }
        self.subscriptions.insert(serial, subscription);
    }

    pub fn find_consumer(&mut self, channel: u16, tag: &[u8]) -> Option<(u64, Option<Arc<Queue>>)> {
        let serial = *self.channel(channel).consumers.get(tag)?;
        Some((serial, self.subscriptions.get(&serial)?.queue.clone()))
    }

    /// Frees the tags of a channel's consumers of one queue, so that the encoder does not announce their end.
    pub fn take_consumers(&mut self, channel: u16, queue: DurableId) -> Vec<Box<[u8]>> {
        let is_its =
            |serial: &u64| self.subscriptions.get(serial).and_then(|it| Some(it.queue.as_ref()?.id)) == Some(queue);
        let consumers =
            self.channels.get_mut(&channel).map(|state| state.consumers.extract_if(|_, serial| is_its(serial)));
        consumers.into_iter().flatten().map(|(tag, _)| tag).collect()
    }

    /// Notes that a subscription's last message has been encoded.
    pub fn end(&mut self, serial: u64) {
        self.subscriptions.entry(serial).and_modify(|it| it.is_ended = true);
        self.count_settled(serial, 0);
    }

    /// Counts deliveries as settled, and forgets a subscription that has ended once it has no others.
    pub fn count_settled(&mut self, serial: u64, count: usize) {
        let Some(subscription) = self.subscriptions.get_mut(&serial) else { return };
        subscription.unsettled -= count;
        if let Subscription { channel, is_ended: true, unsettled: 0, .. } = *subscription {
            self.subscriptions.remove(&serial);
            self.channel(channel).subscriptions.remove(&serial);
        }
    }

    /// Forgets a channel. Gives its subscriptions, oldest first, with the queues of those that still consume.
    pub fn close(&mut self, channel: u16) -> Vec<(u64, Option<Arc<Queue>>)> {
        let state = self.channels.remove(&channel).unwrap_or_default();
        self.unconfirmed -= state.confirms.len();
        let mut all = Vec::from_iter(state.subscriptions.into_iter().map(|serial| {
            let consumer =
                self.subscriptions.remove(&serial).filter(|it| !it.is_ended && matches!(it.role, Role::Consumer(_)));
            (serial, consumer.and_then(|consumer| consumer.queue))
        }));
        all.sort_unstable_by_key(|&(serial, _)| serial);
        all
    }

    /// Forgets every channel, so that the encoder writes nothing more.
    pub fn close_all(&mut self) {
        *self = Self::default();
    }

    /// Gives the memory that a client can make grow just by sending.
    pub fn held_bytes(&self) -> usize {
        self.unconfirmed * Confirms::BYTES_EACH
    }
}
