//! What `pub` knows of its persistent messages.

use std::collections::VecDeque;

use anyhow::anyhow;
use futures_lite::future::poll_once;

use super::connection::note;
use crate::client::{Receipt, StoreError, Stored};

#[derive(Default)]
pub struct Receipts {
    /// With each one's line of the input, which is 0 for a message from the command line.
    pending: VecDeque<(u64, Receipt)>,
    stored: u64,
    /// Stored, and kept for nobody.
    unkept: u64,
    failed: u64,
    first_failure: Option<(u64, StoreError)>,
}

impl Receipts {
    /// Adds one, and takes the answers that have come.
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

    /// Waits for the rest.
    pub async fn finish(mut self) -> anyhow::Result<()> {
        while let Some((line, receipt)) = self.pending.pop_front() {
            self.count(line, receipt.await);
        }
        let Self { stored, unkept, failed, .. } = self;
        if unkept > 0 {
            note(format_args!(
                "warning: no durable subscription or queue keeps {unkept} persistent message(s); \
                 make a durable first with `corecast sub --durable NAME`, or use --queue"
            ));
        }
        match self.first_failure {
            None => Ok(()),
            Some((0, error)) => Err(error.into()),
            Some((line, error)) => {
                Err(anyhow!("line {line}: {error}; {stored} message(s) were stored, and {failed} not"))
            }
        }
    }

    fn count(&mut self, line: u64, answer: Result<Stored, StoreError>) {
        match answer {
            Ok(Stored { backlogs, .. }) => {
                (self.stored, self.unkept) = (self.stored + 1, self.unkept + u64::from(backlogs == 0))
            }
            Err(error) => {
                self.failed += 1;
                self.first_failure.get_or_insert((line, error));
            }
        }
    }
}
