//! Transfers that nothing disturbs.

use std::fs::{self, File, Permissions};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use tokio::io::AsyncWriteExt;

use super::*;
use crate::carriers::with_carriers;
use crate::clients::{connect, with_brokers};
use crate::harness::corecast;

#[test]
fn files_wait_through_a_restart_for_a_receiver_and_leave_nothing_behind() {
    with_ends("", |broker, ends| {
        let sizes = [0, 1, CHUNK - 1, CHUNK, CHUNK + 1, 50 * CHUNK];
        for size in sizes {
            ends.write(&size.to_string(), &noise(size));
            assert!(ends.send(broker, &size.to_string()).succeeds().is_empty());
        }
        broker.restart();
        let mut printed = ends.receive(broker, "--count 6").succeeds();
        printed.sort_by_key(|path| path.rsplit('/').next().unwrap().parse::<usize>().unwrap());
        assert_eq!(printed, sizes.map(|size| ends.inbox().join(size.to_string()).display().to_string()));
        ends.assert_equal();
        assert_eq!((waiting(broker), tree(&broker.state_dir()).len()), (0, 0));
    });
}

#[test]
fn ten_thousand_small_files_share_chunks_and_keep_their_names_and_modes() {
    let (broker, ends) = (Broker::start(shard_counts()[1]), Ends::in_memory());
    for number in 0..10_000 {
        ends.write(&format!("資料/第 {} 組/報告 {number}.txt", number % 7), &noise(number % 200));
    }
    fs::create_dir(ends.source("資料/empty")).unwrap();
    fs::set_permissions(ends.write("資料/run", &noise(3 * CHUNK)), Permissions::from_mode(0o700)).unwrap();
    ends.send(&broker, "資料/").succeeds();
    assert!(waiting(&broker) < 20);

    ends.receive(&broker, "--count 1").succeeds();
    ends.assert_equal();
    assert_eq!(ends.inbox().join("資料/run").metadata().unwrap().permissions().mode() & 0o777, 0o700);
}

#[test]
fn stdin_arrives_on_stdout_or_under_a_name() {
    with_ends("", |broker, ends| {
        let lines = crate::clients::numbered(50_000, 9);
        for _ in 0..2 {
            Tool::start(broker, "send-file files - --name list --chunk-size 100KB").feed(lines.join("\n")).succeeds();
        }
        assert_eq!(Tool::start(broker, "recv-file files -").succeeds(), lines);
        ends.write("list", lines.join("\n").as_bytes());
        ends.receive(broker, "--count 1").succeeds();
        ends.assert_equal();
    });
}

#[test]
fn a_file_larger_than_the_backlog_streams_through_once_a_receiver_comes() {
    with_ends(SMALL_BACKLOG, |broker, ends| {
        ends.write("large", &noise(100 * CHUNK));
        let sender = ends.send(broker, "large");
        assert!(sender.next_note().starts_with("waiting for a receiver to make room: files."));
        ends.receive(broker, "--count 1").succeeds();
        sender.succeeds();
        ends.assert_equal();
    });
}

#[test]
fn with_several_senders_and_receivers_each_transfer_goes_whole_to_one() {
    with_ends("", |broker, ends| {
        let others = [Ends::new(), Ends::new(), Ends::new()];
        let receivers = others.each_ref().map(|it| it.receive(broker, "--count 2"));
        let names = ["a", "b", "c", "d", "e", "f"];
        names.iter().for_each(|name| _ = ends.write(name, &noise(20 * CHUNK)));
        names.map(|name| ends.send(broker, name)).into_iter().for_each(|sender| _ = sender.succeeds());
        assert_eq!(receivers.map(|receiver| receiver.succeeds().len()), [2; 3]);
        let received = BTreeMap::from_iter(others.iter().flat_map(|it| tree(&it.inbox())));
        assert!(received == tree(&ends.source("")), "{:?}", received.keys());
    });
}

