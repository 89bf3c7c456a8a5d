//! A shard's UDP socket, and the operations that are under way on it.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::{io, mem};

use io_uring::types::{Fd, RecvMsgOut};
use io_uring::{cqueue, opcode};
use quinn_proto::Transmit;
use slab::Slab;
use socket2::SockAddr;
use tracing::info;

use super::UdpPort;
use super::ancillary::{CONTROL_BYTES, Control, read_address};
use crate::placement::ShardId;
use crate::shard::buffers::{Buffers, PACKETS};
use crate::shard::ring::{Completion, Ring, Token};
use crate::transport::quic::MAX_SEGMENTS;

/// The most sends that may be under way at once.
const MAX_SENDS: usize = 256;
const MAX_SPARE: usize = 32;

pub struct Packet<'a> {
    pub from: SocketAddr,
    pub to: Option<IpAddr>,
    pub bytes: &'a [u8],
}

/// It must be kept while it [is sending](Socket::is_sending).
pub struct Socket {
    pub port: UdpPort,
    fd: Fd,
    buffers: Buffers,
    /// How much room a receive leaves for an address and for control messages.
    layout: Box<libc::msghdr>,
    is_receiving: bool,
    sends: Slab<Box<Sending>>,
    spare: Vec<Vec<u8>>,
}

/// The memory that the kernel reads during a send.
struct Sending {
    header: libc::msghdr,
    piece: libc::iovec,
    to: SockAddr,
    control: [u8; CONTROL_BYTES],
    bytes: Vec<u8>,
    is_segmented: bool,
}

fn empty_header() -> libc::msghdr {
    // SAFETY: all zeros is a valid, empty `msghdr`.
    unsafe { mem::zeroed() }
}

impl Socket {
    pub fn open(port: UdpPort, shard: ShardId, ring: &Ring) -> io::Result<Self> {
        let mut layout = Box::new(empty_header());
        (layout.msg_namelen, layout.msg_controllen) = (size_of::<libc::sockaddr_in6>() as _, CONTROL_BYTES as _);
        let (fd, buffers) = (Fd(port.sockets[shard.index()].as_raw_fd()), Buffers::register(ring, PACKETS)?);
        Ok(Self { port, fd, buffers, layout, is_receiving: false, sends: Slab::new(), spare: Vec::new() })
    }

    /// Has packets complete on `ring`, until the buffers run out. That bounds a turn's share of them.
    pub fn receive(&mut self, ring: &mut Ring) {
        if !mem::replace(&mut self.is_receiving, true) {
            let receive = opcode::RecvMsgMulti::new(self.fd, &raw const *self.layout, PACKETS.id).build();
            // SAFETY: the kernel picks the buffers, which are never unmapped, and copies the layout at submission.
            // That and the socket are kept for as long as the shard runs.
            unsafe { ring.push(Token::Packets, receive) };
        }
    }

    pub fn on_received(&mut self, done: &Completion, mut take: impl FnMut(Packet<'_>)) {
        self.is_receiving = cqueue::more(done.flags);
        let result = done.result();
        if result.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::ENOBUFS)) {
            self.buffers.grow();
        }
        let Some(id) = cqueue::buffer_select(done.flags) else { return };
        // SAFETY: both come from this completion, which is handled once.
        let filled = unsafe { self.buffers.take(id, result.unwrap_or(0)) };
        if let Ok(message) = RecvMsgOut::parse(self.buffers.bytes(&filled), &self.layout)
            && let Some(from) = read_address(message.name_data())
        {
            let Control { segment, local } = Control::read(message.control_data());
            let packets = message.payload_data().chunks(segment.unwrap_or(usize::MAX));
            packets.for_each(|bytes| take(Packet { from, to: local, bytes }));
        }
        self.buffers.give_back(filled);
    }

    /// How many packets one send may hold.
    pub fn segments(&self) -> usize {
        if self.port.can_segment { MAX_SEGMENTS } else { 1 }
    }

    pub fn has_room(&self) -> bool {
        self.sends.len() < MAX_SENDS
    }

    pub fn is_sending(&self) -> bool {
        !self.sends.is_empty()
    }

    pub fn buffer(&mut self) -> Vec<u8> {
        self.spare.pop().unwrap_or_default()
    }

    pub fn recycle(&mut self, mut bytes: Vec<u8>) {
        if self.spare.len() < MAX_SPARE {
            bytes.clear();
            self.spare.push(bytes);
        }
    }

    pub fn send(&mut self, ring: &mut Ring, transmit: &Transmit, mut bytes: Vec<u8>) {
        let segment = transmit.segment_size.filter(|&size| size < transmit.size);
        let (control, control_len) = Control { segment, local: transmit.src_ip }.write();
        let piece = libc::iovec { iov_base: bytes[..transmit.size].as_mut_ptr().cast(), iov_len: transmit.size };
        let (to, is_segmented) = (transmit.destination.into(), segment.is_some());
        let key =
            self.sends.insert(Box::new(Sending { header: empty_header(), piece, to, control, bytes, is_segmented }));
        let Sending { header, piece, to, control, .. } = &mut *self.sends[key];
        (header.msg_name, header.msg_namelen) = (to.as_ptr().cast_mut().cast(), to.len());
        (header.msg_iov, header.msg_iovlen) = (piece, 1);
        (header.msg_control, header.msg_controllen) = (control.as_mut_ptr().cast(), control_len as _);
        // SAFETY: all that the header points to is on the heap, and `self.sends` keeps it until `on_sent`.
        unsafe { ring.push(Token::PacketsSent(key as u32), opcode::SendMsg::new(self.fd, header).build()) };
    }

    /// To QUIC, a send that failed is a loss like any other.
    pub fn on_sent(&mut self, key: u32, result: io::Result<usize>) {
        let sent = self.sends.remove(key as usize);
        // Any other error may be one peer's doing, such as a port of 0.
        if sent.is_segmented
            && result.is_err_and(|error| error.raw_os_error() == Some(libc::EIO))
            && mem::take(&mut self.port.can_segment)
        {
            info!("a network device cannot cut up UDP sends, so this shard's packets now go one by one");
        }
        self.recycle(sent.bytes);
    }
}
