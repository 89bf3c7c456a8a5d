//! TLS with large messages, slow readers, and handshakes that go nowhere.

use std::io::{Read, Write};

use corecast::wire::native::{BrokerFrame, ClientFrame, CloseReason, FilterKind, Subscribe};
use rustix::process::Signal;

use crate::clients::*;
use crate::congestion::SMALL_OUTBOX;
use crate::raw::Raw;
use crate::tls::{NEVER_PLAIN, Secured, TlsStream, open, with_secured};

/// A subscriber that reads only when the test says so.
fn stalled(it: &Secured, pattern: &str) -> Raw<TlsStream> {
    let mut raw = Raw::open(&it.broker).with_fixed_buffer().over(|stream| it.wrap(stream)).greet();
    raw.send(ClientFrame::Subscribe(Subscribe::new(1, FilterKind::Pattern, pattern.as_bytes())));
    assert_eq!(raw.next(), Some(BrokerFrame::Subscribed { id: 1 }));
    raw
}

#[test]
fn messages_of_every_size_arrive_whole_and_in_order() {
    let mut bytes = vec![0; 16 << 20];
    fastrand::fill(&mut bytes);
    let sizes = [0, 1, 16_383, 16_384, 16_385, 600_000, 5, bytes.len(), 70_000, 3];
    with_secured(NEVER_PLAIN, async |it| {
        let (publisher, subscriber) = (it.connect().await, it.connect().await);
        let mut subscription = subscriber.subscribe("a").await.unwrap();
        for size in sizes {
            publisher.publish("a", &bytes[..size]).await.unwrap();
        }
        for size in sizes {
            assert!(subscription.next().await.unwrap().payload() == &bytes[..size], "{size} bytes");
        }
    });
}

#[test]
fn a_slow_reader_is_shed_for_and_told_and_holds_up_nobody() {
    with_secured(SMALL_OUTBOX, async |it| {
        let (client, mut slow) = (it.connect().await, stalled(it, "a"));
        let mut healthy = client.subscribe("a").await.unwrap();
        for batch in numbered(3000, 1000).chunks(100) {
            for payload in batch {
                client.publish("a", payload).await.unwrap();
            }
            assert!(take(&mut healthy, 100).await.iter().map(text).eq(batch.iter().cloned()));
        }
        client.flush().await.unwrap();
        let (messages, missed) = slow.catch_up();
        assert!(missed > 2000 && messages.len() + missed == 3000, "{} and {missed}", messages.len());
        assert!(messages.is_sorted());
    });
}

#[test]
fn an_urgent_message_overtakes_what_waits_for_a_slow_reader() {
    with_secured("", async |it| {
        let (client, mut slow) = (it.connect().await, stalled(it, "a"));
        for payload in numbered(5000, 1000) {
            client.publish("a.bulk", &payload).await.unwrap();
        }
        client.publish("a.urgent", "now").priority(9).await.unwrap();
        client.flush().await.unwrap();
        let (messages, missed) = slow.catch_up();
        assert_eq!((messages.len(), missed), (5001, 0));
        let place = messages.iter().position(|(subject, _)| subject == "a.urgent").unwrap();
        assert!(place < 1000, "it came behind {place}");
    });
}

#[test]
fn a_stopping_broker_sends_what_is_pending_and_then_close_notify() {
    with_secured("limits.drain_timeout = \"60s\"", async |it| {
        let (client, mut slow) = (it.connect().await, stalled(it, "a"));
        client.publish("a", &vec![7; 3 << 20]).await.unwrap();
        client.close().await.unwrap();
        it.broker.signal(Signal::TERM);
        assert_eq!(slow.message().payload().len(), 3 << 20);
        assert!(matches!(slow.next(), Some(BrokerFrame::Closing { reason: CloseReason::SHUTDOWN, .. })));
        // Without close_notify, rustls makes the end an error.
        assert_eq!(slow.next(), None);
        assert!(it.broker.wait().success());
    });
}

#[test]
fn a_reader_that_vanishes_in_the_middle_of_a_message_is_let_go() {
    with_secured("", async |it| {
        let (client, slow) = (it.connect().await, stalled(it, "a"));
        client.publish("a", &vec![7; 3 << 20]).await.unwrap();
        client.close().await.unwrap();
        let id = slow.id;
        drop(slow);
        it.broker.await_log(&format!("id={id} reason="));
        it.broker.stop();
    });
}

#[test]
fn a_garbled_handshake_is_closed_at_once_and_a_stalled_one_in_time() {
    with_secured("limits.handshake_timeout = \"2s\"", async |it| {
        let (mut garbled, mut stalled) = (open(&it.broker.address), open(&it.broker.amqp));
        stalled.write_all(b"\x16\x03\x01\x02\x00\x01").unwrap();
        garbled.write_all(b"\x16\x03\x01\x00\x08\x01\x00\x00\x04junk").unwrap();
        let (mut alert, mut nothing) = (Vec::new(), Vec::new());
        garbled.read_to_end(&mut alert).unwrap();
        assert_eq!((alert.len(), alert[0]), (7, 0x15));
        it.broker.await_log("TLS failed");
        it.connect().await.flush().await.unwrap();
        stalled.read_to_end(&mut nothing).unwrap();
        assert_eq!(nothing, b"");
        it.broker.await_log("no handshake within");
    });
}

#[tokio::test]
async fn half_received_handshakes_count_against_the_memory_budget() {
    let it =
        Secured::start(1, "limits.memory = \"1 MiB\"\nlimits.max_payload = 1024\nlimits.handshake_timeout = \"1h\"");
    let mut hello = [&[1, 0, 0xff, 0xf0][..], &[0; 63_996]].concat();
    hello = hello.chunks(16_000).flat_map(|part| [&[0x16, 3, 1, 0x3e, 0x80], part].concat()).collect();
    let mut stalled = Vec::from_iter((0..200).map(|_| Raw::open(&it.broker)));
    stalled.iter_mut().for_each(|raw| raw.try_write(&hello));
    (0..100).for_each(|_| _ = it.broker.await_log("limits.memory"));
    it.connect().await.flush().await.unwrap();
}
