//! Reads and writes the frames of an open WebSocket connection, for either end. Data passes through as it arrives, and
//! only a frame's head or a control frame is kept.
//!
//! ```text
//! FIN:1 reserved:3 opcode:4 | MASK:1 length:7 | u16 if that is 126, u64 if 127 | key, 4 bytes, if MASK | payload
//! ```

use std::mem;

use super::text::Text;

const FIN: u8 = 0x80;
const RESERVED: u8 = 0x70;
const MASK: u8 = 0x80;

const CONTINUATION: u8 = 0;
const TEXT: u8 = 1;
const BINARY: u8 = 2;
const CLOSE: u8 = 8;
const PING: u8 = 9;
const PONG: u8 = 10;

const NORMAL_CLOSURE: u16 = 1000;
const MAX_CONTROL_BYTES: u64 = 125;
/// Once this many bytes of pongs wait, only the latest ping is answered, as the RFC allows.
const MAX_PONG_BYTES: usize = 1024;

/// A client masks what it sends, and a server does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Client,
    Server,
}

/// Why nothing more is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The other end has sent a close frame, with this code.
    Closed(Option<u16>),
    Failed(Fault),
}

/// A violation of the WebSocket protocol. Each text is short enough for a close frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("a frame has a reserved bit or opcode; use no extension")]
    Reserved,
    #[error("a frame's mask is wrong; a client must mask its frames, and a server must not")]
    Mask,
    #[error("a frame's length is malformed; write it in the fewest bytes, and below 2^63")]
    Length,
    #[error("a control frame is too long or in fragments; send one frame of at most 125 bytes")]
    Control,
    #[error("a message's fragments are out of order; end one message before the next begins")]
    Fragments,
    #[error("a close frame has a bad code; use 1000, or none")]
    CloseCode,
    #[error("text is not UTF-8; send bytes as binary messages")]
    Text,
}

impl Fault {
    fn code(self) -> u16 {
        if self == Self::Text { 1007 } else { 1002 }
    }
}

pub struct Frames {
    role: Role,
    head: [u8; Self::MAX_HEAD],
    head_len: usize,
    /// The frame whose payload is being read.
    frame: Option<Frame>,
    /// The opcode of the message whose last fragment has not ended.
    message: Option<u8>,
    text: Text,
    control: Vec<u8>,
    ending: Option<Ending>,
    /// The pongs and the close frame that wait for room in the socket.
    own: Vec<u8>,
    is_closed: bool,
}

struct Frame {
    opcode: u8,
    is_final: bool,
    left: u64,
    /// The masking key, rotated so that its first byte applies to the next byte of the payload.
    key: Option<[u8; 4]>,
}

impl Frames {
    pub const MAX_HEAD: usize = 14;

    pub fn new(role: Role) -> Self {
        let (head, head_len, frame, message, text, control, ending, own, is_closed) = Default::default();
        Self { role, head, head_len, frame, message, text, control, ending, own, is_closed }
    }

    /// Takes bytes that may be split anywhere. Moves the data among them to the front, and gives its length.
    pub fn receive(&mut self, bytes: &mut [u8]) -> usize {
        let mut len = 0;
        if self.ending.is_none() && !self.is_closed {
            self.ending = self.unwrap(bytes, &mut len).err();
        }
        len
    }

    pub fn ending(&self) -> Option<Ending> {
        self.ending
    }

    fn unwrap(&mut self, bytes: &mut [u8], len: &mut usize) -> Result<(), Ending> {
        let mut at = 0;
        loop {
            let Some(frame) = &mut self.frame else {
                let Some(&byte) = bytes.get(at) else { return Ok(()) };
                at += 1;
                self.frame = self.add_to_head(byte).map_err(Ending::Failed)?;
                continue;
            };
            let count = frame.left.min((bytes.len() - at) as u64) as usize;
            let part = &mut bytes[at..at + count];
            if let Some(key) = &mut frame.key {
                mask(part, *key);
                key.rotate_left(count % 4);
            }
            if frame.opcode >= CLOSE {
                self.control.extend_from_slice(part);
            } else if self.message == Some(TEXT) && !self.text.check(part) {
                return Err(Ending::Failed(Fault::Text));
            } else {
                bytes.copy_within(at..at + count, *len);
                *len += count;
            }
            at += count;
            frame.left -= count as u64;
            let Some(frame) = self.frame.take_if(|frame| frame.left == 0) else { return Ok(()) };
            self.end_frame(&frame)?;
        }
    }

