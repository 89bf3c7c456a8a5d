//! Finds the policies that bear on a named queue or an exchange.

use std::sync::Arc;

use super::arguments::declared_config;
use super::definition::{Exchange, Queue, Resource};
use crate::catalog::queue_config::QueueConfig;
use crate::config::{AmqpScope, Policy, QueueKind, Scope};
use crate::message::amqp::Value;

/// Where a policy comes from. Of two policies that are otherwise equal, the one with the greater position wins.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Position {
    /// It is in the catalog, under this scope.
    Stored(Arc<str>),
    /// It is at this index in the config file.
    Configured(usize),
}

/// The policies for queues and exchanges. The one that wins comes first.
#[derive(Default)]
pub struct QueuePolicies(Vec<(Position, Arc<Policy>)>);

impl QueuePolicies {
    pub fn insert(&mut self, position: Position, policy: Arc<Policy>) {
        if let (Scope::Amqp(_), Err(index)) = (&policy.scope, self.search(&position, &policy)) {
            self.0.insert(index, (position, policy));
        }
    }

    pub fn remove(&mut self, position: &Position, policy: &Policy) {
        if let Ok(index) = self.search(position, policy) {
            self.0.remove(index);
        }
    }

    fn search(&self, position: &Position, policy: &Policy) -> Result<usize, usize> {
        self.0.binary_search_by(|(place, other)| other.precedence(policy).then(position.cmp(place)))
    }

    fn iter(&self) -> impl Iterator<Item = (&AmqpScope, &Policy)> {
        self.0.iter().filter_map(|(_, it)| if let Scope::Amqp(scope) = &it.scope { Some((scope, &**it)) } else { None })
    }

    /// Gives a queue's arguments, with one ranked policy, one operator's policy, and all that have no rank.
    pub fn config_of(&self, queue: &Queue) -> QueueConfig {
        let (own, resource @ Resource { host, name }) = (declared_config(queue), &queue.resource);
        let (kind, is_stream) = (Some(own.kind), own.kind == QueueKind::Stream);
        let fits = |policy: &Policy| !is_stream || policy.is_for_streams();
        let [operator, ranked] = [true, false].map(|is_operator| {
            let policy = self.highest(resource, kind, |scope, policy| scope.is_operator == is_operator && fits(policy));
            policy.map(QueueConfig::from).unwrap_or_default()
        });
        let unranked = self
            .iter()
            .filter(|(scope, it)| it.rank.is_none() && fits(it) && scope.covers(host, name, kind) == Some(true));
        let merged = unranked.fold(QueueConfig::default(), |config, (_, policy)| config.or(policy.into()));
        own.with_policies(operator.limited_by(ranked), merged)
    }

    /// Gives where an exchange sends what it cannot route. Its own argument comes before a policy.
    pub fn alternate_of(&self, exchange: &Exchange) -> Option<Box<[u8]>> {
        let from_policy = || self.highest(&exchange.resource, None, |_, _| true)?.amqp.alternate_exchange.as_ref();
        exchange.alternate().and_then(Value::text).or_else(|| Some(from_policy()?.as_bytes())).map(Box::from)
    }

    /// A name that takes too long to match gets no policy, since a lower one might drop what the right one would keep.
    fn highest(
        &self,
        of: &Resource,
        kind: Option<QueueKind>,
        counts: impl Fn(&AmqpScope, &Policy) -> bool,
    ) -> Option<&Policy> {
        for (scope, policy) in self.iter().filter(|(scope, policy)| policy.rank.is_some() && counts(scope, policy)) {
            if scope.covers(&of.host, &of.name, kind)? {
                return Some(policy);
            }
        }
        None
    }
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
    fn a_stream_queue_is_limited_only_by_a_policy_that_can_be_meant_for_it() {
        let kept = |policies| {
            let found = settings(policies, "q", &[("x-queue-type", "stream"), ("x-max-age", "2h")]);
            assert!(found.rules.allow(u64::MAX, u64::MAX), "its backlog must take all that comes");
            (found.max_age.unwrap().as_secs(), found.max_stream_bytes)
        };
        assert_eq!(kept(r#"{ queues = "q", max_bytes = 5 }"#), (7200, None));
        assert_eq!(
            kept(r#"{ queues = "q", rank = 2, max_bytes = 5, ttl = "1s" }, { queues = ".", rank = 1, max_bytes = 7 }"#),
            (7200, Some(7))
        );
        assert_eq!(kept(r#"{ queues = "q", queue_type = "stream", max_bytes = 5, max_age = "1h" }"#), (3600, Some(5)));
    }

    #[test]
    fn no_lower_policy_acts_on_a_name_that_takes_too_long_to_match() {
        let policies = r#"{ queues = "^((?=a)a|(?=a)aa)+b", rank = 1 }, { queues = ".*", rank = 0, ttl = "1s" }"#;
        assert_eq!(settings(policies, &"a".repeat(255), &[]).ttl, None);
        assert!(settings(policies, "aa", &[]).ttl.is_some());
    }
}
