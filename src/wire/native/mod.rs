//! Encodes and decodes the native protocol's frames, as `docs/protocol.md` specifies them. What they mean for a
//! connection is left to the session and the client.
//!
//! ```text
//! length u32 | type u8 | body          little-endian; the length counts the type and the body
//! ```

mod codes;
mod fields;
mod from_broker;
mod from_client;
pub mod lossy;
#[cfg(test)]
mod tests;

pub use codes::{CloseReason, ErrorCode};
pub use from_broker::{BrokerFrame, DurableReport, Refusal, Welcome, encode_message_head};
pub use from_client::{
    ClientFrame, FilterKind, Hello, PUBLISH, PUBLISH_LOSSY, STORE, Subscribe, encode_lossy_publish, encode_publish,
    encode_store,
};

/// The bytes that a client sends before its first frame.
pub const PREFACE: &[u8; 8] = b"CORECAST";
/// The version of the protocol that this build speaks.
pub const VERSION: u16 = 1;
/// The port that a broker listens on by default.
pub const DEFAULT_PORT: u16 = 7400;
/// The greatest length of a frame that carries no message.
pub const MAX_CONTROL_LEN: usize = 16 * 1024;
/// A peer that has sent nothing for this many heartbeat intervals is dead.
pub const MISSED_HEARTBEATS: u32 = 3;

/// The start of a frame, which is enough to check its size before any more is buffered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Head {
    pub kind: u8,
    /// The bytes of the whole frame, this head included.
    pub size: usize,
}

impl Head {
    /// The bytes that the length and the type take.
    pub const SIZE: usize = 5;

    /// Reads the head at the start of `bytes`. Returns `Ok(None)` if they end first.
    #[inline]
    pub fn peek(bytes: &[u8]) -> Result<Option<Self>, FrameError> {
        match *bytes {
            [0, 0, 0, 0, ..] => Err(FrameError::Empty),
            [a, b, c, d, kind, ..] => {
                Ok(Some(Self { kind, size: (u32::from_le_bytes([a, b, c, d]) as usize).saturating_add(4) }))
            }
            _ => Ok(None),
        }
    }

    /// The frame's body, once `bytes` hold all of it.
    #[inline]
    pub fn body(self, bytes: &[u8]) -> Option<&[u8]> {
        bytes.get(Self::SIZE..self.size)
    }
}

/// Why some bytes are not a frame. Nothing after them can be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error("a frame has length 0; the length counts the type byte, so it is at least 1")]
    Empty,
    #[error("frame type {0:#04x} is not known; check the length of the frame before it")]
    UnknownType(u8),
    #[error("a frame of type {0:#04x} does not have that type's layout; check its lengths, and that text is UTF-8")]
    Malformed(u8),
}

/// Appends a frame whose body `write` appends.
#[inline]
fn frame(out: &mut Vec<u8>, kind: u8, write: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.extend_from_slice(&[0, 0, 0, 0, kind]);
    write(out);
    let len = (out.len() - start - 4) as u32;
    out[start..start + 4].copy_from_slice(&len.to_le_bytes());
}
