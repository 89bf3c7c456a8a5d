//! The subscriptions that share one filter, and those that match one address.

use std::sync::Arc;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::set::Slice;
use indexmap::{IndexMap, IndexSet};
use smallvec::SmallVec;

use super::filter_map::{Vacancy, Values};
use super::matcher::FilterId;
use super::subscriber::{Subscriber, SubscriptionKey, Takes};
use crate::address::{Filter, Subject};
use crate::message::ConnectionId;
use crate::placement::{ShardId, ShardSet};

/// All that a shard knows of one filter's subscriptions, both as their home and as an owner.
#[derive(Default)]
pub struct Interest {
    pub(super) is_inbox: bool,
    /// The listeners whose home is this shard.
    pub(super) listeners: SmallVec<[SubscriptionKey; 4]>,
    /// The shards that have registered listeners here, and how many each has.
    shards: ShardSet,
    registered: SmallVec<[(ShardId, u32); 2]>,
    groups: IndexMap<Arc<str>, Group, RandomState>,
    /// How many subscriptions of any kind have registered here, by what they take of queue messages.
    pub(super) counts: [u32; Takes::Copies as usize + 1],
}

#[derive(Default)]
struct Group {
    members: IndexSet<Member, RandomState>,
    /// Counts the members that have had their turn.
    turn: usize,
}

/// A subscription in a group.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Member {
    pub home: ShardId,
    pub key: SubscriptionKey,
    no_echo: Option<ConnectionId>,
}

/// How many of a filter's listeners do not want a connection's own messages.
pub(super) type NoEcho = HashMap<(FilterId, ConnectionId), u32>;

impl Vacancy for Interest {
    fn is_vacant(&self) -> bool {
        self.listeners.is_empty() && self.counts.iter().all(|&count| count == 0)
    }
}

impl Interest {
    /// Adds a subscription if `change` is 1, and removes it if that is -1.
    pub(super) fn count(&mut self, home: ShardId, key: SubscriptionKey, subscriber: &Subscriber, change: i32) {
        let count = &mut self.counts[subscriber.takes as usize];
        *count = count.wrapping_add_signed(change);
        if let Some(name) = &subscriber.group {
            let member = Member { home, key, no_echo: subscriber.no_echo };
            let members = &mut self.groups.entry(name.clone()).or_default().members;
            if change > 0 {
                members.insert(member);
            } else if members.swap_remove(&member) && members.is_empty() {
                self.groups.swap_remove(name);
            }
        } else if subscriber.is_listener {
            match self.registered.iter_mut().find(|(shard, _)| *shard == home) {
                Some((_, count)) => *count = count.wrapping_add_signed(change),
                None => self.registered.push((home, 1)),
            }
            self.registered.retain(|(_, count)| *count > 0);
            self.shards = self.registered.iter().map(|&(shard, _)| shard).collect();
        }
    }
}

/// The interests of all the filters that one address passes.
pub struct Matched<'a> {
    pub(super) ids: &'a [FilterId],
    pub(super) all: &'a mut Values<Interest>,
    pub(super) no_echo: &'a NoEcho,
}

impl Matched<'_> {
    #[inline(always)]
    fn iter(&self) -> impl Iterator<Item = &Interest> {
        self.ids.iter().map(|&id| &self.all[id])
    }

    /// Calls `visit` for each listener whose home is this shard.
    #[inline(always)]
    pub fn for_each_listener(&self, mut visit: impl FnMut(SubscriptionKey)) {
        for interest in self.iter() {
            for &key in &interest.listeners {
                visit(key);
            }
        }
    }

    /// The shards that have listeners, this one included.
    #[inline(always)]
    pub fn shards(&self) -> ShardSet {
        let mut shards = ShardSet::default();
        self.iter().for_each(|interest| shards.insert_all(&interest.shards));
        shards
    }

    /// The shards that may have a tail for the address.
    pub fn tail_shards(&self) -> ShardSet {
        let mut shards = ShardSet::default();
        self.iter().filter(|it| it.counts[Takes::Copies as usize] > 0).for_each(|it| shards.insert_all(&it.shards));
        shards
    }

    #[inline(always)]
    pub fn has_groups(&self) -> bool {
        self.iter().any(|interest| !interest.groups.is_empty())
    }

    /// Whether anyone who is online would get a message that is not a queue message.
    pub fn has_subscribers(&self) -> bool {
        self.iter().any(|interest| !interest.shards.is_empty() || !interest.groups.is_empty())
    }

    /// Whether a group, or a listener that is no tail, would take a message from `publisher`.
    pub fn has_receiver(&self, publisher: ConnectionId) -> bool {
        self.has_groups()
            || self.ids.iter().any(|&id| {
                let listeners: u32 = self.all[id].registered.iter().map(|(_, count)| count).sum();
                let unwilling = self.no_echo.get(&(id, publisher)).copied().unwrap_or(0);
                listeners > self.all[id].counts[Takes::Copies as usize] + unwilling
            })
    }

    /// Whether this group, or with `None` a listener, has subscribed to the subject by name and not by a wildcard.
    pub fn has_exact(&self, subject: Subject<'_>, group: Option<&str>) -> bool {
        let is_exact =
            |id| matches!(self.all.filter(id), Filter::Subjects(it) if it.literal_start() == subject.as_str());
        let mut exact = self.ids.iter().filter(|&&id| is_exact(id)).map(|&id| &self.all[id]);
        exact.any(|it| match group {
            Some(name) => it.groups.contains_key(name),
            None => it.registered.iter().map(|(_, count)| count).sum::<u32>() > it.counts[Takes::Copies as usize],
        })
    }

    /// Counts the subscriptions that take just this much of the queue messages.
    pub fn count(&self, takes: Takes) -> usize {
        self.iter().map(|interest| interest.counts[takes as usize] as usize).sum()
    }

    /// Gives the filters of the subscriptions that take just this much of the queue messages.
    pub fn filters(&self, takes: Takes) -> impl Iterator<Item = FilterId> {
        self.ids.iter().copied().filter(move |&id| self.all[id].counts[takes as usize] > 0)
    }

    /// Appends the member whose turn it is in each group, or in `only` one. Gives the steps of matching that it took.
    ///
    /// A name is one group, whatever its members' filters are.
    pub fn choose_members(&mut self, publisher: ConnectionId, only: Option<&str>, chosen: &mut Vec<Member>) -> usize {
        fn group(all: &Values<Interest>, (id, index): (FilterId, usize)) -> (&Arc<str>, &Group) {
            all[id].groups.get_index(index).expect("the group was listed just now")
        }
        let Self { ids, all, .. } = self;
        let mut groups: SmallVec<[_; 16]> =
            ids.iter().flat_map(|&id| (0..all[id].groups.len()).map(move |index| (id, index))).collect();
        let mut effort = groups.len();
        groups.retain(|part| only.is_none_or(|name| **group(all, *part).0 == *name));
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
            let found = from_turn.take(count).enumerate().find(|(_, member)| member.no_echo != Some(publisher));
            let passed = found.map_or(count, |(passed, _)| passed + 1);
            chosen.extend(found.map(|(_, &member)| member));
            all[first.0].groups[first.1].turn = turn.wrapping_add(passed);
            (rest, effort) = (others, effort + passed);
        }
        effort
    }
}
