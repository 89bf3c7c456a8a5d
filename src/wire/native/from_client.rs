//! Encodes and decodes the native frames that a client sends to the broker.

use super::fields::{self, put_bytes16, text};
use super::{FrameError, frame};
use crate::message::{ClientId, Disposition, Draft, Identity, Reader};

const HELLO: u8 = 0x01;
/// The type of a PUBLISH frame. Only frames that carry a message, as this one does, may be large.
pub const PUBLISH: u8 = 0x02;
pub(super) const SUBSCRIBE: u8 = 0x03;
const UNSUBSCRIBE: u8 = 0x04;
const FLUSH: u8 = 0x05;
const HEARTBEAT: u8 = 0x06;
pub const STORE: u8 = 0x07;
const SETTLE: u8 = 0x08;
const LIST_DURABLES: u8 = 0x09;
const DELETE_DURABLE: u8 = 0x0a;
const FORGET: u8 = 0x0b;
/// A [`PUBLISH`] that a transport may send as a datagram.
pub const PUBLISH_LOSSY: u8 = 0x0c;
const GAP: u8 = 0x0d;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientFrame<'a> {
    Hello(Hello<'a>),
    /// An encoded message, not yet checked: a bad one is refused, while a bad frame ends the connection.
    Publish(&'a [u8]),
    Subscribe(Subscribe<'a>),
    Unsubscribe {
        id: u32,
        /// Whether all unsettled messages return to their backlogs at once, without counting as delivered.
        give_back: bool,
    },
    Flush {
        token: u32,
    },
    Heartbeat,
    /// A publish that is always answered, and is taken once however often it is sent.
    Store {
        sequence: u64,
        /// The lowest sequence number that has no answer yet.
        floor: u64,
        message: &'a [u8],
    },
    /// Gives one disposition to some of a subscription's messages, which are named by their IDs.
    Settle {
        id: u32,
        disposition: Disposition,
        messages: &'a [[u8; 8]],
    },
    ListDurables {
        token: u32,
    },
    DeleteDurable {
        token: u32,
        name: &'a str,
    },
    /// Stands for this many lossy publishes that did not arrive.
    Gap {
        count: u32,
    },
    /// Deletes the last values that match.
    Forget {
        token: u32,
        kind: FilterKind,
        filter: &'a [u8],
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Hello<'a> {
    pub min_version: u16,
    pub max_version: u16,
    /// The interval that the client would like; 0 leaves it to the broker.
    pub heartbeat_ms: u32,
    pub name: Option<&'a str>,
    pub user: Option<&'a str>,
    pub password: Option<&'a str>,
    pub identity: Option<Identity>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subscribe<'a> {
    pub id: u32,
    pub kind: FilterKind,
    pub filter: &'a [u8],
    pub group: Option<&'a str>,
    pub durable: Option<&'a str>,
    /// How many messages from backlogs may be unsettled. Without a prefetch, a message is settled when it is sent.
    pub prefetch: Option<u32>,
    pub last_values: bool,
    /// Whether a transport may send its transient messages as datagrams.
    pub lossy: bool,
    pub single_active: bool,
    /// Whether it takes queue messages although its pattern starts with a wildcard.
    pub take_queue: bool,
    /// Whether it gets a copy of every message, and takes none.
    pub tail: bool,
    /// The tag of a field that this version does not know. Ignoring it could change what is delivered.
    pub unknown_field: Option<u8>,
}

/// How to read a subscription's filter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FilterKind {
    Pattern = 0,
    ExactPattern = 1,
    ChannelSet = 2,
}

impl FilterKind {
    /// Returns the kind in which a pattern without wildcards matches only one subject. A channel set stays as it is.
    pub fn exact(self) -> Self {
        if self == Self::Pattern { Self::ExactPattern } else { self }
    }
}

impl<'a> ClientFrame<'a> {
    #[inline]
    pub fn decode(kind: u8, body: &'a [u8]) -> Result<Self, FrameError> {
        let mut reader = Reader::new(body);
        let frame = match kind {
            PUBLISH | PUBLISH_LOSSY => return Ok(Self::Publish(body)),
            HELLO => Hello::decode(&mut reader).map(Self::Hello),
            SUBSCRIBE => Subscribe::decode(&mut reader).map(Self::Subscribe),
            STORE => {
                let numbers = reader.u64().zip(reader.u64()).ok_or(FrameError::Malformed(kind));
                return numbers.map(|(sequence, floor)| Self::Store { sequence, floor, message: reader.rest() });
            }
            SETTLE => Self::decode_settle(&mut reader),
            UNSUBSCRIBE => reader.u32().map(|id| Self::Unsubscribe { id, give_back: reader.u8() == Some(1) }),
            FORGET => Subscribe::decode(&mut reader).map(|Subscribe { id, kind, filter, .. }| Self::Forget {
                token: id,
                kind,
                filter,
            }),
            LIST_DURABLES => reader.u32().map(|token| Self::ListDurables { token }),
            DELETE_DURABLE => reader
                .u32()
                .zip(reader.bytes16().and_then(text))
                .map(|(token, name)| Self::DeleteDurable { token, name }),
            GAP => reader.u32().map(|count| Self::Gap { count }),
            FLUSH => reader.u32().map(|token| Self::Flush { token }),
            HEARTBEAT => Some(Self::Heartbeat),
            _ => return Err(FrameError::UnknownType(kind)),
        };
        frame.filter(|_| reader.is_empty()).ok_or(FrameError::Malformed(kind))
    }

    fn decode_settle(reader: &mut Reader<'a>) -> Option<Self> {
        let id = reader.u32()?;
        let disposition = match reader.u8()? {
            0 => Disposition::Ack,
            1 => Disposition::Retry,
            2 => Disposition::Reject,
            3 => Disposition::Unseen,
            4 => Disposition::RetryAfter(reader.u32()?),
            5 => Disposition::Working,
            _ => return None,
        };
        let (messages, _) = reader.take(reader.rest().len() / 8 * 8)?.as_chunks();
        Some(Self::Settle { id, disposition, messages })
    }

    /// Appends the frame. Each text in it must be shorter than 64 KiB.
    pub fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::Hello(hello) => frame(out, HELLO, |out| hello.encode(out)),
            Self::Publish(message) => frame(out, PUBLISH, |out| out.extend_from_slice(message)),
            Self::Subscribe(subscribe) => frame(out, SUBSCRIBE, |out| subscribe.encode(out)),
            Self::Unsubscribe { id, give_back } => frame(out, UNSUBSCRIBE, |out| {
                out.extend(id.to_le_bytes());
                out.extend(give_back.then_some(1));
            }),
            Self::Store { sequence, floor, message } => frame(out, STORE, |out| {
                out.extend([sequence, floor].map(|number| number.to_le_bytes()).as_flattened());
                out.extend_from_slice(message);
            }),
            Self::Settle { id, disposition, messages } => frame(out, SETTLE, |out| {
                out.extend(id.to_le_bytes());
                put_disposition(out, *disposition);
                out.extend_from_slice(messages.as_flattened());
            }),
            Self::Forget { token, kind, filter } => {
                frame(out, FORGET, |out| Subscribe::new(*token, *kind, filter).encode(out))
            }
            Self::ListDurables { token } => frame(out, LIST_DURABLES, |out| out.extend(token.to_le_bytes())),
            Self::DeleteDurable { token, name } => frame(out, DELETE_DURABLE, |out| {
                out.extend(token.to_le_bytes());
                put_bytes16(out, name.as_bytes());
            }),
            Self::Flush { token } => frame(out, FLUSH, |out| out.extend(token.to_le_bytes())),
            Self::Gap { count } => frame(out, GAP, |out| out.extend(count.to_le_bytes())),
            Self::Heartbeat => frame(out, HEARTBEAT, |_| ()),
        }
    }
}

