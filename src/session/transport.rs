//! What a connection's transport means for its session.

use std::net::SocketAddr;
use std::time::Instant;

use super::conversation::{Call, Close};
use super::{Endpoints, Protocol, Sessions, Stage, amqp, nats};
use crate::broker::Slot;
use crate::transport::Carrier;
use crate::transport::websocket::{Route, TLS_REQUIRED};
use crate::wire::native::CloseReason;

impl Sessions {
    pub fn set_carrier(&mut self, slot: Slot, carrier: Carrier) {
        self.session(slot).carrier = carrier;
    }

    /// Starts the protocol that a WebSocket request has asked for. Until then the connection is a native one, which
    /// says nothing first, so its handshake's time and memory are limited like any other's.
    pub fn upgrade(&mut self, slot: Slot, route: Route, local: SocketAddr) {
        self.broker.bar_guest(slot);
        let session = self.sessions[slot.index()].as_mut().expect("the slot is in use");
        match route {
            _ if session.stage != Stage::Handshake => {}
            Route::Native => {}
            Route::Nats => {
                (session.protocol, session.conversation) = (Protocol::Nats, Box::<nats::Nats>::default());
                self.broker.set_encoder(slot, Box::<nats::NatsEncoder>::default());
                let (broker, peer, scratch) = (&mut self.broker, session.address, &mut self.scratch);
                // Any TLS is beneath WebSocket, so INFO must not offer it.
                nats::greet(&mut Call { broker, slot, from: peer.ip(), scratch }, Endpoints { local, peer }, None);
            }
            Route::Amqp => {
                let (conversation, encoder) = amqp::Amqp::new();
                (session.protocol, session.conversation) = (Protocol::Amqp, Box::new(conversation));
                self.broker.set_encoder(slot, Box::new(encoder));
            }
        }
    }

    /// Counts what the transport keeps against the memory budget, until the next [`Sessions::receive`].
    pub fn hold_for_transport(&mut self, slot: Slot, bytes: usize) {
        let session = self.session(slot);
        if matches!(session.stage, Stage::Handshake | Stage::Open) {
            let held = session.input.len() + session.conversation.held_bytes();
            self.broker.hold_input(slot, held + bytes);
        }
    }

    /// Tells a client, in its own protocol, that it must use TLS.
    pub fn refuse_plain(&mut self, now: Instant, slot: Slot) {
        let text = match self.session(slot).carrier {
            Carrier::Ws => TLS_REQUIRED,
            _ => "this broker requires TLS; connect with corecast+tls://, tls:// for NATS, or amqps:// for AMQP",
        };
        self.close(now, slot, &Close::new(CloseReason::TLS_REQUIRED, text));
    }

    /// Closes a connection whose transport carries nothing more. `why` is for the log.
    pub fn transport_failed(&mut self, now: Instant, slot: Slot, why: &str) {
        self.close(now, slot, &Close::new(CloseReason::PROTOCOL_ERROR, why));
        // No answer to its last words can arrive.
        self.stop_awaiting_answer(slot);
    }
}
