//! Makes messages, hops, ack modes and posts of every kind for the tests, with numbers of every width.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use serde_json::{from_value, json};

use crate::access::User;
use crate::address::{Channel, ChannelSet, Filter, Pattern, Subject};
use crate::catalog::stream::{Action, Lookup, Start, StoredMessage, Stream, StreamConfig, StreamError, StreamId};
use crate::catalog::stream::{StreamReply, StreamRequest, StreamState, SubjectFilter};
use crate::catalog::*;
use crate::mesh::Sequence;
use crate::mesh::handover::{
    Carried, CarriedConsumer, CarriedPull, CarriedStandby, CarriedStreamConsumer, Credit, SingleActive,
};
use crate::mesh::stream::*;
use crate::mesh::*;
use crate::message::amqp::{Envelope, Properties, TableBuilder, Value};
use crate::message::stored::{Claim, DedupeKey, LastValue, MessageId, Refusal};
use crate::message::{
    ClientId, ConnectionId, Disposition, Draft, Headers, LARGE, Message, MessageRef, Notes, SharedMessage, schedule,
};
use crate::placement::{ShardId, ShardSet};
use crate::routing::{RequestTag, Subscriber, SubscriptionKey, Takes};
use crate::time::{Time, Timestamp};

pub struct Samples(pub Rng);

impl Samples {
    fn number(&mut self) -> u64 {
        self.0.u64(..) >> self.0.u32(..64)
    }

    pub fn one<T>(&mut self, all: fn(&mut Self) -> Vec<T>) -> T {
        let mut all = all(self);
        all.swap_remove(self.0.usize(..all.len()))
    }

    pub fn message(&mut self) -> SharedMessage {
        let payload = vec![self.0.u8(..); if self.0.u8(..40) == 0 { LARGE } else { self.0.usize(..200) }];
        let (mut headers, mut out, long) = (Headers::new(), Vec::new(), "long.".repeat(70) + "end");
        headers.append("Name", "value").unwrap();
        let plain = Draft::new(Subject::new("ICE.A").unwrap(), &payload);
        let reply = Subject::new("行情.台積電").ok();
        let message = match self.0.u8(..8) {
            0 => Draft::new(Channel::from_bytes(b"ab\xff1").unwrap(), &payload).encode(&mut out),
            1 => Draft { reply, headers: headers.as_ref(), ..plain }.encode(&mut out),
            2 => Draft::new(Subject::trusted(long.as_bytes()), &payload).encode(&mut out),
            3 => {
                Envelope { exchange: b"x", routing_key: b"k", properties: Properties::NONE }.encode(&payload, &mut out)
            }
            4 => {
                Draft { payload: &[], ..plain }.encode(&mut out);
                Notes { source: Some("a.b"), ..Notes::default() }.finish(&payload, &mut out)
            }
            5 => {
                let request = schedule::Request { when: schedule::When::At(Time(self.number())), id: Some(b"id") };
                request.attach(plain.encode(&mut Vec::new()), "ann", &mut out)
            }
            _ => plain.encode(&mut out),
        };
        MessageRef::new(ConnectionId(self.0.u64(..3) << 62), message).share()
    }

    fn transit(&mut self) -> Transit {
        let request = RequestTag::from_bits(self.number() >> 16).unwrap();
        Transit { sequence: Sequence(self.number()), home: ShardId(self.0.u8(..)), request }
    }

    pub fn hops(&mut self) -> Vec<Hop> {
        let (number, sequence, key) = (self.number(), Sequence(self.number()), SubscriptionKey(self.number() as u32));
        vec![
            Hop::Owner { number, sequence },
            Hop::OwnerWithAck { sequence },
            Hop::Stream(StreamId(number)),
            Hop::Listeners(self.transit()),
            Hop::Member(key, self.transit()),
            Hop::Tails,
            Hop::Consumer(key, Receipt { id: MessageId(number), deliveries: sequence.0 as u32 }),
        ]
    }

    fn letter(&mut self) -> Box<DeadLetter> {
        Box::new(DeadLetter {
            source: LetterSource::Consumer(StreamId(self.number()), self.number()),
            id: MessageId(self.number()),
            len: self.number() as u32,
            key: Some(DedupeKey([self.0.u8(..); 16])),
            queue: None,
            shovel: Some((ShardId(200), true)),
            has_cycle: self.0.bool(),
        })
    }

