//! Works out where a queue's dead letters go, and writes the history that they take along.

use std::mem;
use std::sync::Arc;

use super::routes::{Lookup, Route, Routes};
use super::scheduling::{Hold, keeper};
use crate::catalog::{CatalogCache, DurableId, Resource};
use crate::message::amqp::{Envelope, Property, Table, TableBuilder, Value};
use crate::message::{Message, Notes};
use crate::partition::store::Cause;
use crate::partition::{Death, Origin, Recipients};
use crate::placement::Placement;
use crate::time::Time;

/// Says where a dead letter in a queue of `host` came from, and replaces `out` with the message as it was there.
///
/// It reads the broker's own notes, so a message that merely has a dead letter's headers has no origin.
pub fn origin(letter: Message<'_>, host: &Arc<str>, out: &mut Vec<u8>) -> Option<Origin> {
    let (Notes { source, bcc, .. }, envelope) = (Notes::of(letter), Envelope::of(letter));
    // The broker wrote the whole `x-death` of a message that has a source.
    let (name, death) = (source?.into(), deaths(envelope.properties.headers()).next()?);
    let (exchange, routing_key) = (death.get("exchange")?.text()?, death.get("routing-keys")?.items().next()?.text()?);
    Envelope { exchange, routing_key, ..envelope }.encode(&[], out);
    Notes { bcc, ..Notes::default() }.finish(letter.payload(), out);
    Some(Origin::Queue(Resource { host: host.clone(), name }))
}

/// Replaces `out` with a dead message as it is to arrive, and gives the queues that it goes to.
pub fn write_letter(
    routes: &mut Routes,
    catalog: &CatalogCache,
    placement: &Placement,
    death: Death<'_>,
    out: &mut Vec<u8>,
) -> Recipients {
    let Death { queue, config, message, cause, at: now } = death;
    let exchange = config.dead_letter_exchange.as_deref().unwrap_or_default();
    let (mut old, notes, mut cleaned) = (Envelope::of(message), Notes::of(message), Vec::new());
    // A publisher's account of earlier deaths may be made up, or copied from a delivery, so the history starts again.
    if notes.source.is_none() && old.properties.headers().iter().any(|(name, _)| is_history(name)) {
        let own: TableBuilder = old.properties.headers().iter().filter(|(name, _)| !is_history(name)).collect();
        old.properties = old.properties.with(&[(Property::Headers, Some(own.as_table().as_bytes()))], &mut cleaned);
    }
    let (headers, mut properties) = (with_death(&old, &queue.resource.name, reason(cause), now), Vec::new());
    let changes = [(Property::Headers, Some(headers.as_table().as_bytes())), (Property::Expiration, None)];
    let routing_key = config.dead_letter_key.as_deref().unwrap_or(old.routing_key);
    let envelope = Envelope { exchange, routing_key, properties: old.properties.with(&changes, &mut properties) };
    // A dead-letter key replaces those in `BCC` and `CC` too, though the header `CC` stays.
    let bcc = if config.dead_letter_key.is_none() { notes.bcc } else { Vec::new() };
    let uses_cc = config.dead_letter_key.is_none() && is_cc_in_force(&old);
    let mut others: TableBuilder = headers.as_table().iter().filter(|(name, _)| uses_cc || *name != b"CC").collect();
    if !bcc.is_empty() {
        others = others.with_array("BCC", bcc.iter().map(Value::from_text));
    }
    envelope.encode(&[], out);
    let letter = Notes { source: Some(&queue.resource.name), bcc, ..Notes::default() }.finish(message.payload(), out);

    let (host, mut bytes, mut found) = (routes.host(&queue.resource.host), Vec::new(), Vec::new());
    let properties = envelope.properties.with(&[(Property::Headers, Some(others.as_table().as_bytes()))], &mut bytes);
    let lookup = Lookup { catalog, host, is_dead_letter: true };
    let route = routes.route(lookup, &Envelope { properties, ..envelope }, &mut found);
    // A letter that returned to a queue where it has died, with no rejection since, would circle for ever.
    let since_rejection = deaths(headers.as_table()).take_while(|&death| text(death, "reason") != b"rejected");
    let mut cycle = Vec::from_iter(since_rejection.filter_map(|death| routes.queue(host, text(death, "queue"))));
    cycle.sort_unstable();
    let onward = found.iter().filter(|(_, id)| cycle.binary_search(id).is_err());
    let targets = Vec::from_iter(onward.map(|&(owner, id)| (owner, Some(id))));
    let mut to = Recipients { has_cycle: targets.len() < found.len(), targets, scheduled: Vec::new() };
    if let Route::Later(_) = route
        && let Some(hold) = Hold::in_exchanges(mem::take(&mut routes.delayed_by), properties)
    {
        // No user publishes a dead letter.
        hold.attach(letter, &queue.resource.host, "", &mut to.scheduled);
        to.targets.push((keeper(placement, &queue.resource.host, exchange), Some(DurableId::SCHEDULED)));
    }
    to
}

