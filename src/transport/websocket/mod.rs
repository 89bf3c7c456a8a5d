//! Carries a protocol's bytes in WebSocket (RFC 6455). The data is one stream, and the boundaries of messages mean
//! nothing.

mod dial;
mod frames;
#[cfg(feature = "server")]
mod request;
#[cfg(feature = "server")]
mod server;
#[cfg(test)]
mod tests;
mod text;

pub use dial::{Dial, DialError};
pub use frames::{Ending, Fault, Frames, Role};
#[cfg(feature = "server")]
pub use request::{Refusal, Route};
#[cfg(feature = "server")]
pub(super) use server::Server;

/// The limits on the head of a request or a response.
const MAX_HEAD_BYTES: usize = 16 * 1024;
const MAX_HEADERS: usize = 100;

/// The body of the 403 for a client that may not speak without TLS.
pub const TLS_REQUIRED: &str = "this broker requires TLS; connect with wss:// or corecast+wss://";

/// The values of all the headers of that name.
fn values<'a>(headers: &[httparse::Header<'a>], name: &str) -> impl Iterator<Item = &'a [u8]> {
    headers.iter().filter(move |header| header.name.eq_ignore_ascii_case(name)).map(|header| header.value.trim_ascii())
}

/// The values of all the headers of that name, split at commas.
fn tokens<'a>(headers: &[httparse::Header<'a>], name: &str) -> impl Iterator<Item = &'a [u8]> {
    values(headers, name).flat_map(|value| value.split(|&byte| byte == b',')).map(<[u8]>::trim_ascii)
}

/// Whether a request asks for WebSocket, or a response agrees to it.
fn is_upgrade(headers: &[httparse::Header<'_>]) -> bool {
    let has = |name, token: &[u8]| tokens(headers, name).any(|it| it.eq_ignore_ascii_case(token));
    has("Upgrade", b"websocket") && has("Connection", b"upgrade")
}
