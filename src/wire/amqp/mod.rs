//! Encodes and decodes AMQP 0-9-1's frames. What they mean for a connection is left to the session.
//!
//! ```text
//! type u8 | channel u16 | payload length u32 | payload | 0xce
//! ```
//!
//! A message is a method frame, a header frame with its properties, and as many body frames as it needs.

mod codec;
mod codes;
pub mod methods;
#[cfg(test)]
mod tests;

pub use codec::{Long, MethodError, Words};
pub use codes::Code;
pub use methods::Method;

use crate::message::Reader;
use crate::message::amqp::{BigEndian, Properties, TableError};

pub const DEFAULT_PORT: u16 = 5672;
/// The bytes that a client sends first. The broker answers any other start with them.
pub const PREFACE: &[u8] = b"AMQP\0\0\x09\x01";
/// The least that the two sides may agree on as the size of a frame.
pub const MIN_FRAME: usize = 4096;

pub const METHOD: u8 = 1;
pub const HEADER: u8 = 2;
pub const BODY: u8 = 3;
pub const HEARTBEAT: u8 = 8;
pub const END: u8 = 0xce;
/// The number of the class `basic`, which is the only one whose methods carry messages.
pub const BASIC: u16 = 60;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    pub kind: u8,
    pub channel: u16,
    pub payload: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    /// The frame needs at least this many bytes. This is no error if more arrive.
    #[error("the frame is not whole")]
    Need(usize),
    #[error("type {0}: unknown_frame; use frame types 1, 2, 3 and 8")]
    UnknownType(u8),
    #[error("frame_too_large: {size} bytes, and frame_max is {max}; split the body, or shorten the headers")]
    TooLarge { size: usize, max: usize },
    #[error("invalid_frame_end_marker {0}; check the frame's length")]
    End(u8),
}

impl<'a> Frame<'a> {
    const HEAD: usize = 7;
    /// The bytes that a frame takes beside its payload.
    pub const OVERHEAD: usize = Self::HEAD + 1;

    /// Reads the frame at the start of `bytes`. One of more than `max` bytes is refused by its head alone.
    #[inline]
    pub fn parse(bytes: &'a [u8], max: usize) -> Result<Self, FrameError> {
        let &[kind, a, b, ref len @ ..] = bytes.first_chunk::<7>().ok_or(FrameError::Need(Self::HEAD))?;
        let size = u32::from_be_bytes(*len) as usize + Self::OVERHEAD;
        match bytes.get(size - 1) {
            _ if !matches!(kind, METHOD | HEADER | BODY | HEARTBEAT) => Err(FrameError::UnknownType(kind)),
            // Some clients leave the overhead out of their count, and RabbitMQ lets them.
            _ if size > max + Self::OVERHEAD => Err(FrameError::TooLarge { size, max }),
            Some(&END) => Ok(Self { kind, channel: u16::from_be_bytes([a, b]), payload: &bytes[Self::HEAD..size - 1] }),
            Some(&other) => Err(FrameError::End(other)),
            None => Err(FrameError::Need(size)),
        }
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.payload.len() + Self::OVERHEAD
    }

    /// Appends the start of a frame. The payload and [`END`] are to follow.
    #[inline]
    pub fn put_head(kind: u8, channel: u16, len: usize, out: &mut Vec<u8>) {
        let ([a, b], [c, d, e, f]) = (channel.to_be_bytes(), (len as u32).to_be_bytes());
        out.extend_from_slice(&[kind, a, b, c, d, e, f]);
    }

    /// Appends a frame with the payload that `write` appends.
    #[inline]
    pub fn put(kind: u8, channel: u16, out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
        Self::put_head(kind, channel, 0, out);
        let start = out.len();
        write(out);
        let len = (out.len() - start) as u32;
        out[start - 4..start].copy_from_slice(&len.to_be_bytes());
        out.push(END);
    }
}

/// A header frame's payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header<'a> {
    pub class: u16,
    pub body_size: u64,
    pub properties: Properties<'a>,
}

impl<'a> Header<'a> {
    #[inline]
    pub fn decode(payload: &'a [u8]) -> Result<Self, TableError> {
        let mut reader = Reader::new(payload);
        let ((class, _weight), body_size) =
            reader.be_u16().zip(reader.be_u16()).zip(reader.be_u64()).ok_or(TableError::Truncated)?;
        Ok(Self { class, body_size, properties: Properties::parse(reader.rest())? })
    }

    #[inline]
    pub fn put(channel: u16, body_size: usize, properties: Properties<'_>, out: &mut Vec<u8>) {
        Frame::put(HEADER, channel, out, |out| {
            out.extend_from_slice(&(u128::from(BASIC) << 80 | body_size as u128).to_be_bytes()[4..]);
            out.extend_from_slice(properties.as_bytes());
        });
    }
}

/// Appends the frames that follow a message's method.
pub fn put_content(channel: u16, properties: Properties<'_>, body: &[u8], frame_max: usize, out: &mut Vec<u8>) {
    Header::put(channel, body.len(), properties, out);
    for part in body.chunks(frame_max - Frame::OVERHEAD) {
        Frame::put(BODY, channel, out, |out| out.extend_from_slice(part));
    }
}
