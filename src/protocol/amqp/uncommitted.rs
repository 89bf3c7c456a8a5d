//! Holds a transaction's messages and settlements until it is committed or rolled back.

use std::collections::VecDeque;

use super::fault::{Fault, Outcome, fault};
use super::unacked::Settlement;
use crate::context::budget::STEP;

/// The most bytes of messages in a transaction, unless one alone is larger.
const MAX_BYTES: usize = 256 * 1024 * 1024;
/// What a message in a transaction costs beside its bytes.
const OVERHEAD: usize = 64;
const CHUNK_BYTES: usize = 64 * 1024;

#[derive(Default)]
pub struct Transaction {
    /// Small messages share a chunk, so that dropping millions of them frees only thousands of allocations.
    chunks: VecDeque<VecDeque<u8>>,
    /// Each message's size, and whether it is mandatory.
    publishes: VecDeque<(u32, bool)>,
    pub bytes: usize,
    /// Why the commit fails. It is reported once the messages that were sent before have their answers.
    pub fault: Option<Fault>,
    pub settlements: VecDeque<Settlement>,
}

impl Transaction {
    pub fn push(&mut self, message: &[u8], is_mandatory: bool) -> Outcome {
        if self.bytes > 0 && self.bytes + OVERHEAD + message.len() > MAX_BYTES {
            let why = format!("the transaction is larger than {MAX_BYTES} bytes; commit more often");
            return Err(fault!(PreconditionFailed, "{why}"));
        }
        self.bytes += OVERHEAD + message.len();
        self.publishes.push_back((message.len() as u32, is_mandatory));
        match self.chunks.back_mut() {
            Some(chunk) if chunk.len() + message.len() <= CHUNK_BYTES => chunk.extend(message),
            full => {
                full.into_iter().for_each(VecDeque::shrink_to_fit);
                self.chunks.push_back(message.to_vec().into());
            }
        }
        Ok(())
    }

    /// Gives the oldest message.
    pub fn peek(&mut self) -> Option<&[u8]> {
        Some(&self.chunks.front_mut()?.make_contiguous()[..self.publishes.front()?.0 as usize])
    }

    /// Takes the oldest message, and says whether it is mandatory.
    pub fn pop(&mut self) -> Option<(Vec<u8>, bool)> {
        let ((size, is_mandatory), chunk) = (self.publishes.pop_front()?, self.chunks.front_mut()?);
        let size = size as usize;
        self.bytes -= OVERHEAD + size;
        if size == chunk.len() {
            return Some((self.chunks.pop_front()?.into(), is_mandatory));
        }
        let message = chunk.make_contiguous()[..size].to_vec();
        chunk.drain(..size);
        Some((message, is_mandatory))
    }

    pub fn take_settlements(&mut self) -> Vec<Settlement> {
        self.settlements.drain(..self.settlements.len().min(STEP)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_of_any_size_come_out_as_they_went_in() {
        let sizes = [1, 9, CHUNK_BYTES - 10, 1, 3 * CHUNK_BYTES, 7, CHUNK_BYTES, 5, 5];
        let messages = Vec::from_iter((0..).zip(sizes).map(|(n, size)| (vec![n; size], n % 2 == 0)));
        let mut transaction = Transaction::default();
        assert!(messages.iter().all(|(message, is_mandatory)| transaction.push(message, *is_mandatory).is_ok()));
        assert!(std::iter::from_fn(|| transaction.pop()).eq(messages));
        assert_eq!((transaction.bytes, transaction.chunks.len()), (0, 0));
    }

    #[test]
    fn the_fullest_transaction_has_few_allocations() {
        let mut transaction = Transaction::default();
        while transaction.push(&[0; 64], false).is_ok() {}
        assert_eq!(transaction.publishes.len(), MAX_BYTES / 128);
        assert!(transaction.chunks.len() <= MAX_BYTES / CHUNK_BYTES);
    }
}
