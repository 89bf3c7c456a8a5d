//! An owner's part in a message that a backlog takes, or that must wait for the log.

use std::collections::hash_map::Entry;
use std::mem;

use super::Broker;
use super::flow::Flow;
use super::gate::{Decided, Gate, Step, Waiting};
use super::mesh::Control;
use super::placement::ShardId;
use super::ticket::{Ticket, addresses_of};
use crate::config::Overflow;
use crate::log::Room;
use crate::message::{ConnectionId, Parcel};
use crate::store::{Arrival, BacklogKey, Cause, Holder, Key, Outcome, Refusal};

/// All the messages for a shard's AMQP queues count as one family in the gate.
const QUEUES: u64 = 0;

/// Scratch space: the backlogs that take a message.
#[derive(Default)]
pub struct Targets {
    pub keys: Vec<BacklogKey>,
    pub holders: Vec<Holder>,
    pub is_persistent: bool,
    /// Why some AMQP queue does not take it, though others may.
    pub refusal: Option<Refusal>,
    /// Those that take it only as a dead letter.
    pub overflowing: Vec<BacklogKey>,
    /// The durables and feeds that have no room for a transient message, and why.
    missing: Vec<(BacklogKey, Refusal)>,
}

/// What is to become of a message.
struct Decision {
    outcome: Outcome,
    /// It may be answered once the log has committed this far.
    position: u64,
    /// Whether it goes on to the subscribers that are online. A queue message goes on only to tails.
    is_forwarded: bool,
    /// Whether it repeats the ID of a message that somebody has got, or that is kept.
    is_duplicate: bool,
}

impl Decision {
    fn answer(outcome: Outcome, position: u64) -> Option<Self> {
        Some(Self { outcome, position, is_forwarded: false, is_duplicate: false })
    }
}

impl Broker {
    /// Whether a message can skip all of this.
    #[inline(always)]
    pub(super) fn is_plain(&mut self, ticket: &Ticket, parcel: &Parcel<'_>) -> bool {
        let (address, choices) = (parcel.message.address(), parcel.message.choices());
        matches!(ticket, Ticket::Plain(_))
            && !(choices.is_persistent() || choices.is_queue())
            && (self.gate.is_empty() || !self.gate.holds_family(self.placement.family_hash(address)))
            && !self.audiences.has_durables_for(address)
    }

    #[inline]
    fn family_of(&self, ticket: &Ticket, parcel: &Parcel<'_>) -> u64 {
        if ticket.queues().is_empty() { self.placement.family_hash(parcel.message.address()) } else { QUEUES }
    }

    #[inline(never)]
    pub(super) fn take_in(&mut self, origin: ShardId, mut ticket: Ticket, parcel: &Parcel<'_>) {
        let family = self.family_of(&ticket, parcel);
        let may_pass = matches!(ticket, Ticket::Plain(_))
            && !parcel.message.choices().is_persistent()
            && !self.gate.holds_family(family);
        if (may_pass || self.gate.waiting.is_empty())
            && let Some(decision) = self.decide_or_park(origin, &mut ticket, parcel)
        {
            return self.carry_out(origin, family, ticket, parcel, decision);
        }
        self.gate.enter(Some(family), parcel.publisher);
        self.gate.waiting_bytes += Gate::OVERHEAD + parcel.size();
        self.gate.waiting.push_back(Waiting::Message(origin, ticket, parcel.hold()));
    }

    /// For a parked message, while nothing waits in the gate. Says whether there was room.
    pub(super) fn take_in_if_room(&mut self, origin: ShardId, ticket: &Ticket, parcel: &Parcel<'_>) -> bool {
        let decision = self.decide(ticket, parcel).filter(|decision| decision.outcome != Err(Refusal::DiskFull));
        decision.map(|it| self.carry_out(origin, self.family_of(ticket, parcel), ticket.clone(), parcel, it)).is_some()
    }

    #[inline]
    fn carry_out(&mut self, origin: ShardId, family: u64, ticket: Ticket, parcel: &Parcel<'_>, decision: Decision) {
        let Decision { outcome, position, is_forwarded, is_duplicate } = decision;
        // A queue keeps its own order, so only the answer to its message may have to wait.
        if position > 0 || ticket.queues().is_empty() && self.gate.holds_family(family) {
            self.gate.enter(Some(family), parcel.publisher);
            return self.hold_until_committed(origin, ticket, parcel, decision);
        }
        let is_unroutable = !is_duplicate && self.is_unroutable(&ticket, parcel, outcome, is_forwarded);
        if is_forwarded {
            self.pass_to_subscribers(origin, parcel, outcome != Ok(0));
        }
        let may_gather = ticket.is_patient();
        let addresses = outcome.is_err().then(|| addresses_of(parcel));
        self.answer(origin, parcel.publisher, ticket, (outcome, is_unroutable), addresses);
        if !may_gather {
            self.send_confirms();
        }
    }

