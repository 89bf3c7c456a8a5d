//! TLS in each protocol: who gets in, and what those who do not are told.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use async_nats::ConnectOptions;
use corecast::client::{Client, ConnectError, Options};
use corecast::message::amqp::Properties;
use corecast::transport::trust;
use corecast::wire::amqp::methods::{ChannelOpen, Consume, Open, Publish, QueueDeclare, StartOk, TuneOk};
use corecast::wire::amqp::{self, Frame, Method};
use futures_lite::StreamExt;
use rustls::{ClientConnection, StreamOwned};
use serde_json::Value;
use tokio::runtime::Runtime;

use crate::certificates::{Authority, Identity};
use crate::clients::text;
use crate::harness::{BAD_SETTINGS, Broker, PATIENCE, shard_counts};
use crate::tool::Tool;

pub const NEVER_PLAIN: &str = "tls.plain = \"never\"\n";

pub type TlsStream = StreamOwned<ClientConnection, TcpStream>;

/// A broker with a certificate for its address, and the CA that signed it.
pub struct Secured {
    pub broker: Broker,
    pub ca: Authority,
    pub identity: Identity,
}

impl Secured {
    pub fn start(shards: usize, config: &str) -> Self {
        // Only a running broker knows its address.
        let (mut broker, ca) = (Broker::start(shards), Authority::new());
        let identity = ca.issue(broker.address.split(':').next().unwrap());
        broker.reconfigure(shards, &(identity.config() + config));
        broker.restart();
        Self { broker, ca, identity }
    }

    pub fn url(&self) -> String {
        format!("corecast+tls://{}", self.broker.address)
    }

    pub fn options(&self) -> Options {
        Options::new().ca_file(&self.ca.file).connect_timeout(PATIENCE)
    }

    pub async fn connect(&self) -> Client {
        self.options().connect(&self.url()).await.unwrap()
    }

    /// The handshake happens on first use.
    pub fn wrap(&self, stream: TcpStream) -> TlsStream {
        let config = trust::client_config(Some(&self.ca.file), None).unwrap();
        StreamOwned::new(ClientConnection::new(config, stream.peer_addr().unwrap().ip().into()).unwrap(), stream)
    }

    fn nats_options(&self) -> ConnectOptions {
        ConnectOptions::new().add_root_certificates(self.ca.file.clone()).connection_timeout(PATIENCE)
    }
}

/// Runs `test` once for each shard count.
pub fn with_secured(config: &str, test: impl AsyncFn(&mut Secured)) {
    for shards in shard_counts() {
        let mut secured = Secured::start(shards, config);
        let run = async { tokio::time::timeout(PATIENCE, test(&mut secured)).await };
        Runtime::new().unwrap().block_on(run).expect("the test ends");
    }
}

