//! This module owns the publisher of the jobs and their workers, and the broker's configuration for them.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::Instant;

use fastrand::Rng;
use serde_json::json;

use super::ledger::{Clocks, Due, FULL, KEPT, KEYED, LATER, Ledger, Order, RETRY_DELAYS, STUCK, TIMED};
use super::worker::{FAMILY, Stage, Worker};
use crate::address::Subject;
use crate::client::StoreError;
use crate::client::engine::Notice;
use crate::config::Config;
use crate::message::{Choices, Draft, Headers, Level};
use crate::message::{DELAY_HEADER, DELIVER_AT_HEADER, ORDER_KEY_HEADER, SCHEDULE_ID_HEADER, UNSCHEDULE_HEADER};
use crate::partition::store::Store;
use crate::protocol::Protocol;
use crate::simulator::peer::Peer;
use crate::simulator::server::Server;
use crate::simulator::streams::next_message;
use crate::simulator::wire::Wires;
use crate::time::Timestamp;

const WORKERS: usize = 3;
/// The longest delay of a job, in milliseconds.
const MAX_DELAY: u64 = 2000;

/// No heartbeat falls within a run, so that none can hide a timer that should have woken a shard and did not.
pub fn config(rng: &mut Rng) -> Config {
    let [first, second] = RETRY_DELAYS;
    let text = format!(
        r#"
        limits = {{ heartbeat = "1h", drain_timeout = "250ms" }}
        storage = {{ segment = "64 KiB", id_window = "1h" }}
        policy = [
            {{ subjects = "{FAMILY}", retry_delays = ["{first}ms", "{second}ms"] }},
            {{ subjects = "{FULL}", max_messages = 2 }},
            {{ subjects = "{TIMED}", ack_timeout = "200ms" }},
        ]"#
    );
    let mut config = Config::parse(text.as_bytes()).unwrap();
    config.storage.cache = rng.choice([0, 20_000, 1 << 20]).unwrap();
    config
}

pub struct Clients {
    pub stage: Stage,
    ledger: Ledger,
    publisher: Peer,
    /// It has the numbers of the jobs, by the client's sequence numbers.
    unanswered: BTreeMap<u64, u32>,
    workers: Vec<Worker>,
    /// The connection on which the stream has been asked for, until that has its answer.
    asking: Option<usize>,
}

impl Clients {
    pub fn new(now: Instant, rng: &mut Rng) -> Self {
        Self {
            stage: Stage::default(),
            ledger: Ledger::default(),
            publisher: Peer::new(now, rng),
            unanswered: BTreeMap::new(),
            workers: (0..WORKERS).map(|_| Worker::new(Peer::new(now, rng), rng)).collect(),
            asking: None,
        }
    }

    /// Asks for the stream. Nothing may go wrong until the clients are set up, since it does not ask again.
    pub fn create_stream(&mut self, now: Instant, server: &mut Server, wires: &mut Wires, rng: &mut Rng) {
        let wire = *self.asking.insert(server.accept(now, Protocol::Nats, wires, rng));
        let (body, out) = (json!({ "name": FAMILY, "subjects": [KEPT] }).to_string(), &mut wires[wire].to_broker);
        out.extend(b"CONNECT {\"verbose\":false}\r\nSUB in 1\r\n");
        write!(out, "PUB $JS.API.STREAM.CREATE.{FAMILY} in {}\r\n{body}\r\n", body.len()).unwrap();
    }

    pub fn is_set_up(&self) -> bool {
        self.asking.is_none()
            && self.publisher.engine.max_payload() > 0
            && self.workers.iter().all(|it| it.is_subscribed)
    }

    /// Publishes the jobs of the stuck key, at the head of the queue that other keys share.
    pub fn publish_stuck(&mut self, rng: &mut Rng) {
        let order = Order { subject: KEYED, is_queue: true, key: Some(STUCK), ..Order::default() };
        (0..3).for_each(|_| self.send(order, rng));
    }

