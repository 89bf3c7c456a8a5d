//! An ordered map by message ID that wastes almost no memory.

use std::collections::{BTreeMap, VecDeque};

use super::MessageId;

const CHUNK: usize = 512;

/// Sorted chunks, each under a key that is at most its first ID. The IDs in a chunk share their high half, so an
/// entry holds only the low one. Rising IDs fill chunks to the brim, where a B-tree would leave its nodes half empty.
pub struct IdMap<V> {
    chunks: BTreeMap<u64, VecDeque<(u32, V)>>,
    len: usize,
}

impl<V> Default for IdMap<V> {
    fn default() -> Self {
        Self { chunks: BTreeMap::new(), len: 0 }
    }
}

#[inline]
fn joined(key: u64, low: u32) -> MessageId {
    MessageId(key >> 32 << 32 | u64::from(low))
}

#[inline]
fn same_high(key: u64, id: MessageId) -> bool {
    key >> 32 == id.0 >> 32
}

/// Most changes are at the ends.
#[inline]
fn search<V>(chunk: &VecDeque<(u32, V)>, id: MessageId) -> Result<usize, usize> {
    let low = id.0 as u32;
    match (chunk.front(), chunk.back()) {
        (Some(first), _) if first.0 == low => Ok(0),
        (_, Some(last)) if last.0 < low => Err(chunk.len()),
        _ => chunk.binary_search_by_key(&low, |entry| entry.0),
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
        let (&key, chunk) = self.chunks.first_key_value()?;
        chunk.front().map(|(low, value)| (joined(key, *low), value))
    }

    pub fn iter(&self) -> impl Iterator<Item = (MessageId, &V)> {
        self.chunks.iter().flat_map(|(&key, chunk)| chunk.iter().map(move |(low, value)| (joined(key, *low), value)))
    }

    pub fn ids_from(&self, first: MessageId) -> impl Iterator<Item = MessageId> {
        let start = self.chunks.range(..=first.0).next_back().map_or(0, |(&key, _)| key);
        let ids = self.chunks.range(start..).flat_map(|(&key, chunk)| chunk.iter().map(move |it| joined(key, it.0)));
        ids.skip_while(move |&id| id < first)
    }

    #[inline]
    pub fn get(&self, id: MessageId) -> Option<&V> {
        let (_, chunk) = self.chunks.range(..=id.0).next_back().filter(|&(&key, _)| same_high(key, id))?;
        Some(&chunk[search(chunk, id).ok()?].1)
    }

    #[inline]
    pub fn get_mut(&mut self, id: MessageId) -> Option<&mut V> {
        let (_, chunk) = self.chunk_for(id)?;
        let index = search(chunk, id).ok()?;
        Some(&mut chunk[index].1)
    }

    /// Gives the value that it replaces.
    #[inline]
    pub fn insert(&mut self, id: MessageId, value: V) -> Option<V> {
        let entry = (id.0 as u32, value);
        if let Some((key, chunk)) = self.chunk_for(id) {
            match search(chunk, id) {
                Ok(index) => return Some(std::mem::replace(&mut chunk[index], entry).1),
                Err(index) if chunk.len() < CHUNK => chunk.insert(index, entry),
                Err(CHUNK) => self.start_chunk(id, entry, CHUNK),
                Err(_) => {
                    let upper = chunk.split_off(CHUNK / 2);
                    self.chunks.insert(joined(key, upper[0].0).0, upper);
                    return self.insert(id, entry.1);
                }
            }
        } else {
            self.start_chunk(id, entry, 1);
        }
        self.len += 1;
        None
    }

    #[inline]
    pub fn remove(&mut self, id: MessageId) -> Option<V> {
        self.remove_if(id, |_| true)
    }

    /// Lets `change` change a value, and removes that if it says so.
    #[inline]
    pub fn remove_if(&mut self, id: MessageId, change: impl FnOnce(&mut V) -> bool) -> Option<V> {
        let (key, chunk) = self.chunk_for(id)?;
        let index = search(chunk, id).ok().filter(|&index| change(&mut chunk[index].1))?;
        let (_, value) = if index == 0 { chunk.pop_front() } else { chunk.remove(index) }?;
        if chunk.is_empty() {
            self.chunks.remove(&key);
        } else if chunk.len() < chunk.capacity() / 16 {
            chunk.shrink_to_fit();
        }
        self.len -= 1;
        Some(value)
    }

    #[inline]
    fn chunk_for(&mut self, id: MessageId) -> Option<(u64, &mut VecDeque<(u32, V)>)> {
        let (key, chunk) = if self.chunks.last_key_value().is_some_and(|(&key, _)| key <= id.0) {
            self.chunks.iter_mut().next_back()
        } else {
            self.chunks.range_mut(..=id.0).next_back()
        }?;
        same_high(*key, id).then_some((*key, chunk))
    }

    /// Puts an entry at the front of the next chunk if that has room, or else in a new one.
    #[cold]
    fn start_chunk(&mut self, id: MessageId, entry: (u32, V), capacity: usize) {
        let next = self.chunks.range(id.0..).next().filter(|&(&key, chunk)| same_high(key, id) && chunk.len() < CHUNK);
        let next = next.map(|(&key, _)| key).and_then(|key| self.chunks.remove(&key));
        let mut chunk = next.unwrap_or_else(|| VecDeque::with_capacity(capacity));
        chunk.push_front(entry);
        self.chunks.insert(id.0, chunk);
    }
}

#[cfg(test)]
mod tests {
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
            }
        }
    }

    #[test]
    fn rising_ids_leave_no_room_unused() {
        let mut map = IdMap::default();
        (0..10 * CHUNK as u64).for_each(|id| _ = map.insert(MessageId(id << 9), ()));
        assert_eq!(map.chunks.values().map(VecDeque::capacity).sum::<usize>(), map.len());
    }
}
