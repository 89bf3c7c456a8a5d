//! Finds the channel sets that hold a channel. Their items are indexed by the bytes that they start with.

use foldhash::{HashMap, HashSet};

use super::FilterId;
use crate::address::{Channel, ChannelRange, ChannelSet};

#[derive(Default)]
pub struct ChannelIndex {
    by_start: HashMap<Box<[u8]>, HashSet<(ChannelRange, FilterId)>>,
}

/// Returns the leading bytes that all channels of `range` share.
pub fn start_of(range: &ChannelRange) -> Box<[u8]> {
    range.only().map_or_else(|| range.fixed().into(), |channel| channel.as_bytes()[..].into())
}

impl ChannelIndex {
    pub fn insert(&mut self, set: &ChannelSet, id: FilterId) {
        for range in set.ranges() {
            self.by_start.entry(start_of(range)).or_default().insert((*range, id));
        }
    }

    pub fn remove(&mut self, set: &ChannelSet, id: FilterId) {
        for range in set.ranges() {
            let start = start_of(range);
            let Some(ranges) = self.by_start.get_mut(&start) else { continue };
            ranges.remove(&(*range, id));
            if ranges.is_empty() {
                self.by_start.remove(&start);
            }
        }
    }

    /// Fills the empty `found` with the sets that hold `channel`, and says how many ranges that tried.
    pub fn find(&self, channel: Channel, found: &mut Vec<FilterId>) -> usize {
        let candidates = (0..=4).filter_map(|len| self.by_start.get(&channel.as_bytes()[..len])).flatten();
        let mut tried = 0;
        found.extend(candidates.inspect(|_| tried += 1).filter(|(range, _)| range.contains(channel)).map(|(_, id)| id));
        // A set's items may overlap.
        found.sort_unstable();
        found.dedup();
        tried
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.by_start.is_empty()
    }
}
