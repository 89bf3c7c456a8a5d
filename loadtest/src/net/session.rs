//! One connection's conversation. It owns no socket and reads no clock.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::handshake::Handshake;
use crate::check::{Checker, Stamp};
use crate::measure::Latencies;
use crate::protocol::{Greeting, Notice, Protocol};

/// What all the connections of a run have heard.
#[derive(Default)]
pub struct Heard {
    pub greeting: Option<Greeting>,
    pub latencies: Latencies,
}

/// Takes a run's own traffic from a connection. All else is left to the [`Session`].
pub trait Listener<P> {
    /// Takes the frames that it knows off the front of `input`, and appends any answers to `out`.
    fn listen(&mut self, now: u64, input: &mut &[u8], latencies: &mut Latencies, out: &mut Vec<u8>) -> Result<()>;
}

impl<P: Protocol> Listener<P> for Checker {
    /// Checks each message. Every transient delivery goes through this loop.
    fn listen(&mut self, now: u64, input: &mut &[u8], latencies: &mut Latencies, _: &mut Vec<u8>) -> Result<()> {
        let mut rest = *input;
        while let Some(payload) = P::take_message(&mut rest) {
            let stamp = self.check_allowing(P::IS_LOSSY, payload)?;
            if stamp.time != Stamp::UNTIMED {
                latencies.record(stamp.time, now);
            }
        }
        *input = rest;
        Ok(())
    }
}

pub struct Session<L = Checker> {
    pub listener: L,
    pub handshake: Handshake,
    /// How many lossy messages, from this connection or for it, have not arrived.
    pub lost: u64,
    unanswered_flushes: u32,
    /// When the wait for the next answer began.
    waiting_since: Instant,
    last_heartbeat: Instant,
}

impl<L> Session<L> {
    pub fn new(listener: L, now: Instant) -> Self {
        Self {
            listener,
            handshake: Handshake::default(),
            lost: 0,
            unanswered_flushes: 0,
            waiting_since: now,
            last_heartbeat: now,
        }
    }

    pub fn is_flushed(&self) -> bool {
        self.unanswered_flushes == 0
    }

    pub fn flush<P: Protocol>(&mut self, now: Instant, out: &mut Vec<u8>) {
        if P::silent_greeting().is_some() {
            return;
        }
        if self.is_flushed() {
            self.waiting_since = now;
        }
        self.unanswered_flushes += 1;
        P::flush(out);
    }

    /// Takes the whole frames off `input`, which came at `now`, and appends any answers to `out`.
    pub fn receive<P: Protocol>(
        &mut self,
        now: Instant,
        input: &mut &[u8],
        heard: &mut Heard,
        out: &mut Vec<u8>,
    ) -> Result<()>
    where
        L: Listener<P>,
    {
        let time = heard.latencies.time(now);
        loop {
            self.listener.listen(time, input, &mut heard.latencies, out)?;
            match P::take_notice(input)? {
                None => return Ok(()),
                Some(Notice::Greeting(greeting)) => {
                    heard.greeting = Some(greeting);
                    self.handshake.proceed(out);
                }
                Some(Notice::Proceed) => self.handshake.proceed(out),
                Some(Notice::Flushed) => {
                    ensure!(!self.is_flushed(), "the server answered a flush that was never sent");
                    self.unanswered_flushes -= 1;
                    self.waiting_since = now;
                }
                Some(Notice::Lost(count)) => self.lost += count,
                Some(Notice::Ping) => P::heartbeat(out),
                Some(Notice::Other) => {}
            }
        }
    }

    /// Appends a heartbeat to `out` if one is due.
    pub fn keep_alive<P: Protocol>(&mut self, now: Instant, interval: Duration, out: &mut Vec<u8>) {
        if now - self.last_heartbeat >= interval {
            self.last_heartbeat = now;
            P::heartbeat(out);
        }
    }

    /// Whether the server has left a flush unanswered for `timeout`.
    pub fn is_stalled(&self, now: Instant, timeout: Duration) -> bool {
        !self.is_flushed() && now - self.waiting_since >= timeout
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::{Native, Nats};

    const SECOND: Duration = Duration::from_secs(1);

    fn session(now: Instant) -> Session {
        Session::new(Checker::from_start(0..1, Stamp::SIZE), now)
    }

    fn message(sequence: u32, time: u64) -> Vec<u8> {
        [&b"MSG a 1 16\r\n"[..], &Stamp { lane: 0, sequence, time }.to_bytes(), b"\r\n"].concat()
    }

    #[test]
    fn a_ping_among_messages_is_answered_and_only_timed_messages_are_timed() {
        let (mut heard, mut out) = (Heard::default(), Vec::new());
        let sent = Instant::now() + SECOND;
        let mut session = session(sent);
        let bytes = [message(0, Stamp::UNTIMED), b"PING\r\n".into(), message(1, heard.latencies.time(sent))].concat();

        session.receive::<Nats>(sent + Duration::from_nanos(700), &mut &bytes[..], &mut heard, &mut out).unwrap();

        assert_eq!((session.listener.received(), &out[..]), (2, &b"PONG\r\n"[..]));
        assert_eq!(heard.latencies.quantile(0.0), Duration::from_nanos(700));
    }

    #[test]
    fn a_flush_stalls_at_the_timeout_unless_it_is_answered() {
        let start = Instant::now();
        let mut session = session(start);
        session.flush::<Nats>(start + SECOND, &mut Vec::new());
        assert!(!session.is_stalled(start + 2 * SECOND, 2 * SECOND));
        assert!(session.is_stalled(start + 3 * SECOND, 2 * SECOND));

        session.receive::<Nats>(start, &mut &b"PONG\r\n"[..], &mut Heard::default(), &mut Vec::new()).unwrap();
        assert!(!session.is_stalled(start + 9 * SECOND, 2 * SECOND));
    }

    #[test]
    fn a_heartbeat_goes_once_in_each_interval() {
        let start = Instant::now();
        let mut session = session(start);
        let beats = [1, 2, 3, 4].map(|seconds| {
            let mut out = Vec::new();
            session.keep_alive::<Native>(start + seconds * SECOND, 2 * SECOND, &mut out);
            !out.is_empty()
        });
        assert_eq!(beats, [false, true, false, true]);
    }
}
