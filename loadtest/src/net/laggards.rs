//! Subscribers that read slowly, or not at all. Their sockets are always readable, so a clock serves them, not epoll.

use std::marker::PhantomData;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use humantime::format_duration;

use super::session::Session;
use super::socket::Socket;
use super::{Heard, Listener, READ_BYTES, Target};
use crate::check::Board;
use crate::measure::Latencies;
use crate::protocol::{Protocol, SlowConsumerError};

/// The size of a slow subscriber's receive buffer, about what a slow link might hold. Linux doubles it.
const RECEIVE_BUFFER: usize = 4096;
/// Each slow subscriber is served once in this time. They are spread over it, so as not to hold the healthy ones up.
const ROUND: Duration = Duration::from_millis(50);
/// The heartbeat interval for a server that names none. Its pings would wait behind the messages, so they are answered
/// unseen.
const HEARTBEAT: Duration = Duration::from_secs(1);

impl<P: Protocol> Listener<P> for Board {
    fn listen(&mut self, now: u64, input: &mut &[u8], staleness: &mut Latencies, _: &mut Vec<u8>) -> Result<()> {
        while let Some(payload) = P::take_message(input) {
            staleness.record(self.check(payload)?.0.time, now);
        }
        Ok(())
    }
}

struct SlowSubscriber {
    socket: Socket,
    session: Session<Board>,
    /// Why the server closed this connection, if it has.
    closed: Option<String>,
}

pub struct SlowSubscribers<P> {
    all: Vec<SlowSubscriber>,
    bytes_per_second: u64,
    start: Instant,
    /// How many times a subscriber has been served, which also says whose turn is next.
    visits: u64,
    buffer: Box<[u8]>,
    /// What the slow subscribers have heard. Its latencies are the ages of the messages when they were read.
    pub heard: Heard,
    protocol: PhantomData<P>,
}

impl<P: Protocol> SlowSubscribers<P> {
    /// Makes an empty set of slow subscribers. `clock` is the one that the messages are stamped on.
    pub fn new(bytes_per_second: u64, clock: &Latencies) -> Self {
        let heard = Heard { greeting: None, latencies: clock.sibling() };
        let (start, buffer) = (Instant::now(), vec![0; READ_BYTES].into());
        Self { all: Vec::new(), bytes_per_second, start, visits: 0, buffer, heard, protocol: PhantomData }
    }

    /// Adds a subscriber, which sends `subscribe`. It is live once [`Self::catch_up`] has returned.
    pub fn connect(&mut self, target: &Target, timeout: Duration, board: Board, subscribe: &[u8]) -> Result<()> {
        let mut socket = Socket::connect_with_buffer(target.address, timeout, RECEIVE_BUFFER).with_context(|| {
            format!("cannot connect with {} slow ones open; check the server's limits", self.all.len())
        })?;
        socket.start(target, timeout)?;
        let (mut session, mut out) = (Session::new(board, Instant::now()), Vec::new());
        P::hello(&target.login, &mut out);
        out.extend_from_slice(subscribe);
        session.flush::<P>(Instant::now(), &mut out);
        socket.send(&out);
        self.all.push(SlowSubscriber { socket, session, closed: None });
        (self.start, self.visits) = (Instant::now(), 0);
        Ok(())
    }

    /// Serves the subscribers whose turn has come, and returns when to call again.
    pub fn serve(&mut self, now: Instant) -> Result<Instant> {
        let count = self.all.len() as u64;
        if count == 0 {
            return Ok(now + ROUND);
        }
        let due = (now - self.start).as_nanos() * u128::from(count) / ROUND.as_nanos();
        let interval = self.heard.greeting.as_ref().and_then(|greeting| greeting.heartbeat).unwrap_or(HEARTBEAT);
        // The allowance is worked out from the start, so that a rate of under a byte a round is kept too.
        let allowed_by = |round: u64| u128::from(round * self.bytes_per_second) * ROUND.as_millis() / 1000;
        while u128::from(self.visits) < due {
            let (round, laggard) = (self.visits / count, &mut self.all[(self.visits % count) as usize]);
            let allowance = (allowed_by(round + 1) - allowed_by(round)) as usize;
            laggard.read::<P>(allowance, &mut self.buffer, &mut self.heard)?;
            laggard.say(|session, out| session.keep_alive::<P>(now, interval, out));
            self.visits += 1;
        }
        // The wait is at least a millisecond, since waking for each of thousands would cost more than serving them.
        Ok(now + (ROUND / count as u32).max(Duration::from_millis(1)))
    }

