//! Messages that expire, time out, or will never be delivered.

use std::mem;
use std::time::Duration;

use tracing::warn;

use super::counters::Counter;
use super::mesh::Control;
use super::placement::ShardId;
use super::takers::TakerKey;
use super::ticket::{Burial, Ticket};
use super::window::Loan;
use super::{Broker, Origin};
use crate::access::User;
use crate::address::Subject;
use crate::message::Verdict;
use crate::message::{Choices, Draft, Headers, Message, Notes, Parcel};
use crate::store::{BacklogKey, Cause, DurableId, DurableName, Key, MessageId, Purpose, Refusal};
use crate::time::Time;

const PREFIX: &str = "Corecast-Dead-";
const SUBJECT: &str = crate::message::DEAD_SUBJECT_HEADER;
const DURABLE: &str = "Corecast-Dead-Durable";
const USER: &str = "Corecast-Dead-User";
const REASON: &str = "Corecast-Dead-Reason";
/// How long to wait after a dead letter is refused.
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// The most of a backlog's dead letters that are under way, and the most that one record removes.
const AT_ONCE: usize = 1024;
/// What condemning or removing a message costs, in steps of matching.
const COST: usize = 12;

/// Where a dead letter goes.
pub struct Recipients {
    /// Each is a shard, and an AMQP queue there unless the letter goes to its address.
    pub targets: Vec<(ShardId, Option<DurableId>)>,
    /// Some queue is left out, because the letter would go round for ever.
    pub has_cycle: bool,
}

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
            let Recipients { targets, has_cycle } = match (&flow.amqp, &flow.rules.dead_letter) {
                (Some(amqp), _) => {
                    let mut effort = 0;
                    let recipients = self.amqp.address_letter(
                        &self.placement,
                        amqp,
                        (parcel.message, cause, self.store.clock.wall_at(self.now)),
                        &mut bytes,
                        &mut effort,
                    );
                    self.connections.budget.spend_on_matching(effort);
                    recipients
                }
                (None, target) => {
                    let name = durable.and_then(|id| self.store.catalog.get(id)).map(|durable| &durable.name);
                    let target = Subject::trusted(target.as_deref().unwrap_or_default().as_bytes());
                    let goes_on = dead_letter(parcel.message, target, cause, name, &mut bytes);
                    let targets = Vec::from_iter(goes_on.then(|| (self.placement.owner(target.into()), None)));
                    Recipients { targets, has_cycle: !goes_on }
                }
            };
            if targets.is_empty() {
                self.report_drop(key, has_cycle);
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
                    Ticket::DeadLetter(Burial { backlog: key, id, len, key: unique, queue, feed, has_cycle }),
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

    /// Counts a dead letter that is dropped from a cycle, or else has no queue to go to. Logs a backlog's first of each.
    #[cold]
    fn report_drop(&mut self, key: BacklogKey, is_cycle: bool) {
        self.count(if is_cycle { Counter::Cycle } else { Counter::Unroutable }, 1);
        let flow = &mut self.flows[key];
        if mem::replace(if is_cycle { &mut flow.has_logged_cycle } else { &mut flow.has_logged_unroutable }, true) {
            return;
        }
        let source = match (&flow.amqp, &self.store.backlogs[key.index()].purpose) {
            (Some(amqp), _) => Origin::Amqp(amqp.queue.resource.clone()),
            (None, Purpose::Queue(subject)) => Origin::Subject(Subject::trusted(subject).as_str().into()),
            // A durable's letters always go on, since no letter enters a durable.
            (None, Purpose::Durable(_)) => return,
        };
        let why = match is_cycle {
            true => "they are in a cycle that no consumer's rejection breaks; send them to another queue",
            false => "its dead-letter exchange is missing, or routes them to no queue; declare it and bind a queue",
        };
        warn!("dropping dead letters of {source}: {why}");
    }

    fn fetch_condemned(&mut self, key: BacklogKey) {
        self.flows.stall(key);
        let ids: Vec<_> = self.store.backlogs[key.index()].condemned.iter().take(AT_ONCE).map(|(id, _)| id).collect();
        ids.into_iter().for_each(|id| self.store.fetch(id));
    }

    pub(super) fn on_buried(
        &mut self,
        Burial { backlog: key, id, len, has_cycle, .. }: Burial,
        refusal: Option<Refusal>,
    ) {
        self.flows.end_departure(len);
        let Some(backlog) = self.store.backlogs.get_mut(key.index()).filter(|it| it.burying.contains_key(&id)) else {
            return;
        };
        let amqp = self.flows[key].amqp.as_mut();
        let Some(is_stored) = amqp.map_or(Some(refusal.is_none()), |amqp| amqp.note_burial(id, refusal)) else {
            return;
        };
        if is_stored {
            // A letter that is refused is sent again, so only its last attempt counts.
            if has_cycle {
                self.report_drop(key, true);
            }
            self.remove_dead(key, &[id]);
        } else if let Some(cause) = backlog.burying.remove(&id) {
            backlog.condemned.insert(id, cause);
            self.flows[key].burials_at = Some(self.now + RETRY_AFTER);
            self.flows.wake(key);
        }
    }
}

