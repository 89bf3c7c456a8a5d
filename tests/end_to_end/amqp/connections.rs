//! Logging in, virtual hosts and heartbeats.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use corecast::message::amqp::TableBuilder;
use corecast::wire::amqp::methods::*;
use corecast::wire::amqp::{HEARTBEAT, PREFACE};
use serde_json::json;

use super::peer::*;
use super::socket::{FRAME_MAX, Socket, frame, frame_of};
use crate::harness::Broker;
use crate::http::Api;

async fn enter(broker: &Broker, host: &str) -> lapin::Result<Peer> {
    Peer::open(&format!("amqp://{}/{host}", broker.amqp)).await
}

#[test]
fn a_wrong_user_or_password_is_refused_in_each_mechanism() {
    with_peers("", async |broker, _| {
        let fields = TableBuilder::default().with_text("LOGIN", "guest").with_text("PASSWORD", "wrong");
        for (mechanism, response) in [
            ("PLAIN", &b"\0guest\0wrong"[..]),
            ("PLAIN", b"\0admin\0"),
            ("PLAIN", b"\0admin\0guest"),
            ("PLAIN", b""),
            ("AMQPLAIN", fields.as_table().as_bytes()),
            ("AMQPLAIN", b"\xff"),
        ] {
            let mut socket = Socket::greeted(broker);
            socket.log_in(mechanism, response);
            let (code, text) = socket.farewell();
            assert!(code == 403 && text.starts_with("ACCESS_REFUSED - "), "{code} {text}");
        }
        assert_refused(Peer::open(&format!("amqp://guest:wrong@{}/%2f", broker.amqp)).await, 403, "Login was refused");
    });
}

#[test]
fn a_user_at_its_cap_gets_through_the_login_and_is_refused_at_connection_open() {
    with_peers("", async |broker, _| {
        let api = Api::of(broker).add_administrator();
        api.add_user(json!({ "name": "ann", "password": "open-sesame", "max_connections": 1 }));
        let _seated = Peer::open(&format!("amqp://ann:open-sesame@{}/%2f", broker.amqp)).await.unwrap();
        let mut socket = Socket::greeted(broker);
        socket.log_in("PLAIN", b"\0ann\0open-sesame");
        assert!(matches!(socket.method(), Method::Tune(_)));
        socket.write(&frame_of(0, TuneOk::default()));
        socket.write(&frame_of(0, Open { virtual_host: "/", ..Open::default() }));
        let (code, text) = socket.farewell();
        assert!(code == 530 && text.contains("refused for user 'ann': user connection limit (1)"), "{code} {text}");
    });
}

#[test]
fn the_greeting_has_the_compatible_release_of_rabbitmq_as_its_version_and_its_own_beside_it() {
    let broker = Broker::start(1);
    let mut socket = Socket::open(&broker);
    socket.write(PREFACE);
    let Method::Start(Start { properties, .. }) = socket.method() else { panic!("expected connection.start") };
    let fields = ["version", "product", "corecast_version"].map(|name| properties.get(name).unwrap().to_string());
    assert_eq!(fields, ["4.2.5", "corecast", env!("CARGO_PKG_VERSION")]);
}

#[test]
fn virtual_hosts_share_no_queue_exchange_or_binding_even_after_a_restart() {
    with_peers(r#"virtual_hosts = ["a", "b"]"#, async |broker, _| {
        assert_refused(enter(broker, "c").await, 530, "vhost c not found");
        for (host, kind) in [("%2f", "direct"), ("a", "fanout"), ("b", "topic")] {
            let peer = enter(broker, host).await.unwrap();
            peer.exchange("x", kind).await;
            peer.queue("q", "").await;
            peer.queue(kind, "").await;
            peer.bind("q", "amq.fanout", "").await;
            peer.publish("amq.fanout", "", [host]).await;
        }
        broker.restart();
        for (host, kind) in [("%2f", "direct"), ("a", "fanout"), ("b", "topic")] {
            let peer = enter(broker, host).await.unwrap();
            peer.exchange("x", kind).await;
            assert_eq!(peer.has_queue("fanout").await, host == "a");
            assert_eq!(peer.has_exchange("amq.subjects").await, host == "%2f");
            peer.publish("amq.fanout", "", ["again"]).await;
            assert_eq!(peer.drain("q").await, [host, "again"]);
        }
    });
}

#[test]
fn a_virtual_host_that_leaves_the_config_is_closed_and_has_its_messages_when_it_returns() {
    with_peers(r#"virtual_hosts = ["a"]"#, async |broker, _| {
        let peer = enter(broker, "a").await.unwrap();
        peer.queue("q", "").await;
        peer.publish("", "q", ["kept"]).await;
        broker.reconfigure(2, "");
        assert!(!Peer::after_restart(broker).await.has_queue("q").await);
        assert_refused(enter(broker, "a").await, 530, "vhost a not found");
        broker.reconfigure(2, r#"virtual_hosts = ["b", "a"]"#);
        broker.restart();
        assert_eq!(enter(broker, "a").await.unwrap().drain("q").await, ["kept"]);
    });
}

/// Waits for three heartbeats while the client sends `bytes` again and again.
fn expect_heartbeats(mut socket: Socket, bytes: &[u8]) {
    let (mut stream, is_done) = (socket.stream().try_clone().unwrap(), AtomicBool::new(false));
    let frames = thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) && stream.write_all(bytes).is_ok() {
                thread::sleep(Duration::from_millis(2));
            }
        });
        let frames = scope.spawn(|| [(); 3].map(|()| socket.frame())).join();
        is_done.store(true, Ordering::Relaxed);
        frames.unwrap()
    });
    assert_eq!(frames, [Some(HEARTBEAT); 3]);
    assert!(matches!(socket.call(Qos::default()), Method::QosOk(_)));
}

#[test]
fn heartbeats_go_to_a_client_that_only_publishes_as_to_one_that_only_beats() {
    with_peers("", async |broker, peer| {
        peer.queue("q", "x-max-length=10").await;
        let [busy, idle] = [(); 2].map(|()| Socket::tuned(broker, FRAME_MAX, 1));
        let publishes = busy.frames_of("", "q", b"\0\0", b"tick").repeat(10);
        thread::scope(|scope| {
            scope.spawn(|| expect_heartbeats(busy, &publishes));
            expect_heartbeats(idle, &frame(HEARTBEAT, 0, b""));
        });
    });
}

#[test]
fn missed_heartbeats_close_the_connection_and_free_what_it_held() {
    with_peers("", async |broker, peer| {
        peer.queue("q", "").await;
        peer.publish("", "q", ["held"]).await;
        let (mut without, mut silent) = (Socket::connect(broker), Socket::tuned(broker, FRAME_MAX, 1));
        silent.get("q");
        // A live client gets a heartbeat every half second, so this bounds the wait.
        let frames = Vec::from_iter(std::iter::from_fn(|| silent.frame()).take(60));
        assert!(frames.len() < 60 && frames.iter().all(|&kind| kind == HEARTBEAT), "{frames:?}");
        assert!(peer.await_get("q").await.redelivered);
        assert!(matches!(without.call(Qos::default()), Method::QosOk(_)), "a client may do without heartbeats");
    });
}

#[test]
fn a_stopping_broker_says_so() {
    with_peers("", async |broker, _| {
        let socket = Socket::connect(broker);
        broker.signal(rustix::process::Signal::TERM);
        let (code, text) = socket.farewell();
        assert!(code == 320 && text.starts_with("CONNECTION_FORCED - "), "{code} {text}");
        assert!(broker.wait().success());
    });
}
