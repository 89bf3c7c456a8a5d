//! This module owns the tests that give a single shard's store one fault of the disk at a time.

use std::time::Duration;

use fastrand::Rng;

use super::disk::FakeDisk;
use crate::address::Subject;
use crate::config::Storage;
use crate::data_dir::{self, DataDirError, Layout};
use crate::log::{BLOCK, Disk, DiskError, Room};
use crate::message::stored::MessageId;
use crate::message::{Choices, ConnectionId, Draft, MessageRef};
use crate::partition::store::{Arrival, Holder, Reclaimer, Store};
use crate::time::Time;

const SEGMENT: usize = Storage::MIN_SEGMENT;
const MANIFEST: &str = "logs-1/000.manifest";
const HOLDER: Holder = Holder { durable: None, priority: 4, deadline: None, deliveries: 0, due: None, order_key: None };

fn segment(number: usize) -> String {
    format!("logs-1/000-{number:012}.segment")
}

fn storage() -> Storage {
    Storage { segment: SEGMENT, ..Storage::default() }
}

fn try_open(disk: &FakeDisk) -> Result<Rig<'_>, DataDirError> {
    let layout = Layout { shards: None, default_shards: 1, spreads: Default::default() };
    let opened = data_dir::open(disk, &layout, &storage(), 1)?;
    Ok(Rig { disk, store: opened.stores.into_iter().next().unwrap(), now: Time(0) })
}

fn open(disk: &FakeDisk) -> Rig<'_> {
    try_open(disk).unwrap()
}

fn refusal(disk: &FakeDisk) -> String {
    let used = disk.state().used();
    let error = try_open(disk).err().expect("it refuses to start").to_string();
    assert_eq!(disk.state().used(), used, "it removes nothing");
    error
}

/// It holds a store with one queue, whose messages are known by their payloads' first bytes.
struct Rig<'a> {
    disk: &'a FakeDisk,
    store: Store,
    now: Time,
}

impl Rig<'_> {
    fn work(&mut self) -> Result<(), DiskError> {
        while let Some(job) = self.store.log.next_job(self.now) {
            self.store.log.done(self.now, job.run(self.disk)?);
        }
        Ok(())
    }

    /// Appends a message, unless the log has no room for it now.
    fn offer(&mut self, mark: u8, len: usize) -> Room {
        let (choices, payload, mut bytes) = (Choices::default().with_persistent(true), vec![mark; len], Vec::new());
        let message = MessageRef::new(
            ConnectionId(1),
            Draft { choices, ..Draft::new(Subject::new("q").unwrap(), &payload) }.encode(&mut bytes),
        );
        let arrival = Arrival {
            is_persistent: true,
            message: &message,
            claim: None,
            key: None,
            holders: &[HOLDER],
            replaces: None,
        };
        let room = self.store.room_for(self.now, &arrival);
        if room == Room::Ready {
            self.store.keep(self.now, &arrival);
        }
        room
    }

    /// Commits each message in a write of its own, of one block.
    fn publish(mut self, marks: impl IntoIterator<Item = u8>) -> Self {
        for mark in marks {
            while self.offer(mark, 1000) != Room::Ready {
                self.work().unwrap();
            }
            self.commit();
        }
        self
    }

    fn commit(&mut self) {
        let end = self.store.log.end();
        self.store.log.commit(end);
        self.work().unwrap();
        assert!(self.store.log.commit(end));
    }

    fn ids(&self) -> Vec<MessageId> {
        self.store.backlogs.iter().flat_map(|(_, backlog)| backlog.ids()).collect()
    }

    fn read(&mut self, id: MessageId) -> Result<u8, DiskError> {
        loop {
            if let Some(message) = self.store.load(id, None) {
                return Ok(message.payload()[0]);
            }
            self.store.fetch(id);
            self.work()?;
        }
    }

    fn marks(&mut self) -> Vec<u8> {
        self.ids().into_iter().map(|id| self.read(id).unwrap()).collect()
    }

    /// Acknowledges every message, and leaves the job that frees their segments to the next [`Rig::work`].
    fn acknowledge_all(&mut self) {
        self.store.remove(self.store.backlogs.of_subject(b"q").unwrap(), &self.ids());
        self.commit();
        let mut reclaimer = Reclaimer::new(&self.store.log);
        while reclaimer.work(&mut self.store, self.now) {}
    }
}

fn repaired(disk: &FakeDisk) -> Vec<u8> {
    assert!(!data_dir::check(disk, &storage()).unwrap().damage.is_empty());
    assert!(data_dir::repair(disk, &storage(), 2).unwrap().old_logs.is_some());
    assert_eq!(data_dir::check(disk, &storage()).unwrap().damage, []);
    open(disk).marks()
}

