//! `corecast pub`, `sub` and `request` against a real broker.

use rustix::process::Signal;

use crate::harness::{Broker, corecast, shard_counts};
use crate::tool::Tool;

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
        (&format!("sub a --server corecast+sctp://{}", broker.address), "has an unknown scheme"),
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
