//! Reads the headers that delay an AMQP message or give it an order key, and writes a message as it waits for its time
//! and as it goes on. Routing it then is left to `due`.

use std::sync::Arc;
use std::time::Duration;

use super::bridge::{one_line, property_named};
use crate::message::amqp::{Envelope, Properties, Property, Table, TableBuilder, Value};
use crate::message::schedule::{self, Request, Schedule, When};
use crate::message::stored::{DedupeKey, OrderKey, Refusal};
use crate::message::{MAX_DELAY, MAX_KEY_BYTES, Message, Notes, ORDER_KEY_HEADER};
use crate::placement::{Placement, ShardId};
use crate::time::{Time, Timestamp};

/// The header that a delayed exchange reads, in milliseconds.
const X_DELAY: &str = "x-delay";

/// Says how a message waits for its time.
pub struct Hold {
    pub when: When,
    pub id: Option<DedupeKey>,
    /// The delayed exchanges that the message has reached, and goes on from. With none, it has not been routed at all.
    pub delayed_by: Vec<Arc<str>>,
}

/// Gives the delay that a delayed exchange gives a message. Like RabbitMQ's plugin, it takes none beyond 32 bits.
pub fn delay_of(properties: Properties<'_>) -> Option<Duration> {
    let value = properties.headers().get(X_DELAY)?;
    let in_text = || str::from_utf8(value.text()?).ok()?.parse::<f64>().ok();
    let millis = value.integer().or_else(|| value.float().or_else(in_text).map(|millis| millis as i64))?;
    u32::try_from(millis).ok().filter(|&millis| millis > 0).map(|millis| Duration::from_millis(millis.into()))
}

/// Says whether a header asks for scheduling, and refuses an order key that is too long.
#[inline]
pub fn check_header(name: &[u8], value: Value<'_>) -> Result<bool, Refusal> {
    // This rules out most names at once, since all those in question start with `Corecast-`.
    if name.get(8) != Some(&b'-') {
        Ok(false)
    } else if name.eq_ignore_ascii_case(ORDER_KEY_HEADER.as_bytes()) && one_line(value).len() > MAX_KEY_BYTES {
        Err(Refusal::KeyTooLong)
    } else {
        Ok(schedule::is_header(name))
    }
}

/// Reads a message's request for scheduling. The owner would refuse a time that is too far ahead too, but a nack cannot
/// say why.
pub fn read_request<'a>(
    headers: impl Iterator<Item = (&'a [u8], &'a [u8])>,
    now: Timestamp,
) -> Result<Option<Request<'a>>, Refusal> {
    match Request::read(headers)? {
        Some(Request { when: When::At(time), .. }) if time > Time(now.millis()) + MAX_DELAY => Err(Refusal::TooLate),
        request => Ok(request),
    }
}

/// Gives the key in a message's own header for that, or else in `header`. A number is the same key as its text.
#[inline]
pub fn order_key(properties: Properties<'_>, header: Option<&str>) -> Option<OrderKey> {
    let headers = properties.headers();
    if headers.as_bytes().is_empty() && header.is_none() {
        return None;
    }
    // A subject's message has some of its headers as properties here.
    let in_property = |name| OrderKey::new(properties.get(property_named(name)?)?);
    key_in(headers, ORDER_KEY_HEADER).or_else(|| header.and_then(|name| key_in(headers, name).or(in_property(name))))
}

fn key_in(headers: Table<'_>, wanted: &str) -> Option<OrderKey> {
    let (_, value) = headers.iter().find(|(name, it)| wanted.as_bytes().eq_ignore_ascii_case(name) && !it.is_void())?;
    OrderKey::new(&one_line(value))
}

/// Gives the shard that keeps the messages that were sent to an exchange, and are not due.
pub fn keeper(placement: &Placement, host: &str, exchange: &[u8]) -> ShardId {
    placement.owner_of_queue(host, str::from_utf8(exchange).unwrap_or_default())
}

impl Hold {
    /// Gives the hold of a message that has reached these delayed exchanges, if it has reached any.
    pub fn in_exchanges(delayed_by: Vec<Arc<str>>, properties: Properties<'_>) -> Option<Self> {
        let delay = (!delayed_by.is_empty()).then(|| delay_of(properties))??;
        Some(Self { when: When::After(delay), id: None, delayed_by })
    }

