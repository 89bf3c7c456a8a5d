//! Finds the process's control groups, of either version, and reads their CPU quota. Their memory limits are left to
//! `memory`.

use std::fs;
use std::path::{Path, PathBuf};

/// Returns the directories whose limits of `controller` bind the process: those of its own cgroups, and all above them.
pub(super) fn dirs(controller: &str, read: impl Fn(&Path) -> Option<String>) -> Vec<PathBuf> {
    let (cgroups, mut dirs) = (read("/proc/self/cgroup".as_ref()).unwrap_or_default(), Vec::new());
    for (controllers, cgroup) in cgroups.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/")) {
        // Version 2 has one tree, whose line names no controller.
        if controllers.is_empty() || controllers.split(',').any(|it| it == controller) {
            let root = Path::new("/sys/fs/cgroup").join(controllers);
            dirs.extend(Path::new(cgroup).ancestors().map(|dir| root.join(dir)));
        }
    }
    dirs
}

/// Returns how many cores' worth of time the process may use, if that is limited.
pub fn cpu_quota() -> Option<f64> {
    lowest_quota(|path| fs::read_to_string(path).ok())
}

fn lowest_quota(read: impl Fn(&Path) -> Option<String>) -> Option<f64> {
    let quota = |dir: PathBuf| {
        let read = |file| read(&dir.join(file));
        let text = read("cpu.max").or_else(|| Some(read("cpu.cfs_quota_us")? + " " + &read("cpu.cfs_period_us")?))?;
        // The absence of a limit is written as `max` or as -1, neither of which parses.
        let mut micros = text.split_whitespace().map(|word| word.parse::<u64>().ok());
        Some(micros.next()?? as f64 / micros.next()?? as f64)
    };
    dirs("cpu", &read).into_iter().filter_map(quota).reduce(f64::min)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_quota_of_the_cgroup_and_those_above_it_counts() {
        let with = |cgroup: &str| {
            let files = [
                ("/proc/self/cgroup", cgroup),
                ("/sys/fs/cgroup/free/cpu.max", "max 100000\n"),
                ("/sys/fs/cgroup/a/cpu.max", "150000 100000\n"),
                ("/sys/fs/cgroup/a/b/cpu.max", "400000 100000\n"),
                ("/sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1\n"),
                ("/sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n"),
                ("/sys/fs/cgroup/cpu,cpuacct/c/cpu.cfs_quota_us", "50000\n"),
                ("/sys/fs/cgroup/cpu,cpuacct/c/cpu.cfs_period_us", "100000\n"),
            ];
            lowest_quota(|path| files.iter().find(|file| path == Path::new(file.0)).map(|file| file.1.into()))
        };
        let cgroups = ["0::/free\n", "0::/a/b\n", "2:cpu,cpuacct:/\n", "3:cpuset:/a\n2:cpu,cpuacct:/c\n"];
        assert_eq!(cgroups.map(with), [None, Some(1.5), None, Some(0.5)]);
    }
}
