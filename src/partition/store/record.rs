//! What the log's records say, as `docs/storage.md` specifies it. A number is a LEB128 varint unless it is an ID.

use std::borrow::Cow;
use std::sync::Arc;

use super::keys::Sighting;
use super::producers::Run;
use super::streams::{Appended, StreamRecord};
use crate::address::{Address, Pattern};
use crate::catalog::stream::StreamId;
use crate::catalog::{Change, Concerns, Definition, Durable, DurableId, DurableName, Setting, SettingName};
use crate::message::stored::{Claim, DedupeKey, Due, LossCounts, MessageId, OrderKey, Refusal};
use crate::message::varint::{number, put, put_all, put_text, rest, start, text};
use crate::message::{ClientId, ConnectionId, Message, MessageRef, Reader};
use crate::sabotage::Sabotage;
use crate::time::{Reading, Time};

const MESSAGE: u8 = 1;
const REMOVED: u8 = 2;
const COUNTED: u8 = 3;
const OUTCOMES: u8 = 4;
const KEYS: u8 = 5;
const COUNTERS: u8 = 6;
const DECLARED: u8 = 7;
const DELETED: u8 = 8;
const LAST_VALUE: u8 = 9;
const FORGOTTEN: u8 = 10;
const DEFINED: u8 = 11;
const UNDEFINED: u8 = 12;
const SET: u8 = 13;
const UNSET: u8 = 14;
const MISSED: u8 = 15;
const CLOCK: u8 = 16;
const UNREPORTED: u8 = 17;
const CHECKPOINTED: u8 = 18;
const STREAM: u8 = 19;
const STREAM_KEYS: u8 = 20;
const UNTOLD: u8 = 21;
const DELAYED: u8 = 22;

