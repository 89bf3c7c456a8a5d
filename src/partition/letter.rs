//! The dead letters that go to subjects: what they carry, and how one is turned back into its message.

use std::fmt;

use super::store::Cause;
use crate::access::User;
use crate::address::Subject;
use crate::catalog::{DurableName, Resource};
use crate::message::{Choices, Draft, Headers, Message, Notes};

const PREFIX: &str = "Corecast-Dead-";
const SUBJECT: &str = crate::message::DEAD_SUBJECT_HEADER;
const DURABLE: &str = "Corecast-Dead-Durable";
const USER: &str = "Corecast-Dead-User";
const REASON: &str = "Corecast-Dead-Reason";
const STREAM: &str = "Corecast-Dead-Stream";
const CONSUMER: &str = "Corecast-Dead-Consumer";

/// What has given a message up.
#[derive(Clone, Copy)]
pub enum Holder<'a> {
    /// The queue of the message's subject.
    Queue,
    Durable(&'a DurableName),
    Consumer {
        stream: &'a str,
        name: &'a str,
    },
}

/// A backlog by its name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    Subject(Box<str>),
    Durable(DurableName),
    Queue(Resource),
}

impl Origin {
    /// Says where a dead letter in a subject's queue came from, and replaces `out` with the message as it was there.
    ///
    /// It goes by the broker's notes, so a message that only has a dead letter's headers has no origin. Nor has a
    /// stream's letter, since putting that back would give it to all the stream's consumers again.
    pub fn of(letter: Message<'_>, out: &mut Vec<u8>) -> Option<Self> {
        let Notes { source, durable, stream: None, .. } = Notes::of(letter) else { return None };
        let (address, headers) = (Subject::trusted(source?.as_bytes()).into(), own_headers(letter));
        let choices = letter.choices().with_queue(durable.is_none());
        out.clear();
        Draft { address, choices, headers: headers.as_ref(), ..letter.draft() }.encode(out);
        Some(durable.map_or(Self::Subject(source?.into()), |(user, name)| Self::Durable(DurableName::new(user, name))))
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Subject(subject) => write!(f, "the queue of {subject:?}"),
            Self::Durable(DurableName { user, name }) => write!(f, "durable {name:?} of user {user:?}"),
            Self::Queue(queue) => f.write_str(&queue.describe_queue()),
        }
    }
}

/// Gives a message's headers without those that a dead letter gains.
fn own_headers(message: Message<'_>) -> Headers {
    let mut headers = Headers::new();
    for (name, value) in message.headers().iter().filter(|(name, _)| !name.starts_with(PREFIX)) {
        // The headers were valid together, so each one fits.
        _ = headers.append(name, value);
    }
    headers
}

/// Replaces `out` with a queue message to `target`, so that it waits there, with headers and notes that say where it
/// came from and why. Says whether to send it, which it is unless that closes a cycle.
pub fn dead_letter(
    message: Message<'_>,
    target: Subject<'_>,
    cause: Cause,
    holder: Holder<'_>,
    out: &mut Vec<u8>,
) -> bool {
    let reason = match cause {
        Cause::Expired => "expired",
        Cause::MaxDeliveries => "max-deliveries",
        Cause::Rejected => "rejected",
        Cause::Overflow | Cause::Shoveled | Cause::Due => "overflow",
    };
    let (address, mut headers) = (message.address().to_string(), own_headers(message));
    let durable = if let Holder::Durable(it) = holder { Some((&*it.user, &*it.name)) } else { None };
    let (stream, consumer) =
        if let Holder::Consumer { stream, name } = holder { Some((stream, name)) } else { None }.unzip();
    let (user, name) = durable.unzip();
    let user = user.filter(|&user| user != User::GUEST);
    // Its own headers come first. If they leave no room, those from here are left out.
    let about_holder = [(DURABLE, name), (USER, user), (STREAM, stream), (CONSUMER, consumer)];
    for (name, value) in [(SUBJECT, Some(&*address)), (REASON, Some(reason))].into_iter().chain(about_holder) {
        _ = value.map(|value| headers.append(name, value));
    }
    let mut notes = Notes { source: Some(&address), durable, stream, ..Notes::default() };
    // Full queues could push the same letters into each other for ever, so none goes back to one that pushed it out.
    if cause == Cause::Overflow && durable.is_none() {
        notes.overflowed = Notes::of(message).overflowed;
        notes.overflowed.push(address.as_bytes());
    }
    let (is_persistent, priority) =
        (message.choices().is_persistent() || stream.is_some(), message.choices().priority());
    let choices = Choices::default().with_queue(true).with_persistent(is_persistent).with_priority(priority);
    out.clear();
    Draft { address: target.into(), choices, reply: message.reply(), headers: headers.as_ref(), payload: &[] }
        .encode(out);
    notes.finish(message.payload(), out);
    !notes.overflowed.contains(&target.as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn published(subject: &str, headers: &Headers) -> Vec<u8> {
        let draft = Draft { headers: headers.as_ref(), ..Draft::new(Subject::new(subject).unwrap(), b"job") };
        draft.encode(&mut Vec::new()).as_bytes().into()
    }

    /// Gives the letter that a queue sends on, unless it drops it.
    fn die(message: &[u8], cause: Cause, target: &str) -> Option<Vec<u8>> {
        let mut out = Vec::new();
        dead_letter(Message::trusted(message), Subject::new(target).unwrap(), cause, Holder::Queue, &mut out)
            .then_some(out)
    }

    #[test]
    fn an_overflow_is_dropped_only_on_its_way_back_to_a_queue_that_pushed_it_out() {
        let in_b = die(&published("a", &Headers::new()), Cause::Overflow, "b").unwrap();
        let in_c = die(&in_b, Cause::Overflow, "c").unwrap();
        assert_eq!(["a", "b", "d"].map(|target| die(&in_c, Cause::Overflow, target).is_some()), [false, false, true]);

        let in_d = die(&in_c, Cause::Rejected, "d").unwrap();
        assert!(die(&in_d, Cause::Overflow, "a").is_some(), "a receiver has had its say");
        let republished = published("b", &Message::trusted(&in_b).headers().into());
        assert!(die(&republished, Cause::Overflow, "a").is_some());
    }

    #[test]
    fn headers_that_leave_no_room_do_not_change_where_a_letter_goes_back_to() {
        let (durable, mut headers, mut letter) = (DurableName::new("ann", "billing"), Headers::new(), Vec::new());
        headers.append("Padding", vec![b'x'; Headers::MAX_BYTES - 40]).unwrap();
        let (message, target) = (published("a", &headers), Subject::new("dead").unwrap());
        assert!(dead_letter(
            Message::trusted(&message),
            target,
            Cause::Overflow,
            Holder::Durable(&durable),
            &mut letter
        ));
        let letter = Message::trusted(&letter);
        assert_eq!([SUBJECT, DURABLE].map(|name| letter.headers().get(name).is_some()), [true, false]);
        assert_eq!(Origin::of(letter, &mut Vec::new()), Some(Origin::Durable(durable)));
    }
}
