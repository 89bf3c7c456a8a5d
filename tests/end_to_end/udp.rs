//! What only UDP has: loss, addresses that change, stray packets, resets and the broker's own certificate.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant};

use corecast::client::udp::{Pipe, Trust};
use corecast::client::{Client, CloseReason, ConnectError, Disconnect, Event, Events, Fingerprint, Options};
use rustix::process::{Pid, Signal, kill_process};
use tokio::net::UdpSocket;
use tokio::time::timeout;

use crate::carriers::UDP;
use crate::certificates::Authority;
use crate::clients::{connect, take, text, with_started};
use crate::harness::{BAD_DATA, Broker, PATIENCE, corecast, shard_counts};
use crate::relay::Relay;
use crate::tool::Tool;

/// No test outlasts it, so no connection ends for silence.
const HOUR: Duration = Duration::from_secs(3600);

fn with_udp(config: &str, test: impl AsyncFn(&mut Broker, Client)) {
    for shards in shard_counts() {
        eprintln!("on {shards} shard(s)");
        with_started(Broker::over(UDP, shards, config), &test);
    }
}

fn patient() -> Options {
    Options::new().connect_timeout(PATIENCE).heartbeat(HOUR)
}

async fn relayed(broker: &Broker) -> (Relay, Client) {
    let relay = Relay::to(&broker.endpoint).await;
    let client = patient().connect(&relay.url).await.unwrap();
    (relay, client)
}

async fn disconnect(events: &mut Events) -> Disconnect {
    loop {
        if let Event::Disconnected { reason, .. } = events.next().await.unwrap() {
            return reason;
        }
    }
}

fn fingerprint(broker: &Broker) -> Fingerprint {
    broker.await_log("--fingerprint").rsplit(' ').next().unwrap().parse().unwrap()
}

/// Every fiftieth is too large for a datagram.
fn numbered(number: usize) -> String {
    format!("{number:0width$}", width = if number % 50 == 49 { 5000 } else { 500 })
}

#[test]
fn nothing_is_lost_on_a_network_that_loses_packets_and_moves_the_client() {
    with_udp("", async |broker, _| {
        let (relay, client) = relayed(broker).await;
        let (id, mut feed) = (client.connection_id(), client.subscribe("feed").await.unwrap());
        relay.lose_one_in(10);
        for round in 0..4 {
            let sent = Vec::from_iter((0..100).map(|number| numbered(100 * round + number)));
            for payload in &sent {
                client.publish("feed", payload).await.unwrap();
            }
            assert!(take(&mut feed, 100).await.iter().map(text).eq(sent));
            relay.move_client();
        }
        assert_eq!((client.connection_id(), feed.missed()), (id, 0));
    });
}

#[test]
fn lossy_messages_come_in_order_and_each_lost_one_is_counted_where_it_was_lost() {
    const COUNT: usize = 600;
    with_udp("", async |broker, witness| {
        let ((up, publisher), (down, subscriber)) = (relayed(broker).await, relayed(broker).await);
        let (mut all, mut some) =
            (witness.subscribe("a").await.unwrap(), subscriber.subscribe("a").lossy().await.unwrap());
        let mut events = publisher.events();
        up.lose_one_in(8);
        down.lose_one_in(8);
        for number in 0..COUNT {
            publisher.publish("a", &numbered(number)).lossy().await.unwrap();
        }
        publisher.flush().await.unwrap();
        up.lose_one_in(0);
        publisher.close().await.unwrap();

        let mut lost = 0;
        while let Some(event) = events.next().await {
            lost += if let Event::Lost { count, .. } = event { count as usize } else { 0 };
        }
        let mut counts = Vec::new();
        for subscription in [&mut all, &mut some] {
            let mut numbers = Vec::new();
            while numbers.last() != Some(&(COUNT - 1)) {
                numbers.push(text(&subscription.next().await.unwrap()).parse::<usize>().unwrap());
            }
            assert!(numbers.is_sorted_by(|a, b| a < b));
            assert_eq!(numbers.iter().filter(|&number| number % 50 == 49).count(), COUNT / 50);
            counts.push(numbers.len());
        }
        assert_eq!((counts[0] + lost, counts[1] + some.missed() as usize), (COUNT, counts[0]));
        assert!(lost > 0 && some.missed() > 0 && all.missed() == 0);
    });
}

#[test]
fn the_loss_of_the_last_messages_is_told_without_further_traffic() {
    with_udp("", async |broker, publisher| {
        let (relay, subscriber) = relayed(broker).await;
        let (mut feed, mut events) = (subscriber.subscribe("a").lossy().await.unwrap(), subscriber.events());
        relay.lose_one_in(2);
        // Each is the last for as long as its fate is unknown.
        while feed.missed() == 0 {
            publisher.publish("a", "x").await.unwrap();
            tokio::select! {
                _ = feed.next() => {}
                () = async { while !matches!(events.next().await, Some(Event::Missed { .. })) {} } => {}
            }
        }
        assert_eq!(feed.missed(), 1);
    });
}

