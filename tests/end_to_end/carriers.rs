//! The ways in which the Rust client reaches a broker. Its tests run over each.

use corecast::client::Client;

use crate::clients::with_started;
use crate::harness::{Broker, shard_counts};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Carrier {
    pub scheme: &'static str,
    /// The listener that it needs beside the usual ones, by its name in the flag and in the `ready` line.
    pub listener: Option<&'static str>,
    /// Whether the broker is given a certificate, and the client its CA.
    pub is_secure: bool,
    /// Top-level keys of the config file.
    pub config: &'static str,
}

/// Stands in for guest.
const ANONYMOUS: &str = r#"
    anonymous.read = "0x01-0xff,*"
    anonymous.write = "0x01-0xff,*"
    anonymous.amqp."/" = { configure = ".*", write = ".*", read = ".*" }
"#;

pub const TCP: Carrier = Carrier { scheme: "corecast", listener: None, is_secure: false, config: "" };
pub const TLS: Carrier = Carrier { scheme: "corecast+tls", is_secure: true, ..TCP };
pub const WS: Carrier = Carrier { scheme: "corecast+ws", listener: Some("websocket"), config: ANONYMOUS, ..TCP };
pub const WSS: Carrier = Carrier { scheme: "corecast+wss", is_secure: true, ..WS };
pub const UDP: Carrier = Carrier { scheme: "corecast+udp", listener: Some("udp"), ..TCP };

const CARRIERS: &[Carrier] = &[TCP, TLS, WS, WSS, UDP];

/// Each carrier on many shards, and TCP on one too.
pub fn runs() -> impl Iterator<Item = (Carrier, usize)> {
    let [one, many] = shard_counts();
    [(TCP, one)].into_iter().chain(CARRIERS.iter().map(move |&carrier| (carrier, many)))
}

/// Runs `test` over each carrier, with a broker and a client of it.
pub fn with_carriers(config: &str, test: impl AsyncFn(&mut Broker, Client)) {
    for (carrier, shards) in runs() {
        eprintln!("over {}, on {shards} shard(s)", carrier.scheme);
        with_started(Broker::over(carrier, shards, config), &test);
    }
}
