//! `corecast status`, `connections`, `kick`, `backlogs`, `peek` and `purge`.

use std::fs::File;
use std::io::{self, Write};
use std::net::TcpStream;
use std::process::Stdio;

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use serde_json::{Value, json};

use crate::amqp::peer::Peer;
use crate::clients::*;
use crate::harness::{Broker, corecast, shard_counts};
use crate::http::Api;
use crate::raw::Raw;
use crate::tool::Tool;

/// It would clear the screen, start a line, and write from right to left.
const WILD: &str = "a\u{1b}[2J\u{9b}\r\n\u{202e}z";

/// Gives stdout and stderr, having checked for exit 0, and that neither could steer a terminal.
#[track_caller]
fn run(broker: &Broker, args: &str) -> (Vec<String>, String) {
    let outcome = Tool::start(broker, args).finish();
    let mut all = outcome.stdout.iter().chain(&outcome.stderr).flat_map(|line| line.chars());
    assert!(outcome.code == Some(0) && all.all(|it| !it.is_control() && it != '\u{202e}'), "{outcome:?}");
    (outcome.stdout, outcome.stderr.join("\n"))
}

/// One field of each object that `--json` prints.
#[track_caller]
fn field(broker: &Broker, args: &str, key: &str) -> Value {
    let lines = run(broker, &format!("{args} --json")).0;
    lines.iter().map(|line| serde_json::from_str::<Value>(line).unwrap()[key].take()).collect()
}

fn cells(line: &str) -> Vec<&str> {
    line.split("  ").map(str::trim).filter(|cell| !cell.is_empty()).collect()
}

#[test]
fn status_starts_with_the_alarms_and_measures_rates() {
    with_brokers("", async |broker, client| {
        enqueue(&client, "jobs", numbered(3, 8)).await;
        let lines = run(broker, "status").0;
        assert!(lines[0].starts_with("NOTICE    There is no administrator"), "{lines:#?}");
        assert!(lines.contains(&"in           0 messages/s, 0 B/s".into()), "{lines:#?}");
        assert_eq!(cells(lines.last().unwrap())[..4], ["jobs", "queue", "-", "3"]);

        let status = Tool::start(broker, "status --json");
        let line = loop {
            client.publish("ticks", "0123456789").await.unwrap();
            client.flush().await.unwrap();
            if let Ok(line) = status.stdout.try_recv() {
                break line;
            }
        };
        let rates = &serde_json::from_str::<Value>(&line).unwrap()["rates"];
        let [messages, bytes] = ["messages_in", "bytes_in"].map(|key| rates[key].as_f64().unwrap());
        assert!(messages > 0.0 && (bytes / messages).round() == 10.0, "{rates}");
    });
}

#[test]
fn a_stalled_connection_is_listed_first_and_can_be_kicked() {
    with_brokers("", async |broker, client| {
        let stalled = Raw::subscriber(broker, "ticks").with_fixed_buffer();
        let id = stalled.id.to_string();
        clog(&client, "ticks").await;
        clog(&client, "ticks").await;
        eventually("it is the slowest", async || field(broker, "connections", "id")[0] == id).await;
        let (table, more) = run(broker, "connections --limit 1");
        assert!(table.len() == 2 && more.starts_with("showing 1 of 2;"), "{table:#?} {more}");
        assert_eq!([cells(&table[1])[0], cells(&table[1])[3]], [&id, "native"]);
        assert_eq!(field(broker, "connections --sort publishing", "messages_in"), json!([200, 0]));

        assert_eq!(run(broker, &format!("kick {id}")).1, format!("closed connection {id}"));
        eventually("it is closed", async || field(broker, "connections --closed", "id") == json!([id])).await;
        assert_eq!(cells(&run(broker, "connections --closed").0[1])[7], "broker");
        Tool::start(broker, &format!("kick {id}")).fails_with("is not open");
        Tool::start(broker, "kick a/b?").fails_with("is not a connection's ID");
    });
}

#[test]
fn what_clients_have_written_stays_on_its_line_and_off_the_terminals_controls() {
    with_brokers("", async |broker, client| {
        let mut named = TcpStream::connect(&broker.nats).unwrap();
        write!(named, "CONNECT {}\r\n", json!({ "name": WILD })).unwrap();
        eventually("it has its name", async || run(broker, "connections --search [2j").0.len() == 2).await;
        drop(named);
        eventually("it has left", async || run(broker, "connections --closed --search [2j").0.len() == 2).await;

        let (peer, name) = (Peer::connect(broker).await, WILD.replace(['\r', '\n'], ""));
        peer.queue(&name, "").await;
        peer.publish("", &name, ["one"]).await;
        assert_eq!(field(broker, "backlogs", "name"), json!([name]));
        assert_eq!(cells(&run(broker, "backlogs").0[1])[0], r"a\u{1b}[2J\u{9b}\u{202e}z");
        assert_eq!(run(broker, &format!("peek {name}")).0.len(), 2);
        assert!(run(broker, &format!("purge {name}")).1.starts_with("removed 1 message(s) from AMQP queue"));

        enqueue(&client, "jobs", ["a\r\nb\u{202e}", "\u{1b}c", &"x".repeat(101)]).await;
        let table = run(broker, "peek jobs").0;
        let payloads = Vec::from_iter(table[1..].iter().map(|line| cells(line)[4]));
        assert_eq!(payloads, [r"a\r\nb\u{202e}", "0x1b63", &("x".repeat(100) + "…")]);
    });
}

