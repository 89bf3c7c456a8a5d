//! Judges what the facts about a machine mean for the broker. It does no I/O, and leaves gathering the facts to the
//! parent module.

use std::fmt::Display;
use std::time::Duration;

use bytesize::ByteSize;

use crate::config::Limits;
use crate::shard::StartError;

const OLDEST_KERNEL: (u32, u32) = (6, 1);
/// Room for fewer connections than this suggests a limit on files that nobody has raised. The default of
/// `limits.connections` is only a ceiling.
const FEW_CONNECTIONS: usize = 10_000;
const LITTLE_SPACE: u64 = 1 << 30;
/// A sync takes less than this on a solid-state disk, and more on a spinning one.
const SLOW_SYNC: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    Good,
    /// The broker runs, but not as well as it could.
    Warn,
    /// The broker does not start.
    Fail,
}

#[derive(Debug)]
pub struct Finding {
    pub severity: Severity,
    /// What was found, and unless that is good, a semicolon and the remedy.
    pub text: String,
}

impl Finding {
    fn good(fact: impl Display) -> Self {
        Self { severity: Severity::Good, text: fact.to_string() }
    }

    fn warn(fact: impl Display, harm_and_remedy: &str) -> Self {
        Self { severity: Severity::Warn, text: format!("{fact}, {harm_and_remedy}") }
    }

    fn warn_if(is_bad: bool, fact: impl Display, harm_and_remedy: &str) -> Self {
        if is_bad { Self::warn(fact, harm_and_remedy) } else { Self::good(fact) }
    }

    pub fn fail(error: impl Display) -> Self {
        Self { severity: Severity::Fail, text: error.to_string() }
    }
}

/// Judges the kernel's version. Vendors carry features back into older kernels, so a working ring counts for more than
/// the number.
pub fn kernel(release: &str, has_ring: bool) -> Finding {
    let mut numbers = release.split(|it: char| !it.is_ascii_digit()).map(|it| it.parse::<u32>().ok());
    let (major, minor) = OLDEST_KERNEL;
    let remedy = format!("run Linux {major}.{minor} or later");
    match numbers.next().flatten().zip(numbers.next().flatten()) {
        Some(version) if version >= OLDEST_KERNEL => Finding::good(format!("Linux {release}")),
        Some(_) if has_ring => Finding::warn(format!("Linux {release}"), &format!("which is not supported; {remedy}")),
        Some(_) => Finding::fail(format!("Linux {release} is too old; {remedy}")),
        None => Finding::warn("of an unknown version", &format!("since /proc does not tell; {remedy}")),
    }
}

pub fn io_uring(ring: Result<(), StartError>) -> Finding {
    ring.map_or_else(Finding::fail, |()| Finding::good("a shard's ring works"))
}

pub fn memlock(limit: Result<u64, StartError>, shards: usize) -> Finding {
    match limit {
        Ok(u64::MAX) => Finding::good("no limit"),
        Ok(limit) => Finding::good(format!("{}, enough for {shards} shard(s)", ByteSize(limit))),
        Err(error) => Finding::fail(error),
    }
}

/// Judges the limit on open files. `room` is how many connections there are descriptors for, and `allowed` is
/// `limits.connections`.
pub fn descriptors(room: Result<usize, StartError>, allowed: usize) -> Finding {
    let wanted = if allowed == Limits::default().connections { FEW_CONNECTIONS } else { allowed };
    room.map_or_else(Finding::fail, |room| {
        let advice = format!("fewer than {wanted}; raise `ulimit -Hn` or LimitNOFILE=, or lower limits.connections");
        Finding::warn_if(room < wanted, format!("room for {room} connections"), &advice)
    })
}

pub fn affinity(cores: &[usize], shards: usize) -> Finding {
    let run = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let list = Vec::from_iter(cores.chunk_by(|a, b| a + 1 == *b).map(run)).join(",");
    let advice = format!("so they take turns; use --shards {}, or widen taskset or CPUAffinity=", cores.len());
    Finding::warn_if(shards > cores.len(), format!("{shards} shard(s) on core(s) {list}"), &advice)
}

/// Judges the CPU quota. `busy` is how many cores the shards can keep busy.
pub fn quota(quota: Option<f64>, busy: usize) -> Finding {
    let Some(quota) = quota else { return Finding::good("none") };
    let advice = format!(
        "so under load the kernel pauses every shard; raise CPUQuota= or the container's CPU limit to {busy} \
         core(s), or use fewer --shards"
    );
    Finding::warn_if(quota < busy as f64, format!("the time of {quota:.2} core(s)"), &advice)
}