/// Whether a header is one of those in which the broker tells of a message's deaths.
fn is_history(name: &[u8]) -> bool {
    name == b"x-death" || name.starts_with(b"x-first-death-") || name.starts_with(b"x-last-death-")
}

fn reason(cause: Cause) -> &'static str {
    match cause {
        Cause::Expired => "expired",
        Cause::MaxDeliveries => "delivery_limit",
        Cause::Rejected => "rejected",
        Cause::Overflow | Cause::Shoveled | Cause::Due => "maxlen",
    }
}

/// Gives the entries of `x-death`, the latest first.
fn deaths(headers: Table<'_>) -> impl Iterator<Item = Table<'_>> {
    headers.get("x-death").into_iter().flat_map(Value::items).filter_map(Value::table)
}

/// Whether no dead-letter key has replaced the message's keys.
pub fn is_cc_in_force(envelope: &Envelope<'_>) -> bool {
    let keys = [envelope.routing_key].into_iter().chain(envelope.keys_in("CC"));
    let at_last_death = deaths(envelope.properties.headers()).next().and_then(|death| death.get("routing-keys"));
    at_last_death.is_none_or(|earlier| earlier.items().filter_map(Value::text).eq(keys))
}

fn text<'a>(table: Table<'a>, name: &str) -> &'a [u8] {
    table.get(name).and_then(Value::text).unwrap_or_default()
}

/// Gives a message's headers with one more death. `x-death` has one counted entry for each queue and reason.
fn with_death(envelope: &Envelope<'_>, queue: &str, reason: &str, now: Time) -> TableBuilder {
    let headers = envelope.properties.headers();
    let is_same =
        |death: &Table<'_>| text(*death, "queue") == queue.as_bytes() && text(*death, "reason") == reason.as_bytes();
    let latest = match deaths(headers).find(is_same) {
        Some(earlier) => {
            let count = earlier.get("count").and_then(Value::integer).unwrap_or(1).saturating_add(1);
            let others: TableBuilder = earlier.iter().filter(|(name, _)| *name != b"count").collect();
            others.with_integer("count", count)
        }
        None => {
            let expiration = envelope.properties.get(Property::Expiration);
            let keys =
                [envelope.routing_key].into_iter().chain(envelope.keys_in("CC").filter(|_| is_cc_in_force(envelope)));
            expiration
                .into_iter()
                .fold(TableBuilder::default(), |death, it| death.with_text("original-expiration", it))
                .with_integer("count", 1)
                .with_text("reason", reason)
                .with_text("queue", queue)
                .with_timestamp("time", now.0 / 1000)
                .with_text("exchange", envelope.exchange)
                .with_array("routing-keys", keys.map(Value::from_text))
        }
    };
    let is_replaced = |name: &[u8]| name == b"x-death" || name.starts_with(b"x-last-death-");
    let kept: TableBuilder = headers.iter().filter(|(name, _)| !is_replaced(name)).collect();
    let earlier = deaths(headers).filter(|death| !is_same(death)).map(Value::from_table);
    let mut new = kept.with_array("x-death", [latest.as_value()].into_iter().chain(earlier));
    for which in ["first", "last"].into_iter().skip(headers.get("x-first-death-reason").is_some().into()) {
        new = new
            .with_text(&format!("x-{which}-death-exchange"), envelope.exchange)
            .with_text(&format!("x-{which}-death-queue"), queue)
            .with_text(&format!("x-{which}-death-reason"), reason);
    }
    new
}
