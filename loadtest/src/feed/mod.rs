//! A checked stream of messages from publishers to subscribers. When to publish is left to the scenario that drives it,
//! and the sockets to `net`.

mod batch;
mod jobs;
mod kept;
mod ledger;
mod plan;
mod seat;
mod tally;
mod window;

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use batch::Batcher;
use humantime::format_duration;
pub use jobs::JobFeed;
pub use kept::KeptFeed;
pub use plan::{Plan, ShardPlacement, unique_word};
use window::Window;

use crate::check::Checker;
use crate::net::{ClientId, HANDSHAKES, Heard, Network, TICK, Target};
use crate::protocol::Protocol;

/// The ID of the first subscription through which a connection receives the feed.
pub const SUBSCRIPTION: u32 = 0;

pub struct Settings {
    pub target: Target,
    /// Where the subscribers connect, if that is not where the publishers do.
    pub subscriber_address: Option<SocketAddr>,
    pub size: usize,
    pub window: u64,
    pub timeout: Duration,
    /// Connections that the scenario will open beside the feed's own.
    pub other_connections: usize,
}

impl Settings {
    /// Makes sure that the server can take the messages, and returns what it calls itself.
    pub fn check_greeting(&self, heard: &Heard) -> Result<String> {
        let greeting = heard.greeting.clone().context("the server sent no greeting; check the URL")?;
        let most = greeting.max_payload;
        ensure!(
            self.size <= most,
            "the server takes payloads of at most {most} bytes; lower --size or raise its limit"
        );
        Ok(greeting.product)
    }
}

/// What it takes to drive a feed, flat out or at a pace.
pub trait Drive {
    /// Publishes one batch of up to `wanted` messages, and returns how many: 0 if the window or the sockets are full.
    ///
    /// `time` gives each message's time from its place in the batch.
    fn publish(&mut self, now: Instant, wanted: u64, time: impl Fn(u64) -> u64) -> Result<u64>;

    /// Receives what has come, waiting for it until `deadline` at most. Returns the time after that.
    fn turn(&mut self, deadline: Instant) -> Result<Instant>;

    /// Converts an instant to the time that a message carries.
    fn time(&self, instant: Instant) -> u64;

    fn timeout(&self) -> Duration;
}

pub struct Feed<P> {
    pub network: Network<P>,
    pub plan: Plan,
    pub settings: Settings,
    /// What the server calls itself.
    pub product: String,
    publishers: Vec<ClientId>,
    next_publisher: usize,
    /// The subscribing connections, those of one audience after those of another.
    subscribers: Vec<ClientId>,
    batcher: Batcher,
    window: Window,
}

impl<P: Protocol> Feed<P> {
    /// Connects the publishers.
    pub fn new(plan: Plan, settings: Settings) -> Result<Self> {
        let Settings { size, window, timeout, other_connections, .. } = settings;
        let mut network = Network::new(&settings.target, plan.connections() + other_connections, timeout)?;
        let hello = if plan.is_latest { P::hello_for_latest } else { P::hello };
        let publish = match (plan.is_latest, plan.has_wildcards()) {
            (true, _) => P::publish_latest,
            (false, true) => P::publish_to_wildcards,
            (false, false) => P::publish,
        };
        let mut publishers = Vec::new();
        for _ in 0..plan.publishers {
            let seat = plan.placement.map(|placement| (placement.publishers, placement.shards));
            let publisher =
                seat::take(&mut network, seat, |it| it.connect_saying(Checker::from_start(0..0, size), hello))?;
            network.flush_and_wait(&[publisher])?;
            publishers.push(publisher);
        }

        let product = settings.check_greeting(&network.heard)?;
        network.redirect(settings.subscriber_address.unwrap_or(settings.target.address));
        let window = Window::new(window, size, Instant::now());
        // A window holds several batches, so that the server has the next one before it has finished the last.
        let batcher = Batcher::new(&plan, publish(&plan.subjects[0].subject, size), window.size() / 4);
        let subscribers = Vec::new();
        Ok(Self { network, plan, settings, product, publishers, next_publisher: 0, subscribers, batcher, window })
    }

