//! Sends and receives native frames over one QUIC connection. The caller moves the packets and supplies the time.

use std::collections::VecDeque;
use std::slice;
use std::time::{Duration, Instant};

use bytes::Bytes;
use quinn_proto::{
    Connection, ConnectionError, Dir, Event, ReadError, StreamEvent, StreamId, Transmit, VarInt, WriteError,
};

use super::buffers::{BASE_BYTES, Lease, Pools, ReceiveWindow};
use super::{UNSENT_BYTES, WINDOW_BYTES};
use crate::wire::native::lossy::{Item, Merger, Sender, Splitter};

/// The longest that the loss of the last datagrams before a pause may go unreported.
const MARK_AFTER: Duration = Duration::from_millis(50);
/// The most stream data that is kept for retransmission, however large the congestion window is.
const MAX_UNACKNOWLEDGED: u64 = 4 * 1024 * 1024;

/// Why no more input will come.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum End {
    /// The peer has ended its stream.
    Finished,
    Lost(ConnectionError),
}

pub struct Link {
    pub connection: Connection,
    stream: Option<StreamId>,
    splitter: Splitter,
    merger: Merger,
    unread: Unread,
    receive_window: ReceiveWindow,
    /// The lease that covers the stream data which QUIC keeps until it is acknowledged.
    unacknowledged: Lease,
    /// The bytes that the stream has not yet had room for.
    unwritten: Bytes,
    /// The room in QUIC's queue of outgoing datagrams while it is empty, by which its emptiness is recognised.
    empty_space: usize,
    mark_at: Option<Instant>,
    is_readable: bool,
    is_finishing: bool,
    /// Whether the stream is finished, or has been stopped by the peer.
    is_shut: bool,
    /// Whether the peer has acknowledged the whole stream, or wants no more of it.
    is_delivered: bool,
    lost: Option<ConnectionError>,
}

/// Copies of the datagrams that wait to be read. In QUIC's own queue, each would keep its whole packet.
struct Unread {
    datagrams: VecDeque<Box<[u8]>>,
    bytes: usize,
    max_bytes: usize,
    lease: Lease,
}

impl Unread {
    /// The memory that one datagram takes beside its bytes.
    const OVERHEAD: usize = 48;

    /// How many entries an emptied queue keeps room for.
    const KEPT_ENTRIES: usize = 256;

    fn new(max_bytes: usize, pools: &Pools) -> Self {
        Self { datagrams: VecDeque::new(), bytes: 0, max_bytes, lease: Lease::new(&pools.datagrams) }
    }

    fn push(&mut self, datagram: &[u8]) {
        self.bytes += datagram.len() + Self::OVERHEAD;
        self.datagrams.push_back(datagram.into());
        while self.bytes > self.max_bytes.min(self.lease.max_size()) {
            self.pop();
        }
        self.lease.resize(self.bytes);
    }

    /// Gives each datagram to `take`, oldest first, and returns their memory to the pool.
    fn drain(&mut self, mut take: impl FnMut(&[u8])) {
        while let Some(datagram) = self.pop() {
            take(&datagram);
        }
        self.datagrams.shrink_to(Self::KEPT_ENTRIES);
        self.lease.resize(0);
    }

    fn pop(&mut self) -> Option<Box<[u8]>> {
        self.datagrams.pop_front().inspect(|datagram| self.bytes -= datagram.len() + Self::OVERHEAD)
    }
}

impl Link {
    /// Wraps a connection whose buffers are leased from `pools`. Beyond `window` bytes of unread datagrams, the oldest
    /// are lost.
    pub fn new(mut connection: Connection, window: u32, pools: &Pools) -> Self {
        let (own, peer) = match connection.side().is_client() {
            true => (Sender::Client, Sender::Broker),
            false => (Sender::Broker, Sender::Client),
        };
        Self {
            empty_space: connection.datagrams().send_buffer_space(),
            connection,
            stream: None,
            splitter: Splitter::new(own),
            merger: Merger::new(peer, WINDOW_BYTES as usize),
            unread: Unread::new(window as usize, pools),
            receive_window: ReceiveWindow::new(&pools.receive),
            unacknowledged: Lease::new(&pools.send),
            unwritten: Bytes::new(),
            mark_at: None,
            is_readable: false,
            is_finishing: false,
            is_shut: false,
            is_delivered: false,
            lost: None,
        }
    }

