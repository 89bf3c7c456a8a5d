//! This module owns the check that replaying a shard's log gives the stored state that the shard has in memory.
//!
//! A change that bypasses its record, or that a checkpoint or a copy loses, shows here without waiting for a crash.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::time::Duration;

use serde::Deserialize;

use crate::catalog::{Catalog, DurableId};
use crate::log::{self, Disk, Found, Log, Recovery, Segments, register};
use crate::message::stored::{Due, MessageId, PublishResult};
use crate::partition::store::streams::StoredStream;
use crate::partition::store::{Backlog, Cause, Checkpoint, Purpose, REJECTED, Record, Settings, Store, files};
use crate::time::Time;

/// A scheduled message that its target has refused is tried again within this time.
const PUT_OFF_WITHIN: Duration = Duration::from_millis(1100);

/// It says what the run has done that the log may leave out by design.
#[derive(Clone, Copy, Default)]
pub struct Omissions {
    /// Counts of deliveries and of missed messages are not logged on a full disk.
    pub counts: bool,
    /// The key of a transient dead letter is kept only in memory. It has one in a cluster, or if it has several targets.
    pub keys: bool,
    /// The end of a delay is not logged, so a due time up to this one may be in the log alone.
    pub due_through: Time,
}

/// Whether the disk has every record that the store has made.
pub fn is_committed(store: &Store) -> bool {
    store.log.written() == store.log.end() && !store.log.owes()
}

/// Panics unless a shard's log gives its `live` state. `catalog` says which backlogs a recovery would keep.
pub fn check(disk: &dyn Disk, shard: usize, live: &Store, catalog: &Catalog, omissions: Omissions) {
    let replayed = &replay(disk, shard);
    compare_messages(live, replayed, catalog, omissions);
    compare_holds(live, replayed, catalog, omissions.due_through);
    compare_streams(live, replayed);
    assert_same("last values", live.last_values.saved().iter(), replayed.last_values.saved().iter());
    assert_same("catalog", live.catalog().changes_after(None), replayed.catalog().changes_after(None));
    // The list of changes also makes the checkpoint, so only the size can show an entry that the list skips.
    assert_same("catalog's size", [live.catalog().size()], [replayed.catalog().size()]);

    let (live, replayed) = (SmallState::of(live), SmallState::of(replayed));
    assert_same("counters and clock", &live.singles, &replayed.singles);
    if omissions.keys {
        assert!(replayed.keys.is_subset(&live.keys), "the replay differs in its keys: it has more");
    } else {
        assert_same("keys", &live.keys, &replayed.keys);
    }
    compare_producers(&live, &replayed);
    for id in live.missed.keys().chain(replayed.missed.keys()).filter(|&&id| !omissions.counts && catalog.has(id)) {
        // A count is logged each time that it doubles.
        let [count, logged] = [&live, &replayed].map(|state| state.missed.get(id).copied().unwrap_or(0));
        assert!(logged <= count && count < 2 * logged, "the replay differs in its missed count: {logged} for {count}");
    }
}

/// Reads a log into a new store, and changes nothing on the disk.
fn replay(disk: &dyn Disk, shard: usize) -> Store {
    #[derive(Deserialize)]
    struct State {
        boot: u32,
        generation: u32,
    }
    let State { boot, generation } = register::read(disk, "state").unwrap();
    let dir = format!("logs-{generation}");
    let manifest = register::read(disk, &Segments::manifest_path(&dir, shard)).unwrap();
    let log = Log::new(&dir, shard, manifest, log::Settings { sync_interval: None, cache_bytes: 0 });
    // No run lasts as long as its window for keys, so none expires on either side.
    let settings = Settings { resident_bytes: 0, id_window: Duration::from_secs(3600), stream_file_bytes: 0 };
    let (mut store, mut holders) = (Store::new(shard as u8, boot, log, settings), Vec::new());
    let mut visit = |found: Found<'_>| {
        match found {
            Found::Group(position) => store.log.recover_group(position),
            Found::Record(place, bytes) => store.recover(&Record::decode(bytes, &mut holders).unwrap(), Some(place)),
            Found::Entry(..) => {}
            Found::Damage(damage) => return Err(damage.into()),
        }
        Ok(())
    };
    Recovery::new(disk, &dir, shard, manifest).unwrap().scan(&mut visit).unwrap();
    files::recover::open(disk, &mut store.streams);
    store
}

