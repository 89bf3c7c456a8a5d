//! Gives TCP and UDP connections one interface, and leaves the I/O to `socket` and `udp`.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::Target;
use super::socket::Socket;
use super::udp::Udp;

pub enum Line {
    Tcp(Socket),
    Udp(Box<Udp>),
}

impl Line {
    pub fn connect(target: &Target, timeout: Duration) -> Result<Self> {
        Ok(match &target.udp {
            Some(dialer) => Self::Udp(Box::new(dialer.connect(target.address, timeout)?)),
            None => Self::Tcp(Socket::connect(target.address, timeout)?),
        })
    }

    /// Whether bytes are waiting to be sent.
    pub fn is_blocked(&self) -> bool {
        match self {
            Self::Tcp(socket) => socket.is_blocked(),
            Self::Udp(udp) => udp.pipe.link.is_backed_up(),
        }
    }

    /// Returns whether bytes wait for room in the socket. Over UDP, they wait for a packet to come instead.
    pub fn needs_room(&self) -> bool {
        matches!(self, Self::Tcp(socket) if socket.is_blocked())
    }

    pub fn send(&mut self, bytes: &[u8]) {
        match self {
            Self::Tcp(socket) => socket.send(bytes),
            Self::Udp(udp) => udp.send(bytes),
        }
    }

    /// Sends more of what is waiting, or is due at the [deadline](Self::deadline).
    pub fn resume(&mut self) {
        match self {
            Self::Tcp(socket) => socket.resume(),
            Self::Udp(udp) => udp.flush(),
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        if let Self::Udp(udp) = self { udp.deadline } else { None }
    }

    #[inline]
    pub fn receive(&mut self, buffer: &mut [u8], consume: impl FnOnce(&mut &[u8]) -> Result<()>) -> Result<()> {
        match self {
            Self::Tcp(socket) => socket.receive(buffer, consume),
            Self::Udp(udp) => udp.receive(buffer, consume),
        }
    }

    /// Closes abruptly: with a reset over TCP, and over UDP with QUIC's own close, which is abrupt already.
    pub fn reset(self) -> nix::Result<()> {
        if let Self::Tcp(socket) = self { socket.reset() } else { Ok(()) }
    }
}

impl AsFd for Line {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Tcp(socket) => socket.as_fd(),
            Self::Udp(udp) => udp.pipe.socket().as_fd(),
        }
    }
}
