//! A feed through a backlog: the server acknowledges each publish, and consumers acknowledge each delivery.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use humantime::format_duration;

use super::ledger::{Ledger, LedgerListener};
use super::{Batcher, Drive, Plan, Settings, Window};
use crate::measure::Latencies;
use crate::net::{ClientId, Network, TICK};
use crate::protocol::{Backlog, Keeping, Request};

/// A server's count may lag behind what it has acknowledged, so it is asked again after this long.
const RECOUNT_AFTER: Duration = Duration::from_millis(1);
/// How long a cluster is given to change a backlog's leader, since it may answer nothing meanwhile.
const HAND_OVER: Duration = Duration::from_millis(500);
const MISPLACED: &str = "the stream lacks its --replicas in step, or its --leader; see the servers' logs and names";

pub struct KeptFeed<P: Keeping> {
    /// What the server calls itself.
    pub product: String,
    network: Network<P, LedgerListener<P>>,
    settings: Settings,
    backlog: Backlog,
    ledger: Rc<RefCell<Ledger>>,
    /// The publishing connection, which also makes the requests.
    publisher: ClientId,
    consumers: Vec<ClientId>,
    batcher: Batcher,
    frame_len: usize,
    payload_at: usize,
    unanswered: Window,
    /// The window of messages that no consumer has yet. It holds the publisher back only while there are consumers.
    undelivered: Window,
}

impl<P: Keeping> KeptFeed<P> {
    /// Connects the publisher, and changes nothing on the server.
    pub fn new(backlog: Backlog, in_flight: u64, settings: Settings) -> Result<Self> {
        let Settings { size, window, timeout, .. } = settings;
        let ledger = Rc::new(RefCell::new(Ledger::new(backlog.clone(), size)));
        let mut network = Network::new(&settings.target, 1 + backlog.consumers as usize, timeout)?;
        let publisher = network.connect_saying(LedgerListener::new(&ledger), P::introduce)?;
        network.flush_and_wait(&[publisher])?;
        let product = settings.check_greeting(&network.heard)?;
        network.redirect(settings.subscriber_address.unwrap_or(settings.target.address));

        let template = P::store(&backlog, size);
        Ok(Self {
            frame_len: template.frame.len(),
            payload_at: template.payload_at,
            batcher: Batcher::new(&Plan::broadcast_on(backlog.subject(), 1, 1), template, in_flight),
            unanswered: Window::new(in_flight, size, Instant::now()),
            undelivered: Window::new(window, size, Instant::now()),
            consumers: Vec::new(),
            product,
            network,
            settings,
            backlog,
            ledger,
            publisher,
        })
    }

    pub fn latencies(&mut self) -> &mut Latencies {
        &mut self.network.heard.latencies
    }

    /// How many messages have been published.
    pub fn sent(&self) -> u64 {
        self.unanswered.sent()
    }

    /// Returns how many of the published messages the server has acknowledged.
    pub fn stored(&self) -> u64 {
        self.ledger.borrow().stored
    }

    /// Makes the backlog, and waits until it has the copies and the leader that were asked for.
    pub fn create(&mut self) -> Result<()> {
        self.request(self.publisher, Request::Create)?;
        let start = Instant::now();
        while self.is_misplaced()? {
            ensure!(start.elapsed() < self.settings.timeout, MISPLACED);
            self.request(self.publisher, Request::HandOver)?;
            std::thread::sleep(HAND_OVER);
        }
        Ok(())
    }

    /// Makes sure that the backlog still has its copies and its leader.
    pub fn check_placement(&mut self) -> Result<()> {
        ensure!(!self.is_misplaced()?, "after the run, {MISPLACED}");
        Ok(())
    }

    fn is_misplaced(&mut self) -> Result<bool> {
        self.request(self.publisher, Request::Locate)?;
        Ok(self.ledger.borrow().is_misplaced)
    }

    /// How many messages the backlog holds; `None` if it is not there, or the server does not count its kind.
    pub fn count(&mut self) -> Result<Option<u64>> {
        self.request(self.publisher, Request::Count)
    }

    pub fn remove(&mut self) -> Result<()> {
        self.request(self.publisher, Request::Remove).map(drop)
    }

    /// Takes on messages that an earlier run has left in the backlog.
    pub fn expect(&mut self, messages: u64) {
        self.undelivered.add_sent(messages, Instant::now());
    }

    /// Connects the consumers.
    pub fn consume(&mut self) -> Result<()> {
        self.undelivered.restart_wait(Instant::now());
        (0..self.backlog.consumers).try_for_each(|_| self.add_consumer())
    }

