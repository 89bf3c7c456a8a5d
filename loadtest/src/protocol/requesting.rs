//! Requests and their replies in the protocols that reach JetStream's API.

use serde_json::json;

use super::nats::{connect, split_line};
use super::{Nats, Protocol};
use crate::login::Login;

pub trait Requesting: Protocol {
    /// Whether a stream acknowledges a message to its reply subject.
    const IS_ACKNOWLEDGED: bool;

    /// Writes the first bytes of a connection whose replies may have headers.
    fn hello_for_requests(login: &Login, out: &mut Vec<u8>);

    fn request(subject: &str, reply: &str, payload: &[u8], out: &mut Vec<u8>);

    /// The payload of the next frame, if that is a whole message. A status has an empty one.
    fn take_reply<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]>;
}

impl Requesting for Nats {
    const IS_ACKNOWLEDGED: bool = true;
    fn hello_for_requests(login: &Login, out: &mut Vec<u8>) {
        connect(login, json!({ "headers": true, "no_responders": true }), out);
    }

    #[inline]
    fn request(subject: &str, reply: &str, payload: &[u8], out: &mut Vec<u8>) {
        let size = payload.len().to_string();
        let line = ["PUB ", subject, " ", reply, " ", &size, "\r\n"].map(str::as_bytes);
        line.into_iter().chain([payload, b"\r\n"]).for_each(|part| out.extend_from_slice(part));
    }

    #[inline(always)]
    fn take_reply<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
        if !input.starts_with(b"HMSG") {
            return Self::take_message(input);
        }
        let (line, rest) = split_line(input)?;
        let mut sizes =
            line.trim_ascii_end().rsplit(|&byte| byte == b' ').map(|it| str::from_utf8(it).ok()?.parse().ok());
        let (total, headers): (usize, usize) = (sizes.next()??, sizes.next()??);
        let payload = rest.get(headers..total)?;
        *input = rest.get(total + 2..)?;
        Some(payload)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_with_headers_is_taken_only_once_it_is_whole() {
        let bytes = b"HMSG in 1 12 14\r\nNATS/1.0\r\n\r\nhi\r\nPING";
        for cut in 0..bytes.len() - 4 {
            let mut input = &bytes[..cut];
            assert_eq!(
                (Nats::take_reply(&mut input), Nats::take_notice(&mut input).unwrap(), input.len()),
                (None, None, cut)
            );
        }
        let mut input = &bytes[..];
        assert_eq!((Nats::take_reply(&mut input), input), (Some(&b"hi"[..]), &b"PING"[..]));
    }
}
