//! Decides in which order an outbox's notes, last values and messages leave. The order among the messages is left to
//! `line`. An outbox has a queue only while something waits.

use std::collections::VecDeque;
use std::mem;

use super::line::{self, Entry, Line, Losses};
use crate::connections::encoder::{Label, Notice};
use crate::connections::meter::Charge;
use crate::context::Counter;
use crate::message::stored::LastValue;
use crate::time::Time;

/// How long after its last values a subscription's live messages are all kept, so that it can join without a gap.
const CATCH_UP: std::time::Duration = std::time::Duration::from_secs(1);

/// How many of a snapshot's values are looked at, to tell how much it keeps from being freed.
const SAMPLES: usize = 256;

/// A notice or a protocol's reply. Neither is ever dropped.
pub enum Note {
    Notice(Label, Notice),
    Reply(Box<[u8]>),
}

impl Note {
    fn size(&self) -> usize {
        line::OVERHEAD
            + match self {
                Self::Notice(_, Notice::Acked(ack)) => ack.message.as_bytes().len(),
                Self::Notice(_, Notice::NoResponders(request)) => request.as_bytes().len(),
                Self::Notice(..) => 0,
                Self::Reply(bytes) => bytes.len(),
            }
    }
}

/// A new subscription's last values. They are held by reference, outside the outbox's limit.
struct Snapshot {
    label: Label,
    values: VecDeque<LastValue>,
    /// Every owner has sent its part.
    is_whole: bool,
    /// Whether a notice marks its end.
    is_asked: bool,
}

/// Snapshots leave ahead of every message, and hold all messages back until they are whole.
#[derive(Default)]
struct Snapshots {
    list: VecDeque<Snapshot>,
    values: usize,
    /// The queue's share of the memory that only snapshots keep from being freed, as it was last estimated.
    bytes: usize,
}

/// What leaves next.
pub enum Next {
    Note(Note),
    Message(Entry),
    /// The flag says whether it is the snapshot's last value.
    LastValue(Label, LastValue, bool),
}

pub struct Queue {
    pub line: Line,
    /// These notes overtake everything else.
    urgent: VecDeque<Note>,
    /// Each of these notes leaves once all the messages up to its number have left.
    behind: VecDeque<(u64, Note)>,
    pub note_bytes: usize,
    snapshots: Snapshots,
    catching_up_until: Option<Time>,
    charge: Charge,
    /// The part of the line's losses that has been added to the shard's counters.
    counted: Losses,
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.charge.meter().queues.update(|count| count - 1);
    }
}

impl Queue {
    pub fn new(charge: Charge, line: Line) -> Self {
        charge.meter().queues.update(|count| count + 1);
        let (urgent, behind, note_bytes, snapshots, catching_up_until, counted) = Default::default();
        Self { line, urgent, behind, note_bytes, snapshots, catching_up_until, charge, counted }
    }

    pub fn is_empty(&self) -> bool {
        self.line.len == 0 && self.note_bytes == 0 && self.snapshots.list.is_empty() && !self.has_unreported_losses()
    }

    #[inline]
    fn has_unreported_losses(&self) -> bool {
        !self.line.missed.is_empty() || !self.line.discarded.is_empty()
    }

    /// Whether [`Queue::next`] has anything, rather than wait for an owner's last values.
    pub fn is_ready(&self) -> bool {
        !self.urgent.is_empty() || self.snapshots.list.front().is_none_or(|snapshot| snapshot.is_whole)
    }

    /// The bytes of all that it keeps from being freed, shared or not.
    pub fn bytes(&self) -> usize {
        self.line.bytes + self.note_bytes + self.snapshots.values * size_of::<LastValue>() + self.snapshots.bytes
    }

    /// Brings the meter and the counters up to date. Each message in the line has a charge of its own.
    #[inline]
    pub fn recharge(&mut self) {
        let own = self.bytes() - self.line.bytes + self.line.own_bytes();
        self.charge.set(size_of::<Self>() + own);
        let (now, counters) = (self.line.losses, &self.charge.meter().counters);
        let before = mem::replace(&mut self.counted, now);
        counters.add(Counter::Shed, now.shed - before.shed);
        counters.add(Counter::Expired, now.expired - before.expired);
        counters.add(Counter::Replaced, now.replaced - before.replaced);
    }