    #[inline]
    fn pass_to_subscribers(&mut self, origin: ShardId, parcel: &Parcel<'_>, is_kept: bool) {
        if parcel.message.choices().is_queue() {
            self.copy_to_tails(parcel);
        } else {
            self.forward(origin, parcel, is_kept);
        }
    }

    /// Whether a publisher that has asked is to hear that nobody gets the message, and nothing keeps it.
    #[inline]
    fn is_unroutable(&mut self, ticket: &Ticket, parcel: &Parcel<'_>, outcome: Outcome, is_forwarded: bool) -> bool {
        let wants_to_know = matches!(ticket, Ticket::Confirm(..) | Ticket::Mandatory(..));
        if outcome != Ok(0) || !wants_to_know || parcel.message.choices().is_latest() {
            return false;
        }
        !(is_forwarded && self.has_receiver(parcel))
    }

    fn has_receiver(&mut self, parcel: &Parcel<'_>) -> bool {
        let matched = self.audiences.of(parcel.message.address());
        matched.has_groups() || matched.has_listener_for(parcel.publisher)
    }

    /// A message that is parked takes its ticket along, and leaves one that asks for nothing.
    #[inline]
    fn decide_or_park(&mut self, origin: ShardId, ticket: &mut Ticket, parcel: &Parcel<'_>) -> Option<Decision> {
        if !(ticket.is_patient() && self.has_parked()) {
            let decision = self.decide(ticket, parcel)?;
            if !(ticket.is_patient() && decision.outcome == Err(Refusal::DiskFull)) {
                return Some(decision);
            }
        }
        self.park(origin, mem::replace(ticket, Ticket::Plain(0)), parcel);
        Decision::answer(Ok(0), 0)
    }

    /// Answers `Settle` behind the connection's messages in the gate. `has_verdicts` makes it wait for the log too.
    pub(super) fn settle_in_order(&mut self, home: ShardId, id: ConnectionId, has_verdicts: bool) {
        if has_verdicts || self.gate.holds_publisher(id) {
            self.gate.enter(None, id);
            self.gate.waiting.push_back(Waiting::Settle(home, id));
            self.decide_waiting();
        } else {
            self.on_settle(home, id);
        }
    }

    /// Moves all on that the log now allows.
    pub(super) fn open_gate(&mut self) {
        if self.gate.is_empty() {
            return;
        }
        self.decide_waiting();
        if self.gate.is_backed_up() != self.backed_up.contains(self.shard) {
            let is_backed_up = self.gate.is_backed_up();
            self.placement.shards().for_each(|shard| self.tell(shard, Control::BackedUp(is_backed_up)));
        }
        while let Some(Decided { position, step, .. }) = self.gate.front() {
            let is_safe = match step {
                // Its source forgets it on the strength of this answer.
                Step::Message { ticket: Ticket::DeadLetter(_) | Ticket::Operator(_), .. } => {
                    self.store.log.sync(*position)
                }
                _ => self.store.log.commit(*position),
            };
            if !is_safe || self.is_busy() {
                self.has_more |= is_safe;
                break;
            }
            let Some(Decided { origin, publisher, step, .. }) = self.gate.leave() else { break };
            let Step::Message { ticket, outcome, mut is_unroutable, message } = step else {
                self.send_confirms();
                self.on_settle(origin, publisher);
                continue;
            };
            if let (Ok(backlogs), Some(message)) = (outcome, &message) {
                self.connections.budget.spend_on_input(message.as_bytes().len());
                // Its subscribers may have left while it waited for the disk.
                is_unroutable = self.is_unroutable(&ticket, &message.parcel(), outcome, true);
                self.pass_to_subscribers(origin, &message.parcel(), backlogs > 0);
                self.after_message();
            }
            self.answer(origin, publisher, ticket, (outcome, is_unroutable), message);
        }
        self.send_confirms();
        self.store.log.commit(self.gate.last_position());
        self.gate.tidy();
    }

