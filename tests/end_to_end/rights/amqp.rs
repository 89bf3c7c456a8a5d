//! RabbitMQ's configure, write and read patterns.

use futures_lite::StreamExt;
use lapin::BasicProperties;
use serde_json::{Value, json};

use super::{PASSWORD, Site, with_sites};
use crate::amqp::peer::{ExchangeDeclareOptions, Peer, QueueDeclareOptions, assert_refused, durable_exchange, table};
use crate::clients::store;
use crate::http::ADMIN;

fn patterns(configure: &str, write: &str, read: &str) -> Value {
    json!({ "amqp": { "/": { "configure": configure, "write": write, "read": read } } })
}

async fn open(site: &Site<'_>, (user, password): (&str, &str), host: &str) -> lapin::Result<Peer> {
    Peer::open(&format!("amqp://{user}:{password}@{}/{host}", site.broker.amqp)).await
}

/// Does what some words say, on a new channel.
async fn act(peer: &Peer, action: &str) -> lapin::Result<()> {
    let (peer, durable) = (peer.sibling().await, QueueDeclareOptions::durable());
    match Vec::from_iter(action.split(' '))[..] {
        ["queue", name, ref arguments @ ..] => peer.queue_with(name, durable, &arguments.join(" ")).await,
        ["exchange", name, ref rest @ ..] => {
            peer.exchange_with(name, "fanout", durable_exchange(), &rest.join(" ")).await
        }
        ["find-queue", name] => peer.queue_with(name, durable.passive(), "").await,
        ["find-exchange", name] => {
            peer.exchange_with(name, "fanout", ExchangeDeclareOptions { passive: true, ..durable_exchange() }, "").await
        }
        ["delete-queue", name] => peer.queue_delete(name.into(), Default::default()).await.map(drop),
        ["delete-exchange", name] => peer.exchange_delete(name.into(), Default::default()).await,
        ["bind", queue, from] => peer.bind_with(queue, from, "", "").await,
        ["unbind", queue, from] => peer.queue_unbind(queue.into(), from.into(), "".into(), table("")).await,
        ["link", to, from] => {
            peer.exchange_bind(to.into(), from.into(), "".into(), Default::default(), table("")).await
        }
        ["unlink", to, from] => {
            peer.exchange_unbind(to.into(), from.into(), "".into(), Default::default(), table("")).await
        }
        ["get", queue] => peer.basic_get(queue.into(), Default::default()).await.map(drop),
        ["consume", queue] => {
            peer.basic_consume(queue.into(), "".into(), Default::default(), table("")).await.map(drop)
        }
        ["purge", queue] => peer.queue_purge(queue.into(), Default::default()).await.map(drop),
        ["publish", exchange] => {
            peer.confirm_select(Default::default()).await?;
            peer.send(exchange, "w", "", Default::default()).await.await.map(drop)
        }
        _ => panic!("{action} is no action"),
    }
}

