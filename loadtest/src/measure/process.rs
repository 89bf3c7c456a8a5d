//! What Linux knows of a process on this machine.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sched::{CpuSet, sched_getaffinity};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use procfs::net::TcpState;
use procfs::process::{self, FDTarget};

pub struct Process(process::Process);

impl Process {
    pub fn myself() -> Result<Self> {
        process::Process::myself().map(Self).context("cannot read /proc; mount it")
    }

    pub fn new(pid: i32) -> Result<Self> {
        process::Process::new(pid).map(Self).with_context(|| format!("there is no process {pid}; correct --pid"))
    }

    /// The process that listens on a local address, if we may see its descriptors.
    pub fn listening_on(address: SocketAddr) -> Option<Self> {
        let mut sockets = [procfs::net::tcp(), procfs::net::tcp6()].into_iter().flatten().flatten();
        let listener =
            sockets.find(|socket| socket.state == TcpState::Listen && serves(socket.local_address, address))?;
        Self::holding(listener.inode)
    }

    /// Finds the process that has bound a local UDP address, if we may see its descriptors.
    pub fn bound_to(address: SocketAddr) -> Option<Self> {
        let mut sockets = [procfs::net::udp(), procfs::net::udp6()].into_iter().flatten().flatten();
        Self::holding(sockets.find(|socket| serves(socket.local_address, address))?.inode)
    }

    fn holding(inode: u64) -> Option<Self> {
        let holds_listener = |process: &process::Process| {
            let mut descriptors = process.fd().into_iter().flatten().flatten();
            descriptors.any(|descriptor| descriptor.target == FDTarget::Socket(inode))
        };
        // A supervisor that opened the socket holds it too, but it started first.
        let holders = process::all_processes().ok()?.flatten().filter(holds_listener);
        holders.max_by_key(|process| process.stat().map_or(0, |stat| stat.starttime)).map(Self)
    }

    pub fn pid(&self) -> i32 {
        self.0.pid
    }

    /// User and system time of all its threads. The CPU clock counts nanoseconds, where `/proc` counts 10 ms ticks.
    pub fn cpu_time(&self) -> Result<Duration> {
        let time = clock_getcpuclockid(Pid::from_raw(self.pid())).and_then(|clock| clock.now());
        time.map(Duration::from).with_context(|| self.unreadable("CPU time"))
    }

    /// For each thread, how long it has been running or waiting for a core: all the time that it had work.
    pub fn busy_times(&self) -> HashMap<i32, Duration> {
        let busy_time = |task: process::Task| {
            let times = task.schedstat().ok()?;
            Some((task.tid, Duration::from_nanos(times.sum_exec_runtime + times.run_delay)))
        };
        self.0.tasks().into_iter().flatten().flatten().filter_map(busy_time).collect()
    }

    /// For each shard of a corecast broker, by its number, how long it has been running.
    pub fn shard_times(&self) -> BTreeMap<usize, Duration> {
        let shard_time = |task: process::Task| {
            let shard = task.stat().ok()?.comm.strip_prefix("shard-")?.parse().ok()?;
            Some((shard, Duration::from_nanos(task.schedstat().ok()?.sum_exec_runtime)))
        };
        let mut times = BTreeMap::new();
        // A shard's helper threads inherit its name, so several threads may have one number.
        for (shard, time) in self.0.tasks().into_iter().flatten().flatten().filter_map(shard_time) {
            *times.entry(shard).or_default() += time;
        }
        times
    }

    /// How many cores its main thread may run on.
    pub fn cores(&self) -> Result<usize> {
        let allowed = sched_getaffinity(Pid::from_raw(self.pid())).with_context(|| self.unreadable("cores"))?;
        Ok((0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true)).count())
    }

    pub fn resident_bytes(&self) -> Result<u64> {
        Ok(self.0.statm().with_context(|| self.unreadable("memory"))?.resident * procfs::page_size())
    }

    /// The most that has been resident since the process started.
    pub fn peak_resident_bytes(&self) -> Result<u64> {
        let kibibytes = self.0.status().ok().and_then(|status| status.vmhwm);
        Ok(kibibytes.with_context(|| self.unreadable("memory"))? * 1024)
    }

    pub fn descriptors(&self) -> Result<usize> {
        self.0.fd_count().with_context(|| self.unreadable("descriptors"))
    }

    fn unreadable(&self, what: &str) -> String {
        format!("cannot read the {what} of process {}; check that it still runs, and as this user", self.pid())
    }
}

fn serves(bound: SocketAddr, address: SocketAddr) -> bool {
    bound.port() == address.port() && (bound.ip().is_unspecified() || bound.ip() == address.ip())
}
