//! Does a backup's work on the node of a partition's owner: it pauses the log, keeps its files, and reads them. The order
//! of these steps, and the archive, are left to `backup`.
//!
//! In a cluster the backup's own node may die, so a hold that is not renewed, or a pause that is not ended, runs out.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::query::{Miss, Query, Target};
use super::{Office, run_blocking};
use crate::data_dir::backup::{self, Cut};
use crate::log::{BLOCK, Disk, Manifest};
use crate::partition::store::files;
use crate::partition::store::streams::FileId;
use crate::placement::ShardId;
use crate::shard::Stopped;

/// The most bytes that are read at once.
pub const PART: u64 = 1024 * 1024;
pub const RENEW_EVERY: Duration = Duration::from_secs(2);
const HOLD_LIFE: Duration = Duration::from_secs(15);
const PAUSE_LIFE: Duration = Duration::from_secs(3);
const CHECK_EVERY: Duration = Duration::from_millis(100);

/// The partitions of this node that a backup holds. A log serves one backup at a time.
#[derive(Clone, Default)]
pub struct Holds(Arc<Mutex<BTreeMap<ShardId, Hold>>>);

struct Hold {
    backup: BackupId,
    owner: Target,
    /// The directory of this node's logs.
    logs: String,
    renewed_at: Instant,
    paused_at: Option<Instant>,
    cut: Option<Cut>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct BackupId(pub u64);

/// Why a step of a backup has failed.
#[derive(Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum HoldError {
    #[error("another backup is being taken; try again once it has ended")]
    Busy,
    #[error("a node has waited too long for the backup's next step; check the network, and try again")]
    RunOut,
    #[error("the disk is full, and has needed room that the backup held; free some, and try again")]
    DiskFull,
    #[error("a stream's file could not be read, which a full disk may have needed the room of: {0}")]
    StreamFile(String),
    #[error("{0}")]
    Disk(String),
    #[error("a node has asked for or sent a wrong part of a file; run the same release on every node")]
    WrongPart,
}

/// Tells the failures that the asking node may retry from those that end the backup.
enum Fault {
    Missed(Miss),
    Failed(HoldError),
}

impl From<Miss> for Fault {
    fn from(miss: Miss) -> Self {
        Self::Missed(miss)
    }
}

impl From<Stopped> for Fault {
    fn from(stopped: Stopped) -> Self {
        Self::Missed(stopped.into())
    }
}

impl From<HoldError> for Fault {
    fn from(error: HoldError) -> Self {
        Self::Failed(error)
    }
}

impl Hold {
    fn has_run_out(&self, now: Instant) -> bool {
        now >= self.renewed_at + HOLD_LIFE || self.paused_at.is_some_and(|at| now >= at + PAUSE_LIFE)
    }
}

impl Holds {
    fn all(&self) -> MutexGuard<'_, BTreeMap<ShardId, Hold>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Says whether the hold is new. That of a partition's earlier owner is replaced.
    fn add(&self, hold: Hold) -> Result<bool, HoldError> {
        let mut all = self.all();
        match all.get(&hold.owner.shard).filter(|old| old.owner.seat == hold.owner.seat) {
            Some(old) if old.backup == hold.backup => return Ok(false),
            Some(_) => return Err(HoldError::Busy),
            None => all.insert(hold.owner.shard, hold),
        };
        Ok(true)
    }

    fn with<T>(&self, backup: BackupId, at: Target, call: impl FnOnce(&mut Hold) -> T) -> Result<T, HoldError> {
        self.all().get_mut(&at.shard).filter(|hold| hold.backup == backup).map(call).ok_or(HoldError::RunOut)
    }
}

