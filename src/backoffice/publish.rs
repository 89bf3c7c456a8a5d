//! Publishes one message for an administrator, at `/api/publish`. It encodes the message, and leaves routing and
//! storing to the shards.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Office;
use super::auth::Administrator;
use super::error::ApiError;
use super::json::Body;
use crate::access::{Hint, User};
use crate::address::{Address, Channel, Subject};
use crate::catalog::Reply;
use crate::config::{some_duration, some_level};
use crate::message::schedule::Request;
use crate::message::{
    Choices, DELAY_HEADER, DELIVER_AT_HEADER, Draft, Headers, Level, Message, ORDER_KEY_HEADER, SCHEDULE_ID_HEADER,
};

pub fn routes() -> OpenApiRouter<Office> {
    OpenApiRouter::default().routes(routes!(publish))
}

/// A message to publish. It needs a subject or a channel. Policies decide the choices that are left out.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Publication {
    subject: Option<String>,
    channel: Option<String>,
    payload: Option<String>,
    /// The payload in base64, in place of payload.
    payload_base64: Option<String>,
    #[serde(default)]
    headers: BTreeMap<String, String>,
    persistent: Option<bool>,
    queue: Option<bool>,
    latest: Option<bool>,
    #[serde(default, deserialize_with = "some_level")]
    #[schema(value_type = u8, maximum = 9)]
    qos: Option<Level>,
    #[serde(default, deserialize_with = "some_level")]
    #[schema(value_type = u8, maximum = 9)]
    priority: Option<Level>,
    #[serde(default, deserialize_with = "some_duration")]
    #[schema(value_type = String, examples("30s"))]
    ttl: Option<Duration>,
    /// How long to wait before the message is routed.
    #[schema(examples("10m"))]
    delay: Option<String>,
    /// When to route the message, in RFC 3339 with a zone, in place of delay.
    #[schema(examples("2030-01-31T09:00:00Z"))]
    at: Option<String>,
    /// The message replaces the scheduled one that has its address and this ID.
    schedule_id: Option<String>,
    /// Of a backlog's messages with this key, only the oldest is ever with a receiver.
    order_key: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Published {
    /// How many backlogs have taken the message. That is 1 if it is scheduled.
    backlogs: u64,
}

impl Publication {
    fn encode(&self, max_payload: usize) -> Result<Vec<u8>, Box<dyn std::error::Error>> {
        let address: Address<'_> = match (&self.subject, &self.channel) {
            (Some(subject), None) => Subject::new(subject)?.into(),
            (None, Some(channel)) => channel.parse::<Channel>()?.into(),
            _ => return Err("a message needs either a subject or a channel; give it one of the two".into()),
        };
        let payload = match (&self.payload, &self.payload_base64) {
            (text, None) => text.clone().unwrap_or_default().into_bytes(),
            (None, Some(text)) => {
                BASE64_STANDARD.decode(text).map_err(|_| "payload_base64 is not base64; correct it")?
            }
            _ => return Err("payload and payload_base64 are both there; leave one out".into()),
        };
        if payload.len() > max_payload {
            return Err(
                format!("the payload is over {max_payload} bytes; shorten it, or raise limits.max_payload").into()
            );
        }
        let (mut headers, mut bytes) = (Headers::new(), Vec::new());
        self.headers.iter().try_for_each(|(name, value)| headers.append(name, value))?;
        for (name, value) in [
            (DELAY_HEADER, &self.delay),
            (DELIVER_AT_HEADER, &self.at),
            (SCHEDULE_ID_HEADER, &self.schedule_id),
            (ORDER_KEY_HEADER, &self.order_key),
        ] {
            value.iter().try_for_each(|value| headers.append(name, value))?;
        }
        let choices = Choices::default()
            .maybe(Choices::with_persistent, self.persistent)
            .maybe(Choices::with_queue, self.queue)
            .maybe(Choices::with_latest, self.latest)
            .maybe(Choices::with_qos, self.qos)
            .maybe(Choices::with_priority, self.priority)
            .maybe(Choices::with_ttl, self.ttl);
        Draft { choices, headers: headers.as_ref(), ..Draft::new(address, &payload) }.encode(&mut bytes);
        Ok(bytes)
    }
}

/// Refuses to schedule a message that would be dropped when it is due, since its user's write list counts then.
fn check_schedule(message: Message<'_>, user: &User) -> Result<(), ApiError> {
    let is_scheduled = Request::read(message.headers().fields()).map_err(ApiError::bad_request)?.is_some();
    if is_scheduled && !user.write.allows(message.address(), &mut Hint::default()) {
        let (name, address) = (&user.name, message.address().to_string());
        let why =
            format!("user {name:?} may not write to {address:?}, which scheduling needs; add it to the write list");
        return Err(ApiError::forbidden(why));
    }
    Ok(())
}

/// Publish a message, now or later.
#[utoipa::path(
    post, path = "/api/publish", operation_id = "publish", tag = "subjects",
    request_body = Publication,
    responses((status = 200, description = "The message is published.", body = Published)),
)]
async fn publish(
    by: Administrator,
    State(office): State<Office>,
    Body(fields): Body<Publication>,
) -> Result<Json<Published>, ApiError> {
    let max_payload = office.look(|broker| broker.limits().max_payload).await?;
    let bytes = fields.encode(max_payload).map_err(ApiError::bad_request)?;
    check_schedule(Message::trusted(&bytes), by.user())?;
    let change = async move |office: Office, by: Administrator| {
        let what = format!("published a message to {:?}", Message::trusted(&bytes).address().to_string());
        let user = by.name().clone();
        let response = office.controls.request(move |admin, it| admin.publish(Message::trusted(&bytes), &user, it));
        let backlogs = if let Reply::Count(backlogs) = response.await?? { backlogs } else { 0 };
        by.audit(what);
        Ok(Json(Published { backlogs }))
    };
    office.change(by, change).await
}
