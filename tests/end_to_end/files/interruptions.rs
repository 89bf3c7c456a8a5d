//! Killed senders, receivers and brokers. `CORECAST_FILE_ROUNDS=100` runs that many rounds with 100 MB.

use std::fs;

use super::*;

/// Sends until the backlog is full, and is then killed.
fn send_a_part(ends: &Ends, broker: &Broker, args: &str) {
    assert!(ends.send(broker, args).next_note().starts_with("waiting"));
}

#[test]
fn a_killed_sender_goes_on_from_where_it_was_also_after_a_restart_of_the_broker() {
    with_ends(SMALL_BACKLOG, |broker, ends| {
        ends.write("a", &noise(40 * CHUNK));
        send_a_part(ends, broker, "a");
        broker.restart();
        let sender = ends.send(broker, "a");
        assert_eq!(sender.next_note(), "resuming \"a\" at 655.4 kB");
        ends.receive(broker, "--count 1").succeeds();
        assert_eq!((sender.finish().code, waiting(broker)), (Some(0), 0));
        ends.assert_equal();
    });
}

#[test]
fn a_sender_starts_anew_with_a_broker_that_has_other_data() {
    let (mut broker, ends) = (Broker::with_config(1, SMALL_BACKLOG), Ends::new());
    ends.write("a", &noise(10 * CHUNK));
    send_a_part(&ends, &broker, "a");
    broker.kill();
    fs::remove_dir_all(broker.data_dir()).unwrap();
    broker.reconfigure(1, "");
    broker.restart();
    ends.send(&broker, "a").succeeds();
    ends.receive(&broker, "--count 1").succeeds();
    ends.assert_equal();
}

#[test]
fn a_killed_receiver_goes_on_from_where_it_was_and_no_other_gets_its_transfer() {
    with_ends("", |broker, ends| {
        let (content, receiver) = (noise(40 * CHUNK), ends.receive(broker, ""));
        let sender = Tool::start(broker, "send-file files - --name a").feed(&content[..20 * CHUNK]);
        let is_acknowledged = || Api::of(broker).get("/api/backlogs").ok()["total"] == 0;
        await_that("half is safe", || ends.staged() == 20 * CHUNK && is_acknowledged());
        drop(receiver);
        assert!(!ends.inbox().join("a").exists());

        let other = Ends::new();
        let _idle = other.receive(broker, "");
        sender.feed(&content[20 * CHUNK..]).succeeds();
        let receiver = Tool::start(broker, &format!("recv-file files {} --count 1", ends.inbox().display())).finish();
        assert!(receiver.stderr.contains(&"resuming \"a\" at 2.6 MB".into()), "{receiver:?}");
        ends.write("a", &content);
        ends.assert_equal();
        assert_eq!((receiver.code, tree(&other.inbox()).len()), (Some(0), 0));
    });
}

#[test]
fn an_abandoned_transfer_expires_in_the_broker_and_at_its_receiver() {
    let (broker, ends) = (Broker::with_config(1, SMALL_BACKLOG), Ends::new());
    ends.write("a", &noise(10 * CHUNK));
    let sender = ends.send(&broker, "a --ttl 1s");
    sender.fails_with("no receiver has made room in time");
    await_that("the chunks have expired", || waiting(&broker) == 0);

    let receiver = ends.receive(&broker, "--count 1");
    let sender = Tool::start(&broker, "send-file files - --ttl 2s").feed(noise(2 * CHUNK));
    await_that("it has begun", || ends.staged() > 0);
    drop(sender);
    assert_eq!(receiver.next_note(), "dropped \"stdin\": its sender has abandoned it, and it has expired");
    assert_eq!(ends.send(&broker, "a").finish().code, Some(0));
    receiver.succeeds();
    ends.assert_equal();
}

#[test]
fn a_stalled_transfer_does_not_use_up_a_receivers_count() {
    let (broker, ends) = (Broker::start(1), Ends::new());
    let sender = Tool::start(&broker, "send-file files -").feed(noise(2 * CHUNK));
    await_that("it has begun", || waiting(&broker) == 2);
    drop(sender);
    ends.write("a", b"whole");
    ends.send(&broker, "a").succeeds();
    let outcome = ends.receive(&broker, "--count 1").finish();
    assert!(outcome.stdout[0].ends_with("/a") && outcome.stderr[0].starts_with("1 more transfer(s) are unfinished"));
}

