//! Writes all that is live into a new generation of logs. The old generation is not touched, and switching to the new
//! one is left to the caller.

use std::io;

use super::state::State;
use super::{Scanned, catalog_of, empty_store};
use crate::catalog::stream::StreamId;
use crate::catalog::{CONTROLLER, Catalog};
use crate::cluster::{founding_base, new_replica_id};
use crate::config::Storage;
use crate::log::{Disk, DiskError, Found, Manifest, ReplicaState, Room, Segments, register};
use crate::message::schedule::Schedule;
use crate::message::stored::MessageId;
use crate::partition::store::{Checkpoint, Holder, Kept, Record, Store};
use crate::placement::ShardSet;
use crate::time::Time;

/// On a small file system the segments are smaller, so that each shard has room for this many.
const MIN_SEGMENTS: u64 = 32;
/// No time passes here: nothing lingers, and a full disk is not tried again.
const NOW: Time = Time(0);

/// Makes a generation's directory, with an empty log for each shard. For a cluster, each log is its group's only voter.
pub fn make_logs(
    disk: &dyn Disk,
    state: &State,
    storage: &Storage,
    random: &mut fastrand::Rng,
) -> Result<Vec<Store>, DiskError> {
    let dir = state.dir();
    state.remove_logs(disk)?;
    disk.attempt("create", &dir, Disk::make_dir)?;
    let share = disk.attempt("measure", &dir, |disk, _| disk.free_space())? / MIN_SEGMENTS / state.shards as u64;
    let size = 1 << share.clamp(Storage::MIN_SEGMENT as u64, storage.segment as u64).ilog2();
    let make_log = |shard| {
        let replica = state.cluster.as_ref().map(|it| new_replica_id(it.node, random));
        let replica =
            replica.map(|id| ReplicaState { id, term: 1, base: founding_base(id), ..ReplicaState::default() });
        let manifest = Manifest { salt: random.u64(..) >> 1, segment_size: size, replica, ..Manifest::EMPTY };
        register::create(disk, &Segments::manifest_path(&dir, shard), &manifest)?;
        let mut store = empty_store(&Segments { dir: dir.clone(), shard, size }, manifest, state.boot, storage);
        replica.iter().for_each(|it| store.log.lead(it.base.term, it.base.index + 1, it.base.index));
        Ok(store)
    };
    let stores = (0..state.shards).map(make_log).collect::<Result<_, DiskError>>()?;
    disk.attempt("sync", &dir, Disk::sync_dir)?;
    Ok(stores)
}

/// Makes the logs of `state` from `old`, and syncs them. After an error they are gone again.
pub fn rewrite(
    disk: &dyn Disk,
    old: Vec<Scanned<'_>>,
    state: &State,
    storage: &Storage,
    random: &mut fastrand::Rng,
) -> Result<(), DiskError> {
    let catalog = catalog_of(&old);
    let written = make_logs(disk, state, storage, random).and_then(|mut new| {
        old.into_iter().try_for_each(|shard| copy(disk, &shard, &catalog, state, &mut new))?;
        new.iter_mut().try_for_each(|store| {
            store.log.close();
            run_disk_jobs(disk, store)
        })
    });
    written.inspect_err(|_| _ = state.remove_logs(disk))
}

