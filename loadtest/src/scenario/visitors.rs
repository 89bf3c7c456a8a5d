//! The connections and subscriptions that come and go in a soak.
//!
//! A visitor joins the feed, is checked from its first message on, and leaves in one of three ways.

use anyhow::Result;

use crate::check::Checker;
use crate::feed::{Feed, SUBSCRIPTION};
use crate::net::ClientId;
use crate::protocol::Protocol;

/// The ID of a connection's second subscription, which matches nothing and is often replaced.
const SPARE: u32 = SUBSCRIPTION + 1;

pub struct Visitors {
    wanted: usize,
    present: Vec<ClientId>,
    /// The visitors that have unsubscribed, and wait for the server's answer before they close.
    leaving: Vec<ClientId>,
    arrivals: u64,
    received_by_departed: u64,
    received_and_taken: u64,
    /// The random numbers are seeded, so that every server meets the same comings and goings.
    random: fastrand::Rng,
}

impl Visitors {
    pub fn new(wanted: usize) -> Self {
        Self {
            wanted,
            present: Vec::new(),
            leaving: Vec::new(),
            arrivals: 0,
            received_by_departed: 0,
            received_and_taken: 0,
            random: fastrand::Rng::with_seed(0),
        }
    }

    /// Returns the most visitors that are open at once: those present, and as many again that are leaving.
    pub fn most_connections(&self) -> usize {
        2 * self.wanted
    }

    pub fn arrivals(&self) -> u64 {
        self.arrivals
    }

    /// How many messages visitors have received since the last call.
    pub fn take_received<P: Protocol>(&mut self, feed: &Feed<P>) -> u64 {
        let connected = self.present.iter().chain(&self.leaving);
        let total = self.received_by_departed + connected.map(|&id| feed.network.received(id)).sum::<u64>();
        total - std::mem::replace(&mut self.received_and_taken, total)
    }

    pub fn fill<P: Protocol>(&mut self, feed: &mut Feed<P>) -> Result<()> {
        while self.present.len() < self.wanted {
            let visitor = self.arrive(feed)?;
            feed.network.flush_and_wait(&[visitor])?;
        }
        Ok(())
    }

    /// One visitor leaves and another comes. A steady subscriber changes its spare subscription too, which must not
    /// disturb its feed.
    pub fn replace_one<P: Protocol>(&mut self, feed: &mut Feed<P>) -> Result<()> {
        self.leave(feed)?;
        self.arrive(feed)?;
        let steady = feed.subscribers()[self.random.usize(..feed.subscribers().len())];
        // An ID is free again only after the server's answer, which a flush waits for.
        feed.network.say(steady, |out| P::unsubscribe(SPARE, out))?;
        feed.network.flush(steady)?;
        feed.network.say(steady, |out| P::subscribe(SPARE, &self.spare_pattern(), out))
    }

    /// Closes the connections whose goodbye has been answered.
    pub fn close_departed<P: Protocol>(&mut self, feed: &mut Feed<P>) {
        self.leaving.retain(|&id| {
            let is_done = feed.network.is_flushed(id);
            if is_done {
                self.received_by_departed += feed.network.received(id);
                feed.network.close(id);
            }
            !is_done
        });
    }

    fn arrive<P: Protocol>(&mut self, feed: &mut Feed<P>) -> Result<ClientId> {
        let audience = self.random.usize(..feed.plan.patterns.len());
        let id = feed.network.connect(Checker::joining(feed.plan.lanes_of(audience), feed.settings.size))?;
        self.arrivals += 1;
        self.present.push(id);
        feed.network.say(id, |out| {
            P::subscribe(SUBSCRIPTION, &feed.plan.patterns[audience], out);
            P::subscribe(SPARE, &self.spare_pattern(), out);
        })?;
        Ok(id)
    }

    fn leave<P: Protocol>(&mut self, feed: &mut Feed<P>) -> Result<()> {
        let id = self.present.swap_remove(self.random.usize(..self.present.len()));
        let network = &mut feed.network;
        let way = self.random.u8(..3);
        if way == 0 && self.leaving.len() < self.wanted {
            network.say(id, |out| [SUBSCRIPTION, SPARE].into_iter().for_each(|which| P::unsubscribe(which, out)))?;
            self.leaving.push(id);
            return network.flush(id);
        }

        self.received_by_departed += network.received(id);
        if way == 1 {
            // The visitor sends half a frame before it closes, so that the broker is left holding it.
            let frame = P::publish("load.unfinished", feed.settings.size).frame;
            network.send(id, &frame[..frame.len() / 2])?;
            network.close(id);
            return Ok(());
        }
        network.reset(id)
    }

    /// A pattern that is new each time, so that a broker which keeps anything of old ones is seen to grow.
    fn spare_pattern(&mut self) -> String {
        let word = self.random.u64(..);
        if self.random.bool() { format!("*.{word:x}.*") } else { format!("load00.{word:x}") }
    }
}
