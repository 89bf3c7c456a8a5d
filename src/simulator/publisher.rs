//! This module owns the native publishers, and the model of what they have sent and how the broker has answered.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;

use super::peer::Peer;
use crate::address::Subject;
use crate::client::engine::Notice;
use crate::client::{Choices, Message, StoreError};
use crate::message::Draft;

/// The policies in `world` give `full.x` a small limit.
const FEED: [&str; 5] = ["a.x", "b.x", "c.x", "d.x", "full.x"];
/// Nobody acknowledges `fails` and nobody takes `expires`, so their messages become dead letters.
const QUEUES: [&str; 4] = ["solo", "shared", "fails", "expires"];

/// These subjects get `latest` messages, some of which expire. Nobody subscribes to them.
pub const LAST_VALUES: [&str; 4] = ["v1", "v2", "v3", "v4"];

/// It holds a publisher's number and its count of messages. Every payload starts with it.
pub type Stamp = (u8, u32);

pub struct Sent {
    pub subject: &'static str,
    pub is_persistent: bool,
    len: usize,
    /// Once the broker has answered, this says whether the message was stored.
    pub answer: Option<bool>,
}

/// It holds all that has been published.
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
    /// The keys are the client's sequence numbers.
    unanswered: BTreeMap<u64, Stamp>,
}

impl Publisher {
    pub fn new(peer: Peer, number: u8) -> Self {
        Self { peer, number, serial: 0, unanswered: BTreeMap::new() }
    }

    pub fn publish(&mut self, model: &mut Model, rng: &mut Rng) {
        let choices = Choices::default();
        let (subject, choices) = match rng.u8(..16) {
            0 => (rng.choice(LAST_VALUES).unwrap(), choices.with_latest(true)),
            1..6 => (rng.choice(QUEUES).unwrap(), choices.with_queue(true)),
            _ => (rng.choice(FEED).unwrap(), choices),
        };
        let expires = subject == "expires" || choices.is_latest() && rng.bool();
        let choices = choices.maybe(Choices::with_ttl, expires.then_some(Duration::from_millis(50)));
        // Now and then a message spans segments. A last value stays to the end, so it is never that large.
        let is_large = rng.u8(..) == 0 && !choices.is_latest();
        let most = if is_large { 150_000 } else { rng.choice([9, 99, 999, 3000]).unwrap() };
        let (stamp, len, is_persistent) = ((self.number, self.serial), rng.usize(..most), rng.u8(..4) > 0);
        let payload = payload(stamp, len);
        let draft = Draft { choices, ..Draft::new(Subject::new(subject).unwrap(), &payload) };
        // A client accepts no message before its first connection.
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
