//! What a listener offers, and how its connections begin.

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
    /// What a connection's session starts as.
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

    /// All that is said to a connection for which there is no room.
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
