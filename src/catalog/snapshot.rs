//! The whole catalog as the controller sends it to a home, and the changes that turn the home's catalog into that.

use serde::{Deserialize, Serialize};

use super::amqp::{Definition, Destination, Topology};
use super::entries::{Catalog, Change};
use super::setting::{Setting, SettingName};

#[derive(Debug, Serialize, Deserialize)]
pub struct Snapshot {
    /// No change carries this if what had the ID is gone.
    pub last_id: u64,
    entries: Vec<Change>,
}

impl Snapshot {
    pub fn of(catalog: &Catalog) -> Self {
        Self { last_id: catalog.last_id(), entries: catalog.changes_after(None).collect() }
    }

    /// Gives the changes that make `old` the same as this.
    ///
    /// What goes comes first, since something new may have its name. A binding is there only while both its ends are.
    pub fn changes_from(&self, old: &Catalog) -> Vec<Change> {
        let mut entries = self.entries.iter();
        if old.changes_after(None).all(|it| entries.next() == Some(&it)) && entries.next().is_none() {
            return Vec::new();
        }
        let mut new = Catalog::default();
        self.entries.iter().for_each(|entry| new.apply(entry));
        let mut changes = Vec::from_iter(old.changes_after(None).filter_map(|entry| removal(entry, old, &new)));
        changes.reverse();
        // Guest has every right while there is no administrator, so the old users go only once the new ones are there.
        let is_user = |change: &Change| matches!(change, Change::Unset(SettingName::User(_)));
        let users = Vec::from_iter(changes.extract_if(.., |change| is_user(change)));
        changes.extend(self.entries.iter().filter(|entry| !is_in_both(entry, old, &new)).cloned());
        changes.extend(users);
        changes
    }
}

/// Gives the change that removes one of the old entries, unless that stays or is just replaced.
fn removal(entry: Change, old: &Catalog, new: &Catalog) -> Option<Change> {
    match entry {
        entry if is_in_both(&entry, old, new) => None,
        Change::Declared(durable) => Some(Change::Deleted(durable.id)),
        Change::Defined(definition) => Some(Change::Undefined(definition)),
        // A stream that has been made anew must not keep the messages of the old one.
        Change::Set(Setting::Stream(stream)) if new.stream(stream.id).is_none() => {
            Some(Change::Unset(Setting::Stream(stream).name()))
        }
        Change::Set(setting) => new.settings().get(&setting.name()).is_none().then(|| Change::Unset(setting.name())),
        Change::Deleted(_) | Change::Undefined(_) | Change::Unset(_) => None,
    }
}

fn is_in_both(entry: &Change, old: &Catalog, new: &Catalog) -> bool {
    match entry {
        Change::Declared(durable) => old.has(durable.id) && new.has(durable.id),
        Change::Defined(definition) => is_defined_alike(definition, old.topology(), new.topology()),
        Change::Set(setting) => old.settings().get(&setting.name()) == new.settings().get(&setting.name()),
        Change::Deleted(_) | Change::Undefined(_) | Change::Unset(_) => false,
    }
}

/// An exchange has no ID, so one of the same name may be another, and then its bindings are others too.
fn is_defined_alike(definition: &Definition, old: &Topology, new: &Topology) -> bool {
    let is_same = |exchange| old.exchange(exchange) == new.exchange(exchange);
    old.has(definition)
        && new.has(definition)
        && match definition {
            Definition::Exchange(exchange) => is_same(&exchange.resource),
            Definition::Queue(_) => true,
            Definition::Binding(binding) => match &binding.destination {
                Destination::Queue(_) => is_same(&binding.source),
                Destination::Exchange(exchange) => is_same(&binding.source) && is_same(exchange),
            },
        }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use proptest::prelude::*;

    use super::*;
    use crate::access::User;
    use crate::address::Pattern;
    use crate::catalog::stream::{Stream, StreamConfig, StreamId};
    use crate::catalog::{Binding, Durable, DurableId, DurableName, Exchange, ExchangeKind, Queue, Resource};

    fn resource(number: usize) -> Resource {
        Resource { host: "/".into(), name: number.to_string().into() }
    }

    /// Adds the entry of a kind and a name, or removes it if it is there.
    fn toggle(catalog: &mut Catalog, (kind, name, variant): (u8, usize, usize)) {
        let (number, text, topology) = (catalog.last_id() + 1, name.to_string(), catalog.topology());
        let define = |it: Definition| if topology.has(&it) { Change::Undefined(it) } else { Change::Defined(it) };
        let bind = |destination| {
            let (key, arguments, user) = Default::default();
            define(Definition::Binding(Arc::new(Binding { source: resource(name), destination, key, arguments, user })))
        };
        let set = |it: Setting| match catalog.settings().get(&it.name()) {
            Some(_) => Change::Unset(it.name()),
            None => Change::Set(it),
        };
        let change = match kind {
            0 => {
                let exchange =
                    Exchange { resource: resource(name), kind: ExchangeKind::ALL[variant], ..Exchange::default() };
                define(Definition::Exchange(Arc::new(exchange)))
            }
            1 => {
                let new =
                    Queue { id: DurableId::of_durable_queue(number), resource: resource(name), ..Queue::default() };
                define(Definition::Queue(topology.find_queue(&new.resource).cloned().unwrap_or(Arc::new(new))))
            }
            2 => bind(Destination::Exchange(resource(variant))),
            3 => bind(Destination::Queue(topology.find_queue(&resource(variant)).map_or(DurableId(0), |it| it.id))),
            4 => set(Setting::User(Arc::new(User { admin: variant > 0, ..User::new(&text) }))),
            5 => {
                let (id, config) = (StreamId(number), StreamConfig { name: text.into(), ..StreamConfig::default() });
                set(Setting::Stream(Arc::new(Stream { id, user: "a".into(), created: Default::default(), config })))
            }
            _ => {
                let (name, pattern) = (DurableName::new("a", &text), Pattern::new("a").unwrap());
                let old = catalog.find_durable(&name).map(|it| Change::Deleted(it.id));
                old.unwrap_or(Change::Declared(Arc::new(Durable { id: DurableId(number), name, pattern })))
            }
        };
        catalog.apply(&change);
    }

    fn steps() -> impl Strategy<Value = Vec<(u8, usize, usize)>> {
        proptest::collection::vec((0..7u8, 0..2usize, 0..2usize), 0..60)
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_difference_leads_to_the_new_catalog_and_no_change_has_side_effects(before in steps(), after in steps()) {
            let mut old = Catalog::default();
            before.into_iter().for_each(|step| toggle(&mut old, step));
            let mut new = old.clone();
            after.into_iter().for_each(|step| toggle(&mut new, step));
            let snapshot = Snapshot::of(&new);
            for change in snapshot.changes_from(&old) {
                let growth = match &change {
                    Change::Set(it @ Setting::User(_)) if old.settings().get(&it.name()).is_some() => 0,
                    Change::Declared(_) | Change::Defined(_) | Change::Set(_) => 1,
                    Change::Deleted(_) | Change::Undefined(_) | Change::Unset(_) => -1,
                };
                let count = old.changes_after(None).count() as isize;
                old.apply(&change);
                prop_assert_eq!(old.changes_after(None).count() as isize, count + growth, "{:?}", change);
            }
            prop_assert_eq!(&Snapshot::of(&old).entries, &snapshot.entries);
            prop_assert!(snapshot.changes_from(&old).is_empty());
        }
    }
}
