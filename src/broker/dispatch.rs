//! Giving a backlog's messages to its takers.
//!
//! A message is *assigned* when it is some taker's turn and that has credit. Its new count of deliveries is logged,
//! and its body is read meanwhile. When both are done it *departs*, so a crash can never hide that it was delivered.

use std::mem;

use super::Broker;
use super::amqp::QueueFlow;
use super::flow::Departure;
use super::interest::Takes;
use super::mesh::{Control, Hop};
use super::rights::Collector;
use super::takers::{Credit, Rota, TakerKey};
use super::window::{Loan, Receipt};
use crate::address::Subject;
use crate::store::{BacklogKey, Cause, DurableId, MessageId, Purpose, REJECTED, Refusal};

/// What assigning a message costs, in steps of matching.
const ASSIGN_COST: usize = 12;
/// How much to read beyond the departures of a backlog that has more waiting close by.
const READ_AHEAD: u64 = 1024 * 1024;

/// Scratch space.
#[derive(Default)]
pub struct Scratch {
    rotas: Vec<Rota>,
    /// Messages for one record.
    pub ids: Vec<MessageId>,
    pub holders: Vec<crate::store::Holder>,
}

impl Broker {
    /// The queue of a subject, which exists just while it has messages.
    pub(super) fn queue_for(&mut self, subject: &[u8]) -> Result<BacklogKey, Refusal> {
        if let Some(key) = self.store.queue(subject) {
            return Ok(key);
        }
        if self.store.queue_weight() >= self.tuning.limits.queues {
            return Err(Refusal::TooManyQueues);
        }
        let key = self.store.open_queue(subject);
        self.open_flow(key);
        Ok(key)
    }

    /// The backlog of a durable, an AMQP queue or a feed, which is made if it is not here.
    pub(super) fn open_backlog(&mut self, id: DurableId) -> BacklogKey {
        self.store.durable(id).unwrap_or_else(|| {
            let key = self.store.open_durable(id);
            self.open_flow(key);
            key
        })
    }

    pub(super) fn open_flow(&mut self, key: BacklogKey) {
        let backlog = &self.store.backlogs[key.index()];
        let (id, rejected) = (backlog.durable(), backlog.delivered(REJECTED));
        let amqp = id.and_then(|id| {
            let queue = self.store.catalog.topology.queue(id.queue()?).expect("a backlog's queue is in the catalog");
            Some(Box::new(QueueFlow::new(queue.clone(), id.is_feed(), self.now)))
        });
        self.flows.open(key, amqp);
        if let Some(it) = id.and_then(|id| self.store.catalog.get(id)).cloned() {
            self.add_collector(&it.name.user, Collector::Durable(it.id), it.pattern.clone().into(), key);
        }
        rejected.into_iter().for_each(|id| self.store.condemn(key, id, Cause::Rejected));
        self.apply_policies(key);
    }

    /// Gives a backlog its rules, as the policies now have them.
    pub(super) fn apply_policies(&mut self, key: BacklogKey) {
        let (backlog, flow) = (&self.store.backlogs[key.index()], &mut self.flows[key]);
        let rules = match (&backlog.purpose, &mut flow.amqp) {
            (_, Some(amqp)) => amqp.apply_policies(&self.policies),
            (Purpose::Queue(subject), _) => self.policies.rules_for_queue(Subject::trusted(subject)),
            (Purpose::Durable(id), _) => {
                let durable = self.store.catalog.get(*id).expect("a backlog's durable is in the catalog");
                self.policies.rules_for_durable(&durable.pattern)
            }
        };
        if rules.ack_timeout != flow.rules.ack_timeout && !backlog.out.is_empty() {
            flow.timeouts_at = Some(self.now);
        }
        let spent = rules.max_deliveries.filter(|_| rules.max_deliveries != flow.rules.max_deliveries);
        flow.rules = rules;
        let spent = spent.map(|times| backlog.delivered(times));
        spent.into_iter().flatten().for_each(|id| self.store.condemn(key, id, Cause::MaxDeliveries));
        self.flows.wake(key);
    }

