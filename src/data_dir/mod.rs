//! The data directory as a whole: opening it, moving its data to other shards, checking it and repairing it. The format
//! of a log is left to `crate::log`, and the meaning of its records to `crate::partition::store`.
//!
//! All of this blocks, and happens before any client is served.

pub mod backup;
pub mod cluster;
mod files;
pub mod landing;
pub mod probe;
mod repair;
mod rewrite;
mod state;
mod stream_files;
pub mod udp;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{io, thread};

pub use files::Files;
pub use repair::{Report, check, repair, repair_alone};
use state::{FORMAT, MAX_BOOT, State};
use tracing::info;

use crate::catalog::{CONTROLLER, Catalog, MAX_NODES};
use crate::cluster::History;
use crate::config::Storage;
use crate::log::{self, Damage, Disk, DiskError, Ending, Found, Log, Manifest, Recovery, Segments, register};
use crate::partition::store::{self, Record, Store};
use crate::placement::{MAX_SHARDS, Placement};

#[derive(Debug, thiserror::Error)]
pub enum DataDirError {
    #[error("another broker is using {0:?}; stop it, or choose another directory with --data-dir")]
    Locked(PathBuf),
    #[error("{0:?} is not a data directory; name one with --data-dir")]
    Absent(PathBuf),
    #[error(
        "{0:?} holds only an unfinished backup; take the backup again, or choose another directory with --data-dir"
    )]
    UnfinishedBackup(PathBuf),
    #[error("cannot use {0:?}: {1}; make it a writable directory, or choose another with --data-dir")]
    Unusable(PathBuf, io::Error),
    #[error("{0} has format {1}, and this release knows only up to {FORMAT}; run a later release")]
    Newer(String, u32),
    #[error("{0} counts {MAX_BOOT} starts, and has no IDs left; choose another directory with --data-dir")]
    WornOut(String),
    #[error("the data is unchanged, but cannot move to other shards: {0}, or keep the old --shards and spreads")]
    NotMoved(DiskError),
    #[error("{0} is the copy of the node {1} of a cluster; {2}")]
    OfCluster(String, String, &'static str),
    #[error("{0} is not a cluster's, so there is nothing for --alone to do; leave that out")]
    NotOfCluster(String),
    #[error("{0} has not been filled yet, so it lacks a part of the data; use another node's directory, or a backup")]
    Unfilled(String),
    #[error(
        "{0} has no copy of the partitions {1:?}, which other nodes keep; restore a backup, or start most of those nodes \
         again"
    )]
    LacksPartitions(String, Vec<usize>),
    #[error(
        "{nodes} nodes with {shards} shards each and {partitions} partitions are too many, since nodes times shards plus \
         partitions may be at most {MAX_SHARDS}, and there may be {MAX_NODES} nodes; give fewer --shards or --peers"
    )]
    TooWide { nodes: usize, shards: usize, partitions: usize },
    #[error("{0} has a message of over 64 MiB, which a cluster cannot copy; consume it on a single node first")]
    TooLargeToCopy(String),
    #[error(transparent)]
    Disk(#[from] DiskError),
}

/// How a broker would like its data laid out.
pub struct Layout {
    /// The number of shards, or `None` to keep the number that the directory has.
    pub shards: Option<usize>,
    /// The number of shards of a new directory, if `shards` is `None`.
    pub default_shards: usize,
    pub spreads: BTreeMap<String, usize>,
}

/// What a broker starts from.
pub struct Opened {
    /// The number of this start, from 1. It has been saved already.
    pub boot: u32,
    /// It tells clients whether this is the data that they knew.
    pub directory_id: u64,
    pub placement: Placement,
    pub stores: Vec<Store>,
}

/// One shard's log, read through.
struct Scanned<'a> {
    recovery: Recovery<'a>,
    ending: Ending,
    store: Store,
    /// The highest era in any message's ID.
    era: u32,
    /// Where the entries are, if the log is one copy of several.
    history: History,
    /// Only a check or a repair goes on past damage.
    is_damaged: bool,
}

