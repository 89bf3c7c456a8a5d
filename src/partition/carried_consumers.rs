//! Carries the consumers of backlogs from a partition's owner to its successor, so that their homes notice nothing.

use std::cmp::Reverse;
use std::sync::Arc;

use foldhash::HashMap;

use super::backlog_state::Reader;
use super::consumers::{ConsumerKey, Consumers, Credit, RoundRobin};
use super::consumption;
use super::engine::Engine;
use crate::catalog::stream::Start;
use crate::context::Context;
use crate::mesh::handover::{Carried, CarriedConsumer, CarriedStandby};
use crate::mesh::{Registration, Source, SubscriptionId, ToSubscriptions};
use crate::placement::ShardId;
use crate::routing::Takes;
use crate::routing::matcher::FilterId;

impl Consumers {
    /// Ends a new owner's pause, in which no single-active consumer has become active.
    pub fn start_electing(&mut self) {
        self.is_paused = false;
        let mut sets = Vec::from_iter(self.standby.keys().map(|(set, ..)| set.clone()));
        sets.dedup();
        sets.into_iter().for_each(|set| self.elect(set));
    }

    fn carry_standby(&self, key: ConsumerKey) -> Option<CarriedStandby> {
        let (set, Reverse(priority), (seniority, _)) = self[key].standby.as_deref()?.clone();
        Some(CarriedStandby { is_active: self.active.get(&set) == Some(&key), set, priority, seniority })
    }

    fn resume_standby(&mut self, key: ConsumerKey, robin: RoundRobin, carried: CarriedStandby) {
        let CarriedStandby { set, priority, seniority, is_active } = carried;
        let standby = (set.clone(), Reverse(priority), (seniority, self[key].serial));
        self.numbers = self.numbers.max(seniority);
        self.standby.insert(standby.clone(), (key, robin));
        self[key].standby = Some(Box::new(standby));
        if is_active {
            self.active.entry(set.clone()).or_insert(key);
        }
        self.elect(set);
    }
}

/// Gives each subscription and each consumer with its home. No delivery may be pending.
pub fn carry(engine: &Engine, registrations: impl Iterator<Item = Arc<Registration>>) -> Vec<(ShardId, Carried)> {
    let consumers = &engine.consumers;
    let readers = engine.states.iter().filter_map(|state| state.named.as_ref()).flat_map(|named| &named.readers);
    let places: HashMap<_, Start> = readers.map(|reader| (reader.consumer, reader.next)).collect();
    let carried = |key: ConsumerKey| {
        let mut holdings = Vec::from_iter(consumers[key].holdings().iter().filter_map(|(&backlog, ids)| {
            Some((engine.store.backlogs.get(backlog)?.durable(), Vec::from_iter(ids.ids())))
        }));
        holdings.sort_unstable();
        let (standby, reads_from) = (consumers.carry_standby(key), places.get(&(key, consumers[key].serial)).copied());
        CarriedConsumer { credit: consumers[key].credit, holdings, standby, reads_from }
    };
    // A later subscription may have the key of one that has ended, so those come first.
    let ended = consumers.all.iter().filter(|(_, it)| it.is_unregistered);
    let leftovers =
        ended.map(|(at, it)| (it.home, Carried::Leftover(it.subscription, carried(ConsumerKey(at as u32)))));
    let subscriptions = registrations.map(|registration| {
        let consumer = consumers.find(registration.id()).filter(|&key| !consumers[key].is_unregistered);
        (registration.home, Carried::Subscription(registration, consumer.map(carried)))
    });
    leftovers.chain(subscriptions).collect()
}