#[test]
fn a_torn_last_write_is_cut_and_later_writes_survive_a_second_restart() {
    for seed in 0..60 {
        let disk = FakeDisk::default();
        let mut rig = open(&disk).publish(0..3);
        assert_eq!([rig.offer(3, 5000), rig.offer(4, 5000)], [Room::Ready; 2]);
        rig.store.log.commit(u64::MAX);
        disk.state().fail_at = Some(2);
        assert!(rig.work().is_err());
        disk.state().recover(true, &mut Rng::with_seed(seed));

        let mut rig = open(&disk);
        let kept = rig.marks();
        assert!(kept == [0, 1, 2] || kept == [0, 1, 2, 3, 4], "{kept:?}");
        rig.publish([9]);
        disk.state().recover(true, &mut Rng::with_seed(seed));
        assert_eq!(open(&disk).marks(), [kept, vec![9]].concat());
    }
}

#[test]
fn a_segment_that_was_just_made_is_neither_data_nor_damage() {
    for (number, len) in [(1, 0), (2, BLOCK), (7, 0), (7, SEGMENT)] {
        let disk = FakeDisk::default();
        open(&disk).publish(0..3);
        _ = disk.remove(&segment(number));
        disk.allocate(&segment(number), len as u64).unwrap();
        assert_eq!(open(&disk).publish(3..200).marks(), Vec::from_iter(0..200));
    }
}

#[test]
fn an_emptied_log_gives_its_space_back_and_no_id_is_used_again() {
    let disk = FakeDisk::default();
    let mut rig = open(&disk).publish(0..=255);
    let (last, used) = (*rig.ids().last().unwrap(), disk.state().used());
    rig.acknowledge_all();
    rig.work().unwrap();
    let left = disk.state().used();
    assert!(left < used / 2);
    disk.state().recover(true, &mut Rng::with_seed(0));
    assert_eq!(disk.state().used(), left, "a power cut brings no removed segment back");

    // The acknowledgements have outlived most of their messages' records.
    assert!(open(&disk).publish([7]).ids()[0] > last);
    assert_eq!(open(&disk).marks(), [7]);
}

#[test]
fn the_segments_that_a_crash_leaves_while_they_are_freed_go_after_the_next_start() {
    let crashes = (1..).take_while(|&fail_at| {
        let disk = FakeDisk::default();
        let mut rig = open(&disk).publish((0..=255).chain(0..=255));
        assert!(disk.state().used() > 32 * SEGMENT);
        rig.acknowledge_all();
        disk.state().fail_at = Some(fail_at);
        let has_crashed = rig.work().is_err();
        disk.state().recover(false, &mut Rng::with_seed(0));

        let mut rig = open(&disk);
        let mut reclaimer = Reclaimer::new(&rig.store.log);
        while reclaimer.work(&mut rig.store, rig.now) {}
        rig.work().unwrap();
        let segments = disk.state().used() / SEGMENT;
        assert!(segments <= 10, "{segments} segments are left after a crash at change {fail_at}");
        has_crashed
    });
    assert!(crashes.count() > 20);
}

#[test]
fn a_write_or_sync_that_fails_commits_nothing_and_is_not_tried_again() {
    for calls in [1, 2] {
        let disk = FakeDisk::default();
        let mut rig = open(&disk).publish(0..1);
        assert_eq!(rig.offer(1, 9), Room::Ready);
        let end = rig.store.log.end();
        rig.store.log.commit(end);
        disk.state().fail_at = Some(calls);
        assert!(rig.work().unwrap_err().to_string().contains(&segment(0)));
        disk.state().fail_at = None;
        rig.work().unwrap();
        assert!(!rig.store.log.commit(end));
    }
}

#[test]
fn a_slow_disk_holds_publishes_back_rather_than_gathering_them() {
    let disk = FakeDisk::default();
    let mut rig = open(&disk);
    assert_eq!(rig.offer(0, 20_000_000), Room::Soon);
    rig.work().unwrap();
    let taken = (0..20_000).take_while(|_| rig.offer(0, 1000) == Room::Ready).count();
    assert!((3000..5000).contains(&taken), "{taken}");
}

