//! The HTTP API, and the commands on top of it.

mod amqp;
mod backlogs;
mod commands;
mod connections;
mod definitions;
mod guards;
pub mod metrics;
mod monitors;
mod operating;
mod policies;
mod rabbitmq;
mod rabbitmq_policies;
mod rabbitmq_rights;
mod scheduled;
mod sessions;
mod subjects;
mod users;

use corecast::client::Client;
use serde_json::Value;
use tokio::runtime::Runtime;

use crate::harness::Broker;
use crate::http::Api;

/// Whether the native protocol takes this login.
fn gets_in(broker: &Broker, name: &str, password: &str) -> bool {
    let url = format!("corecast://{name}:{password}@{}", broker.address);
    Runtime::new().unwrap().block_on(Client::connect(&url)).is_ok()
}

/// One field of each item on a page of a list.
#[track_caller]
fn column(api: &Api, path: &str, key: &str) -> Value {
    api.get(path).ok()["items"].as_array().unwrap().iter().map(|item| item[key].clone()).collect()
}

fn export(api: &Api) -> Value {
    api.get("/api/definitions").ok()
}

#[track_caller]
fn import(api: &Api, file: impl ToString) -> Value {
    api.call("POST", "/api/definitions", file).ok()
}

/// How many definitions an import has added or changed.
fn changes(report: &Value) -> u64 {
    report["changed"].as_object().unwrap().values().map(|count| count.as_u64().unwrap()).sum()
}

fn skipped(report: &Value) -> Vec<String> {
    let line = |it: &Value| ["what", "why"].map(|key| it[key].as_str().unwrap()).join(": ");
    report["skipped"].as_array().unwrap().iter().map(line).collect()
}

#[track_caller]
fn items(api: &Api, path: &str) -> Vec<Value> {
    api.get(path).ok()["items"].as_array().unwrap().clone()
}
