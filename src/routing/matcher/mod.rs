//! Finds the filters that an address passes. It owns an index for each kind of filter and one bounded cache in front of
//! them, and leaves what a filter stands for to its caller.

mod cache;
mod channels;
mod filter_id;
mod id_table;
mod positions;
mod trie;

use cache::Cache;
use channels::ChannelIndex;
pub use filter_id::FilterId;
pub(super) use id_table::IdTable;
pub use trie::Trie;

use crate::address::{Address, Filter};

/// A set of distinct filters.
#[derive(Default)]
pub struct Matcher {
    subjects: Trie,
    channels: ChannelIndex,
    cache: Cache,
    effort: usize,
}

impl Matcher {
    /// Adds a filter that is not in the set yet.
    pub fn insert(&mut self, filter: &Filter, id: FilterId) {
        match filter {
            Filter::Subjects(pattern) => self.subjects.insert(pattern.steps(), id),
            Filter::Channels(set) => self.channels.insert(set, id),
        }
        self.cache.outdate(filter);
    }

    /// Removes a filter that is in the set.
    pub fn remove(&mut self, filter: &Filter, id: FilterId) {
        match filter {
            Filter::Subjects(pattern) => self.subjects.remove(pattern.steps()),
            Filter::Channels(set) => self.channels.remove(set, id),
        }
        self.cache.outdate(filter);
    }

    /// Returns the filters that `address` passes, each once.
    #[inline(always)]
    pub fn matches(&mut self, address: &Address<'_>) -> &[FilterId] {
        let found = self.cache.get_or_find(address, |found| {
            let steps = match *address {
                Address::Subject(subject) if subject.is_long() => self.subjects.find_long(subject.words(), found),
                Address::Subject(subject) => self.subjects.find(subject.words(), found),
                Address::Channel(channel) => self.channels.find(channel, found),
            };
            self.effort += steps;
            steps
        });
        self.effort += found.len();
        found
    }

    /// Returns how many nodes, ranges and results matching has gone through since the last call.
    #[inline]
    pub fn take_effort(&mut self) -> usize {
        std::mem::take(&mut self.effort)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::address::{Channel, ChannelSet, Pattern, Subject};

    fn filter() -> impl Strategy<Value = Filter> {
        prop_oneof![
            r"[ab*#](\.[ab*#]){0,3}".prop_map(|text| Pattern::exact(&text).unwrap().into()),
            "[ab]{1,4}(-[bc])?(,[ab]{1,4})?".prop_map(|text| text.parse::<ChannelSet>().unwrap().into()),
        ]
    }

    #[test]
    fn a_long_subject_takes_no_more_steps_than_the_longest_native_one() {
        for (run, end) in [("*.", "z"), ("*.", "z.#"), ("a.", "z.#")] {
            let mut matcher = Matcher::default();
            for id in 0..64 {
                let start = String::from_iter((0..6).map(|bit| if id >> bit & 1 == 1 { "a." } else { "*." }));
                matcher.insert(&Pattern::exact(&format!("{start}#.{}{end}", run.repeat(100))).unwrap().into(), id);
            }
            let [native, long] = [111, 2040].map(|words| {
                let subject = "a.".repeat(words) + "z";
                assert_eq!(matcher.matches(&Subject::escaped(&subject).unwrap().into()).len(), 64);
                matcher.take_effort()
            });
            assert!(long <= native, "{long} steps against {native}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn matching_agrees_with_trying_every_filter_as_they_come_and_go(
            toggled in proptest::collection::vec(filter(), 1..30),
            subjects in proptest::collection::vec(r"[ab](\.[ab]){0,4}", 6),
            long_subjects in proptest::collection::vec(r"([ab]\.){0,3}([abc]\.){126,130}[ab]|([ab]\.){0,3}c{256}", 3),
            channels in proptest::collection::vec("[abc]{4}", 6),
        ) {
            let subjects = subjects.iter().chain(&long_subjects).map(|text| Address::from(Subject::escaped(text).unwrap()));
            let addresses: Vec<_> =
                subjects.chain(channels.iter().map(|text| text.parse::<Channel>().unwrap().into())).collect();
            let (mut matcher, mut present) = (Matcher::default(), Vec::<(FilterId, &Filter)>::new());
            // Going through the list twice takes every filter out again.
            for (id, filter) in (0..).zip(toggled.iter().chain(&toggled)) {
                match present.iter().position(|entry| entry.1 == filter) {
                    Some(index) => matcher.remove(filter, present.remove(index).0),
                    None => {
                        matcher.insert(filter, id);
                        present.push((id, filter));
                    }
                }
                for &address in &addresses {
                    let mut found = matcher.matches(&address).to_vec();
                    found.sort_unstable();
                    let wanted: Vec<_> = present.iter().filter(|one| one.1.matches(address)).map(|one| one.0).collect();
                    prop_assert_eq!(found, wanted);
                }
            }
            prop_assert!(matcher.subjects.is_empty() && matcher.channels.is_empty());
        }
    }
}
