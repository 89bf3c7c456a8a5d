//! Works out how policies can be left out or changed without losing messages. Ranked policies depend on each other:
//! without one of them, another may drop messages that it would not have. The writes are left to `import`.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Skipped, named_in};
use crate::catalog::Request;
use crate::catalog::{Setting, SettingName};
use crate::config::{AmqpScope, Overflow, Policy, Scope};

/// A ranked policy that is left out.
pub struct Gap {
    pub what: String,
    pub host: Option<String>,
    pub is_operator: bool,
    /// Its rank, if no empty policy stands in its place to keep the lower ones from its queues.
    pub open_rank: Option<f64>,
    /// Whether it has a queue refuse messages, or pass them on, rather than drop them.
    pub keeps_messages: bool,
}

impl Gap {
    /// Describes the gap that leaving out `policy` makes, or returns `None` if it has no rank.
    pub fn of(policy: &Policy, has_placeholder: bool) -> Option<Self> {
        let scope = ranked_scope(policy)?;
        Some(Self {
            what: describe(policy),
            host: scope.host.clone(),
            is_operator: scope.is_operator,
            open_rank: policy.rank.as_ref().filter(|_| !has_placeholder).map(|rank| rank.level()),
            keeps_messages: policy.rules.dead_letter.is_some() || policy.rules.overflow == Some(Overflow::Refuse),
        })
    }

    /// Returns the highest rank at which a policy could drop messages because this one is left out, if any could.
    fn endangered_rank(&self, is_operator: bool) -> Option<f64> {
        if is_operator == self.is_operator { self.open_rank } else { self.keeps_messages.then_some(f64::INFINITY) }
    }
}

/// The ranked policies that can drop messages, indexed so that a gap visits only those that it endangers.
///
/// Ordinary policies are first, and operator policies second. Each virtual host has the ranks and the indexes of its
/// policies, the highest rank first.
#[derive(Default)]
struct DroppingPolicies([HashMap<Option<String>, Vec<RankedIndex>>; 2]);

type RankedIndex = (f64, usize);

impl DroppingPolicies {
    fn new(policies: &[Policy]) -> Self {
        let mut all = Self::default();
        for (index, policy) in policies.iter().enumerate().filter(|(_, policy)| drops_messages(policy)) {
            if let Some((scope, rank)) = ranked_scope(policy).zip(policy.rank.as_ref()) {
                let by_host = &mut all.0[usize::from(scope.is_operator)];
                by_host.entry(scope.host.clone()).or_default().push((rank.level(), index));
            }
        }
        all.0.iter_mut().flat_map(HashMap::values_mut).for_each(|list| list.sort_by(|a, b| b.0.total_cmp(&a.0)));
        all
    }

    /// Removes the policies that `gap` endangers, and returns their indexes in order.
    fn take_endangered(&mut self, gap: &Gap) -> Vec<usize> {
        let mut taken = Vec::new();
        for (by_host, is_operator) in self.0.iter_mut().zip([false, true]) {
            let Some(highest) = gap.endangered_rank(is_operator) else { continue };
            // A policy that names no virtual host is for all of them.
            let hosts = match &gap.host {
                Some(_) => vec![gap.host.clone(), None],
                None => by_host.keys().cloned().collect(),
            };
            for host in hosts {
                let Some(list) = by_host.get_mut(&host) else { continue };
                taken.extend(list.drain(list.partition_point(|(rank, _)| *rank > highest)..).map(|(_, index)| index));
                if list.is_empty() {
                    by_host.remove(&host);
                }
            }
        }
        taken.sort_unstable();
        taken
    }
}

pub fn ranked_scope(policy: &Policy) -> Option<&AmqpScope> {
    match &policy.scope {
        Scope::Amqp(scope) if policy.rank.is_some() => Some(scope),
        _ => None,
    }
}

fn drops_messages(Policy { rules, amqp, .. }: &Policy) -> bool {
    let has_limit = rules.max_messages.or(rules.max_bytes).is_some() && rules.overflow != Some(Overflow::Refuse);
    has_limit || rules.max_deliveries.is_some() || amqp.ttl.or(amqp.expires).is_some()
}

