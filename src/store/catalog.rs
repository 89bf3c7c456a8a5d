//! The durable subscriptions. Every shard has a copy, and shard 0 logs it.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::address::Pattern;

/// Never used again, so that nothing of a deleted durable can be taken for a new one's. It is above 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DurableId(pub u64);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DurableName {
    pub user: Box<str>,
    pub name: Box<str>,
}

impl DurableName {
    /// The one user that there is.
    pub const GUEST: &str = "guest";
    pub const MAX_BYTES: usize = 255;

    pub fn of_guest(name: &str) -> Self {
        Self { user: Self::GUEST.into(), name: name.into() }
    }

    pub fn is_valid(&self) -> bool {
        (1..=Self::MAX_BYTES).contains(&self.name.len()) && !self.name.contains(char::is_control)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Durable {
    pub id: DurableId,
    pub name: DurableName,
    pub pattern: Pattern,
}

impl Durable {
    /// The most that it takes in a record.
    pub fn size(&self) -> usize {
        32 + self.name.user.len() + self.name.name.len() + self.pattern.as_str().len()
    }
}

#[derive(Clone, Default)]
pub struct Catalog {
    durables: BTreeMap<DurableId, Arc<Durable>>,
    by_name: BTreeMap<DurableName, DurableId>,
    /// The highest ID that there has been.
    pub last_id: u64,
    size: usize,
}

impl Catalog {
    pub fn get(&self, id: DurableId) -> Option<&Arc<Durable>> {
        self.durables.get(&id)
    }

    pub fn find(&self, name: &DurableName) -> Option<&Arc<Durable>> {
        self.get(*self.by_name.get(name)?)
    }

    /// In the order of their names.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Arc<Durable>> {
        self.by_name.values().map(|id| &self.durables[id])
    }

    /// The most that all of it takes in a checkpoint.
    pub fn size(&self) -> usize {
        self.size
    }

    pub fn insert(&mut self, durable: Arc<Durable>) {
        if let Some(&replaced) = self.by_name.get(&durable.name) {
            self.remove(replaced);
        }
        self.last_id = self.last_id.max(durable.id.0);
        self.size += durable.size();
        self.by_name.insert(durable.name.clone(), durable.id);
        self.durables.insert(durable.id, durable);
    }

    pub fn remove(&mut self, id: DurableId) {
        if let Some(durable) = self.durables.remove(&id) {
            self.size -= durable.size();
            self.by_name.remove(&durable.name);
        }
    }
}