/// Recovers all that is stored, and counts this start. `seed` is random.
pub fn open(disk: &dyn Disk, layout: &Layout, storage: &Storage, seed: u64) -> Result<Opened, DataDirError> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut state = match State::read(disk)? {
        Some(state) => state,
        None => {
            let state = State::new(layout.shards.unwrap_or(layout.default_shards), layout.spreads.clone());
            rewrite::make_logs(disk, &state, storage, &mut random)?;
            state.switch_to(disk)?;
            state
        }
    };
    state.check_single(
        disk,
        "start it with its --cluster settings, or if most nodes are gone for good, run `corecast repair --alone`",
    )?;
    if state.boot >= MAX_BOOT {
        return Err(DataDirError::WornOut(disk.show(State::FILE)));
    }
    state.boot += 1;
    state.ensure_id(seed);
    let mut shards = recover(disk, &state, storage)?;

    let (old_count, count) = (state.shards, layout.shards.unwrap_or(state.shards));
    if (count, &layout.spreads) != (old_count, &state.spreads) {
        let messages: usize = shards.iter().map(|shard| shard.store.backlogs.message_count()).sum();
        info!("moving {messages} messages from {old_count} shards to {count}, by the configured spreads");
        state =
            State { shards: count, spreads: layout.spreads.clone(), obsolete: Some(state.generation), ..state.next() };
        rewrite::rewrite(disk, shards, &state, storage, &mut random).map_err(DataDirError::NotMoved)?;
        state.switch_to(disk)?;
        shards = recover(disk, &state, storage)?;
    }
    let mut stores = Vec::from_iter(shards.into_iter().map(|shard| shard.store));
    stream_files::open(disk, &mut stores)?;
    Ok(Opened { boot: state.boot, directory_id: state.id, placement: state.placement(), stores })
}

/// Reads every shard's log into its store. Nothing on disk is changed unless every log is whole.
fn recover<'a>(disk: &'a dyn Disk, state: &State, storage: &Storage) -> Result<Vec<Scanned<'a>>, DiskError> {
    let scan_shard = |shard| {
        let recovery = Recovery::new(disk, &state.dir(), shard, read_manifest(disk, &state.dir(), shard)?)?;
        scan(disk, recovery, state.boot, storage, &mut |damage| Err(damage.into()))
    };
    let mut shards = for_each_shard(state.shards, scan_shard)?;

    state.save(disk)?;
    state.remove_leftovers(disk)?;
    let catalog = catalog_of(&shards);
    for Scanned { recovery, ending, store, .. } in &mut shards {
        recovery.prepare_for_writes(ending)?;
        store.log.resume(ending);
        store.finish_recovery(&catalog);
    }
    Ok(shards)
}

/// Does blocking work for each shard, on as many threads at a time as there are cores.
fn for_each_shard<T: Send>(
    count: usize,
    work: impl Fn(usize) -> Result<T, DiskError> + Sync,
) -> Result<Vec<T>, DiskError> {
    let (work, mut results) = (&work, Vec::new());
    let (all, at_once) = (Vec::from_iter(0..count), thread::available_parallelism().map_or(1, usize::from));
    for some in all.chunks(at_once) {
        thread::scope(|scope| {
            let others: Vec<_> = some[1..].iter().map(|&shard| scope.spawn(move || work(shard))).collect();
            let others =
                others.into_iter().map(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
            std::iter::once(work(some[0])).chain(others).try_for_each(|result| result.map(|it| results.push(it)))
        })?;
    }
    Ok(results)
}

fn catalog_of(shards: &[Scanned<'_>]) -> Catalog {
    shards[CONTROLLER.index()].store.catalog().clone()
}

fn read_manifest(disk: &dyn Disk, dir: &str, shard: usize) -> Result<Manifest, DiskError> {
    register::read(disk, &Segments::manifest_path(dir, shard))
}

fn empty_store(segments: &Segments, manifest: Manifest, boot: u32, storage: &Storage) -> Store {
    let settings = log::Settings { sync_interval: storage.sync, cache_bytes: storage.cache / 2 };
    let log = Log::new(&segments.dir, segments.shard, manifest, settings);
    let settings = store::Settings {
        resident_bytes: storage.cache / 2,
        id_window: storage.id_window,
        stream_file_bytes: storage.stream_file as u64,
    };
    Store::new(segments.shard as u8, boot, log, settings)
}

fn scan<'a>(
    disk: &dyn Disk,
    recovery: Recovery<'a>,
    boot: u32,
    storage: &Storage,
    on_damage: &mut dyn FnMut(Damage) -> Result<(), DiskError>,
) -> Result<Scanned<'a>, DiskError> {
    let mut store = empty_store(&recovery.segments, recovery.manifest, boot, storage);
    let (mut holders, mut era, mut history) = (Vec::new(), 0, History::new(&recovery.manifest));
    let ending = recovery.scan(&mut |found| {
        match found {
            Found::Group(position) => store.log.recover_group(position),
            Found::Entry(group, bytes) => _ = history.recover(&group, bytes),
            Found::Record(place, bytes) => match Record::decode(bytes, &mut holders) {
                Some(record) => {
                    if let Record::Message(kept) = &record {
                        era = era.max(kept.id.era());
                    }
                    record.for_single_node().iter().for_each(|record| store.recover(record, Some(place)));
                }
                None => on_damage(recovery.segments.damage(disk, place.position, "has an unknown record"))?,
            },
            Found::Damage(damage) => on_damage(damage)?,
        }
        Ok(())
    })?;
    Ok(Scanned { recovery, ending, store, era, history, is_damaged: false })
}