    /// Adds a byte to the head that is being read, and returns the frame once its head is whole.
    fn add_to_head(&mut self, byte: u8) -> Result<Option<Frame>, Fault> {
        self.head[self.head_len] = byte;
        self.head_len += 1;
        let [first, second, ref rest @ ..] = self.head[..self.head_len] else { return Ok(None) };
        let is_masked = second & MASK != 0;
        if is_masked != (self.role == Role::Server) {
            return Err(Fault::Mask);
        }
        let (length_bytes, least) = match second & !MASK {
            126 => (2, 126),
            127 => (8, 1 << 16),
            _ => (0, 0),
        };
        if rest.len() < length_bytes + 4 * usize::from(is_masked) {
            return Ok(None);
        }
        let (length, key) = rest.split_at(length_bytes);
        let left = match length {
            [] => u64::from(second & !MASK),
            _ => length.iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte)),
        };
        let frame = Frame { opcode: first & 0x0f, is_final: first & FIN != 0, left, key: key.try_into().ok() };
        self.head_len = 0;
        match (frame.opcode, self.message) {
            _ if first & RESERVED != 0 => return Err(Fault::Reserved),
            _ if !(least..1 << 63).contains(&left) => return Err(Fault::Length),
            (CLOSE | PING | PONG, _) if !frame.is_final || left > MAX_CONTROL_BYTES => return Err(Fault::Control),
            (CLOSE | PING | PONG, _) | (CONTINUATION, Some(_)) => {}
            (TEXT | BINARY, None) => self.message = Some(frame.opcode),
            (CONTINUATION | TEXT | BINARY, _) => return Err(Fault::Fragments),
            _ => return Err(Fault::Reserved),
        }
        Ok(Some(frame))
    }

    fn end_frame(&mut self, frame: &Frame) -> Result<(), Ending> {
        let payload = mem::take(&mut self.control);
        match frame.opcode {
            CLOSE => return Err(read_close(&payload).map_or_else(Ending::Failed, Ending::Closed)),
            PING => {
                if self.own.len() > MAX_PONG_BYTES {
                    self.own.clear();
                }
                put(self.role, PONG, &payload, &mut self.own);
            }
            PONG => {}
            _ if !frame.is_final => {}
            _ if self.text.is_whole() => self.message = None,
            _ => return Err(Ending::Failed(Fault::Text)),
        }
        Ok(())
    }

    /// Appends `bytes` as one binary message.
    pub fn wrap(&self, bytes: &[u8], out: &mut Vec<u8>) {
        put(self.role, BINARY, bytes, out);
    }

    /// Writes what a server sends ahead of a binary message of `len` bytes, and gives its length.
    pub fn server_head(len: usize, head: &mut [u8]) -> usize {
        put_head(BINARY, len, head)
    }

    /// Adds the close frame to its own bytes, once. No data may follow that, and later input is ignored.
    pub fn close(&mut self) {
        if mem::replace(&mut self.is_closed, true) {
            return;
        }
        let payload = match self.ending {
            None => NORMAL_CLOSURE.to_be_bytes().into(),
            Some(Ending::Closed(code)) => Vec::from_iter(code.into_iter().flat_map(u16::to_be_bytes)),
            Some(Ending::Failed(fault)) => [&fault.code().to_be_bytes(), fault.to_string().as_bytes()].concat(),
        };
        put(self.role, CLOSE, &payload, &mut self.own);
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    pub fn held_bytes(&self) -> usize {
        self.control.capacity() + self.own.capacity()
    }

    pub fn has_own_bytes(&self) -> bool {
        !self.own.is_empty()
    }

    /// Takes the pongs and the close frame. They are whole frames, and must be sent between two other frames.
    pub fn take_own_bytes(&mut self) -> Vec<u8> {
        mem::take(&mut self.own)
    }
}

fn read_close(payload: &[u8]) -> Result<Option<u16>, Fault> {
    match payload.split_first_chunk().map(|(code, reason)| (u16::from_be_bytes(*code), reason)) {
        None if payload.is_empty() => Ok(None),
        Some((code @ (1000..=1003 | 1007..=1014 | 3000..=4999), reason)) => {
            str::from_utf8(reason).map(|_| Some(code)).map_err(|_| Fault::Text)
        }
        _ => Err(Fault::CloseCode),
    }
}

fn put(role: Role, opcode: u8, payload: &[u8], out: &mut Vec<u8>) {
    let mut head = [0; Frames::MAX_HEAD];
    let head_len = put_head(opcode, payload.len(), &mut head);
    let key = (role == Role::Client).then(|| getrandom::u32().expect("the system has random numbers").to_ne_bytes());
    head[1] |= key.map_or(0, |_| MASK);
    out.extend_from_slice(&head[..head_len]);
    out.extend(key.into_iter().flatten());
    let start = out.len();
    out.extend_from_slice(payload);
    if let Some(key) = key {
        mask(&mut out[start..], key);
    }
}

fn put_head(opcode: u8, len: usize, head: &mut [u8]) -> usize {
    let (short, length_bytes) = match len {
        0..126 => (len as u8, 0),
        126..=0xffff => (126, 2),
        _ => (127, 8),
    };
    head[..2].copy_from_slice(&[FIN | opcode, short]);
    head[2..2 + length_bytes].copy_from_slice(&(len as u64).to_be_bytes()[8 - length_bytes..]);
    2 + length_bytes
}

fn mask(bytes: &mut [u8], key: [u8; 4]) {
    let (words, rest) = bytes.as_chunks_mut();
    for word in words {
        *word = (u32::from_ne_bytes(*word) ^ u32::from_ne_bytes(key)).to_ne_bytes();
    }
    rest.iter_mut().zip(key).for_each(|(byte, key)| *byte ^= key);
}
