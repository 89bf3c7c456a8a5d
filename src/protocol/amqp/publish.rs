//! Handles basic.publish: it joins a message's frames, checks the message, and sends it on.

use std::mem;

use super::call::ChannelCall;
use super::channel::{Content, Mode};
use super::confirms::Confirms;
use super::encoder::put_return;
use super::fault::{Fault, Named, Outcome, fault};
use super::routes::{Lookup, Route};
use super::scheduling::{self, Hold};
use crate::access::Right;
use crate::catalog::{DurableId, MAX_MILLIS, Resource};
use crate::mesh::{HoldBack, Report};
use crate::message::amqp::{Envelope, Properties, Property, TableBuilder, Value};
use crate::message::stored::Refusal;
use crate::message::{Message, Notes};
use crate::placement::ShardId;
use crate::protocol::amqp::bridge;
use crate::wire::amqp::methods::{ConfirmSelectOk, Publish};
use crate::wire::amqp::{BASIC, BODY, Frame, HEADER, Header};

/// The most routing keys in one header.
const MAX_KEYS: usize = 1024;
/// What translating a message for a bridge costs, in steps of matching.
const BRIDGE_STEPS: usize = 96;

pub fn select_confirms(on: &mut ChannelCall<'_, '_>, no_wait: bool) -> Outcome {
    match on.channel.mode {
        Mode::Plain => on.outbound().confirms = Confirms::new(on.channel.number, on.shared.published),
        Mode::Confirming => {}
        Mode::Transactional(_) => return Err(fault!(PreconditionFailed, "cannot switch from tx to confirm mode")),
    }
    on.channel.mode = Mode::Confirming;
    on.reply(no_wait, ConfirmSelectOk {})
}

#[inline]
pub fn start_content(on: &mut ChannelCall<'_, '_>, publish: &Publish<'_>) -> Outcome {
    if publish.immediate {
        return Err(fault!(NotImplemented, "immediate=true"));
    }
    let mut bytes = mem::take(&mut on.call.scratch.message);
    bytes.clear();
    Envelope::start(publish.exchange, publish.routing_key, &mut bytes);
    on.channel.content = Some(Content { bytes, is_mandatory: publish.mandatory, missing: None });
    Ok(())
}

#[inline]
pub fn add_content(on: &mut ChannelCall<'_, '_>, frame: Frame<'_>) -> Outcome {
    let (Some(content), broker) = (&mut on.channel.content, &mut on.call.broker) else { return Ok(()) };
    let (missing, header) = match (content.missing, frame.kind) {
        (None, HEADER) => {
            let header = read_header(frame.payload, broker.limits().max_payload)?;
            (header.body_size as usize, Some(header))
        }
        (Some(missing), BODY) if frame.payload.len() <= missing => (missing - frame.payload.len(), None),
        (Some(_), BODY) => return Err(fault!(UnexpectedFrame, "the body is longer than its content header says")),
        (Some(_), _) => return Err(unexpected("content body", "non content body frame")),
        (None, _) => return Err(unexpected("content header for class 60", "non content header frame")),
    };
    // The last frame stays unread until the broker admits the message.
    if missing == 0 && !matches!(on.channel.mode, Mode::Transactional(_)) {
        let size = content.bytes.len() + frame.payload.len();
        if broker.has_backpressure() {
            let mut head = Vec::new();
            match &header {
                Some(header) => {
                    head.clone_from(&content.bytes);
                    Envelope::finish(header.properties, &mut head);
                }
                None => _ = Envelope::of(Message::trusted(&content.bytes)).encode(&[], &mut head),
            }
            admit_to_disks(on, Message::trusted(&head))?;
        }
        on.call.broker.admit(size)?;
    }
    let Some(content) = &mut on.channel.content else { return Ok(()) };
    match header {
        Some(header) => Envelope::finish(header.properties, &mut content.bytes),
        None => content.bytes.extend_from_slice(frame.payload),
    }
    content.missing = Some(missing);
    let Some(Content { bytes, is_mandatory, .. }) = on.channel.content.take_if(|_| missing == 0) else {
        on.call.broker.count_input(0);
        return Ok(());
    };
    let message = Message::trusted(&bytes);
    let result = match on.channel.mode {
        Mode::Transactional(_) => defer(on, message, is_mandatory),
        _ => publish(on, message, is_mandatory),
    };
    on.call.scratch.message = bytes;
    result
}

