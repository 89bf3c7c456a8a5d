//! What the server has acknowledged and delivered of a kept feed, as all its connections hear it.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use anyhow::{Result, ensure};

use crate::check::{Checker, Shares, Stamp};
use crate::measure::Latencies;
use crate::net::Listener;
use crate::protocol::{Backlog, Event, Keeping, Kind};

enum Check {
    InOrder(Checker),
    Shared(Shares),
}

/// The counts of one kept feed. A durable's publishes are timed to their acknowledgement, and a queue's to their
/// delivery.
pub struct Ledger {
    backlog: Backlog,
    check: Check,
    /// The time of each publish that is not acknowledged yet.
    pub unanswered: VecDeque<u64>,
    pub stored: u64,
    pub delivered: u64,
    /// Whether the latest request has had its whole answer.
    pub is_answered: bool,
    pub holds: Option<u64>,
    pub is_misplaced: bool,
}

impl Ledger {
    pub fn new(backlog: Backlog, size: usize) -> Self {
        let check = match backlog.kind {
            Kind::Durable => Check::InOrder(Checker::from_start(0..1, size)),
            Kind::Queue { .. } => Check::Shared(Shares::new(size)),
        };
        Self {
            backlog,
            check,
            unanswered: VecDeque::new(),
            stored: 0,
            delivered: 0,
            is_answered: false,
            holds: None,
            is_misplaced: false,
        }
    }

    fn note_stored(&mut self, first: u64, count: u64, now: u64, latencies: &mut Latencies) -> Result<()> {
        let expected = self.stored + 1;
        ensure!(
            first == expected,
            "acknowledgements were lost, repeated or reordered: number {first} came when {expected} was next"
        );
        ensure!(count <= self.unanswered.len() as u64, "the server acknowledged a publish that was never sent");
        self.stored += count;
        let times = self.unanswered.drain(..count as usize);
        if self.backlog.kind == Kind::Durable {
            times.filter(|&time| time != Stamp::UNTIMED).for_each(|time| latencies.record(time, now));
        }
        Ok(())
    }
}

/// The listener of one connection, which records in the shared ledger what that connection hears.
pub struct LedgerListener<P: Keeping> {
    ledger: Rc<RefCell<Ledger>>,
    last_delivered: Option<u32>,
    receipts: P::Receipts,
}

impl<P: Keeping> LedgerListener<P> {
    pub fn new(ledger: &Rc<RefCell<Ledger>>) -> Self {
        Self { ledger: ledger.clone(), last_delivered: None, receipts: P::Receipts::default() }
    }
}

impl<P: Keeping> Listener<P> for LedgerListener<P> {
    fn listen(&mut self, now: u64, input: &mut &[u8], latencies: &mut Latencies, out: &mut Vec<u8>) -> Result<()> {
        let ledger = &mut *self.ledger.borrow_mut();
        while let Some(event) = P::take_event(input, &ledger.backlog, &mut self.receipts)? {
            match event {
                Event::Stored { first, count } => ledger.note_stored(first, count, now, latencies)?,
                Event::Delivery(payload) => {
                    match &mut ledger.check {
                        Check::InOrder(checker) => _ = checker.check(payload)?,
                        Check::Shared(shares) => match shares.check(payload, &mut self.last_delivered)?.time {
                            Stamp::UNTIMED => {}
                            time => latencies.record(time, now),
                        },
                    }
                    ledger.delivered += 1;
                }
                Event::Answer { holds, is_last } => {
                    (ledger.holds, ledger.is_answered) = (holds.or(ledger.holds), is_last)
                }
                Event::Located { is_misplaced } => (ledger.is_misplaced, ledger.is_answered) = (is_misplaced, true),
            }
        }
        P::acknowledge(&mut self.receipts, out);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::QueueType;

    #[test]
    fn an_acknowledgement_that_skips_repeats_or_runs_ahead_is_caught() {
        for (first, count, is_right) in [(3, 1, true), (4, 1, false), (2, 1, false), (3, 2, false)] {
            let backlog = Backlog {
                name: "a".into(),
                kind: Kind::Durable,
                queue_type: QueueType::Quorum,
                consumers: 1,
                prefetch: 1,
                pulls: false,
                placement: Default::default(),
            };
            let (mut ledger, mut latencies) = (Ledger::new(backlog, Stamp::SIZE), Latencies::default());
            ledger.unanswered.extend([1, 1, 1]);
            ledger.note_stored(1, 2, 9, &mut latencies).unwrap();
            assert_eq!(ledger.note_stored(first, count, 9, &mut latencies).is_ok(), is_right);
        }
    }
}
