//! The core NATS client protocol: lines of text, with counted payloads after some of them.

mod command;
pub mod headers;
mod reply;
pub mod subject;

pub use command::{Command, Parsed, Publish, Violation};
pub use reply::{MessageLine, OK, PING, PONG, put_error, put_number};

/// The port that a broker listens on by default.
pub const DEFAULT_PORT: u16 = 4222;
/// The most bytes in a command's line, after its verb.
pub const MAX_CONTROL_LINE: usize = 4096;

pub const CRLF: &[u8; 2] = b"\r\n";