fn copy(
    disk: &dyn Disk,
    old: &Scanned<'_>,
    catalog: &Catalog,
    state: &State,
    new: &mut [Store],
) -> Result<(), DiskError> {
    let placement = state.placement();
    let owner_of_stream = |id: StreamId| {
        let of_queue = || Some(catalog.topology().queue(id.queue()?)?.resource.owner(&placement));
        catalog
            .stream(id)
            .map(|it| it.owner(&placement))
            .or_else(of_queue)
            .expect("recovery has kept the stream")
            .index()
    };
    for unreported in old.store.unreported() {
        import(disk, state, &mut new[0], Record::Unreported(unreported.clone()))?;
    }
    let mut checkpoint = Checkpoint::default();
    while let Some(record) = checkpoint.next_record(&old.store) {
        // Only one shard may have this count, and it must be one that the durable's subscribers register with.
        if let Record::Missed(id, count) = record {
            let durable = catalog.durable(id);
            if let Some(owner) = durable.and_then(|it| placement.owners(&it.pattern.clone().into()).next()) {
                let record = Record::Missed(id, new[owner.index()].missed(Some(id)).saturating_add(count));
                import(disk, state, &mut new[owner.index()], record)?;
            }
            continue;
        }
        // Any shard may now own the subject of a message that is sent again.
        let shards = match record {
            Record::Counters { carry: 0, last_durable: 0 } => &mut [],
            Record::Catalog(_) => std::slice::from_mut(&mut new[CONTROLLER.index()]),
            Record::Stream(id, _) => std::slice::from_mut(&mut new[owner_of_stream(id)]),
            _ => &mut *new,
        };
        shards.iter_mut().try_for_each(|store| import(disk, state, store, record.clone()))?;
    }
    let (mut listed, mut holders) = (Vec::new(), Vec::new());
    old.recovery.scan(&mut |found| {
        if let Found::Record(place, bytes) = found
            && let Some(record) = Record::decode(bytes, &mut listed)
            && let Some(record) = old.store.current(record, place, &mut holders)
        {
            if let Record::Stream(id, _) = record {
                return import(disk, state, &mut new[owner_of_stream(id)], record);
            }
            let address = record.address().expect("what is live is a message or a last value");
            let owner_of = |holder: &Holder| {
                let queue = holder.durable.and_then(|id| catalog.topology().queue(id));
                let elsewhere = || match record.message().and_then(Schedule::of).and_then(|it| it.exchange) {
                    Some((host, exchange)) => placement.owner_of_queue(host, exchange),
                    None => placement.owner(address),
                };
                queue.map_or_else(elsewhere, |queue| queue.resource.owner(&placement))
            };
            let Record::Message(kept) = record else {
                return import(disk, state, &mut new[placement.owner(address).index()], record);
            };
            // The AMQP queues that share a message may now be on different shards.
            for owner in kept.holders.iter().map(owner_of).collect::<ShardSet>() {
                let store = &mut new[owner.index()];
                let mut holders = holders_so_far(disk, store, kept.id)?;
                holders.extend(kept.holders.iter().filter(|holder| owner_of(holder) == owner));
                import(disk, state, store, Record::Message(Kept { holders: &holders, ..kept }))?;
            }
        }
        Ok(())
    })?;
    Ok(())
}

/// A message that an earlier move has split may come together again. Its last record must list all its holders.
fn holders_so_far(disk: &dyn Disk, store: &mut Store, id: MessageId) -> Result<Vec<Holder>, DiskError> {
    let mut holders = Vec::new();
    while let Some(place) = store.backlogs.place(id)
        && store.log.record(place).and_then(|bytes| Record::decode(bytes, &mut holders)).is_none()
    {
        store.fetch(id);
        store.log.commit(store.log.end());
        run_disk_jobs(disk, store)?;
    }
    Ok(holders)
}

fn import(disk: &dyn Disk, state: &State, store: &mut Store, record: Record<'_>) -> Result<(), DiskError> {
    loop {
        match store.commit_if_room(NOW, &record) {
            Room::Ready => return Ok(()),
            Room::Soon => run_disk_jobs(disk, store)?,
            Room::None => return disk.attempt("write", &state.dir(), |_, _| Err(io::ErrorKind::StorageFull.into())),
        }
    }
}

fn run_disk_jobs(disk: &dyn Disk, store: &mut Store) -> Result<(), DiskError> {
    while let Some(job) = store.log.next_job(NOW) {
        store.log.done(NOW, job.run(disk)?);
        // A founder is alone, so what it has written is committed.
        if let Some(last) = store.log.take_proposals().pop() {
            store.log.set_committed(last.entry.map_or(0, |entry| entry.index), last.next());
        }
    }
    Ok(())
}
