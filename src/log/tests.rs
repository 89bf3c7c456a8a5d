//! Tests of the log's decisions. They answer its jobs by hand, and the simulator covers the log on a disk.

use super::segments::Resized;
use super::*;

const NOW: Time = Time(0);

fn empty_log() -> Log {
    let manifest = Manifest { segment_size: 1 << 20, ..Manifest::EMPTY };
    Log::new("log", 0, manifest, Settings { sync_interval: None, cache_bytes: 1 << 20 })
}

/// Answers every job as a healthy disk would.
fn run_jobs(log: &mut Log) {
    while let Some(job) = log.next_job(NOW) {
        let result = match job.work {
            Work::Write { sync_from, .. } => JobResult::Written { synced: sync_from.is_some() },
            Work::Resize { new, .. } => JobResult::Resized(Resized { manifest: new, refusal: None }),
            Work::Read(_) | Work::Amend(..) | Work::Close(_) | Work::Fail { .. } => {
                panic!("the log has no reason for this job")
            }
        };
        log.done(NOW, Done(result));
    }
}

#[test]
fn a_new_log_takes_no_space_until_a_bookkeeping_record_needs_some() {
    let mut log = empty_log();
    run_jobs(&mut log);
    assert_eq!(log.file_bytes(), 0);

    log.append_in_time(b"first");
    run_jobs(&mut log);
    assert!(!log.owes() && log.end() > 0 && log.sync(log.end()));
}

#[test]
#[should_panic(expected = "a segment with live records was deleted")]
fn deleting_a_segment_with_a_live_record_stops_the_broker() {
    let mut log = empty_log();
    let places = [(); 3].map(|()| {
        while log.room_to_publish(NOW, 1 << 20) != Room::Ready {
            run_jobs(&mut log);
        }
        log.append(&[&vec![7; 1 << 20]])
    });
    log.hold(places[0]);
    log.release(places[2].position - format::GROUP_HEAD as u64);
    run_jobs(&mut log);
}
