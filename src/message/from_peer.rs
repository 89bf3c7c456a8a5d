//! Checks a message that another node has sent.
//!
//! The broker's own messages may break a client's rules: they have envelopes, notes and subjects that the broker has
//! made. So this checks only what the readers of a message rely on.

use super::amqp::{Properties, Table};
use super::long_subjects::is_shortened;
use super::{CHANNEL, Choices, ENVELOPE, HeadersRef, KNOWN_FLAGS, Message, NOTES, Parts, Reader};
use super::{REPLY_HEADER, SUBJECT_HEADER};
use crate::address::Channel;

impl<'a> Message<'a> {
    /// Wraps bytes that should have come from [`Message::as_bytes`] on another node.
    #[inline(always)]
    pub fn from_peer(bytes: &'a [u8]) -> Option<Self> {
        let is_plain = |address: &[u8]| address.is_ascii() && !is_shortened(address);
        match bytes {
            [0, len, rest @ ..] if rest.get(..usize::from(*len)).is_some_and(is_plain) => Some(Self(bytes)),
            _ => check(bytes).map(|()| Self(bytes)),
        }
    }
}

#[inline(never)]
fn check(bytes: &[u8]) -> Option<()> {
    let parts = Parts::split(bytes).filter(|parts| parts.flags & !(KNOWN_FLAGS | NOTES | ENVELOPE) == 0)?;
    let headers = HeadersRef::parse(parts.headers).ok()?;
    let is_text = |bytes: &[u8]| bytes.is_ascii() || str::from_utf8(bytes).is_ok();
    let is_subject = |field, whole| is_text(field) && (!is_shortened(field) || headers.get(whole).is_none_or(is_text));
    let has_address = match parts.flags & CHANNEL {
        0 => is_subject(parts.address, SUBJECT_HEADER),
        _ => Channel::from_bytes(parts.address).is_ok(),
    };
    if parts.flags & ENVELOPE != 0 {
        let mut envelope = Reader::new(parts.envelope);
        envelope.bytes8().zip(envelope.bytes8())?;
        Properties::parse(envelope.rest()).ok()?;
    }
    if parts.choices != 0 {
        Choices::parse(parts.choices)?;
    }
    if !parts.notes.is_empty() {
        Table::parse(parts.notes).ok()?;
    }
    (has_address && parts.reply.is_none_or(|reply| is_subject(reply, REPLY_HEADER))).then_some(())
}