/// A message's headers without those that a dead letter gains.
pub fn own_headers(message: Message<'_>) -> Headers {
    let mut headers = Headers::new();
    for (name, value) in message.headers().iter().filter(|(name, _)| !name.starts_with(PREFIX)) {
        // They were valid together, so each one fits.
        _ = headers.append(name, value);
    }
    headers
}

/// Replaces `out` with a queue message to `target`, so that it waits there, with headers and notes that say where it
/// came from and why. Says whether to send it, which it is unless that closes a cycle.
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
    let (address, mut headers) = (message.address().to_string(), own_headers(message));
    let durable = durable.map(|it| (&*it.user, &*it.name));
    let (user, name) = durable.unzip();
    let user = user.filter(|&user| user != User::GUEST);
    // Its own headers come first. If they leave no room, those from here are left out.
    for (name, value) in [(SUBJECT, Some(&*address)), (REASON, Some(reason)), (DURABLE, name), (USER, user)] {
        _ = value.map(|value| headers.append(name, value));
    }
    let mut notes = Notes { source: Some(&address), durable, ..Notes::default() };
    // Full queues could push the same letters into each other for ever, so none goes back to one that pushed it out.
    if cause == Cause::Overflow && durable.is_none() {
        notes.overflowed = Notes::of(message).overflowed;
        notes.overflowed.push(address.as_bytes());
    }
    let old = message.choices();
    let choices =
        Choices::default().with_queue(true).with_persistent(old.is_persistent()).with_priority(old.priority());
    out.clear();
    Draft { address: target.into(), choices, reply: message.reply(), headers: headers.as_ref(), payload: &[] }
        .encode(out);
    notes.finish(message.payload(), out);
    !notes.overflowed.contains(&target.as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn published(subject: &str, headers: &Headers) -> Vec<u8> {
        let draft = Draft { headers: headers.as_ref(), ..Draft::new(Subject::new(subject).unwrap(), b"job") };
        draft.encode(&mut Vec::new()).as_bytes().into()
    }

    /// Gives the letter that a queue sends on, unless it drops it.
    fn die(message: &[u8], cause: Cause, target: &str) -> Option<Vec<u8>> {
        let mut out = Vec::new();
        dead_letter(Message::trusted(message), Subject::new(target).unwrap(), cause, None, &mut out).then_some(out)
    }

    #[test]
    fn an_overflow_is_dropped_only_on_its_way_back_to_a_queue_that_pushed_it_out() {
        let in_b = die(&published("a", &Headers::new()), Cause::Overflow, "b").unwrap();
        let in_c = die(&in_b, Cause::Overflow, "c").unwrap();
        assert_eq!(["a", "b", "d"].map(|target| die(&in_c, Cause::Overflow, target).is_some()), [false, false, true]);

        let in_d = die(&in_c, Cause::Rejected, "d").unwrap();
        assert!(die(&in_d, Cause::Overflow, "a").is_some(), "a receiver has had its say");
        let republished = published("b", &Message::trusted(&in_b).headers().into());
        assert!(die(&republished, Cause::Overflow, "a").is_some());
    }

    #[test]
    fn headers_that_leave_no_room_do_not_change_where_a_letter_goes_back_to() {
        let (durable, mut headers, mut letter) = (DurableName::new("ann", "billing"), Headers::new(), Vec::new());
        headers.append("Padding", vec![b'x'; Headers::MAX_BYTES - 40]).unwrap();
        let (message, target) = (published("a", &headers), Subject::new("dead").unwrap());
        assert!(dead_letter(Message::trusted(&message), target, Cause::Overflow, Some(&durable), &mut letter));
        let letter = Message::trusted(&letter);
        assert_eq!([SUBJECT, DURABLE].map(|name| letter.headers().get(name).is_some()), [true, false]);
        assert_eq!(Origin::of(letter, None, &mut Vec::new()), Some(Origin::Durable(durable)));
    }
}
