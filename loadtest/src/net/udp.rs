//! Connects over QUIC. The transport itself is left to the client library's pipe.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use corecast::client::udp::{PACKET_BYTES, Pipe};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rustls::ClientConfig;

use crate::protocol::SlowConsumerError;

/// How to shake hands with one server.
#[derive(Clone)]
pub struct Dialer {
    pub tls: Arc<ClientConfig>,
    pub name: String,
}

pub struct Udp {
    pub pipe: Pipe,
    /// The start of a frame whose end has not come.
    partial: Vec<u8>,
    /// When to call [`Udp::flush`] at the latest.
    pub deadline: Option<Instant>,
}

impl Dialer {
    /// Waits for the handshake. After this, nothing blocks.
    pub fn connect(&self, address: SocketAddr, timeout: Duration) -> Result<Udp> {
        let (start, mut buffer) = (Instant::now(), vec![0; PACKET_BYTES]);
        let mut pipe = Pipe::open(start, address, &self.name, &self.tls, None)?;
        loop {
            let deadline = pipe.flush(Instant::now());
            if pipe.is_open()? {
                return Ok(Udp { pipe, partial: Vec::new(), deadline });
            }
            ensure!(start.elapsed() < timeout, "no answer came over UDP; check the broker's --udp, and the firewall");
            poll(&mut [PollFd::new(pipe.socket().as_fd(), PollFlags::POLLIN)], PollTimeout::from(10u8))?;
            _ = pipe.receive(Instant::now(), &mut buffer);
        }
    }
}

impl Udp {
    pub fn send(&mut self, bytes: &[u8]) {
        self.pipe.link.send(Instant::now(), bytes);
        self.flush();
    }

    pub fn flush(&mut self) {
        self.deadline = self.pipe.flush(Instant::now());
    }

    /// Takes the packets that have come, and calls `consume` to take the whole frames off all that is unread.
    pub fn receive(&mut self, buffer: &mut [u8], consume: impl FnOnce(&mut &[u8]) -> Result<()>) -> Result<()> {
        _ = self.pipe.receive(Instant::now(), buffer);
        let mut read = Ok(());
        while read.is_ok() && self.pipe.is_readable() {
            read = self.pipe.read(usize::MAX, &mut self.partial);
        }
        let mut unread = &self.partial[..];
        consume(&mut unread)?;
        self.partial.drain(..self.partial.len() - unread.len());
        self.flush();
        read.map_err(|why| {
            anyhow!(SlowConsumerError::Closed(format!("a connection broke; see the server's log: {why}")))
        })
    }
}
