//! Owns a connection's state in the native protocol: it takes the handshake, and turns each frame into calls on the
//! broker. The frames' bytes are left to `wire::native`.

mod encoder;
mod publish;
mod refusal;
mod subscribe;

use std::time::Duration;

pub use encoder::NativeEncoder;
use publish::Publisher;

use super::conversation::{Call, Close, Conversation, Peer, Stop};
use crate::access::LoginError;
use crate::config::Limits;
use crate::message::stored::MessageId;
use crate::message::{ClientId, Disposition, Identity, MAX_OVERHEAD, Reader};
use crate::wire::native::{
    BrokerFrame, ClientFrame, CloseReason, Head, Hello, MAX_CONTROL_LEN, PREFACE, PUBLISH, PUBLISH_LOSSY, STORE,
    Subscribe, VERSION, Welcome,
};

/// The bytes that a STORE's sequence number and floor take ahead of its message.
const STORE_NUMBERS: usize = 16;

#[derive(Default)]
pub struct Native {
    has_preface: bool,
    peer: Option<Peer>,
    publisher: Publisher,
    /// How many bytes are still to be skipped of a frame that was refused for its size.
    skip: usize,
    /// The current FORGET has been sent to the owners, and waits to be committed.
    is_forgetting: bool,
}

#[cold]
fn protocol_error(text: impl ToString) -> Stop {
    Close::new(CloseReason::PROTOCOL_ERROR, text).into()
}

impl Conversation for Native {
    #[inline(always)]
    fn step(&mut self, call: &mut Call<'_>, bytes: &[u8]) -> Result<usize, Stop> {
        if !self.has_preface {
            return self.read_preface(bytes);
        }
        if self.skip > 0 && !bytes.is_empty() {
            let skipped = self.skip.min(bytes.len());
            self.skip -= skipped;
            return Ok(skipped);
        }
        let head = Head::peek(bytes).map_err(protocol_error)?.ok_or(Stop::Need(Head::SIZE))?;
        if head.size > 4 + MAX_CONTROL_LEN && self.is_too_large(call, head, bytes)? {
            self.skip = head.size;
            return Ok(0);
        }
        let body = head.body(bytes).ok_or(Stop::Need(head.size))?;
        call.yield_if_busy()?;
        if head.kind == PUBLISH && self.peer.is_some() {
            self.publisher.publish(call, None, body)?;
        } else {
            self.act_on(call, head, body)?;
        }
        Ok(head.size)
    }

    fn peer(&self) -> Option<&Peer> {
        self.peer.as_ref()
    }

    fn client_id(&self) -> Option<ClientId> {
        self.publisher.identity.map(|identity| identity.client)
    }

    fn heartbeat(&self, out: &mut Vec<u8>) {
        BrokerFrame::Heartbeat.encode(out);
    }

    fn farewell(&self, close: &Close, out: &mut Vec<u8>) {
        BrokerFrame::Closing { reason: close.reason, text: &close.text, nodes: None }.encode(out);
    }
}

impl Native {
    /// Acts on any frame but a plain PUBLISH. It is kept out of [`Conversation::step`] so that the hot loop stays
    /// small.
    #[inline(never)]
    fn act_on(&mut self, call: &mut Call<'_>, head: Head, body: &[u8]) -> Result<(), Stop> {
        let frame = ClientFrame::decode(head.kind, body).map_err(protocol_error)?;
        if matches!(frame, ClientFrame::Hello(_)) == self.peer.is_some() {
            return Err(protocol_error("HELLO must be the first frame, and come only once"));
        }
        match frame {
            ClientFrame::Publish(message) => self.publisher.publish(call, None, message)?,
            ClientFrame::Store { sequence, floor, message } => {
                self.publisher.publish(call, Some((sequence, floor)), message)?
            }
            ClientFrame::Settle { id, disposition, messages } => {
                let ids = messages.iter().map(|&id| MessageId(u64::from_le_bytes(id)));
                call.broker.admit(body.len())?;
                call.broker.settle(&id.to_le_bytes(), disposition, ids);
            }
            ClientFrame::Subscribe(request) => subscribe::subscribe(call, self.publisher.identity, &request)?,
            ClientFrame::Unsubscribe { id, give_back } => {
                call.broker.admit_unsubscribe(&id.to_le_bytes())?;
                if give_back {
                    call.broker.give_back(&id.to_le_bytes(), Disposition::Unseen);
                }
                call.broker.unsubscribe(&id.to_le_bytes());
            }
            ClientFrame::Flush { token } => {
                call.broker.flush()?;
                call.reply(|out| BrokerFrame::Flushed { token }.encode(out));
            }
            ClientFrame::Forget { token, kind, filter } => {
                subscribe::forget(call, &Subscribe::new(token, kind, filter), &mut self.is_forgetting)?
            }
            ClientFrame::ListDurables { token } => subscribe::manage_durables(call, token, None)?,
            ClientFrame::DeleteDurable { token, name } => subscribe::manage_durables(call, token, Some(name))?,
            ClientFrame::Gap { count } => self.publisher.note_gap(call, count),
            ClientFrame::Heartbeat => call.broker.count_input(head.size),
            ClientFrame::Hello(hello) => {
                (self.peer, self.publisher.identity) = (Some(welcome(call, &hello)?), hello.identity)
            }
        }
        Ok(())
    }

