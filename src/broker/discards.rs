//! Telling a subscriber of messages that were discarded where its outbox could not report them.
//!
//! That is so for a durable that had no room, and for a client that was closed for not reading. Such a client may never
//! get the last bytes of its old connection, so it is told on its next one.

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::Broker;
use super::connection::Slot;
use super::mesh::Control;
use super::subscription::SubscriptionKey;
use crate::message::ClientId;
use crate::store::{LossCounts, Untold};

/// The most counts that a shard remembers. Beyond it, the older half is forgotten.
const MAX_COUNTS: usize = 65_536;

/// What closed clients have not been told. Every shard has a copy, since a client may return to any of them.
#[derive(Default)]
pub struct UntoldDiscards {
    /// With whether they come from this shard, which then saves them at a clean stop.
    by_client: IndexMap<ClientId, (LossCounts, bool), RandomState>,
    len: usize,
}

impl UntoldDiscards {
    /// Replaces a client's counts. With none, it forgets the client.
    pub fn set(&mut self, client: ClientId, counts: LossCounts, is_own: bool) {
        self.len += counts.len();
        let old = if counts.is_empty() {
            self.by_client.swap_remove(&client)
        } else {
            self.by_client.insert(client, (counts, is_own))
        };
        self.len -= old.map_or(0, |(counts, _)| counts.len());
        while self.len > MAX_COUNTS {
            let older = self.by_client.drain(..self.by_client.len().div_ceil(2));
            self.len -= older.map(|(_, (counts, _))| counts.len()).sum::<usize>();
        }
    }
}

impl Broker {
    /// Drops what waits for a client that is being closed. If it has an ID, the counts wait for its next connection.
    pub fn discard_outbox(&mut self, slot: Slot, client: Option<ClientId>) {
        let outbox = self.connections.outbox(slot);
        outbox.clear();
        let Some(client) = client else { return };
        let counts: LossCounts =
            outbox.take_discarded().into_iter().map(|(label, count)| ((*label).into(), count)).collect();
        if !counts.is_empty() {
            self.placement.shards().for_each(|shard| self.tell(shard, Control::Untold(client, counts.clone())));
        }
    }

    /// Tells a client what was discarded with its last connection, if anything was.
    pub fn report_earlier_discards(&mut self, slot: Slot, client: ClientId) {
        let Some((counts, _)) = self.untold_discards.by_client.get(&client).cloned() else { return };
        for (label, count) in counts.iter() {
            self.connections.outbox(slot).report_discarded(&label[..].into(), *count);
        }
        self.placement.shards().for_each(|shard| self.tell(shard, Control::Untold(client, LossCounts::default())));
    }

    /// Gives every shard the counts that the last run has saved here.
    pub(super) fn recover_untold_discards(&mut self) {
        for Untold { client, counts, .. } in std::mem::take(&mut self.store.untold) {
            self.placement.shards().for_each(|shard| self.tell(shard, Control::Untold(client, counts.clone())));
        }
    }

    /// Moves this shard's counts to the store, which logs them as it closes.
    pub(super) fn hand_over_untold_discards(&mut self) {
        let (boot, all) = (self.store.boot(), std::mem::take(&mut self.untold_discards).by_client);
        let own = all.into_iter().filter(|(_, (_, is_own))| *is_own);
        self.store.untold.extend(own.map(|(client, (counts, _))| Untold { boot, client, counts }));
    }

    pub(super) fn on_discarded(&mut self, key: SubscriptionKey, count: u64) {
        let subscription = &self.subscriptions[key.index()];
        if let Some(slot) = subscription.connection {
            self.connections.outbox(slot).report_discarded(&subscription.label, count);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_counts_of_clients_that_never_return_are_bounded_and_the_newest_stay() {
        let (mut untold, counts) = (UntoldDiscards::default(), LossCounts::from(vec![(Box::default(), 1); 2]));
        let client = |number: usize| ClientId((number as u128).to_le_bytes());
        (0..MAX_COUNTS).for_each(|number| untold.set(client(number), counts.clone(), true));
        assert!(untold.len <= MAX_COUNTS && untold.len == 2 * untold.by_client.len());
        assert!(untold.by_client.contains_key(&client(MAX_COUNTS - 1)) && !untold.by_client.contains_key(&client(0)));
    }
}
