//! Several shards in one thread, with the test choosing when each batch arrives.

use std::collections::BTreeMap;
use std::io::Write;

use super::*;
use crate::address::{Pattern, Subject};
use crate::message::{Choices, Delivery, Draft, Parcel};

/// Writes a line for each message and notice.
pub struct Transcript;

impl Encoder for Transcript {
    fn message(&mut self, label: &[u8], parcel: &Parcel<'_>, _: &Delivery, out: &mut Output) {
        write!(out.bytes(), "{} {} ", label.escape_ascii(), parcel.message.address()).unwrap();
        out.put_end_of(parcel, parcel.message.payload().len());
        out.bytes().push(b'\n');
    }

    fn reports_discards(&self) -> bool {
        true
    }

    fn notice(&mut self, label: &[u8], notice: &Notice, out: &mut Vec<u8>) {
        let label = label.escape_ascii();
        match notice {
            Notice::NoResponders(request) => writeln!(out, "{label} unheard {}", request.parcel().message.address()),
            _ => writeln!(out, "{label} {notice:?}"),
        }
        .unwrap();
    }
}

type Client = (usize, Slot);

struct Cluster {
    shards: Vec<Broker>,
    /// Batches on their way, by sender and receiver.
    links: BTreeMap<(usize, usize), VecDeque<Batch>>,
    received: BTreeMap<Client, Vec<String>>,
    woken: Vec<Client>,
    rng: fastrand::Rng,
}

impl Cluster {
    fn new(shards: usize, seed: u64) -> Self {
        let placement = Placement::new(shards, []);
        let shards =
            placement.shards().map(|id| Broker::without_disk(id, placement.clone(), Limits::default())).collect();
        let (links, received, woken) = Default::default();
        Self { shards, links, received, woken, rng: fastrand::Rng::with_seed(seed) }
    }

    fn connect(&mut self, shard: usize) -> Client {
        let slot = self.shards[shard].open(Box::new(Transcript));
        self.shards[shard].log_in(slot, [127, 0, 0, 1].into(), b"", b"").unwrap().unwrap();
        (shard, slot)
    }

    /// A subject that `shard` owns.
    fn owned_by(&self, shard: usize) -> String {
        let owner = |name: &String| self.shards[0].placement.owner(Subject::new(name).unwrap().into()).index();
        (0..).map(|n| format!("f{n}")).find(|name| owner(name) == shard).unwrap()
    }

    fn subscribe(&mut self, (shard, slot): Client, label: &str, pattern: &str, group: Option<&str>) {
        let wanted = Wanted { group, ..Wanted::new(Pattern::new(pattern).unwrap()) };
        self.shards[shard].subscribe(slot, label.as_bytes(), wanted).unwrap();
    }

    fn send(&mut self, (shard, slot): Client, draft: Draft<'_>) -> Result<(), Wait> {
        let (broker, mut bytes) = (&mut self.shards[shard], Vec::new());
        let message = draft.encode(&mut bytes);
        broker.admit_message(slot, message).map(|()| broker.publish(slot, Ticket::Plain(0), message))
    }

    fn publish(&mut self, client: Client, subject: &str, payload: &str) -> Result<(), Wait> {
        self.send(client, Draft::new(Subject::new(subject).unwrap(), payload.as_bytes()))
    }

    fn turn(&mut self, shard: usize) {
        let broker = &mut self.shards[shard];
        broker.start_turn(Time(0));
        broker.end_turn();
        while let Some((to, batch)) = broker.next_batch() {
            self.links.entry((shard, to.index())).or_default().push_back(batch);
        }
        while let Some((slot, output)) = broker.next_output() {
            let text = String::from_utf8(output.chunks(0).collect::<Vec<_>>().concat()).unwrap();
            self.received.entry((shard, slot)).or_default().extend(text.lines().map(String::from));
            broker.sent(slot, output, true);
        }
        self.woken.extend(std::iter::from_fn(|| broker.next_woken()).map(|slot| (shard, slot)));
    }