    pub fn note(&mut self, note: Note, is_urgent: bool) {
        self.note_bytes += note.size();
        if is_urgent { self.urgent.push_back(note) } else { self.behind.push_back((self.line.last_number, note)) }
    }

    pub fn start_snapshot(&mut self, label: &Label, is_asked: bool, now: Time) {
        self.snapshots.list.push_back(Snapshot {
            label: label.clone(),
            values: VecDeque::new(),
            is_whole: false,
            is_asked,
        });
        self.catching_up_until = Some(now + CATCH_UP);
        self.line.keep_all(true);
    }

    pub fn add_to_snapshot(&mut self, label: &Label, values: Vec<LastValue>, is_whole: bool) {
        if let Some(snapshot) = self.snapshots.list.iter_mut().rfind(|it| Label::ptr_eq(&it.label, label)) {
            self.snapshots.values += values.len();
            snapshot.values.extend(values);
            snapshot.is_whole = is_whole;
        }
    }

    /// Drops the snapshot of one subscription, or of all.
    pub fn drop_snapshots(&mut self, label: Option<&Label>) {
        self.snapshots.list.retain(|snapshot| label.is_some_and(|label| !Label::ptr_eq(&snapshot.label, label)));
        self.snapshots.values = self.snapshots.list.iter().map(|snapshot| snapshot.values.len()).sum();
        if self.snapshots.list.is_empty() {
            self.snapshots.bytes = 0;
        }
    }

    /// Lets `latest` messages replace each other again once the time to catch up is over, and estimates the memory that
    /// the snapshots keep from being freed. Says whether to call it again.
    pub fn age(&mut self, now: Time) -> bool {
        if self.catching_up_until.take_if(|until| *until <= now).is_some() {
            self.line.keep_all(false);
        }
        let pinned = |Snapshot { values, .. }: &Snapshot| {
            let step = values.len().div_ceil(SAMPLES).max(1);
            step * values.iter().skip(now.0 as usize % step).step_by(step).map(LastValue::pinned_bytes).sum::<usize>()
        };
        self.snapshots.bytes = self.snapshots.list.iter().map(pinned).sum();
        self.catching_up_until.is_some() || !self.snapshots.list.is_empty()
    }

    #[inline]
    pub fn next(&mut self, now: Time) -> Option<Next> {
        if let Some(note) = self.urgent.pop_front() {
            return Some(self.leave(note));
        }
        while let Some(snapshot) = self.snapshots.list.front_mut() {
            if !snapshot.is_whole {
                return None;
            }
            let Some(value) = snapshot.values.pop_front() else {
                let Snapshot { label, is_asked, .. } = self.snapshots.list.pop_front()?;
                self.snapshots.bytes = if self.snapshots.list.is_empty() { 0 } else { self.snapshots.bytes };
                match is_asked {
                    true => return Some(Next::Note(Note::Notice(label, Notice::CaughtUp))),
                    false => continue,
                }
            };
            self.snapshots.bytes -= self.snapshots.bytes / self.snapshots.values;
            self.snapshots.values -= 1;
            if value.is_current(now) {
                // Expired values are dropped from the end now, so that the final value can be marked as it leaves.
                while snapshot.values.back().is_some_and(|last| !last.is_current(now)) {
                    snapshot.values.pop_back();
                    self.snapshots.values -= 1;
                }
                return Some(Next::LastValue(snapshot.label.clone(), value, snapshot.values.is_empty()));
            }
        }
        // A receiver hears of its losses as soon as it reads, which may be long before it comes to the gap.
        if self.has_unreported_losses() {
            for (label, count) in mem::take(&mut self.line.discarded) {
                self.note(Note::Notice(label, Notice::Discarded(count)), true);
            }
            for (label, count) in mem::take(&mut self.line.missed) {
                self.note(Note::Notice(label, Notice::Missed(count)), true);
            }
            return self.next(now);
        }
        match self.behind.front() {
            Some(&(number, _)) if !self.line.holds_any_through(number) => {
                self.behind.pop_front().map(|it| self.leave(it.1))
            }
            _ => self.line.pop().map(Next::Message),
        }
    }

    fn leave(&mut self, note: Note) -> Next {
        self.note_bytes -= note.size();
        Next::Note(note)
    }
}
