//! The NATS protocol: through the `async-nats` crate, and byte by byte.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use async_nats::{ConnectOptions, HeaderMap, RequestErrorKind};
use corecast::address::Channel;
use corecast::client::{Client, Headers};
use futures_lite::StreamExt;
use tokio::time::timeout;

use crate::harness::{Broker, PATIENCE, shard_counts};

async fn on_each_broker(test: impl AsyncFn(&mut Broker)) {
    for shards in shard_counts() {
        timeout(PATIENCE, test(&mut Broker::start(shards))).await.expect("the test ends");
    }
}

async fn connect(broker: &Broker) -> async_nats::Client {
    async_nats::connect(&broker.nats).await.unwrap()
}

/// The crate's own `flush` only empties its buffer. A request waits for all the connection's subscriptions.
async fn settle(client: &async_nats::Client) {
    assert_eq!(client.request("$JS.API.UNKNOWN", "".into()).await.unwrap_err().kind(), RequestErrorKind::NoResponders);
}

#[tokio::test]
async fn wildcards_match_as_on_nats_server() {
    on_each_broker(async |broker| {
        let client = connect(broker).await;
        let mut subscriptions = Vec::new();
        for pattern in ["a.b", "a.*", "a.>", "*.b.c"] {
            subscriptions.push(client.subscribe(pattern).await.unwrap());
        }
        for subject in ["a", "a.b", "a.b.c", "a.x", "a.b", "a.b.c"] {
            client.publish(subject, "".into()).await.unwrap();
        }
        let expected: [&[&str]; 4] =
            [&["a.b", "a.b"], &["a.b", "a.x", "a.b"], &["a.b", "a.b.c", "a.x", "a.b", "a.b.c"], &["a.b.c", "a.b.c"]];
        for (subscription, expected) in subscriptions.into_iter().zip(expected) {
            let subjects: Vec<_> = subscription.take(expected.len()).map(|it| it.subject.to_string()).collect().await;
            assert_eq!(subjects, expected);
        }
    })
    .await;
}

#[tokio::test]
async fn headers_requests_and_channels_cross_between_the_protocols() {
    on_each_broker(async |broker| {
        let (nats, native) = (connect(broker).await, Client::connect(&broker.url()).await.unwrap());
        let mut service = native.subscribe("echo").await.unwrap();
        let mut headers = HeaderMap::new();
        headers.insert("Lang", "en");
        let (answer, ()) = tokio::join!(nats.request_with_headers("echo", headers.clone(), "hi".into()), async {
            let request = service.next().await.unwrap();
            native.reply(&request, request.payload()).headers(request.headers()).await.unwrap();
        });
        let answer = answer.unwrap();
        assert_eq!((answer.headers, &answer.payload[..]), (Some(headers), &b"hi"[..]));

        let mut service = nats.subscribe("$CH.abcd").await.unwrap();
        settle(&nats).await;
        let mut headers = Headers::new();
        headers.append("Lang", "fr").unwrap();
        let request = native.request("abcd".parse::<Channel>().unwrap(), "salut").headers(&headers);
        let (answer, ()) = tokio::join!(request, async {
            let request = service.next().await.unwrap();
            assert_eq!(request.subject.as_str(), "$CH.abcd");
            let language = request.headers.unwrap().get("Lang").unwrap().to_string();
            nats.publish(request.reply.unwrap(), language.into()).await.unwrap();
        });
        assert_eq!(answer.unwrap().payload(), b"fr");

        let mut channels = native.subscribe_channels("ne").await.unwrap();
        nats.publish("$CH.news", vec![7; 100_000].into()).await.unwrap();
        assert_eq!(channels.next().await.unwrap().payload(), [7; 100_000]);
    })
    .await;
}

#[tokio::test]
async fn a_group_is_shared_between_the_protocols() {
    on_each_broker(async |broker| {
        let (nats, native) = (connect(broker).await, Client::connect(&broker.url()).await.unwrap());
        let first = nats.queue_subscribe("jobs", "work".into()).await.unwrap();
        let second = native.subscribe("jobs").group("work").await.unwrap();
        for job in 0..100u8 {
            nats.publish("jobs", vec![job].into()).await.unwrap();
        }
        let mut jobs: Vec<_> = first.take(50).map(|job| job.payload[0]).collect().await;
        jobs.extend(second.take(50).map(|job| job.payload()[0]).collect::<Vec<_>>().await);
        jobs.sort();
        assert_eq!(jobs, Vec::from_iter(0..100));
    })
    .await;
}

