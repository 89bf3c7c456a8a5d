//! `/api/families`, `/api/subscriptions`, `/api/last-values` and `/api/tail`

use std::collections::HashMap;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Office;
use super::auth::{Administrator, Monitor};
use super::connections::read_id;
use super::error::ApiError;
use super::message::{Detail, MAX_REPLY_BYTES, from_hex, hex};
use super::page::{Listing, Page, Params};
use super::survey::rounded;
use crate::access::random_bytes;
use crate::address::{Channel, ChannelSet, Filter, Pattern, Subject};
use crate::broker::SubscriptionRow;

pub fn routes() -> Router<Office> {
    Router::new()
        .route("/api/families", get(families))
        .route("/api/subscriptions", get(subscriptions))
        .route("/api/last-values", get(last_values).delete(forget))
        .route("/api/tail", get(tail))
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Query {
    pattern: Option<String>,
    channel: bool,
    connection: Option<String>,
    after: Option<String>,
    tail: Option<String>,
}

impl Query {
    /// Without a pattern, everything.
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

async fn families(_: Monitor, State(office): State<Office>, page: Page) -> Result<Json<Listing<Value>>, ApiError> {
    let mut all = HashMap::new();
    for (shard, rows) in office.controls.shards().zip(office.on_all(|it| it.broker.families()).await?) {
        for row in rows {
            let (kind, name) = match row.name {
                (true, bytes) => (
                    "channel",
                    <[u8; 4]>::try_from(&*bytes).map(Channel::trusted).map(|it| it.to_string()).unwrap_or_default(),
                ),
                (false, bytes) => ("subject", Subject::trusted(&bytes).to_string()),
            };
            // Only the inboxes, which count as one family, are on several shards.
            let (_, messages, bytes) = all.entry((name, kind)).or_insert((shard, 0.0, 0.0));
            (*messages, *bytes) = (*messages + row.message_rate, *bytes + row.byte_rate);
        }
    }
    let mut all = Vec::from_iter(all.into_iter().filter(|((name, _), _)| page.matches(&[name])));
    all.sort_by(|(a, (_, a_rate, _)), (b, (_, b_rate, _))| b_rate.total_cmp(a_rate).then_with(|| a.cmp(b)));
    Ok(Json(page.of(all.into_iter()).map(|((name, kind), (shard, messages, bytes))| {
        json!({ "name": name, "kind": kind, "shard": shard.0, "message_rate": rounded(messages), "byte_rate": rounded(bytes) })
    })))
}

async fn subscriptions(
    _: Monitor,
    State(office): State<Office>,
    page: Page,
    Params(query): Params<Query>,
) -> Result<Json<Listing<Value>>, ApiError> {
    let (connection, mut listing) = (query.connection.as_deref().map(read_id).transpose()?, Listing::default());
    let source = |row: &SubscriptionRow| match row.source() {
        // An inbox's word is its user's secret.
        Ok(Filter::Subjects(pattern)) if pattern.literal_start().starts_with("_INBOX.") => {
            ("subjects", "_INBOX.…".into())
        }
        Ok(Filter::Subjects(pattern)) => ("subjects", pattern.to_string()),
        Ok(Filter::Channels(set)) => ("channels", set.to_string()),
        Err(queue) => ("queue", queue.into()),
    };
    let take = |_, (row, name): (SubscriptionRow, Option<std::sync::Arc<str>>)| {
        let durable = row.durable.as_ref().map(|it| &*it.name.name);
        let others = [name.as_deref(), row.group(), durable, Some(&row.user.name)].map(Option::unwrap_or_default);
        if connection.is_none_or(|id| id == row.connection)
            && (page.matches(&others) || page.matches(&[&source(&row).1]))
        {
            page.add(&mut listing, || {
                let (kind, filter) = source(&row);
                json!({
                    "connection": row.connection.to_string(),
                    "name": name,
                    "user": row.user.name,
                    "kind": kind,
                    "filter": filter,
                    "group": row.group(),
                    "durable": durable,
                    "delivered": row.delivered,
                    "unacknowledged": row.unacknowledged,
                })
            });
        }
    };
    office.scan(|sessions, from| sessions.survey_subscriptions(from), take).await?;
    Ok(Json(listing))
}

async fn last_values(
    by: Administrator,
    State(office): State<Office>,
    page: Page,
    Params(query): Params<Query>,
    Params(detail): Params<Detail>,
) -> Result<Json<Value>, ApiError> {
    let (filter, mut all) = (query.filter()?, Vec::new());
    let after = from_hex(query.after.as_deref().unwrap_or_default());
    let after =
        after.ok_or_else(|| ApiError::bad_request("the parameter after: give the `next` of an earlier reply"))?;
    for shard in office.controls.shards() {
        // One more than is asked for shows whether there is another page.
        let (mut next, mut due) = (Some(after.clone().into_boxed_slice()), page.limit + 1);
        while let Some(after) = next.filter(|_| due > 0) {
            let filter = filter.clone();
            let part =
                office.controls.visit(shard, move |it| it.broker.survey_last_values(&filter, &after, due)).await?;
            (next, due) = (part.next, due - part.rows.len());
            all.extend(part.rows);
        }
    }
    all.sort_by(|a, b| a.message.address_bytes().cmp(&b.message.address_bytes()));
    let mut bytes = 0;
    let fitting = all.iter().take(page.limit).take_while(|value| {
        let has_room = bytes < MAX_REPLY_BYTES;
        bytes += detail.size_of(&value.message.parcel());
        has_room
    });
    let items = Vec::from_iter(fitting.map(|value| detail.view(&value.message.parcel())));
    by.did(format_args!("read {} last value(s) of {:?}", items.len(), filter.to_string()));
    let last = all[..items.len()].last().filter(|_| items.len() < all.len());
    Ok(Json(json!({ "next": last.map(|value| hex(value.message.address_bytes().1)), "items": items })))
}

async fn forget(
    by: Administrator,
    State(office): State<Office>,
    Params(query): Params<Query>,
) -> Result<StatusCode, ApiError> {
    query.pattern.as_ref().ok_or_else(|| ApiError::bad_request("the parameter pattern is missing; write * for all"))?;
    let filter = query.filter()?;
    let change = async move |office: Office, by: Administrator| {
        let what = format!("deleted the last values of {:?}", filter.to_string());
        office.on_all(move |it| it.broker.forget_as_operator(&filter)).await?;
        office.commit().await?;
        by.did(what);
        Ok(StatusCode::NO_CONTENT)
    };
    office.change(by, change).await
}

async fn tail(
    by: Administrator,
    State(office): State<Office>,
    Params(query): Params<Query>,
    Params(detail): Params<Detail>,
) -> Result<Json<Value>, ApiError> {
    let filter = query.filter()?;
    let id = match &query.tail {
        Some(id) => from_hex(id).and_then(|bytes| bytes.try_into().ok()),
        None => Some(random_bytes()),
    };
    let id = id.ok_or_else(|| ApiError::bad_request("the parameter tail: give the `tail` of an earlier reply"))?;
    let pattern = filter.to_string();
    let catches = office.on_all(move |it| it.broker.empty_tap(u64::from_le_bytes(id), filter)).await?;
    if catches.iter().any(|catch| catch.is_new) {
        by.did(format_args!("started a tail of {pattern:?}"));
    }
    let mut messages = Vec::from_iter(catches.iter().flat_map(|catch| &catch.messages));
    messages.sort_by_key(|(at, _)| *at);
    let items = messages.into_iter().map(|(at, message)| {
        let mut view = detail.view(&message.parcel());
        view["at"] = office.timestamp(*at).into();
        view
    });
    let is_partial = catches.iter().any(|catch| catch.is_partial);
    Ok(Json(json!({ "tail": hex(&id), "items": Vec::from_iter(items), "sampled": is_partial })))
}
