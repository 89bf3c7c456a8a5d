//! The native protocol, frame by frame: load, large messages, slow receivers and bad input.

use std::thread;

use corecast::wire::native::{BrokerFrame, ClientFrame, CloseReason, ErrorCode, Refusal};

use crate::harness::{Broker, shard_counts};
use crate::raw::Raw;

#[test]
fn a_subscriber_sees_each_publisher_in_order_and_those_of_one_family_see_the_same_order() {
    const EACH: usize = 20_000;
    for shards in shard_counts() {
        let broker = Broker::start(shards);
        let read = |pattern, count| {
            let mut subscriber = Raw::subscriber(&broker, pattern);
            let next = move |_| {
                let message = subscriber.message();
                let (publisher, n) = str::from_utf8(message.payload()).unwrap().split_once(' ').unwrap();
                (publisher.parse().unwrap(), n.trim().parse().unwrap())
            };
            thread::spawn(move || (0..count).map(next).collect::<Vec<(u8, usize)>>())
        };
        let of_all = [(); 3].map(|()| read("*", 3 * EACH));
        let of_one = [(); 3].map(|()| read("f0", 3 * EACH / 8));
        thread::scope(|scope| {
            for id in 0..3 {
                let mut publisher = Raw::connect(&broker);
                let messages = (0..EACH).map(move |n| (format!("f{}", n % 8), format!("{id} {n:100}")));
                scope.spawn(move || publisher.publish(messages));
            }
        });

        let [of_all, of_one] = [of_all, of_one].map(|readers| readers.map(|reader| reader.join().unwrap()));
        assert!(of_one[0] == of_one[1] && of_one[0] == of_one[2]);
        for publisher in 0..3 {
            let own = |seen: &[(u8, usize)]| Vec::from_iter(seen.iter().filter(|it| it.0 == publisher).map(|it| it.1));
            assert!(of_all.iter().all(|seen| own(seen).into_iter().eq(0..EACH)));
            assert!(own(&of_one[0]).into_iter().eq((0..EACH).step_by(8)));
        }
    }
}

#[test]
fn a_persistent_message_keeps_its_place_in_its_family_among_plain_messages_to_many() {
    const COUNT: usize = 2_000;
    let subject = |n: usize| format!("f{}.{}", n % 8, if n % 24 == 16 { "kept" } else { "plain" });
    for shards in shard_counts() {
        let broker = Broker::with_config(shards, "[[policy]]\nsubjects = 'f0.kept'\npersistent = true");
        let mut subscriber = Raw::subscriber(&broker, "*");
        let mut publisher = Raw::connect(&broker);

        publisher.publish((0..COUNT).map(|n| (subject(n), n.to_string())));

        let seen =
            (0..COUNT).map(|_| str::from_utf8(subscriber.message().payload()).unwrap().parse::<usize>().unwrap());
        assert_eq!(Vec::from_iter(seen.filter(|n| n % 8 == 0)), Vec::from_iter((0..COUNT).step_by(8)));
    }
}

#[test]
fn payloads_from_empty_to_the_limit_arrive_whole() {
    for shards in shard_counts() {
        let broker = Broker::start(shards);
        let mut subscribers = [(); 2].map(|()| Raw::subscriber(&broker, "big"));
        let mut noise = vec![0; 16 << 20];
        fastrand::Rng::with_seed(1).fill(&mut noise);
        let sizes = [0, 1, 16_379, 16_384, 70_000, 3, 16 << 20, 5];
        Raw::connect(&broker).publish(sizes.map(|size| ("big", &noise[..size])));
        for subscriber in &mut subscribers {
            assert!(sizes.iter().all(|&size| subscriber.message().payload() == &noise[..size]));
        }
    }
}

