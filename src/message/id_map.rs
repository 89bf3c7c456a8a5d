//! An ordered map by message ID that wastes almost no memory, and never pauses to grow as a hash table does.

use std::cell::Cell;
use std::collections::VecDeque;
use std::mem;

use super::stored::MessageId;

/// The most entries in a chunk. Removing one from the middle moves up to half of them.
const CHUNK: usize = 128;
/// An emptied chunk of up to this capacity is kept, so that a map that is often empty seldom allocates.
const MAX_SPARE: usize = 64;

/// Rising IDs fill the chunks completely, where a B-tree would leave its nodes half empty.
pub struct IdMap<V> {
    /// They are sorted, and none is empty.
    chunks: VecDeque<Chunk<V>>,
    spare: VecDeque<(u32, V)>,
    len: usize,
    /// The chunk and the entry that the last search found. Messages are mostly looked up in runs.
    last_found: Cell<(u32, u32)>,
}

struct Chunk<V> {
    /// It is at most the first ID. All IDs in the chunk share its high half, so an entry holds only the low one.
    key: u64,
    entries: VecDeque<(u32, V)>,
}

impl<V> Default for IdMap<V> {
    fn default() -> Self {
        Self { chunks: VecDeque::new(), spare: VecDeque::new(), len: 0, last_found: Cell::default() }
    }
}

impl<V> Chunk<V> {
    #[inline]
    fn id(&self, low: u32) -> MessageId {
        MessageId(self.key >> 32 << 32 | u64::from(low))
    }

    #[inline]
    fn may_hold(&self, id: MessageId) -> bool {
        self.key >> 32 == id.0 >> 32
    }

    /// A backlog that takes every message of its shard has consecutive IDs, so this is usually the entry's index.
    #[inline(always)]
    fn guess(&self, id: MessageId) -> usize {
        ((id.0 as u32).wrapping_sub(self.entries[0].0) >> MessageId::LOW_BITS) as usize
    }

    #[inline(always)]
    fn has_at(&self, index: usize, id: MessageId) -> bool {
        self.entries.get(index).is_some_and(|entry| self.id(entry.0) == id)
    }

    fn search(&self, id: MessageId) -> Result<usize, usize> {
        self.entries.binary_search_by_key(&(id.0 as u32), |entry| entry.0)
    }
}

impl<V> IdMap<V> {
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub fn first(&self) -> Option<(MessageId, &V)> {
        let chunk = self.chunks.front()?;
        chunk.entries.front().map(|(low, value)| (chunk.id(*low), value))
    }

    /// Whether an ID is higher than all that are here.
    #[inline]
    pub fn is_after_all(&self, id: MessageId) -> bool {
        self.chunks.back().and_then(|chunk| Some(chunk.id(chunk.entries.back()?.0))).is_none_or(|last| last < id)
    }

    /// Gives the highest ID that is at most `last`.
    #[inline]
    pub fn last_through(&self, last: MessageId) -> Option<MessageId> {
        // A chunk's key may be below its first ID, and the answer is then in the chunk before it.
        self.chunks.range(..self.chunks_through(last)).rev().find_map(|chunk| {
            let count = chunk.entries.partition_point(|&(low, _)| chunk.id(low) <= last);
            Some(chunk.id(chunk.entries[count.checked_sub(1)?].0))
        })
    }

    /// Counts the IDs from `first` on. It takes a step for each chunk of them.
    pub fn count_from(&self, first: MessageId) -> usize {
        let mut chunks = self.chunks.range(self.chunks_through(first).saturating_sub(1)..);
        let Some(chunk) = chunks.next() else { return 0 };
        let before = chunk.entries.partition_point(|&(low, _)| chunk.id(low) < first);
        chunk.entries.len() - before + chunks.map(|chunk| chunk.entries.len()).sum::<usize>()
    }

    pub fn iter(&self) -> impl Iterator<Item = (MessageId, &V)> {
        self.iter_from(MessageId(0))
    }

    pub fn ids(&self) -> impl Iterator<Item = MessageId> {
        self.iter().map(|(id, _)| id)
    }