    pub fn acks(&mut self) -> Vec<AckMode> {
        let (number, floor, producer) = (self.number(), self.number(), ClientId([self.0.u8(..); 16]));
        let claim = self.0.bool().then_some(Claim { producer, sequence: number, floor });
        let report = [Report::Never, Report::Confirm(floor), Report::Commit][self.0.usize(..3)];
        let queues = (0..self.0.usize(..4)).map(|_| DurableId(self.number())).collect();
        vec![
            AckMode::OnRefusal(number),
            AckMode::Confirm(number, claim),
            AckMode::Reply(self.message()),
            AckMode::Stream,
            AckMode::Part { join: floor as u32, claim, is_blocking: self.0.bool() },
            AckMode::DeadLetter(self.letter()),
            AckMode::DeadLetter(Box::new(DeadLetter { source: LetterSource::Schedule, ..*self.letter() })),
            AckMode::Operator(self.0.bool().then_some(DurableId(number))),
            AckMode::Blocking { report, queues, mandatory: self.0.bool().then(|| Box::new((7, self.message()))) },
        ]
    }

    pub fn deliveries(&mut self) -> Arc<Deliveries> {
        let framed =
            |message: Message<'_>| [&(message.as_bytes().len() as u32).to_le_bytes(), message.as_bytes()].concat();
        let bytes = (0..3).flat_map(|_| framed(*self.message().view())).collect();
        let receipt = DeliveryReceipt { owner: ShardId(3), recipient: self.recipient(), bytes: self.number() };
        Arc::new(Deliveries { inbox: inbox(), bytes, receipt, only_for: Some("ann".into()) })
    }

    fn recipient(&mut self) -> Recipient {
        Recipient { stream: StreamId(self.number()), consumer: self.number(), number: self.number() }
    }

    fn requester(&mut self) -> Requester {
        Requester { home: ShardId(self.0.u8(..)), id: ConnectionId(self.number()), is_operator: self.0.bool() }
    }

    fn registration(&mut self) -> Arc<Registration> {
        let filter = filters().swap_remove(self.0.usize(..filters().len()));
        let (takes, group, no_echo) = (Takes::Transient, Some("workers".into()), Some(ConnectionId(self.number())));
        let (queue, reads) = (queue(), (ReadFrom::Time(Timestamp(self.number())), ReadFilter::default()));
        let consumer = QueueConsumer { queue, is_fetcher: false, is_exclusive: true, priority: -3, reads };
        let source = match self.0.bool() {
            true => Source::Filter(Subscriber { filter, takes, group, no_echo, is_listener: false, claimant: None }),
            false => Source::Queue(consumer, self.requester()),
        };
        Arc::new(Registration {
            home: ShardId(self.0.u8(..)),
            key: SubscriptionKey(self.number() as u32),
            source,
            durable: Some(DurableId(self.number())),
            is_single_active: self.0.bool(),
            lineage: Some(Box::new(((ClientId([200; 16]), None, [0, 255].into()), 9))),
            snapshot: Some(crate::mesh::Snapshot::Asked),
        })
    }

    fn carried(&mut self) -> Vec<Carried> {
        let number = self.number();
        let (id, left) = (DurableId(number), Duration::from_millis(number));
        let consumer = || CarriedConsumer {
            credit: Credit::Granted { messages: number as u32, bytes: 9 },
            holdings: vec![(Some(id), vec![MessageId(number)]), (None, Vec::new())],
            standby: Some(CarriedStandby {
                set: SingleActive::Queue(id),
                priority: -3,
                seniority: number,
                is_active: true,
            }),
            reads_from: Some(Start::Time(Timestamp(number))),
        };
        vec![
            Carried::Subscription(self.registration(), Some(consumer())),
            Carried::Leftover(SubscriptionKey(number as u32), consumer()),
            Carried::Flush(ConnectionId(number)),
            Carried::Closed(Some(self.requester()), queue(), Reply::Done),
            Carried::Overflow(id, vec![MessageId(number)]),
            Carried::RefusedShovel(id, ShardId(2), Refusal::DiskFull),
            Carried::StreamConsumer(CarriedStreamConsumer {
                stream: StreamId(number),
                id: number,
                created: Timestamp(number),
                records: vec![vec![0, 255]],
                due: vec![(number, left)],
                given_up: vec![(number, true)],
                pulls: vec![CarriedPull {
                    inbox: inbox(),
                    user: "ann".into(),
                    pull: Pull::default(),
                    has_had_any: true,
                }],
                pin: Some(("pin".into(), Timestamp(number), left)),
            }),
        ]
    }

