//! Knows where each entry is in the log, and is Raft's storage.
//!
//! Raft is given the entries without their bytes, so it never waits for the disk. They are added from the log as a
//! message leaves.

use std::collections::VecDeque;
use std::ops::{Range, RangeInclusive};

use raft::prelude::{Entry, EntryType, HardState, Snapshot};
use raft::{GetEntriesContext, RaftState, Storage, StorageError};

use super::members;
use crate::log::{Base, Group, Manifest, Members, ReplicaState};
use crate::message::Reader;

pub struct History {
    pub base: Base,
    /// The position of each entry after the base, and last the log's end.
    positions: VecDeque<u64>,
    /// These four each have the indexes of the entries that change something, with the new value.
    terms: VecDeque<(u64, u64)>,
    members: VecDeque<(u64, Members)>,
    starts: VecDeque<(u64, u64)>,
    /// The value is the last change of the members that the entry's head shows to be committed.
    settled: VecDeque<(u64, u64)>,
    /// What the manifest said at the start, and the highest commit that was found in an entry.
    saved: ReplicaState,
    commit: u64,
}

/// Gives the value that the last of the `changes` up to `index` has.
fn value_at<T: Copy>(changes: &VecDeque<(u64, T)>, index: u64) -> Option<(u64, T)> {
    changes.get(changes.partition_point(|&(at, _)| at <= index).checked_sub(1)?).copied()
}

/// Reads the record of a whole group that holds members.
pub fn members_in(group: &Group, bytes: &[u8]) -> Option<Members> {
    members::decode(&mut Reader::new(group.records(bytes).next()?.1))
}

impl History {
    /// Makes the history of a log whose entries are yet to be found.
    pub fn new(manifest: &Manifest) -> Self {
        let (saved, (terms, members, starts, settled)) = (manifest.replica.unwrap_or_default(), Default::default());
        Self {
            base: saved.base,
            positions: [manifest.start].into(),
            terms,
            members,
            starts,
            settled,
            saved,
            commit: saved.base.index,
        }
    }

    /// Adds a whole group that recovery has found. Says whether it is the entry that has to come next.
    pub fn recover(&mut self, group: &Group, bytes: &[u8]) -> bool {
        let members = group.holds_members().then(|| members_in(group, bytes));
        let entry = group.entry.filter(|it| it.index == self.last() + 1 && it.commit < it.index);
        let Some(entry) = entry.filter(|_| members != Some(None)) else { return false };
        self.commit = self.commit.max(entry.commit);
        self.push(group, members.flatten());
        true
    }

    pub fn push(&mut self, group: &Group, members: Option<Members>) {
        let entry = group.entry.expect("a replicated log has only entries");
        assert_eq!((entry.index, group.position), (self.last() + 1, self.end()), "the entry is out of turn");
        if entry.term != self.term_at(self.last()) {
            self.terms.push_back((entry.index, entry.term));
        }
        if entry.start > self.starts.back().map_or(self.start(), |&(_, start)| start) {
            self.starts.push_back((entry.index, entry.start));
        }
        let change = value_at(&self.members, entry.commit).filter(|&(at, _)| at > self.settled_at(entry.index));
        self.settled.extend(change.map(|(at, _)| (entry.index, at)));
        self.members.extend(members.map(|members| (entry.index, members)));
        self.positions.push_back(group.next());
    }

    /// Forgets the entries from `first` on, and gives their positions.
    pub fn cut(&mut self, first: u64) -> Vec<u64> {
        let kept = (first - self.base.index) as usize;
        let heads = Vec::from_iter(self.positions.range(kept - 1..self.positions.len() - 1).copied());
        self.positions.truncate(kept);
        self.terms.retain(|&(index, _)| index < first);
        self.members.retain(|&(index, _)| index < first);
        self.starts.retain(|&(index, _)| index < first);
        self.settled.retain(|&(index, _)| index < first);
        heads
    }

    /// Forgets the entries up to `last`, which becomes the base.
    pub fn compact(&mut self, last: u64) {
        let base = Base { index: last, term: self.term_at(last), members: self.members_at(last) };
        self.positions.drain(..(last - self.base.index) as usize);
        self.terms.retain(|&(index, _)| index > last);
        self.members.retain(|&(index, _)| index > last);
        self.starts.retain(|&(_, start)| start > self.positions[0]);
        self.settled.retain(|&(_, change)| change > last);
        self.base = base;
    }

