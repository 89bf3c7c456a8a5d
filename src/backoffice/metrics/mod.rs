//! Chooses the series that `/metrics` gives Prometheus, and leaves their encoding to `scrape`. However many
//! connections, subjects and backlogs there are, the series stay few.
//!
//! A cluster's node gives only its own homes and the owners that it has now, so a sum over the nodes is the cluster's.
//! Only the counts of durables and AMQP queues come from the catalog, and so are the whole cluster's on every node.

mod cluster;
mod process;
mod scrape;
mod streams;

use std::time::Duration;

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use scrape::{Labels, Scrape};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::auth::Monitor;
use super::error::ApiError;
use super::node_sample::{MemoryShare, NodeSample};
use super::sample::Sample;
use super::streams::survey;
use super::{Office, backlogs, run_blocking};
use crate::broker::Summary;
use crate::context::Counter;
use crate::partition::{BacklogRow, Title};
use crate::shard::{ShardStats, Syncs};
use crate::time::Time;

/// How many backlogs have series of their own.
const NAMED: usize = 20;
const FORMAT: &str = "text/plain; version=0.0.4; charset=utf-8";

pub fn routes() -> OpenApiRouter<Office> {
    OpenApiRouter::default().routes(routes!(metrics))
}

/// Get the metrics for Prometheus.
#[utoipa::path(
    get, path = "/metrics", operation_id = "getMetrics", tag = "overview",
    security(("basic" = ["monitor"]), ("session" = ["monitor"])),
    responses((status = 200, description = "The metrics in Prometheus's text format.", body = String)),
)]
async fn metrics(_: Monitor, State(office): State<Office>) -> Result<impl IntoResponse, ApiError> {
    let own = NodeSample::take(&office).await?;
    let (sample, started_at) = (Sample::new(office.now(), vec![own]), office.controls.started_at());
    let largest = backlogs::largest(&office, &sample.owners()).await?;
    let (all_streams, cluster) =
        (survey::of_partitions(&office, sample.partitions()).await?, cluster::read(&office).await?);
    let text = run_blocking(move || {
        let mut scrape = Scrape::default();
        let version = vec![("version", env!("CARGO_PKG_VERSION").into())];
        scrape.several("corecast_build_info", "Always 1; the label has the version.", [(version, 1.0)]);
        add_counters(&mut scrape, &sample);
        add_levels(&mut scrape, &sample);
        add_shards(&mut scrape, &sample.nodes[0]);
        add_memory(&mut scrape, &sample.nodes[0]);
        add_disk(&mut scrape, &sample);
        add_backlogs(&mut scrape, &sample, &largest);
        streams::add(&mut scrape, all_streams);
        cluster.iter().for_each(|figures| cluster::add(&mut scrape, figures));
        process::add(&mut scrape, Time(office.timestamp(started_at)), sample.nodes[0].resident_bytes);
        scrape.encode()
    });
    Ok(([(CONTENT_TYPE, FORMAT)], text.await?))
}

fn add_counters(scrape: &mut Scrape, sample: &Sample) {
    use Counter::*;
    for (name, help, counter) in [
        ("corecast_received_messages_total", "Publishes that clients were allowed to make.", MessagesIn),
        ("corecast_received_bytes_total", "Payload bytes of those publishes.", BytesIn),
        ("corecast_delivered_messages_total", "Deliveries to clients, repeated ones too.", MessagesOut),
        ("corecast_delivered_bytes_total", "Payload bytes of those deliveries.", BytesOut),
        ("corecast_opened_connections_total", "Connections that clients have opened.", ConnectionsOpened),
        ("corecast_evicted_connections_total", "Connections that the broker has closed.", ConnectionsEvicted),
        ("corecast_failed_logins_total", "Logins that were refused, other than over HTTP.", LoginsFailed),
    ] {
        scrape.one(name, help, sample.counts[counter] as f64);
    }
    for (name, help, reasons) in [
        (
            "corecast_dropped_messages_total",
            "Messages that left an outbox unsent, found a durable full, had no queue, or were lost.",
            &Counter::DROPPED[..],
        ),
        ("corecast_dead_messages_total", "Messages that left a backlog undelivered.", &Counter::DEAD),
        ("corecast_refused_messages_total", "Publishes that were refused.", &Counter::REFUSED),
    ] {
        let series =
            reasons.iter().map(|&(reason, counter)| (vec![("reason", reason.into())], sample.counts[counter] as f64));
        scrape.several(name, help, series);
    }
}

fn add_levels(scrape: &mut Scrape, sample: &Sample) {
    let mut sum = |name, help, figure: fn(&Summary) -> f64| scrape.one(name, help, sample.sum(figure));
    sum("corecast_connections", "Open connections.", |it| it.connections as f64);
    sum("corecast_congested_connections", "Connections with messages in their outboxes.", |it| it.congested as f64);
    sum("corecast_subscriptions", "Subscriptions and AMQP consumers.", |it| it.subscriptions as f64);
    sum("corecast_last_values", "Addresses that have a last value.", |it| it.last_values as f64);
    sum("corecast_waiting_messages", "Messages that wait in all backlogs.", |it| it.waiting as f64);
    sum("corecast_waiting_bytes", "Bytes of those messages.", |it| it.waiting_bytes as f64);
    sum("corecast_scheduled_messages", "Messages that are to be routed later.", |it| it.scheduled as f64);
    sum("corecast_unacknowledged_messages", "Messages that consumers hold.", |it| it.unacknowledged as f64);
    let limit = sample.nodes[0].connection_limit();
    scrape.one("corecast_max_connections", "The most connections that the broker takes.", limit as f64);
}

