//! The order for each key and the back-off of a stream's consumer, as JetStream's clients see them.

use std::mem;
use std::time::Duration;

use corecast::config::Config;
use corecast::protocol::Protocol;
use serde_json::{Value, json};

use crate::cluster::{Cluster, small_segments};
use crate::disk::FakeDisk;
use crate::script;

const NOTHING: [(u64, u64); 0] = [];

/// A broker with one NATS client, which works for the consumer `c` of the stream `jobs`.
struct Worker<'a> {
    cluster: Cluster<'a>,
    client: usize,
}

impl<'a> Worker<'a> {
    /// Starts a broker on what the disk has. Its clock starts at 0 each time.
    fn start(disk: &'a FakeDisk, policy: Option<&Value>) -> Self {
        let policy = Vec::from_iter(policy.map(|it| serde_json::from_value(it.clone()).unwrap()));
        let mut cluster = Cluster::with_config(disk, 1, &Config { policy, ..small_segments() });
        let first = [script::hello(Protocol::Nats), b"SUB answers 1\r\n".to_vec()].concat();
        let client = cluster.connect(0, Protocol::Nats, first);
        Self { cluster, client }
    }

    fn create(&mut self, retention: &str, mut config: Value) {
        let stream = json!({ "name": "jobs", "subjects": ["jobs.>"], "retention": retention });
        self.api("STREAM.CREATE.jobs", &stream.to_string());
        config["durable_name"] = "c".into();
        self.api("CONSUMER.CREATE.jobs.c", &json!({ "stream_name": "jobs", "config": config }).to_string());
    }

    fn send(&mut self, command: &str) -> String {
        self.cluster.clients[self.client].to_broker.extend_from_slice(command.as_bytes());
        self.cluster.wait(Duration::ZERO);
        self.cluster.wait(Duration::from_millis(10));
        String::from_utf8(mem::take(&mut self.cluster.clients[self.client].from_broker)).unwrap()
    }

    fn request(&mut self, subject: &str, body: &str) -> String {
        self.send(&format!("PUB {subject} answers {}\r\n{body}\r\n", body.len()))
    }

    fn api(&mut self, subject: &str, body: &str) -> Value {
        let text = self.request(&format!("$JS.API.{subject}"), body);
        let answer: Value = serde_json::from_str(text.lines().find(|line| line.starts_with('{')).unwrap()).unwrap();
        assert!(answer.get("error").is_none(), "{answer}");
        answer
    }

    fn publish_with_key(&mut self, key: &str) {
        let headers = format!("NATS/1.0\r\nCorecast-Order-Key: {key}\r\n\r\n");
        self.send(&format!("HPUB jobs.any answers {0} {0}\r\n{headers}\r\n", headers.len()));
    }

