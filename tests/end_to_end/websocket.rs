//! The WebSocket port, with tungstenite and bare sockets as its clients.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use corecast::client::{Client, ConnectError};
use corecast::transport::trust;
use corecast::wire::amqp;
use corecast::wire::native::{BrokerFrame, ClientFrame, FilterKind, Subscribe};
use rustix::process::Signal;
use rustls::{ClientConnection, StreamOwned};
use serde_json::json;
use tungstenite::protocol::CloseFrame;
use tungstenite::{Bytes, Message, WebSocket};

use crate::carriers::{Carrier, WS, WSS, with_carriers};
use crate::clients::*;
use crate::congestion::SMALL_OUTBOX;
use crate::harness::Broker;
use crate::http::Api;
use crate::last_values::set;
use crate::raw::Raw;
use crate::tls::{NEVER_PLAIN, amqp_frame, amqp_login, assert_amqp_echo, open};
use crate::tool::Tool;

const WITHOUT_ANONYMOUS: Carrier = Carrier { config: "", ..WS };
const UPGRADE: &str = "Host: broker\r\nUpgrade: WebSocket\r\nConnection: keep-alive, Upgrade\r\n\
    Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n";

trait Stream: Read + Write {}

impl<S: Read + Write> Stream for S {}

/// A WebSocket's messages as a stream of bytes.
struct Pipe(WebSocket<Box<dyn Stream>>, Bytes);

impl Pipe {
    /// It is over TLS if the broker has a certificate, and its socket holds little.
    fn open(broker: &Broker, path: &str) -> Self {
        let socket = open(&broker.endpoint);
        socket2::SockRef::from(&socket).set_recv_buffer_size(64 * 1024).unwrap();
        let stream: Box<dyn Stream> = match &broker.ca {
            Some(ca) => {
                let config = trust::client_config(Some(&ca.file), None).unwrap();
                let name = socket.peer_addr().unwrap().ip().into();
                Box::new(StreamOwned::new(ClientConnection::new(config, name).unwrap(), socket))
            }
            None => Box::new(socket),
        };
        Self(tungstenite::client(format!("ws://{}{path}", broker.endpoint), stream).unwrap().0, Bytes::new())
    }

    fn await_close(&mut self) -> CloseFrame {
        loop {
            if let Message::Close(frame) = self.0.read().unwrap() {
                return frame.unwrap();
            }
        }
    }
}

impl Read for Pipe {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.1.is_empty() {
            let Message::Binary(bytes) = self.0.read().map_err(io::Error::other)? else { return Ok(0) };
            self.1 = bytes;
        }
        (&self.1.split_to(out.len().min(self.1.len()))[..]).read(out)
    }
}

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.send(bytes.to_vec().into()).map(|()| bytes.len()).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn with_both(config: &str, test: impl AsyncFn(&mut Broker, Client)) {
    for carrier in [WS, WSS] {
        with_started(Broker::over(carrier, 2, config), &test);
    }
}

fn request(path: &str, more: &str) -> String {
    format!("GET {path} HTTP/1.1\r\n{UPGRADE}{more}\r\n")
}

/// Gives the head of the answer, and the socket.
fn send(broker: &Broker, request: impl AsRef<[u8]>) -> (String, BufReader<TcpStream>) {
    let (mut stream, mut head) = (BufReader::new(open(&broker.endpoint)), String::new());
    stream.get_mut().write_all(request.as_ref()).unwrap();
    while stream.read_line(&mut head).unwrap() > 2 {}
    (head, stream)
}

#[track_caller]
fn assert_refused(broker: &Broker, request: impl AsRef<[u8]>, status: u16, remedy: &str) {
    let (head, stream) = send(broker, request);
    let body = io::read_to_string(stream).unwrap();
    assert!(head.starts_with(&format!("HTTP/1.1 {status} ")) && body.contains(remedy), "{head}{body}");
}

