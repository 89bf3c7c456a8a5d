//! Plans and reads the files of a backup, which is the data directory as a crash would have left it at one moment.
//! Pausing the logs and sending the files is left to the HTTP API.

use std::io::ErrorKind;
use std::ops::Range;

use super::state::{ID_MARGIN, State};
use super::{DataDirError, udp};
use crate::log::{BLOCK, Blocks, Disk, DiskError, Manifest, Segments, register};

/// One shard's log, up to where it was cut for the backup.
#[derive(Clone)]
pub struct Cut {
    pub segments: Segments,
    manifest: Manifest,
}

pub struct Plan {
    /// The directory of the logs.
    pub logs: String,
    pub cuts: Vec<Cut>,
    /// The other files, each with its content. They make it a data directory, and so are to be written last.
    pub small_files: Vec<(String, Vec<u8>)>,
}

/// Lists what a backup holds. `manifests` has one for each shard, from
/// [`Log::pause_for_copy`](crate::log::Log::pause_for_copy). `boot` is the highest of their owners'.
///
/// A cluster's backup is a single node's directory.
pub fn plan(disk: &dyn Disk, manifests: Vec<Manifest>, boot: u32) -> Result<Plan, DataDirError> {
    let state = read_state(disk)?;
    let (logs, mut cuts, mut small_files) = (state.dir(), Vec::new(), Vec::new());
    for (shard, manifest) in manifests.into_iter().enumerate() {
        small_files.push((Segments::manifest_path(&logs, shard), register::contents(&manifest)));
        cuts.push(Cut::new(&logs, shard, manifest));
    }
    for name in udp::FILES {
        let content = disk.attempt("read", name, |disk, name| match disk.read_whole(name) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            content => content.map(Some),
        });
        small_files.extend(content?.map(|content| (name.into(), content)));
    }
    // The original broker goes on and a client may meet both, so the copy gets an identity and IDs of its own.
    let state = State {
        id: 0,
        boot: boot.saturating_add(ID_MARGIN),
        shards: cuts.len(),
        obsolete: None,
        cluster: None,
        ..state
    };
    small_files.push((State::FILE.into(), register::contents(&state)));
    Ok(Plan { logs, cuts, small_files })
}

/// Gives the directory in which this node has its logs.
pub fn logs_dir(disk: &dyn Disk) -> Result<String, DataDirError> {
    read_state(disk).map(|state| state.dir())
}

fn read_state(disk: &dyn Disk) -> Result<State, DataDirError> {
    State::read(disk)?.ok_or_else(|| DataDirError::Absent(disk.show(".").into()))
}

/// Whether a manifest that another node has sent can be that of a cut log.
pub fn can_be_cut(&Manifest { salt, segment_size, start, synced, end, replica }: &Manifest) -> bool {
    // A manifest is stored as TOML, whose integers are signed.
    let fits = [salt, segment_size, start, synced, end].into_iter().all(|it| i64::try_from(it).is_ok());
    fits && segment_size >= BLOCK as u64 && replica.is_none()
}

/// Reads whole blocks of a stream's file.
pub fn read_part(disk: &dyn Disk, path: &str, range: Range<u64>) -> Result<Vec<u8>, DiskError> {
    let mut blocks = Blocks::zeroed((range.end - range.start) as usize);
    disk.attempt("read", path, |disk, path| disk.read(path, range.start, &mut blocks)).map(|()| blocks.to_vec())
}

impl Cut {
    pub fn new(logs: &str, shard: usize, manifest: Manifest) -> Self {
        Self { segments: Segments { dir: logs.into(), shard, size: manifest.segment_size }, manifest }
    }

    /// Returns the numbers of the segments in the cut.
    pub fn numbers(&self) -> Range<u64> {
        self.manifest.start / self.segments.size..self.manifest.end / self.segments.size
    }

    /// Reads the bytes at these positions, which are whole blocks. Those outside the cut are zeros.
    pub fn read(&self, disk: &dyn Disk, range: Range<u64>) -> Result<Vec<u8>, DiskError> {
        let (from, to) = (range.start.max(self.manifest.start), range.end.min(self.manifest.synced));
        let mut bytes = vec![0; (range.end - range.start) as usize];
        if from < to {
            let part = (from - range.start) as usize..(to - range.start) as usize;
            bytes[part].copy_from_slice(&self.segments.read(disk, from..to)?);
        }
        Ok(bytes)
    }
}
