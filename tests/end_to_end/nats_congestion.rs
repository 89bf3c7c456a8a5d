//! Conflation, last values and the other choices, for NATS clients.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use futures_lite::StreamExt;

use crate::clients::*;
use crate::congestion::SMALL_OUTBOX;
use crate::harness::{Broker, PATIENCE};
use crate::last_values::{many, set};
use crate::nats_delivery::headers;

const POLICY: &str = r#"policy = [{ subjects = "quotes", latest = true, last_values = true }]"#;

/// A NATS client that reads only when the test says so.
pub struct Plain(pub BufReader<TcpStream>);

impl Plain {
    pub fn connect(broker: &Broker, takes_headers: bool) -> Self {
        let stream = TcpStream::connect(&broker.nats).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        socket2::SockRef::from(&stream).set_recv_buffer_size(64 * 1024).unwrap();
        let mut plain = Self(BufReader::new(stream));
        plain.run(&format!("CONNECT {{\"verbose\":false,\"headers\":{takes_headers}}}\r\n"));
        plain
    }

    /// Sends commands and PING. Gives the subject, and the headers and payload, of each message ahead of PONG.
    pub fn run(&mut self, commands: &str) -> Vec<(String, String)> {
        self.0.get_mut().write_all(format!("{commands}PING\r\n").as_bytes()).unwrap();
        let mut messages = Vec::new();
        loop {
            let mut line = String::new();
            self.0.read_line(&mut line).unwrap();
            match Vec::from_iter(line.split_whitespace())[..] {
                ["PONG"] => return messages,
                ["INFO" | "PING", ..] => {}
                ["MSG" | "HMSG", subject, .., len] => {
                    let mut body = vec![0; len.parse::<usize>().unwrap() + 2];
                    self.0.read_exact(&mut body).unwrap();
                    messages.push((subject.into(), str::from_utf8(&body[..body.len() - 2]).unwrap().into()));
                }
                _ => panic!("unexpected: {line:?}"),
            }
        }
    }
}

#[test]
fn a_policy_alone_gives_plain_clients_conflation_and_last_values() {
    with_brokers(&format!("{SMALL_OUTBOX}{POLICY}"), async |broker, client| {
        let [mut publisher, mut slow, mut late] = [(); 3].map(|()| Plain::connect(broker, false));
        assert_eq!(slow.run("SUB quotes.> 1\r\n"), []);
        let feed = numbered(3000, 1000).into_iter().enumerate().map(|(n, it)| (format!("quotes.{}", n % 50), it));
        let commands = feed.clone().map(|(subject, payload)| format!("PUB {subject} 1000\r\n{payload}\r\n"));
        publisher.run(&String::from_iter(commands));
        set(&client, [("other", "x")]).await;
        let current = BTreeMap::from_iter(feed);

        let received = slow.run("");
        assert!(received.len() < 1000 && BTreeMap::from_iter(received) == current);
        assert!(late.run("SUB > 1\r\n") == Vec::from_iter(current), "only the policy's values are offered");
        assert_eq!(late.run("SUB quotes.> workers 2\r\n"), []);
    });
}

#[test]
fn the_final_last_value_says_so() {
    with_brokers(POLICY, async |broker, client| {
        set(&client, [("quotes.a", "1"), ("quotes.b", "2")]).await;
        let nats = async_nats::connect(&broker.nats).await.unwrap();
        let mut quotes = nats.subscribe("quotes.*").await.unwrap();
        for expected in [Some("true"), Some("end"), None] {
            let headers = quotes.next().await.unwrap().headers.unwrap();
            assert_eq!(headers.get("Corecast-Last-Value").map(|it| it.as_str()), expected);
            nats.publish_with_headers("quotes.a", self::headers(&[("Corecast-Last-Value", "end")]), "3".into())
                .await
                .unwrap();
        }
    });
}

#[test]
fn the_end_is_marked_even_if_the_final_value_expires_while_it_waits() {
    const TTL: Duration = Duration::from_secs(1);
    with_broker(1, POLICY, async |broker, client| {
        set(&client, many(1500, 1000).iter().map(|(subject, value)| (format!("quotes.{subject}"), value))).await;
        let mut slow = Plain::connect(broker, true);
        client.publish("quotes.z", "brief").ttl(TTL).await.unwrap();
        client.flush().await.unwrap();
        slow.0.get_mut().write_all(b"SUB quotes.> 1\r\n").unwrap();
        tokio::time::sleep(TTL + TTL / 10).await;
        let values = slow.run("");
        assert!(values.last().unwrap().1.contains("Corecast-Last-Value: end"), "no end in {} values", values.len());
    });
}

#[test]
fn the_choices_cross_as_headers_both_ways() {
    let choices =
        [("Corecast-QoS", "7"), ("Corecast-Priority", "8"), ("Corecast-Latest", "true"), ("Corecast-TTL", "30s")];
    with_brokers("", async |broker, client| {
        let nats = async_nats::connect(&broker.nats).await.unwrap();
        let (mut native, mut back) = (client.subscribe("in").await.unwrap(), nats.subscribe("out").await.unwrap());
        nats.publish_with_headers("in", headers(&choices), "x".into()).await.unwrap();
        let message = native.next().await.unwrap();
        let seen = message.choices();
        assert_eq!((seen.qos().get(), seen.priority().get(), seen.is_latest()), (7, 8, true));
        assert_eq!((seen.ttl(), message.headers().iter().count()), (Some(Duration::from_secs(30)), 0));

        client.publish("out", "x").choices(seen).await.unwrap();
        assert_eq!(back.next().await.unwrap().headers, Some(headers(&choices)));
    });
}

#[test]
fn a_header_counts_what_was_shed() {
    with_brokers(SMALL_OUTBOX, async |broker, client| {
        let mut slow = Plain::connect(broker, true);
        slow.run("SUB a 1\r\n");
        let sent = clog(&client, "a").await + clog(&client, "a").await;
        let messages = slow.run("");
        let counts = messages.iter().flat_map(|it| it.1.lines()).filter_map(|it| it.strip_prefix("Corecast-Missed: "));
        let missed: usize = counts.map(|count| count.parse::<usize>().unwrap()).sum();
        assert!(missed > 0 && messages.len() + missed == sent, "{} and {missed}", messages.len());
    });
}
