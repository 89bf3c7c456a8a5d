//! Owns the messages that wait in one outbox, and applies the three rules of congestion. Notices and last values are
//! left to `queue`.
//!
//! 1. A `latest` message replaces the waiting one of its address, in that one's place.
//! 2. If there is no room, a newcomer evicts the oldest sheddable ones of the lowest QoS, or else is dropped. A
//!    sheddable newcomer evicts only those of a strictly lower QoS.
//! 3. It goes ahead of lower priorities, and last in its own.
//!
//! There is a first-in, first-out *lane* for each priority and rank in use, so sending and evicting each look only at
//! the fronts of a few lanes.

use std::cmp::Reverse;
use std::rc::Rc;
use std::{fmt, mem};

use foldhash::HashMap;

use super::lane::Lane;
use crate::connections::encoder::Label;
use crate::connections::meter::{Meter, Waiting};
use crate::context::Deadlines;
use crate::mesh::Receipt;
use crate::message::{Choices, Level, MessageRef};
use crate::routing::SubscriptionKey;
use crate::time::Time;

/// What a message costs in one outbox beside its bytes, which it shares.
pub const OVERHEAD: usize = 80;
/// A sheddable message's rank is its QoS, from 0 to 8. This is the rank of a message that has no QoS: no newcomer
/// evicts it, and if it has to be dropped all the same, it counts as *discarded*.
const DISCARDABLE: u8 = 9;
/// The rank of a message that is never dropped for lack of room. Its receiver is closed instead.
const PINNED: u8 = 10;

/// How many bytes may wait in a line.
#[derive(Clone, Copy, Default)]
pub struct Room {
    pub sheddable: usize,
    pub total: usize,
}

/// A message from a backlog has a receipt. If it has a subscription's key too, sending it settles it.
pub type Kept = (Receipt, Option<SubscriptionKey>);

pub struct Entry {
    pub label: Label,
    pub message: Rc<Waiting>,
    pub kept: Option<Box<Kept>>,
}

impl Entry {
    #[inline]
    fn size(&self) -> usize {
        OVERHEAD + self.message.held.as_bytes().len()
    }

    /// Returns a key that is equal for the `latest` messages of one subscription and address.
    #[inline]
    fn key(&self) -> Option<u64> {
        let is_latest = self.message.choices.is_latest() && self.kept.is_none();
        is_latest.then(|| self.message.address_hash ^ Rc::as_ptr(&self.label).addr() as u64)
    }

    #[inline]
    fn deadline(&self) -> Option<Time> {
        self.message.deadline.filter(|_| self.kept.is_none())
    }
}

/// Where an entry is in the line. A later entry has a higher number.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Spot {
    lane: LaneId,
    number: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct LaneId {
    priority: u8,
    rank: u8,
}

/// Why messages did not reach a receiver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Losses {
    /// These were dropped for lack of room, whether they were sheddable or had to be discarded.
    pub shed: u64,
    pub expired: u64,
    /// A later `latest` message has replaced these. They are not missed, since the receiver gets a newer value.
    pub replaced: u64,
}

impl Losses {
    pub fn missed(&self) -> u64 {
        self.shed + self.expired
    }
}

/// Formats the losses as the end of a log line, which is empty if there were none.
impl fmt::Display for Losses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { shed, expired, replaced } = self;
        let has_any = *self != Self::default();
        if has_any { write!(f, " ({shed} shed, {expired} expired, {replaced} replaced)") } else { Ok(()) }
    }
}

/// A message that may not be dropped has found no room.
#[derive(Debug, PartialEq, Eq)]
pub struct NoRoom;

#[derive(Default)]
pub struct Line {
    lanes: Vec<(LaneId, Lane<Entry>)>,
    latest: HashMap<u64, Spot>,
    deadlines: Deadlines<Time, Spot>,
    bytes_by_rank: [usize; PINNED as usize + 1],
    pub bytes: usize,
    pub len: usize,
    pub room: Room,
    /// The bytes that the memory budget last trimmed it to. While memory is short, only pinned messages go beyond that.
    allowance: usize,
    /// The number of the last entry so far.
    pub last_number: u64,
    /// While this is set, a `latest` message replaces no earlier one.
    keeps_all: bool,
    /// Whether the receiver's protocol can report a discarded message. If not, none is discardable.
    may_discard: bool,
    /// How many shed and expired messages each subscription has not yet been told of.
    pub missed: HashMap<Label, u64>,
    /// How many discarded messages each subscription has not yet been told of.
    pub discarded: HashMap<Label, u64>,
    pub losses: Losses,
}

#[inline]
fn count_one(counts: &mut HashMap<Label, u64>, label: &Label) {
    match counts.get_mut(label) {
        Some(count) => *count += 1,
        None => _ = counts.insert(label.clone(), 1),
    }
}

impl Line {
    pub fn new(room: Room, may_discard: bool) -> Self {
        Self { room, allowance: usize::MAX, may_discard, ..Self::default() }
    }

