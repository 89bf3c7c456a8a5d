//! A shard's connections, from accept to close, in whichever protocol they speak.
//!
//! [`Sessions`] owns no socket and reads no clock. Feed it bytes, batches and the time; then drain its actions, and
//! the broker's outputs and batches.

mod amqp;
mod closing;
mod conversation;
mod input;
mod native;
mod nats;
mod protocol;
mod survey;
#[cfg(test)]
mod tests;
mod transport;

use std::collections::{BTreeSet, VecDeque};
use std::mem;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

pub(crate) use amqp::equivalence as declaration;
use conversation::{Call, Close, Conversation, Halt, Peer, Scratch};
use input::Input;
pub use protocol::Protocol;
use survey::Departures;
pub use survey::{ConnectionRow, Departure};
use tracing::info;

use crate::broker::{Broker, Output, Slot};
use crate::time::Time;
use crate::transport::Carrier;
use crate::transport::tls::Tls;
use crate::wire::native::CloseReason;

/// How long to go on reading after the last write. Closing with input unread resets the connection, which can
/// destroy the error that was just sent.
const LINGER: Duration = Duration::from_secs(1);
const PROBE_EVERY: Duration = Duration::from_millis(500);

/// The two ends of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Endpoints {
    pub local: SocketAddr,
    pub peer: SocketAddr,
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
    /// What new connections are offered.
    pub tls: Option<Tls>,
    sessions: Vec<Option<Session>>,
    open: usize,
    deadlines: BTreeSet<(Instant, Slot)>,
    actions: VecDeque<(Slot, Action)>,
    scratch: Scratch,
    departures: Departures,
    stopping: bool,
    /// While publishers are blocked: when next to look for those that have gone.
    probe_at: Option<Instant>,
}

struct Session {
    conversation: Box<dyn Conversation>,
    protocol: Protocol,
    carrier: Carrier,
    address: SocketAddr,
    connected_at: Time,
    input: Input,
    stage: Stage,
    deadline: Instant,
    /// The broker told it to wait, so nothing reads its socket.
    waiting: bool,
    /// Heartbeat intervals that have begun since it was last heard.
    silences: u32,
    /// Its side stays open until the client has answered its last words, or has had time to.
    awaits_answer: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Handshake,
    Open,
    /// Input is ignored, and what is in the outbox is being sent.
    Draining {
        hung_up: bool,
    },
    /// All is with the kernel, which has until `limit` to deliver it.
    Lingering {
        limit: Instant,
    },
    Aborted,
}

impl Sessions {
    pub fn new(broker: Broker) -> Self {
        let (sessions, deadlines, actions, scratch, departures) = Default::default();
        Self {
            broker,
            tls: None,
            sessions,
            open: 0,
            deadlines,
            actions,
            scratch,
            departures,
            stopping: false,
            probe_at: None,
        }
    }

    pub fn open(&mut self, now: Instant, protocol: Protocol, endpoints: Endpoints) -> Slot {
        let (conversation, slot): (Box<dyn Conversation>, _) = match protocol {
            Protocol::Native => (Box::<native::Native>::default(), self.broker.open(Box::new(native::NativeEncoder))),
            Protocol::Nats => {
                let slot = self.broker.open(Box::<nats::NatsEncoder>::default());
                let (broker, from, scratch) = (&mut self.broker, endpoints.peer.ip(), &mut self.scratch);
                nats::greet(&mut Call { broker, slot, from, scratch }, endpoints, self.tls.as_ref());
                (Box::<nats::Nats>::default(), slot)
            }
            Protocol::Amqp => {
                let (conversation, encoder) = amqp::Amqp::new();
                (Box::new(conversation), self.broker.open(Box::new(encoder)))
            }
        };
        if self.sessions.len() <= slot.index() {
            self.sessions.resize_with(slot.index() + 1, || None);
        }
        let (address, input, stage) = (endpoints.peer, Input::default(), Stage::Handshake);
        self.sessions[slot.index()] = Some(Session {
            conversation,
            protocol,
            carrier: Carrier::Tcp,
            address,
            connected_at: self.broker.now(),
            input,
            stage,
            deadline: now,
            waiting: false,
            silences: 0,
            awaits_answer: false,
        });
        self.open += 1;
        self.set_deadline(slot, now + self.broker.limits().handshake_timeout);
        self.actions.push_back((slot, Action::Read));
        slot
    }

