//! Which backups the timer's script keeps. A stand-in takes the place of `corecast backup`, so that it can fail.

use std::fs;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

const JOB: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/corecast-backup-job");

/// Runs the job over these directories, with `corecast backup` ending so. Gives its status, and what is left.
fn run(there: &[&str], keep: &str, status: i32) -> (Option<i32>, Vec<String>) {
    let dir = TempDir::new().unwrap();
    there.iter().for_each(|name| fs::create_dir_all(dir.path().join(name).join("logs-1")).unwrap());
    let script = format!("corecast() {{ mkdir \"$2\" && touch \"$2/new\"; return {status}; }}; . \"$0\"");
    let output = Command::new("sh").args(["-c", &script, JOB]).arg(dir.path()).arg(keep).output().unwrap();
    let name = |path: &Path| match path.join("new").exists() {
        true => "new".into(),
        false => path.file_name().unwrap().to_str().unwrap().into(),
    };
    let mut left: Vec<String> = fs::read_dir(&dir).unwrap().map(|entry| name(&entry.unwrap().path())).collect();
    left.sort();
    (output.status.code(), left)
}

#[test]
fn the_oldest_backups_go_and_only_after_a_new_one_is_whole() {
    let [old, newer, future] = ["2001-01-01T000000Z", "2002-01-01T000000Z", "2999-01-01T000000Z"];
    for (there, keep, status, wanted, left) in [
        (&[][..], "7", 0, 0, &["new"][..]),
        (&[old, newer, "mine", "unfinished"], "2", 0, 0, &[newer, "mine", "new"]),
        (&[future], "1", 0, 0, &["new"]),
        (&[old, newer], "1", 1, 1, &[old, newer]),
        (&[old], "0", 0, 2, &[old]),
        (&[old], "many", 0, 2, &[old]),
    ] {
        assert_eq!(run(there, keep, status), (Some(wanted), left.iter().map(|it| it.to_string()).collect()));
    }
}
