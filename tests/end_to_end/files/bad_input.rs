//! Names, sources, chunks and disks that are not as they should be.

use std::fs;
use std::os::unix::fs::symlink;

use corecast::client::Client;
use corecast::client::files::chunk::{Chunk, Entry, Header, Piece, Transfer};
use prost::Message;

use super::*;
use crate::clients::with_broker;
use crate::full_disk::on_small_disk;

/// A file of one byte a chunk.
fn chunks(name: &str, content: &[u8]) -> Vec<Chunk> {
    let sha256 = ring::digest::digest(&ring::digest::SHA256, content).as_ref().into();
    let transfer = Transfer { name: name.into(), size: Some(content.len() as u64), sha256, ..Transfer::default() };
    let (header, id) = (Header { version: 1, transfer: Some(transfer), ..Header::default() }, noise(16));
    let chunk = |(number, &byte)| Chunk {
        header: Some(header.clone()),
        transfer_id: id.clone().into(),
        number: number as u64,
        length: 1,
        end: number + 1 == content.len(),
        data: vec![Piece { entry: None, content: vec![byte].into() }],
    };
    content.iter().enumerate().map(chunk).collect()
}

async fn publish(client: &Client, chunks: &[Chunk]) {
    for chunk in chunks {
        let id = u128::from_be_bytes(chunk.transfer_id[..].try_into().unwrap());
        let subject = if chunk.number == 0 { "files".into() } else { format!("files.{id:032x}") };
        client.publish(&subject, &chunk.encode_to_vec()).queue().persistent().await.unwrap();
    }
}

#[test]
fn a_bad_transfer_is_a_clear_error_that_leaves_nothing_and_holds_up_no_other() {
    with_broker(1, "", async |broker, client| {
        let changed = |change: fn(&mut Vec<Chunk>)| {
            let mut chunks = chunks("a", b"abc");
            change(&mut chunks);
            chunks
        };
        let ends = Ends::new();
        let outside = ends.0.path().join("outside");
        let cases = [
            (chunks("../outside", b"a"), "could leave the target folder"),
            (chunks(outside.to_str().unwrap(), b"a"), "could leave the target folder"),
            (changed(|it| _ = it.remove(1)), "chunk 1 is missing"),
            (changed(|it| it[1].data[0].content = "x".into()), "hash is wrong"),
            (changed(|it| it[1].length = 2), "chunk 1 does not have the length"),
            (
                changed(|it| {
                    it[0].header.as_mut().unwrap().transfer.as_mut().unwrap().is_folder = true;
                    it[0].data[0].entry = Some(Entry { path: "fine".into(), ..Entry::default() });
                    it[1].data[0].entry = Some(Entry { path: "../../outside".into(), ..Entry::default() });
                }),
                "could leave the target folder",
            ),
        ];
        for (chunks, cause) in &cases {
            publish(&client, chunks).await;
            ends.receive(broker, "--count 1").fails_with(cause);
            assert_eq!(Vec::from_iter(tree(ends.0.path()).into_keys()), [Path::new("to")]);
        }

        publish(&client, &cases[0].0).await;
        let good = chunks("good", b"abcd");
        publish(&client, &[0, 2, 2, 1, 1, 3].map(|number| good[number].clone())).await;
        let outcome = ends.receive(broker, "--count 2").finish();
        assert_eq!(outcome.stderr[1], "corecast: 1 of 2 transfers have failed; have them sent again");
        ends.write("good", b"abcd");
        ends.assert_equal();
    });
}

#[test]
fn a_queue_message_that_is_no_offer_stays_in_the_broker() {
    let (broker, ends) = (Broker::start(1), Ends::new());
    Tool::start(&broker, "pub files job --queue").succeeds();
    ends.receive(&broker, "").fails_with("does not start a transfer");
    assert_eq!(Tool::start(&broker, "sub files --exact --count 1").subscribed().succeeds(), ["job"]);
}

#[test]
fn an_existing_name_is_overwritten_only_if_asked_and_its_transfer_waits() {
    with_ends("", |broker, ends| {
        ends.write("a", &noise(3 * CHUNK));
        ends.write("folder/new", b"new");
        ends.write("folder/both", b"new");
        fs::create_dir_all(ends.inbox().join("folder")).unwrap();
        for old in ["a", "folder/both", "folder/old"] {
            fs::write(ends.inbox().join(old), "old").unwrap();
        }
        for name in ["a", "folder"] {
            let before = tree(&ends.inbox());
            ends.send(broker, name).succeeds();
            ends.receive(broker, "--count 1").fails_with("--overwrite");
            assert!(tree(&ends.inbox()) == before);
            ends.receive(broker, "--count 1 --overwrite").succeeds();
        }
        ends.write("folder/old", b"old");
        ends.assert_equal();
    });
}