/// Panics at the first item in which two lists differ.
fn assert_same<T: Debug + PartialEq>(
    what: &str,
    live: impl IntoIterator<Item = T>,
    replayed: impl IntoIterator<Item = T>,
) {
    let (mut live, mut replayed) = (live.into_iter(), replayed.into_iter());
    while let pair @ ((Some(_), _) | (_, Some(_))) = (live.next(), replayed.next()) {
        assert!(pair.0 == pair.1, "the replay differs in its {what}: {:?} is live, {:?} replayed", pair.0, pair.1);
    }
}

/// A backlog's ID or subject, and one of its messages.
type Holding<'a> = (Result<DurableId, &'a [u8]>, MessageId);

/// Gives the logged messages of the backlogs that outlast a restart, each with its position and its count of deliveries.
///
/// A dead message no longer has a count, unless it was rejected.
fn logged_messages<'a>(store: &'a Store, catalog: &Catalog) -> BTreeMap<Holding<'a>, (u64, Option<u32>)> {
    let mut all = BTreeMap::new();
    for (key, backlog) in store.backlogs.iter() {
        let name = match backlog.purpose() {
            Purpose::Subject(subject) => Err(&subject[..]),
            Purpose::Durable(id) if id.number().is_some() && catalog.has(*id) => Ok(*id),
            Purpose::Durable(_) | Purpose::Deleted => continue,
        };
        for id in backlog.ids().filter(|&id| store.backlogs.is_logged(&store.log, key, id)) {
            let count = backlog.deliveries(id).filter(|_| backlog.cause(id).is_none_or(|it| it == Cause::Rejected));
            all.insert((name, id), (store.backlogs.place(id).expect("a logged message has a place").position, count));
        }
    }
    all
}

fn compare_messages(live: &Store, replayed: &Store, catalog: &Catalog, omissions: Omissions) {
    let (live, replayed) = (logged_messages(live, catalog), logged_messages(replayed, catalog));
    let [live_places, replayed_places] = [&live, &replayed].map(|all| all.iter().map(|(holding, it)| (holding, it.0)));
    assert_same("messages", live_places, replayed_places);
    for ((holding, &(_, count)), &(_, logged)) in live.iter().zip(replayed.values()) {
        if count == Some(REJECTED) || count.is_some() && !omissions.counts {
            assert_same("counts of deliveries", [(holding, count)], [(holding, logged)]);
        }
    }
}

/// Compares what holds each logged message back: its due time, its order key, and the ID by which it is replaced.
fn compare_holds(live: &Store, replayed: &Store, catalog: &Catalog, now: Time) {
    for holding @ (name, id) in logged_messages(live, catalog).into_keys() {
        let both: [&Backlog; 2] = [live, replayed].map(|store| {
            let key = name.map_or_else(|subject| store.backlogs.of_subject(subject), |it| store.backlogs.of_id(it));
            &store.backlogs[key.expect("both have the same messages")]
        });
        let [live, logged] = both.map(|backlog| [(holding, backlog.order_key(id))]);
        assert_same("order keys", live, logged);
        let [live, logged] = both.map(|it| [(holding, it.schedule_id(id).map(|key| (key, it.scheduled_as(key))))]);
        assert_same("schedule IDs", live, logged);

        let [live, logged] = both.map(|backlog| backlog.due(id));
        // That a refused message is put off is not logged, since a restart may as well try it at once.
        let horizon = if name == Ok(DurableId::SCHEDULED) { now + PUT_OFF_WITHIN } else { now };
        let is_ahead = match (live, logged) {
            _ if both[0].cause(id).is_some() => false,
            (Some(Due::At(_)), _) => true,
            // A copy of its record may have the time of an earlier refusal.
            (Some(Due::After(live)), Some(Due::After(logged))) if logged < live && live <= horizon => false,
            (_, Some(Due::After(time))) if time > now => true,
            (Some(Due::After(time)), _) => time > horizon,
            (None, _) => false,
        };
        if is_ahead {
            assert_same("due times", [(holding, live)], [(holding, logged)]);
        }
    }
}

