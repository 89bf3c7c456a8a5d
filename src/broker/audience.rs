//! Who listens to each filter.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use hashbrown::HashTable;
use indexmap::set::Slice;
use indexmap::{IndexMap, IndexSet};
use slab::Slab;

use super::interest::{Interest, Takes};
use super::matcher::{FilterId, Matcher};
use super::placement::{ShardId, ShardSet};
use super::rights::{inbox_in, inbox_of};
use super::subscription::SubscriptionKey;
use super::takers::Rota;
use crate::address::{Address, Filter};
use crate::message::ConnectionId;
use crate::store::BacklogKey;

/// All that a shard knows of one filter's subscriptions, as their home and as an owner.
pub struct Audience {
    filter: Filter,
    /// Whether the filter stays within one inbox.
    is_inbox: bool,
    /// This shard's own subscriptions that are in no group.
    pub listeners: Vec<SubscriptionKey>,
    /// The shards that have registered such subscriptions here, this one included.
    pub shards: ShardSet,
    registrations: Vec<(ShardId, u32)>,
    /// The groups that have registered members here.
    groups: IndexMap<Arc<str>, Group, RandomState>,
    /// How many subscriptions of any kind have registered here, by what they take of queue messages.
    takers: [u32; Takes::Copies as usize + 1],
    /// The durables and feeds that collect what matches.
    pub durables: Vec<BacklogKey>,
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
    deaf_to: Option<ConnectionId>,
}

impl Member {
    fn new(home: ShardId, interest: &Interest) -> Self {
        Self { home, key: interest.key, deaf_to: interest.deaf_to }
    }
}

/// A shard's audiences, one for each distinct filter.
#[derive(Default)]
pub struct Audiences {
    all: Slab<Audience>,
    by_filter: HashTable<FilterId>,
    hasher: RandomState,
    matcher: Matcher,
    durables: usize,
    tails: usize,
    /// Whether only filters that name an inbox match in it.
    pub guards_inboxes: bool,
    /// Scratch space: those.
    of_inbox: Vec<FilterId>,
    /// How many of an audience's registrations do not take a publisher's messages.
    deaf: HashMap<(FilterId, ConnectionId), u32>,
    /// Scratch space: a message's groups, as an audience and an index in it.
    groups: Vec<(FilterId, usize)>,
}

/// The audiences of one address.
pub struct Matched<'a> {
    ids: &'a [FilterId],
    all: &'a mut Slab<Audience>,
    deaf: &'a HashMap<(FilterId, ConnectionId), u32>,
    groups: &'a mut Vec<(FilterId, usize)>,
}

