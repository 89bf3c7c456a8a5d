//! The data directory of a cluster's node: founding a cluster in it, making it a new node's, and opening its copies.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tracing::{error, info};

use super::state::{Membership, State};
use super::{DataDirError, Layout, Scanned, empty_store, for_each_shard, read_manifest, recover, rewrite};
use crate::catalog::{MAX_NODES, NodeId, Roster};
use crate::cluster::frame::MAX_RECORD;
use crate::cluster::{History, new_replica_id};
use crate::config::{MAX_PARTITIONS, Storage};
use crate::log::{Disk, DiskError, Found, Manifest, Recovery, Segments, register};
use crate::partition::store::Store;
use crate::placement::{MAX_SHARDS, Placement};

/// The register with the latest roster that the node knows.
const ROSTER: &str = "roster";
/// With the default number of shards, a cluster can grow to at least this many nodes.
const MIN_ROOM: usize = 9;

/// What all the nodes of a cluster have in common. It never changes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Charter {
    pub id: u64,
    pub founding: u64,
    pub boot: u32,
    /// How many shards each node runs.
    pub shards: usize,
    pub partitions: usize,
    /// How many nodes keep each partition.
    pub copies: usize,
    pub spreads: BTreeMap<String, usize>,
}

/// A node's number, and the latest roster that it knows.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standing {
    pub node: NodeId,
    pub roster: Arc<Roster>,
}

/// What a cluster is founded with, beside the [`Layout`]. A number that is left out gets its default.
#[derive(Clone, Debug)]
pub struct Founders {
    /// The founders' addresses are sorted, since their places in this list become their IDs.
    pub addresses: Vec<String>,
    pub partitions: Option<usize>,
    pub copies: Option<usize>,
    pub protocol: u32,
}

/// It names its founding, since the file outlives a repair or a loss of the state.
#[derive(Serialize, Deserialize)]
struct SavedRoster {
    founding: u64,
    roster: Roster,
}

/// What a directory holds, as far as a founding goes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Holding {
    Nothing,
    /// It is a single node's, and has had something stored in it.
    Data,
    /// It has been a cluster's, but the file that says which is lost.
    Remains,
    Cluster(Charter),
}

impl Founders {
    fn partitions_with(&self, shards: usize) -> usize {
        self.partitions.unwrap_or((self.addresses.len() * shards).min(MAX_PARTITIONS))
    }

    /// Gives the most shards, up to `wanted`, with which the cluster can still grow to twice its founders.
    fn default_shards(&self, wanted: usize) -> usize {
        let nodes = (2 * self.addresses.len()).clamp(MIN_ROOM, MAX_NODES);
        (1..=wanted).rev().find(|&shards| self.partitions_with(shards) + nodes * shards <= MAX_SHARDS).unwrap_or(1)
    }

    fn roster(&self, shards: usize) -> Result<Roster, DataDirError> {
        let nodes = self.addresses.len();
        let partitions = self.partitions_with(shards);
        let copies = self.copies.unwrap_or(if nodes >= 5 { 5 } else { 3 });
        let roster = Roster::founding(&self.addresses, shards, partitions, copies, self.protocol);
        Some(roster).filter(Roster::is_valid).ok_or(DataDirError::TooWide { nodes, shards, partitions })
    }
}

impl Membership {
    fn new(founding: u64, roster: Roster, address: &str) -> Self {
        let node = roster.find(address).expect("the roster has this node").id;
        Self { founding, node, address: address.into(), roster }
    }
}

impl Charter {
    fn of(state: &State) -> Option<Self> {
        let (State { id, boot, shards: partitions, spreads, .. }, Membership { founding, roster, .. }) =
            (state.clone(), state.cluster.as_ref()?);
        Some(Self {
            id,
            founding: *founding,
            boot,
            shards: roster.shards,
            partitions,
            copies: roster.copy_count(),
            spreads,
        })
    }

    /// Whether this cluster can have such a roster.
    pub fn admits(&self, roster: &Roster) -> bool {
        roster.is_valid()
            && (roster.shards, roster.copies.len(), roster.copy_count()) == (self.shards, self.partitions, self.copies)
    }

    /// Whether a directory can be made from it. One that comes from another node may be anything.
    pub fn is_valid(&self) -> bool {
        let are_numbers = (1..1 << 63).contains(&self.id) && self.founding < 1 << 63 && self.boot < super::MAX_BOOT;
        are_numbers
            && (1..=MAX_SHARDS).contains(&self.shards)
            && (1..=MAX_PARTITIONS).contains(&self.partitions)
            && self.spreads.values().all(|words| (1..1 << 16).contains(words))
    }

    pub fn placement(&self) -> Placement {
        Placement::new(self.partitions, self.spreads.iter().map(|(word, &words)| (word.as_str(), words)))
    }
}