#[tokio::test]
async fn unheard_requests_and_unknown_jetstream_calls_fail_at_once() {
    on_each_broker(async |broker| {
        let client = ConnectOptions::new().request_timeout(None).connect(&broker.nats).await.unwrap();
        assert_eq!(client.request("nobody", "".into()).await.unwrap_err().kind(), RequestErrorKind::NoResponders);
        let _everything = client.subscribe(">").await.unwrap();
        settle(&client).await;
    })
    .await;
}

#[tokio::test]
async fn a_client_reconnects_and_subscribes_again_after_a_restart() {
    on_each_broker(async |broker| {
        let client = connect(broker).await;
        let mut subscription = client.subscribe("a").await.unwrap();
        let first_run = client.server_info().server_id;
        broker.restart();
        while client.server_info().server_id == first_run {
            tokio::task::yield_now().await;
        }
        client.publish("a", "again".into()).await.unwrap();
        assert_eq!(subscription.next().await.unwrap().payload, "again");
    })
    .await;
}

/// A connection on which a test types the protocol.
pub struct Telnet(BufReader<TcpStream>);

impl Telnet {
    pub fn open(broker: &Broker) -> Self {
        let stream = TcpStream::connect(&broker.nats).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_nodelay(true).unwrap();
        let mut telnet = Self(BufReader::new(stream));
        assert!(telnet.line().starts_with("INFO {"));
        telnet
    }

