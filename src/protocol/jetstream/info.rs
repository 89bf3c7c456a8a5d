//! Writes what the API says of a stream or a consumer, in nats-server's JSON.

use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::address::escape::nats_text;
use crate::broker::Broker;
use crate::catalog::stream::{
    ConsumerState, OriginState, Position, PriorityPolicy, SERVER_METADATA, Source, Stream, StreamState,
};
use crate::time::Timestamp;
use crate::wire::nats::COMPATIBLE_VERSION;

/// The level of JetStream's API that [`COMPATIBLE_VERSION`] has. Clients compare it to decide which features to use.
pub const API_LEVEL: u32 = 5;
/// This is how Go writes a time that is not set.
const NO_TIME: &str = "0001-01-01T00:00:00Z";

pub fn time_or_none(time: Option<Timestamp>) -> String {
    time.map_or(NO_TIME.into(), String::from)
}

/// Adds the fields that nats-server leaves out when they are zero, false or empty.
fn add_unless_empty<const N: usize>(object: &mut Value, fields: [(&str, Value); N]) {
    let empty = [Value::Null, json!(0), json!(false), json!(""), json!([]), json!({})];
    fields.into_iter().filter(|(_, value)| !empty.contains(value)).for_each(|(name, value)| object[name] = value);
}

fn with_server_metadata(config: &impl Serialize) -> Value {
    let (mut config, values) = (json!(config), [&API_LEVEL.to_string(), COMPATIBLE_VERSION, "0"]);
    SERVER_METADATA.into_iter().zip(values).for_each(|(key, value)| config["metadata"][key] = value.into());
    config.as_object_mut().and_then(|keys| keys.remove("takes_requests"));
    config
}

/// Describes the copies of the log that has a stream, if there are several.
fn cluster(stream: &Stream, broker: &Broker) -> Value {
    let Some(cluster) = &broker.cluster else { return Value::Null };
    let partition = stream.owner(broker.placement());
    let leader = cluster.places.get(&partition).copied();
    let others = cluster.copies.get(&partition).into_iter().flatten().filter(|(node, _)| Some(*node) != leader);
    let replicas = others.filter_map(|(node, copy)| Some((cluster.address_of(*node)?, copy))).map(|(name, copy)| {
        let silence = copy.silent_since.map_or(0, |since| broker.now().0.saturating_sub(since.0) * 1_000_000);
        let mut replica = json!({ "name": name, "current": copy.is_in_step, "active": silence });
        add_unless_empty(&mut replica, [("offline", json!(copy.silent_since.is_some()))]);
        replica
    });
    let mut info = json!({ "name": cluster.name, "replicas": Value::from_iter(replicas) });
    add_unless_empty(&mut info, [("leader", json!(leader.and_then(|node| cluster.address_of(node))))]);
    info
}

pub fn stream(stream: &Stream, state: &StreamState, broker: &Broker) -> Value {
    let now = broker.wall();
    let mut counts = json!({
        "messages": state.messages,
        "bytes": state.bytes,
        "first_seq": state.first_sequence,
        "first_ts": time_or_none(state.first_time),
        "last_seq": state.last_sequence,
        "last_ts": time_or_none(state.last_time),
        "consumer_count": state.consumer_count,
    });
    let subjects =
        Map::from_iter(state.subjects.iter().map(|(subject, count)| (nats_text(subject).into(), json!(count))));
    let optional = [
        ("num_subjects", json!(state.subject_count)),
        ("subjects", subjects.into()),
        ("num_deleted", json!(state.deleted_count)),
        ("deleted", json!(state.deleted)),
    ];
    add_unless_empty(&mut counts, optional);
    let config = with_server_metadata(&stream.config);
    let mut info = json!({ "config": config, "created": stream.created, "state": counts, "ts": now });
    let mut origins = stream.config.origins().zip(&state.origins).map(|(source, state)| origin(source, state, now));
    let mirror = stream.config.mirror.as_ref().and_then(|_| origins.next());
    add_unless_empty(
        &mut info,
        [("mirror", json!(mirror)), ("sources", origins.collect()), ("cluster", cluster(stream, broker))],
    );
    info
}

fn origin(source: &Source, state: &OriginState, now: Timestamp) -> Value {
    let silence = state.heard_at.map_or(-1, |at| now.since(at).as_nanos() as i64);
    let mut info = json!({ "name": source.name, "lag": state.lag, "active": silence });
    let filters =
        [("filter_subject", json!(source.filter_subject)), ("subject_transforms", json!(source.subject_transforms))];
    add_unless_empty(&mut info, filters);
    info
}

/// Gives the nanoseconds that are left of a consumer's pause, which are 0 if it is not paused.
pub fn pause_left(state: &ConsumerState, now: Timestamp) -> u64 {
    state.consumer.config.pause_until.map_or(0, |until| until.since(now).as_nanos() as u64)
}

pub fn consumer(stream: &Stream, state: &ConsumerState, broker: &Broker) -> Value {
    let now = broker.wall();
    let (config, pause) = (&state.consumer.config, pause_left(state, now));
    let mut info = json!({
        "stream_name": stream.config.name,
        "name": config.name,
        "created": state.consumer.created,
        "config": with_server_metadata(config),
        "delivered": position(state.delivered),
        "ack_floor": position(state.ack_floor),
        "num_ack_pending": state.unacked,
        "num_redelivered": state.redelivered,
        "num_waiting": state.waiting_pulls,
        "num_pending": state.pending,
        "ts": now,
    });
    // Go's clients write a time that is not set as the year 1, and expect it back.
    if config.opt_start_time == Some(Timestamp(0)) {
        info["config"]["opt_start_time"] = NO_TIME.into();
    }
    let groups = config.priority_groups.iter().filter(|_| config.priority_policy != PriorityPolicy::None).map(|name| {
        let (mut group, (id, since)) = (json!({ "group": name }), state.pinned.clone().unzip());
        add_unless_empty(&mut group, [("pinned_client_id", json!(id)), ("pinned_ts", json!(since))]);
        group
    });
    let optional = [
        ("push_bound", json!(state.is_bound)),
        ("paused", json!(pause > 0)),
        ("pause_remaining", json!(pause)),
        ("priority_groups", groups.collect()),
        ("corecast_trimmed", json!(state.trimmed_unacked)),
        ("cluster", cluster(stream, broker)),
    ];
    add_unless_empty(&mut info, optional);
    info
}

fn position(Position { consumer_sequence, stream_sequence, active_at }: Position) -> Value {
    let mut position = json!({ "consumer_seq": consumer_sequence, "stream_seq": stream_sequence });
    add_unless_empty(&mut position, [("last_active", json!(active_at))]);
    position
}