impl Audiences {
    #[inline(always)]
    pub fn of(&mut self, address: Address<'_>) -> Matched<'_> {
        let (is_private, mut ids) = (self.is_private(address), self.matcher.matches(address));
        if is_private {
            ids = only_inboxes(ids, &self.all, &mut self.of_inbox);
        }
        Matched { ids, all: &mut self.all, deaf: &self.deaf, groups: &mut self.groups }
    }

    /// Whether [`Audiences::of`] would give this filter's audience.
    #[inline]
    pub fn reaches(&self, filter: &Filter, address: Address<'_>) -> bool {
        filter.matches(address) && (!self.is_private(address) || inbox_in(filter).is_some())
    }

    #[inline]
    pub fn is_private(&self, address: Address<'_>) -> bool {
        self.guards_inboxes && inbox_of(address).is_some()
    }

    #[inline]
    pub fn take_effort(&mut self) -> usize {
        self.matcher.take_effort()
    }

    /// Adds one of this shard's subscriptions, and gives its place among the filter's listeners.
    pub fn add_listener(&mut self, filter: &Filter, key: SubscriptionKey) -> usize {
        self.change(filter, |audience, _| {
            audience.listeners.push(key);
            audience.listeners.len() - 1
        })
    }

    /// Removes the listener at `place`, and gives the one that has moved there.
    pub fn remove_listener(&mut self, filter: &Filter, place: usize) -> Option<SubscriptionKey> {
        self.change(filter, |audience, _| {
            audience.listeners.swap_remove(place);
            audience.listeners.get(place).copied()
        })
    }

    /// Gives the filter's ID, and whether no other registration of it takes the same queue messages.
    pub fn register(&mut self, home: ShardId, filter: &Filter, interest: &Interest) -> (FilterId, bool) {
        let registered = self.change(filter, |audience, id| {
            if let Some(name) = &interest.group {
                audience.groups.entry(name.clone()).or_default().members.insert(Member::new(home, interest));
            } else if interest.is_listener() {
                audience.count_registration(home, 1);
            }
            let count = &mut audience.takers[interest.takes() as usize];
            *count += 1;
            (id, *count == 1)
        });
        self.count_deaf(filter, interest, 1);
        self.tails += usize::from(interest.is_tail());
        registered
    }

    pub fn unregister(&mut self, home: ShardId, filter: &Filter, interest: &Interest) {
        self.count_deaf(filter, interest, -1);
        self.tails -= usize::from(interest.is_tail());
        self.change(filter, |audience, _| {
            if let Some(name) = &interest.group {
                let members = &mut audience.groups[name].members;
                members.swap_remove(&Member::new(home, interest));
                if members.is_empty() {
                    audience.groups.swap_remove(name);
                }
            } else if interest.is_listener() {
                audience.count_registration(home, -1);
            }
            audience.takers[interest.takes() as usize] -= 1;
        });
    }

    pub fn add_durable(&mut self, filter: &Filter, key: BacklogKey) {
        self.change(filter, |audience, _| audience.durables.push(key));
        self.durables += 1;
    }

    pub fn remove_durable(&mut self, filter: &Filter, key: BacklogKey) {
        self.change(filter, |audience, _| {
            // A feed is there once for each of its bindings.
            audience.durables.iter().position(|&other| other == key).map(|at| audience.durables.swap_remove(at))
        });
        self.durables -= 1;
    }

    #[inline]
    pub fn has_durables_for(&mut self, address: Address<'_>) -> bool {
        self.durables > 0 && self.of(address).iter().any(|audience| !audience.durables.is_empty())
    }

    #[inline]
    pub fn has_tails_for(&mut self, address: Address<'_>) -> bool {
        self.tails > 0 && self.of(address).iter().any(|audience| audience.tails() > 0)
    }

    fn count_deaf(&mut self, filter: &Filter, interest: &Interest, change: i32) {
        let (Some(publisher), true) = (interest.deaf_to, interest.is_listener() && !interest.is_tail()) else { return };
        let is_it = |&id: &FilterId| self.all[id as usize].filter == *filter;
        let Some(&id) = self.by_filter.find(self.hasher.hash_one(filter), is_it) else { return };
        let count = self.deaf.entry((id, publisher)).or_default();
        *count = count.wrapping_add_signed(change);
        if *count == 0 {
            self.deaf.remove(&(id, publisher));
        }
    }

    /// Changes a filter's audience, which exists just while it has someone in it.
    fn change<T>(&mut self, filter: &Filter, change: impl FnOnce(&mut Audience, FilterId) -> T) -> T {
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
        let result = change(audience, id);
        if audience.listeners.is_empty()
            && audience.takers.iter().all(|&count| count == 0)
            && audience.durables.is_empty()
        {
            entry.remove();
            self.all.remove(id as usize);
            self.matcher.remove(filter, id);
        }
        result
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.all.is_empty() && self.deaf.is_empty()
    }
}

impl Audience {
    fn new(filter: Filter) -> Self {
        let (listeners, shards, registrations, groups, durables) = Default::default();
        Self {
            is_inbox: inbox_in(&filter).is_some(),
            filter,
            listeners,
            shards,
            registrations,
            groups,
            takers: Default::default(),
            durables,
        }
    }