    /// Call before the store forgets the backlog.
    pub(super) fn close_flow(&mut self, key: BacklogKey) -> Option<Box<QueueFlow>> {
        let flow = self.flows.close(key);
        flow.waits.into_iter().for_each(|seat| self.takers.stop_waiting(seat));
        flow.departures.into_iter().for_each(|departure| self.cancel(&departure));
        for out in self.store.backlogs[key.index()].out.values() {
            self.takers.release(TakerKey(out.taker), key, 1);
        }
        flow.amqp
    }

    /// Serves the backlogs that need it, for a turn's share.
    pub(super) fn dispatch(&mut self) {
        self.flows.expire(self.now);
        if mem::take(&mut self.takers.has_successor) {
            self.takers.take_waiting_for_any().for_each(|queue| self.flows.wake(queue));
        }
        while !self.is_busy()
            && let Some(key) = self.takers.next_roused().or_else(|| self.flows.next_due())
        {
            self.serve(key);
        }
        // Only now, or credit that came with its recall would go back unused.
        for (home, subscription) in mem::take(&mut self.takers.recalled) {
            let mut unused = 0;
            if let Some(key) = self.takers.find(home, subscription)
                && let Credit::Held { messages, .. } = self.takers[key].credit
            {
                (unused, self.takers[key].credit) = (messages, Credit::None);
            }
            self.tell(home, Control::Loan(subscription, Loan::Return(unused)));
        }
    }

    pub(super) fn serve(&mut self, key: BacklogKey) {
        self.connections.budget.spend_on_matching(ASSIGN_COST);
        mem::take(&mut self.flows[key].waits).into_iter().for_each(|seat| self.takers.stop_waiting(seat));
        let (is_serving, is_amqp) = (self.is_serving(), self.flows[key].amqp.is_some());
        if is_serving && is_amqp {
            self.serve_queue(key);
            self.bury(key);
        } else if is_serving && self.expire(key, self.now) {
            self.report_missed_to_next(key);
            self.assign(key);
            self.bury(key);
        }
        self.depart(key);
        if self.is_busy() {
            self.flows.wake(key);
        }
        if is_amqp && !self.tend_queue(key, is_serving) {
            return;
        }

        let (backlog, flow) = (&mut self.store.backlogs[key.index()], &self.flows[key]);
        backlog.tidy();
        if backlog.is_empty() && backlog.durable().is_none() && flow.departures.is_empty() {
            self.close_flow(key);
            self.store.discard(key);
        } else {
            let expires_at = flow.amqp.as_ref().and_then(|amqp| amqp.expires_at);
            let deadlines = [backlog.next_deadline(), flow.timeouts_at, flow.burials_at, expires_at];
            self.flows.set_timer(key, deadlines.into_iter().flatten().min().filter(|_| is_serving));
        }
    }

    pub(super) fn assign(&mut self, key: BacklogKey) {
        mem::take(&mut self.flows[key].waits).into_iter().for_each(|seat| self.takers.stop_waiting(seat));
        let backlog = &self.store.backlogs[key.index()];
        if backlog.waiting == 0 {
            return;
        }
        let mut rotas = mem::take(&mut self.scratch.rotas);
        rotas.clear();
        // The rotas up to this index may take any message, and the rest only transient ones.
        let unrestricted = match &backlog.purpose {
            Purpose::Durable(_) => {
                rotas.push(Rota::Backlog(key));
                1
            }
            Purpose::Queue(subject) => {
                let matched = self.audiences.of(Subject::trusted(subject).into());
                rotas.extend(matched.rotas(Takes::All));
                let workers = rotas.len();
                rotas.extend(matched.rotas(Takes::Transient));
                if self.flows[key].rules.auto_ack == Some(true) {
                    rotas.extend(matched.rotas(Takes::OnlyWithAutoAck));
                    rotas.len()
                } else {
                    workers
                }
            }
        };
        let (first_new, mut counted) = (self.flows[key].departures.len(), 0);
        while let backlog = &self.store.backlogs[key.index()]
            && backlog.waiting > 0
            && !self.is_busy()
            && self.flows.may_depart(key)
        {
            self.connections.budget.spend_on_matching(rotas.len());
            let is_open_to_all = unrestricted == rotas.len() || backlog.next_transient().is_some();
            let able = if is_open_to_all { &rotas[..] } else { &rotas[..unrestricted] };
            let Some((seat, taker, is_alone)) = self.takers.first_ready(able) else {
                self.flows[key].waits = self.takers.wait(able, key);
                if able.is_empty() {
                    self.warn_of_waiting_jobs(key);
                }
                break;
            };
            if let Credit::Held { .. } = self.takers[taker].credit {
                let only_transient = rotas[unrestricted..].contains(&seat.0);
                self.assign_to(key, (taker, only_transient), if is_alone { u32::MAX } else { 1 }, &mut counted);
                self.takers.take_turn(seat);
            } else {
                self.ask(taker);
                if self.takers[taker].waiters.last() != Some(&key) {
                    self.takers[taker].waiters.push(key);
                }
                break;
            }
        }
        self.scratch.rotas = rotas;
        self.finish_assigning(key, first_new, counted);
    }

