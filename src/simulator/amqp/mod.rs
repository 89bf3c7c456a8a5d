//! AMQP applications: one that publishes with confirms, and one that consumes every queue and checks what it sees.
//!
//! ```text
//! fan ──► q0, q1, q2
//!     ──► expiring, failing ── dead letters ──► grave ──► d0, d1
//! amq.subjects ── a.x ──► feed
//! ```

pub mod chaos;
mod consumer;
mod link;
mod publisher;

use consumer::Consumer;
use fastrand::Rng;
use publisher::Publisher;

use super::publisher::Model;
use super::server::{Server, Wires};

const PLAIN: [&str; 3] = ["q0", "q1", "q2"];
const DYING: [&str; 2] = ["expiring", "failing"];
const GRAVES: [&str; 2] = ["d0", "d1"];
const FEED: &str = "feed";
/// It comes and goes, and nobody consumes it.
pub const PASSING: &str = "passing";

#[derive(Default)]
pub struct Applications {
    pub publisher: Publisher,
    pub consumer: Consumer,
}

impl Applications {
    /// Lets one of them do what it can. Says whether any bytes moved.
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

    /// Something that is still due.
    pub fn missing(&self, native: &Model) -> Option<String> {
        if !self.publisher.is_answered() || !self.consumer.is_settled() {
            return Some("an AMQP answer".into());
        }
        let plain = PLAIN.iter().map(|&queue| (queue, ""));
        let places = plain.chain(GRAVES.iter().flat_map(|&grave| DYING.map(|source| (grave, source))));
        let confirmed =
            places.flat_map(|(queue, source)| self.publisher.confirmed.iter().map(move |&it| (queue, source, it)));
        let fed = native.0.iter().filter(|(_, sent)| sent.subject == "a.x" && sent.answer == Some(true));
        let mut due = confirmed.chain(fed.map(|(&stamp, _)| (FEED, "", stamp)));
        due.find(|sighting| !self.consumer.seen.contains(sighting)).map(|sighting| format!("{sighting:?}"))
    }
}