/// Succeeds unless a disk that the message goes to holds it back. The message needs no body.
#[cold]
pub fn admit_to_disks(on: &mut ChannelCall<'_, '_>, message: Message<'_>) -> Outcome {
    // A message that will be refused goes to no disk. Its fault is reported when it is published.
    match route(on, message) {
        Ok(route @ (Route::Shards(_) | Route::Later(_))) => {
            let keeper = matches!(route, Route::Later(_)).then(|| keeper_of(on, message));
            let mut owners = on.shared.queues.iter().map(|&(owner, _)| owner).chain(keeper);
            owners.try_for_each(|owner| on.call.broker.admit_to_owner(owner, HoldBack::Blocking))?
        }
        Ok(_) => {
            if let Ok(message) = bridge::from_amqp(message, &mut Vec::new()) {
                on.call.broker.admit_to_address(message.address(), HoldBack::Blocking)?;
            }
        }
        Err(_) => {}
    }
    Ok(())
}

/// Keeps a message until its transaction commits. It is checked now, so that it is not refused halfway through that.
fn defer(on: &mut ChannelCall<'_, '_>, message: Message<'_>, is_mandatory: bool) -> Outcome {
    if route(on, message)? == Route::Bridge {
        for_bridge(on, message, &mut Vec::new())?;
    }
    on.call.broker.count_input(message.as_bytes().len());
    on.channel.transaction()?.push(message.as_bytes(), is_mandatory)
}

/// Checks a message, and finds where it goes.
#[inline]
fn route(on: &mut ChannelCall<'_, '_>, message: Message<'_>) -> Outcome<Route> {
    let envelope = Envelope::of(message);
    let checked = check_properties(&envelope, &on.call.broker.user().name);
    // RabbitMQ names a missing exchange first, so a bad message is routed too, though only by its own key.
    let properties = if checked.is_ok() { envelope.properties } else { Properties::NONE };
    let mut routes = on.shared.exchanges.0.borrow_mut();
    let lookup = Lookup { catalog: on.call.broker.catalog(), host: on.shared.host, is_dead_letter: false };
    let route = routes.route(lookup, &Envelope { properties, ..envelope }, &mut on.shared.queues);
    on.call.broker.count_matching(mem::take(&mut routes.effort));
    drop(routes);
    if route != Route::Bridge {
        on.require(Right::Write, "exchange", envelope.exchange)?;
    }
    if let Route::NoExchange | Route::Internal = route {
        let resource = on.resource(&String::from_utf8_lossy(envelope.exchange));
        return Err(match (route, Named("exchange", &resource)) {
            (Route::Internal, exchange) => fault!(AccessRefused, "cannot publish to internal {exchange}"),
            (_, exchange) => fault!(NotFound, "no {exchange}"),
        });
    }
    let asks_for_schedule = checked?;
    on.require_keys(&envelope)?;
    match route {
        Route::Later(_) => plan(on, &envelope, route),
        Route::Shards(_) if asks_for_schedule => plan(on, &envelope, route),
        _ => Ok(route),
    }
}

/// Works out how a message waits that has just been routed, and gives its route as that makes it.
#[inline(never)]
fn plan(on: &mut ChannelCall<'_, '_>, envelope: &Envelope<'_>, route: Route) -> Outcome<Route> {
    let delayed_by = match route {
        Route::Later(_) => mem::take(&mut on.shared.exchanges.0.borrow_mut().delayed_by),
        _ => Vec::new(),
    };
    let asked = Hold::in_exchanges(delayed_by, envelope.properties);
    on.shared.hold = Hold::read(envelope, &on.shared.host_name, asked, on.call.broker.wall()).map_err(refused)?;
    if on.shared.hold.as_ref().is_some_and(|hold| hold.delayed_by.is_empty()) {
        on.shared.queues.clear();
        return Ok(Route::Later(0));
    }
    Ok(route)
}