    pub fn iter_from(&self, first: MessageId) -> impl Iterator<Item = (MessageId, &V)> {
        let chunks = self.chunks.range(self.chunks_through(first).saturating_sub(1)..);
        chunks.flat_map(move |chunk| {
            let start = chunk.entries.partition_point(|&(low, _)| chunk.id(low) < first);
            chunk.entries.range(start..).map(|(low, value)| (chunk.id(*low), value))
        })
    }

    #[inline(always)]
    pub fn contains(&self, id: MessageId) -> bool {
        self.find(id).is_some()
    }

    #[inline(always)]
    pub fn get(&self, id: MessageId) -> Option<&V> {
        self.find(id).map(|(chunk, index)| &self.chunks[chunk].entries[index].1)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: MessageId) -> Option<&mut V> {
        self.find(id).map(|(chunk, index)| &mut self.chunks[chunk].entries[index].1)
    }

    /// Gives the value that the new one replaces.
    #[inline(always)]
    pub fn insert(&mut self, id: MessageId, value: V) -> Option<V> {
        if let Some(last) = self.chunks.back_mut().filter(|it| it.may_hold(id) && it.entries.len() < CHUNK)
            && last.entries.back().is_some_and(|entry| entry.0 < id.0 as u32)
        {
            last.entries.push_back((id.0 as u32, value));
            self.len += 1;
            return None;
        }
        self.insert_anywhere(id, value)
    }

    #[inline(never)]
    fn insert_anywhere(&mut self, id: MessageId, value: V) -> Option<V> {
        let (entry, next) = ((id.0 as u32, value), self.chunks_through(id));
        match next.checked_sub(1).map(|at| &mut self.chunks[at]).filter(|chunk| chunk.may_hold(id)) {
            None => self.start_chunk(next, id, entry, 1),
            Some(chunk) => match chunk.search(id) {
                Ok(index) => return Some(mem::replace(&mut chunk.entries[index], entry).1),
                Err(CHUNK) => self.start_chunk(next, id, entry, CHUNK),

                Err(index) if chunk.entries.len() < CHUNK => chunk.entries.insert(index, entry),
                Err(_) => {
                    let entries = chunk.entries.split_off(CHUNK / 2);
                    let upper = Chunk { key: chunk.id(entries[0].0).0, entries };
                    self.chunks.insert(next, upper);
                    return self.insert_anywhere(id, entry.1);
                }
            },
        }
        self.len += 1;
        None
    }

    #[inline(always)]
    pub fn remove(&mut self, id: MessageId) -> Option<V> {
        self.remove_if(id, |_| true)
    }

    /// Lets `change` change a value, and removes the value if `change` says so.
    #[inline(always)]
    pub fn remove_if(&mut self, id: MessageId, change: impl FnOnce(&mut V) -> bool) -> Option<V> {
        let first = self.chunks.front_mut()?;
        if !first.has_at(0, id) || first.entries.len() == 1 {
            return self.remove_anywhere(id, change);
        }
        change(&mut first.entries[0].1).then_some(())?;
        self.len -= 1;
        first.entries.pop_front().map(|(_, value)| value)
    }

    #[inline(never)]
    fn remove_anywhere(&mut self, id: MessageId, change: impl FnOnce(&mut V) -> bool) -> Option<V> {
        let ((at, index), has_others) = (self.find(id)?, self.chunks.len() > 1);
        let entries = &mut self.chunks[at].entries;
        change(&mut entries[index].1).then_some(())?;
        let (_, value) = entries.remove(index)?;
        if entries.is_empty() {
            self.remove_chunk(at);
        } else if has_others && entries.len() < entries.capacity() / 16 {
            entries.shrink_to_fit();
        }
        self.len -= 1;
        Some(value)
    }

    /// Counts the chunks whose keys are at most `id`.
    fn chunks_through(&self, id: MessageId) -> usize {
        // Messages are mostly looked up in rising order, and added near the end.
        let is_count = |&count: &usize| {
            self.chunks.get(count.wrapping_sub(1)).is_some_and(|chunk| chunk.key <= id.0)
                && self.chunks.get(count).is_none_or(|chunk| chunk.key > id.0)
        };
        let hinted = self.last_found.get().0 as usize;
        if let Some(count) = [hinted + 1, hinted + 2, self.chunks.len()].into_iter().find(is_count) {
            return count;
        }
        self.chunks.partition_point(|chunk| chunk.key <= id.0)
    }

