//! Serves `/api/overview` and `/api/history`. It puts together what `sample`, `alarms`, `connections` and `backlogs`
//! find. It waits for no node or partition that is absent, and has an alarm for it instead.

use axum::Json;
use axum::extract::State;
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::alarms::{Alarm, AlarmInputs};
use super::auth::Monitor;
use super::backlogs::BacklogView;
use super::connections::ConnectionView;
use super::error::ApiError;
use super::query::Target;
use super::sample::SampleView;
use super::streams::survey;
use super::{Office, backlogs, connections};

/// How many of the slowest connections and the largest backlogs are named.
const NAMED: usize = 5;

#[derive(Serialize, ToSchema)]
struct Overview {
    version: &'static str,
    started_at: u64,
    /// The alarms, the worst first.
    alarms: Vec<Alarm>,
    /// The slowest of the connections that are behind.
    #[schema(max_items = 5)]
    slowest: Vec<ConnectionView>,
    /// The largest of the backlogs that are not empty, apart from the scheduled messages.
    #[schema(max_items = 5)]
    largest: Vec<BacklogView>,
    limits: Limits,
    now: SampleView,
}

/// In a cluster, these are the sums over the nodes that have answered.
#[derive(Serialize, ToSchema)]
struct Limits {
    memory_bytes: usize,
    connections: usize,
}

#[derive(Serialize, ToSchema)]
struct History {
    items: Vec<SampleView>,
}

pub fn routes() -> OpenApiRouter<Office> {
    OpenApiRouter::default().routes(routes!(overview)).routes(routes!(history))
}

/// Get the alarms, the limits and the current figures.
#[utoipa::path(
    get, path = "/api/overview", operation_id = "getOverview", tag = "overview",
    security(("basic" = ["monitor"]), ("session" = ["monitor"])),
    responses((status = 200, description = "The state of the broker.", body = Overview)),
)]
async fn overview(_: Monitor, State(office): State<Office>) -> Result<Json<Overview>, ApiError> {
    let now = office.sample().await?;
    let homes = Vec::from_iter(now.nodes.iter().flat_map(|it| office.homes_of(it.node)).map(Target::optional));
    let (slow, backlogs) =
        (connections::slow(&office, &homes).await?, backlogs::largest(&office, &now.owners()).await?);
    let (partitions, has_administrator, wall) =
        office.look(|it| (it.placement().shards(), it.catalog().users().has_administrator(), it.wall())).await?;
    let (streams, present) = (survey::of_partitions(&office, now.partitions()).await?, now.partitions());
    let absent_nodes = office.nodes().into_iter().filter(|&node| now.nodes.iter().all(|it| it.node != node));
    // The third-newest sample is between 10 and 15 s old, once the broker has run that long.
    let before = office.history.borrow().iter().rev().take(3).next_back().cloned();
    let before = before.as_deref().unwrap_or(&now);
    let inputs = AlarmInputs {
        now: &now,
        before,
        slow: &slow,
        backlogs: &backlogs,
        streams: &streams,
        wall,
        has_administrator,
        absent_nodes: &Vec::from_iter(absent_nodes.filter_map(|node| office.name_of(Some(node)))),
        absent_partitions: &Vec::from_iter(partitions.filter(|&it| !present.contains(it))),
    };
    Ok(Json(Overview {
        version: env!("CARGO_PKG_VERSION"),
        started_at: office.timestamp(office.controls.started_at()),
        alarms: inputs.alarms(),
        slowest: Vec::from_iter(slow.iter().take(NAMED).map(|row| connections::view(&office, row, now.at))),
        largest: Vec::from_iter(backlogs.iter().take(NAMED).map(|row| backlogs::view(&office, row))),
        limits: Limits {
            memory_bytes: now.sum_of_nodes(|it| it.memory_budget),
            connections: now.sum_of_nodes(|it| it.connection_limit()),
        },
        now: now.view(&office),
    }))
}

/// Get a sample for every 5 s of the last 15 minutes, the oldest first.
#[utoipa::path(
    get, path = "/api/history", operation_id = "getHistory", tag = "overview",
    security(("basic" = ["monitor"]), ("session" = ["monitor"])),
    responses((status = 200, description = "The samples.", body = History)),
)]
async fn history(_: Monitor, State(office): State<Office>) -> Json<History> {
    Json(History { items: Vec::from_iter(office.history.borrow().iter().map(|sample| sample.view(&office))) })
}