    fn tails(&self) -> u32 {
        self.takers[Takes::Copies as usize]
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

    /// Whether anyone who is online would get a message that is not a queue message.
    pub fn has_subscribers(&self) -> bool {
        self.iter().any(|audience| !audience.shards.is_empty() || !audience.groups.is_empty())
    }

    /// How many of the subscriptions take so much of the queue messages.
    pub fn takers(&self, takes: Takes) -> usize {
        self.iter().map(|audience| audience.takers[takes as usize] as usize).sum()
    }

    /// The rotas in which those subscriptions take turns.
    pub fn rotas(&self, takes: Takes) -> impl Iterator<Item = Rota> {
        let ids = self.ids.iter().filter(move |&&id| self.all[id as usize].takers[takes as usize] > 0);
        ids.map(move |&id| Rota::Filter(id, takes))
    }

    /// The shards that may have a tail for the address.
    #[inline]
    pub fn tail_shards(&self) -> ShardSet {
        let mut shards = ShardSet::default();
        self.iter().filter(|audience| audience.tails() > 0).for_each(|audience| shards.insert_all(&audience.shards));
        shards
    }

    /// Whether some subscription that is in no group, and is no tail, takes the message from `publisher`.
    pub fn has_listener_for(&self, publisher: ConnectionId) -> bool {
        self.ids.iter().any(|&id| {
            let listeners: u32 = self.all[id as usize].registrations.iter().map(|(_, count)| count).sum();
            listeners - self.all[id as usize].tails() > self.deaf.get(&(id, publisher)).copied().unwrap_or(0)
        })
    }

    /// Chooses one member, in turn, of each group or `only` one. A name is one group, whatever its members' filters.
    ///
    /// Says how many groups and members it went through.
    pub fn choose_members(
        &mut self,
        publisher: ConnectionId,
        only: Option<&str>,
        mut chosen: impl FnMut(Member),
    ) -> usize {
        let Self { ids, all, groups, .. } = self;
        groups.clear();
        groups.extend(ids.iter().flat_map(|&id| (0..all[id as usize].groups.len()).map(move |index| (id, index))));
        let mut effort = groups.len();
        groups.retain(|&part| only.is_none_or(|name| **group(all, part).0 == *name));
        groups.sort_unstable_by_key(|&part| (group(all, part).0, part));

        let mut rest = &groups[..];
        while let Some(&first) = rest.first() {
            let (name, Group { turn, .. }) = group(all, first);
            let (parts, others) = rest.split_at(rest.iter().take_while(|&&part| group(all, part).0 == name).count());
            let lists = || parts.iter().map(|&part| group(all, part).1.members.as_slice());
            let count: usize = lists().map(Slice::len).sum();
            let mut skip = turn % count;
            let from_turn = lists().chain(lists()).flat_map(|members| {
                let skipped = skip.min(members.len());
                skip -= skipped;
                &members[skipped..]
            });
            let found = from_turn.take(count).enumerate().find(|(_, member)| member.deaf_to != Some(publisher));
            let passed = found.map_or(count, |(passed, _)| passed + 1);
            if let Some((_, &member)) = found {
                chosen(member);
            }
            all[first.0 as usize].groups[first.1].turn = turn.wrapping_add(passed);
            (rest, effort) = (others, effort + passed);
        }
        effort
    }
}

#[inline(never)]
fn only_inboxes<'a>(ids: &[FilterId], all: &Slab<Audience>, kept: &'a mut Vec<FilterId>) -> &'a [FilterId] {
    kept.clear();
    kept.extend(ids.iter().filter(|&&id| all[id as usize].is_inbox));
    kept
}

fn group(all: &Slab<Audience>, (id, index): (FilterId, usize)) -> (&Arc<str>, &Group) {
    all[id as usize].groups.get_index(index).expect("the group was listed just now")
}
