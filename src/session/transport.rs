//! Applies a transport's events to its session: a WebSocket upgrade, a missing TLS and a failure. The transport's bytes
//! are left to `crate::transport`.

use std::net::SocketAddr;
use std::time::Instant;

use super::sessions::{Sessions, Stage};
use crate::connections::Slot;
use crate::protocol::{self, Close, Endpoints};
use crate::transport::Carrier;
use crate::transport::websocket::{Route, TLS_REQUIRED};
use crate::wire::native::CloseReason;

impl Sessions {
    pub fn set_carrier(&mut self, slot: Slot, carrier: Carrier) {
        self.session(slot).origin.carrier = carrier;
    }

    /// Starts the protocol that a WebSocket request has asked for. Until then the connection is a native one, which
    /// says nothing first, so its handshake's time and memory are limited like any other's.
    pub fn upgrade(&mut self, slot: Slot, route: Route, local: SocketAddr) {
        let (conversation, encoder) = self.protocols.start(route.into());
        let (session, mut call) = self.call(slot);
        call.broker.bar_guest();
        if session.stage == Stage::Handshake {
            call.broker.set_encoder(encoder);
            // Any TLS is beneath WebSocket, so the greeting must not offer it.
            conversation.greet(&mut call, Endpoints { local, peer: session.origin.address }, None);
            (session.origin.protocol, session.conversation) = (route.into(), conversation);
        }
    }

    /// Counts what the transport keeps against the memory budget, until the next [`Sessions::receive`].
    pub fn hold_for_transport(&mut self, slot: Slot, bytes: usize) {
        let session = self.session(slot);
        if matches!(session.stage, Stage::Handshake | Stage::Open) {
            let held = session.input.held_bytes() + session.conversation.held_bytes();
            self.handle(slot).hold_input(held + bytes);
        }
    }

    /// Tells a client, in its own protocol, that it must use TLS.
    pub fn refuse_plain(&mut self, now: Instant, slot: Slot) {
        let text = match self.session(slot).origin.carrier {
            Carrier::Ws => TLS_REQUIRED,
            _ => protocol::TLS_REQUIRED,
        };
        self.close(now, slot, &Close::new(CloseReason::TLS_REQUIRED, text));
    }

    /// Closes a connection whose transport carries nothing more. `why` is for the log.
    pub fn transport_failed(&mut self, now: Instant, slot: Slot, why: &str) {
        self.close(now, slot, &Close::new(CloseReason::PROTOCOL_ERROR, why));
        // The client can no longer answer the closing frame.
        self.stop_awaiting_answer(slot);
    }
}