/// Says what the directory holds, and changes nothing. It is refused if it is not the node's at `address`.
pub fn holding(disk: &dyn Disk, address: &str) -> Result<Holding, DataDirError> {
    match State::read(disk) {
        Ok(Some(state)) if state.cluster.as_ref().is_some_and(|it| it.address != address) => {
            let remedy = "give --cluster that address, or start this node with an empty directory";
            state.check_single(disk, remedy).map(|()| Holding::Nothing)
        }
        Ok(state) => Ok(match state.as_ref().and_then(Charter::of) {
            Some(charter) => Holding::Cluster(charter),
            None if State::has_data(disk)? => Holding::Data,
            None => Holding::Nothing,
        }),
        Err(DataDirError::Disk(DiskError::Damaged(damage))) => {
            let (dir, shards) = last_generation(disk)?;
            let is_copy = |shard| read_manifest(disk, &dir.dir(), shard).is_ok_and(|it| it.replica.is_some());
            if shards == 0 || (0..MAX_SHARDS).any(is_copy) {
                Ok(Holding::Remains)
            } else {
                Err(DiskError::from(damage).into())
            }
        }
        Err(other) => Err(other),
    }
}

/// Gives the standing of a directory that holds [`Holding::Cluster`].
pub fn standing(disk: &dyn Disk) -> Result<Standing, DataDirError> {
    let membership = State::read(disk)?.and_then(|state| state.cluster);
    Ok(latest_standing(disk, &membership.ok_or_else(|| DataDirError::NotOfCluster(disk.show(".")))?))
}

/// A later roster that cannot be read is passed over, since the other nodes tell it again.
pub(super) fn latest_standing(disk: &dyn Disk, membership: &Membership) -> Standing {
    let Membership { founding, node, roster: first, .. } = membership;
    let is_later =
        |it: &SavedRoster| it.founding == *founding && it.roster.version > first.version && it.roster.is_valid();
    let saved = register::read(disk, ROSTER).ok().filter(is_later);
    Standing { node: *node, roster: Arc::new(saved.map_or_else(|| first.clone(), |it| it.roster)) }
}

/// Keeps a committed roster for the next start. That needs a little free space.
pub fn save_roster(disk: &dyn Disk, charter: &Charter, roster: &Roster) -> Result<(), DiskError> {
    register::create(disk, ROSTER, &SavedRoster { founding: charter.founding, roster: roster.clone() })?;
    disk.attempt("sync", ".", Disk::sync_dir)
}

/// Gives a state with the last generation that has segments, and the number of shards that those show.
fn last_generation(disk: &dyn Disk) -> Result<(State, usize), DiskError> {
    let (generation, shards) = State::generations_with_data(disk)?.pop_last().unwrap_or((1, 0));
    Ok((State { generation, ..State::new(shards, BTreeMap::new()) }, shards))
}

/// Makes the directory the only copy of a new cluster, with all that it has held as a single node's. `seed` is random.
///
/// That is rewritten as for other shards, since every group of a cluster's log must be an entry.
pub fn found(
    disk: &dyn Disk,
    layout: &Layout,
    storage: &Storage,
    (founders, address): (&Founders, &str),
    seed: u64,
) -> Result<Charter, DataDirError> {
    let (mut random, old) = (fastrand::Rng::with_seed(seed), State::read(disk)?);
    let wanted = old.as_ref().map_or(layout.default_shards, |it| it.shards);
    let shards = layout.shards.unwrap_or_else(|| founders.default_shards(wanted));
    let membership = Membership::new(random.u64(..) >> 1, founders.roster(shards)?, address);
    let partitions = membership.roster.copies.len();
    let mut state = State { cluster: Some(membership), ..State::new(partitions, layout.spreads.clone()) };
    match old {
        Some(old) => {
            state = State {
                id: old.id,
                boot: old.boot,
                generation: old.generation + 1,
                obsolete: Some(old.generation),
                ..state
            };
            let logs = recover(disk, &old, storage)?;
            if logs.iter().any(|it| it.store.log.largest_record() > MAX_RECORD as u64) {
                return Err(DataDirError::TooLargeToCopy(disk.show(".")));
            }
            let messages: usize = logs.iter().map(|it| it.store.backlogs.message_count()).sum();
            info!("founding a cluster with this node's data, which has {messages} messages in backlogs");
            rewrite::rewrite(disk, logs, &state, storage, &mut random).map_err(DataDirError::NotMoved)?;
        }
        None => _ = rewrite::make_logs(disk, &state, storage, &mut random)?,
    }
    state.ensure_id(random.u64(..));
    state.switch_to(disk)?;
    Ok(Charter::of(&state).expect("the state has a cluster"))
}