    pub fn publish(&mut self, rng: &mut Rng) {
        let (Clocks { time, wall }, delay) = (self.ledger.clocks(), rng.u64(..=MAX_DELAY));
        // A few of the set times are in the past.
        let due = if rng.bool() { Due::After(time + delay) } else { Due::At(wall + delay - 100) };
        let later = Order { subject: LATER, is_queue: rng.bool(), due, ..Order::default() };
        let (schedule_id, key) = (Some(rng.u8(..3)), Some(rng.u8(..5)));
        let (order, count) = match rng.u8(..24) {
            // These are due together, and are more than their queue has room for.
            0 => (Order { subject: FULL, is_queue: true, ..later }, 4),
            1..4 => (Order { subject: KEPT, is_queue: false, ..later }, 1),
            4..9 => (later, 2),
            9..14 => (Order { schedule_id, ..later }, 1),
            14 | 15 => (Order { schedule_id, due: Due::Never, ..later }, 1),
            16 | 17 => (Order { subject: TIMED, is_queue: true, due: Due::Now, key, ..later }, 2),
            _ => (Order { subject: KEYED, due: Due::Now, key, ..later }, 3),
        };
        (0..count).for_each(|_| self.send(order, rng));
    }

    fn send(&mut self, order: Order, rng: &mut Rng) {
        let (mut headers, now) = (Headers::new(), self.ledger.clocks().time);
        match order.due {
            Due::After(time) => headers.append(DELAY_HEADER, format!("{}ms", time - now)).unwrap(),
            Due::At(wall) => headers.append(DELIVER_AT_HEADER, Timestamp(wall * 1_000_000).to_string()).unwrap(),
            Due::Now | Due::Never => {}
        }
        let id_header = if order.due == Due::Never { UNSCHEDULE_HEADER } else { SCHEDULE_ID_HEADER };
        for (name, value) in [(id_header, order.schedule_id), (ORDER_KEY_HEADER, order.key)] {
            value.into_iter().for_each(|value| headers.append(name, value.to_string()).unwrap());
        }
        let number = self.ledger.add(order);
        let mut payload = number.to_le_bytes().to_vec();
        payload.resize(rng.choice([4, 100, 3000]).unwrap(), 0);
        let choices = Choices::default().with_queue(order.is_queue).with_priority(Level::new(rng.u8(..10)).unwrap());
        let plain = Draft::new(Subject::new(order.subject).unwrap(), &payload);
        let sequence = self.publisher.engine.store(&Draft { choices, headers: headers.as_ref(), ..plain }).unwrap();
        self.unanswered.insert(sequence, number);
    }

    /// Gives the publisher and one worker a step. Call it after each step of the broker's time.
    pub fn step(
        &mut self,
        clocks: Clocks,
        wires: &mut Wires,
        rng: &mut Rng,
        mut drive: impl FnMut(&mut Peer, &mut Wires, &mut Rng),
    ) {
        self.ledger.set_clocks(clocks);
        if let Some(wire) = self.asking
            && let Some((_, answer)) = next_message(&mut wires[wire])
        {
            assert!(answer.contains("\"config\""), "the stream was not made: {answer}");
            (self.asking, wires[wire].is_hung_up) = (None, true);
        }
        drive(&mut self.publisher, wires, rng);
        while let Some(notice) = self.publisher.engine.next_notice() {
            if let Notice::Stored(sequence, outcome) = notice {
                assert!(matches!(outcome, Ok(_) | Err(StoreError::Refused(_))), "{outcome:?}");
                let number = self.unanswered.remove(&sequence).expect("each job has one answer");
                self.ledger.on_answer(number, outcome.is_ok());
            }
        }
        let worker = &mut self.workers[rng.usize(..WORKERS)];
        drive(&mut worker.peer, wires, rng);
        worker.step(&mut self.ledger, self.stage, rng);
    }

    /// Breaks one client's connection.
    pub fn cut_one(&mut self, now: Instant, wires: &mut Wires, rng: &mut Rng) {
        let worker = self.workers.get_mut(rng.usize(..=WORKERS));
        worker.map_or(&mut self.publisher, |it| &mut it.peer).cut(now, wires, rng);
    }

    /// Describes something that is still due in this stage.
    pub fn missing(&self) -> Option<String> {
        let is_last = self.stage == Stage::Unstuck;
        let is_busy = is_last && !self.workers.iter().all(Worker::is_idle);
        self.ledger.missing(is_last).or(is_busy.then(|| "a worker's confirmation".into()))
    }

    /// Whether all is done, and the store of the jobs' owner has nothing left that could still fire or come again.
    pub fn is_done(&self, owner: &Store) -> bool {
        owner.backlogs.message_count() == 0 && self.missing().is_none()
    }

    /// Checks that the stream, which is in one of these stores, has each of its jobs once.
    pub fn check_stream<'a>(&self, stores: impl Iterator<Item = &'a Store>) {
        let stored: u64 = stores.flat_map(|store| store.streams.iter()).map(|(_, it)| it.messages.count()).sum();
        assert_eq!(stored, self.ledger.count_kept(), "the stream lacks a job, or has one twice");
    }
}
