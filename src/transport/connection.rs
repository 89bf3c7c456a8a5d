//! One TCP connection's transport on the broker. It uses TLS if the client's first byte asks for that, and on the
//! WebSocket port it adds WebSocket above. The shard owns the socket.

use std::net::IpAddr;
use std::sync::Arc;

use rustls::ServerConfig;

use super::records::Records;
use super::tls::Tls;
use super::websocket::{self, Frames, Refusal, Route};
use crate::config::Origins;

/// The type of a TLS handshake record. No protocol of the broker's starts with it.
const TLS_HANDSHAKE: u8 = 0x16;
/// How much of a WebSocket frame is copied behind its head, so that the head needs no TLS record of its own.
const FIRST_RECORD_BYTES: usize = 2048;

pub struct Transport {
    state: State,
    websocket: Option<Box<websocket::Server>>,
}

/// The kind of transport that carries a connection's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Carrier {
    Tcp,
    Tls,
    Ws,
    Wss,
    Udp,
}

impl Carrier {
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Tls => "tls",
            Self::Ws => "ws",
            Self::Wss => "wss",
            Self::Udp => "udp",
        }
    }
}

enum State {
    /// The client has sent nothing yet. What the broker sends first, such as NATS's INFO, is not encrypted.
    Undecided {
        config: Arc<ServerConfig>,
        allows_plain: bool,
    },
    Plain,
    /// The connection is refused. Input is ignored, and the reason is sent without encryption.
    Refused,
    Tls(Box<Records>),
}

/// Why no more input will come through a transport. It is reported once.
#[derive(Debug, PartialEq, Eq)]
pub enum End {
    /// The client has closed its side in good order.
    Closed,
    /// The client speaks without TLS, and may not.
    PlainRefused,
    /// TLS or WebSocket has failed. The text has the cause and the remedy, for the log.
    Failed(String),
}

/// Buffers for decrypting and unmasking input. A shard's connections share one set, so that an idle connection needs
/// none.
#[derive(Default)]
pub struct Scratch {
    pub(super) wrapped: Vec<u8>,
    pub(super) plain: Vec<u8>,
}

impl Transport {
    pub fn new(tls: &Tls, peer: IpAddr) -> Self {
        let state = State::Undecided { config: tls.server_config(), allows_plain: tls.allows_plain(peer) };
        Self { state, websocket: None }
    }

    pub fn websocket(tls: Option<&Tls>, peer: IpAddr, origins: Origins) -> Self {
        let state = tls.map_or(State::Plain, |tls| Self::new(tls, peer).state);
        Self { state, websocket: Some(Box::new(websocket::Server::new(origins))) }
    }

    pub fn carrier(&self) -> Carrier {
        match (&self.state, &self.websocket) {
            (State::Tls(_), None) => Carrier::Tls,
            (State::Tls(_), Some(_)) => Carrier::Wss,
            (_, None) => Carrier::Tcp,
            (_, Some(_)) => Carrier::Ws,
        }
    }

    /// The protocol that a WebSocket request has asked for. It is given once, before any of that protocol's bytes.
    pub fn take_route(&mut self) -> Option<Route> {
        self.websocket.as_mut()?.take_route()
    }

    /// Whether the transport will never again change a byte, so that the caller may drop it.
    pub fn is_plain(&self) -> bool {
        matches!(self.state, State::Plain) && self.websocket.is_none()
    }

    /// Whether output has to go through [`Transport::wrap`].
    pub fn wraps(&self) -> bool {
        self.carrier() != Carrier::Tcp
    }

    /// Takes the socket's bytes, which may be split anywhere. Returns the protocol's bytes, and the reason if the input
    /// ends after them.
    pub fn receive<'a>(&mut self, bytes: &'a [u8], scratch: &'a mut Scratch) -> (&'a [u8], Option<End>) {
        let mut end = None;
        if let (State::Undecided { config, allows_plain }, Some(&first)) = (&self.state, bytes.first()) {
            (self.state, end) = match first {
                TLS_HANDSHAKE => match Records::new(config.clone()) {
                    Ok(records) => (State::Tls(Box::new(records)), None),
                    Err(end) => (State::Refused, Some(end)),
                },
                _ if *allows_plain => (State::Plain, None),
                _ => (State::Refused, Some(End::PlainRefused)),
            };
        }
        match (&mut self.state, &mut self.websocket) {
            (State::Plain, None) => return (bytes, None),
            (State::Plain, Some(_)) => bytes.clone_into(&mut scratch.plain),
            (State::Tls(records), _) => end = records.receive(bytes, scratch),
            (State::Undecided { .. } | State::Refused, websocket) => {
                if let (Some(websocket), Some(End::PlainRefused)) = (websocket, &end) {
                    websocket.refuse(&Refusal::Plain);
                }
                return (&[], end);
            }
        }
        let inner_end = self.websocket.as_mut().and_then(|websocket| websocket.receive(&mut scratch.plain));
        (&scratch.plain, inner_end.or(end))
    }

    /// The memory that the transport keeps between calls: incomplete input, and its own bytes that wait for the socket.
    pub fn held_bytes(&self) -> usize {
        let inner = self.websocket.as_ref().map_or(0, |websocket| websocket.held_bytes());
        inner + if let State::Tls(records) = &self.state { records.held_bytes() } else { 0 }
    }

    /// Whether the transport has bytes of its own to send, such as its part of a handshake.
    pub fn has_own_bytes(&self) -> bool {
        matches!(&self.state, State::Tls(records) if records.has_own_bytes())
            || self.websocket.as_ref().is_some_and(|websocket| websocket.has_own_bytes())
    }

    /// Moves the transport's own bytes to `out`.
    pub fn take_own_bytes(&mut self, out: &mut Vec<u8>) {
        if let State::Tls(records) = &mut self.state {
            records.take_own_bytes(out);
        }
        if let Some(websocket) = self.websocket.as_mut().filter(|websocket| websocket.has_own_bytes()) {
            self.state.wrap(&websocket.take_own_bytes(), out);
        }
    }

    /// Appends `bytes` to `out` as the socket is to have them. Returns false if they cannot be sent: before a
    /// handshake is done, and after a failure or [`Transport::close`].
    pub fn wrap(&mut self, bytes: &[u8], out: &mut Vec<u8>) -> bool {
        let Some(websocket) = &self.websocket else { return self.state.wrap(bytes, out) };
        if !websocket.is_open() {
            return false;
        }
        let mut first = [0; FIRST_RECORD_BYTES];
        let head_len = Frames::server_head(bytes.len(), &mut first);
        let (start, rest) = bytes.split_at(bytes.len().min(first.len() - head_len));
        first[head_len..][..start.len()].copy_from_slice(start);
        self.state.wrap(&first[..head_len + start.len()], out) && (rest.is_empty() || self.state.wrap(rest, out))
    }

    /// Ends both directions. The transport may then have bytes of its own to send, such as a close frame.
    pub fn close(&mut self) {
        if let Some(websocket) = &mut self.websocket {
            websocket.close();
            if let (State::Tls(records), true) = (&mut self.state, websocket.has_own_bytes()) {
                records.encrypt_as_own(&websocket.take_own_bytes());
            }
        }
        match &mut self.state {
            State::Tls(records) => records.close(),
            State::Undecided { .. } => self.state = State::Refused,
            State::Plain | State::Refused => {}
        }
    }
}

impl State {
    fn wrap(&mut self, bytes: &[u8], out: &mut Vec<u8>) -> bool {
        if let Self::Tls(records) = self {
            return records.encrypt(bytes, out);
        }
        out.extend_from_slice(bytes);
        true
    }
}