    /// Lets one batch arrive, on a link chosen at random. Says whether there was anything to do.
    fn step(&mut self) -> bool {
        (0..self.shards.len()).for_each(|shard| self.turn(shard));
        let busy: Vec<_> = self.links.iter_mut().filter(|(_, batches)| !batches.is_empty()).collect();
        let Some((&(from, to), batches)) = self.rng.choice(busy) else {
            return self.shards.iter().any(Broker::has_work);
        };
        self.shards[to].accept_batch(ShardId(from as u8), batches.pop_front().unwrap());
        self.turn(to);
        true
    }

    fn settle(&mut self) {
        while self.step() {}
    }

    /// Repeats a call, as a session does: only after the broker has woken the connection.
    fn insist(&mut self, client: Client, mut call: impl FnMut(&mut Self) -> Result<(), Wait>) {
        while call(self).is_err() {
            self.woken.clear();
            while !self.woken.contains(&client) {
                assert!(self.step() || self.woken.contains(&client), "the connection waits for ever");
            }
        }
    }

    fn flush(&mut self, client: Client) {
        self.insist(client, |cluster| cluster.shards[client.0].flush(client.1));
    }

    /// What `client` has been sent since the last call, with no further batch arriving.
    fn read(&mut self, client: Client) -> Vec<String> {
        self.turn(client.0);
        self.received.remove(&client).unwrap_or_default()
    }

    fn subscriber(&mut self, shard: usize, pattern: &str, group: Option<&str>) -> Client {
        let client = self.connect(shard);
        self.subscribe(client, "s", pattern, group);
        self.flush(client);
        assert_eq!(self.read(client), ["s Subscribed"]);
        client
    }
}

fn for_many_timings(test: impl Fn(&mut Cluster)) {
    (0..40).for_each(|seed| test(&mut Cluster::new(4, seed)));
}

#[test]
fn after_subscribed_nothing_is_missed_and_after_flush_all_is_in_the_outboxes() {
    for_many_timings(|cluster| {
        let subscribers = [0, 1, 2, 3].map(|shard| cluster.subscriber(shard, "*", None));
        let publisher = cluster.connect(0);
        let mut subjects = [0, 1, 2, 3].map(|shard| cluster.owned_by(shard));
        subjects.iter().for_each(|subject| cluster.publish(publisher, subject, "x").unwrap());
        cluster.flush(publisher);

        subjects.sort();
        for subscriber in subscribers {
            let mut lines = cluster.read(subscriber);
            lines.sort();
            assert_eq!(lines, subjects.each_ref().map(|subject| format!("s {subject} x")));
        }
    });
}

#[test]
fn a_flush_covers_messages_that_an_earlier_round_of_probes_is_still_following() {
    for_many_timings(|cluster| {
        let subject = cluster.owned_by(1);
        let subscriber = cluster.subscriber(2, &subject, None);
        let (early, late) = (cluster.connect(0), cluster.connect(3));
        cluster.publish(late, &subject, "late").unwrap();
        cluster.publish(early, &subject, "early").unwrap();
        assert_eq!(cluster.shards[0].flush(early.1), Err(Wait));
        (0..2).for_each(|_| _ = cluster.step());
        cluster.flush(late);
        assert!(cluster.read(subscriber).contains(&format!("s {subject} late")));
    });
}

#[test]
fn a_message_crosses_to_a_shard_once_however_many_subscribe_there() {
    let mut cluster = Cluster::new(2, 0);
    let subject = cluster.owned_by(0);
    let subscribers = [&subject, &subject, "*"].map(|pattern| cluster.subscriber(1, pattern, None));
    let publisher = cluster.connect(0);
    cluster.publish(publisher, &subject, "x").unwrap();
    let (_, mut batch) = cluster.shards[0].next_batch().unwrap();
    assert!(batch.pop().is_some() && batch.is_empty());

    cluster.publish(publisher, &subject, "y").unwrap();
    cluster.settle();
    assert!(subscribers.iter().all(|&subscriber| cluster.read(subscriber) == [format!("s {subject} y")]));
}