#[test]
fn a_nats_client_at_the_bare_url_may_send_text_cut_anywhere() {
    with_both("", async |broker, client| {
        let mut native = client.subscribe("a").await.unwrap();
        let mut pipe = Pipe::open(broker, "/");
        for part in ["CONN", "ECT {\"verbose\":false}\r\nSUB a 1\r\nPUB a 6\r\n行", "情\r\n"] {
            pipe.0.send(part.into()).unwrap();
        }
        let lines = Vec::from_iter(BufReader::new(pipe).lines().take(3).map(Result::unwrap));
        assert!(lines[0].starts_with("INFO {") && !lines[0].contains("tls_"), "{}", lines[0]);
        assert_eq!(lines[1..], ["MSG a 1 6", "行情"]);
        assert_eq!(text(&native.next().await.unwrap()), "行情");
    });
}

#[test]
fn an_amqp_client_at_rabbitmqs_path_gets_its_message_back() {
    with_both("", async |broker, _| assert_amqp_echo(Pipe::open(broker, "/ws"), amqp_login("ANONYMOUS", b"")));
}

#[test]
fn the_path_or_the_subprotocol_chooses_the_protocol() {
    let broker = Broker::over(WS, 1, "");
    // AMQP's preface, masked with zeros. Each protocol has its own answer to it.
    let preface = [b"\x82\x88\0\0\0\0", amqp::PREFACE].concat();
    for (path, offer, confirmed, answer) in [
        ("/nats?x=1", "", None, "INFO {"),
        ("/amqp/", "", None, "AMQPLAIN"),
        ("/corecast", "", None, "corecast"),
        ("/ws", "amqp", Some("amqp"), "AMQPLAIN"),
        ("/behind/a/proxy", "mqtt, nats", Some("nats"), "INFO {"),
        ("/amqp", "nats, amqp", Some("amqp"), "AMQPLAIN"),
    ] {
        let request = request(path, &format!("Sec-WebSocket-Protocol: {offer}\r\n"));
        let (head, mut stream) = send(&broker, [request.as_bytes(), &preface, b"\x88\x80\0\0\0\0"].concat());
        assert!(head.contains("Sec-WebSocket-Accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo=\r\n"), "{head}");
        assert_eq!(head.lines().find_map(|line| line.strip_prefix("Sec-WebSocket-Protocol: ")), confirmed);
        let mut frames = Vec::new();
        stream.read_to_end(&mut frames).unwrap();
        assert!(String::from_utf8_lossy(&frames).contains(answer), "{path}: {}", frames.escape_ascii());
    }
}

#[test]
fn only_listed_origins_get_in_and_the_list_is_reloaded() {
    let mut broker = Broker::over(WS, 2, "websocket_origins = ['https://app.example']");
    let from = |origin| request("/", &format!("Origin: {origin}\r\n"));
    assert!(send(&broker, from("https://app.example")).0.starts_with("HTTP/1.1 101 "));
    assert_refused(&broker, from("https://new.example"), 403, "add that origin to websocket_origins");
    broker.await_log("https://new.example");
    assert_refused(&broker, from("null"), 403, "serve it over HTTP");

    broker.reconfigure(2, "websocket_origins = ['https://new.example']");
    broker.signal(Signal::HUP);
    broker.await_log("reloaded");
    assert!(send(&broker, from("https://new.example")).0.starts_with("HTTP/1.1 101 "));
    assert_refused(&broker, from("https://app.example"), 403, "websocket_origins");
}

#[test]
fn turning_the_port_on_needs_a_restart() {
    let mut broker = Broker::start(1);
    broker.reconfigure(1, "websocket = '127.0.0.1:0'");
    broker.signal(Signal::HUP);
    broker.await_log("websocket has changed, and takes effect only after a restart");
    broker.respawn();
    broker.await_log("nobody gets in over WebSocket");
    assert!(broker.await_log("ready").contains(" websocket=127.0.0.1:"));
}