fn keeper_of(on: &ChannelCall<'_, '_>, message: Message<'_>) -> ShardId {
    scheduling::keeper(on.call.broker.placement(), &on.shared.host_name, Envelope::of(message).exchange)
}

/// Sends a message to the shard that keeps it until it is due, and to the queues on `shards` that get it at once.
///
/// A mandatory one is not returned, since nobody knows yet whether it will have a route.
#[inline(never)]
fn publish_later(on: &mut ChannelCall<'_, '_>, message: Message<'_>, shards: usize) {
    let (hold, mut bytes) = (on.shared.hold.take().expect("the message has been planned"), Vec::new());
    let (report, keeper) = (expect(on, shards + 1), keeper_of(on, message));
    if shards > 0 {
        on.call.broker.enqueue(report, &on.shared.queues, scheduling::detach(message, &mut bytes));
    }
    let kept = hold.attach(message, &on.shared.host_name, &on.call.broker.user().name, &mut bytes);
    on.call.broker.enqueue(report, &[(keeper, DurableId::SCHEDULED)], kept);
}

#[cold]
fn refused(refusal: Refusal) -> Fault {
    fault!(PreconditionFailed, "{refusal}")
}

/// Routes and sends a message that the broker has admitted.
#[inline]
pub fn publish(on: &mut ChannelCall<'_, '_>, message: Message<'_>, is_mandatory: bool) -> Outcome {
    let (route, mut rewritten, mut bridged) = (route(on, message)?, Vec::new(), Vec::new());
    let message = rewrite(on, message, &mut rewritten)?;
    match route {
        Route::Shards(0) => {
            let (report, frame_max) = (expect(on, 1), on.shared.outbound.borrow().frame_max);
            // Like a confirm, the return overtakes waiting deliveries, and so it precedes the message's confirm.
            if is_mandatory {
                on.call.broker.reply_first(|out| put_return(on.channel.number, message, frame_max, out));
            }
            on.call.broker.drop_unroutable(report, message);
        }
        Route::Shards(shards) => {
            let report = expect(on, shards);
            on.call.broker.enqueue(report, &on.shared.queues, message);
        }
        Route::Later(shards) => publish_later(on, message, shards),
        _ => {
            let mandatory = is_mandatory.then_some((on.channel.number, message));
            let (message, report) = (for_bridge(on, message, &mut bridged)?, expect(on, 1));
            on.call.broker.publish_blocking(report, message, mandatory);
        }
    }
    Ok(())
}

/// Replaces `out` with a message as its address's subscribers get it, if the user may send that.
fn for_bridge<'m>(on: &mut ChannelCall<'_, '_>, message: Message<'_>, out: &'m mut Vec<u8>) -> Outcome<Message<'m>> {
    let message = bridge::from_amqp(message, out).map_err(|error| fault!(PreconditionFailed, "{error}"))?;
    on.call.broker.count_matching(BRIDGE_STEPS);
    if message.has_headers() {
        scheduling::read_request(message.headers().fields(), on.call.broker.wall()).map_err(refused)?;
    }
    let checked = on.call.broker.check_publish(message);
    checked.map(|()| message).map_err(|forbidden| fault!(AccessRefused, "{forbidden}"))
}

#[inline]
fn expect(on: &mut ChannelCall<'_, '_>, answers: usize) -> Report {
    match on.channel.mode {
        Mode::Plain => Report::Never,
        Mode::Transactional(_) => Report::Commit,
        Mode::Confirming => {
            let mut outbound = on.shared.outbound.borrow_mut();
            on.shared.published += 1;
            outbound.unconfirmed += 1;
            Report::Confirm(outbound.channel(on.channel.number).confirms.expect(answers))
        }
    }
}

