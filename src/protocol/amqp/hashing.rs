//! Chooses the one destination of a consistent-hash exchange that a message goes to, by weighted rendezvous hashing.
//!
//! Each destination draws a number from its own name and the message's key, and the best draw wins. So the choice does
//! not depend on the order of the bindings, and a destination that comes or goes takes or gives up only its own keys.
//! Changing a hash here would move the keys of every such exchange that exists.

use std::collections::BTreeMap;

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::bridge::one_line;
use crate::catalog::{Destination, HashOn};
use crate::message::amqp::Envelope;

/// The destinations of one exchange, each with the `T` that routing knows it by.
pub struct Rendezvous<T> {
    hash_on: HashOn,
    members: BTreeMap<Destination, Member<T>>,
}

struct Member<T> {
    target: T,
    seed: u64,
    /// Of a destination's bindings only the one with the lowest weight counts. The rest take over when it is removed.
    weight: u64,
    bindings_by_weight: BTreeMap<u64, usize>,
}

#[derive(Clone, Copy)]
struct Draw {
    number: u64,
    weight: u64,
}

impl Draw {
    /// This is exponentially distributed with the weight as its rate, so the lowest wins in proportion to the weights.
    fn score(self) -> f64 {
        let fraction = ((self.number >> 12) as f64 + 0.5) / (1u64 << 52) as f64;
        -fraction.ln() / self.weight as f64
    }

    /// Most exchanges have equal weights, which need no logarithm.
    fn beats(self, other: Self) -> bool {
        if self.weight == other.weight { self.number > other.number } else { self.score() < other.score() }
    }
}

impl<T: Copy> Rendezvous<T> {
    pub fn new(hash_on: HashOn) -> Self {
        Self { hash_on, members: BTreeMap::new() }
    }

    /// Adds a binding to the queue or the exchange that has this name.
    pub fn bind(&mut self, destination: &Destination, name: &str, weight: u64, target: T) {
        // A queue and an exchange may have the same name.
        let seed = xxh3_64_with_seed(name.as_bytes(), u64::from(matches!(destination, Destination::Exchange(_))));
        let new = || Member { target, seed, weight, bindings_by_weight: BTreeMap::new() };
        let member = self.members.entry(destination.clone()).or_insert_with(new);
        *member.bindings_by_weight.entry(weight).or_default() += 1;
        member.weight = member.weight.min(weight);
    }

    pub fn unbind(&mut self, destination: &Destination, weight: u64) {
        let Some(member) = self.members.get_mut(destination) else { return };
        if let Some(count @ 2..) = member.bindings_by_weight.remove(&weight) {
            member.bindings_by_weight.insert(weight, count - 1);
        }
        match member.bindings_by_weight.keys().next().copied() {
            Some(lowest) => member.weight = lowest,
            None => _ = self.members.remove(destination),
        }
    }

    /// Messages that lack the header or the property all go to one destination, as on RabbitMQ.
    #[inline(never)]
    pub fn choose(&self, envelope: &Envelope<'_>, effort: &mut usize) -> Option<T> {
        let key = match &self.hash_on {
            HashOn::RoutingKey => xxh3_64(envelope.routing_key),
            HashOn::Header(name) => {
                *effort += envelope.properties.as_bytes().len() / 8;
                xxh3_64(&envelope.properties.headers().get(name).map(one_line).unwrap_or_default())
            }
            HashOn::Property(property) => xxh3_64(envelope.properties.get(*property).unwrap_or_default()),
        };
        *effort += 2 * self.members.len();
        let draws = self.members.values().map(|member| {
            (Draw { number: xxh3_64_with_seed(&key.to_le_bytes(), member.seed), weight: member.weight }, member.target)
        });
        draws.reduce(|best, next| if next.0.beats(best.0) { next } else { best }).map(|(_, target)| target)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::DurableId;
    use crate::message::amqp::Properties;

    const KEYS: usize = 4000;

    /// The queues get their IDs in the order in which they are given.
    fn exchange_of(queues: &[(&'static str, u64)]) -> Rendezvous<&'static str> {
        let mut exchange = Rendezvous::new(HashOn::RoutingKey);
        for (id, &(name, weight)) in (0..).zip(queues) {
            exchange.bind(&Destination::Queue(DurableId(id)), name, weight, name);
        }
        exchange
    }

    fn choices(exchange: &Rendezvous<&'static str>) -> Vec<&'static str> {
        let choose = |key: String| {
            let envelope = Envelope { exchange: b"x", routing_key: key.as_bytes(), properties: Properties::NONE };
            exchange.choose(&envelope, &mut 0).unwrap()
        };
        (0..KEYS).map(|key| choose(key.to_string())).collect()
    }

    #[test]
    fn shares_follow_the_weights_whatever_their_size_and_the_order_of_the_bindings() {
        for unit in [1, 1 << 60] {
            let mut queues = [("a", unit), ("b", unit), ("c", 2 * unit), ("d", 4 * unit)];
            let chosen = choices(&exchange_of(&queues));
            for (name, weight) in queues {
                let count = chosen.iter().filter(|&&it| it == name).count();
                assert!(count.abs_diff(KEYS / 8 * (weight / unit) as usize) < KEYS / 30, "{name} has {count}");
            }
            queues.reverse();
            assert_eq!(choices(&exchange_of(&queues)), chosen);
        }
    }

    #[test]
    fn a_new_queue_takes_keys_and_moves_none_between_the_others() {
        let before = choices(&exchange_of(&[("a", 1), ("b", 3)]));
        let after = choices(&exchange_of(&[("a", 1), ("b", 3), ("c", 2)]));
        assert!(after.contains(&"c") && before.iter().zip(&after).all(|(old, new)| new == old || *new == "c"));
    }

    #[test]
    fn only_the_lightest_binding_of_a_queue_counts() {
        let (mut exchange, first) = (exchange_of(&[("a", 1), ("b", 1)]), Destination::Queue(DurableId(0)));
        let even = choices(&exchange);
        [9, 1].into_iter().for_each(|weight| exchange.bind(&first, "a", weight, "a"));
        exchange.unbind(&first, 1);
        assert_eq!(choices(&exchange), even);
        exchange.unbind(&first, 1);
        assert_eq!(choices(&exchange), choices(&exchange_of(&[("a", 9), ("b", 1)])));
        exchange.unbind(&first, 9);
        assert!(!choices(&exchange).contains(&"a"));
    }
}
