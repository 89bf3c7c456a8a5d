//! The broker's log, for the journal and as JSON.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::process::Child;

use corecast::client::Options;
use serde_json::Value;
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::harness::{BAD_SETTINGS, PATIENCE, corecast};

const FORGERY: &str = "é\"\n<0>forged \u{1b}[31m";

/// A broker whose stderr is a socket, as under systemd.
struct Logging {
    process: Child,
    log: BufReader<UnixStream>,
    _dir: TempDir,
}

impl Logging {
    /// Without `is_journal`, the variable is one that a parent has left behind.
    fn start(is_journal: bool, args: &str) -> Self {
        let (dir, (ours, theirs)) = (TempDir::new().unwrap(), UnixStream::pair().unwrap());
        ours.set_read_timeout(Some(PATIENCE)).unwrap();
        let stderr = File::from(OwnedFd::from(theirs));
        let about = stderr.metadata().unwrap();
        let stream = format!("{}:{}", about.dev(), if is_journal { about.ino() } else { 0 });
        let args = format!("serve --listen 127.0.0.1:0 --nats off --amqp off --http off {args}");
        let mut command = corecast();
        command.current_dir(&dir).args(args.split(' ')).env("JOURNAL_STREAM", stream).stderr(stderr);
        Self { process: command.spawn().unwrap(), log: BufReader::new(ours), _dir: dir }
    }

    fn next(&mut self) -> String {
        (&mut self.log).lines().next().expect("the log has ended").unwrap()
    }

    /// Gives the line about a client named [`FORGERY`].
    fn connect(&mut self, ready: &str) -> String {
        let address = ready.split(' ').find_map(|word| word.strip_prefix("native=")).unwrap();
        let runtime = Runtime::new().unwrap();
        let _client = runtime.block_on(Options::new().name(FORGERY).connect(address)).unwrap();
        self.next()
    }
}

impl Drop for Logging {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

#[test]
fn the_journal_gets_priorities_no_times_and_one_line_for_whatever_a_client_says() {
    let mut broker = Logging::start(true, "--shards 1");
    let ready = broker.next();
    assert!(ready.starts_with("<6>ready native="), "{ready}");
    let line = broker.connect(&ready);
    assert!(line.starts_with("<6>connected") && line.contains("forged") && !line.contains('\u{1b}'), "{line}");
    assert!(Logging::start(true, "--shards 0").next().starts_with("<3>cannot run 0 shards"));
}

#[test]
fn lines_that_a_stalled_stderr_has_no_room_for_are_counted_in_the_log() {
    let mut broker = Logging::start(false, "--shards 1");
    let ready = broker.next();
    let address = ready.split(' ').find_map(|word| word.strip_prefix("native=")).unwrap();
    // Each client is two lines.
    Runtime::new().unwrap().block_on(async {
        for _ in 0..5000 {
            Options::new().connect(address).await.unwrap().close().await.unwrap();
        }
    });
    let written = (0..).position(|_| broker.next().contains("lines of this log were dropped")).unwrap();
    assert!((8192..10_000).contains(&written), "{written}");
}

#[test]
fn an_inherited_journal_variable_changes_nothing() {
    assert!(Logging::start(false, "--shards 1").next().contains("Z  INFO ready native="));
}

#[test]
fn json_has_an_object_a_line_with_its_fields_and_a_clients_text_as_it_was() {
    let parse = |line: String| serde_json::from_str::<Value>(&line).unwrap();
    let mut broker = Logging::start(false, "--shards 1 --log-format json");
    let ready = parse(broker.next());
    assert!(ready["level"] == "INFO" && ready["shards"] == 1 && ready["timestamp"].is_string(), "{ready}");
    assert_eq!(parse(broker.connect(ready["message"].as_str().unwrap()))["name"], FORGERY);

    let mut refused = Logging::start(true, "--shards 0 --log-format json");
    let last = parse(refused.next().strip_prefix("<3>").unwrap().into());
    assert!(last["message"].as_str().unwrap().starts_with("cannot run 0 shards"), "{last}");
    assert_eq!(refused.process.wait().unwrap().code(), Some(BAD_SETTINGS));
}
