//! An administrator's bindings to the bridge are the broker's topology, and outlive the account that made them.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::access::User;
use crate::broker::Broker;
use crate::broker::amqp::{alternate_of, bridge};
use crate::broker::clerk::{News, Plan, Request};
use crate::broker::errand::Reply;
use crate::store::{Binding, Definition, Destination, Queue, Record, Resource, Setting, SettingName};

impl Broker {
    /// The requests that must come before a change of a setting, if that removes, disables or demotes an administrator.
    pub(in crate::broker) fn handovers(&self, name: &SettingName, new: Option<&Setting>) -> Vec<Request> {
        let SettingName::User(name) = name else { return Vec::new() };
        let stand_in = (**name == *User::GUEST).then_some(&self.rights.guest);
        let Some(old) = self.find_user(name).or(stand_in).filter(|old| old.admin) else { return Vec::new() };
        let new = if let Some(Setting::User(new)) = new { Some(new) } else { None };
        if new.is_some_and(|new| new.admin && !new.disabled) {
            return Vec::new();
        }
        let topology = &self.store.catalog.topology;
        let passes = |binding: &&Arc<Binding>| {
            let covers = |user: &User| bridge::filter(binding).is_ok_and(|it| user.read.covers(&it, &mut 0));
            let is_private = matches!(binding.destination, Destination::Queue(id) if topology.queue(id).is_none_or(|it| is_private(it)));
            // What the account can still get at must go on depending on its read list. One that is only disabled
            // has lost nothing from that list.
            let stays = |new: &Arc<User>| !(new.disabled && covers(new)) && self.leads_to(binding, new);
            // One that the administrator may not read collects nothing now, and must not start to.
            covers(old) && !is_private && !new.is_some_and(stays)
        };
        topology.bindings_of(name).filter(passes).cloned().map(Request::HandOver).collect()
    }

    /// Whether a binding's messages can get to a queue or an exchange that a user may read, also as dead letters.
    fn leads_to(&self, binding: &Binding, user: &User) -> bool {
        let (topology, policies, host) = (&self.store.catalog.topology, &self.policies.amqp, &binding.source.host);
        let Some(patterns) = user.patterns(host) else { return false };
        let named = |name: &[u8]| Resource { host: host.clone(), name: String::from_utf8_lossy(name).into() };
        let (mut ahead, mut seen) = (vec![binding.destination.clone()], BTreeSet::new());
        while let Some(place) = ahead.pop() {
            match &place {
                _ if !seen.insert(place.clone()) => {}
                Destination::Exchange(exchange) if patterns.read.matches(&*exchange.name) => return true,
                Destination::Exchange(exchange) => {
                    ahead.extend(topology.bindings_from(exchange).map(|it| it.destination.clone()));
                    let own = topology.exchange(exchange).and_then(|it| Some(named(alternate_of(&it)?.text()?)));
                    let alternate = own.or_else(|| Some(named(&policies.alternate_of(exchange)?)));
                    ahead.extend(alternate.map(Destination::Exchange));
                }
                Destination::Queue(id) => {
                    let Some(queue) = topology.queue(*id) else { continue };
                    if patterns.read.matches(&*queue.resource.name) {
                        return true;
                    }
                    let settings = policies.settings_of(queue);
                    match (settings.dead_letter_exchange.as_deref(), settings.dead_letter_key.as_deref()) {
                        (Some([]), Some(key)) => {
                            ahead.extend(topology.find_queue(&named(key)).map(|it| Destination::Queue(it.id)));
                        }
                        (exchange, _) => ahead.extend(exchange.map(|it| Destination::Exchange(named(it)))),
                    }
                }
            }
        }
        false
    }

    /// As the clerk. The new binding is in force before the old one goes, so no message passes between the two.
    pub(in crate::broker) fn plan_handover(&mut self, old: Arc<Binding>) -> Option<Plan> {
        let new = Binding { user: Some(User::ADMINISTRATORS.into()), ..Binding::clone(&old) };
        let (new, topology) = (Definition::Binding(Arc::new(new)), &mut self.store.catalog.topology);
        let Some(is_logged) = topology.is_stored(&new).filter(|_| topology.insert(&new)) else {
            return self.plan_removal(vec![Definition::Binding(old)], Reply::Done);
        };
        if is_logged {
            // It must be possible to disable an account on a full disk.
            self.store.commit_in_time(Record::Defined(new.clone()));
        }
        // The change that has asked for this is planned again next, and then asks for the removal.
        Some(Plan::Announce { news: News::Defined(new), is_logged, first: None, reply: Reply::Done })
    }
}

/// Such a queue is one client's subscription, and no part of the broker's topology.
fn is_private(queue: &Queue) -> bool {
    queue.connection.is_some() || queue.is_auto_delete || queue.resource.name.starts_with("amq.gen-")
}
