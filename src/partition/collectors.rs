//! Finds the durables and shovels that collect an address's messages.
//!
//! Each collects only while its user may read its filter. What it has collected is kept either way.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::store::BacklogKey;
use crate::address::{Address, Filter};
use crate::catalog::{Binding, DurableId, Users};
use crate::routing::FilterMap;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Collector {
    Durable(DurableId),
    Binding(Arc<Binding>),
}

#[derive(Default)]
pub struct Collectors {
    by_user: BTreeMap<(Box<str>, Collector), Collecting>,
    /// A shovel is in a list once for each of its bindings.
    allowed: FilterMap<Vec<BacklogKey>>,
}

struct Collecting {
    filter: Filter,
    backlog: BacklogKey,
    is_allowed: bool,
}

impl Collecting {
    fn allow(&mut self, allowed: &mut FilterMap<Vec<BacklogKey>>, is_allowed: bool) {
        if std::mem::replace(&mut self.is_allowed, is_allowed) != is_allowed {
            allowed.change(&self.filter, |keys, _| match keys.iter().position(|&key| key == self.backlog) {
                Some(index) if !is_allowed => _ = keys.swap_remove(index),
                _ => keys.push(self.backlog),
            });
        }
    }
}

impl Collectors {
    pub fn add(&mut self, users: &Users, (user, collector): (&str, Collector), filter: Filter, backlog: BacklogKey) {
        let (is_allowed, mut collecting) =
            (users.may_collect(user, &filter), Collecting { filter, backlog, is_allowed: false });
        collecting.allow(&mut self.allowed, is_allowed);
        self.by_user.insert((user.into(), collector), collecting);
    }

    pub fn remove(&mut self, user: &str, collector: Collector) {
        if let Some(mut collecting) = self.by_user.remove(&(user.into(), collector)) {
            collecting.allow(&mut self.allowed, false);
        }
    }

    /// Starts or stops a user's collectors, as its rights now are.
    pub fn review(&mut self, users: &Users, user: &str) {
        let from_first = self.by_user.range_mut((user.into(), Collector::Durable(DurableId(0)))..);
        for (_, collecting) in from_first.take_while(|((name, _), _)| **name == *user) {
            collecting.allow(&mut self.allowed, users.may_collect(user, &collecting.filter));
        }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.allowed.is_empty()
    }

    #[inline]
    pub fn of(&mut self, address: Address<'_>) -> impl Iterator<Item = BacklogKey> {
        self.allowed.matches(address).flatten().copied()
    }

    /// Gives the steps of matching since the last call, for the turn's budget.
    #[inline]
    pub fn take_effort(&mut self) -> usize {
        self.allowed.take_effort()
    }
}