#[test]
fn each_method_needs_the_rights_that_it_needs_on_rabbitmq() {
    with_sites("", async |site| {
        // A name says which rights there are to it.
        site.add("ann", patterns("^[crw]*c", "^[crw]*w", "^[crw]*r"));
        let (admin, ann) =
            (open(site, ADMIN, "%2f").await.unwrap(), open(site, ("ann", PASSWORD), "%2f").await.unwrap());
        for name in ["r", "w", "rw"] {
            admin.queue(name, "").await;
            admin.exchange(name, "fanout").await;
        }
        for (action, refusal) in [
            ("queue c", ""),
            ("queue rw", "configure access to queue 'rw' in vhost '/' refused for user 'ann'"),
            ("queue cr x-dead-letter-exchange=w", ""),
            ("queue cw x-dead-letter-exchange=w", "read access to queue 'cw'"),
            ("queue crw x-dead-letter-exchange=r", "write access to exchange 'r'"),
            ("queue crw x-dead-letter-exchange=", "write access to exchange 'amq.default'"),
            ("queue crw x-dead-letter-exchange=amq.subjects", "write access to exchange 'amq.subjects'"),
            ("exchange c", ""),
            ("exchange rw", "configure access to exchange 'rw'"),
            ("exchange cr alternate-exchange=w", ""),
            ("exchange cw alternate-exchange=w", "read access to exchange 'cw'"),
            ("exchange crw alternate-exchange=r", "write access to exchange 'r'"),
            ("bind w r", ""),
            ("bind r r", "write access to queue 'r'"),
            ("bind w w", "read access to exchange 'w'"),
            ("unbind w r", ""),
            ("unbind r r", "write access to queue 'r'"),
            ("unbind w w", "read access to exchange 'w'"),
            ("link w r", ""),
            ("link r rw", "write access to exchange 'r'"),
            ("unlink rw w", "read access to exchange 'w'"),
            ("publish w", ""),
            ("publish r", "write access to exchange 'r'"),
            ("publish missing", "write access to exchange 'missing'"),
            ("publish ", "write access to exchange 'amq.default'"),
            ("get r", ""),
            ("get w", "read access to queue 'w'"),
            ("consume w", "read access to queue 'w'"),
            ("purge r", ""),
            ("purge w", "read access to queue 'w'"),
            ("delete-queue c", ""),
            ("delete-queue rw", "configure access to queue 'rw'"),
            ("delete-exchange c", ""),
            ("delete-exchange rw", "configure access to exchange 'rw'"),
        ] {
            eprintln!("{action}");
            let outcome = act(&ann, action).await;
            if refusal.is_empty() { outcome.unwrap() } else { assert_refused(outcome, 403, refusal) }
        }
        assert_eq!(admin.count("w").await, 0);
        assert!(ann.offer("w", "", "", BasicProperties::default().with_user_id("ann".into())).await);
        let forged = ann.send("w", "", "", BasicProperties::default().with_user_id("guest".into())).await;
        assert_refused(forged.await, 406, "authenticated user was 'ann'");
    });
}

#[test]
fn the_rights_to_a_dead_letter_or_alternate_exchange_are_needed_only_to_make_what_has_one() {
    with_sites("", async |site| {
        site.add("ann", patterns("^c", "", ""));
        let (admin, ann) =
            (open(site, ADMIN, "%2f").await.unwrap(), open(site, ("ann", PASSWORD), "%2f").await.unwrap());
        for declaration in ["queue c x-dead-letter-exchange=x", "exchange c alternate-exchange=x"] {
            assert_refused(act(&ann, declaration).await, 403, "read access");
            act(&admin, declaration).await.unwrap();
            act(&ann, declaration).await.unwrap();
            assert_refused(act(&ann, &format!("{declaration}2")).await, 406, "inequivalent arg");
        }
    });
}

#[test]
fn a_passive_declare_needs_any_one_right_whether_or_not_the_name_is_in_use() {
    with_sites("", async |site| {
        site.add("ann", patterns("^c$", "^w$", "^r$"));
        let (admin, ann) =
            (open(site, ADMIN, "%2f").await.unwrap(), open(site, ("ann", PASSWORD), "%2f").await.unwrap());
        for kind in ["queue", "exchange"] {
            act(&admin, &format!("{kind} other")).await.unwrap();
            for name in ["other", "missing"] {
                let refusal = format!("configure access to {kind} '{name}' in vhost '/' refused for user 'ann'");
                assert_refused(act(&ann, &format!("find-{kind} {name}")).await, 403, &refusal);
            }
            for name in ["c", "w", "r"] {
                assert_refused(act(&ann, &format!("find-{kind} {name}")).await, 404, "NOT_FOUND");
                act(&admin, &format!("{kind} {name}")).await.unwrap();
                act(&ann, &format!("find-{kind} {name}")).await.unwrap();
            }
        }
        act(&ann, "find-exchange amq.subjects").await.unwrap();
        act(&ann, "find-queue amq.rabbitmq.reply-to").await.unwrap();
    });
}

