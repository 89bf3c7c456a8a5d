//! One connection's transport, which the client's first byte chooses.

use std::net::IpAddr;
use std::sync::Arc;

use rustls::ServerConfig;

use super::records::Records;
use super::tls::Tls;

/// The type of a TLS handshake record. No protocol of the broker's starts with it.
const TLS_HANDSHAKE: u8 = 0x16;

pub struct Transport(State);

enum State {
    /// What the broker says before the client does, such as NATS's INFO, goes as it is.
    Undecided {
        config: Arc<ServerConfig>,
        allows_plain: bool,
    },
    Plain,
    /// Input is ignored, and the last words go as they are.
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
    /// The cause and the remedy, for the log.
    Failed(String),
}

/// Room to unwrap input in. A shard has one, so that an idle connection needs none.
#[derive(Default)]
pub struct Scratch {
    pub(super) wrapped: Vec<u8>,
    pub(super) plain: Vec<u8>,
}

impl Transport {
    pub fn new(tls: &Tls, peer: IpAddr) -> Self {
        Self(State::Undecided { config: tls.server_config(), allows_plain: tls.allows_plain(peer) })
    }

    /// Whether it will never again change a byte, so that it may be dropped.
    pub fn is_plain(&self) -> bool {
        matches!(self.0, State::Plain)
    }

    /// Whether output has to go through [`Transport::wrap`].
    pub fn wraps(&self) -> bool {
        matches!(self.0, State::Tls(_))
    }

    /// Takes the socket's bytes, split anywhere. Gives the protocol's, and what came after those.
    pub fn receive<'a>(&mut self, bytes: &'a [u8], scratch: &'a mut Scratch) -> (&'a [u8], Option<End>) {
        let mut end = None;
        if let (State::Undecided { config, allows_plain }, Some(&first)) = (&self.0, bytes.first()) {
            (self.0, end) = match first {
                TLS_HANDSHAKE => match Records::new(config.clone()) {
                    Ok(records) => (State::Tls(Box::new(records)), None),
                    Err(end) => (State::Refused, Some(end)),
                },
                _ if *allows_plain => (State::Plain, None),
                _ => (State::Refused, Some(End::PlainRefused)),
            };
        }
        match &mut self.0 {
            State::Plain => (bytes, None),
            State::Undecided { .. } | State::Refused => (&[], end),
            State::Tls(records) => {
                let end = records.receive(bytes, scratch);
                (&scratch.plain, end)
            }
        }
    }

    /// What it keeps between calls: input that is not yet whole, and its own bytes.
    pub fn held_bytes(&self) -> usize {
        if let State::Tls(records) = &self.0 { records.held_bytes() } else { 0 }
    }

    /// Whether it has bytes of its own to send, such as its part of a handshake.
    pub fn has_own_bytes(&self) -> bool {
        matches!(&self.0, State::Tls(records) if records.has_own_bytes())
    }

    /// Moves those bytes to `out`.
    pub fn take_own_bytes(&mut self, out: &mut Vec<u8>) {
        if let State::Tls(records) = &mut self.0 {
            records.take_own_bytes(out);
        }
    }

    /// Appends `bytes` to `out` as the socket is to have them. Returns false if they cannot be sent: before a
    /// handshake is done, and after a failure or [`Transport::close`].
    pub fn wrap(&mut self, bytes: &[u8], out: &mut Vec<u8>) -> bool {
        match &mut self.0 {
            State::Tls(records) => records.encrypt(bytes, out),
            _ => {
                out.extend_from_slice(bytes);
                true
            }
        }
    }

    /// Ends both directions. That may leave it with bytes of its own.
    pub fn close(&mut self) {
        match &mut self.0 {
            State::Tls(records) => records.close(),
            State::Undecided { .. } => self.0 = State::Refused,
            State::Plain | State::Refused => {}
        }
    }
}