#[test]
fn a_stalled_receiver_holds_nobody_up_and_is_told_what_it_missed() {
    const SENT: u64 = 40_000;
    for shards in shard_counts() {
        let broker = Broker::with_config(shards, "limits.outbox = '1 MiB'");
        let (mut stalled, mut healthy) = (Raw::subscriber(&broker, "feed"), Raw::subscriber(&broker, "feed"));
        let mut publisher = Raw::connect(&broker);
        let payload = |n: u64| n.to_le_bytes().repeat(64);
        for start in (0..SENT).step_by(500) {
            publisher.publish((start..start + 500).map(|n| ("feed", payload(n))));
            assert!((start..start + 500).all(|n| healthy.message().payload() == payload(n)));
        }

        let (mut received, mut missed) = (Vec::new(), 0);
        while received.len() as u64 + missed < SENT {
            match stalled.next().unwrap() {
                BrokerFrame::Missed { id: 1, count, .. } => missed += count,
                BrokerFrame::Message { message, .. } => {
                    received.push(u64::from_le_bytes(*message.last_chunk().unwrap()))
                }
                other => panic!("after {:?}: {other:?}", received.last()),
            }
        }
        stalled.flush();
        assert!(received.len() as u64 + missed == SENT && missed > 0 && received.is_sorted_by(|a, b| a < b));
    }
}

#[test]
fn a_thousand_connections_that_speak_at_once_are_all_heard() {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let raised = rustix::process::Rlimit { current: limit.maximum, ..limit };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, raised).unwrap();
    for shards in shard_counts() {
        let broker = Broker::start(shards);
        let mut subscriber = Raw::subscriber(&broker, "*");
        let mut publishers: Vec<_> = (0..1000).map(|_| Raw::connect(&broker)).collect();
        // While the broker is stopped, more sockets become ready than it has buffers.
        broker.signal(rustix::process::Signal::STOP);
        (0..).zip(&mut publishers).for_each(|(n, one): (u16, _)| one.publish([("s", n.to_be_bytes())]));
        broker.signal(rustix::process::Signal::CONT);
        let mut heard: Vec<_> = (0..1000).map(|_| subscriber.message().payload().to_vec()).collect();
        heard.sort();
        assert!(heard.into_iter().eq((0..1000u16).map(|n| n.to_be_bytes().to_vec())));
    }
}

#[test]
fn a_bad_message_is_refused_by_number_and_the_connection_goes_on() {
    let broker = Broker::with_config(1, "limits.max_payload = 1000");
    let mut client = Raw::subscriber(&broker, "ok");
    client.send(ClientFrame::Publish(b"\0\x04a..b"));
    client.publish([("ok", vec![1; 1001]), ("ok", vec![2; 3 << 20]), ("ok", vec![3; 1000])]);

    let refusals = [(ErrorCode::BAD_ADDRESS, "empty word"), (ErrorCode::TOO_LARGE, "limit of 1000")];
    for (number, (wanted, rule)) in (1..).zip([refusals[0], refusals[1], refusals[1]]) {
        let Some(BrokerFrame::Refused { what, code, text }) = client.next() else { panic!("not refused") };
        assert!(what == Refusal::Publish { number } && code == wanted && text.contains(rule), "{what:?} {text}");
    }
    assert_eq!(client.message().payload(), [3; 1000]);
}

#[test]
fn garbage_closes_its_own_connection_with_the_reason_and_hurts_no_other() {
    for shards in shard_counts() {
        let broker = Broker::start(shards);
        let mut bystander = Raw::subscriber(&broker, "*");
        let mut browser = Raw::open(&broker);
        browser.write(b"GET / HTTP/1.1\r\n\r\n");
        let mut garbled = Raw::connect(&broker);
        garbled.publish([("before", "")]);
        garbled.write(&[0xee; 200_000]);

        for (mut client, rule) in [(browser, "starts with CORECAST"), (garbled, "over the limit")] {
            let Some(BrokerFrame::Closing { reason, text, .. }) = client.next() else { panic!("not closed") };
            assert!(reason == CloseReason::PROTOCOL_ERROR && text.contains(rule), "{text}");
            assert_eq!(client.next(), None);
        }
        assert_eq!(bystander.message().address().to_string(), "before");
        bystander.flush();
    }
}

#[test]
fn a_client_that_says_nothing_is_closed() {
    let broker = Broker::with_config(2, "limits.handshake_timeout = '100ms'");
    let mut silent = Raw::open(&broker);
    assert!(matches!(silent.next(), Some(BrokerFrame::Closing { reason: CloseReason::HANDSHAKE_TIMEOUT, .. })));
    assert_eq!(silent.next(), None);
}