    /// Gives the index of an ID's chunk, and its index there.
    #[inline(always)]
    fn find(&self, id: MessageId) -> Option<(usize, usize)> {
        let (at, last) = self.last_found.get();
        let chunk = self.chunks.get(at as usize);
        let (at, index) = match chunk {
            Some(chunk) if chunk.has_at(last as usize + 1, id) => (at, last + 1),
            Some(chunk) if chunk.has_at(last as usize, id) => (at, last),
            _ => self.search(id)?,
        };
        self.last_found.set((at, index));
        Some((at as usize, index as usize))
    }

    #[inline(never)]
    fn search(&self, id: MessageId) -> Option<(u32, u32)> {
        let hinted = self.last_found.get().0 as usize;
        let is_in_hinted = self.chunks.get(hinted).is_some_and(|chunk| chunk.has_at(chunk.guess(id), id));
        let at = if is_in_hinted { hinted } else { self.chunks_through(id).checked_sub(1)? };
        let (chunk, guess) = (&self.chunks[at], self.chunks[at].guess(id));
        let index =
            if chunk.has_at(guess, id) { guess } else { chunk.search(id).ok().filter(|_| chunk.may_hold(id))? };
        Some((at as u32, index as u32))
    }

    /// Puts an entry at the front of the chunk at `next` if that has room, or else in a new chunk before it.
    #[inline(never)]
    fn start_chunk(&mut self, next: usize, id: MessageId, entry: (u32, V), capacity: usize) {
        if !self.chunks.get(next).is_some_and(|chunk| chunk.may_hold(id) && chunk.entries.len() < CHUNK) {
            let mut entries = mem::take(&mut self.spare);
            entries.reserve_exact(capacity);
            self.chunks.insert(next, Chunk { key: id.0, entries });
        }
        self.chunks[next].key = id.0;
        self.chunks[next].entries.push_front(entry);
    }

    #[inline(never)]
    fn remove_chunk(&mut self, at: usize) {
        if let Some(chunk) = self.chunks.remove(at).filter(|chunk| chunk.entries.capacity() <= MAX_SPARE) {
            self.spare = chunk.entries;
        }
        if self.chunks.capacity() > 64 + 4 * self.chunks.len() {
            self.chunks.shrink_to(2 * self.chunks.len());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_agrees_with_a_b_tree() {
        for seed in 0..20 {
            let (mut rng, mut map, mut model) = (fastrand::Rng::with_seed(seed), IdMap::default(), BTreeMap::new());
            for run in 0..30 {
                // Runs up and down, around a change of the high half.
                let (start, step) = ((1 << 32) - 4000 + rng.i64(0..8000), rng.i64(-3..=3));
                let is_insert = rng.u8(..3) > 0;
                for id in (0..rng.i64(1..900)).map(|n| MessageId((start + n * step) as u64)) {
                    assert_eq!(map.get(id), model.get(&id));
                    match is_insert {
                        true => assert_eq!(map.insert(id, run), model.insert(id, run)),
                        false => assert_eq!(map.remove(id), model.remove(&id)),
                    }
                }
                assert!(map.iter().eq(model.iter().map(|(&id, run)| (id, run))));
                assert_eq!((map.len(), map.first()), (model.len(), map.iter().next()));
                let from = MessageId(start as u64);
                assert!(map.iter_from(from).eq(model.range(from..).map(|(&id, run)| (id, run))));
            }
        }
    }

    #[test]
    fn rising_ids_leave_no_room_unused() {
        let mut map = IdMap::default();
        (0..10 * CHUNK as u64).for_each(|id| _ = map.insert(MessageId(id << 9), ()));
        assert_eq!(map.chunks.iter().map(|chunk| chunk.entries.capacity()).sum::<usize>(), map.len());
    }
}
