//! `corecast pub`, `sub` and `request` against a real broker.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStdin, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;

use rustix::process::Signal;

use crate::harness::{Broker, PATIENCE, corecast, shard_counts};

/// A running command. Dropping it kills it.
struct Tool {
    process: Child,
    stdin: Option<ChildStdin>,
    stdout: Receiver<String>,
    stderr: Receiver<String>,
}

/// How a command ended, and the lines that had not been read by then.
#[derive(Debug)]
struct Outcome {
    code: Option<i32>,
    stdout: Vec<String>,
    stderr: Vec<String>,
}

impl Tool {
    fn start(broker: &Broker, args: &str) -> Self {
        Self::with_reader(broker, args, usize::MAX)
    }

    /// Closes stdout after that many lines, as `head` does.
    fn with_reader(broker: &Broker, args: &str, lines: usize) -> Self {
        let mut command = corecast();
        command.args(args.split(' ')).env("CORECAST_URL", broker.url());
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let stdout = read_lines(process.stdout.take().unwrap(), lines);
        let stderr = read_lines(process.stderr.take().unwrap(), usize::MAX);
        Self { stdin: process.stdin.take(), stdout, stderr, process }
    }

    fn subscribed(self) -> Self {
        assert_eq!(self.next_note(), "subscribed");
        self
    }

    fn feed(mut self, input: impl AsRef<[u8]>) -> Self {
        self.stdin.as_mut().unwrap().write_all(input.as_ref()).unwrap();
        self
    }

    fn next_line(&self) -> String {
        self.stdout.recv_timeout(PATIENCE).unwrap()
    }

    fn next_note(&self) -> String {
        self.stderr.recv_timeout(PATIENCE).unwrap()
    }

    fn finish(mut self) -> Outcome {
        self.stdin = None;
        let (stderr, stdout) = (rest(&self.stderr), rest(&self.stdout));
        Outcome { code: self.process.wait().unwrap().code(), stdout, stderr }
    }

    /// Gives stdout, having checked for exit 0 and nothing more on stderr.
    #[track_caller]
    fn succeeds(self) -> Vec<String> {
        let outcome = self.finish();
        assert_eq!((outcome.code, outcome.stderr), (Some(0), vec![]));
        outcome.stdout
    }

    /// Checks for exit 1, and one line on stderr that holds `cause`.
    #[track_caller]
    fn fails_with(self, cause: &str) -> String {
        let mut outcome = self.finish();
        assert!(outcome.code == Some(1) && outcome.stdout.is_empty() && outcome.stderr.len() == 1, "{outcome:?}");
        assert!(outcome.stderr[0].starts_with("corecast: ") && outcome.stderr[0].contains(cause), "{outcome:?}");
        outcome.stderr.remove(0)
    }
}