    /// Gives the sequence number and the count of deliveries of each message that there is now.
    fn pull(&mut self) -> Vec<(u64, u64)> {
        let text = self.request("$JS.API.CONSUMER.MSG.NEXT.jobs.c", r#"{"batch":10,"no_wait":true}"#);
        let numbers = |stamp: &str| {
            let numbers = Vec::from_iter(stamp.split('.').map(|it| it.parse::<u64>().unwrap()));
            (numbers[1], numbers[0])
        };
        text.split_whitespace().filter_map(|word| word.strip_prefix("$JS.ACK.jobs.c.")).map(numbers).collect()
    }

    /// Says something of a message's first delivery.
    fn answer(&mut self, sequence: u64, word: &str) {
        self.answer_delivery((sequence, 1), word);
    }

    /// Says something of a delivery, which the broker confirms once that is on the disk.
    fn answer_delivery(&mut self, (sequence, delivery): (u64, u64), word: &str) {
        let text = self.request(&format!("$JS.ACK.jobs.c.{delivery}.{sequence}.1.1.0"), word);
        assert!(text.contains("MSG answers") && !text.contains("503"), "{text}");
    }

    /// Gives the counts of pending and of unacknowledged messages, and the ack floor.
    fn counts(&mut self) -> [u64; 3] {
        let info = self.api("CONSUMER.INFO.jobs.c", "");
        [&info["num_pending"], &info["num_ack_pending"], &info["ack_floor"]["stream_seq"]]
            .map(|it| it.as_u64().unwrap())
    }

    fn pull_after(&mut self, millis: u64) -> Vec<(u64, u64)> {
        self.cluster.wait(Duration::from_millis(millis));
        self.pull()
    }
}

#[test]
fn a_key_has_one_message_out_at_a_time_and_others_pass_it_also_after_a_restart() {
    let disk = FakeDisk::default();
    let mut worker = Worker::start(&disk, None);
    worker.create("interest", json!({ "ack_policy": "explicit", "max_ack_pending": 3 }));
    ["a", "a", "a", "a", "b", "b", "c"].into_iter().for_each(|key| worker.publish_with_key(key));
    assert_eq!(worker.pull(), [(1, 1), (5, 1), (7, 1)]);
    worker.answer(7, "+ACK");
    assert_eq!((worker.pull(), worker.counts()), (vec![], [4, 2, 0]));

    drop(worker);
    let mut worker = Worker::start(&disk, None);
    assert_eq!((worker.pull(), worker.counts()), (vec![], [4, 2, 0]));
    worker.answer(1, "+TERM");
    assert_eq!(worker.counts(), [4, 1, 1]);
    assert_eq!(worker.pull(), [(2, 1)]);

    // A held message and an unacknowledged one leave the stream.
    for sequence in [3, 2] {
        worker.api("STREAM.MSG.DELETE.jobs", &json!({ "seq": sequence, "no_erase": true }).to_string());
    }
    worker.answer(5, "+ACK");
    assert_eq!(worker.pull(), [(4, 1), (6, 1)]);
    [4, 6].into_iter().for_each(|sequence| worker.answer(sequence, "+ACK"));
    assert_eq!(worker.counts(), [0, 0, 7]);
}

#[test]
fn a_failed_message_backs_off_by_its_policy_and_holds_up_only_its_own_key() {
    let disk = FakeDisk::default();
    let policy = json!({ "subjects": "jobs", "order_word": 2, "retry_delays": ["1s", "2s"] });
    let mut worker = Worker::start(&disk, Some(&policy));
    worker.create("workqueue", json!({ "ack_policy": "explicit", "ack_wait": 500_000_000, "max_deliver": 4 }));
    ["jobs.a", "jobs.a"].into_iter().for_each(|subject| _ = worker.request(subject, ""));
    assert_eq!(worker.pull(), [(1, 1)]);
    worker.answer(1, "-NAK");
    worker.request("jobs.b", "");
    assert_eq!(worker.pull(), [(3, 1)]);
    worker.answer(3, "+ACK");

    drop(worker);
    let mut worker = Worker::start(&disk, Some(&policy));
    assert_eq!(worker.pull_after(900), NOTHING);
    assert_eq!(worker.pull_after(200), [(1, 2)]);

    // The second delay starts when the time to acknowledge is up.
    assert_eq!(worker.pull_after(600), NOTHING);
    assert_eq!(worker.pull_after(1800), NOTHING);
    assert_eq!(worker.pull_after(300), [(1, 3)]);

    worker.answer_delivery((1, 3), r#"-NAK {"delay":300000000}"#);
    assert_eq!(worker.pull_after(200), NOTHING);
    assert_eq!(worker.pull_after(200), [(1, 4)]);

    // That was its last delivery, so the next of its key follows at once.
    worker.answer_delivery((1, 4), "-NAK");
    assert_eq!(worker.pull(), [(2, 1)]);
}

#[test]
fn a_keyed_message_leaves_once_its_delivery_is_committed_and_only_that_delivery_frees_the_key() {
    let disk = FakeDisk::default();
    let mut worker = Worker::start(&disk, None);
    worker.create("limits", json!({ "ack_policy": "explicit", "ack_wait": 500_000_000 }));
    ["a", "a"].into_iter().for_each(|key| worker.publish_with_key(key));

    // Each wait for the disk is longer than `ack_wait`, which must not count it.
    for delivery in [1, 2] {
        worker.cluster.is_disk_stalled = true;
        assert_eq!(worker.request("$JS.API.CONSUMER.MSG.NEXT.jobs.c", r#"{"batch":10,"no_wait":true}"#), "");
        worker.cluster.wait(Duration::from_millis(600));
        assert_eq!(worker.send(""), "");
        worker.cluster.is_disk_stalled = false;
        let text = worker.send("");
        let [message, status] = [&*format!("$JS.ACK.jobs.c.{delivery}.1."), "404 No Messages"].map(|it| text.find(it));
        assert!(message.is_some() && message < status, "{text}");
        assert_eq!(worker.pull(), NOTHING);
        worker.cluster.wait(Duration::from_millis(if delivery == 1 { 600 } else { 0 }));
    }

    for word in ["+ACK", "+TERM", "-NAK"] {
        assert!(worker.request("$JS.ACK.jobs.c.1.1.1.1.0", word).contains("503 Delivered Again"));
        assert_eq!(worker.pull(), NOTHING);
    }
    worker.answer_delivery((1, 2), "+ACK");
    assert_eq!(worker.pull(), [(2, 1)]);
}

#[test]
fn a_late_acknowledgement_ends_a_keyed_message_that_no_worker_has() {
    let disk = FakeDisk::default();
    let mut worker = Worker::start(&disk, None);
    worker.create("limits", json!({ "ack_policy": "explicit", "ack_wait": 500_000_000 }));
    ["a", "a"].into_iter().for_each(|key| worker.publish_with_key(key));
    for delivery in [1, 2] {
        assert_eq!(worker.pull(), [(1, delivery)]);
        worker.cluster.wait(Duration::from_millis(600));
    }
    worker.answer_delivery((1, 1), "+ACK");
    assert_eq!(worker.pull(), [(2, 1)]);
}

#[test]
fn a_consumer_that_acknowledges_all_at_once_gets_the_streams_own_order() {
    let disk = FakeDisk::default();
    let mut worker = Worker::start(&disk, None);
    worker.create("limits", json!({ "ack_policy": "all" }));
    ["a", "a", "b"].into_iter().for_each(|key| worker.publish_with_key(key));
    assert_eq!(worker.pull(), [(1, 1), (2, 1), (3, 1)]);
}

#[test]
fn a_pull_does_not_expire_before_its_time() {
    let disk = FakeDisk::default();
    let mut worker = Worker::start(&disk, None);
    worker.create("limits", json!({ "ack_policy": "explicit" }));
    // The pull comes at 0.9 ms, and so lasts until 100.8. Each send takes 10 ms, so the first below ends at 100.
    worker.cluster.wait(Duration::from_micros(900));
    assert_eq!(worker.request("$JS.API.CONSUMER.MSG.NEXT.jobs.c", r#"{"batch":1,"expires":99900000}"#), "");
    worker.cluster.wait(Duration::from_micros(79_100));
    assert_eq!(worker.send(""), "");
    assert!(worker.send("").contains("408 Request Timeout"));
}
