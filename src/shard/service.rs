//! Says which protocol and transport a listener's connections start with.

use std::fmt;
use std::net::IpAddr;

use crate::protocol::{Endpoints, Protocol};
use crate::session::Sessions;
use crate::transport::Transport;
use crate::transport::websocket::Refusal;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    Bare(Protocol),
    /// Each request chooses its protocol.
    WebSocket,
}

impl Service {
    /// Returns the protocol that a new connection's session starts with.
    pub(super) fn protocol(self) -> Protocol {
        match self {
            Self::Bare(protocol) => protocol,
            Self::WebSocket => Protocol::Native,
        }
    }

    pub(super) fn transport(self, sessions: &Sessions, peer: IpAddr) -> Option<Transport> {
        let (tls, origins) = (sessions.tls.as_ref(), &sessions.broker.catalog().configured().websocket_origins);
        match self {
            Self::Bare(_) => tls.map(|tls| Transport::new(tls, peer)),
            Self::WebSocket => Some(Transport::websocket(tls, peer, origins.clone())),
        }
    }

    /// Returns the bytes that refuse a connection when the broker has too many.
    pub(super) fn turn_away(self, sessions: &Sessions, endpoints: Endpoints, text: &'static str) -> Vec<u8> {
        match self {
            Self::Bare(protocol) => sessions.turn_away(protocol, endpoints, text),
            Self::WebSocket => Refusal::Full(text).response(),
        }
    }
}

impl fmt::Display for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bare(protocol) => protocol.fmt(f),
            Self::WebSocket => f.write_str("websocket"),
        }
    }
}
