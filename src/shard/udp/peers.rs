//! A shard's QUIC connections, from the first packet to the last. It owns no socket and reads no clock.
//!
//! ```text
//! Handshake ──► Asking ──► Open ──► Leaving          only an open one has a session
//! ```

use std::collections::{BTreeSet, VecDeque};
use std::mem;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use quinn_proto::{ConnectionHandle, DatagramEvent, Endpoint, EndpointEvent, Incoming, ServerConfig, Transmit};

use super::socket::Packet;
use crate::connections::{Output, Slot};
use crate::transport::quic::{End, Link, Pools, WINDOW_BYTES};
use crate::wire::native::CloseReason;

/// With this many connections that have no session, a client must prove its address before anything is kept for it.
const RETRY_FROM: usize = 64;
/// With this many handshakes, a new one is ignored, and its client tries again.
const MAX_HANDSHAKES: usize = 1024;
/// The most to take from a connection's stream, or to copy from its output, at a time.
const STEP_BYTES: usize = 64 * 1024;
/// How long a client that has ended its stream has to take the last answers.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerId(usize);

/// Something for the shard to do.
pub enum PeerEvent {
    /// A handshake is done. Find out whether there is room, and call [`Peers::open`] or [`Peers::turn_away`].
    Arrived(PeerId),
    /// Call [`Peers::read`], in its turn.
    Input(Slot),
    /// QUIC has taken all of this output, or with `false` never will.
    Sent(Slot, Output, bool),
    /// Nothing more will be said of this slot.
    Released(Slot),
}

pub struct Peers {
    endpoint: Endpoint,
    pools: Pools,
    all: HashMap<PeerId, Box<Peer>>,
    slots: HashMap<Slot, PeerId>,
    handshakes: usize,
    timers: BTreeSet<(Instant, PeerId)>,
    /// The connections that may have packets to send, in the order of their turns.
    scheduled: VecDeque<PeerId>,
    events: VecDeque<PeerEvent>,
    /// The answers to packets that belong to no connection.
    answers: Vec<(Transmit, Vec<u8>)>,
}

struct Peer {
    link: Link,
    stage: Stage,
    /// The address that the handshake has proved.
    address: SocketAddr,
    timer: Option<Instant>,
    is_scheduled: bool,
    /// QUIC is done with the connection. quinn's own flag for that is not used, since a bad packet can clear it for
    /// good.
    is_drained: bool,
}

enum Stage {
    Handshake {
        until: Instant,
    },
    Asking,
    Open(Open),
    /// The connection is closed at `until` at the latest, and forgotten once QUIC is done with it.
    Leaving {
        until: Option<Instant>,
    },
}

struct Open {
    slot: Slot,
    /// The session's output, and how much of it the link has.
    output: Option<(Output, usize)>,
    reading: Reading,
    /// The client has ended its stream, or the connection.
    has_hung_up: bool,
    is_aborted: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Reading {
    No,
    Wanted,
    /// The shard has been told of input, and has not yet read it.
    Due,
    /// The shard has been told to resume the session with the input that it has kept.
    Resuming,
}

impl Peers {
    pub fn new(endpoint: Endpoint) -> Self {
        let (pools, all, slots, timers, scheduled, events, answers) = Default::default();
        Self { endpoint, pools, all, slots, handshakes: 0, timers, scheduled, events, answers }
    }

    /// Connections that are open keep the settings that they were accepted with.
    pub fn retune(&mut self, config: Arc<ServerConfig>) {
        self.endpoint.set_server_config(Some(config));
    }

    /// Sizes the pools of QUIC's buffers for a shard that has this share of `limits.memory`.
    pub fn limit_buffers(&self, memory: usize) {
        self.pools.limit(memory);
    }

    pub fn receive(&mut self, now: Instant, deadline: Instant, packet: Packet<'_>) {
        // Clients are told this limit. Without it, a byte that waits could pin 64 KiB.
        if packet.bytes.len() as u64 > self.endpoint.config().get_max_udp_payload_size() {
            return;
        }
        let mut bytes = Vec::new();
        // The copy is the packet's own size, so that nothing which waits pins a large buffer.
        let answer = match self.endpoint.handle(now, packet.from, packet.to, None, packet.bytes.into(), &mut bytes) {
            Some(DatagramEvent::ConnectionEvent(ConnectionHandle(id), event)) => {
                let peer = self.peer(PeerId(id));
                if !peer.is_drained {
                    peer.link.connection.handle_event(event);
                }
                return self.update(now, PeerId(id));
            }
            Some(DatagramEvent::NewConnection(incoming)) => self.accept(now, deadline, incoming, &mut bytes),
            Some(DatagramEvent::Response(answer)) => Some(answer),
            None => None,
        };
        self.answers.extend(answer.map(|answer| (answer, bytes)));
    }

