//! `corecast serve`: starting, stopping, and a machine that falls short.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;

use corecast::wire::native::{BrokerFrame, ClientFrame, CloseReason};
use rustix::process::Signal;
use tempfile::TempDir;

use crate::harness::{BAD_DATA, BAD_SETTINGS, Broker, corecast, shard_counts, without_settings};
use crate::http::Api;
use crate::raw::Raw;
use crate::tool::Tool;

/// The binary, under a shell's `ulimit` options.
pub fn limited(options: &str) -> Command {
    let mut shell = without_settings(Command::new("sh"));
    shell.args(["-c", &format!("ulimit {options} && exec \"$@\""), "sh", env!("CARGO_BIN_EXE_corecast")]);
    shell
}

/// Runs `serve` where it must fail, and gives the one line that it prints.
fn refusal(status: i32, mut command: Command, args: &[&str]) -> String {
    let dir = TempDir::new().unwrap();
    let output = command
        .current_dir(&dir)
        .envs([("CORECAST_LISTEN", "127.0.0.1:0"), ("CORECAST_NATS", "off"), ("CORECAST_AMQP", "off")])
        .env("CORECAST_HTTP", "off")
        .arg("serve")
        .args(args)
        .output()
        .unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(status) && stderr.lines().count() == 1, "{:?}: {stderr}", output.status);
    stderr
}

#[test]
fn sigterm_sends_what_is_pending_and_exits_0() {
    for shards in shard_counts() {
        let mut broker = Broker::start(shards);
        let (mut subscriber, mut publisher) = (Raw::subscriber(&broker, "feed"), Raw::connect(&broker));
        publisher.publish((0..2000u32).map(|n| ("feed", n.to_le_bytes().repeat(2000))));
        publisher.flush();
        broker.signal(Signal::TERM);

        assert!((0..2000u32).all(|n| subscriber.message().payload().starts_with(&n.to_le_bytes())));
        for mut client in [subscriber, publisher] {
            assert!(matches!(client.next(), Some(BrokerFrame::Closing { reason: CloseReason::SHUTDOWN, .. })));
            assert_eq!(client.next(), None);
        }
        assert_eq!(broker.wait().code(), Some(0));
    }
}

#[test]
fn a_stalled_receiver_cannot_keep_the_broker_from_stopping() {
    let mut broker = Broker::with_config(2, "limits.drain_timeout = '100ms'");
    let (_stalled, mut publisher) = (Raw::subscriber(&broker, "feed"), Raw::connect(&broker));
    publisher.publish((0..2000).map(|_| ("feed", [0; 10_000])));
    publisher.flush();
    broker.signal(Signal::TERM);
    assert_eq!(broker.wait().code(), Some(0));
}

#[test]
fn connection_ids_are_never_used_again_even_after_kill_9() {
    let (mut broker, mut ids) = (Broker::start(3), HashSet::new());
    for _ in 0..3 {
        let clients: Vec<_> = (0..7).map(|_| Raw::connect(&broker)).collect();
        assert!(clients.iter().all(|client| ids.insert(client.id)));
        broker.await_log(&format!("id={}", clients[0].id));
        broker.restart();
    }
}

#[test]
fn connections_are_shared_evenly_among_the_shards() {
    let broker = Broker::start(4);
    let (clients, mut per_shard): (Vec<_>, _) = ((0..12).map(|_| Raw::connect(&broker)).collect(), [0; 4]);
    // A shard's serial numbers are a shard count apart.
    clients.iter().for_each(|client| per_shard[client.id.0 as usize % 4] += 1);
    assert_eq!(per_shard, [3; 4]);
}

#[test]
fn a_second_broker_is_refused_the_port_and_the_directory() {
    let broker = Broker::start(1);
    assert!(refusal(1, corecast(), &["--listen", &broker.address]).contains("is in use; stop the program"));
    assert!(refusal(1, corecast(), &["--http", &broker.http]).contains("another address with --http"));
    let data_dir = broker.data_dir();
    assert!(refusal(1, corecast(), &["--data-dir", data_dir.to_str().unwrap()]).contains("another broker is using"));
}

#[test]
fn a_bad_setting_is_named_by_its_file_line_and_key_unless_a_flag_gave_it() {
    let dir = TempDir::new().unwrap();
    let file = dir.path().join("broker.toml");
    let identity = crate::certificates::Authority::new();
    let refused = |text: &str, flags: &[&str]| {
        fs::write(&file, text).unwrap();
        refusal(BAD_SETTINGS, corecast(), &[&["--config", file.to_str().unwrap()], flags].concat())
    };
    for (text, place) in [
        ("\nlog_level = 'loud'".to_owned(), "line 2: log_level: "),
        ("\nshards = 0".into(), "line 2: shards: "),
        ("\ndefinitions = 'missing.json'".into(), "line 2: definitions: "),
        (format!("\ndata_dir = {file:?}"), "line 2: data_dir: "),
        ("[tls]\nkey = 'a'\ncertificate = 'b'".into(), "line 3: tls.certificate: "),
        (format!("[tls]\ncertificate = {:?}\nkey = 'a'", identity.file), "line 3: tls.key: "),
        ("[tls]\nkey = 'a'\ncertificate = 'b'\nclient_ca = 'c'".into(), "line 4: tls.client_ca: "),
    ] {
        let line = refused(&text, &[]);
        assert!(line.contains(&format!("broker.toml\": {place}")), "{line}");
    }
    assert!(refused("websocket = 'localhost:1'", &["--nats", "localhost:1"]).contains("line 1: websocket: two"));
    assert!(!refused("shards = 1", &["--shards", "0"]).contains("broker.toml"));
}

