//! `corecast tail`

use corecast::address::Channel;
use corecast::client::RequestError;
use serde_json::Value;

use crate::clients::*;
use crate::tool::Tool;

#[test]
fn it_shows_all_that_passes_on_one_line_each_and_takes_nothing() {
    with_brokers("", async |broker, client| {
        let mut worker = client.subscribe("a.job").await.unwrap();
        let tails = [(); 3].map(|()| Tool::start(broker, "tail a --count 4").subscribed());
        client.publish("a.plain", b"two\nlines \\ \x1b \xff \xe9\x9b\xbb").await.unwrap();
        enqueue(&client, "a.job", ["transient"]).await;
        client.publish("a.waiting", "persistent").queue().persistent().await.unwrap();
        assert!(matches!(client.request("a.ask", "anyone?").await, Err(RequestError::NoResponders)));

        for lines in tails.map(Tool::succeeds) {
            let (times, rest): (Vec<_>, Vec<_>) = lines.iter().map(|line| line.split_once(' ').unwrap()).unzip();
            assert!(times.iter().all(|time| humantime::parse_rfc3339(time).is_ok()), "{times:?}");
            assert_eq!(
                rest,
                [r"a.plain two\nlines \\ \x1b \xff 電", "a.job transient", "a.waiting persistent", "a.ask anyone?"]
            );
        }
        assert_eq!(consume(&mut worker, 1).await, ["transient"]);
        let waiting = client.subscribe("a.waiting").await.unwrap().next().await.unwrap();
        assert_eq!((text(&waiting), waiting.is_redelivery()), ("persistent".into(), false));
    });
}

#[test]
fn it_is_no_receiver_for_pub_and_leaves_other_subscribers_as_they_were() {
    with_brokers("", async |broker, client| {
        let tail = Tool::start(broker, "tail * --count 3").subscribed();
        Tool::start(broker, "pub a nobody --persistent").fails_with("reached no subscriber");
        let mut watcher = client.subscribe("*").await.unwrap();
        enqueue(&client, "a", ["job"]).await;
        client.publish("a", "plain").await.unwrap();
        assert_eq!((tail.succeeds().len(), consume(&mut watcher, 1).await), (3, vec!["plain".into()]));
    });
}

#[test]
fn its_json_has_the_time_and_can_be_published_again() {
    with_brokers("", async |broker, client| {
        let tail = Tool::start(broker, "tail news --channel --json --count 1").subscribed();
        client.publish("news".parse::<Channel>().unwrap(), "hello").qos(4).await.unwrap();
        let line = tail.succeeds().remove(0);
        let json: Value = serde_json::from_str(&line).unwrap();
        assert!(humantime::parse_rfc3339(json["time"].as_str().unwrap()).is_ok() && json["qos"] == 4, "{json}");

        let mut news = client.subscribe_channels("news").await.unwrap();
        Tool::start(broker, "pub --json").feed(line).succeeds();
        assert_eq!(consume(&mut news, 1).await, ["hello"]);
        assert!(Tool::start(broker, "tail news --idle-exit 50ms").subscribed().succeeds().is_empty());
    });
}
