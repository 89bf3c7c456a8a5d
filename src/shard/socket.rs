//! Owns one TCP socket, and the operations that are under way on it. When to start them is left to the event loop.

use std::io;
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::AsRawFd;
use std::time::Instant;

use io_uring::opcode;
use io_uring::squeue::Flags;
use io_uring::types::Fd;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::SockRef;

use super::buffers::{Group, USUAL};
use super::layer::Layer;
use super::pace::Pace;
use super::ring::{Ring, Token};
use crate::connections::{Output, Slot};
use crate::context::budget::SEND_BYTES;

/// `IORING_RECVSEND_POLL_FIRST`: wait for data before the first attempt.
const POLL_FIRST: u16 = 1;

/// An output that is longer than this holds a large message, and is sent in parts so that no turn takes long.
pub const LONG_OUTPUT: usize = 2 * SEND_BYTES;
/// The first part is small, since hundreds of sockets may start on one message in the same turn.
const FIRST_PART: usize = 4 * 1024;

/// It has at most one receive and one send under way, and must be kept until [`Socket::is_done`].
///
/// A receive takes one buffer and is then asked for again. That bounds what a connection can take in a turn, and
/// to push back on a publisher is simply not to ask.
pub struct Socket {
    stream: TcpStream,
    slot: Slot,
    /// A receive is with the kernel, or input waits for its turn.
    pub reading: bool,
    /// The last receive left data in the socket.
    pub has_more: bool,
    /// Where its next receive, or the one under way, takes its buffer.
    pub group: Group,
    /// The connection's TLS or WebSocket, if it has either.
    pub layer: Option<Box<Layer>>,
    pace: Pace,
    sending: Option<Sending>,
    aborted: bool,
}

struct Sending {
    output: Output,
    sent: usize,
    /// The header and the vectors that the kernel reads, if the send has several pieces.
    pieces: Option<Box<(libc::msghdr, Vec<libc::iovec>)>>,
}

impl Socket {
    pub fn new(now: Instant, stream: TcpStream, slot: Slot, layer: Option<Box<Layer>>) -> Self {
        Self {
            stream,
            slot,
            reading: false,
            has_more: true,
            group: USUAL,
            layer,
            pace: Pace::new(now),
            sending: None,
            aborted: false,
        }
    }

    pub fn slot(&self) -> Slot {
        self.slot
    }

    pub fn local_address(&self) -> SocketAddr {
        self.stream.local_addr().unwrap_or(([0, 0, 0, 0], 0).into())
    }

    pub fn receive(&mut self, ring: &mut Ring, most: usize) {
        self.reading = true;
        let len = most.min(self.group.buffer_bytes);
        let receive = opcode::Recv::new(Fd(self.stream.as_raw_fd()), std::ptr::null_mut(), len as u32)
            .buf_group(self.group.id)
            .ioprio(if self.has_more { 0 } else { POLL_FIRST });
        // SAFETY: the kernel picks the buffer, and the socket is kept while `reading`.
        unsafe { ring.push(Token::Receive(self.slot), receive.build().flags(Flags::BUFFER_SELECT)) };
    }

    pub fn send(&mut self, ring: &mut Ring, output: Output) {
        assert!(self.sending.is_none(), "one send at a time");
        self.send_from(ring, output, 0);
    }

    /// Takes a send's result. Gives the output back once none of it is left to send, and whether all of it went.
    pub fn on_sent(&mut self, now: Instant, ring: &mut Ring, result: io::Result<usize>) -> Option<(Output, bool)> {
        let Sending { output, sent, .. } = self.sending.take()?;
        if let Some(unsent) = self.pace.count(now, *result.as_ref().unwrap_or(&0)) {
            // A socket that refuses keeps its limit, and works as before.
            let _ = socket2::SockRef::from(&self.stream).set_tcp_notsent_lowat(unsent);
        }
        match result {
            Ok(more @ 1..) if sent + more < output.len() => {
                self.send_from(ring, output, sent + more);
                None
            }
            // The receive reports a broken connection, after the input that came before the break.
            result => Some((output, result.is_ok_and(|more| more > 0))),
        }
    }

    fn send_from(&mut self, ring: &mut Ring, output: Output, sent: usize) {
        let (fd, sending) = (Fd(self.stream.as_raw_fd()), self.sending.insert(Sending { output, sent, pieces: None }));
        let len = part_len(sending.output.len(), sent);
        let first = sending.output.chunks(sent).next().unwrap_or_default();
        let entry = if first.len() >= len {
            opcode::Send::new(fd, first.as_ptr(), len as u32).flags(libc::MSG_NOSIGNAL).build()
        } else {
            let pieces = sending.output.chunks(sent).scan(len, |left, chunk| {
                let iov_len = chunk.len().min(*left);
                *left -= iov_len;
                (iov_len > 0).then_some(libc::iovec { iov_base: chunk.as_ptr().cast_mut().cast(), iov_len })
            });
            let mut pieces = Vec::from_iter(pieces.take(libc::UIO_MAXIOV as usize));
            // SAFETY: all zeros is a valid, empty `msghdr`.
            let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
            (header.msg_iov, header.msg_iovlen) = (pieces.as_mut_ptr(), pieces.len() as _);
            let (header, _) = &**sending.pieces.insert(Box::new((header, pieces)));
            opcode::SendMsg::new(fd, header).flags(libc::MSG_NOSIGNAL as u32).build()
        };
        // SAFETY: the bytes and the header are on the heap, and `self.sending` keeps them until `on_sent`.
        unsafe { ring.push(Token::Send(self.slot), entry) };
    }

    pub fn is_sending(&self) -> bool {
        self.sending.is_some()
    }

    /// Sends as much of a few last bytes as there is room for now.
    pub fn try_send(&self, bytes: &[u8]) {
        if !bytes.is_empty() {
            _ = SockRef::from(&self.stream).send_with_flags(bytes, libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL);
        }
    }

    /// Makes a receive that finds nothing report the end of the input.
    pub fn stop_receiving(&self) {
        let _ = self.stream.shutdown(Shutdown::Read);
    }

    pub fn finish(&self) {
        // This fails only if the connection is broken already, which the receive reports.
        let _ = self.stream.shutdown(Shutdown::Write);
    }

    /// Whether the kernel holds bytes that the peer has not yet confirmed.
    pub fn is_unacknowledged(&self) -> bool {
        let mut bytes: libc::c_int = 0;
        // SAFETY: this request writes one int, and the descriptor is open.
        unsafe { libc::ioctl(self.stream.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) == 0 && bytes > 0 }
    }

    /// Whether the peer has closed or reset the connection, however much of its input is unread.
    pub fn is_closed_by_peer(&self) -> bool {
        let mut wanted = [PollFd::new(&self.stream, PollFlags::RDHUP)];
        poll(&mut wanted, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }

    /// Makes what is under way complete at once.
    pub fn abort(&mut self) {
        self.aborted = true;
        let _ = self.stream.shutdown(Shutdown::Both);
    }

    pub fn is_aborted(&self) -> bool {
        self.aborted
    }

    pub fn is_done(&self) -> bool {
        self.aborted && !self.reading && self.sending.is_none()
    }
}

/// Says how much the next send takes of an output of `len` bytes, of which `sent` have gone.
fn part_len(len: usize, sent: usize) -> usize {
    match (len > LONG_OUTPUT, sent) {
        (false, _) => len - sent,
        (true, 0) => FIRST_PART,
        (true, _) => SEND_BYTES.min(len - sent),
    }
}
