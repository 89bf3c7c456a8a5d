//! Lists, shows and closes connections, at `/api/connections` and `/api/closed-connections`. The shards keep the
//! figures; this module filters, sorts and formats them.

use std::cmp::Reverse;
use std::net::SocketAddr;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Office;
use super::auth::{Administrator, Monitor};
use super::error::ApiError;
use super::page::{Listing, Page, Params, Segments};
use super::queries::{FindConnection, Kick, ListConnections, ListDepartures};
use super::query::Target;
use super::shards::{rounded, seconds_since};
use crate::address::quote;
use crate::connections::ConnectionState;
use crate::message::ConnectionId;
use crate::protocol::Protocol;
use crate::session::{ConnectionRow, Departure, Origin};
use crate::time::Time;
use crate::transport::Carrier;

pub fn routes() -> OpenApiRouter<Office> {
    OpenApiRouter::default().routes(routes!(list)).routes(routes!(show, kick)).routes(routes!(list_closed))
}

#[derive(Clone, Copy, Default, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[schema(default = "slowest")]
pub enum Sort {
    #[default]
    Slowest,
    Id,
    Name,
    Publishing,
    Missed,
    Unacknowledged,
    Subscriptions,
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(default)]
#[into_params(parameter_in = Query)]
struct Query {
    #[param(inline)]
    sort: Sort,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct ClosedQuery {
    /// Keeps only the connections that this side closed.
    #[param(inline)]
    by: Option<Closer>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum Closer {
    Broker,
    Client,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = Protocol)]
enum ProtocolName {
    Native,
    Nats,
    Amqp,
}

impl From<Protocol> for ProtocolName {
    fn from(protocol: Protocol) -> Self {
        match protocol {
            Protocol::Native => Self::Native,
            Protocol::Nats => Self::Nats,
            Protocol::Amqp => Self::Amqp,
        }
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = Transport)]
enum TransportName {
    Tcp,
    Tls,
    Ws,
    Wss,
    Udp,
}

impl From<Carrier> for TransportName {
    fn from(carrier: Carrier) -> Self {
        match carrier {
            Carrier::Tcp => Self::Tcp,
            Carrier::Tls => Self::Tls,
            Carrier::Ws => Self::Ws,
            Carrier::Wss => Self::Wss,
            Carrier::Udp => Self::Udp,
        }
    }
}

/// An open connection.
#[derive(Serialize, ToSchema)]
#[schema(as = Connection)]
pub struct ConnectionView {
    id: String,
    /// The name that the client gave itself, if any.
    #[schema(required)]
    name: Option<Arc<str>>,
    user: Arc<str>,
    #[schema(value_type = String)]
    address: SocketAddr,
    protocol: ProtocolName,
    transport: TransportName,
    /// The node of a cluster that it is connected to.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    node: Option<String>,
    shard: usize,
    connected_at: u64,
    subscriptions: usize,
    outbox_bytes: usize,
    outbox_age_seconds: f64,
    /// The messages that were shed, discarded or expired in its outbox.
    missed: u64,
    /// The messages in its outbox that later ones replaced, which is no loss.
    replaced: u64,
    unacknowledged: usize,
    messages_in: u64,
    messages_out: u64,
    publish_rate: f64,
    /// Whether the broker has stopped reading from it for now.
    blocked: bool,
}

/// A connection that was closed lately.
#[derive(Serialize, ToSchema)]
struct ClosedConnection {
    id: String,
    /// The name that the client gave itself, if any.
    #[schema(required)]
    name: Option<Arc<str>>,
    /// The user that it logged in as, or null if it never did.
    #[schema(required)]
    user: Option<Arc<str>>,
    #[schema(value_type = String)]
    address: SocketAddr,
    protocol: ProtocolName,
    /// The node of a cluster that it was connected to.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    node: Option<String>,
    closed_at: u64,
    by: Closer,
    reason: String,
    text: String,
    missed: u64,
}

pub type Row = (Target, ConnectionRow);

pub fn view(office: &Office, (home, row): &Row, now: Time) -> ConnectionView {
    let ConnectionRow { state, name, origin: Origin { address, protocol, carrier, connected_at }, is_blocked } = row;
    ConnectionView {
        id: state.id.to_string(),
        name: name.clone(),
        user: state.user.clone(),
        address: *address,
        protocol: (*protocol).into(),
        transport: (*carrier).into(),
        node: office.name_of(home.home_node()),
        shard: home.shard.index(),
        connected_at: office.timestamp(*connected_at),
        subscriptions: state.subscriptions,
        outbox_bytes: state.outbox_bytes,
        outbox_age_seconds: state.behind_since.map_or(0.0, |since| seconds_since(since, now)),
        missed: state.losses.missed(),
        replaced: state.losses.replaced,
        unacknowledged: state.unacknowledged,
        messages_in: state.messages_in,
        messages_out: state.messages_out,
        publish_rate: rounded(state.publish_rate),
        blocked: *is_blocked,
    }
}

/// Returns the connections that have had something unsent for a second or more, the slowest first.
pub async fn slow(office: &Office, homes: &[Target]) -> Result<Vec<Row>, ApiError> {
    let (mut rows, now) = (Vec::new(), office.now());
    let take = |home, row: ConnectionRow| rows.extend((seconds_behind(&row.state, now) > 0).then_some((home, row)));
    office.scan(homes, |from| ListConnections { from, only_behind: true }, take).await?;
    sort(&mut rows, Sort::Slowest, now);
    Ok(rows)
}

/// Returns how far behind a connection is, in whole seconds, since any busy connection is behind by a moment.
fn seconds_behind(state: &ConnectionState, now: Time) -> u64 {
    state.behind_since.map_or(0, |since| seconds_since(since, now) as u64)
}

fn sort(rows: &mut [Row], by: Sort, now: Time) {
    let size = |state: &ConnectionState| match by {
        Sort::Slowest if seconds_behind(state, now) > 0 => (seconds_behind(state, now), state.outbox_bytes as u64),
        Sort::Slowest | Sort::Missed => (0, state.losses.missed()),
        Sort::Publishing => (state.publish_rate.ceil() as u64, state.messages_in),
        Sort::Unacknowledged => (0, state.unacknowledged as u64),
        Sort::Subscriptions => (0, state.subscriptions as u64),
        Sort::Id | Sort::Name => (0, 0),
    };
    let name = |row: &ConnectionRow| matches!(by, Sort::Name).then(|| (row.name.is_none(), row.name.clone()));
    rows.sort_by_cached_key(|(_, row)| (Reverse(size(&row.state)), name(row), row.state.id));
}

/// List the open connections.
#[utoipa::path(
    get, path = "/api/connections", operation_id = "listConnections", tag = "connections",
    security(("basic" = ["monitor"]), ("session" = ["monitor"])),
    params(Page, Query),
    responses((status = 200, description = "One page of the list.", body = inline(Listing<ConnectionView>))),
)]
async fn list(
    _: Monitor,
    State(office): State<Office>,
    page: Page,
    Params(query): Params<Query>,
) -> Result<Json<Listing<ConnectionView>>, ApiError> {
    let mut rows = Vec::new();
    let is_wanted = |ConnectionRow { state, name, origin: Origin { address, protocol, .. }, .. }: &ConnectionRow| {
        page.search.is_empty()
            || page.matches(&[
                name.as_deref().unwrap_or_default(),
                &state.user,
                &format!("{} {address} {protocol}", state.id),
            ])
    };
    let take = |home, row| rows.extend(is_wanted(&row).then_some((home, row)));
    office.scan(&office.homes(), |from| ListConnections { from, only_behind: false }, take).await?;
    let now = office.now();
    sort(&mut rows, query.sort, now);
    Ok(Json(page.of(rows.iter()).map(|row| view(&office, row, now))))
}

