//! Formats a message as the API shows it. Finding the messages is left to the routes.

use serde::{Deserialize, Serialize};
use utoipa::openapi::ArrayBuilder;
use utoipa::{IntoParams, PartialSchema, ToSchema};

use crate::address::Address;
use crate::message::amqp::json::json_of;
use crate::message::amqp::{Envelope, Property};
use crate::message::schedule::Schedule;
use crate::message::{MessageRef, SCHEDULE_ID_HEADER};

/// A page of messages ends once it has this many bytes from one shard.
pub const MAX_REPLY_BYTES: usize = 4 * 1024 * 1024;
const SHOWN_PROPERTIES: [(Property, &str); 8] = [
    (Property::ContentType, "content_type"),
    (Property::ContentEncoding, "content_encoding"),
    (Property::CorrelationId, "correlation_id"),
    (Property::Expiration, "expiration"),
    (Property::MessageId, "message_id"),
    (Property::Type, "type"),
    (Property::UserId, "user_id"),
    (Property::AppId, "app_id"),
];

/// How much of each message to show. It is part of a query string.
#[derive(Clone, Copy, Deserialize, IntoParams)]
#[serde(default)]
#[into_params(parameter_in = Query)]
pub struct Detail {
    /// How many bytes of each payload to return.
    #[param(default = 4096)]
    max_bytes: usize,
}

impl Default for Detail {
    fn default() -> Self {
        Self { max_bytes: 4096 }
    }
}

/// A message. It has a subject, a channel, or an exchange and a routing key; and either payload or payload_hex.
#[derive(Default, Serialize, ToSchema)]
#[schema(as = Message)]
pub struct MessageView {
    /// The subject that it was published to.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    subject: Option<String>,
    /// The channel that it was published to.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    channel: Option<String>,
    /// The virtual host of a scheduled AMQP message.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    virtual_host: Option<String>,
    /// The exchange that a message in an AMQP queue was published to, or that will route a scheduled one.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    exchange: Option<String>,
    /// The routing key of an AMQP message.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    routing_key: Option<String>,
    /// The address for replies.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    reply: Option<String>,
    #[schema(schema_with = header_pairs)]
    headers: Vec<[String; 2]>,
    /// The size of the whole payload, in bytes.
    size: usize,
    /// The payload, if it is UTF-8 with no control characters other than blanks.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    payload: Option<String>,
    /// The payload in hex, if it is not such text.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    payload_hex: Option<String>,
    /// Whether the payload is cut off at max_bytes.
    truncated: bool,
    persistent: bool,
    priority: u8,
    /// The ID of the connection that published it.
    publisher: String,
    /// The ID of a message in a backlog.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub id: Option<String>,
    /// How often a message in a backlog has been delivered.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub deliveries: Option<u32>,
    /// When a message that is scheduled or backing off is due.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub due_at: Option<u64>,
    /// The ID by which a scheduled message can be replaced or cancelled.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    schedule_id: Option<String>,
    /// The user who published a scheduled message.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    scheduled_by: Option<String>,
    /// In a backlog, where sending it back would put it, by the broker's own record. It is null if there is no record.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub returns_to: Option<Option<String>>,
    /// The sequence number of a message in a stream.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub sequence: Option<u64>,
    /// When a tail caught it, or a stream stored it.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub at: Option<u64>,
}

/// One page of messages.
#[derive(Serialize, ToSchema)]
pub struct Messages {
    pub items: Vec<MessageView>,
    /// The `after` of the next page, or null if this is the last.
    #[schema(required)]
    pub next: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct Purged {
    /// How many messages were removed.
    pub removed: usize,
}

fn header_pairs() -> ArrayBuilder {
    let pair = ArrayBuilder::new().items(String::schema()).min_items(Some(2)).max_items(Some(2));
    ArrayBuilder::new().items(pair).description(Some("Pairs of a name and a value."))
}

/// Formats a header's bytes as text, or in hex if they are not UTF-8, so that an operator can read a binary ID.
fn text(bytes: &[u8]) -> String {
    str::from_utf8(bytes).map_or_else(|_| format!("0x{}", hex::encode(bytes)), Into::into)
}

impl Detail {
    /// Returns about how many bytes one message adds to a reply.
    pub fn size_of(self, message: &MessageRef<'_>) -> usize {
        message.size() - message.payload().len().saturating_sub(self.max_bytes)
    }

