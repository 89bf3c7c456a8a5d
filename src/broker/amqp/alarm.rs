//! A full disk. An AMQP publisher may not be listening for refusals, so its messages wait and it is blocked.
//!
//! The messages are *parked* beside the gate, where they hold up nobody else. Their publishers are told at once, but
//! are read on until much is parked, so that one who heeds the news can still acknowledge and close.

use std::time::Duration;

use tracing::warn;

use crate::broker::Broker;
use crate::broker::connection::Slot;
use crate::broker::gate::Gate;
use crate::broker::mesh::Control;
use crate::broker::outbox::Notice;
use crate::broker::placement::ShardId;
use crate::broker::ticket::Ticket;
use crate::message::{ConnectionId, Parcel};

const MAX_PARKED: usize = 8 * 1024 * 1024;
const RETRY_AFTER: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Alarm {
    #[default]
    Clear,
    /// Messages are parked.
    Short,
    /// No more may be.
    Full,
}

impl Broker {
    /// Whether a disk is so full that AMQP publishers are blocked.
    pub fn has_alarm(&self) -> bool {
        !self.amqp.short.is_empty()
    }

    #[inline]
    pub(in crate::broker) fn has_parked(&self) -> bool {
        !self.amqp.parked.is_empty()
    }

    #[cold]
    pub(in crate::broker) fn park(&mut self, origin: ShardId, ticket: Ticket, parcel: &Parcel<'_>) {
        self.amqp.parked_bytes += Gate::OVERHEAD + parcel.size();
        self.amqp.parked.push_back((origin, ticket, parcel.hold()));
        self.update_alarm();
        // Some clients send nothing at all while blocked, so no connection is told that has no message waiting.
        if self.amqp.parked_publishers.insert(parcel.publisher) {
            self.tell(origin, Control::Parked(parcel.publisher));
        }
    }

    /// Stores what the disk now has room for, and tells every shard how things stand. Call once a turn.
    pub(in crate::broker) fn unpark(&mut self) {
        while self.gate.waiting.is_empty()
            && self.is_serving()
            && !self.is_busy()
            && let Some((origin, ticket, message)) = self.amqp.parked.pop_front()
        {
            self.connections.budget.spend_on_input(message.as_bytes().len());
            if !self.take_in_if_room(origin, &ticket, &message.parcel()) {
                self.amqp.parked.push_front((origin, ticket, message));
                break;
            }
            self.after_message();
            self.amqp.parked_bytes -= Gate::OVERHEAD + message.as_bytes().len();
            self.has_more = true;
        }
        self.amqp.unpark_at = self.has_parked().then(|| self.now + RETRY_AFTER);
        self.update_alarm();
    }

    /// Gives up the messages that the disk still has no room for, as the broker stops.
    pub(in crate::broker) fn drop_parked(&mut self) {
        if let count @ 1.. = std::mem::take(&mut self.amqp.parked).len() {
            warn!(shard = %self.shard, "the disk is full, so {count} unconfirmed AMQP message(s) are lost; free some space");
        }
    }

    fn update_alarm(&mut self) {
        let alarm = match self.amqp.parked_bytes {
            0 => Alarm::Clear,
            1..MAX_PARKED => Alarm::Short,
            _ => Alarm::Full,
        };
        if std::mem::replace(&mut self.amqp.alarm, alarm) != alarm {
            if alarm == Alarm::Clear {
                (self.amqp.parked, self.amqp.parked_publishers) = Default::default();
            }
            self.placement.shards().for_each(|shard| self.tell(shard, Control::Alarm(alarm)));
        }
    }

    pub(in crate::broker) fn on_alarm(&mut self, owner: ShardId, alarm: Alarm) {
        for (shards, is_in) in
            [(&mut self.amqp.short, alarm != Alarm::Clear), (&mut self.amqp.full, alarm == Alarm::Full)]
        {
            if is_in { shards.insert(owner) } else { shards.remove(owner) }
        }
        let concerned = self.connections.iter().filter(|(_, it)| it.amqp.as_ref().is_some_and(|it| it.is_blocked));
        for slot in concerned.map(|(slot, _)| slot).collect::<Vec<_>>() {
            self.tell_of_alarm(slot);
        }
        self.wake_held_back();
    }

    pub(in crate::broker) fn on_parked(&mut self, publisher: ConnectionId) {
        if let Some(slot) = self.connections.find(publisher) {
            self.tell_of_alarm(slot);
        }
    }

    pub(super) fn tell_of_alarm(&mut self, slot: Slot) {
        let is_blocked = self.has_alarm();
        if std::mem::replace(&mut self.connections[slot].amqp().is_blocked, is_blocked) != is_blocked {
            self.connections.outbox(slot).notify(&self.no_label, Notice::Blocked(is_blocked));
        }
    }
}