#[test]
fn a_publisher_without_credit_waits_until_its_messages_are_placed() {
    for owner in [0, 1] {
        let mut cluster = Cluster::new(3, 0);
        let (subject, payload) = (cluster.owned_by(owner), "x".repeat(100_000));
        let (subscriber, publisher) = (cluster.subscriber(2, &subject, None), cluster.connect(0));
        let accepted = (0..99).take_while(|_| cluster.publish(publisher, &subject, &payload).is_ok()).count();
        assert_eq!(accepted, settle::CREDIT.div_ceil(payload.len()));

        (0..50).for_each(|_| cluster.insist(publisher, |cluster| cluster.publish(publisher, &subject, &payload)));
        cluster.flush(publisher);
        assert_eq!(cluster.read(subscriber).len(), accepted + 50);
    }
}

#[test]
fn a_subscription_gets_what_its_connection_published_between_its_start_and_its_end() {
    for_many_timings(|cluster| {
        let (subject, client) = (cluster.owned_by(1), cluster.connect(0));
        // A neighbour draws every message to this shard.
        cluster.subscriber(0, &subject, None);
        cluster.publish(client, &subject, "before").unwrap();
        cluster.subscribe(client, "s", &subject, None);
        cluster.insist(client, |cluster| cluster.publish(client, &subject, "between"));
        cluster.shards[0].unsubscribe(client.1, b"s");
        cluster.publish(client, &subject, "after").unwrap();
        cluster.flush(client);
        assert_eq!(cluster.read(client), ["s Subscribed", &format!("s {subject} between"), "s Unsubscribed"]);
    });
}

#[test]
fn each_group_gets_one_copy_in_turn_whatever_its_members_patterns() {
    let mut cluster = Cluster::new(3, 0);
    let workers = [(0, "job"), (1, "job.*"), (2, "*")].map(|(shard, to)| cluster.subscriber(shard, to, Some("work")));
    let others = [Some("audit"), None].map(|group| cluster.subscriber(1, "job", group));
    let publisher = cluster.connect(2);
    (0..9).for_each(|n| cluster.publish(publisher, "job.a", &n.to_string()).unwrap());
    cluster.flush(publisher);

    let shares = workers.map(|worker| cluster.read(worker));
    assert!(shares.iter().all(|share| share.len() == 3));
    let mut shared = shares.concat();
    shared.sort();
    assert!(others.iter().all(|&other| cluster.read(other) == shared));
}

#[test]
fn a_member_that_leaves_its_group_loses_nothing_that_was_on_its_way() {
    for_many_timings(|cluster| {
        let subject = cluster.owned_by(0);
        let [leaving, staying] = [1, 2].map(|shard| cluster.subscriber(shard, &subject, Some("g")));
        let publisher = cluster.connect(3);
        for n in 0..10 {
            cluster.publish(publisher, &subject, "x").unwrap();
            cluster.step();
            if n == 4 {
                cluster.shards[1].unsubscribe(leaving.1, b"s");
            }
        }
        cluster.settle();
        let lines = cluster.read(leaving);
        assert_eq!(lines.last().unwrap(), "s Unsubscribed");
        assert_eq!(lines.len() - 1 + cluster.read(staying).len(), 10);
    });
}