    /// Assigns the next message to a taker that has asked for it, and so needs no credit.
    pub(super) fn assign_one(&mut self, key: BacklogKey, taker: TakerKey) {
        let (first_new, mut counted) = (self.flows[key].departures.len(), 0);
        self.takers[taker].credit = Credit::Held { messages: u32::MAX, bytes: usize::MAX };
        self.assign_to(key, (taker, false), 1, &mut counted);
        self.takers[taker].credit = Credit::None;
        self.finish_assigning(key, first_new, counted);
    }

    /// Logs the last counts, and has the departures from `first_new` on wait for that.
    fn finish_assigning(&mut self, key: BacklogKey, first_new: usize, counted: u32) {
        self.log_counted(key, counted);
        // On a full disk, waiting would spend a block of the reserve on every few messages.
        if !self.store.log.is_short_of_space() {
            let new = self.flows[key].departures.range_mut(first_new..).filter(|it| it.id.is_persistent());
            new.for_each(|departure| departure.position = self.store.log.end());
        }
    }

    /// Assigns up to `most` messages. Logged ones gather in the scratch space, all with the count `counted`.
    fn assign_to(&mut self, key: BacklogKey, (taker, only_transient): (TakerKey, bool), most: u32, counted: &mut u32) {
        let Credit::Held { mut messages, mut bytes } = self.takers[taker].credit else { return };
        let (serial, mut assigned) = (self.takers[taker].serial, 0);
        while let Some((id, place, len, deliveries)) = self.store.assign_next(key, taker.0, only_transient) {
            if self.store.is_logged(key, id) {
                if *counted != deliveries {
                    self.log_counted(key, mem::replace(counted, deliveries));
                }
                self.scratch.ids.push(id);
            }
            let position = place.filter(|_| id.is_persistent()).map_or(0, |place| place.end());
            self.flows[key].departures.push_back(Departure { id, place, len, taker: (taker, serial), position });
            self.flows.start_departure(len);
            self.connections.budget.spend_on_matching(ASSIGN_COST);
            (assigned, messages, bytes) = (assigned + 1, messages - 1, bytes.saturating_sub(len as usize));
            if assigned == most || messages == 0 || bytes == 0 || self.is_busy() || !self.flows.may_depart(key) {
                break;
            }
        }
        let (holding, departures) = (self.takers[taker].holdings.entry(key).or_default(), &self.flows[key].departures);
        holding.count += assigned;
        holding.ids.extend(departures.range(departures.len() - assigned as usize..).map(|departure| departure.id));
        if holding.ids.len() > 64 + 4 * holding.count as usize {
            let out = &self.store.backlogs[key.index()].out;
            holding.prune(|id| out.get(id).is_some_and(|out| out.taker == taker.0));
        }
        self.takers[taker].credit = Credit::Held { messages, bytes };
        if messages == 0 || bytes == 0 {
            // Even if nothing more waits, so that the next message finds credit standing.
            self.ask(taker);
        }
    }

