//! Passes bytes between TCP sockets and their sessions. The operations on a socket are left to `socket`, and TLS and
//! WebSocket to `layer`.

use std::net::{SocketAddr, TcpStream};
use std::{io, iter};

use io_uring::cqueue;

use super::{ACCEPTING_SHARD, EventLoop};
use crate::connections::{LIGHT_BYTES, Output, Slot};
use crate::protocol::Endpoints;
use crate::session::{Action, Phase};
use crate::shard::Service;
use crate::shard::buffers::{BULK, Filled, Group, USUAL};
use crate::shard::layer::{Layer, Layers};
use crate::shard::mesh::MeshMessage;
use crate::shard::ring::Completion;
use crate::shard::socket::{LONG_OUTPUT, Socket};

/// How many sockets go on to the next part of a long output in one turn.
const LONG_SENDS_IN_A_TURN: usize = 2;

pub(super) enum Input {
    Received(Group, Filled),
    /// Nothing new has arrived, and the session goes on with the input that it has kept.
    Kept,
    Ended(Option<io::Error>),
}

impl EventLoop {
    pub(super) fn on_received(&mut self, slot: Slot, done: &Completion) {
        let result = done.result();
        let len = *result.as_ref().unwrap_or(&0);
        let socket = socket(&mut self.sockets, slot);
        let (group, buffers) = (socket.group, if socket.group == BULK { &mut self.bulk } else { &mut self.buffers });
        // SAFETY: both come from this completion, which is handled once, of a receive in that group.
        let filled = cqueue::buffer_select(done.flags).map(|id| unsafe { buffers.take(id, len) });
        let input = match (filled, result) {
            (Some(filled), Ok(1..)) => {
                socket.has_more = cqueue::sock_nonempty(done.flags);
                self.sessions.handle(slot).note_read(len);
                // A session that must wait keeps the rest of what was read.
                let is_bulk = len >= USUAL.buffer_bytes && self.sessions.broker.has_memory_to_spare();
                socket.group = if is_bulk { BULK } else { USUAL };
                Input::Received(group, filled)
            }
            (_, Err(error)) if error.raw_os_error() == Some(libc::ENOBUFS) => {
                if buffers.bytes_in_use() < self.sessions.broker.connections().input_room {
                    buffers.grow();
                }
                // Waiting for data first would let the other sockets take every buffer again.
                (socket.group, socket.has_more) = (USUAL, true);
                // The few large buffers often run out, which must not hold up anybody else.
                return if group == BULK {
                    self.act_on_tcp(slot, Action::Read)
                } else {
                    self.starved.push(self.sessions.broker.connections().is_light(slot), slot)
                };
            }
            (filled, result) => {
                if let Some(filled) = filled {
                    buffers.give_back(filled);
                }
                Input::Ended(result.err())
            }
        };
        self.inputs.push(self.sessions.broker.connections().is_light(slot), (slot, super::Input::Tcp(input)));
    }

    pub(super) fn adopt(&mut self, stream: TcpStream, service: Service) {
        if self.sessions.phase != Phase::Serving {
            return self.post(ACCEPTING_SHARD, MeshMessage::Closed);
        }
        // A client that has reset the connection has no address any more, but what it sent can still be read.
        let unknown = SocketAddr::from(([0, 0, 0, 0], 0));
        let local = stream.local_addr().unwrap_or(unknown);
        let peer =
            stream.peer_addr().unwrap_or(if local.ip().is_loopback() { (local.ip(), 0).into() } else { unknown });
        let slot = self.sessions.open(self.now, service.protocol(), Endpoints { local, peer });
        if self.sockets.len() <= slot.index() {
            self.sockets.resize_with(slot.index() + 1, || None);
        }
        let layer = service.transport(&self.sessions, peer.ip()).map(Layer::new);
        self.sockets[slot.index()] = Some(Socket::new(self.now, stream, slot, layer));
    }

