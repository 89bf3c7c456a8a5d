//! A peer owns a native client's engine, and drives it over a simulated connection.

use std::time::Instant;

use fastrand::Rng;

use super::server::Server;
use super::wire::{Wires, take_some};
use crate::client::engine::{Engine, Link};
use crate::client::{Disconnect, Options};
use crate::protocol::Protocol;

pub struct Peer {
    pub engine: Engine,
    wire: Option<usize>,
}

impl Peer {
    pub fn new(now: Instant, rng: &mut Rng) -> Self {
        let options = Options::new().retry_first_connect(std::time::Duration::MAX);
        Self { engine: Engine::new(now, "broker", options, rng.u128(..)).unwrap(), wire: None }
    }

    /// Dials, sends and receives, as the real driver does. Says whether any bytes moved.
    pub fn drive(&mut self, now: Instant, server: Option<&mut Server>, wires: &mut Wires, rng: &mut Rng) -> bool {
        self.engine.expire(now);
        let (Link::Open, Some(wire)) = (self.engine.link(), self.wire) else {
            self.wire.take().into_iter().for_each(|wire| wires[wire].is_hung_up = true);
            let (Link::Dial(_), Some(server)) = (self.engine.link(), server) else { return false };
            self.wire = Some(server.accept(now, Protocol::Native, wires, rng));
            self.engine.opened();
            return true;
        };
        let (wire, mut output) = (&mut wires[wire], Vec::new());
        self.engine.transmit(now, &mut output);
        wire.to_broker.extend_from_slice(&output);
        let input = take_some(&mut wire.to_client, rng);
        if !input.is_empty() {
            self.engine.receive(now, &input);
        } else if wire.is_closed {
            self.engine.failed(now, Disconnect::Ended);
        }
        !(input.is_empty() && output.is_empty())
    }

    /// Breaks the connection, which the client notices at once.
    pub fn cut(&mut self, now: Instant, wires: &mut Wires, rng: &mut Rng) {
        if let Some(wire) = self.wire.take() {
            wires[wire].cut(rng);
            self.engine.failed(now, Disconnect::Ended);
        }
    }

    pub fn wire(&self) -> Option<usize> {
        self.wire
    }

    pub fn is_on(&self, wire: usize) -> bool {
        self.wire == Some(wire)
    }
}
