//! Reads and removes the messages that wait in a backlog, and sends them back or on. Finding the backlog is left to
//! `backlogs`.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Office;
use super::auth::Administrator;
use super::backlogs::find;
use super::error::ApiError;
use super::json::Body;
use super::message::{Detail, MAX_REPLY_BYTES, MessageView, Messages, Purged};
use super::page::{Cursor, Params, Segments};
use super::queries::{NewestId, Peek, PurgeSome, RemoveWaiting, SendNow};
use super::query::Target;
use super::shards::DISK_PAUSE;
use crate::address::{Filter, Pattern};
use crate::catalog::Reply;
use crate::message::Message;
use crate::message::schedule::Schedule;
use crate::message::stored::MessageId;
use crate::partition::{BacklogId, Origin, PeekedMessage, Title};
use crate::protocol::amqp;

/// The most messages that are sent back, or read for a search, at once.
const BATCH: usize = 256;
/// How many messages of each partition one page of a search looks at, and how many bytes of them.
const MAX_SEARCHED: usize = 16 * BATCH;
const MAX_SEARCHED_BYTES: usize = 4 * MAX_REPLY_BYTES;
const NO_ORIGIN: &str = "the broker has no record of where it came from, since a client published it here or an \
                         earlier release stored it; consume or remove it";

