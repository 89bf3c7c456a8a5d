//! Handles tx.select, commit and rollback. What a transaction holds meanwhile is kept in `channel`.

use std::collections::VecDeque;

use super::acknowledge;
use super::call::ChannelCall;
use super::channel::{Mode, OVERHEAD, Settlement, Transaction};
use super::fault::{Fault, fault};
use super::publish;
use crate::context::budget::STEP;
use crate::message::Message;
use crate::wire::amqp::methods::{TxCommitOk, TxRollbackOk, TxSelectOk};

pub fn select_transactions(on: &mut ChannelCall<'_, '_>) -> Result<(), Fault> {
    match on.channel.mode {
        Mode::Plain => on.channel.mode = Mode::Transactional(Transaction::default()),
        Mode::Confirming => return Err(fault!(PreconditionFailed, "cannot switch from confirm to tx mode")),
        Mode::Transactional(_) => {}
    }
    on.reply(false, TxSelectOk {})
}

/// Commits the publishes and then the acknowledgements, so that a crash between them may repeat work but loses none.
pub fn commit(on: &mut ChannelCall<'_, '_>) -> Result<(), Fault> {
    while !on.channel.transaction()?.publishes.is_empty() {
        on.yield_if_busy()?;
        on.call.broker.admit_blocking(usize::MAX / 2)?;
        let transaction = on.channel.transaction()?;
        let Some((bytes, is_mandatory)) = transaction.publishes.pop_front() else { break };
        transaction.bytes -= OVERHEAD + bytes.len();
        if let Err(fault) = publish::publish(on, Message::trusted(&bytes), is_mandatory) {
            let transaction = on.channel.transaction()?;
            (transaction.publishes, transaction.bytes, transaction.fault) = (VecDeque::new(), 0, Some(fault));
        }
    }
    on.flush()?;
    let is_stored = on.call.broker.finish_commit()?;
    on.channel.transaction()?.fault.take().map_or(Ok(()), Err)?;
    if !is_stored {
        return Err(fault!(PreconditionFailed, "partial tx completion"));
    }
    while let step @ [_, ..] = &take_step(on.channel.transaction()?)[..] {
        acknowledge::settle(on, step);
        on.yield_if_busy()?;
    }
    *on.channel.transaction()? = Transaction::default();
    on.flush()?;
    on.reply(false, TxCommitOk {})
}

fn take_step(Transaction { settlements, .. }: &mut Transaction) -> Vec<Settlement> {
    settlements.drain(..settlements.len().min(STEP)).collect()
}

/// Drops the publishes, and makes the deliveries that the transaction has settled unacknowledged again.
pub fn roll_back(on: &mut ChannelCall<'_, '_>) -> Result<(), Fault> {
    while let Some((bytes, _)) = on.channel.transaction()?.publishes.pop_back() {
        on.channel.transaction()?.bytes -= OVERHEAD + bytes.len();
        acknowledge::count_step(&mut on.call.broker, 1);
        on.yield_if_busy()?;
    }
    while let step @ [_, ..] = &take_step(on.channel.transaction()?)[..] {
        let mut outbound = on.shared.outbound.borrow_mut();
        let unacked = &mut outbound.channel(on.channel.number).unacked;
        step.iter().for_each(|it| unacked.insert(it.tag, it.delivered));
        acknowledge::count_step(&mut on.call.broker, step.len());
        on.yield_if_busy()?;
    }
    *on.channel.transaction()? = Transaction::default();
    on.reply(false, TxRollbackOk {})
}
