//! Keeps a reader's place in its stream, and decides what each delivery means for it. It does no I/O and reads no clock.
//!
//! The place outlasts the consumers that the messages come through. Whenever one of those cannot be trusted, the reader
//! opens another at its place, which is why it sees no gap and no repeat.

use super::stamp::Stamp;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    First,
    Sequence(u64),
    /// Times are nanoseconds since 1970.
    Time(u64),
}

/// The last time or sequence number that is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Sequence(u64),
    Time(u64),
}

#[derive(Clone, Copy, Debug)]
pub struct Place {
    /// Where the next message is looked for. It is a sequence number once a message has been read.
    pub next: Start,
    pub end: Option<End>,
    /// The sequence numbers of the last message that was read, and of the last that was acknowledged, or 0.
    pub last_read: u64,
    pub last_acked: u64,
    /// How many messages have left the stream before the reader came to them.
    pub trimmed: u64,
}

/// What is known of the consumer that is being read.
#[derive(Clone, Copy, Debug, Default)]
pub struct Run {
    /// The consumer's number of its latest delivery.
    pub delivery: u64,
    /// If the consumer only repeats what a durable one has sent before, the sequence number at which that ends.
    pub repeats_through: Option<u64>,
    /// Whether the reader's end had passed when the consumer was opened, so that there is nothing to wait for.
    pub is_last: bool,
}

/// What the reader must do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Then {
    ReadOn,
    Reopen,
    End,
}

impl Place {
    pub fn new(next: Start, end: Option<End>) -> Self {
        Self { next, end, last_read: 0, last_acked: 0, trimmed: 0 }
    }

    /// Whether the next sequence number is beyond the end.
    pub fn has_ended(&self) -> bool {
        matches!((self.next, self.end), (Start::Sequence(next), Some(End::Sequence(last))) if next > last)
    }

    /// Moves to `first`, the stream's first message, if the place is before it, and counts those between.
    pub fn skip_trimmed(&mut self, first: u64) {
        if let Start::Sequence(next) = self.next {
            self.trimmed += self.within_end(first).saturating_sub(next);
            self.next = Start::Sequence(next.max(first));
        }
    }

    /// Moves past a sequence number, up to which nothing is left to read.
    pub fn pass(&mut self, sequence: u64) {
        let next = if let Start::Sequence(next) = self.next { next } else { 0 };
        self.next = Start::Sequence(next.max(sequence.saturating_add(1)));
    }

    /// Lowers a sequence number to the first that is beyond the end.
    fn within_end(&self, sequence: u64) -> u64 {
        if let Some(End::Sequence(last)) = self.end { sequence.min(last.saturating_add(1)) } else { sequence }
    }

    /// Takes a delivery, and returns whether the application is to have its message. `trimmed` gives the broker's count
    /// of the messages that were removed ahead of this one.
    #[inline]
    pub fn deliver(&mut self, run: &mut Run, stamp: Stamp, trimmed: impl FnOnce() -> u64) -> (bool, Then) {
        if stamp.delivery.wrapping_sub(1) != run.delivery {
            return (false, Then::Reopen);
        }
        run.delivery = stamp.delivery;
        if let Some(last) = run.repeats_through.filter(|&last| stamp.sequence > last) {
            self.pass(last);
            return (false, Then::Reopen);
        }
        let is_new = match self.next {
            Start::First => true,
            Start::Time(time) => stamp.time >= time,
            Start::Sequence(next) => {
                if stamp.sequence > next {
                    // A publisher can write that header too, so it counts only as far as numbers are really missing.
                    self.trimmed += trimmed().min(self.within_end(stamp.sequence).saturating_sub(next));
                }
                stamp.sequence >= next
            }
        };
        match self.end {
            Some(End::Sequence(last)) if stamp.sequence > last => return (false, Then::End),
            Some(End::Time(last)) if stamp.time > last => return (false, Then::End),
            _ => {}
        }
        if is_new {
            self.last_read = stamp.sequence;
            self.pass(stamp.sequence);
        }
        let then = match stamp.pending {
            _ if self.has_ended() => Then::End,
            0 => self.run_dry(run),
            _ => Then::ReadOn,
        };
        (is_new, then)
    }

