//! Owns a shard's routes, which its AMQP connections and its partition's dead letters and scheduled messages share.

use std::cell::RefCell;

use super::due::DueRouter;
use super::routes::Routes;
use super::{bridge, death, scheduling};
use crate::catalog::{CatalogCache, Change};
use crate::context::Context;
use crate::message::Message;
use crate::message::amqp::Envelope;
use crate::message::stored::OrderKey;
use crate::partition::{Death, QueueProtocol, Recipients, Terms};

/// The broker may route a dead letter during any call, so nobody borrows the routes across one.
#[derive(Default)]
pub struct Exchanges(pub(super) RefCell<Routes>, RefCell<DueRouter>);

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
        let routes = &mut *self.0.borrow_mut();
        let recipients = death::write_letter(routes, catalog, &cx.placement, death, out);
        cx.budget.spend_on_matching(std::mem::take(&mut routes.effort));
        recipients
    }

    fn order_key(&self, message: Message<'_>, header: Option<&str>) -> Option<OrderKey> {
        scheduling::order_key(Envelope::of(message).properties, header)
    }

    fn route_due(
        &self,
        cx: &mut Context,
        catalog: &CatalogCache,
        message: Message<'_>,
        out: &mut Vec<u8>,
    ) -> Option<Recipients> {
        let routes = &mut *self.0.borrow_mut();
        let recipients = self.1.borrow_mut().route(routes, catalog, message, out);
        cx.budget.spend_on_matching(std::mem::take(&mut routes.effort));
        recipients
    }

    fn apply(&self, cx: &Context, catalog: &CatalogCache, change: &Change) {
        self.0.borrow_mut().apply(change, catalog, &cx.placement);
    }
}
