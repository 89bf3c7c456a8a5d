//! Owns a shard's sessions: it opens them, passes their input to their protocols, and keeps their deadlines. Ending
//! them is left to `closing`.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tracing::info;

use super::departures::{Departure, Departures};
use super::origin::Origin;
use crate::broker::{Admin, AsHome, Broker, Handle, Setup};
use crate::connections::{Eviction, Outbox, Output, Slot};
use crate::context::Deadlines;
use crate::partition::store::Store;
use crate::placement::ShardId;
use crate::protocol::{Call, Close, Conversation, Endpoints, Input, Peer, Protocol, Protocols, Scratch, Stop};
use crate::time::{Clock, Reading};
use crate::transport::Carrier;
use crate::transport::tls::Tls;
use crate::wire::native::CloseReason;

/// How long to go on reading after the last write. Closing with input unread resets the connection, which can
/// destroy the error that was just sent.
pub(super) const LINGER: Duration = Duration::from_secs(1);
const PROBE_EVERY: Duration = Duration::from_millis(500);

/// How far a shard is with stopping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Serving,
    /// It waits, until a deadline, for the last messages from the other shards.
    Stopping(Instant),
    /// It waits for the connections to close, and then for the log. A cluster's home waits for its subscriptions instead.
    Closing,

    Stopped,
}

/// Something for the owner of the sockets to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Read from the socket once, and call [`Sessions::receive`] or [`Sessions::hang_up`].
    Read,
    /// Call [`Sessions::receive`] with no bytes, after the other connections have had their turn.
    Resume,
    /// The socket is not being read. Look whether the client has gone, and if so call [`Sessions::hang_up`].
    Probe,
    /// Close the sending side.
    Finish,
    /// The connection's last action. Close the socket, and call [`Sessions::release`] once nothing is under way on it.
    Abort,
}

pub struct Sessions {
    pub broker: Broker,
    /// The TLS settings that new connections are offered.
    pub tls: Option<Tls>,
    pub(super) protocols: Protocols,
    pub(super) sessions: Vec<Option<Session>>,
    pub(super) deadlines: Deadlines<Instant, Slot>,
    pub(super) actions: VecDeque<(Slot, Action)>,
    /// The sessions that the broker has woken although no input of theirs was waiting for it.
    unattended: Vec<Slot>,
    pub(super) scratch: Scratch,
    pub(super) departures: Departures,
    pub phase: Phase,
    clock: Clock,

    /// While publishers are blocked, this is when next to look for those that have gone.
    probe_at: Option<Instant>,
    /// A cluster's home that is closing waits until then for the owners to end its subscriptions.
    pub(super) leave_at: Option<Instant>,
}

pub(super) struct Session {
    pub conversation: Box<dyn Conversation>,
    pub origin: Origin,
    pub input: Input,
    pub stage: Stage,
    pub deadline: Instant,
    /// The broker told it to wait, so nothing reads its socket.
    pub waiting: bool,
    /// How many heartbeat intervals have begun since the client last sent anything.
    pub silences: u32,
    /// The sending side stays open until the client has answered the closing frame, or has had time to.
    pub awaits_answer: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Handshake,
    Open,
    /// Input is ignored, and what is in the outbox is being sent.
    Draining {
        hung_up: bool,
    },
    /// The kernel has all the output, and has until `limit` to deliver it.
    Lingering {
        limit: Instant,
    },
    Aborted,
}

impl Sessions {
    /// `store` is what the shard has recovered.
    pub fn new(shard: ShardId, setup: Setup, store: Store, clock: Clock, now: Instant) -> Self {
        let (protocols, tls, sessions, deadlines, actions, scratch, departures, probe_at) = Default::default();
        let broker = Broker::new(shard, setup, store, Protocols::for_queues(&protocols), clock.time(now));
        let phase = Phase::Serving;
        Self {
            broker,
            tls,
            protocols,
            sessions,
            deadlines,
            actions,
            unattended: Vec::new(),
            scratch,
            departures,
            phase,
            clock,

            probe_at,
            leave_at: None,
        }
    }

    /// Says how many shards take turns on this one's core.
    pub fn share_core(&mut self, shards: usize) {
        self.broker.share_core(shards);
    }

    pub fn clock(&self) -> Clock {
        self.clock
    }

    /// Moves the clock of a cluster's home. While the home has clients, the clock may only go forwards.
    pub fn set_clock(&mut self, clock: Clock, now: Instant) {
        let goes_back = clock.time(now) < self.broker.now();
        self.clock = clock;
        self.set_time(now);
        if goes_back {
            AsHome(&mut self.broker).restart_timers();
        }
    }

