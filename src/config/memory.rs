//! Finds out how much memory the process may use. `limits` takes its default budget from that.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use super::cgroup;

/// The memory that is assumed if the system does not say how much it has.
const GUESS: usize = 4 << 30;

/// Returns the machine's memory, or the lowest limit of the process's cgroup and those above it.
pub fn available() -> usize {
    static BYTES: LazyLock<usize> = LazyLock::new(|| lowest_limit(|path| fs::read_to_string(path).ok()));
    *BYTES
}

fn lowest_limit(read: impl Fn(&Path) -> Option<String>) -> usize {
    let machine = read("/proc/meminfo".as_ref()).unwrap_or_default();
    let total =
        machine.lines().find_map(|line| line.strip_prefix("MemTotal:")?.strip_suffix("kB")?.trim().parse().ok());
    let total = total.map_or(GUESS, |kilobytes: usize| kilobytes.saturating_mul(1024));
    let files = |dir: PathBuf| ["memory.max", "memory.high", "memory.limit_in_bytes"].map(|file| dir.join(file));
    let paths = cgroup::dirs("memory", &read).into_iter().flat_map(files);
    paths.filter_map(|path| read(&path)?.trim().parse().ok()).fold(total, usize::min)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_of_the_machine_and_the_cgroups_counts() {
        let with = |cgroup: &str| {
            let files = [
                ("/proc/meminfo", "MemTotal:       9 kB\nMemFree: 1 kB\n"),
                ("/proc/self/cgroup", cgroup),
                ("/sys/fs/cgroup/a/b/memory.max", "max\n"),
                ("/sys/fs/cgroup/a/memory.max", "5000\n"),
                ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "3000\n"),
            ];
            lowest_limit(|path| files.iter().find(|file| path == Path::new(file.0)).map(|file| file.1.into()))
        };
        assert_eq!(["0::/\n", "0::/a/b\n", "4:cpu:/a\n3:memory:/docker/1\n"].map(with), [9 * 1024, 5000, 3000]);
    }
}
