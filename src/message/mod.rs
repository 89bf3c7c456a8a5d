//! A message, in the one encoding that it has on the native wire, between shards and in queues. This module builds,
//! checks and reads that encoding, and leaves frames to `wire`.
//!
//! ```text
//! flags u8 | address length u8 | address | [choices] | [reply length u8 | reply] | [headers length u16 | headers]
//!          | [envelope length u32 | envelope] | [notes length u32 | notes] | payload
//! ```
//!
//! Flags say which of the optional parts are there, and whether the address is a channel. The payload runs to the
//! end, so whatever carries a message also gives its length. Passing one on is a single copy.
//!
//! A message in an AMQP queue has an [`amqp::Envelope`] and an empty address. It never reaches the native wire.
//! Nor do the notes, which are the broker's own.

#[cfg(feature = "server")]
pub mod amqp;
pub mod choice_headers;
mod choices;
mod connection_id;
mod delivery;
mod draft;
mod duration;
#[cfg(feature = "server")]
mod from_peer;
mod headers;
#[cfg(feature = "server")]
mod id_map;
mod long_subjects;
#[cfg(feature = "server")]
mod notes;
mod reader;
#[cfg(feature = "server")]
pub mod schedule;
#[cfg(feature = "server")]
mod schedule_note;
#[cfg(feature = "server")]
mod sequence_map;
#[cfg(feature = "server")]
mod shared;
#[cfg(feature = "server")]
pub mod stored;
#[cfg(feature = "server")]
pub mod stream_schedule;
#[cfg(feature = "server")]
pub(crate) mod varint;

pub use choices::{Choices, Level, LevelError};
pub use connection_id::ConnectionId;
pub use delivery::{ClientId, Delivery, Disposition, Identity, MAX_PREFETCH, MAX_UNANSWERED};
pub use draft::Draft;
pub use duration::parse_duration;
pub use headers::{HeaderError, Headers, HeadersRef};
#[cfg(feature = "server")]
pub use id_map::IdMap;
pub use long_subjects::{REPLY_HEADER, SUBJECT_HEADER, read_subject};
#[cfg(feature = "server")]
pub use notes::Notes;
pub(crate) use reader::Reader;
#[cfg(feature = "server")]
pub use sequence_map::{MAX_SEQUENCE, SequenceMap};
#[cfg(feature = "server")]
pub use shared::{LARGE, MessageRef, SharedMessage};

use crate::address::{Address, Channel, ChannelError, Subject, SubjectError};

const CHANNEL: u8 = 0x01;
const REPLY: u8 = 0x02;
const HEADERS: u8 = 0x04;
const CHOICES: u8 = 0x08;
const NOTES: u8 = 0x40;
const ENVELOPE: u8 = 0x80;
/// The flags that a client may set.
const KNOWN_FLAGS: u8 = CHANNEL | REPLY | HEADERS | CHOICES;

/// The header in which a publisher gives a persistent message an ID of its own.
pub const ID_HEADER: &str = "Corecast-Id";
/// The header in which a dead letter has the subject that it was published to.
pub const DEAD_SUBJECT_HEADER: &str = "Corecast-Dead-Subject";

/// The headers in which a publisher has its message routed after a time such as `10m`, or at a time in RFC 3339.
pub const DELAY_HEADER: &str = "Corecast-Delay";
pub const DELIVER_AT_HEADER: &str = "Corecast-Deliver-At";
/// The header with the ID by which a later message to the same subject replaces a scheduled one.
pub const SCHEDULE_ID_HEADER: &str = "Corecast-Schedule-Id";
/// A message with this header is not routed, and only cancels the scheduled message that has this ID.
pub const UNSCHEDULE_HEADER: &str = "Corecast-Unschedule";
/// Of a backlog's messages that have one value in this header, only the oldest is ever with a receiver.
pub const ORDER_KEY_HEADER: &str = "Corecast-Order-Key";
/// The longest that a message may be scheduled for.
pub const MAX_DELAY: std::time::Duration = std::time::Duration::from_secs(3650 * 24 * 3600);
/// The most bytes in an order key or a schedule ID.
pub const MAX_KEY_BYTES: usize = 255;

/// The header that holds a status, such as `404 No Messages`. It comes first, and NATS writes it as its version line.
pub const STATUS_HEADER: &str = "NATS/1.0";

/// The highest that a broker's limit on payloads can be set.
pub const MAX_PAYLOAD: usize = 1 << 30;
/// The most bytes that a message takes beside its payload.
pub const MAX_OVERHEAD: usize = 1 + Choices::SIZE + 2 * (1 + Subject::MAX_BYTES) + 2 + Headers::MAX_BYTES;

