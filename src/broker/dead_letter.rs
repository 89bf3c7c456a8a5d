//! Messages that expire, time out, or will never be delivered.

use std::mem;
use std::time::Duration;

use super::Broker;
use super::counters::Counter;
use super::mesh::Control;
use super::placement::ShardId;
use super::takers::TakerKey;
use super::ticket::{Burial, Ticket};
use super::window::Loan;
use crate::access::User;
use crate::address::Subject;
use crate::message::Verdict;
use crate::message::{Choices, Draft, Headers, Message, Parcel};
use crate::store::{BacklogKey, Cause, DurableId, DurableName, Key, MessageId, Refusal};
use crate::time::Time;

pub const PREFIX: &str = "Corecast-Dead-";
pub const SUBJECT: &str = crate::message::DEAD_SUBJECT_HEADER;
pub const DURABLE: &str = "Corecast-Dead-Durable";
pub const USER: &str = "Corecast-Dead-User";
const REASON: &str = "Corecast-Dead-Reason";
/// How long to wait after a dead letter is refused.
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// The most of a backlog's dead letters that are under way, and the most that one record removes.
const AT_ONCE: usize = 1024;
/// What condemning or removing a message costs, in steps of matching.
const COST: usize = 12;

impl Broker {
    /// Condemns the waiting messages whose TTL ends by `now`, and takes back those whose receivers have taken too long.
    ///
    /// Says whether it got through them all, so that no expired message is next in line.
    pub(super) fn expire(&mut self, key: BacklogKey, now: Time) -> bool {
        while let Some(id) = self.store.backlogs[key.index()].next_expired(now) {
            self.store.condemn(key, id, Cause::Expired);
            self.connections.budget.spend_on_matching(COST);
            if self.is_busy() {
                return false;
            }
        }
        let flow = &mut self.flows[key];
        if let (Some(_), Some(timeout)) = (flow.timeouts_at.take_if(|at| *at <= self.now), flow.rules.ack_timeout) {
            let out = &self.store.backlogs[key.index()].out;
            let deadlines = || out.iter().filter_map(|(&id, out)| Some((out.departed? + timeout, id, out.taker)));
            let next = deadlines().map(|(at, ..)| at).filter(|&at| at > self.now).min();
            // Each look goes through all that is out, so a timeout may be an eighth late.
            flow.timeouts_at = next.map(|at| at.max(self.now + timeout / 8));
            let mut late: Vec<_> =
                deadlines().filter(|&(at, ..)| at <= self.now).map(|(_, id, taker)| (id, taker)).collect();
            late.sort_unstable();
            for &(id, taker) in &late {
                let taker = &self.takers[TakerKey(taker)];
                self.tell(taker.home, Control::Loan(taker.subscription, Loan::Revoke(id)));
            }
            self.take_back(key, &Vec::from_iter(late.into_iter().map(|(id, _)| id)), Verdict::Retry);
        }
        true
    }

    /// Sends the condemned on to where the backlog's dead letters go, or without such a place removes them.
    pub(super) fn bury(&mut self, key: BacklogKey) {
        // Starting again before all the answers are in would change the order.
        let (is_answered, now) = (self.store.backlogs[key.index()].burying.is_empty(), self.now);
        if self.flows[key].burials_at.is_some_and(|at| at <= now) {
            self.flows[key].burials_at = (!is_answered).then(|| now + RETRY_AFTER);
        }
        let condemned = &self.store.backlogs[key.index()].condemned;
        if condemned.is_empty() || self.flows[key].burials_at.is_some() {
            return;
        }
        let flow = &self.flows[key];
        let has_exchange =
            flow.amqp.as_ref().is_some_and(|it| it.is_feed || it.settings.dead_letter_exchange.is_some());
        if flow.rules.dead_letter.is_none() && !has_exchange {
            let ids: Vec<_> = condemned.iter().take(AT_ONCE).map(|(id, _)| id).collect();
            self.connections.budget.spend_on_matching(COST * ids.len());
            return self.remove_dead(key, &ids);
        }
        let (mut holders, mut bytes) = (mem::take(&mut self.scratch.holders), Vec::new());
        while let backlog = &self.store.backlogs[key.index()]
            && let Some((id, &cause)) = backlog.condemned.first()
            && backlog.burying.len() < AT_ONCE
            && !self.is_busy()
            && self.flows.may_depart(key)
        {
            let durable = backlog.durable();
            // A dead letter must not outlive a crash that its message would not have.
            let end = self.store.body(id).and_then(|body| body.place()).map_or(0, |place| place.end());
            let is_committed = !id.is_persistent() || self.store.log.commit(end);
            let Some(parcel) = is_committed.then(|| self.store.load(id, None, &mut holders)).flatten() else {
                self.fetch_condemned(key);
                break;
            };
            self.connections.budget.spend_on_input(parcel.size());
            let (publisher, flow) = (parcel.publisher, &self.flows[key]);
            let targets: Vec<(ShardId, Option<DurableId>)> = match (&flow.amqp, &flow.rules.dead_letter) {
                (Some(amqp), _) => {
                    let mut effort = 0;
                    let queues = self.amqp.address_letter(
                        &self.placement,
                        amqp,
                        (parcel.message, cause, self.now),
                        &mut bytes,
                        &mut effort,
                    );
                    self.connections.budget.spend_on_matching(effort);
                    queues.into_iter().map(|(owner, queue)| (owner, Some(queue))).collect()
                }
                (None, target) => {
                    let name = durable.and_then(|id| self.store.catalog.get(id)).map(|durable| &durable.name);
                    let target = Subject::trusted(target.as_deref().unwrap_or_default().as_bytes());
                    let goes_on = dead_letter(parcel.message, target, cause, name, &mut bytes);
                    goes_on.then(|| (self.placement.owner(target.into()), None)).into_iter().collect()
                }
            };
            if targets.is_empty() {
                self.remove_dead(key, &[id]);
                continue;
            }
            let backlog = &mut self.store.backlogs[key.index()];
            let feed = self.flows[key].is_feed().then_some((self.shard, !backlog.burying.is_empty()));
            backlog.condemned.remove(id);
            backlog.burying.insert(id, cause);
            let is_shared = targets.len() > 1;
            if let Some(amqp) = self.flows[key].amqp.as_mut().filter(|_| is_shared) {
                amqp.graves.insert(id, (targets.len(), false));
            }
            let letter = Parcel::new(publisher, Message::trusted(&bytes));
            let len = letter.message.payload().len() as u32;
            for (owner, queue) in targets {
                // It is sent again after a crash, or to all its queues after one has refused it.
                let scope = [durable, queue].map(|id| id.map_or(0, |id| id.0).to_le_bytes());
                let unique =
                    (id.is_persistent() || is_shared).then(|| Key::new(scope.as_flattened(), &id.0.to_le_bytes()));
                self.flows.start_departure(len);
                self.send_to(
                    owner,
                    Ticket::DeadLetter(Burial { backlog: key, id, len, key: unique, queue, feed }),
                    &letter,
                );
            }
            if self.flows[key].burials_at.is_some() {
                break;
            }
        }
        self.scratch.holders = holders;
    }

