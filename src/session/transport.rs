//! What a connection's transport means for its session.

use std::time::Instant;

use super::conversation::Close;
use super::{Sessions, Stage};
use crate::broker::Slot;
use crate::wire::native::CloseReason;

impl Sessions {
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
        let text = "this broker requires TLS; connect with corecast+tls://, tls:// for NATS, or amqps:// for AMQP";
        self.close(now, slot, &Close::new(CloseReason::TLS_REQUIRED, text));
    }

    /// Closes a connection whose transport carries nothing more. `why` is for the log.
    pub fn transport_failed(&mut self, now: Instant, slot: Slot, why: &str) {
        self.close(now, slot, &Close::new(CloseReason::PROTOCOL_ERROR, why));
    }
}
