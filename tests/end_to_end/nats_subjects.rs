//! NATS subjects that break the native rules: for NATS clients, and as the others see them.

use corecast::client::{Client, Headers};
use lapin::BasicProperties;
use serde_json::json;

use crate::amqp::peer::with_peers;
use crate::clients::*;
use crate::http::{ADMIN, Api};
use crate::nats::Telnet;
use crate::tool::Tool;

const NEST: &str = r#"{"cmd":"sum","role":"user"}"#;

fn long(start: &str, end: &str) -> String {
    format!("{start}.{}.{end}", "x,".repeat(200))
}

fn escaped(subject: &str) -> String {
    subject.replace(',', "%2C")
}

/// An HPUB with one header.
fn with_header(subject: &str, header: &str) -> String {
    let len = header.len() + "NATS/1.0\r\n\r\n\r\n".len();
    format!("HPUB {subject} {len} {len}|NATS/1.0|{header}||")
}

#[test]
fn any_subject_is_served_as_a_subject_a_reply_and_a_subscription() {
    let sized = [230, 255, 256, 400, 2040].map(|len| "a".repeat(len));
    let others =
        [NEST, "5%", "a%2Cb", "a*b.*c", "#", "a.#.b", "a\0b", "it's", &"%".repeat(2040), &["w"; 1020].join(".")];
    with_brokers("", async |broker, _| {
        let (mut publisher, mut subscriber) = (Telnet::connect(broker), Telnet::connect(broker));
        for subject in sized.iter().map(String::as_str).chain(others) {
            assert_eq!(subscriber.ask(&format!("SUB {subject} 1|SUB a,b 2")), "");
            assert_eq!(publisher.ask(&format!("PUB {subject} {subject} 2|hi")), "");
            assert_eq!(subscriber.ask("UNSUB 1"), format!("MSG {subject} 1 {subject} 2|hi|"));
        }
        let longest = ",".repeat(4094);
        assert_eq!(subscriber.ask(&format!("SUB {longest} 1|PUB {longest} 0|")), format!("MSG {longest} 1 0||"));
        assert_eq!(subscriber.ask("PUB a,b .*..> 0|"), "MSG a,b 2 .*..> 0||");
    });
}

#[test]
fn wildcards_and_no_responders_go_by_the_whole_of_a_long_subject() {
    with_brokers("", async |broker, _| {
        let (mut client, subject, inbox) = (Telnet::connect(broker), long("a", "end"), long("r", "1"));
        let patterns = ["a.*.end", "a.*", "a.*.other", &long("a", "other"), "a.*.end.>"];
        for (sid, pattern) in patterns.into_iter().enumerate() {
            client.ask(&format!("SUB {pattern} {sid}"));
        }
        assert_eq!(client.ask(&format!("PUB {subject} 0|")), format!("MSG {subject} 0 0||"));

        let answer = client.ask(&format!("SUB r.*.1 9|PUB {} {inbox} 0|", long("b", "c")));
        assert!(answer.starts_with(&format!("HMSG {inbox} 9 ")), "{answer}");
        assert!(answer.ends_with(&format!("503|Nats-Subject: {}|||", long("b", "c"))), "{answer}");
    });
}

#[test]
fn a_native_subscriber_gets_it_escaped_and_shortened_and_can_answer() {
    with_brokers("", async |broker, client| {
        let (mut nats, subject, inbox) = (Telnet::connect(broker), long("a", "end"), long("r", "1"));
        let mut service = client.subscribe("a.*.end").await.unwrap();
        nats.ask(&format!("SUB r.> 1|PUB a.5%,.end r.a,b 0||PUB {subject} {inbox} 0|"));
        let requests = take(&mut service, 2).await;
        assert_eq!(requests[0].address().to_string(), "a.5%25%2C.end");
        assert!(requests[0].headers().is_empty());
        let short = requests[1].address().to_string();
        assert!(short.len() <= 255 && short.starts_with("a.x%2Cx%2C"), "{short}");
        assert_eq!(header(&requests[1], "Corecast-Subject"), Some(escaped(&subject)));
        assert_eq!(header(&requests[1], "Corecast-Reply-To"), Some(escaped(&inbox)));
        assert_eq!(requests[1].whole_address().to_string(), escaped(&subject));

        for request in &requests {
            client.reply(request, "ok").headers(request.headers()).await.unwrap();
        }
        client.flush().await.unwrap();
        assert_eq!(nats.ask(""), format!("MSG r.a,b 1 2|ok|MSG {inbox} 1 2|ok|"));
        assert!(client.publish("a%2Cb", "").await.unwrap_err().to_string().contains("holds '%'"));
    });
}

