//! Reads a cron expression of six fields in nats-server's dialect, and finds the times that it matches.

use jiff::Timestamp;
use jiff::tz::TimeZone;

const DAY: i64 = 24 * 3600;
/// How far ahead a match is looked for. Two leap days may be eight years apart.
const HORIZON: i64 = 9 * 366 * DAY;
const MONTHS: [&str; 12] = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"];
const WEEKDAYS: [&str; 7] = ["sun", "mon", "tue", "wed", "thu", "fri", "sat"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cron {
    seconds: Field,
    minutes: Field,
    hours: Field,
    days: Field,
    months: Field,
    weekdays: Field,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Field {
    /// It has a bit for each value that matches.
    values: u64,
    /// Whether it has a `*` or a `?` that skips no value.
    is_any: bool,
}

impl Field {
    /// Reads a list of values, ranges and steps. `names` stand for the values from `least` on.
    fn read(text: &str, (least, most): (usize, usize), names: &[&str]) -> Option<Self> {
        let value = |word: &str| {
            let named = names.iter().position(|name| name.eq_ignore_ascii_case(word)).map(|index| least + index);
            named.or_else(|| word.parse::<usize>().ok()).filter(|it| (least..=most).contains(it))
        };
        let mut field = Self { values: 0, is_any: false };
        for item in text.split(',').filter(|item| !item.is_empty()) {
            let (range, step) = match item.split_once('/') {
                Some((range, step)) => (range, Some(step.parse::<usize>().ok().filter(|&step| step > 0)?)),
                None => (item, None),
            };
            let is_star = matches!(range, "*" | "?");
            let (first, last) = match range.split_once('-') {
                _ if is_star => (least, most),
                Some((first, last)) => (value(first)?, value(last)?),
                None if step.is_some() => (value(range)?, most),
                None => (value(range)?, value(range)?),
            };
            (first <= last).then_some(())?;
            (first..=last).step_by(step.unwrap_or(1)).for_each(|it| field.values |= 1_u64 << it);
            field.is_any |= is_star && step.unwrap_or(1) == 1;
        }
        (field.values != 0).then_some(field)
    }

    fn has(self, value: impl Into<i64>) -> bool {
        let value: i64 = value.into();
        self.values & (1_u64 << value) != 0
    }
}

impl Cron {
    /// Reads an expression, or one of the names that stand for one.
    pub fn read(text: &str) -> Option<Self> {
        let text = match text {
            "@yearly" | "@annually" => "0 0 0 1 1 *",
            "@monthly" => "0 0 0 1 * *",
            "@weekly" => "0 0 0 * * 0",
            "@daily" | "@midnight" => "0 0 0 * * *",
            "@hourly" => "0 0 * * * *",
            other => other,
        };
        let fields = Vec::from_iter(text.split_whitespace().take(7));
        let [seconds, minutes, hours, days, months, weekdays] = fields[..] else { return None };
        Some(Self {
            seconds: Field::read(seconds, (0, 59), &[])?,
            minutes: Field::read(minutes, (0, 59), &[])?,
            hours: Field::read(hours, (0, 23), &[])?,
            days: Field::read(days, (1, 31), &[])?,
            months: Field::read(months, (1, 12), &MONTHS)?,
            weekdays: Field::read(weekdays, (0, 6), &WEEKDAYS)?,
        })
    }

    /// Gives the first second after `after` at which the zone's clocks match. Both count from 1970.
    ///
    /// As on nats-server, a time that the clocks skip does not come, and one that they repeat comes twice.
    pub fn next(&self, zone: &TimeZone, after: i64) -> Option<i64> {
        let (mut from, horizon) = (after + 1, after + HORIZON);
        while from < horizon {
            let start = Timestamp::from_second(from).ok()?;
            let offset = i64::from(zone.to_offset(start).seconds());
            // The offset holds until the zone's clocks are next set.
            let change = zone.following(start).map(|it| it.timestamp().as_second()).find(|&it| it > from);
            let end = change.unwrap_or(horizon).min(horizon);
            if let Some(local) = self.first_between(from + offset, end + offset) {
                return Some(local - offset);
            }
            from = end;
        }
        None
    }

    /// Gives the first match from `from` on and before `end`, on a clock that is never set.
    fn first_between(&self, mut from: i64, end: i64) -> Option<i64> {
        while from < end {
            let date = TimeZone::UTC.to_datetime(Timestamp::from_second(from).ok()?);
            let midnight = from - from.rem_euclid(DAY);
            if !self.months.has(date.month()) {
                from = midnight + DAY * i64::from(date.days_in_month() - date.day() + 1);
                continue;
            }
            if self.has_day(date.day(), date.weekday().to_sunday_zero_offset())
                && let Some(second) = self.first_in_day(from - midnight)
            {
                return Some(midnight + second).filter(|&it| it < end);
            }
            from = midnight + DAY;
        }
        None
    }

    /// If both fields name days, a day needs to match only one of them.
    fn has_day(&self, day: i8, weekday: i8) -> bool {
        let (has_day, has_weekday) = (self.days.has(day), self.weekdays.has(weekday));
        if self.days.is_any || self.weekdays.is_any { has_day && has_weekday } else { has_day || has_weekday }
    }

    /// Gives the first second of a day that matches, from `second` on.
    fn first_in_day(&self, mut second: i64) -> Option<i64> {
        while second < DAY {
            second = match () {
                () if !self.hours.has(second / 3600) => (second / 3600 + 1) * 3600,
                () if !self.minutes.has(second / 60 % 60) => (second / 60 + 1) * 60,
                () if !self.seconds.has(second % 60) => second + 1,
                () => return Some(second),
            };
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use jiff::tz::TimeZoneDatabase;
    use proptest::prelude::*;

    use super::*;

    fn next(cron: &str, zone: &str, after: &str) -> Option<String> {
        let (zone, after) = (TimeZoneDatabase::bundled().get(zone).unwrap(), after.parse::<Timestamp>().unwrap());
        let next = Cron::read(cron).unwrap().next(&zone, after.as_second());
        next.map(|it| Timestamp::from_second(it).unwrap().to_string())
    }

    #[test]
    fn an_expression_gives_its_next_time() {
        // The first of January 2030 is a Tuesday.
        for (cron, expected) in [
            ("* * * * * ?", "2030-01-01T00:00:01Z"),
            ("@hourly", "2030-01-01T01:00:00Z"),
            ("@weekly", "2030-01-06T00:00:00Z"),
            ("@yearly", "2031-01-01T00:00:00Z"),
            ("50/5 10-20/7,5 3 * Mar-may *", "2030-03-01T03:05:50Z"),
            ("0 30 4 15 * FRI", "2030-01-04T04:30:00Z"),
            ("0 0 0 */10 * mon", "2030-01-07T00:00:00Z"),
            ("0 0 0 29 2 *", "2032-02-29T00:00:00Z"),
        ] {
            assert_eq!(next(cron, "UTC", "2030-01-01T00:00:00Z").as_deref(), Some(expected), "{cron}");
        }
        assert_eq!(next("0 0 0 30 2 *", "Europe/Oslo", "2030-01-01T00:00:00Z"), None);
    }

    #[test]
    fn a_skipped_time_does_not_come_and_a_repeated_one_comes_twice() {
        let after = |time| next("0 30 2 * * *", "Europe/Amsterdam", time).unwrap();
        assert_eq!(after("2024-03-30T01:30:00Z"), "2024-04-01T00:30:00Z");
        assert_eq!(after("2024-10-26T00:30:00Z"), "2024-10-27T00:30:00Z");
        assert_eq!(after("2024-10-27T00:30:00Z"), "2024-10-27T01:30:00Z");
        assert_eq!(after("2024-10-27T01:30:00Z"), "2024-10-28T01:30:00Z");
    }

    #[test]
    fn a_bad_expression_is_refused() {
        for seconds in ["60", "5-4", "*/0", "1/2/3", "1-2-3", "-1", ",", "mon", "1 2", ""] {
            assert_eq!(Cron::read(&format!("{seconds} * * * * *")), None, "{seconds}");
        }
        assert_eq!(["* * * 0 * *", "* * * * * 7", "@never"].map(Cron::read), [None; 3]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_next_time_is_the_first_that_matches(step in 1..60_i64, minute in 0..60_i64, after in 0..1_i64 << 33) {
            let cron = Cron::read(&format!("*/{step} {minute} * * * *")).unwrap();
            let expected = (after + 1..).find(|it| it % 60 % step == 0 && it / 60 % 60 == minute);
            prop_assert_eq!(cron.next(&TimeZone::UTC, after), expected);
        }

        #[test]
        fn any_text_is_read_or_refused(text in "(([*?]|[0-9]|[0-9]{1,21}|[-,/0-9*]{1,4}) ){6}", after in 0..1_i64 << 33) {
            let next = Cron::read(&text).and_then(|cron| cron.next(&TimeZone::UTC, after));
            prop_assert!(next.is_none_or(|next| next > after));
        }
    }
}
