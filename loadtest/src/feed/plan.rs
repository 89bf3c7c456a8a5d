//! Says who publishes to which subjects, and who receives them. Connecting and publishing are left to the feed.

use std::ops::Range;

/// How many first words a partitioned feed has: enough to give every shard of a large broker some.
const FAMILIES: u32 = 64;

/// The shape of a feed. Every message goes to one *audience*, and each subscriber of that audience gets it.
pub struct Plan {
    pub publishers: u32,
    /// The subjects that each publisher goes round. All have the same length, so one frame can be patched to any of
    /// them.
    pub subjects: Vec<Route>,
    /// What each audience subscribes to.
    pub patterns: Vec<String>,
    /// Subjects to subscribe to by name. If there are any, they are dealt in turn to the audiences, in place of the
    /// patterns.
    pub names: Vec<String>,
    /// Where the connections must be, if that matters.
    pub placement: Option<ShardPlacement>,
    pub subscribers_per_audience: u32,
    pub is_latest: bool,
    /// How many lanes each publisher has to each audience.
    lanes: u32,
}

/// The number of shards of a corecast broker, and the shards that the publishers and the subscribers must be on.
#[derive(Clone, Copy)]
pub struct ShardPlacement {
    pub shards: usize,
    pub publishers: usize,
    pub subscribers: usize,
}

pub struct Route {
    pub subject: String,
    /// The first publisher's lane; each of the others has the next.
    pub lane: u32,
}

impl Plan {
    /// One subject that every subscriber receives.
    pub fn broadcast(publishers: u32, subscribers: u32) -> Self {
        Self::broadcast_on(format!("load.{}", unique_word()), publishers, subscribers)
    }

    pub fn broadcast_on(subject: String, publishers: u32, subscribers: u32) -> Self {
        Self {
            publishers,
            patterns: vec![subject.clone()],
            subjects: vec![Route { subject, lane: 0 }],
            names: Vec::new(),
            placement: None,
            subscribers_per_audience: subscribers,
            is_latest: false,
            lanes: 1,
        }
    }

    /// Subjects `load<family>.<run><audience>.<number>`, shared out among subscribers to `*.<run><audience>.*`.
    pub fn partitioned(publishers: u32, subjects: u32, subscribers: u32) -> Self {
        let run = unique_word();
        let audience_word = |audience| format!("{run}{}", padded(audience, subscribers));
        let route = |number| {
            let (audience, family) = (number % subscribers, number / subscribers % FAMILIES);
            let (first, last) = (padded(family, FAMILIES), padded(number, subjects));
            let subject = format!("load{first}.{}.{last}", audience_word(audience));
            Route { subject, lane: (audience * FAMILIES + family) * publishers }
        };
        Self {
            publishers,
            subjects: (0..subjects).map(route).collect(),
            patterns: (0..subscribers).map(|audience| format!("*.{}.*", audience_word(audience))).collect(),
            names: Vec::new(),
            placement: None,
            subscribers_per_audience: 1,
            is_latest: false,
            lanes: FAMILIES,
        }
    }

    /// Makes a [partitioned](Self::partitioned) plan with a subscription to each of `subscriptions` subjects, of which
    /// only the first `subjects` get messages.
    pub fn named(publishers: u32, subjects: u32, subscribers: u32, subscriptions: u32) -> Self {
        let mut plan = Self::partitioned(publishers, subscriptions, subscribers);
        plan.names = plan.subjects.iter().map(|route| route.subject.clone()).collect();
        plan.subjects.truncate(subjects as usize);
        plan
    }

    /// Subjects `load<family>.<run>`, all of which one subscriber receives through `*.<run>`.
    ///
    /// Each publisher has one lane for all of them, so a message that overtakes one of another family is a fault.
    pub fn across_families(publishers: u32, families: u32) -> Self {
        let run = unique_word();
        let route = |family| Route { subject: format!("load{}.{run}", padded(family, families)), lane: 0 };
        Self { subjects: (0..families).map(route).collect(), ..Self::broadcast_on(format!("*.{run}"), publishers, 1) }
    }