impl Drop for Tool {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

/// Splits at LF alone, so that a stray CR shows.
fn read_lines(pipe: impl Read + Send + 'static, most: usize) -> Receiver<String> {
    let (sender, receiver) = mpsc::channel();
    let lines = BufReader::new(pipe).split(b'\n').take(most).map(|line| String::from_utf8(line.unwrap()).unwrap());
    thread::spawn(move || lines.into_iter().try_for_each(|line| sender.send(line)));
    receiver
}

fn rest(lines: &Receiver<String>) -> Vec<String> {
    let next = || match lines.recv_timeout(PATIENCE) {
        Err(RecvTimeoutError::Timeout) => panic!("the command did not end"),
        line => line.ok(),
    };
    std::iter::from_fn(next).collect()
}

#[test]
fn a_json_feed_reaches_subscribers_unchanged_and_in_order() {
    let line = |n: u32| format!(r#"{{"subject":"ships.{}.{n}","payload":"position \"{n}\""}}"#, n % 4);
    let feed: Vec<_> = (0..20_000).map(line).collect();
    for shards in shard_counts() {
        let broker = Broker::start(shards);
        let all = Tool::start(&broker, "sub ships --json --count 20000").subscribed();
        let some = Tool::start(&broker, "sub *.3.* --count 5000").subscribed();
        Tool::start(&broker, "pub --json").feed(feed.join("\n")).succeeds();

        assert!(all.succeeds() == feed);
        assert!(some.succeeds().into_iter().eq((3..20_000).step_by(4).map(|n| format!("position \"{n}\""))));
    }
}

#[test]
fn channels_headers_and_binary_payloads_go_through_json_unchanged() {
    let line = r#"{"channel":"0x01020304","reply":"r","headers":[{"name":"K","value":"v"}],"payload_base64":"/wA="}"#;
    for shards in shard_counts() {
        let broker = Broker::start(shards);
        let sub = Tool::start(&broker, "sub --channel 0x01,ne --json").subscribed();
        Tool::start(&broker, "pub --json").feed(format!("\u{feff}\r\n{line}\r\n \r\n")).succeeds();
        assert_eq!(sub.next_line(), line);

        Tool::start(&broker, "pub news not-a-channel").succeeds();
        Tool::start(&broker, "pub --channel news -1.5 --header A:b:c").succeeds();
        assert_eq!(sub.next_line(), r#"{"channel":"news","headers":[{"name":"A","value":"b:c"}],"payload":"-1.5"}"#);
    }
}

#[test]
fn a_line_goes_from_pub_to_sub_while_both_pipes_stay_open() {
    let broker = Broker::start(1);
    let sub = Tool::start(&broker, "sub a --exact").subscribed();
    Tool::start(&broker, "pub a.b beneath").succeeds();
    let mut publisher = Tool::start(&broker, "pub a");
    for (input, payload) in [("\u{feff}one\r\n", "one"), ("\n", ""), ("two\nhalf a li", "two")] {
        publisher = publisher.feed(input);
        assert_eq!(sub.next_line(), payload);
    }
    publisher.succeeds();
    assert_eq!(sub.next_line(), "half a li");
}

#[test]
fn pub_sends_all_before_a_bad_line_and_then_names_it() {
    let broker = Broker::with_config(1, "limits.max_payload = \"1 KiB\"");
    let sub = Tool::start(&broker, "sub a --count 3").subscribed();
    let json = "{\"subject\":\"a\",\"payload\":\"1\"}\n\n{\"subject\":\"a\"}\n{\"subject\":\"a\",\"payload\":\"no\"}\n";
    Tool::start(&broker, "pub --json").feed(json).fails_with(r#"line 3: it needs "payload""#);
    let long = format!("2\n{}\nno\n", "x".repeat(1025));
    Tool::start(&broker, "pub a").feed(long).fails_with("line 2: it is longer than 1024 bytes");
    Tool::start(&broker, "pub a").feed(b"\xff\xfen\0o\0").fails_with("line 1: the input is UTF-16");
    Tool::start(&broker, "pub a 3").succeeds();
    assert_eq!(sub.succeeds(), ["1", "2", "3"]);
}

#[test]
fn sub_exits_quietly_when_idle_and_when_its_reader_has_gone() {
    let broker = Broker::start(1);
    assert!(Tool::start(&broker, "sub a --idle-exit 50ms").subscribed().succeeds().is_empty());

    let head = Tool::with_reader(&broker, "sub a", 1).subscribed();
    Tool::start(&broker, "pub a only").succeeds();
    assert_eq!(head.succeeds(), ["only"]);
}

#[test]
fn members_of_a_group_share_the_lines() {
    let broker = Broker::start(1);
    let workers = [(); 2].map(|()| Tool::start(&broker, "sub jobs --group g --count 1").subscribed());
    Tool::start(&broker, "pub jobs").feed("1\n2\n").succeeds();
    let mut done = workers.map(Tool::succeeds);
    done.sort();
    assert_eq!(done, [["1"], ["2"]]);
}

#[test]
fn sub_reports_a_restart_and_carries_on() {
    let mut broker = Broker::start(1);
    let sub = Tool::start(&broker, "sub a --count 1").subscribed();
    broker.signal(Signal::TERM);
    assert!(sub.next_note().starts_with("disconnected (shutdown: "));
    broker.restart();
    assert!(sub.next_note().starts_with(&format!("reconnected to {}", broker.address)));
    Tool::start(&broker, "pub a again").succeeds();
    assert_eq!(sub.succeeds(), ["again"]);
}

#[test]
fn request_prints_the_reply_or_says_why_there_is_none() {
    for shards in shard_counts() {
        let broker = Broker::start(shards);
        Tool::start(&broker, "request time --timeout 1m").fails_with("no responders");

        let service = Tool::start(&broker, "sub time --json").subscribed();
        let request = Tool::start(&broker, "request time now? --header Zone:UTC --timeout 1m");
        let asked: serde_json::Value = serde_json::from_str(&service.next_line()).unwrap();
        assert!(asked["payload"] == "now?" && asked["headers"][0]["value"] == "UTC", "{asked}");
        Tool::start(&broker, &format!("pub {} noon", asked["reply"].as_str().unwrap())).succeeds();
        assert_eq!(request.succeeds(), ["noon"]);

        Tool::start(&broker, "request time --timeout 20ms").fails_with("no reply within 20ms");
    }
}

#[test]
fn a_mistake_is_one_line_that_names_it() {
    let broker = Broker::start(1);
    for (args, cause) in [
        ("pub a..b x", "has an empty word"),
        ("pub --channel abc x", "is not 4 bytes"),
        ("pub a x --header nocolon", "write --header NAME:VALUE"),
        ("sub a*", "holds '*'"),
        ("sub --channel abcde", "is not an ID"),
        ("sub a --group=", "group name is empty"),
        ("request a.*", "holds '*'"),
        (&format!("sub a --server corecast+tls://{}", broker.address), "asks for corecast+tls"),
    ] {
        Tool::start(&broker, args).fails_with(cause);
    }
}

#[test]
fn a_command_waits_for_a_broker_that_is_starting() {
    let mut broker = Broker::start(1);
    broker.kill();
    let publisher = Tool::start(&broker, "pub a x");
    broker.restart();
    assert!(publisher.succeeds().is_empty());
}

#[test]
fn neither_a_failure_to_connect_nor_the_help_shows_the_password() {
    let mut broker = Broker::start(1);
    broker.kill();
    let url = format!("corecast://ann:hunter2@{}", broker.address);
    let error = Tool::start(&broker, &format!("pub a x --server {url}")).fails_with(&broker.address);
    assert!(error.contains("corecast serve") && !error.contains("hunter2"), "{error}");

    let help = corecast().args(["sub", "--help"]).env("CORECAST_URL", url).output().unwrap().stdout;
    let help = String::from_utf8(help).unwrap();
    assert!(help.contains("CORECAST_URL") && !help.contains("hunter2"), "{help}");
}
