//! The `status` command, which turns two samples of the broker's overview into rates and prints them. The broker
//! decides the alarms.

use std::mem;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use hyper::Method;
use serde_json::{Value, json};

use super::api::Api;
use super::screen::{self, bytes, cell, number, rate, span, table};
use super::{backlogs, connections};

/// The time between the two samples.
const PAUSE: Duration = Duration::from_secs(1);
const TRIES: usize = 5;

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    api: Api,
}

pub fn run(Args { json, api }: Args) -> Result<()> {
    let look = || api.ask::<Value>(Method::GET, "/api/overview", Vec::new());
    let mut overview = look()?;
    let mut tries = 0..TRIES;
    // The counters of a cluster are sums over the nodes that answer, so they jump when one comes, goes or restarts.
    let before = loop {
        ensure!(tries.next().is_some(), "nodes keep coming and going; try again, or run `corecast cluster status`");
        sleep(PAUSE);
        let before = mem::replace(&mut overview, look()?);
        ensure!(overview["started_at"] == before["started_at"], "the broker has restarted just now; try again");
        if overview["now"]["nodes"] == before["now"]["nodes"] {
            break before;
        }
    };
    overview["rates"] = rates(&before["now"], &overview["now"]);
    screen::print(if json { vec![screen::json(&overview)] } else { report(&overview) })
}

