//! The HTTP API, and the commands on top of it.

mod users;

use corecast::client::Client;
use tokio::runtime::Runtime;

use crate::harness::Broker;

/// Whether the native protocol takes this login.
fn gets_in(broker: &Broker, name: &str, password: &str) -> bool {
    let url = format!("corecast://{name}:{password}@{}", broker.address);
    Runtime::new().unwrap().block_on(Client::connect(&url)).is_ok()
}
