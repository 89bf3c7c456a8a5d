//! `corecast user` and `corecast definitions`.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::gets_in;
use crate::harness::{Broker, corecast, shard_counts};
use crate::http::Api;
use crate::tool::Tool;

/// Gives stdout and stderr, having checked for exit 0.
#[track_caller]
pub fn run(broker: &Broker, args: &str, input: &str) -> (Vec<String>, String) {
    let outcome = Tool::start(broker, args).feed(input).finish();
    assert_eq!(outcome.code, Some(0), "{outcome:?}");
    (outcome.stdout, outcome.stderr.join("\n"))
}

#[test]
fn users_are_managed_from_the_command_line() {
    for shards in shard_counts() {
        let broker = Broker::start(shards);
        let (out, notes) = run(&broker, "user add feed --read - --write ICE,ICE.A", "");
        assert!(notes.contains("read:  nothing\n  write: channels starting with ICE; subject ICE.A and"), "{notes}");
        assert!(notes.contains(r##""ICE" is read as channels; for subjects, write "ICE.#""##), "{notes}");
        assert!(out.len() == 1 && gets_in(&broker, "feed", &out[0]) && !notes.contains("guest"));

        let (out, notes) = run(&broker, "user add root --admin --password-stdin", "\u{feff}p/w d\r\n");
        assert!(out.is_empty() && notes.contains("guest has ended") && notes.contains("every channel; every subject"));
        Tool::start(&broker, "user list").fails_with("needs an administrator's login");
        let root = |args: &str, input| run(&broker, &format!("{args} --http root:p%2Fw%20d@{}", broker.http), input);

        let set = "user set feed --read -,quotes --max-connections 3 --amqp shop ^a  .* --no-amqp / --disable --admin";
        assert!(root(set, "").1.contains("AMQP in \"shop\": configure '^a', write '', read '.*'"));
        let table = root("user list", "").0;
        let cells = Vec::from_iter(table[1].split("  ").map(str::trim).filter(|cell| !cell.is_empty()));
        assert_eq!(cells[..5], ["feed", "administrator, disabled", "3", "shop", "subject quotes and all beneath it"]);
        assert!(table.len() == 3 && table[0].starts_with("NAME  ROLE"));

        root("user set feed --enable --no-admin --read quotes --max-connections none", "");
        let feed: Value = serde_json::from_str(&root("user list --json", "").0[0]).unwrap();
        assert_eq!(json!([feed["admin"], feed["max_connections"], feed["read"]]), json!([false, null, "quotes"]));
        root("user passwd feed --password-stdin", "new\n");
        assert!(gets_in(&broker, "feed", "new"));
        root("user remove feed", "");
        assert_eq!(root("user list --json", "").0.len(), 1);
    }
}

#[test]
fn a_failure_is_one_line_that_never_holds_the_password() {
    let broker = Broker::start(1);
    Tool::start(&broker, "user add a --read a..b").fails_with("read: item");
    Tool::start(&broker, "user add a --password-stdin").feed("\n").fails_with("1 to 1024 bytes");
    Tool::start(&broker, "user add a --password-stdin").feed("a\nb\n").fails_with("several lines");
    Tool::start(&broker, "user add a --password-stdin").feed("a \n").fails_with("ends with a blank");
    Tool::start(&broker, "user set a").fails_with("nothing to change");
    Tool::start(&broker, "user remove a/b").fails_with("there is no user \"a/b\"");
    Tool::start(&broker, "definitions import no-such-file").fails_with("check the path");
    Tool::start(&broker, "definitions import -").feed("{").fails_with("not valid JSON");
    for (url, cause) in [
        (format!("http://a:hunter2@{}", broker.http), "the user or the password is wrong"),
        (format!("http://a:hunter2/@{}", broker.http), "percent-encode"),
        (format!("http://a:hunter2@{}", broker.nats), "the broker's HTTP port"),
        (format!("corecast://a:hunter2@{}", broker.http), "is not http[s]://"),
    ] {
        assert!(!Tool::start(&broker, &format!("user list --http {url}")).fails_with(cause).contains("hunter2"));
    }
    let help = corecast().args(["user", "add", "--help"]).env("CORECAST_HTTP_URL", "a:hunter2@b").output().unwrap();
    let help = String::from_utf8(help.stdout).unwrap();
    assert!(help.contains("CORECAST_HTTP_URL") && !help.contains("hunter2"));
}

#[test]
fn a_command_waits_for_a_broker_that_is_starting_and_then_gives_up() {
    let mut broker = Broker::start(1);
    broker.kill();
    Tool::start(&broker, "user list").fails_with("start the broker");
    let early = Tool::start(&broker, "user list");
    broker.restart();
    assert_eq!(early.succeeds().len(), 1);
}

#[test]
fn definitions_go_from_one_broker_to_another_through_a_private_file() {
    let ([from, to], dir) = (shard_counts().map(Broker::start), TempDir::new().unwrap());
    let file = dir.path().join("definitions.json");
    Api::of(&from).add_user(json!({ "name": "a", "password": "p" }));
    Tool::start(&from, &format!("definitions export {}", file.display())).succeeds();
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);

    assert!(
        run(&to, &format!("definitions import {}", file.display()), "").1.starts_with("added or changed 1 user(s)")
    );
    assert_eq!(Tool::start(&to, "definitions export").succeeds().join("\n") + "\n", fs::read_to_string(file).unwrap());
    let (_, notes) = run(&to, "definitions import -", super::rabbitmq::EXPORT);
    assert!(notes.contains("not imported: exchange \"dice\" in \"shop\"") && notes.contains("guest has ended"));
    // The refusal comes while the body is still being sent.
    Tool::start(&to, "definitions import -").feed(" ".repeat(8 << 20)).fails_with("needs an administrator's login");
}
