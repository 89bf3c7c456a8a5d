//! Scans of the last values and of the backlogs, which may be millions, and so are done in steps.
//!
//! A subscription's last values are those that the partition had when it registered the subscription. So a message is
//! among the values or in the live stream, and never in both.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use foldhash::HashMap;

use super::engine::Engine;
use super::env::Env;
use super::store::{BacklogKey, name_of};
use crate::address::{Address, Filter, Subject};
use crate::context::Context;
use crate::context::budget::STEP;
use crate::mesh::{Registration, Snapshot, SubscriptionId, ToSubscriptions};
use crate::message::ConnectionId;
use crate::message::stored::LastValue;
use crate::placement::ShardId;

/// A snapshot's step, and each of its posts, ends with the value that brings it to this size. A post must fit into a
/// frame between nodes.
const STEP_BYTES: usize = 4 * 1024 * 1024;

#[derive(Default)]
pub struct Scans {
    /// They take turns, a step at a time.
    running: VecDeque<Scan>,
    /// For each connection: how many of its deletions are under way, and the home of a flush that waits for them.
    forgetting: HashMap<ConnectionId, (usize, Option<ShardId>)>,
    /// The flushes whose deletions have finished.
    pub flushes: Vec<(ShardId, ConnectionId)>,
    /// The index of the next backlog to get the current policies, while some may not have them.
    next_to_refresh: Option<usize>,
}

struct Scan {
    goal: Goal,
    /// The last address that it has looked at.
    after: Box<[u8]>,
    /// Last values with a later version are none of its business.
    version: u64,
}

/// Says what a scan is for.
pub enum Goal {
    /// It deletes the last values that match, on behalf of this connection.
    Forget(ConnectionId, Arc<Filter>),
    /// It sends a subscription its last values, and has those that were replaced before it came to them.
    Snapshot(Arc<Registration>, Vec<LastValue>),
    /// It wakes the subjects' queues that a new filter matches.
    WakeQueues(Arc<Registration>),
}

impl Goal {
    fn filter(&self) -> &Filter {
        match self {
            Self::Forget(_, filter) => filter,
            Self::Snapshot(registration, _) | Self::WakeQueues(registration) => filter_of(registration),
        }
    }
}

fn filter_of(registration: &Registration) -> &Filter {
    &registration.subscriber().expect("only a subscription with a filter starts a scan").filter
}

impl Scans {
    pub fn refresh_policies(&mut self) {
        self.next_to_refresh = Some(0);
    }

    /// The first step is taken at once, so that a small scan takes effect in the order of the posts.
    pub fn start(&mut self, engine: &mut Engine, env: &mut Env<'_>, goal: Goal) {
        if let Goal::Forget(id, _) = goal {
            self.forgetting.entry(id).or_default().0 += 1;
        }
        self.step(engine, env, Scan { goal, after: Box::default(), version: engine.store.last_values.version() });
    }

    /// Ends the snapshot of a subscription that has ended.
    pub fn cancel_snapshot(&mut self, cx: &mut Context, id @ (home, key): SubscriptionId) {
        let is_its = |scan: &Scan| matches!(&scan.goal, Goal::Snapshot(it, _) if it.id() == id);
        if let Some(index) = self.running.iter().position(is_its) {
            self.running.remove(index);
            cx.send(home, ToSubscriptions::LastValues(key, Vec::new(), true));
        }
    }

    /// Gives a value that has been replaced to the snapshots that have yet to come to it.
    #[inline]
    pub fn on_replaced(&mut self, cx: &mut Context, old: &LastValue, old_version: u64) {
        cx.budget.spend_on_matching(self.running.len());
        for Scan { goal, after, version } in &mut self.running {
            if let Goal::Snapshot(registration, replaced) = goal
                && old_version <= *version
                && old.message.address_bytes().1 > &**after
                && filter_of(registration).matches(old.message.view().address())
            {
                replaced.push(old.clone());
            }
        }
    }

    /// Makes a connection's flush wait for its deletions, and says whether there are any.
    pub fn hold_flush(&mut self, home: ShardId, id: ConnectionId) -> bool {
        self.forgetting.get_mut(&id).map(|(_, flush)| *flush = Some(home)).is_some()
    }

    /// Drops the flushes of a home that is lost. Its deletions go on.
    pub fn forget_home(&mut self, home: ShardId) {
        self.forgetting.values_mut().for_each(|(_, flush)| _ = flush.take_if(|it| *it == home));
        self.flushes.retain(|it| it.0 != home);
    }

    pub fn is_forgetting(&self, id: ConnectionId) -> bool {
        self.forgetting.contains_key(&id)
    }

    /// Whether some home waits for a snapshot, a deletion or a flush.
    pub fn has_requests(&self) -> bool {
        !self.flushes.is_empty() || self.running.iter().any(|scan| !matches!(scan.goal, Goal::WakeQueues(_)))
    }

