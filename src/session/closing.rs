//! Ends connections, and stops the shard. A connection first drains its outbox, then lingers, and is then aborted.

use std::fmt::Display;
use std::mem;
use std::time::{Duration, Instant};

use tracing::{info, warn};

use super::departures::Departure;
use super::sessions::{Action, LINGER, Phase, Session, Sessions, Stage};
use crate::connections::{Eviction, Slot};
use crate::context::Counter;
use crate::protocol::{Call, Close, Input};
use crate::wire::native::CloseReason;

/// How long the clients of a node that no longer serves have to take the news.
const LEAVING_TIME: Duration = Duration::from_millis(50);

const REVOKED: &str = "this login is no longer valid; log in again, as a user who has the right to";
const PARTITION_LOST: &str = "a partition that this connection uses has lost its leader or cannot be reached; reconnect, \
                              and send again what was not confirmed";
const NO_LEASE: &str = "this node has lost touch with most of the cluster; connect to another node";
const OUTBOX_FULL: &str = "a message that may not be shed found the outbox full; read faster, use a durable \
                           subscription, or raise limits.outbox";
const MEMORY_SHORT: &str =
    "memory is short, and this connection holds the most; read and write faster, or raise limits.memory";

impl Sessions {
    /// Ends a connection that the client has closed, or that is broken. The client still gets the answers that it is
    /// due.
    pub fn hang_up(&mut self, now: Instant, slot: Slot, why: impl Display) {
        self.session(slot).waiting = false;
        if let Stage::Lingering { .. } | Stage::Aborted = self.session(slot).stage {
            return self.abort(slot);
        }
        self.log_departure(slot, why);
        self.drain(now, slot, true);
    }

    pub(super) fn log_departure(&mut self, slot: Slot, why: impl Display) {
        if self.session(slot).stage == Stage::Open {
            info!(id = %self.broker.connections()[slot].id, reason = %why, "disconnected{}", self.outbox(slot).losses());
            self.note_departure(slot, None, why);
        }
    }

    fn note_departure(&mut self, slot: Slot, reason: Option<CloseReason>, text: impl Display) {
        let (name, origin, text) = (self.name_of(slot), self.session(slot).origin, text.to_string());
        let (table, at, missed) = (self.broker.connections(), self.broker.now(), self.outbox(slot).losses().missed());
        let (id, user) = (table[slot].id, table[slot].login.user.name.clone());
        self.departures.note(Departure { id, name, user, origin, at, reason, text, missed });
    }

    /// Stops acting on input. The connections are closed once the messages between shards have arrived.
    pub fn stop(&mut self, now: Instant) {
        self.phase = Phase::Stopping(now + self.broker.limits().drain_timeout);
        self.broker.stop();
    }

    /// Closes every connection at once, because this node of a cluster has lost its lease.
    ///
    /// The broker lives on, and lets clients in again once its view of the cluster says that it is open.
    pub fn turn_clients_out(&mut self, now: Instant) {
        self.broker.cluster.iter_mut().for_each(|cluster| cluster.is_open = false);
        self.close_all(now, now + LEAVING_TIME, &Close::new(CloseReason::UNAVAILABLE, NO_LEASE));
    }

    pub(super) fn advance_stop(&mut self, now: Instant) {
        if let Phase::Stopping(deadline) = self.phase
            && (self.broker.is_drained() || deadline <= now)
        {
            self.phase = Phase::Closing;
            self.leave_at = self.broker.is_home().then(|| now + self.broker.limits().drain_timeout);
            self.close_all(now, deadline, &Close::new(CloseReason::SHUTDOWN, "the broker is stopping; reconnect"));
        }
    }

    pub(super) fn finish_stop(&mut self, now: Instant) {
        self.leave_at.take_if(|at| *at <= now || !self.broker.has_subscriptions());
        let may_finish = self.phase == Phase::Closing && self.is_empty() && self.leave_at.is_none();
        if may_finish && (self.broker.is_home() || self.broker.close()) {
            self.phase = Phase::Stopped;
        }
    }

    /// Gives a lingering connection more time if its socket still has bytes on their way, and otherwise ends it.
    pub(super) fn linger(&mut self, now: Instant, slot: Slot, is_unacknowledged: bool) {
        match self.session(slot).stage {
            Stage::Lingering { limit } if is_unacknowledged => self.set_deadline(slot, limit.min(now + LINGER)),
            _ => self.give_up(slot),
        }
    }

