//! Reads and writes the file that says how the rest of the directory is laid out, and removes the generations of logs
//! that it no longer names. The logs' content is left to `crate::log`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::DataDirError;
use crate::catalog::{NodeId, Roster};
use crate::log::{Disk, DiskError, Segments, register};
use crate::message::stored::MessageId;
use crate::partition::store::files;
use crate::placement::Placement;

/// The directory's format. Each format only adds to the one before it, so an older directory is read as it is.
pub const FORMAT: u32 = 2;
pub const MAX_BOOT: u32 = MessageId::MAX_BOOT;
/// How far to skip ahead in a counter whose last value is not known, so that no ID is used again.
pub const ID_MARGIN: u32 = 1024;
const ROOT: &str = ".";
const LOGS: &str = "logs-";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct State {
    pub format: u32,
    /// The directory's identity, which is random, and new whenever acknowledged messages may be gone. A start gives one
    /// to a directory that has 0.
    #[serde(default)]
    pub id: u64,
    /// The count of starts. In a cluster it stays as it was at the founding.
    pub boot: u32,
    /// The number in the name of the logs' directory. Rewriting the logs makes the next generation.
    pub generation: u32,
    /// An earlier generation that may be removed.
    pub obsolete: Option<u32>,
    /// The number of logs, which in a cluster is that of the partitions.
    pub shards: usize,
    pub spreads: BTreeMap<String, usize>,
    pub cluster: Option<Membership>,
}

/// Says which cluster a directory belongs to, and which node's it is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Membership {
    /// It is random, and tells apart two clusters that were founded from copies of one directory.
    pub founding: u64,
    pub node: NodeId,
    pub address: String,
    /// The roster with which this node began. A later one has a file of its own, since this one cannot grow.
    pub roster: Roster,
}

impl State {
    pub const FILE: &str = "state";

    pub fn new(shards: usize, spreads: BTreeMap<String, usize>) -> Self {
        Self { format: FORMAT, id: 0, boot: 0, generation: 1, obsolete: None, shards, spreads, cluster: None }
    }

    /// Reads the state, or returns `None` if the directory is new. An older directory gets this release's format, which
    /// takes effect when it is saved.
    pub fn read(disk: &dyn Disk) -> Result<Option<Self>, DataDirError> {
        #[derive(Deserialize)]
        struct Version {
            format: u32,
        }
        if disk.find(Self::FILE)?.is_none() && !Self::has_data(disk)? {
            return Ok(None);
        }
        match register::read(disk, Self::FILE)? {
            Version { format } if format > FORMAT => Err(DataDirError::Newer(disk.show(ROOT), format)),
            _ => Ok(Some(Self { format: FORMAT, ..register::read(disk, Self::FILE)? })),
        }
    }

    /// Whether anything has ever been stored in the directory.
    pub fn has_data(disk: &dyn Disk) -> Result<bool, DiskError> {
        Ok(!Self::generations_with_data(disk)?.is_empty() || disk.find(files::DIR)?.is_some())
    }

    /// Gives the directory an ID if it has none. `seed` is random.
    pub fn ensure_id(&mut self, seed: u64) {
        if self.id == 0 {
            // The ID is never 0 and has 63 bits, since the state is stored as TOML, whose integers are signed.
            self.id = seed >> 1 | 1;
        }
    }

    /// Returns each generation that has segments, with the number of shards that they show.
    pub fn generations_with_data(disk: &dyn Disk) -> Result<BTreeMap<u32, usize>, DiskError> {
        let mut found = BTreeMap::new();
        for dir in disk.attempt("list", ROOT, Disk::list)? {
            let Some(generation) = dir.strip_prefix(LOGS).and_then(|number| number.parse().ok()) else { continue };
            let names = disk.attempt("list", &dir, Disk::list)?;
            found.extend(
                names.iter().filter_map(|name| Segments::parse_name(name)).max().map(|it| (generation, it.0 + 1)),
            );
        }
        Ok(found)
    }

    /// Refuses a cluster's directory, with this remedy.
    pub fn check_single(&self, disk: &dyn Disk, remedy: &'static str) -> Result<(), DataDirError> {
        self.cluster
            .as_ref()
            .map_or(Ok(()), |it| Err(DataDirError::OfCluster(disk.show(ROOT), it.address.clone(), remedy)))
    }

    /// How many shards the broker runs.
    pub fn threads(&self) -> usize {
        self.cluster.as_ref().map_or(self.shards, |it| it.roster.shards)
    }

    pub fn dir(&self) -> String {
        format!("{LOGS}{}", self.generation)
    }

    pub fn next(&self) -> Self {
        Self { generation: self.generation + 1, obsolete: None, ..self.clone() }
    }

    pub fn placement(&self) -> Placement {
        Placement::new(self.shards, self.spreads.iter().map(|(word, &words)| (word.as_str(), words)))
    }

    /// Makes this generation the one that counts, by one rename.
    pub fn switch_to(&self, disk: &dyn Disk) -> Result<(), DiskError> {
        disk.attempt("sync", ROOT, Disk::sync_dir)?;
        register::create(disk, Self::FILE, self)?;
        disk.attempt("sync", ROOT, Disk::sync_dir)
    }

    /// Saves the count of starts. That needs no free space.
    pub fn save(&self, disk: &dyn Disk) -> Result<(), DiskError> {
        register::update(disk, Self::FILE, self)?;
        // The last start may have been killed between the rename and its sync.
        disk.attempt("sync", ROOT, Disk::sync_dir)
    }

    /// Removes what a rewrite has replaced, or has left unfinished.
    pub fn remove_leftovers(&self, disk: &dyn Disk) -> Result<(), DiskError> {
        let generations = self.obsolete.into_iter().chain([self.generation + 1]);
        generations.map(|generation| Self { generation, ..self.clone() }).try_for_each(|state| state.remove_logs(disk))
    }

    pub fn remove_logs(&self, disk: &dyn Disk) -> Result<(), DiskError> {
        let dir = self.dir();
        if !disk.attempt("list", ROOT, Disk::list)?.contains(&dir) {
            return Ok(());
        }
        for name in disk.attempt("list", &dir, Disk::list)? {
            disk.attempt("remove", &format!("{dir}/{name}"), Disk::remove)?;
        }
        disk.attempt("remove", &dir, Disk::remove_dir)?;
        disk.attempt("sync", ROOT, Disk::sync_dir)
    }
}