fn rates(before: &Value, now: &Value) -> Value {
    let rise = |pointer: &str| {
        let [before, now] = [before, now].map(|sample| sample.pointer(pointer).map_or(0.0, number));
        (now - before).max(0.0)
    };
    let seconds = rise("/at").max(1.0) / 1000.0;
    let per_second = |pointer: String| (rise(&pointer) / seconds * 1000.0).round() / 1000.0;
    let mut rates = json!({});
    for key in ["messages_in", "bytes_in", "messages_out", "bytes_out", "syncs"] {
        rates[key] = per_second(format!("/{key}")).into();
    }
    for key in ["dropped", "dead", "refused"] {
        for (reason, _) in now[key].as_object().into_iter().flatten() {
            rates[key][reason] = per_second(format!("/{key}/{reason}")).into();
        }
    }
    let shards = 0..items(&now["shards"]).len();
    rates["shard_loads"] = shards.map(|shard| per_second(format!("/shards/{shard}/cpu_seconds"))).collect();
    rates["mean_sync_seconds"] = json!((rise("/syncs") > 0.0).then(|| rise("/sync_seconds") / rise("/syncs")));
    rates
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn report(overview: &Value) -> Vec<String> {
    let mut lines = Vec::new();
    for alarm in items(&overview["alarms"]) {
        lines.push(format!("{:10}{}", cell(&alarm["level"]).to_uppercase(), cell(&alarm["text"])));
        lines.push(format!("{:10}{}", "", cell(&alarm["remedy"])));
    }
    if lines.is_empty() {
        lines.push("No alarms.".into());
    }
    lines.push(String::new());
    lines.extend(figures(overview).map(|(name, text)| format!("{name:13}{text}")));
    for (title, columns, key) in
        [("Slowest connections", connections::COLUMNS, "slowest"), ("Largest backlogs", backlogs::COLUMNS, "largest")]
    {
        if let list @ [_, ..] = items(&overview[key]) {
            lines.extend([String::new(), title.into()].into_iter().chain(table(columns, list)));
        }
    }
    lines
}

fn figures(overview: &Value) -> [(&'static str, String); 12] {
    let [now, limits, rates] = ["now", "limits", "rates"].map(|key| &overview[key]);
    let uptime = span((number(&now["at"]) - number(&overview["started_at"])) / 1000.0);
    let flow = |messages: &str, size: &str| format!("{} messages/s, {}/s", rate(&rates[messages]), bytes(&rates[size]));
    let losses = |key: &str| {
        let seen = now[key].as_object().into_iter().flatten().filter(|(_, count)| number(count) > 0.0);
        let parts = seen.map(|(reason, count)| format!("{reason} {}/s ({count} in all)", rate(&rates[key][reason])));
        parts.reduce(|all, part| all + ", " + &part).unwrap_or_else(|| "none".into())
    };
    let [connections, congested, subscriptions, backlogs, waiting, unacknowledged] =
        ["connections", "congested_connections", "subscriptions", "backlogs", "waiting", "unacknowledged"]
            .map(|key| cell(&now[key]));
    let [waiting_bytes, memory, resident, disk, free] =
        ["waiting_bytes", "memory_bytes", "resident_bytes", "disk_bytes", "disk_free_bytes"]
            .map(|key| bytes(&now[key]));
    let (room, budget) = (cell(&limits["connections"]), bytes(&limits["memory_bytes"]));
    let syncs = rates["mean_sync_seconds"]
        .as_f64()
        .map_or("no syncs".into(), |mean| format!("{} syncs/s of {:.2} ms each", rate(&rates["syncs"]), mean * 1000.0));
    [
        ("broker", format!("corecast {}, up {uptime}", cell(&overview["version"]))),
        ("in", flow("messages_in", "bytes_in")),
        ("out", flow("messages_out", "bytes_out")),
        ("dropped", losses("dropped")),
        ("dead", losses("dead")),
        ("refused", losses("refused")),
        ("connections", format!("{connections} of {room}, {congested} congested, {subscriptions} subscription(s)")),
        ("backlogs", format!("{backlogs}, with {waiting} waiting ({waiting_bytes}), {unacknowledged} unacknowledged")),
        ("scheduled", format!("{} message(s)", cell(&now["scheduled"]))),
        ("memory", format!("{memory} of the budget's {budget}, {resident} resident")),
        ("disk", format!("{disk} used, {free} free, {syncs}")),
        ("shard load", loads(items(&now["shards"]), items(&rates["shard_loads"]))),
    ]
}

/// Lists the shards' loads. In a cluster, each node's come after its name.
fn loads(shards: &[Value], loads: &[Value]) -> String {
    let all = Vec::from_iter(shards.iter().map(|shard| &shard["node"]).zip(loads));
    let nodes = all.chunk_by(|a, b| a.0 == b.0).map(|shards| {
        let name = Some(shards[0].0).filter(|node| !node.is_null()).map(cell);
        let loads = shards.iter().map(|(_, load)| format!("{:.0}%", number(load) * 100.0));
        Vec::from_iter(name.into_iter().chain(loads)).join(" ")
    });
    Vec::from_iter(nodes).join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_loads_of_a_cluster_are_grouped_by_node() {
        let (shards, figures) =
            (["a:1", "a:1", "b:1"].map(|node| json!({ "node": node })), [0.5, 0.25, 1.0].map(Value::from));
        assert_eq!(loads(&shards, &figures), "a:1 50% 25%, b:1 100%");
        assert_eq!(loads(&[json!({}), json!({})], &figures[..2]), "50% 25%");
    }

    #[test]
    fn a_rate_is_the_rise_between_two_samples_over_the_time_between_them() {
        let sample = |at: u64, count: u64, seconds: f64| {
            json!({
                "at": at, "messages_in": count, "dropped": { "shed": 2 * count }, "syncs": count,
                "sync_seconds": seconds, "shards": [{ "cpu_seconds": seconds }],
            })
        };
        let found = rates(&sample(1000, 100, 1.0), &sample(3000, 104, 2.0));
        let figures = ["messages_in", "dropped", "shard_loads", "mean_sync_seconds"].map(|key| &found[key]);
        assert_eq!(json!(figures), json!([2.0, { "shed": 4.0 }, [0.5], 0.25]));
        assert_eq!(rates(&sample(1000, 1, 1.0), &sample(1000, 1, 1.0))["mean_sync_seconds"], Value::Null);
    }
}
