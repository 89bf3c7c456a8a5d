//! Ranked policies depend on each other: without one of them, another may drop messages that it would not have.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::json;

use super::{Skipped, named_in};
use crate::broker::Request;
use crate::config::{AmqpScope, Overflow, Policy, Scope};
use crate::store::{Setting, SettingName};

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
    /// Gives none for a policy that has no rank.
    pub fn of(policy: &Policy, has_stand_in: bool) -> Option<Self> {
        let scope = ranked_scope(policy)?;
        Some(Self {
            what: describe(policy),
            host: scope.host.clone(),
            is_operator: scope.is_operator,
            open_rank: policy.rank.as_ref().filter(|_| !has_stand_in).map(|rank| rank.level()),
            keeps_messages: policy.rules.dead_letter.is_some() || policy.rules.overflow == Some(Overflow::Refuse),
        })
    }

    fn endangers(&self, policy: &Policy) -> bool {
        let Some((scope, rank)) = ranked_scope(policy).zip(policy.rank.as_ref()) else { return false };
        let shares_host = self.host.is_none() || scope.host.is_none() || self.host == scope.host;
        let depends = match scope.is_operator == self.is_operator {
            true => self.open_rank.is_some_and(|open| rank.level() <= open),
            false => self.keeps_messages,
        };
        shares_host && depends && drops_messages(policy)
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

/// By its name if it has one, since that is what RabbitMQ's users know it by.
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
    let mut skipped = Vec::new();
    while let Some(gap) = gaps.pop() {
        for policy in policies.iter_mut().filter(|policy| gap.endangers(policy)) {
            let why =
                format!("it could drop messages that {} would keep; correct that one, and import again", gap.what);
            skipped.push(Skipped::new(describe(policy), why));
            gaps.extend(Gap::of(policy, true));
            *policy = policy.without_settings();
        }
    }
    skipped
}

/// The same policy with limits that no backlog reaches. Without them, it would let another policy's limits act.
fn with_limits_lifted(policy: &Policy) -> Policy {
    const TEN_YEARS: &str = "315360000s";
    let mut lifted =
        vec![("max_messages", json!(i64::MAX)), ("max_bytes", json!(i64::MAX)), ("max_deliveries", json!(i32::MAX))];
    // A subject's TTL is only a default for new messages, and drops none that waits.
    if matches!(policy.scope, Scope::Amqp(_)) {
        lifted.extend([("ttl", json!(TEN_YEARS)), ("expires", json!(TEN_YEARS))]);
    }
    let mut keys = json!(policy);
    for (key, value) in lifted {
        if let Some(limit) = keys.get_mut(key) {
            *limit = value;
        }
    }
    Policy::deserialize(keys).expect("a higher limit is as valid as a lower one")
}

/// A stored policy and the one that takes its scope. Either may be missing.
pub type Change<'p> = (Option<&'p Policy>, Option<&'p Policy>);

/// Gives the requests that make these changes, in stages, each of which must be done before the next starts.
///
/// Policies change one at a time and act at once, so no state in between may drop what the old and the new ones keep.
/// Their limits are therefore lifted until all are in their places. Those that are new or rise go there highest first,
/// and then the others lowest first, which takes each queue straight from its old policy to its new one.
pub fn stages(changes: &[Change<'_>]) -> [Vec<Request>; 4] {
    let set = |policy: Policy| Request::Set(Setting::Policy(Arc::new(policy)));
    let has_limits = |policy: &&Policy| with_limits_lifted(policy) != **policy;
    let (mut rising, mut others) = (Vec::new(), Vec::new());
    for &change in changes {
        match change {
            (Some(old), new) if new.is_none_or(|new| new.precedence(old).is_ge()) => others.push((old, new)),
            (_, new) => rising.extend(new),
        }
    }
    rising.sort_by(|a, b| a.precedence(b));
    others.sort_by(|(a, _), (b, _)| b.precedence(a));
    let replace = |(old, new): (&Policy, Option<&Policy>)| match new {
        Some(new) => set(with_limits_lifted(new)),
        None => Request::Unset(SettingName::Policy(old.scope.to_string().into())),
    };
    [
        changes.iter().filter_map(|(old, _)| old.filter(has_limits)).map(with_limits_lifted).map(set).collect(),
        rising.into_iter().map(with_limits_lifted).map(set).collect(),
        others.into_iter().map(replace).collect(),
        changes.iter().filter_map(|(_, new)| new.filter(has_limits)).cloned().map(set).collect(),
    ]
}
