//! Remembers when messages came, to a second or to a hundredth of their age. IDs rise, so a few marks stand for all of them.

use crate::message::stored::MessageId;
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
            self.thin(now);
        }
        self.0.push((id, now));
    }

    /// Drops each mark whose neighbours are close enough for their age.
    fn thin(&mut self, now: Time) {
        let mut kept = 0;
        for at in 1..self.0.len() {
            let (_, before) = self.0[kept];
            if self.0.get(at + 1).is_none_or(|(_, after)| after.0 - before.0 > (now.0 - after.0) / 128) {
                kept += 1;
                self.0[kept] = self.0[at];
            }
        }
        self.0.truncate(kept + 1);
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
