//! Checks and raises the machine's limits that the shards depend on, and tells an operator how to fix those that are
//! too low.

use std::io;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, CpuSet, capabilities, sched_getaffinity};

use super::buffers::{self, Buffers};
use super::ring::Ring;
use crate::catalog::Roster;
use crate::cluster::frame::LinkKind;
use crate::placement::MAX_SHARDS;

/// glommio refuses to start with less.
const MIN_MEMLOCK: u64 = 512 * 1024;
const MEMLOCK_PER_SHARD: u64 = 256 * 1024;
/// A shard needs descriptors for its rings, its waker, and a file for each lane of its log.
const FILES_PER_SHARD: u64 = 13;
const OTHER_FILES: u64 = 24;

/// Why the broker could not start.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("{address} is in use; stop the program that listens there, or choose another address with {flag}")]
    PortInUse { address: String, flag: &'static str },
    #[error("cannot listen on {address}: {cause}; give {flag} an address of this machine, and a port above 1023")]
    Listen { address: String, flag: &'static str, cause: io::Error },
    #[error(
        "io_uring is blocked: {0}; set the sysctl kernel.io_uring_disabled to 0, and in a container or sandbox allow \
         io_uring_setup, io_uring_enter and io_uring_register in the seccomp profile"
    )]
    Blocked(io::Error),
    #[error("this kernel's io_uring is too old: {0}; run Linux 6.1 or later")]
    TooOld(io::Error),
    #[error(
        "io_uring needs more locked memory than the limit of {} KiB leaves this user; raise it with `ulimit -l` or \
         LimitMEMLOCK=, or use fewer --shards",
        limit(Resource::Memlock) / 1024
    )]
    Memlock,
    #[error(
        "the limit of {} open files is too low; raise it with `ulimit -n` or LimitNOFILE=, or use fewer --shards",
        limit(Resource::Nofile)
    )]
    Files,
    #[error("cannot start a shard: {0}; try fewer --shards")]
    Other(io::Error),
}

impl StartError {
    /// Finds the remedy for an error in setting a shard up.
    pub(super) fn explain(error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(libc::EPERM | libc::EACCES | libc::ENOSYS) => Self::Blocked(error),
            Some(libc::EINVAL) => Self::TooOld(error),
            Some(libc::ENOMEM) => Self::Memlock,
            Some(libc::EMFILE) => Self::Files,
            _ => Self::Other(error),
        }
    }
}

fn limit(resource: Resource) -> u64 {
    getrlimit(resource).current.unwrap_or(u64::MAX)
}

/// Returns the limit on locked memory, in bytes.
pub fn memlock_limit() -> u64 {
    limit(Resource::Memlock)
}

/// Makes a shard's ring, which fails unless the kernel has all the features that a shard needs.
pub(super) fn make_ring() -> Result<(Ring, [Buffers; 2]), StartError> {
    let ring = Ring::new().map_err(StartError::explain)?;
    let register = |group| Buffers::register(&ring, group).map_err(StartError::explain);
    let buffers = [register(buffers::USUAL)?, register(buffers::BULK)?];
    Ok((ring, buffers))
}

pub fn check_io_uring() -> Result<(), StartError> {
    make_ring().map(drop)
}

/// Raises the limits as far as the process may.
pub fn raise_limits() {
    for resource in [Resource::Nofile, Resource::Memlock] {
        let maximum = getrlimit(resource).maximum;
        // If this is refused, the checks judge the limit that remains.
        let _ = setrlimit(resource, Rlimit { current: maximum, maximum });
    }
}

/// Refuses a limit at which glommio would panic.
pub fn check_memlock(shards: usize) -> Result<(), StartError> {
    let is_exempt = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    if limit(Resource::Memlock) < MIN_MEMLOCK.max(if is_exempt { 0 } else { shards as u64 * MEMLOCK_PER_SHARD }) {
        return Err(StartError::Memlock);
    }
    Ok(())
}

/// Refuses a limit on open files that is too low for this many shards.
pub fn check_files(shards: usize) -> Result<(), StartError> {
    if limit(Resource::Nofile) <= OTHER_FILES + shards as u64 * FILES_PER_SHARD {
        return Err(StartError::Files);
    }
    Ok(())
}

/// How many connections the HTTP API may have. Their descriptors are set aside, and one more for accepting.
pub fn room_for_http() -> usize {
    (limit(Resource::Nofile) / 32).clamp(2, 256) as usize
}

/// How many connections leave the logs and the HTTP API the descriptors that they need.
pub fn room_for_connections(shards: usize) -> usize {
    limit(Resource::Nofile)
        .saturating_sub(OTHER_FILES + shards as u64 * FILES_PER_SHARD + room_for_http() as u64 + 1)
        .try_into()
        .unwrap_or(usize::MAX)
}

/// How many more descriptors a cluster's node needs: for its further logs, and for links to twice as many nodes as there are.
pub fn files_for_cluster(roster: &Roster) -> usize {
    let links = roster.shards * LinkKind::ALL.len() * 2 * roster.nodes.len();
    links + roster.copies.len().saturating_sub(roster.shards) * FILES_PER_SHARD as usize / 2
}

/// glibc merges small freed blocks only at the next large allocation, which then stalls its shard for all of them.
pub fn merge_freed_memory_at_once() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and may be called at any time.
    unsafe {
        libc::mallopt(libc::M_MXFAST, 0);
    }
}

/// Returns freed memory to the system. glibc keeps what is freed in the middle of its heaps until it is asked, and that
/// can take milliseconds, so another thread asks.
pub fn give_memory_back() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and may be called on any thread at any time.
    drop(std::thread::Builder::new().spawn(|| unsafe { libc::malloc_trim(0) }));
}

/// Has this thread give way at once to any other. If that is refused, it runs like the rest.
pub fn run_only_when_idle() {
    // SAFETY: the parameters outlive the call.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_IDLE, &libc::sched_param { sched_priority: 0 }) };
}

/// The cores that the process may run on.
pub fn cores() -> Vec<usize> {
    let allowed = sched_getaffinity(None).expect("a process may read its own affinity");
    (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect()
}

/// One shard for each core that the process may use, counting a cgroup's CPU quota.
pub fn default_shard_count() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from).min(MAX_SHARDS)
}
