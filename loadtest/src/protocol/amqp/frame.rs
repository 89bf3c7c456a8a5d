//! AMQP's frames, and the numbers of the methods in use. All integers are big-endian.
//!
//! ```text
//! kind u8 | channel u16 | size u32 | body | 0xCE
//! ```

use anyhow::{Result, ensure};

pub const METHOD: u8 = 1;
pub const HEADER: u8 = 2;
pub const BODY: u8 = 3;
pub const HEARTBEAT: u8 = 8;
const END: u8 = 0xCE;

pub const HEAD_SIZE: usize = 7;
/// The largest frame, in either direction. It is RabbitMQ's default.
pub const MAX_SIZE: usize = 128 * 1024;
pub const MAX_BODY: usize = MAX_SIZE - HEAD_SIZE - 1;

pub const NOT_AMQP: &str = "the server does not speak AMQP 0-9-1; check the URL's scheme and port";

/// A method's class and its number in that class, as they lie at the start of its frame's body.
pub mod method {
    const fn id(class: u32, number: u32) -> u32 {
        class << 16 | number
    }

    pub const CONNECTION_START: u32 = id(10, 10);
    pub const CONNECTION_START_OK: u32 = id(10, 11);
    pub const CONNECTION_TUNE: u32 = id(10, 30);
    pub const CONNECTION_TUNE_OK: u32 = id(10, 31);
    pub const CONNECTION_OPEN: u32 = id(10, 40);
    pub const CONNECTION_OPEN_OK: u32 = id(10, 41);
    pub const CONNECTION_CLOSE: u32 = id(10, 50);
    pub const CONNECTION_BLOCKED: u32 = id(10, 60);
    pub const CHANNEL_OPEN: u32 = id(20, 10);
    pub const CHANNEL_OPEN_OK: u32 = id(20, 11);
    pub const CHANNEL_CLOSE: u32 = id(20, 40);
    pub const CHANNEL_CLOSE_OK: u32 = id(20, 41);
    pub const EXCHANGE_DECLARE: u32 = id(40, 10);
    pub const EXCHANGE_DECLARE_OK: u32 = id(40, 11);
    pub const QUEUE_DECLARE: u32 = id(50, 10);
    pub const QUEUE_DECLARE_OK: u32 = id(50, 11);
    pub const QUEUE_BIND: u32 = id(50, 20);
    pub const QUEUE_DELETE: u32 = id(50, 40);
    pub const QUEUE_DELETE_OK: u32 = id(50, 41);
    pub const BASIC_QOS: u32 = id(60, 10);
    pub const BASIC_QOS_OK: u32 = id(60, 11);
    pub const BASIC_CONSUME: u32 = id(60, 20);
    pub const BASIC_CONSUME_OK: u32 = id(60, 21);
    pub const BASIC_CANCEL: u32 = id(60, 30);
    pub const BASIC_CANCEL_OK: u32 = id(60, 31);
    pub const BASIC_PUBLISH: u32 = id(60, 40);
    pub const BASIC_DELIVER: u32 = id(60, 60);
    pub const BASIC_ACK: u32 = id(60, 80);
    pub const BASIC_NACK: u32 = id(60, 120);
    pub const CONFIRM_SELECT: u32 = id(85, 10);
    pub const CONFIRM_SELECT_OK: u32 = id(85, 11);
}

#[derive(Clone, Copy)]
pub struct Frame<'a> {
    pub kind: u8,
    pub channel: u16,
    pub body: &'a [u8],
}

impl<'a> Frame<'a> {
    /// Takes the next frame, if it is whole and well-formed.
    #[inline(always)]
    pub fn take(input: &mut &'a [u8]) -> Option<Self> {
        let (&[kind, c0, c1, size @ ..], rest) = input.split_first_chunk::<HEAD_SIZE>()?;
        let (body, [END, rest @ ..]) = rest.split_at_checked(u32::from_be_bytes(size) as usize)? else { return None };
        *input = rest;
        Some(Self { kind, channel: u16::from_be_bytes([c0, c1]), body })
    }

    /// Takes the next frame if it is whole, and fails if no further bytes could make it well-formed.
    pub fn take_checked(input: &mut &'a [u8]) -> Result<Option<Self>> {
        let Some(&[kind, _, _, size @ ..]) = input.first_chunk::<HEAD_SIZE>() else { return Ok(None) };
        let size = u32::from_be_bytes(size) as usize;
        ensure!(matches!(kind, METHOD | HEADER | BODY | HEARTBEAT) && size <= MAX_SIZE, NOT_AMQP);
        let ends_well = input.get(HEAD_SIZE + size).is_none_or(|&last| last == END);
        ensure!(ends_well, "the server sent a frame that does not end after its {size} bytes");
        Ok(Self::take(input))
    }

    /// The method and its arguments, if the frame has one.
    #[inline(always)]
    pub fn method(self) -> Option<(u32, &'a [u8])> {
        let (id, arguments) = self.body.split_first_chunk().filter(|_| self.kind == METHOD)?;
        Some((u32::from_be_bytes(*id), arguments))
    }
}

/// Appends a frame whose body is the `parts`, end to end.
pub fn put_frame(kind: u8, channel: u16, parts: &[&[u8]], out: &mut Vec<u8>) {
    out.push(kind);
    out.extend(channel.to_be_bytes());
    out.extend((parts.iter().map(|part| part.len()).sum::<usize>() as u32).to_be_bytes());
    parts.iter().for_each(|part| out.extend_from_slice(part));
    out.push(END);
}

pub fn method_frame(channel: u16, method: u32, arguments: &[&[u8]]) -> Vec<u8> {
    let mut out = Vec::new();
    put_frame(METHOD, channel, &[&method.to_be_bytes(), &arguments.concat()], &mut out);
    out
}
