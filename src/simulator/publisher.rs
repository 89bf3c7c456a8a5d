//! An application that publishes, and writes down what it was told.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;

use super::peer::Peer;
use crate::address::Subject;
use crate::client::engine::Notice;
use crate::client::{Choices, Message, StoreError};
use crate::message::Draft;

/// `full.x` has a small limit, `fails` is never acknowledged, and nobody takes `expires`. See the policies.
const FEED: [&str; 5] = ["a.x", "b.x", "c.x", "d.x", "full.x"];
const QUEUES: [&str; 4] = ["solo", "shared", "fails", "expires"];

/// A publisher's number, and its count of messages. Every payload starts with it.
pub type Stamp = (u8, u32);

pub struct Sent {
    pub subject: &'static str,
    pub is_persistent: bool,
    len: usize,
    /// Whether it was stored, once the broker has said.
    pub answer: Option<bool>,
}

/// All that has been published.
#[derive(Default)]
pub struct Model(pub BTreeMap<Stamp, Sent>);

pub fn payload((publisher, serial): Stamp, len: usize) -> Vec<u8> {
    [&[publisher][..], &serial.to_le_bytes(), &vec![serial as u8; len]].concat()
}

impl Model {
    /// Checks that a message is one that was sent, unchanged.
    pub fn identify(&self, message: &Message) -> (Stamp, &Sent) {
        let bytes = message.payload();
        let stamp = (bytes[0], u32::from_le_bytes(bytes[1..5].try_into().unwrap()));
        assert!(bytes == payload(stamp, self.0[&stamp].len), "{stamp:?} has changed");
        (stamp, &self.0[&stamp])
    }
}

pub struct Publisher {
    pub peer: Peer,
    number: u8,
    serial: u32,
    /// By sequence number.
    unanswered: BTreeMap<u64, Stamp>,
}

impl Publisher {
    pub fn new(peer: Peer, number: u8) -> Self {
        Self { peer, number, serial: 0, unanswered: BTreeMap::new() }
    }

    pub fn publish(&mut self, model: &mut Model, rng: &mut Rng) {
        let is_queue = rng.u8(..3) == 0;
        let subject = if is_queue { rng.choice(QUEUES) } else { rng.choice(FEED) }.unwrap();
        let choices = Choices::default().with_queue(is_queue);
        let choices = choices.maybe(Choices::with_ttl, (subject == "expires").then_some(Duration::from_millis(50)));
        // Now and then, one that spans segments.
        let most = rng.choice([9, 99, 999, 3000]).filter(|_| rng.u8(..) > 0).unwrap_or(150_000);
        let (stamp, len, is_persistent) = ((self.number, self.serial), rng.usize(..most), rng.u8(..6) > 0);
        let payload = payload(stamp, len);
        let draft = Draft { choices, ..Draft::new(Subject::new(subject).unwrap(), &payload) };
        // Before its first connection, a client takes nothing.
        if self.peer.engine.max_payload() == 0 {
            return;
        } else if is_persistent {
            self.unanswered.insert(self.peer.engine.store(&draft).unwrap(), stamp);
        } else {
            self.peer.engine.publish(&draft).unwrap();
        }
        model.0.insert(stamp, Sent { subject, is_persistent, len, answer: None });
        self.serial += 1;
    }

    pub fn take_answers(&mut self, model: &mut Model) {
        while let Some(notice) = self.peer.engine.next_notice() {
            if let Notice::Stored(sequence, outcome) = notice {
                assert!(matches!(outcome, Ok(_) | Err(StoreError::Refused(_))), "{outcome:?}");
                let stamp = self.unanswered.remove(&sequence).expect("each message has one answer");
                model.0.get_mut(&stamp).unwrap().answer = Some(outcome.is_ok());
            }
        }
    }

    pub fn is_answered(&self) -> bool {
        self.unanswered.is_empty()
    }
}
