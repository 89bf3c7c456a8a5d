//! When messages came, to a second or to a hundredth of their age. IDs rise, so a few marks stand for all of them.

use super::MessageId;
use crate::time::Time;

const MARK_EVERY_MILLIS: u64 = 1000;
const MAX_MARKS: usize = 8192;

/// It knows nothing of earlier runs.
#[derive(Default)]
pub struct Timeline(Vec<(MessageId, Time)>);

impl Timeline {
    #[inline]
    pub fn note(&mut self, now: Time, id: MessageId) {
        if self.0.last().is_none_or(|(_, at)| now.0 >= at.0 + MARK_EVERY_MILLIS) {
            self.mark(now, id);
        }
    }

    #[cold]
    fn mark(&mut self, now: Time, id: MessageId) {
        if self.0.len() == MAX_MARKS {
            self.0.dedup_by(|(_, later), (_, earlier)| later.0 - earlier.0 < (now.0 - later.0) / 256);
        }
        self.0.push((id, now));
    }

    pub fn time_of(&self, id: MessageId) -> Option<Time> {
        self.0[..self.0.partition_point(|&(first, _)| first <= id)].last().map(|&(_, at)| at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_week_of_messages_takes_few_marks_and_each_age_is_nearly_right() {
        let (mut timeline, seconds) = (Timeline::default(), 7 * 86_400);
        (1..=seconds).for_each(|second| timeline.note(Time(1000 * second), MessageId(second)));
        assert!(timeline.0.len() <= MAX_MARKS && timeline.time_of(MessageId(0)).is_none());
        for second in (1..=seconds).rev().step_by(997) {
            let (age, told) = (seconds - second, seconds - timeline.time_of(MessageId(second)).unwrap().0 / 1000);
            assert!((age..=age + age / 100).contains(&told), "{told} for {age}");
        }
    }
}
