//! The notes that the broker records with a message. No client can set them, and none is sent them.
//!
//! Headers are the publisher's to choose, so nothing that the broker must be sure of is read from them.

use super::amqp::{Table, TableBuilder, Value};
use super::schedule_note::{self, Schedule};
use super::{Message, NOTES};

/// A message's notes. They are encoded as an AMQP field table, with a field for each note that is not empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Notes<'a> {
    /// If the message is a dead letter, the subject or the AMQP queue where it became one.
    pub source: Option<&'a str>,
    /// The user and the name of the durable that dead-lettered the message, if one did.
    pub durable: Option<(&'a str, &'a str)>,
    /// The stream whose consumer dead-lettered the message, if one did.
    pub stream: Option<&'a str>,
    /// The subjects whose full queues have dead-lettered the message since it was last dead-lettered for another
    /// reason.
    pub overflowed: Vec<&'a [u8]>,
    /// The routing keys of the message's header `BCC`, which receivers must not see.
    pub bcc: Vec<&'a [u8]>,
    /// When the message is to be routed, if it waits for that.
    pub schedule: Option<Schedule<'a>>,
    /// The delayed exchanges that a scheduled message has reached, and goes on from when it is due.
    pub delayed_by: Vec<&'a [u8]>,
    /// The user who has published a message about a stream's schedule. Only the stream gets this, and does not store it.
    pub publisher: Option<&'a str>,
}

impl<'a> Notes<'a> {
    pub fn of(message: Message<'a>) -> Self {
        let table = Table::trusted(message.parts().notes);
        let text = |name| str::from_utf8(table.get(name)?.text()?).ok();
        let list = |name| table.get(name).into_iter().flat_map(Value::items).filter_map(Value::text).collect();
        Self {
            source: text("source"),
            durable: text("user").zip(text("durable")),
            stream: text("stream"),
            overflowed: list("overflowed"),
            bcc: list("bcc"),
            delayed_by: list("delayed_by"),
            schedule: table.get(schedule_note::FIELD).and_then(Schedule::decode),
            publisher: text("publisher"),
        }
    }

    /// Completes the message in `out`, which has been encoded with no payload.
    pub fn finish<'o>(&self, payload: &[u8], out: &'o mut Vec<u8>) -> Message<'o> {
        let (user, durable) = self.durable.unzip();
        let texts = [
            ("source", self.source),
            ("user", user),
            ("durable", durable),
            ("stream", self.stream),
            ("publisher", self.publisher),
        ];
        let mut table: TableBuilder =
            texts.into_iter().filter_map(|(name, text)| Some((name.as_bytes(), Value::from_text(text?)))).collect();
        for (name, list) in [("overflowed", &self.overflowed), ("bcc", &self.bcc), ("delayed_by", &self.delayed_by)] {
            if !list.is_empty() {
                table = table.with_array(name, list.iter().map(Value::from_text));
            }
        }
        if let Some(schedule) = &self.schedule {
            table = table.with_text(schedule_note::FIELD, schedule.encode());
        }
        if let bytes @ [_, ..] = table.as_table().as_bytes() {
            out[0] |= NOTES;
            out.extend_from_slice(&(bytes.len() as u32).to_le_bytes());
            out.extend_from_slice(bytes);
        }
        out.extend_from_slice(payload);
        Message::trusted(out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::address::Subject;
    use crate::message::{Draft, MessageError};

    #[test]
    fn notes_read_back_whole_and_a_client_cannot_send_any() {
        let (subject, mut out) = (Subject::new("dead").unwrap(), Vec::new());
        let notes = Notes {
            source: Some("jobs"),
            durable: Some(("ann", "billing")),
            stream: Some("ships"),
            publisher: Some("bob"),
            overflowed: vec![b"a", b"b"],
            bcc: vec![b""],
            delayed_by: vec![b"later"],
            schedule: Some(Schedule {
                when: schedule_note::When::Never,
                id: None,
                user: "ann",
                exchange: Some(("/", "")),
            }),
        };
        Draft { reply: Some(subject), ..Draft::new(subject, &[]) }.encode(&mut out);
        let message = notes.finish(b"payload", &mut out);
        assert_eq!((Notes::of(message), message.reply(), message.payload()), (notes, Some(subject), &b"payload"[..]));
        assert_eq!(Message::parse(message.as_bytes()), Err(MessageError::UnknownFlags(NOTES)));
        assert_eq!(Notes::of(message.draft().encode(&mut Vec::new())), Notes::default());
    }
}