pub fn read_id(text: &str) -> Result<ConnectionId, ApiError> {
    let why =
        || format!("{} is not a connection's ID; write it as the list does, such as 3-17", quote(text.as_bytes()));
    text.parse().map_err(|()| ApiError::bad_request(why()))
}

async fn find(office: &Office, id: ConnectionId) -> Result<Row, ApiError> {
    let (mut homes, roster) = (office.homes(), office.peering.as_ref().map(|peering| peering.roster()));
    if let Some(roster) = roster {
        homes.retain(|it| it.home_node().is_some_and(|node| roster.home(node, it.shard) == id.home()));
    }
    let found = office.on_all(&homes, FindConnection { id }).await?;
    let gone =
        || ApiError::new(StatusCode::NOT_FOUND, format_args!("connection {id} is not open; list those that are"));
    found.into_iter().find_map(|(home, row)| Some((home, row?))).ok_or_else(gone)
}

/// Show a connection.
#[utoipa::path(
    get, path = "/api/connections/{id}", operation_id = "getConnection", tag = "connections",
    security(("basic" = ["monitor"]), ("session" = ["monitor"])),
    params(("id" = String, Path, description = "The ID that the list gives.")),
    responses((status = 200, description = "The connection.", body = ConnectionView)),
)]
async fn show(
    _: Monitor,
    State(office): State<Office>,
    Segments(id): Segments<String>,
) -> Result<Json<ConnectionView>, ApiError> {
    Ok(Json(view(&office, &find(&office, read_id(&id)?).await?, office.now())))
}

