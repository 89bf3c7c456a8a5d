//! Runs a fixed number of requests over a connection of their own, with a few in flight, and checks each reply.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use humantime::format_duration;
use serde_json::Value;

use super::Run;
use crate::feed::unique_word;
use crate::measure::{Latencies, Meter, Usage};
use crate::net::{Listener, Network, TICK};
use crate::protocol::Requesting;

/// Says what to ask, and what to expect.
pub struct Exchange<W, C> {
    pub replies: u64,
    /// How many replies each request has, apart from the last.
    pub replies_each: u64,
    pub in_flight: u64,
    /// Gives the subject of the request with this number and writes its payload. It may write frames to go before it.
    pub write: W,
    pub check: C,
}

struct Asker<W, C> {
    exchange: Exchange<W, C>,
    inbox: String,
    sent: u64,
    received: u64,
    request: Request,
}

#[derive(Default)]
pub struct Request {
    pub subject: String,
    pub payload: Vec<u8>,
}

impl<W: FnMut(u64, &mut Request, &mut Vec<u8>), C> Asker<W, C> {
    fn ask<P: Requesting>(&mut self, out: &mut Vec<u8>) {
        let Exchange { replies, replies_each, in_flight, ref mut write, .. } = self.exchange;
        while self.sent < replies.div_ceil(replies_each).min(self.received / replies_each + in_flight) {
            self.request.subject.clear();
            self.request.payload.clear();
            write(self.sent, &mut self.request, out);
            P::request(&self.request.subject, &self.inbox, &self.request.payload, out);
            self.sent += 1;
        }
    }
}

impl<P, W, C> Listener<P> for Asker<W, C>
where
    P: Requesting,
    W: FnMut(u64, &mut Request, &mut Vec<u8>),
    C: FnMut(&[u8]) -> Result<()>,
{
    fn listen(&mut self, _: u64, input: &mut &[u8], _: &mut Latencies, out: &mut Vec<u8>) -> Result<()> {
        while let Some(payload) = P::take_reply(input) {
            ensure!(
                !payload.is_empty(),
                "a request was answered with a status; start nats-server with -js, or see its log"
            );
            (self.exchange.check)(payload)?;
            self.received += 1;
        }
        if self.received > 0 {
            self.ask::<P>(out);
        }
        Ok(())
    }
}

/// Meters an exchange from its first request to its last reply. Returns the server's name for itself too.
pub fn exchange<P: Requesting>(
    run: &Run,
    phase: &'static str,
    exchange: Exchange<impl FnMut(u64, &mut Request, &mut Vec<u8>), impl FnMut(&[u8]) -> Result<()>>,
) -> Result<(Usage, String)> {
    run.progress.begin(phase);
    let (timeout, replies, inbox) = (run.options.timeout, exchange.replies, format!("_LOAD.{}", unique_word()));
    let (mut asker, mut first) =
        (Asker { exchange, inbox: inbox.clone(), sent: 0, received: 0, request: Default::default() }, Vec::new());
    asker.ask::<P>(&mut first);
    let mut network = Network::<P, _>::new(&run.server.target, 1, timeout)?;
    let id = network.connect_saying(asker, P::hello_for_requests)?;
    network.say(id, |out| P::subscribe(1, &inbox, out))?;
    network.flush_and_wait(&[id])?;
    let product = run.settings().check_greeting(&network.heard)?;

    let meter = Meter::start(run.generator, run.server.process.as_ref())?;
    network.send(id, &first)?;
    let mut progress = (0, Instant::now());
    while progress.0 < replies {
        let now = network.turn(Instant::now() + TICK)?;
        let received = network.listener(id).received;
        progress = if received > progress.0 { (received, now) } else { progress };
        ensure!(
            now - progress.1 < timeout,
            "messages were lost or the server stalled: {received} of {replies} replies had come after {}; see its log",
            format_duration(timeout),
        );
        run.progress.show(received as f64 / replies as f64);
    }
    Ok((meter.stop()?, product))
}

/// Makes one request of JetStream's API, and fails if it is refused.
pub fn call<P: Requesting>(run: &Run, api: &str, body: &Value) -> Result<()> {
    let write = |_, Request { subject, payload }: &mut Request, _: &mut Vec<u8>| {
        *subject = format!("$JS.API.{api}");
        *payload = if body.is_null() { Vec::new() } else { body.to_string().into() };
    };
    let check = |reply: &[u8]| {
        let reply: Value = serde_json::from_slice(reply).context("the server's answer is not JSON")?;
        ensure!(reply["error"].is_null(), "the server refused a request: {}", reply["error"]);
        Ok(())
    };
    exchange::<P>(run, "setting up", Exchange { replies: 1, replies_each: 1, in_flight: 1, write, check }).map(drop)
}
