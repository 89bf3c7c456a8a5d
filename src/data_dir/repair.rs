//! Finds all the damage in a data directory, and decides what can be saved. Writing the new logs is left to `rewrite`.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::cluster::{self, Standing};
use super::state::{ID_MARGIN, State};
use super::{DataDirError, Scanned, catalog_of, read_manifest, rewrite, scan, stream_files};
use crate::access::User;
use crate::address::Pattern;
use crate::catalog::Setting;
use crate::catalog::stream::{Stream, StreamConfig, SubjectFilter};
use crate::catalog::{CONTROLLER, Change, Definition, Durable, DurableId, DurableName, Queue, Resource};
use crate::config::Storage;
use crate::log::{Damage, Disk, DiskError, Manifest, Recovery, SET_ASIDE, Segments};
use crate::message::amqp::TableBuilder;
use crate::partition::store::{Purpose, Record};

/// What a data directory holds.
#[derive(Debug, Default)]
pub struct Report {
    pub shards: usize,
    pub damage: Vec<Damage>,
    /// The number of unfinished writes, which were never acknowledged and which the next start cuts off.
    pub torn: usize,
    /// How many messages each durable has, and each subject's queue.
    pub durables: BTreeMap<DurableName, usize>,
    pub queues: BTreeMap<String, usize>,
    pub amqp_queues: BTreeMap<Resource, usize>,
    pub streams: BTreeMap<String, u64>,
    /// How many messages are to be routed later.
    pub scheduled: usize,
    /// After a repair, the directory with the logs as they were.
    pub old_logs: Option<String>,
}

/// Reads all of a data directory, and changes nothing.
pub fn check(disk: &dyn Disk, storage: &Storage) -> Result<Report, DataDirError> {
    inspect(disk, storage, false).map(|(report, ..)| report)
}

/// If there is damage, writes all that is whole into new logs. `seed` is random.
pub fn repair(disk: &dyn Disk, storage: &Storage, seed: u64) -> Result<Report, DataDirError> {
    let (report, old, shards) = inspect(disk, storage, false)?;
    old.check_single(
        disk,
        "start it, and the others replace what is damaged; if most of them are gone for good, add --alone",
    )?;
    if report.damage.is_empty() { Ok(report) } else { write_anew(disk, storage, seed, (report, old, shards)) }
}

/// Makes a single node's directory from that of one node of a cluster, which may lack what was acknowledged last.
pub fn repair_alone(disk: &dyn Disk, storage: &Storage, seed: u64) -> Result<Report, DataDirError> {
    let (report, old, shards) = inspect(disk, storage, true)?;
    // A `state` that is damaged may have been a cluster's.
    if old.cluster.is_none() && shards.iter().all(|it| it.recovery.manifest.replica.is_none()) {
        return Err(DataDirError::NotOfCluster(disk.show(".")));
    }
    // A copy gets its vote once it is filled. Of a damaged log that cannot be told.
    let is_filled = |it: &Scanned<'_>| it.is_damaged || it.history.has_had_vote();
    let lacking = Vec::from_iter((0..shards.len()).filter(|&shard| !is_filled(&shards[shard])));
    if !lacking.is_empty() {
        let standing = old.cluster.as_ref().map(|it| cluster::latest_standing(disk, it));
        let is_elsewhere = |it: Standing| lacking.iter().any(|&shard| !it.roster.copies[shard].contains(&it.node));
        return Err(if standing.is_some_and(is_elsewhere) {
            DataDirError::LacksPartitions(disk.show("."), lacking)
        } else {
            DataDirError::Unfilled(disk.show("."))
        });
    }
    write_anew(disk, storage, seed, (report, old, shards))
}

