//! A message as the API shows it.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::address::Address;
use crate::message::Parcel;
use crate::message::amqp::json::json_of;
use crate::message::amqp::{Envelope, Property};

/// A page of messages ends once it has this much from one shard.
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
#[derive(Clone, Copy, Deserialize)]
#[serde(default)]
pub struct Detail {
    max_bytes: usize,
}

impl Default for Detail {
    fn default() -> Self {
        Self { max_bytes: 4096 }
    }
}

pub fn hex(bytes: &[u8]) -> String {
    bytes
        .iter()
        .flat_map(|byte| [byte >> 4, byte & 15])
        .filter_map(|digit| char::from_digit(digit.into(), 16))
        .collect()
}

pub fn from_hex(text: &str) -> Option<Vec<u8>> {
    let (pairs, []) = text.as_bytes().as_chunks::<2>() else { return None };
    let digit = |byte: u8| char::from(byte).to_digit(16);
    pairs.iter().map(|&[high, low]| Some((digit(high)? << 4 | digit(low)?) as u8)).collect()
}

/// Bytes that are not UTF-8 are shown in hex.
fn text(bytes: &[u8]) -> String {
    str::from_utf8(bytes).map_or_else(|_| format!("0x{}", hex(bytes)), Into::into)
}

impl Detail {
    /// About how much one message adds to a reply.
    pub fn size_of(self, parcel: &Parcel<'_>) -> usize {
        parcel.size() - parcel.message.payload().len().saturating_sub(self.max_bytes)
    }

    /// Of a subject's or a channel's message.
    pub fn view(self, parcel: &Parcel<'_>) -> Value {
        let (message, mut view) = (parcel.message, self.start(parcel));
        let kind = if let Address::Channel(_) = message.address() { "channel" } else { "subject" };
        view[kind] = message.address().to_string().into();
        if let Some(reply) = message.reply() {
            view["reply"] = reply.as_str().into();
        }
        view["headers"] = message.headers().iter().map(|(name, value)| json!([name, text(value)])).collect();
        view["persistent"] = message.choices().is_persistent().into();
        view["priority"] = message.choices().priority().get().into();
        view
    }

    /// Of one in an AMQP queue. Its properties come ahead of its headers.
    pub fn view_amqp(self, parcel: &Parcel<'_>) -> Value {
        let (Envelope { exchange, routing_key, properties }, mut view) =
            (Envelope::of(parcel.message), self.start(parcel));
        (view["exchange"], view["routing_key"]) = (text(exchange).into(), text(routing_key).into());
        if let Some(reply) = properties.get(Property::ReplyTo) {
            view["reply"] = text(reply).into();
        }
        let named = SHOWN_PROPERTIES.iter().filter_map(|&(it, name)| Some(json!([name, text(properties.get(it)?)])));
        let headers = properties
            .headers()
            .iter()
            .map(|(name, value)| json!([text(name), value.text().map_or_else(|| json_of(value).to_string(), text)]));
        view["headers"] = named.chain(headers).collect();
        view["persistent"] = properties.is_persistent().into();
        view["priority"] = properties.priority().unwrap_or(0).into();
        view
    }

    fn start(self, parcel: &Parcel<'_>) -> Value {
        let payload = parcel.message.payload();
        let (shown, is_cut) = (&payload[..payload.len().min(self.max_bytes)], payload.len() > self.max_bytes);
        let readable = match str::from_utf8(shown) {
            // The cut may be in the middle of a character.
            Err(error) if is_cut && error.error_len().is_none() => str::from_utf8(&shown[..error.valid_up_to()]).ok(),
            whole => whole.ok(),
        };
        let (key, shown) =
            match readable.filter(|text| !text.contains(|it: char| it.is_control() && !it.is_ascii_whitespace())) {
                Some(text) => ("payload", text.into()),
                None => ("payload_hex", hex(shown)),
            };
        json!({ key: shown, "size": payload.len(), "truncated": is_cut, "publisher": parcel.publisher.to_string() })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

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
            assert_eq!(Detail { max_bytes: 4 }.view(&Parcel::new(ConnectionId(1), message))[key], shown);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn hex_reads_back_and_nothing_else_is_taken_for_it(bytes: Vec<u8>, text in "[0-9a-fA-Fg+é]{0,6}") {
            prop_assert_eq!(from_hex(&hex(&bytes)), Some(bytes));
            prop_assert!(from_hex(&text).is_none_or(|bytes| hex(&bytes) == text.to_lowercase()));
        }
    }
}
