//! Does the engine's I/O for a `corecast+udp://` connection.

use std::io;
use std::net::SocketAddr;
use std::time::Instant;

use tokio::io::Interest;
use tokio::net::{UdpSocket, lookup_host};
use tokio::task::yield_now;
use tokio::time::sleep_until;

use super::{Driver, now, read_bytes};
use crate::client::Disconnect;
use crate::client::engine::{Engine, Link, ServerUrl};
use crate::client::udp::{PACKET_BYTES, Pipe, Trust};

pub struct Udp {
    pipe: Pipe,
    /// A clone of the pipe's socket that is registered with tokio, to wait for packets.
    watch: UdpSocket,
    buffer: Vec<u8>,
}

impl Udp {
    pub async fn connect(server: &ServerUrl, trust: &Trust, window: Option<u32>) -> Result<Self, Disconnect> {
        let mut failure = io::Error::new(io::ErrorKind::NotFound, "the name has no address").into();
        for address in lookup_host((server.host.as_str(), server.port)).await? {
            match Self::handshake(address, &server.host, trust, window).await {
                Err(error @ Disconnect::Io { .. }) => failure = error,
                outcome => return outcome,
            }
        }
        Err(failure)
    }

    async fn handshake(
        address: SocketAddr,
        name: &str,
        trust: &Trust,
        window: Option<u32>,
    ) -> Result<Self, Disconnect> {
        let tls = trust.load(address.ip().to_canonical().is_loopback());
        let tls = tls.map_err(|error| Disconnect::Certificate(error.to_string()))?;
        let pipe = Pipe::open(now(), address, name, &tls, window)?;
        let watch = UdpSocket::from_std(pipe.socket().try_clone()?)?;
        let mut udp = Self { pipe, watch, buffer: vec![0; PACKET_BYTES] };
        loop {
            let deadline = udp.pipe.flush(now());
            if udp.pipe.is_open()? {
                return Ok(udp);
            }
            tokio::select! {
                received = udp.receive() => received?,
                () = sleep_until(deadline.unwrap_or_else(now).into()), if deadline.is_some() => {}
            }
        }
    }

    /// Waits for packets and gives them to the pipe. Cancelling it loses nothing.
    async fn receive(&mut self) -> io::Result<()> {
        self.watch.async_io(Interest::READABLE | Interest::ERROR, || self.pipe.receive(now(), &mut self.buffer)).await
    }
}

impl Driver {
    /// Carries frames both ways until the connection ends. Packets are taken and acknowledged even while the engine
    /// wants no input; QUIC's flow control then holds the broker back.
    pub(super) async fn run_udp_connection(&mut self, mut udp: Box<Udp>) {
        let most = read_bytes(self.shared.lock().engine.socket_buffer());
        let (mut input, mut output, mut wants_input) = (Vec::new(), Vec::new(), true);
        loop {
            input.clear();
            let read = if wants_input && udp.pipe.is_readable() { udp.pipe.read(most, &mut input) } else { Ok(()) };
            let has_room = !udp.pipe.link.is_backed_up();
            let wants =
                self.shared.drive(|engine| step(engine, read.map(|()| &*input), has_room.then_some(&mut output)));
            let Some((wants, deadline)) = wants else { return };
            wants_input = wants;
            if has_room {
                udp.pipe.link.send(now(), &output);
            }
            let deadline = deadline.into_iter().chain(udp.pipe.flush(now())).min();
            let has_more = (wants_input && udp.pipe.is_readable()) || (!has_room && !udp.pipe.link.is_backed_up());
            tokio::select! {
                received = udp.receive() => if let Err(error) = received {
                    return self.shared.drive(|engine| engine.failed(now(), error.into()));
                },
                () = yield_now(), if has_more => {}
                () = self.wait(deadline) => {}
            }
        }
    }
}

/// Gives the engine what was read, and takes its output. Returns whether it wants more input and its next deadline, or
/// `None` if the connection has ended.
fn step(
    engine: &mut Engine,
    read: Result<&[u8], Disconnect>,
    output: Option<&mut Vec<u8>>,
) -> Option<(bool, Option<Instant>)> {
    let now = now();
    match read {
        Ok([]) => {}
        Ok(input) => engine.receive(now, input),
        Err(reason) => engine.failed(now, reason),
    }
    if engine.link() == Link::Open {
        engine.expire(now);
    }
    if let Some(output) = output {
        engine.transmit(now, output);
    }
    (engine.link() == Link::Open).then(|| (engine.wants_input(), engine.deadline()))
}