    /// Connects the subscribers, and returns once all are live. `progress` hears what share of them are.
    pub fn subscribe(&mut self, progress: impl Fn(f64)) -> Result<()> {
        let per_audience = self.plan.subscribers_per_audience as usize;
        let total = self.plan.patterns.len() * per_audience;
        for first in (0..total).step_by(HANDSHAKES) {
            for audience in (first..total).take(HANDSHAKES).map(|number| number / per_audience) {
                let (plan, size) = (&self.plan, self.settings.size);
                let seat = plan.placement.map(|placement| (placement.subscribers, placement.shards));
                let id = seat::take(&mut self.network, seat, |it| {
                    it.connect(Checker::from_start(plan.lanes_of(audience), size))
                })?;
                let filters = plan.filters_of(audience).zip(SUBSCRIPTION..);
                self.network.say(id, |out| filters.for_each(|(filter, id)| P::subscribe(id, filter, out)))?;
                if !plan.names.is_empty() {
                    // The subscriptions are flushed in parts, since all of them together might outlast the timeout.
                    self.network.flush_and_wait(&[id])?;
                }
                self.subscribers.push(id);
            }
            self.network.flush_and_wait(&self.subscribers[first..])?;
            progress(self.subscribers.len() as f64 / total as f64);
        }
        Ok(())
    }

    pub fn subscribers(&self) -> &[ClientId] {
        &self.subscribers
    }

    /// How many messages have been published.
    pub fn sent(&self) -> u64 {
        self.window.sent()
    }

    /// How many deliveries a lossy feed has lost, on the way to the server or from it.
    pub fn lost(&self) -> u64 {
        self.lost_by(&self.publishers) * u64::from(self.plan.subscribers_per_audience) + self.lost_by(&self.subscribers)
    }

    fn lost_by(&self, clients: &[ClientId]) -> u64 {
        clients.iter().map(|&id| self.network.lost(id)).sum()
    }

    /// Returns once every message has arrived: at the server, if the feed has no subscribers.
    pub fn drain(&mut self) -> Result<()> {
        if self.subscribers.is_empty() {
            self.network.flush_and_wait(&self.publishers)?;
        }
        let mut now = Instant::now();
        loop {
            self.count_arrivals(now);
            if self.window.in_flight() == 0 {
                return Ok(());
            }
            now = self.turn(now + TICK)?;
        }
    }

    /// Reads all that the server still sends, since a repeat of the very last message would still be on its way.
    pub fn finish(&mut self) -> Result<()> {
        self.network.flush_and_wait(&self.publishers)?;
        self.subscribers.chunks(HANDSHAKES).try_for_each(|some| self.network.flush_and_wait(some))
    }

    /// Counts the messages that have reached all their subscribers. This visits every subscriber, so it is put off
    /// until the answer matters.
    fn count_arrivals(&mut self, now: Instant) {
        if self.subscribers.is_empty() {
            return self.window.set_arrived(self.window.sent(), now);
        }
        let audiences = self.subscribers.chunks(self.plan.subscribers_per_audience as usize);
        // A loss that was reported is as good as an arrival. One that was not ends the run as a stall.
        let settled = |&id: &ClientId| self.network.received(id) + self.network.lost(id);
        let slowest = |audience: &[ClientId]| audience.iter().map(settled).min();
        self.window.set_arrived(audiences.filter_map(slowest).sum::<u64>() + self.lost_by(&self.publishers), now);
    }
}

impl<P: Protocol> Drive for Feed<P> {
    fn publish(&mut self, now: Instant, wanted: u64, time: impl Fn(u64) -> u64) -> Result<u64> {
        let count = wanted.min(self.batcher.capacity());
        if !self.window.has_room_for(count) {
            self.count_arrivals(now);
        }
        let mut in_turn = (self.next_publisher..self.publishers.len()).chain(0..self.next_publisher);
        match in_turn.find(|&publisher| !self.network.is_blocked(self.publishers[publisher])) {
            Some(publisher) if self.window.has_room_for(count) => {
                self.network.send(self.publishers[publisher], self.batcher.fill(publisher, count, time))?;
                self.window.add_sent(count, now);
                self.next_publisher = publisher + 1;
                Ok(count)
            }
            _ => Ok(0),
        }
    }

    fn turn(&mut self, deadline: Instant) -> Result<Instant> {
        let now = self.network.turn(deadline)?;
        let timeout = self.settings.timeout;
        if self.window.is_stalled(now, timeout) {
            self.count_arrivals(now);
            ensure!(
                !self.window.is_stalled(now, timeout),
                "messages were lost or the server stalled: {} of {} had not arrived after {}; see its log",
                self.window.in_flight(),
                self.window.sent(),
                format_duration(timeout),
            );
        }
        Ok(now)
    }

    fn time(&self, instant: Instant) -> u64 {
        self.network.heard.latencies.time(instant)
    }

    fn timeout(&self) -> Duration {
        self.settings.timeout
    }
}