    /// Logs the count of the messages in the scratch space.
    pub(super) fn log_counted(&mut self, key: BacklogKey, deliveries: u32) {
        self.store.log_counted(self.store.backlogs[key.index()].durable(), deliveries, &self.scratch.ids);
        self.scratch.ids.clear();
    }

    pub(super) fn ask(&mut self, key: TakerKey) {
        let taker = &mut self.takers[key];
        let unused = match mem::replace(&mut taker.credit, Credit::Asked) {
            Credit::Asked => return,
            Credit::Held { messages, .. } => messages,
            _ => 0,
        };
        let (home, subscription) = (taker.home, taker.subscription);
        self.tell(home, Control::Loan(subscription, Loan::Ask { unused }));
    }

    fn depart(&mut self, key: BacklogKey) {
        let mut holders = mem::take(&mut self.scratch.holders);
        let mut has_departed = false;
        while let Some(&departure) = self.flows[key].departures.front().filter(|_| !self.is_busy()) {
            let Departure { id, taker, .. } = departure;
            let out = self.store.backlogs[key.index()].out.get(&id);
            let out = out.filter(|out| out.taker == taker.0.0 && out.departed.is_none());
            let Some((out, taker)) = out.zip(self.takers.active(taker)) else {
                self.flows[key].pop_departure();
                self.cancel(&departure);
                continue;
            };
            let (home, subscription) = (taker.home, taker.subscription);
            let receipt = Receipt { id, deliveries: out.deliveries };
            let is_committed = self.store.log.commit(departure.position);
            let Some(parcel) = is_committed.then(|| self.store.load(id, departure.place, &mut holders)).flatten()
            else {
                self.fetch_departures(key);
                break;
            };
            self.connections.budget.spend_on_input(parcel.size());
            let is_taken = if home == self.shard {
                let subscription_state = &mut self.subscriptions[subscription.index()];
                super::window::receive(subscription, subscription_state, home, receipt, &parcel, &mut self.connections)
            } else {
                self.outgoing.message(home, Hop::Backlog(subscription, receipt), &parcel);
                true
            };
            self.store.backlogs[key.index()].out.entry(id).and_modify(|out| out.departed = Some(self.now));
            self.flows[key].pop_departure();
            self.flows.end_departure(departure.len);
            has_departed = true;
            if !is_taken {
                self.hand_back(subscription, home, id);
            }
            self.after_message();
        }
        self.scratch.holders = holders;
        let flow = &mut self.flows[key];
        if has_departed && flow.timeouts_at.is_none() {
            flow.timeouts_at = flow.rules.ack_timeout.map(|timeout| self.now + timeout);
        }
    }

    /// Asks for the bodies of the departures, and for their counts to be committed, and waits for the disk.
    fn fetch_departures(&mut self, key: BacklogKey) {
        self.flows.stall(key);
        let departures = &self.flows[key].departures;
        let (Some(first), Some(last)) = (departures.front(), departures.back()) else { return };
        self.store.log.commit(last.position);
        self.store.fetch(first.id);
        let mut places = departures.iter().filter_map(|departure| departure.place);
        let is_here = |departure: &Departure| departure.place.is_none_or(|place| self.store.log.has(place));
        if is_here(first) && is_here(last)
            || !places.all(|place| self.store.log.read_ahead(place.position, place.size.into()))
        {
            return;
        }
        let next = self.store.backlogs[key.index()].next().and_then(|id| self.store.body(id)?.place());
        let bytes: u64 = departures.iter().filter_map(|it| it.place).map(|place| u64::from(place.size)).sum();
        if let Some((from, next)) = first.place.zip(next)
            && next.position.checked_sub(from.position).is_some_and(|span| span <= 2 * bytes + 8192)
        {
            self.store.log.stay_ahead(next.position, READ_AHEAD.min(4 * bytes));
        }
    }

    /// Gives back the credit of a departure that will not happen.
    fn cancel(&mut self, departure: &Departure) {
        self.flows.end_departure(departure.len);
        if let Some(taker) = self.takers.active(departure.taker) {
            self.tell(taker.home, Control::Loan(taker.subscription, Loan::Return(1)));
        }
    }
}