    pub fn handle(&mut self, slot: Slot) -> Handle<'_> {
        Handle::new(&mut self.broker, slot)
    }

    pub fn admin(&mut self) -> Admin<'_> {
        Admin(&mut self.broker)
    }

    pub(super) fn outbox(&self, slot: Slot) -> &Outbox {
        self.broker.connections().outbox(slot)
    }

    /// Call it after a sleep, before giving the sessions what has arrived.
    pub fn set_time(&mut self, now: Instant) {
        self.broker.set_time(self.clock.time(now));
    }

    /// Takes a reading of the clocks, so that setting the system's clock changes no stored deadline.
    pub fn note_clock(&mut self, reading: Reading) {
        if matches!(self.phase, Phase::Serving | Phase::Stopping(_)) {
            self.broker.note_clock(reading);
        }
    }

    /// Returns the bytes that refuse a connection when the broker has too many.
    pub fn turn_away(&self, protocol: Protocol, endpoints: Endpoints, text: &str) -> Vec<u8> {
        self.protocols.turn_away(protocol, &self.broker, endpoints, self.tls.as_ref(), text)
    }

    pub fn open(&mut self, now: Instant, protocol: Protocol, endpoints: Endpoints) -> Slot {
        let (conversation, encoder) = self.protocols.start(protocol);
        let slot = self.broker.open(encoder);
        let (broker, address) = (Handle::new(&mut self.broker, slot), endpoints.peer);
        let mut call = Call { broker, from: address.ip(), scratch: &mut self.scratch };
        conversation.greet(&mut call, endpoints, self.tls.as_ref());
        let origin = Origin { address, protocol, carrier: Carrier::Tcp, connected_at: self.broker.now() };
        let (stage, deadline) = (Stage::Handshake, now + self.broker.limits().handshake_timeout);
        let (input, waiting, silences, awaits_answer) = Default::default();
        self.sessions.resize_with(self.sessions.len().max(slot.index() + 1), || None);
        self.sessions[slot.index()] =
            Some(Session { conversation, origin, input, stage, deadline, waiting, silences, awaits_answer });
        self.deadlines.reset(slot, None, Some(deadline));
        self.actions.push_back((slot, Action::Read));
        slot
    }

    /// Takes bytes as they arrive; a frame may be split anywhere.
    pub fn receive(&mut self, now: Instant, slot: Slot, bytes: &[u8]) {
        // Evictions are acted on after a turn's input, and by then this one could have been told of a flush.
        if self.broker.connections().is_cut_off(slot) {
            self.evict(now, slot, Eviction::Unavailable);
        }
        let is_serving = self.phase == Phase::Serving;
        let (session, mut call) = self.call(slot);
        match session.stage {
            Stage::Handshake | Stage::Open if is_serving => {}
            Stage::Aborted => return,
            _ => {
                let answer = session.conversation.answer_to_farewell();
                if answer.is_some_and(|answer| memchr::memmem::find(bytes, answer).is_some()) {
                    self.stop_awaiting_answer(slot);
                }
                return self.actions.push_back((slot, Action::Read));
            }
        }
        session.silences = 0;
        let stop = session.input.feed(bytes, |bytes| session.conversation.receive(&mut call, bytes));
        call.scratch.tidy();
        call.broker.hold_input(session.input.held_bytes() + session.conversation.held_bytes());
        if let (Stage::Handshake, Some(&Peer { heartbeat, ref name, .. })) =
            (session.stage, session.conversation.peer())
        {
            let (id, user) = (call.broker.connection_id(), &*call.broker.user().name);
            let Origin { protocol, address, .. } = session.origin;
            info!(%id, %protocol, from = %address, user, name = name.as_deref(), "connected");
            session.stage = Stage::Open;
            // The first heartbeats are spread out, or clients that connect together would all be due at one moment.
            self.set_deadline(slot, now + heartbeat - heartbeat * (slot.0 % 64) / 128);
        }
        match stop {
            Stop::Wait => self.session(slot).waiting = true,
            Stop::Yield => self.actions.push_back((slot, Action::Resume)),
            Stop::Need(_) | Stop::Close(_) | Stop::Done => self.actions.push_back((slot, Action::Read)),
        }
        if let Stop::Close(close) = stop {
            self.close(now, slot, &close);
        } else if let Stop::Done = stop {
            self.log_departure(slot, "closed by the client");
            self.drain(now, slot, false);
        } else if self.outbox(slot).is_overrun() {
            let text = "the client keeps sending requests, and does not read the answers; read from the connection";
            self.close(now, slot, &Close::new(CloseReason::SLOW_CONSUMER, text));
        }
    }

    /// Lets the sessions act that were woken while their sockets are being read. One that must wait is woken again.
    pub(super) fn attend(&mut self) {
        for slot in mem::take(&mut self.unattended) {
            let is_open = self.sessions[slot.index()].as_ref().is_some_and(|session| session.stage == Stage::Open);
            if is_open && self.phase == Phase::Serving && !self.broker.connections().is_cut_off(slot) {
                let (session, mut call) = self.call(slot);
                if matches!(session.conversation.attend(&mut call), Err(Stop::Yield)) {
                    self.unattended.push(slot);
                }
            }
        }
    }

    /// Takes back an output. The socket has taken all of it if it `is_sent`, and otherwise never will.
    pub fn sent(&mut self, now: Instant, slot: Slot, output: Output, is_sent: bool) {
        Handle::new(&mut self.broker, slot).sent(output, is_sent);
        self.finish_if_drained(now, slot);
    }

    /// Forgets a connection after [`Action::Abort`].
    pub fn release(&mut self, slot: Slot) {
        self.sessions[slot.index()] = None;
        self.handle(slot).remove();
    }

    /// Acts on the deadlines up to `now`. It stops at a lingering connection, which must go to [`Sessions::linger`].
    pub(super) fn expire(&mut self, now: Instant) -> Option<Slot> {
        while let Some((slot, why)) = self.broker.next_evicted() {
            self.evict(now, slot, why);
        }
        if self.probe_at.take_if(|at| *at <= now).is_some() {
            self.probe_blocked();
        }
        if self.broker.is_disk_full() {
            self.probe_at.get_or_insert(now + PROBE_EVERY);
        }
        while let Some(slot) = self.deadlines.due(now) {
            match self.session(slot).stage {
                Stage::Handshake => {
                    let text = format!("no handshake within {:?}", self.broker.limits().handshake_timeout);
                    self.close(now, slot, &Close::new(CloseReason::HANDSHAKE_TIMEOUT, text));
                }
                Stage::Open => self.beat(now, slot),
                Stage::Lingering { limit } if now < limit => return Some(slot),
                _ => self.give_up(slot),
            }
        }
        None
    }

    /// Whether another turn has something to do even if nothing new arrives.
    pub fn has_work(&self) -> bool {
        // The broker becomes drained at the end of a turn, and only the next turn closes the connections.
        let can_close = matches!(self.phase, Phase::Stopping(_)) && self.broker.is_drained();
        can_close || self.broker.has_work() || !self.actions.is_empty() || !self.unattended.is_empty()
    }

    /// When the next turn is due. The connections' deadlines may be `slack` late, so that many share a wake-up.
    pub fn next_deadline(&self, slack: Duration) -> Option<Instant> {
        let stop = if let Phase::Stopping(deadline) = self.phase { Some(deadline) } else { self.leave_at };
        let own = self.deadlines.next().into_iter().chain(self.probe_at).map(|deadline| deadline + slack);
        own.chain(stop).chain(self.broker.next_deadline().and_then(|time| self.clock.instant(time))).min()
    }

    pub(super) fn next_action(&mut self) -> Option<(Slot, Action)> {
        while let Some(slot) = self.broker.next_woken() {
            if self.sessions[slot.index()].as_mut().is_some_and(|session| mem::take(&mut session.waiting)) {
                return Some((slot, Action::Resume));
            }
            self.unattended.push(slot);
        }
        self.actions.pop_front()
    }

    pub fn departures(&self) -> Vec<Arc<Departure>> {
        self.departures.list()
    }

    /// Gives the name that a client has given itself.
    pub fn name_of(&self, slot: Slot) -> Option<Arc<str>> {
        self.sessions[slot.index()].as_ref()?.conversation.peer()?.name.clone()
    }

    pub fn is_empty(&self) -> bool {
        self.broker.connections().open_count() == 0
    }

    pub(super) fn session(&mut self, slot: Slot) -> &mut Session {
        self.sessions[slot.index()].as_mut().expect("the slot is in use")
    }

    /// Gives a session together with its access to the broker.
    pub(super) fn call(&mut self, slot: Slot) -> (&mut Session, Call<'_>) {
        let session = self.sessions[slot.index()].as_mut().expect("the slot is in use");
        let (broker, from) = (Handle::new(&mut self.broker, slot), session.origin.address.ip());
        (session, Call { broker, from, scratch: &mut self.scratch })
    }

    pub(super) fn set_deadline(&mut self, slot: Slot, deadline: Instant) {
        let old = mem::replace(&mut self.session(slot).deadline, deadline);
        self.deadlines.reset(slot, Some(old), Some(deadline));
    }

    fn beat(&mut self, now: Instant, slot: Slot) {
        let session = self.session(slot);
        let &Peer { heartbeat, patience, .. } = session.conversation.peer().expect("an open session has a peer");
        // A client whose socket is not being read is not counted as silent.
        session.silences += u32::from(!session.waiting);
        if session.silences > patience {
            let text = format!("nothing received for {:?}; send heartbeats", heartbeat * patience);
            return self.close(now, slot, &Close::new(CloseReason::HEARTBEAT_TIMEOUT, text));
        }
        if !self.outbox(slot).is_overrun() {
            self.send_heartbeat(slot);
        }
        self.set_deadline(slot, now + heartbeat);
    }

    fn send_heartbeat(&mut self, slot: Slot) {
        let (session, mut call) = self.call(slot);
        call.broker.reply_first(|out| session.conversation.heartbeat(out));
    }

    /// Finds the blocked clients that have gone. A client's close may be stuck behind its unsent data, so it is sent a
    /// heartbeat, which makes its system reset the connection.
    fn probe_blocked(&mut self) {
        let is_blocked = |it: &Session| it.waiting && it.stage == Stage::Open && it.conversation.may_be_blocked();
        for slot in (0..self.sessions.len() as u32).map(Slot) {
            if self.sessions[slot.index()].as_ref().is_some_and(is_blocked) {
                if self.outbox(slot).is_idle() {
                    self.send_heartbeat(slot);
                }
                self.actions.push_back((slot, Action::Probe));
            }
        }
    }
}
