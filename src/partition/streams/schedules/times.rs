//! Reads when a schedule fires. All times here are by the system's clock.

use std::time::Duration;

use jiff::tz::{TimeZone, TimeZoneDatabase};

use super::cron::Cron;
use crate::catalog::stream::StreamError;
use crate::message::parse_duration;
use crate::message::schedule::read_time;
use crate::time::Time;

/// These are the intervals that nats-server takes.
const SHORTEST: Duration = Duration::from_secs(1);
const LONGEST: Duration = Duration::from_nanos(i64::MAX as u64);

pub enum Times {
    At(Time),
    Every(Duration),
    Cron(Cron, TimeZone),
}

fn invalid(remedy: &str) -> StreamError {
    StreamError::new(400, 10189, format_args!("message schedules pattern is invalid; {remedy}"))
}

/// The zones are built into the program, so that no file is read and all the nodes of a cluster agree.
fn read_zone(name: &[u8]) -> Result<TimeZone, StreamError> {
    let zone = str::from_utf8(name).ok().and_then(|name| TimeZoneDatabase::bundled().get(name).ok());
    zone.filter(|zone| !zone.is_unknown()).ok_or_else(|| {
        StreamError::new(400, 10223, "message schedules time zone is invalid; name one such as Europe/Amsterdam")
    })
}

/// Writes a time in RFC 3339, with no more digits than it needs.
pub fn format_time(time: Time) -> String {
    jiff::Timestamp::from_millisecond(time.0 as i64).map(|it| it.to_string()).unwrap_or_default()
}

impl Times {
    pub fn read(text: &str, zone: Option<&[u8]>) -> Result<Self, StreamError> {
        let zone = zone.map(read_zone).transpose()?;
        let times = if let Some(time) = text.strip_prefix("@at ") {
            Self::At(read_time(time.as_bytes()).map_err(|_| invalid("write a time such as @at 2030-01-31T09:00:00Z"))?)
        } else if let Some(interval) = text.strip_prefix("@every ") {
            let interval = parse_duration(interval).ok().filter(|it| (SHORTEST..=LONGEST).contains(it));
            Self::Every(interval.ok_or_else(|| invalid("write an interval of 1s or more, such as @every 1h30m"))?)
        } else {
            let remedy = "write @at, @every, a name such as @hourly, or six fields of cron with the seconds first";
            let cron = Cron::read(text).ok_or_else(|| invalid(remedy))?;
            return Ok(Self::Cron(cron, zone.unwrap_or(TimeZone::UTC)));
        };
        if zone.is_some() { Err(invalid("@at and @every take no time zone")) } else { Ok(times) }
    }

    /// Gives the first time of a schedule that is stored now. It is never 0, which stands for one that has ended.
    pub fn first(&self, now: Time) -> Result<Time, StreamError> {
        let first = match self {
            &Self::At(time) => Some(time.max(Time(1))),
            // The clock's reading is rounded down, so one more millisecond keeps the message from being early.
            &Self::Every(interval) => Some(Time(now.0 + 1) + interval),
            Self::Cron(..) => self.next(now, now),
        };
        first.ok_or_else(|| invalid("no date matches it"))
    }

    /// Gives the time that follows `due`, which fires now. Times that have been missed since then are left out.
    pub fn next(&self, due: Time, now: Time) -> Option<Time> {
        match self {
            Self::At(_) => None,
            &Self::Every(interval) => Some(if due + interval > now { due + interval } else { now + interval }),
            Self::Cron(cron, zone) => cron.next(zone, (now.0 / 1000) as i64).map(|second| Time(second as u64 * 1000)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn first(text: &str, zone: Option<&str>) -> Result<u64, u16> {
        let times = Times::read(text, zone.map(str::as_bytes));
        times.and_then(|it| it.first(Time(5000))).map(|it| it.0).map_err(|it| it.err_code)
    }

    #[test]
    fn each_kind_has_its_first_time_or_its_error() {
        assert_eq!(first("@at 1970-01-01T01:00:09.0001+01:00", None), Ok(9001));
        assert_eq!(first("@at 1969-01-01T00:00:00Z", None), Ok(1));
        assert_eq!(first("@every 1m30s", None), Ok(95_001));
        assert_eq!(first("@daily", Some("Asia/Tokyo")), Ok(15 * 3_600_000));
        for text in ["@at 2030-01-01T00:00:00", "@every 999ms", "@every 300years", "*/5 * * * *", "0 0 0 31 4 *"] {
            assert_eq!(first(text, None), Err(10189), "{text}");
        }
        assert_eq!(first("@every 1s", Some("UTC")), Err(10189));
        assert_eq!(["", "+02:00", "Local", "Etc/Unknown"].map(|zone| first("@daily", Some(zone))), [Err(10223); 4]);
    }

    #[test]
    fn an_interval_keeps_its_beat_and_missed_times_are_left_out() {
        let next = |text, now| Times::read(text, None).unwrap().next(Time(10_000), Time(now)).map(format_time);
        assert_eq!(next("@every 2s", 10_300).unwrap(), "1970-01-01T00:00:12Z");
        assert_eq!(next("@every 2s", 50_300).unwrap(), "1970-01-01T00:00:52.3Z");
        assert_eq!(next("*/10 * * * * *", 10_000).unwrap(), "1970-01-01T00:00:20Z");
        assert_eq!(next("*/10 * * * * *", 45_000).unwrap(), "1970-01-01T00:00:50Z");
        assert_eq!(next("@at 1970-01-01T00:00:10Z", 10_000), None);
    }
}