#[tokio::test]
async fn guest_is_refused_in_every_protocol_and_a_user_gets_in() {
    const WHY: &str = "guest does not get in over WebSocket";
    let broker = Broker::over(WITHOUT_ANONYMOUS, 1, "");
    let as_user = async |login| Client::connect(&format!("corecast+ws://{login}{}", broker.endpoint)).await;
    for login in ["", "guest:guest@"] {
        let error = as_user(login).await.unwrap_err();
        assert!(matches!(error, ConnectError::LoginRefused { .. }) && error.to_string().contains(WHY), "{error}");
    }
    let mut nats = Pipe::open(&broker, "/nats");
    nats.write_all(b"CONNECT {}\r\n").unwrap();
    let said = io::read_to_string(nats).unwrap();
    assert!(said.contains("\"auth_required\":true") && said.contains("-ERR 'Authorization Violation"), "{said}");
    let mut amqp = Pipe::open(&broker, "/amqp");
    amqp.write_all(&amqp_login("PLAIN", b"\0guest\0guest")).unwrap();
    let [_start, close] = [(); 2].map(|()| amqp_frame(&mut amqp).1);
    assert!(String::from_utf8_lossy(&close).contains(WHY));

    for name in ["guest", "ann"] {
        Api::of(&broker).add_user(json!({ "name": name, "password": "a-long-secret" }));
    }
    assert!(as_user("guest:a-long-secret@").await.unwrap_err().to_string().contains(WHY));
    as_user("ann:a-long-secret@").await.unwrap().flush().await.unwrap();
}

#[tokio::test]
async fn the_rules_for_plain_clients_hold_on_its_port() {
    let broker = Broker::over(WSS, 1, NEVER_PLAIN);
    assert_refused(&broker, request("/", ""), 403, "connect with wss://");
    let error = Client::connect(&broker.url().replace("wss", "ws")).await.unwrap_err();
    assert!(matches!(error, ConnectError::Tls { .. }), "{error}");
    connect(&broker).await.flush().await.unwrap();
}

#[test]
fn a_bad_request_is_told_what_to_do_and_disturbs_nobody() {
    with_started(Broker::over(WS, 1, ""), async |broker, client| {
        let (good, id) = (request("/", ""), client.connection_id());
        for (request, status, remedy) in [
            ("\x16\x03\x01".into(), 400, "connect with ws://"),
            ("GET / HTTP/1.1\r\nHost: broker\r\n\r\n".into(), 426, "speaks only WebSocket"),
            (good.replace("GET", "POST"), 426, "speaks only WebSocket"),
            (good.replace("13", "8"), 426, "RFC 6455"),
            (good.replace("ZQ==", ""), 400, "16 bytes"),
            (request("/mqtt", ""), 404, "use /nats"),
            (request("/nats", "Sec-WebSocket-Protocol: amqp\r\n"), 400, "as the path says"),
            (request("/", &"A: b\r\n".repeat(200)), 431, "fewer headers"),
            (format!("GET /{}", "a".repeat(20_000)), 431, "fewer headers"),
        ] {
            assert_refused(broker, request, status, remedy);
        }
        client.flush().await.unwrap();
        assert_eq!(client.connection_id(), id);
    });
}

#[test]
fn a_request_that_never_ends_is_closed_in_time() {
    let broker = Broker::over(WS, 1, "limits.handshake_timeout = '100ms'");
    assert_eq!(send(&broker, "GET / HTTP/1.1\r\n").0, "");
    broker.await_log("no handshake within");
}

#[test]
fn a_full_broker_says_so_in_http() {
    with_started(Broker::over(WS, 1, "limits.connections = 1"), async |broker, _client| {
        assert_refused(broker, "", 503, "too many connections");
    });
}

#[test]
fn a_bad_frame_gets_a_close_frame_with_its_code() {
    with_both("", async |broker, client| {
        for (frame, code, remedy) in [
            (&b"\x82\x01a"[..], 1002, "must mask"),
            (b"\xc2\x80mask", 1002, "no extension"),
            (b"\x81\x81\0\0\0\0\xff", 1007, "binary"),
        ] {
            let mut pipe = Pipe::open(broker, "/corecast");
            pipe.0.get_mut().write_all(frame).unwrap();
            let close = pipe.await_close();
            assert!(u16::from(close.code) == code && close.reason.contains(remedy), "{close}");
        }
        client.flush().await.unwrap();
    });
}

