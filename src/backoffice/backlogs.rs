//! Lists, shows and deletes backlogs at `/api/backlogs`: the queues of subjects, durable subscriptions, AMQP queues,
//! and the scheduled messages. The messages in them are left to `waiting`.

use std::cmp::Reverse;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Office;
use super::auth::{Administrator, Monitor};
use super::error::ApiError;
use super::page::{Listing, Page, Params, Segments};
use super::queries::{FindBacklog, ListBacklogs};
use super::query::Target;
use super::shards::rounded;
use crate::catalog::DurableId;
use crate::catalog::Request;
use crate::partition::{BacklogId, BacklogRow, Title};

pub fn routes() -> OpenApiRouter<Office> {
    OpenApiRouter::default().routes(routes!(list)).routes(routes!(show, delete))
}

#[derive(Clone, Copy, Default, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[schema(default = "waiting")]
pub enum Sort {
    #[default]
    Waiting,
    Name,
    Bytes,
    Oldest,
    InRate,
    Consumers,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[schema(as = BacklogKind)]
pub enum Kind {
    /// The queue of a subject
    Queue,
    /// A durable subscription
    Durable,
    /// An AMQP queue
    Amqp,
    /// The messages that are to be routed later
    Scheduled,
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(default)]
#[into_params(parameter_in = Query)]
struct Query {
    #[param(inline)]
    sort: Sort,
    /// Keeps only the backlogs of this kind.
    #[param(inline)]
    kind: Option<Kind>,
    /// Keeps only the backlogs that have exactly this name.
    name: Option<String>,
}

/// A subject's queue, a durable subscription, an AMQP queue, or all the scheduled messages. The first and the last
/// exist only while they have messages.
#[derive(Serialize, ToSchema)]
#[schema(as = Backlog)]
pub struct BacklogView {
    id: String,
    kind: Kind,
    name: String,
    /// The user who owns a durable subscription.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    user: Option<String>,
    /// The pattern of a durable subscription.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pattern: Option<String>,
    /// The virtual host of an AMQP queue.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    virtual_host: Option<String>,
    /// Whether an AMQP queue outlasts a restart.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    durable: Option<bool>,
    waiting: u64,
    waiting_bytes: u64,
    /// The waiting messages that are scheduled or backing off.
    delayed: u64,
    /// When the first of those is due, or null if there is none.
    #[schema(required)]
    next_due_at: Option<u64>,
    /// The waiting messages that are held only because an older one has their order key.
    behind_key: u64,
    unacknowledged: usize,
    /// The dead letters, and the messages from the bridge, that are on their way to another backlog.
    leaving: usize,
    consumers: usize,
    /// The transient messages that it had no room for, and that no subscriber has been told of.
    missed: u64,
    /// The age of the oldest waiting message that is not delayed, or null if there is none.
    #[schema(required)]
    oldest_seconds: Option<f64>,
    /// Whether that message is from before the broker started, or its partition last changed its leader, and so at least that old.
    oldest_is_before_start: bool,
    in_rate: f64,
    out_rate: f64,
    #[schema(required)]
    max_messages: Option<u64>,
    #[schema(required)]
    max_bytes: Option<u64>,
}

fn kind_of(title: &Title) -> Kind {
    match title {
        Title::Subject(_) => Kind::Queue,
        Title::Durable(_) => Kind::Durable,
        Title::Queue(_) => Kind::Amqp,
        Title::Scheduled => Kind::Scheduled,
    }
}

pub fn view(office: &Office, row: &BacklogRow) -> BacklogView {
    let mut view = BacklogView {
        id: match row.title.id() {
            BacklogId::Subject(subject) => format!("s{}", hex::encode(subject)),
            BacklogId::Numbered(id) => format!("n{}", id.0),
        },
        kind: kind_of(&row.title),
        name: row.title.name().into(),
        user: None,
        pattern: None,
        virtual_host: None,
        durable: None,
        waiting: row.waiting,
        waiting_bytes: row.waiting_bytes,
        delayed: row.delayed,
        next_due_at: row.next_due.map(|due| due.0),
        behind_key: row.behind_key,
        unacknowledged: row.unacknowledged,
        leaving: row.leaving,
        consumers: row.consumers,
        missed: row.missed,
        oldest_seconds: row.oldest_seconds(office.now()),
        oldest_is_before_start: row.oldest.is_some_and(|it| !it.is_known),
        in_rate: rounded(row.in_rate),
        out_rate: rounded(row.out_rate),
        max_messages: row.max_messages,
        max_bytes: row.max_bytes,
    };
    match &row.title {
        Title::Subject(_) | Title::Scheduled => {}
        Title::Durable(it) => {
            (view.user, view.pattern) = (Some(it.name.user.to_string()), Some(it.pattern.as_str().into()))
        }
        Title::Queue(it) => {
            (view.virtual_host, view.durable) = (Some(it.resource.host.to_string()), Some(it.is_durable))
        }
    }
    view
}

/// Returns the backlogs that are not empty and that a monitor may see, the largest first. The scheduled messages are
/// left out, since alarms and alerts would take them for a backlog that nobody consumes.
pub async fn largest(office: &Office, owners: &[Target]) -> Result<Vec<BacklogRow>, ApiError> {
    gather(office, owners, Sort::Waiting, true, |title| !title.is_in_inbox() && !matches!(title, Title::Scheduled))
        .await
}

/// Reads one partition's shares of the backlogs in bounded parts. It starts again if the owner changes meanwhile.
async fn shares_of(office: &Office, owner: Target, only_busy: bool) -> Result<Vec<BacklogRow>, ApiError> {
    let (mut rows, mut next, mut last_boot) = (Vec::new(), Some(0), None);
    while let Some(from) = next {
        let Some((boot, part)) = office.query_if_there(owner, ListBacklogs { from, only_busy }).await? else { break };
        if last_boot.replace(boot).is_some_and(|last| last != boot) {
            (rows, next) = (Vec::new(), Some(0));
        } else {
            rows.extend(part.rows);
            next = part.next.filter(|&next| next > from);
        }
    }
    Ok(rows)
}

/// Collects the wanted backlogs from the owners, adds up their shares of each, and sorts them.
async fn gather(
    office: &Office,
    owners: &[Target],
    by: Sort,
    only_busy: bool,
    is_wanted: impl Fn(&Title) -> bool,
) -> Result<Vec<BacklogRow>, ApiError> {
    let (mut rows, mut places) = (Vec::<BacklogRow>::new(), HashMap::default());
    for &owner in owners {
        for row in shares_of(office, owner, only_busy).await?.into_iter().filter(|row| is_wanted(&row.title)) {
            let place = *places.entry(row.title.id()).or_insert(rows.len());
            match rows.get_mut(place) {
                Some(known) => known.merge(&row),
                None => rows.push(row),
            }
        }
    }
    let size = |row: &BacklogRow| match by {
        Sort::Waiting => (row.waiting, row.unacknowledged as u64),
        Sort::Name => (0, 0),
        Sort::Bytes => (row.waiting_bytes, 0),
        Sort::Oldest => (row.oldest.map_or(0, |it| if it.is_known { u64::MAX - it.at.0 } else { u64::MAX }), 0),
        Sort::InRate => (row.in_rate.ceil() as u64, 0),
        Sort::Consumers => (row.consumers as u64, 0),
    };
    rows.sort_by(|a, b| Reverse(size(a)).cmp(&Reverse(size(b))).then_with(|| a.title.name().cmp(b.title.name())));
    Ok(rows)
}

/// List the subjects' queues, durable subscriptions and AMQP queues, and the backlog of scheduled messages.
#[utoipa::path(
    get, path = "/api/backlogs", operation_id = "listBacklogs", tag = "backlogs",
    security(("basic" = ["monitor"]), ("session" = ["monitor"])),
    params(Page, Query),
    responses((status = 200, description = "One page of the list.", body = inline(Listing<BacklogView>))),
)]
async fn list(
    by: Monitor,
    State(office): State<Office>,
    page: Page,
    Params(query): Params<Query>,
) -> Result<Json<Listing<BacklogView>>, ApiError> {
    let is_wanted = |title: &Title| {
        let others = match title {
            Title::Subject(_) | Title::Scheduled => ["", ""],
            Title::Durable(it) => [&it.name.user, it.pattern.as_str()],
            Title::Queue(it) => [&it.resource.host, ""],
        };
        (by.is_administrator || !title.is_in_inbox())
            && query.kind.is_none_or(|kind| kind == kind_of(title))
            && query.name.as_ref().is_none_or(|name| name == title.name())
            && (page.matches(&[title.name()]) || page.matches(&others))
    };
    let rows = gather(&office, &office.owners().await?, query.sort, false, is_wanted).await?;
    Ok(Json(page.of(rows.iter()).map(|row| view(&office, row))))
}