#[test]
fn a_count_of_deliveries_is_logged_though_the_log_is_slow_to_grow() {
    let disk = FakeDisk::default();
    let mut rig = open(&disk).publish(0..1);
    let (ids, queue) = (rig.ids(), rig.store.backlogs.of_subject(b"q").unwrap());
    // No job runs meanwhile, so these counts use up all the room that the log has.
    (1..=50_000).for_each(|count| rig.store.set_deliveries(queue, count, &ids));
    assert!(rig.store.log.owes());
    rig.commit();
    disk.state().recover(true, &mut Rng::with_seed(0));

    let store = open(&disk).store;
    assert_eq!(store.backlogs[store.backlogs.of_subject(b"q").unwrap()].deliveries(ids[0]), Some(50_000));
}

#[test]
fn a_flipped_bit_is_damage_once_anything_shows_that_it_was_synced() {
    type Finish = fn(&mut Rig<'_>);
    let seal = |rig: &mut Rig<'_>| rig.now = rig.now + Duration::from_secs(1);
    let close = |rig: &mut Rig<'_>| rig.store.log.close();
    let cases: [(usize, Finish); 4] =
        [(3 * BLOCK + 500, |_| ()), (3 * BLOCK + 9, |_| ()), (9 * BLOCK + 500, seal), (9 * BLOCK + 500, close)];
    for (offset, finish) in cases {
        let disk = FakeDisk::default();
        let mut rig = open(&disk).publish(0..10);
        finish(&mut rig);
        rig.work().unwrap();
        disk.state().bytes(&segment(0))[offset] ^= 4;

        let (error, block) = (refusal(&disk), offset / BLOCK);
        assert!(error.starts_with(&segment(0)) && error.contains("corecast repair"), "{error}");
        assert!([0, 40].iter().any(|head| error.contains(&format!("offset {},", block * BLOCK + head))), "{error}");
        // Damage to a group's head alone costs no message.
        assert_eq!(
            repaired(&disk),
            Vec::from_iter((0..10).filter(|&mark| usize::from(mark) != block || offset % BLOCK < 40))
        );
    }
}

#[test]
fn a_bit_that_flips_while_the_broker_runs_is_never_served() {
    let disk = FakeDisk::default();
    open(&disk).publish(0..2);
    let mut rig = open(&disk);
    disk.state().bytes(&segment(0))[BLOCK + 500] ^= 1;
    let ids = rig.ids();
    assert_eq!(rig.read(ids[0]).unwrap(), 0);
    assert!(rig.read(ids[1]).unwrap_err().to_string().contains("damaged record at offset 4136"));
}

#[test]
fn a_synced_segment_that_is_cut_short_or_missing_is_reported() {
    // The third segment is the last that holds anything.
    for (number, len, what) in [
        (0, None, "is missing"),
        (1, None, "is missing"),
        (2, None, "is missing"),
        (1, Some(5), "is cut short"),
        (2, Some(5), "is cut short"),
    ] {
        let disk = FakeDisk::default();
        open(&disk).publish(0..40);
        match len {
            Some(blocks) => disk.state().bytes(&segment(number)).truncate(blocks * BLOCK),
            None => disk.remove(&segment(number)).unwrap(),
        }
        assert!(refusal(&disk).starts_with(&format!("{} {what}", segment(number))));
        let lost = 16 * number + len.unwrap_or(0)..16 * (number + 1);
        assert_eq!(repaired(&disk), Vec::from_iter((0..40).filter(|&mark| !lost.contains(&mark.into()))));
    }
}

#[test]
fn a_damaged_manifest_or_state_refuses_the_start_and_loses_nothing() {
    for (file, is_missing) in [(MANIFEST, false), (MANIFEST, true), ("state", false), ("state", true)] {
        let disk = FakeDisk::default();
        open(&disk).publish(0..40);
        disk.state().bytes(file)[20] ^= 1;
        assert_eq!(open(&disk).marks().len(), 40, "one whole half is enough");
        match is_missing {
            true => disk.remove(file).unwrap(),
            false => [20, BLOCK + 20].into_iter().for_each(|at| disk.state().bytes(file)[at] ^= 1),
        }
        assert!(refusal(&disk).starts_with(file));
        assert_eq!(repaired(&disk), Vec::from_iter(0..40));
    }
}

#[test]
fn a_misplaced_or_stale_block_is_detected_though_it_has_checksums_of_its_own() {
    let disk = FakeDisk::default();
    open(&disk).publish(0..10);
    disk.state().bytes(&segment(0)).copy_within(BLOCK..2 * BLOCK, 5 * BLOCK);
    assert!(refusal(&disk).contains("is damaged at offset 20480"));

    let disk = FakeDisk::default();
    let rig = open(&disk).publish(0..1);
    let stale = disk.state().bytes(MANIFEST).clone();
    rig.publish(1..100);
    *disk.state().bytes(MANIFEST) = stale;
    assert!(refusal(&disk).contains("manifest is older than its segments"));
}
