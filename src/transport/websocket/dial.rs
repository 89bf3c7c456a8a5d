//! The client's half of the WebSocket handshake.

use httparse::{EMPTY_HEADER, Response, Status};
use tungstenite::handshake::client::generate_key;
use tungstenite::handshake::derive_accept_key;

use super::{MAX_HEAD_BYTES, MAX_HEADERS, is_upgrade, values};

/// The longest body that is shown as the reason for a refusal. A longer one is probably a proxy's error page.
const MAX_REASON_BYTES: usize = 512;

pub struct Dial {
    accept: String,
    answer: Vec<u8>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DialError {
    #[error("WebSocket was refused with HTTP status {status}: {reason}")]
    Refused { status: u16, reason: String },
    #[error("the answer is not WebSocket; use the port that the broker has for --websocket")]
    NotWebSocket,
}

impl Dial {
    /// Starts a handshake, and returns the request to send. `authority` is `host:port`.
    pub fn new(authority: &str, path: &str) -> (Self, Vec<u8>) {
        let key = generate_key();
        let request = format!(
            "GET {path} HTTP/1.1\r\nHost: {authority}\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\
             Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: {key}\r\n\r\n"
        );
        (Self { accept: derive_accept_key(key.as_bytes()), answer: Vec::new() }, request.into())
    }

    /// Takes the response, which may be split anywhere. Once the connection is open, returns the bytes that followed
    /// the response.
    pub fn receive(&mut self, bytes: &[u8]) -> Result<Option<Vec<u8>>, DialError> {
        self.answer.extend_from_slice(bytes);
        let mut headers = [EMPTY_HEADER; MAX_HEADERS];
        let mut response = Response::new(&mut headers);
        let rest = match response.parse(&self.answer) {
            Ok(Status::Complete(len)) => &self.answer[len..],
            Ok(Status::Partial) if self.answer.len() < MAX_HEAD_BYTES => return Ok(None),
            _ => return Err(DialError::NotWebSocket),
        };
        let header = |name| values(response.headers, name).next();
        if let Some(status) = response.code.filter(|&status| status != 101) {
            let len = header("Content-Length").and_then(|it| str::from_utf8(it).ok()?.parse().ok());
            let is_text = header("Content-Type").is_some_and(|it| it.starts_with(b"text/plain"));
            let reason = match len.filter(|len| is_text && (1..=MAX_REASON_BYTES).contains(len)) {
                Some(len) if rest.len() < len => return Ok(None),
                Some(len) => String::from_utf8_lossy(rest[..len].trim_ascii()).replace(char::is_control, " "),
                None => "use the port that the broker has for --websocket, and check any proxy on the way".into(),
            };
            return Err(DialError::Refused { status, reason });
        }
        let is_as_asked = header("Sec-WebSocket-Accept") == Some(self.accept.as_bytes())
            && header("Sec-WebSocket-Extensions").or(header("Sec-WebSocket-Protocol")).is_none();
        if is_upgrade(response.headers) && is_as_asked { Ok(Some(rest.into())) } else { Err(DialError::NotWebSocket) }
    }
}
