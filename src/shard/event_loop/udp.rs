//! Passes bytes between UDP connections and their sessions. QUIC is left to `udp::peers`.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use quinn_proto::{ConnectionError, ServerConfig};

use super::{ACCEPTING_SHARD, EventLoop, Input};
use crate::connections::Slot;
use crate::protocol::{Endpoints, Protocol};
use crate::session::start_actions;
use crate::session::{Action, Phase};
use crate::shard::mesh::MeshMessage;
use crate::shard::ring::Completion;
use crate::shard::udp::{PeerEvent, PeerId, Peers, Udp, UdpPort};
use crate::transport::Carrier;
use crate::transport::quic::End;
use crate::wire::native::CloseReason;

/// Returns the UDP connections, if the connection in `slot` is one of them.
#[inline]
pub(super) fn peers_with(udp: &mut Option<Box<Udp>>, slot: Slot) -> Option<&mut Peers> {
    udp.as_mut().map(|udp| &mut udp.peers).filter(|peers| peers.has(slot))
}

pub(super) fn act(peers: &mut Peers, slot: Slot, action: Action) {
    match action {
        Action::Read => peers.ask_for_input(slot),
        Action::Resume => peers.resume(slot),
        // Only AMQP's connections are probed.
        Action::Probe => {}
        Action::Finish => peers.finish(slot),
        Action::Abort => peers.abort(slot),
    }
}

impl EventLoop {
    /// Starts serving on `port`, or changes the settings of new connections.
    pub fn serve_udp(&mut self, port: UdpPort, config: Arc<ServerConfig>) -> io::Result<()> {
        match &mut self.udp {
            Some(udp) => udp.peers.retune(config),
            None => {
                self.acceptor.set_aside(port.socket_count());
                self.udp = Some(Box::new(Udp::open(port, self.mesh.shard(), config, &mut self.ring)?));
            }
        }
        Ok(())
    }

    pub(super) fn on_packets(&mut self, done: &Completion) {
        let limits = self.sessions.broker.limits();
        let deadline = self.now + limits.handshake_timeout;
        let udp = self.udp.as_mut().expect("UDP is on");
        if self.sessions.phase == Phase::Stopped {
            // Packets are dropped from now on, or a peer that kept sending would keep the shard from exiting.
            return udp.socket.on_received(done, |_| ());
        }
        udp.peers.limit_buffers(limits.memory / udp.socket.port.socket_count());
        udp.on_received(self.now, deadline, &mut self.ring, done);
    }

    pub(super) fn on_udp_answer(&mut self, id: PeerId, has_room: bool) {
        let Udp { socket, peers } = &mut **self.udp.as_mut().expect("UDP is on");
        if self.sessions.phase != Phase::Serving {
            peers.turn_away(self.now, id, CloseReason::SHUTDOWN, "the broker is stopping; reconnect");
            if has_room {
                self.post(ACCEPTING_SHARD, MeshMessage::Closed);
            }
        } else if has_room {
            let ((peer, ip), bound) = (peers.addresses(id), socket.port.address);
            let local = SocketAddr::new(ip.unwrap_or(bound.ip()), bound.port());
            let slot = self.sessions.open(self.now, Protocol::Native, Endpoints { local, peer });
            self.sessions.set_carrier(slot, Carrier::Udp);
            peers.open(id, slot);
        } else {
            peers.turn_away(self.now, id, CloseReason::LIMIT, "the broker has too many connections; try again later");
        }
    }

    /// Acts on QUIC's deadlines, and on what packets have brought.
    pub(super) fn update_udp(&mut self) {
        let Some(udp) = &mut self.udp else { return };
        udp.peers.expire(self.now);
        self.take_udp_events();
        // A new session asks for its first input.
        start_actions(self);
        self.take_udp_events();
    }

    pub(super) fn read_udp(&mut self, slot: Slot) {
        let Some(peers) = peers_with(&mut self.udp, slot) else { return };
        self.udp_input.clear();
        match peers.read(self.now, slot, &mut self.udp_input) {
            Ok(held) => {
                self.sessions.handle(slot).note_read(self.udp_input.len());
                self.sessions.receive(self.now, slot, &self.udp_input);
                self.sessions.hold_for_transport(slot, held);
            }
            Err(End::Finished | End::Lost(ConnectionError::ApplicationClosed(_))) => {
                self.sessions.hang_up(self.now, slot, "closed by the client");
            }
            // The error is escaped, since it may hold text from the client.
            Err(End::Lost(error)) => self.sessions.hang_up(self.now, slot, error.to_string().escape_debug()),
        }
    }

    pub(super) fn flush_udp(&mut self) {
        if self.udp.is_none() {
            return;
        }
        // An aborted session must have had its last action before its connection is let go.
        start_actions(self);
        let udp = self.udp.as_mut().expect("UDP is on");
        udp.flush(self.now, &mut self.ring);
        self.take_udp_events();
        if let (Phase::Closing, true, Some(udp)) = (self.sessions.phase, self.sessions.is_empty(), &mut self.udp) {
            udp.peers.close_all(self.now);
        }
    }

    fn take_udp_events(&mut self) {
        while let Some(event) = self.udp.as_mut().and_then(|udp| udp.peers.next_event()) {
            match event {
                PeerEvent::Arrived(id) => self.post(ACCEPTING_SHARD, MeshMessage::AskForRoom(id)),
                PeerEvent::Input(slot) => self.inputs.push(false, (slot, Input::Udp)),
                PeerEvent::Sent(slot, output, is_sent) => self.sessions.sent(self.now, slot, output, is_sent),
                PeerEvent::Released(slot) => {
                    self.sessions.release(slot);
                    self.post(ACCEPTING_SHARD, MeshMessage::Closed);
                }
            }
        }
    }
}
