//! The same few actions in each protocol. Addresses and patterns are written as in NATS.

use corecast::address::{Address, Channel, Subject};
use corecast::message::{Draft, Message};
use corecast::wire::native::{BrokerFrame, ClientFrame, FilterKind, Hello, PREFACE, Subscribe, encode_publish};
use futures_lite::StreamExt;
use lapin::{BasicProperties, Consumer};
use serde_json::json;

use crate::amqp::peer::{Peer, QueueDeclareOptions, table};
use crate::harness::Broker;
use crate::nats::Telnet;
use crate::raw::Raw;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Native,
    Nats,
    Amqp,
}

pub const PROTOCOLS: [Protocol; 3] = [Protocol::Native, Protocol::Nats, Protocol::Amqp];

/// With the count of its subscriptions, or the one queue that it binds.
pub enum Actor {
    Native(Raw, u32),
    Nats(Telnet, u32),
    Amqp(Peer, Box<Consumer>),
}

fn text(error: impl ToString) -> String {
    error.to_string()
}

/// The exchange of the bridge, and the key.
fn bridge(nats: &str) -> (&str, String) {
    match nats.strip_prefix("$CH.") {
        Some(channels) => ("amq.channels", channels.into()),
        None => ("amq.subjects", nats.replace('>', "*.#")),
    }
}

impl Actor {
    /// An empty name is none.
    pub async fn log_in(broker: &Broker, protocol: Protocol, user: &str, password: &str) -> Result<Self, String> {
        let [name, secret] = [user, password].map(|it| (!user.is_empty()).then_some(it));
        match protocol {
            Protocol::Native => {
                let mut raw = Raw::open(broker);
                raw.write(PREFACE);
                raw.send(ClientFrame::Hello(Hello {
                    user: name,
                    password: secret,
                    heartbeat_ms: 3_600_000,
                    ..Hello::default()
                }));
                match raw.next() {
                    Some(BrokerFrame::Welcome(_)) => Ok(Self::Native(raw, 0)),
                    other => Err(format!("{other:?}")),
                }
            }
            Protocol::Nats => {
                let mut telnet = Telnet::open(broker);
                telnet
                    .send(format!("CONNECT {}\r\nPING\r\n", json!({ "verbose": false, "user": name, "pass": secret })));
                let line = telnet.line();
                if line == "PONG\r\n" { Ok(Self::Nats(telnet, 0)) } else { Err(line) }
            }
            Protocol::Amqp => {
                let url = match name {
                    Some(_) => format!("amqp://{user}:{password}@{}/%2f", broker.amqp),
                    None => format!("amqp://{}/%2f?auth_mechanism=anonymous", broker.amqp),
                };
                let mut opened = Peer::open(&url).await.map_err(text);
                // On a busy machine, lapin sometimes reports the end of a refused connection instead of the reason.
                for _ in 0..3 {
                    if opened.as_ref().is_err_and(|error| error.contains("connection aborted")) {
                        opened = Peer::open(&url).await.map_err(text);
                    }
                }
                let peer = opened?;
                let queue = peer.queue_declare("".into(), QueueDeclareOptions::exclusive(), table("")).await.unwrap();
                let consumer = peer.consume(queue.name().as_str(), "").await;
                Ok(Self::Amqp(peer, Box::new(consumer)))
            }
        }
    }

    /// Gives the first refusal that has come by the time that all so far has taken effect.
    pub fn settle(&mut self) -> Result<(), String> {
        let mut outcome = Ok(());
        match self {
            Self::Native(raw, _) => {
                raw.send(ClientFrame::Flush { token: 9 });
                loop {
                    match raw.next() {
                        Some(BrokerFrame::Flushed { .. }) => break,
                        Some(BrokerFrame::Subscribed { .. } | BrokerFrame::Unsubscribed { .. }) => {}
                        Some(BrokerFrame::Refused { code, text, .. }) => outcome = Err(format!("{code}: {text}")),
                        other => panic!("expected an answer, and got {other:?}"),
                    }
                }
            }
            Self::Nats(telnet, _) => outcome = Some(telnet.ask("")).filter(|it| !it.is_empty()).map_or(Ok(()), Err),
            Self::Amqp(..) => {}
        }
        outcome
    }

    pub async fn publish(&mut self, to: &str, reply: Option<&str>) -> Result<(), String> {
        match self {
            Self::Native(raw, _) => {
                let address = match to.strip_prefix("$CH.") {
                    Some(channel) => Address::from(channel.parse::<Channel>().unwrap()),
                    None => Subject::new(to).unwrap().into(),
                };
                let (reply, mut bytes) = (reply.map(|it| Subject::new(it).unwrap()), Vec::new());
                encode_publish(&Draft { reply, ..Draft::new(address, b"") }, &mut bytes);
                raw.write(&bytes);
            }
            Self::Nats(telnet, _) => telnet.send(format!("PUB {to} {} 0\r\n\r\n", reply.unwrap_or_default())),
            Self::Amqp(peer, _) => {
                let ((exchange, key), channel) = (bridge(to), peer.sibling().await);
                let properties =
                    reply.iter().fold(BasicProperties::default(), |it, &reply| it.with_reply_to(reply.into()));
                channel.confirm_select(Default::default()).await.unwrap();
                channel.send(exchange, &key, "", properties).await.await.map_err(text)?;
            }
        }
        self.settle()
    }

    pub async fn listen(&mut self, pattern: &str) -> Result<(), String> {
        let (exchange, key) = bridge(pattern);
        match self {
            Self::Native(raw, count) => {
                *count += 1;
                let kind = if exchange == "amq.channels" { FilterKind::ChannelSet } else { FilterKind::ExactPattern };
                raw.send(ClientFrame::Subscribe(Subscribe::new(*count, kind, key.as_bytes())));
            }
            Self::Nats(telnet, count) => {
                *count += 1;
                telnet.send(format!("SUB {pattern} {count}\r\n"));
            }
            Self::Amqp(peer, consumer) => {
                peer.sibling().await.bind_with(consumer.queue().as_str(), exchange, &key, "").await.map_err(text)?;
            }
        }
        self.settle()
    }

    /// The subject of the next message.
    pub async fn next(&mut self) -> String {
        match self {
            Self::Native(raw, _) => Message::address(raw.message()).to_string(),
            Self::Nats(telnet, _) => {
                let (line, _payload) = (telnet.line(), telnet.line());
                line.strip_prefix("MSG ").expect(&line).split(' ').next().unwrap().into()
            }
            Self::Amqp(_, consumer) => consumer.next().await.unwrap().unwrap().routing_key.to_string(),
        }
    }

    /// Waits until the broker closes the connection, and gives its reason.
    pub async fn farewell(self) -> String {
        match self {
            Self::Native(mut raw, _) => format!("{:?}", raw.next()),
            Self::Nats(mut telnet, _) => telnet.line(),
            Self::Amqp(_peer, mut consumer) => consumer.next().await.unwrap().unwrap_err().to_string(),
        }
    }
}