pub fn kind_of_policy(is_operator: bool) -> &'static str {
    if is_operator { "operator policy" } else { "policy" }
}

/// Names a policy in a report: by its name if it has one, since that is what RabbitMQ's users know it by, and otherwise
/// by its scope.
pub fn describe(policy: &Policy) -> String {
    match (ranked_scope(policy), policy.rank.as_ref().and_then(|rank| rank.name.as_ref())) {
        (Some(AmqpScope { host: Some(host), is_operator, .. }), Some(name)) => {
            named_in(kind_of_policy(*is_operator), name, host)
        }
        _ => format!("policy for {}", policy.scope),
    }
}

/// Takes all the settings out of each policy that could drop messages because of a gap, and lists those policies.
pub fn empty_dependents(policies: &mut [Policy], mut gaps: Vec<Gap>) -> Vec<Skipped> {
    let (mut skipped, mut dropping) = (Vec::new(), DroppingPolicies::new(policies));
    while let Some(gap) = gaps.pop() {
        for index in dropping.take_endangered(&gap) {
            let policy = &mut policies[index];
            let why =
                format!("it could drop messages that {} would keep; correct that one, and import again", gap.what);
            skipped.push(Skipped::new(describe(policy), why));
            gaps.extend(Gap::of(policy, true));
            *policy = policy.without_settings();
        }
    }
    skipped
}

/// A stored policy and the one that takes its scope. Either may be missing.
pub type Change<'p> = (Option<&'p Policy>, Option<&'p Policy>);

/// One write to the catalog, which replaces the policy of one scope. `None` stands for no policy.
pub struct Step {
    before: Option<Arc<Policy>>,
    after: Option<Arc<Policy>>,
}

impl Step {
    /// Returns the request that takes this step.
    pub fn forward(&self) -> Request {
        replace(&self.before, &self.after)
    }

    /// Returns the request that undoes this step. It changes nothing if the step was never taken.
    pub fn backward(&self) -> Request {
        replace(&self.after, &self.before)
    }
}

fn replace(old: &Option<Arc<Policy>>, new: &Option<Arc<Policy>>) -> Request {
    match (old, new) {
        (_, Some(new)) => Request::Set(Setting::Policy(new.clone())),
        (Some(old), None) => Request::Unset(SettingName::Policy(old.scope.to_string().into())),
        (None, None) => unreachable!("every step changes something"),
    }
}

/// Returns the steps that make these changes, in stages, each of which must be done before the next starts.
///
/// Policies change one at a time and act at once, so no state in between may drop what the old and the new ones keep.
/// Their limits are therefore lifted until all are in their places. Those that are new or rise go there highest first,
/// and then the others lowest first, which takes each queue straight from its old policy to its new one. The same
/// steps backwards pass through the same states, and so are just as safe.
pub fn stages(changes: &[Change<'_>]) -> [Vec<Step>; 4] {
    let exact = |policy: Option<&Policy>| policy.cloned().map(Arc::new);
    let lifted = |policy: Option<&Policy>| match changes.len() {
        // A single change has no state in between.
        1 => exact(policy),
        _ => policy.map(Policy::with_limits_lifted).map(Arc::new),
    };
    let step = |before, after| (before != after).then_some(Step { before, after });
    let [mut lift, mut restore] = [Vec::new(), Vec::new()];
    let [mut rising, mut others] = [Vec::new(), Vec::new()];
    for &(old, new) in changes {
        let (old_lifted, new_lifted) = (lifted(old), lifted(new));
        lift.extend(step(exact(old), old_lifted.clone()));
        restore.extend(step(new_lifted.clone(), exact(new)));
        let placing = step(old_lifted, new_lifted);
        match (old, new) {
            (Some(old), new) if new.is_none_or(|new| new.precedence(old).is_ge()) => {
                others.extend([old].into_iter().zip(placing))
            }
            (_, new) => rising.extend(new.zip(placing)),
        }
    }
    rising.sort_by(|(a, _), (b, _)| a.precedence(b));
    others.sort_by(|(a, _), (b, _)| b.precedence(a));
    let [rising, others] = [rising, others].map(|steps| steps.into_iter().map(|(_, step)| step).collect());
    [lift, rising, others, restore]
}
