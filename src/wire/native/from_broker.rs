//! Encodes and decodes the native frames that the broker sends to a client.

use super::fields::{self, put_bytes16, text};
use super::{CloseReason, ErrorCode, FrameError, frame};
use crate::message::{ConnectionId, Delivery, Reader};

const WELCOME: u8 = 0x81;
pub(super) const MESSAGE: u8 = 0x82;
const SUBSCRIBED: u8 = 0x83;
pub(super) const UNSUBSCRIBED: u8 = 0x84;
const FLUSHED: u8 = 0x85;
const HEARTBEAT: u8 = 0x86;
const MISSED: u8 = 0x87;
const NO_RESPONDERS: u8 = 0x88;
const REFUSED: u8 = 0x89;
const CLOSING: u8 = 0x8a;
const STORED: u8 = 0x8b;
const DURABLE: u8 = 0x8c;
const DONE: u8 = 0x8d;
const CAUGHT_UP: u8 = 0x8e;
const LOST: u8 = 0x8f;

/// WELCOME and CLOSING have this field in common.
const NODES: u8 = 3;

const REDELIVERED: u8 = 0x01;
const TO_SETTLE: u8 = 0x02;
const LAST_VALUE: u8 = 0x04;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BrokerFrame<'a> {
    Welcome(Welcome<'a>),
    /// An encoded message for a subscription, not yet checked.
    Message {
        id: u32,
        publisher: ConnectionId,
        delivery: Delivery,
        message: &'a [u8],
    },
    Subscribed {
        id: u32,
    },
    Unsubscribed {
        id: u32,
    },
    Flushed {
        token: u32,
    },
    Heartbeat,
    /// This many more of a subscription's messages have been dropped.
    Missed {
        id: u32,
        count: u64,
        /// Whether they were dropped without the publisher's consent, which a QoS or a TTL would have given.
        is_discarded: bool,
    },
    /// Nobody was subscribed to a request whose reply address this subscription listens on.
    NoResponders {
        id: u32,
        reply: &'a str,
    },
    Refused {
        what: Refusal,
        code: ErrorCode,
        text: &'a str,
    },
    /// The last frame of a connection.
    Closing {
        reason: CloseReason,
        text: &'a str,
        /// As in [`Welcome`], from a node that refuses a new connection as unavailable.
        nodes: Option<&'a str>,
    },
    /// `count` STORE frames in a row, from the sequence number `first`, were each taken by this many backlogs.
    Stored {
        first: u64,
        count: u32,
        backlogs: u32,
        /// Whether no subscriber got them and nothing keeps them.
        is_unroutable: bool,
    },
    /// One line of the answer to LIST_DURABLES.
    Durable(DurableReport<'a>),
    /// All the last values that this subscription asked for have been sent.
    CaughtUp {
        id: u32,
    },
    /// This many more of the connection's lossy publishes have not arrived.
    Lost {
        count: u32,
    },
    /// The request with this token has succeeded.
    Done {
        token: u32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DurableReport<'a> {
    pub name: &'a str,
    pub pattern: &'a str,
    pub waiting: u64,
    pub waiting_bytes: u64,
    pub unsettled: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Welcome<'a> {
    pub version: u16,
    pub connection: ConnectionId,
    pub max_payload: u32,
    pub heartbeat_ms: u32,
    /// The broker's product and release, for people to read.
    pub server: Option<&'a str>,
    /// The ID of the broker's data directory, or 0 if the frame has none.
    pub directory: u64,
    /// The URLs of a cluster's nodes, separated by commas.
    pub nodes: Option<&'a str>,
}

/// What the broker refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// A PUBLISH frame was refused. A connection's PUBLISH frames are numbered from 1.
    Publish {
        number: u64,
    },
    Subscribe {
        id: u32,
    },
    Store {
        sequence: u64,
    },
    /// A LIST_DURABLES, DELETE_DURABLE or FORGET frame was refused.
    Request {
        token: u32,
    },
}

impl<'a> BrokerFrame<'a> {
    /// Decodes a frame. Bytes after the fields that this version knows are ignored, so that a later version may add
    /// fields.
    #[inline]
    pub fn decode(kind: u8, body: &'a [u8]) -> Result<Self, FrameError> {
        if !(WELCOME..=LOST).contains(&kind) {
            return Err(FrameError::UnknownType(kind));
        }
        Self::decode_known(kind, &mut Reader::new(body)).ok_or(FrameError::Malformed(kind))
    }

    #[inline]
    fn decode_known(kind: u8, reader: &mut Reader<'a>) -> Option<Self> {
        Some(match kind {
            MESSAGE => {
                let (id, publisher, flags) = (reader.u32()?, ConnectionId(reader.u64()?), reader.u8()?);
                let to_settle = if flags & TO_SETTLE != 0 { Some((reader.u64()?, reader.u32()?)) } else { None };
                let last_value = (flags & LAST_VALUE != 0).then_some(false);
                let delivery = Delivery { redelivered: flags & REDELIVERED != 0, to_settle, last_value };
                Self::Message { id, publisher, delivery, message: reader.rest() }
            }
            STORED => Self::Stored {
                first: reader.u64()?,
                count: reader.u32()?,
                backlogs: reader.u32()?,
                is_unroutable: reader.u8() == Some(1),
            },
            DURABLE => Self::Durable(DurableReport {
                name: text(reader.bytes16()?)?,
                pattern: text(reader.bytes16()?)?,
                waiting: reader.u64()?,
                waiting_bytes: reader.u64()?,
                unsettled: reader.u64()?,
            }),
            CAUGHT_UP => Self::CaughtUp { id: reader.u32()? },
            LOST => Self::Lost { count: reader.u32()? },
            DONE => Self::Done { token: reader.u32()? },
            WELCOME => Self::Welcome(Welcome::decode(reader)?),
            SUBSCRIBED => Self::Subscribed { id: reader.u32()? },
            UNSUBSCRIBED => Self::Unsubscribed { id: reader.u32()? },
            FLUSHED => Self::Flushed { token: reader.u32()? },
            HEARTBEAT => Self::Heartbeat,
            MISSED => Self::Missed { id: reader.u32()?, count: reader.u64()?, is_discarded: reader.u8() == Some(1) },
            NO_RESPONDERS => Self::NoResponders { id: reader.u32()?, reply: text(reader.bytes16()?)? },
            REFUSED => Self::Refused {
                what: Refusal::decode(reader)?,
                code: ErrorCode(reader.u16()?),
                text: text(reader.bytes16()?)?,
            },
            CLOSING => {
                let (reason, why, mut nodes) = (CloseReason(reader.u16()?), text(reader.bytes16()?)?, None);
                fields::read(
                    reader,
                    |tag, value| if tag == NODES { text(value).map(|it| nodes = Some(it)) } else { Some(()) },
                )?;
                Self::Closing { reason, text: why, nodes }
            }
            _ => return None,
        })
    }

    /// Appends the frame. Each text in it must be shorter than 64 KiB.
    pub fn encode(&self, out: &mut Vec<u8>) {
        match *self {
            Self::Welcome(welcome) => frame(out, WELCOME, |out| welcome.encode(out)),
            Self::Message { id, publisher, delivery, message } => {
                encode_message_head(id, publisher, delivery, message.len(), out);
                out.extend_from_slice(message);
            }
            Self::Stored { first, count, backlogs, is_unroutable } => frame(out, STORED, |out| {
                out.extend(first.to_le_bytes());
                out.extend([count, backlogs].map(u32::to_le_bytes).as_flattened());
                out.extend(is_unroutable.then_some(1));
            }),
            Self::Durable(DurableReport { name, pattern, waiting, waiting_bytes, unsettled }) => {
                frame(out, DURABLE, |out| {
                    [name, pattern].iter().for_each(|text| put_bytes16(out, text.as_bytes()));
                    out.extend([waiting, waiting_bytes, unsettled].map(u64::to_le_bytes).as_flattened());
                })
            }
            Self::CaughtUp { id } => frame(out, CAUGHT_UP, |out| out.extend(id.to_le_bytes())),
            Self::Lost { count } => frame(out, LOST, |out| out.extend(count.to_le_bytes())),
            Self::Done { token } => frame(out, DONE, |out| out.extend(token.to_le_bytes())),
            Self::Subscribed { id } => frame(out, SUBSCRIBED, |out| out.extend(id.to_le_bytes())),
            Self::Unsubscribed { id } => frame(out, UNSUBSCRIBED, |out| out.extend(id.to_le_bytes())),
            Self::Flushed { token } => frame(out, FLUSHED, |out| out.extend(token.to_le_bytes())),
            Self::Heartbeat => frame(out, HEARTBEAT, |_| ()),
            Self::Missed { id, count, is_discarded } => frame(out, MISSED, |out| {
                out.extend(id.to_le_bytes());
                out.extend(count.to_le_bytes());
                out.extend(is_discarded.then_some(1));
            }),
            Self::NoResponders { id, reply } => frame(out, NO_RESPONDERS, |out| {
                out.extend(id.to_le_bytes());
                put_bytes16(out, reply.as_bytes());
            }),
            Self::Refused { what, code, text } => frame(out, REFUSED, |out| {
                what.encode(out);
                out.extend(code.0.to_le_bytes());
                put_bytes16(out, text.as_bytes());
            }),
            Self::Closing { reason, text, nodes } => frame(out, CLOSING, |out| {
                out.extend(reason.0.to_le_bytes());
                put_bytes16(out, text.as_bytes());
                fields::put(out, NODES, nodes);
            }),
        }
    }
}

/// Appends a MESSAGE frame up to the message itself, whose `len` bytes must follow.
#[inline(always)]
pub fn encode_message_head(id: u32, publisher: ConnectionId, delivery: Delivery, len: usize, out: &mut Vec<u8>) {
    let mut head = [0; 18];
    head[..4].copy_from_slice(&((delivery.to_settle.map_or(14, |_| 26) + len) as u32).to_le_bytes());
    head[4] = MESSAGE;
    head[5..9].copy_from_slice(&id.to_le_bytes());
    head[9..17].copy_from_slice(&publisher.0.to_le_bytes());
    head[17] = if delivery.redelivered { REDELIVERED } else { 0 }
        | delivery.to_settle.map_or(0, |_| TO_SETTLE)
        | delivery.last_value.map_or(0, |_| LAST_VALUE);
    out.extend_from_slice(&head);
    if let Some((message, deliveries)) = delivery.to_settle {
        out.extend_from_slice(&message.to_le_bytes());
        out.extend_from_slice(&deliveries.to_le_bytes());
    }
}

impl<'a> Welcome<'a> {
    const SERVER: u8 = 1;
    const DIRECTORY: u8 = 2;

    fn decode(reader: &mut Reader<'a>) -> Option<Self> {
        let (version, connection) = (reader.u16()?, ConnectionId(reader.u64()?));
        let (max_payload, heartbeat_ms) = (reader.u32()?, reader.u32()?);
        let (mut server, mut directory, mut nodes) = (None, 0, None);
        fields::read(reader, |tag, value| {
            match tag {
                Self::SERVER => server = Some(text(value)?),
                NODES => nodes = Some(text(value)?),
                Self::DIRECTORY => directory = u64::from_le_bytes(value.try_into().ok()?),
                _ => {}
            }
            Some(())
        })?;
        Some(Self { version, connection, max_payload, heartbeat_ms, server, directory, nodes })
    }

    fn encode(&self, out: &mut Vec<u8>) {
        out.extend(self.version.to_le_bytes());
        out.extend(self.connection.0.to_le_bytes());
        out.extend(self.max_payload.to_le_bytes());
        out.extend(self.heartbeat_ms.to_le_bytes());
        fields::put(out, Self::SERVER, self.server);
        fields::put(out, Self::DIRECTORY, Some(self.directory.to_le_bytes()));
        fields::put(out, NODES, self.nodes);
    }
}

impl Refusal {
    const PUBLISH: u8 = 1;
    const SUBSCRIBE: u8 = 2;
    const STORE: u8 = 3;
    const REQUEST: u8 = 4;

    fn decode(reader: &mut Reader<'_>) -> Option<Self> {
        match (reader.u8()?, reader.u64()?) {
            (Self::PUBLISH, number) => Some(Self::Publish { number }),
            (Self::SUBSCRIBE, id) => Some(Self::Subscribe { id: id.try_into().ok()? }),
            (Self::STORE, sequence) => Some(Self::Store { sequence }),
            (Self::REQUEST, token) => Some(Self::Request { token: token.try_into().ok()? }),
            _ => None,
        }
    }

    fn encode(self, out: &mut Vec<u8>) {
        let (kind, which) = match self {
            Self::Publish { number } => (Self::PUBLISH, number),
            Self::Subscribe { id } => (Self::SUBSCRIBE, id.into()),
            Self::Store { sequence } => (Self::STORE, sequence),
            Self::Request { token } => (Self::REQUEST, token.into()),
        };
        out.push(kind);
        out.extend(which.to_le_bytes());
    }
}
