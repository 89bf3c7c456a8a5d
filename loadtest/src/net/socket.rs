//! A non-blocking socket that keeps only what is left over, in each direction.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use nix::libc::linger;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, SockaddrStorage, connect, setsockopt, socket, sockopt};
use nix::sys::time::{TimeVal, TimeValLike};

use super::Target;
use super::tls::Tls;
use super::websocket::WebSocket;
use crate::protocol::SlowConsumerError;

pub struct Socket {
    stream: TcpStream,
    tls: Option<Tls>,
    websocket: Option<WebSocket>,
    /// The start of a frame whose end has not come.
    partial: Vec<u8>,
    /// The bytes that the kernel had no room for yet.
    unsent: Vec<u8>,
}

impl Socket {
    pub fn connect(address: SocketAddr, timeout: Duration) -> io::Result<Self> {
        Self::new(TcpStream::connect_timeout(&address, timeout)?)
    }

    /// Connects with a receive buffer of the given size. It is sized first, since shrinking a window that was already
    /// offered would make the kernel drop packets.
    pub fn connect_with_buffer(address: SocketAddr, timeout: Duration, receive_bytes: usize) -> io::Result<Self> {
        let family = if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
        let socket = socket(family, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
        setsockopt(&socket, sockopt::RcvBuf, &receive_bytes)?;
        setsockopt(&socket, sockopt::SendTimeout, &TimeVal::microseconds(timeout.as_micros() as i64))?;
        connect(socket.as_raw_fd(), &SockaddrStorage::from(address))?;
        Self::new(socket.into())
    }

    fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self { stream, tls: None, websocket: None, partial: Vec::new(), unsent: Vec::new() })
    }

    /// Waits for the handshakes of TLS and WebSocket, if there are to be any. After this, nothing blocks.
    pub fn start(&mut self, target: &Target, timeout: Duration) -> Result<()> {
        if let Some(connector) = &target.tls {
            let (tls, greeting) = connector.connect(&mut self.stream, timeout)?;
            (self.tls, self.partial) = (Some(tls), greeting);
        }
        if let Some(upgrade) = &target.websocket {
            self.stream.set_read_timeout(Some(timeout))?;
            let (websocket, early) = upgrade.connect(|request| self.exchange(request))?;
            (self.websocket, self.partial) = (Some(websocket), early);
        }
        Ok(self.stream.set_nonblocking(true)?)
    }

    /// Sends `bytes`, and gives what comes next. The stream must still block.
    fn exchange(&mut self, bytes: &[u8]) -> Result<Vec<u8>> {
        self.send(bytes);
        let (mut buffer, mut answer) = (vec![0; 4 * Tls::RECORD_BYTES], Vec::new());
        let count = self.receive_at_most(usize::MAX, &mut buffer, |input| {
            answer.extend_from_slice(std::mem::take(input));
            Ok(())
        })?;
        ensure!(count > 0, "no answer came to the request for WebSocket; check the URL's scheme and port");
        Ok(answer)
    }

    /// Whether bytes are waiting for [`Self::resume`].
    pub fn is_blocked(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Whether the server has reset the connection, which shows without reading.
    pub fn is_reset(&self) -> bool {
        self.stream.peer_addr().is_err()
    }

    pub fn send(&mut self, bytes: &[u8]) {
        let frames = self.websocket.as_mut().map(|websocket| websocket.wrap(bytes));
        let (bytes, was_blocked) = (frames.as_deref().unwrap_or(bytes), self.is_blocked());
        if let Some(tls) = &mut self.tls {
            tls.encrypt(bytes, &mut self.unsent);
            if !was_blocked {
                self.resume();
            }
            return;
        }
        let written = if was_blocked { 0 } else { self.write(bytes) };
        self.unsent.extend_from_slice(&bytes[written..]);
    }

    /// Sends more of what is waiting.
    pub fn resume(&mut self) {
        let written = self.write(&self.unsent);
        self.unsent.drain(..written);
    }

    /// Writes what fits, and returns how much. A broken socket is left for the next read to report, since the server
    /// may have said why it closed.
    fn write(&self, bytes: &[u8]) -> usize {
        (&self.stream).write(bytes).unwrap_or(0)
    }

    /// Reads once, and calls `consume` to take the whole frames off the front of all that is unread.
    ///
    /// All sockets share one `buffer`, which therefore stays in the processor's cache.
    pub fn receive(&mut self, buffer: &mut [u8], consume: impl FnOnce(&mut &[u8]) -> Result<()>) -> Result<()> {
        self.receive_at_most(usize::MAX, buffer, consume).map(drop)
    }

    /// Does what [`Self::receive`] does, with a limit on the bytes to read, which must not be 0. Returns how many were
    /// read.
    pub fn receive_at_most(
        &mut self,
        most: usize,
        buffer: &mut [u8],
        consume: impl FnOnce(&mut &[u8]) -> Result<()>,
    ) -> Result<usize> {
        // TLS records are read into a part of the buffer that is so small that their plaintext always fits in the rest.
        let records_len = if self.tls.is_some() { buffer.len() / 3 - Tls::RECORD_BYTES } else { 0 };
        let (records, buffer) = buffer.split_at_mut(records_len);
        // A large frame is gathered where it is; moving it back and forth for each read would be quadratic.
        let is_large = self.partial.len() > buffer.len() / 2;
        let start = if is_large { 0 } else { self.partial.len() };
        let room = most.min(buffer.len() - start);
        let read = match &mut self.tls {
            None => self.stream.read(&mut buffer[start..][..room]).map(|count| (count, count)),
            Some(tls) => (self.stream.read(&mut records[..most.min(records_len)]))
                .and_then(|count| Ok((count, tls.decrypt(&records[..count], &mut buffer[start..])?))),
        };
        let read = read.and_then(|(count, len)| match &mut self.websocket {
            None => Ok((count, len)),
            Some(websocket) => Ok((count, websocket.unwrap(&mut buffer[start..][..len])?)),
        });
        let (count, end) = match read {
            Ok((0, _)) => {
                bail!(SlowConsumerError::Closed(
                    "the server closed a connection without saying why; see its log".into()
                ))
            }
            Ok((count, len)) => (count, start + len),
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(0),
            Err(error) => {
                bail!(SlowConsumerError::Closed(format!("a connection broke; see the server's log: {error}")))
            }
        };

        if is_large {
            self.partial.extend_from_slice(&buffer[..end]);
            let mut unread = &self.partial[..];
            consume(&mut unread)?;
            self.partial.drain(..self.partial.len() - unread.len());
        } else {
            buffer[..start].copy_from_slice(&self.partial);
            let mut unread = &buffer[..end];
            consume(&mut unread)?;
            unread.clone_into(&mut self.partial);
        }
        Ok(count)
    }

    /// Closes with a TCP reset, as a crashed client's host does.
    pub fn reset(self) -> nix::Result<()> {
        setsockopt(&self.stream, sockopt::Linger, &linger { l_onoff: 1, l_linger: 0 })
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
