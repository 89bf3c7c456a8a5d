//! Handles tx.select, commit and rollback. What a transaction holds meanwhile is kept in `uncommitted`.

use super::acknowledge;
use super::call::ChannelCall;
use super::channel::Mode;
use super::fault::{Outcome, fault};
use super::publish;
use super::uncommitted::Transaction;
use crate::message::Message;
use crate::message::amqp::Envelope;
use crate::wire::amqp::methods::{TxCommitOk, TxRollbackOk, TxSelectOk};

pub fn select(on: &mut ChannelCall<'_, '_>) -> Outcome {
    match on.channel.mode {
        Mode::Plain => on.channel.mode = Mode::Transactional(Transaction::default()),
        Mode::Confirming => return Err(fault!(PreconditionFailed, "cannot switch from confirm to tx mode")),
        Mode::Transactional(_) => {}
    }
    on.reply(false, TxSelectOk {})
}

/// Commits the publishes and then the acknowledgements, so that a crash between them may repeat work but loses none.
pub fn commit(on: &mut ChannelCall<'_, '_>) -> Outcome {
    while on.channel.transaction()?.bytes > 0 {
        on.call.yield_if_busy()?;
        if on.call.broker.has_backpressure()
            && let Some(next) = on.channel.transaction()?.peek()
        {
            let mut head = Vec::new();
            Envelope::of(Message::trusted(next)).encode(&[], &mut head);
            publish::admit_to_disks(on, Message::trusted(&head))?;
        }
        on.call.broker.admit(usize::MAX / 2)?;
        let Some((bytes, is_mandatory)) = on.channel.transaction()?.pop() else { break };
        if let Err(fault) = publish::publish(on, Message::trusted(&bytes), is_mandatory) {
            *on.channel.transaction()? = Transaction::default();
            on.channel.transaction()?.fault = Some(fault);
        }
    }
    on.flush()?;
    let is_stored = on.call.broker.finish_commit()?;
    on.channel.transaction()?.fault.take().map_or(Ok(()), Err)?;
    if !is_stored {
        return Err(fault!(PreconditionFailed, "partial tx completion"));
    }
    while let step @ [_, ..] = &on.channel.transaction()?.take_settlements()[..] {
        acknowledge::settle(on, step);
        on.call.yield_if_busy()?;
    }
    *on.channel.transaction()? = Transaction::default();
    on.flush()?;
    on.reply(false, TxCommitOk {})
}

/// Drops the publishes, and makes the deliveries that the transaction has settled unacknowledged again.
pub fn roll_back(on: &mut ChannelCall<'_, '_>) -> Outcome {
    while let step @ [_, ..] = &on.channel.transaction()?.take_settlements()[..] {
        step.iter().for_each(|it| on.outbound().unacked.insert(it.tag, it.delivered));
        acknowledge::count_step(&mut on.call.broker, step.len());
        on.call.yield_if_busy()?;
    }
    *on.channel.transaction()? = Transaction::default();
    on.reply(false, TxRollbackOk {})
}
