//! The headers that publishers give a stream, and those that a stream gives its readers. Their names are JetStream's.

use std::fmt::Display;
use std::io::Write;
use std::time::Duration;

use smallvec::SmallVec;

use crate::address::Subject;
use crate::address::escape::nats_text;
use crate::catalog::stream::StorageKind;
use crate::message::{
    ConnectionId, Draft, Headers, HeadersRef, MessageRef, STATUS_HEADER, SharedMessage, parse_duration, stream_schedule,
};
use crate::time::Timestamp;

pub const ID: &str = "Nats-Msg-Id";
pub const EXPECTED_PREFIX: &str = "Nats-Expected-";
pub const EXPECTED_STREAM: &str = "Nats-Expected-Stream";
pub const EXPECTED_SEQUENCE: &str = "Nats-Expected-Last-Sequence";
pub const EXPECTED_SUBJECT_SEQUENCE: &str = "Nats-Expected-Last-Subject-Sequence";
pub const EXPECTED_SUBJECT: &str = "Nats-Expected-Last-Subject-Sequence-Subject";
pub const EXPECTED_ID: &str = "Nats-Expected-Last-Msg-Id";
pub const ROLLUP: &str = stream_schedule::ROLLUP;
pub const TTL: &str = "Nats-TTL";
pub const MARKER_REASON: &str = "Nats-Marker-Reason";
pub const SCHEDULE: &str = stream_schedule::SCHEDULE;
pub const SCHEDULE_TARGET: &str = "Nats-Schedule-Target";
pub const SCHEDULE_SOURCE: &str = "Nats-Schedule-Source";
pub const SCHEDULE_TTL: &str = "Nats-Schedule-TTL";
pub const SCHEDULE_ZONE: &str = "Nats-Schedule-Time-Zone";
pub const SCHEDULE_ROLLUP: &str = "Nats-Schedule-Rollup";
pub const SCHEDULER: &str = "Nats-Scheduler";
pub const SCHEDULE_NEXT: &str = "Nats-Schedule-Next";
/// As the value of [`SCHEDULE_NEXT`], it says that the schedule ends.
pub const PURGE: &str = "purge";
pub const INCREMENT: &str = "Nats-Incr";
pub const BATCH_PREFIX: &str = "Nats-Batch-";
pub const BATCH_ID: &str = "Nats-Batch-Id";
pub const BATCH_SEQUENCE: &str = "Nats-Batch-Sequence";
pub const BATCH_COMMIT: &str = "Nats-Batch-Commit";
pub const SOURCE: &str = "Nats-Stream-Source";
pub const STREAM: &str = "Nats-Stream";
pub const LAST_SEQUENCE: &str = "Nats-Last-Sequence";
pub const PAYLOAD_SIZE: &str = "Nats-Msg-Size";
pub const PIN: &str = "Nats-Pin-Id";
pub const TRIMMED: &str = "Corecast-Trimmed";

/// Gives a header's value if it is text and not empty.
#[inline]
pub fn text<'a>(headers: HeadersRef<'a>, name: &str) -> Option<&'a str> {
    str::from_utf8(headers.get(name)?).ok().filter(|text| !text.is_empty())
}

/// Reads a TTL, or gives `None` if it is no duration or less than a second. Within that, `None` is for a TTL of 0,
/// which is none, and `Some(None)` for a message that never expires.
pub fn read_ttl(text: &str) -> Option<Option<Option<Duration>>> {
    if text.eq_ignore_ascii_case("never") {
        return Some(Some(None));
    }
    let ttl = text.parse().map(Duration::from_secs).or_else(|_| parse_duration(text)).ok()?;
    if ttl.is_zero() { Some(None) } else { (ttl >= Duration::from_secs(1)).then_some(Some(Some(ttl))) }
}

/// Gives the bytes that the headers take in the NATS protocol.
#[inline]
pub fn block_size(headers: HeadersRef<'_>) -> usize {
    let lines: usize = headers.iter().map(|(name, value)| name.len() + value.len() + 4).sum();
    if lines == 0 { 0 } else { lines + STATUS_HEADER.len() + 4 }
}

/// Gives what a message counts for against a stream's limit. It is what nats-server counts, since clients compare it.
#[inline]
pub fn stored_size(storage: StorageKind, draft: &Draft<'_>) -> u32 {
    let headers = block_size(draft.headers);
    let overhead = if storage == StorageKind::Memory { 16 } else { 30 + if headers > 0 { 4 } else { 0 } };
    (overhead + draft.address.as_bytes().len() + headers + draft.payload.len()) as u32
}

/// Builds the headers of a message of the broker's own.
#[derive(Default)]
pub struct Builder(Headers);

impl Builder {
    /// Starts with a status, such as `404 No Messages`.
    pub fn status(status: impl Display) -> Self {
        Self::default().with(STATUS_HEADER, status)
    }

    /// A header that finds no room is left out, so the broker's own are added before a message's.
    pub fn with(mut self, name: &str, value: impl Display) -> Self {
        let mut text = SmallVec::<[u8; 64]>::new();
        _ = write!(text, "{value}");
        _ = self.0.append(name, text);
        self
    }

    pub fn maybe(self, name: &str, value: Option<impl Display>) -> Self {
        value.into_iter().fold(self, |builder, value| builder.with(name, value))
    }

    /// Adds the headers that say where a message is stored.
    pub fn with_place(mut self, stream: &str, sequence: u64, time: Timestamp, subject: Subject<'_>) -> Self {
        let (subject, mut digits) = (nats_text(subject.as_bytes()), itoa::Buffer::new());
        self.0.reserve(128 + stream.len() + subject.len());
        let texts = [(STREAM, stream), ("Nats-Subject", &subject), ("Nats-Sequence", digits.format(sequence))];
        texts.into_iter().for_each(|(name, value)| _ = self.0.append(name, value));
        self.with("Nats-Time-Stamp", time)
    }

    /// Adds those of a message's own headers that `keeps` lets through, and that the broker has not set itself.
    pub fn with_own(mut self, own: HeadersRef<'_>, keeps: impl Fn(&str) -> bool) -> Self {
        if own.is_empty() {
            return self;
        }
        let set = self.0.clone();
        let kept = own.iter().filter(|(name, _)| keeps(name) && set.as_ref().get(name).is_none());
        kept.for_each(|(name, value)| _ = self.0.append(name, value));
        self
    }

    pub fn as_ref(&self) -> HeadersRef<'_> {
        self.0.as_ref()
    }

    /// Makes a message of the broker's own with these headers.
    pub fn message(&self, subject: &[u8], payload: &[u8]) -> SharedMessage {
        let draft = Draft { headers: self.as_ref(), ..Draft::new(Subject::trusted(subject), payload) };
        let mut bytes = Vec::with_capacity(256 + payload.len());
        MessageRef::new(ConnectionId::BROKER, draft.encode(&mut bytes)).share()
    }
}