    fn accept(&mut self, now: Instant, until: Instant, incoming: Incoming, bytes: &mut Vec<u8>) -> Option<Transmit> {
        if self.all.len() - self.slots.len() >= RETRY_FROM && !incoming.remote_address_validated() {
            return self.endpoint.retry(incoming, bytes).map_err(|it| self.endpoint.ignore(it.into_incoming())).ok();
        }
        if self.handshakes >= MAX_HANDSHAKES {
            self.endpoint.ignore(incoming);
            return None;
        }
        let address = incoming.remote_address();
        match self.endpoint.accept(incoming, now, bytes, None) {
            Ok((ConnectionHandle(id), connection)) => {
                let (link, stage) = (Link::new(connection, WINDOW_BYTES, &self.pools), Stage::Handshake { until });
                let peer = Peer { link, stage, address, timer: None, is_scheduled: false, is_drained: false };
                self.all.insert(PeerId(id), Box::new(peer));
                self.handshakes += 1;
                self.update(now, PeerId(id));
                None
            }
            Err(error) => error.response,
        }
    }

    /// The client's address, and the one of this machine that it chose.
    pub fn addresses(&self, id: PeerId) -> (SocketAddr, Option<IpAddr>) {
        (self.all[&id].address, self.all[&id].link.connection.local_ip())
    }

    pub fn open(&mut self, id: PeerId, slot: Slot) {
        let open = Open { slot, output: None, reading: Reading::No, has_hung_up: false, is_aborted: false };
        self.peer(id).stage = Stage::Open(open);
        self.slots.insert(slot, id);
    }

    pub fn turn_away(&mut self, now: Instant, id: PeerId, reason: CloseReason, text: &'static str) {
        self.peer(id).link.close(now, reason.0, text);
        self.peer(id).stage = Stage::Leaving { until: None };
        self.schedule(id);
    }

    pub fn has(&self, slot: Slot) -> bool {
        self.slots.contains_key(&slot)
    }

    /// Asks for input. [`PeerEvent::Input`] follows once there is some.
    pub fn ask_for_input(&mut self, slot: Slot) {
        let (link, open) = self.session(slot);
        let is_readable = link.is_readable();
        open.reading = if is_readable { Reading::Due } else { Reading::Wanted };
        self.events.extend(is_readable.then_some(PeerEvent::Input(slot)));
    }

    /// Has the session resumed. [`PeerEvent::Input`] follows, and its read gives no bytes.
    pub fn resume(&mut self, slot: Slot) {
        self.session(slot).1.reading = Reading::Resuming;
        self.events.push_back(PeerEvent::Input(slot));
    }

    /// Appends a connection's input to `out`. Gives the memory of what it still holds.
    pub fn read(&mut self, now: Instant, slot: Slot, out: &mut Vec<u8>) -> Result<usize, End> {
        self.schedule(self.slots[&slot]);
        let (link, open) = self.session(slot);
        if mem::replace(&mut open.reading, Reading::No) == Reading::Due {
            link.read(STEP_BYTES, out).inspect_err(|_| open.has_hung_up = true)?;
            link.tune_receive_window(now);
        }
        Ok(link.held_bytes())
    }

    /// Starts to send an output. [`PeerEvent::Sent`] follows.
    pub fn send(&mut self, slot: Slot, output: Output) {
        assert!(self.session(slot).1.output.replace((output, 0)).is_none(), "one send at a time");
        self.schedule(self.slots[&slot]);
    }

    pub fn finish(&mut self, slot: Slot) {
        self.session(slot).0.finish();
        self.schedule(self.slots[&slot]);
    }

    pub fn is_unacknowledged(&mut self, slot: Slot) -> bool {
        self.session(slot).0.is_unacknowledged()
    }

    /// Ends a session's connection. [`PeerEvent::Released`] follows.
    pub fn abort(&mut self, slot: Slot) {
        self.session(slot).1.is_aborted = true;
        self.schedule(self.slots[&slot]);
    }

