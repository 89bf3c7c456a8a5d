//! Passes each of a channel's frames to the right handler, and closes the channel.

use super::call::ChannelCall;
use super::channel::State;
use super::fault::{Outcome, fault};
use super::{acknowledge, binding, consume, exchange, publish, queue, release, transaction};
use crate::catalog::{Reply, Response};
use crate::wire::amqp::Frame;
use crate::wire::amqp::methods::*;

#[inline]
pub fn on_frame(
    on: &mut ChannelCall<'_, '_>,
    frame: Frame<'_>,
    method: Option<Method<'_>>,
    rest: &mut &[u8],
) -> Outcome {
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
        Some(it @ (Method::Ack(_) | Method::Nack(_) | Method::Reject(_))) => acknowledge::acknowledge(on, it, rest),
        Some(method) => {
            let response = await_response(on)?;
            on.call.broker.count_input(frame.size());
            on_method(on, method, response)
        }
    }
}

/// Waits for the response to the method's request. If there is none, or it is stale, it waits for a flush instead.
fn await_response(on: &mut ChannelCall<'_, '_>) -> Outcome<Option<Response>> {
    match on.call.broker.take_response()? {
        None | Some(Ok(Reply::Stale)) => on.flush().map(|()| None),
        response => Ok(response),
    }
}

fn on_method(on: &mut ChannelCall<'_, '_>, method: Method<'_>, response: Option<Response>) -> Outcome {
    let is_done = || match &response {
        Some(Err(error)) => Err(fault!(PreconditionFailed, "{error}")),
        response => Ok(response.is_some()),
    };
    match method {
        Method::ExchangeBind(it) if is_done()? => on.reply(it.no_wait, ExchangeBindOk {}),
        Method::ExchangeBind(it) => binding::bind_exchange(on, it),
        Method::ExchangeUnbind(it) if is_done()? => on.reply(it.no_wait, ExchangeUnbindOk {}),
        Method::ExchangeUnbind(it) => binding::unbind_exchange(on, it),
        Method::QueueBind(it) if is_done()? => on.reply(it.no_wait, QueueBindOk {}),
        Method::QueueBind(it) => binding::bind_queue(on, it),
        Method::QueueUnbind(_) if is_done()? => on.reply(false, QueueUnbindOk {}),
        Method::QueueUnbind(it) => binding::unbind_queue(on, it),
        Method::ExchangeDeclare(it) => exchange::declare(on, it, response),
        Method::ExchangeDelete(it) => exchange::delete(on, it, response),
        Method::QueueDeclare(it) => queue::declare(on, it, response),
        Method::QueuePurge(it) => queue::purge(on, it, response),
        Method::QueueDelete(it) => queue::delete(on, it, response),
        Method::Qos(it) => consume::set_prefetch(on, it),
        Method::Consume(it) => consume::consume(on, it, response),
        Method::Cancel(it) => consume::cancel(on, it),
        Method::Get(it) => consume::get(on, it, response),
        Method::Recover(it) => acknowledge::recover(on, it.requeue, false),
        Method::RecoverAsync(it) => acknowledge::recover(on, it.requeue, true),
        Method::ConfirmSelect(it) => publish::select_confirms(on, it.no_wait),
        Method::TxSelect(_) => transaction::select(on),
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

fn close(on: &mut ChannelCall<'_, '_>, is_asked: bool) -> Outcome {
    await_response(on)?;
    release::release(on.call, on.shared, &mut [on.channel])?;
    on.await_left_queues()?;
    on.channel.state = State::Closed;
    on.reply(!is_asked, ChannelCloseOk {})
}