fn add_shards(scrape: &mut Scrape, node: &NodeSample) {
    let mut each = |name, help, figure: &dyn Fn(&ShardStats) -> f64| {
        let series = node.shards.iter().enumerate().map(|(shard, it)| (vec![("shard", shard.to_string())], figure(it)));
        scrape.several(name, help, series);
    };
    each("corecast_shard_cpu_seconds_total", "CPU time of a shard's thread.", &|it| it.cpu.as_secs_f64());
    each("corecast_shard_routed_messages_total", "Messages that came to a shard as their owner.", &|it| {
        it.summary.counts[Counter::Routed] as f64
    });
    each("corecast_shard_connections", "Connections that a shard serves.", &|it| it.summary.connections as f64);
}

/// A cluster's owners have series of their own, since a sum would hide that one broker on a shard is at its share.
fn add_memory(scrape: &mut Scrape, node: &NodeSample) {
    let labels = |share: &MemoryShare| -> Labels {
        let partition = share.partition.map(|partition| ("partition", partition.to_string()));
        [("shard", share.shard.to_string())].into_iter().chain(partition).collect()
    };
    let mut each = |name, help, figure: fn(&MemoryShare) -> usize| {
        scrape.several(name, help, node.memory_shares.iter().map(|it| (labels(it), figure(it) as f64)));
    };
    each("corecast_shard_memory_bytes", "What counts against a shard's share of the memory budget.", |it| {
        it.used_bytes
    });
    each("corecast_shard_max_memory_bytes", "A shard's share of the memory budget.", |it| it.max_bytes);
}

fn add_disk(scrape: &mut Scrape, sample: &Sample) {
    let any = |holds: fn(&Summary) -> bool| f64::from(sample.shards().any(|it| holds(&it.summary)));
    scrape.one("corecast_disk_used_bytes", "Size of the logs' files.", sample.sum(|it| it.disk_bytes) as f64);
    scrape.one(
        "corecast_disk_free_bytes",
        "Free space beside the data directory.",
        sample.nodes[0].disk_free_bytes as f64,
    );
    scrape.one("corecast_disk_full", "1 while persistent messages are refused for space.", any(|it| it.is_disk_full));
    scrape.one("corecast_disk_behind", "1 while publishers wait for the disk.", any(|it| it.is_disk_behind));

    let syncs = || sample.shards().map(|it| &it.syncs);
    let counts = Vec::from_iter((0..=Syncs::BOUNDS.len()).map(|place| syncs().map(|it| it.counts[place]).sum()));
    let sum = syncs().map(|it| it.total).sum::<Duration>().as_secs_f64();
    scrape.histogram("corecast_sync_duration_seconds", "Time of a synced write.", &Syncs::BOUNDS, &counts, sum);
}

/// Adds the series about backlogs. `largest` has all that are not empty, the largest first.
fn add_backlogs(scrape: &mut Scrape, sample: &Sample, largest: &[BacklogRow]) {
    let kinds = [
        ("queue", sample.sum(|it| it.subject_queues)),
        ("durable", sample.of_catalog(|it| it.durables)),
        ("amqp", sample.of_catalog(|it| it.named_queues)),
    ];
    let kinds = kinds.map(|(kind, count)| (vec![("kind", kind.into())], count as f64));
    scrape.several("corecast_backlogs", "Subjects' queues, durable subscriptions and AMQP queues.", kinds);
    let age = |row: &BacklogRow| row.oldest_seconds(sample.at).unwrap_or(0.0);
    let oldest = largest.iter().map(age).fold(0.0, f64::max);
    scrape.one("corecast_oldest_message_age_seconds", "How long the oldest message of any backlog has waited.", oldest);

    let mut named = Vec::<(Labels, &BacklogRow)>::new();
    for (labels, row) in largest.iter().take(NAMED).map(|row| (labels_of(&row.title), row)) {
        // A backlog that is deleted and made again while the shards are asked comes twice, but a series must be unique.
        if named.iter().all(|(known, _)| *known != labels) {
            named.push((labels, row));
        }
    }
    let mut each = |name, help, figure: &dyn Fn(&BacklogRow) -> f64| {
        let help = format!("{help}, in each of the {NAMED} largest backlogs.");
        scrape.several(name, &help, named.iter().map(|(labels, row)| (labels.clone(), figure(row))));
    };
    each("corecast_backlog_waiting_messages", "Messages that wait", &|it| it.waiting as f64);
    each("corecast_backlog_waiting_bytes", "Bytes that wait", &|it| it.waiting_bytes as f64);
    each("corecast_backlog_delayed_messages", "Waiting messages that back off", &|it| it.delayed as f64);
    each("corecast_backlog_behind_key_messages", "Waiting messages behind their key", &|it| it.behind_key as f64);
    each("corecast_backlog_unacknowledged_messages", "Messages that consumers hold", &|it| it.unacknowledged as f64);
    each("corecast_backlog_consumers", "Consumers", &|it| it.consumers as f64);
    each("corecast_backlog_oldest_message_age_seconds", "How long the oldest message has waited", &age);
}

fn labels_of(title: &Title) -> Labels {
    let (kind, owner) = match title {
        Title::Subject(_) => ("queue", None),
        Title::Durable(it) => ("durable", Some(("user", it.name.user.to_string()))),
        Title::Queue(it) => ("amqp", Some(("virtual_host", it.resource.host.to_string()))),
        Title::Scheduled => ("scheduled", None),
    };
    [("kind", kind.into()), ("name", title.name().into())].into_iter().chain(owner).collect()
}
