//! Users and their rights, in all three protocols.

mod actor;
mod amqp;
mod bindings;
mod changes;
mod inboxes;
mod logins;
mod roles;
mod streams;
mod table;

use corecast::client::Client;
use serde_json::{Value, json};

use crate::clients::with_brokers;
use crate::harness::Broker;
use crate::http::{ADMIN, Api};

/// Every user's but the administrator's.
const PASSWORD: &str = "open-sesame";

/// A broker with an administrator, who is connected.
pub struct Site<'a> {
    broker: &'a mut Broker,
    api: Api,
    admin: Client,
}

impl Site<'_> {
    fn add(&self, name: &str, mut fields: Value) {
        (fields["name"], fields["password"]) = (json!(name), json!(PASSWORD));
        self.api.add_user(fields);
    }

    async fn client(&self, name: &str) -> Client {
        Client::connect(&format!("corecast://{name}:{PASSWORD}@{}", self.broker.address)).await.unwrap()
    }

    /// Gives the administrator a new connection.
    async fn restart(&mut self) {
        self.broker.restart();
        self.admin = connect_admin(self.broker).await;
    }

    /// As the administrator.
    async fn publish(&self, subjects: &[&str]) {
        for subject in subjects {
            self.admin.publish(*subject, subject).await.unwrap();
        }
        self.admin.flush().await.unwrap();
    }
}

async fn connect_admin(broker: &Broker) -> Client {
    Client::connect(&format!("corecast://{}:{}@{}", ADMIN.0, ADMIN.1, broker.address)).await.unwrap()
}

/// Runs `test` once for each shard count.
fn with_sites(config: &str, test: impl AsyncFn(&mut Site<'_>)) {
    with_brokers(config, async |broker, guest| {
        guest.close().await.unwrap();
        let (api, admin) = (Api::of(broker).add_administrator(), connect_admin(broker).await);
        test(&mut Site { broker, api, admin }).await;
    });
}

/// Checks that something was refused, and that the reason has `cause` in it.
#[track_caller]
fn assert_refused<T>(result: Result<T, impl ToString>, cause: &str) {
    let reason = result.err().unwrap_or_else(|| panic!("expected {cause:?}, and it worked")).to_string();
    assert!(reason.contains(cause), "expected {cause:?} in {reason:?}");
}