fn write_anew(
    disk: &dyn Disk,
    storage: &Storage,
    seed: u64,
    (report, old, shards): Inspection<'_>,
) -> Result<Report, DataDirError> {
    let era = shards.iter().map(|shard| shard.era).max().unwrap_or(0);
    let term = shards.iter().filter_map(|it| Some(it.recovery.manifest.replica?.term as u32)).max().unwrap_or(0);
    let state = State { id: 0, boot: (old.boot + term).max(era) + ID_MARGIN, cluster: None, ..old.next() };
    let unused = stream_files::unused(disk, shards.iter().map(|shard| &shard.store))?;
    rewrite::rewrite(disk, shards, &state, storage, &mut fastrand::Rng::with_seed(seed))?;
    state.switch_to(disk)?;
    stream_files::set_aside(disk, &unused, &old.dir())?;
    Ok(Report { old_logs: Some(disk.show(&old.dir())), ..report })
}

type Inspection<'a> = (Report, State, Vec<Scanned<'a>>);

/// With `takes_set_aside`, a damaged copy that has been set aside stands in for the new one, which is not filled yet.
fn inspect<'a>(disk: &'a dyn Disk, storage: &Storage, takes_set_aside: bool) -> Result<Inspection<'a>, DataDirError> {
    let mut report = Report::default();
    let state = match State::read(disk) {
        Ok(Some(state)) => state,
        Ok(None) => return Err(DataDirError::Absent(disk.show(".").into())),
        Err(DataDirError::Disk(DiskError::Damaged(damage))) => {
            report.damage.push(damage);
            let (generation, shards) = State::generations_with_data(disk)?.pop_last().unwrap_or((1, 1));
            let mut state = State { generation, ..State::new(shards, BTreeMap::new()) };
            // A node has no segments for the partitions that only other nodes keep.
            while read_manifest(disk, &state.dir(), state.shards).is_ok_and(|it| it.replica.is_some()) {
                state.shards += 1;
            }
            state
        }
        Err(other) => return Err(other),
    };
    let mut shards = Vec::new();
    for shard in 0..state.shards {
        let known_damage = report.damage.len();
        let aside = Segments { dir: SET_ASIDE.into(), shard, size: 0 };
        let is_set_aside = takes_set_aside && disk.find(SET_ASIDE)?.is_some() && !aside.list(disk)?.is_empty();
        let dir = if is_set_aside { aside.dir } else { state.dir() };
        let recovery = match read_manifest(disk, &dir, shard) {
            Ok(manifest) => Recovery::new(disk, &dir, shard, manifest)?,
            Err(DiskError::Damaged(damage)) => {
                report.damage.push(damage);
                let found = Recovery::without_manifest(disk, &dir, shard)?;
                found.map_or_else(|| Recovery::new(disk, &dir, shard, Manifest::EMPTY), Ok)?
            }
            Err(other) => return Err(other.into()),
        };
        let scanned = scan(disk, recovery, state.boot, storage, &mut |damage| {
            report.damage.push(damage);
            Ok(())
        })?;
        shards.push(Scanned { is_damaged: is_set_aside || report.damage.len() > known_damage, ..scanned });
    }
    if !report.damage.is_empty() {
        stream_files::adopt(disk, &mut shards)?;
        adopt_orphans(&mut shards);
    }
    let catalog = catalog_of(&shards);
    for Scanned { store, .. } in &mut shards {
        store.finish_recovery(&catalog);
        report.damage.extend(stream_files::verify(disk, store));
    }
    count_messages(&shards, &mut report);
    Ok((report, state, shards))
}