fn put_disposition(out: &mut Vec<u8>, disposition: Disposition) {
    match disposition {
        Disposition::Ack => out.push(0),
        Disposition::Retry => out.push(1),
        Disposition::Reject => out.push(2),
        Disposition::Unseen => out.push(3),
        Disposition::RetryAfter(millis) => {
            out.push(4);
            out.extend(millis.to_le_bytes());
        }
        Disposition::Working => out.push(5),
    }
}

/// Appends a PUBLISH frame straight from a message's parts.
#[inline]
pub fn encode_publish(draft: &Draft<'_>, out: &mut Vec<u8>) {
    frame(out, PUBLISH, |out| {
        draft.encode(out);
    });
}

/// Appends a PUBLISH_LOSSY frame straight from a message's parts.
#[inline]
pub fn encode_lossy_publish(draft: &Draft<'_>, out: &mut Vec<u8>) {
    frame(out, PUBLISH_LOSSY, |out| {
        draft.encode(out);
    });
}

/// Appends a STORE frame straight from a message's parts.
#[inline]
pub fn encode_store(sequence: u64, floor: u64, draft: &Draft<'_>, out: &mut Vec<u8>) {
    frame(out, STORE, |out| {
        out.extend_from_slice([sequence, floor].map(u64::to_le_bytes).as_flattened());
        draft.encode(out);
    });
}

impl<'a> Hello<'a> {
    const NAME: u8 = 1;
    const USER: u8 = 2;
    const PASSWORD: u8 = 3;
    const IDENTITY: u8 = 4;