#[test]
fn a_name_that_is_taken_meanwhile_keeps_its_file_and_the_transfer_waits_beside_it() {
    let (broker, ends, content) = (Broker::start(1), Ends::new(), noise(2 * CHUNK));
    let (receiver, sender) = (ends.receive(&broker, ""), Tool::start(&broker, "send-file files -").feed(&content));
    await_that("it has begun", || ends.staged() > 0);
    fs::write(ends.inbox().join("stdin"), "mine").unwrap();
    sender.succeeds();
    receiver.fails_with("exists");
    assert_eq!(fs::read(ends.inbox().join("stdin")).unwrap(), b"mine");

    fs::remove_file(ends.inbox().join("stdin")).unwrap();
    Tool::start(&broker, &format!("recv-file files {} --count 1", ends.inbox().display())).finish();
    ends.write("stdin", &content);
    ends.assert_equal();
}

#[test]
fn overwriting_follows_no_link_out_of_the_folder() {
    let (broker, ends) = (Broker::start(1), Ends::new());
    let outside = ends.0.path().join("outside");
    [&outside, &ends.inbox()].into_iter().for_each(|dir| fs::create_dir(dir).unwrap());
    symlink(&outside, ends.inbox().join("folder")).unwrap();
    ends.write("folder/a", b"a");
    ends.send(&broker, "folder").succeeds();
    ends.receive(&broker, "--count 1 --overwrite").fails_with("is in the way");
    assert!(tree(&outside).is_empty());
}

#[test]
fn a_source_that_changes_during_a_run_or_between_two_cancels_its_transfer() {
    for is_killed in [false, true] {
        let (broker, ends) = (Broker::with_config(1, SMALL_BACKLOG), Ends::new());
        let path = ends.write("a", &noise(60 * CHUNK));
        let sender = ends.send(&broker, "a");
        assert!(sender.next_note().starts_with("waiting"));
        let sender = Some(sender).filter(|_| !is_killed);
        // Only the change time gives it away.
        let modified = path.metadata().unwrap().modified().unwrap();
        let mut file = fs::File::options().write(true).open(&path).unwrap();
        std::io::Write::write_all(&mut file, b"other").and_then(|()| file.set_modified(modified)).unwrap();

        let receiver = ends.receive(&broker, "--count 1");
        await_that("there is room", || ends.staged() >= 5 * CHUNK);
        sender.unwrap_or_else(|| ends.send(&broker, "a")).fails_with("has changed since its transfer began");
        assert_eq!(receiver.next_note(), "dropped \"a\": its sender has cancelled it: \"the source has changed\"");
        assert!(tree(&ends.inbox()).is_empty());
        assert_eq!(ends.send(&broker, "a").finish().code, Some(0));
        receiver.succeeds();
        ends.assert_equal();
    }
}

#[test]
fn what_cannot_be_sent_is_refused_before_anything_is() {
    let (broker, ends) = (Broker::start(1), Ends::new());
    ends.write("folder/a", &noise(3 * CHUNK));
    symlink("..", ends.source("folder/loop")).unwrap();
    ends.send(&broker, "folder").fails_with("is a link to a folder");
    ends.send(&broker, "absent").fails_with("No such file");
    ends.send(&broker, "folder/a --name ../a").fails_with("could leave the target folder");
    Tool::start(&broker, "send-file files.* -").fails_with("holds '*'");
    Tool::start(&broker, &format!("recv-file files {}", ends.source("folder/a").display()))
        .fails_with("is not a folder");
    fs::create_dir_all(ends.source("home")).unwrap();
    ends.send(&broker, &format!("home --state-dir {}", ends.source("home/state").display())).fails_with("outside it");
    assert_eq!(waiting(&broker), 0);

    fs::remove_file(ends.source("folder/loop")).and_then(|()| fs::remove_dir_all(ends.source("home"))).unwrap();
    ends.send(&broker, "folder").succeeds();
    Tool::start(&broker, "recv-file files -").fails_with("is a folder");
    ends.receive(&broker, "--count 1").succeeds();
    ends.assert_equal();
}

#[test]
fn a_receiver_whose_disk_is_full_says_so_and_goes_on_once_there_is_room() {
    on_small_disk(|| {
        // Only the receiver's folder is on the small disk.
        let (ends, elsewhere) = (Ends::new(), Path::new(env!("CARGO_TARGET_TMPDIR")));
        tempfile::env::override_temp_dir(elsewhere).unwrap();
        let (broker, content) = (Broker::start(1), noise(8_000_000));
        Tool::start(&broker, "send-file files - --name a").feed(&content).succeeds();
        let ballast = ends.write("ballast", &vec![1; 10_000_000]);
        ends.receive(&broker, "--count 1").fails_with("No space left on device");
        assert!(!ends.inbox().join("a").exists());

        fs::remove_file(ballast).unwrap();
        Tool::start(&broker, &format!("recv-file files {} --count 1", ends.inbox().display())).finish();
        assert!(tree(&ends.inbox()) == [("a".into(), Some(content))].into());
    });
}
