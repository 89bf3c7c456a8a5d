//! Adds the figures that Prometheus's own client libraries give for any process, under the same names. The broker's own
//! figures are left to the parent module.

use std::fs;

use rustix::process::{Resource, getrlimit};
use rustix::time::{ClockId, clock_gettime};

use super::scrape::Scrape;
use crate::time::Time;

/// Adds the series about the process, and leaves out any that cannot be read.
pub fn add(scrape: &mut Scrape, started_at: Time, resident_bytes: u64) {
    let cpu = clock_gettime(ClockId::ProcessCPUTime);
    let cpu = cpu.tv_sec as f64 + cpu.tv_nsec as f64 / 1e9;
    scrape.one("process_cpu_seconds_total", "CPU time of all threads, in the kernel too.", cpu);
    scrape.one("process_resident_memory_bytes", "Resident memory.", resident_bytes as f64);
    scrape.one("process_start_time_seconds", "When the broker started, since 1970.", started_at.0 as f64 / 1000.0);
    if let Some(count) = open_files() {
        scrape.one("process_open_fds", "Open file descriptors.", count as f64);
    }
    if let Some(limit) = getrlimit(Resource::Nofile).current {
        scrape.one("process_max_fds", "The limit on open file descriptors.", limit as f64);
    }
}

fn open_files() -> Option<u64> {
    const LIST: &str = "/proc/self/fd";
    // From Linux 6.2 the directory's size is the count, which saves listing every connection.
    match fs::metadata(LIST).ok()?.len() {
        0 => Some(fs::read_dir(LIST).ok()?.count() as u64),
        count => Some(count),
    }
}
