//! Encodes the lines that a NATS server sends.

use std::fmt::Display;

use super::{CRLF, subject};
use crate::address::{Address, Subject};

pub const OK: &[u8] = b"+OK\r\n";
pub const PING: &[u8] = b"PING\r\n";
pub const PONG: &[u8] = b"PONG\r\n";

/// The line that starts a MSG, or with headers an HMSG. The headers, the payload and CRLF must follow it.
pub struct MessageLine<'a> {
    pub address: Address<'a>,
    pub sid: &'a [u8],
    pub reply: Option<Subject<'a>>,
    pub headers_len: usize,
    pub payload_len: usize,
}

impl MessageLine<'_> {
    #[inline(always)]
    pub fn encode(&self, out: &mut Vec<u8>) {
        if self.headers_len > 0 {
            out.push(b'H');
        }
        out.extend_from_slice(b"MSG ");
        subject::put(self.address, out);
        out.push(b' ');
        out.extend_from_slice(self.sid);
        out.push(b' ');
        if let Some(reply) = self.reply {
            subject::put(reply.into(), out);
            out.push(b' ');
        }
        if self.headers_len > 0 {
            put_number(self.headers_len as u64, out);
            out.push(b' ');
        }
        put_number((self.headers_len + self.payload_len) as u64, out);
        out.extend_from_slice(CRLF);
    }
}

#[inline(always)]
pub fn put_number(number: u64, out: &mut Vec<u8>) {
    let digit = |unit: u64| b'0' + (number / unit % 10) as u8;
    // Copies of a fixed length are inlined, so the usual short numbers need no call to `memcpy`.
    match number {
        ..10 => out.push(digit(1)),
        10..100 => out.extend_from_slice(&[digit(10), digit(1)]),
        100..1000 => out.extend_from_slice(&[digit(100), digit(10), digit(1)]),
        _ => out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes()),
    }
}

/// Appends an -ERR. Whatever `text` holds, it stays one line.
///
/// Clients strip only the outer quotes, and compare a subject in the text with their own, so inner quotes stay.
pub fn put_error(text: impl Display, out: &mut Vec<u8>) {
    let text = text.to_string().replace(CRLF.map(char::from), " ");
    out.extend_from_slice(format!("-ERR '{text}'\r\n").as_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_with_headers_is_an_hmsg_that_counts_them_twice() {
        let (address, reply) = (Subject::new("a.b").unwrap().into(), Subject::new("r").ok());
        let mut out = Vec::new();
        MessageLine { address, sid: b"7", reply: None, headers_len: 0, payload_len: 0 }.encode(&mut out);
        MessageLine { address, sid: b"7", reply, headers_len: 18, payload_len: 2 }.encode(&mut out);
        assert_eq!(out, b"MSG a.b 7 0\r\nHMSG a.b 7 r 18 20\r\n");
    }

    #[test]
    fn an_error_cannot_forge_a_command() {
        let mut out = Vec::new();
        put_error("a'\r\nPING", &mut out);
        assert_eq!(out, b"-ERR 'a'  PING'\r\n");
    }
}