pub fn open(address: &str) -> TcpStream {
    let stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

/// Why the client gives up, which it must do at once, however long it may retry.
async fn refusal(options: Options, url: &str) -> String {
    let error = options.retry_first_connect(2 * PATIENCE).connect(url).await.err().unwrap();
    assert!(matches!(error, ConnectError::Tls { .. }), "{error:?}");
    error.to_string()
}

fn nats_info(stream: &TcpStream) -> Value {
    let line = BufReader::new(stream).lines().next().unwrap().unwrap();
    serde_json::from_str(line.strip_prefix("INFO ").unwrap()).unwrap()
}

/// The type and payload of the next frame.
pub fn amqp_frame(stream: &mut impl Read) -> (u8, Vec<u8>) {
    let mut head = [0; 7];
    stream.read_exact(&mut head).unwrap();
    let mut payload = vec![0; u32::from_be_bytes(*head.last_chunk().unwrap()) as usize + 1];
    stream.read_exact(&mut payload).unwrap();
    assert_eq!(payload.pop(), Some(amqp::END));
    (head[0], payload)
}

pub fn amqp_login(mechanism: &str, response: &[u8]) -> Vec<u8> {
    let mut out = amqp::PREFACE.to_vec();
    StartOk { mechanism, response: amqp::Long(response), ..Default::default() }.put(0, &mut out);
    out
}

/// Sends a message of many frames behind `login`, and checks that it comes back whole.
pub fn assert_amqp_echo(mut stream: impl Read + Write, login: Vec<u8>) {
    const FRAME_MAX: usize = 128 * 1024;
    let (mut out, sent) = (login, Vec::from_iter((0..1_000_000).map(|n| (n % 251) as u8)));
    TuneOk { frame_max: FRAME_MAX as u32, ..Default::default() }.put(0, &mut out);
    Open { virtual_host: "/", ..Default::default() }.put(0, &mut out);
    ChannelOpen::default().put(1, &mut out);
    QueueDeclare { queue: "q", ..Default::default() }.put(1, &mut out);
    Consume { queue: "q", no_ack: true, ..Default::default() }.put(1, &mut out);
    Publish { routing_key: b"q", ..Default::default() }.put(1, &mut out);
    amqp::put_content(1, Properties::parse(&[0, 0]).unwrap(), &sent, FRAME_MAX, &mut out);
    stream.write_all(&out).unwrap();
    let mut received = Vec::new();
    while received.len() < sent.len() {
        if let (amqp::BODY, part) = amqp_frame(&mut stream) {
            received.extend(part);
        }
    }
    assert!(received == sent);
}

#[test]
fn tls_and_plain_clients_of_native_and_nats_share_the_ports() {
    with_secured("", async |it| {
        let (secure, plain) = (it.connect().await, Client::connect(&it.broker.url()).await.unwrap());
        let mut service = secure.subscribe("echo").await.unwrap();
        let secure_nats = it.nats_options().require_tls(true).connect(&it.broker.nats).await.unwrap();
        let plain_nats = async_nats::connect(&it.broker.nats).await.unwrap();
        tokio::spawn(async move {
            while let Some(request) = service.next().await {
                secure.reply(&request, request.payload()).await.unwrap();
            }
        });
        assert_eq!(text(&plain.request("echo", "native").await.unwrap()), "native");
        for nats in [secure_nats, plain_nats] {
            assert_eq!(nats.request("echo", "nats".into()).await.unwrap().payload, "nats");
        }
        let info = nats_info(&open(&it.broker.nats));
        assert_eq!((&info["tls_available"], &info["tls_required"]), (&true.into(), &Value::Null));
    });
}

#[test]
fn a_nats_client_upgrades_by_itself_when_tls_is_required() {
    with_secured(NEVER_PLAIN, async |it| {
        let nats = it.nats_options().connect(&it.broker.nats).await.unwrap();
        let (mut subscription, payload) = (nats.subscribe("a").await.unwrap(), "x".repeat(2_000_000));
        nats.publish("a", payload.clone().into()).await.unwrap();
        assert!(subscription.next().await.unwrap().payload == payload);
    });
}

#[test]
fn an_amqp_client_gets_its_message_back() {
    with_secured(NEVER_PLAIN, async |it| {
        assert_amqp_echo(it.wrap(open(&it.broker.amqp)), amqp_login("PLAIN", b"\0guest\0guest"));
    });
}

#[test]
fn a_plain_client_is_refused_in_its_own_protocol() {
    with_secured(NEVER_PLAIN, async |it| {
        assert!(refusal(Options::new(), &it.broker.url()).await.contains("connect with corecast+tls://"));

        let (mut nats, mut answer) = (open(&it.broker.nats), String::new());
        assert_eq!(nats_info(&nats)["tls_required"], true);
        nats.write_all(b"CONNECT {}\r\nPING\r\n").unwrap();
        nats.read_to_string(&mut answer).unwrap();
        assert_eq!(answer, "-ERR 'Secure Connection - TLS Required'\r\n");

        let (mut stream, mut answer) = (open(&it.broker.amqp), Vec::new());
        stream.write_all(amqp::PREFACE).unwrap();
        stream.read_to_end(&mut answer).unwrap();
        let method = Method::decode(Frame::parse(&answer, amqp::MIN_FRAME).unwrap().payload).unwrap();
        assert!(matches!(method, Method::Close(close) if close.code == 403), "{method:?}");
    });
}

#[test]
fn an_untrusted_certificate_is_refused_and_both_sides_say_why() {
    with_secured("", async |it| {
        let other = Authority::new();
        assert!(refusal(it.options().ca_file(&other.file), &it.url()).await.contains("not signed by a trusted CA"));
        it.broker.await_log("check that the client trusts the broker's certificate");
    });
}

#[tokio::test]
async fn a_certificate_for_another_name_is_refused() {
    let ca = Authority::new();
    let broker = Broker::with_config(1, &ca.issue("elsewhere.test").config());
    let why = refusal(Options::new().ca_file(&ca.file), &format!("corecast+tls://{}", broker.address)).await;
    assert!(why.contains("is for another name") && why.contains("elsewhere.test"), "{why}");
}

#[tokio::test]
async fn a_broker_without_tls_is_never_spoken_to_in_the_clear() {
    let (broker, ca) = (Broker::start(1), Authority::new());
    let result = Options::new().ca_file(&ca.file).connect(&format!("corecast+tls://{}", broker.address)).await;
    let why = result.err().unwrap().to_string();
    assert!(why.contains("the broker has no [tls] settings"), "{why}");
}

#[test]
fn with_a_client_ca_only_its_certificates_get_in() {
    let (clients, strangers) = (Authority::new(), Authority::new());
    let (known, unknown) = (clients.issue("app"), strangers.issue("app"));
    with_secured(&format!("{NEVER_PLAIN}tls.client_ca = {:?}", clients.file), async |it| {
        let showing = |identity: &Identity| it.options().client_certificate(&identity.certificate, &identity.key);
        assert!(refusal(it.options(), &it.url()).await.contains("requires a client certificate"));
        it.broker.await_log("tls.client_ca");
        assert!(refusal(showing(&unknown), &it.url()).await.contains("refused the client certificate"));
        assert!(it.nats_options().connect(&it.broker.nats).await.is_err());

        let client = showing(&known).connect(&it.url()).await.unwrap();
        let mut subscription = client.subscribe("a").await.unwrap();
        let nats = it.nats_options().add_client_certificate(known.certificate.clone(), known.key.clone());
        let nats = nats.connect(&it.broker.nats).await.unwrap();
        nats.publish("a", "in".into()).await.unwrap();
        assert_eq!(text(&subscription.next().await.unwrap()), "in");
    });
}

#[test]
fn the_commands_verify_by_default_and_take_a_ca_and_a_certificate() {
    let clients = Authority::new();
    let (it, me) = (Secured::start(1, &format!("tls.client_ca = {:?}", clients.file)), clients.issue("app"));
    let run = |args: &str, flags: &str| Tool::start(&it.broker, &format!("{args} --server {}{flags}", it.url()));
    let ca = format!(" --ca {}", it.ca.file.display());
    let all = format!("{ca} --cert {} --key {}", me.certificate.display(), me.key.display());

    run("pub a 1", "").fails_with("(--ca)");
    run("pub a 2", " --ca missing.pem").fails_with("the CA file \"missing.pem\" cannot be read");
    run("pub a 3", &ca).fails_with("--cert and --key");
    let subscriber = run("sub a", &all).subscribed();
    run("pub a through", &all).succeeds();
    assert!(subscriber.next_line().ends_with("through"));
}

#[test]
fn a_broker_with_the_wrong_key_does_not_start() {
    let mut it = Secured::start(1, "");
    fs::copy(it.ca.issue("other").key, &it.identity.key).unwrap();
    let why = it.broker.refusal(BAD_SETTINGS);
    assert!(why.contains(&format!("the key file {:?} does not match", it.identity.key)), "{why}");
}

#[test]
fn the_client_comes_back_after_a_restart_with_a_new_certificate() {
    with_secured(NEVER_PLAIN, async |it| {
        let client = it.connect().await;
        let mut subscription = client.subscribe("a").durable("d").await.unwrap();
        it.ca.issue(it.broker.address.split(':').next().unwrap());
        it.broker.restart();
        it.connect().await.publish("a", "again").persistent().await.unwrap();
        assert_eq!(text(&subscription.next().await.unwrap()), "again");
    });
}
