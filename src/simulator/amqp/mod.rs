//! This module owns the AMQP clients of a world: one publishes with confirms, and one consumes and checks every queue.
//!
//! ```text
//! fan ──► q0, q1, q2
//!     ──► expiring, failing ── dead letters ──► dlx ──► d0, d1
//! amq.subjects ── a.x ──► feed
//! ```

mod consumer;
mod link;
mod publisher;
pub mod races;

use consumer::Consumer;
use fastrand::Rng;
use publisher::Publisher;

use super::publisher::Model;
use super::server::Server;
use super::wire::Wires;

const PLAIN: [&str; 3] = ["q0", "q1", "q2"];
const SOURCES: [&str; 2] = ["expiring", "failing"];
const DEAD_LETTER_QUEUES: [&str; 2] = ["d0", "d1"];
const FEED: &str = "feed";
/// This queue is declared and deleted throughout a run, and nobody consumes it.
pub const SHORT_LIVED: &str = "short-lived";

#[derive(Default)]
pub struct Applications {
    pub publisher: Publisher,
    pub consumer: Consumer,
}

impl Applications {
    /// Gives one of the two clients a step. Says whether any bytes moved.
    pub fn step(
        &mut self,
        place: (std::time::Instant, &mut Server, &mut Wires),
        was_full: bool,
        rng: &mut Rng,
    ) -> bool {
        if rng.bool() || !self.publisher.is_declared {
            self.publisher.step(place, was_full, rng)
        } else {
            self.consumer.step(place, was_full, rng)
        }
    }

    pub fn cut(&mut self, wires: &mut Wires, rng: &mut Rng) {
        if rng.bool() { self.publisher.link.cut(wires, rng) } else { self.consumer.cut(wires, rng) }
    }

    pub fn is_on(&self, wire: usize) -> bool {
        self.publisher.link.wire == Some(wire) || self.consumer.link.wire == Some(wire)
    }

    /// Describes an answer or a message that is still due.
    pub fn missing(&self, native: &Model) -> Option<String> {
        if !self.publisher.is_answered() || !self.consumer.is_settled() {
            return Some("an AMQP answer".into());
        }
        let plain = PLAIN.iter().map(|&queue| (queue, ""));
        let places = plain.chain(DEAD_LETTER_QUEUES.iter().flat_map(|&target| SOURCES.map(|source| (target, source))));
        let confirmed =
            places.flat_map(|(queue, source)| self.publisher.confirmed.iter().map(move |&it| (queue, source, it)));
        let fed = native.0.iter().filter(|(_, sent)| sent.subject == "a.x" && sent.answer == Some(true));
        let mut due = confirmed.chain(fed.map(|(&stamp, _)| (FEED, "", stamp)));
        due.find(|delivery| !self.consumer.seen.contains(delivery)).map(|delivery| format!("{delivery:?}"))
    }
}
