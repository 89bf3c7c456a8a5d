//! This module owns the tests of checkpoints that take several turns, while the state changes and the power fails.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use super::disk::FakeDisk;
use super::replay::{self, Omissions};
use crate::address::{Pattern, Subject};
use crate::catalog::{Change, Durable, DurableId, DurableName};
use crate::config::Storage;
use crate::data_dir::{self, Layout};
use crate::log::{BLOCK, DiskError, Room};
use crate::message::stored::{Claim, DedupeKey};
use crate::message::{Choices, ClientId, ConnectionId, Draft, MessageRef};
use crate::partition::store::{Arrival, Checkpoint, Reclaimer, Record, Store};
use crate::time::Time;

const NOW: Time = Time(1);
const DURABLES: u64 = 100;
const PRODUCERS: u64 = 700;

/// Makes a durable that collects nothing, and takes about 450 bytes in a checkpoint.
pub fn idle_durable(number: u64) -> Record<'static> {
    let (name, pattern) = (DurableName::new("guest", &format!("{number:0>250}")), "idle".repeat(50));
    let durable = Durable { id: DurableId(number), name, pattern: Pattern::new(&pattern).unwrap() };
    Record::Catalog(Change::Declared(Arc::new(durable)))
}

/// Runs the jobs of a store's log until all its records are synced.
pub fn sync(store: &mut Store, disk: &FakeDisk) -> Result<(), DiskError> {
    store.log.sync(store.log.end());
    while let Some(job) = store.log.next_job(NOW) {
        store.log.done(NOW, job.run(disk)?);
    }
    Ok(())
}

/// Logs and applies a record, once the log has grown enough for it.
pub fn commit(store: &mut Store, disk: &FakeDisk, record: &Record<'_>) {
    while store.commit_if_room(NOW, record) != Room::Ready {
        sync(store, disk).unwrap();
    }
}

fn open(disk: &FakeDisk) -> Store {
    let layout = Layout { shards: None, default_shards: 1, spreads: Default::default() };
    let storage = Storage { segment: Storage::MIN_SEGMENT, id_window: Duration::from_secs(3600), ..Storage::default() };
    data_dir::open(disk, &layout, &storage, 1).unwrap().stores.remove(0)
}

/// Stores a message that no backlog takes, so that only its producer and its key last.
fn publish(store: &mut Store, disk: &FakeDisk, producer: u64, sequence: u64, len: usize) {
    let (choices, payload, mut bytes) = (Choices::default().with_persistent(true), vec![0; len], Vec::new());
    let draft = Draft { choices, ..Draft::new(Subject::new("q").unwrap(), &payload) };
    let message = &MessageRef::new(ConnectionId(1), draft.encode(&mut bytes));
    let producer = ClientId(u128::from(producer).to_le_bytes());
    let (claim, key) =
        (Claim { producer, sequence, floor: sequence }, DedupeKey::new(&producer.0, &sequence.to_le_bytes()));
    let arrival =
        Arrival { message, is_persistent: true, claim: Some(claim), key: Some(key), holders: &[], replaces: None };
    while store.room_for(NOW, &arrival) != Room::Ready {
        sync(store, disk).unwrap();
    }
    store.keep(NOW, &arrival);
}

/// Makes a store with a large checkpoint, and enough dead records that writing one is worth it.
fn large_store(disk: &FakeDisk) -> Store {
    let mut store = open(disk);
    for number in 1..=DURABLES {
        commit(&mut store, disk, &idle_durable(number));
        commit(&mut store, disk, &Record::Missed(DurableId(number), number));
    }
    (0..2 * PRODUCERS).for_each(|number| publish(&mut store, disk, number % PRODUCERS, 1 + number, 300));
    sync(&mut store, disk).unwrap();
    store
}

/// Changes each kind of state, at places that the checkpoint has passed and at places that it has yet to reach.
fn change(store: &mut Store, disk: &FakeDisk, turn: u64, rng: &mut Rng) {
    commit(store, disk, &idle_durable(DURABLES + 1 + turn));
    for index in 0..4 {
        commit(store, disk, &Record::Catalog(Change::Deleted(DurableId(rng.u64(1..=DURABLES)))));
        let id = DurableId(rng.u64(1..=DURABLES));
        if store.catalog().has(id) {
            commit(store, disk, &Record::Missed(id, rng.u64(..2) * 512));
        }
        publish(store, disk, rng.u64(..PRODUCERS + 100), 10_000 + 4 * turn + index, 9);
    }
}