    pub fn posts(&mut self) -> Vec<Post> {
        let (number, key, id) = (self.number(), SubscriptionKey(self.number() as u32), ConnectionId(self.number()));
        let (user, consumer, filter) = (user(), Arc::<str>::from("c"), SubjectFilter::new("a,b.*.>").unwrap());
        let stored = vec![StoredMessage { sequence: number, time: Timestamp(self.number()), message: self.message() }];
        let ack = PublishAck { kind: AckKind::Return(7), message: self.message(), result: Err(Refusal::DiskFull) };
        let state = StreamState { subjects: vec![(b"a.b"[..].into(), number)], ..StreamState::default() };
        let (expires, start) = (Some(Duration::from_nanos(number)), Start::Time(Timestamp(number)));
        let (pull, lookup) = (Pull { expires, ..Pull::default() }, Lookup::Last(filter.clone()));
        let acks = vec![(number, 1, Ack::Done), (2, 0, Ack::Reject("why".into()))];
        let target = (ShardId(1), StreamId(number));
        let to_streams = [
            ToStream::Request(self.requester(), user.clone(), StreamRequest::Pause(consumer.clone(), None)),
            ToStream::DirectGet { user: user.clone(), lookup, is_batch: true, inbox: inbox() },
            ToStream::Pull { user: user.clone(), consumer: consumer.clone(), pull, inbox: inbox() },
            ToStream::Acks(Acks {
                user: user.clone(),
                consumer: consumer.clone(),
                acks,
                inbox: self.0.bool().then(inbox),
            }),
            ToStream::FlowControl { user: user.clone(), consumer, number },
            ToStream::Interest(self.recipient(), true),
            ToStream::Sent(self.recipient(), number),
            ToStream::Copy(CopyRequest { target, user: "ann".into(), key: 1, start, filters: vec![filter] }),
            ToStream::Copied { key: 1, messages: stored.clone(), next: number, lag: 0 },
        ];
        let responses = [
            Ok(Reply::Done),
            Ok(Reply::Queue { queue: queue(), messages: number, consumers: 2 }),
            Ok(Reply::OfStream(StreamReply::Messages(stored))),
            Ok(Reply::OfStream(StreamReply::State(Box::new(state)))),
            Err(CatalogError::Stream(StreamError::no_stream())),
        ];
        let set_stream =
            Request::SetStream { user, config: config().into(), action: Action::Create, now: Timestamp(number) };
        let confirms = Confirms { first: number, count: 9, backlogs: 1, is_unroutable: false };
        let mut posts: Vec<Post> = vec![
            ToShard::Register(self.registration()).into(),
            ToShard::Unregister(self.registration()).into(),
            ToShard::Undelivered(Box::new((None, self.transit(), self.message()))).into(),
            ToShard::Undelivered(Box::new((Some((key, Arc::from("workers"))), self.transit(), self.message()))).into(),
            ToShard::Unanswered(Box::new((ShardId(2), self.transit().request, self.message()))).into(),
            ToShard::Flush { id, must_commit: true }.into(),
            ToShard::Probe(number).into(),
            ToShard::Probed(number).into(),
            ToShard::PartDone(Box::new(PartResult { join: 1, result: Ok(2), is_unroutable: true, addresses: None }))
                .into(),
            ToShard::Deliver(self.deliveries()).into(),
            ToShard::Watch(Box::new((inbox(), self.recipient(), Some(Watch::Exact(None))))).into(),
            ToShard::Catalog(CatalogUpdate::Changes(number, changes().into())).into(),
            ToShard::Unreported(ClientId([1; 16]), [(b"label"[..].into(), number)].into()).into(),
            ToShard::Quiet.into(),
            ToPartition::Grant(key, number as u32).into(),
            ToPartition::Recall(key).into(),
            ToPartition::Settle(self.registration(), Disposition::Retry, vec![MessageId(number); 3]).into(),
            ToPartition::Settle(self.registration(), Disposition::RetryAfter(number as u32), vec![MessageId(1)]).into(),
            ToPartition::Settle(self.registration(), Disposition::Working, vec![MessageId(number)]).into(),
            ToPartition::Abandon(key, Disposition::Unseen).into(),
            ToPartition::DeadLettered(self.letter(), Some(Refusal::ByStream)).into(),
            ToPartition::Forget(id, filters().remove(0).into()).into(),
            ToPartition::Queue(None, queue(), QueueRequest::Delete { if_unused: true, if_empty: false }).into(),
            ToPartition::LogCatalog { changes: vec![Change::Unset(SettingName::Roster)], needs_room: true }.into(),
            ToPublishers::Flushed(id, ShardSet([number, 0, 1, u64::MAX])).into(),
            ToPublishers::Released { id, has_more: true }.into(),
            ToPublishers::Confirmed(id, confirms).into(),
            ToPublishers::Acked(Box::new(ack.clone())).into(),
            ToPublishers::Backpressure(Backpressure { is_disk_full: true, holds_back: HoldBack::All }).into(),
            ToSubscriptions::LastValues(key, vec![LastValue::new(self.message(), Some(Time(number)))], true).into(),
            ToSubscriptions::Deliveries(self.0.bool().then_some(key), self.deliveries()).into(),
            ToSubscriptions::Credit(key, CreditNews::Request { unused: 4 }).into(),
            ToSubscriptions::NoResponders(self.message()).into(),
            ToSubscriptions::Reply(Box::new(ack)).into(),
            ToController::Request(Some(self.requester()), set_stream).into(),
            ToController::Logged(Ok(())).into(),
            ToController::Applied(number).into(),
            ToController::Counted(number, vec![Tally::default()]).into(),
            ToController::Logged(Err(CatalogError::DiskFull)).into(),
        ];
        posts.extend(to_streams.map(|post| Post::from(ToPartition::Stream(StreamId(number), Box::new(post)))));
        posts.extend(responses.map(|response| Post::from(ToShard::Respond(id, Box::new(response)))));
        posts.extend(self.carried().into_iter().map(|carried| Post::from(ToShard::Resume(Box::new(carried)))));
        posts
    }
}