#[test]
fn what_was_chosen_for_a_member_past_its_maximum_reaches_another_before_a_flush_returns() {
    for_many_timings(|cluster| {
        let subject = cluster.owned_by(0);
        let [capped, other] = [1, 2].map(|shard| cluster.subscriber(shard, &subject, Some("g")));
        cluster.shards[1].unsubscribe_after(capped.1, b"s", 2).unwrap();
        let publisher = cluster.connect(3);
        (0..10).for_each(|_| cluster.publish(publisher, &subject, "x").unwrap());
        cluster.flush(publisher);
        assert_eq!(cluster.read(other).len(), 8);
        cluster.settle();
        assert_eq!(cluster.read(capped)[2..], ["s Unsubscribed"]);
    });
}

#[test]
fn without_echo_a_connection_neither_gets_nor_counts_as_hearing_its_own_messages() {
    for group in [None, Some("g")] {
        let mut cluster = Cluster::new(2, 0);
        let (subject, client) = (cluster.owned_by(1), cluster.subscriber(0, "_INBOX.me", None));
        let wanted = Wanted { group, echo: false, ..Wanted::new(Pattern::new(&subject).unwrap()) };
        cluster.shards[0].subscribe(client.1, b"own", wanted).unwrap();
        let reply = Some(Subject::new("_INBOX.me").unwrap());
        let request = Draft { reply, ..Draft::new(Subject::new(&subject).unwrap(), b"") };
        cluster.insist(client, |cluster| cluster.send(client, request));
        cluster.flush(client);
        assert_eq!(cluster.read(client), ["own Subscribed".into(), format!("s unheard {subject}")]);

        let neighbour = cluster.subscriber(0, &subject, group);
        (0..4).for_each(|_| cluster.send(client, request).unwrap());
        cluster.flush(client);
        assert_eq!((cluster.read(client).len(), cluster.read(neighbour).len()), (0, 4));
    }
}

#[test]
fn only_the_requester_hears_that_nobody_is_subscribed() {
    for owner in [0, 1] {
        let mut cluster = Cluster::new(2, 0);
        let [bystander, requester] = [(); 2].map(|()| cluster.subscriber(0, "_INBOX.me", None));
        let subject = cluster.owned_by(owner);
        let reply = Some(Subject::new("_INBOX.me.1").unwrap());
        cluster.send(requester, Draft { reply, ..Draft::new(Subject::new(&subject).unwrap(), b"") }).unwrap();
        cluster.flush(requester);
        assert_eq!(cluster.read(requester), [format!("s unheard {subject}")]);
        assert!(cluster.read(bystander).is_empty());
    }
}

#[test]
fn connections_that_vanish_at_any_moment_leave_nothing_behind() {
    for_many_timings(|cluster| {
        for _ in 0..30 {
            let shard = cluster.rng.usize(..4);
            let client = cluster.connect(shard);
            let _ = cluster.publish(client, "a", "x");
            let _ = cluster.shards[shard].flush(client.1);
            cluster.subscribe(client, "1", "*", None);
            cluster.subscribe(client, "2", "a", Some("g"));
            cluster.subscribe(client, "3", "a", None);
            (0..cluster.rng.u8(..6)).for_each(|_| _ = cluster.step());
            cluster.shards[shard].unsubscribe(client.1, b"1");
            (0..cluster.rng.u8(..3)).for_each(|_| _ = cluster.step());
            cluster.shards[shard].remove(client.1);
        }
        cluster.settle();
        assert!(
            cluster
                .shards
                .iter()
                .all(|shard| shard.subscriptions.is_empty() && shard.audiences.is_empty() && shard.takers.is_empty())
        );
    });
}

#[test]
fn a_stopping_shard_is_drained_only_once_the_last_message_has_reached_it() {
    for_many_timings(|cluster| {
        let subject = cluster.owned_by(1);
        let (subscriber, publisher) = (cluster.subscriber(2, &subject, None), cluster.connect(0));
        cluster.publish(publisher, &subject, "last").unwrap();
        cluster.shards.iter_mut().for_each(Broker::stop);
        while !cluster.shards[2].is_drained() {
            assert!(cluster.step());
        }
        assert_eq!(cluster.read(subscriber), [format!("s {subject} last")]);
    });
}

