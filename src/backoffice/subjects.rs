//! Shows what passes through subjects and channels: `/api/families`, `/api/subscriptions`, `/api/last-values` and
//! `/api/tail`. The shards keep the data; this module merges and pages it.

use std::collections::HashMap;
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
use super::connections::read_id;
use super::error::ApiError;
use super::message::{Detail, MAX_REPLY_BYTES, MessageView, Messages};
use super::page::{Cursor, Listing, Page, Params};
use super::queries::{EmptyTap, ForgetLastValues, ListFamilies, ListLastValues, ListSubscriptions};
use super::shards::rounded;
use crate::access::random_bytes;
use crate::address::{Channel, ChannelSet, Filter, Pattern, Subject};
use crate::connections::SubscriptionRow;

pub fn routes() -> OpenApiRouter<Office> {
    OpenApiRouter::default()
        .routes(routes!(families))
        .routes(routes!(subscriptions))
        .routes(routes!(last_values, forget))
        .routes(routes!(tail))
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(default)]
#[into_params(parameter_in = Query)]
struct FilterQuery {
    /// A subject pattern, or with `channel` a channel set.
    #[param(default = "*")]
    pattern: Option<String>,
    /// Whether the pattern is a channel set.
    #[param(default = false)]
    channel: bool,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct SubscriptionQuery {
    /// Keeps only the subscriptions of the connection with this ID.
    connection: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct TailQuery {
    /// The `tail` of the first reply, to go on with that tail. The pattern must be the same.
    tail: Option<String>,
}

/// The traffic of one family of subjects, or of one channel.
#[derive(Serialize, ToSchema)]
struct Family {
    name: String,
    kind: FamilyKind,
    /// The node of a cluster that leads its partition.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    node: Option<String>,
    /// The shard, or in a cluster the partition, that owns it.
    shard: usize,
    message_rate: f64,
    byte_rate: f64,
}

#[derive(PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum FamilyKind {
    Channel,
    Subject,
}

/// A subscription, or an AMQP consumer.
#[derive(Serialize, ToSchema)]
struct Subscription {
    connection: String,
    /// The name of the connection, if it has one.
    #[schema(required)]
    name: Option<Arc<str>>,
    user: Arc<str>,
    kind: SubscriptionKind,
    /// A pattern, a channel set, or the name of an AMQP queue.
    filter: String,
    #[schema(required)]
    group: Option<String>,
    #[schema(required)]
    durable: Option<String>,
    delivered: u64,
    unacknowledged: usize,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum SubscriptionKind {
    Subjects,
    Channels,
    Queue,
}

/// The messages that a tail has caught since the previous request.
#[derive(Serialize, ToSchema)]
struct Tail {
    /// The ID to send with the next request.
    tail: String,
    items: Vec<MessageView>,
    /// Whether some messages were left out.
    sampled: bool,
}

impl FilterQuery {
    /// Reads the filter. Without a pattern, it matches every subject or every channel.
    fn filter(&self) -> Result<Filter, ApiError> {
        match (self.pattern.as_deref().unwrap_or("*"), self.channel) {
            (pattern, false) => Pattern::new(pattern)
                .or_else(|error| Pattern::of_subject(pattern.as_bytes(), false).ok_or(error))
                .map(Into::into)
                .map_err(ApiError::bad_request),
            (set, true) => {
                let set = if set == "*" { "0x01-0xff" } else { set };
                set.parse::<ChannelSet>().map(Into::into).map_err(ApiError::bad_request)
            }
        }
    }
}

/// List the busiest families and channels, from samples of the traffic.
#[utoipa::path(
    get, path = "/api/families", operation_id = "listFamilies", tag = "subjects",
    security(("basic" = ["monitor"]), ("session" = ["monitor"])),
    params(Page),
    responses((status = 200, description = "One page of the list.", body = inline(Listing<Family>))),
)]
async fn families(_: Monitor, State(office): State<Office>, page: Page) -> Result<Json<Listing<Family>>, ApiError> {
    let mut all = HashMap::new();
    for (owner, rows) in office.on_all(&office.owners().await?, ListFamilies {}).await? {
        let place = (office.locate(owner).await?, owner.shard);
        for row in rows {
            let (kind, name) = match row.name {
                (true, bytes) => (
                    FamilyKind::Channel,
                    <[u8; 4]>::try_from(&*bytes).map(Channel::trusted).map(|it| it.to_string()).unwrap_or_default(),
                ),
                (false, bytes) if str::from_utf8(&bytes).is_err() => continue,
                (false, bytes) => (FamilyKind::Subject, Subject::trusted(&bytes).to_string()),
            };
            // Only the inboxes, which count as one family, are on several shards.
            let (_, messages, bytes) = all.entry((name, kind)).or_insert((place, 0.0, 0.0));
            (*messages, *bytes) = (*messages + row.message_rate, *bytes + row.byte_rate);
        }
    }
    let mut all = Vec::from_iter(all.into_iter().filter(|((name, _), _)| page.matches(&[name])));
    all.sort_by(|(a, (_, a_rate, _)), (b, (_, b_rate, _))| b_rate.total_cmp(a_rate).then_with(|| a.cmp(b)));
    Ok(Json(page.of(all.into_iter()).map(|((name, kind), ((node, shard), messages, bytes))| Family {
        name,
        kind,
        node: office.name_of(node),
        shard: shard.index(),
        message_rate: rounded(messages),
        byte_rate: rounded(bytes),
    })))
}