/// Makes a directory that holds [`Holding::Nothing`] or [`Holding::Remains`] that of a new node, whose copies are empty.
///
/// `roster` must have `address`.
pub fn join(disk: &dyn Disk, charter: &Charter, roster: &Roster, address: &str, seed: u64) -> Result<(), DataDirError> {
    let (Charter { id, founding, boot, partitions: shards, spreads, .. }, mut random) =
        (charter.clone(), fastrand::Rng::with_seed(seed));
    let (membership, (last, old_shards)) = (Membership::new(founding, roster.clone(), address), last_generation(disk)?);
    let (node, state) = (membership.node, State { id, boot, shards, spreads, cluster: Some(membership), ..last });
    if old_shards == 0 {
        state.remove_logs(disk)?;
    }
    disk.ensure_dir(&state.dir())?;
    for shard in 0..shards {
        start_new_copy(disk, &state, shard, new_replica_id(node, &mut random))?;
    }
    Ok(state.switch_to(disk)?)
}

fn start_new_copy(disk: &dyn Disk, state: &State, shard: usize, id: u64) -> Result<(), DiskError> {
    let manifest = Manifest::of_new_copy(id);
    Segments { dir: state.dir(), shard, size: manifest.segment_size }.replace(disk, &manifest)
}

/// Reads each partition's log through, and gives it with a store that has applied none of it.
///
/// A log that is damaged is set aside, and a new and empty copy takes its place. `seed` is random.
pub fn open(disk: &dyn Disk, storage: &Storage, seed: u64) -> Result<Vec<(Store, History)>, DataDirError> {
    let state = State::read(disk)?.ok_or_else(|| DataDirError::Absent(disk.show(".").into()))?;
    let node = state.cluster.as_ref().ok_or_else(|| DataDirError::NotOfCluster(disk.show(".")))?.node;
    state.save(disk)?;
    state.remove_leftovers(disk)?;
    disk.ensure_dir(&state.dir())?;
    let scanned = for_each_shard(state.shards, |shard| Ok(scan_copy(disk, &state, shard, node, storage)))?;
    let (mut random, mut copies) = (fastrand::Rng::with_seed(seed), Vec::new());
    for (shard, scanned) in scanned.into_iter().enumerate() {
        let Scanned { mut recovery, mut ending, mut store, history, .. } = match scanned {
            Err(DiskError::Damaged(damage)) => {
                error!(shard, "{damage}; this log is set aside, and filled again from the other nodes. Check the disk");
                start_new_copy(disk, &state, shard, new_replica_id(node, &mut random))?;
                scan_copy(disk, &state, shard, node, storage)?
            }
            scanned => scanned?,
        };
        recovery.prepare_for_writes(&mut ending)?;
        store.log.resume(&ending);
        copies.push((store, history));
    }
    Ok(copies)
}

fn scan_copy<'a>(
    disk: &'a dyn Disk,
    state: &State,
    shard: usize,
    node: NodeId,
    storage: &Storage,
) -> Result<Scanned<'a>, DiskError> {
    let manifest = read_manifest(disk, &state.dir(), shard)?;
    if manifest.replica.is_none_or(|it| NodeId::of(it.id) != node) {
        return Err(disk.damage(&Segments::manifest_path(&state.dir(), shard), "is not this node's").into());
    }
    let recovery = Recovery::new(disk, &state.dir(), shard, manifest)?;
    let (mut store, mut history) = (empty_store(&recovery.segments, manifest, 0, storage), History::new(&manifest));
    let out_of_turn = |position| DiskError::from(recovery.segments.damage(disk, position, "has an entry out of turn"));
    let ending = recovery.scan(&mut |found| match found {
        Found::Entry(group, bytes) if group.position == history.end() && history.recover(&group, bytes) => {
            store.log.recover_group(group.position);
            Ok(())
        }
        Found::Entry(group, _) => Err(out_of_turn(group.position)),
        Found::Group(_) | Found::Record(..) => Ok(()),
        Found::Damage(damage) => Err(damage.into()),
    })?;
    if ending.position != history.end() {
        return Err(out_of_turn(history.end()));
    }
    Ok(Scanned { recovery, ending, store, era: 0, history, is_damaged: false })
}

#[cfg(test)]
mod tests {
    use super::Founders;

    #[test]
    fn the_default_shards_leave_room_to_grow() {
        for (nodes, cores, shards) in [(3, 8, 8), (3, 64, 21), (3, 256, 21), (8, 64, 12), (64, 64, 3)] {
            let founders =
                Founders { addresses: vec![String::new(); nodes], partitions: None, copies: None, protocol: 1 };
            assert_eq!(founders.default_shards(cores), shards);
        }
    }
}
