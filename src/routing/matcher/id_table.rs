//! A hash table of IDs, whose keys are kept elsewhere. It grows in small steps, so a million keys cause no pause.

use hashbrown::HashTable;

/// Each part grows by itself, and no two fill up at quite the same time.
const PARTS: usize = 64;

/// Each ID has its key's hash beside it, so that a part can grow without reading the keys.
pub struct IdTable(Box<[HashTable<(u32, u32)>; PARTS]>);

impl Default for IdTable {
    fn default() -> Self {
        Self(Box::new(std::array::repeat(HashTable::new())))
    }
}

/// A part goes by the highest and the lowest bits of a hash, so it is chosen by those in the middle.
#[inline]
fn place(hash: u32) -> (usize, u64) {
    ((hash >> 19) as usize % PARTS, u64::from(hash) << 32 | u64::from(hash))
}

impl IdTable {
    #[inline]
    pub fn find(&self, hash: u32, has_key: impl Fn(u32) -> bool) -> Option<u32> {
        let (part, wide) = place(hash);
        self.0[part].find(wide, |&(other, id)| other == hash && has_key(id)).map(|&(_, id)| id)
    }

    pub fn insert(&mut self, hash: u32, id: u32) {
        let (part, wide) = place(hash);
        self.0[part].insert_unique(wide, (hash, id), |&(hash, _)| place(hash).1);
    }

    /// Says whether the ID was there.
    pub fn remove(&mut self, hash: u32, id: u32) -> bool {
        let (part, wide) = place(hash);
        self.0[part].find_entry(wide, |&entry| entry == (hash, id)).map(|entry| entry.remove()).is_ok()
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.0.iter().all(HashTable::is_empty)
    }
}