/// List the subscriptions and AMQP consumers.
#[utoipa::path(
    get, path = "/api/subscriptions", operation_id = "listSubscriptions", tag = "subjects",
    security(("basic" = ["monitor"]), ("session" = ["monitor"])),
    params(Page, SubscriptionQuery),
    responses((status = 200, description = "One page of the list.", body = inline(Listing<Subscription>))),
)]
async fn subscriptions(
    _: Monitor,
    State(office): State<Office>,
    page: Page,
    Params(query): Params<SubscriptionQuery>,
) -> Result<Json<Listing<Subscription>>, ApiError> {
    let (connection, mut listing) = (query.connection.as_deref().map(read_id).transpose()?, Listing::default());
    let source = |row: &SubscriptionRow| match row.source() {
        // The word after `_INBOX` is its user's secret, so it is not shown.
        Ok(Filter::Subjects(pattern)) if pattern.literal_start().starts_with("_INBOX.") => {
            (SubscriptionKind::Subjects, "_INBOX.…".into())
        }
        Ok(Filter::Subjects(pattern)) => (SubscriptionKind::Subjects, pattern.to_string()),
        Ok(Filter::Channels(set)) => (SubscriptionKind::Channels, set.to_string()),
        Err(queue) => (SubscriptionKind::Queue, queue.into()),
    };
    let take = |_, (name, row): (Option<Arc<str>>, SubscriptionRow)| {
        let durable = row.durable.as_ref().map(|it| &*it.name.name);
        let others = [name.as_deref(), row.group(), durable, Some(&row.user)].map(Option::unwrap_or_default);
        if connection.is_none_or(|id| id == row.connection)
            && (page.matches(&others) || page.matches(&[&source(&row).1]))
        {
            page.add(&mut listing, || {
                let (kind, filter) = source(&row);
                Subscription {
                    connection: row.connection.to_string(),
                    name: name.clone(),
                    user: row.user.clone(),
                    kind,
                    filter,
                    group: row.group().map(Into::into),
                    durable: durable.map(Into::into),
                    delivered: row.delivered,
                    unacknowledged: row.unacknowledged,
                }
            });
        }
    };
    office.scan(&office.homes(), |from| ListSubscriptions { from }, take).await?;
    Ok(Json(listing))
}