/// Makes a new durable, AMQP queue or stream for messages whose own has lost its record. It collects no new messages.
fn adopt_orphans(shards: &mut [Scanned<'_>]) {
    let backlogs =
        shards.iter().flat_map(|shard| shard.store.backlogs.iter()).filter(|(_, backlog)| !backlog.is_empty());
    let ids: Vec<_> = backlogs.filter_map(|(_, backlog)| backlog.durable()).collect();
    let streams = shards.iter().flat_map(|shard| shard.store.streams.iter());
    let streams = Vec::from_iter(streams.filter(|(_, stream)| stream.messages.count() > 0).map(|(id, _)| id));
    let store = &mut shards[CONTROLLER.index()].store;
    // A stream queue may have a backlog too, and must not be taken for an ordinary queue by that.
    let stream_queues = streams.iter().filter_map(|id| Some((id.queue()?, Some("stream"))));
    for (id, kind) in stream_queues.chain(ids.into_iter().map(|id| (id, None))) {
        let Some(name) = id.number().filter(|_| !store.catalog().has(id)).map(|it| format!("recovered-{it}")) else {
            continue;
        };
        if let Some(id) = id.queue() {
            let resource = Resource { host: "/".into(), name: name.into() };
            let arguments = kind.into_iter().fold(TableBuilder::default(), |all, it| all.with_text("x-queue-type", it));
            let queue = Queue { id, resource, is_durable: true, is_auto_delete: false, connection: None, arguments };
            store.recover(&Record::Catalog(Change::Defined(Definition::Queue(Arc::new(queue)))), None);
        } else {
            let name = DurableName::new(User::GUEST, &name);
            // Its messages may be on any shard, and a pattern that starts with a wildcard reaches them all.
            let pattern = Pattern::new("*._RECOVERED").expect("it is a pattern");
            store.recover(&Record::Catalog(Change::Declared(Arc::new(Durable { id, name, pattern }))), None);
        }
    }
    for id in streams.into_iter().filter(|&id| !store.catalog().has_stream(id)).collect::<Vec<_>>() {
        // Its subjects are unknown, so it gets one that nobody publishes to.
        let name = format!("recovered-{}", id.0);
        let subjects = Vec::from_iter(SubjectFilter::new(&format!("_RECOVERED.{}", id.0)));
        let mut config = StreamConfig { name: name.into(), subjects, ..StreamConfig::default() };
        config.complete(0).expect("a stream may have these settings");
        let stream = Stream { id, user: User::ADMINISTRATORS.into(), created: Default::default(), config };
        store.recover(&Record::Catalog(Change::Set(Setting::Stream(Arc::new(stream)))), None);
    }
    let last_durable = store.catalog().last_id() + u64::from(ID_MARGIN);
    store.recover(&Record::Counters { carry: 0, last_durable }, None);
}

fn count_messages(shards: &[Scanned<'_>], report: &mut Report) {
    let catalog = catalog_of(shards);
    report.shards = shards.len();
    report.durables = catalog.durables().map(|durable| (durable.name.clone(), 0)).collect();
    report.amqp_queues = catalog.topology().queues().map(|queue| (queue.resource.clone(), 0)).collect();
    for stream in catalog.settings().streams() {
        let stored = shards.iter().filter_map(|shard| shard.store.streams.get(stream.id));
        report.streams.insert(stream.config.name.to_string(), stored.map(|it| it.messages.count()).sum());
    }
    for Scanned { store, ending, .. } in shards {
        report.torn += usize::from(!ending.torn.is_empty());
        for (id, stream) in store.streams.iter() {
            let queue = id.queue().and_then(|id| catalog.topology().queue(id));
            queue.into_iter().for_each(|it| {
                *report.amqp_queues.entry(it.resource.clone()).or_default() += stream.messages.count() as usize
            });
        }
        for (_, backlog) in store.backlogs.iter() {
            let count = match backlog.purpose() {
                Purpose::Deleted => None,
                Purpose::Subject(subject) => {
                    Some(report.queues.entry(String::from_utf8_lossy(subject).into()).or_default())
                }
                Purpose::Durable(DurableId::SCHEDULED) => Some(&mut report.scheduled),
                Purpose::Durable(id) => match id.queue() {
                    Some(id) => catalog.topology().queue(id).and_then(|it| report.amqp_queues.get_mut(&it.resource)),
                    None => catalog.durable(*id).and_then(|durable| report.durables.get_mut(&durable.name)),
                },
            };
            if let Some(count) = count {
                *count += backlog.len();
            }
        }
    }
}