    fn remove_dead(&mut self, key: BacklogKey, ids: &[MessageId]) {
        let causes = ids.iter().filter_map(|&id| self.store.backlogs[key.index()].cause(id));
        causes.filter_map(Counter::of_death).for_each(|counter| self.count(counter, 1));
        self.remove_messages(key, ids);
    }

    fn fetch_condemned(&mut self, key: BacklogKey) {
        self.flows.stall(key);
        let ids: Vec<_> = self.store.backlogs[key.index()].condemned.iter().take(AT_ONCE).map(|(id, _)| id).collect();
        ids.into_iter().for_each(|id| self.store.fetch(id));
    }

    pub(super) fn on_buried(&mut self, Burial { backlog: key, id, len, .. }: Burial, refusal: Option<Refusal>) {
        self.flows.end_departure(len);
        let Some(backlog) = self.store.backlogs.get_mut(key.index()).filter(|it| it.burying.contains_key(&id)) else {
            return;
        };
        let amqp = self.flows[key].amqp.as_mut();
        let Some(is_stored) = amqp.map_or(Some(refusal.is_none()), |amqp| amqp.note_burial(id, refusal)) else {
            return;
        };
        if is_stored {
            self.remove_dead(key, &[id]);
        } else if let Some(cause) = backlog.burying.remove(&id) {
            backlog.condemned.insert(id, cause);
            self.flows[key].burials_at = Some(self.now + RETRY_AFTER);
            self.flows.wake(key);
        }
    }
}

/// Replaces `out` with a queue message to `target`, so that it waits there, with headers that say where it came from
/// and why. Says whether to send it.
fn dead_letter(
    message: Message<'_>,
    target: Subject<'_>,
    cause: Cause,
    durable: Option<&DurableName>,
    out: &mut Vec<u8>,
) -> bool {
    let reason = match cause {
        Cause::Expired => "expired",
        Cause::MaxDeliveries => "max-deliveries",
        Cause::Rejected => "rejected",
        Cause::Overflow | Cause::Fed => "overflow",
    };
    let (address, mut headers) = (message.address().to_string(), Headers::new());
    // Its own headers come first. If they leave no room, those from here are left out.
    for (name, value) in message.headers().iter().filter(|(name, _)| !name.starts_with(PREFIX)) {
        _ = headers.append(name, value);
    }
    let (user, durable) = durable.map(|it| (&*it.user, &*it.name)).unzip();
    let user = user.filter(|&user| user != User::GUEST);
    for (name, value) in [(SUBJECT, Some(&*address)), (REASON, Some(reason)), (DURABLE, durable), (USER, user)] {
        _ = value.map(|value| headers.append(name, value));
    }
    let old = message.choices();
    let choices =
        Choices::default().with_queue(true).with_persistent(old.is_persistent()).with_priority(old.priority());
    out.clear();
    let letter = Draft { address: target.into(), choices, headers: headers.as_ref(), ..message.draft() }.encode(out);
    // Two full backlogs could push the same letters into each other for ever, so each goes round only once.
    let [was, is] = [message, letter].map(|message| message.headers().get(REASON) == Some(b"overflow"));
    cause != Cause::Overflow || is && !was
}