#[test]
fn an_endless_frame_is_acted_on_as_it_comes() {
    with_both("", async |broker, client| {
        let (mut subscription, mut pipe) = (client.subscribe("a").await.unwrap(), Pipe::open(broker, "/nats"));
        pipe.0.get_mut().write_all(b"\x82\xff\x7f\0\0\0\0\0\0\0\0\0\0\0CONNECT {}\r\nPUB a 1\r\nx\r\n").unwrap();
        assert_eq!(text(&subscription.next().await.unwrap()), "x");
    });
}

#[test]
fn pings_are_answered_a_flood_of_them_is_not_kept_and_a_close_is_echoed() {
    with_both("limits.memory = '1 MiB'\nlimits.max_payload = 1024", async |broker, _| {
        let mut pipe = Pipe::open(broker, "/nats");
        pipe.write_all(b"CONNECT {}\r\n").unwrap();
        // Their pongs would be several times the memory budget.
        let flood = [&b"\x89\xfd\0\0\0\0"[..], &[0; 125]].concat().repeat(30_000);
        pipe.0.get_mut().write_all(&flood).unwrap();
        pipe.0.send(Message::Ping("last".into())).unwrap();
        while pipe.0.read().unwrap() != Message::Pong("last".into()) {}
        pipe.0.close(Some(CloseFrame { code: 4000.into(), reason: "done".into() })).unwrap();
        assert_eq!(pipe.await_close().code, 4000.into());
        broker.await_log("closed by the client");
    });
}

#[test]
fn a_stopping_broker_says_why_and_then_sends_a_close_frame() {
    with_both("", async |broker, _| {
        let mut pipe = Pipe::open(broker, "/corecast");
        let mut raw = Raw::on(&mut pipe).greet();
        broker.signal(Signal::TERM);
        assert!(matches!(raw.next(), Some(BrokerFrame::Closing { .. })));
        assert_eq!(pipe.await_close().code, 1000.into());
    });
}

#[test]
fn a_stalled_receiver_gets_conflated_values() {
    with_both(SMALL_OUTBOX, async |broker, client| {
        let mut slow = Raw::on(Pipe::open(broker, "/corecast")).greet();
        slow.send(ClientFrame::Subscribe(Subscribe::new(1, FilterKind::Pattern, b"quotes")));
        assert_eq!(slow.next(), Some(BrokerFrame::Subscribed { id: 1 }));
        let feed = numbered(3000, 1000).into_iter().enumerate().map(|(n, it)| (format!("quotes.{}", n % 50), it));
        set(&client, feed.clone()).await;

        let (received, missed) = slow.catch_up();
        assert!(received.len() < 1000 && missed == 0, "{} and {missed}", received.len());
        assert!(BTreeMap::from_iter(received) == BTreeMap::from_iter(feed));
    });
}

#[test]
fn the_commands_take_its_urls() {
    with_both("", async |broker, _| {
        let ca = broker.ca.as_ref().map(|ca| format!(" --ca {}", ca.file.display())).unwrap_or_default();
        let subscriber = Tool::start(broker, &format!("sub a --count 1{ca}")).subscribed();
        Tool::start(broker, &format!("pub a hello{ca}")).succeeds();
        assert!(subscriber.succeeds()[0].ends_with("hello"));
    });
}

#[test]
fn a_connections_row_names_its_transport() {
    with_carriers("", async |broker, client| {
        let row = Api::of(broker).get(&format!("/api/connections/{}", client.connection_id().unwrap())).ok();
        let url = broker.url();
        let expected = url.split([':', '+']).nth(1).filter(|it| !it.starts_with("//")).unwrap_or("tcp");
        assert_eq!((&row["transport"], &row["protocol"]), (&json!(expected), &json!("native")));
    });
}
