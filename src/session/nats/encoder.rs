//! Deliveries as MSG and HMSG.

use foldhash::HashMap;

use super::handshake::Options;
use crate::address::{Address, Subject};
use crate::broker::{Encoder, Notice, Output, Parcel};
use crate::message::Message;
use crate::wire::nats::{CRLF, MessageLine, headers, subject};

const MISSED: &str = "Corecast-Missed";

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

    fn put_headers(&mut self, sid: &[u8], message: Message<'_>, out: &mut Vec<u8>) {
        let mut digits = itoa::Buffer::new();
        let missed = self.missed.remove(sid).map(|count| (MISSED, digits.format(count).as_bytes()));
        // Only the broker may say that messages were missed.
        let own = message.headers().iter().filter(|(name, _)| !name.eq_ignore_ascii_case(MISSED));
        headers::put(own.chain(missed), out);
    }
}

impl Encoder for NatsEncoder {
    fn message(&mut self, sid: &[u8], parcel: &Parcel<'_>, out: &mut Output) {
        let message = parcel.message;
        let (address, reply, payload_len) = (message.address(), message.reply(), message.payload().len());
        let line = MessageLine { address, sid, reply, headers_len: 0, payload_len };
        if self.options.headers && !(message.headers().is_empty() && self.missed.is_empty()) {
            put_with_headers(line, out.bytes(), |out| self.put_headers(sid, message, out));
        } else {
            line.encode(out.bytes());
        }
        out.put_end_of(parcel, payload_len);
        out.bytes().extend_from_slice(CRLF);
    }

    fn notice(&mut self, sid: &[u8], notice: &Notice, out: &mut Vec<u8>) {
        match notice {
            Notice::Missed(count) if self.options.headers => *self.missed.entry(sid.into()).or_default() += count,
            Notice::Unsubscribed => _ = self.missed.remove(sid),
            Notice::NoResponders(request) if self.options.no_responders => {
                let (request, mut asked) = (request.parcel().message, Vec::new());
                subject::put(request.address(), &mut asked);
                let status = [(headers::VERSION, &b"503"[..]), ("Nats-Subject", &asked)];
                if let Some(inbox) = request.reply() {
                    put_with_headers(answer_line(inbox, sid), out, |out| headers::put(status, out));
                    out.extend_from_slice(CRLF);
                }
            }
            Notice::Subscribed | Notice::Missed(_) | Notice::NoResponders(_) => {}
        }
    }
}

fn answer_line<'a>(inbox: Subject<'a>, sid: &'a [u8]) -> MessageLine<'a> {
    MessageLine { address: Address::Subject(inbox), sid, reply: None, headers_len: 0, payload_len: 0 }
}

/// The line gives the length of the headers, so it is written after them, and then moved ahead.
fn put_with_headers(line: MessageLine<'_>, out: &mut Vec<u8>, put_headers: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    put_headers(out);
    let headers_len = out.len() - start;
    MessageLine { headers_len, ..line }.encode(out);
    out[start..].rotate_left(headers_len);
}
