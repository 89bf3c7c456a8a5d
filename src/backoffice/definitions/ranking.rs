//! Ranked policies depend on each other: without one of them, another may drop messages that it would not have.

use super::{Skipped, named_in};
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

pub fn drops_messages(Policy { rules, amqp, .. }: &Policy) -> bool {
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

/// Orders policies so that none drops a waiting message while another, which would prevent that, is still to come.
pub fn sort_for_import(policies: &mut [Policy]) {
    let stage = |policy: &Policy| match ranked_scope(policy) {
        Some(scope) if scope.is_operator && !drops_messages(policy) => 0,
        Some(scope) if !scope.is_operator => 1,
        _ => 2,
    };
    policies.sort_by(|a, b| stage(a).cmp(&stage(b)).then_with(|| a.precedence(b)));
}
