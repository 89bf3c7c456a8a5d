//! Owns a shard's TLS connections to the other nodes. They are dialed and greeted elsewhere, and come here to carry frames.

use std::collections::BTreeMap;
use std::io::{self, BufRead, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsRawFd;

use bytes::BytesMut;
use io_uring::opcode;
use io_uring::types::Fd;
use slab::Slab;
use tokio::sync::oneshot;
use tracing::warn;

use super::ring::{Ring, Token};
use crate::catalog::NodeId;
use crate::cluster;
use crate::cluster::frame::{BadFrame, LinkKind};

/// A link takes no more frames while this much waits behind the send that is under way.
const MAX_OUTPUT: usize = 1024 * 1024;

/// A connection whose two ends have agreed on what it is for.
pub struct NewLink {
    pub node: NodeId,
    pub kind: LinkKind,
    pub stream: TcpStream,
    pub tls: rustls::Connection,
    /// It is dropped with the link, which tells the dialer to make another.
    pub alive: Option<oneshot::Sender<()>>,
}

#[derive(Default)]
pub struct Links {
    /// A link that has been closed stays here until the kernel has finished with its buffers.
    all: Slab<Link>,
    open: BTreeMap<(NodeId, LinkKind), usize>,
    queues: cluster::LinkQueues,
}

struct Link {
    new: NewLink,
    /// What the kernel receives into, and the decrypted bytes that are not yet a whole frame.
    received: Box<[u8]>,
    input: BytesMut,
    /// The frames that are yet to be encrypted, and the records that are being sent, of which `sent` bytes have gone.
    output: Vec<u8>,
    sending: Vec<u8>,
    sent: usize,
    is_receiving: bool,
}

/// What a link's completion means for the cluster.
pub trait Receiver {
    /// Takes the whole frames off what a link has brought.
    fn on_input(&mut self, node: NodeId, kind: LinkKind, input: &mut BytesMut) -> Result<(), BadFrame>;

    fn set_link(&mut self, node: NodeId, kind: LinkKind, is_up: bool);
}

impl cluster::Links for Links {
    fn queues(&mut self) -> &mut cluster::LinkQueues {
        &mut self.queues
    }
    fn output(&mut self, node: NodeId, link: LinkKind) -> Option<&mut Vec<u8>> {
        Some(&mut self.all[*self.open.get(&(node, link))?].output).filter(|output| output.len() < MAX_OUTPUT)
    }
}

impl Links {
    /// Takes a link in the place of any earlier one, whose other end may be gone without a word.
    pub fn adopt(&mut self, ring: &mut Ring, mut new: NewLink, receiver: &mut impl Receiver) {
        let (node, kind) = (new.node, new.kind);
        self.open.get(&(node, kind)).copied().into_iter().for_each(|old| self.close(old, receiver));
        new.tls.set_buffer_limit(None);
        let received = vec![0; if kind == LinkKind::Control { 4096 } else { 256 * 1024 }].into();
        let (input, output, sending, sent, is_receiving) = Default::default();
        let key = self.all.insert(Link { new, received, input, output, sending, sent, is_receiving });
        self.open.insert((node, kind), key);
        receiver.set_link(node, kind, true);
        // The greeting may have been read together with the first frames.
        self.take_input(ring, key, 0, receiver);
    }

    pub fn on_received(
        &mut self,
        ring: &mut Ring,
        key: usize,
        result: io::Result<usize>,
        receiver: &mut impl Receiver,
    ) {
        self.all[key].is_receiving = false;
        match result {
            Ok(len @ 1..) if self.is_open(key) => self.take_input(ring, key, len, receiver),
            _ => self.close(key, receiver),
        }
    }

    pub fn on_sent(&mut self, ring: &mut Ring, key: usize, result: io::Result<usize>, receiver: &mut impl Receiver) {
        let (is_open, link) = (self.is_open(key), &mut self.all[key]);
        link.sent += *result.as_ref().unwrap_or(&0);
        let is_working = is_open && matches!(result, Ok(1..));
        if is_working && link.sent < link.sending.len() {
            return link.send(ring, key);
        }
        link.sending.clear();
        link.sending.shrink_to(4 * MAX_OUTPUT);
        if !is_working {
            self.close(key, receiver);
        }
    }

    /// Starts to send what each link has gathered, unless it is sending already.
    pub fn flush(&mut self, ring: &mut Ring) {
        for &key in self.open.values() {
            let link = &mut self.all[key];
            if link.sending.is_empty() && !link.output.is_empty() {
                link.encrypt();
                link.send(ring, key);
            }
        }
    }

    fn is_open(&self, key: usize) -> bool {
        let NewLink { node, kind, .. } = self.all[key].new;
        self.open.get(&(node, kind)) == Some(&key)
    }

    fn take_input(&mut self, ring: &mut Ring, key: usize, len: usize, receiver: &mut impl Receiver) {
        let link = &mut self.all[key];
        if link.decrypt(len).is_err() {
            return self.close(key, receiver);
        }
        match link.pass_frames(receiver) {
            Ok(()) => link.receive(ring, key),
            Err(error) => {
                let from = link.new.stream.peer_addr().map(|it| it.to_string()).unwrap_or_default();
                warn!(from, "closing the link to a node, since {error}; see that every node runs this release");
                self.close(key, receiver);
            }
        }
    }

    fn close(&mut self, key: usize, receiver: &mut impl Receiver) {
        let (is_open, link) = (self.is_open(key), &mut self.all[key]);
        if is_open {
            // This makes what is under way complete at once.
            _ = link.new.stream.shutdown(Shutdown::Both);
            self.open.remove(&(link.new.node, link.new.kind));
            receiver.set_link(link.new.node, link.new.kind, false);
        }
        if !link.is_receiving && link.sending.is_empty() {
            self.all.remove(key);
        }
    }
}

impl Link {
    fn receive(&mut self, ring: &mut Ring, key: usize) {
        self.is_receiving = true;
        let receive =
            opcode::Recv::new(Fd(self.new.stream.as_raw_fd()), self.received.as_mut_ptr(), self.received.len() as u32);
        // SAFETY: the buffer is on the heap, and the link is kept while `is_receiving`.
        unsafe { ring.push(Token::LinkReceive(key as u32), receive.build()) };
    }

    fn send(&mut self, ring: &mut Ring, key: usize) {
        let rest = &self.sending[self.sent..];
        let send = opcode::Send::new(Fd(self.new.stream.as_raw_fd()), rest.as_ptr(), rest.len() as u32);
        // SAFETY: the bytes are on the heap, and stay as they are while `sending` is not empty, for which the link is kept.
        unsafe { ring.push(Token::LinkSend(key as u32), send.flags(libc::MSG_NOSIGNAL).build()) };
    }

    fn encrypt(&mut self) {
        // Going in pieces keeps rustls's copies of the bytes in the processor's cache.
        for piece in self.output.chunks(64 * 1024) {
            self.new.tls.writer().write_all(piece).expect("the buffer has no limit");
            while self.new.tls.wants_write() {
                self.new.tls.write_tls(&mut self.sending).expect("a vector takes any bytes");
            }
        }
        self.sent = 0;
        self.output.clear();
        self.output.shrink_to(4 * MAX_OUTPUT);
    }

    fn decrypt(&mut self, len: usize) -> io::Result<()> {
        let (mut bytes, tls) = (&self.received[..len], &mut self.new.tls);
        self.input.reserve(len);
        loop {
            let mut left = tls.process_new_packets().map_err(io::Error::other)?.plaintext_bytes_to_read();
            while left > 0 {
                let mut reader = tls.reader();
                let (plain, before) = (reader.fill_buf()?, self.input.len());
                self.input.extend_from_slice(plain);
                reader.consume(self.input.len() - before);
                left -= self.input.len() - before;
            }
            if bytes.is_empty() {
                return Ok(());
            }
            if tls.read_tls(&mut bytes)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
    }

    fn pass_frames(&mut self, receiver: &mut impl Receiver) -> Result<(), BadFrame> {
        let before = self.input.len();
        receiver.on_input(self.new.node, self.new.kind, &mut self.input)?;
        // One large frame must not leave the buffer large.
        if before > 4 * MAX_OUTPUT && self.input.len() < before {
            self.input = BytesMut::from(&self.input[..]);
        }
        Ok(())
    }
}