#[test]
fn a_capture_is_replayed_to_the_same_subjects() {
    with_brokers("", async |broker, _| {
        let (mut nats, subject) = (Telnet::connect(broker), long("a", "end"));
        let capture = Tool::start(broker, "sub a --json --count 2").subscribed();
        let first = nats.ask(&format!("SUB a.> 1|PUB a.{NEST} r,s 0||PUB {subject} {subject} 0|"));
        Tool::start(broker, "pub --json").feed(capture.succeeds().join("\n")).succeeds();
        assert_eq!((nats.ask(""), first.matches("MSG").count()), (first.clone(), 2));
    });
}

#[test]
fn an_amqp_consumer_gets_it_escaped_and_shortened_and_can_answer() {
    with_peers("", async |broker, peer| {
        let (mut nats, subject) = (Telnet::connect(broker), long("a", "end"));
        peer.queue("q", "").await;
        peer.bind("q", "amq.subjects", "a.*.end").await;
        nats.ask(&format!("SUB r,s 1|PUB {subject} r,s 0|"));
        let request = peer.await_get("q").await;
        assert!(request.routing_key.as_str().starts_with("a.x%2Cx%2C"));
        let whole = &request.properties.headers().as_ref().unwrap().inner()["Corecast-Subject"];
        assert_eq!(whole.as_long_string().unwrap().to_string(), escaped(&subject));

        let reply = request.properties.reply_to().as_ref().unwrap().as_str();
        assert!(peer.offer("amq.subjects", reply, "ok", BasicProperties::default()).await);
        assert_eq!(nats.line(), "MSG r,s 1 2\r\n");
    });
}

#[test]
fn long_subjects_are_kept_forgotten_and_sent_back_by_their_whole() {
    let config = r#"policy = [
        { subjects = "jobs", queue = true, persistent = true, dead_letter = "dead" },
        { subjects = "quotes", latest = true, persistent = true, last_values = true },
    ]"#;
    with_brokers(config, async |broker, client| {
        let subjects = [long("jobs", "a"), long("jobs", "b"), long("quotes", "a"), long("quotes", "b")];
        Telnet::connect(broker).ask(&subjects.each_ref().map(|it| format!("PUB {it} 0|")).join("|"));
        client.forget("quotes.*.a").await.unwrap();

        let client = restart(broker).await;
        let values = Telnet::connect(broker).ask("SUB quotes.> 1");
        assert!(values.starts_with(&format!("HMSG {} 1 ", subjects[3])), "{values}");
        assert_eq!(values.matches("MSG").count(), 1);
        let mut jobs = client.subscribe("jobs.*.b").manual_ack().await.unwrap();
        let job = take(&mut jobs, 1).await.remove(0);
        assert_eq!(job.whole_address().to_string(), escaped(&subjects[1]));
        jobs.reject(&job);
        let api = Api::of(broker);
        let dead = || api.get("/api/backlogs?name=dead").ok()["items"][0].clone();
        eventually("it is a dead letter", async || dead()["waiting"] == 1).await;
        api.call("POST", &format!("/api/backlogs/{}/send-back", dead()["id"].as_str().unwrap()), "{}").ok();
        assert_eq!(take(&mut jobs, 1).await[0].whole_address(), job.whole_address());
    });
}