/// Restores the consumer of a subscription. One with a filter comes with routing's ID for that.
pub fn resume(
    engine: &mut Engine,
    cx: &mut Context,
    (registration, filter): (&Registration, Option<FilterId>),
    mut carried: CarriedConsumer,
) {
    let (backlog, reads_from) = (consumption::backlog_of(engine, registration), carried.reads_from);
    if registration.durable.is_some() && backlog.is_none() {
        cx.send(registration.home, ToSubscriptions::Deleted(registration.key));
        carried.credit = Credit::Ended;
    }
    let (is_single, is_ended) = (carried.standby.is_some(), carried.credit == Credit::Ended);
    let of_backlog = backlog.map(RoundRobin::Backlog);
    let (robin, second, priority) = match &registration.source {
        Source::Filter(it) => {
            let filter = filter.filter(|_| is_single || it.takes != Takes::Nothing);
            (filter.map(|filter| RoundRobin::Filter(filter, it.takes)), of_backlog, 0)
        }
        Source::Queue(it, _) => {
            let is_reader = backlog.is_some_and(|key| engine.states[key].is_stream());
            (of_backlog.filter(|_| !it.is_fetcher && !is_reader), None, it.priority)
        }
    };
    let consumer = engine.consumers.add(registration.id(), [robin.filter(|_| !is_single), second], priority);
    restore(engine, cx, consumer, robin, carried);
    if let Some(key) = backlog {
        let state = &mut engine.states[key];
        state.consumers.insert(consumer);
        if let Source::Queue(it, _) = &registration.source {
            let (named, consumer) = (state.named(), (consumer, engine.consumers[consumer].serial));
            named.fetchers += usize::from(it.is_fetcher);
            named.has_exclusive_consumer |= it.is_exclusive && !it.is_fetcher;
            named.readers.extend(reads_from.map(|next| Reader { consumer, next, filter: it.reads.1.clone() }));
            state.touch(cx.now);
        }
        engine.states.wake(key);
    }
    engine.wake_waiting_for_any();
    if !is_ended && filter.is_some() {
        consumption::join_lineage(engine, cx, registration, consumer);
    }
}

/// Restores the consumer of a subscription that has ended.
pub fn resume_leftover(engine: &mut Engine, cx: &mut Context, id: SubscriptionId, carried: CarriedConsumer) {
    let consumer = engine.consumers.add(id, [None, None], 0);
    restore(engine, cx, consumer, None, carried);
    engine.consumers.unregister(consumer);
}

/// Gives a new consumer its messages, its credit and its place among the single-active ones.
fn restore(engine: &mut Engine, cx: &Context, to: ConsumerKey, robin: Option<RoundRobin>, carried: CarriedConsumer) {
    let Engine { store, states, consumers, .. } = engine;
    for (durable, mut ids) in carried.holdings {
        let Some(key) = ids.iter().find_map(|&id| store.backlogs.holder_of(durable, id)) else { continue };
        ids.retain(|&id| store.backlogs.take_as_sent(key, id, to.0, cx.now));
        if !ids.is_empty() {
            consumers[to].hold(key, ids.into_iter());
            states[key].timeouts_at =
                states[key].timeouts_at.or(states[key].config.rules.ack_timeout.map(|it| cx.now + it));
            states.wake(key);
        }
    }
    consumers[to].credit = carried.credit;
    if let Some(standby) = carried.standby {
        // A consumer without a round robin has ended, and so never joins one.
        consumers.resume_standby(to, robin.unwrap_or(RoundRobin::Any), standby);
    }
    match carried.credit {
        Credit::Refused => consumers.leave_lines(to),
        Credit::Ended => consumers.end(to),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::DurableId;
    use crate::mesh::handover::SingleActive;
    use crate::message::stored::MessageId;
    use crate::partition::store::BacklogKey;
    use crate::routing::SubscriptionKey;

    #[test]
    fn a_standby_that_is_resumed_first_waits_until_the_active_consumer_has_settled() {
        let (mut consumers, backlog) = (Consumers::default(), BacklogKey(0));
        let (robin, set) = (RoundRobin::Backlog(backlog), SingleActive::Queue(DurableId(1)));
        consumers.is_paused = true;
        let [standby, active] = [(1, 9, false), (2, 0, true)].map(|(home, priority, is_active)| {
            let key = consumers.add((ShardId(home), SubscriptionKey(0)), [None, None], 0);
            consumers.resume_standby(
                key,
                robin,
                CarriedStandby { set: set.clone(), priority, seniority: 7, is_active },
            );
            key
        });
        consumers[active].hold(backlog, [MessageId(1)].into_iter());

        consumers.start_electing();
        assert!(consumers.first_ready(&[robin]).is_none());

        consumers.release(active, backlog, [MessageId(1)]);
        assert_eq!(consumers.first_ready(&[robin]).map(|it| it.1), Some(standby));
    }
}
