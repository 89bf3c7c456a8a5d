//! Finds the policies that bear on an address. For each setting, the most specific policy that has it wins.

use std::cmp::Reverse;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use slab::Slab;

use super::amqp::{Position, QueuePolicies};
use crate::address::{Address, Filter, Pattern, Step, Subject};
use crate::config::{Policy, Rules, Scope};
use crate::message::Choices;
use crate::routing::FilterMap;

/// Adding or removing a policy costs the same however many there are, so that an import takes linear time.
#[derive(Default)]
pub struct Policies {
    /// Each policy, with its key in `entries` if it is for addresses.
    all: HashMap<Position, (Arc<Policy>, Option<usize>)>,
    entries: Slab<Entry>,
    by_filter: FilterMap<Vec<usize>>,
    /// The entries that send last values to every new subscriber.
    offering: Vec<usize>,
    /// How many policies may refuse a publish.
    closing: usize,
    /// How many policies say where an order key is, and how many have retry delays.
    ordering: usize,
    delaying: usize,
    /// For each dead-letter subject, the entries that name it.
    sources: HashMap<Arc<str>, Vec<usize>>,
    pub queues: QueuePolicies,
    /// The entries of the last address, in their order. The list is kept to save an allocation.
    matched: Vec<usize>,
}

struct Entry {
    /// The lowest wins: the most specific, then the one with the lower order, and then the later.
    rank: (Reverse<usize>, i32, Reverse<Position>),
    filter: Filter,
    policy: Arc<Policy>,
}

fn may_close(policy: &Policy) -> bool {
    policy.disabled == Some(true) || policy.declared.is_some()
}

/// A policy is as specific as it has literal words, or fixed bytes in all its channels.
fn specificity(filter: &Filter) -> usize {
    match filter {
        Filter::Subjects(pattern) => pattern.steps().filter(|step| matches!(step, Step::Word(_))).count(),
        Filter::Channels(set) => {
            set.ranges().iter().map(|range| range.only().map_or(range.fixed().len(), |_| 4)).min().unwrap_or(0)
        }
    }
}

/// Whether a policy for `own` is meant for all of `pattern`.
fn covers(own: &Filter, pattern: &Pattern) -> bool {
    let Filter::Subjects(own) = own else { return false };
    own == pattern
        || Subject::escaped(pattern.literal_start()).map_or(own.as_str() == "#", |start| own.matches(start))
        // The policy for `a.>` does not match `a`, and is still meant for a durable on `a.*`.
        || own.ahead_of_tail().is_some_and(|head| pattern.as_str().starts_with(head))
}

/// Whether a policy for `own` names this very subject, and does not merely match it.
fn is_written_for(own: &Filter, subject: Subject<'_>) -> bool {
    matches!(own, Filter::Subjects(own) if own.literal_start() == subject.as_str())
}

/// Whether some subject other than `except` passes both `own` and `other`.
fn overlaps(own: &Filter, other: &Pattern, except: Subject<'_>) -> bool {
    let Filter::Subjects(own) = own else { return false };
    let (own, other) = (Vec::from_iter(own.steps()), Vec::from_iter(other.steps()));
    let except = Vec::from_iter(except.words());
    // A state has a place in each pattern, and the number of words so far for as long as they are those of `except`.
    let (mut pending, mut seen) = (vec![(0, 0, Some(0))], HashSet::default());
    while let Some(state @ (left, right, same)) = pending.pop() {
        if !seen.insert(state) {
            continue;
        }
        let steps = [own.get(left), other.get(right)];
        let [left_repeats, right_repeats] = steps.map(|step| step == Some(&Step::Many));
        pending.extend(left_repeats.then_some((left + 1, right, same)));
        pending.extend(right_repeats.then_some((left, right + 1, same)));
        let same = match steps {
            [None, None] if same != Some(0) && same != Some(except.len()) => return true,
            [None, _] | [_, None] => continue,
            [Some(Step::Word(a)), Some(Step::Word(b))] if a != b => continue,
            [Some(Step::Word(word)), _] | [_, Some(Step::Word(word))] => {
                same.filter(|&count| except.get(count) == Some(&word.as_bytes())).map(|count| count + 1)
            }
            _ => None,
        };
        pending.push((left + usize::from(!left_repeats), right + usize::from(!right_repeats), same));
    }
    false
}

