//! Transactions: publishes and acknowledgements that wait on their channel until it commits.

use std::collections::VecDeque;
use std::mem;

use super::channel::{Mode, Turn};
use super::fault::{Fault, fault};
use super::ledger::Delivered;
use crate::message::{Disposition, Message};
use crate::protocol::conversation::Halt;
use crate::protocol::input::Stop;
use crate::wire::amqp::methods::{TxCommitOk, TxSelectOk};

/// The most bytes of messages in a transaction, unless one alone is larger.
const MAX_BYTES: usize = 256 * 1024 * 1024;
/// What a message costs beside its bytes.
const OVERHEAD: usize = 64;

#[derive(Default)]
pub struct Transaction {
    /// With whether each is mandatory.
    publishes: VecDeque<(Box<[u8]>, bool)>,
    pub bytes: usize,
    /// Why the commit fails, once the messages that have gone have their answers.
    fault: Option<Fault>,
    /// With each one's delivery tag.
    pub dispositions: Vec<(u64, Delivered, Disposition)>,
}

impl Turn<'_, '_> {
    pub fn select_transactions(&mut self) -> Result<(), Fault> {
        match self.channel.mode {
            Mode::Plain => self.channel.mode = Mode::Transactional(Transaction::default()),
            Mode::Confirming => return Err(fault!(PreconditionFailed, "cannot switch from confirm to tx mode")),
            Mode::Transactional(_) => {}
        }
        self.reply(false, TxSelectOk {})
    }

    fn transaction(&mut self) -> Result<&mut Transaction, Fault> {
        match &mut self.channel.mode {
            Mode::Transactional(transaction) => Ok(transaction),
            _ => Err(fault!(PreconditionFailed, "channel is not transactional")),
        }
    }

    pub fn defer_publish(&mut self, message: Message<'_>, is_mandatory: bool) -> Result<(), Fault> {
        self.call.broker.count_input(message.as_bytes().len());
        let (transaction, size) = (self.transaction()?, OVERHEAD + message.as_bytes().len());
        if transaction.bytes > 0 && transaction.bytes + size > MAX_BYTES {
            return Err(fault!(
                PreconditionFailed,
                "the transaction is larger than {MAX_BYTES} bytes; commit more often"
            ));
        }
        transaction.bytes += size;
        transaction.publishes.push_back((message.as_bytes().into(), is_mandatory));
        Ok(())
    }

    /// The acknowledgements come last, once the messages are safe: a crash between may repeat work, and loses none.
    pub fn commit(&mut self) -> Result<(), Fault> {
        while !self.transaction()?.publishes.is_empty() {
            if self.call.broker.is_busy() {
                return Err(Stop::Halt(Halt::Yield).into());
            }
            self.call.broker.admit_blocking(usize::MAX / 2)?;
            let transaction = self.transaction()?;
            let Some((bytes, is_mandatory)) = transaction.publishes.pop_front() else { break };
            transaction.bytes -= OVERHEAD + bytes.len();
            if let Err(fault) = self.publish(Message::trusted(&bytes), is_mandatory) {
                let transaction = self.transaction()?;
                (transaction.publishes, transaction.bytes, transaction.fault) = (VecDeque::new(), 0, Some(fault));
            }
        }
        self.flush()?;
        let is_stored = self.call.broker.finish_commit()?;
        self.transaction()?.fault.take().map_or(Ok(()), Err)?;
        if !is_stored {
            return Err(fault!(PreconditionFailed, "partial tx completion"));
        }
        let dispositions = mem::take(self.transaction()?).dispositions;
        self.pass_on(&dispositions);
        self.flush()?;
        self.reply(false, TxCommitOk {})
    }

    pub fn roll_back(&mut self) -> Result<(), Fault> {
        let dispositions = mem::take(self.transaction()?).dispositions;
        let again = dispositions.into_iter().map(|(tag, delivered, _)| (tag, delivered));
        self.link.ledger.borrow_mut().book(self.channel.number).unacknowledged.extend(again);
        Ok(())
    }
}
