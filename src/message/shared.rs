//! The two forms that a message has inside the broker: borrowed from a buffer, or shared on the heap.

use std::cell::OnceCell;
use std::ops::Deref;
use std::sync::Arc;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_bytes::Bytes;

use super::{CHANNEL, ConnectionId, Draft, Message, SUBJECT_HEADER};
use crate::address::Subject;

/// From this size up, sharing a message costs less than copying it.
pub const LARGE: usize = 16 * 1024;

/// A message on the heap. It is held once, however many outboxes and shards refer to it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SharedMessage {
    publisher: ConnectionId,
    bytes: Arc<[u8]>,
}

/// A message in the buffer that it arrived in. It is copied to the heap only if someone has to keep it.
pub struct MessageRef<'a> {
    pub publisher: ConnectionId,
    message: Message<'a>,
    origin: Option<&'a SharedMessage>,
    copy: OnceCell<SharedMessage>,
}

impl<'a> Deref for MessageRef<'a> {
    type Target = Message<'a>;

    #[inline(always)]
    fn deref(&self) -> &Message<'a> {
        &self.message
    }
}

impl<'a> MessageRef<'a> {
    #[inline]
    pub fn new(publisher: ConnectionId, message: Message<'a>) -> Self {
        Self { publisher, message, origin: None, copy: OnceCell::new() }
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.message.as_bytes().len()
    }

    /// Whether `shared` is this very message, and not just an equal one.
    #[inline]
    pub fn is_same_as(&self, shared: &SharedMessage) -> bool {
        self.origin.or(self.copy.get()).is_some_and(|own| Arc::ptr_eq(&own.bytes, &shared.bytes))
    }

    #[inline]
    pub fn share(&self) -> SharedMessage {
        let copy = || SharedMessage { publisher: self.publisher, bytes: self.message.as_bytes().into() };
        self.origin.unwrap_or_else(|| self.copy.get_or_init(copy)).clone()
    }

    /// Copies the address and the reply address, which are all that an answer to the publisher needs.
    pub fn addresses(&self) -> SharedMessage {
        let draft = Draft { reply: self.reply(), ..Draft::new(self.address(), &[]) };
        MessageRef::new(self.publisher, draft.encode(&mut Vec::new())).share()
    }
}

impl SharedMessage {
    #[inline]
    pub fn view(&self) -> MessageRef<'_> {
        MessageRef { origin: Some(self), ..MessageRef::new(self.publisher, Message::trusted(&self.bytes)) }
    }

    /// Gives whether its address is a channel, and that address's bytes.
    #[inline]
    pub fn address_bytes(&self) -> (bool, &[u8]) {
        let field = Subject::trusted(&self.bytes[2..][..self.bytes[1].into()]);
        (self.bytes[0] & CHANNEL != 0, Message::trusted(&self.bytes).whole(field, SUBJECT_HEADER).as_bytes())
    }

    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Whether nothing else holds this message any more.
    pub fn is_unique(&self) -> bool {
        Arc::strong_count(&self.bytes) == 1
    }
}

impl Serialize for SharedMessage {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        (self.publisher, Bytes::new(&self.bytes)).serialize(out)
    }
}

impl<'de> Deserialize<'de> for SharedMessage {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let (publisher, bytes): (_, &[u8]) = Deserialize::deserialize(input)?;
        let message = Message::from_peer(bytes).ok_or_else(|| D::Error::custom("not a message"))?;
        Ok(MessageRef::new(publisher, message).share())
    }
}