    #[inline]
    fn rank(&self, choices: Choices) -> u8 {
        if choices.is_sheddable() {
            choices.qos().get()
        } else if choices.is_latest() || choices.is_persistent() || choices.qos() == Level::MAX || !self.may_discard {
            PINNED
        } else {
            DISCARDABLE
        }
    }

    /// The memory that it takes beside its messages.
    #[inline]
    pub fn own_bytes(&self) -> usize {
        // A hash table is at most seven eighths full, and a B-tree's nodes may be half empty.
        let latest = self.latest.capacity() * (size_of::<(u64, Spot)>() + 1) / 7 * 8;
        self.len * OVERHEAD + latest + self.deadlines.count() * 2 * size_of::<(Time, Spot)>()
    }

    /// When the oldest entry came.
    pub fn since(&self) -> Option<Time> {
        self.fronts().map(|front| self.get(front).message.since).min()
    }

    /// Whether any entry up to `number` still waits.
    pub fn holds_any_through(&self, number: u64) -> bool {
        self.fronts().any(|front| front.number <= number)
    }

    /// Places a message, or drops it.
    #[inline]
    pub fn offer(&mut self, label: &Label, message: &MessageRef<'_>, meter: &Rc<Meter>) -> Result<(), NoRoom> {
        self.expire(meter.now.get());
        let (choices, entry) =
            (message.choices(), || Entry { label: label.clone(), message: meter.hold(message), kept: None });
        if choices.is_latest() {
            return self.offer_latest(self.room, entry());
        }
        let rank = self.rank(choices);
        let allowance = if rank != PINNED && meter.is_short.get() { self.allowance } else { usize::MAX };
        let room = Room { total: self.room.total.min(allowance), ..self.room };
        if self.make_room(room, OVERHEAD + message.size(), 0, rank) {
            self.push(entry());
            return Ok(());
        }
        self.count_dropped(label, choices);
        if rank == PINNED { Err(NoRoom) } else { Ok(()) }
    }

    fn offer_latest(&mut self, room: Room, entry: Entry) -> Result<(), NoRoom> {
        if self.keeps_all && self.bytes + entry.size() > room.sheddable / 2 {
            self.keep_all(false);
        }
        let earlier = self.earlier(&entry);
        if !self.make_room(room, entry.size(), earlier.map_or(0, |(_, size)| size), PINNED) {
            return Err(NoRoom);
        }
        match earlier {
            Some((spot, _)) => self.replace(spot, entry),
            None => self.push(entry),
        }
        Ok(())
    }

    /// Adds an entry whatever the limit.
    #[inline]
    pub fn push(&mut self, entry: Entry) {
        let choices = entry.message.choices;
        let rank = if entry.kept.is_some() { PINNED } else { self.rank(choices) };
        self.last_number += 1;
        let spot = Spot { lane: LaneId { priority: choices.priority().get(), rank }, number: self.last_number };
        self.latest.extend(entry.key().filter(|_| !self.keeps_all).map(|key| (key, spot)));
        self.count(spot, &entry);
        let index = self.lanes.iter().position(|(id, _)| *id == spot.lane).unwrap_or_else(|| {
            self.lanes.push((spot.lane, Lane::default()));
            self.lanes.len() - 1
        });
        self.lanes[index].1.push(spot.number, entry);
    }

    /// Removes the entry that is to be sent next. Call [`Line::expire`] first.
    #[inline]
    pub fn pop(&mut self) -> Option<Entry> {
        let next = self.fronts().max_by_key(|front| (front.lane.priority, Reverse(front.number)))?;
        Some(self.remove(next))
    }

    #[inline]
    pub fn expire(&mut self, now: Time) {
        while let Some(spot) = self.deadlines.due(now) {
            let entry = self.remove(spot);
            self.losses.expired += 1;
            count_one(&mut self.missed, &entry.label);
        }
    }

    /// Drops the oldest of the lowest rank until at most `bytes` wait, or only pinned messages are left.
    pub fn trim(&mut self, bytes: usize) {
        self.allowance = bytes;
        self.keep_all(false);
        while self.bytes > bytes && self.drop_one(PINNED) {}
    }

    /// Drops everything. Messages from backlogs go back there, and are not missed.
    pub fn clear(&mut self) {
        while let Some(entry) = self.pop() {
            if entry.kept.is_none() {
                self.count_dropped(&entry.label, entry.message.choices);
            }
        }
        self.latest = HashMap::default();
    }

    /// Drops the messages from backlogs that sending would settle.
    pub fn drop_unacknowledgeable(&mut self) {
        let settled_by_sending = self.entries().filter(|(_, it)| it.kept.as_ref().is_some_and(|kept| kept.1.is_some()));
        Vec::from_iter(settled_by_sending.map(|(spot, _)| spot)).into_iter().for_each(|spot| _ = self.remove(spot));
    }

    fn entries(&self) -> impl Iterator<Item = (Spot, &Entry)> {
        self.lanes.iter().flat_map(|(lane, all)| all.iter().map(|(number, it)| (Spot { lane: *lane, number }, it)))
    }