pub fn routes() -> OpenApiRouter<Office> {
    OpenApiRouter::default()
        .routes(routes!(peek, purge))
        .routes(routes!(remove))
        .routes(routes!(send_now))
        .routes(routes!(send_back))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Search {
    /// Keeps only the messages whose subjects match this pattern. A page may then be empty and still have a `next`.
    pattern: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct DelayedMessage {
    /// The ID of a message that is scheduled or backing off.
    message: String,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct SendBack {
    /// The ID of the one message to send back. Without it, all that wait are sent back.
    message: Option<String>,
}

fn read_id(text: &str) -> Result<MessageId, ApiError> {
    text.parse().map(MessageId).map_err(|_| ApiError::bad_request("that is not a message's ID; take one from the list"))
}

fn read_pattern(text: &str) -> Result<Filter, ApiError> {
    let pattern = Pattern::new(text).or_else(|error| Pattern::of_subject(text.as_bytes(), false).ok_or(error));
    pattern.map(Filter::from).map_err(ApiError::bad_request)
}

/// Whether a message in this backlog passes the filter. An AMQP message has no subject, so it never does.
fn passes(filter: &Filter, title: &Title, message: Message<'_>) -> bool {
    let is_amqp = matches!(title, Title::Queue(_)) || Schedule::of(message).is_some_and(|it| it.exchange.is_some());
    !is_amqp && filter.matches(message.address())
}

fn not_waiting() -> ApiError {
    ApiError::new(
        StatusCode::NOT_FOUND,
        "that message is not waiting: a consumer has it, or it is gone; read the list again",
    )
}

/// Reads up to `most` of one partition's messages, and returns them with the ID to go on from. It waits for the disk if it
/// must.
async fn read(
    office: &Office,
    owner: Target,
    backlog: &BacklogId,
    from: MessageId,
    most: usize,
) -> Result<(Vec<PeekedMessage>, Option<MessageId>), ApiError> {
    loop {
        let part = office.query(owner, Peek { backlog: backlog.clone(), from, most }).await?;
        if !part.rows.is_empty() || part.next.is_none() {
            return Ok((part.rows, part.next));
        }
        tokio::time::sleep(DISK_PAUSE).await;
    }
}

/// Says where a dead letter came from, and writes to `out` the message as it was there.
fn origin_of(letter: Message<'_>, title: &Title, out: &mut Vec<u8>) -> Option<Origin> {
    match title {
        Title::Queue(queue) => amqp::origin(letter, &queue.resource.host, out),
        Title::Subject(_) | Title::Durable(_) => Origin::of(letter, out),
        Title::Scheduled => None,
    }
}

fn view(title: &Title, PeekedMessage { id, deliveries, due, message }: &PeekedMessage, detail: Detail) -> MessageView {
    let message = message.view();
    let mut view = match (title, Schedule::of(*message)) {
        (_, Some(schedule)) => detail.view_scheduled(&message, schedule),
        (Title::Queue(_), None) => detail.view_amqp(&message),
        (_, None) => detail.view(&message),
    };
    // A scheduled message's count only says how far its routing has got.
    let deliveries = if matches!(title, Title::Scheduled) { 0 } else { *deliveries };
    (view.id, view.deliveries, view.due_at) = (Some(id.0.to_string()), Some(deliveries), due.map(|due| due.0));
    view.returns_to = Some(origin_of(*message, title, &mut Vec::new()).map(|origin| origin.to_string()));
    view
}

/// Read waiting messages, the oldest first, without taking them.
#[utoipa::path(
    get, path = "/api/backlogs/{id}/messages", operation_id = "peek", tag = "backlogs",
    params(("id" = String, Path, description = "The ID that the list gives."), Cursor, Search, Detail),
    responses((status = 200, description = "One page of messages.", body = Messages)),
)]
async fn peek(
    by: Administrator,
    State(office): State<Office>,
    Segments(id): Segments<String>,
    Params(page): Params<Cursor>,
    Params(search): Params<Search>,
    Params(detail): Params<Detail>,
) -> Result<Json<Messages>, ApiError> {
    let after = page.after.as_deref().map(read_id).transpose()?;
    let filter = search.pattern.as_deref().map(read_pattern).transpose()?;
    let (title, first) = (find(&office, &id).await?.title, MessageId(after.map_or(0, |id| id.0.saturating_add(1))));
    // No message may be left out between two that are shown, so the page ends where any partition's part of it does.
    let (mut found, mut end) = (Vec::new(), None);
    for owner in office.owners().await? {
        let (mut next, mut due, mut bytes) = (Some(first), page.limit.max(1), 0);
        let (mut searched, mut searched_bytes) = (0, 0);
        while let Some(from) = next.filter(|_| due > 0 && bytes < MAX_REPLY_BYTES) {
            if searched >= MAX_SEARCHED || searched_bytes >= MAX_SEARCHED_BYTES {
                break;
            }
            let most = if filter.is_some() { BATCH } else { due };
            let mut waiters;
            (waiters, next) = read(&office, owner, &title.id(), from, most).await?;
            if let Some(filter) = &filter {
                searched += waiters.len();
                searched_bytes += waiters.iter().map(|it| it.message.view().size()).sum::<usize>();
                waiters.retain(|it| passes(filter, &title, *it.message.view()));
            }
            due = due.saturating_sub(waiters.len());
            bytes += waiters.iter().map(|it| detail.size_of(&it.message.view())).sum::<usize>();
            found.extend(waiters.iter().map(|waiter| (waiter.id, view(&title, waiter, detail))));
        }
        end = end.into_iter().chain(next).min();
    }
    found.sort_by_key(|(id, _)| *id);
    let before_end = found.partition_point(|(id, _)| end.is_none_or(|end| *id < end));
    let count = before_end.min(page.limit);
    let next = match end {
        // A search goes on from where it has stopped looking, which may be far behind its last match.
        Some(end) if filter.is_some() && count == before_end => Some((end.0 - 1).to_string()),
        _ => found[..count].last().filter(|_| end.is_some() || count < found.len()).map(|(id, _)| id.0.to_string()),
    };
    by.audit(format_args!("read {count} message(s) of {}", title.place()));
    Ok(Json(Messages { items: found.into_iter().take(count).map(|(_, view)| view).collect(), next }))
}

/// Remove one waiting message.
#[utoipa::path(
    delete, path = "/api/backlogs/{id}/messages/{message}", operation_id = "removeMessage", tag = "backlogs",
    params(("id" = String, Path, description = "The ID that the list gives."), ("message" = String, Path)),
    responses((status = 204, description = "The change is made.")),
)]
async fn remove(
    by: Administrator,
    State(office): State<Office>,
    Segments((id, message)): Segments<(String, String)>,
) -> Result<StatusCode, ApiError> {
    let message = read_id(&message)?;
    let change = async move |office: Office, by: Administrator| {
        let title = find(&office, &id).await?.title;
        let owners = office.present_owners().await?;
        let counts = office.on_all(&owners, RemoveWaiting { backlog: title.id(), ids: vec![message] }).await?;
        if counts.iter().all(|&(_, count)| count == 0) {
            return Err(not_waiting());
        }
        office.commit(&owners).await?;
        by.audit(format_args!("removed message {} from {}", message.0, title.place()));
        Ok(StatusCode::NO_CONTENT)
    };
    office.change(by, change).await
}

/// Make a message that is scheduled or backing off due now.
#[utoipa::path(
    post, path = "/api/backlogs/{id}/send-now", operation_id = "sendNow", tag = "backlogs",
    params(("id" = String, Path, description = "The ID that the list gives.")),
    request_body = DelayedMessage,
    responses((status = 204, description = "The change is made.")),
)]
async fn send_now(
    by: Administrator,
    State(office): State<Office>,
    Segments(id): Segments<String>,
    Body(request): Body<DelayedMessage>,
) -> Result<StatusCode, ApiError> {
    let message = read_id(&request.message)?;
    let change = async move |office: Office, by: Administrator| {
        let title = find(&office, &id).await?.title;
        let owners = office.present_owners().await?;
        let counts = office.on_all(&owners, SendNow { backlog: title.id(), id: message }).await?;
        if counts.iter().all(|&(_, count)| count == 0) {
            let why = "that message is not waiting for its time: it is due already, or it is gone; read the list again";
            return Err(ApiError::new(StatusCode::NOT_FOUND, why));
        }
        office.commit(&owners).await?;
        by.audit(format_args!("made message {} of {} due now", message.0, title.place()));
        Ok(StatusCode::NO_CONTENT)
    };
    office.change(by, change).await
}

