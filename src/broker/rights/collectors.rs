//! Durables and bindings to the bridge collect messages only while their users may read them. What they have is kept.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::address::Filter;
use crate::broker::Broker;
use crate::store::{BacklogKey, Binding, DurableId};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Collector {
    Durable(DurableId),
    Binding(Arc<Binding>),
}

/// Those that have a backlog on this shard, by user.
pub type Collectors = BTreeMap<(Box<str>, Collector), Collecting>;

pub struct Collecting {
    filter: Filter,
    backlog: BacklogKey,
    is_allowed: bool,
}

impl Broker {
    pub fn may_collect(&self, user: &str, filter: &Filter) -> bool {
        self.rights.holder(user).is_some_and(|user| self.rights.check_filter(user, filter, true, &mut 0).is_ok())
    }

    /// Whether nobody can use this name, since its user has been removed or disabled.
    pub(in crate::broker) fn is_gone(&self, user: &str) -> bool {
        self.rights.holder(user).is_none()
    }

    pub(in crate::broker) fn add_collector(
        &mut self,
        user: &str,
        collector: Collector,
        filter: Filter,
        backlog: BacklogKey,
    ) {
        let is_allowed = self.may_collect(user, &filter);
        if is_allowed {
            self.audiences.add_durable(&filter, backlog);
        }
        self.rights.collectors.insert((user.into(), collector), Collecting { filter, backlog, is_allowed });
    }

    pub(in crate::broker) fn remove_collector(&mut self, user: &str, collector: Collector) {
        if let Some(it) = self.rights.collectors.remove(&(user.into(), collector)).filter(|it| it.is_allowed) {
            self.audiences.remove_durable(&it.filter, it.backlog);
        }
    }

    pub(super) fn review_collectors(&mut self, user: &str) {
        let own = self.rights.collectors.range((user.into(), Collector::Durable(DurableId(0)))..);
        let changed = own
            .take_while(|((name, _), _)| **name == *user)
            .filter(|(_, it)| it.is_allowed != self.may_collect(user, &it.filter))
            .map(|((_, collector), it)| (collector.clone(), it.filter.clone(), it.backlog));
        for (collector, filter, backlog) in Vec::from_iter(changed) {
            self.remove_collector(user, collector.clone());
            self.add_collector(user, collector, filter, backlog);
        }
    }
}
