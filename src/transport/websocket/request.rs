//! The broker's half of the WebSocket handshake, which decides whether to accept a request and for which protocol.

use base64::prelude::{BASE64_STANDARD, Engine};
use httparse::{EMPTY_HEADER, Header, Request, Status};
use tungstenite::handshake::derive_accept_key;

use super::{MAX_HEAD_BYTES, MAX_HEADERS, TLS_REQUIRED, is_upgrade, tokens, values};
use crate::address::quote;
use crate::config::Origins;

/// The protocol that a request asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Native,
    Nats,
    Amqp,
}

/// The protocols' names. Each is both a path and a subprotocol.
const NAMES: [(&str, Route); 3] = [("corecast", Route::Native), ("nats", Route::Nats), ("amqp", Route::Amqp)];

pub struct Accepted {
    pub route: Route,
    pub response: Vec<u8>,
    /// The request's length.
    pub len: usize,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("this is not an HTTP request; connect with ws:// or corecast+ws://, or to the protocol's own port")]
    NotHttp,
    #[error("the request is over {MAX_HEAD_BYTES} bytes or {MAX_HEADERS} headers; send fewer headers or cookies")]
    TooLong,
    #[error("this port speaks only WebSocket; connect with ws://, and have any proxy pass Upgrade and Connection on")]
    NotUpgrade,
    #[error("the WebSocket version is not 13; use a client that follows RFC 6455")]
    Version,
    #[error("the request needs a Host, and a Sec-WebSocket-Key of 16 bytes in base64; add them")]
    Incomplete,
    #[error("pages from {0} may not connect; add that origin to websocket_origins in the config file, and send SIGHUP")]
    Origin(String),
    #[error("a page from a file or a sandbox has no origin; serve it over HTTP, and add that to websocket_origins")]
    NullOrigin,
    #[error("there is no protocol at this path; use /nats, /amqp or /corecast")]
    Path,
    #[error("no subprotocol that was offered fits the path; offer nats, amqp or corecast as the path says, or none")]
    Subprotocol,
    #[error("{TLS_REQUIRED}")]
    Plain,
    #[error("{0}")]
    Full(&'static str),
}

impl Refusal {
    pub fn response(&self) -> Vec<u8> {
        let status = match self {
            Self::NotHttp | Self::Incomplete | Self::Subprotocol => "400 Bad Request",
            Self::Origin(_) | Self::NullOrigin | Self::Plain => "403 Forbidden",
            Self::Path => "404 Not Found",
            Self::NotUpgrade | Self::Version => {
                "426 Upgrade Required\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13"
            }
            Self::TooLong => "431 Request Header Fields Too Large",
            Self::Full(_) => "503 Service Unavailable",
        };
        let body = format!("{self}\n");
        format!(
            "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Type: text/plain; charset=utf-8\r\n\
             X-Content-Type-Options: nosniff\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )
        .into()
    }
}

/// Checks the request at the start of `bytes`. Returns `None` if it is incomplete.
pub fn check_request(bytes: &[u8], origins: &Origins) -> Result<Option<Accepted>, Refusal> {
    let mut headers = [EMPTY_HEADER; MAX_HEADERS];
    let mut request = Request::new(&mut headers);
    let len = match request.parse(&bytes[..bytes.len().min(MAX_HEAD_BYTES)]) {
        Ok(Status::Complete(len)) => len,
        Ok(Status::Partial) if bytes.len() < MAX_HEAD_BYTES => return Ok(None),
        Ok(Status::Partial) | Err(httparse::Error::TooManyHeaders) => return Err(Refusal::TooLong),
        Err(_) => return Err(Refusal::NotHttp),
    };
    let headers = &*request.headers;
    if (request.method, request.version) != (Some("GET"), Some(1)) || !is_upgrade(headers) {
        return Err(Refusal::NotUpgrade);
    }
    if !values(headers, "Sec-WebSocket-Version").eq([b"13"]) {
        return Err(Refusal::Version);
    }
    let key = values(headers, "Sec-WebSocket-Key").next().filter(|_| values(headers, "Host").next().is_some());
    let key =
        key.filter(|key| BASE64_STANDARD.decode(key).is_ok_and(|it| it.len() == 16)).ok_or(Refusal::Incomplete)?;
    match values(headers, "Origin").find(|origin| !origins.allows(origin)) {
        Some(b"null" | b"file://") => return Err(Refusal::NullOrigin),
        Some(origin) => return Err(Refusal::Origin(quote(origin))),
        None => {}
    }
    let (route, subprotocol) = choose(request.path.unwrap_or_default(), headers)?;
    let response = format!(
        "HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\
         Sec-WebSocket-Accept: {}\r\n{}\r\n",
        derive_accept_key(key),
        subprotocol.map(|name| format!("Sec-WebSocket-Protocol: {name}\r\n")).unwrap_or_default(),
    );
    Ok(Some(Accepted { route, response: response.into(), len }))
}

/// Chooses the protocol by the path and the offered subprotocols. Also returns the subprotocol to confirm, if any was
/// offered.
fn choose(target: &str, headers: &[Header<'_>]) -> Result<(Route, Option<&'static str>), Refusal> {
    let named = |name: &[u8]| NAMES.into_iter().find(|known| known.0.as_bytes() == name);
    let path = target.split('?').next().unwrap_or_default().trim_matches('/');
    let by_path = named(path.as_bytes()).map(|(_, route)| route);
    let mut offers = tokens(headers, "Sec-WebSocket-Protocol").filter(|offer| !offer.is_empty()).peekable();
    if offers.peek().is_some() {
        let chosen = offers.filter_map(named).find(|&(_, route)| by_path.is_none_or(|it| it == route));
        return chosen.map(|(name, route)| (route, Some(name))).ok_or(Refusal::Subprotocol);
    }
    // These are the paths at which clients of nats-server and RabbitMQ connect.
    match path {
        "" => Ok((Route::Nats, None)),
        "ws" => Ok((Route::Amqp, None)),
        _ => by_path.map(|route| (route, None)).ok_or(Refusal::Path),
    }
}