    /// Returns once every publish is acknowledged and, if there are consumers, the backlog is empty.
    pub fn drain(&mut self, progress: impl Fn(f64)) -> Result<()> {
        let mut now = self.turn(Instant::now())?;
        while self.unanswered.in_flight() > 0 || self.is_awaiting_deliveries() {
            now = self.turn(now + TICK)?;
            progress(1.0 - self.undelivered.in_flight() as f64 / self.undelivered.sent() as f64);
        }
        if self.consumers.is_empty() {
            return Ok(());
        }
        self.network.flush_and_wait(&self.consumers)?;
        self.check_count()
    }

    /// Makes sure that the backlog holds just what has not been consumed.
    pub fn check_count(&mut self) -> Result<()> {
        let (expected, start) = (self.undelivered.in_flight(), Instant::now());
        while let Some(holds) = self.count()?.filter(|&holds| holds != expected) {
            ensure!(
                start.elapsed() < self.settings.timeout,
                "the backlog holds {holds} messages, and should hold {expected}"
            );
            self.turn(Instant::now() + RECOUNT_AFTER)?;
        }
        Ok(())
    }

    /// Closes the consumers of a drained backlog. One more then connects, and would get any message whose
    /// acknowledgement the server has lost.
    pub fn finish(&mut self) -> Result<()> {
        self.close_consumers()?;
        self.add_consumer()?;
        self.network.flush_and_wait(&self.consumers)?;
        self.close_consumers()
    }

    fn close_consumers(&mut self) -> Result<()> {
        while let Some(id) = self.consumers.pop() {
            self.request(id, Request::Leave)?;
            self.network.close(id);
        }
        Ok(())
    }

    fn add_consumer(&mut self) -> Result<()> {
        let id = self.network.connect_saying(LedgerListener::new(&self.ledger), P::introduce)?;
        self.consumers.push(id);
        self.request(id, Request::Consume).map(drop)
    }

    fn is_awaiting_deliveries(&self) -> bool {
        !self.consumers.is_empty() && self.undelivered.in_flight() > 0
    }

    /// Sends a request and waits for its answer. Returns the count in the answer, if it has one.
    fn request(&mut self, id: ClientId, request: Request) -> Result<Option<u64>> {
        self.ledger.borrow_mut().holds = None;
        for step in P::request(request, &self.backlog) {
            self.ledger.borrow_mut().is_answered = false;
            self.network.send(id, &step)?;
            let (start, timeout) = (Instant::now(), self.settings.timeout);
            while !self.ledger.borrow().is_answered {
                ensure!(
                    self.turn(Instant::now() + TICK)? - start < timeout,
                    "the server stalled: a request had no answer for {}; see its log, or raise --timeout",
                    format_duration(timeout),
                );
            }
        }
        Ok(self.ledger.borrow().holds)
    }
}

impl<P: Keeping> Drive for KeptFeed<P> {
    fn publish(&mut self, now: Instant, wanted: u64, time: impl Fn(u64) -> u64) -> Result<u64> {
        let room = if self.consumers.is_empty() { u64::MAX } else { self.undelivered.room() };
        let count = wanted.min(room).min(self.unanswered.room()).min(self.batcher.capacity());
        if count == 0 || self.network.is_blocked(self.publisher) {
            return Ok(0);
        }
        let mut ledger = self.ledger.borrow_mut();
        let batch = self.batcher.fill(0, count, &time);
        for (frame, number) in batch.chunks_exact_mut(self.frame_len).zip(self.unanswered.sent() + 1..) {
            P::number(frame, self.payload_at, number, ledger.stored + 1);
        }
        ledger.unanswered.extend((0..count).map(time));
        self.network.send(self.publisher, batch)?;
        self.unanswered.add_sent(count, now);
        self.undelivered.add_sent(count, now);
        Ok(count)
    }

    fn turn(&mut self, deadline: Instant) -> Result<Instant> {
        let (now, timeout) = (self.network.turn(deadline)?, self.settings.timeout);
        let Ledger { stored, delivered, .. } = *self.ledger.borrow();
        self.unanswered.set_arrived(stored, now);
        self.undelivered.set_arrived(delivered, now);
        let check = |window: &Window, what| {
            ensure!(
                !window.is_stalled(now, timeout),
                "messages were lost or the server stalled: {} of {} had not {what} after {}; see its log",
                window.in_flight(),
                window.sent(),
                format_duration(timeout),
            );
            Ok(())
        };
        check(&self.unanswered, "been acknowledged")?;
        if self.is_awaiting_deliveries() {
            check(&self.undelivered, "arrived")?;
        }
        ensure!(delivered <= self.undelivered.sent(), "more messages came than were published");
        Ok(now)
    }

    fn time(&self, instant: Instant) -> u64 {
        self.network.heard.latencies.time(instant)
    }

    fn timeout(&self) -> Duration {
        self.settings.timeout
    }
}