/// Moves the header `BCC` to the notes, and replaces direct reply-to's alias with the reply queue's name.
#[inline]
fn rewrite<'m>(on: &ChannelCall<'_, '_>, message: Message<'m>, out: &'m mut Vec<u8>) -> Outcome<Message<'m>> {
    let envelope @ Envelope { properties, .. } = Envelope::of(message);
    let has_bcc = properties.headers().get("BCC").is_some();
    let is_request = properties.get(Property::ReplyTo) == Some(Resource::REPLY_TO.as_bytes());
    if !has_bcc && !is_request {
        return Ok(message);
    }
    let headers: TableBuilder = properties.headers().iter().filter(|(name, _)| *name != b"BCC").collect();
    let mut changes = Vec::from_iter(has_bcc.then_some((Property::Headers, Some(headers.as_table().as_bytes()))));
    if is_request {
        let inbox = on.channel.reply_queue.as_ref();
        let (queue, _) = inbox.ok_or_else(|| fault!(PreconditionFailed, "fast reply consumer does not exist"))?;
        changes.push((Property::ReplyTo, Some(queue.resource.name.as_bytes())));
    }
    Envelope { properties: properties.with(&changes, &mut Vec::new()), ..envelope }.encode(&[], out);
    Ok(Notes { bcc: envelope.keys_in("BCC").collect(), ..Notes::default() }.finish(message.payload(), out))
}

#[cold]
fn unexpected(wanted: &str, got: &str) -> Fault {
    fault!(UnexpectedFrame, "expected {wanted}, got {got} instead")
}

#[inline]
fn read_header(payload: &[u8], max: usize) -> Outcome<Header<'_>> {
    match Header::decode(payload) {
        Ok(Header { class, .. }) if class != BASIC => {
            Err(unexpected("content header for class 60", &format!("one for class {class}")))
        }
        Ok(Header { body_size, .. }) if body_size > max as u64 => Err(fault!(
            PreconditionFailed,
            "message size {body_size} is larger than configured max size {max}; split it, or raise limits.max_payload"
        )),
        Ok(header) => Ok(header),
        Err(error) => Err(fault!(FrameError, "cannot decode a message's properties: {error}")),
    }
}

/// Says whether some header asks for the message to be scheduled.
#[inline]
fn check_properties(Envelope { properties, .. }: &Envelope<'_>, user: &str) -> Outcome<bool> {
    if let Some(text) = properties.get(Property::Expiration).map(String::from_utf8_lossy) {
        check_expiration(&text).map_err(|why| fault!(PreconditionFailed, "invalid expiration '{text}': {why}"))?;
    }
    if let Some(id) = properties.get(Property::UserId).filter(|&id| id != user.as_bytes()) {
        let id = String::from_utf8_lossy(id);
        return Err(fault!(PreconditionFailed, "user_id property set to '{id}' but authenticated user was '{user}'"));
    }
    let mut asks_for_schedule = false;
    for (name, value) in properties.headers().iter() {
        match name {
            b"CC" | b"BCC" => check_keys(name, value)?,
            _ => asks_for_schedule |= scheduling::check_header(name, value).map_err(refused)?,
        }
    }
    Ok(asks_for_schedule)
}

fn check_expiration(text: &str) -> Result<(), String> {
    match text.parse() {
        Ok(0..=MAX_MILLIS) => Ok(()),
        Ok(..0) => Err(format!("{{value_negative,{text}}}")),
        Ok(_) => Err(format!("{{value_too_large,{text}}}")),
        Err(_) => match text.trim_start_matches(|it: char| it.is_ascii_digit()) {
            rest if rest.len() == text.len() || rest.is_empty() => Err("no_integer".into()),
            rest => Err(format!("{{leftover_string,\"{rest}\"}}")),
        },
    }
}

fn check_keys(header: &[u8], keys: Value<'_>) -> Outcome {
    let (name, kind) = (header.escape_ascii(), keys.type_name());
    if !keys.is_array() {
        Err(fault!(PreconditionFailed, "invalid message: {{unacceptable_type_in_header,\"{name}\",{kind}}}"))
    } else if keys.items().nth(MAX_KEYS).is_some() {
        Err(fault!(PreconditionFailed, "a CC or BCC header has over {MAX_KEYS} keys; use a fanout exchange"))
    } else {
        Ok(())
    }
}
