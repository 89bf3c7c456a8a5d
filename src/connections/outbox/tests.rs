use std::io::Write;
use std::time::Duration;

use proptest::prelude::*;

use super::line::OVERHEAD;
use super::*;
use crate::address::Subject;
use crate::message::stored::MessageId;
use crate::message::{Choices, ConnectionId, Draft, Level, SharedMessage};
use crate::time::Time;

/// Writes a line for each message and notice.
struct Transcript;

impl Encoder for Transcript {
    fn message(&mut self, label: &[u8], message: &MessageRef<'_>, _: &Delivery, out: &mut Output) {
        write!(out.bytes(), "{} {} ", label.escape_ascii(), message.address()).unwrap();
        out.put_end_of(message, message.payload().len());
        out.bytes().push(b'\n');
    }

    fn reports_discards(&self) -> bool {
        true
    }

    fn notice(&mut self, label: &[u8], notice: &Notice, out: &mut Vec<u8>) {
        let label = label.escape_ascii();
        match notice {
            Notice::NoResponders(request) => writeln!(out, "{label} unheard {}", request.view().address()),
            _ => writeln!(out, "{label} {notice:?}"),
        }
        .unwrap();
    }
}

/// An outbox whose socket has blocked.
struct Rig {
    outbox: Outbox,
    meter: Rc<Meter>,
    labels: [Label; 2],
}

impl Rig {
    fn new(limit: impl Into<Option<usize>>) -> Self {
        let meter = Meter::new(usize::MAX, 0);
        let mut outbox = Outbox::new(Box::new(Transcript), limit.into(), &meter);
        outbox.start_filling(Output::default());
        outbox.start_sending(0, 0).unwrap();
        Self { outbox, meter, labels: [b"x"[..].into(), b"y"[..].into()] }
    }

    fn deliver(&mut self, subject: &str, payload: &str, choices: Choices) -> Result<(), NoRoom> {
        self.outbox.deliver(&self.labels[0], &shared(subject, payload, choices).view())
    }

    /// Lets the socket take about `bytes`.
    fn read(&mut self, bytes: usize) -> Vec<String> {
        (0..9).for_each(|_| {
            self.outbox.stage = Stage::Sending(0);
            self.outbox.sent(0);
        });
        self.outbox.start_filling(Output::default());
        let mut output = self.outbox.start_sending(bytes, 0).unwrap();
        str::from_utf8(output.bytes()).unwrap().lines().map(Into::into).collect()
    }
}

fn shared(subject: &str, payload: &str, choices: Choices) -> SharedMessage {
    let draft = Draft { choices, ..Draft::new(Subject::new(subject).unwrap(), payload.as_bytes()) };
    MessageRef::new(ConnectionId(1), draft.encode(&mut Vec::new())).share()
}

fn latest() -> Choices {
    Choices::default().with_latest(true)
}

fn qos(level: u8) -> Choices {
    Choices::default().with_qos(Level::new(level).unwrap())
}

fn priority(level: u8) -> Choices {
    Choices::default().with_priority(Level::new(level).unwrap())
}

#[test]
fn a_reply_waits_for_the_messages_before_it_and_a_heartbeat_for_none() {
    let mut rig = Rig::new(999);
    rig.deliver("a", "low", priority(0)).unwrap();
    rig.outbox.reply(false, |out| out.extend(b"flushed\n"));
    rig.deliver("a", "later", priority(0)).unwrap();
    rig.deliver("a", "high", priority(9)).unwrap();
    rig.outbox.reply(true, |out| out.extend(b"beat\n"));
    assert_eq!(rig.read(999), ["beat", "x a high", "x a low", "flushed", "x a later"]);
    assert_eq!(rig.meter.used(), rig.outbox.sending_bytes());
}

