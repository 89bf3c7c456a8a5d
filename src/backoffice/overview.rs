//! Serves `/api/overview` and `/api/history`. It puts together what `sample`, `alarms`, `connections` and `backlogs`
//! find.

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
    /// The largest of the backlogs that are not empty.
    #[schema(max_items = 5)]
    largest: Vec<BacklogView>,
    limits: Limits,
    now: SampleView,
}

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
    let (now, slow, backlogs) =
        (office.sample().await?, connections::slow(&office).await?, backlogs::largest(&office).await?);
    let (memory_budget, has_administrator, wall) =
        office.look(|it| (it.limits().memory, it.catalog().users().has_administrator(), it.wall())).await?;
    let streams = survey::all(&office).await?;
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
        memory_budget,
        has_administrator,
        started_at: office.controls.started_at(),
        lagging_nodes: &office
            .look(|it| it.cluster.as_ref().map(|cluster| cluster.lagging_nodes()))
            .await?
            .unwrap_or_default(),
    };
    Ok(Json(Overview {
        version: env!("CARGO_PKG_VERSION"),
        started_at: office.timestamp(office.controls.started_at()),
        alarms: inputs.alarms(),
        slowest: Vec::from_iter(slow.iter().take(NAMED).map(|row| connections::view(&office, row, now.at))),
        largest: Vec::from_iter(backlogs.iter().take(NAMED).map(|row| backlogs::view(&office, row))),
        limits: Limits { memory_bytes: memory_budget, connections: now.shards[0].connection_limit },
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