/// Declares the steps of a backup. Each is a query for one owner, which the function of the given name answers.
macro_rules! steps {
    ($($(#[$doc:meta])* $name:ident($($field:ident: $type:ty),*) -> $answer:ty = $run:ident, repeatable: $is:literal;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Serialize, Deserialize)]
        pub struct $name { pub backup: BackupId, $(pub $field: $type),* }

        impl Query for $name {
            type Answer = Result<$answer, HoldError>;
            const IS_REPEATABLE: bool = $is;

            async fn answer(self, office: &Office, at: Target) -> Result<Self::Answer, Miss> {
                match $run(office, self.backup, at, $(self.$field),*).await {
                    Ok(answer) => Ok(Ok(answer)),
                    Err(Fault::Failed(error)) => Ok(Err(error)),
                    Err(Fault::Missed(miss)) => Err(miss),
                }
            }
        }
    )*};
}

steps! {
    Claim() -> () = claim, repeatable: true;
    Renew() -> () = renew, repeatable: true;
    /// Cuts the log, and lists the streams' files that belong with it.
    Pause() -> (Manifest, Vec<FileId>) = pause, repeatable: false;
    /// If it succeeds, the log has been paused for all the time since [`Pause`].
    Resume() -> () = resume, repeatable: true;
    /// Reads a part of the log, and lets all before that part's end go.
    ReadLog(range: Range<u64>) -> Vec<u8> = read_log, repeatable: false;
    /// Lets the whole log go, and keeps the streams' files.
    EndCopy() -> () = end_copy, repeatable: true;
    MeasureFile(id: FileId) -> u64 = measure_file, repeatable: true;
    ReadFile(id: FileId, range: Range<u64>) -> Vec<u8> = read_file, repeatable: true;
    Release() -> () = release, repeatable: true;
}

async fn claim(office: &Office, backup: BackupId, at: Target) -> Result<(), Fault> {
    let disk = office.disk.clone();
    let logs = run_blocking(move || backup::logs_dir(&*disk)).await?.map_err(|it| HoldError::Disk(it.to_string()))?;
    office.run_at(at, |_| ()).await?;
    let hold = Hold { backup, owner: at, logs, renewed_at: Instant::now(), paused_at: None, cut: None };
    if office.holds.add(hold)? && office.peering.is_some() {
        tokio::spawn(release_when_run_out(office.clone(), backup, at));
    }
    Ok(())
}

async fn release_when_run_out(office: Office, backup: BackupId, at: Target) {
    while office.holds.with(backup, at, |hold| hold.has_run_out(Instant::now())) == Ok(false) {
        sleep(CHECK_EVERY).await;
    }
    if release(&office, backup, at).await.is_ok() {
        warn!(partition = %at.shard, "a backup was given up, since the node that takes it has fallen silent");
    }
}

async fn renew(office: &Office, backup: BackupId, at: Target) -> Result<(), Fault> {
    Ok(office.holds.with(backup, at, |hold| hold.renewed_at = Instant::now())?)
}

async fn pause(office: &Office, backup: BackupId, at: Target) -> Result<(Manifest, Vec<FileId>), Fault> {
    office.holds.with(backup, at, |hold| hold.paused_at = Some(Instant::now()))?;
    let (manifest, files) = office.run_at(at, |it| it.admin().partition().start_backup()).await?;
    office.holds.with(backup, at, |hold| hold.cut = Some(Cut::new(&hold.logs, at.shard.index(), manifest)))?;
    Ok((manifest, files))
}

async fn resume(office: &Office, backup: BackupId, at: Target) -> Result<(), Fault> {
    office.holds.with(backup, at, |_| ())?;
    office.run_at(at, |it| it.admin().partition().log().unpause()).await?;
    Ok(office.holds.with(backup, at, |hold| hold.paused_at = None)?)
}

fn check_part(range: &Range<u64>) -> Result<(), HoldError> {
    let are_blocks = [range.start, range.end].iter().all(|it| it.is_multiple_of(BLOCK as u64));
    (are_blocks && !range.is_empty() && range.end - range.start <= PART).then_some(()).ok_or(HoldError::WrongPart)
}

async fn read_log(office: &Office, backup: BackupId, at: Target, range: Range<u64>) -> Result<Vec<u8>, Fault> {
    check_part(&range)?;
    let cut = office.holds.with(backup, at, |hold| hold.cut.clone())?.ok_or(HoldError::WrongPart)?;
    let (disk, end) = (office.disk.clone(), range.end);
    let part = run_blocking(move || cut.read(&*disk, range)).await?;
    // The bytes count only if the same owner has kept them until now.
    office.holds.with(backup, at, |_| ())?;
    if !office.run_at(at, move |it| it.admin().partition().log().advance_copy(end)).await? {
        return Err(HoldError::DiskFull.into());
    }
    Ok(part.map_err(|error| HoldError::Disk(error.to_string()))?)
}

async fn end_copy(office: &Office, backup: BackupId, at: Target) -> Result<(), Fault> {
    office.holds.with(backup, at, |_| ())?;
    Ok(office.run_at(at, |it| it.admin().partition().log().end_copy()).await?)
}

async fn measure_file(office: &Office, backup: BackupId, at: Target, id: FileId) -> Result<u64, Fault> {
    let disk = office.disk.clone();
    let len = run_blocking(move || disk.attempt("read", &files::path_of(id), Disk::len)).await?;
    check_kept(office, backup, at).await?;
    Ok(len.map_err(|error| HoldError::StreamFile(error.to_string()))?)
}

async fn read_file(
    office: &Office,
    backup: BackupId,
    at: Target,
    id: FileId,
    range: Range<u64>,
) -> Result<Vec<u8>, Fault> {
    check_part(&range)?;
    let disk = office.disk.clone();
    let part = run_blocking(move || backup::read_part(&*disk, &files::path_of(id), range)).await?;
    check_kept(office, backup, at).await?;
    Ok(part.map_err(|error| HoldError::StreamFile(error.to_string()))?)
}

/// Checks that the same owner has kept the streams' files until now.
async fn check_kept(office: &Office, backup: BackupId, at: Target) -> Result<(), Fault> {
    office.run_at(at, |_| ()).await?;
    Ok(office.holds.with(backup, at, |_| ())?)
}

async fn release(office: &Office, backup: BackupId, at: Target) -> Result<(), Fault> {
    office.holds.with(backup, at, |_| ())?;
    office.holds.all().remove(&at.shard);
    Ok(office.run_at(at, |it| it.admin().partition().end_backup()).await?)
}

#[cfg(test)]
mod tests {
    use super::super::query::Seat;
    use super::*;

    fn hold(backup: u64, boot: u32) -> Hold {
        let owner = Target { seat: Seat::SameOwner(boot), ..Target::owner(ShardId(3)) };
        let (backup, renewed_at) = (BackupId(backup), Instant::now());
        Hold { backup, owner, logs: String::new(), renewed_at, paused_at: None, cut: None }
    }

    #[test]
    fn an_owner_serves_one_backup_and_its_successor_is_free() {
        let holds = Holds::default();
        let added = [(1, 7), (1, 7), (2, 7), (2, 8)].map(|(backup, boot)| holds.add(hold(backup, boot)));
        assert_eq!(added, [Ok(true), Ok(false), Err(HoldError::Busy), Ok(true)]);
        assert_eq!(holds.with(BackupId(1), hold(1, 7).owner, |_| ()), Err(HoldError::RunOut));
    }

    #[test]
    fn a_pause_runs_out_however_often_its_hold_is_renewed() {
        let mut hold = hold(1, 1);
        let start = hold.renewed_at;
        assert!(!hold.has_run_out(start + PAUSE_LIFE) && hold.has_run_out(start + HOLD_LIFE));
        (hold.paused_at, hold.renewed_at) = (Some(start), start + PAUSE_LIFE);
        assert!(hold.has_run_out(start + PAUSE_LIFE));
    }
}
