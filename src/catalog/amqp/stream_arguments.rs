//! What the arguments of stream queues and of their consumers mean. An error is in RabbitMQ's words.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::catalog::queue_config::MAX_MILLIS;
use crate::message::Message;
use crate::message::amqp::{Envelope, Table, Value};
use crate::time::Timestamp;

/// Of the arguments that must be the same when a queue is declared again, a stream queue has only these.
pub const STREAM_ARGUMENTS: [&str; 3] = ["x-max-length-bytes", "x-max-age", "x-queue-leader-locator"];

/// Where a consumer of a stream queue starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub enum ReadFrom {
    /// At the first message that is published after it has come.
    #[default]
    Next,
    Last,
    /// At the first message that is left from this offset on. A queue's first message ever has the offset 0.
    Offset(u64),
    Time(Timestamp),
}

/// Which messages a consumer of a stream queue takes, by their header `x-stream-filter-value`. By default it takes all.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct ReadFilter {
    values: BTreeSet<Box<[u8]>>,
    takes_those_without: bool,
}

/// Reads an age such as `7D`. A month has 30 days and a year 365, as on RabbitMQ.
pub fn read_age(text: &[u8]) -> Option<Duration> {
    const DAY: u64 = 86_400;
    let (unit, digits) = text.split_last().filter(|(_, digits)| digits.iter().all(u8::is_ascii_digit))?;
    let units = [(b'Y', 365 * DAY), (b'M', 30 * DAY), (b'D', DAY), (b'h', 3600), (b'm', 60), (b's', 1)];
    let (_, seconds) = units.into_iter().find(|(letter, _)| letter == unit)?;
    let count = str::from_utf8(digits).ok()?.parse::<u64>().ok().filter(|&count| count > 0)?;
    Some(Duration::from_secs(count.saturating_mul(seconds).min(10 * MAX_MILLIS as u64 / 1000)))
}

impl ReadFrom {
    /// Reads the argument `x-stream-offset`.
    pub fn read(value: Value<'_>, now: Timestamp) -> Option<Self> {
        match (value.text(), value.integer(), value.timestamp()) {
            (Some(b"first"), ..) => Some(Self::Offset(0)),
            (Some(b"last"), ..) => Some(Self::Last),
            (Some(b"next"), ..) => Some(Self::Next),
            (Some(age), ..) => {
                read_age(age).map(|age| Self::Time(Timestamp(now.0.saturating_sub(age.as_nanos() as u64))))
            }
            (_, Some(offset), _) => Some(Self::Offset(offset.try_into().unwrap_or(0))),
            (.., seconds) => seconds.map(|seconds| Self::Time(Timestamp(seconds.saturating_mul(1_000_000_000)))),
        }
    }
}

impl ReadFilter {
    /// Reads a consumer's `x-stream-filter`, which is a string or a list of them, and `x-stream-match-unfiltered`.
    pub fn read(arguments: Table<'_>) -> Option<Self> {
        let Some(filter) = arguments.get("x-stream-filter") else { return Some(Self::default()) };
        let values = if filter.is_array() { Vec::from_iter(filter.items()) } else { vec![filter] };
        Some(Self {
            values: values.iter().map(|value| value.text().map(Box::from)).collect::<Option<_>>()?,
            takes_those_without: arguments.get("x-stream-match-unfiltered").map_or(Some(false), Value::boolean)?,
        })
    }

    pub fn takes(&self, message: Message<'_>) -> bool {
        self.values.is_empty() || {
            let value = Envelope::of(message).properties.headers().get("x-stream-filter-value").and_then(Value::text);
            value.map_or(self.takes_those_without, |value| self.values.contains(value))
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn an_age_is_a_whole_number_and_one_of_six_letters() {
        let seconds = |text: &str| read_age(text.as_bytes()).map(|age| age.as_secs());
        assert_eq!(
            ["90s", "2m", "1h", "7D", "1M", "1Y"].map(seconds),
            [90, 120, 3600, 604_800, 2_592_000, 31_536_000].map(Some)
        );
        assert_eq!(["", "7", "D", "7d", "0s", "-1s", "+1s", "1.5h", "1h30m", " 1s"].map(seconds), [None; 10]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_age_is_later_than_now(text in "[0-9]{0,22}[YMDhmsx]?", now: u64) {
            let from = ReadFrom::read(Value::from_text(&text), Timestamp(now));
            prop_assert!(from.is_none_or(|from| matches!(from, ReadFrom::Time(time) if time.0 <= now)));
        }
    }
}
