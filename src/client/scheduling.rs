//! Checks when and in what order a publisher wants its message delivered, and writes that into the message's headers.

use std::time::{Duration, SystemTime};

use super::{Headers, PublishError};
use crate::message::{
    DELAY_HEADER, DELIVER_AT_HEADER, Draft, MAX_DELAY, MAX_KEY_BYTES, ORDER_KEY_HEADER, SCHEDULE_ID_HEADER,
};

#[derive(Default)]
pub struct Scheduling<'a> {
    /// The name and the value of the header that says when the message is due.
    due: Option<(&'static str, String)>,
    id: Option<&'a [u8]>,
    order_key: Option<&'a [u8]>,
    /// The message's own headers together with these.
    headers: Headers,
}

/// Rounds up, so that nothing comes early.
pub fn whole_millis(delay: Duration) -> u128 {
    delay.as_nanos().div_ceil(1_000_000)
}

/// Whether the bytes may be a schedule ID or an order key. The broker takes an empty one as none, which would hide a
/// publisher's mistake.
pub fn is_key(key: &[u8]) -> bool {
    (1..=MAX_KEY_BYTES).contains(&key.len()) && !key.contains(&b'\r') && !key.contains(&b'\n')
}

impl<'a> Scheduling<'a> {
    pub fn set_delay(&mut self, delay: Duration) -> Result<(), PublishError> {
        if delay > MAX_DELAY {
            return Err(PublishError::TooLate);
        }
        self.due = Some((DELAY_HEADER, format!("{}ms", whole_millis(delay))));
        Ok(())
    }

    pub fn set_time(&mut self, time: SystemTime) -> Result<(), PublishError> {
        if time.duration_since(SystemTime::now()).is_ok_and(|ahead| ahead > MAX_DELAY) {
            return Err(PublishError::TooLate);
        }
        // A time before 1970 cannot be formatted, and any time in the past means now.
        let text = humantime::format_rfc3339_nanos(time.max(SystemTime::UNIX_EPOCH)).to_string();
        self.due = Some((DELIVER_AT_HEADER, text));
        Ok(())
    }

    pub fn set_id(&mut self, id: &'a [u8]) -> Result<(), PublishError> {
        self.id = Some(is_key(id).then_some(id).ok_or(PublishError::ScheduleId)?);
        Ok(())
    }

    pub fn set_order_key(&mut self, key: &'a [u8]) -> Result<(), PublishError> {
        self.order_key = Some(is_key(key).then_some(key).ok_or(PublishError::OrderKey)?);
        Ok(())
    }

    /// Returns the message with these headers, in place of any of its own that say the same thing.
    pub fn apply<'d>(&'d mut self, draft: &Draft<'d>) -> Result<Draft<'d>, PublishError> {
        let Self { due, id, order_key, headers } = self;
        headers.clear();
        for (name, value) in draft.headers.iter() {
            let is = |known: &str| known.eq_ignore_ascii_case(name);
            let is_replaced = due.is_some() && (is(DELAY_HEADER) || is(DELIVER_AT_HEADER))
                || id.is_some() && is(SCHEDULE_ID_HEADER)
                || order_key.is_some() && is(ORDER_KEY_HEADER);
            if !is_replaced {
                headers.append(name, value)?;
            }
        }
        due.iter().try_for_each(|(name, value)| headers.append(name, value))?;
        id.iter().try_for_each(|id| headers.append(SCHEDULE_ID_HEADER, id))?;
        order_key.iter().try_for_each(|key| headers.append(ORDER_KEY_HEADER, key))?;
        Ok(Draft { headers: Headers::as_ref(headers), ..*draft })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::address::Subject;

    #[test]
    fn what_is_set_replaces_the_headers_that_say_the_same_and_a_delay_is_rounded_up() {
        let mut own = Headers::new();
        for name in ["corecast-order-key", DELIVER_AT_HEADER, SCHEDULE_ID_HEADER, "Lang"] {
            own.append(name, "own").unwrap();
        }
        let draft = Draft { headers: own.as_ref(), ..Draft::new(Subject::new("a").unwrap(), b"") };
        let mut scheduling = Scheduling::default();
        scheduling.set_time(SystemTime::UNIX_EPOCH - Duration::from_secs(1)).unwrap();
        scheduling.set_delay(Duration::from_micros(1001)).unwrap();
        scheduling.set_order_key(b"k").unwrap();
        let expected = [(SCHEDULE_ID_HEADER, "own"), ("Lang", "own"), (DELAY_HEADER, "2ms"), (ORDER_KEY_HEADER, "k")];
        let headers = Vec::from_iter(scheduling.apply(&draft).unwrap().headers.iter());
        assert_eq!(headers, expected.map(|(name, value)| (name, value.as_bytes())));
    }
}
