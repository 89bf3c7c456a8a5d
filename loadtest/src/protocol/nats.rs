//! The core NATS protocol: lines of text, each message's followed by its payload.
//!
//! ```text
//! MSG <subject> <sid> [reply] <size>\r\n<payload>\r\n
//! ```

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Greeting, Notice, Protocol, SlowConsumerError, Template};
use crate::login::Login;

/// The longest line that is accepted. No server sends a longer one, even an INFO that lists a cluster.
const MAX_LINE: usize = 64 * 1024;
const NOT_NATS: &str = "the server does not speak NATS; check the URL's scheme and port";
const LATEST: &str = "NATS/1.0\r\nCorecast-Latest: true\r\n\r\n";

pub struct Nats;

impl Protocol for Nats {
    fn hello(login: &Login, out: &mut Vec<u8>) {
        connect(login, json!({ "headers": false }), out);
    }

    /// Subscribers go on without headers, so the server strips them, and they still get MSG.
    fn hello_for_latest(login: &Login, out: &mut Vec<u8>) {
        connect(login, json!({ "headers": true }), out);
    }

    fn subscribe(id: u32, pattern: &str, out: &mut Vec<u8>) {
        out.extend(format!("SUB {pattern} {id}\r\n").bytes());
    }

    fn unsubscribe(id: u32, out: &mut Vec<u8>) {
        out.extend(format!("UNSUB {id}\r\n").bytes());
    }

    fn flush(out: &mut Vec<u8>) {
        out.extend_from_slice(b"PING\r\n");
    }

    fn heartbeat(out: &mut Vec<u8>) {
        out.extend_from_slice(b"PONG\r\n");
    }

    fn publish(subject: &str, size: usize) -> Template {
        template("PUB ", &format!("{subject} {size}\r\n"), size)
    }

    fn publish_latest(subject: &str, size: usize) -> Template {
        template("HPUB ", &format!("{subject} {} {}\r\n{LATEST}", LATEST.len(), LATEST.len() + size), size)
    }

    #[inline(always)]
    fn take_message<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
        let (line, rest) = split_line(input)?;
        let (payload, rest) = rest.split_at_checked(payload_size(line)?)?;
        *input = rest.strip_prefix(b"\r\n")?;
        Some(payload)
    }

    fn take_notice(input: &mut &[u8]) -> Result<Option<Notice>> {
        let Some((line, rest)) = split_line(input) else {
            ensure!(input.len() < MAX_LINE && !input.contains(&0), NOT_NATS);
            return Ok(None);
        };
        if let Some(size) = payload_size(line) {
            ensure!(rest.len() < size + 2, "the server sent a message that does not end after its {size} bytes");
            return Ok(None);
        }
        // A message with headers is left to a listener that takes it once it is whole.
        if line.starts_with(b"HMSG") {
            return Ok(None);
        }
        *input = rest;

        let line = String::from_utf8_lossy(line);
        let (verb, argument) = line.trim_end().split_once([' ', '\t']).unwrap_or((line.trim_end(), ""));
        Ok(Some(match verb {
            "INFO" => Notice::Greeting(greeting(argument)?),
            "PING" => Notice::Ping,
            "PONG" => Notice::Flushed,
            "+OK" => Notice::Other,
            "-ERR" => bail!(SlowConsumerError::Closed(format!("the server reported an error: {argument}"))),
            "MSG" => bail!("the server sent a message with no size: {line:?}"),
            _ => bail!(NOT_NATS),
        }))
    }
}

/// Sends `options`, and those that every connection has.
pub(super) fn connect(login: &Login, mut options: Value, out: &mut Vec<u8>) {
    (options["verbose"], options["pedantic"]) = (false.into(), false.into());
    options["name"] = env!("CARGO_PKG_NAME").into();
    if let Some((user, password)) = login.given() {
        (options["user"], options["pass"]) = (user.into(), password.into());
    }
    out.extend(format!("CONNECT {options}\r\n").bytes());
}

/// Builds a publishing frame. `head` is all that lies between the verb and the payload, and starts with the subject.
fn template(verb: &str, head: &str, size: usize) -> Template {
    let frame = [verb.as_bytes(), head.as_bytes(), &vec![0; size], b"\r\n"].concat();
    Template { frame, subject_at: verb.len(), payload_at: verb.len() + head.len() }
}

/// The first line, without its line feed, and what follows it.
#[inline(always)]
pub(super) fn split_line(input: &[u8]) -> Option<(&[u8], &[u8])> {
    let end = memchr::memchr(b'\n', input)?;
    Some((&input[..end], &input[end + 1..]))
}

