//! Last values: taking them for a new subscription, and deleting them.
//!
//! An owner keeps a `latest` message as it forwards it, and takes a subscription's values as it registers it. So a
//! message is among the values or in the live stream, and never in both.

use std::sync::Arc;

use super::Broker;
use super::connection::Slot;
use super::interest::Interest;
use super::mesh::Control;
use crate::address::Filter;
use crate::store::LastValue;

/// Which last values a subscription starts with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Snapshot {
    /// Those that policies send to all.
    Offered,
    /// All that match, and then a notice of their end.
    Asked,
}

impl Broker {
    /// Deletes the last values that match. A flush then waits until that is committed.
    pub fn forget_last_values(&mut self, slot: Slot, filter: Filter) {
        let filter = Arc::new(filter);
        for owner in self.placement.owners(&filter) {
            self.tell(owner, Control::Forget(filter.clone()));
            self.charge_for_verdicts(slot, owner, 0);
        }
    }

    pub(super) fn on_forget(&mut self, filter: &Filter) {
        let effort = self.store.forget_last_values(filter);
        self.connections.budget.spend_on_matching(effort);
    }

    pub(super) fn take_last_values(&mut self, filter: &Filter, interest: &Interest) -> Vec<LastValue> {
        let Some(snapshot) = interest.snapshot else { return Vec::new() };
        let mut values = Vec::new();
        for value in self.store.last_values.near(filter) {
            let message = value.message.parcel().message;
            self.connections.budget.spend_on_matching(message.address().matching_steps());
            if self.audiences.reaches(filter, message.address())
                && value.is_current(self.now)
                && Some(value.message.parcel().publisher) != interest.deaf_to
                && (snapshot == Snapshot::Asked || self.policies.offers_last_value(message.address()))
            {
                values.push(value.clone());
            }
        }
        values
    }
}
