//! corecast's native protocol, through the broker's own codec.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use corecast::address::Subject;
use corecast::message::{Choices, Draft, Identity, Message};
use corecast::wire::native::{BrokerFrame, ClientFrame, FilterKind, Head, Hello, PREFACE, Subscribe, encode_publish};

use super::{Greeting, Notice, Protocol, Requesting, SlowConsumerError, Template};
use crate::login::Login;

const NOT_NATIVE: &str = "the server does not speak corecast's protocol; check the URL's scheme and port";

pub struct Native;

pub(super) fn greet(login: &Login, identity: Option<Identity>, out: &mut Vec<u8>) {
    let (name, (user, password)) = (Some(env!("CARGO_PKG_NAME")), login.given().unzip());
    out.extend_from_slice(PREFACE);
    ClientFrame::Hello(Hello { name, user, password, identity, ..Hello::default() }).encode(out);
}

impl Protocol for Native {
    fn hello(login: &Login, out: &mut Vec<u8>) {
        greet(login, None, out);
    }

    fn subscribe(id: u32, pattern: &str, out: &mut Vec<u8>) {
        ClientFrame::Subscribe(Subscribe::new(id, FilterKind::ExactPattern, pattern.as_bytes())).encode(out);
    }

    fn unsubscribe(id: u32, out: &mut Vec<u8>) {
        ClientFrame::Unsubscribe { id, give_back: false }.encode(out);
    }

    fn flush(out: &mut Vec<u8>) {
        // Flushes are answered in order, so counting them does the token's job.
        ClientFrame::Flush { token: 0 }.encode(out);
    }

    fn heartbeat(out: &mut Vec<u8>) {
        ClientFrame::Heartbeat.encode(out);
    }

    fn publish(subject: &str, size: usize) -> Template {
        template(subject, size, Choices::default())
    }

    fn publish_latest(subject: &str, size: usize) -> Template {
        template(subject, size, Choices::default().with_latest(true))
    }

    #[inline(always)]
    fn take_message<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
        let head = Head::peek(input).ok()??;
        let Ok(BrokerFrame::Message { message, .. }) = BrokerFrame::decode(head.kind, head.body(input)?) else {
            return None;
        };
        let payload = match message {
            // With no flags there is only a subject to skip, and checking its rules would double the cost.
            [0, subject_len, rest @ ..] => rest.get(usize::from(*subject_len)..)?,
            _ => Message::framed(message)?.payload(),
        };
        *input = &input[head.size..];
        Some(payload)
    }

    fn take_notice(input: &mut &[u8]) -> Result<Option<Notice>> {
        let Some(head) = Head::peek(input).context(NOT_NATIVE)? else { return Ok(None) };
        // Read as a length, a text protocol's greeting would have us wait for a gigabyte.
        if head.kind.is_ascii() {
            bail!(NOT_NATIVE);
        }
        let Some(body) = head.body(input) else { return Ok(None) };
        *input = &input[head.size..];

        Ok(Some(match BrokerFrame::decode(head.kind, body).context("the server sent a bad frame")? {
            BrokerFrame::Welcome(welcome) => Notice::Greeting(Greeting {
                product: welcome.server.unwrap_or("corecast").to_owned(),
                max_payload: welcome.max_payload as usize,
                heartbeat: Some(Duration::from_millis(welcome.heartbeat_ms.into())),
                connection: Some(welcome.connection),
            }),
            BrokerFrame::Flushed { .. } => Notice::Flushed,
            BrokerFrame::Message { .. } => bail!("the server sent a malformed message"),
            BrokerFrame::Missed { count, .. } => bail!(SlowConsumerError::Missed(count)),
            BrokerFrame::Refused { code, text, .. } => bail!("the server refused a frame ({code}): {text}"),
            BrokerFrame::Closing { reason, text, .. } => {
                bail!(SlowConsumerError::Closed(format!("the server closed a connection ({reason}): {text}")))
            }
            _ => Notice::Other,
        }))
    }
}

fn template(subject: &str, size: usize, choices: Choices) -> Template {
    let mut frame = Vec::new();
    let address = Subject::new(subject).expect("the load generator's subjects are valid");
    encode_publish(&Draft { choices, ..Draft::new(address, &vec![0; size]) }, &mut frame);
    let subject_at = memchr::memmem::rfind(&frame, subject.as_bytes()).expect("a frame holds its subject");
    Template { payload_at: frame.len() - size, subject_at, frame }
}

impl Requesting for Native {
    const IS_ACKNOWLEDGED: bool = false;
    fn hello_for_requests(login: &Login, out: &mut Vec<u8>) {
        Self::hello(login, out);
    }

    fn request(subject: &str, reply: &str, payload: &[u8], out: &mut Vec<u8>) {
        let [subject, reply] =
            [subject, reply].map(|it| Subject::new(it).expect("the load generator's subjects are valid"));
        encode_publish(&Draft { reply: Some(reply), ..Draft::new(subject, payload) }, out);
    }

    #[inline(always)]
    fn take_reply<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
        Self::take_message(input)
    }
}

#[cfg(test)]
mod tests {
    use corecast::message::{ConnectionId, Delivery};
    use corecast::wire::native::{CloseReason, ErrorCode, Refusal};

    use super::*;

    fn encoded(frame: BrokerFrame<'_>) -> Vec<u8> {
        let mut out = Vec::new();
        frame.encode(&mut out);
        out
    }

    fn error(mut input: &[u8]) -> String {
        assert_eq!(Native::take_message(&mut input), None);
        Native::take_notice(&mut input).unwrap_err().to_string()
    }

    #[test]
    fn a_message_is_taken_only_once_it_is_whole() {
        for message in [&b"\x00\x01ahi"[..], b"\x02\x01a\x01rhi"] {
            let bytes = encoded(BrokerFrame::Message {
                id: 1,
                publisher: ConnectionId(1),
                delivery: Delivery::default(),
                message,
            });
            for cut in 0..bytes.len() {
                assert_eq!(Native::take_message(&mut &bytes[..cut]), None);
                assert_eq!(Native::take_notice(&mut &bytes[..cut]).unwrap(), None);
            }
            let mut input = &bytes[..];
            assert_eq!(Native::take_message(&mut input), Some(&b"hi"[..]));
            assert!(input.is_empty());
        }
    }

    #[test]
    fn whatever_spoils_a_measurement_is_an_error_in_the_servers_words() {
        let refused = BrokerFrame::Refused { what: Refusal::Subscribe { id: 1 }, code: ErrorCode::LIMIT, text: "full" };
        let closing = BrokerFrame::Closing { reason: CloseReason::SHUTDOWN, text: "bye", nodes: None };
        let cut_short = BrokerFrame::Message {
            id: 1,
            publisher: ConnectionId(1),
            delivery: Delivery::default(),
            message: b"\x00\x09a",
        };
        assert!(
            error(&encoded(BrokerFrame::Missed { id: 1, count: 7, is_discarded: true })).contains("dropped 7 messages")
        );
        assert!(error(&encoded(refused)).ends_with("(limit): full"));
        assert!(error(&encoded(closing)).ends_with("(shutdown): bye"));
        assert!(error(&encoded(cut_short)).contains("malformed"));
    }

    #[test]
    fn a_nats_greeting_is_known_at_once_for_the_wrong_protocol() {
        assert_eq!(error(b"INFO {"), NOT_NATIVE);
    }
}
