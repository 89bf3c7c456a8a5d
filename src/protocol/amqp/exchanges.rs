//! Owns a shard's routes, which its AMQP connections and its partition's dead letters share.

use std::cell::RefCell;

use super::routes::Routes;
use super::{bridge, death};
use crate::catalog::{CatalogCache, Change, Definition};
use crate::context::Context;
use crate::message::Message;
use crate::message::amqp::Envelope;
use crate::partition::{Death, QueueProtocol, Recipients, Terms};

/// The broker may route a dead letter during any call, so nobody borrows the routes across one.
#[derive(Default)]
pub struct Exchanges(pub(super) RefCell<Routes>);

impl QueueProtocol for Exchanges {
    fn terms(&self, message: Message<'_>) -> Terms {
        let properties = Envelope::of(message).properties;
        Terms { is_persistent: properties.is_persistent(), ttl: properties.ttl(), priority: properties.priority() }
    }

    fn wrap(&self, message: Message<'_>, out: &mut Vec<u8>) {
        bridge::envelope_for(message, out);
        out.extend_from_slice(message.payload());
    }

    fn dead_letter(&self, cx: &mut Context, catalog: &CatalogCache, death: Death<'_>, out: &mut Vec<u8>) -> Recipients {
        let mut effort = 0;
        let recipients = death::write_letter(&mut self.0.borrow_mut(), catalog, death, out, &mut effort);
        cx.budget.spend_on_matching(effort);
        recipients
    }

    fn apply(&self, cx: &Context, catalog: &CatalogCache, change: &Change) {
        let routes = &mut *self.0.borrow_mut();
        match change {
            Change::Defined(Definition::Exchange(exchange)) => routes.add_exchange(exchange.clone()),
            Change::Undefined(Definition::Exchange(exchange)) => routes.remove_exchange(&exchange.resource),
            Change::Defined(Definition::Queue(queue)) => routes.add_queue(queue, queue.resource.owner(&cx.placement)),
            Change::Undefined(Definition::Queue(queue)) => routes.remove_queue(&queue.resource),
            Change::Defined(Definition::Binding(binding)) if !binding.source.is_bridge() => routes
                .bind(binding, |id| {
                    catalog.topology().queue(id).expect("a binding has both its ends").resource.owner(&cx.placement)
                }),
            Change::Undefined(Definition::Binding(binding)) if !binding.source.is_bridge() => routes.unbind(binding),
            _ => {}
        }
    }
}
