//! What the scenarios with a backlog share: making it, metering it and removing it.

use anyhow::{Result, ensure};

use super::Run;
use crate::feed::{KeptFeed, unique_word};
use crate::measure::{Measurement, Meter, Usage};
use crate::protocol::{Backlog, Keeping};

pub fn random_name() -> String {
    format!("load-{}", unique_word())
}

impl Run<'_> {
    /// Makes a backlog for `measure`, which removes it unless it is to stay. After a failure it is removed here.
    pub(super) fn with_new_backlog<P: Keeping>(
        &self,
        backlog: Backlog,
        in_flight: u64,
        measure: impl FnOnce(&mut KeptFeed<P>, &mut Measurement) -> Result<()>,
    ) -> Result<Measurement> {
        self.progress.begin("connecting");
        let mut feed = KeptFeed::new(backlog.clone(), in_flight, self.settings())?;
        ensure!(
            feed.count()?.is_none(),
            "the server has a backlog {} already; drain it, or choose another --name",
            backlog.name
        );

        let mut measurement = Measurement { product: feed.product.clone(), ..Measurement::default() };
        let result = feed.create().and_then(|()| measure(&mut feed, &mut measurement));
        if result.is_err() {
            // The backlog is removed over a new connection, since the old ones may be broken, or full of refusals.
            drop(feed);
            let _ = KeptFeed::<P>::new(backlog, 1, self.settings()).and_then(|mut feed| feed.remove());
        }
        result.map(|()| measurement)
    }

    /// Meters `drive`, until all that it began has ended. Nothing may be in flight before it.
    pub(super) fn metered_kept<P: Keeping>(
        &self,
        phase: &'static str,
        feed: &mut KeptFeed<P>,
        drive: impl FnOnce(&mut KeptFeed<P>) -> Result<()>,
    ) -> Result<Usage> {
        feed.latencies().clear();
        self.progress.begin(phase);
        let meter = Meter::start(self.generator, self.server.process.as_ref())?;
        drive(feed)?;
        feed.drain(|share| self.progress.show(share))?;
        meter.stop()
    }
}
