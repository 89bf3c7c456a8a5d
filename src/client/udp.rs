//! A QUIC connection on a socket of its own, which never blocks. The load generator uses it too.

use std::io::{self, ErrorKind, IoSliceMut};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use quinn_proto::crypto::rustls::QuicClientConfig;
use quinn_proto::{ClientConfig, ConnectionError, ConnectionHandle, DatagramEvent, Endpoint, TransportErrorCode};
use quinn_udp::{RecvMeta, Transmit, UdpSocketState};

use super::{CloseReason, Disconnect, Fingerprint, Options, TlsError};
use crate::transport::quic::{ALPN, End, Link, MAX_SEGMENTS, Pools, SOCKET_BYTES, WINDOW_BYTES, transport_config};
use crate::transport::{pin, trust};

/// How often an idle client sends a packet. A broker that has restarted can say so only in answer to one, and it also
/// keeps a NAT's mapping alive.
const KEEP_ALIVE: Duration = Duration::from_secs(1);
/// The smallest receive window, which has room for a few packets and for any datagram.
const MIN_WINDOW: u32 = 8 * 1024;
/// The size of the buffer for [`Pipe::receive`]: the most that the kernel joins into one read.
pub const PACKET_BYTES: usize = 64 * 1024;

/// The certificates that a client trusts, and the one that it shows.
#[derive(Clone)]
pub struct Trust {
    ca_file: Option<PathBuf>,
    fingerprint: Option<Fingerprint>,
    identity: Option<(PathBuf, PathBuf)>,
}

impl Trust {
    pub fn new(options: &Options) -> Self {
        let identity = options.client_certificate.clone();
        Self { ca_file: options.ca_file.clone(), fingerprint: options.fingerprint, identity }
    }

    /// Loads the TLS settings. With no CA or fingerprint, any certificate on a loopback address is trusted, since plain
    /// TCP would need none there.
    pub fn load(&self, is_loopback: bool) -> Result<Arc<rustls::ClientConfig>, TlsError> {
        let identity = self.identity.as_ref().map(|(chain, key)| (chain.as_path(), key.as_path()));
        if self.fingerprint.is_some() || (is_loopback && self.ca_file.is_none()) {
            return pin::client_config(self.fingerprint, identity);
        }
        trust::client_config(self.ca_file.as_deref(), identity)
    }
}

/// A QUIC connection and its socket. Dropping it tells the broker, unless that packet is lost or held back by
/// congestion.
pub struct Pipe {
    socket: UdpSocket,
    state: UdpSocketState,
    endpoint: Endpoint,
    handle: ConnectionHandle,
    pub link: Link,
    packets: Vec<u8>,
    /// The error to report once the system has said that nothing listens at the broker's address.
    refusal: Option<Disconnect>,
}

