//! Writes INFO and reads CONNECT. Neither changes the connection.

use serde_json::{Map, Value, json};

use crate::broker::{Broker, Node};
use crate::message::ConnectionId;
use crate::protocol::conversation::Endpoints;
use crate::transport::tls::Tls;
use crate::wire::nats::{COMPATIBLE_VERSION, PARSER_ERROR};

/// The options that a client sets in CONNECT. The defaults are nats-server's.
#[derive(Clone, Copy)]
pub struct Options {
    pub verbose: bool,
    pub pedantic: bool,
    pub echo: bool,
    pub headers: bool,
    pub no_responders: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { verbose: true, pedantic: true, echo: true, headers: false, no_responders: false }
    }
}

/// What a client says in CONNECT.
#[derive(Default)]
pub struct Connect {
    pub options: Options,
    pub name: Option<String>,
    pub user: String,
    pub password: String,
}

/// Gives the INFO for a client that is turned away. The client decides by it whether to send its password without TLS.
pub fn info_without_room(broker: &Broker, ends: Endpoints, tls: Option<&Tls>) -> Vec<u8> {
    info(broker, ConnectionId(0), broker.catalog().users().wants_password(ends.peer.ip()), ends, tls)
}

/// Gives INFO, which a client waits for before it says anything.
pub fn info(broker: &Broker, id: ConnectionId, wants_password: bool, ends: Endpoints, tls: Option<&Tls>) -> Vec<u8> {
    let mut info = json!({
        "server_id": format!("corecast-{}", id.0 >> ConnectionId::SERIAL_BITS),
        "server_name": "corecast",
        "version": COMPATIBLE_VERSION,
        "corecast_version": env!("CARGO_PKG_VERSION"),
        // Some clients insist on this key.
        "go": "",
        "proto": 1,
        "host": ends.local.ip(),
        "port": ends.local.port(),
        "headers": true,
        "jetstream": true,
        "api_lvl": crate::protocol::jetstream::API_LEVEL,
        "max_payload": broker.limits().max_payload,
        // Some clients send no password unless this is set.
        "auth_required": wants_password,
        "client_id": id.0,
        "client_ip": ends.peer.ip(),
    });
    if let Some(cluster) = &broker.cluster {
        let own = cluster.nodes.get(cluster.own);
        let is_websocket = own
            .and_then(|node| node.listener(Node::WEBSOCKET))
            .is_some_and(|it| it.ends_with(&format!(":{}", ends.local.port())));
        let scheme = if is_websocket { Node::WEBSOCKET } else { Node::NATS };
        info["server_name"] = own.map_or("corecast", |node| &node.address).into();
        info["cluster"] = cluster.name.as_str().into();
        info["connect_urls"] = cluster.nodes.iter().filter_map(|node| node.listener(scheme)).collect();
    }
    if let Some(tls) = tls {
        info[if tls.allows_plain(ends.peer.ip()) { "tls_available" } else { "tls_required" }] = true.into();
        info["tls_verify"] = tls.verifies_clients().into();
    }
    format!("INFO {info}\r\n").into_bytes()
}

/// Reads CONNECT, which changes only the `options` that it names. An error has nats-server's text, and the cause.
pub fn read_connect(json: &[u8], options: Options) -> Result<Connect, (&'static str, String)> {
    let fields = serde_json::from_slice::<Option<Map<String, Value>>>(json)
        .map_err(|error| (PARSER_ERROR, format!("CONNECT needs a JSON object: {error}")))?;
    let mut connect = Connect { options, ..Connect::default() };
    // nats-server takes keys in any letter case, and null for any value.
    for (key, value) in fields.into_iter().flatten().filter(|(_, value)| !value.is_null()) {
        match (key.to_ascii_lowercase().as_str(), value) {
            ("verbose", Value::Bool(on)) => connect.options.verbose = on,
            ("pedantic", Value::Bool(on)) => connect.options.pedantic = on,
            ("echo", Value::Bool(on)) => connect.options.echo = on,
            ("headers", Value::Bool(on)) => connect.options.headers = on,
            ("no_responders", Value::Bool(on)) => connect.options.no_responders = on,
            ("name", Value::String(text)) => connect.name = Some(text).filter(|text| !text.is_empty()),
            ("user", Value::String(text)) => connect.user = text,
            ("pass", Value::String(text)) => connect.password = text,
            (key @ ("verbose" | "pedantic" | "echo" | "headers" | "no_responders" | "name" | "user" | "pass"), _) => {
                return Err((PARSER_ERROR, format!("CONNECT's {key} has the wrong JSON type")));
            }
            ("protocol", value) if !matches!(value.as_u64(), Some(0 | 1)) => {
                return Err(("invalid client protocol", "CONNECT's protocol must be 0 or 1".into()));
            }
            _ => {}
        }
    }
    if connect.options.no_responders && !connect.options.headers {
        let why = "CONNECT asks for no_responders without headers; ask for both";
        return Err(("no responders requires headers support", why.into()));
    }
    Ok(connect)
}
