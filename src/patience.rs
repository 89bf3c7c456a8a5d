//! Retries taking a port or a file lock that a broker which has just ended may still hold.

use std::time::{Duration, Instant};
use std::{io, thread};

/// Repeats `attempt` for two seconds while its error `is_busy`.
///
/// The kernel tears a dead process's io_uring down in the background, and its ports and files stay taken until then.
pub fn while_busy<T>(
    is_busy: impl Fn(&io::Error) -> bool,
    mut attempt: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    let deadline = Instant::now() + Duration::from_secs(2);
    loop {
        match attempt() {
            Err(error) if is_busy(&error) && Instant::now() < deadline => thread::sleep(Duration::from_millis(10)),
            result => return result,
        }
    }
}