#[test]
fn replies_overrun_the_outbox_rather_than_being_dropped_and_do_not_multiply_the_counts() {
    let mut rig = Rig::new(2 * (OVERHEAD + 4));
    for _ in 0..3 {
        assert!(!rig.outbox.is_overrun());
        (0..2).for_each(|_| rig.deliver("a", "1", Choices::default()).unwrap());
        rig.outbox.reply(false, |out| out.extend(b"+\n"));
    }
    assert!(rig.outbox.is_overrun());
    assert_eq!(rig.read(999), ["x Discarded(4)", "x a 1", "x a 1", "+", "+", "+"]);
}

#[test]
fn without_a_limit_only_messages_with_a_chosen_qos_are_shed_and_only_they_count() {
    let (mut rig, payload) = (Rig::new(None), "x".repeat((1 << 20) - 200));
    for choices in [Choices::default(), qos(9), qos(4), Choices::default()] {
        (0..40).for_each(|_| rig.deliver("a", &payload, choices).unwrap());
    }
    assert_eq!(rig.outbox.losses().shed, 8);
    assert_eq!(rig.outbox.queued_bytes() >> 20, 3 * 40 + 32 - 1);
    assert_eq!(rig.read(1), ["x Missed(8)"]);
}

#[test]
fn a_trimmed_outbox_grows_again_only_once_memory_is_no_longer_short() {
    let mut rig = Rig::new(None);
    ["1", "2", "3"].iter().for_each(|payload| rig.deliver("a", payload, Choices::default()).unwrap());
    rig.deliver("a", "4", qos(8)).unwrap();
    rig.meter.is_short.set(true);
    rig.outbox.trim(2 * (OVERHEAD + 4));
    rig.deliver("a", "5", Choices::default()).unwrap();
    rig.meter.is_short.set(false);
    rig.deliver("a", "6", Choices::default()).unwrap();
    assert_eq!(rig.read(999), ["x Discarded(2)", "x Missed(1)", "x a 2", "x a 3", "x a 6"]);
}

#[test]
fn sends_stay_large_after_a_hiccup_and_become_small_for_a_slow_socket() {
    for (millis, sent) in [(5, 50_000..60_000), (6, 4096..6000)] {
        let mut rig = Rig::new(1 << 20);
        (0..50).for_each(|_| rig.deliver("a", &"x".repeat(1000), Choices::default()).unwrap());
        rig.meter.now.set(Time(millis));
        rig.outbox.sent(1);
        // The time without a send does not count.
        rig.meter.now.set(Time(100));
        rig.outbox.start_filling(Output::default());
        assert!(sent.contains(&rig.outbox.start_sending(usize::MAX, 2).unwrap().len()));
    }
}

#[test]
fn sends_grow_again_after_a_stall_even_if_each_blocks_briefly() {
    let mut rig = Rig::new(1 << 20);
    (0..500).for_each(|_| rig.deliver("a", &"x".repeat(1000), Choices::default()).unwrap());
    let sizes = [1, 2, 3, 4].map(|turn| {
        rig.meter.now.set(Time(100 + u64::from(turn)));
        rig.outbox.sent(turn);
        rig.outbox.start_filling(Output::default());
        rig.outbox.start_sending(usize::MAX, turn).unwrap().len() / 1024
    });
    assert_eq!(sizes, [4, 8, 16, 32]);
}

#[test]
fn a_message_that_waits_in_many_outboxes_counts_once() {
    let (mut rig, bytes) = (Rig::new(1 << 20), shared("a", &"x".repeat(100_000), latest()));
    let mut other = Outbox::new(Box::new(Transcript), None, &rig.meter);
    let message = MessageRef::new(ConnectionId(1), *bytes.view());
    [&mut rig.outbox, &mut other].into_iter().for_each(|outbox| outbox.deliver(&rig.labels[0], &message).unwrap());
    assert!((100_000..102_000).contains(&rig.meter.used()));
    let meter = rig.meter.clone();
    drop((rig, other));
    assert_eq!(meter.used(), 0);
}