/// A stream that has never had a message or a consumer is not in the log.
fn compare_streams(live: &Store, replayed: &Store) {
    let unlogged = StoredStream::default();
    for (id, live) in live.streams.iter() {
        let both = [live, replayed.streams.get(id).unwrap_or(&unlogged)];
        // The keys of the subjects depend on the order in which they were first seen, so their names are compared.
        let [live, logged] = both.map(|StoredStream { messages, .. }| {
            let all = messages.logged().iter_from(0);
            all.map(|(sequence, &it)| (sequence, it.place(), it.time(), it.size, messages.subject_of(it)))
        });
        assert_same("stream's messages", live, logged);
        let [live, logged] = both.map(|stream| stream.messages.files().iter().map(|file| (file.id, file.live())));
        assert_same("stream's files", live, logged);
        let [live, logged] = both.map(|StoredStream { messages, .. }| {
            let subjects = messages.subjects().starting_with(&[], &[]).map(|it| (it.name(), it.count()));
            (messages.bytes(), Vec::from_iter(subjects), Vec::from_iter(messages.expiries().iter_from(0)))
        });
        assert_same("stream's sums", [live], [logged]);
        // A replay that starts within a checkpoint may keep a schedule whose file is gone. It ends when it is due.
        let [live, logged] = both.map(|StoredStream { messages, .. }| {
            Vec::from_iter(messages.schedules().iter_from(0).filter(|it| messages.contains(it.0)))
        });
        assert_same("stream's schedules", live, logged);
        assert_same("stream's head", [&both[0].head], [&both[1].head]);
        let [live, logged] = both.map(|stream| {
            stream
                .consumers
                .iter()
                .map(|(id, it)| (id, &it.definition, it.cursor, Vec::from_iter(it.unacked.iter_from(0))))
        });
        assert_same("stream's consumers", live, logged);
        let [live, logged] = both.map(|stream| {
            stream.consumers.values().map(|it| {
                let [held, ready] = [it.keyed.held(), it.keyed.ready()].map(|all| Vec::from_iter(all.keys_from(0)));
                (Vec::from_iter(it.keyed.iter_from(0)), held, ready, Vec::from_iter(it.delays.iter_from(0)))
            })
        });
        assert_same("consumers' keys and delays", live, logged);
    }
}

/// The state that is neither messages nor catalog, as a checkpoint lists it.
#[derive(Default)]
struct SmallState {
    /// These are the records of the counters and of the clock.
    singles: Vec<Record<'static>>,
    missed: BTreeMap<DurableId, u64>,
    keys: BTreeSet<([u8; 16], u64, u64)>,
    producers: BTreeMap<[u8; 16], Producer>,
}

#[derive(Debug, Default)]
struct Producer {
    floor: u64,
    /// It has the result of each sequence number from the floor on.
    results: BTreeMap<u64, PublishResult>,
}

impl SmallState {
    fn of(store: &Store) -> Self {
        let (mut state, mut checkpoint) = (Self::default(), Checkpoint::default());
        while let Some(record) = checkpoint.next_record(store) {
            match record {
                Record::Catalog(_) | Record::Stream(..) => {}
                Record::Missed(id, count) => _ = state.missed.insert(id, count),
                Record::Keys(keys) | Record::StreamKeys(keys) => {
                    state.keys.extend(keys.iter().map(|it| (it.key.0, it.at.0, it.outcome)))
                }
                Record::Outcomes { producer, floor, runs } => {
                    let results =
                        runs.iter().flat_map(|run| (run.first.max(floor)..=run.last).map(|it| (it, run.result)));
                    state.producers.insert(producer.0, Producer { floor, results: results.collect() });
                }
                other => state.singles.push(other),
            }
        }
        state
    }
}

/// A refusal is logged only ahead of its producer's next stored message, so the log may lack the latest refusals.
fn compare_producers(live: &SmallState, replayed: &SmallState) {
    let unknown = Producer::default();
    for id in live.producers.keys().chain(replayed.producers.keys()) {
        let [live, logged] = [live, replayed].map(|state| state.producers.get(id).unwrap_or(&unknown));
        let is_unlogged =
            |(number, result): &(&u64, &PublishResult)| result.is_err() && !logged.results.contains_key(number);
        assert_same("producers", live.results.iter().filter(|it| !is_unlogged(it)), logged.results.range(live.floor..));
        let may_lag = logged.floor < live.floor && live.results.values().any(Result::is_err);
        assert!(live.floor == logged.floor || may_lag, "the replay differs in a floor: {live:?}, {logged:?}");
    }
}
