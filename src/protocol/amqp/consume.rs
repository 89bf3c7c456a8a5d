//! Handles basic.qos, consume, cancel and get.

use std::sync::Arc;

use super::call::ChannelCall;
use super::fault::{Fault, Named, Outcome, fault};
use super::outbound::{Role, Subscription};
use super::shared::Progress;
use crate::access::Right;
use crate::catalog::{Binding, Definition, Queue, ReadFilter, ReadFrom, Reply, Resource, Response, declared_config};
use crate::config::QueueKind;
use crate::connections::{Prefetch, PrefetchLimit, SubscribeError, SubscribeOptions};
use crate::mesh::{QueueConsumer, QueueRequest};
use crate::message::MAX_PREFETCH;
use crate::protocol::amqp::bridge;
use crate::wire::amqp::methods::{Cancel, CancelOk, Consume, ConsumeOk, Get, GetEmpty, Qos, QosOk};

const REPLY_TO: &str = Resource::REPLY_TO;
/// The most unacknowledged messages of a consumer without a prefetch.
const UNLIMITED: u32 = 1 << 20;

pub fn is_stream(queue: &Queue) -> bool {
    declared_config(queue).kind == QueueKind::Stream
}

fn window(prefetch: u16) -> u32 {
    if prefetch == 0 { UNLIMITED } else { prefetch.into() }
}

pub fn set_prefetch(on: &mut ChannelCall<'_, '_>, Qos { prefetch_size, prefetch_count, global }: Qos) -> Outcome {
    if prefetch_size != 0 {
        return Err(fault!(NotImplemented, "prefetch_size!=0 ({prefetch_size})"));
    }
    if on.shared.progress == Progress::Fresh {
        let (broker, number) = (&mut on.call.broker, on.channel.number);
        if global {
            broker.set_prefetch(number, PrefetchLimit::Together((prefetch_count > 0).then_some(prefetch_count.into())));
        } else {
            on.channel.prefetch = prefetch_count;
            broker.set_prefetch(number, PrefetchLimit::Each(window(prefetch_count)));
        }
        on.shared.progress = Progress::Applied;
        on.flush()?;
    }
    on.reply(false, QosOk {})
}

/// A new consumer is paused, so that no delivery can come before consume-ok.
fn prefetch(on: &ChannelCall<'_, '_>, no_ack: bool) -> Prefetch {
    let (limit, shared) = (!no_ack).then(|| (window(on.channel.prefetch), on.channel.number)).unzip();
    Prefetch { limit, shared, is_paused: true }
}

/// Starts a subscription to a queue. [`finish_subscribing`] takes the owner's response.
fn subscribe(on: &mut ChannelCall<'_, '_>, consumer: QueueConsumer, no_ack: bool) -> Outcome {
    on.shared.serial += 1;
    let mut prefetch = prefetch(on, no_ack);
    if consumer.is_fetcher {
        (prefetch.limit, prefetch.shared) = (prefetch.limit.map(|_| UNLIMITED), None);
    }
    on.shared.progress = Progress::Subscribing(on.shared.serial);
    let label = on.shared.serial.to_le_bytes();
    on.call.broker.consume(&label, consumer, prefetch).map_err(|error| fault!(PreconditionFailed, "{error}"))?;
    Err(Fault::Again)
}

/// Starts a subscription to the queue messages of subjects, which is live after a flush.
fn subscribe_to_subjects(on: &mut ChannelCall<'_, '_>, key: &str, consume: Consume<'_>) -> Outcome<u64> {
    let pattern = Binding::subjects(key).map_err(|error| fault!(PreconditionFailed, "{error}"))?;
    on.shared.serial += 1;
    let (serial, mut prefetch) = (on.shared.serial, prefetch(on, consume.no_ack));
    prefetch.limit = prefetch.limit.map(|it| it.min(MAX_PREFETCH));
    let (is_single_active, is_queue_only) = (consume.exclusive, true);
    let options = SubscribeOptions { prefetch, is_single_active, is_queue_only, ..SubscribeOptions::new(pattern) };
    match on.call.broker.subscribe(&serial.to_le_bytes(), options) {
        Ok(()) => on.shared.progress = Progress::Subscribing(serial),
        Err(SubscribeError::Forbidden(forbidden)) => return Err(fault!(AccessRefused, "{forbidden}")),
        Err(error) => return Err(fault!(PreconditionFailed, "{error}")),
    }
    on.flush().map(|()| serial)
}

