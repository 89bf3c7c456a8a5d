//! Writes INFO and reads CONNECT. Checking the password is left to the broker.

use serde_json::{Map, Value, json};

use super::encoder::NatsEncoder;
use super::errors::fail;
use super::options::Options;
use crate::broker::Broker;
use crate::message::ConnectionId;
use crate::protocol::conversation::{Call, Close, Endpoints, Halt, Peer};
use crate::protocol::input::Stop;
use crate::transport::tls::Tls;
use crate::wire::nats::{COMPATIBLE_VERSION, PARSER_ERROR};

/// Sends INFO, which a client waits for before it says anything.
pub fn greet(call: &mut Call<'_>, endpoints: Endpoints, tls: Option<&Tls>) {
    let (id, max_payload) = (call.broker.connection_id(), call.broker.limits().max_payload);
    let wants_password = call.broker.wants_password(call.from);
    call.reply(|out| put_info(id, endpoints, max_payload, wants_password, tls, out));
}

/// Writes the INFO for a client that is turned away. The client decides by it whether to send its password without TLS.
pub fn put_greeting_without_room(broker: &Broker, endpoints: Endpoints, tls: Option<&Tls>, out: &mut Vec<u8>) {
    let (max_payload, wants_password) =
        (broker.limits().max_payload, broker.catalog().users().wants_password(endpoints.peer.ip()));
    put_info(ConnectionId(0), endpoints, max_payload, wants_password, tls, out);
}

fn put_info(
    id: ConnectionId,
    endpoints: Endpoints,
    max_payload: usize,
    wants_password: bool,
    tls: Option<&Tls>,
    out: &mut Vec<u8>,
) {
    let mut info = json!({
        "server_id": format!("corecast-{}", id.0 >> ConnectionId::SERIAL_BITS),
        "server_name": "corecast",
        "version": COMPATIBLE_VERSION,
        "corecast_version": env!("CARGO_PKG_VERSION"),
        // Some clients insist on this key.
        "go": "",
        "proto": 1,
        "host": endpoints.local.ip(),
        "port": endpoints.local.port(),
        "headers": true,
        "max_payload": max_payload,
        // Some clients send no password unless this is set.
        "auth_required": wants_password,
        "client_id": id.0,
        "client_ip": endpoints.peer.ip(),
    });
    if let Some(tls) = tls {
        info[if tls.allows_plain(endpoints.peer.ip()) { "tls_available" } else { "tls_required" }] = true.into();
        info["tls_verify"] = tls.verifies_clients().into();
    }
    out.extend_from_slice(format!("INFO {info}\r\n").as_bytes());
}

pub fn log_in(call: &mut Call<'_>, user: &str, password: &str) -> Result<(), Stop<Halt>> {
    Ok(call.log_in(user.as_bytes(), password.as_bytes())?.map_err(Close::from)?)
}

/// Acts on CONNECT, which changes only the `options` that it names. A client that `is_connected` may send it again.
pub fn connect(
    call: &mut Call<'_>,
    json: &[u8],
    mut options: Options,
    is_connected: bool,
) -> Result<(Options, Peer), Stop<Halt>> {
    call.broker.count_input(json.len());
    let fields = serde_json::from_slice::<Option<Map<String, Value>>>(json).map_err(|error| {
        fail(call, is_connected, PARSER_ERROR, format_args!("CONNECT needs a JSON object: {error}"))
    })?;
    let (mut name, mut user, mut password) = (None, "", "");
    // nats-server takes keys in any letter case, and null for any value.
    for (key, value) in fields.iter().flatten().filter(|(_, value)| !value.is_null()) {
        match (key.to_ascii_lowercase().as_str(), value) {
            ("verbose", &Value::Bool(on)) => options.verbose = on,
            ("pedantic", &Value::Bool(on)) => options.pedantic = on,
            ("echo", &Value::Bool(on)) => options.echo = on,
            ("headers", &Value::Bool(on)) => options.headers = on,
            ("no_responders", &Value::Bool(on)) => options.no_responders = on,
            ("name", Value::String(text)) => name = Some(text.as_str()).filter(|text| !text.is_empty()),
            ("user", Value::String(text)) => user = text,
            ("pass", Value::String(text)) => password = text,
            (key @ ("verbose" | "pedantic" | "echo" | "headers" | "no_responders" | "name" | "user" | "pass"), _) => {
                return Err(fail(
                    call,
                    is_connected,
                    PARSER_ERROR,
                    format_args!("CONNECT's {key} has the wrong JSON type"),
                ));
            }
            ("protocol", _) if !matches!(value.as_u64(), Some(0 | 1)) => {
                return Err(fail(call, is_connected, "invalid client protocol", "CONNECT's protocol must be 0 or 1"));
            }
            _ => {}
        }
    }
    if options.no_responders && !options.headers {
        let why = "CONNECT asks for no_responders without headers; ask for both";
        return Err(fail(call, is_connected, "no responders requires headers support", why));
    }
    // A second CONNECT cannot change the connection's user.
    if !is_connected {
        log_in(call, user, password)?;
    }
    call.broker.set_encoder(Box::new(NatsEncoder::new(options)));
    Ok((options, Peer::new(name, call.broker.limits().heartbeat)))
}