/// Reclaims until the old segments are gone, or until the disk stops at its `fail_at`-th change, and then cuts the power.
///
/// Gives the number of turns that wrote a part of the checkpoint, and whether it got to the end.
fn reclaim_and_crash(fail_at: u32) -> (usize, bool) {
    let (disk, mut rng) = (FakeDisk::default(), Rng::with_seed(fail_at.into()));
    let mut store = large_store(&disk);
    let (mut reclaimer, mut turns, mut left) = (Reclaimer::new(&store.log), 0, fail_at);
    let is_finished = (0..100).find_map(|turn| {
        change(&mut store, &disk, turn, &mut rng);
        sync(&mut store, &disk).unwrap();
        // Reclaiming changes no state, so whatever part of its work survives, the log must give this store.
        let end = store.log.end();
        reclaimer.work(&mut store, NOW);
        turns += usize::from(store.log.end() > end);
        disk.state().fail_at = Some(left);
        if sync(&mut store, &disk).is_err() {
            return Some(false);
        }
        left = disk.state().fail_at.take().unwrap();
        (store.log.start() > 0).then_some(true)
    });
    disk.state().recover(true, &mut rng);
    open(&disk);
    replay::check(&disk, 0, &store, store.catalog(), Omissions::default());
    (turns, is_finished.expect("the old segments are released"))
}

#[test]
fn a_crash_at_any_step_of_a_checkpoint_over_several_turns_loses_no_state() {
    let mut crashed_in = BTreeSet::new();
    let turns = (1..).find_map(|fail_at| {
        let (turns, is_finished) = reclaim_and_crash(fail_at);
        crashed_in.extend((!is_finished).then_some(turns));
        is_finished.then_some(turns)
    });
    assert!(turns >= Some(4), "the checkpoint took only {turns:?} turns");
    assert_eq!(crashed_in, BTreeSet::from_iter(1..=turns.unwrap()), "the power must have failed in each turn");
}

#[test]
fn restarts_on_a_full_disk_do_not_use_up_the_room_for_a_checkpoint() {
    let disk = FakeDisk::default();
    large_store(&disk);
    let used = disk.state().used();
    disk.state().capacity = Some(used);
    // Each run ends once its first turn is written, before any segment is deleted.
    for _ in 0..40 {
        let mut store = open(&disk);
        store.log.reserve_checkpoint(Checkpoint::size(&store));
        sync(&mut store, &disk).unwrap();
        Reclaimer::new(&store.log).work(&mut store, NOW);
        while !store.log.sync(store.log.end()) {
            let job = store.log.next_job(NOW).unwrap();
            store.log.done(NOW, job.run(&disk).unwrap());
        }
    }
    let mut store = open(&disk);
    assert_eq!(store.log.start(), 0);
    let mut reclaimer = Reclaimer::new(&store.log);
    for _ in 0..20 {
        reclaimer.work(&mut store, NOW);
        sync(&mut store, &disk).unwrap();
    }
    assert_eq!(store.log.room_to_publish(NOW, 1), Room::Ready);
}

#[test]
fn a_checkpoint_waits_for_a_slow_disk_and_then_goes_on_where_it_was() {
    let written_after_delay = |is_slow: bool| {
        let disk = FakeDisk::default();
        let mut store = large_store(&disk);
        let (mut reclaimer, filler) = (Reclaimer::new(&store.log), Record::Missed(DurableId(1), 1));
        while store.log.room_to_publish(NOW, 5 << 20) != Room::Ready {
            sync(&mut store, &disk).unwrap();
        }
        reclaimer.work(&mut store, NOW);
        if is_slow {
            while !store.log.is_backed_up() {
                store.commit(&filler);
            }
            assert!(!reclaimer.work(&mut store, NOW), "waiting for the disk must not keep the shard awake");
        }
        sync(&mut store, &disk).unwrap();
        let end = store.log.end();
        while !store.log.is_releasing() {
            assert!(reclaimer.work(&mut store, NOW));
        }
        store.log.end() - end
    };
    assert!(written_after_delay(true).abs_diff(written_after_delay(false)) < 2 * BLOCK as u64);
}
