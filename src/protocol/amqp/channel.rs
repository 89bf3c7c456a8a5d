//! Owns a channel's state, passes each of its frames to the right handler, and closes it.

use std::mem;
use std::sync::Arc;

use foldhash::HashMap;

use super::call::ChannelCall;
use super::fault::{Fault, fault};
use super::publish::{self, Content};
use super::transaction::{self, Transaction};
use super::{acknowledge, consume, exchange, queue};
use crate::catalog::{DurableId, Queue, Reply, Response};
use crate::connections::PrefetchLimit;
use crate::mesh::QueueRequest;
use crate::message::Disposition;
use crate::wire::amqp::Frame;
use crate::wire::amqp::methods::*;

#[derive(Default)]
pub struct Channel {
    pub number: u16,
    state: State,
    pub mode: Mode,
    /// The message that is arriving.
    pub content: Option<Content>,
    /// The prefetch of each new consumer, where 0 means no limit.
    pub prefetch: u16,
    /// The queue that an empty name stands for.
    pub last_queue: Option<Arc<str>>,
    /// The subscriptions that basic.get uses, by queue and no-ack.
    pub fetchers: HashMap<(DurableId, bool), u64>,
    /// The queue behind direct reply-to, and its consumer.
    pub reply_queue: Option<(Arc<Queue>, u64)>,
    /// The tags of its consumers of the queue that it is deleting. Clients expect to hear of them after delete-ok.
    pub deleted_consumers: Vec<Box<[u8]>>,
    /// The auto-delete queues that it has stopped consuming. That may have deleted them, and every shard must know
    /// so before the channel's next method.
    pub left_queues: Vec<Arc<Queue>>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Open,
    /// Its consumers and deliveries have been released, and only the close handshake is left.
    Released,
    Closed,
}

#[derive(Default)]
pub enum Mode {
    #[default]
    Plain,
    Confirming,
    Transactional(Transaction),
}

impl Channel {
    pub fn new(number: u16) -> Self {
        Self { number, ..Self::default() }
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.state == State::Closed
    }

    #[inline]
    pub fn held_bytes(&self) -> usize {
        let transaction = if let Mode::Transactional(transaction) = &self.mode { transaction.bytes } else { 0 };
        transaction + self.content.as_ref().map_or(0, Content::held_bytes)
    }
}

#[inline]
pub fn on_frame(
    on: &mut ChannelCall<'_, '_>,
    frame: Frame<'_>,
    method: Option<Method<'_>>,
    rest: &mut &[u8],
) -> Result<(), Fault> {
    match method {
        Some(Method::ChannelOpen(_)) => Err(fault!(ChannelError, "second 'channel.open' seen")),
        Some(Method::ChannelClose(_)) if on.channel.content.is_none() => close(on, true),
        Some(Method::ChannelCloseOk(_)) if on.channel.state == State::Released => close(on, false),
        _ if on.channel.state == State::Released => {
            on.call.broker.count_input(frame.size());
            Ok(())
        }
        _ if on.channel.content.is_some() => publish::add_content(on, frame),
        None => Err(fault!(UnexpectedFrame, "expected method frame, got non method frame instead")),
        Some(Method::Publish(publish)) => publish::start_content(on, &publish),
        Some(method @ (Method::Ack(_) | Method::Nack(_) | Method::Reject(_))) => {
            acknowledge::acknowledge(on, method, rest)
        }
        Some(method) => {
            let response = await_response(on)?;
            on.call.broker.count_input(frame.size());
            on_method(on, method, response)
        }
    }
}

/// Waits for the response to the method's request. If there is none, or it is stale, it waits for a flush instead.
fn await_response(on: &mut ChannelCall<'_, '_>) -> Result<Option<Response>, Fault> {
    match on.call.broker.take_response()? {
        None | Some(Ok(Reply::Stale)) => on.flush().map(|()| None),
        response => Ok(response),
    }
}

fn on_method(on: &mut ChannelCall<'_, '_>, method: Method<'_>, response: Option<Response>) -> Result<(), Fault> {
    match method {
        Method::ExchangeDeclare(it) => exchange::declare_exchange(on, &it, response),
        Method::ExchangeDelete(it) => exchange::delete_exchange(on, &it, response),
        Method::ExchangeBind(it) => exchange::bind_exchange(on, &it, response),
        Method::ExchangeUnbind(it) => exchange::unbind_exchange(on, &it, response),
        Method::QueueDeclare(it) => queue::declare_queue(on, &it, response),
        Method::QueueBind(it) => exchange::bind_queue(on, &it, response),
        Method::QueueUnbind(it) => exchange::unbind_queue(on, &it, response),
        Method::QueuePurge(it) => queue::purge_queue(on, &it, response),
        Method::QueueDelete(it) => queue::delete_queue(on, &it, response),
        Method::Qos(it) => consume::set_prefetch(on, it),
        Method::Consume(it) => consume::consume(on, &it, response),
        Method::Cancel(it) => consume::cancel(on, &it),
        Method::Get(it) => consume::get(on, &it, response),
        Method::Recover(it) => acknowledge::recover(on, it.requeue, false),
        Method::RecoverAsync(it) => acknowledge::recover(on, it.requeue, true),
        Method::ConfirmSelect(it) => publish::select_confirms(on, it.no_wait),
        Method::TxSelect(_) => transaction::select_transactions(on),
        Method::TxCommit(_) => transaction::commit(on),
        Method::TxRollback(_) => transaction::roll_back(on),
        Method::Flow(Flow { active: true }) => on.reply(false, FlowOk { active: true }),
        Method::Flow(_) => Err(fault!(NotImplemented, "active=false")),
        Method::AccessRequest(_) => on.reply(false, AccessRequestOk { ticket: 1 }),
        // The client answers a cancel that the broker has sent, although no answer is needed.
        Method::CancelOk(_) => Ok(()),
        _ => Err(fault!(CommandInvalid, "unimplemented method")),
    }
}

fn close(on: &mut ChannelCall<'_, '_>, is_asked: bool) -> Result<(), Fault> {
    await_response(on)?;
    release(on);
    await_left_queues(on)?;
    on.channel.state = State::Closed;
    on.reply(!is_asked, ChannelCloseOk {})
}

/// Waits until the queues that the channel has stopped consuming know that, and any that were auto-deleted are gone.
pub fn await_left_queues(on: &mut ChannelCall<'_, '_>) -> Result<(), Fault> {
    on.flush()?;
    on.channel.left_queues.pop().map_or(Ok(()), |queue| Err(on.ask_queue(queue, QueueRequest::Count)))
}

/// Ends its consumers, and returns all that it has not acknowledged to the queues.
pub fn release(on: &mut ChannelCall<'_, '_>) {
    if mem::replace(&mut on.channel.state, State::Released) != State::Open {
        return;
    }

    (on.channel.content, on.channel.mode) = (None, Mode::Plain);
    let subscriptions = on.shared.outbound.borrow_mut().close(on.channel.number);
    let broker = &mut on.call.broker;
    for (serial, queue) in subscriptions {
        broker.give_back(&serial.to_le_bytes(), Disposition::Retry);
        broker.unsubscribe(&serial.to_le_bytes());
        on.channel.left_queues.extend(queue.filter(|queue| queue.is_auto_delete));
    }
    broker.set_prefetch(on.channel.number, PrefetchLimit::Together(None));
}