    fn decide_waiting(&mut self) {
        while let Some(first) = self.gate.waiting.pop_front() {
            match first {
                Waiting::Settle(origin, publisher) if !self.store.log.owes() => {
                    self.gate.decide(Decided { position: self.store.log.end(), origin, publisher, step: Step::Settle });
                }
                Waiting::Settle(..) => return self.gate.waiting.push_front(first),
                Waiting::Message(origin, mut ticket, message) => {
                    let decision = self.decide_or_park(origin, &mut ticket, &message.parcel());
                    match decision {
                        Some(decision) => {
                            self.gate.waiting_bytes -= Gate::OVERHEAD + message.as_bytes().len();
                            self.hold_until_committed(origin, ticket, &message.parcel(), decision);
                        }
                        None => return self.gate.waiting.push_front(Waiting::Message(origin, ticket, message)),
                    }
                }
            }
        }
    }

    #[inline]
    fn hold_until_committed(&mut self, origin: ShardId, ticket: Ticket, parcel: &Parcel<'_>, decision: Decision) {
        let Decision { outcome, position, is_forwarded, is_duplicate } = decision;
        let message = match outcome {
            Ok(_) => (is_forwarded && self.is_awaited(parcel)).then(|| parcel.hold()),
            Err(_) => Some(addresses_of(parcel)),
        };
        let is_unroutable = !is_duplicate && self.is_unroutable(&ticket, parcel, outcome, is_forwarded);
        let step = Step::Message { ticket, outcome, is_unroutable, message };
        let position = position.max(self.gate.last_position());
        self.gate.decide(Decided { position, origin, publisher: parcel.publisher, step });
    }

    /// Whether forwarding a message would have any effect.
    fn is_awaited(&mut self, parcel: &Parcel<'_>) -> bool {
        let message = parcel.message;
        message.reply().is_some()
            || message.choices().is_latest()
            || self.audiences.of(parcel.message.address()).has_subscribers()
    }

    /// Puts a message in its address's backlogs, or in its queues. `None` if it must wait for the log.
    ///
    /// A persistent or queue message enters all of its address's backlogs or none. Any other enters those with room.
    fn decide(&mut self, ticket: &Ticket, parcel: &Parcel<'_>) -> Option<Decision> {
        let (message, claim) = (parcel.message, ticket.claim());
        let key = match ticket {
            Ticket::DeadLetter(burial) => burial.key,
            // A dead letter that is sent back is no repeat, though its ID is known.
            Ticket::Operator(_) => None,
            _ if message.choices().is_persistent() => {
                message.own_id().map(|id| Key::new(message.address().as_bytes(), id))
            }
            _ => None,
        };
        if let Some(Entry::Occupied(refusal)) = self.break_in_feed(ticket) {
            return Decision::answer(Err(*refusal.get()), 0);
        }
        if let Some(outcome) = self.store.recall(self.now, claim.as_ref(), key) {
            // The first of it may not be committed yet.
            let is_duplicate = self.store.recall(self.now, None, key).is_some();
            return Some(Decision { outcome, position: self.store.log.end(), is_forwarded: false, is_duplicate });
        }
        let mut targets = mem::take(&mut self.targets);
        let decision = self.find_targets(ticket, parcel, &mut targets).and_then(|()| {
            // A message that nobody gets must not use up its ID, or sending it again could never succeed.
            let key =
                key.filter(|_| !targets.keys.is_empty() || message.choices().is_latest() || self.has_receiver(parcel));
            let arrival = Arrival { parcel, is_persistent: targets.is_persistent, claim, key, holders: &[] };
            match self.store.room_for(self.now, &Arrival { holders: &targets.holders, ..arrival }) {
                Room::Ready => {}
                Room::Soon => return Ok(None),
                Room::None if may_be_missed(ticket, parcel) => self.leave_out_large_backlogs(parcel, &mut targets),
                Room::None => return Err(Refusal::DiskFull),
            }
            Ok(Some(self.keep(ticket, &Arrival { holders: &targets.holders, ..arrival }, &targets)))
        });
        self.targets = targets;
        decision.unwrap_or_else(|refusal| {
            if let Some(claim) = &claim {
                self.store.refuse(claim, refusal);
            }
            if let Some(entry) = self.break_in_feed(ticket) {
                entry.or_insert(refusal);
            }
            Decision::answer(Err(refusal), 0)
        })
    }

