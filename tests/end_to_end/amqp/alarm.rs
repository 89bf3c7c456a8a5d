//! A full disk blocks publishers, and nobody else.

use std::io::Write;
use std::thread;
use std::time::Duration;

use corecast::wire::amqp::Words;
use corecast::wire::amqp::methods::*;
use tempfile::NamedTempFile;

use super::peer::*;
use super::socket::{PERSISTENT, Socket, frame_of};
use crate::clients::{eventually, numbered};
use crate::full_disk::{ballast, on_small_disk};
use crate::harness::Broker;
use crate::http::Api;
use crate::nats::Telnet;

const LEN: usize = 10_000;

/// A client that publishes numbered messages to `q`.
struct Publisher {
    socket: Socket,
    sent: usize,
    confirmed: usize,
    is_blocked: bool,
}

impl Publisher {
    /// Publishes until it is blocked. The file takes what space is left.
    fn fill(broker: &Broker, confirms: bool) -> (Self, NamedTempFile) {
        let mut publisher = Self { socket: Socket::connect(broker), sent: 0, confirmed: 0, is_blocked: false };
        if confirms {
            publisher.socket.send(ConfirmSelect { no_wait: true });
        }
        while !publisher.is_blocked {
            assert!(publisher.sent * LEN < 32 << 20, "it is never blocked");
            publisher.publish(20);
            publisher.socket.send(Qos::default());
            while !matches!(publisher.hear(), Method::QosOk(_)) {}
        }
        (publisher, ballast())
    }

    fn publish(&mut self, count: usize) {
        for number in self.sent..self.sent + count {
            self.socket.publish("", "q", PERSISTENT, format!("{number:0LEN$}").as_bytes());
        }
        self.sent += count;
    }

    fn hear(&mut self) -> Method<'_> {
        let method = self.socket.method();
        match method {
            Method::Blocked(_) | Method::Unblocked(_) => {
                assert_eq!(self.is_blocked, matches!(method, Method::Unblocked(_)), "they take turns");
                self.is_blocked ^= true;
            }
            Method::Ack(ack) => self.confirmed = ack.tag as usize,
            Method::QosOk(_) | Method::CloseOk(_) => {}
            other => panic!("a publisher got {other:?}"),
        }
        method
    }

    fn await_unblocked(&mut self) {
        while self.is_blocked {
            self.hear();
        }
    }
}

fn with_queue(test: impl AsyncFn(&mut Broker, Peer)) {
    on_small_disk(|| {
        with_peers("", async |broker, peer| {
            peer.queue("q", "").await;
            test(broker, peer).await
        })
    });
}

#[test]
fn a_blocked_publisher_loses_nothing_with_or_without_confirms_while_a_consumer_makes_room() {
    with_queue(async |broker, peer| {
        for confirms in [true, false] {
            let (mut publisher, _ballast) = Publisher::fill(broker, confirms);
            let total = publisher.sent + 1500;
            // It ignores the news, and sends more than the broker holds for it.
            let publishing = thread::spawn(move || {
                publisher.publish(1500);
                publisher
            });
            peer.prefetch(100, false).await;
            let mut consumer = peer.consume("q", "").await;
            for expected in numbered(total, LEN) {
                let delivery = receive(&mut consumer, 1).await.remove(0);
                assert!(body(&delivery) == expected, "{}", expected.trim_start_matches('0'));
                peer.ack(&delivery).await;
            }
            assert_eq!(peer.cancel(consumer).await.len(), 0);
            let mut publisher = publishing.join().unwrap();
            publisher.await_unblocked();
            while confirms && publisher.confirmed < publisher.sent {
                publisher.hear();
            }
        }
    });
}

#[test]
fn what_was_confirmed_before_the_alarm_survives_kill_9_on_the_full_disk() {
    with_queue(async |broker, _| {
        let (publisher, _ballast) = Publisher::fill(broker, true);
        let kept = Peer::after_restart(broker).await.drain("q").await;
        assert!(kept.len() >= publisher.confirmed && kept == numbered(kept.len(), LEN));
    });
}

#[test]
fn a_worker_can_declare_again_and_reject_on_a_full_disk_and_no_dead_letter_is_lost() {
    with_queue(async |broker, peer| {
        peer.queue("work", TO_DEAD).await;
        peer.queue("dead", "").await;
        peer.publish("", "work", numbered(50, LEN)).await;
        let (mut publisher, _ballast) = Publisher::fill(broker, true);
        let worker = Peer::connect(broker).await;
        worker.queue("work", TO_DEAD).await;
        for delivery in receive(&mut worker.consume("work", "").await, 50).await {
            worker.reject(&delivery).await;
        }
        assert!(worker.purge("q").await > 0);
        publisher.await_unblocked();
        worker.await_count("dead", 50).await;
        assert!(worker.drain("dead").await == numbered(50, LEN));
    });
}