    #[cold]
    fn read_preface(&mut self, bytes: &[u8]) -> Result<usize, Stop> {
        if !PREFACE.starts_with(&bytes[..bytes.len().min(PREFACE.len())]) {
            return Err(protocol_error("this port speaks corecast's native protocol, which starts with CORECAST"));
        }
        self.has_preface = bytes.len() >= PREFACE.len();
        if self.has_preface { Ok(PREFACE.len()) } else { Err(Stop::Need(bytes.len() + 1)) }
    }

    /// Checks a long frame's size before the rest of it is buffered, and refuses a message that is over the limit.
    #[inline(never)]
    fn is_too_large(&mut self, call: &mut Call<'_>, Head { kind, size }: Head, bytes: &[u8]) -> Result<bool, Stop> {
        if !matches!(kind, PUBLISH | PUBLISH_LOSSY | STORE) || self.peer.is_none() {
            let text = format!("a frame of type {kind:#04x} is {size} bytes, over the limit of {MAX_CONTROL_LEN}");
            return Err(protocol_error(text));
        }
        if size <= Head::SIZE + STORE_NUMBERS + MAX_OVERHEAD + call.broker.limits().max_payload {
            return Ok(false);
        }
        let sequence =
            (kind == STORE).then(|| Reader::new(&bytes[Head::SIZE..]).u64().ok_or(Stop::Need(bytes.len() + 1)));
        self.publisher.refuse_oversized(call, sequence.transpose()?, size - Head::SIZE);
        Ok(true)
    }
}

fn welcome(call: &mut Call<'_>, hello: &Hello<'_>) -> Result<Peer, Stop> {
    let Hello { min_version, max_version, .. } = *hello;
    if !(min_version..=max_version).contains(&VERSION) {
        let text =
            format!("the client speaks versions {min_version} to {max_version}, and the broker {VERSION}; upgrade");
        return Err(Close::new(CloseReason::UNSUPPORTED_VERSION, text).into());
    }
    let [user, password] = [hello.user, hello.password].map(|text| text.unwrap_or_default().as_bytes());
    let nodes = call.broker.cluster.as_ref().map(|cluster| cluster.native_urls());
    match call.log_in(user, password)? {
        // The client may know only this node, and so is told of the others.
        Err(LoginError::Unavailable(text)) => {
            call.reply(|out| {
                BrokerFrame::Closing { reason: CloseReason::UNAVAILABLE, text, nodes: nodes.as_deref() }.encode(out)
            });
            return Err(Stop::Done);
        }
        outcome => outcome.map_err(Close::from)?,
    }
    let heartbeat = match hello.heartbeat_ms {
        0 => call.broker.limits().heartbeat,
        ms => Duration::from_millis(ms.into()).clamp(Limits::MIN_HEARTBEAT, Limits::MAX_DURATION),
    };
    let welcome = Welcome {
        version: VERSION,
        connection: call.broker.connection_id(),
        max_payload: call.broker.limits().max_payload as u32,
        heartbeat_ms: heartbeat.as_millis() as u32,
        server: Some(concat!("corecast ", env!("CARGO_PKG_VERSION"))),
        directory: call.broker.directory_id(),
        nodes: nodes.as_deref(),
    };
    call.reply(|out| BrokerFrame::Welcome(welcome).encode(out));
    if let Some(Identity { client, .. }) = hello.identity {
        call.broker.report_earlier_losses(client);
    }
    Ok(Peer::new(hello.name, heartbeat))
}