    fn decode(reader: &mut Reader<'a>) -> Option<Self> {
        let (min_version, max_version, heartbeat_ms) = (reader.u16()?, reader.u16()?, reader.u32()?);
        let mut hello = Self { min_version, max_version, heartbeat_ms, ..Self::default() };
        fields::read(reader, |tag, value| {
            match tag {
                Self::NAME => hello.name = Some(text(value)?),
                Self::USER => hello.user = Some(text(value)?),
                Self::PASSWORD => hello.password = Some(text(value)?),
                Self::IDENTITY => {
                    let mut reader = Reader::new(value);
                    hello.identity = Some(Identity { client: ClientId(reader.array()?), epoch: reader.u32()? });
                }
                _ => {}
            }
            Some(())
        })?;
        Some(hello)
    }

    fn encode(&self, out: &mut Vec<u8>) {
        out.extend(self.min_version.to_le_bytes());
        out.extend(self.max_version.to_le_bytes());
        out.extend(self.heartbeat_ms.to_le_bytes());
        fields::put(out, Self::NAME, self.name);
        fields::put(out, Self::USER, self.user);
        fields::put(out, Self::PASSWORD, self.password);
        fields::put(out, Self::IDENTITY, self.identity.map(|it| [&it.client.0[..], &it.epoch.to_le_bytes()].concat()));
    }
}

impl Default for Hello<'_> {
    fn default() -> Self {
        let version = super::VERSION;
        Self {
            min_version: version,
            max_version: version,
            heartbeat_ms: 0,
            name: None,
            user: None,
            password: None,
            identity: None,
        }
    }
}

/// The password is left out, so that it cannot reach a log.
impl std::fmt::Debug for Hello<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Hello").field("name", &self.name).field("user", &self.user).finish_non_exhaustive()
    }
}

impl<'a> Subscribe<'a> {
    const GROUP: u8 = 1;
    const DURABLE: u8 = 2;
    const PREFETCH: u8 = 3;
    const LAST_VALUES: u8 = 4;
    const LOSSY: u8 = 5;
    const SINGLE_ACTIVE: u8 = 6;
    const TAKE_QUEUE: u8 = 7;
    const TAIL: u8 = 8;

    pub fn new(id: u32, kind: FilterKind, filter: &'a [u8]) -> Self {
        Self {
            id,
            kind,
            filter,
            group: None,
            durable: None,
            prefetch: None,
            last_values: false,
            lossy: false,
            single_active: false,
            take_queue: false,
            tail: false,
            unknown_field: None,
        }
    }

    fn decode(reader: &mut Reader<'a>) -> Option<Self> {
        let id = reader.u32()?;
        let kind = match reader.u8()? {
            0 => FilterKind::Pattern,
            1 => FilterKind::ExactPattern,
            2 => FilterKind::ChannelSet,
            _ => return None,
        };
        let mut subscribe = Self::new(id, kind, reader.bytes16()?);
        fields::read(reader, |tag, value| {
            match tag {
                Self::GROUP => subscribe.group = Some(text(value)?),
                Self::DURABLE => subscribe.durable = Some(text(value)?),
                Self::PREFETCH => subscribe.prefetch = Some(u32::from_le_bytes(value.try_into().ok()?)),
                Self::LAST_VALUES => subscribe.last_values = true,
                Self::LOSSY => subscribe.lossy = true,
                Self::SINGLE_ACTIVE => subscribe.single_active = true,
                Self::TAKE_QUEUE => subscribe.take_queue = true,
                Self::TAIL => subscribe.tail = true,
                _ => subscribe.unknown_field = Some(tag),
            }
            Some(())
        })?;
        Some(subscribe)
    }

    fn encode(&self, out: &mut Vec<u8>) {
        out.extend(self.id.to_le_bytes());
        out.push(self.kind as u8);
        put_bytes16(out, self.filter);
        fields::put(out, Self::GROUP, self.group);
        fields::put(out, Self::DURABLE, self.durable);
        fields::put(out, Self::PREFETCH, self.prefetch.map(u32::to_le_bytes));
        fields::put(out, Self::LAST_VALUES, self.last_values.then_some(b""));
        fields::put(out, Self::LOSSY, self.lossy.then_some(b""));
        fields::put(out, Self::SINGLE_ACTIVE, self.single_active.then_some(b""));
        fields::put(out, Self::TAKE_QUEUE, self.take_queue.then_some(b""));
        fields::put(out, Self::TAIL, self.tail.then_some(b""));
        if let Some(tag) = self.unknown_field {
            fields::put(out, tag, Some(b""));
        }
    }
}
