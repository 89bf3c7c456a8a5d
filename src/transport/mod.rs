//! The layers between a socket's bytes and a protocol's, which are TLS, WebSocket and QUIC, and the certificate files
//! that set them up.
//!
//! A connection's transport turns bytes into bytes: it owns no socket, reads no clock and knows no protocol.

#[cfg(feature = "server")]
mod connection;
pub mod pem;
pub mod pin;
#[cfg(any(feature = "client", feature = "server"))]
pub mod quic;
#[cfg(feature = "server")]
mod records;
#[cfg(all(test, feature = "server"))]
mod tests;
#[cfg(feature = "server")]
pub mod tls;
pub mod trust;
#[cfg(feature = "websocket")]
pub mod websocket;

#[cfg(feature = "server")]
pub use connection::{Carrier, End, Scratch, Transport};
