//! Who listens to each filter.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use indexmap::{IndexMap, IndexSet};
use slab::Slab;

use super::matcher::{FilterId, Matcher};
use super::placement::{ShardId, ShardSet};
use super::subscription::{Interest, SubscriptionKey};
use crate::address::{Address, Filter};

/// All that a shard knows of one filter's subscriptions, as their home and as an owner.
pub struct Audience {
    filter: Filter,
    /// This shard's own subscriptions that are in no group.
    pub listeners: Vec<SubscriptionKey>,
    /// The shards that have registered such subscriptions here, this one included.
    pub shards: ShardSet,
    registrations: Vec<(ShardId, u32)>,
    /// The groups that have registered members here.
    groups: IndexMap<Arc<str>, Group, RandomState>,
}

#[derive(Default)]
struct Group {
    members: IndexSet<Member, RandomState>,
    turn: usize,
}

/// A subscription in a group.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Member {
    pub home: ShardId,
    pub key: SubscriptionKey,
}

/// A shard's audiences, one for each distinct filter.
#[derive(Default)]
pub struct Audiences {
    all: Slab<Audience>,
    by_filter: HashTable<FilterId>,
    hasher: RandomState,
    matcher: Matcher,
    /// Scratch space: a message's groups, as an audience and an index in it.
    groups: Vec<(FilterId, usize)>,
}

/// The audiences of one address.
pub struct Matched<'a> {
    ids: &'a [FilterId],
    all: &'a mut Slab<Audience>,
    groups: &'a mut Vec<(FilterId, usize)>,
}

impl Audiences {
    #[inline]
    pub fn of(&mut self, address: Address<'_>) -> Matched<'_> {
        Matched { ids: self.matcher.matches(address), all: &mut self.all, groups: &mut self.groups }
    }

    #[inline]
    pub fn take_effort(&mut self) -> usize {
        self.matcher.take_effort()
    }

    /// Adds one of this shard's subscriptions, and gives its place among the filter's listeners.
    pub fn add_listener(&mut self, filter: &Filter, key: SubscriptionKey) -> usize {
        self.change(filter, |audience| {
            audience.listeners.push(key);
            audience.listeners.len() - 1
        })
    }

    /// Removes the listener at `place`, and gives the one that has moved there.
    pub fn remove_listener(&mut self, filter: &Filter, place: usize) -> Option<SubscriptionKey> {
        self.change(filter, |audience| {
            audience.listeners.swap_remove(place);
            audience.listeners.get(place).copied()
        })
    }

    pub fn register(&mut self, home: ShardId, interest: &Interest) {
        self.change(&interest.filter, |audience| match &interest.group {
            Some(name) => {
                audience.groups.entry(name.clone()).or_default().members.insert(Member { home, key: interest.key });
            }
            None => audience.count_registration(home, 1),
        });
    }

    pub fn unregister(&mut self, home: ShardId, interest: &Interest) {
        self.change(&interest.filter, |audience| match &interest.group {
            Some(name) => {
                let members = &mut audience.groups[name].members;
                members.swap_remove(&Member { home, key: interest.key });
                if members.is_empty() {
                    audience.groups.swap_remove(name);
                }
            }
            None => audience.count_registration(home, -1),
        });
    }

    /// Changes a filter's audience, which exists just while it has someone in it.
    fn change<T>(&mut self, filter: &Filter, change: impl FnOnce(&mut Audience) -> T) -> T {
        let entry = self.by_filter.entry(
            self.hasher.hash_one(filter),
            |&id| self.all[id as usize].filter == *filter,
            |&id| self.hasher.hash_one(&self.all[id as usize].filter),
        );
        let entry = entry.or_insert_with(|| {
            let id = self.all.insert(Audience::new(filter.clone())) as FilterId;
            self.matcher.insert(filter, id);
            id
        });
        let id = *entry.get();
        let audience = &mut self.all[id as usize];
        let result = change(audience);
        if audience.listeners.is_empty() && audience.shards.is_empty() && audience.groups.is_empty() {
            entry.remove();
            self.all.remove(id as usize);
            self.matcher.remove(filter, id);
        }
        result
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }
}

impl Audience {
    fn new(filter: Filter) -> Self {
        let (listeners, shards, registrations, groups) = Default::default();
        Self { filter, listeners, shards, registrations, groups }
    }

    fn count_registration(&mut self, home: ShardId, change: i32) {
        match self.registrations.iter_mut().find(|(shard, _)| *shard == home) {
            Some((_, count)) => *count = count.wrapping_add_signed(change),
            None => self.registrations.push((home, 1)),
        }
        self.registrations.retain(|&(_, count)| count > 0);
        self.shards = self.registrations.iter().map(|&(shard, _)| shard).collect();
    }
}

impl Matched<'_> {
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = &Audience> {
        self.ids.iter().map(|&id| &self.all[id as usize])
    }

    #[inline]
    pub fn has_groups(&self) -> bool {
        self.iter().any(|audience| !audience.groups.is_empty())
    }

    /// Chooses one member for each group name, in turn. A name is one group, whatever its members' filters.
    pub fn choose_members(&mut self, mut chosen: impl FnMut(Member)) {
        let Self { ids, all, groups } = self;
        groups.clear();
        groups.extend(ids.iter().flat_map(|&id| (0..all[id as usize].groups.len()).map(move |index| (id, index))));
        groups.sort_unstable_by_key(|&part| (group(all, part).0, part));

        let mut rest = &groups[..];
        while let Some(&first) = rest.first() {
            let (name, Group { turn, .. }) = group(all, first);
            let (parts, others) = rest.split_at(rest.iter().take_while(|&&part| group(all, part).0 == name).count());
            let members = || parts.iter().map(|&part| &group(all, part).1.members);
            let mut place = turn % members().map(IndexSet::len).sum::<usize>();
            for members in members() {
                if let Some(&member) = members.get_index(place) {
                    chosen(member);
                    break;
                }
                place -= members.len();
            }
            all[first.0 as usize].groups[first.1].turn = turn.wrapping_add(1);
            rest = others;
        }
    }
}

fn group(all: &Slab<Audience>, (id, index): (FilterId, usize)) -> (&Arc<str>, &Group) {
    all[id as usize].groups.get_index(index).expect("the group was listed just now")
}
