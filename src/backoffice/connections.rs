//! `/api/connections` and `/api/closed-connections`

use std::cmp::Reverse;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Office;
use super::auth::{Administrator, Monitor};
use super::error::ApiError;
use super::page::{Listing, Page, Params, Segments};
use super::survey::{rounded, seconds_since};
use crate::address::quote;
use crate::broker::{ConnectionState, ShardId};
use crate::message::ConnectionId;
use crate::session::{ConnectionRow, Departure};
use crate::shard::Stopped;
use crate::time::Time;

pub fn routes() -> Router<Office> {
    Router::new()
        .route("/api/connections", get(list))
        .route("/api/connections/{id}", get(show).delete(kick))
        .route("/api/closed-connections", get(list_closed))
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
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

#[derive(Default, Deserialize)]
#[serde(default)]
struct Query {
    sort: Sort,
    by: Option<Closer>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, serde::Serialize)]
#[serde(rename_all = "snake_case")]
enum Closer {
    Broker,
    Client,
}

pub type Row = (ShardId, ConnectionRow);

pub fn view(office: &Office, (shard, row): &Row, now: Time) -> Value {
    let ConnectionRow { state, name, address, protocol, carrier, connected_at, is_blocked } = row;
    json!({
        "id": state.id.to_string(),
        "name": name,
        "user": state.user.name,
        "address": address,
        "protocol": protocol.to_string(),
        "transport": carrier.name(),
        "shard": shard.0,
        "connected_at": office.timestamp(*connected_at),
        "subscriptions": state.subscriptions,
        "outbox_bytes": state.outbox_bytes,
        "outbox_age_seconds": state.behind_since.map_or(0.0, |since| seconds_since(since, now)),
        "missed": state.losses.missed(),
        "replaced": state.losses.replaced,
        "unacknowledged": state.unacknowledged,
        "messages_in": state.messages_in,
        "messages_out": state.messages_out,
        "publish_rate": rounded(state.publish_rate),
        "blocked": is_blocked,
    })
}

/// Those that have had something unsent for a second or more, the slowest first.
pub async fn slow(office: &Office) -> Result<Vec<Row>, Stopped> {
    let (mut rows, now) = (Vec::new(), office.now());
    let take = |shard, row: ConnectionRow| rows.extend((seconds_behind(&row.state, now) > 0).then_some((shard, row)));
    office.scan(|sessions, from| sessions.survey_connections(from, true), take).await?;
    sort(&mut rows, Sort::Slowest, now);
    Ok(rows)
}

/// Whole ones, since any busy connection is behind by moments.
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

async fn list(
    _: Monitor,
    State(office): State<Office>,
    page: Page,
    Params(query): Params<Query>,
) -> Result<Json<Listing<Value>>, ApiError> {
    let mut rows = Vec::new();
    let is_wanted = |ConnectionRow { state, name, address, protocol, .. }: &ConnectionRow| {
        page.search.is_empty()
            || page.matches(&[
                name.as_deref().unwrap_or_default(),
                &state.user.name,
                &format!("{} {address} {protocol}", state.id),
            ])
    };
    let take = |shard, row| rows.extend(is_wanted(&row).then_some((shard, row)));
    office.scan(|sessions, from| sessions.survey_connections(from, false), take).await?;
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
    let found = office.on_all(move |it| it.connection_row(it.broker.find_connection(id)?)).await?;
    let gone =
        || ApiError::new(StatusCode::NOT_FOUND, format_args!("connection {id} is not open; list those that are"));
    office.controls.shards().zip(found).find_map(|(shard, row)| Some((shard, row?))).ok_or_else(gone)
}

async fn show(
    _: Monitor,
    State(office): State<Office>,
    Segments(id): Segments<String>,
) -> Result<Json<Value>, ApiError> {
    Ok(Json(view(&office, &find(&office, read_id(&id)?).await?, office.now())))
}

async fn kick(
    by: Administrator,
    State(office): State<Office>,
    Segments(id): Segments<String>,
) -> Result<StatusCode, ApiError> {
    let id = read_id(&id)?;
    let change = async move |office: Office, by: Administrator| {
        let (shard, row) = find(&office, id).await?;
        office.controls.visit(shard, move |it| it.broker.find_connection(id).map(|slot| it.broker.kick(slot))).await?;
        by.did(format_args!("closed connection {id} of user {:?}, from {}", row.state.user.name, row.address));
        Ok(StatusCode::NO_CONTENT)
    };
    office.change(by, change).await
}

async fn list_closed(
    _: Monitor,
    State(office): State<Office>,
    page: Page,
    Params(query): Params<Query>,
) -> Result<Json<Listing<Value>>, ApiError> {
    let mut all = office.on_all(|sessions| sessions.departures()).await?.concat();
    all.sort_by_key(|it| Reverse((it.at, it.id)));
    let closer = |it: &Departure| if it.reason.is_some() { Closer::Broker } else { Closer::Client };
    let reason = |it: &Departure| it.reason.map_or("left".into(), |reason| reason.to_string());
    let wanted = all.iter().filter(|it| {
        let rest = format!("{} {} {} {}", it.id, it.address, it.protocol, reason(it));
        query.by.is_none_or(|by| by == closer(it))
            && page.matches(&[it.name.as_deref().unwrap_or_default(), &it.user, &it.text, &rest])
    });
    Ok(Json(page.of(wanted).map(|it| {
        json!({
            "id": it.id.to_string(),
            "name": it.name,
            "user": Some(&it.user).filter(|user| !user.is_empty()),
            "address": it.address,
            "protocol": it.protocol.to_string(),
            "closed_at": office.timestamp(it.at),
            "by": closer(it),
            "reason": reason(it),
            "text": it.text,
            "missed": it.missed,
        })
    })))
}
