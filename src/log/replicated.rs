//! What a log does beside the rest when it is one copy of several. Each group is then one of Raft's entries, and all the
//! copies have it at the same position.
//!
//! The log takes orders here, and decides nothing: who leads, and what is committed, is left to `cluster`.

use std::mem;
use std::ops::Range;
use std::sync::Arc;

use super::Log;
use super::backup::Backup;
use super::blocks::{BLOCK, Blocks, round_up};
use super::fetcher::Fetcher;
use super::format::{Entry, Group};
use super::job::{Amendment, Work};
use super::replica_state::{Base, ReplicaState};
use super::replication::{LeadCheck, Replication};
use super::resizer::{Release, Resizer, Room};
use super::segments::{Manifest, Segments};
use super::space::{Allocation, Space};
use super::tail::Proposals;
use super::writer::Writer;
use crate::time::Time;

/// The calls that the log and its owner make, whether or not there are other copies.
impl Log {
    #[inline]
    pub fn is_replicated(&self) -> bool {
        self.replication.is_some()
    }

    /// Starts a check of the lead for an answer that is also going to wait until `position` is committed.
    ///
    /// None is needed for a position that has yet to be proposed, since its commit shows the same.
    #[inline]
    pub fn check_lead(&mut self, position: u64) -> LeadCheck {
        match &mut self.replication {
            Some(replication) if position <= self.writer.submitted() => {
                replication.is_check_wanted = true;
                LeadCheck(replication.started + 1)
            }
            _ => LeadCheck(0),
        }
    }

    #[inline]
    pub fn is_confirmed(&self, check: LeadCheck) -> bool {
        check.0 == 0 || self.replication.as_ref().is_some_and(|it| check.0 <= it.confirmed)
    }

    /// Whether no job may start for now, apart from a change that `cluster` has ordered.
    #[inline]
    pub fn is_held(&self) -> bool {
        self.replication.as_ref().is_some_and(|it| it.is_held())
    }

    /// Gives the position of a damaged record in a log that has other copies.
    #[inline]
    pub fn damage(&self) -> Option<u64> {
        self.replication.as_ref().and(self.fetcher.damaged_at())
    }

    /// Has the next entry tell all copies that they may start at `start`. None does so before that is committed.
    pub(super) fn propose_release(&mut self, start: u64) {
        if self.want_entry() {
            self.writer.tail.proposals.as_mut().expect("only a leader's owner releases").start = start;
        }
    }

    /// Starts a job that only saves the manifest, if `new` has something that must last.
    pub(super) fn next_save(&mut self, new: Manifest) -> Option<Work> {
        let (replication, old) = (self.replication.as_mut()?, self.space.manifest);
        if new.replica != old.replica || mem::take(&mut self.writer.is_quiet) && new.synced > old.synced {
            return Some(self.resizer.amend(Amendment::Save, new));
        }
        mem::take(&mut replication.removes_set_aside).then(|| self.resizer.amend(Amendment::RemoveSetAside, old))
    }
}

/// The calls for any copy.
impl Log {
    fn replication(&mut self) -> &mut Replication {
        self.replication.as_mut().expect("the log is one copy of several")
    }

    /// Gives the manifest as it is on the disk.
    pub fn manifest(&self) -> &Manifest {
        &self.space.manifest
    }

    pub fn set_vote(&mut self, term: u64, vote: u64) {
        let state = &mut self.replication().state;
        (state.term, state.vote) = (term, vote);
    }

    /// Whether the vote, any cut, and everything before `position` would outlast a power cut.
    pub fn is_saved(&self, position: u64) -> bool {
        let (Some(wanted), Some(saved)) = (&self.replication, &self.space.manifest.replica) else { return false };
        let has_vote = (saved.term, saved.vote) == (wanted.state.term, wanted.state.vote);
        has_vote && !wanted.is_amending && position <= self.writer.synced()
    }

    /// Notes that Raft has committed the entries up to `index`, which end at `position`.
    pub fn set_committed(&mut self, index: u64, position: u64) {
        self.writer.agreed = position;
        self.writer.tail.proposals.iter_mut().for_each(|proposals| proposals.next.commit = index);
    }

    pub fn allocation(&self) -> Allocation {
        Allocation { end: self.space.manifest.end, is_full: self.resizer.retry_at().is_some() }
    }

