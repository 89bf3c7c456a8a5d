//! A link owns an AMQP client's connection, and makes a new one whenever it breaks.

use std::time::Instant;

use fastrand::Rng;

use crate::protocol::Protocol;
use crate::simulator::server::Server;
use crate::simulator::wire::{Wires, take_some};
use crate::wire::amqp::methods::{Open, StartOk, TuneOk};
use crate::wire::amqp::{Frame, FrameError, Method, PREFACE};

pub const FRAME_MAX: usize = 4096;
/// The start of connection.close with the code 320.
const CONNECTION_FORCED: &[u8] = &[0, 10, 0, 50, 1, 64];

#[derive(Default)]
pub struct Link {
    pub wire: Option<usize>,
    pub output: Vec<u8>,
    input: Vec<u8>,
}

pub enum Event {
    Connected,
    /// It has the whole frames that have arrived, if any, and says whether any bytes moved.
    Received(Vec<u8>, bool),
}

impl Link {
    pub fn send<'m>(&mut self, channel: u16, method: impl Into<Method<'m>>) {
        method.into().put(channel, &mut self.output);
    }

    /// Connects if there is no connection, and otherwise sends and receives.
    pub fn drive(&mut self, (now, server, wires): (Instant, &mut Server, &mut Wires), rng: &mut Rng) -> Event {
        let Some(wire) = self.wire.filter(|&wire| !(wires[wire].is_closed && wires[wire].to_client.is_empty())) else {
            self.wire.into_iter().for_each(|wire| wires[wire].is_hung_up = true);
            let wire = Some(server.accept(now, Protocol::Amqp, wires, rng));
            *self = Self { wire, output: PREFACE.into(), input: Vec::new() };
            self.send(0, StartOk { mechanism: "ANONYMOUS", ..Default::default() });
            self.send(0, TuneOk { frame_max: FRAME_MAX as u32, ..Default::default() });
            self.send(0, Open { virtual_host: "/", ..Default::default() });
            return Event::Connected;
        };
        let input = take_some(&mut wires[wire].to_client, rng);
        let has_moved = !(input.is_empty() && self.output.is_empty());
        wires[wire].to_broker.append(&mut self.output);
        self.input.extend(input);
        let whole: usize = frames(&self.input).map(|frame| frame.size()).sum();
        // A node that does not serve closes the connection, which the client then makes anew.
        let is_unavailable = |frame: &Frame<'_>| {
            wires[wire].is_to_cluster && frame.channel == 0 && frame.payload.starts_with(CONNECTION_FORCED)
        };
        let served: usize = frames(&self.input).take_while(|it| !is_unavailable(it)).map(|frame| frame.size()).sum();
        if served < whole {
            (wires[wire].is_hung_up, self.wire) = (true, None);
        }
        Event::Received(self.input.drain(..served).collect(), has_moved)
    }

    pub fn cut(&mut self, wires: &mut Wires, rng: &mut Rng) {
        self.wire.take().into_iter().for_each(|wire| wires[wire].cut(rng));
    }
}

pub fn frames(mut bytes: &[u8]) -> impl Iterator<Item = Frame<'_>> {
    std::iter::from_fn(move || match Frame::parse(bytes, FRAME_MAX) {
        Err(FrameError::Need(_)) => None,
        frame => Some(frame.unwrap()).inspect(|frame| bytes = &bytes[frame.size()..]),
    })
}
