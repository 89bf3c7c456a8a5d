//! Queues and persistence for NATS clients.

use async_nats::HeaderMap;
use futures_lite::StreamExt;

use crate::clients::*;

pub fn headers(pairs: &[(&str, &str)]) -> HeaderMap {
    let mut headers = HeaderMap::new();
    pairs.iter().for_each(|&(name, value)| headers.insert(name, value));
    headers
}

#[test]
fn the_reply_acknowledges_a_persistent_message_or_refuses_it() {
    with_brokers(r#"policy = [{ subjects = "orders", max_messages = 2 }]"#, async |broker, client| {
        declare(&client, "d", "orders").await;
        let nats = async_nats::connect(&broker.nats).await.unwrap();
        for (id, expected) in [("a", "\"backlogs\":1"), ("a", "\"backlogs\":1"), ("b", "\"backlogs\":1"), ("c", "full")]
        {
            let headers = headers(&[("Corecast-Persistent", "true"), ("Nats-Msg-Id", id)]);
            let reply = nats.request_with_headers("orders", headers, id.into()).await.unwrap();
            assert!(str::from_utf8(&reply.payload).unwrap().contains(expected), "{reply:?}");
        }
        let client = restart(broker).await;
        assert_eq!(held(&client, "d").await, 2);
        let stored = take(&mut client.subscribe("orders").durable("d").await.unwrap(), 2).await;
        assert_eq!(Vec::from_iter(stored.iter().map(text)), ["a", "b"]);
        assert!(stored[0].choices().is_persistent() && stored[0].reply_to().is_none());
    });
}

#[test]
fn sending_a_queue_message_to_a_nats_subscriber_settles_it() {
    with_brokers(r#"policy = [{ subjects = "jobs", auto_ack = true }]"#, async |broker, client| {
        let nats = async_nats::connect(&broker.nats).await.unwrap();
        for (payload, priority) in [("low", "1"), ("high", "9")] {
            let choices =
                [("Corecast-Queue", "true"), ("Corecast-Persistent", "true"), ("Corecast-Priority", priority)];
            nats.request_with_headers("jobs.a", headers(&choices), payload.into()).await.unwrap();
        }
        let mut jobs = nats.subscribe("jobs.*").await.unwrap();
        let high = jobs.next().await.unwrap();
        assert_eq!(high.headers.unwrap().get("Corecast-Priority").unwrap().as_str(), "9");
        assert_eq!(jobs.next().await.unwrap().payload, "low");

        let mut native = client.subscribe("jobs").await.unwrap();
        enqueue(&client, "jobs.a", numbered(10, 1)).await;
        consume(&mut native, 5).await;
        assert_eq!((&mut jobs).take(5).count().await, 5);
        client.flush().await.unwrap();
        drop((jobs, native, nats));
        broker.stop();

        let client = restart(broker).await;
        enqueue(&client, "jobs.a", ["end"]).await;
        assert_eq!(consume(&mut client.subscribe("jobs").await.unwrap(), 1).await, ["end"]);
    });
}