    /// Takes the news that the consumer has no more messages for now.
    pub fn run_dry(&mut self, run: &Run) -> Then {
        match run.repeats_through {
            _ if run.is_last => Then::End,
            Some(last) => {
                self.pass(last);
                Then::Reopen
            }
            None => Then::ReadOn,
        }
    }

    /// Takes an idle consumer's heartbeat, which has its number of its latest delivery and how far it has looked.
    pub fn heartbeat(&mut self, run: &Run, delivery: u64, sequence: u64) -> Then {
        // A consumer that should have run dry is idle only if its last messages have been removed meanwhile.
        if delivery != run.delivery || run.is_last || run.repeats_through.is_some() {
            return Then::Reopen;
        }
        // Otherwise a reader of a quiet subject would take the other subjects' old messages for ones that it has missed.
        if let Start::Sequence(_) = self.next {
            self.pass(sequence);
        }
        if self.has_ended() { Then::End } else { Then::ReadOn }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Delivers these sequence numbers without loss, each stored at ten times its number, and returns those that are
    /// given with what follows the last.
    fn feed(place: &mut Place, mut run: Run, sequences: &[u64]) -> (Vec<u64>, Then) {
        let mut given = Vec::new();
        for (index, &sequence) in sequences.iter().enumerate() {
            let pending = (sequences.len() - index - 1) as u64;
            let stamp = Stamp { sequence, delivery: run.delivery + 1, time: sequence * 10, pending };
            let (is_given, then) = place.deliver(&mut run, stamp, || 0);
            given.extend(is_given.then_some(sequence));
            if then != Then::ReadOn {
                return (given, then);
            }
        }
        (given, Then::ReadOn)
    }

    #[test]
    fn a_lost_delivery_reopens_at_the_place_and_a_repeated_one_is_hidden() {
        let (mut place, mut run) = (Place::new(Start::First, None), Run { delivery: 2, ..Run::default() });
        assert_eq!(feed(&mut place, Run::default(), &[3, 5]), (vec![3, 5], Then::ReadOn));
        let after_a_loss = Stamp { sequence: 9, delivery: 4, time: 90, pending: 0 };
        assert_eq!(place.deliver(&mut run, after_a_loss, || 0), (false, Then::Reopen));
        assert_eq!(place.heartbeat(&run, 4, 9), Then::Reopen);
        assert_eq!(feed(&mut place, Run::default(), &[3, 5, 7, 9]), (vec![7, 9], Then::ReadOn));
    }

    #[test]
    fn an_end_is_inclusive_and_is_waited_for_only_if_it_has_not_passed() {
        let read = |end, is_last| {
            feed(&mut Place::new(Start::Time(20), Some(end)), Run { is_last, ..Run::default() }, &[1, 2, 4])
        };
        assert_eq!(read(End::Sequence(4), false), (vec![2, 4], Then::End));
        assert_eq!(read(End::Sequence(3), true), (vec![2], Then::End));
        assert_eq!(read(End::Time(20), true), (vec![2], Then::End));
        assert_eq!(read(End::Time(50), true), (vec![2, 4], Then::End));
        assert_eq!(read(End::Time(50), false), (vec![2, 4], Then::ReadOn));
    }

    #[test]
    fn what_a_durable_has_sent_before_is_repeated_up_to_where_it_goes_on() {
        for sequences in [&[4, 6, 8][..], &[4, 6]] {
            let mut place = Place::new(Start::Sequence(4), None);
            let run = Run { repeats_through: Some(7), ..Run::default() };
            assert_eq!(feed(&mut place, run, sequences), (vec![4, 6], Then::Reopen));
            assert_eq!(place.next, Start::Sequence(8));
        }
    }

    #[test]
    fn trimmed_messages_are_counted_once_and_no_more_than_are_missing() {
        let (mut place, mut run) = (Place::new(Start::Sequence(3), None), Run::default());
        place.skip_trimmed(10);
        place.deliver(&mut run, Stamp { sequence: 10, delivery: 1, time: 0, pending: 1 }, || 7);
        assert_eq!(place.trimmed, 7);
        place.deliver(&mut run, Stamp { sequence: 13, delivery: 2, time: 0, pending: 0 }, || 1000);
        assert_eq!(place.trimmed, 9);
    }
}