impl Policies {
    /// Starts with the policies of the config file.
    pub fn new(configured: &[Policy]) -> Self {
        let mut policies = Self::default();
        for (index, policy) in configured.iter().enumerate() {
            policies.set(Position::Configured(index), Some(Arc::new(policy.clone())));
        }
        policies
    }

    /// Adds or replaces the policy at a position, or with `None` removes it.
    pub(super) fn set(&mut self, position: Position, policy: Option<Arc<Policy>>) {
        match self.all.remove(&position) {
            Some((_, Some(key))) => self.remove_entry(key),
            Some((old, None)) => self.queues.remove(&position, &old),
            None => {}
        }
        let Some(policy) = policy else { return };
        self.queues.insert(position.clone(), policy.clone());
        let filter = if let Scope::Addresses(filter) = &policy.scope { Some(filter) } else { None };
        let key = filter.map(|filter| self.add_entry(filter, position.clone(), &policy));
        self.all.insert(position, (policy, key));
    }

    fn add_entry(&mut self, filter: &Filter, position: Position, policy: &Arc<Policy>) -> usize {
        let rank = (Reverse(specificity(filter)), policy.order(), Reverse(position));
        let key = self.entries.insert(Entry { rank, filter: filter.clone(), policy: policy.clone() });
        // Two policies may have one filter, as `a.>` and `a.*.#` do.
        self.by_filter.change(filter, |keys, _| keys.push(key));
        self.offering.extend((policy.last_values == Some(true)).then_some(key));
        self.closing += usize::from(may_close(policy));
        self.ordering += usize::from(policy.rules.order_by.is_some());
        self.delaying += usize::from(policy.rules.retry_delays.is_some());
        policy.rules.dead_letter.iter().for_each(|target| self.sources.entry(target.clone()).or_default().push(key));
        key
    }

    fn remove_entry(&mut self, key: usize) {
        let Entry { filter, policy, .. } = self.entries.remove(key);
        self.by_filter.change(&filter, |keys, _| keys.retain(|&other| other != key));
        self.offering.retain(|&other| other != key);
        self.closing -= usize::from(may_close(&policy));
        self.ordering -= usize::from(policy.rules.order_by.is_some());
        self.delaying -= usize::from(policy.rules.retry_delays.is_some());
        if let Some((target, mut keys)) = policy.rules.dead_letter.as_ref().and_then(|it| self.sources.remove_entry(it))
        {
            keys.retain(|&other| other != key);
            self.sources.extend((!keys.is_empty()).then_some((target, keys)));
        }
    }

    pub fn count(&self) -> usize {
        self.all.len()
    }

    /// Whether no policy is for subjects or channels.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Whether [`Policies::check_open`] can refuse anything.
    #[inline]
    pub fn closes_any(&self) -> bool {
        self.closing > 0
    }

    /// Whether any policy for subjects says where an order key is.
    #[inline]
    pub fn orders_any(&self) -> bool {
        self.ordering > 0
    }

    /// Whether any policy for subjects has retry delays.
    #[inline]
    pub fn delays_any(&self) -> bool {
        self.delaying > 0
    }

    #[inline]
    fn of(&mut self, address: Address<'_>) -> impl Iterator<Item = &Policy> {
        self.find(address);
        self.matched.iter().map(|&key| &*self.entries[key].policy)
    }

    /// Leaves an address's entries in `matched`.
    #[inline]
    fn find(&mut self, address: Address<'_>) {
        self.matched.clear();
        self.matched.extend(self.by_filter.matches(address).flatten());
        self.matched.sort_unstable_by_key(|&key| &self.entries[key].rank);
    }

