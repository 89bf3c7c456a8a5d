//! Translates addresses, properties and headers between AMQP and subjects or channels.

use std::borrow::Cow;
use std::error::Error;
use std::time::Duration;

use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use crate::address::escape::{check_utf8, unescape};
use crate::address::{Address, Channel, Subject};
use crate::catalog::Exchange;
use crate::message::amqp::json::json_of;
use crate::message::amqp::{Envelope, Properties, Property, TableBuilder, Value};
use crate::message::stored::Refusal;
use crate::message::{
    Choices, Draft, HeaderError, Headers, Level, Message, REPLY_HEADER, SUBJECT_HEADER, choice_headers, read_subject,
};

/// The AMQP properties that the other protocols carry as headers.
const NAMED: [(Property, &str); 6] = [
    (Property::ContentType, "Content-Type"),
    (Property::ContentEncoding, "Content-Encoding"),
    (Property::CorrelationId, "Correlation-Id"),
    (Property::MessageId, "Message-Id"),
    (Property::Type, "Message-Type"),
    (Property::AppId, "App-Id"),
];

/// The ASCII that a header's name may not hold.
const NOT_IN_NAMES: &AsciiSet = &CONTROLS.add(b' ').add(b':');

/// Gives the property that a header of this name stands for, in any letter case.
pub(super) fn property_named(name: &str) -> Option<Property> {
    NAMED.iter().find(|(_, known)| known.eq_ignore_ascii_case(name)).map(|named| named.0)
}

/// The pattern in the name of a queue that stands for subjects' own queues, such as `amq.subjects.jobs.#`.
pub fn pattern_in(queue: &str) -> Option<&str> {
    queue.strip_prefix(Exchange::SUBJECTS)?.strip_prefix('.')
}

/// Replaces `out` with a message that was published to a bridge, as its address's subscribers get it.
///
/// Headers that are too large, as they came or as text, are an error.
pub fn from_amqp<'o>(message: Message<'_>, out: &'o mut Vec<u8>) -> Result<Message<'o>, Box<dyn Error>> {
    let Envelope { exchange, routing_key, properties } = Envelope::of(message);
    let address: Address<'_> = if exchange == Exchange::SUBJECTS.as_bytes() {
        read_subject(routing_key, || properties.headers().get(SUBJECT_HEADER)?.text())?.into()
    } else if properties.is_persistent() {
        return Err(Refusal::NotOnChannels.into());
    } else {
        String::from_utf8_lossy(routing_key).parse::<Channel>()?.into()
    };
    if properties.headers().as_bytes().len() > Headers::MAX_BYTES {
        return Err(HeaderError::TooLarge.into());
    }
    let mut headers = Headers::new();
    for (name, value) in NAMED.iter().filter_map(|&(property, name)| Some((name, properties.get(property)?))) {
        headers.append(name, one_line(Value::from_text(value)))?;
    }
    let mut choices = Choices::default()
        .maybe(Choices::with_persistent, properties.is_persistent().then_some(true))
        .maybe(Choices::with_priority, properties.priority().map(|it| Level::new(it).unwrap_or(Level::MAX)))
        .maybe(Choices::with_ttl, properties.ttl());
    for (name, value) in properties.headers().iter() {
        // No receiver may see who else got a blind copy, and a void must not become a choice or a message's ID.
        if value.is_void() || (name == b"BCC" && value.is_array()) {
            continue;
        }
        let value = one_line(value);
        if !choice_headers::read(name, &value, &mut choices)? {
            headers.append(&*Cow::from(percent_encode(name, NOT_IN_NAMES)), value)?;
        }
    }
    let reply = reply_in(properties);
    if let (None, Some(text)) = (reply, properties.get(Property::ReplyTo)) {
        let mut raw = Vec::new();
        unescape(text, &mut raw);
        check_utf8("reply subject", &raw)?;
    }
    out.clear();
    Ok(Draft { address, choices, reply, headers: headers.as_ref(), payload: message.payload() }.encode(out))
}

/// Gives a header's value unchanged if it fits on one line, and otherwise as JSON.
pub(super) fn one_line(value: Value<'_>) -> Cow<'_, [u8]> {
    let plain = value.bytes().map(Cow::from).or_else(|| value.plain().map(|text| text.into_bytes().into()));
    let plain = plain.filter(|bytes| memchr::memchr2(b'\r', b'\n', bytes).is_none());
    plain.unwrap_or_else(|| json_of(value).to_string().into_bytes().into())
}

/// The reply address of a queue's message, if it has come from a subject or a channel.
#[inline]
pub fn reply_of(message: Message<'_>) -> Option<Subject<'_>> {
    let Envelope { exchange, properties, .. } = Envelope::of(message);
    let is_bridged = [Exchange::SUBJECTS, Exchange::CHANNELS].map(str::as_bytes).contains(&exchange);
    is_bridged.then(|| reply_in(properties))?
}

fn reply_in(properties: Properties<'_>) -> Option<Subject<'_>> {
    read_subject(properties.get(Property::ReplyTo)?, || properties.headers().get(REPLY_HEADER)?.text()).ok()
}

/// Replaces `out` with a subject's or a channel's message as a queue gets it, without its payload.
pub fn envelope_for<'o>(message: Message<'_>, out: &'o mut Vec<u8>) -> Message<'o> {
    let (choices, mut table, mut set) = (message.choices(), TableBuilder::default(), Vec::new());
    for (name, value) in message.headers().iter() {
        let property = property_named(name);
        match property.filter(|&property| value.len() <= 255 && set.iter().all(|&(other, _)| other != property)) {
            Some(property) => set.push((property, Some(value))),
            None => table = table.with_text(name, value),
        }
    }
    let (mode, priority) = ([1 + u8::from(choices.is_persistent())], [choices.priority().get()]);
    let expiration = choices.ttl().as_ref().map(Duration::as_millis).map(|millis| millis.to_string());
    set.extend([
        (Property::Headers, Some(table.as_table().as_bytes()).filter(|bytes| !bytes.is_empty())),
        (Property::DeliveryMode, Some(&mode[..])),
        (Property::Priority, Some(&priority[..])),
        (Property::ReplyTo, message.short_reply().map(Subject::as_bytes)),
        (Property::Expiration, expiration.as_ref().map(String::as_bytes)),
    ]);
    let (exchange, address) = match message.short_address() {
        Address::Subject(subject) => (Exchange::SUBJECTS, subject.to_string()),
        Address::Channel(channel) => (Exchange::CHANNELS, channel.to_string()),
    };
    let (exchange, routing_key, mut bytes) = (exchange.as_bytes(), address.as_bytes(), Vec::new());
    Envelope { exchange, routing_key, properties: Properties::NONE.with(&set, &mut bytes) }.encode(&[], out)
}
