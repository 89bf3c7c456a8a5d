//! Passes each of a channel's frames to the right handler, and closes the channel.

use std::mem;

use super::call::ChannelCall;
use super::channel::{Mode, State};
use super::fault::{Fault, fault};
use super::{acknowledge, consume, exchange, publish, queue, transaction};
use crate::catalog::{Reply, Response};
use crate::connections::PrefetchLimit;
use crate::message::Disposition;
use crate::wire::amqp::Frame;
use crate::wire::amqp::methods::*;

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
    on.await_left_queues()?;
    on.channel.state = State::Closed;
    on.reply(!is_asked, ChannelCloseOk {})
}

/// Ends the channel's consumers, and returns all that it has not acknowledged to the queues.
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
