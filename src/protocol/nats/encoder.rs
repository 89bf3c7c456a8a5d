//! Encodes deliveries as MSG and HMSG, and notices as statuses, headers or -ERR. When they are sent is left to the
//! outbox.

use std::fmt::Display;

use foldhash::HashMap;
use serde_json::json;

use super::handshake::Options;
use crate::address::{Address, Subject};
use crate::connections::{Encoder, Notice, Output};
use crate::mesh::{AckKind, PublishAck};
use crate::message::{Delivery, Message, MessageRef, REPLY_HEADER, SUBJECT_HEADER, choice_headers};
use crate::wire::nats::{CRLF, MessageLine, headers, put_error, subject};

const MISSED: &str = "Corecast-Missed";
const REDELIVERED: &str = "Corecast-Redelivered";
/// NATS has no command for the end of the last values, so the final one says so.
const LAST_VALUE: &str = "Corecast-Last-Value";

/// A subscription's label is its sid.
#[derive(Default)]
pub struct NatsEncoder {
    options: Options,
    /// NATS has no command for a gap, so each count waits for its subscription's next message.
    missed: HashMap<Box<[u8]>, u64>,
}

impl NatsEncoder {
    pub(super) fn new(options: Options) -> Self {
        Self { options, missed: HashMap::default() }
    }

    #[inline(never)]
    fn put_headers(&mut self, sid: &[u8], message: Message<'_>, delivery: &Delivery, out: &mut Vec<u8>) {
        let (mut digits, mut ttl) = (itoa::Buffer::new(), String::new());
        let redelivered = delivery.redelivered.then_some((REDELIVERED, &b"true"[..]));
        let last_value =
            delivery.last_value.map(|is_final| (LAST_VALUE, if is_final { "end" } else { "true" }.as_bytes()));
        let missed = self.missed.remove(sid).map(|count| (MISSED, digits.format(count).as_bytes()));
        // A publisher's headers with these names are left out, since receivers take them for the broker's.
        let reserved = [MISSED, REDELIVERED, LAST_VALUE, SUBJECT_HEADER, REPLY_HEADER];
        let is_own = |name: &str| !reserved.iter().any(|reserved| reserved.eq_ignore_ascii_case(name));
        let own = message.headers().iter().filter(|(name, _)| is_own(name));
        let choices = choice_headers::headers(message.choices(), &mut ttl);
        headers::put(own.chain(choices).chain(redelivered).chain(last_value).chain(missed), out);
    }
}

impl Encoder for NatsEncoder {
    fn message(&mut self, sid: &[u8], shared: &MessageRef<'_>, delivery: &Delivery, out: &mut Output) {
        let message = **shared;
        let (address, reply, payload_len) = (message.address(), message.reply(), message.payload().len());
        let line = MessageLine { address, sid, reply, headers_len: 0, payload_len };
        let is_bare = message.headers().is_empty() && message.choices().is_empty() && !delivery.redelivered;
        if self.options.headers && !(is_bare && self.missed.is_empty()) {
            put_with_headers(line, out.bytes(), |out| self.put_headers(sid, message, delivery, out));
        } else {
            line.encode(out.bytes());
        }
        out.put_end_of(shared, payload_len);
        out.bytes().extend_from_slice(CRLF);
    }

    fn notice(&mut self, sid: &[u8], notice: &Notice, out: &mut Vec<u8>) {
        match notice {
            Notice::Missed(count) if self.options.headers => *self.missed.entry(sid.into()).or_default() += count,
            Notice::Unsubscribed => _ = self.missed.remove(sid),
            Notice::NoResponders(request) if self.options.no_responders => {
                let (request, mut asked) = (request.view(), Vec::new());
                subject::put(request.address(), &mut asked);
                let status = [(headers::VERSION, &b"503"[..]), ("Nats-Subject", &asked)];
                if let Some(inbox) = request.reply() {
                    put_with_headers(answer_line(inbox, sid), out, |out| headers::put(status, out));
                    out.extend_from_slice(CRLF);
                }
            }
            Notice::Forbidden(forbidden) => {
                let subject = forbidden.filter.as_ref().map(subject::text_of).unwrap_or_default();
                put_error(refused_subscription(&subject, forbidden.group.as_deref(), forbidden), out);
            }
            Notice::Acked(answer) => put_answer(sid, answer, out),
            _ => {}
        }
    }
}

/// Returns the text of the -ERR that refuses a subscription. Clients find the subscription by the subject and the group
/// in it.
///
/// A permissions violation is the only -ERR after which every client keeps its connection, so it is used for any cause.
pub fn refused_subscription(subject: &str, group: Option<&str>, why: impl Display) -> String {
    let group = group.map(|name| format!(" using queue \"{name}\"")).unwrap_or_default();
    format!("Permissions Violation for Subscription to \"{subject}\"{group}: {why}")
}

/// Writes the -ERR that refuses a publish. Like [`refused_subscription`], it is a permissions violation whatever the
/// cause.
pub fn put_refused_publish(subject: &[u8], why: impl Display, out: &mut Vec<u8>) {
    let subject = String::from_utf8_lossy(subject);
    put_error(format_args!("Permissions Violation for Publish to \"{subject}\": {why}"), out);
}

/// Answers a reply address as JetStream would, so that its clients' `publish` understands.
fn put_answer(sid: &[u8], answer: &PublishAck, out: &mut Vec<u8>) {
    let message = answer.message.view();
    let Some(inbox) = message.reply().filter(|_| answer.kind == AckKind::Reply) else {
        if let Err(refusal) = answer.result {
            let mut subject = Vec::new();
            subject::put(message.address(), &mut subject);
            put_refused_publish(&subject, refusal, out);
        }
        return;
    };
    let json = match answer.result {
        Ok(backlogs) => format!(r#"{{"stream":"corecast","seq":0,"backlogs":{backlogs}}}"#),
        Err(refusal) => {
            json!({ "error": { "code": 503, "err_code": 10077, "description": refusal.to_string() } }).to_string()
        }
    };
    MessageLine { payload_len: json.len(), ..answer_line(inbox, sid) }.encode(out);
    out.extend_from_slice(json.as_bytes());
    out.extend_from_slice(CRLF);
}

fn answer_line<'a>(inbox: Subject<'a>, sid: &'a [u8]) -> MessageLine<'a> {
    MessageLine { address: Address::Subject(inbox), sid, reply: None, headers_len: 0, payload_len: 0 }
}

/// Writes an HMSG line and its headers. The line has the headers' length, so it is written after them and moved ahead.
fn put_with_headers(line: MessageLine<'_>, out: &mut Vec<u8>, put_headers: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    put_headers(out);
    let headers_len = out.len() - start;
    MessageLine { headers_len, ..line }.encode(out);
    out[start..].rotate_left(headers_len);
}