#[test]
fn a_commit_and_a_publish_to_a_subject_wait_out_the_alarm() {
    with_queue(async |broker, peer| {
        peer.queue("other", "").await;
        peer.bind("other", "amq.subjects", "a").await;
        let (_publisher, _ballast) = Publisher::fill(broker, true);
        let [mut committing, mut bridging] = [(); 2].map(|()| Socket::connect(broker));
        assert_eq!(committing.call(TxSelect {}), TxSelectOk {}.into());
        committing.publish("", "other", PERSISTENT, &[b'x'; 10 * LEN]);
        committing.send(TxCommit {});
        bridging.send(ConfirmSelect { no_wait: true });
        bridging.publish("amq.subjects", "a", PERSISTENT, &[b'x'; 10 * LEN]);
        for socket in [&mut committing, &mut bridging] {
            assert!(matches!(socket.method(), Method::Blocked(_)));
        }
        peer.delete("q").await;
        for (mut socket, answer) in [(committing, TxCommitOk {}.into()), (bridging, Ack::default().into())] {
            let is_news = |id| [Method::from(Blocked::default()).id(), Method::from(Unblocked {}).id()].contains(&id);
            let next = std::iter::repeat_with(|| socket.method().id()).find(|&id| !is_news(id));
            assert_eq!(next, Some(Method::id(&answer)));
        }
        peer.await_count("other", 2).await;
    });
}

#[test]
fn a_message_that_has_waited_out_the_alarm_ends_a_subscription_at_its_maximum() {
    with_queue(async |broker, peer| {
        let mut subscriber = Telnet::connect(broker);
        assert_eq!(subscriber.ask("SUB a 1|UNSUB 1 1"), "");
        let first_ballast = ballast();
        let (mut publisher, second_ballast) = Publisher::fill(broker, false);
        // On one shard, it waits behind the persistent messages.
        publisher.socket.publish("amq.subjects", "a", b"\0\0", b"last");
        publisher.socket.send(Qos::default());
        while !matches!(publisher.hear(), Method::QosOk(_)) {}
        drop((first_ballast, second_ballast));
        assert_eq!([subscriber.line(), subscriber.line()], ["MSG a 1 4\r\n", "last\r\n"]);
        drop(subscriber);

        let api = Api::of(broker);
        let has_left = async || !api.get("/api/connections").ok().to_string().contains("\"nats\"");
        eventually("the subscriber has left", has_left).await;
        peer.publish("amq.subjects", "a", ["after"]).await;
        peer.await_count("q", publisher.sent).await;
    });
}

#[test]
fn a_stop_on_a_full_disk_logs_how_many_waiting_messages_are_lost() {
    with_queue(async |broker, _| {
        let (publisher, _ballast) = Publisher::fill(broker, true);
        drop(publisher);
        broker.stop();
        broker.await_log("unconfirmed message(s) of blocked publishers are lost");
    });
}

#[test]
fn purging_or_deleting_the_queue_unblocks_its_publisher() {
    with_queue(async |broker, peer| {
        for purges in [true, false] {
            let (mut publisher, _ballast) = Publisher::fill(broker, true);
            let removed = if purges { peer.purge("q").await } else { peer.delete("q").await };
            assert!(removed >= publisher.confirmed && removed > 0);
            publisher.await_unblocked();
            while publisher.confirmed < publisher.sent {
                publisher.hear();
            }
        }
    });
}

#[test]
fn a_disk_that_something_else_filled_blocks_until_that_is_gone_and_a_blocked_publisher_can_close() {
    with_queue(async |broker, peer| {
        let first_ballast = ballast();
        let (mut publisher, second_ballast) = Publisher::fill(broker, false);
        publisher.socket.write(&frame_of(0, Close { code: 200, text: Words(b""), class: 0, method: 0 }));
        assert_eq!(publisher.hear(), CloseOk {}.into());
        drop((first_ballast, second_ballast));
        peer.await_count("q", publisher.sent).await;
        assert!(peer.drain("q").await == numbered(publisher.sent, LEN));
    });
}

#[test]
fn a_blocked_publisher_that_drops_its_socket_is_gone_while_the_alarm_lasts() {
    with_queue(async |broker, peer| {
        peer.queue_with("held", Default::default(), "").await.unwrap();
        peer.publish("", "held", ["a", "b", "c"]).await;
        // lapin sends nothing on a connection that is told it is blocked, as a recent publisher is.
        let peer = Peer::connect(broker).await;
        let [mut heeding, mut late] = [(); 2].map(|()| Socket::connect(broker));
        let (mut flooding, _ballast) = Publisher::fill(broker, false);
        for socket in [&mut heeding, &mut late, &mut flooding.socket] {
            socket.get("held");
        }
        let block = |socket: &mut Socket| {
            socket.publish("", "q", PERSISTENT, b"one more");
            assert!(matches!(socket.method(), Method::Blocked(_)));
        };
        block(&mut heeding);
        drop(heeding);
        peer.await_count("held", 1).await;

        // The broker holds only so much, and then reads no more from any publisher.
        let (mut stream, more) = (flooding.socket.stream(), flooding.socket.frames_of("", "q", PERSISTENT, &[0; LEN]));
        stream.set_write_timeout(Some(Duration::from_millis(500))).unwrap();
        assert!((0..10_000).any(|_| stream.write_all(&more).is_err()), "the broker reads without end");
        block(&mut late);
        drop(late);
        peer.await_count("held", 2).await;

        // An orderly close would wait behind the unread bytes, where no broker can see it.
        socket2::SockRef::from(stream).set_linger(Some(Duration::ZERO)).unwrap();
        drop(flooding);
        peer.await_count("held", 3).await;
        block(&mut Socket::connect(broker));
    });
}