#[test]
fn live_messages_wait_whole_behind_last_values_until_the_receiver_proves_slow() {
    for (is_slow, live) in [(false, &["x a 2", "x b 2", "x a 3"][..]), (true, &["x a 3", "x b 2"])] {
        let mut rig = Rig::new(9999);
        let label = rig.labels[0].clone();
        let value = |subject| vec![LastValue::new(shared(subject, "1", latest()), None)];
        rig.outbox.start_snapshot(&label, true);
        rig.outbox.add_to_snapshot(&label, value("a"), false);
        [("a", "2"), ("b", "2"), ("a", "3")].iter().for_each(|it| rig.deliver(it.0, it.1, latest()).unwrap());
        assert!(rig.read(999).is_empty() && !rig.outbox.is_ready());

        rig.outbox.add_to_snapshot(&label, value("b"), true);
        rig.meter.now.set(Time(if is_slow { 5000 } else { 0 }));
        rig.outbox.age_snapshots();
        assert_eq!(rig.read(999), [&["x a 1", "x b 1", "x CaughtUp"], live].concat());
    }
}

/// The rules of congestion, as plainly as they can be written.
#[derive(Default)]
struct Model {
    /// In the order of sending.
    waiting: Vec<Modeled>,
    /// For each subscription: the shed or expired, and the discarded.
    missed: [[u64; 2]; 2],
}

#[derive(Clone, Debug)]
struct Modeled {
    label: usize,
    subject: &'static str,
    payload: String,
    choices: Choices,
    is_kept: bool,
    /// When it took its place, the priority of that place, and its deadline.
    age: usize,
    priority: Level,
    deadline: Option<Time>,
}

impl Modeled {
    fn size(&self) -> usize {
        OVERHEAD + shared(self.subject, &self.payload, self.choices).as_bytes().len()
    }

    fn may_be_shed_for(&self, newcomer: &Self) -> bool {
        self.is_sheddable() && (!newcomer.is_sheddable() || self.choices.qos() < newcomer.choices.qos())
    }

    fn is_sheddable(&self) -> bool {
        let is_essential = self.is_kept || self.choices.is_latest() || self.choices.is_persistent();
        !is_essential && self.choices.chosen_qos().is_some_and(|qos| qos.get() < 9)
    }
}

impl Model {
    fn expire(&mut self, now: Time) {
        let expired = self.waiting.extract_if(.., |it| it.deadline.is_some_and(|deadline| deadline <= now));
        expired.for_each(|it| self.missed[it.label][0] += 1);
    }

    fn offer(&mut self, new: Modeled, limit: usize) -> Result<(), NoRoom> {
        let is_latest = |it: &Modeled| it.choices.is_latest() && !it.is_kept;
        let is_replaced =
            |it: &Modeled| is_latest(it) && is_latest(&new) && (it.label, it.subject) == (new.label, new.subject);
        let (mut rest, mut evicted) = (self.waiting.clone(), Vec::new());
        let replaced = rest.iter().find(|it| is_replaced(it)).map_or(0, Modeled::size);
        loop {
            let others: usize = rest.iter().filter(|it| !is_replaced(it)).map(Modeled::size).sum();
            if new.is_kept || others == 0 || new.size() <= replaced || others + new.size() <= limit {
                break;
            }
            let victims = (0..rest.len()).filter(|&index| rest[index].may_be_shed_for(&new));
            match victims.min_by_key(|&index| (rest[index].choices.qos(), rest[index].age)) {
                Some(index) => evicted.push(rest.remove(index)),
                None if new.choices.is_latest() => return Err(NoRoom),
                None => {
                    self.missed[new.label][usize::from(!new.is_sheddable())] += 1;
                    let is_essential = new.choices.is_persistent() || new.choices.qos() == Level::MAX;
                    return if is_essential { Err(NoRoom) } else { Ok(()) };
                }
            }
        }
        evicted.iter().for_each(|it| self.missed[it.label][0] += 1);
        match rest.iter_mut().find(|it| is_replaced(it)) {
            Some(old) => *old = Modeled { age: old.age, priority: old.priority, ..new },
            None => rest.insert(rest.partition_point(|it| it.priority >= new.priority), new),
        }
        self.waiting = rest;
        Ok(())
    }
}