    pub fn has_work(&self) -> bool {
        !self.running.is_empty() || self.next_to_refresh.is_some()
    }

    pub fn work(&mut self, engine: &mut Engine, env: &mut Env<'_>) {
        while let Some(scan) = (!env.cx.is_busy()).then(|| self.running.pop_front()).flatten() {
            self.step(engine, env, scan);
        }
        while let Some(index) = self.next_to_refresh.filter(|_| !env.cx.is_busy()) {
            let key = BacklogKey(index as u32);
            if engine.store.backlogs.get(key).is_some() {
                engine.refresh(env, key);
            }
            env.cx.budget.spend_on_stored(1);
            self.next_to_refresh = (index + 1 < engine.store.backlogs.key_limit()).then_some(index + 1);
        }
    }

    fn step(&mut self, engine: &mut Engine, env: &mut Env<'_>, mut scan: Scan) {
        let (mut values, last) = match scan.goal {
            Goal::WakeQueues(_) => (Vec::new(), wake_some_queues(engine, env.cx, &scan)),
            _ => next_values(engine, env.cx, &scan),
        };
        match &mut scan.goal {
            &mut Goal::Forget(id, _) => {
                env.cx.budget.spend_on_stored(4 * values.len());
                engine.store.forget(values.into_iter().map(|value| name_of(value.message.view().address())).collect());
                if last.is_none() {
                    self.finish_forgetting(id);
                }
            }
            Goal::Snapshot(registration, replaced) => {
                values.append(replaced);
                values.retain(|value| is_for(env, registration, value));
                send_values(env.cx, registration, values, last.is_none());
            }
            Goal::WakeQueues(_) => {}
        }
        self.running.extend(last.map(|after| Scan { after, ..scan }));
    }

    fn finish_forgetting(&mut self, id: ConnectionId) {
        match self.forgetting.remove(&id).expect("the connection has a deletion under way") {
            (1, flush) => self.flushes.extend(flush.map(|home| (home, id))),
            (count, flush) => _ = self.forgetting.insert(id, (count - 1, flush)),
        }
    }
}

/// Gives the matching values of one step, and the last address that it looked at unless it came to the end.
fn next_values(engine: &Engine, cx: &mut Context, scan: &Scan) -> (Vec<LastValue>, Option<Box<[u8]>>) {
    let (filter, mut values) = (scan.goal.filter(), Vec::new());
    let mut room = match &scan.goal {
        Goal::Snapshot(_, replaced) => STEP_BYTES.saturating_sub(replaced.iter().map(|it| it.size()).sum()),
        _ => usize::MAX,
    };
    for (count, entry) in (1..).zip(engine.store.last_values.near(filter, &scan.after)) {
        let address = entry.value.message.view().address();
        cx.budget.spend_on_matching(8 + address.matching_steps());
        if entry.version <= scan.version && filter.matches(address) {
            room = room.saturating_sub(entry.value.size());
            values.push(entry.value.clone());
        }
        if count == STEP || room == 0 {
            return (values, Some(address.as_bytes().into()));
        }
    }
    (values, None)
}

/// Sends a step's values. They may need several posts, since any number can be replaced between two steps.
fn send_values(cx: &mut Context, to: &Registration, values: Vec<LastValue>, is_last: bool) {
    let (mut part, mut bytes) = (Vec::with_capacity(values.len()), 0);
    for value in values {
        if bytes >= STEP_BYTES {
            cx.send(to.home, ToSubscriptions::LastValues(to.key, mem::take(&mut part), false));
            bytes = 0;
        }
        bytes += value.size();
        part.push(value);
    }
    cx.send(to.home, ToSubscriptions::LastValues(to.key, part, is_last));
}

fn is_for(env: &mut Env<'_>, registration: &Registration, value: &LastValue) -> bool {
    let (message, no_echo) = (value.message.view(), registration.subscriber().and_then(|it| it.no_echo));
    (!env.routing.is_private(message.address()) || env.routing.reaches(filter_of(registration), message.address()))
        && value.is_current(env.cx.now)
        && no_echo != Some(message.publisher)
        && (registration.snapshot == Some(Snapshot::Asked)
            || env.catalog.policies_mut().offers_last_value(message.address()))
}

fn wake_some_queues(engine: &mut Engine, cx: &mut Context, scan: &Scan) -> Option<Box<[u8]>> {
    let Filter::Subjects(pattern) = scan.goal.filter() else { return None };
    let queues = engine.store.backlogs.subjects_from(pattern.literal_start().as_bytes(), &scan.after);
    for (count, (subject, key)) in (1..).zip(queues) {
        cx.budget.spend_on_matching(4 + Address::from(Subject::trusted(subject)).matching_steps());
        if pattern.matches(Subject::trusted(subject)) {
            engine.states.wake(key);
        }
        if count == STEP {
            return Some(subject.into());
        }
    }
    None
}
