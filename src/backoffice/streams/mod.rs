//! Lists, makes, changes and deletes streams at `/api/streams`. The catalog checks their settings. Their consumers and
//! their messages are left to the modules of those names.

mod consumers;
mod messages;
pub(super) mod survey;

use std::cmp::Reverse;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use survey::StreamRow;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Office;
use super::auth::{Administrator, Monitor};
use super::definitions::named;
use super::error::ApiError;
use super::json::{self, Body};
use super::page::{Listing, Page, Params, Segments};
use crate::access::User;
use crate::catalog::stream::{Action, Stream, StreamConfig};
use crate::catalog::{Reply, Request};
use crate::time::Timestamp;

pub fn routes() -> OpenApiRouter<Office> {
    OpenApiRouter::default()
        .routes(routes!(list, add))
        .routes(routes!(show, change, delete))
        .merge(consumers::routes())
        .merge(messages::routes())
}

#[derive(Clone, Copy, Default, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[schema(default = "name")]
pub enum Sort {
    #[default]
    Name,
    Messages,
    Bytes,
    Lag,
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(default)]
#[into_params(parameter_in = Query)]
struct Query {
    #[param(inline)]
    sort: Sort,
}

/// A stream, with its settings and what it holds.
#[derive(Serialize, ToSchema)]
#[schema(as = Stream)]
struct StreamView {
    name: Arc<str>,
    /// The user who made it.
    user: Arc<str>,
    created_at: u64,
    /// Its settings, as JetStream writes them.
    #[schema(value_type = Object)]
    config: Value,
    messages: u64,
    bytes: u64,
    first_sequence: u64,
    last_sequence: u64,
    /// When its first message was stored, or null if it has none.
    #[schema(required)]
    first_at: Option<u64>,
    #[schema(required)]
    last_at: Option<u64>,
    /// How many different subjects its messages have.
    subjects: usize,
    consumers: usize,
    /// The lag of the consumer that is furthest behind.
    lag: u64,
    /// What it has missed for lack of room, or null if it has missed nothing.
    #[schema(required)]
    gap: Option<GapView>,
    /// What has been found wrong with its files, for each file that is damaged.
    damage: Vec<String>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = StreamGap)]
struct GapView {
    /// How many messages it has missed in all.
    messages: u64,
    /// The last message that was stored before the latest of them.
    after_sequence: u64,
    at: u64,
}

fn view(row: &StreamRow) -> StreamView {
    let StreamRow { stream, state, .. } = row;
    let time = |time: Option<Timestamp>| time.filter(|_| state.messages > 0).map(Timestamp::millis);
    StreamView {
        name: stream.config.name.clone(),
        user: stream.user.clone(),
        created_at: stream.created.millis(),
        config: keys_of(&stream.config).into(),
        messages: state.messages,
        bytes: state.bytes,
        first_sequence: state.first_sequence,
        last_sequence: state.last_sequence,
        first_at: time(state.first_time),
        last_at: time(state.last_time),
        subjects: state.subject_count,
        consumers: state.consumer_count,
        lag: row.lag(),
        gap: state.gap.map(|it| GapView {
            messages: it.messages,
            after_sequence: it.after_sequence,
            at: it.at.millis(),
        }),
        damage: state.damage.clone(),
    }
}

/// Writes settings as JSON. It always has `no_ack`, whose default here is not JetStream's.
fn keys_of(config: &StreamConfig) -> Map<String, Value> {
    let mut keys = json!(config).as_object().cloned().unwrap_or_default();
    keys.insert("no_ack".into(), config.no_ack.into());
    keys
}

/// Reads settings, of which those that are null or missing get their defaults.
fn read(mut keys: Map<String, Value>) -> Result<StreamConfig, ApiError> {
    keys.retain(|_, value| !value.is_null());
    // An acknowledgement would reach a requester ahead of its service's reply, so it has to be asked for.
    keys.entry("no_ack").or_insert(true.into());
    json::parse(Value::from(keys).to_string().as_bytes()).map_err(ApiError::bad_request)
}

async fn find(office: &Office, name: &str) -> Result<Arc<Stream>, ApiError> {
    let wanted = name.to_owned();
    let stream = office.look(move |it| it.catalog().find_stream(&wanted).cloned()).await?;
    let missing = || format!("there is no {}; list them with `corecast stream list`", named("stream", name));
    stream.ok_or_else(|| ApiError::new(StatusCode::NOT_FOUND, missing()))
}

/// Makes or changes a stream in a user's name, and returns it as it is stored.
pub(super) async fn store(
    office: &Office,
    user: Arc<User>,
    config: StreamConfig,
    action: Action,
) -> Result<Arc<Stream>, ApiError> {
    let now = office.look(|it| it.wall()).await?;
    match office.controls.ask(Request::SetStream { user, config: Box::new(config), action, now }).await?? {
        Reply::Stream(stream) => Ok(stream),
        _ => Err(survey::unexpected_reply()),
    }
}

