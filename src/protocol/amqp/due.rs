//! Routes a scheduled message that is due, if its publisher may still send it.

use std::sync::Arc;

use super::death::is_cc_in_force;
use super::rights::Rights;
use super::routes::{Lookup, Routes};
use super::scheduling;
use crate::access::Right;
use crate::catalog::{CatalogCache, Resource};
use crate::message::amqp::{Envelope, Property, TableBuilder, Value};
use crate::message::{Message, Notes};
use crate::partition::Recipients;

/// The rights of the latest message's publisher in its virtual host, since the next message mostly has the same.
#[derive(Default)]
pub struct DueRouter {
    host: Arc<str>,
    rights: Rights,
}

impl DueRouter {
    /// Replaces `out` with the message as its queues get it, and finds those. Gives `None` if it is forbidden.
    pub fn route(
        &mut self,
        routes: &mut Routes,
        catalog: &CatalogCache,
        message: Message<'_>,
        out: &mut Vec<u8>,
    ) -> Option<Recipients> {
        let Notes { schedule, source, bcc, mut delayed_by, .. } = Notes::of(message);
        let (schedule, envelope) = (schedule?, Envelope::of(scheduling::detach(message, out)));
        let (host, exchange) = schedule.exchange?;
        if *self.host != *host {
            *self = Self { host: host.into(), rights: Rights::default() };
        }
        // A dead letter has no publisher. Whoever gave its queue that exchange needed the right to.
        if source.is_none() {
            let keys = [envelope.routing_key].into_iter().chain(envelope.keys_in("CC")).chain(bcc.iter().copied());
            self.may_publish(catalog, (schedule.user, exchange), keys, &mut routes.effort).then_some(())?;
        }

        let uses_cc = source.is_none() || is_cc_in_force(&envelope);
        let mut headers: TableBuilder =
            envelope.properties.headers().iter().filter(|(name, _)| uses_cc || *name != b"CC").collect();
        if !bcc.is_empty() {
            headers = headers.with_array("BCC", bcc.iter().map(Value::from_text));
        }
        let (mut bytes, mut found) = (Vec::new(), Vec::new());
        let changes = [(Property::Headers, Some(headers.as_table().as_bytes()))];
        let properties = envelope.properties.with(&changes, &mut bytes);
        if delayed_by.is_empty() {
            delayed_by.push(exchange.as_bytes());
        }
        let lookup = Lookup { catalog, host: routes.host(&self.host), is_dead_letter: source.is_some() };
        routes.route_due(lookup, &delayed_by, &Envelope { properties, ..envelope }, &mut found);
        let targets = found.into_iter().map(|(owner, id)| (owner, Some(id))).collect();
        Some(Recipients { targets, ..Recipients::default() })
    }

    fn may_publish<'k>(
        &mut self,
        catalog: &CatalogCache,
        (user, exchange): (&str, &str),
        mut keys: impl Iterator<Item = &'k [u8]>,
        effort: &mut usize,
    ) -> bool {
        let Some(user) = catalog.users().holder(user).filter(|user| !user.disabled) else { return false };
        let name = if exchange.is_empty() { "amq.default" } else { exchange };
        if !self.rights.has(user, &self.host, Right::Write, name.as_bytes(), effort) {
            return false;
        }
        user.topics.is_empty() || {
            let exchange = Resource { host: self.host.clone(), name: exchange.into() };
            keys.all(|key| self.rights.has_topic((user, catalog), &exchange, Right::Write, key, effort))
        }
    }
}
