//! Gives the status of a cluster, and keeps requests from a node that does not serve.

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::CONNECTION;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use serde_json::json;
use tokio::sync::watch;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::auth::Monitor;
use super::error::ApiError;
use super::listener::Peer;
use super::{Office, Settings, guard, health};
use crate::broker::{Broker, Node};
use crate::peering::Status;

/// A standby answers these routes of the API too, as it does the console's files, the metrics and the probes.
const ON_ANY_NODE: [&str; 3] = ["/api/cluster", "/api/session", "/api/openapi.json"];

pub fn routes() -> OpenApiRouter<Office> {
    OpenApiRouter::default().routes(routes!(status))
}

/// Ask every node of the cluster how it is doing. Any node answers this, and a single node with 404.
#[utoipa::path(
    get, path = "/api/cluster", operation_id = "getCluster", tag = "overview",
    security(("basic" = ["monitor"]), ("session" = ["monitor"])),
    responses((status = 200, description = "The nodes, and the copies of each log.", body = Status)),
)]
async fn status(_: Monitor, State(office): State<Office>) -> Result<Json<Status>, ApiError> {
    let alone = || {
        ApiError::new(
            StatusCode::NOT_FOUND,
            "this broker is a single node; docs/cluster.md says how to found a cluster",
        )
    };
    Ok(Json(office.peering.as_ref().ok_or_else(alone)?.status(&office.controls).await?))
}

pub fn unavailable(why: impl std::fmt::Display) -> ApiError {
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, format_args!("unavailable: {why}"))
}

/// Refuses a request that needs the stored data, unless this node serves from its start to its end.
pub async fn only_while_serving(State(office): State<Office>, request: Request, next: Next) -> Response {
    let path = request.uri().path();
    if !path.starts_with("/api/") || ON_ANY_NODE.contains(&path) {
        return next.run(request).await;
    }
    match office.controls.while_serving(next.run(request)).await {
        Ok(response) => response,
        Err(stopped) => office.look(why_not).await.ok().flatten().map_or(stopped.into(), unavailable).into_response(),
    }
}

fn why_not(broker: &Broker) -> Option<String> {
    let cluster = broker.cluster.as_ref()?;
    match cluster.leader.filter(|&leader| leader != cluster.own).map(|leader| &cluster.nodes[leader]) {
        Some(node) => {
            let place = node.listener(Node::HTTP).map_or(format!("the node {}", node.address), String::from);
            Some(format!("this node is a standby; send the request to {place}, which serves"))
        }
        None => cluster.refusal().map(String::from),
    }
}

/// Makes the routes of a node that has no shards yet. It knows no users, so only its own machine is told the `reason`.
pub fn founding_router(reason: watch::Receiver<String>, settings: Settings) -> Router {
    Router::new().fallback(async move |request: Request| {
        let is_local = Peer::of(request.extensions()).address.ip().to_canonical().is_loopback();
        let response = match request.uri().path() {
            health::LIVENESS => Json(json!({ "status": "ok" })).into_response(),
            _ if is_local && guard::check(&settings, &request).is_ok() => {
                unavailable(&*reason.borrow()).into_response()
            }
            _ => unavailable("this node is starting, or waiting for its cluster; see its log").into_response(),
        };
        // The connection would otherwise keep these routes after the node has started.
        ([(CONNECTION, "close")], response)
    })
}
