//! Reads when a publisher wants its message to be routed, and keeps that in the notes of a message that waits for it.

use std::time::Duration;

pub use super::schedule_note::{Schedule, When};
use super::stored::{DedupeKey, Refusal};
use super::{
    DELAY_HEADER, DELIVER_AT_HEADER, Draft, Headers, MAX_DELAY, MAX_KEY_BYTES, Message, Notes, ORDER_KEY_HEADER,
    SCHEDULE_ID_HEADER, UNSCHEDULE_HEADER, parse_duration,
};
use crate::time::{Time, Timestamp};

/// The headers that ask for scheduling. A message loses them when it is due, so that sending it on does not delay it again.
pub const HEADERS: [&str; 4] = [DELAY_HEADER, DELIVER_AT_HEADER, SCHEDULE_ID_HEADER, UNSCHEDULE_HEADER];
/// What a message's headers ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request<'a> {
    pub when: When,
    pub id: Option<&'a [u8]>,
}

/// Whether a header has one of these names, in any letter case.
pub fn is_header(name: &[u8]) -> bool {
    HEADERS.iter().any(|known| known.as_bytes().eq_ignore_ascii_case(name))
}

/// Reads a delay such as `10m`.
pub fn read_delay(text: &[u8]) -> Result<Duration, Refusal> {
    let delay = str::from_utf8(text).ok().and_then(|text| parse_duration(text).ok());
    Some(delay.ok_or(Refusal::BadDelay)?).filter(|&delay| delay <= MAX_DELAY).ok_or(Refusal::TooLate)
}

/// Reads a time in RFC 3339, and rounds it up to a millisecond so that nothing is early.
pub fn read_time(text: &[u8]) -> Result<Time, Refusal> {
    let time = String::from_utf8(text.trim_ascii().into()).ok().and_then(|text| Timestamp::try_from(text).ok());
    Ok(Time(time.ok_or(Refusal::BadTime)?.0.div_ceil(1_000_000)))
}

impl<'a> Request<'a> {
    /// Reads the names and values of a message's headers, and checks its order key too. An ID alone means now.
    #[inline]
    pub fn read(headers: impl Iterator<Item = (&'a [u8], &'a [u8])>) -> Result<Option<Self>, Refusal> {
        let (mut when, mut id) = (None, None);
        for (name, value) in headers.filter(|(name, _)| name.len() >= DELAY_HEADER.len() && name[8] == b'-') {
            let is = |known: &str| known.as_bytes().eq_ignore_ascii_case(name);
            if is(SCHEDULE_ID_HEADER) || is(UNSCHEDULE_HEADER) || is(ORDER_KEY_HEADER) {
                (value.len() <= MAX_KEY_BYTES).then_some(()).ok_or(Refusal::KeyTooLong)?;
                id = Some(value).filter(|it| !it.is_empty() && !is(ORDER_KEY_HEADER)).or(id);
            }
            let asked = match () {
                () if is(DELAY_HEADER) => When::After(read_delay(value)?),
                () if is(DELIVER_AT_HEADER) => When::At(read_time(value)?),
                () if is(UNSCHEDULE_HEADER) => When::Never,
                () => continue,
            };
            if when.replace(asked).is_some() {
                return Err(Refusal::TwoTimes);
            }
        }
        Ok(when.or(id.map(|_| When::After(Duration::ZERO))).map(|when| Self { when, id }))
    }

    /// Replaces `out` with a message to a subject or a channel, as it is kept until it is due.
    pub fn attach<'o>(self, message: Message<'_>, user: &str, out: &'o mut Vec<u8>) -> Message<'o> {
        let address = message.address();
        let id =
            self.id.map(|id| DedupeKey::new(&[&[u8::from(message.is_on_channel())], address.as_bytes()].concat(), id));
        let schedule = Schedule { when: self.when, id, user, exchange: None };
        out.clear();
        Draft { payload: &[], ..message.draft() }.encode(out);
        Notes { schedule: Some(schedule), ..Notes::default() }.finish(message.payload(), out)
    }
}

