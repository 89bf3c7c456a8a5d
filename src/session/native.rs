//! A conversation in the native protocol.

use std::time::Duration;

use super::conversation::{Call, Close, Conversation, Halt, Peer};
use super::input::Stop;
use crate::address::{ChannelSet, Filter, Pattern, Subject};
use crate::broker::{Broker, Encoder, Notice, Output, Parcel, Slot, SubscribeError, Wait, Wanted};
use crate::config::Limits;
use crate::message::{MAX_OVERHEAD, Message, MessageError};
use crate::wire::native::{
    BrokerFrame, ClientFrame, CloseReason, ErrorCode, FilterKind, Head, Hello, MAX_CONTROL_LEN, PREFACE, PUBLISH,
    Refusal, Subscribe, VERSION, Welcome, encode_message_head,
};

#[derive(Default)]
pub struct Native {
    has_preface: bool,
    peer: Option<Peer>,
    /// The PUBLISH frames so far.
    published: u64,
    /// What is still to come of a frame that was refused for its size.
    skip: usize,
}

fn protocol_error(text: impl ToString) -> Stop<Halt> {
    Close::new(CloseReason::PROTOCOL_ERROR, text).into()
}

impl Conversation for Native {
    fn receive(&mut self, call: &mut Call<'_>, bytes: &mut &[u8]) -> Stop<Halt> {
        loop {
            match self.step(call.broker, call.slot, bytes) {
                Ok(used) => *bytes = &bytes[used..],
                Err(stop) => return stop,
            }
        }
    }

    fn peer(&self) -> Option<&Peer> {
        self.peer.as_ref()
    }

    fn heartbeat(&self, out: &mut Vec<u8>) {
        BrokerFrame::Heartbeat.encode(out);
    }

    fn farewell(&self, close: &Close, out: &mut Vec<u8>) {
        BrokerFrame::Closing { reason: close.reason, text: &close.text }.encode(out);
    }
}

impl Native {
    /// Acts on the frame at the start of `bytes`, and gives its size.
    #[inline]
    fn step(&mut self, broker: &mut Broker, slot: Slot, bytes: &[u8]) -> Result<usize, Stop<Halt>> {
        if !self.has_preface {
            return self.read_preface(bytes);
        }
        if self.skip > 0 && !bytes.is_empty() {
            let skipped = self.skip.min(bytes.len());
            self.skip -= skipped;
            return Ok(skipped);
        }
        let head = Head::peek(bytes).map_err(protocol_error)?.ok_or(Stop::Need(Head::SIZE))?;
        if head.size > 4 + MAX_CONTROL_LEN {
            if head.kind != PUBLISH || self.peer.is_none() {
                let Head { kind, size } = head;
                let text = format!("a frame of type {kind:#04x} is {size} bytes, over the limit of {MAX_CONTROL_LEN}");
                return Err(protocol_error(text));
            }
            if head.size > Head::SIZE + MAX_OVERHEAD + broker.limits().max_payload {
                self.refuse_oversized(broker, slot, head.size - Head::SIZE);
                self.skip = head.size;
                return Ok(0);
            }
        }
        let body = head.body(bytes).ok_or(Stop::Need(head.size))?;
        if broker.is_busy() {
            return Err(Stop::Halt(Halt::Yield));
        }
        match (ClientFrame::decode(head.kind, body).map_err(protocol_error)?, self.peer.is_some()) {
            (ClientFrame::Publish(message), true) => self.publish(broker, slot, message)?,
            (ClientFrame::Subscribe(request), true) => {
                broker.admit_subscription(slot)?;
                subscribe(broker, slot, &request);
            }
            (ClientFrame::Unsubscribe { id }, true) => broker.unsubscribe(slot, &id.to_le_bytes()),
            (ClientFrame::Flush { token }, true) => {
                broker.flush(slot)?;
                broker.reply(slot, |out| BrokerFrame::Flushed { token }.encode(out));
            }
            (ClientFrame::Heartbeat, true) => broker.count_input(head.size),
            (ClientFrame::Hello(hello), false) => self.peer = Some(welcome(broker, slot, &hello)?),
            _ => return Err(protocol_error("HELLO must be the first frame, and come only once")),
        }
        Ok(head.size)
    }

    fn read_preface(&mut self, bytes: &[u8]) -> Result<usize, Stop<Halt>> {
        if !PREFACE.starts_with(&bytes[..bytes.len().min(PREFACE.len())]) {
            return Err(protocol_error("this port speaks corecast's native protocol, which starts with CORECAST"));
        }
        self.has_preface = bytes.len() >= PREFACE.len();
        if self.has_preface { Ok(PREFACE.len()) } else { Err(Stop::Need(bytes.len() + 1)) }
    }

