//! Counts what became of the persistent messages of `pub`, and words the result. Sending them again is left to the
//! client library.

use std::collections::VecDeque;

use anyhow::bail;
use futures_lite::future::poll_once;

use crate::client::{Receipt, StoreError, Stored};

#[derive(Default)]
pub struct Receipts {
    /// The receipts that have no answer yet, each with its line of the input, which is 0 for a message from the command
    /// line.
    pending: VecDeque<(u64, Receipt)>,
    stored: u64,
    /// How many messages nobody will ever get, and the line of the first of those.
    unroutable: u64,
    first_unroutable: Option<u64>,
    failed: u64,
    first_failure: Option<(u64, StoreError)>,
}

impl Receipts {
    /// Adds a receipt, and counts the answers that have come so far.
    pub async fn add(&mut self, line: u64, receipt: Receipt) {
        self.pending.push_back((line, receipt));
        while let Some((line, receipt)) = self.pending.front_mut()
            && let (line, Some(answer)) = (*line, poll_once(tokio::task::unconstrained(receipt)).await)
        {
            self.pending.pop_front();
            self.count(line, answer);
        }
    }

    pub fn has_failure(&self) -> bool {
        self.first_failure.is_some()
    }

    /// Waits for all answers, and fails if a message was not stored. Otherwise it describes the messages that nobody
    /// will get, if any.
    pub async fn finish(mut self) -> anyhow::Result<Option<String>> {
        while let Some((line, receipt)) = self.pending.pop_front() {
            self.count(line, receipt.await);
        }
        let Self { stored, failed, .. } = self;
        let unroutable = self.first_unroutable.map(|line| {
            let which = match line {
                0 => "the persistent message".into(),
                _ => format!("{} persistent message(s), the first on line {line},", self.unroutable),
            };
            format!(
                "{which} reached no subscriber, and went into no durable subscription or queue; \
                 make a durable first with `corecast sub --durable NAME`, or use --queue"
            )
        });
        let refused = self.first_failure.map(|(line, error)| match line {
            0 => error.to_string(),
            _ => format!("line {line}: {error}; {stored} message(s) were stored, and {failed} not"),
        });
        match (refused, unroutable) {
            (None, unroutable) => Ok(unroutable),
            (Some(refused), Some(unroutable)) => bail!("{refused}; besides, {unroutable}"),
            (Some(refused), None) => bail!(refused),
        }
    }

    fn count(&mut self, line: u64, answer: Result<Stored, StoreError>) {
        match answer {
            Ok(Stored { is_unroutable: true, .. }) => {
                self.unroutable += 1;
                self.first_unroutable.get_or_insert(line);
            }
            Ok(_) => self.stored += 1,
            Err(error) => {
                self.failed += 1;
                self.first_failure.get_or_insert((line, error));
            }
        }
    }
}
