//! Counts the messages that were discarded when a client was closed for not reading.
//!
//! Such a client may never get the last bytes of its old connection, so it is told on its next one.

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::connection::Slot;
use super::table::Table;
use crate::context::Context;
use crate::mesh::ToShard;
use crate::message::ClientId;
use crate::message::stored::LossCounts;

/// The most counts that a shard remembers. Beyond it, the older half is forgotten.
const MAX_COUNTS: usize = 65_536;

/// What closed clients have not been told. Every shard has a copy, since a client may return to any of them.
#[derive(Default)]
pub struct UnreportedLosses {
    /// The flag says whether the counts come from this shard, which then saves them at a clean stop.
    by_client: IndexMap<ClientId, (LossCounts, bool), RandomState>,
    len: usize,
}

impl UnreportedLosses {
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

    /// Drops what waits for a client that is being closed. If it has an ID, the counts wait for its next connection.
    pub fn discard_outbox(table: &mut Table, cx: &mut Context, slot: Slot, client: Option<ClientId>) {
        let outbox = table.fill(slot);
        outbox.clear();
        let Some(client) = client else { return };
        let counts: LossCounts =
            outbox.take_discarded().into_iter().map(|(label, count)| ((*label).into(), count)).collect();
        if !counts.is_empty() {
            cx.broadcast(|| ToShard::Unreported(client, counts.clone()));
        }
    }

    /// Tells a client what was discarded with its last connection, if anything was.
    pub fn report(&self, table: &mut Table, cx: &mut Context, slot: Slot, client: ClientId) {
        let Some((counts, _)) = self.by_client.get(&client) else { return };
        counts.iter().for_each(|(label, count)| table.fill(slot).report_discarded(&label[..].into(), *count));
        cx.broadcast(|| ToShard::Unreported(client, LossCounts::default()));
    }

    /// Takes the counts that come from this shard, to be saved at a clean stop.
    pub fn take_own(&mut self) -> impl Iterator<Item = (ClientId, LossCounts)> + use<> {
        let own = std::mem::take(self).by_client.into_iter().filter(|(_, (_, is_own))| *is_own);
        own.map(|(client, (counts, _))| (client, counts))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_counts_of_clients_that_never_return_are_bounded_and_the_newest_stay() {
        let (mut losses, counts) = (UnreportedLosses::default(), LossCounts::from(vec![(Box::default(), 1); 2]));
        let client = |number: usize| ClientId((number as u128).to_le_bytes());
        (0..MAX_COUNTS).for_each(|number| losses.set(client(number), counts.clone(), true));
        assert!(losses.len <= MAX_COUNTS && losses.len == 2 * losses.by_client.len());
        assert!(losses.by_client.contains_key(&client(MAX_COUNTS - 1)) && !losses.by_client.contains_key(&client(0)));
    }
}