    /// Formats a message that was published to a subject or a channel.
    pub fn view(self, message: &MessageRef<'_>) -> MessageView {
        let mut view = self.start(message);
        let address = if let Address::Channel(_) = message.address() { &mut view.channel } else { &mut view.subject };
        *address = Some(message.address().to_string());
        view.reply = message.reply().map(|reply| reply.as_str().into());
        view.headers = message.headers().iter().map(|(name, value)| [name.into(), text(value)]).collect();
        view.persistent = message.choices().is_persistent();
        view.priority = message.choices().priority().get();
        view
    }

    /// Formats a message of an AMQP queue. Its properties are listed ahead of its headers.
    pub fn view_amqp(self, message: &MessageRef<'_>) -> MessageView {
        let (Envelope { exchange, routing_key, properties }, mut view) = (Envelope::of(**message), self.start(message));
        (view.exchange, view.routing_key) = (Some(text(exchange)), Some(text(routing_key)));
        view.reply = properties.get(Property::ReplyTo).map(text);
        let named = SHOWN_PROPERTIES.iter().filter_map(|&(it, name)| Some([name.into(), text(properties.get(it)?)]));
        let headers = properties
            .headers()
            .iter()
            .map(|(name, value)| [text(name), value.text().map_or_else(|| json_of(value).to_string(), text)]);
        view.headers = named.chain(headers).collect();
        view.persistent = properties.is_persistent();
        view.priority = properties.priority().unwrap_or(0);
        view
    }

    /// Formats a message that is to be routed later, by its address or by an exchange.
    pub fn view_scheduled(self, message: &MessageRef<'_>, schedule: Schedule<'_>) -> MessageView {
        let mut view = if schedule.exchange.is_some() { self.view_amqp(message) } else { self.view(message) };
        if let Some((host, exchange)) = schedule.exchange {
            (view.virtual_host, view.exchange) = (Some(host.into()), Some(exchange.into()));
        }
        // The schedule has only a hash of the ID, so the text comes from the header.
        let header = view.headers.iter().rfind(|[name, _]| name.eq_ignore_ascii_case(SCHEDULE_ID_HEADER));
        view.schedule_id = schedule.id.and(header).map(|[_, id]| id.clone());
        view.scheduled_by = Some(schedule.user.into());
        view
    }

    fn start(self, message: &MessageRef<'_>) -> MessageView {
        let payload = message.payload();
        let (shown, is_cut) = (&payload[..payload.len().min(self.max_bytes)], payload.len() > self.max_bytes);
        let readable = match str::from_utf8(shown) {
            // The cut may be in the middle of a character.
            Err(error) if is_cut && error.error_len().is_none() => str::from_utf8(&shown[..error.valid_up_to()]).ok(),
            whole => whole.ok(),
        };
        let readable = readable.filter(|text| !text.contains(|it: char| it.is_control() && !it.is_ascii_whitespace()));
        MessageView {
            payload: readable.map(Into::into),
            payload_hex: readable.is_none().then(|| hex::encode(shown)),
            size: payload.len(),
            truncated: is_cut,
            publisher: message.publisher.to_string(),
            ..MessageView::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::address::Subject;
    use crate::message::{ConnectionId, Draft};

    #[test]
    fn a_payload_is_text_if_it_can_be_read_so_and_otherwise_hex() {
        for (payload, key, shown) in [
            (&b"a\n"[..], "payload", "a\n"),
            ("abcé".as_bytes(), "payload", "abc"),
            (b"a\x1b", "payload_hex", "611b"),
            (b"\xc3", "payload_hex", "c3"),
        ] {
            let mut bytes = Vec::new();
            let message = Draft::new(Subject::new("a").unwrap(), payload).encode(&mut bytes);
            let view = Detail { max_bytes: 4 }.view(&MessageRef::new(ConnectionId(1), message));
            assert_eq!(serde_json::json!(view)[key], shown);
        }
    }
}