#[test]
fn lists_and_peeks_go_past_one_page_and_say_when_there_is_more() {
    with_brokers("", async |broker, client| {
        for number in 0..1100 {
            client.publish(&format!("q{number:04}"), "x").queue().await.unwrap();
        }
        let payloads = numbered(1200, 8);
        enqueue(&client, "work", &payloads).await;
        let (table, more) = run(broker, "backlogs");
        assert!(table.len() == 51 && table[1].starts_with("work ") && more.starts_with("showing 50 of 1101;"));
        let (table, more) = run(broker, "backlogs --sort name --limit 2000");
        assert!(table.len() == 1102 && table[1001].starts_with("q1000 ") && more.is_empty());
        assert_eq!(field(broker, "backlogs --search WOR --sort in-rate --kind queue", "waiting"), json!([1200]));
        assert_eq!(field(broker, "backlogs --kind amqp", "name"), json!([]));

        assert_eq!(field(broker, "peek work --limit 1100", "payload"), json!(payloads[..1100]));
        let more = run(broker, "peek work --limit 1198").1;
        let after = more.split_once("go on with ").unwrap().1;
        assert_eq!(field(broker, &format!("peek work {after}"), "payload"), json!(payloads[1198..]));
        assert_eq!(run(broker, &format!("peek work {after}")).1, "");
    });
}

#[test]
fn a_name_that_several_backlogs_have_must_be_settled() {
    with_brokers("", async |broker, client| {
        declare(&client, "jobs", "orders").await;
        store(&client, "orders", ["for the durable"]).await;
        enqueue(&client, "jobs", ["for the queue"]).await;
        let peer = Peer::connect(broker).await;
        peer.queue("jobs", "").await;
        peer.publish("", "jobs", ["for AMQP"]).await;

        let error = Tool::start(broker, "purge jobs --yes").fails_with("3 backlogs are named \"jobs\"");
        for (flag, payload) in [
            ("--kind queue", "for the queue"),
            ("--user \"guest\"", "for the durable"),
            ("--virtual-host \"/\"", "for AMQP"),
        ] {
            assert!(error.contains(flag), "{error}");
            assert_eq!(field(broker, &format!("peek jobs {}", flag.replace('"', "")), "payload"), json!([payload]));
        }
        Tool::start(broker, "peek jobs --user other").fails_with("--user \"guest\"");
        Tool::start(broker, "peek job").fails_with("there is no backlog \"job\"");

        let said = run(broker, "purge jobs --kind durable").1;
        assert_eq!(said, "removed 1 message(s) from durable \"jobs\" of user \"guest\"");
        assert_eq!(field(broker, "backlogs", "waiting"), json!([1, 1, 0]));
    });
}

#[test]
fn on_a_terminal_purge_asks_first() {
    with_brokers("", async |broker, client| {
        for (flags, typed, left) in [("", "\n", 2), ("", "no\n", 2), ("", "Y\n", 0), ("--yes", "", 0)] {
            let (flags_of_pty, api) = (OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC, Api::of(broker));
            let waiting = || api.get("/api/overview").ok()["now"]["waiting"].as_u64().unwrap();
            enqueue(&client, "jobs", numbered(2 - waiting() as usize, 8)).await;
            let mut keyboard = File::from(openpt(flags_of_pty).unwrap());
            unlockpt(&keyboard).unwrap();
            let mut purge = corecast();
            purge.args(["purge", "jobs", "--http", &broker.http]).args(flags.split_whitespace());
            purge.stdin(ioctl_tiocgptpeer(&keyboard, flags_of_pty).unwrap()).stderr(Stdio::piped());
            let mut purge = purge.spawn().unwrap();
            keyboard.write_all(typed.as_bytes()).unwrap();
            let said = io::read_to_string(purge.stderr.take().unwrap()).unwrap();
            assert_eq!(said.contains("(2 now) from the queue of \"jobs\"? [y/N]"), flags.is_empty(), "{said}");
            assert_eq!((purge.wait().unwrap().success(), waiting()), (left == 0, left), "{said}");
        }
    });
}

#[test]
fn a_monitor_may_list_and_may_neither_read_messages_nor_change_anything() {
    for shards in shard_counts() {
        let broker = Broker::start(shards);
        Tool::start(&broker, "pub jobs secret --queue").succeeds();
        Api::of(&broker).add_administrator().add_user(json!({ "name": "eye", "password": "p", "monitor": true }));
        let as_monitor = |args: &str| format!("{args} --http eye:p@{}", broker.http);
        assert_eq!(run(&broker, &as_monitor("status")).0[0], "No alarms.");
        assert_eq!(field(&broker, &as_monitor("backlogs"), "waiting"), json!([1]));
        for args in ["peek jobs", "purge jobs --yes", "kick 1-1"] {
            Tool::start(&broker, &as_monitor(args)).fails_with("is not an administrator");
        }
        Tool::start(&broker, "connections").fails_with("login");
    }
}
