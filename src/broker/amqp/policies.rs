//! Which policies bear on a queue or an exchange.

use super::{QueueKind, Settings};
use crate::config::{AmqpScope, Policy, Scope, Target};
use crate::store::{Queue, Resource};

#[derive(Default)]
pub struct AmqpPolicies {
    /// All of these that match apply. The one that wins a key comes first.
    merging: Vec<(AmqpScope, Policy)>,
    /// Only the first of these that matches applies, and likewise in the next two lists.
    ranked: Vec<(AmqpScope, Policy)>,
    operator: Vec<(AmqpScope, Policy)>,
    exchanges: Vec<(AmqpScope, Policy)>,
}

impl AmqpPolicies {
    /// Of two that are otherwise equal, the later wins.
    pub fn new(policies: &[Policy]) -> Self {
        let mut all = Self::default();
        for policy in policies.iter().rev() {
            let Scope::Amqp(scope) = &policy.scope else { continue };
            let list = match &policy.rank {
                None => &mut all.merging,
                Some(_) if scope.target == Target::Exchanges => &mut all.exchanges,
                Some(_) if scope.is_operator => &mut all.operator,
                Some(_) => &mut all.ranked,
            };
            list.push((scope.clone(), policy.clone()));
        }
        for list in [&mut all.merging, &mut all.ranked, &mut all.operator, &mut all.exchanges] {
            list.sort_by(|(_, a), (_, b)| a.precedence(b));
        }
        all
    }

    /// A queue's arguments, with what its policies add.
    pub fn settings_of(&self, queue: &Queue) -> Settings {
        let own = Settings::of(queue);
        let (Resource { host, name }, kind) = (&queue.resource, Some(own.kind));
        let [operator, ranked] = [&self.operator, &self.ranked]
            .map(|list| highest(list, &queue.resource, kind).map(Settings::from).unwrap_or_default());
        let merging = self.merging.iter().filter(|(scope, _)| scope.covers(host, name, kind) == Some(true));
        let merged = merging.fold(Settings::default(), |settings, (_, policy)| settings.or(policy.into()));
        own.with_policies(operator.limited_by(ranked), merged)
    }

    /// Where a policy has an exchange send what it cannot route.
    pub fn alternate_of(&self, exchange: &Resource) -> Option<Box<[u8]>> {
        Some(highest(&self.exchanges, exchange, None)?.amqp.alternate_exchange.as_ref()?.as_bytes().into())
    }
}

/// A name that takes too long to match gets no policy, since a lower one might drop what the right one would keep.
fn highest<'p>(list: &'p [(AmqpScope, Policy)], resource: &Resource, kind: Option<QueueKind>) -> Option<&'p Policy> {
    for (scope, policy) in list {
        if scope.covers(&resource.host, &resource.name, kind)? {
            return Some(policy);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::config::{Config, Overflow};
    use crate::message::amqp::TableBuilder;
    use crate::store::DurableId;

    fn settings(policies: &str, name: &str, arguments: &[(&str, &str)]) -> Settings {
        let config = Config::parse(format!("policy = [{policies}]").as_bytes()).unwrap();
        AmqpPolicies::new(&config.policy).settings_of(&Queue {
            id: DurableId(0),
            resource: Resource { host: "/".into(), name: name.into() },
            is_durable: true,
            is_auto_delete: false,
            connection: None,
            arguments: arguments.iter().fold(TableBuilder::default(), |all, (key, text)| all.with_text(key, text)),
        })
    }

    #[test]
    fn a_queue_gets_one_ranked_policy_one_operator_policy_and_all_that_have_no_rank() {
        let policies = r#"
            { queues = "^a", rank = 1.5, max_messages = 5, max_bytes = 5 },
            { queues = ".*", rank = 1, ttl = "0s" },
            { queues = "a", operator = true, rank = 2, max_messages = 3, max_bytes = 7 },
            { queues = ".", operator = true, max_messages = 1 },
            { queues = "^.", max_deliveries = 1, dead_letter = "x" },
            { queues = ".$", max_deliveries = 2 },
        "#;
        let (a, b) = (settings(policies, "a", &[]), settings(policies, "b", &[]));
        assert_eq!((a.ttl, a.rules.max_messages, a.rules.max_bytes), (None, Some(3), Some(5)));
        assert_eq!((b.ttl, b.rules.max_messages), (Some(Duration::ZERO), Some(1)));
        assert_eq!((a.rules.max_deliveries, a.dead_letter_exchange.as_deref()), (Some(2), Some(&b"x"[..])));
    }

    #[test]
    fn a_full_queue_does_what_it_would_on_rabbitmq_under_a_ranked_policy() {
        use Overflow::{DropOldest, Refuse};
        let (quorum, refusing) = (("x-queue-type", "quorum"), ("x-overflow", "reject-publish"));
        let burying = r#"rank = 0, overflow = "refuse", dead_letter_refused = true"#;
        for (keys, arguments, expected) in [
            ("persistent = true", &[][..], (Refuse, false)),
            ("rank = 0", &[], (DropOldest, false)),
            ("rank = 0", &[quorum, refusing], (Refuse, false)),
            (r#"rank = 0, overflow = "drop-oldest""#, &[refusing], (Refuse, false)),
            (r#"rank = 0, overflow = "refuse""#, &[quorum, ("x-overflow", "drop-head")], (Refuse, false)),
            (burying, &[], (Refuse, true)),
            (burying, &[refusing], (Refuse, false)),
            (burying, &[quorum], (DropOldest, false)),
        ] {
            let found = settings(&format!(r#"{{ queues = "q", max_messages = 1, {keys} }}"#), "q", arguments);
            assert_eq!((found.rules.overflow.unwrap(), found.buries_refused), expected, "{keys} {arguments:?}");
        }
    }

    #[test]
    fn no_lower_policy_acts_on_a_name_that_takes_too_long_to_match() {
        let policies = r#"{ queues = "^((?=a)a|(?=a)aa)+b", rank = 1 }, { queues = ".*", rank = 0, ttl = "1s" }"#;
        assert_eq!(settings(policies, &"a".repeat(255), &[]).ttl, None);
        assert!(settings(policies, "aa", &[]).ttl.is_some());
    }
}