/// Judges the file system by its magic number, which is one of those in statfs(2), or ZFS's own.
pub fn file_system(magic: u32, is_direct: bool) -> Finding {
    const COPIES: Option<&str> = Some("which copies on write, so a full disk can stop consumers too");
    const FORGETS: Option<&str> = Some("which is memory, so a reboot loses every message");
    const REMOTE: Option<&str> = Some("whose locks and syncs are only as good as what is behind it");
    let (name, harm) = match magic {
        0xef53 => ("ext4", None),
        0x5846_5342 => ("XFS", None),
        0x9123_683e => ("Btrfs", COPIES),
        0x2fc1_2fc1 => ("ZFS", COPIES),
        0x0102_1994 => ("tmpfs", FORGETS),
        0x8584_58f6 => ("ramfs", FORGETS),
        0x794c_7630 => ("overlayfs", Some("which goes with its container")),
        0x6969 => ("NFS", REMOTE),
        0xff53_4d42 | 0xfe53_4d42 => ("SMB", REMOTE),
        0x0102_1997 => ("9p", REMOTE),
        0x6573_5546 => ("FUSE", REMOTE),
        _ => (&*format!("type {magic:#x}"), Some("which the broker does not know")),
    };
    match harm.or((!is_direct).then_some("without direct I/O, so the logs fill the page cache")) {
        Some(harm) => Finding::warn(name, &format!("{harm}; put --data-dir on a local ext4 or XFS volume")),
        None => Finding::good(format!("{name}, with direct I/O")),
    }
}

pub fn free_space(bytes: u64) -> Finding {
    let advice = "so persistent messages may soon be refused; free some, or put --data-dir on a larger volume";
    Finding::warn_if(bytes < LITTLE_SPACE, ByteSize(bytes), advice)
}

pub fn syncs(mut times: Vec<Duration>) -> Finding {
    times.sort();
    let (median, worst, count) = (times[times.len() / 2], times[times.len() - 1], times.len());
    let advice = "which each persistent message waits for; use a solid-state disk, keep many messages in flight, or \
                  accept some loss with storage.sync = \"1s\"";
    Finding::warn_if(median > SLOW_SYNC, format!("median {median:.1?}, worst {worst:.1?} of {count} writes"), advice)
}

#[cfg(test)]
mod tests {
    use super::Severity::*;
    use super::*;

    /// Checks a finding, and that it has a remedy unless it is good.
    #[track_caller]
    fn expect(finding: Finding, severity: Severity, text: &str) {
        assert!(finding.severity == severity && finding.text.contains(text), "{finding:?}");
        assert_eq!(finding.text.contains("; "), severity != Good, "{finding:?}");
    }

    #[test]
    fn an_old_kernel_fails_unless_its_ring_works() {
        for release in ["6.1.0-18-amd64", "6.12-rc1", "10.0"] {
            expect(kernel(release, false), Good, release);
        }
        expect(kernel("6.0.19", false), Fail, "6.1 or later");
        expect(kernel("5.14.0-503.el9.x86_64", true), Warn, "not supported");
        expect(kernel("", true), Warn, "unknown");
    }

    #[test]
    fn what_keeps_the_broker_from_starting_fails_in_the_same_words() {
        expect(io_uring(Err(StartError::Blocked(std::io::Error::other("no")))), Fail, "seccomp profile");
        expect(memlock(Ok(8 << 20), 4), Good, "8.0 MiB");
        expect(memlock(Ok(u64::MAX), 4), Good, "no limit");
    }

    #[test]
    fn descriptors_must_cover_a_chosen_limit_but_not_the_default_ceiling() {
        let ceiling = Limits::default().connections;
        expect(descriptors(Ok(524_000), ceiling), Good, "524000");
        expect(descriptors(Ok(950), ceiling), Warn, "LimitNOFILE");
        expect(descriptors(Ok(950), 950), Good, "950");
        expect(descriptors(Ok(524_000), 600_000), Warn, "fewer than 600000");
    }

    #[test]
    fn each_shard_wants_a_core_and_all_of_its_time() {
        expect(affinity(&[0, 1, 2, 5, 7, 8], 6), Good, "0-2,5,7-8");
        expect(affinity(&[4, 5], 3), Warn, "--shards 2");
        expect(quota(None, 8), Good, "none");
        expect(quota(Some(2.0), 2), Good, "2.00");
        expect(quota(Some(0.5), 1), Warn, "CPUQuota");
    }

    #[test]
    fn a_file_system_is_judged_by_what_it_could_lose() {
        expect(file_system(0xef53, true), Good, "ext4");
        expect(file_system(0xef53, false), Warn, "page cache");
        expect(file_system(0x0102_1994, false), Warn, "a reboot loses");
        expect(file_system(0x9123_683e, true), Warn, "copies on write");
        expect(file_system(0x1234, true), Warn, "type 0x1234");
        expect(free_space(LITTLE_SPACE), Good, "1.0 GiB");
        expect(free_space(LITTLE_SPACE - 1), Warn, "free some");
    }

    #[test]
    fn one_slow_sync_does_not_make_a_slow_disk() {
        let of = |millis: &[u64]| syncs(millis.iter().copied().map(Duration::from_millis).collect());
        expect(of(&[1, 900, 2]), Good, "median 2.0ms, worst 900.0ms of 3");
        expect(of(&[12]), Warn, "storage.sync");
    }
}