    /// Asks the server to mark the end of what waits for each subscriber.
    pub fn flush(&mut self) {
        let now = Instant::now();
        self.all.iter_mut().for_each(|laggard| laggard.say(|session, out| session.flush::<P>(now, out)));
    }

    /// Reads at full speed until each has had its flushes answered or is closed. `pause` must wait until a deadline.
    pub fn catch_up(&mut self, timeout: Duration, mut pause: impl FnMut(Instant) -> Result<Instant>) -> Result<()> {
        let mut last_read = Instant::now();
        while self.all.iter().any(SlowSubscriber::is_waiting) {
            let mut bytes = 0;
            for laggard in self.all.iter_mut().filter(|laggard| laggard.is_waiting()) {
                bytes += laggard.read::<P>(READ_BYTES, &mut self.buffer, &mut self.heard)?;
            }
            let now = Instant::now();
            last_read = if bytes > 0 { now } else { last_read };
            ensure!(
                now - last_read < timeout,
                "the server stalled: a slow subscriber had no answer for {}; see its log, or raise --timeout",
                format_duration(timeout),
            );
            self.serve(pause(if bytes > 0 { now } else { now + Duration::from_millis(1) })?)?;
        }
        Ok(())
    }

    /// Finds the connections that the server has closed. A close waits behind the unread messages, but a closed socket
    /// answers a heartbeat with a reset.
    pub fn probe(&mut self) {
        self.all.iter_mut().for_each(|laggard| laggard.say(|_, out| P::heartbeat(out)));
    }

    /// Returns why the server closed a subscriber, if it has closed any.
    pub fn first_close(&self) -> Option<&str> {
        self.all.iter().find_map(|laggard| laggard.closed.as_deref())
    }

    /// Returns the boards of the subscribers that are not known to be closed.
    pub fn open(&self) -> impl Iterator<Item = &Board> {
        let is_open = |laggard: &&SlowSubscriber| laggard.closed.is_none() && !laggard.socket.is_reset();
        self.all.iter().filter(is_open).map(|laggard| &laggard.session.listener)
    }
}

impl SlowSubscriber {
    fn is_waiting(&self) -> bool {
        self.closed.is_none() && !self.session.is_flushed()
    }

    fn say(&mut self, encode: impl FnOnce(&mut Session<Board>, &mut Vec<u8>)) {
        let mut out = Vec::new();
        encode(&mut self.session, &mut out);
        if self.closed.is_none() && !out.is_empty() {
            self.socket.send(&out);
            if self.socket.is_blocked() {
                self.socket.resume();
            }
        }
    }

    /// Reads what has come, up to `most` bytes, and returns how many.
    fn read<P: Protocol>(&mut self, most: usize, buffer: &mut [u8], heard: &mut Heard) -> Result<usize> {
        let (mut total, mut answers) = (0, Vec::new());
        while total < most && self.closed.is_none() {
            let consume = |input: &mut &[u8]| loop {
                match self.session.receive::<P>(Instant::now(), input, heard, &mut answers) {
                    Err(error) if matches!(error.downcast_ref(), Some(SlowConsumerError::Missed(_))) => {}
                    result => return result,
                }
            };
            match self.socket.receive_at_most(most - total, buffer, consume) {
                Ok(0) => break,
                Ok(count) => total += count,
                Err(error) if error.is::<SlowConsumerError>() => self.closed = Some(error.to_string()),
                Err(error) => return Err(error.context("on a slow subscriber")),
            }
        }
        self.say(|_, out| *out = answers);
        Ok(total)
    }
}