/// Replaces `out` with a message to a subject or a channel, as it is routed when it is due.
pub fn detach<'o>(message: Message<'_>, headers: &mut Headers, out: &'o mut Vec<u8>) -> Message<'o> {
    headers.clear();
    for (name, value) in message.headers().fields().filter(|(name, _)| !is_header(name)) {
        headers.append(name, value).expect("the headers were valid together");
    }
    out.clear();
    Draft { headers: Headers::as_ref(headers), ..message.draft() }.encode(out)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::address::Subject;

    fn read<'a>(headers: &[(&'a str, &'a str)]) -> Result<Option<Request<'a>>, Refusal> {
        Request::read(headers.iter().map(|(name, value)| (name.as_bytes(), value.as_bytes())))
    }

    #[test]
    fn headers_read_in_any_case_and_a_time_needs_its_zone() {
        let when = |name, value| read(&[(name, value)]).map(|it| it.map(|it| it.when));
        assert_eq!(when("corecast-delay", "10m"), Ok(Some(When::After(Duration::from_secs(600)))));
        assert_eq!(when(DELIVER_AT_HEADER, "1970-01-01T01:00:01.0001+01:00"), Ok(Some(When::At(Time(1001)))));
        assert_eq!(when(SCHEDULE_ID_HEADER, "a"), Ok(Some(When::After(Duration::ZERO))));
        assert_eq!([when(ORDER_KEY_HEADER, "a"), when("Other", "a")], [Ok(None); 2]);
        assert_eq!(when(DELIVER_AT_HEADER, "2030-01-01T09:00:00"), Err(Refusal::BadTime));
        assert_eq!(["10", "-1s", ""].map(|it| when(DELAY_HEADER, it)), [Err(Refusal::BadDelay); 3]);
        assert_eq!(when(DELAY_HEADER, "11years"), Err(Refusal::TooLate));
        assert_eq!(read(&[(DELAY_HEADER, "1s"), (UNSCHEDULE_HEADER, "a")]), Err(Refusal::TwoTimes));
        assert_eq!(read(&[(ORDER_KEY_HEADER, &"k".repeat(256))]), Err(Refusal::KeyTooLong));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_message_comes_back_without_its_schedule(millis in 0..1u64 << 38, id in "[a-z]{0,3}", user in ".{0,9}", payload: Vec<u8>) {
            let (mut own, mut asking) = (Headers::new(), Headers::new());
            [&mut own, &mut asking].into_iter().for_each(|all| all.append("Own", "1").unwrap());
            asking.append(DELAY_HEADER, format!("{millis}ms")).unwrap();
            asking.append(SCHEDULE_ID_HEADER, &id).unwrap();
            let (draft, [a, b, c, d]) = (Draft::new(Subject::new("a").unwrap(), &payload), &mut [const { Vec::new() }; 4]);
            let message = Draft { headers: asking.as_ref(), ..draft }.encode(a);

            let kept = Request::read(message.headers().fields()).unwrap().unwrap().attach(message, &user, b);

            let schedule = Schedule::of(kept).unwrap();
            prop_assert_eq!(schedule.when, When::After(Duration::from_millis(millis)));
            prop_assert_eq!((schedule.user, schedule.id.is_none()), (&*user, id.is_empty()));
            prop_assert_eq!(detach(kept, &mut Headers::new(), c), Draft { headers: own.as_ref(), ..draft }.encode(d));
        }

        #[test]
        fn any_value_is_read_or_refused(name in proptest::sample::select(&HEADERS[..]), value in "[-+0-9a-zTZ:. µ]{0,40}") {
            if let Ok(Some(Request { when: When::After(delay), .. })) = read(&[(name, &value)]) {
                prop_assert!(delay <= MAX_DELAY);
            }
        }
    }
}