const HAS_CLAIM: u8 = 1;
const HAS_KEY: u8 = 2;
const HAS_HOLDS: u8 = 4;
const REPLACES: u8 = 8;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Record<'a> {
    /// A new message, or a copy that replaces an earlier record of it.
    Message(Kept<'a>),
    /// These messages have left a durable's backlog, or with `None` their subjects' queues.
    Removed(Option<DurableId>, Cow<'a, [MessageId]>),
    /// They have been delivered this many times from there.
    Counted(Option<DurableId>, u32, Cow<'a, [MessageId]>),
    /// They wait there until this time, by the broker's clock.
    Delayed(Option<DurableId>, Time, Cow<'a, [MessageId]>),
    /// What became of some of a producer's messages. It will not send those below `floor` again.
    Outcomes {
        producer: ClientId,
        floor: u64,
        runs: Vec<Run>,
    },
    /// The publishers' own message IDs that a checkpoint remembers.
    Keys(Vec<Sighting>),
    /// These keep the IDs of messages and of durables from being used again.
    Counters {
        carry: u32,
        last_durable: u64,
    },
    /// Only the controller's shard logs the catalog. Any shard may log that the backlog of a durable or queue is deleted.
    Catalog(Change),
    /// A cluster logs this ahead of a change to the catalog, and again with nothing once every home has applied the change.
    Untold(Concerns),
    /// It replaces any earlier one of its address.
    LastValue {
        publisher: ConnectionId,
        deadline: Option<Time>,
        message: Message<'a>,
    },
    /// These addresses have no last value any more.
    Forgotten(Vec<Name>),
    /// The system's clock has been set. The latest of all shards' readings counts.
    Clock(Reading),
    /// A clean stop hands these counts to the next start.
    Unreported(Unreported),
    /// A durable or a shovel has now missed this many messages that no subscriber has been told of.
    Missed(DurableId, u64),
    /// The checkpoint that starts at this position of the log is complete.
    Checkpointed(u64),
    Stream(StreamId, StreamRecord<'a>),
    /// The publishers' own IDs of messages in streams. Each stream has a window of its own, so a time here is its end.
    StreamKeys(Vec<Sighting>),
}

/// Says whether an address is a channel, and has its bytes.
pub type Name = (bool, Box<[u8]>);

pub fn name_of(address: Address<'_>) -> Name {
    (matches!(address, Address::Channel(_)), address.as_bytes().into())
}

/// Counts of discarded messages that wait for their client's return. A clean stop hands them to the next start.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unreported {
    /// The start that has logged them. Only the next one reads them, so no record has to say that the client was told.
    pub boot: u32,
    pub client: ClientId,
    pub counts: LossCounts,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kept<'a> {
    pub id: MessageId,
    pub publisher: ConnectionId,
    pub claim: Option<Claim>,
    pub key: Option<(DedupeKey, Time)>,
    /// The scheduled message that is removed by this one, which is its successor or is itself as it fires.
    pub replaces: Option<MessageId>,
    pub holders: &'a [Holder],
    pub message: Message<'a>,
}

/// A backlog's hold on a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Holder {
    /// `None` is the queue of the message's subject.
    pub durable: Option<DurableId>,
    pub priority: u8,
    pub deadline: Option<Time>,
    pub deliveries: u32,
    pub due: Option<Due>,
    pub order_key: Option<OrderKey>,
}

impl Kept<'_> {
    /// The most that a message's record takes.
    pub fn size(holders: usize, message: Message<'_>) -> usize {
        104 + 45 * holders + message.as_bytes().len()
    }
}

fn put_ids(out: &mut Vec<u8>, kind: u8, numbers: &[u64], ids: &[MessageId]) {
    start(out, kind, numbers);
    out.extend(ids.iter().flat_map(|id| id.0.to_le_bytes()));
}

fn number_of(durable: Option<DurableId>) -> u64 {
    durable.map_or(0, |id| id.0)
}

#[inline]
fn backlog(reader: &mut Reader<'_>) -> Option<Option<DurableId>> {
    number(reader).map(|id| (id > 0).then_some(DurableId(id)))
}

#[inline]
fn deadline(reader: &mut Reader<'_>) -> Option<Option<Time>> {
    number(reader).map(|millis| (millis > 0).then_some(Time(millis)))
}

/// Stands where a forgotten name says whether it is a channel's, if its length takes two bytes.
const LONG_SUBJECT: u8 = 2;

fn name(reader: &mut Reader<'_>) -> Option<Name> {
    Some(match reader.u8()? {
        LONG_SUBJECT => (false, reader.bytes16()?.into()),
        is_channel => (is_channel != 0, reader.bytes8()?.into()),
    })
}

fn sighting(reader: &mut Reader<'_>) -> Option<Sighting> {
    Some(Sighting { key: DedupeKey(reader.array()?), at: Time(number(reader)?), outcome: number(reader)? })
}

fn loss_count(reader: &mut Reader<'_>) -> Option<(Box<[u8]>, u64)> {
    Some((number(reader).and_then(|len| reader.take(len))?.into(), number(reader)?))
}

fn ids(reader: &mut Reader<'_>) -> Option<Cow<'static, [MessageId]>> {
    let (ids, left_over) = reader.rest().as_chunks();
    left_over.is_empty().then(|| ids.iter().map(|&id| MessageId(u64::from_le_bytes(id))).collect())
}

impl<'a> Record<'a> {
    /// Gives the message of a backlog, or the last value, that it holds.
    pub fn message(&self) -> Option<Message<'a>> {
        match self {
            Self::Message(Kept { message, .. }) | Self::LastValue { message, .. } => Some(*message),
            _ => None,
        }
    }

    pub fn address(&self) -> Option<Address<'a>> {
        self.message().map(Message::address)
    }

    /// Gives what the record means to a single node, which keeps no roster and no transient definitions of a cluster's log.
    ///
    /// A binding stays, since it has no effect without both its ends.
    #[inline]
    pub fn for_single_node(self) -> Option<Self> {
        match &self {
            Self::Untold(_) | Self::Catalog(Change::Set(Setting::Roster(_))) => None,
            Self::Catalog(Change::Defined(definition) | Change::Undefined(definition)) => match definition {
                Definition::Exchange(exchange) if !exchange.is_durable => None,
                // The log may have messages under its ID, so no later queue may get that.
                Definition::Queue(queue) if !queue.is_durable => {
                    Some(Self::Counters { carry: 0, last_durable: queue.id.number()? })
                }
                _ => Some(self),
            },
            _ => Some(self),
        }
    }

    /// Replaces `head` with the record's start, and gives its end, which is too large to copy twice.
    #[inline]
    pub fn encode(&self, head: &mut Vec<u8>) -> &'a [u8] {
        head.clear();
        match self {
            Self::Message(kept) => return kept.encode(head),
            Self::Removed(durable, ids) => put_ids(head, REMOVED, &[number_of(*durable)], ids),
            Self::Counted(durable, count, ids) => put_ids(head, COUNTED, &[number_of(*durable), (*count).into()], ids),
            Self::Delayed(durable, until, ids) => put_ids(head, DELAYED, &[number_of(*durable), until.0], ids),
            Self::Outcomes { producer, floor, runs } => {
                head.push(OUTCOMES);
                head.extend(producer.0);
                put(head, *floor);
                for run in runs {
                    let result = run.result.map_or_else(|refusal| 2 * refusal as u64 + 1, |n| 2 * u64::from(n));
                    put_all(head, &[run.first, run.last - run.first, result]);
                }
            }
            Self::Stream(id, record) => {
                start(head, STREAM, &[id.0]);
                return record.encode(head);
            }
            Self::Keys(sightings) | Self::StreamKeys(sightings) => {
                head.push(if let Self::Keys(_) = self { KEYS } else { STREAM_KEYS });
                for Sighting { key, at, outcome } in sightings {
                    head.extend(key.0);
                    put_all(head, &[at.0, *outcome]);
                }
            }
            Self::Counters { carry, last_durable } => start(head, COUNTERS, &[(*carry).into(), *last_durable]),
            Self::Catalog(Change::Declared(durable)) => {
                start(head, DECLARED, &[durable.id.0]);
                for text in [&durable.name.user, &durable.name.name, durable.pattern.as_str()] {
                    put_text(head, text);
                }
            }
            Self::LastValue { publisher, deadline, message } => {
                head.push(LAST_VALUE);
                head.extend(publisher.0.to_le_bytes());
                put(head, deadline.map_or(0, |deadline| deadline.0));
                return message.as_bytes();
            }
            Self::Forgotten(names) => {
                head.push(FORGOTTEN);
                for (is_channel, address) in names {
                    match u8::try_from(address.len()) {
                        Ok(len) => head.extend([u8::from(*is_channel), len]),
                        Err(_) => head.extend([LONG_SUBJECT].into_iter().chain((address.len() as u16).to_le_bytes())),
                    }
                    head.extend_from_slice(address);
                }
            }
            Self::Catalog(change @ (Change::Defined(definition) | Change::Undefined(definition))) => {
                head.push(if let Change::Defined(_) = change { DEFINED } else { UNDEFINED });
                definition.encode(head);
            }
            Self::Catalog(Change::Set(setting)) => put_json(head, SET, setting),
            Self::Catalog(Change::Unset(name)) => put_json(head, UNSET, name),
            Self::Untold(concerns) => start(head, UNTOLD, &concerns.0),
            Self::Missed(id, count) => start(head, MISSED, &[id.0, *count]),
            Self::Unreported(Unreported { boot, client, counts }) => {
                start(head, UNREPORTED, &[(*boot).into()]);
                head.extend(client.0);
                for (label, count) in counts.iter() {
                    put(head, label.len() as u64);
                    head.extend_from_slice(label);
                    put(head, *count);
                }
            }
            Self::Checkpointed(position) => start(head, CHECKPOINTED, &[*position]),
            Self::Clock(Reading { time, wall }) => start(head, CLOCK, &[time.0, wall.0]),
            Self::Catalog(Change::Deleted(id)) => start(head, DELETED, &[id.0]),
        }
        &[]
    }

    /// Reads the record of a stream's message, without the stream's ID.
    #[inline]
    pub fn appended(bytes: &'a [u8]) -> Option<Appended<'a>> {
        let reader = &mut Reader::new(bytes.strip_prefix(&[STREAM])?);
        number::<u64>(reader)?;
        if let StreamRecord::Appended(appended) = StreamRecord::decode(reader)? { Some(appended) } else { None }
    }

    /// Reads a record whose CRC is right. A message's holders go into `holders`.
    #[inline]
    pub fn decode(bytes: &'a [u8], holders: &'a mut Vec<Holder>) -> Option<Self> {
        let reader = &mut Reader::new(bytes);
        Some(match reader.u8()? {
            MESSAGE => {
                holders.clear();
                let kept = Kept::decode(reader, |holder| holders.push(holder))?;
                Self::Message(Kept { holders, ..kept })
            }
            REMOVED => Self::Removed(backlog(reader)?, ids(reader)?),
            COUNTED => Self::Counted(backlog(reader)?, number(reader)?, ids(reader)?),
            DELAYED => Self::Delayed(backlog(reader)?, Time(number(reader)?), ids(reader)?),
            OUTCOMES => {
                Self::Outcomes { producer: ClientId(reader.array()?), floor: number(reader)?, runs: rest(reader, run)? }
            }
            KEYS => Self::Keys(rest(reader, sighting)?),
            STREAM_KEYS => Self::StreamKeys(rest(reader, sighting)?),
            STREAM => Self::Stream(StreamId(number(reader)?), StreamRecord::decode(reader)?),
            COUNTERS => Self::Counters { carry: number(reader)?, last_durable: number(reader)? },
            DECLARED => Self::Catalog(Change::Declared(Arc::new(Durable {
                id: backlog(reader)??,
                name: DurableName { user: text(reader)?.into(), name: text(reader)?.into() },
                pattern: Pattern::trusted(text(reader)?),
            }))),
            LAST_VALUE => Self::LastValue {
                publisher: ConnectionId(reader.u64()?),
                deadline: deadline(reader)?,
                message: Message::framed(reader.rest())?,
            },
            FORGOTTEN => Self::Forgotten(rest(reader, name)?),
            UNREPORTED => {
                let (boot, client) = (number(reader)?, ClientId(reader.array()?));
                Self::Unreported(Unreported { boot, client, counts: rest(reader, loss_count)?.into() })
            }
            CLOCK => Self::Clock(Reading { time: Time(number(reader)?), wall: Time(number(reader)?) }),
            DELETED => Self::Catalog(Change::Deleted(backlog(reader)??)),
            UNTOLD => Self::Untold(Concerns(rest(reader, number)?)),
            MISSED => Self::Missed(backlog(reader)??, number(reader)?),
            CHECKPOINTED => Self::Checkpointed(number(reader)?),
            DEFINED => Self::Catalog(Change::Defined(Definition::decode(reader)?)),
            UNDEFINED => Self::Catalog(Change::Undefined(Definition::decode(reader)?)),
            SET => Self::Catalog(Change::Set(serde_json::from_slice(reader.rest()).ok()?)),
            UNSET => {
                Self::Catalog(Change::Unset(serde_json::from_slice(reader.rest()).map(SettingName::current).ok()?))
            }
            _ => return None,
        })
    }
}

