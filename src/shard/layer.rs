//! Runs TLS and WebSocket between a connection's socket and its session. Their formats are left to `transport`, and a
//! plain connection bypasses all this.

use std::mem;
use std::time::Instant;

use super::ring::Ring;
use super::socket::Socket;
use crate::broker::Broker;
use crate::broker::Handle;
use crate::connections::{Output, OutputPool};
use crate::session::Sessions;
use crate::transport::{End, Scratch, Transport};

/// The most to wrap for one send. An outbox's buffer fits, so only large messages go in parts, and a receiver that
/// stalls holds no copy of a whole one.
const WRAP_BYTES: usize = 576 * 1024;
/// What answering a handshake costs, in bytes of input, so that a crowd of new clients cannot fill a turn.
const HANDSHAKE_COST: usize = 64 * 1024;

/// A connection's transport, and how far its output has come.
pub struct Layer {
    transport: Transport,
    /// The session's output, until the socket has taken all of it, and how much of it has been wrapped.
    output: Option<(Output, usize)>,
    /// The memory of the wrapped bytes that the socket is sending, if it is.
    in_flight: Option<usize>,
    /// A send has failed, so nothing may follow it.
    is_broken: bool,
    /// The sending side is to be closed behind what is left.
    is_finishing: bool,
}

impl Layer {
    pub fn new(transport: Transport) -> Box<Self> {
        Box::new(Self { transport, output: None, in_flight: None, is_broken: false, is_finishing: false })
    }
}

/// The buffers that a shard's layers share.
#[derive(Default)]
pub struct Layers {
    scratch: Scratch,
    pool: OutputPool,
}

impl Layers {
    /// Takes what a socket has received to its session.
    #[inline]
    pub fn receive(
        &mut self,
        now: Instant,
        socket: &mut Socket,
        ring: &mut Ring,
        sessions: &mut Sessions,
        bytes: &[u8],
    ) {
        let slot = socket.slot();
        let Some(mut layer) = socket.layer.take() else { return sessions.receive(now, slot, bytes) };
        let (plain, end) = layer.transport.receive(bytes, &mut self.scratch);
        sessions.set_carrier(slot, layer.transport.carrier());
        if let Some(route) = layer.transport.take_route() {
            sessions.upgrade(slot, route, socket.local_address());
        }
        sessions.receive(now, slot, plain);
        match end {
            // The session may not have used all its input yet. It hears of the end when it next asks to read.
            Some(End::Closed) => socket.stop_receiving(),
            Some(End::PlainRefused) => sessions.refuse_plain(now, slot),
            Some(End::Failed(why)) => sessions.transport_failed(now, slot, &why),
            None => {}
        }
        if layer.transport.has_own_bytes() {
            sessions.broker.count_input(HANDSHAKE_COST);
            self.send_own(&mut layer, socket, ring);
        }
        sessions.hold_for_transport(slot, layer.transport.held_bytes());
        socket.layer = Some(layer).filter(|layer| !layer.transport.is_plain());
    }

    /// Starts sending a session's output, or gives it back if it can never be sent.
    #[inline]
    pub fn send(
        &mut self,
        socket: &mut Socket,
        ring: &mut Ring,
        broker: &mut Broker,
        output: Output,
    ) -> Option<Output> {
        if output.is_empty() || socket.is_aborted() {
            return Some(output);
        }
        let Some(mut layer) = socket.layer.take_if(|layer| layer.transport.wraps()) else {
            socket.send(ring, output);
            return None;
        };
        let wrapped_len = output.len().min(WRAP_BYTES);
        layer.output = Some((output, 0));
        let unsent = self.send_next(&mut layer, socket, ring);
        Handle::new(broker, socket.slot()).hold_output(wrapped_len.max(layer.in_flight.unwrap_or(0)));
        socket.layer = Some(layer);
        unsent
    }

    /// Takes what [`Socket::on_sent`] gave. Gives the session's output back once none of it is left to send, and
    /// whether the socket took all of it.
    #[inline]
    pub fn on_sent(&mut self, socket: &mut Socket, ring: &mut Ring, sent: (Output, bool)) -> Option<(Output, bool)> {
        let Some(mut layer) = socket.layer.take() else { return Some(sent) };
        layer.is_broken |= !sent.1;
        let done = if layer.in_flight.take().is_some() {
            self.pool.put(sent.0);
            layer.output.take_if(|(output, wrapped)| *wrapped == output.len()).map(|(output, _)| (output, sent.1))
        } else {
            Some(sent)
        };
        let unsent = self.send_next(&mut layer, socket, ring);
        socket.layer = Some(layer);
        done.or(unsent.map(|output| (output, false)))
    }

    /// Closes the sending side, once the transport has sent its closing message.
    pub fn finish(&mut self, socket: &mut Socket, ring: &mut Ring) {
        let Some(mut layer) = socket.layer.take() else { return socket.finish() };
        layer.transport.close();
        layer.is_finishing = true;
        self.send_own(&mut layer, socket, ring);
        socket.layer = Some(layer);
    }

    /// Closes the socket, and first sends the transport's closing message if that needs no waiting.
    pub fn abort(socket: &mut Socket) {
        if !socket.is_sending()
            && let Some(mut layer) = socket.layer.take().filter(|layer| !layer.is_broken)
        {
            let mut words = Vec::new();
            layer.transport.close();
            layer.transport.take_own_bytes(&mut words);
            socket.try_send(&words);
        }
        socket.abort();
    }

    fn send_own(&mut self, layer: &mut Layer, socket: &mut Socket, ring: &mut Ring) {
        let unsent = self.send_next(layer, socket, ring);
        assert!(unsent.is_none(), "an output waits only behind a send");
    }

    /// Starts the next send, unless one is under way. Gives back an output that can never be sent.
    fn send_next(&mut self, layer: &mut Layer, socket: &mut Socket, ring: &mut Ring) -> Option<Output> {
        if socket.is_sending() {
            return None;
        }
        let (mut bytes, mut is_wrapped) = (self.pool.take(), false);
        if !layer.is_broken && !socket.is_aborted() {
            layer.transport.take_own_bytes(bytes.bytes());
            if let Some((output, wrapped)) = &mut layer.output {
                is_wrapped = wrap_part(&mut layer.transport, output, wrapped, bytes.bytes());
                // A transport that can wrap no more, as when its keys are used up, is closed so that the client does
                // not wait on it.
                layer.is_finishing |= !is_wrapped;
            }
        }
        if bytes.is_empty() {
            self.pool.put(bytes);
            if mem::take(&mut layer.is_finishing) {
                socket.finish();
            }
        } else {
            layer.in_flight = Some(bytes.capacity());
            socket.send(ring, bytes);
        }
        layer.output.take_if(|_| !is_wrapped).map(|(output, _)| output)
    }
}

/// Wraps the next part of `output`, and adds its length to `wrapped`.
fn wrap_part(transport: &mut Transport, output: &Output, wrapped: &mut usize, out: &mut Vec<u8>) -> bool {
    let limit = *wrapped + WRAP_BYTES;
    for chunk in output.chunks(*wrapped) {
        let part = &chunk[..chunk.len().min(limit - *wrapped)];
        if part.is_empty() {
            break;
        }
        if !transport.wrap(part, out) {
            return false;
        }
        *wrapped += part.len();
    }
    true
}