/// A whole `state` file with this text.
fn state(text: &str) -> Vec<u8> {
    let mut half = format!("{:08x}\n{text}", crc32c::crc32c(text.as_bytes())).into_bytes();
    half.resize(4096, 0);
    half.repeat(2)
}

#[test]
fn a_damaged_state_is_refused_untouched() {
    for (state, cause) in [(vec![], "wrong length"), (state("format = 1"), "is damaged")] {
        let dir = TempDir::new().unwrap();
        fs::write(dir.path().join("state"), &state).unwrap();
        assert!(refusal(BAD_DATA, corecast(), &["--data-dir", dir.path().to_str().unwrap()]).contains(cause));
        assert_eq!(fs::read(dir.path().join("state")).unwrap(), state);
    }
}

/// Each file and directory, with its time of change and its bytes. `backdate` first sets the times, so that no change
/// can hide within a tick of the file system's clock.
fn picture(path: &Path, backdate: bool) -> BTreeMap<PathBuf, (SystemTime, Vec<u8>)> {
    let file = fs::File::open(path).unwrap();
    if backdate {
        file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    }
    let own = (path.into(), (file.metadata().unwrap().modified().unwrap(), fs::read(path).unwrap_or_default()));
    let within = fs::read_dir(path).into_iter().flatten().flat_map(|entry| picture(&entry.unwrap().path(), backdate));
    within.chain([own]).collect()
}

#[test]
fn a_newer_data_directory_is_refused_without_a_change_to_any_byte_or_time() {
    let mut broker = Broker::start(2);
    Tool::start(&broker, "pub jobs a --queue --persistent").succeeds();
    broker.kill();
    let dir = broker.data_dir();
    fs::write(dir.join("state"), state("format = 3\nshards = 'of another type'")).unwrap();
    for has_lock_file in [true, false] {
        if !has_lock_file {
            fs::remove_file(dir.join("lock")).unwrap();
        }
        let before = picture(&dir, true);
        assert!(broker.refusal(BAD_DATA).contains("has format 3, and this release knows only up to 2"));
        for command in ["check", "repair"] {
            let outcome = Tool::start(&broker, command).finish();
            assert!(outcome.code == Some(BAD_DATA) && outcome.stderr[0].contains("a later release"), "{outcome:?}");
        }
        assert!(Tool::start(&broker, "doctor").finish().stdout.concat().contains("a later release"));
        assert!(picture(&dir, false) == before, "the directory was changed");
    }
}

#[test]
fn the_first_administrator_comes_from_a_hash_and_never_undoes_a_later_password() {
    let mut broker = Broker::start(1);
    let hash = Tool::start(&broker, "hash-password").feed("\u{feff}first-secret\r\n").succeeds().remove(0);
    let with_hash = || {
        let mut command = corecast();
        command.env("CORECAST_ADMIN_HASH", &hash);
        command
    };
    broker.restart_with(with_hash());
    assert_eq!(Api::of(&broker).get("/api/users").status, 401);
    let admin = Api::of(&broker).as_user("admin", "first-secret");
    admin.call("PUT", "/api/users/admin/password", r#"{"password": "second-secret"}"#).ok();

    broker.restart_with(with_hash());
    assert_eq!(admin.get("/api/users").status, 401);
    assert_eq!(admin.as_user("admin", "second-secret").get("/api/users").status, 200);
    assert!(refusal(BAD_SETTINGS, corecast(), &["--admin-hash", "plain"]).contains("corecast hash-password"));
}

#[test]
fn a_flag_wins_over_a_variable_and_a_variable_over_the_file() {
    let dir = TempDir::new().unwrap();
    let file = dir.path().join("corecast.toml");
    fs::write(&file, "shards = 1001").unwrap();
    let with_variable = || {
        let mut command = corecast();
        command.env("CORECAST_SHARDS", "1002");
        command
    };
    let config = ["--config", file.to_str().unwrap()];
    assert!(refusal(BAD_SETTINGS, corecast(), &config).contains("cannot run 1001 shards"));
    assert!(refusal(BAD_SETTINGS, with_variable(), &config).contains("cannot run 1002 shards"));
    assert!(
        refusal(BAD_SETTINGS, with_variable(), &[config[0], config[1], "--shards", "1003"])
            .contains("cannot run 1003 shards")
    );
}

#[test]
fn low_limits_are_named_with_their_remedy() {
    assert!(refusal(1, limited("-l 64"), &[]).contains("LimitMEMLOCK"));
    assert!(refusal(1, limited("-n 20"), &[]).contains("LimitNOFILE"));
}

#[test]
fn out_of_descriptors_the_broker_says_so_and_goes_on_serving() {
    let broker = Broker::with_command(2, "", limited("-n 64"));
    let mut first = Raw::connect(&broker);
    let clients: Vec<_> = (0..80).map(|_| Raw::open(&broker)).collect();
    assert!(broker.await_log("out of file descriptors").contains("ulimit -n"));
    // The log still has descriptors of its own.
    first.send(ClientFrame::Store { sequence: 1, floor: 1, message: b"\x08\x01a\x08\0\0\0\0\0\0\0" });
    assert_eq!(first.next(), Some(BrokerFrame::Stored { first: 1, count: 1, backlogs: 0, is_unroutable: true }));
    drop(clients);
    assert!(corecast().args(["pub", "a", "b", "--server", &broker.url()]).status().unwrap().success());
}
