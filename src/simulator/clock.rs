//! This module owns the tests of steps of the system's clock with restarts after them. Each test sets both clocks.

use std::time::{Duration, Instant};

use fastrand::Rng;

use super::disk::FakeDisk;
use crate::address::Subject;
use crate::config::Storage;
use crate::data_dir::{self, Layout};
use crate::log::Room;
use crate::message::stored::{DedupeKey, MessageId};
use crate::message::{Choices, ConnectionId, Draft, MessageRef};
use crate::partition::store::{Arrival, Holder, Reclaimer, Store};
use crate::time::{Clock, Reading, Time};

const MINUTE: i64 = 60_000;
const TTL: Duration = Duration::from_secs(3600);

/// It holds a machine's disk and clocks, and the stores of the broker that runs on it.
struct Machine {
    disk: FakeDisk,
    instant: Instant,
    wall: Time,
    clock: Clock,
    stores: Vec<Store>,
}

impl Machine {
    fn new(shards: usize) -> Self {
        let (instant, wall) = (Instant::now(), Time(1_800_000_000_000));
        let mut it =
            Self { disk: FakeDisk::default(), instant, wall, clock: Clock::new(instant, wall), stores: vec![] };
        it.restart(shards, 0);
        it
    }

    /// Cuts the power for this many minutes.
    fn restart(&mut self, shards: usize, minutes: i64) {
        self.disk.state().recover(true, &mut Rng::with_seed(0));
        self.wall.0 = self.wall.0.saturating_add_signed(minutes * MINUTE);
        let layout = Layout { shards: Some(shards), default_shards: 1, spreads: Default::default() };
        let storage = Storage { segment: Storage::MIN_SEGMENT, ..Storage::default() };
        self.stores = data_dir::open(&self.disk, &layout, &storage, 1).unwrap().stores;
        self.clock = Clock::resume(Store::last_reading(&self.stores), self.instant, self.wall);
    }

    fn now(&self) -> Time {
        self.clock.time(self.instant)
    }

    /// Lets a minute pass, and then moves the system's clock by `minutes`.
    fn step(&mut self, minutes: i64) {
        self.instant += Duration::from_secs(60);
        self.wall.0 = self.wall.0.saturating_add_signed((1 + minutes) * MINUTE);
    }

    /// Runs a shard's jobs, and starts its next turn.
    fn turn(&mut self, shard: usize) -> &mut Store {
        let (time, store) = (self.now(), &mut self.stores[shard]);
        store.log.commit(store.log.end());
        while let Some(job) = store.log.next_job(time) {
            store.log.done(time, job.run(&self.disk).unwrap());
        }
        store.note_clock(Reading { time, wall: self.wall });
        store
    }

    /// Stores a message that has a TTL, and whose own ID is `text`.
    fn publish(&mut self, shard: usize, text: &str) -> MessageId {
        let (now, choices, mut bytes) = (self.now(), Choices::default().with_persistent(true), Vec::new());
        let draft = Draft { choices, ..Draft::new(Subject::new("q").unwrap(), text.as_bytes()) };
        let (message, key) =
            (MessageRef::new(ConnectionId(1), draft.encode(&mut bytes)), DedupeKey::new(b"q", text.as_bytes()));
        let holders = &[Holder {
            durable: None,
            priority: 4,
            deadline: Some(now + TTL),
            deliveries: 0,
            due: None,
            order_key: None,
        }];
        let arrival =
            Arrival { is_persistent: true, message: &message, claim: None, key: Some(key), holders, replaces: None };
        while self.turn(shard).room_for(now, &arrival) != Room::Ready {}
        let (id, _) = self.stores[shard].keep(now, &arrival);
        self.turn(shard);
        id
    }

    fn is_repeat(&self, text: &str) -> bool {
        self.stores
            .iter()
            .any(|store| store.recall(self.now(), None, Some(DedupeKey::new(b"q", text.as_bytes()))).is_some())
    }

    /// Says how long it is until the first message expires.
    fn minutes_left(&self) -> i64 {
        let deadlines =
            self.stores.iter().flat_map(|store| store.backlogs.iter()).filter_map(|(_, it)| it.next_deadline());
        (deadlines.min().unwrap().0 as i64 - self.now().0 as i64) / MINUTE
    }
}

#[test]
fn a_step_either_way_changes_no_ttl_and_no_id_window_after_a_restart() {
    for (step, shards) in [(120, 1), (-120, 1), (120, 3), (-120, 3)] {
        let mut machine = Machine::new(1);
        machine.step(step);
        machine.publish(0, "after");
        machine.restart(shards, 5);
        assert_eq!((machine.minutes_left(), machine.is_repeat("after")), (55, true));
        machine.restart(shards, 56);
        assert_eq!((machine.minutes_left(), machine.is_repeat("after")), (-1, false));
    }
}

#[test]
fn steps_that_one_shard_has_logged_hold_for_the_earlier_messages_of_all() {
    let mut machine = Machine::new(2);
    machine.publish(0, "before");
    for step in [600, -60] {
        machine.step(step);
        machine.publish(1, "after");
    }
    machine.restart(2, 3);
    assert_eq!((machine.minutes_left(), machine.is_repeat("before")), (55, true));
    assert_eq!(Store::last_reading(&machine.stores).wall_at(machine.now()), machine.wall);
}

#[test]
fn a_step_is_remembered_after_its_segment_is_reclaimed() {
    let mut machine = Machine::new(1);
    machine.step(120);
    let mut reclaimer = Reclaimer::new(&machine.stores[0].log);
    for _ in 0..100 {
        let (id, now, store) = (machine.publish(0, "passing"), machine.now(), &mut machine.stores[0]);
        store.remove(store.backlogs.of_subject(b"q").unwrap(), &[id]);
        while reclaimer.work(store, now) {}
    }
    machine.publish(0, "kept");
    assert!(machine.stores[0].log.start() > 0);
    machine.restart(1, 0);
    assert_eq!(machine.minutes_left(), 60);
}
