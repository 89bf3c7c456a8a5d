//! JetStream's message schedules, and scheduled messages on a stream's subjects.

use async_nats::{Client, HeaderMap};
use serde_json::{Value, json};

use crate::clients::{eventually, with_broker};
use crate::harness::Broker;

/// Publishes a message with these headers, and gives the stream's answer.
pub async fn send(nats: &Client, subject: &str, headers: &[(&str, &str)], payload: &str) -> Value {
    let mut all = HeaderMap::new();
    headers.iter().for_each(|&(name, value)| all.insert(name, value));
    let answer = nats.request_with_headers(subject.to_owned(), all, payload.to_owned().into()).await.unwrap();
    serde_json::from_slice(&answer.payload).unwrap()
}

async fn call(nats: &Client, name: &str, body: Value) -> Value {
    let answer = nats.request(format!("$JS.API.{name}"), body.to_string().into()).await.unwrap();
    serde_json::from_slice(&answer.payload).unwrap()
}

/// Gives how many messages the stream has on each subject.
async fn counts(nats: &Client) -> Value {
    call(nats, "STREAM.INFO.s", json!({ "subjects_filter": ">" })).await["state"]["subjects"].clone()
}

async fn last_on(nats: &Client, subject: &str) -> async_nats::Message {
    nats.request(format!("$JS.API.DIRECT.GET.s.{subject}"), "".into()).await.unwrap()
}

fn header<'a>(message: &'a async_nats::Message, name: &str) -> Option<&'a str> {
    Some(message.headers.as_ref()?.get(name)?.as_str())
}

async fn with_stream(broker: &Broker, allows_schedules: bool) -> Client {
    let nats = async_nats::connect(&broker.nats).await.unwrap();
    let config =
        json!({ "name": "s", "subjects": ["s.>"], "allow_direct": true, "allow_msg_schedules": allows_schedules });
    assert_eq!(call(&nats, "STREAM.CREATE.s", config).await["error"], Value::Null);
    nats
}

#[test]
fn schedules_fire_once_outlast_a_kill_and_a_change_of_shards_and_can_be_stopped() {
    with_broker(2, "", async |broker, _| {
        let nats = with_stream(broker, true).await;
        let to = |times, target| [("Nats-Schedule", times), ("Nats-Schedule-Target", target), ("Own", "kept")];
        send(&nats, "s.once", &to("@at 2009-11-10T23:00:00Z", "s.past"), "tea").await;
        eventually("the schedule has fired", async || counts(&nats).await == json!({ "s.past": 1 })).await;
        let made = last_on(&nats, "s.past").await;
        let names = ["Nats-Scheduler", "Nats-Schedule-Next", "Own", "Nats-Schedule", "Nats-Rollup"];
        assert_eq!(names.map(|name| header(&made, name)), [Some("s.once"), Some("purge"), Some("kept"), None, None]);

        send(&nats, "s.sensor", &[("Unit", "C")], "21").await;
        send(&nats, "s.beat", &to("@yearly", "s.never"), "").await;
        let sampling = [&to("@every 1s", "s.sample")[..], &[("Nats-Schedule-Source", "s.sensor")][..]].concat();
        assert_eq!(send(&nats, "s.beat", &sampling, "").await["error"], Value::Null);
        broker.reconfigure(1, "");
        broker.restart();
        let nats = async_nats::connect(&broker.nats).await.unwrap();
        let before = counts(&nats).await["s.sample"].clone();
        eventually("the schedule has fired", async || counts(&nats).await["s.sample"] != before).await;
        let made = last_on(&nats, "s.sample").await;
        assert_eq!((&made.payload[..], header(&made, "Unit")), (&b"21"[..], Some("C")));
        assert_eq!(counts(&nats).await["s.beat"], 1);

        send(&nats, "s.stop", &[("Nats-Schedule-Next", "purge"), ("Nats-Scheduler", "s.beat")], "").await;
        let left = counts(&nats).await;
        assert_eq!(left, json!({ "s.past": 1, "s.sensor": 1, "s.sample": left["s.sample"], "s.stop": 1 }));
    });
}

#[test]
fn a_bad_schedule_is_refused_with_nats_servers_number() {
    with_broker(1, "limits.scheduled = 1\n", async |broker, _| {
        let nats = with_stream(broker, true).await;
        let (hourly, target) = (("Nats-Schedule", "@hourly"), ("Nats-Schedule-Target", "s.out"));
        let purge = ("Nats-Schedule-Next", "purge");
        send(&nats, "s.plain", &[("Own", "1")], "").await;
        assert_eq!(send(&nats, "s.first", &[("Nats-Schedule", "@yearly"), target], "").await["seq"], 2);
        for (headers, expected) in [
            (vec![("Nats-Schedule", "* * * * *"), target], 10189),
            (vec![hourly], 10190),
            (vec![hourly, ("Nats-Schedule-Target", "s.*")], 10190),
            (vec![hourly, ("Nats-Schedule-Target", "s.job")], 10190),
            (vec![hourly, ("Nats-Schedule-Target", "elsewhere")], 10190),
            (vec![hourly, target, ("Nats-Schedule-TTL", "soon")], 10191),
            (vec![hourly, target, ("Nats-Schedule-TTL", "5m")], 10166),
            (vec![hourly, target, ("Nats-Rollup", "all")], 10192),
            (vec![hourly, target, ("Nats-Schedule-Source", "s.out")], 10203),
            (vec![hourly, target, ("Nats-Schedule-Time-Zone", "+02:00")], 10223),
            (vec![("Nats-Scheduler", "s.first")], 10212),
            (vec![purge, ("Nats-Scheduler", "s.plain")], 10212),
            (vec![hourly, target], 10077),
        ] {
            assert_eq!(send(&nats, "s.job", &headers, "").await["error"]["err_code"], expected, "{headers:?}");
        }
        assert_eq!(send(&nats, "s.first", &[("Nats-Schedule", "@yearly"), target], "").await["seq"], 3);
    });
}

#[test]
fn a_stream_without_schedules_refuses_one_and_takes_a_delayed_message() {
    with_broker(2, "", async |broker, _| {
        let nats = with_stream(broker, false).await;
        let schedule = [("Nats-Schedule", "@hourly"), ("Nats-Schedule-Target", "s.out")];
        assert_eq!(send(&nats, "s.job", &schedule, "").await["error"]["err_code"], 10188);
        let mut subscriber = nats.subscribe("s.later").await.unwrap();
        send(&nats, "s.later", &[("Corecast-Delay", "20ms"), ("Nats-Msg-Id", "a")], "").await;
        // The subscriber gets the message only once the stream has answered for it.
        futures_lite::StreamExt::next(&mut subscriber).await.unwrap();
        assert_eq!(counts(&nats).await, json!({ "s.later": 1 }));
        assert_eq!(send(&nats, "s.later", &[("Nats-Msg-Id", "a")], "").await["duplicate"], true);
    });
}
