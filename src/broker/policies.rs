//! Which policies bear on an address. For each setting, the most specific one that has it wins.

use std::cmp::Reverse;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::amqp::AmqpPolicies;
use super::matcher::{FilterId, Matcher};
use crate::address::{Address, Filter, Pattern, Step, Subject};
use crate::config::{Policy, Rules, Scope};
use crate::message::Choices;

pub struct Policies {
    /// The most specific first.
    all: Vec<(Filter, Policy)>,
    pub amqp: AmqpPolicies,
    /// Whether any may refuse a publish.
    pub closes_any: bool,
    /// For each dead-letter subject, the patterns of the policies that name it.
    sources: HashMap<Arc<str>, Vec<Pattern>>,
    matcher: Matcher,
    /// The matcher has each filter once. These are the further policies for one, each behind the ID that it has there.
    sharing: Vec<(FilterId, FilterId)>,
    /// Scratch space: an address's policies, in order.
    matched: Vec<FilterId>,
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
    /// Of two that are as specific, the one with the lower order wins, and then the later. Two may have one filter, as
    /// `a.>` and `a.*.#` do.
    pub fn new(policies: &[Policy]) -> Self {
        let (mut all, mut matcher) = (Vec::new(), Matcher::default());
        for policy in policies.iter().rev() {
            if let Scope::Addresses(filter) = &policy.scope {
                all.push((filter.clone(), policy.clone()));
            }
        }
        all.sort_by_key(|(filter, policy)| (Reverse(specificity(filter)), policy.order()));
        let (mut firsts, mut sharing) = (HashMap::default(), Vec::new());
        for (id, (filter, _)) in (0..).zip(&all) {
            match *firsts.entry(filter).or_insert(id) {
                first if first == id => matcher.insert(filter, id),
                first => sharing.push((first, id)),
            }
        }
        let closes_any = all.iter().any(|(_, policy)| policy.disabled == Some(true) || policy.declared.is_some());
        let mut sources = HashMap::<_, Vec<_>>::default();
        for (filter, policy) in &all {
            if let (Filter::Subjects(pattern), Some(target)) = (filter, &policy.rules.dead_letter) {
                sources.entry(target.clone()).or_default().push(pattern.clone());
            }
        }
        Self { all, amqp: AmqpPolicies::new(policies), closes_any, sources, matcher, sharing, matched: vec![] }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    #[inline]
    fn of(&mut self, address: Address<'_>) -> impl Iterator<Item = &Policy> {
        self.find(address);
        self.matched.iter().map(|&id| &self.all[id as usize].1)
    }

    /// Leaves an address's policies in `matched`.
    #[inline]
    fn find(&mut self, address: Address<'_>) {
        self.matcher.matches(address).clone_into(&mut self.matched);
        for (first, further) in &self.sharing {
            if self.matched.contains(first) {
                self.matched.push(*further);
            }
        }
        self.matched.sort_unstable();
    }

    /// What a publisher chose, with the rest filled in.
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

    /// Whether that may be so for any address that passes `filter`.
    pub fn may_offer_last_values(&self, filter: &Filter) -> bool {
        self.all.iter().filter(|(_, policy)| policy.last_values == Some(true)).any(|(own, _)| match (own, filter) {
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
        for (own, policy) in self.matched.iter().map(|&id| &self.all[id as usize]) {
            // The limits that gave a message up would give its dead letter up as well.
            rules = if sources.iter().any(|source| overlaps(own, source, subject)) && !is_written_for(own, subject) {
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

    /// Those of the subject that the pattern starts with; or of `*`, if it starts with a wildcard.
    pub fn rules_for_durable(&mut self, pattern: &Pattern) -> Rules {
        let covering = self.all.iter().filter(|(own, _)| covers(own, pattern));
        covering.fold(Rules::default(), |rules, (_, policy)| rules.or(&policy.rules))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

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
        let mut policies = Policies::new(&Config::parse(text.as_bytes()).unwrap().policy);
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