    #[inline]
    fn publish(&mut self, broker: &mut Broker, slot: Slot, bytes: &[u8]) -> Result<(), Wait> {
        let max_payload = broker.limits().max_payload;
        match Message::parse(bytes) {
            Ok(message) if bytes.len() > max_payload && message.payload().len() > max_payload => {
                self.refuse_oversized(broker, slot, message.payload().len());
            }
            Ok(message) => {
                broker.publish(slot, message)?;
                self.published += 1;
            }
            Err(error) => {
                let code = match error {
                    MessageError::Subject(_) | MessageError::Channel(_) | MessageError::Reply(_) => {
                        ErrorCode::BAD_ADDRESS
                    }
                    MessageError::Truncated | MessageError::Header(_) => ErrorCode::BAD_MESSAGE,
                    MessageError::UnknownFlags(_) => ErrorCode::UNSUPPORTED,
                };
                self.refuse_publish(broker, slot, code, &error.to_string());
            }
        }
        Ok(())
    }

    #[cold]
    fn refuse_oversized(&mut self, broker: &mut Broker, slot: Slot, len: usize) {
        let max = broker.limits().max_payload;
        let text =
            format!("a message of {len} bytes is over the limit of {max}; split it, or raise limits.max_payload");
        self.refuse_publish(broker, slot, ErrorCode::TOO_LARGE, &text);
    }

    #[cold]
    fn refuse_publish(&mut self, broker: &mut Broker, slot: Slot, code: ErrorCode, text: &str) {
        self.published += 1;
        let what = Refusal::Publish { number: self.published };
        broker.reply(slot, |out| BrokerFrame::Refused { what, code, text }.encode(out));
    }
}

fn welcome(broker: &mut Broker, slot: Slot, hello: &Hello<'_>) -> Result<Peer, Close> {
    let Hello { min_version, max_version, .. } = *hello;
    if !(min_version..=max_version).contains(&VERSION) {
        let text =
            format!("the client speaks versions {min_version} to {max_version}, and the broker {VERSION}; upgrade");
        return Err(Close::new(CloseReason::UNSUPPORTED_VERSION, text));
    }
    let heartbeat = match hello.heartbeat_ms {
        0 => broker.limits().heartbeat,
        ms => Duration::from_millis(ms.into()).clamp(Limits::MIN_HEARTBEAT, Limits::MAX_DURATION),
    };
    let welcome = Welcome {
        version: VERSION,
        connection: broker.connection_id(slot),
        max_payload: broker.limits().max_payload as u32,
        heartbeat_ms: heartbeat.as_millis() as u32,
        server: Some(concat!("corecast ", env!("CARGO_PKG_VERSION"))),
    };
    broker.reply(slot, |out| BrokerFrame::Welcome(welcome).encode(out));
    Ok(Peer::new(hello.name, heartbeat))
}

fn subscribe(broker: &mut Broker, slot: Slot, request: &Subscribe<'_>) {
    let result = read_filter(request).and_then(|filter| {
        let wanted = Wanted { group: request.group, ..Wanted::new(filter) };
        broker.subscribe(slot, &request.id.to_le_bytes(), wanted).map_err(|error| match error {
            SubscribeError::LabelInUse | SubscribeError::BadGroup => (ErrorCode::BAD_SUBSCRIPTION, error.to_string()),
            SubscribeError::TooMany(_) => (ErrorCode::LIMIT, error.to_string()),
        })
    });
    if let Err((code, text)) = result {
        let what = Refusal::Subscribe { id: request.id };
        broker.reply(slot, |out| BrokerFrame::Refused { what, code, text: &text }.encode(out));
    }
}

fn read_filter(request: &Subscribe<'_>) -> Result<Filter, (ErrorCode, String)> {
    fn checked(filter: Result<impl Into<Filter>, impl ToString>) -> Result<Filter, (ErrorCode, String)> {
        filter.map(Into::into).map_err(|error| (ErrorCode::BAD_ADDRESS, error.to_string()))
    }
    if let Some(tag) = request.unknown_field {
        return Err((ErrorCode::UNSUPPORTED, format!("SUBSCRIBE field {tag} is not known; upgrade the broker")));
    }
    match request.kind {
        FilterKind::Pattern => checked(Pattern::new(request.filter)),
        FilterKind::ExactPattern => checked(Pattern::exact(request.filter)),
        FilterKind::ChannelSet => checked(String::from_utf8_lossy(request.filter).parse::<ChannelSet>()),
    }
}

/// A subscription's label is its ID.
pub struct NativeEncoder;

#[inline]
fn id_of(label: &[u8]) -> u32 {
    u32::from_le_bytes(label.try_into().expect("the label is an ID"))
}

impl Encoder for NativeEncoder {
    fn message(&mut self, label: &[u8], parcel: &Parcel<'_>, out: &mut Output) {
        encode_message_head(id_of(label), parcel.publisher, parcel.size(), out.bytes());
        out.put_end_of(parcel, parcel.size());
    }

    fn notice(&mut self, label: &[u8], notice: &Notice, out: &mut Vec<u8>) {
        let id = id_of(label);
        let frame = match notice {
            Notice::Subscribed => BrokerFrame::Subscribed { id },
            Notice::Unsubscribed => BrokerFrame::Unsubscribed { id },
            Notice::Missed(count) => BrokerFrame::Missed { id, count: *count },
            Notice::NoResponders(request) => {
                BrokerFrame::NoResponders { id, reply: request.parcel().message.reply().map_or("", Subject::as_str) }
            }
        };
        frame.encode(out);
    }
}
