//! Waiting for what a killed broker has not yet let go of.

use std::time::{Duration, Instant};
use std::{io, thread};

/// Repeats `attempt` for two seconds while it fails with `busy`.
///
/// The kernel tears a dead process's io_uring down in the background, and its ports and files stay taken until then.
pub fn while_busy<T>(busy: io::ErrorKind, mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let deadline = Instant::now() + Duration::from_secs(2);
    loop {
        match attempt() {
            Err(error) if error.kind() == busy && Instant::now() < deadline => thread::sleep(Duration::from_millis(10)),
            result => return result,
        }
    }
}
