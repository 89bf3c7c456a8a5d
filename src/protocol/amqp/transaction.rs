//! Owns a channel's transaction: the publishes and acknowledgements that wait until it commits.

use std::collections::VecDeque;

use super::acknowledge::{self, Settlement};
use super::call::ChannelCall;
use super::channel::Mode;
use super::fault::{Fault, fault};
use super::publish;
use crate::context::budget::STEP;
use crate::message::Message;
use crate::wire::amqp::methods::{TxCommitOk, TxRollbackOk, TxSelectOk};

/// The most bytes of messages in a transaction, unless one alone is larger.
const MAX_BYTES: usize = 256 * 1024 * 1024;
/// What a message costs beside its bytes.
const OVERHEAD: usize = 64;

#[derive(Default)]
pub struct Transaction {
    /// Each message, and whether it is mandatory.
    publishes: VecDeque<(Box<[u8]>, bool)>,
    pub bytes: usize,
    /// Why the commit fails. It is reported once the messages that were sent before have their answers.
    fault: Option<Fault>,
    pub settlements: VecDeque<Settlement>,
}

pub fn select_transactions(on: &mut ChannelCall<'_, '_>) -> Result<(), Fault> {
    match on.channel.mode {
        Mode::Plain => on.channel.mode = Mode::Transactional(Transaction::default()),
        Mode::Confirming => return Err(fault!(PreconditionFailed, "cannot switch from confirm to tx mode")),
        Mode::Transactional(_) => {}
    }
    on.reply(false, TxSelectOk {})
}

fn transaction_of<'t>(on: &'t mut ChannelCall<'_, '_>) -> Result<&'t mut Transaction, Fault> {
    match &mut on.channel.mode {
        Mode::Transactional(transaction) => Ok(transaction),
        _ => Err(fault!(PreconditionFailed, "channel is not transactional")),
    }
}

pub fn defer_publish(on: &mut ChannelCall<'_, '_>, message: Message<'_>, is_mandatory: bool) -> Result<(), Fault> {
    on.call.broker.count_input(message.as_bytes().len());
    let (transaction, size) = (transaction_of(on)?, OVERHEAD + message.as_bytes().len());
    if transaction.bytes > 0 && transaction.bytes + size > MAX_BYTES {
        return Err(fault!(PreconditionFailed, "the transaction is larger than {MAX_BYTES} bytes; commit more often"));
    }
    transaction.bytes += size;
    transaction.publishes.push_back((message.as_bytes().into(), is_mandatory));
    Ok(())
}

/// Commits the publishes and then the acknowledgements, so that a crash between them may repeat work but loses none.
pub fn commit(on: &mut ChannelCall<'_, '_>) -> Result<(), Fault> {
    while !transaction_of(on)?.publishes.is_empty() {
        on.yield_if_busy()?;
        on.call.broker.admit_blocking(usize::MAX / 2)?;
        let transaction = transaction_of(on)?;
        let Some((bytes, is_mandatory)) = transaction.publishes.pop_front() else { break };
        transaction.bytes -= OVERHEAD + bytes.len();
        if let Err(fault) = publish::publish(on, Message::trusted(&bytes), is_mandatory) {
            let transaction = transaction_of(on)?;
            (transaction.publishes, transaction.bytes, transaction.fault) = (VecDeque::new(), 0, Some(fault));
        }
    }
    on.flush()?;
    let is_stored = on.call.broker.finish_commit()?;
    transaction_of(on)?.fault.take().map_or(Ok(()), Err)?;
    if !is_stored {
        return Err(fault!(PreconditionFailed, "partial tx completion"));
    }
    while let step @ [_, ..] = &take_step(transaction_of(on)?)[..] {
        acknowledge::settle(on, step);
        on.yield_if_busy()?;
    }
    *transaction_of(on)? = Transaction::default();
    on.flush()?;
    on.reply(false, TxCommitOk {})
}

fn take_step(Transaction { settlements, .. }: &mut Transaction) -> Vec<Settlement> {
    settlements.drain(..settlements.len().min(STEP)).collect()
}

/// Drops the publishes, and makes the deliveries that the transaction has settled unacknowledged again.
pub fn roll_back(on: &mut ChannelCall<'_, '_>) -> Result<(), Fault> {
    while let Some((bytes, _)) = transaction_of(on)?.publishes.pop_back() {
        transaction_of(on)?.bytes -= OVERHEAD + bytes.len();
        acknowledge::count_step(&mut on.call.broker, 1);
        on.yield_if_busy()?;
    }
    while let step @ [_, ..] = &take_step(transaction_of(on)?)[..] {
        let mut outbound = on.shared.outbound.borrow_mut();
        let unacked = &mut outbound.channel(on.channel.number).unacked;
        step.iter().for_each(|it| unacked.insert(it.tag, it.delivered));
        acknowledge::count_step(&mut on.call.broker, step.len());
        on.yield_if_busy()?;
    }
    *transaction_of(on)? = Transaction::default();
    on.reply(false, TxRollbackOk {})
}
