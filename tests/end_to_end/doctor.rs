//! `corecast doctor`.

use std::fs;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::harness::{Broker, corecast, shard_counts};
use crate::serve::limited;

/// Its exit status and its report, with single spaces.
fn doctor(mut command: Command, data_dir: &Path) -> (Option<i32>, String) {
    let output = command.args(["doctor", "--data-dir"]).arg(data_dir).output().unwrap();
    (output.status.code(), Vec::from_iter(str::from_utf8(&output.stdout).unwrap().split_whitespace()).join(" "))
}

#[test]
fn a_machine_that_runs_the_broker_passes_and_nothing_is_left_behind() {
    let dir = TempDir::new().unwrap();
    let (status, report) = doctor(corecast(), &dir.path().join("not/yet"));
    assert_eq!(status, Some(0), "{report}");
    for check in ["kernel", "ok io_uring", "ok memlock", "descriptors", "ok CPU affinity", "CPU quota", "file system"] {
        assert!(report.contains(check), "{report}");
    }
    assert!(report.contains("sync latency median"), "{report}");
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);
}

#[test]
fn beside_a_running_broker_it_judges_the_shards_that_the_data_has() {
    let shards = shard_counts()[1];
    let broker = Broker::start(shards);
    let before = broker.files();
    let (status, report) = doctor(corecast(), &broker.data_dir());
    assert!(status == Some(0) && report.contains(&format!("CPU affinity {shards} shard(s)")), "{report}");
    assert_eq!(broker.files(), before);
}

#[test]
fn each_shortfall_is_named_with_its_remedy() {
    let dir = TempDir::new().unwrap();
    fs::write(dir.path().join("file"), "").unwrap();
    for (command, data_dir, wanted, finding, remedy) in [
        (limited("-l 64"), "data", 1, "FAIL memlock", "remedy: raise it with `ulimit -l`"),
        (limited("-n 20"), "data", 1, "FAIL descriptors", "remedy: raise it with `ulimit -n`"),
        (limited("-n 4096"), "data", 0, "warn descriptors", "remedy: raise `ulimit -Hn`"),
        (corecast(), "file/data", 1, "FAIL data directory", "remedy: make it a writable directory"),
    ] {
        let (status, report) = doctor(command, &dir.path().join(data_dir));
        assert!(status == Some(wanted) && report.contains(finding) && report.contains(remedy), "{report}");
    }
}