#[test]
fn forget_takes_a_long_subject_as_it_is_shown() {
    with_brokers(r#"policy = [{ subjects = "q", latest = true, last_values = true }]"#, async |broker, _| {
        let subjects = ["a", "a.kept", "b", "b.beneath"].map(|end| long("q", end));
        Telnet::connect(broker).ask(&subjects.each_ref().map(|it| format!("PUB {it} 0|")).join("|"));
        Tool::start(broker, &format!("forget --exact {}", escaped(&subjects[0]))).succeeds();
        Tool::start(broker, &format!("forget {}", escaped(&subjects[2]))).succeeds();
        let values = Telnet::connect(broker).ask("SUB q.> 1");
        assert!(values.starts_with(&format!("HMSG {} 1 ", subjects[1])), "{values}");
        assert_eq!(values.matches("MSG").count(), 1);
    });
}

#[test]
fn a_subject_that_is_not_utf8_is_refused_and_the_connection_goes_on() {
    with_brokers("", async |broker, _| {
        let mut nats = Telnet::connect(broker);
        nats.ask("SUB p.> 1");
        for command in [&b"PUB p.\xff 0\r\n\r\n"[..], b"PUB p.a r.\xff 0\r\n\r\n", b"SUB p.\xff 2\r\n"] {
            nats.send(command);
            let answer = nats.ask("PUB p.ok 0|");
            assert!(answer.starts_with("-ERR 'Permissions Violation for ") && answer.contains("not UTF-8"), "{answer}");
            assert!(answer.ends_with("'|MSG p.ok 1 0||") && answer.matches("MSG").count() == 1, "{answer}");
        }
    });
}

#[test]
fn a_long_subjects_queue_counts_for_several_against_the_limit() {
    with_broker(1, "limits.queues = 3", async |broker, _| {
        let mut nats = Telnet::connect(broker);
        assert_eq!(nats.ask(&with_header(&long("jobs", "a"), "Corecast-Queue: true")), "");
        assert!(nats.ask(&with_header("jobs.b", "Corecast-Queue: true")).contains("limits.queues"));
    });
}

#[test]
fn no_escape_long_subject_or_forged_header_gets_round_a_users_rights() {
    with_brokers("", async |broker, _| {
        let api = Api::of(broker).add_administrator();
        let lists = format!("open.*,{}", escaped(NEST));
        api.add_user(json!({ "name": "ann", "password": "open-sesame", "read": lists, "write": lists }));
        let mut ann = Telnet::log_in(broker, "ann", "open-sesame");
        let mut admin = Telnet::log_in(broker, ADMIN.0, ADMIN.1);
        assert_eq!(ann.ask(&format!("SUB open.* 1|SUB {NEST} 2|PUB {NEST} 0|")), format!("MSG {NEST} 2 0||"));
        admin.ask(&format!("PUB {} 0||SUB > 1", long("open", "secret")));
        assert_eq!(ann.ask("UNSUB 1"), "");
        for subject in [&long("open", "secret"), "open%2Ea", &escaped(NEST)] {
            assert!(ann.ask(&format!("PUB {subject} 0|")).starts_with("-ERR 'Permissions Violation"), "{subject}");
        }
        ann.ask(&with_header("open.a", &format!("Corecast-Subject: {}", long("secret", "a"))));
        assert_eq!(admin.ask(""), "MSG open.a 1 0||");

        let url = format!("corecast://ann:open-sesame@{}", broker.address);
        let native = Client::connect(&url).await.unwrap();
        let mut open = native.subscribe("open.*").await.unwrap();
        ann.ask(&format!("PUB open.{} 0|", "x".repeat(400)));
        let (message, mut forged) = (take(&mut open, 1).await.remove(0), Headers::new());
        forged.append("Corecast-Subject", escaped(&long("secret", "a"))).unwrap();
        native.publish(message.address(), "").headers(&forged).await.unwrap();
        assert!(native.flush().await.unwrap_err().to_string().contains("is shortened"));
        assert!(!admin.ask("").contains("secret"));
    });
}
