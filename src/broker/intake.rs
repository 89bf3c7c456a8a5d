//! An owner's part in a message that a backlog takes, or that must wait for the log.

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

/// Scratch space: the backlogs that take a message.
#[derive(Default)]
pub struct Targets {
    keys: Vec<BacklogKey>,
    holders: Vec<Holder>,
}

/// What is to become of a message.
struct Decision {
    outcome: Outcome,
    /// It may be answered once the log has committed this far.
    position: u64,
    /// Whether it goes on to the subscribers that are online.
    is_forwarded: bool,
}

impl Decision {
    fn answer(outcome: Outcome, position: u64) -> Option<Self> {
        Some(Self { outcome, position, is_forwarded: false })
    }
}

impl Broker {
    /// Whether a message can skip all of this.
    #[inline]
    pub(super) fn is_plain(&mut self, ticket: &Ticket, parcel: &Parcel<'_>) -> bool {
        let (address, choices) = (parcel.message.address(), parcel.message.choices());
        matches!(ticket, Ticket::Plain(_))
            && !(choices.is_persistent() || choices.is_queue())
            && (self.gate.is_empty() || !self.gate.holds_family(self.placement.family_hash(address)))
            && !self.audiences.has_durables_for(address)
    }

    pub(super) fn take_in(&mut self, origin: ShardId, ticket: Ticket, parcel: &Parcel<'_>) {
        let family = self.placement.family_hash(parcel.message.address());
        let is_behind = self.gate.holds_family(family);
        let may_pass = !is_behind && matches!(ticket, Ticket::Plain(_)) && !parcel.message.choices().is_persistent();
        let decision = if may_pass || self.gate.waiting.is_empty() { self.decide(&ticket, parcel) } else { None };
        match decision {
            Some(Decision { outcome, position: 0, is_forwarded }) if !is_behind => {
                if is_forwarded {
                    self.forward(origin, parcel, outcome != Ok(0));
                }
                self.answer(origin, parcel.publisher, ticket, outcome, outcome.is_err().then(|| addresses_of(parcel)));
                self.send_confirms();
            }
            Some(decision) => {
                self.gate.enter(Some(family), parcel.publisher);
                self.hold_until_committed(origin, ticket, parcel, decision);
            }
            None => {
                self.gate.enter(Some(family), parcel.publisher);
                self.gate.waiting_bytes += Gate::OVERHEAD + parcel.size();
                self.gate.waiting.push_back(Waiting::Message(origin, ticket, parcel.hold()));
            }
        }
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
                Step::Message { ticket: Ticket::DeadLetter(_), .. } => self.store.log.sync(*position),
                _ => self.store.log.commit(*position),
            };
            if !is_safe || self.is_busy() {
                self.has_more |= is_safe;
                break;
            }
            let Some(Decided { origin, publisher, step, .. }) = self.gate.leave() else { break };
            let Step::Message { ticket, outcome, message } = step else {
                self.send_confirms();
                self.on_settle(origin, publisher);
                continue;
            };
            if let (Ok(backlogs), Some(message)) = (outcome, &message) {
                self.connections.budget.spend_on_input(message.as_bytes().len());
                self.forward(origin, &message.parcel(), backlogs > 0);
                self.after_message();
            }
            self.answer(origin, publisher, ticket, outcome, message);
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
                Waiting::Message(origin, ticket, message) => {
                    let decision = self.decide(&ticket, &message.parcel());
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
        let Decision { outcome, position, is_forwarded } = decision;
        let message = match outcome {
            Ok(_) => (is_forwarded && self.is_awaited(parcel)).then(|| parcel.hold()),
            Err(_) => Some(addresses_of(parcel)),
        };
        let (position, step) = (position.max(self.gate.last_position()), Step::Message { ticket, outcome, message });
        self.gate.decide(Decided { position, origin, publisher: parcel.publisher, step });
    }

    /// Whether forwarding a message would have any effect.
    fn is_awaited(&mut self, parcel: &Parcel<'_>) -> bool {
        let message = parcel.message;
        message.reply().is_some()
            || message.choices().is_latest()
            || self.audiences.of(parcel.message.address()).has_subscribers()
    }

    /// Puts a message in all its backlogs, or in none. `None` if that must wait for the log.
    fn decide(&mut self, ticket: &Ticket, parcel: &Parcel<'_>) -> Option<Decision> {
        let (message, claim) = (parcel.message, ticket.claim());
        let key = match ticket {
            Ticket::DeadLetter(burial) => Some(burial.key),
            _ => message.own_id().map(|id| Key::new(message.address().as_bytes(), id)),
        };
        let key = key.filter(|_| message.choices().is_persistent());
        if let Some(outcome) = self.store.recall(self.now, claim.as_ref(), key) {
            // The first of it may not be committed yet.
            return Decision::answer(outcome, self.store.log.end());
        }
        let mut targets = mem::take(&mut self.targets);
        let decision = self.find_targets(parcel, &mut targets).and_then(|()| {
            let arrival = Arrival { parcel, claim, key, holders: &targets.holders };
            match self.store.room_for(self.now, &arrival) {
                Room::Ready => Ok(Some(self.keep(&arrival, &targets.keys))),
                Room::Soon => Ok(None),
                Room::None => Err(Refusal::DiskFull),
            }
        });
        self.targets = targets;
        decision.unwrap_or_else(|refusal| {
            if let Some(claim) = &claim {
                self.store.refuse(claim, refusal);
            }
            Decision::answer(Err(refusal), 0)
        })
    }

    fn find_targets(&mut self, parcel: &Parcel<'_>, Targets { keys, holders }: &mut Targets) -> Result<(), Refusal> {
        let (address, choices) = (parcel.message.address(), parcel.message.choices());
        keys.clear();
        holders.clear();
        if choices.is_queue() {
            keys.push(self.queue_for(address.as_bytes())?);
        } else {
            self.audiences.of(address).iter().for_each(|audience| keys.extend(&audience.durables));
        }
        self.connections.budget.spend_on_matching(8 * keys.len());
        let (len, deadline) = (parcel.message.payload().len() as u64, choices.ttl().map(|ttl| self.now + ttl));
        for &key in keys.iter() {
            let (backlog, Flow { rules, burials_at, .. }) = (&self.store.backlogs[key.index()], &self.flows[key]);
            // While its dead letters are refused, pushing a message out frees nothing.
            let makes_room =
                rules.overflow == Some(Overflow::DropOldest) && rules.allow(1, len) && burials_at.is_none();
            if !makes_room && !rules.allow(backlog.waiting + 1, backlog.waiting_bytes + len) {
                return Err(Refusal::BacklogFull);
            }
            holders.push(Holder {
                durable: backlog.durable(),
                priority: choices.priority().get(),
                deadline,
                deliveries: 0,
            });
        }
        Ok(())
    }

    fn keep(&mut self, arrival: &Arrival<'_>, keys: &[BacklogKey]) -> Decision {
        self.store.keep(self.now, arrival);
        for &key in keys {
            self.flows.wake(key);
            while let backlog = &self.store.backlogs[key.index()]
                && self.flows[key].rules.overflow == Some(Overflow::DropOldest)
                && !self.flows[key].rules.allow(backlog.waiting, backlog.waiting_bytes)
                && let Some(oldest) = backlog.oldest()
            {
                self.store.condemn(key, oldest, Cause::Overflow);
            }
        }
        let choices = arrival.parcel.message.choices();
        let position = if choices.is_persistent() { self.store.log.end() } else { 0 };
        Decision { outcome: Ok(keys.len() as u32), position, is_forwarded: !choices.is_queue() }
    }
}
