//! Encodes and decodes the core NATS client protocol, which is lines of text with counted payloads after some of them.
//! Acting on commands is left to the session.

mod command;
pub mod headers;
mod reply;
pub mod subject;

pub use command::{Command, Parsed, Publish, Violation};
pub use reply::{MessageLine, OK, PING, PONG, put_error, put_number};

/// The port that a broker listens on by default.
pub const DEFAULT_PORT: u16 = 4222;
/// The most bytes in a command's line, after its verb.
pub const MAX_CONTROL_LINE: usize = crate::address::Subject::MAX_NATS_BYTES;
/// The text of the -ERR for a malformed command. nats-server closes the connection there without sending one.
pub const PARSER_ERROR: &str = "Parser Error";
/// The release of nats-server whose core protocol this is. Clients compare it to decide which features to use.
pub const COMPATIBLE_VERSION: &str = "2.15.1";

pub const CRLF: &[u8; 2] = b"\r\n";