    fn find_targets(&mut self, ticket: &Ticket, parcel: &Parcel<'_>, targets: &mut Targets) -> Result<(), Refusal> {
        let (address, choices) = (parcel.message.address(), parcel.message.choices());
        let Targets { keys, holders, is_persistent, refusal, overflowing, missing } = targets;
        keys.clear();
        holders.clear();
        overflowing.clear();
        missing.clear();
        (*is_persistent, *refusal) = (choices.is_persistent(), None);
        if ticket.queues().first().is_some_and(|id| id.queue().is_some()) {
            self.find_queues(ticket, parcel, targets);
            return targets.refusal.filter(|_| targets.keys.is_empty()).map_or(Ok(()), Err);
        }
        if let &[durable] = ticket.queues() {
            keys.extend(self.store.durable(durable));
        } else if choices.is_queue() {
            keys.push(self.queue_for(address.as_bytes())?);
        } else {
            self.audiences.of(address).iter().for_each(|audience| keys.extend(&audience.durables));
            // A feed may match by several bindings.
            keys.sort_unstable();
            keys.dedup();
        }
        self.connections.budget.spend_on_matching(8 * keys.len());
        let (len, deadline) = (parcel.message.payload().len() as u64, choices.ttl().map(|ttl| self.now + ttl));
        for &key in keys.iter() {
            let (backlog, flow @ Flow { rules, burials_at, .. }) =
                (&self.store.backlogs[key.index()], &self.flows[key]);
            // While its dead letters are refused, pushing a message out frees nothing.
            let makes_room = rules.overflow == Some(Overflow::DropOldest) && burials_at.is_none();
            let is_full = !makes_room && !rules.allow(backlog.waiting + 1, backlog.waiting_bytes + len);
            let is_too_large = !rules.allow(0, len);
            if is_too_large || is_full || flow.amqp.as_ref().is_some_and(|feed| feed.is_clogged(backlog)) {
                let why = if is_too_large { Refusal::OverMaxBytes } else { Refusal::BacklogFull };
                if !may_be_missed(ticket, parcel) {
                    return Err(why);
                }
                missing.push((key, why));
                continue;
            }
            // In a feed nothing overtakes or expires: that is for its queue.
            let (priority, deadline) = if flow.is_feed() { (0, None) } else { (choices.priority().get(), deadline) };
            holders.push(Holder { durable: backlog.durable(), priority, deadline, deliveries: 0 });
        }
        if !missing.is_empty() {
            keys.retain(|key| missing.binary_search_by_key(key, |&(key, _)| key).is_err());
        }
        Ok(())
    }

    /// On a full disk, keeps only the targets that hold little. A forgotten durable then costs the others nothing.
    #[cold]
    fn leave_out_large_backlogs(&self, parcel: &Parcel<'_>, targets: &mut Targets) {
        for (key, holder) in mem::take(&mut targets.keys).into_iter().zip(mem::take(&mut targets.holders)) {
            if self.store.has_spare_memory_for(key, parcel.size(), self.flows[key].subscribers > 0) {
                targets.keys.push(key);
                targets.holders.push(holder);
            } else {
                targets.missing.push((key, Refusal::DiskFull));
            }
        }
    }

    fn keep(&mut self, ticket: &Ticket, arrival: &Arrival<'_>, targets: &Targets) -> Decision {
        let (id, is_for_address) = (self.store.keep(self.now, arrival), ticket.queues().is_empty());
        targets.missing.iter().for_each(|&(key, why)| self.count_missed(key, why));
        targets.overflowing.iter().for_each(|&key| self.store.condemn(key, id, Cause::Overflow));
        for &key in &targets.keys {
            self.flows.wake(key);
            self.flows[key].arrivals.count(self.now, 1);
            if is_for_address && self.flows[key].is_feed() {
                self.amqp.feeding.insert(key);
            }
            while is_for_address
                && let backlog = &self.store.backlogs[key.index()]
                && self.flows[key].rules.overflow == Some(Overflow::DropOldest)
                && !self.flows[key].rules.allow(backlog.waiting, backlog.waiting_bytes)
                && let Some(oldest) = backlog.oldest()
            {
                self.store.condemn(key, oldest, Cause::Overflow);
            }
        }
        let message = arrival.parcel.message;
        Decision {
            is_duplicate: false,
            outcome: targets.refusal.map_or(Ok(targets.keys.len() as u32), Err),
            position: if arrival.is_persistent { self.store.log.end() } else { 0 },
            is_forwarded: is_for_address
                && (!message.choices().is_queue() || self.audiences.has_tails_for(message.address())),
        }
    }
}

/// Whether a backlog without room goes without the message, rather than have it refused for all.
#[inline]
fn may_be_missed(ticket: &Ticket, parcel: &Parcel<'_>) -> bool {
    let choices = parcel.message.choices();
    ticket.queues().is_empty() && !choices.is_persistent() && !choices.is_queue()
}
