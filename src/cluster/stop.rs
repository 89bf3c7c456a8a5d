//! The last steps of a shard whose node is stopping. Each carries parcels for the node's other shards, so they go together.

use super::TICKS;

/// A shard goes on without having handed everything over after this many ticks.
const MAX_VACATING: u32 = 40 * TICKS;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    /// Its clients are gone, and it leads nothing.
    Vacated,
    /// It has given its lease up, so that no change to the catalog waits for that to run out.
    Parted,
    /// Its last parcels have had time to leave.
    Gone,
}

#[derive(Default)]
pub struct Stop {
    step: Option<Step>,
    /// The ticks for which it has been waiting for something that may never come.
    ticks: u32,
}

impl Stop {
    /// Gives the next step if it can be taken now. `all` has the last step of each of the node's shards.
    pub fn advance(
        &mut self,
        is_tick: bool,
        is_vacated: bool,
        all: &[Option<Step>],
        has_passed_on: bool,
    ) -> Option<Step> {
        let are_together = all.iter().all(|&step| step >= self.step);
        self.ticks += u32::from(is_tick && are_together);
        let next = match self.step {
            None if is_vacated || self.ticks > MAX_VACATING => Step::Vacated,
            // The successors need the fronts that this home keeps, and partition 0's must hear that the lease is given up.
            Some(Step::Vacated) if are_together && (has_passed_on || self.ticks > TICKS) => Step::Parted,
            Some(Step::Parted) if self.ticks > 1 => Step::Gone,
            _ => return None,
        };
        *self = Self { step: Some(next), ticks: 0 };
        self.step
    }
}
