//! A received message, and the accessors for its parts.

use std::fmt;

use bytes::Bytes;

use super::{Choices, ConnectionId, HeadersRef};
use crate::address::{Address, Subject};
use crate::message::{Delivery, Draft, Message as Encoded, ORDER_KEY_HEADER};

/// A received message.
///
/// It shares a buffer of about 64 KiB with those that came with it, so it is cheap to get and to clone. To keep a
/// few out of many for long, copy their payloads.
#[derive(Clone, PartialEq, Eq)]
pub struct Message {
    publisher: ConnectionId,
    delivery: Delivery,
    encoded: Bytes,
}

impl Message {
    /// Wraps an encoding that has been checked.
    #[inline]
    pub(super) fn trusted(publisher: ConnectionId, delivery: Delivery, encoded: Bytes) -> Self {
        Self { publisher, delivery, encoded }
    }

    #[inline]
    fn encoded(&self) -> Encoded<'_> {
        Encoded::trusted(&self.encoded)
    }

    /// Returns a copy of the message with another payload, such as the unscrambled one.
    pub(super) fn with_payload(&self, payload: &[u8]) -> Self {
        let mut encoded = Vec::with_capacity(self.encoded.len() - self.payload().len() + payload.len());
        Draft { payload, ..self.encoded().draft() }.encode(&mut encoded);
        Self { encoded: encoded.into(), ..*self }
    }

    /// The subject or channel that it was published to.
    ///
    /// A NATS client's subject may be [escaped](Subject::escaped), and past 255 bytes it is shortened.
    #[inline]
    pub fn address(&self) -> Address<'_> {
        self.encoded().short_address()
    }

    /// Like [`Message::address`], and never shortened.
    pub fn whole_address(&self) -> Address<'_> {
        self.encoded().address()
    }

    /// The payload.
    #[inline]
    pub fn payload(&self) -> &[u8] {
        self.encoded().payload()
    }

    /// The payload, without a copy.
    pub fn into_payload(self) -> Bytes {
        self.encoded.slice_ref(self.payload())
    }

    /// The headers, of which there may be none.
    #[inline]
    pub fn headers(&self) -> HeadersRef<'_> {
        self.encoded().headers()
    }

    /// The [order key](super::Publish::order_key) that the publisher gave it. One that a policy chooses is not shown.
    pub fn order_key(&self) -> Option<&[u8]> {
        let (_, key) = self.headers().iter().find(|(name, _)| name.eq_ignore_ascii_case(ORDER_KEY_HEADER))?;
        (!key.is_empty()).then_some(key)
    }

    /// Where the publisher wants an answer. [`Client::reply`](super::Client::reply) sends one.
    #[inline]
    pub fn reply_to(&self) -> Option<Subject<'_>> {
        self.encoded().short_reply()
    }

    /// Like [`Message::reply_to`], and never shortened, so that it can be published to.
    #[inline]
    pub fn whole_reply_to(&self) -> Option<Subject<'_>> {
        self.encoded().reply()
    }

    /// The choices that the publisher made, with the defaults of the broker's policies filled in.
    #[inline]
    pub fn choices(&self) -> Choices {
        self.encoded().choices()
    }

    /// The broker's ID for it, if it comes from a queue or a durable. No other message of that broker's has it.
    #[inline]
    pub fn id(&self) -> Option<u64> {
        self.delivery.to_settle.map(|(id, _)| id)
    }

    /// Whether it has been sent to a subscriber before, who may or may not have acted on it.
    pub fn is_redelivery(&self) -> bool {
        self.delivery.redelivered
    }

    /// Whether it is an address's last value from before the subscription began, rather than live.
    #[inline]
    pub fn is_last_value(&self) -> bool {
        self.delivery.last_value.is_some()
    }

    /// The message's delivery count, which is 1 for the first delivery.
    pub fn deliveries(&self) -> u32 {
        self.delivery.to_settle.map_or(1 + u32::from(self.is_redelivery()), |(_, deliveries)| deliveries)
    }

    /// The connection that published it.
    #[inline]
    pub fn publisher(&self) -> ConnectionId {
        self.publisher
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message")
            .field("address", &self.address())
            .field("reply_to", &self.reply_to())
            .field("headers", &self.headers())
            .field("publisher", &self.publisher)
            .field("payload", &self.encoded.slice_ref(self.payload()))
            .finish()
    }
}