    /// Processes the events that packets and timeouts have caused.
    pub fn poll(&mut self) {
        while let Some(event) = self.connection.poll() {
            match event {
                Event::Stream(StreamEvent::Finished { .. } | StreamEvent::Stopped { .. }) => self.is_delivered = true,
                Event::Stream(StreamEvent::Opened { .. } | StreamEvent::Readable { .. }) | Event::DatagramReceived => {
                    self.is_readable = true;
                }
                Event::ConnectionLost { reason } => (self.lost, self.is_readable) = (Some(reason), true),
                _ => {}
            }
        }
        while let Some(datagram) = self.connection.datagrams().recv() {
            self.unread.push(&datagram);
        }
        if self.stream.is_none() && self.is_established() {
            let is_client = self.connection.side().is_client();
            let mut streams = self.connection.streams();
            self.stream = if is_client { streams.open(Dir::Bi) } else { streams.accept(Dir::Bi) };
        }
    }

    pub fn is_established(&self) -> bool {
        !self.connection.is_handshaking() && !self.connection.is_closed()
    }

    pub fn lost(&self) -> Option<&ConnectionError> {
        self.lost.as_ref()
    }

    /// Whether [`Link::read`] may have something.
    pub fn is_readable(&self) -> bool {
        self.is_readable
    }

    /// The memory of datagrams that wait for the stream.
    pub fn held_bytes(&self) -> usize {
        self.merger.held_bytes()
    }

    /// Appends the datagrams that have arrived, and up to `most` bytes of the stream. An end is reported only once
    /// there is nothing left to append.
    pub fn read(&mut self, mut most: usize, out: &mut Vec<u8>) -> Result<(), End> {
        let (start, mut end) = (out.len(), self.lost.clone().map(End::Lost));
        // Datagrams are read first, or a MARK that was sent behind them would declare them lost.
        self.unread.drain(|datagram| self.merger.take_datagram(datagram, out));
        if let Some(id) = self.stream {
            match self.connection.recv_stream(id).read(true) {
                Ok(mut chunks) => {
                    while most > 0 {
                        match chunks.next(most) {
                            Ok(Some(chunk)) => {
                                most -= chunk.bytes.len();
                                self.receive_window.on_read(chunk.bytes.len());
                                self.merger.take_stream(&chunk.bytes, out, |id| self.splitter.want(id));
                            }
                            Err(ReadError::Blocked) => break,
                            Ok(None) | Err(ReadError::Reset(_)) => {
                                end = Some(End::Finished);
                                break;
                            }
                        }
                    }
                    // The result only says whether to transmit, and the caller does that after every read.
                    let _ = chunks.finalize();
                }
                Err(_) => end = Some(End::Finished),
            }
        }
        self.is_readable = most == 0 || end.is_some();
        end.filter(|_| out.len() == start && most > 0).map_or(Ok(()), Err)
    }

    /// Fits the connection's receive window to the rate of reading. The broker calls this after each [`Link::read`].
    pub fn tune_receive_window(&mut self, now: Instant) {
        if let Some(size) = self.receive_window.next_size(now, self.connection.rtt(), WINDOW_BYTES as usize) {
            self.connection.set_receive_window(VarInt::from_u32(size as u32));
        }
    }

    /// Takes frames, which may be split anywhere. They are copied, so send no more while [`Link::is_backed_up`].
    pub fn send(&mut self, now: Instant, bytes: &[u8]) {
        let room = self.connection.datagrams().max_size().unwrap_or(0);
        self.splitter.feed(bytes, room);
        if self.splitter.needs_mark() {
            self.mark_at.get_or_insert(now + MARK_AFTER);
        }
        self.push();
    }

    /// Whether QUIC has yet to take some of what was sent.
    pub fn is_backed_up(&self) -> bool {
        !self.unwritten.is_empty() || self.splitter.peek().is_some()
    }

    /// Whether nothing more can be sent.
    pub fn is_broken(&self) -> bool {
        self.is_shut || self.connection.is_closed()
    }

    /// Ends the stream, behind what was sent.
    pub fn finish(&mut self) {
        self.splitter.mark();
        self.is_finishing = true;
    }

    /// Whether the peer may still be missing some of the stream, or its end.
    pub fn is_unacknowledged(&self) -> bool {
        self.stream.is_some() && !self.is_delivered && !self.connection.is_closed()
    }