#[derive(Clone, Debug)]
enum Event {
    Offer { label: usize, subject: &'static str, len: usize, choices: Choices, is_kept: bool },
    Read,
    Tick,
}

fn event() -> impl Strategy<Value = Event> {
    let level = || prop::sample::select(vec![0, 4, 5, 9]).prop_map(|level| Level::new(level).unwrap());
    let rare = || prop::bool::weighted(0.15);
    let choices = (
        prop::option::weighted(0.7, level()),
        level(),
        prop::bool::weighted(0.3),
        rare(),
        prop::option::weighted(0.3, 1..4u64),
    );
    let choices = choices.prop_map(|(qos, priority, latest, persistent, ttl)| {
        let choices = Choices::default()
            .maybe(Choices::with_qos, qos)
            .with_priority(priority)
            .with_latest(latest)
            .with_persistent(persistent);
        choices.maybe(Choices::with_ttl, ttl.map(Duration::from_millis))
    });
    let offer = (
        0..2usize,
        prop::sample::select(vec!["a", "b"]),
        prop_oneof![9 => 0..99usize, 1 => Just(1500)],
        choices,
        rare(),
    );
    let offer = offer.prop_map(|(label, subject, len, choices, is_kept)| Event::Offer {
        label,
        subject,
        len,
        choices,
        is_kept,
    });
    prop_oneof![6 => offer, 3 => Just(Event::Read), 1 => Just(Event::Tick)]
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn the_outbox_follows_a_plain_model_of_the_rules(events in prop::collection::vec(event(), 0..120), limit in 300..1200usize) {
        let (mut rig, mut model, mut told) = (Rig::new(limit), Model::default(), [[0; 2]; 2]);
        for (age, event) in events.into_iter().chain(vec![Event::Read; 130]).enumerate() {
            let now = rig.meter.now.get();
            match event {
                Event::Offer { label, subject, len, choices, is_kept } => {
                    let (payload, priority) = (format!("{age:len$}"), choices.priority());
                    let (message, deadline) = (shared(subject, &payload, choices), choices.ttl().filter(|_| !is_kept).map(|ttl| now + ttl));
                    model.expire(now);
                    let expected = model.offer(Modeled { label, subject, payload, choices, is_kept, age, priority, deadline }, limit);
                    if is_kept {
                        rig.outbox.deliver_kept(&rig.labels[label], &message.view(), (Receipt { id: MessageId(1), deliveries: 1 }, None));
                    } else {
                        prop_assert_eq!(rig.outbox.deliver(&rig.labels[label], &message.view()), expected);
                    }
                }
                Event::Read => {
                    model.expire(now);
                    let mut line = rig.read(1).pop();
                    while let Some((label, count)) = line.as_ref().and_then(|line| line.split_once('(')) {
                        told[usize::from(label.starts_with('y'))][usize::from(label.ends_with("Discarded"))] += count.trim_end_matches(')').parse::<u64>().unwrap();
                        line = rig.read(1).pop();
                    }
                    let next = (!model.waiting.is_empty()).then(|| model.waiting.remove(0));
                    prop_assert_eq!(line, next.map(|it| format!("{} {} {}", ["x", "y"][it.label], it.subject, it.payload)));
                    prop_assert_eq!(told, model.missed);
                }
                Event::Tick => rig.meter.now.set(now + Duration::from_millis(1)),
            }
        }
        prop_assert!(rig.outbox.queue.is_none());
        prop_assert_eq!(rig.outbox.losses().shed + rig.outbox.losses().expired, told.as_flattened().iter().sum::<u64>());
    }
}
