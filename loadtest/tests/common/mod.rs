//! Runs the load generator as a user would.

use std::process::{Command, Output};

pub const LOADTEST: &str = env!("CARGO_BIN_EXE_corecast-loadtest");

/// Runs the load generator with the arguments in `line`, which are separated by spaces.
pub fn loadtest(line: &str) -> Output {
    Command::new(LOADTEST).args(line.split_whitespace()).output().unwrap()
}

/// Runs the load generator, checks that it fails, and returns its error line.
pub fn failure(line: &str) -> String {
    let output = loadtest(line);
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert_eq!((output.status.code(), stderr.lines().count(), output.stdout.len()), (Some(1), 1, 0), "{stderr}");
    stderr
}