    /// Fills in what a publisher has not chosen.
    #[inline]
    pub fn complete(&mut self, address: Address<'_>, chosen: Choices) -> Choices {
        self.of(address).fold(chosen, |choices, policy| choices.or(policy.defaults))
    }

    /// Says why nothing may be published to an address, if so.
    pub fn check_open(&mut self, address: Address<'_>) -> Result<(), String> {
        if let Some(policy) = self.of(address).find(|it| it.disabled.is_some()).filter(|it| it.disabled == Some(true)) {
            return Err(format!("the policy for {} has disabled it; change that policy", policy.scope));
        }
        match self.of(address).find_map(|policy| Some((policy, policy.declared.as_ref()?))) {
            Some((policy, declared)) if !declared.contains(address.as_bytes()) => {
                Err(format!("the policy for {} takes only declared addresses; declare it there", policy.scope))
            }
            _ => Ok(()),
        }
    }

    /// Whether every new subscriber gets an address's last value.
    pub fn offers_last_value(&mut self, address: Address<'_>) -> bool {
        self.of(address).find_map(|policy| policy.last_values).unwrap_or(false)
    }

    /// Whether a policy may offer the last value of any address that passes `filter`.
    pub fn may_offer_last_values(&self, filter: &Filter) -> bool {
        self.offering.iter().any(|&key| match (&self.entries[key].filter, filter) {
            (Filter::Subjects(own), Filter::Subjects(other)) => {
                own.literal_start().bytes().zip(other.literal_start().bytes()).all(|(a, b)| a == b)
            }
            (own, other) => matches!((own, other), (Filter::Channels(_), Filter::Channels(_))),
        })
    }

    pub fn rules_for_queue(&mut self, subject: Subject<'_>) -> Rules {
        if self.is_empty() {
            return Rules::default();
        }
        self.find(subject.into());
        let sources = self.sources.get(subject.as_str()).map_or(&[][..], Vec::as_slice);
        let mut rules = Rules::default();
        for Entry { filter: own, policy, .. } in self.matched.iter().map(|&key| &self.entries[key]) {
            let is_source =
                |&key: &usize| matches!(&self.entries[key].filter, Filter::Subjects(it) if overlaps(own, it, subject));
            // The limits that gave a message up would give its dead letter up as well.
            rules = if sources.iter().any(is_source) && !is_written_for(own, subject) {
                let Rules { ack_timeout, dead_letter, .. } = policy.rules.clone();
                rules.or(&Rules { ack_timeout, dead_letter, ..Rules::default() })
            } else {
                rules.or(&policy.rules)
            };
        }
        match &rules.dead_letter {
            // Dead letters stay where they are, however often they are looked at.
            Some(target) if target.as_bytes() == subject.as_bytes() => {
                Rules { max_deliveries: None, dead_letter: None, ..rules }
            }
            _ => rules,
        }
    }