/// Read last values, in the order of their addresses.
#[utoipa::path(
    get, path = "/api/last-values", operation_id = "listLastValues", tag = "subjects",
    params(FilterQuery, Cursor, Detail),
    responses((status = 200, description = "One page of last values.", body = Messages)),
)]
async fn last_values(
    by: Administrator,
    State(office): State<Office>,
    Params(page): Params<Cursor>,
    Params(query): Params<FilterQuery>,
    Params(detail): Params<Detail>,
) -> Result<Json<Messages>, ApiError> {
    let (filter, mut all) = (query.filter()?, Vec::new());
    let after = hex::decode(page.after.as_deref().unwrap_or_default());
    let after = after.map_err(|_| ApiError::bad_request("the parameter after: give the `next` of an earlier reply"))?;
    for owner in office.owners().await? {
        // One more than is asked for shows whether there is another page.
        let (mut next, mut due) = (Some(after.clone().into_boxed_slice()), page.limit + 1);
        while let Some(after) = next.filter(|_| due > 0) {
            let part = office.query(owner, ListLastValues { filter: filter.clone(), after, most: due }).await?;
            (next, due) = (part.next, due.saturating_sub(part.rows.len()));
            all.extend(part.rows);
        }
        all.sort_by(|a, b| a.message.address_bytes().cmp(&b.message.address_bytes()));
        all.truncate(page.limit + 1);
    }
    let mut bytes = 0;
    let fitting = all.iter().take(page.limit).take_while(|value| {
        let has_room = bytes < MAX_REPLY_BYTES;
        bytes += detail.size_of(&value.message.view());
        has_room
    });
    let items = Vec::from_iter(fitting.map(|value| detail.view(&value.message.view())));
    by.audit(format_args!("read {} last value(s) of {:?}", items.len(), filter.to_string()));
    let last = all[..items.len()].last().filter(|_| items.len() < all.len());
    Ok(Json(Messages { next: last.map(|value| hex::encode(value.message.address_bytes().1)), items }))
}

/// Delete the last values that match.
#[utoipa::path(
    delete, path = "/api/last-values", operation_id = "deleteLastValues", tag = "subjects",
    params(
        ("pattern" = String, Query, description = "A subject pattern or a channel set. Write * for all."),
        ("channel" = Option<bool>, Query, description = "Whether the pattern is a channel set."),
    ),
    responses((status = 204, description = "The change is made.")),
)]
async fn forget(
    by: Administrator,
    State(office): State<Office>,
    Params(query): Params<FilterQuery>,
) -> Result<StatusCode, ApiError> {
    query.pattern.as_ref().ok_or_else(|| ApiError::bad_request("the parameter pattern is missing; write * for all"))?;
    let filter = query.filter()?;
    let change = async move |office: Office, by: Administrator| {
        let what = format!("deleted the last values of {:?}", filter.to_string());
        let owners = office.present_owners().await?;
        office.on_all(&owners, ForgetLastValues { filter }).await?;
        office.commit(&owners).await?;
        by.audit(what);
        Ok(StatusCode::NO_CONTENT)
    };
    office.change(by, change).await
}

/// Start a tail, or get what it has caught since the previous request.
#[utoipa::path(
    get, path = "/api/tail", operation_id = "tail", tag = "subjects",
    params(FilterQuery, Detail, TailQuery),
    responses((status = 200, description = "The messages that were caught.", body = Tail)),
)]
async fn tail(
    by: Administrator,
    State(office): State<Office>,
    Params(query): Params<FilterQuery>,
    Params(TailQuery { tail }): Params<TailQuery>,
    Params(detail): Params<Detail>,
) -> Result<Json<Tail>, ApiError> {
    let filter = query.filter()?;
    let id = match &tail {
        Some(id) => hex::FromHex::from_hex(id).ok(),
        None => Some(random_bytes()),
    };
    let id = id.ok_or_else(|| ApiError::bad_request("the parameter tail: give the `tail` of an earlier reply"))?;
    let pattern = filter.to_string();
    let catches = office.on_all(&office.owners().await?, EmptyTap { id: u64::from_le_bytes(id), filter }).await?;
    if catches.iter().any(|(_, catch)| catch.is_new) {
        by.audit(format_args!("started a tail of {pattern:?}"));
    }
    let mut messages = Vec::from_iter(catches.iter().flat_map(|(_, catch)| &catch.messages));
    messages.sort_by_key(|(at, _)| *at);
    let items = messages.into_iter().map(|(at, message)| {
        let mut view = detail.view(&message.view());
        view.at = Some(office.timestamp(*at));
        view
    });
    let is_partial = catches.iter().any(|(_, catch)| catch.is_partial);
    Ok(Json(Tail { tail: hex::encode(id), items: items.collect(), sampled: is_partial }))
}