fn consume_subjects(on: &mut ChannelCall<'_, '_>, key: &str, consume: Consume<'_>) -> Outcome {
    let serial = match on.shared.progress {
        Progress::Subscribing(serial) => serial,
        _ => check_tag(on, consume.consumer_tag).and_then(|()| subscribe_to_subjects(on, key, consume))?,
    };
    match on.call.broker.resume(&serial.to_le_bytes()) {
        true => start_consumer(on, serial, None, consume),
        false => Err(fault!(AccessRefused, "the user may not read '{key}'; choose other subjects")),
    }
}

/// Gives the subscription's number and its queue, if the method has started one and that is live.
fn finish_subscribing(
    on: &mut ChannelCall<'_, '_>,
    response: &mut Option<Response>,
    name: &str,
) -> Outcome<Option<(u64, Arc<Queue>)>> {
    let Progress::Subscribing(serial) = on.shared.progress else { return Ok(None) };
    let (broker, label) = (&mut on.call.broker, serial.to_le_bytes());
    on.shared.progress = Progress::Fresh;
    let response = response.take();
    let is_live = matches!(response, Some(Ok(_))) && broker.resume(&label);
    if let Some(queue) = broker.queue_of(&label).filter(|_| is_live) {
        return Ok(Some((serial, queue)));
    }
    broker.unsubscribe(&label);
    match response {
        Some(Err(error)) => Err(fault!(AccessRefused, "{} {error}", Named("queue", &on.queue_named(name)?))),
        _ => Ok(None),
    }
}

fn track(on: &mut ChannelCall<'_, '_>, serial: u64, queue: Option<Arc<Queue>>, role: Role) {
    let kind = queue.as_ref().map(|queue| declared_config(queue).kind).unwrap_or_default();
    let channel = on.channel.number;
    let subscription = Subscription { channel, queue, kind, role, unsettled: 0, is_ended: false };
    on.shared.outbound.borrow_mut().add(serial, subscription);
}

fn start_consumer(
    on: &mut ChannelCall<'_, '_>,
    serial: u64,
    queue: Option<Arc<Queue>>,
    consume: Consume<'_>,
) -> Outcome {
    let tag = match consume.consumer_tag {
        [] => on.make_name("amq.ctag-").into_bytes(),
        tag => tag.into(),
    };
    track(on, serial, queue, Role::Consumer(tag[..].into()));
    on.reply(consume.no_wait, ConsumeOk { consumer_tag: &tag })
}

fn check_tag(on: &mut ChannelCall<'_, '_>, tag: &[u8]) -> Outcome {
    match on.outbound().consumers.contains_key(tag) {
        true => Err(fault!(NotAllowed, "attempt to reuse consumer tag '{}'", String::from_utf8_lossy(tag))),
        false => Ok(()),
    }
}

pub fn consume(on: &mut ChannelCall<'_, '_>, consume: Consume<'_>, mut response: Option<Response>) -> Outcome {
    let Consume { queue: name, consumer_tag, no_ack, exclusive, arguments, .. } = consume;
    if let Some(key) = bridge::pattern_in(name).filter(|_| &*on.shared.host_name == "/") {
        return consume_subjects(on, key, consume);
    }
    if let Some((serial, queue)) = finish_subscribing(on, &mut response, name)? {
        if name == REPLY_TO {
            on.channel.reply_queue = Some((queue.clone(), serial));
        }
        return start_consumer(on, serial, Some(queue), consume);
    }
    check_tag(on, consumer_tag)?;
    let queue = match (name, response) {
        (REPLY_TO, Some(Ok(Reply::Queue { queue, .. }))) => queue,
        (REPLY_TO, Some(Err(error))) => return Err(fault!(PreconditionFailed, "{error}")),
        (REPLY_TO, _) => return make_reply_queue(on, no_ack),
        _ => on.usable_queue(name, Right::Read)?,
    };
    let invalid = |name, why: &str| {
        fault!(PreconditionFailed, "invalid arg '{name}' for {}: {why}", Named("queue", &queue.resource))
    };
    let priority = match arguments.get("x-priority").map(|value| (value.integer(), value.type_name())) {
        Some((None, kind)) => return Err(invalid("x-priority", &format!("\"expected integer, got {kind}\""))),
        Some((Some(priority), _)) => priority.clamp(i16::MIN.into(), i16::MAX.into()) as i16,
        None => 0,
    };
    let (what, is_stream) = (Named("queue", &queue.resource), is_stream(&queue));
    let read_from = match arguments.get("x-stream-offset") {
        _ if is_stream && no_ack => {
            return Err(fault!(NotImplemented, "automatic acknowledgement not supported by stream queues {what}"));
        }
        _ if is_stream && on.channel.prefetch == 0 => {
            return Err(fault!(PreconditionFailed, "consumer prefetch count is not set for stream {what}"));
        }
        None => ReadFrom::default(),
        Some(_) if !is_stream => return Err(invalid("x-stream-offset", "it is only for a queue of type stream")),
        Some(offset) => ReadFrom::read(offset, on.call.broker.wall()).ok_or_else(|| {
            invalid("x-stream-offset", "give first, last, next, an offset, a timestamp, or an age such as 10m")
        })?,
    };
    let filter = if is_stream { ReadFilter::read(arguments) } else { Some(ReadFilter::default()) };
    let why = "give a string or a list of strings, and true or false as x-stream-match-unfiltered";
    let reads = (read_from, filter.ok_or_else(|| invalid("x-stream-filter", why))?);
    subscribe(on, QueueConsumer { queue, is_fetcher: false, is_exclusive: exclusive, priority, reads }, no_ack)
}