#[test]
fn a_slow_stream_holds_up_no_other_transfer() {
    with_brokers("", async |broker, client| {
        let (ends, (mut slow, reader)) = (Ends::new(), tokio::io::duplex(1 << 20));
        let mut receiver = connect(broker).await.receive_files("files", ends.inbox()).await.unwrap();
        let (first, second) = (noise(2 * CHUNK), noise(10));
        slow.write_all(&first).await.unwrap();
        let overtake = async {
            crate::clients::eventually("the stream has begun", async || ends.staged() == first.len()).await;
            let sent = client.send_file("files", ends.write("季報 2026.pdf", &noise(5 * CHUNK))).await.unwrap();
            assert_eq!(receiver.next().await.unwrap().unwrap(), sent);
            slow.write_all(&second).await.unwrap();
            drop(slow);
        };
        let (sent, ()) = tokio::join!(client.send_stream("files", "slow", reader).into_future(), overtake);
        assert_eq!(receiver.next().await.unwrap().unwrap(), sent.unwrap());
        ends.write("slow", &[first, second].concat());
        ends.assert_equal();
    });
}

#[test]
fn a_reader_reaches_a_writer_over_every_carrier_in_chunks_that_the_broker_takes() {
    with_carriers("limits.max_payload = \"32 KiB\"", async |_, client| {
        let (content, mut written) = (noise(2_000_000), Vec::new());
        let receive = client.receive_stream("files", &mut written).into_future();
        let (sent, received) = tokio::join!(client.send_stream("files", "a", &content[..]).into_future(), receive);
        let (sent, hash) = (sent.unwrap(), ring::digest::digest(&ring::digest::SHA256, &content));
        assert_eq!((sent.size, &sent.sha256[..], &sent), (2_000_000, hash.as_ref(), &received.unwrap()));
        assert!(written == content);
    });
}

#[test]
fn a_terminal_shows_the_rate_and_the_time_left() {
    let (broker, ends) = (Broker::with_config(1, SMALL_BACKLOG), Ends::new());
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let mut screen = File::from(openpt(flags).unwrap());
    unlockpt(&screen).unwrap();
    let mut sender = corecast();
    sender.args(["send-file", "files", "--server", &broker.url()]).arg(ends.write("a\u{1b}b", &noise(2_000_000)));
    sender.env("TERM", "xterm").env("CORECAST_STATE_DIR", broker.state_dir());
    let mut sender = sender.stderr(ioctl_tiocgptpeer(&screen, flags).unwrap()).spawn().unwrap();

    let mut shown = Vec::new();
    while !String::from_utf8_lossy(&shown).contains(" left") {
        shown.extend(std::io::BufReader::with_capacity(1, &mut screen).bytes().next().map(Result::unwrap));
    }
    let shown = String::from_utf8_lossy(&shown);
    assert!(shown.contains(r"a\u{1b}b") && shown.contains("of 2.00 MB") && shown.contains("B/s"), "{shown}");
    assert!(ends.receive(&broker, "--count 1").succeeds()[0].ends_with(r"a\u{1b}b"));
    assert!(sender.wait().unwrap().success());
}

#[test]
fn versions_of_a_file_arrive_in_their_order_in_chunks_that_a_policy_allows() {
    let (broker, ends) = (Broker::with_config(1, "[[policy]]\nsubjects = 'small'\nmax_bytes = 50000"), Ends::new());
    for content in [noise(50 * CHUNK), noise(1)] {
        ends.write("a", &content);
        ends.send(&broker, "a").succeeds();
    }
    ends.receive(&broker, "--count 2 --overwrite").succeeds();
    ends.assert_equal();

    let receiver = Tool::start(&broker, &format!("recv-file small {} --count 1", ends.inbox().display())).subscribed();
    let sender = Tool::start(&broker, &format!("send-file small {}", ends.write("b", &noise(3 * CHUNK)).display()));
    assert_eq!((sender.finish().code, receiver.succeeds().len()), (Some(0), 1));
    ends.assert_equal();
    Tool::start(&broker, "send-file small -").feed(noise(60_000)).fails_with("use a smaller --chunk-size");
}