    /// Says whether entries may be appended up to `end`. If not, the log grows.
    pub fn room_up_to(&mut self, now: Time, end: u64) -> Room {
        if end > self.space.manifest.end {
            return self.resizer.grow_to(now, end);
        }
        if self.writer.has_gathered_much() { Room::Soon } else { Room::Ready }
    }

    /// Gives the bytes of a run of entries if they are in memory, and otherwise the caller should read them ahead. An
    /// entry has its head only once its write has started.
    pub fn entry_bytes(&self, range: Range<u64>) -> Option<&[u8]> {
        self.bytes_from(range.start)
            .get(..(range.end - range.start) as usize)
            .filter(|_| range.end <= self.writer.submitted())
    }

    /// Like [`Log::entry_bytes`] for entries that are written, but leaves the log free to change meanwhile.
    pub fn share_entries(&self, range: Range<u64>) -> Option<(Arc<Blocks>, Range<usize>)> {
        let (blocks, start) = self.cache.share(range.start)?;
        let end = start + (range.end - range.start) as usize;
        (end <= blocks.len()).then_some((blocks, start..end))
    }

    /// Whether a live record is in one of the segments that a start at `start` would delete.
    pub fn has_live_before(&self, start: u64) -> bool {
        let size = self.segments.size;
        self.space.groups_from(self.start()).any(|(group, is_live)| is_live && group / size < start / size)
    }

    /// The size of the largest live record, or more.
    pub fn largest_record(&self) -> u64 {
        self.space.largest()
    }

    /// Deletes everything before `start`, where the entry after `base` is.
    pub fn free(&mut self, start: u64, base: Base) {
        self.replication().state.base = base;
        self.resizer.release(Release { start, after: start });
    }

    /// Has the files removed that were set aside when this log was last found damaged.
    pub fn remove_set_aside(&mut self) {
        self.replication().removes_set_aside = true;
    }

    /// Starts no more jobs, until [`Log::disown`].
    pub fn freeze(&mut self) {
        self.replication().is_frozen = true;
    }

    /// Forgets all that the log's owner has held, asked for, or appended without its being proposed.
    pub fn disown(&mut self) {
        self.space.let_go_of_all();
        self.writer.drop_unproposed(&mut self.space);
        self.resizer.retry_now();
        (self.backup, self.reader_from) = (Backup::default(), None);
        self.replication().is_frozen = false;
    }

    /// Call it when the times that the log is given start to come from another clock.
    pub fn restart_timers(&mut self) {
        self.writer.restart_timers();
        self.resizer.retry_now();
    }
}

/// The calls for the leader's copy.
impl Log {
    /// Numbers all further groups in this term, from `index` on.
    pub fn lead(&mut self, term: u64, index: u64, commit: u64) {
        let next = Entry { term, index, commit, start: self.start(), holds_members: false };
        self.writer.tail.proposals = Some(Proposals { next, start: next.start, made: Vec::new() });
        self.resizer.leaders_end = 0;
    }

    /// Starts to lead with the empty entry that Raft has made for the new term.
    pub fn lead_with_entry(&mut self, term: u64, index: u64, commit: u64) -> Group {
        self.lead(term, index + 1, commit);
        let entry = Entry { term, index, commit, start: self.start(), holds_members: false };
        self.writer.append_entry(entry, &[], &mut self.space)
    }

    /// Gives the term in which it leads.
    pub fn lead_term(&self) -> Option<u64> {
        self.writer.tail.proposals.as_ref().map(|proposals| proposals.next.term)
    }

    /// Gives the groups that have been numbered since the last call. They are being written already.
    pub fn take_proposals(&mut self) -> Vec<Group> {
        self.writer.tail.proposals.as_mut().map(|proposals| mem::take(&mut proposals.made)).unwrap_or_default()
    }

    pub fn has_proposals(&self) -> bool {
        self.writer.tail.proposals.as_ref().is_some_and(|proposals| !proposals.made.is_empty())
    }

    fn has_room_for_entry(&self) -> bool {
        round_up(self.end()) + BLOCK as u64 <= self.space.limit()
    }

    /// Sees that another entry is proposed soon, if only for what its head says. Says whether there was room.
    pub fn want_entry(&mut self) -> bool {
        if self.has_unproposed() {
            self.writer.commit(self.end());
        } else if self.has_room_for_entry() {
            self.writer.append_entry(Entry::default(), &[], &mut self.space);
        }
        self.has_unproposed()
    }

    pub fn has_unproposed(&self) -> bool {
        self.writer.tail.has_unproposed(|_| true)
    }