impl Pipe {
    /// Starts the handshake. `window` is how much may wait unread, if that is to be less than usual.
    pub fn open(
        now: Instant,
        address: SocketAddr,
        name: &str,
        tls: &rustls::ClientConfig,
        window: Option<u32>,
    ) -> io::Result<Self> {
        let any = if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let socket = UdpSocket::bind(SocketAddr::new(any, 0))?;
        // Only a connected socket is told that a port is closed. Systems other than Linux refuse it a send that names
        // an address.
        if cfg!(target_os = "linux") {
            socket.connect(address)?;
        }
        let state = UdpSocketState::new((&socket).into())?;
        // A failure is ignored, since smaller buffers only lose more packets in a burst.
        _ = state.set_recv_buffer_size((&socket).into(), SOCKET_BYTES);
        _ = state.set_send_buffer_size((&socket).into(), SOCKET_BYTES);

        let mut tls = tls.clone();
        tls.alpn_protocols = vec![ALPN.into()];
        let mut config = ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls).map_err(io::Error::other)?));
        let window = window.map_or(WINDOW_BYTES, |bytes| bytes.max(MIN_WINDOW));
        let mut transport = transport_config(window, 0);
        transport.keep_alive_interval(Some(KEEP_ALIVE));
        config.transport_config(Arc::new(transport));
        let mut endpoint = Endpoint::new(Arc::default(), None, !state.may_fragment(), None);
        let (handle, connection) = endpoint.connect(now, config, address, name).map_err(io::Error::other)?;
        let link = Link::new(connection, window, &Pools::unlimited());
        Ok(Self { socket, state, endpoint, handle, link, packets: Vec::new(), refusal: None })
    }

    /// The socket, for the caller to wait on.
    pub fn socket(&self) -> &UdpSocket {
        &self.socket
    }

    /// Reads the packets that have arrived, up to a limit. It fails only with `WouldBlock`, if there were none.
    pub fn receive(&mut self, now: Instant, buffer: &mut [u8]) -> io::Result<()> {
        for round in 0..32 {
            let mut meta = [RecvMeta::default()];
            match self.state.recv((&self.socket).into(), &mut [IoSliceMut::new(buffer)], &mut meta) {
                Ok(_) => self.take_packets(now, &meta[0], &buffer[..meta[0].len]),
                Err(error) if error.kind() == ErrorKind::WouldBlock && round == 0 => return Err(error),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => self.note(error),
            }
        }
        self.process_events();
        Ok(())
    }

    fn take_packets(&mut self, now: Instant, meta: &RecvMeta, bytes: &[u8]) {
        for packet in bytes.chunks(meta.stride.max(1)) {
            let event = self.endpoint.handle(now, meta.addr, None, None, packet.into(), &mut Vec::new());
            if let Some(DatagramEvent::ConnectionEvent(_, event)) = event {
                self.link.connection.handle_event(event);
            }
        }
    }

    /// Acts on deadlines, and sends the packets that are ready. Call it after every other call, and at the time that it
    /// returns.
    pub fn flush(&mut self, now: Instant) -> Option<Instant> {
        if self.link.deadline().is_some_and(|deadline| deadline <= now) {
            self.link.expire(now);
            self.process_events();
        }
        loop {
            self.packets.clear();
            let segments = self.state.max_gso_segments().min(MAX_SEGMENTS);
            let Some(next) = self.link.transmit(now, segments, &mut self.packets) else { return self.link.deadline() };
            let (destination, segment_size, contents) =
                (next.destination, next.segment_size, &self.packets[..next.size]);
            let transmit = Transmit { destination, ecn: None, contents, segment_size, src_ip: None };
            if let Err(error) = self.state.try_send((&self.socket).into(), &transmit) {
                self.note(error);
            }
        }
    }

    /// Whether [`Pipe::read`] may have something.
    pub fn is_readable(&self) -> bool {
        self.link.is_readable() || self.refusal.is_some()
    }

    /// Appends frames to `out`, as [`Link::read`] does.
    pub fn read(&mut self, most: usize, out: &mut Vec<u8>) -> Result<(), Disconnect> {
        let start = out.len();
        match self.link.read(most, out) {
            Ok(()) => self.refusal.clone().filter(|_| out.len() == start).map_or(Ok(()), Err),
            Err(End::Finished) => Err(Disconnect::Ended),
            Err(End::Lost(error)) => Err(explain(&error)),
        }
    }

    /// Returns whether the handshake is done, or the reason why it never will be.
    pub fn is_open(&self) -> Result<bool, Disconnect> {
        self.link.lost().map(explain).or_else(|| self.refusal.clone()).map_or(Ok(self.link.is_established()), Err)
    }

    fn process_events(&mut self) {
        while let Some(event) = self.link.connection.poll_endpoint_events() {
            if let Some(answer) = self.endpoint.handle_event(self.handle, event) {
                self.link.connection.handle_event(answer);
            }
        }
        self.link.poll();
    }

    /// Records a socket error that means a closed port. QUIC treats any other error as a lost packet.
    fn note(&mut self, error: io::Error) {
        if error.kind() == ErrorKind::ConnectionRefused {
            let text = "nothing listens for UDP there; the broker needs --udp".into();
            self.refusal = Some(Disconnect::Io { kind: error.kind(), text });
        }
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        let now = Instant::now();
        self.link.close(now, 0, "");
        self.flush(now);
    }
}

fn explain(error: &ConnectionError) -> Disconnect {
    let is_tls = |code: TransportErrorCode| u64::from(code) >> 8 == 1;
    match error {
        ConnectionError::ApplicationClosed(close) => match u16::try_from(close.error_code.into_inner()) {
            Ok(code @ 1..) => {
                Disconnect::Broker { reason: CloseReason(code), text: String::from_utf8_lossy(&close.reason).into() }
            }
            _ => Disconnect::Ended,
        },
        ConnectionError::TransportError(error) if is_tls(error.code) => Disconnect::Certificate(format!(
            "the broker's certificate is not trusted ({}); give the fingerprint in its log (--fingerprint), or the \
             file of the CA that signed it for this name (--ca)",
            error.reason
        )),
        ConnectionError::ConnectionClosed(close) if is_tls(close.error_code) => Disconnect::Certificate(format!(
            "the broker refused the handshake ({}); give a client certificate that its client CA signed (--cert and \
             --key)",
            close.reason.escape_ascii()
        )),
        ConnectionError::Reset => Disconnect::Io {
            kind: ErrorKind::ConnectionReset,
            text: "the broker no longer knows the connection".into(),
        },
        _ => Disconnect::Io { kind: ErrorKind::ConnectionAborted, text: error.to_string() },
    }
}