#[test]
fn over_tcp_lossy_is_accepted_and_changes_nothing() {
    let broker = Broker::start(1);
    let subscriber = Tool::start(&broker, "sub a --lossy --count 2").subscribed();
    let large = "x".repeat(100_000);
    Tool::start(&broker, "pub a --lossy").feed(format!("1\n{large}\n")).succeeds();
    assert!(subscriber.succeeds() == ["1", &large]);
}

#[test]
fn a_slow_reader_waits_in_the_outbox_where_latest_replaces() {
    const COUNT: usize = 3000;
    with_udp("", async |broker, publisher| {
        let screen = patient().receive_buffer(4096).connect(&broker.url()).await.unwrap();
        let mut quotes = screen.subscribe("quote").await.unwrap();
        for number in 0..COUNT {
            publisher.publish("quote", &format!("{number:01000}")).latest().await.unwrap();
            if number % 20 == 19 {
                publisher.flush().await.unwrap();
            }
        }
        let mut seen = 1;
        while text(&quotes.next().await.unwrap()).parse() != Ok(COUNT - 1) {
            seen += 1;
        }
        assert!(seen < 200, "{seen} stale values had been buffered");
    });
}

/// The first packet of a real handshake that goes no further.
async fn first_packet() -> Vec<u8> {
    let (trap, mut packet) = (UdpSocket::bind("127.0.0.1:0").await.unwrap(), vec![0; 2048]);
    let tls = Trust::new(&Options::new()).load(true).unwrap();
    let mut pipe = Pipe::open(Instant::now(), trap.local_addr().unwrap(), "localhost", &tls, None).unwrap();
    pipe.flush(Instant::now());
    let len = trap.recv(&mut packet).await.unwrap();
    packet[..len].into()
}

/// Starts a handshake and abandons it. Says whether the broker asked for proof of the address.
async fn meets_retry(broker: &Broker) -> bool {
    let (socket, mut answer) = (UdpSocket::bind("127.0.0.1:0").await.unwrap(), [0; 2048]);
    let packet = first_packet().await;
    // The first may meet a socket that is full.
    loop {
        socket.send_to(&packet, &broker.endpoint).await.unwrap();
        if tokio::time::timeout(Duration::from_secs(1), socket.recv(&mut answer)).await.is_ok() {
            return answer[0] & 0xb0 == 0xb0;
        }
    }
}

