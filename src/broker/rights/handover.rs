//! An administrator's bindings to the bridge are the broker's topology, and outlive the account that made them.

use std::sync::Arc;

use crate::access::User;
use crate::broker::Broker;
use crate::broker::amqp::bridge;
use crate::broker::clerk::{News, Plan, Request};
use crate::broker::errand::Reply;
use crate::store::{Binding, Definition, Record, Setting, SettingName};

impl Broker {
    /// The requests that must come before a change of a setting, if that takes rights from an administrator.
    pub(in crate::broker) fn handovers(&self, name: &SettingName, new: Option<&Setting>) -> Vec<Request> {
        let SettingName::User(name) = name else { return Vec::new() };
        let stand_in = (**name == *User::GUEST).then_some(&self.rights.guest);
        let Some(old) = self.find_user(name).or(stand_in).filter(|old| old.admin) else { return Vec::new() };
        if matches!(new, Some(Setting::User(new)) if new.admin && !new.disabled && new.read == old.read) {
            return Vec::new();
        }
        // One that the administrator may not read collects nothing now, and must not start to.
        let may_read = |binding: &&Arc<Binding>| bridge::filter(binding).is_ok_and(|it| old.read.covers(&it, &mut 0));
        self.store.catalog.topology.bindings_of(name).filter(may_read).cloned().map(Request::HandOver).collect()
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