/// Kills one of the three at random moments, and starts it again. Gives how often one was still at work.
fn send_through_kills(broker: &mut Broker, ends: &Ends, name: &str, moments: &[Duration]) -> usize {
    let subject = format!("files.{}", fastrand::u64(..));
    let send = |broker: &Broker| Tool::start(broker, &format!("send-file {subject} {}", ends.source(name).display()));
    let receive =
        |broker: &Broker| Tool::start(broker, &format!("recv-file {subject} {} --count 1", ends.inbox().display()));
    let (mut sender, mut receiver, mut kills) = (send(broker), Some(receive(broker)), 0);
    for &moment in moments {
        std::thread::sleep(moment);
        let is_running = |tool: &mut Tool| tool.process.try_wait().unwrap().is_none();
        match fastrand::u8(..3) {
            0 if is_running(&mut sender) => {
                drop(sender);
                sender = send(broker);
            }
            1 if receiver.as_mut().is_some_and(is_running) => {
                drop(receiver);
                let has_finished = ends.inbox().join(name).exists() && ends.inbox().read_dir().unwrap().count() == 1;
                receiver = (!has_finished).then(|| receive(broker));
            }
            _ if receiver.as_mut().is_some_and(is_running) => broker.restart(),
            _ => break,
        }
        kills += 1;
    }
    for outcome in [Some(sender), receiver].into_iter().flatten().map(Tool::finish) {
        assert_eq!(outcome.code, Some(0), "{outcome:?}");
    }
    ends.assert_equal();
    fs::remove_dir_all(ends.inbox()).unwrap();
    kills
}

#[test]
fn a_transfer_arrives_whole_whoever_is_killed_and_whenever() {
    let rounds = std::env::var("CORECAST_FILE_ROUNDS").ok().map(|rounds| rounds.parse().unwrap());
    let (size, files) = if rounds.is_some() { (100_000_000, 10_000) } else { (10_000_000, 1000) };
    let [file, folder, empty] = [Ends::new(), Ends::in_memory(), Ends::new()];
    file.write("a", &noise(size));
    (0..files).for_each(|number| _ = folder.write(&format!("a/第 {} 組/{number}", number % 9), &noise(number % 5000)));
    empty.write("a", b"");

    let mut brokers = shard_counts().map(Broker::start);
    for (ends, rounds) in
        [(&file, rounds.unwrap_or(4)), (&folder, rounds.unwrap_or(10) / 5), (&empty, rounds.unwrap_or(4))]
    {
        let start = Instant::now();
        send_through_kills(&mut brokers[0], ends, "a", &[]);
        let (usual, mut kills) = (start.elapsed(), 0);
        for round in 0..rounds {
            let moments = [(); 3].map(|()| usual.mul_f64(fastrand::f64() / 2.0));
            kills += send_through_kills(&mut brokers[round % 2], ends, "a", &moments);
        }
        eprintln!("{rounds} rounds of {usual:?}, with {kills} kills");
    }
}

#[test]
fn a_stream_that_has_stalled_goes_on_when_its_sender_does() {
    let (broker, ends, content) = (Broker::start(1), Ends::new(), noise(4 * CHUNK));
    let receiver = ends.receive(&broker, "--count 1");
    let sender = Tool::start(&broker, "send-file files -").feed(&content[..2 * CHUNK]);
    let subscriptions = || Api::of(&broker).get("/api/subscriptions").ok()["total"].clone();
    await_that("it has begun", || ends.staged() == 2 * CHUNK && subscriptions() == 1);
    await_that("the receiver looks for other offers", || subscriptions() == 2);
    sender.feed(&content[2 * CHUNK..]).succeeds();
    receiver.succeeds();
    ends.write("stdin", &content);
    ends.assert_equal();
}

#[test]
fn unfinished_files_that_were_changed_never_get_their_name_and_a_restart_sends_them_anew() {
    let spoilers: [fn(&Path) -> std::io::Result<()>; 3] = [
        |part| fs::remove_file(part.join("1")),
        |part| fs::write(part.join("0"), noise(CHUNK)),
        |part| fs::remove_dir_all(part),
    ];
    for spoil in spoilers {
        let (broker, ends) = (Broker::with_config(1, SMALL_BACKLOG), Ends::new());
        (0..9).for_each(|name| _ = ends.write(&format!("a/{name}"), &noise(CHUNK)));
        send_a_part(&ends, &broker, "a");
        let receiver = ends.receive(&broker, "");
        await_that("it is safe", || Api::of(&broker).get("/api/backlogs").ok()["total"] == 0);
        drop(receiver);
        spoil(&ends.inbox().read_dir().unwrap().map(|it| it.unwrap().path()).find(|it| it.is_dir()).unwrap()).unwrap();

        let outcome = Tool::start(&broker, &format!("recv-file files {}", ends.inbox().display()));
        assert!(
            std::iter::repeat_with(|| outcome.next_note())
                .take(3)
                .any(|it| it.contains("have been changed or removed"))
        );
        assert_eq!(ends.send(&broker, "a --restart").finish().code, Some(0));
        outcome.next_line();
        ends.assert_equal();
    }
}
