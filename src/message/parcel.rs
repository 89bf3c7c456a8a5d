//! A message on its way through a shard.

use std::cell::OnceCell;
use std::sync::Arc;

use super::{ConnectionId, Message, SUBJECT_HEADER};
use crate::address::Subject;

/// From this size up, sharing a message costs less than copying it.
pub const LARGE: usize = 16 * 1024;

/// A message that may wait, held once however many outboxes and shards refer to it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Held {
    publisher: ConnectionId,
    bytes: Arc<[u8]>,
}

/// A message, still in the buffer that it arrived in. It is copied to the heap only if someone has to keep it.
pub struct Parcel<'a> {
    pub publisher: ConnectionId,
    pub message: Message<'a>,
    origin: Option<&'a Held>,
    copy: OnceCell<Held>,
}

impl<'a> Parcel<'a> {
    #[inline]
    pub fn new(publisher: ConnectionId, message: Message<'a>) -> Self {
        Self { publisher, message, origin: None, copy: OnceCell::new() }
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.message.as_bytes().len()
    }

    /// Whether `held` is this very message, and not just an equal one.
    #[inline]
    pub fn is_held_by(&self, held: &Held) -> bool {
        self.origin.or(self.copy.get()).is_some_and(|own| Arc::ptr_eq(&own.bytes, &held.bytes))
    }

    #[inline]
    pub fn hold(&self) -> Held {
        let copy = || Held { publisher: self.publisher, bytes: self.message.as_bytes().into() };
        self.origin.unwrap_or_else(|| self.copy.get_or_init(copy)).clone()
    }
}

impl Held {
    #[inline]
    pub fn parcel(&self) -> Parcel<'_> {
        Parcel { origin: Some(self), ..Parcel::new(self.publisher, Message::trusted(&self.bytes)) }
    }

    /// Whether its address is a channel, and that address's bytes.
    #[inline]
    pub fn address_bytes(&self) -> (bool, &[u8]) {
        let field = Subject::trusted(&self.bytes[2..][..self.bytes[1].into()]);
        (self.bytes[0] & super::CHANNEL != 0, Message::trusted(&self.bytes).whole(field, SUBJECT_HEADER).as_bytes())
    }

    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }
}