    pub(super) fn read_tcp(&mut self, slot: Slot, input: Input) {
        let socket = socket(&mut self.sockets, slot);
        socket.reading = false;
        match input {
            Input::Received(group, filled) => {
                let buffers = if group == BULK { &mut self.bulk } else { &mut self.buffers };
                self.layers.receive(self.now, socket, &mut self.ring, &mut self.sessions, buffers.bytes(&filled));
                buffers.give_back(filled);
            }
            Input::Kept => self.layers.receive(self.now, socket, &mut self.ring, &mut self.sessions, &[]),
            Input::Ended(None) => self.sessions.hang_up(self.now, slot, "closed by the client"),
            Input::Ended(Some(error)) => self.sessions.hang_up(self.now, slot, error),
        }
        self.release_if_done(slot);
    }

    pub(super) fn send_tcp(&mut self, slot: Slot, output: Output) {
        let socket = socket(&mut self.sockets, slot);
        if let Some(unsent) = self.layers.send(socket, &mut self.ring, &mut self.sessions.broker, output) {
            self.sessions.sent(self.now, slot, unsent, false);
        }
    }

    pub(super) fn on_sent(&mut self, slot: Slot, done: &Completion) {
        // A receiver with more messages waiting goes on at once. Pacing it would let its publishers outrun it.
        let outbox = self.sessions.broker.connections().outbox(slot);
        if outbox.unsent_bytes() > LONG_OUTPUT && outbox.queued_bytes() == 0 {
            self.long_sends.push_back((slot, done.result()));
        } else {
            self.continue_send(slot, done.result());
        }
    }

    pub(super) fn continue_long_sends(&mut self) {
        for _ in 0..LONG_SENDS_IN_A_TURN {
            let Some((slot, result)) = self.long_sends.pop_front() else { return };
            self.continue_send(slot, result);
        }
    }

    fn continue_send(&mut self, slot: Slot, result: io::Result<usize>) {
        let socket = socket(&mut self.sockets, slot);
        let Some(sent) = socket.on_sent(self.now, &mut self.ring, result) else { return };
        if let Some((output, is_sent)) = self.layers.on_sent(socket, &mut self.ring, sent) {
            self.sessions.sent(self.now, slot, output, is_sent);
        }
        self.release_if_done(slot);
    }

    pub(super) fn act_on_tcp(&mut self, slot: Slot, action: Action) {
        let (socket, table) = (socket(&mut self.sockets, slot), self.sessions.broker.connections());
        match action {
            Action::Read if self.starved.is_empty() => {
                socket.receive(&mut self.ring, table.read_limit(socket.has_more))
            }
            // While some wait for a buffer, every socket queues, or those that were just served would take each freed
            // one.
            Action::Read => {
                socket.reading = true;
                self.starved.push(table.is_light(slot), slot);
            }
            Action::Resume => {
                socket.reading = true;
                self.inputs.push(table.is_light(slot), (slot, super::Input::Tcp(Input::Kept)));
            }
            Action::Probe if !socket.reading && socket.is_closed_by_peer() => {
                self.sessions.hang_up(self.now, slot, "closed by the client while it was blocked");
            }
            Action::Probe => {}
            Action::Finish => self.layers.finish(socket, &mut self.ring),
            Action::Abort => {
                Layers::abort(socket);
                self.release_if_done(slot);
            }
        }
    }

    pub(super) fn feed_starved(&mut self) {
        let table = self.sessions.broker.connections();
        for slot in iter::from_fn(|| self.starved.pop()).take(self.buffers.available()) {
            let socket = socket(&mut self.sockets, slot);
            // Hundreds may have been light until just now, and going first must not win each of them a large read.
            let most = if table.is_light(slot) { LIGHT_BYTES } else { table.read_limit(socket.has_more) };
            socket.receive(&mut self.ring, most);
        }
    }

    fn release_if_done(&mut self, slot: Slot) {
        if self.sockets[slot.index()].take_if(|socket| socket.is_done()).is_some() {
            self.sessions.release(slot);
            self.post(ACCEPTING_SHARD, MeshMessage::Closed);
        }
    }
}

pub(super) fn socket(sockets: &mut [Option<Socket>], slot: Slot) -> &mut Socket {
    sockets[slot.index()].as_mut().expect("the slot is in use")
}
