//! Gives the status of a cluster, changes its roster, and keeps requests from a node that does not serve.

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::CONNECTION;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use serde::Serialize;
use serde_json::json;
use tokio::sync::watch;
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::auth::{Administrator, Monitor};
use super::error::ApiError;
use super::listener::Peer;
use super::page::Segments;
use super::{Office, Settings, guard, health};
use crate::broker::Broker;
use crate::config::PeerAddress;
use crate::peering::{Change, ChangeError, Peering, Status};
use crate::shard::Stopped;

/// A node that does not serve answers these routes of the API too, as it does the console's files, the metrics and the
/// probes.
const ON_ANY_NODE: [&str; 3] = ["/api/cluster", "/api/session", "/api/openapi.json"];
/// A node that is asked to remove itself stops serving before it has answered.
const NODES: &str = "/api/cluster/nodes/";

/// How far the removal of a node has come.
#[derive(Serialize, ToSchema)]
struct Removal {
    is_removed: bool,
    /// How many partitions have yet to do without it.
    partitions_left: usize,
}

/// The version of the protocol that the nodes use.
#[derive(Serialize, ToSchema)]
struct Upgrade {
    from: u32,
    to: u32,
}

pub fn routes() -> OpenApiRouter<Office> {
    OpenApiRouter::default()
        .routes(routes!(status))
        .routes(routes!(remove))
        .routes(routes!(balance))
        .routes(routes!(upgrade))
}

/// Ask every node of the cluster how it is doing. Any node answers this, and a single node with 404.
#[utoipa::path(
    get, path = "/api/cluster", operation_id = "getCluster", tag = "overview",
    security(("basic" = ["monitor"]), ("session" = ["monitor"])),
    responses((status = 200, description = "The nodes, and the copies of each partition.", body = Status)),
)]
async fn status(_: Monitor, State(office): State<Office>) -> Result<Json<Status>, ApiError> {
    Ok(Json(peering(&office)?.status().await?))
}

/// Take the next step in removing a node, be it running or dead. Repeat the request until it is removed.
#[utoipa::path(
    delete, path = "/api/cluster/nodes/{address}", operation_id = "removeClusterNode", tag = "overview",
    params(("address" = String, Path, description = "The node's --cluster address.")),
    responses((status = 200, description = "The node is leaving, or is removed.", body = Removal)),
)]
async fn remove(
    State(office): State<Office>,
    by: Administrator,
    Segments(address): Segments<String>,
) -> Result<Json<Removal>, ApiError> {
    let address = address.parse::<PeerAddress>().map_err(ApiError::bad_request)?.to_string();
    let status = change(&office, by, Change::Remove(address.clone())).await?;
    let is_removed = peering(&office)?.roster().find(&address).is_none();
    Ok(Json(Removal { is_removed, partitions_left: status.groups_that_need(&address).count() }))
}

/// Have each partition's lead go to its wanted node, even if that loses what is kept only in memory.
#[utoipa::path(
    post, path = "/api/cluster/balance", operation_id = "balanceCluster", tag = "overview",
    responses((status = 202, description = "The leads are moving, which the cluster's status shows.")),
)]
async fn balance(State(office): State<Office>, by: Administrator) -> Result<StatusCode, ApiError> {
    change(&office, by, Change::Balance).await.map(|_| StatusCode::ACCEPTED)
}

/// Have the nodes use the latest version of their protocol that all support. An older release cannot join after that.
#[utoipa::path(
    post, path = "/api/cluster/upgrade", operation_id = "upgradeCluster", tag = "overview",
    responses((status = 200, description = "The versions before and after, which may be the same.", body = Upgrade)),
)]
async fn upgrade(State(office): State<Office>, by: Administrator) -> Result<Json<Upgrade>, ApiError> {
    let from = change(&office, by, Change::Upgrade).await?.protocol;
    Ok(Json(Upgrade { from, to: peering(&office)?.roster().protocol }))
}

fn peering(office: &Office) -> Result<&Peering, ApiError> {
    let why = "this broker is a single node; docs/cluster.md says how to found a cluster";
    office.peering.as_ref().ok_or_else(|| ApiError::new(StatusCode::NOT_FOUND, why))
}

/// Makes a change, and gives the status that it was decided on. It is logged even if its client goes away.
///
/// It needs no lock, since a roster is committed only on top of the one that it was made from.
async fn change(office: &Office, by: Administrator, change: Change) -> Result<Status, ApiError> {
    let peering = peering(office)?.clone();
    let task = tokio::spawn(async move {
        let (status, done) = peering.change(&change).await?;
        done.iter().for_each(|action| by.audit(action));
        Ok::<_, ChangeError>(status)
    });
    task.await.map_err(|_| Stopped)?.map_err(|error| match error {
        ChangeError::Unavailable => unavailable(error),
        ChangeError::UnknownNode(_) => ApiError::new(StatusCode::NOT_FOUND, error),
        ChangeError::Catalog(error) => error.into(),
        _ => ApiError::new(StatusCode::CONFLICT, error),
    })
}

pub fn unavailable(why: impl std::fmt::Display) -> ApiError {
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, format_args!("unavailable: {why}"))
}

/// Refuses a request that needs the stored data, unless this node serves from its start to its end.
pub async fn only_while_serving(State(office): State<Office>, request: Request, next: Next) -> Response {
    let path = request.uri().path();
    if !path.starts_with("/api/") || ON_ANY_NODE.contains(&path) || path.starts_with(NODES) {
        return next.run(request).await;
    }
    match office.controls.while_serving(next.run(request)).await {
        Ok(response) => response,
        Err(stopped) => {
            unavailable(office.look(why_not).await.ok().flatten().unwrap_or(stopped.to_string())).into_response()
        }
    }
}

fn why_not(broker: &Broker) -> Option<String> {
    broker.cluster.as_ref()?.refusal().map(String::from)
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