fn inbox() -> Inbox {
    b"_INBOX.a"[..].into()
}

/// Among them are some that their own text would not give back.
pub fn filters() -> Vec<Filter> {
    let patterns = [Pattern::new("a"), Pattern::exact("a.>"), Pattern::nats(b"*"), Pattern::without_tail(b"a.>.#")];
    let sets =
        ["abcd,ab,abc1-9", "0x01-0xff", "0x61622d64"].map(|set| Filter::from(set.parse::<ChannelSet>().unwrap()));
    patterns.map(|pattern| Filter::from(pattern.unwrap())).into_iter().chain(sets).collect()
}

/// Its lists have one item each, since `Debug` shows more in no fixed order.
pub fn user() -> Arc<User> {
    Arc::new(User { read: "orders.#".parse().unwrap(), monitor: true, ..User::new("ann") })
}

fn queue() -> Arc<Queue> {
    let resource = Resource { host: "/".into(), name: "jobs".into() };
    let (id, arguments) = (DurableId::of_transient_queue(9, 2), TableBuilder::default().with("x", Value::TRUE));
    Arc::new(Queue { id, resource, connection: Some(ConnectionId(5)), arguments, ..Queue::default() })
}

fn config() -> StreamConfig {
    let republish = json!({ "src": "a.*", "dest": "b.{{wildcard(1)}}", "headers_only": true });
    let sources = json!([{ "name": "origin", "opt_start_time": "2026-01-02T03:04:05.000000006Z" }]);
    from_value(json!({ "name": "S", "subjects": ["a.*"], "max_msgs": -1, "republish": republish, "sources": sources }))
        .unwrap()
}

fn changes() -> Vec<Change> {
    let durable =
        Durable { id: DurableId(3), name: DurableName::new("ann", "d"), pattern: Pattern::new("a.>").unwrap() };
    let stream = Stream { id: StreamId(4), user: "ann".into(), created: Timestamp(u64::MAX), config: config() };
    let policies = [
        json!({ "subjects": "a.b", "qos": 3, "ttl": "1500ms", "max_bytes": "1 KiB" }),
        json!({ "queues": "^jobs", "rank": 1.5, "max_messages": 10 }),
    ];
    let settings = [Setting::User(user()), Setting::Stream(stream.into()), Setting::Roster(Arc::default())];
    let settings = settings.into_iter().chain(policies.map(|keys| Setting::Policy(from_value(keys).unwrap())));
    settings
        .map(Change::Set)
        .chain([Change::Declared(durable.into()), Change::Defined(Definition::Queue(queue()))])
        .collect()
}
