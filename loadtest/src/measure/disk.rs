//! Times what the disk alone takes to make a message safe, with no broker involved.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use nix::fcntl::posix_fallocate;

use super::Latencies;

const FILE_BYTES: usize = 16 << 20;

/// The median time to append `size` bytes to a preallocated file in `dir` and `fdatasync` it.
pub fn time_bare_sync(dir: &Path, size: usize, duration: Duration) -> io::Result<Duration> {
    let path = dir.join(format!("corecast-loadtest-{}", std::process::id()));
    let mut file = File::create_new(&path)?;
    // The file is unlinked at once, so that it is gone however the run ends.
    fs::remove_file(path)?;
    let writes = FILE_BYTES.div_ceil(size);
    posix_fallocate(&file, 0, (writes * size) as _)?;
    file.sync_all()?;

    let (bytes, mut times, start) = (vec![1; size], Latencies::default(), Instant::now());
    let mut before = start;
    for _ in 0..writes {
        file.write_all(&bytes)?;
        file.sync_data()?;
        let after = Instant::now();
        times.record(times.time(before), times.time(after));
        before = after;
        if after - start >= duration {
            break;
        }
    }
    Ok(times.quantile(0.5))
}