    /// Takes bytes as they arrive; a frame may be split anywhere.
    pub fn receive(&mut self, now: Instant, slot: Slot, bytes: &[u8]) {
        let session = self.sessions[slot.index()].as_mut().expect("the slot is in use");
        match session.stage {
            Stage::Handshake | Stage::Open if !self.stopping => {}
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
        let mut call = Call { broker: &mut self.broker, slot, from: session.address.ip(), scratch: &mut self.scratch };
        let halt = session.input.feed(bytes, |bytes| session.conversation.receive(&mut call, bytes));
        self.scratch.tidy();
        self.broker.hold_input(slot, session.input.len() + session.conversation.held_bytes());
        match halt {
            Some(Halt::Wait) => session.waiting = true,
            Some(Halt::Yield) => self.actions.push_back((slot, Action::Resume)),
            Some(Halt::Close(_) | Halt::Done) | None => self.actions.push_back((slot, Action::Read)),
        }
        if let (Stage::Handshake, Some(peer)) = (session.stage, session.conversation.peer()) {
            let (id, heartbeat) = (self.broker.connection_id(slot), peer.heartbeat);
            let user = &*self.broker.user(slot).name;
            info!(%id, protocol = %session.protocol, from = %session.address, user, name = peer.name.as_deref(), "connected");
            session.stage = Stage::Open;
            // Clients that connect together, as after a restart, should not all be beaten for at one moment.
            self.set_deadline(slot, now + heartbeat - heartbeat * (slot.0 % 64) / 128);
        }
        if let Some(Halt::Close(close)) = halt {
            self.close(now, slot, &close);
        } else if let Some(Halt::Done) = halt {
            self.log_departure(slot, "closed by the client");
            self.drain(now, slot, false);
        } else if self.broker.is_overrun(slot) {
            let text = "the client keeps sending requests, and does not read the answers; read from the connection";
            self.close(now, slot, &Close::new(CloseReason::SLOW_CONSUMER, text));
        }
    }

    /// The socket has taken all of `output` if it `is_sent`, and otherwise never will.
    pub fn sent(&mut self, now: Instant, slot: Slot, output: Output, is_sent: bool) {
        self.broker.sent(slot, output, is_sent);
        self.finish_if_drained(now, slot);
    }

    /// Forgets a connection after [`Action::Abort`].
    pub fn release(&mut self, slot: Slot) {
        self.sessions[slot.index()] = None;
        self.open -= 1;
        self.broker.remove(slot);
    }

    /// Acts on every deadline at or before `now`. `is_sending` says whether a socket still has bytes on their way.
    pub fn expire(&mut self, now: Instant, mut is_sending: impl FnMut(Slot) -> bool) {
        while let Some((slot, why)) = self.broker.next_condemned() {
            self.evict(now, slot, why);
        }
        if self.probe_at.take_if(|at| *at <= now).is_some() {
            self.probe_blocked();
        }
        if self.broker.has_alarm() {
            self.probe_at.get_or_insert(now + PROBE_EVERY);
        }
        while let Some(&(_, slot)) = self.deadlines.first().filter(|(deadline, _)| *deadline <= now) {
            match self.session(slot).stage {
                Stage::Handshake => {
                    let text = format!("no handshake within {:?}", self.broker.limits().handshake_timeout);
                    self.close(now, slot, &Close::new(CloseReason::HANDSHAKE_TIMEOUT, text));
                }
                Stage::Open => self.beat(now, slot),
                Stage::Lingering { limit } if now < limit && is_sending(slot) => {
                    self.set_deadline(slot, limit.min(now + LINGER));
                }
                _ => self.give_up(slot),
            }
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|(deadline, _)| *deadline).into_iter().chain(self.probe_at).min()
    }

    pub fn next_action(&mut self) -> Option<(Slot, Action)> {
        while let Some(slot) = self.broker.next_woken() {
            if self.sessions[slot.index()].as_mut().is_some_and(|session| mem::take(&mut session.waiting)) {
                return Some((slot, Action::Resume));
            }
        }
        self.actions.pop_front()
    }

    /// Stops acting on input. Once the messages between shards have arrived, call [`Sessions::close_all`].
    pub fn stop(&mut self) {
        self.stopping = true;
        self.broker.stop();
    }

    pub fn is_empty(&self) -> bool {
        self.open == 0
    }

    fn session(&mut self, slot: Slot) -> &mut Session {
        self.sessions[slot.index()].as_mut().expect("the slot is in use")
    }

    fn set_deadline(&mut self, slot: Slot, deadline: Instant) {
        let old = mem::replace(&mut self.session(slot).deadline, deadline);
        self.deadlines.remove(&(old, slot));
        self.deadlines.insert((deadline, slot));
    }

    fn beat(&mut self, now: Instant, slot: Slot) {
        let session = self.sessions[slot.index()].as_mut().expect("the slot is in use");
        let &Peer { heartbeat: interval, patience, .. } =
            session.conversation.peer().expect("an open session has a peer");
        // A client that is not being read cannot be heard.
        session.silences += u32::from(!session.waiting);
        if session.silences > patience {
            let text = format!("nothing received for {:?}; send heartbeats", interval * patience);
            return self.close(now, slot, &Close::new(CloseReason::HEARTBEAT_TIMEOUT, text));
        }
        if !self.broker.is_overrun(slot) {
            self.broker.reply_first(slot, |out| session.conversation.heartbeat(out));
        }
        self.set_deadline(slot, now + interval);
    }

    /// A client that has closed its socket may have been unable to say so, behind all that it had not yet sent. A
    /// heartbeat makes its system reset the connection.
    fn probe_blocked(&mut self) {
        for (slot, session) in (0..).map(Slot).zip(&self.sessions) {
            let Some(session @ Session { waiting: true, stage: Stage::Open, protocol: Protocol::Amqp, .. }) = session
            else {
                continue;
            };
            if self.broker.has_sent_all(slot) {
                self.broker.reply_first(slot, |out| session.conversation.heartbeat(out));
            }
            self.actions.push_back((slot, Action::Probe));
        }
    }
}
