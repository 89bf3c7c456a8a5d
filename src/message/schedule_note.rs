//! The note that a scheduled message has until it is due, and its encoding.

use std::time::Duration;

use super::amqp::{Table, Value};
use super::stored::DedupeKey;
use super::varint::{number, put_text, start, text};
use super::{Message, Reader};
use crate::time::Time;

/// The field of the notes that has a [`Schedule`].
pub(super) const FIELD: &str = "schedule";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum When {
    /// The delay runs from when the message is stored, by the broker's time.
    After(Duration),
    /// This is a time by the system's clock.
    At(Time),
    /// The message only cancels the one that has its ID.
    Never,
}

/// What the broker notes with a scheduled message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Schedule<'a> {
    pub when: When,
    /// It stands for the schedule ID and for where the message goes. A later message with the same one replaces it.
    pub id: Option<DedupeKey>,
    /// The publisher, who must still have the right to write when the message is due.
    pub user: &'a str,
    /// The virtual host and the name of the exchange that routes the message, unless it goes to its address.
    pub exchange: Option<(&'a str, &'a str)>,
}

impl<'a> Schedule<'a> {
    /// Gives the schedule of a message that is not due yet.
    #[inline]
    pub fn of(message: Message<'a>) -> Option<Self> {
        message.has_notes().then(|| Table::trusted(message.parts().notes).get(FIELD).and_then(Self::decode))?
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let (kind, millis) = match self.when {
            When::After(delay) => (0, delay.as_nanos().div_ceil(1_000_000) as u64),
            When::At(time) => (1, time.0),
            When::Never => (2, 0),
        };
        let mut out = Vec::with_capacity(64);
        start(&mut out, kind | u8::from(self.id.is_some()) << 2, &[millis]);
        out.extend(self.id.iter().flat_map(|id| id.0));
        let exchange = self.exchange.into_iter().flat_map(<[_; 2]>::from);
        [self.user].into_iter().chain(exchange).for_each(|text| put_text(&mut out, text));
        out
    }

    pub(super) fn decode(value: Value<'a>) -> Option<Self> {
        let reader = &mut Reader::new(value.text()?);
        let (kind, millis) = (reader.u8()?, number(reader)?);
        let when = *[When::After(Duration::from_millis(millis)), When::At(Time(millis)), When::Never]
            .get(usize::from(kind & 3))?;
        let id = if kind & 4 == 0 { None } else { Some(DedupeKey(reader.array()?)) };
        let user = text(reader)?;
        let exchange = if reader.is_empty() { None } else { Some((text(reader)?, text(reader)?)) };
        Some(Self { when, id, user, exchange })
    }
}