    /// Whether this copy has been given a vote, as far as its own entries say.
    pub fn has_had_vote(&self) -> bool {
        self.members
            .iter()
            .map(|(_, members)| members)
            .chain([&self.base.members])
            .any(|it| it.voters.contains(&self.id()))
    }

    pub fn id(&self) -> u64 {
        self.saved.id
    }

    /// Gives the last entry that was known to be committed at the start.
    pub fn recovered_commit(&self) -> u64 {
        self.commit
    }

    pub fn last(&self) -> u64 {
        self.base.index + self.positions.len() as u64 - 1
    }

    pub fn start(&self) -> u64 {
        self.positions[0]
    }

    pub fn end(&self) -> u64 {
        self.end_of(self.last())
    }

    /// Gives the position behind an entry, or the start for one that is gone.
    pub fn end_of(&self, index: u64) -> u64 {
        self.positions[index.saturating_sub(self.base.index) as usize]
    }

    pub fn range(&self, indexes: RangeInclusive<u64>) -> Range<u64> {
        self.end_of(indexes.start() - 1)..self.end_of(*indexes.end())
    }

    /// Gives the last of the entries from `first` to `last` that fit in `bytes` together, and at least the first.
    pub fn last_within(&self, first: u64, last: u64, bytes: u64) -> u64 {
        let limit = self.end_of(first - 1).saturating_add(bytes);
        (self.base.index + self.positions.partition_point(|&end| end <= limit) as u64 - 1).clamp(first, last)
    }

    pub fn term_at(&self, index: u64) -> u64 {
        value_at(&self.terms, index).map_or(self.base.term, |(_, term)| term)
    }

    pub fn members_at(&self, index: u64) -> Members {
        value_at(&self.members, index).map_or(self.base.members, |(_, members)| members)
    }

    /// Gives the index of the last entry that has changed the members, or the base's.
    pub fn last_change_of_members(&self) -> u64 {
        self.members.back().map_or(self.base.index, |&(index, _)| index)
    }

    /// Gives the last change of the members that a copy with the entries up to `index` goes by even after a restart.
    ///
    /// A restart learns what is committed only from the heads of later entries.
    pub fn settled_at(&self, index: u64) -> u64 {
        value_at(&self.settled, index).map_or(self.base.index, |(_, change)| change)
    }

    /// Gives the last entry up to `index` that has released a part of the log, and the last entry of that part.
    pub fn release_at(&self, index: u64) -> Option<(u64, u64)> {
        let (by, start) = value_at(&self.starts, index)?;
        Some((by, self.base.index + self.positions.binary_search(&start).ok()? as u64)).filter(|&(by, last)| last < by)
    }
}

impl Storage for History {
    fn initial_state(&self) -> raft::Result<RaftState> {
        // An entry may have reached the disk ahead of its term, and then the copy has told nobody of any vote in that.
        let term = self.saved.term.max(self.term_at(self.last()));
        let vote = if term == self.saved.term { self.saved.vote } else { 0 };
        let hard_state = HardState { term, vote, commit: self.commit, ..HardState::default() };
        Ok(RaftState::new(hard_state, members::conf_state(&self.members_at(self.commit))))
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        bytes: impl Into<Option<u64>>,
        _: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        let entry = |index| {
            let holds_members = value_at(&self.members, index).is_some_and(|(at, _)| at == index);
            let entry_type = if holds_members { EntryType::EntryConfChangeV2 } else { EntryType::EntryNormal };
            Entry { entry_type, term: self.term_at(index), index, ..Entry::default() }
        };
        Ok((low..=self.last_within(low, high - 1, bytes.into().unwrap_or(u64::MAX))).map(entry).collect())
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        match index {
            _ if index < self.base.index => Err(StorageError::Compacted.into()),
            _ if index > self.last() => Err(StorageError::Unavailable.into()),
            _ => Ok(self.term_at(index)),
        }
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.base.index + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.last())
    }

    /// A snapshot has no data. The log from its start on holds all that is live, so a follower is only told where that is.
    fn snapshot(&self, _: u64, _: u64) -> raft::Result<Snapshot> {
        Ok(snapshot_of(&self.base))
    }
}

pub fn snapshot_of(base: &Base) -> Snapshot {
    let mut snapshot = Snapshot::default();
    let metadata = snapshot.mut_metadata();
    (metadata.index, metadata.term) = (base.index, base.term);
    metadata.set_conf_state(members::conf_state(&base.members));
    snapshot
}
