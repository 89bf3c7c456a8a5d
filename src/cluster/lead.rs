//! What a copy remembers while it leads.

use crate::log::Members;

/// What lasts for one term as the leader.
#[derive(Default)]
pub struct Leading {
    /// The members of the entry that is about to be proposed.
    pub next_members: Members,

    /// A copy is in step if it has what was committed half a timeout to a whole one ago, which is the first of these.
    pub marks: [u64; 2],
    pub ticks: u32,
    /// What was committed at the last tick, and for how many ticks entries have waited beyond it.
    pub stall: (u64, u32),
}

impl Leading {
    /// `first` is the index of the term's first entry.
    pub fn new(first: u64) -> Self {
        Self { marks: [first; 2], ..Self::default() }
    }
}
