//! The ledger owns the checks on the logs themselves: all copies commit the same entries, and none deletes an entry before
//! its release is committed. It reads each entry from the copy's own disk.

use std::collections::BTreeMap;

use super::node::Node;
use crate::log::{Group, Segments};

#[derive(Default)]
pub struct Ledger {
    /// Each committed entry by its shard and index, with `synced` left out, which is each copy's own.
    entries: BTreeMap<(usize, u64), Group>,
    /// The highest start that a committed entry of each shard has.
    released: BTreeMap<usize, u64>,
    /// The last entry that has been checked, by the copy's ID and its partition.
    checked: BTreeMap<(u64, usize), u64>,
}

impl Ledger {
    /// `dir` is where the node has its logs.
    pub fn check(&mut self, node: &Node, dir: &str) {
        for (number, group) in node.groups().into_iter().enumerate() {
            let (log, (history, committed)) = (&group.store().log, group.inspect());
            // With a planted fault, the copies of different shards or lives may have one ID.
            let checked = self.checked.entry((history.id(), number)).or_default();
            let first = std::mem::replace(checked, committed).max(history.base.index) + 1;
            for index in first..=committed {
                let (position, size) = (history.end_of(index - 1), log.segment_size());
                let path = Segments { dir: dir.into(), shard: number, size }.path(position / size);
                // A head that the run has damaged says nothing.
                let Some(group) =
                    Group::decode(&node.disk.state().bytes(&path)[(position % size) as usize..], position)
                else {
                    continue;
                };
                let group = Group { synced: 0, ..group };
                assert_eq!(
                    *self.entries.entry((number, index)).or_insert(group),
                    group,
                    "two copies have committed different entries"
                );
                let released = self.released.entry(number).or_default();
                *released = group.entry.unwrap().start.max(*released);
            }
            let released = self.released.get(&number).copied().unwrap_or(0);
            assert!(
                log.start() <= released,
                "{:?} deletes a part of log {number} that no committed entry has released",
                node.id
            );
        }
    }
}
