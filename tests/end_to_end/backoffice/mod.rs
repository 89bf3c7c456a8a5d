//! The HTTP API, and the commands on top of it.

mod commands;
mod definitions;
mod guards;
mod metrics;
mod operating;
mod rabbitmq;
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