fn make_reply_queue(on: &mut ChannelCall<'_, '_>, no_ack: bool) -> Outcome {
    if on.channel.reply_queue.is_some() {
        return Err(fault!(PreconditionFailed, "reply consumer already set"));
    } else if !no_ack {
        return Err(fault!(PreconditionFailed, "reply consumer cannot acknowledge"));
    }
    let name = on.make_name(&format!("{REPLY_TO}."));
    let (resource, connection) = (on.resource(&name), Some(on.call.broker.connection_id()));
    on.define(Definition::Queue(Arc::new(Queue { resource, is_auto_delete: true, connection, ..Queue::default() })))
}

/// Cancels a consumer, which first gets the messages that it has room for. It may still acknowledge them afterwards.
pub fn cancel(on: &mut ChannelCall<'_, '_>, Cancel { consumer_tag, no_wait }: Cancel<'_>) -> Outcome {
    let consumer = on.outbound().consumers.get(consumer_tag).copied();
    if let Some(serial) = consumer {
        let queue = on.shared.outbound.borrow().queue_of(serial);
        if let (Progress::Fresh, Some(queue)) = (on.shared.progress, &queue) {
            on.shared.progress = Progress::Applied;
            return on.ask_queue(queue.clone(), QueueRequest::Count);
        }
        on.outbound().consumers.remove(consumer_tag);
        on.call.broker.unsubscribe(&serial.to_le_bytes());
        on.channel.reply_queue.take_if(|(_, consumer)| *consumer == serial);
        on.channel.leave(queue);
    }
    on.await_left_queues()?;
    on.reply(no_wait, CancelOk { consumer_tag })
}

pub fn get(on: &mut ChannelCall<'_, '_>, get: Get<'_>, mut response: Option<Response>) -> Outcome {
    let Get { queue: name, no_ack, .. } = get;
    if let Some((serial, queue)) = finish_subscribing(on, &mut response, name)? {
        let (fetchers, outbound) = (&mut on.channel.fetchers, on.shared.outbound.borrow());
        // The fetchers of deleted queues are dropped before the table grows, so that they cannot pile up.
        if fetchers.len() == fetchers.capacity() {
            fetchers.retain(|_, serial| outbound.subscriptions.contains_key(serial));
        }
        fetchers.insert((queue.id, no_ack), serial);
        drop(outbound);
        track(on, serial, Some(queue), Role::Fetcher(0));
    }
    match response {
        // The encoder has already written get-ok and the message.
        Some(Ok(Reply::Done)) => return Ok(()),
        Some(_) => return on.reply(false, GetEmpty::default()),
        None => {}
    }
    let queue = on.usable_queue(name, Right::Read)?;
    match on.channel.fetchers.get(&(queue.id, no_ack)) {
        Some(serial) if on.call.broker.fetch(&serial.to_le_bytes()) => Err(Fault::Again),
        _ if is_stream(&queue) => {
            Err(fault!(NotImplemented, "basic.get not supported by stream queues {}", Named("queue", &queue.resource)))
        }
        _ => {
            let (priority, reads) = Default::default();
            subscribe(on, QueueConsumer { queue, is_fetcher: true, is_exclusive: false, priority, reads }, no_ack)
        }
    }
}