#[test]
fn neither_dead_letters_nor_an_alternate_exchange_lead_past_the_write_list() {
    with_sites("", async |site| {
        site.add("ann", patterns(".*", ".*", ".*"));
        let (ann, mut seen) =
            (open(site, ("ann", PASSWORD), "%2f").await.unwrap(), site.admin.subscribe("w").await.unwrap());
        for actions in [
            ["queue q x-message-ttl=0 x-dead-letter-exchange=amq.subjects", "bind q amq.fanout", "publish amq.fanout"],
            ["exchange x alternate-exchange=amq.subjects", "publish x", "link amq.subjects amq.fanout"],
        ] {
            for action in actions {
                // Each is refused, or leads nowhere.
                _ = act(&ann, action).await;
            }
        }
        ann.sibling().await.queue("settled", "").await;
        site.publish(&["w.last"]).await;
        assert_eq!(seen.next().await.unwrap().payload(), b"w.last");
    });
}

#[test]
fn a_change_of_rights_cancels_consumers_and_closes_connections_to_a_host_that_is_taken_away() {
    with_sites(r#"virtual_hosts = ["other"]"#, async |site| {
        site.add("ann", patterns(".*", ".*", ".*"));
        assert_refused(
            open(site, ("ann", PASSWORD), "other").await,
            530,
            "access to vhost 'other' refused for user 'ann'",
        );
        let ann = open(site, ("ann", PASSWORD), "%2f").await.unwrap();
        ann.queue("lost", "").await;
        ann.queue("kept", "").await;
        let (mut lost, mut kept) = (ann.consume("lost", "").await, ann.consume("kept", "").await);
        act(&ann, "publish amq.direct").await.unwrap();

        site.api.change_user("ann", patterns("", "^amq.default$", "^kept$"));
        assert!(lost.next().await.is_none());
        assert_refused(act(&ann, "publish amq.direct").await, 403, "write access");
        ann.publish("", "kept", ["still"]).await;
        assert_eq!(kept.next().await.unwrap().unwrap().data, b"still");

        site.api.change_user("ann", json!({ "amqp": { "/": null } }));
        assert_refused(kept.next().await.unwrap(), 320, "no longer valid");
    });
}

#[test]
fn a_binding_to_the_bridge_collects_only_while_its_maker_may_read_it_even_after_a_restart() {
    with_sites("", async |site| {
        site.add("ann", patterns(".*", ".*", ".*"));
        site.api.change_user("ann", json!({ "read": "feeds" }));
        let ann = open(site, ("ann", PASSWORD), "%2f").await.unwrap();
        ann.queue("q", "").await;
        ann.bind("q", "amq.subjects", "feeds.#").await;
        site.api.change_user("ann", json!({ "read": "-" }));
        site.restart().await;
        store(&site.admin, "feeds.a", ["unseen"]).await;
        site.api.change_user("ann", json!({ "read": "*" }));
        store(&site.admin, "feeds.a", ["seen"]).await;
        let admin = open(site, ADMIN, "%2f").await.unwrap();
        assert_eq!(admin.await_get("q").await.data, b"seen");

        admin.unbind("q", "amq.subjects", "feeds.#").await;
        assert_eq!(site.admin.publish("feeds.a", "").persistent().await.unwrap().backlogs, 0);

        open(site, ("ann", PASSWORD), "%2f").await.unwrap().bind("q", "amq.subjects", "feeds.#").await;
        admin.bind("q", "amq.subjects", "feeds.#").await;
        site.api.call("DELETE", "/api/users/ann", "").ok();
        assert_eq!(site.api.get("/api/bindings?source=amq.subjects").ok()["total"], 1);
    });
}

#[test]
fn consuming_the_queue_messages_of_subjects_goes_by_the_read_list() {
    with_sites("", async |site| {
        let mut rights = patterns("", "", ".*");
        rights["read"] = json!("jobs.mine");
        site.add("ann", rights);
        let peer = open(site, ("ann", PASSWORD), "%2f").await.unwrap();
        act(&peer, "consume amq.subjects.jobs.mine.#").await.unwrap();
        super::assert_refused(act(&peer, "consume amq.subjects.jobs.#").await, "ACCESS_REFUSED");
    });
}