    /// Gives what a published message's headers ask for, together with what delayed exchanges have `asked`.
    pub fn read(
        envelope: &Envelope<'_>,
        host: &str,
        asked: Option<Self>,
        now: Timestamp,
    ) -> Result<Option<Self>, Refusal> {
        let &Envelope { exchange, routing_key, properties } = envelope;
        let own = properties.headers().iter().filter(|(name, value)| schedule::is_header(name) && !value.is_void());
        let own = Vec::from_iter(own.map(|(name, value)| (name, one_line(value))));
        let Some(Request { when, id }) = read_request(own.iter().map(|(name, value)| (*name, &**value)), now)? else {
            return Ok(asked);
        };
        // The scopes of subjects start with 0, and those of channels with 1.
        let lengths = [2, exchange.len() as u8, routing_key.len() as u8];
        let id = id.map(|id| DedupeKey::new(&[&lengths[..], exchange, routing_key, host.as_bytes()].concat(), id));
        match asked {
            Some(asked) if when == When::After(Duration::ZERO) => Ok(Some(Self { id, ..asked })),
            Some(_) if when != When::Never => Err(Refusal::TwoTimes),
            _ => Ok(Some(Self { when, id, delayed_by: Vec::new() })),
        }
    }

    /// Replaces `out` with a message of this user's, as its [`keeper`] stores it.
    pub fn attach<'o>(&self, message: Message<'_>, host: &str, user: &str, out: &'o mut Vec<u8>) -> Message<'o> {
        let envelope = Envelope::of(message);
        let exchange = Some((host, str::from_utf8(envelope.exchange).unwrap_or_default()));
        let schedule = Some(Schedule { when: self.when, id: self.id, user, exchange });
        let delayed_by = self.delayed_by.iter().map(|name| name.as_bytes()).collect();
        envelope.encode(&[], out);
        Notes { schedule, delayed_by, ..Notes::of(message) }.finish(message.payload(), out)
    }
}

/// Replaces `out` with a message as its queues get it, with nothing left that would delay it again.
pub fn detach<'o>(message: Message<'_>, out: &'o mut Vec<u8>) -> Message<'o> {
    let (envelope, notes) = (Envelope::of(message), Notes::of(message));
    let waited = delay_of(envelope.properties).filter(|_| !notes.delayed_by.is_empty());
    let is_spent = |name: &[u8]| schedule::is_header(name) || waited.is_some() && name == X_DELAY.as_bytes();
    let mut headers: TableBuilder = envelope.properties.headers().iter().filter(|(name, _)| !is_spent(name)).collect();
    if let Some(delay) = waited {
        // The plugin writes 32 bits, and some clients read the header only as that.
        headers = headers.with_narrow_integer(X_DELAY, -(delay.as_millis() as i64));
    }
    let changes = [(Property::Headers, Some(headers.as_table().as_bytes()).filter(|bytes| !bytes.is_empty()))];
    Envelope { properties: envelope.properties.with(&changes, &mut Vec::new()), ..envelope }.encode(&[], out);
    Notes { schedule: None, delayed_by: Vec::new(), ..notes }.finish(message.payload(), out)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_headers<T>(headers: TableBuilder, read: impl FnOnce(Properties<'_>) -> T) -> T {
        read(Properties::NONE.with(&[(Property::Headers, Some(headers.as_table().as_bytes()))], &mut Vec::new()))
    }

    #[test]
    fn a_delay_is_a_positive_number_of_at_most_32_bits_in_any_form() {
        let millis = |headers| with_headers(headers, delay_of).map(|delay| delay.as_millis());
        let number = |it| millis(TableBuilder::default().with_integer(X_DELAY, it));
        let text = |it: &str| millis(TableBuilder::default().with_text(X_DELAY, it));
        assert_eq!([-5, 0, 1, (1 << 32) - 1, 1 << 32].map(number), [None, None, Some(1), Some((1 << 32) - 1), None]);
        assert_eq!(["250", "2.9", "soon", "NaN", "inf"].map(text), [Some(250), Some(2), None, None, None]);
    }

    #[test]
    fn a_messages_own_order_key_comes_before_the_policys() {
        let key = |headers| with_headers(headers, |properties| order_key(properties, Some("Customer")));
        let customer = TableBuilder::default().with_integer("customer", 7);
        assert_eq!(key(customer.clone()), OrderKey::new(b"7"));
        assert_eq!(key(customer.with_text("corecast-order-key", "own")), OrderKey::new(b"own"));
        assert_eq!(key(TableBuilder::default().with_text("other", "a")), None);
    }
}