fn queued(subject: &str) -> Draft<'_> {
    Draft { choices: Choices::default().with_queue(true), ..Draft::new(Subject::new(subject).unwrap(), b"") }
}

#[test]
fn a_queue_that_matches_very_many_filters_still_finds_the_one_taker_with_room() {
    let mut cluster = Cluster::new(2, 0);
    let (client, subject) = (cluster.connect(0), "a.a.a.a.a.a");
    for label in 0..32u8 {
        let words = (0..5).map(|word| if label >> word & 1 == 1 { "a." } else { "*." });
        let pattern = Pattern::new(&(words.collect::<String>() + "*")).unwrap();
        cluster.shards[0]
            .subscribe(
                client.1,
                &[b'A' + label],
                Wanted { prefetch: Some(1), asks_for_queue: true, ..Wanted::new(pattern) },
            )
            .unwrap();
    }
    (0..40).for_each(|_| cluster.insist(client, |cluster| cluster.send(client, queued(subject))));
    cluster.settle();
    assert_eq!(cluster.read(client).iter().filter(|line| line.contains(subject)).count(), 32);

    let late = cluster.connect(1);
    cluster.subscribe(late, "s", "a.a.a.a.a.*", None);
    cluster.settle();
    assert_eq!(cluster.read(late).len(), 1 + 8);
}

#[test]
fn while_a_disk_is_far_behind_new_connections_cannot_add_persistent_messages_but_others_flow() {
    let mut cluster = Cluster::new(2, 0);
    let (subject, payload) = (cluster.owned_by(1), vec![0; 1 << 20]);
    let transient = Draft::new(Subject::new(&subject).unwrap(), &payload);
    let taken = (0..99).take_while(|_| {
        let client = cluster.connect(0);
        let result = cluster.send(client, Draft { choices: Choices::default().with_persistent(true), ..transient });
        cluster.shards[0].remove(client.1);
        cluster.settle();
        result.is_ok()
    });
    assert_eq!(taken.count(), 32);
    let client = cluster.connect(0);
    assert_eq!(cluster.send(client, transient), Ok(()));
}

#[test]
fn a_second_unsubscribe_is_not_answered_before_the_first() {
    let mut cluster = Cluster::new(2, 0);
    let client = cluster.subscriber(0, "*", None);
    cluster.shards[0].unsubscribe(client.1, b"s");
    assert_eq!(cluster.shards[0].admit_unsubscribe(client.1, b"s"), Err(Wait));
    cluster.insist(client, |cluster| cluster.shards[0].admit_unsubscribe(client.1, b"s"));
    assert_eq!(cluster.read(client), ["s Unsubscribed"]);
}

#[test]
fn a_binding_that_reaches_the_clerk_after_its_user_has_gone_is_refused() {
    use crate::store::{Binding, Definition, Destination, DurableId, Queue, Resource};
    let mut cluster = Cluster::new(2, 0);
    let (shard, slot) = cluster.connect(1);
    let mut define = |definition| {
        cluster.shards[shard].ask_clerk(slot, Request::Define(definition));
        cluster.settle();
        cluster.shards[shard].take_reply(slot).unwrap().unwrap()
    };
    let named = |name: &str| Resource { host: "/".into(), name: name.into() };
    let (is_durable, is_auto_delete, connection, arguments) = Default::default();
    let queue = Queue { id: DurableId(0), resource: named("q"), is_durable, is_auto_delete, connection, arguments };
    let Ok(Reply::Queue { queue, .. }) = define(Definition::Queue(queue.into())) else { panic!("there is no queue") };
    let binding = Binding {
        source: named("amq.subjects"),
        destination: Destination::Queue(queue.id),
        key: "a.#".into(),
        arguments: Default::default(),
        user: Some("bob".into()),
    };
    assert_eq!(define(Definition::Binding(binding.into())).err(), Some(CatalogError::Revoked));
}
