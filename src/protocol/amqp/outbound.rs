//! Holds the state that a connection's conversation and its encoder share: consumers, deliveries and confirms.
//!
//! The broker may call the encoder during any call, so nobody borrows this state across a call to the broker.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;

use super::confirms::Confirms;
use super::unacked::Unacked;
use crate::catalog::{DurableId, Queue};
use crate::config::QueueKind;

#[derive(Default)]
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
    /// The channels that must be closed because a delivery has timed out, each with that delivery's queue.
    pub timed_out: BTreeMap<u16, Arc<Queue>>,
}

#[derive(Default)]
pub struct OutboundChannel {
    pub last_tag: u64,
    pub unacked: Unacked,
    /// The subscriptions' numbers, by consumer tag.
    pub consumers: BTreeMap<Box<[u8]>, u64>,
    pub subscriptions: BTreeSet<u64>,
    pub confirms: Confirms,
}

pub struct Subscription {
    pub channel: u16,
    /// It is `None` if the subscription takes the queue messages of subjects.
    pub queue: Option<Arc<Queue>>,
    /// The type of its queue, which says what header the broker adds to a delivery.
    pub kind: QueueKind,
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

impl Outbound {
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

    pub fn queue_of(&self, serial: u64) -> Option<Arc<Queue>> {
        self.subscriptions.get(&serial)?.queue.clone()
    }

    /// Frees the tags of a channel's consumers of one queue, so that the encoder does not announce their end.
    pub fn take_consumers(&mut self, channel: u16, queue: DurableId) -> Vec<Box<[u8]>> {
        let mut consumers = std::mem::take(&mut self.channel(channel).consumers);
        let taken = consumers.extract_if(.., |_, serial| self.queue_of(*serial).is_some_and(|it| it.id == queue));
        let tags = taken.map(|(tag, _)| tag).collect();
        self.channel(channel).consumers = consumers;
        tags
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
        if subscription.is_ended && subscription.unsettled == 0 {
            self.remove(serial);
        }
    }

    /// Forgets a subscription, so that the encoder writes no more of its messages.
    pub fn remove(&mut self, serial: u64) -> Option<Subscription> {
        let subscription = self.subscriptions.remove(&serial)?;
        self.channel(subscription.channel).subscriptions.remove(&serial);
        Some(subscription)
    }

    /// Forgets a channel that has no subscriptions left.
    pub fn close(&mut self, channel: u16) {
        self.timed_out.remove(&channel);
        self.unconfirmed -= self.channels.remove(&channel).map_or(0, |state| state.confirms.len());
    }
}