    /// Closes each connection once it has been sent what is pending, or at `deadline`.
    fn close_all(&mut self, now: Instant, deadline: Instant, close: &Close) {
        for slot in Vec::from_iter(self.deadlines.keys()) {
            self.close(now, slot, close);
            if let Stage::Lingering { limit } = &mut self.session(slot).stage {
                *limit = deadline.min(*limit);
            }
            if self.session(slot).stage != Stage::Aborted && deadline < self.session(slot).deadline {
                self.set_deadline(slot, deadline);
            }
        }
    }

    pub(super) fn evict(&mut self, now: Instant, slot: Slot, why: Eviction) {
        let (reason, text) = match why {
            Eviction::Revoked => (CloseReason::LOGIN_REFUSED, REVOKED),
            Eviction::Operator => (CloseReason::KICKED, "an operator has closed the connection"),
            Eviction::Unavailable => (CloseReason::UNAVAILABLE, PARTITION_LOST),
            Eviction::Outbox => (CloseReason::SLOW_CONSUMER, OUTBOX_FULL),
            Eviction::Budget => (CloseReason::SLOW_CONSUMER, MEMORY_SHORT),
        };
        self.close(now, slot, &Close::new(reason, text));
        if why == Eviction::Budget && self.outbox(slot).sending_bytes() > 0 {
            self.abort(slot);
        }
    }

    pub(super) fn close(&mut self, now: Instant, slot: Slot, close: &Close) {
        let (session, Call { mut broker, .. }) = self.call(slot);
        if !matches!(session.stage, Stage::Handshake | Stage::Open) {
            return;
        }
        if let client @ Some(_) = session.conversation.client_id()
            && matches!(close.reason, CloseReason::SLOW_CONSUMER | CloseReason::HEARTBEAT_TIMEOUT)
        {
            broker.discard_outbox(client);
        }
        if !matches!(close.reason, CloseReason::SHUTDOWN | CloseReason::UNAVAILABLE) {
            let (id, losses) = (broker.connection_id(), broker.connections().outbox(slot).losses());
            warn!(%id, from = %session.origin.address, reason = %close.reason, "closing: {}{losses}", close.text);
            broker.count(Counter::ConnectionsEvicted, 1);
        }
        broker.reply(|out| session.conversation.farewell(close, out));
        session.awaits_answer = session.conversation.answer_to_farewell().is_some();
        if mem::take(&mut session.waiting) {
            self.actions.push_back((slot, Action::Read));
        }
        self.note_departure(slot, Some(close.reason), &close.text);
        self.drain(now, slot, false);
    }

    pub(super) fn drain(&mut self, now: Instant, slot: Slot, hung_up: bool) {
        self.handle(slot).hold_input(0);
        let session = self.session(slot);
        session.input = Input::default();
        if !matches!(mem::replace(&mut session.stage, Stage::Draining { hung_up }), Stage::Draining { .. }) {
            self.handle(slot).close();
            self.set_deadline(slot, now + self.broker.limits().drain_timeout);
        }
        self.finish_if_drained(now, slot);
    }

    pub(super) fn finish_if_drained(&mut self, now: Instant, slot: Slot) {
        let Session { stage: Stage::Draining { hung_up }, deadline, .. } = *self.session(slot) else { return };
        if !self.outbox(slot).is_idle() {
            return;
        }
        if hung_up {
            return self.abort(slot);
        }
        self.session(slot).stage = Stage::Lingering { limit: deadline };
        self.set_deadline(slot, deadline.min(now + LINGER));
        if !self.session(slot).awaits_answer {
            self.actions.push_back((slot, Action::Finish));
        }
    }

    /// Ends a connection whose time is up. If the broker was closing it, what is still unsent is counted as discarded.
    pub(super) fn give_up(&mut self, slot: Slot) {
        if self.session(slot).stage == (Stage::Draining { hung_up: false }) {
            let (client, before) = (self.session(slot).conversation.client_id(), self.outbox(slot).losses().shed);
            self.handle(slot).discard_outbox(client);
            if let count @ 1.. = self.outbox(slot).losses().shed - before {
                let id = self.broker.connections()[slot].id;
                warn!(%id, "closed with {count} message(s) unsent; read faster, or raise limits.drain_timeout");
            }
        }
        self.abort(slot);
    }

    pub(super) fn stop_awaiting_answer(&mut self, slot: Slot) {
        let session = self.session(slot);
        if mem::take(&mut session.awaits_answer) && matches!(session.stage, Stage::Lingering { .. }) {
            self.actions.push_back((slot, Action::Finish));
        }
    }

    pub(super) fn abort(&mut self, slot: Slot) {
        let session = self.session(slot);
        let deadline = session.deadline;
        if mem::replace(&mut session.stage, Stage::Aborted) != Stage::Aborted {
            self.deadlines.reset(slot, Some(deadline), None);
            self.actions.push_back((slot, Action::Abort));
        }
    }
}
