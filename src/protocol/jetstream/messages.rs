//! Handles what clients ask and say about a stream's messages: gets, pulls, acknowledgements and flow control.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::{Value, json};

use super::request::{ApiRequest, Outcome, object_in};
use super::streams::filter_in;
use crate::address::Subject;
use crate::address::escape::nats_text;
use crate::broker::{Handle, StreamHandle};
use crate::catalog::stream::{
    Lookup, Nanos, Start, StoredMessage, StreamError, StreamReply, StreamRequest, SubjectFilter, from_json,
};
use crate::mesh::stream::{Ack, Pull, ToStream};
use crate::message::{Draft, Headers, Message, STATUS_HEADER, parse_duration};
use crate::time::Timestamp;
use crate::wire::nats::headers;

/// The most bytes of the reason that a client gives for giving a message up.
const MAX_REASON_BYTES: usize = 1024;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Get {
    seq: u64,
    last_by_subj: String,
    next_by_subj: String,
    start_time: Option<Timestamp>,
    batch: usize,
    max_bytes: usize,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct PullRequest {
    batch: i64,
    max_bytes: i64,
    expires: Nanos,
    idle_heartbeat: Nanos,
    no_wait: bool,
    group: String,
    id: String,
    min_pending: u64,
    min_ack_pending: u64,
    priority: u8,
}

impl Get {
    fn lookup(&self) -> Result<Lookup, StreamError> {
        // No message has a subject that is not valid.
        let read = |text| filter_in(text).map_err(|_| StreamError::no_message());
        let (last, next) = (read(&self.last_by_subj)?, read(&self.next_by_subj)?);
        let start = self.start_time.map_or(Start::Sequence(self.seq), Start::Time);
        let is_search = next.is_some() || self.start_time.is_some() || self.batch > 0;
        let (filters, most) = (Vec::from_iter(next), self.batch.max(1));
        let most_bytes = if self.max_bytes == 0 { usize::MAX } else { self.max_bytes };
        match last {
            Some(filter) if self.seq == 0 && !is_search => Ok(Lookup::Last(filter)),
            None if is_search && (self.seq == 0 || self.start_time.is_none()) => {
                Ok(Lookup::From { start, filters, most, most_bytes })
            }
            None if self.seq > 0 && !is_search => Ok(Lookup::At(self.seq)),
            _ => Err(StreamError::bad_request()),
        }
    }
}

pub fn get(request: &mut ApiRequest<'_, '_>, stream: &str) -> Outcome<Value> {
    let get: Get = request.read()?;
    let lookup = if get.batch > 0 || get.max_bytes > 0 { Err(StreamError::bad_request()) } else { get.lookup() }?;
    let stream = request.stream(stream)?;
    let StreamReply::Messages(found) = request.ask(&stream, StreamRequest::Get(lookup))? else {
        unreachable!("messages were asked for")
    };
    let StoredMessage { sequence, time, message } = found.first().ok_or_else(StreamError::no_message)?;
    let (message, mut block) = (message.view(), Vec::new());
    headers::put(message.headers().iter(), &mut block);
    let mut fields = json!({ "subject": nats_text(message.address().as_bytes()), "seq": sequence, "time": time });
    for (name, bytes) in [("hdrs", &block[..]), ("data", message.payload())].into_iter().filter(|it| !it.1.is_empty()) {
        fields[name] = BASE64_STANDARD.encode(bytes).into();
    }
    Ok(json!({ "message": fields }))
}

/// Answers with an empty message that has a status, such as `408 Bad Request`.
fn refuse(broker: &mut Handle<'_>, inbox: Subject<'_>, status: &str) {
    let (mut headers, line) =
        (Headers::new(), String::from_iter(status.chars().filter(|it| !it.is_control()).take(256)));
    headers.append(STATUS_HEADER, line).expect("it is one short line");
    StreamHandle(broker).answer(Draft { headers: headers.as_ref(), ..Draft::new(inbox, &[]) }.encode(&mut Vec::new()));
}

/// `rest` is the stream's name, and may go on with a subject. Says whether the stream takes direct gets.
pub fn direct_get(broker: &mut Handle<'_>, rest: &str, inbox: Subject<'_>, body: &[u8]) -> bool {
    let (name, subject) = rest.split_once('.').map_or((rest, None), |(name, subject)| (name, Some(subject)));
    let Some(stream) = broker.catalog().find_stream(name).filter(|it| it.config.allow_direct).cloned() else {
        return false;
    };
    let lookup = match (subject, object_in(body)) {
        (None, Ok(object)) if object.is_empty() => Err("408 Empty Request".into()),
        (Some(subject), Ok(object)) if object.is_empty() => {
            SubjectFilter::new(subject).map(|it| (Lookup::Last(it), false)).or(Err("408 Bad Request".into()))
        }
        (Some(_), _) => Err("408 Bad Request".into()),
        (None, object) => match object.and_then(|object| from_json::<Get>(object.into())) {
            Ok(get) => get.lookup().map(|it| (it, get.batch > 0)).map_err(|error| {
                if error == StreamError::no_message() { "404 Message Not Found" } else { "408 Bad Request" }.into()
            }),
            Err(error) => Err(format!("408 Malformed Request - {error}")),
        },
    };
    match lookup {
        Ok((lookup, is_batch)) => {
            let (user, inbox) = (broker.user().clone(), inbox.as_bytes().into());
            StreamHandle(broker).tell(&stream, ToStream::DirectGet { user, lookup, is_batch, inbox }, body.len());
        }
        Err(status) => refuse(broker, inbox, &status),
    }
    true
}

/// `rest` is the stream's name and the consumer's. Says whether there is such a stream.
pub fn pull(broker: &mut Handle<'_>, rest: &str, inbox: Subject<'_>, body: &[u8]) -> bool {
    let Some((name, consumer)) = rest.split_once('.') else { return false };
    let Some(stream) = broker.catalog().find_stream(name).cloned() else { return false };
    match read_pull(body) {
        Ok(pull) => {
            let (user, consumer, inbox) = (broker.user().clone(), consumer.into(), inbox.as_bytes().into());
            StreamHandle(broker).tell(&stream, ToStream::Pull { user, consumer, pull, inbox }, body.len());
        }
        Err(why) => refuse(broker, inbox, &format!("400 Bad Request - {why}")),
    }
    true
}

fn read_pull(body: &[u8]) -> Result<Pull, String> {
    // The oldest clients send only the size of the batch.
    if !body.trim_ascii_start().starts_with(b"{") {
        let batch = str::from_utf8(body.trim_ascii()).ok().and_then(|text| text.parse().ok());
        return Ok(Pull { batch: batch.unwrap_or(1), ..Pull::default() });
    }
    let asked: PullRequest = object_in(body).and_then(|it| from_json(it.into())).map_err(|error| error.description)?;
    let (expires, heartbeat) = (asked.expires.get(), asked.idle_heartbeat.get());
    if heartbeat.is_some_and(|heartbeat| 2 * heartbeat > expires.unwrap_or_default()) {
        return Err("heartbeat value too large".into());
    } else if asked.priority > 9 {
        return Err("Priority must be between 0 and 9".into());
    } else if asked.group.len().max(asked.id.len()) > 255 {
        return Err("group and id have at most 255 bytes".into());
    }
    let (count, text) = (|it: u64| (it > 0).then_some(it), |it: String| (!it.is_empty()).then(|| it.into()));
    Ok(Pull {
        batch: asked.batch.max(1) as u64,
        max_bytes: count(asked.max_bytes.max(0) as u64),
        expires,
        heartbeat: heartbeat.map(|it| it.max(Duration::from_millis(1))),
        no_wait: asked.no_wait,
        group: text(asked.group),
        pin: text(asked.id),
        min_pending: count(asked.min_pending),
        min_unacked: count(asked.min_ack_pending),
        priority: asked.priority,
    })
}

/// Takes a message to the reply subject of a delivery or of a flow control request. Says whether that names a stream.
pub fn on_reply_subject(broker: &mut Handle<'_>, subject: &str, message: Message<'_>) -> bool {
    // The words are short, so a plain loop finds their ends faster than a search for a character does.
    let mut words = subject.split(['.']).skip(1);
    let (Some(kind), Some(name), Some(consumer)) = (words.next(), words.next(), words.next()) else { return false };
    let delivery: u32 = if kind == "ACK" { words.next().and_then(|word| word.parse().ok()).unwrap_or(0) } else { 0 };
    let number = words.next().and_then(|word| word.parse().ok());
    let Some((stream, number)) = broker.catalog().find_stream(name).cloned().zip(number) else { return false };
    let (body, inbox) = (message.payload(), message.reply());
    if kind == "FC" {
        let user = broker.user().clone();
        StreamHandle(broker).tell(&stream, ToStream::FlowControl { user, consumer: consumer.into(), number }, 0);
    } else if let Some(next) = body.strip_prefix(b"+NXT") {
        StreamHandle(broker).acknowledge(&stream, consumer, (number, delivery, Ack::Done), None);
        inbox.into_iter().for_each(|inbox| _ = pull(broker, &format!("{name}.{consumer}"), inbox, next));
    } else if let Some(ack) = read_ack(body) {
        StreamHandle(broker).acknowledge(&stream, consumer, (number, delivery, ack), inbox);
    } else if let Some(inbox) = inbox {
        refuse(broker, inbox, "400 Bad Request - an acknowledgement is +ACK, -NAK, +WPI, +TERM or +NXT");
    }
    true
}

fn read_ack(body: &[u8]) -> Option<Ack> {
    #[derive(Deserialize)]
    struct Retry {
        delay: Nanos,
    }
    if let Some(rest) = body.strip_prefix(b"-NAK").map(<[u8]>::trim_ascii) {
        let as_text = || parse_duration(str::from_utf8(rest).ok()?).ok();
        let delay = serde_json::from_slice(rest).map_or_else(|_| as_text(), |Retry { delay }| delay.get());
        Some(Ack::Retry(delay.unwrap_or_default()))
    } else if let Some(reason) = body.strip_prefix(b"+TERM").map(<[u8]>::trim_ascii) {
        Some(Ack::Reject(String::from_utf8_lossy(&reason[..reason.len().min(MAX_REASON_BYTES)]).into()))
    } else {
        (body == b"+WPI").then_some(Ack::InProgress).or(matches!(body, b"" | b"+ACK" | b"+OK").then_some(Ack::Done))
    }
}