    /// Closes the connections that are left once no session is.
    pub fn close_all(&mut self, now: Instant) {
        let open = self.all.iter().filter(|(_, peer)| !peer.link.connection.is_closed());
        for id in Vec::from_iter(open.map(|(&id, _)| id)) {
            self.peer(id).link.close(now, CloseReason::SHUTDOWN.0, "the broker is stopping; reconnect");
            self.schedule(id);
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.timers.first().map(|&(at, _)| at)
    }

    pub fn expire(&mut self, now: Instant) {
        while let Some(&(_, id)) = self.timers.first().filter(|(at, _)| *at <= now) {
            self.set_timer(id, None);
            self.peer(id).link.expire(now);
            self.update(now, id);
        }
    }

    pub fn next_event(&mut self) -> Option<PeerEvent> {
        self.events.pop_front()
    }

    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    pub fn next_answer(&mut self) -> Option<(Transmit, Vec<u8>)> {
        self.answers.pop()
    }

    /// Whether [`Peers::transmit`] has anything to do.
    pub fn has_output(&self) -> bool {
        !self.scheduled.is_empty()
    }

    /// Puts one connection's next packets in `buffer`. Connections take turns.
    pub fn transmit(&mut self, now: Instant, segments: usize, buffer: &mut Vec<u8>) -> Option<Transmit> {
        while let Some(id) = self.scheduled.pop_front() {
            self.feed(now, id);
            if let Some(transmit) = self.peer(id).link.transmit(now, segments, buffer) {
                self.scheduled.push_back(id);
                return Some(transmit);
            }
            let peer = self.peer(id);
            peer.is_scheduled = false;
            let until = match peer.stage {
                Stage::Leaving { .. } if peer.is_drained => {
                    self.forget(id);
                    continue;
                }
                Stage::Handshake { until } => Some(until),
                Stage::Leaving { until } => until,
                Stage::Asking | Stage::Open(_) => None,
            };
            let deadline = peer.link.deadline().into_iter().chain(until).min();
            self.set_timer(id, deadline);
        }
        None
    }

    /// Moves a session's output on, and lets go of a session that has ended.
    fn feed(&mut self, now: Instant, id: PeerId) {
        let Peer { link, stage, .. } = &mut **self.all.get_mut(&id).expect("the connection is known");
        let Stage::Open(open) = stage else { return };
        link.push();
        if let Some((output, given)) = &mut open.output {
            let is_wanted = |link: &Link| !link.is_backed_up() && !link.is_broken() && !open.is_aborted;
            for part in output.chunks(*given).flat_map(|chunk| chunk.chunks(STEP_BYTES)) {
                if !is_wanted(link) {
                    break;
                }
                link.send(now, part);
                *given += part.len();
            }
            let is_sent = *given == output.len() && !link.is_backed_up();
            if let Some((output, _)) = open.output.take_if(|_| is_sent || link.is_broken() || open.is_aborted) {
                self.events.push_back(PeerEvent::Sent(open.slot, output, is_sent));
            }
        }
        if open.is_aborted && matches!(open.reading, Reading::No | Reading::Wanted) {
            self.events.push_back(PeerEvent::Released(open.slot));
            self.slots.remove(&open.slot);
            let lingers = open.has_hung_up && link.is_unacknowledged();
            if lingers {
                link.finish()
            } else {
                link.close(now, 0, "")
            }
            *stage = Stage::Leaving { until: lingers.then(|| now + LINGER) };
        }
    }

    /// Acts on what a packet or a timeout has changed.
    fn update(&mut self, now: Instant, id: PeerId) {
        let Peer { link, stage, is_drained, .. } = &mut **self.all.get_mut(&id).expect("the connection is known");
        while let Some(event) = link.connection.poll_endpoint_events() {
            // The endpoint would give the ID to another connection, while a session may still have this one.
            if event.is_drained() {
                *is_drained = true;
            } else if let Some(answer) = self.endpoint.handle_event(ConnectionHandle(id.0), event) {
                link.connection.handle_event(answer);
            }
        }
        link.poll();
        match stage {
            Stage::Handshake { .. } if link.is_established() => {
                (*stage, self.handshakes) = (Stage::Asking, self.handshakes - 1);
                self.events.push_back(PeerEvent::Arrived(id));
            }
            Stage::Handshake { until } if *until <= now || link.connection.is_closed() => {
                link.close(now, CloseReason::HANDSHAKE_TIMEOUT.0, "");
                (*stage, self.handshakes) = (Stage::Leaving { until: None }, self.handshakes - 1);
            }
            Stage::Open(open) if open.reading == Reading::Wanted && link.is_readable() && !open.is_aborted => {
                open.reading = Reading::Due;
                self.events.push_back(PeerEvent::Input(open.slot));
            }
            Stage::Leaving { until } if until.is_some_and(|at| at <= now || !link.is_unacknowledged()) => {
                *until = None;
                link.close(now, 0, "");
            }
            _ => {}
        }
        self.schedule(id);
    }

    fn forget(&mut self, id: PeerId) {
        self.set_timer(id, None);
        self.all.remove(&id);
        self.endpoint.handle_event(ConnectionHandle(id.0), EndpointEvent::drained());
    }

    fn schedule(&mut self, id: PeerId) {
        if !mem::replace(&mut self.peer(id).is_scheduled, true) {
            self.scheduled.push_back(id);
        }
    }

    fn set_timer(&mut self, id: PeerId, at: Option<Instant>) {
        let old = mem::replace(&mut self.peer(id).timer, at);
        if old != at {
            if let Some(old) = old {
                self.timers.remove(&(old, id));
            }
            self.timers.extend(at.map(|at| (at, id)));
        }
    }

    fn peer(&mut self, id: PeerId) -> &mut Peer {
        self.all.get_mut(&id).expect("the connection is known")
    }

    fn session(&mut self, slot: Slot) -> (&mut Link, &mut Open) {
        let Peer { link, stage: Stage::Open(open), .. } = self.peer(self.slots[&slot]) else {
            unreachable!("a connection with a slot is open")
        };
        (link, open)
    }
}