    /// Stops `latest` messages from replacing each other, or lets them again and applies that to all that has gathered.
    pub fn keep_all(&mut self, on: bool) {
        if !mem::replace(&mut self.keeps_all, on) || on {
            return;
        }
        let mut spots = Vec::from_iter(self.entries().filter_map(|(spot, entry)| Some((spot, entry.key()?))));
        spots.sort_unstable_by_key(|(spot, _)| spot.number);
        self.latest.clear();
        for (spot, key) in spots {
            match self.earlier(self.get(spot)) {
                Some((earlier, _)) => {
                    let entry = self.remove(spot);
                    self.replace(earlier, entry);
                }
                None => _ = self.latest.insert(key, spot),
            }
        }
    }

    /// Returns the place and size of the entry that this one would replace.
    #[inline]
    fn earlier(&self, entry: &Entry) -> Option<(Spot, usize)> {
        let spot = *self.latest.get(&entry.key().filter(|_| !self.keeps_all)?)?;
        let earlier = self.get(spot);
        let is_same = Rc::ptr_eq(&earlier.label, &entry.label)
            && earlier.message.held.address_bytes() == entry.message.held.address_bytes();
        is_same.then(|| (spot, earlier.size()))
    }

    /// Makes room for `size` bytes of this rank in place of `replaced`, by evicting enough or nothing.
    ///
    /// A message that would be alone under a limit always has room under it.
    #[inline]
    fn make_room(&mut self, room: Room, size: usize, replaced: usize, rank: u8) -> bool {
        let is_within = |bytes: usize, limit| bytes == replaced || size <= replaced || bytes - replaced + size <= limit;
        let fits = |line: &Self, evicted: usize| {
            is_within(line.bytes - evicted, room.total)
                && (rank >= DISCARDABLE || is_within(line.bytes_below(DISCARDABLE) - evicted, room.sheddable))
        };
        if fits(self, 0) {
            return true;
        }
        let below = rank.min(DISCARDABLE);
        let can_fit = fits(self, self.bytes_below(below));
        while can_fit && !fits(self, 0) && self.drop_one(below) {}
        can_fit
    }

    #[inline]
    fn bytes_below(&self, rank: u8) -> usize {
        self.bytes_by_rank[..rank.into()].iter().sum()
    }

    fn drop_one(&mut self, below: u8) -> bool {
        let lowest = self.fronts().min_by_key(|front| (front.lane.rank, front.number));
        let Some(spot) = lowest.filter(|spot| spot.lane.rank < below) else { return false };
        let entry = self.remove(spot);
        self.count_dropped(&entry.label, entry.message.choices);
        true
    }

    /// A `latest` message is dropped only as its receiver is closed. It does not count as discarded, since the last
    /// values make up for it.
    #[inline]
    fn count_dropped(&mut self, label: &Label, choices: Choices) {
        self.losses.shed += 1;
        let is_discarded = !choices.is_sheddable() && !choices.is_latest();
        count_one(if is_discarded { &mut self.discarded } else { &mut self.missed }, label);
    }

    #[inline]
    fn fronts(&self) -> impl Iterator<Item = Spot> {
        self.lanes.iter().filter_map(|&(lane, ref entries)| Some(Spot { lane, number: entries.first()? }))
    }

    #[inline]
    fn lane_index(&self, spot: Spot) -> usize {
        self.lanes.iter().position(|(id, _)| *id == spot.lane).expect("the spot is taken")
    }

    #[inline]
    fn get(&self, spot: Spot) -> &Entry {
        self.lanes[self.lane_index(spot)].1.get(spot.number).expect("the spot is taken")
    }

    #[inline]
    fn replace(&mut self, spot: Spot, entry: Entry) {
        let (index, deadline) = (self.lane_index(spot), entry.deadline());
        self.count(spot, &entry);
        let old = mem::replace(self.lanes[index].1.get_mut(spot.number).expect("the spot is taken"), entry);
        self.uncount(spot, &old, old.deadline() != deadline);
        self.losses.replaced += 1;
    }

    #[inline]
    fn remove(&mut self, spot: Spot) -> Entry {
        let index = self.lane_index(spot);
        let entry = self.lanes[index].1.remove(spot.number).expect("the spot is taken");
        if self.lanes[index].1.first().is_none() {
            self.lanes.swap_remove(index);
        }
        if let Some(key) = entry.key().filter(|key| self.latest.get(key) == Some(&spot)) {
            self.latest.remove(&key);
        }
        self.uncount(spot, &entry, true);
        entry
    }

    #[inline]
    fn count(&mut self, spot: Spot, entry: &Entry) {
        self.deadlines.reset(spot, None, entry.deadline());
        self.bytes_by_rank[usize::from(spot.lane.rank)] += entry.size();
        (self.bytes, self.len) = (self.bytes + entry.size(), self.len + 1);
    }

    #[inline]
    fn uncount(&mut self, spot: Spot, entry: &Entry, with_deadline: bool) {
        self.deadlines.reset(spot, entry.deadline().filter(|_| with_deadline), None);
        self.bytes_by_rank[usize::from(spot.lane.rank)] -= entry.size();
        (self.bytes, self.len) = (self.bytes - entry.size(), self.len - 1);
    }
}