/// Close a connection.
#[utoipa::path(
    delete, path = "/api/connections/{id}", operation_id = "closeConnection", tag = "connections",
    params(("id" = String, Path, description = "The ID that the list gives.")),
    responses((status = 204, description = "The change is made.")),
)]
async fn kick(
    by: Administrator,
    State(office): State<Office>,
    Segments(id): Segments<String>,
) -> Result<StatusCode, ApiError> {
    let id = read_id(&id)?;
    let change = async move |office: Office, by: Administrator| {
        let (home, row) = find(&office, id).await?;
        office.query(home, Kick { id }).await?;
        by.audit(format_args!("closed connection {id} of user {:?}, from {}", row.state.user, row.origin.address));
        Ok(StatusCode::NO_CONTENT)
    };
    office.change(by, change).await
}

/// List the connections that were closed lately, the newest first.
#[utoipa::path(
    get, path = "/api/closed-connections", operation_id = "listClosedConnections", tag = "connections",
    security(("basic" = ["monitor"]), ("session" = ["monitor"])),
    params(Page, ClosedQuery),
    responses((status = 200, description = "One page of the list.", body = inline(Listing<ClosedConnection>))),
)]
async fn list_closed(
    _: Monitor,
    State(office): State<Office>,
    page: Page,
    Params(query): Params<ClosedQuery>,
) -> Result<Json<Listing<ClosedConnection>>, ApiError> {
    let lists = office.on_all(&office.homes(), ListDepartures {}).await?;
    let mut all = Vec::from_iter(lists.iter().flat_map(|(home, list)| list.iter().map(move |it| (home, it))));
    all.sort_by_key(|(_, it)| Reverse((it.at, it.id)));
    let closer = |it: &Departure| if it.reason.is_some() { Closer::Broker } else { Closer::Client };
    let reason = |it: &Departure| it.reason.map_or("left".into(), |reason| reason.to_string());
    let wanted = all.iter().filter(|(_, it)| {
        let rest = format!("{} {} {} {}", it.id, it.origin.address, it.origin.protocol, reason(it));
        query.by.is_none_or(|by| by == closer(it))
            && page.matches(&[it.name.as_deref().unwrap_or_default(), &it.user, &it.text, &rest])
    });
    Ok(Json(page.of(wanted).map(|(home, it)| ClosedConnection {
        id: it.id.to_string(),
        name: it.name.clone(),
        user: Some(it.user.clone()).filter(|user| !user.is_empty()),
        address: it.origin.address,
        protocol: it.origin.protocol.into(),
        node: office.name_of(home.home_node()),
        closed_at: office.timestamp(it.at),
        by: closer(it),
        reason: reason(it),
        text: it.text.clone(),
        missed: it.missed,
    })))
}
