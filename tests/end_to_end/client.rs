//! The Rust client against a real broker, over each carrier.

use std::time::Duration;

use corecast::address::Channel;
use corecast::client::{
    CloseReason, Closed, ConnectError, Disconnect, ErrorCode, Event, Events, FlushError, Headers, PublishError,
    RequestError, SubscribeError, Subscription,
};
use futures_lite::StreamExt;
use rustix::process::Signal;

use crate::carriers::with_carriers;
use crate::clients::connect;
use crate::harness::PATIENCE;

/// Ends a subscription, and gives each message that was on its way as `address payload`.
async fn drain(subscription: Subscription) -> Vec<String> {
    subscription.unsubscribe();
    subscription.map(|message| format!("{} {}", message.address(), message.payload().escape_ascii())).collect().await
}

async fn await_disconnect(events: &mut Events) -> Disconnect {
    let reason = |event| if let Event::Disconnected { reason, .. } = event { Some(reason) } else { None };
    events.find_map(reason).await.unwrap()
}

async fn await_connect(events: &mut Events) -> String {
    let server = |event| if let Event::Connected { server, .. } = event { Some(server) } else { None };
    events.find_map(server).await.unwrap()
}

#[test]
fn each_publishers_order_holds_and_all_subscribers_see_one_order() {
    with_carriers("", async |broker, client| {
        let subscriptions = [client.subscribe("feed").await, connect(broker).await.subscribe("feed.*").await];
        let mut publishers = tokio::task::JoinSet::new();
        for subject in ["feed.a", "feed.b"] {
            // The small buffer makes publishing wait again and again.
            let publisher = broker.options().send_buffer(1000).connect(&broker.url()).await.unwrap();
            publishers.spawn(async move {
                for number in 0..10_000 {
                    publisher.publish(subject, &number.to_string()).await.unwrap();
                }
                publisher.close().await.unwrap();
            });
        }
        publishers.join_all().await;

        let [first, second] = subscriptions.map(Result::unwrap);
        let seen = drain(first).await;
        assert!(seen == drain(second).await);
        for prefix in ["feed.a ", "feed.b "] {
            let numbers = seen.iter().filter_map(|line| line.strip_prefix(prefix)?.parse::<u32>().ok());
            assert!(numbers.eq(0..10_000));
        }
    });
}

#[test]
fn trees_exact_subjects_and_channels_each_get_their_own() {
    with_carriers("", async |_, client| {
        let tree = client.subscribe("abcd").await.unwrap();
        let exact = client.subscribe("abcd").exact().await.unwrap();
        let channels = client.subscribe_channels("abcd-f").await.unwrap();
        for subject in ["abcd", "abcd.e", "abcde"] {
            client.publish(subject, "s").await.unwrap();
        }
        for channel in ["abcd", "abcg"] {
            client.publish(channel.parse::<Channel>().unwrap(), "c").await.unwrap();
        }
        client.flush().await.unwrap();

        assert_eq!(drain(tree).await, ["abcd s", "abcd.e s"]);
        assert_eq!(drain(exact).await, ["abcd s"]);
        assert_eq!(drain(channels).await, ["abcd c"]);
    });
}

#[test]
fn a_message_arrives_with_its_headers_its_reply_address_and_its_publisher() {
    with_carriers("", async |broker, client| {
        let mut subscription = connect(broker).await.subscribe("行情").await.unwrap();
        let mut headers = Headers::new();
        headers.append("Trace", b"\xff1").unwrap();
        client.publish("行情.台積電", "580").headers(&headers).reply_to("desk.7").await.unwrap();

        let message = subscription.next().await.unwrap();
        assert_eq!(message.address().to_string(), "行情.台積電");
        assert_eq!((message.headers(), message.reply_to().unwrap().as_str()), (headers.as_ref(), "desk.7"));
        assert_eq!(Some(message.publisher()), client.connection_id());
        assert_eq!(message.into_payload(), "580");
    });
}

#[test]
fn payloads_from_empty_to_the_limit_arrive_and_a_larger_one_is_refused() {
    with_carriers("", async |_, client| {
        let mut subscription = client.subscribe("a").await.unwrap();
        let mut bytes = vec![0; client.max_payload() + 1];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        assert!(matches!(client.publish("a", &bytes).await, Err(PublishError::TooLarge { .. })));
        assert!(matches!(client.publish("a b", "").await, Err(PublishError::Subject(_))));

        for len in [0, 1, 70_000, client.max_payload(), 0] {
            client.publish("a", &bytes[..len]).await.unwrap();
            assert!(subscription.next().await.unwrap().payload() == &bytes[..len], "{len} bytes");
        }
    });
}

#[test]
fn each_job_goes_to_one_member_of_a_group() {
    with_carriers("", async |broker, client| {
        let mut workers = Vec::new();
        for _ in 0..3 {
            workers.push(connect(broker).await.subscribe("jobs").group("workers").await.unwrap());
        }
        let jobs: Vec<_> = (100..400).map(|job| job.to_string()).collect();
        for job in &jobs {
            client.publish("jobs", job).await.unwrap();
        }
        client.flush().await.unwrap();

        let mut done = Vec::new();
        for worker in workers {
            let share = drain(worker).await;
            assert!(!share.is_empty());
            done.extend(share.iter().map(|line| line.replace("jobs ", "")));
        }
        done.sort();
        assert_eq!(done, jobs);
    });
}

