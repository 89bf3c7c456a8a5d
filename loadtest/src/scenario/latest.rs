//! What the scenarios with `latest` messages share: explaining a gap, and deleting their last values.

use anyhow::{Context, Result};

use super::Run;
use crate::check::{Checker, Fault};
use crate::feed::Plan;
use crate::measure::Measurement;
use crate::net::Network;
use crate::protocol::Native;
use crate::server::Scheme;

const CONFLATED: &str = "a subscriber that must miss nothing had a gap; if it fell a whole round of the subjects \
                         behind, the server was right to conflate, so raise --subjects or lower --rate";

impl Run<'_> {
    /// Calls `measure`, and then deletes the plan's last values, even after a failure.
    pub(super) fn with_last_values(
        &self,
        plan: Plan,
        measure: impl FnOnce(Plan) -> Result<Measurement>,
    ) -> Result<Measurement> {
        if !plan.is_latest {
            return measure(plan);
        }
        let pattern = plan.patterns[0].clone();
        let result = measure(plan).map_err(|error| match error.downcast_ref() {
            Some(Fault::Gap { .. }) => error.context(CONFLATED),
            _ => error,
        });
        let forgotten = if self.server.url.scheme == Scheme::Corecast { self.forget(&pattern) } else { Ok(()) };
        let measurement = result?;
        forgotten.with_context(|| format!("cannot delete the last values of {pattern}"))?;
        Ok(measurement)
    }

    /// Deletes last values over a new connection, since the old ones may be broken.
    fn forget(&self, pattern: &str) -> Result<()> {
        let mut network = Network::<Native>::new(&self.server.target, 1, self.options.timeout)?;
        let id = network.connect(Checker::from_start(0..0, 0))?;
        network.say(id, |out| Native::forget(pattern, out))?;
        network.flush_and_wait(&[id])
    }
}