/// The size that a MSG line ends with. Reading backwards spares us the fields before it.
#[inline(always)]
pub(super) fn payload_size(line: &[u8]) -> Option<usize> {
    const PLACES: [usize; 10] = [1, 10, 100, 1_000, 10_000, 100_000, 1_000_000, 10_000_000, 100_000_000, 1_000_000_000];

    let [b'M', b'S', b'G', b' ' | b'\t', fields @ .., b'\r'] = line else { return None };
    let mut size = 0;
    for (&byte, place) in fields.iter().rev().zip(PLACES) {
        match byte {
            b'0'..=b'9' => size += usize::from(byte - b'0') * place,
            b' ' | b'\t' if place > 1 => return Some(size),
            _ => break,
        }
    }
    None
}

fn greeting(json: &str) -> Result<Greeting> {
    #[derive(Deserialize)]
    struct Info {
        version: String,
        max_payload: usize,
        #[serde(default)]
        tls_required: bool,
    }

    let info: Info = serde_json::from_str(json).context("the server sent a bad INFO")?;
    ensure!(!info.tls_required, "the server requires TLS; use tls://");
    Ok(Greeting {
        product: format!("NATS {}", info.version),
        max_payload: info.max_payload,
        heartbeat: None,
        connection: None,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[derive(Clone, Debug, PartialEq)]
    enum Frame {
        Message(Vec<u8>),
        Notice(Notice),
    }

    /// Decodes as a connection does, keeping what is left of one piece for the next.
    fn decode<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> Result<Vec<Frame>> {
        let (mut frames, mut kept) = (Vec::new(), Vec::new());
        for piece in pieces {
            kept.extend_from_slice(piece);
            let mut input = &kept[..];
            loop {
                if let Some(payload) = Nats::take_message(&mut input) {
                    frames.push(Frame::Message(payload.to_vec()));
                } else if let Some(notice) = Nats::take_notice(&mut input)? {
                    frames.push(Frame::Notice(notice));
                } else {
                    break;
                }
            }
            kept = input.to_vec();
        }
        Ok(frames)
    }

    fn any_frame() -> impl Strategy<Value = (Vec<u8>, Frame)> {
        let notice = |text: &str, notice| Just((text.as_bytes().to_vec(), Frame::Notice(notice)));
        let greeting = Greeting { product: "NATS 2.1".into(), max_payload: 9, heartbeat: None, connection: None };
        // Payloads that look like the protocol are the ones that could mislead a parser.
        let message =
            (r"[a-z0-9.]{1,40}[ \t]{1,2}[0-9]{1,4}( [a-z0-9]{1,9})?", r"(\r\n|PING|MSG a 1 |[0-9]|\x00){0,60}")
                .prop_map(|(fields, payload)| {
                    let bytes = format!("MSG {fields} {}\r\n{payload}\r\n", payload.len());
                    (bytes.into_bytes(), Frame::Message(payload.into_bytes()))
                });
        prop_oneof![
            4 => message,
            1 => notice("PING\r\n", Notice::Ping),
            1 => notice("PONG\r\n", Notice::Flushed),
            1 => notice("+OK\r\n", Notice::Other),
            1 => notice("INFO {\"version\":\"2.1\",\"max_payload\":9} \r\n", Notice::Greeting(greeting)),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(4222), failure_persistence: None, cases: 64, ..ProptestConfig::default()
        })]

        #[test]
        fn frames_read_the_same_when_split_at_any_byte(sent in prop::collection::vec(any_frame(), 1..8)) {
            let (bytes, frames): (Vec<_>, Vec<_>) = sent.into_iter().unzip();
            let bytes = bytes.concat();
            for cut in 0..=bytes.len() {
                prop_assert_eq!(&decode([&bytes[..cut], &bytes[cut..]]).unwrap(), &frames);
            }
            prop_assert_eq!(decode(bytes.chunks(1)).unwrap(), frames);
        }
    }

    #[test]
    fn whatever_spoils_a_measurement_is_an_error() {
        let error = |bytes: &[u8]| decode([bytes]).unwrap_err().to_string();
        assert!(error(b"-ERR 'Slow Consumer'\r\n").ends_with("'Slow Consumer'"));
        assert!(error(b"MSG a 1 2\r\nabc\r\n").contains("does not end after its 2 bytes"));
        assert!(error(b"MSG a 1 x\r\n").contains("no size"));
        assert!(error(b"MSG a 1 99999999999999999999999\r\n").contains("no size"));
        assert!(error(b"INFO {\"version\":\"2\",\"max_payload\":9,\"tls_required\":true}\r\n").contains("TLS"));
        assert_eq!(error(b"HTTP/1.1 400 Bad Request\r\n"), NOT_NATS);
        assert_eq!(error(b"\x20\x00\x00\x00\x8a"), NOT_NATS);
    }
}