#[test]
fn abandoned_handshakes_are_forgotten_so_that_retry_ends() {
    with_started(Broker::over(UDP, 1, "limits.handshake_timeout = \"8s\""), async |broker, _| {
        let mut abandoned = 0;
        while !meets_retry(broker).await {
            abandoned += 1;
        }
        assert!(abandoned >= 64);
        while meets_retry(broker).await {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    });
}

#[test]
fn stray_and_cut_packets_disturb_nobody_and_abandoned_handshakes_bring_retry() {
    with_udp("limits.handshake_timeout = \"1h\"", async |broker, client| {
        let (id, mut feed) = (client.connection_id(), client.subscribe("a").await.unwrap());
        let (mut random, real) = (fastrand::Rng::with_seed(7400), first_packet().await);
        let stray = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        for round in 0..600 {
            let mut packet = real.clone();
            match round % 3 {
                0 => packet = std::iter::repeat_with(|| random.u8(..)).take(round * 2).collect(),
                1 => packet.truncate(round * 2),
                _ => packet[round / 3] ^= random.u8(1..),
            }
            stray.send_to(&packet, &broker.endpoint).await.unwrap();
        }

        while !meets_retry(broker).await {}

        for _ in 0..8 {
            let newcomer = connect(broker).await;
            newcomer.publish("a", "still here").await.unwrap();
            assert_eq!(text(&feed.next().await.unwrap()), "still here");
        }
        assert_eq!(client.connection_id(), id);
    });
}

#[test]
fn a_restarted_broker_resets_its_old_connections_even_on_other_shards() {
    with_udp("", async |broker, _| {
        let (_relay, client) = relayed(broker).await;
        let mut events = client.events();
        broker.reconfigure(2, "");
        broker.restart();
        assert_eq!(disconnect(&mut events).await.to_string(), "the broker no longer knows the connection");
        assert!(matches!(events.next().await, Some(Event::Connected { .. })));
    });
}

#[test]
fn a_stopping_broker_sends_what_is_pending_and_says_why_it_closes() {
    with_udp("limits.drain_timeout = \"1m\"", async |broker, publisher| {
        let (_relay, subscriber) = relayed(broker).await;
        let (mut feed, mut events) = (subscriber.subscribe("a").await.unwrap(), subscriber.events());
        for _ in 0..40 {
            publisher.publish("a", &[0; 100_000]).await.unwrap();
        }
        publisher.flush().await.unwrap();
        broker.signal(Signal::TERM);
        assert_eq!(take(&mut feed, 40).await.len(), 40);
        let reason = disconnect(&mut events).await;
        assert!(matches!(reason, Disconnect::Broker { reason: CloseReason::SHUTDOWN, .. }), "{reason:?}");
        assert!(broker.wait().success());
    });
}

#[test]
fn an_interrupted_command_leaves_its_group_at_once() {
    with_udp("", async |broker, client| {
        let mut stays = client.subscribe("jobs").group("workers").await.unwrap();
        for (signal, status) in [(Signal::INT, 130), (Signal::TERM, 143)] {
            let leaves = Tool::start(broker, "sub jobs --group workers").subscribed();
            kill_process(Pid::from_child(&leaves.process), signal).unwrap();
            assert_eq!(leaves.finish().code, Some(status));
        }
        // The broker may be a moment behind them. One that it took for alive would get its share for good.
        let mut run = 0;
        let deadline = Instant::now() + PATIENCE;
        while run < 20 {
            client.publish("jobs", "x").await.unwrap();
            run = if timeout(Duration::from_millis(500), stays.next()).await.is_ok() { run + 1 } else { 0 };
            assert!(Instant::now() < deadline, "a member that has left still gets messages");
        }
    });
}

#[test]
fn the_limit_on_connections_counts_tcp_and_udp_together() {
    with_udp("limits.connections = 2", async |broker, first| {
        let _second = Client::connect(&broker.address).await.unwrap();
        for url in [broker.url(), broker.address.clone()] {
            assert!(patient().connect(&url).await.unwrap_err().to_string().contains("too many connections"));
        }
        first.close().await.unwrap();
        patient().retry_first_connect(PATIENCE).connect(&broker.url()).await.unwrap();
    });
}

#[test]
fn the_brokers_own_certificate_is_private_lasts_and_can_be_pinned() {
    with_started(Broker::over(UDP, 2, ""), async |broker, client| {
        drop(client);
        broker.signal(Signal::HUP);
        let pin = fingerprint(broker);
        broker.stop();
        for name in ["udp-certificate.pem", "udp-reset.key"] {
            assert_eq!(fs::metadata(broker.data_dir().join(name)).unwrap().permissions().mode() & 0o777, 0o600);
        }
        for command in ["check", "repair"] {
            assert_eq!(Tool::start(broker, command).finish().code, Some(0));
        }

        broker.restart();
        Tool::start(broker, &format!("pub a hi --fingerprint {pin}")).succeeds();
        Tool::start(broker, &format!("pub a hi --fingerprint {}", Fingerprint::of(b"other"))).fails_with("not trusted");
        fs::write(broker.data_dir().join("udp-certificate.pem"), "cut").unwrap();
        assert!(broker.refusal(BAD_DATA).contains("udp-certificate.pem\" is damaged"));
    });
}

#[test]
fn a_reload_brings_the_configured_certificate_and_client_ca() {
    with_started(Broker::over(UDP, 2, ""), async |broker, old| {
        let (ca, id, url) = (Authority::new(), old.connection_id(), broker.url());
        let trusting = || patient().ca_file(&ca.file);
        assert!(matches!(trusting().connect(&url).await, Err(ConnectError::Tls { .. })));

        let (server, client) = (ca.issue(broker.endpoint.split(':').next().unwrap()), ca.issue("billing"));
        broker.reconfigure(2, &format!("{}tls.client_ca = {:?}", server.config(), ca.file));
        broker.signal(Signal::HUP);
        let pin = fingerprint(broker);
        assert!(trusting().connect(&url).await.unwrap_err().to_string().contains("give a client certificate"));
        for options in [trusting(), patient().fingerprint(pin)] {
            let options = options.client_certificate(&client.certificate, &client.key);
            options.clone().connect(&url).await.unwrap();
            options.connect(&format!("corecast+tls://{}", broker.address)).await.unwrap();
        }
        old.flush().await.unwrap();
        assert_eq!(old.connection_id(), id);
    });
}

#[test]
fn a_second_broker_cannot_share_the_port() {
    let (broker, dir) = (Broker::over(UDP, 2, ""), tempfile::tempdir().unwrap());
    let mut second = corecast();
    second.current_dir(&dir).args("serve --shards 2 --listen off --nats off --amqp off --http off".split(' '));
    let outcome = second.env("CORECAST_UDP", &broker.endpoint).output().unwrap();
    let text = String::from_utf8(outcome.stderr).unwrap();
    assert!(!outcome.status.success() && text.contains("is in use") && text.contains("--udp"), "{text}");
}