    /// Appends a list of the members as an entry of its own, if there is room.
    pub fn append_members(&mut self, members: &[u8]) {
        if self.has_room_for_entry() {
            self.writer.append_entry(Entry { holds_members: true, ..Entry::default() }, members, &mut self.space);
        }
    }

    /// Whether a list of the members has yet to be proposed.
    pub fn has_unproposed_members(&self) -> bool {
        self.writer.tail.has_unproposed(Group::holds_members)
    }

    /// Notes how far a majority of the copies reach. Says whether that is news.
    pub fn set_majority(&mut self, majority: Allocation) -> bool {
        mem::replace(&mut self.space.majority, majority) != majority
    }

    /// Gives a check of the lead that is to start now. Only one is under way at a time.
    pub fn start_check(&mut self) -> Option<LeadCheck> {
        let replication = self.replication();
        (replication.started == replication.confirmed && mem::take(&mut replication.is_check_wanted)).then(|| {
            replication.started += 1;
            LeadCheck(replication.started)
        })
    }

    /// Notes that a majority has answered the check that is under way.
    pub fn confirm_check(&mut self) {
        let replication = self.replication();
        replication.confirmed = replication.started;
    }
}

/// The calls for a follower's copy.
impl Log {
    /// Stops leading. Whoever waits for a check of the lead must be gone.
    pub fn follow(&mut self) {
        self.writer.drop_unproposed(&mut self.space);
        (self.writer.tail.proposals, self.space.majority) = (None, Allocation::UNLIMITED);
        self.confirm_check();
        self.replication().is_check_wanted = false;
    }

    /// Keeps as much room as the leader has behind its last entry, as far as the leader's own log reaches.
    pub fn match_room(&mut self, leaders_end: u64, leaders_room: u64) {
        if self.replication().state.base.index > 0 {
            self.resizer.leaders_end = leaders_end.min(self.end() + leaders_room);
        }
    }

    /// Appends a group that the leader has sent. The caller must have checked its bytes, and that there is room.
    pub fn append_copy(&mut self, group: Group, bytes: &[u8]) {
        self.writer.append_copy(group, bytes, &mut self.space);
    }

    /// Whether no job is under way and all is written, so that the log may be cut, emptied or replaced.
    pub fn is_idle(&self) -> bool {
        let is_working = self.resizer.is_busy() || self.fetcher.is_reading_before(u64::MAX) || self.is_held();
        !is_working && !self.writer.is_writing() && self.writer.tail.blocks.is_empty()
    }

    /// Takes back the log's last groups, which are at these positions.
    pub fn cut(&mut self, heads: Vec<u64>) {
        assert!(self.is_idle() && heads[0] >= self.writer.agreed, "the log is in use, or the entries are committed");
        self.writer.resume_at(heads[0]);
        self.space.cut(heads[0]);
        self.space.manifest.synced = heads[0];
        self.cache.clear();
        self.fetcher = Fetcher::default();
        let manifest = self.space.manifest;
        self.replication().amend(Amendment::Cut(heads), manifest);
    }

    /// Empties the log, to go on from `start` with the entry after `base`.
    pub fn restart_at(&mut self, salt: u64, segment_size: u64, start: u64, base: Base) {
        let replica = Some(ReplicaState { base, ..self.replication().state });
        let end = start - start % segment_size;
        self.start_anew(Amendment::Empty, Manifest { salt, segment_size, start, synced: start, end, replica });
    }

    /// Sets the log's files aside, and makes it a new and empty copy.
    pub fn replace(&mut self, id: u64) {
        self.start_anew(Amendment::Replace, Manifest::of_new_copy(id));
    }

    /// Deletes the log's files, also any that were set aside, and makes it a new and empty copy.
    pub fn erase(&mut self, id: u64) {
        self.start_anew(Amendment::Empty, Manifest::of_new_copy(id));
        self.remove_set_aside();
    }

    fn start_anew(&mut self, amendment: Amendment, manifest: Manifest) {
        assert!(self.is_idle(), "the log is in use");
        self.segments = Arc::new(Segments { size: manifest.segment_size, ..Segments::clone(&self.segments) });
        (self.space, self.writer) = (Space::new(manifest), Writer::new(&manifest, manifest.start, None));
        (self.fetcher, self.resizer) = (Fetcher::default(), Resizer::new(manifest.start));
        self.cache.clear();
        self.replication = manifest.replica.map(Replication::new);
        self.replication().amend(amendment, manifest);
    }
}