/// Why some bytes are not a message.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum MessageError {
    #[error("the message ends before its address, reply address and headers do; check their lengths")]
    Truncated,
    #[error("the message has flags {0:#04x}, which this version does not know; upgrade, or leave them out")]
    UnknownFlags(u8),
    #[error("the message has choices that this version does not know; upgrade, or check their bits")]
    Choices,
    #[error(transparent)]
    Subject(#[from] SubjectError),
    #[error(transparent)]
    Channel(#[from] ChannelError),
    #[error("reply {0}")]
    Reply(SubjectError),
    #[error(transparent)]
    Header(#[from] HeaderError),
}

/// An encoded message that is known to be valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message<'a>(&'a [u8]);

/// The parts of an encoding, not yet checked.
struct Parts<'a> {
    flags: u8,
    address: &'a [u8],
    choices: u64,
    reply: Option<&'a [u8]>,
    headers: &'a [u8],
    #[cfg_attr(not(feature = "server"), expect(dead_code))]
    envelope: &'a [u8],
    #[cfg_attr(not(feature = "server"), expect(dead_code))]
    notes: &'a [u8],
    payload: &'a [u8],
}

impl<'a> Parts<'a> {
    #[inline(always)]
    fn split(bytes: &'a [u8]) -> Option<Self> {
        let mut reader = Reader::new(bytes);
        let flags = reader.u8()?;
        let address = reader.bytes8()?;
        let choices = if flags & CHOICES != 0 { reader.u64()? } else { 0 };
        let reply = if flags & REPLY != 0 { Some(reader.bytes8()?) } else { None };
        let headers = if flags & HEADERS != 0 { reader.bytes16()? } else { &[] };
        let envelope =
            if flags & ENVELOPE != 0 { reader.u32().and_then(|len| reader.take(len as usize))? } else { &[] };
        let notes = if flags & NOTES != 0 { reader.u32().and_then(|len| reader.take(len as usize))? } else { &[] };
        Some(Self { flags, address, choices, reply, headers, envelope, notes, payload: reader.rest() })
    }
}

impl<'a> Message<'a> {
    /// Checks bytes that came from outside against every rule.
    #[inline(always)]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, MessageError> {
        match bytes {
            [0, len, rest @ ..] if rest.get(..usize::from(*len)).and_then(Subject::plain).is_some() => Ok(Self(bytes)),
            _ => Self::parse_parts(bytes).map(|()| Self(bytes)),
        }
    }

    #[inline(never)]
    fn parse_parts(bytes: &[u8]) -> Result<(), MessageError> {
        if let Some(unknown @ 1..) = bytes.first().map(|flags| flags & !KNOWN_FLAGS) {
            return Err(MessageError::UnknownFlags(unknown));
        }
        let Some(parts) = Parts::split(bytes) else { return Err(MessageError::Truncated) };
        let headers = HeadersRef::parse(parts.headers)?;
        if parts.flags & CHANNEL != 0 {
            Channel::from_bytes(parts.address)?;
        } else {
            read_subject(parts.address, || headers.get(SUBJECT_HEADER))?;
        }
        if parts.choices != 0 {
            Choices::parse(parts.choices).ok_or(MessageError::Choices)?;
        }
        if let Some(reply) = parts.reply {
            read_subject(reply, || headers.get(REPLY_HEADER)).map_err(MessageError::Reply)?;
        }
        Ok(())
    }

    /// Wraps bytes that came from [`Message::as_bytes`]. On any others, the methods may panic.
    #[inline]
    pub fn trusted(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    /// Wraps bytes that passed [`Message::parse`] before they were stored. Only their lengths are checked again.
    #[inline]
    pub fn framed(bytes: &'a [u8]) -> Option<Self> {
        Parts::split(bytes).map(|_| Self(bytes))
    }

    /// The whole encoding.
    #[inline]
    pub fn as_bytes(self) -> &'a [u8] {
        self.0
    }

    /// The whole address, by which it is matched and kept.
    #[inline(always)]
    pub fn address(self) -> Address<'a> {
        match self.short_address() {
            Address::Subject(subject) => self.whole(subject, SUBJECT_HEADER).into(),
            channel => channel,
        }
    }

    /// The address as its field has it, in at most [`Subject::MAX_BYTES`].
    #[inline(always)]
    pub fn short_address(self) -> Address<'a> {
        let address = &self.0[2..2 + usize::from(self.0[1])];
        match address.try_into() {
            Ok(id) if self.0[0] & CHANNEL != 0 => Address::Channel(Channel::trusted(id)),
            _ => Address::Subject(Subject::trusted(address)),
        }
    }

    #[inline(always)]
    pub fn choices(self) -> Choices {
        Choices::trusted(if self.0[0] & CHOICES == 0 { 0 } else { self.parts().choices })
    }

    #[inline(always)]
    pub fn reply(self) -> Option<Subject<'a>> {
        self.short_reply().map(|reply| self.whole(reply, REPLY_HEADER))
    }

    /// The reply address as its field has it, in at most [`Subject::MAX_BYTES`].
    #[inline(always)]
    pub fn short_reply(self) -> Option<Subject<'a>> {
        if self.0[0] & REPLY == 0 { None } else { self.parts().reply.map(Subject::trusted) }
    }

    #[inline(always)]
    pub fn headers(self) -> HeadersRef<'a> {
        HeadersRef::trusted(if self.0[0] & HEADERS == 0 { &[] } else { self.parts().headers })
    }

    /// The ID that the publisher gave the message, in [`ID_HEADER`] or in the header that JetStream's clients use.
    #[inline]
    pub fn own_id(self) -> Option<&'a [u8]> {
        let is_id = |name: &str| [ID_HEADER, "Nats-Msg-Id"].iter().any(|known| known.eq_ignore_ascii_case(name));
        self.headers().iter().find(|(name, value)| is_id(name) && !value.is_empty()).map(|(_, id)| id)
    }

    #[inline(always)]
    pub fn payload(self) -> &'a [u8] {
        if self.0[0] & !CHANNEL == 0 { &self.0[2 + usize::from(self.0[1])..] } else { self.parts().payload }
    }

    #[inline(always)]
    pub fn is_on_channel(self) -> bool {
        self.0[0] & CHANNEL != 0
    }

    #[inline(always)]
    pub fn has_headers(self) -> bool {
        self.0[0] & HEADERS != 0
    }

    #[inline(always)]
    pub fn has_notes(self) -> bool {
        self.0[0] & NOTES != 0
    }

    /// Returns the subject in one of the message's fields or, if that is shortened, the whole subject from the header
    /// `name`.
    #[inline(always)]
    fn whole(self, field: Subject<'a>, name: &str) -> Subject<'a> {
        if long_subjects::is_shortened(field.as_bytes()) {
            self.subject_in_header(name).unwrap_or(field)
        } else {
            field
        }
    }

    #[cold]
    #[inline(never)]
    fn subject_in_header(self, name: &str) -> Option<Subject<'a>> {
        self.headers().get(name).map(Subject::trusted)
    }

    #[inline(always)]
    fn parts(self) -> Parts<'a> {
        Parts::split(self.0).expect("a message is valid")
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn each_fault_is_named() {
        let error = |bytes: &[u8]| Message::parse(bytes).unwrap_err().to_string();
        assert!(error(b"").contains("ends before"));
        assert!(error(b"\x00\x05abc").contains("ends before"));
        assert!(error(b"\x80\x01a").contains("flags 0x80"));
        assert!(error(b"\x00\x03a b").starts_with(r#"subject "a b" holds ' '"#));
        assert!(error(b"\x01\x03abc").starts_with(r#"channel "abc" is not 4 bytes"#));
        assert!(error(b"\x02\x01a\x01*").starts_with(r#"reply subject "*""#));
        assert!(error(b"\x04\x01a\x05\x00\x01k\x01\x00\n").contains("CR or LF"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_draft_reads_back_whole(
            subject in r"[a-z電]{1,4}(\.[a-z]{1,4}){0,3}",
            on_channel: bool,
            reply in proptest::option::of("[a-z]{1,9}"),
            pairs in proptest::collection::vec(("[A-Z]{1,5}", "[ -~]{0,9}"), 0..3),
            payload: Vec<u8>,
            persistent: Option<bool>,
        ) {
            let mut headers = Headers::new();
            for (name, value) in &pairs {
                headers.append(name, value).unwrap();
            }
            let address = match on_channel {
                true => Address::Channel("abcd".parse().unwrap()),
                false => Address::Subject(Subject::new(&subject).unwrap()),
            };
            let reply = reply.as_ref().map(|reply| Subject::new(reply).unwrap());
            let mut out = vec![1, 2, 3];
            let choices = Choices::default().maybe(Choices::with_persistent, persistent);
            let encoded = Draft { address, choices, reply, headers: headers.as_ref(), payload: &payload }.encode(&mut out);

            let message = Message::parse(encoded.as_bytes()).unwrap();
            prop_assert_eq!((message.address(), message.choices(), message.reply()), (address, choices, reply));
            prop_assert_eq!((message.headers(), message.payload()), (headers.as_ref(), &payload[..]));
        }

        #[test]
        fn whatever_parses_can_be_read(bytes in proptest::collection::vec(prop_oneof![0..16u8, Just(b'a')], 0..24)) {
            if let Ok(message) = Message::parse(&bytes) {
                prop_assert!(!message.address().to_string().is_empty());
                prop_assert!(message.headers().iter().all(|(name, _)| !name.is_empty()));
                prop_assert!(bytes.ends_with(message.payload()));
            }
        }
    }
}
