//! What a partition is lent while it works.

use std::time::Duration;

use super::store::Cause;
use crate::catalog::{CatalogCache, Change, DurableId, Queue, QueueConfig};
use crate::context::Context;
use crate::message::Message;
use crate::message::stored::OrderKey;
use crate::placement::ShardId;
use crate::routing::Routing;
use crate::time::Time;

/// The partition only asks questions of routing and the catalog. They are mutable because they cache their answers.
pub struct Env<'a> {
    pub cx: &'a mut Context,
    pub routing: &'a mut Routing,
    pub catalog: &'a mut CatalogCache,
    pub protocol: &'a dyn QueueProtocol,
}

/// What only the protocol that declares named queues can say of their messages, whose format is its own.
pub trait QueueProtocol {
    /// Reads what the publisher of a message for a named queue has chosen.
    fn terms(&self, message: Message<'_>) -> Terms;

    /// Replaces `out` with a subject's or a channel's message, as a named queue holds it.
    fn wrap(&self, message: Message<'_>, out: &mut Vec<u8>);

    /// Replaces `out` with the dead letter of a queue's message, and finds the queues that it goes to.
    fn dead_letter(&self, cx: &mut Context, catalog: &CatalogCache, death: Death<'_>, out: &mut Vec<u8>) -> Recipients;

    /// Gives the order key of a message for a named queue, from its own header for that or else from `header`.
    fn order_key(&self, message: Message<'_>, header: Option<&str>) -> Option<OrderKey>;

    /// Replaces `out` with a scheduled message as its queues get it, and finds those. Gives `None` if its publisher
    /// may no longer send it.
    fn route_due(
        &self,
        cx: &mut Context,
        catalog: &CatalogCache,
        message: Message<'_>,
        out: &mut Vec<u8>,
    ) -> Option<Recipients>;

    /// Takes note of a change that the catalog has had.
    fn apply(&self, cx: &Context, catalog: &CatalogCache, change: &Change);
}

pub struct Terms {
    pub is_persistent: bool,
    pub ttl: Option<Duration>,
    pub priority: Option<u8>,
}

pub struct Death<'a> {
    pub queue: &'a Queue,
    pub config: &'a QueueConfig,
    pub message: Message<'a>,
    pub cause: Cause,
    /// What the system's clock shows.
    pub at: Time,
}

/// Where a dead letter goes.
#[derive(Default)]
pub struct Recipients {
    /// Each is a shard, with a named queue there unless the letter goes to its address.
    pub targets: Vec<(ShardId, Option<DurableId>)>,
    /// Some queue is left out, because the letter would go round for ever.
    pub has_cycle: bool,
    /// The letter as the target [`DurableId::SCHEDULED`] gets it, if an exchange delays it.
    pub scheduled: Vec<u8>,
}
