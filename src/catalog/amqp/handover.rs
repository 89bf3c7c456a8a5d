//! An administrator's bindings to subjects and channels are the broker's topology, and outlive the account.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::definition::{Binding, Destination, Queue, Resource};
use super::policies::QueuePolicies;
use super::topology::Topology;
use crate::access::User;

/// Gives the bindings that pass to all administrators before one of them is removed, disabled or demoted.
pub fn bindings_to_hand_over(
    topology: &Topology,
    policies: &QueuePolicies,
    old: &User,
    new: Option<&User>,
) -> Vec<Arc<Binding>> {
    if !old.admin || new.is_some_and(|new| new.admin && !new.disabled) {
        return Vec::new();
    }
    let passes = |binding: &&Arc<Binding>| {
        let covers = |user: &User| binding.filter().is_ok_and(|filter| user.read.covers(&filter, &mut 0));
        let is_private =
            matches!(binding.destination, Destination::Queue(id) if topology.queue(id).is_none_or(|it| is_private(it)));
        // What the account can still get at must go on depending on its read list. An account that is only
        // disabled has lost nothing from that list.
        let stays = |new: &User| !(new.disabled && covers(new)) && leads_to(topology, policies, binding, new);
        // A binding that the administrator may not read collects nothing now, and must not start to.
        covers(old) && !is_private && !new.is_some_and(stays)
    };
    topology.bindings_of(&old.name).filter(passes).cloned().collect()
}

/// Whether a binding's messages can get to a queue or an exchange that a user may read, also as dead letters.
fn leads_to(topology: &Topology, policies: &QueuePolicies, binding: &Binding, user: &User) -> bool {
    let host = &binding.source.host;
    let Some(patterns) = user.patterns(host) else { return false };
    let named = |name: &[u8]| Resource { host: host.clone(), name: String::from_utf8_lossy(name).into() };
    let (mut ahead, mut seen) = (vec![binding.destination.clone()], BTreeSet::new());
    while let Some(place) = ahead.pop() {
        match &place {
            _ if !seen.insert(place.clone()) => {}
            Destination::Exchange(exchange) if patterns.read.matches(&*exchange.name) => return true,
            Destination::Exchange(exchange) => {
                ahead.extend(topology.bindings_from(exchange).map(|it| it.destination.clone()));
                let alternate = topology.exchange(exchange).and_then(|exchange| policies.alternate_of(&exchange));
                ahead.extend(alternate.map(|name| Destination::Exchange(named(&name))));
            }
            Destination::Queue(id) => {
                let Some(queue) = topology.queue(*id) else { continue };
                if patterns.read.matches(&*queue.resource.name) {
                    return true;
                }
                let config = policies.config_of(queue);
                match (config.dead_letter_exchange.as_deref(), config.dead_letter_key.as_deref()) {
                    (Some([]), Some(key)) => {
                        ahead.extend(topology.find_queue(&named(key)).map(|it| Destination::Queue(it.id)))
                    }
                    (exchange, _) => ahead.extend(exchange.map(|name| Destination::Exchange(named(name)))),
                }
            }
        }
    }
    false
}

/// Such a queue is one client's subscription, and no part of the broker's topology.
fn is_private(queue: &Queue) -> bool {
    queue.connection.is_some() || queue.is_auto_delete || queue.resource.name.starts_with("amq.gen-")
}
