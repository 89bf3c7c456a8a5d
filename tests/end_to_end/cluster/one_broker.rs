//! Whatever is made on one node is there on the others.

use std::fs;

use corecast::client::{Client, ErrorCode};
use serde_json::{Value, json};

use super::{Cluster, ask, peer_address};
use crate::amqp::peer::Peer;
use crate::clients::*;
use crate::harness::{Broker, PATIENCE};
use crate::http::Api;
use crate::tool::Tool;

/// This many families or queues give every node some.
const SPREAD: usize = 12;

fn families(rest: &str) -> Vec<String> {
    (0..SPREAD).map(|family| format!("f{family}.{rest}")).collect()
}

async fn subjects_keep_one_publishers_order_and_their_last_values([a, b, c]: &[Client; 3]) {
    let mut subscriptions = [b.subscribe("*.tick").await.unwrap(), c.subscribe("*.tick").await.unwrap()];
    let sent = numbered(3000, 8);
    for (payload, subject) in sent.iter().zip(families("tick").iter().cycle()) {
        a.publish(subject.as_str(), payload).await.unwrap();
    }
    for subscription in &mut subscriptions {
        assert!(take(subscription, sent.len()).await.iter().map(text).eq(sent.iter().cloned()));
    }

    for subject in families("quote") {
        b.publish(subject.as_str(), "last").latest().await.unwrap();
    }
    b.flush().await.unwrap();
    let (mut quotes, mut values) = (c.subscribe("*.quote").last_values().await.unwrap(), Vec::new());
    while let Some(quote) = quotes.next_last_value().await {
        values.push(text(&quote));
    }
    assert_eq!(values, ["last"; SPREAD]);
}

async fn a_group_shares_messages_and_a_request_is_answered([a, b, c]: &[Client; 3]) {
    let (join, sent) = (async |it: &Client| it.subscribe("job").group("workers").await.unwrap(), numbered(200, 8));
    let mut members = [join(a).await, join(b).await];
    for payload in &sent {
        c.publish("job", payload).await.unwrap();
    }
    c.flush().await.unwrap();
    let mut shares = [Vec::new(), Vec::new()];
    while shares.concat().len() < sent.len() {
        let [first, second] = &mut members;
        tokio::select! {
            job = first.next() => shares[0].push(text(&job.unwrap())),
            job = second.next() => shares[1].push(text(&job.unwrap())),
        }
    }
    let mut all = shares.concat();
    all.sort();
    assert!(all == sent && !shares.iter().any(Vec::is_empty), "{shares:?}");

    let mut requests = a.subscribe("service").await.unwrap();
    for client in [b, c] {
        let answer = async { a.reply(&requests.next().await.unwrap(), "answer").await.unwrap() };
        let (reply, ()) = tokio::join!(async { client.request("service", "question").await }, answer);
        assert_eq!(text(&reply.unwrap()), "answer");
    }
}

async fn amqp_queues_take_and_give_messages(nodes: &[Broker]) {
    let [a, b, c] = [Peer::connect(&nodes[0]).await, Peer::connect(&nodes[1]).await, Peer::connect(&nodes[2]).await];
    a.exchange("all", "fanout").await;
    for queue in families("queue") {
        a.queue(&queue, "").await;
        b.bind(&queue, "all", "").await;
    }
    c.publish("all", "", ["first", "second"]).await;
    for queue in families("queue") {
        assert_eq!(a.drain(&queue).await, ["first", "second"]);
    }
}

async fn a_stream_and_a_policy_hold([a, b, c]: &[Client; 3], api: &Api) {
    let config = json!({ "name": "history", "subjects": families("event") });
    assert_eq!(ask(a, "$JS.API.STREAM.CREATE.history", config).await["error"], Value::Null);
    for subject in families("event") {
        store(b, &subject, [&subject]).await;
    }
    let mut reader = c.replay("*.event").stream("history").await.unwrap();
    for subject in families("event") {
        assert_eq!(reader.next().await.unwrap().unwrap().payload(), subject.as_bytes());
    }

    declare(b, "billing", "*.order").await;
    for subject in families("order") {
        store(a, &subject, ["kept"]).await;
    }
    api.call("PUT", "/api/policies", json!({ "subjects": "*.order", "max_messages": 1 })).ok();
    assert_eq!(refusal_code(c.publish("f0.order", "refused").persistent().await), ErrorCode::BACKLOG_FULL);
}

#[tokio::test(flavor = "multi_thread")]
async fn three_nodes_are_one_broker() {
    let cluster = Cluster::found(2, SMALL_SEGMENTS).await;
    let nodes = &cluster.nodes;
    let named = async |place: usize| nodes[place].options().name("desk").connect(&nodes[place].url()).await.unwrap();
    let run = async {
        let clients = [named(0).await, named(1).await, named(2).await];
        subjects_keep_one_publishers_order_and_their_last_values(&clients).await;
        a_group_shares_messages_and_a_request_is_answered(&clients).await;
        amqp_queues_take_and_give_messages(nodes).await;
        a_stream_and_a_policy_hold(&clients, &Api::of(&nodes[0])).await;
        clients
    };
    let _clients = tokio::time::timeout(PATIENCE, run).await.expect("every message comes");

    for api in nodes.iter().map(Api::of) {
        let connections = api.get("/api/connections?search=desk").ok()["items"].take();
        let mut places = Vec::from_iter(connections.as_array().unwrap().iter().map(|it| it["node"].as_str().unwrap()));
        places.sort_unstable();
        assert_eq!(places, Vec::from_iter(nodes.iter().map(peer_address)));
        assert_eq!(api.get("/api/backlogs?kind=amqp").ok()["total"], SPREAD);
        assert_eq!(api.get("/api/backlogs?name=billing").ok()["items"][0]["waiting"], SPREAD);
    }

    Api::of(&nodes[1]).add_user(json!({ "name": "ann", "password": "secret" }));
    let log_in = async |password| Client::connect(&format!("corecast://ann:{password}@{}", nodes[2].address)).await;
    assert!(log_in("secret").await.is_ok() && log_in("wrong").await.is_err());

    let mut single = Broker::with_config(1, SMALL_SEGMENTS);
    single.kill();
    fs::remove_dir_all(single.data_dir()).unwrap();
    let outcome = Tool::start(&nodes[2], &format!("backup {}", single.data_dir().display())).finish();
    assert_eq!(outcome.code, Some(0), "{outcome:?}");
    let client = restart(&mut single).await;
    assert_eq!(drain(&client, "billing", "*.order").await, ["kept"; SPREAD]);
    assert_eq!(ask(&client, "$JS.API.STREAM.INFO.history", json!({})).await["state"]["messages"], SPREAD);
}
