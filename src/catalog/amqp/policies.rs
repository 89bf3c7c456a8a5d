//! Finds the policies that bear on a named queue or an exchange.

use std::sync::Arc;

use super::arguments::declared_config;
use super::definition::{Exchange, Queue, Resource};
use crate::catalog::queue_config::QueueConfig;
use crate::config::{Policy, QueueKind, Scope, Target};
use crate::message::amqp::Value;

/// Where a policy comes from. Of two policies that are otherwise equal, the one with the greater position wins.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Position {
    /// It is in the catalog, under this scope.
    Stored(Arc<str>),
    /// It is at this index in the config file.
    Configured(usize),
}

/// The policy that wins comes first.
type List = Vec<(Position, Arc<Policy>)>;

#[derive(Default)]
pub struct QueuePolicies {
    /// All of these that match apply.
    merging: List,
    /// Only the first of these that matches applies, and likewise in the next two lists.
    ranked: List,
    operator: List,
    exchanges: List,
}

impl QueuePolicies {
    pub fn insert(&mut self, position: Position, policy: Arc<Policy>) {
        if let Some((list, Err(index))) = self.search(&position, &policy) {
            list.insert(index, (position, policy));
        }
    }

    pub fn remove(&mut self, position: &Position, policy: &Policy) {
        if let Some((list, Ok(index))) = self.search(position, policy) {
            list.remove(index);
        }
    }

    fn search(&mut self, position: &Position, policy: &Policy) -> Option<(&mut List, Result<usize, usize>)> {
        let Scope::Amqp(scope) = &policy.scope else { return None };
        let list = match &policy.rank {
            None => &mut self.merging,
            Some(_) if scope.target == Target::Exchanges => &mut self.exchanges,
            Some(_) if scope.is_operator => &mut self.operator,
            Some(_) => &mut self.ranked,
        };
        let index = list.binary_search_by(|(place, other)| other.precedence(policy).then(position.cmp(place)));
        Some((list, index))
    }

    /// Gives a queue's arguments, with what its policies add.
    pub fn config_of(&self, queue: &Queue) -> QueueConfig {
        let own = declared_config(queue);
        let first = |list| highest(list, &queue.resource, Some(own.kind)).map(QueueConfig::from).unwrap_or_default();
        let merging = self.merging.iter().filter(|(_, it)| covers(it, &queue.resource, Some(own.kind)) == Some(true));
        let merged = merging.fold(QueueConfig::default(), |config, (_, policy)| config.or((&**policy).into()));
        let ranked = first(&self.operator).limited_by(first(&self.ranked));
        own.with_policies(ranked, merged)
    }

    /// Gives where an exchange sends what it cannot route. Its own argument comes before a policy.
    pub fn alternate_of(&self, exchange: &Exchange) -> Option<Box<[u8]>> {
        let from_policy =
            || Some(highest(&self.exchanges, &exchange.resource, None)?.amqp.alternate_exchange.as_ref()?.as_bytes());
        exchange.alternate().and_then(Value::text).or_else(from_policy).map(Box::from)
    }
}

fn covers(policy: &Policy, Resource { host, name }: &Resource, kind: Option<QueueKind>) -> Option<bool> {
    if let Scope::Amqp(scope) = &policy.scope { scope.covers(host, name, kind) } else { Some(false) }
}

/// A name that takes too long to match gets no policy, since a lower one might drop what the right one would keep.
fn highest<'p>(list: &'p List, resource: &Resource, kind: Option<QueueKind>) -> Option<&'p Policy> {
    for (_, policy) in list {
        if covers(policy, resource, kind)? {
            return Some(policy);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::catalog::DurableId;
    use crate::catalog::policies::Policies;
    use crate::config::{Config, Overflow};
    use crate::message::amqp::TableBuilder;

    fn settings(policies: &str, name: &str, arguments: &[(&str, &str)]) -> QueueConfig {
        let config = Config::parse(format!("policy = [{policies}]").as_bytes()).unwrap();
        Policies::new(&config.policy).queues.config_of(&Queue {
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
            assert_eq!((found.rules.overflow.unwrap(), found.dead_letters_refused), expected, "{keys} {arguments:?}");
        }
    }

    #[test]
    fn no_lower_policy_acts_on_a_name_that_takes_too_long_to_match() {
        let policies = r#"{ queues = "^((?=a)a|(?=a)aa)+b", rank = 1 }, { queues = ".*", rank = 0, ttl = "1s" }"#;
        assert_eq!(settings(policies, &"a".repeat(255), &[]).ttl, None);
        assert!(settings(policies, "aa", &[]).ttl.is_some());
    }
}