    /// Returns all the patterns or subjects that an audience subscribes to.
    pub fn filters_of(&self, audience: usize) -> impl Iterator<Item = &String> {
        let filters = if self.names.is_empty() { &self.patterns } else { &self.names };
        filters.iter().skip(audience).step_by(self.patterns.len())
    }

    /// `latest` messages from one publisher to `load<family>.<run>.<number>`, all of which every subscriber receives.
    ///
    /// Each subject is a lane, since it is within a subject that one message replaces another.
    pub fn board(subjects: u32, subscribers: u32) -> Self {
        let run = unique_word();
        let route = |lane| {
            let (first, last) = (padded(lane % FAMILIES, FAMILIES), padded(lane, subjects));
            Route { subject: format!("load{first}.{run}.{last}"), lane }
        };
        Self {
            publishers: 1,
            subjects: (0..subjects).map(route).collect(),
            patterns: vec![format!("*.{run}.*")],
            names: Vec::new(),
            placement: None,
            subscribers_per_audience: subscribers,
            is_latest: true,
            lanes: subjects,
        }
    }

    pub fn has_wildcards(&self) -> bool {
        self.names.is_empty() && self.patterns.iter().any(|pattern| pattern.contains('*'))
    }

    pub fn connections(&self) -> usize {
        self.publishers as usize + self.patterns.len() * self.subscribers_per_audience as usize
    }

    pub fn lanes_of(&self, audience: usize) -> Range<u32> {
        let count = self.lanes * self.publishers;
        audience as u32 * count..(audience as u32 + 1) * count
    }

    pub fn lane_count(&self) -> usize {
        self.patterns.len() * self.lanes_of(0).len()
    }
}

/// Returns a random word, which keeps runs on one server apart. It is never a first word, so the same shards own the
/// subjects in every run.
pub fn unique_word() -> String {
    std::iter::repeat_with(fastrand::alphabetic).take(4).collect()
}

/// Pads `number` with zeros, to the width of the largest number below `count`.
fn padded(number: u32, count: u32) -> String {
    format!("{number:0width$}", width = (count - 1).to_string().len())
}

#[cfg(test)]
mod tests {
    use std::collections::{HashMap, HashSet};

    use corecast::address::{Pattern, Subject};

    use super::*;

    #[test]
    fn each_subject_matches_only_the_audience_that_checks_its_lanes() {
        for plan in
            [Plan::broadcast(2, 5), Plan::partitioned(3, 1001, 11), Plan::board(101, 2), Plan::across_families(2, 16)]
        {
            let patterns: Vec<_> = plan.patterns.iter().map(|pattern| Pattern::exact(pattern).unwrap()).collect();
            for Route { subject, lane } in &plan.subjects {
                for (audience, pattern) in patterns.iter().enumerate() {
                    let matches = pattern.matches(Subject::new(subject).unwrap());
                    assert_eq!(plan.lanes_of(audience).contains(lane), matches);
                    assert_eq!(plan.lanes_of(audience).contains(&(lane + plan.publishers - 1)), matches);
                }
            }
        }
    }

    #[test]
    fn subjects_are_distinct_and_equally_long() {
        let plan = Plan::partitioned(1, 1001, 11);
        assert_eq!(plan.subjects.iter().map(|route| &route.subject).collect::<HashSet<_>>().len(), 1001);
        assert_eq!(plan.subjects.iter().map(|route| route.subject.len()).collect::<HashSet<_>>().len(), 1);
    }

    #[test]
    fn a_feed_across_families_has_one_lane_for_all_its_first_words() {
        let plan = Plan::across_families(1, 16);
        let first_words: HashSet<_> = plan.subjects.iter().map(|route| route.subject.split('.').next()).collect();
        assert_eq!((first_words.len(), plan.lane_count(), plan.connections()), (16, 1, 2));
    }

    #[test]
    fn no_lane_of_a_partitioned_feed_expects_order_across_families() {
        let mut families = HashMap::new();
        let plan = Plan::partitioned(2, 10_000, 20);
        for Route { subject, lane } in &plan.subjects {
            let family = subject.split('.').next();
            assert_eq!(*families.entry(lane).or_insert(family), family);
        }
        assert_eq!(families.values().collect::<HashSet<_>>().len(), FAMILIES as usize);
    }
}
