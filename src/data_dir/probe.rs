//! Measures a data directory and its disk, while a broker may be using it or before it exists. Judging the results is
//! left to the `doctor` command.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io};

use super::state::State;
use super::{DataDirError, Files};
use crate::log::{BLOCK, Blocks, Disk};

const FILE: &str = "probe";
const MOST_SYNCS: usize = 200;
const LONGEST: Duration = Duration::from_secs(1);

pub struct DiskProfile {
    /// The file system's number in `statfs`.
    pub magic: u32,
    pub free_bytes: u64,
    pub is_direct: bool,
    /// The time that each synced write of a block took. There is at least one.
    pub syncs: Vec<Duration>,
}

/// Returns the directory's number of shards, or `None` if no broker has used it yet.
pub fn shard_count(dir: &Path) -> Result<Option<usize>, DataDirError> {
    if !dir.try_exists().map_err(|error| DataDirError::Unusable(dir.into(), error))? {
        return Ok(None);
    }
    Ok(State::read(&Files::unlocked(dir)?)?.map(|state| state.threads()))
}

/// Writes as a log does, to a scratch directory in `dir` or where that would be made, and removes it again.
pub fn profile(dir: &Path) -> Result<DiskProfile, DataDirError> {
    let failed = |error| DataDirError::Unusable(dir.into(), error);
    let nearest = dir.ancestors().find(|it| it.exists()).unwrap_or(Path::new("."));
    let scratch = nearest.join(format!("corecast-doctor-{:08x}", fastrand::u32(..)));
    fs::create_dir(&scratch).map_err(failed)?;
    let profile = Files::unlocked(&scratch).and_then(|files| measure(&scratch, &files).map_err(failed));
    fs::remove_dir_all(&scratch).map_err(failed)?;
    profile
}

fn measure(dir: &Path, files: &Files) -> io::Result<DiskProfile> {
    let free_bytes = files.free_space()?;
    // A log writes over zeroed blocks too, which spares each sync a change to the file system's journal.
    let zeros = Blocks::zeroed(MOST_SYNCS * BLOCK);
    files.allocate(FILE, zeros.len() as u64)?;
    files.write_and_sync(FILE, 0, &zeros)?;
    let (mut block, mut syncs) = (Blocks::zeroed(BLOCK), Vec::new());
    // The block is random, since some disks skip the writing of zeros.
    fastrand::fill(&mut block);
    while syncs.len() < MOST_SYNCS && syncs.iter().sum::<Duration>() < LONGEST {
        let start = Instant::now();
        files.write_and_sync(FILE, (syncs.len() * BLOCK) as u64, &block)?;
        syncs.push(start.elapsed());
    }
    Ok(DiskProfile { magic: rustix::fs::statfs(dir)?.f_type as u32, free_bytes, is_direct: files.is_direct(), syncs })
}