fn put_json(out: &mut Vec<u8>, kind: u8, value: &impl serde::Serialize) {
    out.push(kind);
    serde_json::to_writer(out, value).expect("a setting is JSON");
}

fn run(reader: &mut Reader<'_>) -> Option<Run> {
    let first: u64 = number(reader)?;
    let (last, result) = (first.checked_add(number(reader)?)?, number::<u64>(reader)?);
    let result =
        if result % 2 == 0 { Ok((result / 2).try_into().ok()?) } else { Err(Refusal::from_number(result / 2)?) };
    Some(Run { first, last, result })
}

impl Holder {
    fn put_holds(&self, out: &mut Vec<u8>) {
        let (kind, time) = match self.due {
            None => (0, None),
            Some(Due::After(time)) => (1, Some(time)),
            Some(Due::At(time)) => (2, Some(time)),
        };
        out.push(kind | self.order_key.map_or(0, |_| 4));
        time.into_iter().for_each(|time| put(out, time.0));
        self.order_key.iter().for_each(|key| out.extend_from_slice(&key.0));
    }
}

fn holds(reader: &mut Reader<'_>) -> Option<(Option<Due>, Option<OrderKey>)> {
    let kind = reader.u8()?;
    let due = match kind & 3 {
        0 => None,
        1 => Some(Due::After(Time(number(reader)?))),
        _ => Some(Due::At(Time(number(reader)?))),
    };
    Some((due, if kind & 4 == 0 { None } else { Some(OrderKey(reader.array()?)) }))
}

