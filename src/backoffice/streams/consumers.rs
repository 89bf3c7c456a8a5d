//! Lists and deletes a stream's consumers. Clients make their own.

use std::cmp::Reverse;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::find;
use super::survey::{self, lag_of};
use crate::backoffice::Office;
use crate::backoffice::auth::{Administrator, Monitor};
use crate::backoffice::definitions::named;
use crate::backoffice::error::ApiError;
use crate::backoffice::page::{Listing, Page, Segments};
use crate::catalog::stream::{ConsumerConfig, ConsumerState, StreamRequest};

pub fn routes() -> OpenApiRouter<Office> {
    OpenApiRouter::default().routes(routes!(list)).routes(routes!(delete))
}

/// A reader's place in a stream.
#[derive(Serialize, ToSchema)]
#[schema(as = StreamConsumer)]
struct ConsumerView {
    name: Arc<str>,
    /// The user who made it.
    user: Arc<str>,
    created_at: u64,
    durable: bool,
    /// The subjects that it takes, as NATS writes them. With none, it takes all of the stream's.
    filters: Vec<String>,
    /// Its settings, as JetStream writes them.
    #[schema(value_type = Object)]
    config: ConsumerConfig,
    /// The sum of pending and unacknowledged.
    lag: u64,
    /// How many messages it has yet to be sent.
    pending: u64,
    unacknowledged: usize,
    /// How many of the unacknowledged messages have been sent more than once.
    redelivered: usize,
    /// The stream's sequence number up to which it has been sent its messages.
    delivered_sequence: u64,
    /// The stream's sequence number up to which it has acknowledged them all.
    acknowledged_sequence: u64,
    /// Whether a client waits for its messages now.
    active: bool,
}

fn view(state: &ConsumerState) -> ConsumerView {
    let (consumer, config) = (&state.consumer, &state.consumer.config);
    // A push consumer's inbox is for its client alone to know, and a monitor is shown no inbox.
    let deliver_subject =
        config.deliver_subject.clone().filter(|it| it.literal().is_none_or(|subject| subject.inbox().is_none()));
    ConsumerView {
        name: config.name.clone(),
        user: consumer.user.clone(),
        created_at: consumer.created.millis(),
        durable: !config.durable_name.is_empty(),
        filters: config.filters().iter().map(ToString::to_string).collect(),
        config: ConsumerConfig { deliver_subject, ..config.clone() },
        lag: lag_of(state),
        pending: state.pending,
        unacknowledged: state.unacked,
        redelivered: state.redelivered,
        delivered_sequence: state.delivered.stream_sequence,
        acknowledged_sequence: state.ack_floor.stream_sequence,
        active: state.is_bound || state.waiting_pulls > 0,
    }
}

/// List a stream's consumers, the one that is furthest behind first.
#[utoipa::path(
    get, path = "/api/streams/{name}/consumers", operation_id = "listStreamConsumers", tag = "streams",
    security(("basic" = ["monitor"]), ("session" = ["monitor"])),
    params(("name" = String, Path), Page),
    responses((status = 200, description = "One page of the list.", body = inline(Listing<ConsumerView>))),
)]
async fn list(
    _: Monitor,
    State(office): State<Office>,
    Segments(name): Segments<String>,
    page: Page,
) -> Result<Json<Listing<ConsumerView>>, ApiError> {
    let mut consumers = survey::one(&office, find(&office, &name).await?).await?.consumers;
    consumers.retain(|it| page.matches(&[&it.consumer.config.name, &it.consumer.user]));
    consumers.sort_by_key(|it| Reverse(lag_of(it)));
    Ok(Json(page.of(consumers.iter()).map(view)))
}

/// Delete a consumer, and so its place in the stream.
#[utoipa::path(
    delete, path = "/api/streams/{name}/consumers/{consumer}", operation_id = "deleteStreamConsumer", tag = "streams",
    params(("name" = String, Path), ("consumer" = String, Path)),
    responses((status = 204, description = "The change is made.")),
)]
async fn delete(
    by: Administrator,
    State(office): State<Office>,
    Segments((name, consumer)): Segments<(String, String)>,
) -> Result<StatusCode, ApiError> {
    let delete = async move |office: Office, by: Administrator| {
        let stream = find(&office, &name).await?;
        survey::ask(&office, &stream, StreamRequest::DeleteConsumer(consumer.as_str().into())).await?;
        by.audit(format_args!("deleted {} of {}", named("consumer", &consumer), named("stream", &name)));
        Ok(StatusCode::NO_CONTENT)
    };
    office.change(by, delete).await
}