pub async fn find(office: &Office, id: &str) -> Result<BacklogRow, ApiError> {
    let id = match id.split_at_checked(1) {
        Some(("s", subject)) => hex::decode(subject).ok().map(|subject| BacklogId::Subject(subject.into())),
        Some(("n", number)) => number.parse().ok().map(|number| BacklogId::Numbered(DurableId(number))),
        _ => None,
    };
    let id = id.ok_or_else(|| ApiError::bad_request("that is not a backlog's ID; take one from /api/backlogs"))?;
    let shares = office.on_all(&office.owners().await?, FindBacklog { id }).await?;
    let whole = shares.into_iter().flat_map(|(_, shares)| shares).reduce(|mut whole, share| {
        whole.merge(&share);
        whole
    });
    let gone = "there is no such backlog: it has been deleted, or is empty and exists only while it has messages; list \
                those that there are";
    whole.ok_or_else(|| ApiError::new(StatusCode::NOT_FOUND, gone))
}

/// Show a backlog.
#[utoipa::path(
    get, path = "/api/backlogs/{id}", operation_id = "getBacklog", tag = "backlogs",
    security(("basic" = ["monitor"]), ("session" = ["monitor"])),
    params(("id" = String, Path, description = "The ID that the list gives.")),
    responses((status = 200, description = "The backlog.", body = BacklogView)),
)]
async fn show(
    _: Monitor,
    State(office): State<Office>,
    Segments(id): Segments<String>,
) -> Result<Json<BacklogView>, ApiError> {
    Ok(Json(view(&office, &find(&office, &id).await?)))
}

/// Delete a backlog and its messages.
#[utoipa::path(
    delete, path = "/api/backlogs/{id}", operation_id = "deleteBacklog", tag = "backlogs",
    params(("id" = String, Path, description = "The ID that the list gives.")),
    responses((status = 204, description = "The change is made.")),
)]
async fn delete(
    by: Administrator,
    State(office): State<Office>,
    Segments(id): Segments<String>,
) -> Result<StatusCode, ApiError> {
    let change = async move |office: Office, by: Administrator| {
        let BacklogRow { title, waiting, .. } = find(&office, &id).await?;
        match title.clone() {
            Title::Subject(_) | Title::Scheduled => _ = super::waiting::purge_all(&office, title.id()).await?,
            Title::Durable(durable) => _ = office.controls.ask(Request::Delete(durable.name.clone())).await??,
            Title::Queue(queue) => _ = office.controls.request(|admin, it| admin.delete_queue(queue, it)).await??,
        }
        by.audit(format_args!("deleted {}, with {waiting} waiting message(s)", title.place()));
        Ok(StatusCode::NO_CONTENT)
    };
    office.change(by, change).await
}