    /// Closes the connection and abandons all that has not arrived. `code` is 0, or a reason as in CLOSING.
    pub fn close(&mut self, now: Instant, code: u16, text: &'static str) {
        self.connection.close(now, VarInt::from(code), Bytes::from_static(text.as_bytes()));
    }

    /// Puts up to `segments` packets of one size in `buffer`, which must be empty.
    pub fn transmit(&mut self, now: Instant, segments: usize, buffer: &mut Vec<u8>) -> Option<Transmit> {
        self.push();
        self.connection.poll_transmit(now, segments, buffer)
    }

    pub fn deadline(&mut self) -> Option<Instant> {
        self.connection.poll_timeout().into_iter().chain(self.mark_at).min()
    }

    pub fn expire(&mut self, now: Instant) {
        if self.mark_at.take_if(|at| *at <= now).is_some() {
            self.splitter.mark();
        }
        self.connection.handle_timeout(now);
    }

    /// Hands QUIC what it can send soon.
    pub fn push(&mut self) {
        let Some(id) = self.stream.filter(|_| !self.is_broken()) else { return };
        while self.write_rest(id) {
            let space = self.connection.datagrams().send_buffer_space();
            match self.splitter.peek() {
                // QUIC fills the gaps between datagrams from the stream, which would then overtake them.
                Some(Item::Stream(_)) if space < self.empty_space => return,
                Some(Item::Datagram(datagram)) if space < datagram.len() => return,
                _ => {}
            }
            match self.splitter.pop() {
                Some(Item::Stream(bytes)) => self.unwritten = bytes.into(),
                // If the path's MTU has shrunk since the datagram was made, sending fails, and that counts as a loss.
                Some(Item::Datagram(datagram)) => _ = self.connection.datagrams().send(datagram.into(), false),
                None if self.is_finishing => {
                    self.is_shut = true;
                    self.is_delivered |= self.connection.send_stream(id).finish().is_err();
                    return;
                }
                None => return,
            }
        }
    }

    /// Writes as much of `unwritten` as the stream takes, and returns whether that was all of it.
    ///
    /// quinn takes bytes only while it holds less than its send window. So the smallest window under which it takes
    /// some is a bound on what it holds, and that is what is leased.
    fn write_rest(&mut self, id: StreamId) -> bool {
        // The send window includes what is in flight, so only `UNSENT_BYTES` can wait in quinn without being sent.
        let in_flight = self.connection.congestion_state().window().min(MAX_UNACKNOWLEDGED) as usize;
        let largest = (in_flight + UNSENT_BYTES).min(self.unacknowledged.max_size());
        let mut window = 0;
        while !self.unwritten.is_empty() && window < largest {
            window = (2 * window).max(BASE_BYTES).min(largest);
            self.connection.set_send_window(window as u64);
            match self.connection.send_stream(id).write_chunks(slice::from_mut(&mut self.unwritten)) {
                Ok(_) => self.unacknowledged.resize(window),
                Err(WriteError::Blocked) => {}
                Err(WriteError::Stopped(_) | WriteError::ClosedStream) => {
                    self.is_shut = true;
                    break;
                }
            }
        }
        self.unwritten.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_unread_datagrams_give_way_however_small_they_are() {
        let mut unread = Unread::new(150, &Pools::default());
        (0..=u8::MAX).for_each(|number| unread.push(&[number]));
        let kept = Vec::from_iter(std::iter::from_fn(|| unread.pop()).map(|datagram| datagram[0]));
        assert_eq!((kept, unread.bytes), (vec![253, 254, 255], 0));
    }

    #[test]
    fn unread_datagrams_share_a_pool_and_reading_them_refills_it() {
        let pools = Pools::default();
        pools.limit(16 * 2 * BASE_BYTES);
        let [mut first, mut second] = [(); 2].map(|()| Unread::new(WINDOW_BYTES as usize, &pools));
        let flood = |unread: &mut Unread| {
            (0..500).for_each(|_| unread.push(&[0; 1024 - Unread::OVERHEAD]));
            unread.bytes / BASE_BYTES
        };
        assert_eq!((flood(&mut first), flood(&mut second)), (3, 1));
        first.drain(|_| ());
        assert_eq!(flood(&mut second), 3);
    }
}
