//! `/api/overview` and `/api/history`

use axum::extract::State;
use axum::routing::get;
use axum::{Json, Router};
use serde_json::{Value, json};

use super::alarms::Evidence;
use super::auth::Monitor;
use super::error::ApiError;
use super::{Office, backlogs, connections};

/// How many of the slowest connections and the largest backlogs are named.
const NAMED: usize = 5;

pub fn routes() -> Router<Office> {
    Router::new().route("/api/overview", get(overview)).route("/api/history", get(history))
}

async fn overview(_: Monitor, State(office): State<Office>) -> Result<Json<Value>, ApiError> {
    let (now, slow, backlogs) =
        (office.sample().await?, connections::slow(&office).await?, backlogs::largest(&office).await?);
    let (memory_budget, has_administrator) = office.look(|it| (it.limits().memory, it.has_administrator())).await?;
    // Between 10 and 15 s ago, once the broker has run that long.
    let before = office.history.borrow().iter().rev().take(3).next_back().cloned();
    let before = before.as_deref().unwrap_or(&now);
    let evidence = Evidence {
        now: &now,
        before,
        slow: &slow,
        backlogs: &backlogs,
        memory_budget,
        has_administrator,
        started_at: office.started_at,
    };
    Ok(Json(json!({
        "version": env!("CARGO_PKG_VERSION"),
        "started_at": office.timestamp(office.started_at),
        "alarms": evidence.alarms(),
        "slowest": Vec::from_iter(slow.iter().take(NAMED).map(|row| connections::view(&office, row, now.at))),
        "largest": Vec::from_iter(backlogs.iter().take(NAMED).map(|row| backlogs::view(&office, row))),
        "limits": { "memory_bytes": memory_budget, "connections": now.shards[0].connection_limit },
        "now": now.view(&office),
    })))
}

async fn history(_: Monitor, State(office): State<Office>) -> Json<Value> {
    Json(json!({ "items": Vec::from_iter(office.history.borrow().iter().map(|sample| sample.view(&office))) }))
}