#[test]
fn concurrent_requests_each_get_their_own_answer() {
    with_carriers("", async |broker, client| {
        let service = connect(broker).await;
        let mut requests = service.subscribe("echo").await.unwrap();
        tokio::spawn(async move {
            while let Some(request) = requests.next().await {
                service.reply(&request, request.payload()).await.unwrap();
            }
        });

        let mut askers = tokio::task::JoinSet::new();
        for number in 0..200u8 {
            let client = client.clone();
            askers.spawn(async move { (number, client.request("echo", &[number]).timeout(PATIENCE).await) });
        }
        for (number, answer) in askers.join_all().await {
            assert_eq!(answer.unwrap().payload(), [number]);
        }
    });
}

#[test]
fn a_request_times_out_on_a_mute_subscriber_and_has_no_responders_once_that_is_dropped() {
    with_carriers("", async |_, client| {
        let (mute, brief) = (client.subscribe("service").await.unwrap(), Duration::from_millis(20));
        assert_eq!(client.request("service", "").timeout(brief).await, Err(RequestError::TimedOut(brief)));
        drop(mute);
        client.flush().await.unwrap();
        assert_eq!(client.request("service", "").timeout(PATIENCE).await, Err(RequestError::NoResponders));
    });
}

#[test]
fn a_subscription_that_is_not_read_holds_up_no_other_and_counts_what_it_missed() {
    with_carriers("", async |broker, client| {
        let options = broker.options().receive_buffer(10_000).subscription_limit(1_000_000);
        let subscriber = options.connect(&broker.url()).await.unwrap();
        let neglected = subscriber.subscribe("feed.bulk").allow_gaps().await.unwrap();
        let mut watched = subscriber.subscribe("feed.end").await.unwrap();
        for _ in 0..3000 {
            client.publish("feed.bulk", &[b'x'; 1000]).await.unwrap();
        }
        client.publish("feed.end", "").await.unwrap();

        watched.next().await.unwrap();
        let (id, missed) = (neglected.id(), neglected.missed());
        assert!(missed > 0);
        assert_eq!(drain(neglected).await.len() as u64 + missed, 3000);
        assert!(
            subscriber
                .events()
                .any(|event| matches!(event, Event::Missed { subscription, .. } if subscription == id))
                .await
        );
    });
}

#[test]
fn a_subscription_over_the_brokers_limit_is_refused() {
    with_carriers("limits.subscriptions = 1", async |_, client| {
        let _first = client.subscribe("a").await.unwrap();
        let error = client.subscribe("b").await.unwrap_err();
        assert!(matches!(&error, SubscribeError::Refused(refused) if refused.code == ErrorCode::LIMIT), "{error}");
    });
}

#[test]
fn after_a_restart_subscriptions_are_live_again_and_buffered_messages_arrive() {
    with_carriers("", async |broker, client| {
        let subscription = client.subscribe("a").await.unwrap();
        let (mut events, first_id) = (client.events(), client.connection_id());
        broker.signal(Signal::TERM);
        let reason = await_disconnect(&mut events).await;
        assert!(matches!(reason, Disconnect::Broker { reason: CloseReason::SHUTDOWN, .. }), "{reason}");

        client.publish("a", "buffered").await.unwrap();
        broker.restart();
        client.flush().await.unwrap();
        assert_eq!(await_connect(&mut events).await, broker.endpoint);
        assert!(client.connection_id() > first_id);
        assert_eq!(drain(subscription).await, ["a buffered"]);
    });
}

#[test]
fn a_loss_fails_one_flush_of_every_clone() {
    with_carriers("", async |broker, _| {
        let client = broker.options().send_buffer(1).connect(&broker.url()).await.unwrap();
        let (other, mut events) = (client.clone(), client.events());
        broker.signal(Signal::STOP);
        // The second finds room only once the first has gone to the socket.
        client.publish("a", "lost").await.unwrap();
        client.publish("a", "perhaps lost").await.unwrap();
        broker.restart();
        await_disconnect(&mut events).await;

        assert!(matches!(client.flush().await, Err(FlushError::Unconfirmed { count: 1..=2, .. })));
        assert_eq!((client.flush().await, client.clone().flush().await), (Ok(()), Ok(())));
        assert!(matches!(other.flush().await, Err(FlushError::Unconfirmed { .. })));
    });
}

#[test]
fn a_client_fails_over_to_its_second_server() {
    with_carriers("", async |standby, publisher| {
        let mut primary = standby.sibling();
        let urls = format!("{},{}", primary.url(), standby.url());
        let client = standby.options().connect(&urls).await.unwrap();
        let (mut subscription, mut events) = (client.subscribe("a").await.unwrap(), client.events());
        assert_eq!(await_connect(&mut events).await, primary.endpoint);

        primary.kill();
        assert_eq!(await_connect(&mut events).await, standby.endpoint);
        publisher.publish("a", "by the standby").await.unwrap();
        assert_eq!(subscription.next().await.unwrap().payload(), b"by the standby");

        let latecomer = standby.options().connect(&urls).await.unwrap();
        assert_eq!(await_connect(&mut latecomer.events()).await, standby.endpoint);
        assert!(matches!(standby.options().connect(&primary.url()).await, Err(ConnectError::Unreachable { .. })));
    });
}

#[test]
fn closing_ends_subscriptions_and_refuses_further_work() {
    with_carriers("", async |_, client| {
        let mut subscription = client.subscribe("a").await.unwrap();
        client.clone().close().await.unwrap();
        assert_eq!(subscription.next().await, None);
        assert_eq!(client.publish("a", "").await, Err(Closed::ByApplication.into()));
        assert_eq!(client.events().last().await.map(|event| matches!(event, Event::Closed { .. })), Some(true));
    });
}

#[test]
fn a_dropped_client_still_sends_what_it_buffered() {
    with_carriers("", async |broker, client| {
        let mut subscription = connect(broker).await.subscribe("a").await.unwrap();
        client.publish("a", "last words").await.unwrap();
        drop(client);
        assert_eq!(subscription.next().await.unwrap().payload(), b"last words");
    });
}