    /// Gives the rules of the subject that the pattern starts with, or those of `*` if it starts with a wildcard.
    pub fn rules_for_durable(&self, pattern: &Pattern) -> Rules {
        let mut covering = Vec::from_iter(self.entries.iter().filter(|(_, entry)| covers(&entry.filter, pattern)));
        covering.sort_unstable_by_key(|(_, entry)| &entry.rank);
        covering.into_iter().fold(Rules::default(), |rules, (_, entry)| rules.or(&entry.policy.rules))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::catalog::{Queue, Resource};
    use crate::config::Config;

    /// Gives a policy with a random scope, and random settings of every kind that `Policies` keeps an index for.
    fn random_policy(rng: &mut fastrand::Rng) -> Policy {
        let (number, mut keys) = (rng.u8(1..8), Vec::new());
        let optional = if rng.u8(..3) > 0 {
            keys.push(format!("subjects = {:?}", rng.choice(["*", "a", "a.>", "a.*.#", "a.b", "*.b", "b"]).unwrap()));
            let target = rng.choice(["a.dead", "b"]).unwrap();
            let flags = ["last_values", "disabled"].map(|key| format!("{key} = {}", rng.bool()));
            [vec![format!("priority = {number}"), format!("dead_letter = {target:?}")], flags.into()].concat()
        } else {
            keys.push(format!("queues = {:?}", rng.choice(["^a", "b$", "."]).unwrap()));
            vec![format!("rank = {}", rng.u8(..2)), "operator = true".into()]
        };
        keys.extend(optional.into_iter().filter(|_| rng.u8(..3) == 0));
        let text = format!("policy = [{{ {}, max_messages = {number} }}]", keys.join(", "));
        Config::parse(text.as_bytes()).unwrap().policy.remove(0).with_order(rng.i32(-1..=1))
    }

    /// Gives the answers to every kind of question.
    fn answers(policies: &mut Policies) -> Vec<String> {
        let mut all = vec![format!("{:?}", (policies.count(), policies.is_empty(), policies.closes_any()))];
        for name in ["a", "a.b", "a.dead", "b", "c.b", "c"] {
            let (subject, pattern) = (Subject::new(name).unwrap(), Pattern::new(name).unwrap());
            let queue = Queue { resource: Resource { host: "/".into(), name: name.into() }, ..Queue::default() };
            let answers = (
                policies.complete(subject.into(), Choices::default()),
                policies.check_open(subject.into()),
                policies.offers_last_value(subject.into()),
                policies.rules_for_queue(subject),
                policies.rules_for_durable(&pattern),
                policies.may_offer_last_values(&pattern.into()),
                policies.queues.config_of(&queue).rules,
            );
            all.push(format!("{name}: {answers:?}"));
        }
        all
    }

    #[test]
    fn policies_that_are_changed_one_by_one_answer_as_if_built_afresh() {
        for seed in 0..20 {
            let (mut rng, mut changed, mut current) =
                (fastrand::Rng::with_seed(seed), Policies::default(), BTreeMap::new());
            for _ in 0..60 {
                let position = match rng.usize(..8) {
                    index @ 0..3 => Position::Configured(index),
                    index => Position::Stored(index.to_string().into()),
                };
                let policy = (rng.u8(..3) > 0).then(|| Arc::new(random_policy(&mut rng)));
                changed.set(position.clone(), policy.clone());
                current.insert(position, policy);
                let mut fresh = Policies::default();
                current.iter().for_each(|(position, policy)| fresh.set(position.clone(), policy.clone()));
                assert_eq!(answers(&mut changed), answers(&mut fresh), "seed {seed}");
            }
            current.into_keys().for_each(|position| changed.set(position, None));
            assert!(changed.is_empty() && changed.sources.is_empty() && changed.offering.is_empty());
        }
    }

    #[test]
    fn two_spellings_of_one_pattern_both_count() {
        let text = r#"policy = [{ subjects = "a.*.#", priority = 1, qos = 1 }, { subjects = "a.>", priority = 7 }]"#;
        let mut policies = Policies::new(&Config::parse(text.as_bytes()).unwrap().policy);
        let choices = ["a.b", "a"].map(|it| policies.complete(Subject::new(it).unwrap().into(), Choices::default()));
        assert_eq!(choices.map(|it| (it.priority().get(), it.qos().get())), [(7, 1), (4, 4)]);
    }

    #[test]
    fn a_policy_that_ends_in_an_angle_bracket_has_the_durables_beneath_it() {
        let text = r#"policy = [{ subjects = ">", max_deliveries = 1 }, { subjects = "a.>", max_deliveries = 2 }]"#;
        let policies = Policies::new(&Config::parse(text.as_bytes()).unwrap().policy);
        let rules =
            ["a.*", "a.b.>", "a", "ab.*", "*.a"].map(|it| policies.rules_for_durable(&Pattern::new(it).unwrap()));
        assert_eq!(rules.map(|rules| rules.max_deliveries.unwrap()), [2, 2, 2, 1, 1]);
    }

    #[test]
    fn each_setting_comes_from_the_most_specific_policy_that_has_it() {
        let text = r#"policy = [
            { subjects = "a.b", priority = 7, max_deliveries = 2 },
            { subjects = "*", priority = 1, qos = 1, max_messages = 9 },
            { subjects = "a", persistent = true, priority = 2, max_deliveries = 5, dead_letter = "a.dead" },
        ]"#;
        let mut policies = Policies::new(&Config::parse(text.as_bytes()).unwrap().policy);
        let choices = policies.complete(Subject::new("a.b.c").unwrap().into(), Choices::default());
        assert_eq!((choices.priority().get(), choices.qos().get(), choices.is_persistent()), (7, 1, true));

        let queues = ["a.b", "a.x", "a.dead", "z"].map(|it| policies.rules_for_queue(Subject::new(it).unwrap()));
        let durables = ["a.b.*", "a", "a.*.c", "*.b"].map(|it| policies.rules_for_durable(&Pattern::new(it).unwrap()));
        assert_eq!(queues.each_ref().map(|rules| rules.max_deliveries), [Some(2), Some(5), None, None]);
        assert_eq!(durables.each_ref().map(|rules| rules.max_deliveries), [Some(2), Some(5), Some(5), None]);
        assert_eq!(queues.each_ref().map(|rules| rules.max_messages), [Some(9), Some(9), None, Some(9)]);
        assert!(durables.iter().all(|rules| rules.max_messages == Some(9)));
    }

