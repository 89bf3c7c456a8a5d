//! `keygen`, `--key-file` and `--pack`.

use std::fs;

use corecast::client::Keys;
use tempfile::TempDir;

use super::next;
use crate::clients::{numbered, with_brokers};
use crate::harness::{Broker, shard_counts};
use crate::tool::Tool;

/// Two files from `keygen`, and one with both keys as a Windows editor saves it.
struct KeyFiles(TempDir);

impl KeyFiles {
    fn new(broker: &Broker) -> Self {
        let [old, new] = [(); 2].map(|()| Tool::start(broker, "keygen").succeeds().concat());
        let dir = TempDir::new().unwrap();
        let both = format!("\u{feff}# feed keys\r\n{new}\r\n\r\n{old} # until May\r\n");
        for (name, text) in [("old", old), ("new", new), ("both", both)] {
            fs::write(dir.path().join(name), text).unwrap();
        }
        Self(dir)
    }

    fn flags(&self) -> [String; 3] {
        ["old", "new", "both"].map(|name| format!("--key-file {}", self.0.path().join(name).display()))
    }
}

fn with_keys(config: &str, test: impl Fn(&dyn Fn(&str) -> Tool, [String; 3])) {
    for shards in shard_counts() {
        let broker = Broker::with_config(shards, config);
        let files = KeyFiles::new(&broker);
        test(&|args| Tool::start(&broker, args), files.flags());
    }
}

#[test]
fn a_subscriber_with_both_keys_opens_both_and_one_with_none_gets_bytes_that_can_be_replayed() {
    with_keys("", |run, [old, new, both]| {
        let sub = run(&format!("sub orders {both} --count 4")).subscribed();
        let capture = run("sub orders --json --count 2").subscribed();
        run(&format!("pub orders.a first {old}")).succeeds();
        run(&format!("pub --json {new}")).feed(r#"{"subject":"orders.b","payload":"second"}"#).succeeds();
        let captured = capture.succeeds();
        assert!(captured.iter().all(|line| line.contains(r#""payload_base64":"wENTA"#)), "{captured:?}");
        run("pub --json").feed(captured.join("\n")).succeeds();
        assert_eq!(sub.succeeds(), ["first", "second", "first", "second"]);
    });
}

#[test]
fn sub_stops_at_what_it_cannot_open_and_acknowledges_only_what_came_before() {
    with_keys("", |run, [old, new, both]| {
        run("sub orders --durable d --count 0").subscribed().succeeds();
        for (payload, key) in [("a", &old), ("b", &new), ("c", &old)] {
            run(&format!("pub orders {payload} --persistent {key}")).succeeds();
        }
        let outcome = run(&format!("sub orders --durable d {old}")).subscribed().finish();
        assert_eq!((outcome.code, &outcome.stdout[..], outcome.stderr.len()), (Some(1), &["a".into()][..], 1));
        assert!(outcome.stderr[0].starts_with("corecast: cannot open a message to orders: it is sealed with the key"));
        assert_eq!(run(&format!("sub orders --durable d {both} --count 2")).subscribed().succeeds(), ["b", "c"]);

        run("pub quotes 1 --latest").succeeds();
        run(&format!("sub quotes --last-values {old}")).subscribed().fails_with("not sealed");
    });
}

#[test]
fn sub_opens_dead_letters_when_asked_to() {
    with_keys(r#"policy = [{ subjects = "jobs", dead_letter = "dead", max_deliveries = 1 }]"#, |run, [old, new, _]| {
        run(&format!("pub jobs job --queue {old}")).succeeds();
        run(&format!("sub jobs {new}")).subscribed().fails_with("not among those given");
        run(&format!("sub dead {old}")).subscribed().fails_with("--dead-letters");
        assert_eq!(run(&format!("sub dead {old} --dead-letters --count 1")).subscribed().succeeds(), ["job"]);
    });
}

#[test]
fn sub_shows_the_single_messages_of_packs_sealed_or_not() {
    with_keys("", |run, [old, _, both]| {
        let payloads = numbered(3000, 50);
        for (sealing, opening) in [
            (" --pack".into(), String::new()),
            (format!(" --pack {old}"), format!(" {both}")),
            (format!(" {old}"), format!(" {both}")),
        ] {
            let sub = run(&format!("sub news --channel --count 3001{opening}")).subscribed();
            let publisher = run(&format!("pub news --channel{sealing}")).feed("while stdin is open\n");
            assert_eq!(sub.next_line(), "while stdin is open");
            publisher.feed(payloads.join("\n")).succeeds();
            assert!(sub.succeeds() == payloads);
        }
    });
}

#[test]
fn sub_refuses_a_pack_with_the_wrong_protection_unless_it_is_raw() {
    with_keys("", |run, [old, ..]| {
        let [keyless, raw] =
            ["", " --raw --json --count 1"].map(|flags| run(&format!("sub news --channel{flags}")).subscribed());
        run(&format!("pub news a --channel --pack {old}")).succeeds();
        keyless.fails_with("sealed with the key");
        assert!(raw.succeeds()[0].contains(r#""payload_base64":"wENDA"#));

        let keyed = run(&format!("sub news --channel {old}")).subscribed();
        run("pub news a --channel --pack").succeeds();
        keyed.fails_with("not sealed");
    });
}

#[test]
fn request_scrambles_and_opens_the_reply() {
    with_brokers("", async |broker, client| {
        let files = KeyFiles::new(broker);
        let keys = Keys::load(files.0.path().join("both")).unwrap();
        let mut requests = client.subscribe("echo").await.unwrap().unscramble(&keys);
        let [old, new, _] = files.flags();
        let mut ask = async |flag| {
            let tool = Tool::start(broker, &format!("request echo hello --timeout 60s {flag}"));
            let request = next(&mut requests).await;
            client.reply(&request, request.payload()).scramble(&keys).await.unwrap();
            tool
        };
        assert_eq!(ask(new).await.succeeds(), ["hello"]);
        ask(old).await.fails_with("cannot open the reply");
    });
}

#[test]
fn mistakes_are_named_and_show_no_key() {
    let (broker, key) = (Broker::start(1), Keys::generate());
    let dir = TempDir::new().unwrap();
    let path = dir.path().join("cut.key");
    fs::write(&path, format!("# cut short\n{}", &key[..70])).unwrap();
    for command in ["pub a b", "sub a", "request a"] {
        for (file, cause) in [(path.to_str().unwrap(), "cut.key: line 2 is not a key"), (&key, "in place of")] {
            let line = Tool::start(&broker, &format!("{command} --key-file {file}")).fails_with(cause);
            assert!(!line.contains(&key[9..25]), "{line}");
        }
    }
    Tool::start(&broker, "pub news --pack").fails_with("add --channel");
    Tool::start(&broker, "pub --json --pack").feed(r#"{"subject":"a","payload":""}"#).fails_with("only channels");
    Tool::start(&broker, "pub news a --channel --pack --persistent").fails_with("use a subject");
}
