//! Who gets in.

use corecast::client::Client;
use rustix::process::Signal;
use serde_json::json;

use super::actor::{Actor, PROTOCOLS, Protocol};
use super::{PASSWORD, assert_refused, with_sites};
use crate::clients::{declare, drain, eventually, store, with_brokers};
use crate::http::Api;
use crate::nats::Telnet;

#[test]
fn guest_gets_in_until_there_is_an_administrator_and_a_user_of_that_name_takes_its_durables() {
    with_brokers("", async |broker, client| {
        declare(&client, "old", "feeds").await;
        store(&client, "feeds.a", ["kept"]).await;
        Api::of(broker).add_user(json!({ "name": "ann", "password": PASSWORD }));
        let mut guests = Vec::new();
        for protocol in PROTOCOLS {
            guests.push(Actor::log_in(broker, protocol, "guest", "guest").await.unwrap());
            guests.push(Actor::log_in(broker, protocol, "", "").await.unwrap());
        }
        let api = Api::of(broker).add_administrator();
        for guest in guests {
            assert!(!guest.farewell().await.is_empty());
        }
        for protocol in PROTOCOLS {
            assert!(Actor::log_in(broker, protocol, "guest", "guest").await.is_err());
            assert!(Actor::log_in(broker, protocol, "", "").await.is_err());
        }
        let mut silent = Telnet::open(broker);
        silent.send("SUB feeds.a 1\r\n");
        assert_eq!(silent.line(), "-ERR 'Authorization Violation'\r\n");

        api.add_user(json!({ "name": "guest", "password": PASSWORD, "read": "feeds" }));
        let url = format!("corecast://guest:{PASSWORD}@{}", broker.address);
        assert_eq!(drain(&Client::connect(&url).await.unwrap(), "old", "feeds").await, ["kept"]);
    });
}

#[test]
fn an_unknown_user_and_a_wrong_password_get_the_same_words_and_no_password_is_logged() {
    with_sites("", async |site| {
        site.add("ann", json!({}));
        for protocol in PROTOCOLS {
            let unknown = Actor::log_in(site.broker, protocol, "my-secret", PASSWORD).await.err().unwrap();
            assert_eq!(Actor::log_in(site.broker, protocol, "ann", "my-secret").await.err(), Some(unknown));
        }
        Actor::log_in(site.broker, Protocol::Native, "ann", PASSWORD).await.unwrap();
        for port in [&site.broker.nats, &site.broker.amqp, &site.broker.http] {
            assert!(Client::connect(&format!("corecast://ann:my-secret@{port}")).await.is_err());
        }
        site.admin.close().await.unwrap();
        site.broker.stop();
        let log: String = site.broker.rest_of_log().collect();
        assert!(log.contains("a login as \"ann\" has failed"), "{log}");
        assert!(!log.contains("secret") && !log.contains(PASSWORD), "{log}");
    });
}

#[test]
fn a_new_password_replaces_the_old_and_leaves_open_connections_alone() {
    with_sites("", async |site| {
        site.add("ann", json!({ "write": "orders" }));
        let mut ann = Actor::log_in(site.broker, Protocol::Native, "ann", PASSWORD).await.unwrap();
        site.api.change_user("ann", json!({ "password": "another" }));
        assert!(Actor::log_in(site.broker, Protocol::Native, "ann", PASSWORD).await.is_err());
        Actor::log_in(site.broker, Protocol::Native, "ann", "another").await.unwrap();
        ann.publish("orders", None).await.unwrap();
    });
}

#[test]
fn a_users_cap_counts_its_connections_in_all_protocols_and_on_all_shards() {
    with_sites("", async |site| {
        site.add("ann", json!({ "max_connections": 3 }));
        let mut open = Vec::new();
        for protocol in PROTOCOLS {
            open.push(Actor::log_in(site.broker, protocol, "ann", PASSWORD).await.unwrap());
        }
        let signs = ["user connection limit (3)", "maximum connections exceeded", "user connection limit (3)"];
        for (protocol, sign) in PROTOCOLS.into_iter().zip(signs) {
            assert_refused(Actor::log_in(site.broker, protocol, "ann", PASSWORD).await, sign);
        }
        open.remove(0);
        eventually("there is room", async || Actor::log_in(site.broker, Protocol::Nats, "ann", PASSWORD).await.is_ok())
            .await;
    });
}

#[test]
fn anonymous_clients_have_the_lists_of_the_config_file_for_as_long_as_it_says_so() {
    with_sites("[anonymous]\nread = 'public'", async |site| {
        let mut open = Vec::new();
        for protocol in PROTOCOLS {
            let mut anyone = Actor::log_in(site.broker, protocol, "", "").await.unwrap();
            anyone.listen("public.>").await.unwrap();
            assert_refused(anyone.listen("private").await, "user \"anonymous\" may not subscribe");
            assert_refused(anyone.publish("public.a", None).await, "it may write nothing");
            assert!(Actor::log_in(site.broker, protocol, "anonymous", "any").await.is_err());
            open.push(anyone);
        }
        site.broker.reconfigure(1, "");
        site.broker.signal(Signal::HUP);
        site.broker.await_log("reloaded");
        for anyone in open {
            assert!(!anyone.farewell().await.is_empty());
        }
        assert_refused(Actor::log_in(site.broker, Protocol::Native, "", "").await, "needs a user and a password");
    });
}
