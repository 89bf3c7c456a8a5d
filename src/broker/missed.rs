//! A durable or a feed that has no room for a transient message misses it, so that the others still get it.

use tracing::warn;

use super::Broker;
use super::counters::Counter;
use super::mesh::Control;
use super::takers::{Rota, TakerKey};
use crate::store::{BacklogKey, Refusal};

impl Broker {
    #[cold]
    pub(super) fn count_missed(&mut self, key: BacklogKey, why: Refusal) {
        self.count(Counter::NoRoomInBacklog, 1);
        self.store.count_missed(self.now, key);
        self.flows.wake(key);
        if self.flows.may_warn(key, self.now)
            && let Some(title) = self.title_of(key)
        {
            warn!("{} misses transient messages: {why}", title.place());
        }
    }

    /// Tells one of a durable's subscribers how many messages the durable has missed since one was last told.
    pub(super) fn report_missed(&mut self, key: BacklogKey, taker: TakerKey) {
        if let count @ 1.. = self.store.take_missed(self.now, key) {
            self.tell(self.takers[taker].home, Control::Discarded(self.takers[taker].subscription, count));
        }
    }

    /// Tells the subscriber whose turn it is, if there is one.
    #[inline]
    pub(super) fn report_missed_to_next(&mut self, key: BacklogKey) {
        if self.store.missed(key) > 0
            && let Some((_, taker, _)) = self.takers.first_ready(&[Rota::Backlog(key)])
        {
            self.report_missed(key, taker);
        }
    }
}