    pub fn connect(broker: &Broker) -> Self {
        let mut telnet = Self::open(broker);
        assert_eq!(telnet.ask(r#"CONNECT {"verbose":false,"headers":true,"no_responders":true}"#), "");
        telnet
    }

    pub fn log_in(broker: &Broker, user: &str, password: &str) -> Self {
        let mut telnet = Self::open(broker);
        let options = format!(r#"{{"verbose":false,"headers":true,"user":"{user}","pass":"{password}"}}"#);
        assert_eq!(telnet.ask(&format!("CONNECT {options}")), "");
        telnet
    }

    pub fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
    }

    pub fn line(&mut self) -> String {
        let mut line = String::new();
        assert!(self.0.read_line(&mut line).unwrap() > 0, "the broker closed the connection");
        line
    }

    /// Sends lines and a PING, and gives what comes before the PONG. On both sides `|` stands for CRLF.
    pub fn ask(&mut self, lines: &str) -> String {
        self.send(format!("{lines}|PING|").trim_start_matches('|').replace('|', "\r\n"));
        self.until_pong()
    }

    fn until_pong(&mut self) -> String {
        let lines = std::iter::repeat_with(|| self.line()).take_while(|line| line != "PONG\r\n");
        lines.collect::<String>().replace("\r\n", "|")
    }

    pub fn until_closed(mut self) -> String {
        let mut text = String::new();
        self.0.read_to_string(&mut text).unwrap();
        text
    }
}

#[test]
fn a_verbose_conversation_may_be_split_at_every_byte() {
    for shards in shard_counts() {
        let broker = Broker::start(shards);
        let mut client = Telnet::open(&broker);
        b"sub  a\t9\r\nPub a r 2\r\nhi\r\nping\r\n".iter().for_each(|&byte| client.send([byte]));
        assert_eq!(client.until_pong(), "+OK|+OK|MSG a 9 r 2|hi|");
    }
}

#[test]
fn a_maximum_counts_from_the_start_and_echo_can_be_turned_off() {
    for shards in shard_counts() {
        let broker = Broker::start(shards);
        let (mut client, mut quiet) = (Telnet::connect(&broker), Telnet::connect(&broker));
        assert_eq!(quiet.ask(r#"CONNECT {"echo":false}|SUB a 1|PUB a 1|q"#), "");
        let lines = client.ask("SUB a 1|PUB a 1|x|UNSUB 1 2|PUB a 1|y|PUB a 1|z");
        assert_eq!(lines, "MSG a 1 1|x|MSG a 1 1|y|");
        assert_eq!(quiet.ask("").matches("MSG").count(), 3);
    }
}

#[test]
fn a_client_without_headers_gets_the_payload_alone_and_no_status() {
    let broker = Broker::start(1);
    let (mut modern, mut old) = (Telnet::connect(&broker), Telnet::open(&broker));
    assert_eq!(old.ask(r#"CONNECT {"verbose":false}|SUB a 1|PUB nobody a 0|"#), "");
    let lines = modern.ask("SUB r 1|HPUB a 18 20|NATS/1.0|k: v||hi|PUB b r 0|");
    assert_eq!(lines, "HMSG r 1 33 33|NATS/1.0 503|Nats-Subject: b|||");
    assert_eq!(old.ask(""), "MSG a 1 2|hi|");
}

#[test]
fn a_bad_subject_gets_nats_servers_error_and_the_log_gets_the_cause() {
    let broker = Broker::start(1);
    for (lines, error, cause) in [
        ("SUB a..b 1", "Invalid Subject", r#"pattern "a..b" has an empty word"#),
        ("PUB a. 0|", "Invalid Publish Subject", r#"subject "a." has an empty word"#),
        ("PUB a.> 0|", "Invalid Publish Subject", r#"subject "a.>" has a wildcard"#),
        ("PUB a.* 0|", "Invalid Publish Subject", r#"subject "a.*" has a wildcard"#),
        ("PUB $CH.xabc 0|", "Invalid Publish Subject", r#"channel "xabc""#),
    ] {
        assert_eq!(Telnet::connect(&broker).ask(lines), format!("-ERR '{error}'|"));
        broker.await_log(cause);
    }
}

#[test]
fn a_malformed_command_gets_nats_servers_error_and_the_log_gets_the_cause() {
    let broker = Broker::with_config(1, "limits.max_payload = 1000");
    for (bytes, error, cause) in [
        ("GET / HTTP/1.1", "Unknown Protocol Operation", r#""GET" is not a NATS command"#),
        ("PUB a 1\r\nhi\r\n", "Unknown Protocol Operation", "count bytes"),
        ("PUB a 1001\r\n", "Maximum Payload Violation", "over the limit of 1000"),
        (&format!("SUB {}", "a".repeat(5000)), "maximum control line exceeded", "4096"),
        ("CONNECT {\r\n", "Parser Error", "needs a JSON object"),
        ("CONNECT {\"protocol\":2}\r\n", "invalid client protocol", "0 or 1"),
        ("CONNECT {\"no_responders\":true}\r\n", "no responders requires headers support", "ask for both"),
    ] {
        let mut client = Telnet::open(&broker);
        client.send(bytes);
        assert_eq!(client.until_closed(), format!("-ERR '{error}'\r\n"));
        broker.await_log(cause);
    }
}

#[test]
fn a_client_that_ignores_pings_is_closed_as_stale() {
    let broker = Broker::with_config(1, "limits.heartbeat = \"100ms\"");
    let mut client = Telnet::open(&broker);
    client.send("PONG\r\n");
    assert_eq!(client.until_closed(), "PING\r\n".repeat(3) + "-ERR 'Stale Connection'\r\n");
}

#[test]
fn a_slow_subscriber_learns_from_a_header_how_many_it_missed() {
    let broker = Broker::with_config(1, "limits.outbox = '64 KiB'\npolicy = [{ subjects = 'a', qos = 4 }]");
    let (mut slow, mut publisher) = (Telnet::connect(&broker), Telnet::connect(&broker));
    slow.ask("SUB a 1");
    (0..2000).for_each(|_| publisher.send(format!("PUB a 10000\r\n{}\r\n", "x".repeat(10_000))));
    publisher.ask("");
    let mut lines = slow.ask("");
    publisher.ask("PUB a 0|");
    lines += &slow.ask("");
    let missed: usize =
        lines.split('|').filter_map(|it| it.strip_prefix("Corecast-Missed: ")?.parse::<usize>().ok()).sum();
    assert!(missed > 0);
    assert_eq!(lines.matches("MSG a 1").count() + missed, 2001);
}
