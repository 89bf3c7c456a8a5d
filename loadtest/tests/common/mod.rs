//! Runs the load generator as a user would.

use std::process::{Command, Output};

pub const LOADTEST: &str = env!("CARGO_BIN_EXE_corecast-loadtest");

/// `line` holds the arguments, separated by spaces.
pub fn loadtest(line: &str) -> Output {
    Command::new(LOADTEST).args(line.split_whitespace()).output().unwrap()
}

/// The line with which a run fails.
pub fn failure(line: &str) -> String {
    let output = loadtest(line);
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert_eq!((output.status.code(), stderr.lines().count(), output.stdout.len()), (Some(1), 1, 0), "{stderr}");
    stderr
}