impl<'a> Kept<'a> {
    #[inline]
    fn encode(&self, head: &mut Vec<u8>) -> &'a [u8] {
        head.push(MESSAGE);
        head.extend_from_slice(&self.id.0.to_le_bytes());
        head.extend_from_slice(&self.publisher.0.to_le_bytes());
        let has_holds = self.holders.iter().any(|it| it.due.is_some() || it.order_key.is_some());
        let parts = self.claim.map_or(0, |_| HAS_CLAIM) | self.key.map_or(0, |_| HAS_KEY);
        head.push(parts | self.replaces.map_or(0, |_| REPLACES) | if has_holds { HAS_HOLDS } else { 0 });
        if let Some(Claim { producer, sequence, floor }) = self.claim {
            head.extend_from_slice(&producer.0);
            put(head, sequence);
            put(head, sequence - floor);
        }
        if let Some((key, at)) = self.key {
            head.extend_from_slice(&key.0);
            put(head, at.0);
        }
        self.replaces.iter().for_each(|id| head.extend_from_slice(&id.0.to_le_bytes()));
        put(head, self.holders.len() as u64);
        for holder in self.holders {
            put(head, number_of(holder.durable));
            head.push(holder.priority);
            put(head, holder.deadline.map_or(0, |deadline| deadline.0));
            put(head, holder.deliveries.into());
            if has_holds {
                holder.put_holds(head);
            }
        }
        self.message.as_bytes()
    }

    /// Reads only the message of a message's record.
    #[inline]
    pub fn message_in(record: &'a [u8]) -> Option<MessageRef<'a>> {
        let kept = Self::decode(&mut Reader::new(record.strip_prefix(&[MESSAGE])?), drop)?;
        Some(MessageRef::new(kept.publisher, kept.message))
    }

    /// The holders are passed to `on_holder`, and left out of the result.
    #[inline]
    fn decode(reader: &mut Reader<'a>, mut on_holder: impl FnMut(Holder)) -> Option<Self> {
        let (id, publisher, parts) = (MessageId(reader.u64()?), ConnectionId(reader.u64()?), reader.u8()?);
        let (mut claim, mut key) = (None, None);
        if parts & HAS_CLAIM != 0 {
            let (producer, sequence) = (ClientId(reader.array()?), number::<u64>(reader)?);
            claim = Some(Claim { producer, sequence, floor: sequence.checked_sub(number(reader)?)? });
        }
        if parts & HAS_KEY != 0 {
            key = Some((DedupeKey(reader.array()?), Time(number(reader)?)));
        }
        let replaces = if parts & REPLACES == 0 { None } else { Some(MessageId(reader.u64()?)) };
        for _ in 0..number::<usize>(reader)? {
            let (durable, priority, deadline, deliveries) =
                (backlog(reader)?, reader.u8()?, deadline(reader)?, number(reader)?);
            let (due, order_key) = if parts & HAS_HOLDS == 0 { (None, None) } else { holds(reader)? };
            let order_key = order_key.filter(|_| !Sabotage::RecoverWithoutOrderKeys.is_on());
            on_holder(Holder { durable, priority, deadline, deliveries, due, order_key });
        }
        Some(Self { id, publisher, claim, key, replaces, holders: &[], message: Message::framed(reader.rest())? })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::address::Subject;
    use crate::catalog::{Exchange, Queue};
    use crate::message::Draft;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn every_record_reads_back_within_its_stated_size(big in 1..u64::MAX, small: u32, id: [u8; 16], text in "[a-z]{1,9}") {
            let (durable, ids, mut encoded) = (DurableId(big), [MessageId(big), MessageId(3)], Vec::new());
            let message = Draft::new(Subject::new(&text).unwrap(), &id).encode(&mut encoded);
            let holder = Holder { durable: Some(durable), priority: id[0], deadline: Some(Time(big)), deliveries: small, due: Some(Due::At(Time(big))), order_key: OrderKey::new(&id) };
            let holders = [holder, Holder { durable: None, deadline: None, due: Some(Due::After(Time(big))), order_key: None, ..holder }];
            let claim = Some(Claim { producer: ClientId(id), sequence: big, floor: big / 2 });
            let kept = Kept { id: ids[0], publisher: ConnectionId(big), claim, key: Some((DedupeKey(id), Time(big))), replaces: Some(ids[1]), holders: &holders, message };
            let run = Run { first: big, last: big + 1, result: Ok(small) };
            let name = DurableName { user: "guest".into(), name: text.as_str().into() };
            let declared = Arc::new(Durable { id: durable, name, pattern: Pattern::new(&text).unwrap() });
            let user = Setting::User(Arc::new(crate::access::User::administrator(&text)));
            let policy = serde_json::json!({ "subjects": text, "qos": 3, "ttl": format!("{small}ms"), "max_bytes": "1 KiB" });
            let policy = Setting::Policy(serde_json::from_value(policy).unwrap());
            let exchange = Definition::Exchange(Arc::new(Exchange::default()));
            let queue = |connection| Definition::Queue(Arc::new(Queue { id: durable, connection, ..Queue::default() }));
            for (record, size) in [
                (Record::Catalog(Change::Defined(exchange.clone())), exchange.size()),
                (Record::Catalog(Change::Defined(queue(None))), queue(None).size()),
                (Record::Catalog(Change::Defined(queue(Some(kept.publisher)))), queue(None).size()),
                (Record::Untold(Concerns(vec![big, 0])), 32),
                (Record::Message(kept), Kept::size(2, message)),
                (Record::Message(Kept { claim: None, key: None, holders: &[], ..kept }), Kept::size(0, message)),
                (Record::Removed(None, ids[..].into()), 99),
                (Record::Delayed(None, Time(big), ids[..].into()), 99),
                (Record::Counted(Some(durable), small, ids[..].into()), 99),
                (Record::Outcomes { producer: ClientId(id), floor: big, runs: vec![run, Run { result: Err(Refusal::DiskFull), ..run }] }, 32 + 2 * Run::BYTES),
                (Record::Keys(vec![Sighting { key: DedupeKey(id), at: Time(big), outcome: big }]), 1 + Sighting::BYTES),
                (Record::Counters { carry: small, last_durable: big }, 99),
                (Record::Catalog(Change::Declared(declared.clone())), declared.size()),
                (Record::Catalog(Change::Deleted(durable)), 99),
                (Record::Clock(Reading { time: Time(big), wall: Time(big / 2) }), 32),
                (Record::Missed(durable, big), 32),
                (Record::Checkpointed(big), 32),
                (Record::Unreported(Unreported { boot: small, client: ClientId(id), counts: [(id[..4].into(), big)].into() }), 99),
                (Record::Catalog(Change::Set(user.clone())), user.size()),
                (Record::Catalog(Change::Set(policy.clone())), policy.size()),
                (Record::Catalog(Change::Unset(policy.name())), policy.size()),
                (Record::LastValue { publisher: kept.publisher, deadline: holder.deadline, message }, Kept::size(0, message)),
                (Record::Forgotten(vec![(true, id[..4].into()), (false, text.as_bytes().into())]), 99),
            ] {
                let (mut bytes, mut holders) = (Vec::new(), Vec::new());
                let end = record.encode(&mut bytes);
                bytes.extend(end);
                prop_assert!(bytes.len() <= size);
                prop_assert_eq!(Record::decode(&bytes, &mut holders), Some(record));
            }
        }

        #[test]
        fn whatever_decodes_can_be_read(kind in 0..19u8, body in proptest::collection::vec(prop_oneof![0..4u8, Just(0xff)], 0..60)) {
            let bytes = [&[kind], &body[..]].concat();
            if let Some(Record::Message(kept)) = Record::decode(&bytes, &mut Vec::new()) {
                prop_assert!(bytes.ends_with(kept.message.payload()));
            }
        }
    }
}
