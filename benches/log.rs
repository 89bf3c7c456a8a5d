//! The log: appending records, with and without the disk, and recovery's scan.
#![allow(missing_docs)]

use std::hint::black_box;
use std::time::{Duration, Instant};

use corecast::data_dir::Files;
use corecast::log::{Disk, Found, Log, Manifest, RECORD_HEAD, Recovery, Room, Segments, Settings, register};
use corecast::time::Time;
use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use tempfile::TempDir;

const SIZES: [usize; 2] = [128, 1024];
/// The records in one commit.
const GROUP: usize = 256;
const SCANNED_BYTES: usize = 64 << 20;
const DIR: &str = "log";
/// No time passes, so nothing is written but what is committed.
const NOW: Time = Time(0);

/// A log in a temporary directory, whose jobs run on this thread.
struct Rig {
    log: Log,
    disk: Files,
    _dir: TempDir,
}

impl Rig {
    fn new() -> Self {
        let dir = TempDir::new().unwrap();
        let disk = Files::create(dir.path()).unwrap();
        let manifest = Manifest { salt: 7, segment_size: 16 << 20, ..Manifest::EMPTY };
        disk.make_dir(DIR).unwrap();
        register::create(&disk, &Segments::manifest_path(DIR, 0), &manifest).unwrap();
        let log = Log::new(DIR, 0, manifest, Settings { sync_interval: None, cache_bytes: 1 << 20 });
        Self { log, disk, _dir: dir }
    }

    fn work(&mut self) {
        while let Some(job) = self.log.next_job(NOW) {
            self.log.done(NOW, job.run(&self.disk).unwrap());
        }
    }

    /// Appends a group and commits it. Returns the time that the appending alone took.
    fn commit_group(&mut self, body: &[u8]) -> Duration {
        while self.log.room_to_publish(NOW, GROUP * (RECORD_HEAD + body.len())) != Room::Ready {
            assert!(!self.log.is_short_of_space(), "the disk is full");
            self.work();
        }
        let start = Instant::now();
        (0..GROUP).for_each(|_| _ = black_box(self.log.append(&[body])));
        let appending = start.elapsed();
        self.log.commit(self.log.end());
        self.work();
        appending
    }

    /// Gives up the full segments, so that a run of any length takes little space.
    fn trim(&mut self) {
        let start = self.log.oldest_needed(self.log.end());
        if start > self.log.start() {
            self.log.release(start);
            self.work();
        }
    }
}

/// `append` is the copy and the CRC, which a shard does itself. `commit` adds the write, the sync and new segments.
fn appending(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("log");
    group.throughput(Throughput::Elements(GROUP as u64)).sample_size(10);
    group.warm_up_time(Duration::from_millis(300)).measurement_time(Duration::from_secs(1));
    for size in SIZES {
        let (mut rig, body) = (Rig::new(), vec![7; size]);
        let mut commit = || {
            rig.trim();
            rig.commit_group(&body)
        };
        group.bench_function(BenchmarkId::new("append", size), |bencher| {
            bencher.iter_custom(|groups| (0..groups).map(|_| commit()).sum());
        });
        group.bench_function(BenchmarkId::new("commit", size), |bencher| bencher.iter(&mut commit));
    }
}

/// Reading a log from the disk and checking each record, as a start does.
fn recovering(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("recovery");
    group.sample_size(10);
    for size in SIZES {
        let (mut rig, body, groups) = (Rig::new(), vec![7; size], SCANNED_BYTES / size / GROUP);
        (0..groups).for_each(|_| _ = rig.commit_group(&body));
        rig.log.close();
        rig.work();

        let manifest = register::read(&rig.disk, &Segments::manifest_path(DIR, 0)).unwrap();
        let recovery = Recovery::new(&rig.disk, DIR, 0, manifest).unwrap();
        group.throughput(Throughput::Elements((groups * GROUP) as u64));
        group.bench_function(BenchmarkId::new("scan", size), |bencher| {
            bencher.iter(|| {
                let mut records = 0;
                let mut count = |found: Found<'_>| {
                    records += usize::from(matches!(found, Found::Record(..)));
                    Ok(())
                };
                recovery.scan(&mut count).unwrap();
                assert_eq!(records, groups * GROUP);
            });
        });
    }
}

criterion_group!(benches, appending, recovering);
criterion_main!(benches);