/// List the streams.
#[utoipa::path(
    get, path = "/api/streams", operation_id = "listStreams", tag = "streams",
    security(("basic" = ["monitor"]), ("session" = ["monitor"])),
    params(Page, Query),
    responses((status = 200, description = "One page of the list.", body = inline(Listing<StreamView>))),
)]
async fn list(
    _: Monitor,
    State(office): State<Office>,
    page: Page,
    Params(Query { sort }): Params<Query>,
) -> Result<Json<Listing<StreamView>>, ApiError> {
    let mut rows = survey::all(&office).await?;
    rows.retain(|StreamRow { stream, .. }| {
        page.matches(&[&stream.config.name]) || stream.config.subjects.iter().any(|it| page.matches(&[it.as_str()]))
    });
    // The sort is stable, so equal ones stay in the order of their names.
    rows.sort_by_cached_key(|row| match sort {
        Sort::Name => Reverse(0),
        Sort::Messages => Reverse(row.state.messages),
        Sort::Bytes => Reverse(row.state.bytes),
        Sort::Lag => Reverse(row.lag()),
    });
    Ok(Json(page.of(rows.iter()).map(view)))
}

/// Make a stream. If it is there with the same settings, nothing changes.
#[utoipa::path(
    post, path = "/api/streams", operation_id = "addStream", tag = "streams",
    request_body(content = Object, description = "JetStream's settings of a stream. Here no_ack is true by default."),
    responses((status = 201, description = "The stream.", body = StreamView)),
)]
async fn add(
    by: Administrator,
    State(office): State<Office>,
    Body(keys): Body<Map<String, Value>>,
) -> Result<(StatusCode, Json<StreamView>), ApiError> {
    let config = read(keys)?;
    let add = async move |office: Office, by: Administrator| {
        let stream = store(&office, by.user().clone(), config, Action::Create).await?;
        by.audit(format_args!("added a stream: {}", json!(stream.config)));
        Ok((StatusCode::CREATED, Json(view(&survey::one(&office, stream).await?))))
    };
    office.change(by, add).await
}

/// Show a stream.
#[utoipa::path(
    get, path = "/api/streams/{name}", operation_id = "getStream", tag = "streams",
    security(("basic" = ["monitor"]), ("session" = ["monitor"])),
    params(("name" = String, Path)),
    responses((status = 200, description = "The stream.", body = StreamView)),
)]
async fn show(
    _: Monitor,
    State(office): State<Office>,
    Segments(name): Segments<String>,
) -> Result<Json<StreamView>, ApiError> {
    Ok(Json(view(&survey::one(&office, find(&office, &name).await?).await?)))
}

/// Change some settings of a stream, and leave the others.
#[utoipa::path(
    patch, path = "/api/streams/{name}", operation_id = "changeStream", tag = "streams",
    params(("name" = String, Path)),
    request_body(content = Object, description = "Settings of a stream. One that is null gets its default."),
    responses((status = 200, description = "The stream.", body = StreamView)),
)]
async fn change(
    by: Administrator,
    State(office): State<Office>,
    Segments(name): Segments<String>,
    Body(changes): Body<Map<String, Value>>,
) -> Result<Json<StreamView>, ApiError> {
    let change = async move |office: Office, by: Administrator| {
        let mut keys = keys_of(&find(&office, &name).await?.config);
        let keeps_window = !changes.contains_key("duplicate_window");
        keys.extend(changes);
        let mut config = read(keys)?;
        if *config.name != name {
            return Err(ApiError::bad_request("a stream's name cannot be changed; add another, and remove this one"));
        }
        // The window may not be longer than the age, and most callers have never chosen one.
        if keeps_window && config.max_age.get().is_some() {
            config.duplicate_window = config.duplicate_window.min(config.max_age);
        }
        let stream = store(&office, by.user().clone(), config, Action::Update).await?;
        by.audit(format_args!("changed a stream: {}", json!(stream.config)));
        Ok(Json(view(&survey::one(&office, stream).await?)))
    };
    office.change(by, change).await
}

/// Delete a stream, with its messages and its consumers.
#[utoipa::path(
    delete, path = "/api/streams/{name}", operation_id = "deleteStream", tag = "streams",
    params(("name" = String, Path)),
    responses((status = 204, description = "The change is made.")),
)]
async fn delete(
    by: Administrator,
    State(office): State<Office>,
    Segments(name): Segments<String>,
) -> Result<StatusCode, ApiError> {
    let delete = async move |office: Office, by: Administrator| {
        let name = find(&office, &name).await?.config.name.clone();
        office.controls.ask(Request::DeleteStream { user: by.user().clone(), name: name.clone() }).await??;
        by.audit(format_args!("deleted {}", named("stream", &name)));
        Ok(StatusCode::NO_CONTENT)
    };
    office.change(by, delete).await
}