    #[test]
    fn a_dead_letter_subject_takes_limits_only_from_policies_that_are_not_for_its_source() {
        let text = r#"policy = [
            { subjects = "*", max_messages = 1, max_deliveries = 1, ack_timeout = "1s" },
            { subjects = "a.>", max_messages = 2, dead_letter = "a.dead" },
            { subjects = "b", dead_letter = "elsewhere" },
            { subjects = "c", max_messages = 3, dead_letter = "c.dead" },
            { subjects = "c.dead", max_messages = 4 },
            { subjects = "d", dead_letter = "dead.d" },
            { subjects = "dead", max_messages = 5 },
            { subjects = "e", max_messages = 6, dead_letter = "e" },
        ]"#;
        let mut policies = Policies::new(&Config::parse(text.as_bytes()).unwrap().policy);
        let subjects = ["a.dead", "elsewhere", "c.dead", "dead.d", "e"];
        let rules = subjects.map(|it| policies.rules_for_queue(Subject::new(it).unwrap()));
        assert_eq!(rules.each_ref().map(|rules| rules.max_messages), [None, None, Some(4), Some(5), Some(6)]);
        assert!(rules.iter().all(|rules| rules.max_deliveries.is_none() && rules.ack_timeout.is_some()));
    }

    #[test]
    fn a_limit_on_any_of_its_sources_spares_a_dead_letter_subject_whichever_policy_names_that() {
        for (source, limited, is_limited) in [
            ("*", "tasks", false),
            ("tasks", "tasks.*", false),
            ("tasks", "*.*", false),
            ("*.a", "tasks.>", false),
            ("*", "tasks.dead", true),
            ("tasks.*", "*.dead", true),
            ("tasks.*.*", "tasks.*", true),
            ("jobs", "tasks", true),
        ] {
            let text = format!(
                r#"policy = [
                    {{ subjects = "{source}", dead_letter = "tasks.dead" }},
                    {{ subjects = "{limited}", max_messages = 2 }},
                ]"#
            );
            let mut policies = Policies::new(&Config::parse(text.as_bytes()).unwrap().policy);
            let rules = policies.rules_for_queue(Subject::new("tasks.dead").unwrap());
            assert_eq!(rules.max_messages.is_some(), is_limited, "{source} and {limited}");
        }
    }
}