/// Removes all the messages that wait now, and returns how many they were.
pub async fn purge_all(office: &Office, backlog: BacklogId) -> Result<usize, ApiError> {
    let (owners, mut removed) = (office.present_owners().await?, 0);
    for (owner, last) in office.on_all(&owners, NewestId {}).await? {
        while let count @ 1.. = office.query(owner, PurgeSome { backlog: backlog.clone(), last }).await? {
            removed += count;
        }
    }
    office.commit(&owners).await.map(|()| removed)
}

/// Remove all waiting messages.
#[utoipa::path(
    delete, path = "/api/backlogs/{id}/messages", operation_id = "purge", tag = "backlogs",
    params(("id" = String, Path, description = "The ID that the list gives.")),
    responses((status = 200, description = "The messages are removed.", body = Purged)),
)]
async fn purge(
    by: Administrator,
    State(office): State<Office>,
    Segments(id): Segments<String>,
) -> Result<Json<Purged>, ApiError> {
    let change = async move |office: Office, by: Administrator| {
        let title = find(&office, &id).await?.title;
        let removed = purge_all(&office, title.id()).await?;
        by.audit(format_args!("purged {removed} message(s) from {}", title.place()));
        Ok(Json(Purged { removed }))
    };
    office.change(by, change).await
}

#[derive(Default, Serialize, ToSchema)]
struct SendBackReport {
    sent: usize,
    /// How many messages could not be sent back, and still wait here.
    left: usize,
    /// Why the first message that was left could not be sent back.
    #[schema(required)]
    reason: Option<String>,
    /// How many messages went to each backlog.
    to: BTreeMap<String, usize>,
}

/// Send dead letters back to where they came from.
#[utoipa::path(
    post, path = "/api/backlogs/{id}/send-back", operation_id = "sendBack", tag = "backlogs",
    params(("id" = String, Path, description = "The ID that the list gives.")),
    request_body = SendBack,
    responses((status = 200, description = "What was sent back, and what was left.", body = SendBackReport)),
)]
async fn send_back(
    by: Administrator,
    State(office): State<Office>,
    Segments(id): Segments<String>,
    Body(request): Body<SendBack>,
) -> Result<Json<SendBackReport>, ApiError> {
    let only = request.message.as_deref().map(read_id).transpose()?;
    let change = async move |office: Office, by: Administrator| {
        let (title, mut report) = (find(&office, &id).await?.title, SendBackReport::default());
        if matches!(title, Title::Scheduled) {
            return Err(ApiError::bad_request("scheduled messages are not dead letters; use send-now to send one"));
        }
        let owners = office.present_owners().await?;
        // A message that is dead-lettered again meanwhile has a newer ID, so it is not sent back a second time.
        for (owner, newest) in office.on_all(&owners, NewestId {}).await? {
            let (mut next, last, most) = only.map_or((Some(MessageId(0)), newest, BATCH), |id| (Some(id), id, 1));
            while let Some(from) = next.filter(|&from| from <= last) {
                let mut letters;
                (letters, next) = read(&office, owner, &title.id(), from, most).await?;
                letters.retain(|letter| letter.id <= last);
                let ids = return_to_origins(&office, &title, &letters, &mut report).await?;
                office.query(owner, RemoveWaiting { backlog: title.id(), ids }).await?;
            }
        }
        if only.is_some() && report.sent + report.left == 0 {
            return Err(not_waiting());
        }
        office.commit(&owners).await?;
        by.audit(format_args!("sent dead letters back from {}: {:?}", title.place(), report.to));
        Ok(Json(report))
    };
    office.change(by, change).await
}

/// Publishes dead letters to where they came from, and returns the IDs of those that arrived and so may be removed
/// here.
async fn return_to_origins(
    office: &Office,
    title: &Title,
    letters: &[PeekedMessage],
    report: &mut SendBackReport,
) -> Result<Vec<MessageId>, ApiError> {
    let start = |letter: &PeekedMessage| {
        let mut bytes = Vec::new();
        let origin = origin_of(*letter.message.view(), title, &mut bytes)?;
        let place = origin.to_string();
        Some((place, office.controls.request(move |admin, it| admin.send_back(&origin, Message::trusted(&bytes), it))))
    };
    let mut sent = Vec::new();
    for (letter, request) in letters.iter().zip(Vec::from_iter(letters.iter().map(start))) {
        let reason = match request {
            None => NO_ORIGIN.into(),
            Some((place, outcome)) => match outcome.await? {
                Ok(Reply::Count(1..)) => {
                    sent.push(letter.id);
                    *report.to.entry(place).or_default() += 1;
                    continue;
                }
                Ok(_) => format!("{place} is gone; make it again, or remove the message"),
                Err(error) => format!("{place}: {error}"),
            },
        };
        report.left += 1;
        report.reason.get_or_insert(reason);
    }
    report.sent += sent.len();
    Ok(sent)
}
