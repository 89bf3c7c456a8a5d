//! The UDP transport. Each shard has a socket on the one port, and a QUIC endpoint of its own.

mod ancillary;
mod peers;
mod port;
mod socket;

use std::io;
use std::sync::Arc;
use std::time::Instant;

pub use peers::{PeerEvent, PeerId, Peers};
pub use port::UdpPort;
use quinn_proto::ServerConfig;
use socket::Socket;

use super::ring::{Completion, Ring};
use crate::placement::ShardId;
use crate::transport::quic::server;

pub struct Udp {
    pub socket: Socket,
    pub peers: Peers,
}

impl Udp {
    pub fn open(port: UdpPort, shard: ShardId, config: Arc<ServerConfig>, ring: &mut Ring) -> io::Result<Self> {
        let endpoint = server::endpoint(config, &port.reset_key, shard.index(), port.sockets.len());
        Ok(Self { socket: Socket::open(port, shard, ring)?, peers: Peers::new(endpoint) })
    }

    /// A handshake that begins now must end by `deadline`.
    pub fn on_received(&mut self, now: Instant, deadline: Instant, ring: &mut Ring, done: &Completion) {
        self.socket.on_received(done, |packet| self.peers.receive(now, deadline, packet));
        while let Some((transmit, bytes)) = self.peers.next_answer() {
            // Without room the answer is dropped, since its peer will ask again.
            if self.socket.has_room() {
                self.socket.send(ring, &transmit, bytes);
            }
        }
    }

    /// Sends what the connections have, as far as the socket has room, and asks for more packets.
    pub fn flush(&mut self, now: Instant, ring: &mut Ring) {
        while self.socket.has_room() {
            let mut bytes = self.socket.buffer();
            match self.peers.transmit(now, self.socket.segments(), &mut bytes) {
                Some(transmit) => self.socket.send(ring, &transmit, bytes),
                None => {
                    self.socket.recycle(bytes);
                    break;
                }
            }
        }
        self.socket.receive(ring);
    }

    /// Whether the next turn must not wait.
    pub fn has_work(&self) -> bool {
        self.peers.has_events() || (self.peers.has_output() && self.socket.has_room())
    }

    /// Whether packets have yet to leave.
    pub fn is_sending(&self) -> bool {
        self.peers.has_output() || self.socket.is_sending()
    }
}
