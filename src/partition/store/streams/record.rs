//! What the log's records say of a stream, as `docs/storage.md` specifies it. Each follows the stream's ID.

use std::borrow::Cow;
use std::sync::Arc;

use roaring::RoaringBitmap;

use crate::catalog::stream::{Gap, StreamConsumer};
use crate::message::stored::{Claim, DedupeKey, OrderKey};
use crate::message::varint::{number, put, put_all, put_text, rest, start, text};
use crate::message::{ClientId, MAX_SEQUENCE, Message, Reader};
use crate::time::{Time, Timestamp};

const APPENDED: u8 = 1;
const REMOVED: u8 = 2;
const HEAD: u8 = 3;
const CONSUMER: u8 = 4;
const CONSUMER_DELETED: u8 = 5;
const DELIVERED: u8 = 6;
const ACKNOWLEDGED: u8 = 7;
const DELETED: u8 = 8;
const FILED: u8 = 9;
const FILE_REMOVED: u8 = 10;
const RESET: u8 = 11;
const SCHEDULED: u8 = 12;
const UNSCHEDULED: u8 = 13;
const KEYED: u8 = 14;
const DELAYED: u8 = 15;

const HAS_CLAIM: u8 = 1;
const HAS_KEY: u8 = 2;
const HAS_EXPIRY: u8 = 4;
const IS_MARKER: u8 = 8;
const HAS_ORIGIN: u8 = 16;
const IS_IN_BATCH: u8 = 32;
const IS_SCHEDULE: u8 = 64;
const ADVANCES: u8 = 128;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StreamRecord<'a> {
    /// A new message, or a copy that replaces an earlier record of it.
    Appended(Appended<'a>),
    /// These messages, in rising order, have left the stream.
    Removed(Cow<'a, [u64]>),
    Head(Head),
    /// It makes the consumer with this number, or changes its settings. Among the messages up to `latest_through`, the
    /// consumer takes only the last of each subject.
    Consumer {
        id: u64,
        definition: Arc<StreamConsumer>,
        latest_through: u64,
        cursor: Cursor,
    },
    ConsumerDeleted(u64),
    /// A consumer has come this far, and these messages wait to be acknowledged.
    Delivered(u64, Cursor, Cow<'a, [(u64, Delivered)]>),
    /// It does what `Delivered` does, and gives these messages order keys. Those that are not unacknowledged are held.
    /// It is one record so that no crash leaves the cursor past a message that is neither.
    Keyed {
        id: u64,
        cursor: Cursor,
        keys: Cow<'a, [(u64, OrderKey)]>,
        unacked: Cow<'a, [(u64, Delivered)]>,
    },
    /// Each of these unacknowledged messages of a consumer comes again at its time.
    Delayed(u64, Cow<'a, [(u64, Time)]>),
    /// A consumer is done with these messages, which are in rising order.
    Acknowledged(u64, Cow<'a, [u64]>),
    /// A consumer starts again after this message, as if it had never had any.
    Reset(u64, u64),
    /// The stream is gone. The catalog has the lasting record of that.
    Deleted,
    /// These messages are in the file that starts at `first`, and no longer in the log. Each is given by its distance
    /// from `first`. A new version of a file replaces the old one.
    Filed {
        first: u64,
        version: u32,
        offsets: Cow<'a, RoaringBitmap>,
    },
    /// All the messages of the file that starts at this number have left the stream.
    FileRemoved(u64),
    /// Each of these messages is a schedule, with its next time by the system's clock and its publisher.
    Scheduled(Vec<(u64, Time, Arc<str>)>),
    /// This message is no longer a schedule.
    Unscheduled(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Appended<'a> {
    pub sequence: u64,
    pub time: Timestamp,
    /// What it counts for against the stream's limit on bytes.
    pub size: u32,
    pub claim: Option<Claim>,
    /// The publisher's own ID for it, and until when another message with that ID is a repeat.
    pub key: Option<(DedupeKey, Time)>,
    pub expiry: Option<Expiry>,
    /// The stream's key for the mirror or source that it is from, and where to go on there.
    pub origin: Option<(u64, u64)>,
    /// It is part of an atomic batch, and counts only together with the messages up to this one.
    pub batch_end: Option<u64>,
    /// It is a schedule, with its first time by the system's clock and its publisher.
    pub schedule: Option<(Time, &'a str)>,
    /// The schedule with this number has made it or is stopped by it, and has this time next.
    pub advances: Option<(u64, Time)>,
    pub message: Message<'a>,
}

/// A message's own TTL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Expiry {
    /// With `None` it never expires, whatever the stream's limit on age is.
    pub at: Option<Timestamp>,
    /// It only marks that its subject's last message has expired, and so leaves no marker itself.
    pub is_marker: bool,
}

/// What a stream must remember although the messages that it comes from may be gone. Each number only rises.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Head {
    pub last: u64,
    pub last_time: Timestamp,
    pub gap: Gap,
    /// For the key of each mirror or source, the number to go on from there.
    pub origins: Vec<(u64, u64)>,
}

/// How far a consumer has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cursor {
    /// The last message that it has delivered for the first time.
    pub stream_sequence: u64,
    /// How many deliveries it has made.
    pub consumer_sequence: u64,
    /// How many of its messages the stream's limits have removed undelivered, since a reader was last told.
    pub trimmed: u64,
    /// With the ack policy `all`, the limits have removed this many messages that it had delivered and that are after
    /// its last acknowledgement. A client that resumes there has missed them.
    pub trimmed_unacked: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Delivered {
    /// The consumer's count of deliveries when it first delivered this message.
    pub consumer_sequence: u64,
    pub deliveries: u32,
}

impl Delivered {
    /// The most that it takes in a record.
    pub const BYTES: usize = 24;
}

/// Writes each number as its distance from the one before it, which is mostly one byte.
fn put_rising(out: &mut Vec<u8>, numbers: &[u64]) {
    let mut last = 0;
    numbers.iter().for_each(|&number| put(out, number - std::mem::replace(&mut last, number)));
}

fn sequence(reader: &mut Reader<'_>) -> Option<u64> {
    number(reader).filter(|&sequence| sequence <= MAX_SEQUENCE)
}

fn rising(reader: &mut Reader<'_>) -> Option<Cow<'static, [u64]>> {
    let mut last = 0u64;
    rest(reader, |reader| last.checked_add(number(reader)?).inspect(|&next| last = next)).map(Cow::from)
}

fn cursor(reader: &mut Reader<'_>) -> Option<Cursor> {
    Some(Cursor {
        stream_sequence: sequence(reader)?,
        consumer_sequence: number(reader)?,
        trimmed: number(reader)?,
        trimmed_unacked: number(reader)?,
    })
}

fn put_unacked(out: &mut Vec<u8>, cursor: &Cursor, unacked: &[(u64, Delivered)]) {
    for (sequence, Delivered { consumer_sequence, deliveries }) in unacked {
        put_all(out, &[*sequence, cursor.consumer_sequence - consumer_sequence, (*deliveries).into()]);
    }
}

fn unacked(reader: &mut Reader<'_>, cursor: &Cursor) -> Option<Vec<(u64, Delivered)>> {
    rest(reader, |reader| {
        let (sequence, first) = (sequence(reader)?, cursor.consumer_sequence.checked_sub(number(reader)?)?);
        Some((sequence, Delivered { consumer_sequence: first, deliveries: number(reader)? }))
    })
}

impl<'a> StreamRecord<'a> {
    /// Appends the record's start to `head`, and gives its end, which is too large to copy twice.
    #[inline]
    pub fn encode(&self, head: &mut Vec<u8>) -> &'a [u8] {
        match self {
            Self::Appended(appended) => return appended.encode(head),
            Self::Removed(sequences) => {
                head.push(REMOVED);
                put_rising(head, sequences);
            }
            Self::Head(Head { last, last_time, gap, origins }) => {
                start(head, HEAD, &[*last, last_time.0, gap.messages, gap.after_sequence, gap.at.0]);
                origins.iter().for_each(|&(key, next)| put_all(head, &[key, next]));
            }
            Self::Consumer { id, definition, latest_through, cursor: it } => {
                start(
                    head,
                    CONSUMER,
                    &[*id, *latest_through, it.stream_sequence, it.consumer_sequence, it.trimmed, it.trimmed_unacked],
                );
                serde_json::to_writer(head, definition).expect("a consumer is JSON");
            }
            Self::ConsumerDeleted(id) => start(head, CONSUMER_DELETED, &[*id]),
            Self::Delivered(id, it, unacked) => {
                start(
                    head,
                    DELIVERED,
                    &[*id, it.stream_sequence, it.consumer_sequence, it.trimmed, it.trimmed_unacked],
                );
                put_unacked(head, it, unacked);
            }
            Self::Keyed { id, cursor: it, keys, unacked } => {
                start(head, KEYED, &[*id, it.stream_sequence, it.consumer_sequence, it.trimmed, it.trimmed_unacked]);
                put(head, keys.len() as u64);
                for (sequence, key) in keys.iter() {
                    put(head, *sequence);
                    head.extend_from_slice(&key.0);
                }
                put_unacked(head, it, unacked);
            }
            Self::Delayed(id, delays) => {
                start(head, DELAYED, &[*id]);
                delays.iter().for_each(|&(sequence, until)| put_all(head, &[sequence, until.0]));
            }
            Self::Acknowledged(id, sequences) => {
                start(head, ACKNOWLEDGED, &[*id]);
                put_rising(head, sequences);
            }
            &Self::Reset(id, after) => start(head, RESET, &[id, after]),
            Self::Deleted => head.push(DELETED),
            Self::Filed { first, version, offsets } => {
                start(head, FILED, &[*first, (*version).into()]);
                offsets.serialize_into(head).expect("a vector takes a write");
            }
            Self::FileRemoved(first) => start(head, FILE_REMOVED, &[*first]),
            Self::Scheduled(all) => {
                head.push(SCHEDULED);
                for (sequence, time, user) in all {
                    put_all(head, &[*sequence, time.0]);
                    put_text(head, user);
                }
            }
            Self::Unscheduled(sequence) => start(head, UNSCHEDULED, &[*sequence]),
        }
        &[]
    }

    #[inline]
    pub fn decode(reader: &mut Reader<'a>) -> Option<Self> {
        Some(match reader.u8()? {
            APPENDED => Self::Appended(Appended::decode(reader)?),
            REMOVED => Self::Removed(rising(reader)?),
            HEAD => Self::Head(Head {
                last: sequence(reader)?,
                last_time: Timestamp(number(reader)?),
                gap: Gap { messages: number(reader)?, after_sequence: number(reader)?, at: Timestamp(number(reader)?) },
                origins: rest(reader, |reader| number(reader).zip(number(reader)))?,
            }),
            CONSUMER => Self::Consumer {
                id: number(reader)?,
                latest_through: sequence(reader)?,
                cursor: cursor(reader)?,
                definition: serde_json::from_slice(reader.rest()).ok()?,
            },
            CONSUMER_DELETED => Self::ConsumerDeleted(number(reader)?),
            DELIVERED => {
                let (id, cursor) = (number(reader)?, cursor(reader)?);
                Self::Delivered(id, cursor, unacked(reader, &cursor)?.into())
            }
            KEYED => {
                let (id, cursor, count) = (number(reader)?, cursor(reader)?, number::<u64>(reader)?);
                let keys: Option<Vec<_>> =
                    (0..count).map(|_| Some((sequence(reader)?, OrderKey(reader.array()?)))).collect();
                Self::Keyed { id, cursor, keys: keys?.into(), unacked: unacked(reader, &cursor)?.into() }
            }
            DELAYED => {
                let id = number(reader)?;
                Self::Delayed(id, rest(reader, |reader| Some((sequence(reader)?, Time(number(reader)?))))?.into())
            }
            ACKNOWLEDGED => Self::Acknowledged(number(reader)?, rising(reader)?),
            RESET => Self::Reset(number(reader)?, sequence(reader)?),
            DELETED => Self::Deleted,
            FILED => {
                let (first, version) = (sequence(reader)?, number(reader)?);
                let offsets = RoaringBitmap::deserialize_from(reader.rest()).ok()?;
                let is_valid = first > 0 && first + u64::from(offsets.max()?) <= MAX_SEQUENCE;
                is_valid.then_some(Self::Filed { first, version, offsets: Cow::Owned(offsets) })?
            }
            FILE_REMOVED => Self::FileRemoved(sequence(reader)?),
            SCHEDULED => Self::Scheduled(rest(reader, |reader| {
                Some((sequence(reader)?, Time(number(reader)?), Arc::<str>::from(text(reader)?)))
            })?),
            UNSCHEDULED => Self::Unscheduled(sequence(reader)?),
            _ => return None,
        })
    }
}

impl<'a> Appended<'a> {
    /// The most that its record takes beside the message, and the name of a schedule's publisher.
    pub const OVERHEAD: usize = 160;

    /// Makes the record of a message that has none of the optional parts.
    pub fn new(sequence: u64, time: Timestamp, size: u32, message: Message<'a>) -> Self {
        let (claim, key, expiry, origin, batch_end, schedule, advances) = Default::default();
        Self { sequence, time, size, claim, key, expiry, origin, batch_end, schedule, advances, message }
    }

    #[inline]
    fn encode(&self, head: &mut Vec<u8>) -> &'a [u8] {
        let flag = |flag, is_set| if is_set { flag } else { 0 };
        let parts = flag(HAS_CLAIM, self.claim.is_some())
            | flag(HAS_KEY, self.key.is_some())
            | flag(HAS_EXPIRY, self.expiry.is_some())
            | flag(IS_MARKER, self.expiry.is_some_and(|it| it.is_marker))
            | flag(HAS_ORIGIN, self.origin.is_some())
            | flag(IS_IN_BATCH, self.batch_end.is_some())
            | flag(IS_SCHEDULE, self.schedule.is_some())
            | flag(ADVANCES, self.advances.is_some());
        head.extend_from_slice(&[APPENDED, parts]);
        head.extend_from_slice(&self.time.0.to_le_bytes());
        put_all(head, &[self.sequence, self.size.into()]);
        if let Some(Claim { producer, sequence, floor }) = self.claim {
            head.extend_from_slice(&producer.0);
            put_all(head, &[sequence, sequence - floor]);
        }
        if let Some((key, until)) = self.key {
            head.extend_from_slice(&key.0);
            put(head, until.0);
        }
        self.expiry.into_iter().for_each(|expiry| put(head, expiry.at.map_or(0, |at| at.0)));
        self.origin.into_iter().for_each(|(key, next)| put_all(head, &[key, next]));
        self.batch_end.into_iter().for_each(|last| put(head, last));
        if let Some((time, user)) = self.schedule {
            put(head, time.0);
            put_text(head, user);
        }
        self.advances.into_iter().for_each(|(sequence, next)| put_all(head, &[sequence, next.0]));
        self.message.as_bytes()
    }

    #[inline]
    fn decode(reader: &mut Reader<'a>) -> Option<Self> {
        let (parts, time) = (reader.u8()?, Timestamp(reader.u64()?));
        let mut new = Self::new(sequence(reader).filter(|&it| it > 0)?, time, number(reader)?, Message::trusted(&[]));
        if parts & HAS_CLAIM != 0 {
            let (producer, sequence) = (ClientId(reader.array()?), number::<u64>(reader)?);
            new.claim = Some(Claim { producer, sequence, floor: sequence.checked_sub(number(reader)?)? });
        }
        if parts & HAS_KEY != 0 {
            new.key = Some((DedupeKey(reader.array()?), Time(number(reader)?)));
        }
        if parts & HAS_EXPIRY != 0 {
            let at = Some(Timestamp(number(reader)?)).filter(|at| at.0 > 0);
            new.expiry = Some(Expiry { at, is_marker: parts & IS_MARKER != 0 });
        }
        if parts & HAS_ORIGIN != 0 {
            new.origin = Some((number(reader)?, number(reader)?));
        }
        if parts & IS_IN_BATCH != 0 {
            new.batch_end = Some(sequence(reader)?);
        }
        if parts & IS_SCHEDULE != 0 {
            new.schedule = Some((Time(number(reader)?), text(reader)?));
        }
        if parts & ADVANCES != 0 {
            new.advances = Some((sequence(reader)?, Time(number(reader)?)));
        }
        Some(Self { message: Message::framed(reader.rest())?, ..new })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::address::Subject;
    use crate::message::Draft;

    proptest! {
            #![proptest_config(crate::seeded())]

            #[test]
            fn records_are_read_as_they_were_written(big: u64, small: u32, id: [u8; 16], parts: [bool; 5]) {
                let (sequence, mut bytes) = (1 + big % MAX_SEQUENCE, Vec::new());
                let message = Draft::new(Subject::new("a.b").unwrap(), &id).encode(&mut bytes);
                let appended = Appended {
                    claim: parts[0].then_some(Claim { producer: ClientId(id), sequence: big, floor: big / 2 }),
                    key: parts[1].then_some((DedupeKey(id), Time(big))),
                    expiry: parts[2].then_some(Expiry { at: (big > 0).then_some(Timestamp(big)), is_marker: parts[0] }),
                    origin: parts[3].then_some((big, big)),
                    batch_end: parts[4].then_some(sequence),
                    ..Appended::new(sequence, Timestamp(big), small, message)
                };
                let cursor = Cursor { stream_sequence: sequence, consumer_sequence: big, trimmed: big, trimmed_unacked: sequence };
                let unacked = [(sequence, Delivered { consumer_sequence: big / 3, deliveries: small })];
                let gap = Gap { messages: big, after_sequence: sequence, at: Timestamp(big) };
                for record in [
                    StreamRecord::Appended(appended),
                    StreamRecord::Appended(Appended { schedule: Some((Time(big >> 20), "ann")), advances: Some((sequence, Time(big >> 20))), origin: None, ..appended }),
                    StreamRecord::Scheduled(vec![(1, Time(0), "".into()), (sequence, Time(big), "ann".into())]),
                    StreamRecord::Unscheduled(sequence),
                    StreamRecord::Removed(vec![1, sequence].into()),
                    StreamRecord::Head(Head { last: sequence, last_time: Timestamp(big), gap, origins: vec![(big, 1)] }),
                    StreamRecord::ConsumerDeleted(big),
                    StreamRecord::Filed { first: 1 + sequence / 2, version: small, offsets: Cow::Owned([small].into()) },
                    StreamRecord::FileRemoved(sequence),
    StreamRecord::Reset(big, sequence),
                    StreamRecord::Delivered(big, cursor, unacked[..].into()),
                    StreamRecord::Acknowledged(big, vec![sequence].into()),
                    StreamRecord::Keyed { id: big, cursor, keys: vec![(sequence, OrderKey(big.to_le_bytes()))].into(), unacked: unacked[..].into() },
                    StreamRecord::Delayed(big, vec![(sequence, Time(big))].into()),
                ] {
                    let mut written = Vec::new();
                    let end = record.encode(&mut written);
                    prop_assert!(written.len() <= Appended::OVERHEAD);
                    written.extend_from_slice(end);
                    prop_assert_eq!(StreamRecord::decode(&mut Reader::new(&written)), Some(record));
                }
            }

            #[test]
            fn no_bytes_make_reading_panic(kind in 0..17_u8, rest: Vec<u8>) {
                let bytes = [&[kind], &rest[..]].concat();
                prop_assert!(StreamRecord::decode(&mut Reader::new(&bytes)).is_none() || (1..=DELAYED).contains(&kind));
            }
        }
}
