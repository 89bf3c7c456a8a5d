//! Reads and removes a stream's messages. Reading moves no consumer.

use std::num::NonZeroU64;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::find;
use super::survey::{ask, unexpected_reply};
use crate::address::Pattern;
use crate::backoffice::Office;
use crate::backoffice::auth::Administrator;
use crate::backoffice::definitions::named;
use crate::backoffice::error::ApiError;
use crate::backoffice::message::{Detail, MAX_REPLY_BYTES, Messages, Purged};
use crate::backoffice::page::{Cursor, Params, Segments};
use crate::catalog::stream::{Lookup, Start, StoredMessage, StreamConfig, StreamReply, StreamRequest, SubjectFilter};
use crate::time::Timestamp;

pub fn routes() -> OpenApiRouter<Office> {
    OpenApiRouter::default().routes(routes!(read, purge)).routes(routes!(remove))
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(default)]
#[into_params(parameter_in = Query)]
struct Search {
    /// Keeps only the messages whose subjects match this pattern.
    pattern: Option<String>,
    /// Whether a pattern without wildcards matches that subject alone.
    exact: bool,
    /// Starts at the first message from this time on, in RFC 3339. It has no effect together with `after`.
    since: Option<String>,
}

/// A misspelt parameter is refused here, since without it more would be removed than was meant.
#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Purge {
    /// Removes only the messages whose subjects match this pattern.
    pattern: Option<String>,
    /// Whether a pattern without wildcards matches that subject alone.
    exact: bool,
    /// Removes only the messages with lower sequence numbers.
    #[param(value_type = Option<u64>, minimum = 1)]
    before: Option<NonZeroU64>,
    /// Leaves this many of the newest matching messages.
    keep: u64,
}

fn filters_of(pattern: Option<&str>, is_exact: bool) -> Result<Vec<SubjectFilter>, ApiError> {
    let Some(text) = pattern else { return Ok(Vec::new()) };
    let pattern = if is_exact { Pattern::exact(text) } else { Pattern::new(text) };
    let filters = pattern.and_then(|it| it.to_nats_filters()?.iter().map(|text| SubjectFilter::new(text)).collect());
    filters.map_err(ApiError::bad_request)
}

fn read_sequence(text: &str) -> Result<u64, ApiError> {
    text.parse().map_err(|_| ApiError::bad_request("that is not a sequence number; take one from the list"))
}

/// Refuses a removal if the stream is sealed, or if the setting with this name is set.
fn check_removable(config: &StreamConfig, setting: &str, is_set: bool) -> Result<(), ApiError> {
    let setting = match is_set {
        _ if config.sealed => "sealed",
        true => setting,
        false => return Ok(()),
    };
    let why = format!("the stream has the setting {setting}, which forbids that; only its limits remove its messages");
    Err(ApiError::new(StatusCode::CONFLICT, why))
}

/// Read a stream's messages, the oldest first.
#[utoipa::path(
    get, path = "/api/streams/{name}/messages", operation_id = "readStream", tag = "streams",
    params(("name" = String, Path), Search, Cursor, Detail),
    responses((status = 200, description = "One page of messages.", body = Messages)),
)]
async fn read(
    by: Administrator,
    State(office): State<Office>,
    Segments(name): Segments<String>,
    Params(search): Params<Search>,
    Params(page): Params<Cursor>,
    Params(detail): Params<Detail>,
) -> Result<Json<Messages>, ApiError> {
    let filters = filters_of(search.pattern.as_deref(), search.exact)?;
    let since = search.since.map(Timestamp::try_from).transpose().map_err(|_| {
        ApiError::bad_request(
            "the parameter since: wrong value; write a time such as 2026-01-31T09:30:00Z, and + as %2B",
        )
    })?;
    let start = match page.after.as_deref().map(read_sequence).transpose()? {
        Some(after) => Start::Sequence(after.saturating_add(1)),
        None => since.map_or(Start::Sequence(1), Start::Time),
    };
    let stream = find(&office, &name).await?;
    let lookup = async |start, most| {
        let lookup = Lookup::From { start, filters: filters.clone(), most, most_bytes: MAX_REPLY_BYTES };
        match ask(&office, &stream, StreamRequest::Get(lookup)).await? {
            StreamReply::Messages(found) => Ok(found),
            _ => Err(unexpected_reply()),
        }
    };
    let found = if page.limit > 0 { lookup(start, page.limit).await? } else { Vec::new() };
    // A page may also end at the limit on bytes, so only a second look tells whether it is the last.
    let next = match found.last() {
        Some(last) if !lookup(Start::Sequence(last.sequence + 1), 1).await?.is_empty() => Some(last.sequence),
        _ => None,
    };
    let view = |stored: &StoredMessage| {
        let mut view = detail.view(&stored.message.view());
        (view.sequence, view.at) = (Some(stored.sequence), Some(stored.time.millis()));
        view
    };
    by.audit(format_args!("read {} message(s) of {}", found.len(), named("stream", &name)));
    Ok(Json(Messages { items: found.iter().map(view).collect(), next: next.map(|it| it.to_string()) }))
}

/// Remove all of a stream's messages, or some of them.
#[utoipa::path(
    delete, path = "/api/streams/{name}/messages", operation_id = "purgeStream", tag = "streams",
    params(("name" = String, Path), Purge),
    responses((status = 200, description = "The messages are removed.", body = Purged)),
)]
async fn purge(
    by: Administrator,
    State(office): State<Office>,
    Segments(name): Segments<String>,
    Params(Purge { pattern, exact, before, keep }): Params<Purge>,
) -> Result<Json<Purged>, ApiError> {
    if before.is_some() && keep > 0 {
        return Err(ApiError::bad_request("before and keep exclude each other; give one of them"));
    }
    let (filters, before) = (filters_of(pattern.as_deref(), exact)?, before.map(NonZeroU64::get));
    let purge = async move |office: Office, by: Administrator| {
        let stream = find(&office, &name).await?;
        check_removable(&stream.config, "deny_purge", stream.config.deny_purge)?;
        let StreamReply::Count(removed) = ask(&office, &stream, StreamRequest::Purge { filters, before, keep }).await?
        else {
            return Err(unexpected_reply());
        };
        by.audit(format_args!("purged {removed} message(s) from {}", named("stream", &name)));
        Ok(Json(Purged { removed: removed as usize }))
    };
    office.change(by, purge).await
}

/// Remove one message from a stream.
#[utoipa::path(
    delete, path = "/api/streams/{name}/messages/{sequence}", operation_id = "removeStreamMessage", tag = "streams",
    params(("name" = String, Path), ("sequence" = u64, Path)),
    responses((status = 204, description = "The change is made.")),
)]
async fn remove(
    by: Administrator,
    State(office): State<Office>,
    Segments((name, sequence)): Segments<(String, String)>,
) -> Result<StatusCode, ApiError> {
    let sequence = read_sequence(&sequence)?;
    let remove = async move |office: Office, by: Administrator| {
        let stream = find(&office, &name).await?;
        check_removable(&stream.config, "deny_delete", stream.config.deny_delete)?;
        ask(&office, &stream, StreamRequest::Delete(sequence)).await?;
        by.audit(format_args!("removed message {sequence} from {}", named("stream", &name)));
        Ok(StatusCode::NO_CONTENT)
    };
    office.change(by, remove).await
}
