//! The headers of JetStream's message schedules, and what a message with them needs on its way to its stream.

use super::{Draft, Headers, Message, Notes};

/// It says when the schedule fires. The names of all the other headers about schedules start with it.
pub const SCHEDULE: &str = "Nats-Schedule";
pub const ROLLUP: &str = "Nats-Rollup";

/// Whether a message has a header that makes or stops a schedule.
#[inline]
pub fn is_about_schedule(message: Message<'_>) -> bool {
    message.has_headers() && message.headers().fields().any(|(name, _)| name.starts_with(SCHEDULE.as_bytes()))
}

/// Replaces `out` with such a message as its stream gets it. It has a note of its publisher, whose rights the stream
/// checks. A schedule also gets the header by which it replaces the earlier messages on its subject.
#[cold]
pub fn for_stream<'o>(message: Message<'_>, user: &str, out: &'o mut Vec<u8>) -> Message<'o> {
    let (own, mut headers) = (message.headers(), Headers::from(message.headers()));
    if own.get(SCHEDULE).is_some_and(|it| !it.is_empty()) && own.get(ROLLUP).is_none() {
        // The stream refuses a schedule that has no room for this header.
        _ = headers.append(ROLLUP, "sub");
    }
    out.clear();
    Draft { headers: Headers::as_ref(&headers), payload: &[], ..message.draft() }.encode(out);
    Notes { publisher: Some(user), ..Notes::default() }.finish(message.payload(), out)
}
