//! The delivery options that a publisher chooses for a message, packed into eight bytes. The broker acts on them.
//!
//! ```text
//! switches u8 | levels u8 | TTL in milliseconds u48
//! ```
//!
//! Zero is "not chosen" everywhere, which leaves the choice to a policy. From the lowest bits up, the switches are
//! queue, persistent and latest, two bits each: 1 no, 2 yes. The levels are QoS and priority, four bits each, plus 1.

use std::time::Duration;

/// What a publisher chose for a message. What it left open has its default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Choices(u64);

/// A QoS or a priority, from 0 to 9.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Level(u8);

/// A number that is not from 0 to 9.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a QoS or priority must be from 0 to 9")]
pub struct LevelError;

impl Level {
    /// The level of a message that has none chosen.
    pub const DEFAULT: Self = Self(4);
    /// The highest level, which is 9.
    pub const MAX: Self = Self(9);

    /// Makes a level from a number, which must be from 0 to 9.
    pub fn new(level: u8) -> Result<Self, LevelError> {
        if level <= Self::MAX.0 { Ok(Self(level)) } else { Err(LevelError) }
    }

    /// The level as a number from 0 to 9.
    #[inline]
    pub fn get(self) -> u8 {
        self.0
    }
}

impl std::str::FromStr for Level {
    type Err = LevelError;

    fn from_str(text: &str) -> Result<Self, LevelError> {
        text.parse().map_err(|_| LevelError).and_then(Self::new)
    }
}

/// A field's lowest bit, and its width.
type Field = (u32, u32);
const QUEUE: Field = (0, 2);
const PERSISTENT: Field = (2, 2);
const LATEST: Field = (4, 2);
const UNUSED: Field = (6, 2);
const QOS: Field = (8, 4);
const PRIORITY: Field = (12, 4);
const TTL: Field = (16, 48);

const fn mask((shift, width): Field) -> u64 {
    ((1 << width) - 1) << shift
}

impl Choices {
    pub(super) const SIZE: usize = 8;

    pub(super) fn parse(bits: u64) -> Option<Self> {
        let choices = Self(bits);
        let limits = [(QUEUE, 2), (PERSISTENT, 2), (LATEST, 2), (UNUSED, 0), (QOS, 10), (PRIORITY, 10)];
        limits.iter().all(|&(field, max)| choices.get(field) <= max).then_some(choices)
    }

    #[inline]
    pub(super) fn trusted(bits: u64) -> Self {
        Self(bits)
    }

    #[inline]
    pub(super) fn bits(self) -> u64 {
        self.0
    }

    #[inline]
    fn get(self, field: Field) -> u64 {
        (self.0 & mask(field)) >> field.0
    }

    #[inline]
    fn set(self, field: Field, value: u64) -> Self {
        Self(self.0 & !mask(field) | value << field.0)
    }

    #[inline]
    fn level(self, field: Field) -> Level {
        self.get(field).checked_sub(1).map_or(Level::DEFAULT, |level| Level(level as u8))
    }

    /// Whether nothing is chosen.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// Whether exactly one subscriber gets the message, rather than all.
    #[inline]
    pub fn is_queue(self) -> bool {
        self.get(QUEUE) == 2
    }

    /// Whether the message is on disk before it is acknowledged or forwarded.
    #[inline]
    pub fn is_persistent(self) -> bool {
        self.get(PERSISTENT) == 2
    }

    /// Whether the message replaces a waiting one of its address, and is kept as the last value.
    #[inline]
    pub fn is_latest(self) -> bool {
        self.get(LATEST) == 2
    }

    /// The QoS. Lower levels are shed first from a full outbox. A message with none chosen shows the default, and is
    /// not shed.
    #[inline]
    pub fn qos(self) -> Level {
        self.level(QOS)
    }

    /// The [`qos`](Self::qos), unless that is left open.
    #[inline]
    pub fn chosen_qos(self) -> Option<Level> {
        (self.get(QOS) > 0).then(|| self.qos())
    }

    /// Whether the message may be shed for a slow receiver: it has a QoS below 9, and is neither latest nor persistent.
    #[inline]
    pub fn is_sheddable(self) -> bool {
        self.chosen_qos().is_some_and(|qos| qos < Level::MAX) && !self.is_latest() && !self.is_persistent()
    }

    /// The priority. Higher levels overtake lower ones wherever messages wait.
    #[inline]
    pub fn priority(self) -> Level {
        self.level(PRIORITY)
    }

    /// The priority's number, unless that is left open.
    #[cfg(feature = "server")]
    pub(crate) fn chosen_priority(self) -> Option<u8> {
        (self.get(PRIORITY) > 0).then(|| self.priority().get())
    }

    /// How long the message may wait, from when the broker took it.
    #[inline]
    pub fn ttl(self) -> Option<Duration> {
        Some(self.get(TTL)).filter(|&millis| millis > 0).map(Duration::from_millis)
    }

    /// Chooses [`is_queue`](Self::is_queue).
    pub fn with_queue(self, on: bool) -> Self {
        self.set(QUEUE, 1 + u64::from(on))
    }

    /// Chooses [`is_persistent`](Self::is_persistent).
    pub fn with_persistent(self, on: bool) -> Self {
        self.set(PERSISTENT, 1 + u64::from(on))
    }

    /// Chooses [`is_latest`](Self::is_latest).
    pub fn with_latest(self, on: bool) -> Self {
        self.set(LATEST, 1 + u64::from(on))
    }

    /// Chooses the [`qos`](Self::qos).
    pub fn with_qos(self, level: Level) -> Self {
        self.set(QOS, 1 + u64::from(level.0))
    }

    /// Chooses the [`priority`](Self::priority).
    pub fn with_priority(self, level: Level) -> Self {
        self.set(PRIORITY, 1 + u64::from(level.0))
    }

    /// Chooses the [`ttl`](Self::ttl), in whole milliseconds and at least one.
    pub fn with_ttl(self, ttl: Duration) -> Self {
        self.set(TTL, ttl.as_millis().clamp(1, (mask(TTL) >> TTL.0).into()) as u64)
    }

    /// Applies `choose` if there is a value for it, and otherwise changes nothing.
    pub fn maybe<T>(self, choose: fn(Self, T) -> Self, value: Option<T>) -> Self {
        value.map_or(self, |value| choose(self, value))
    }

    /// Fills in each choice that is left open here from `defaults`.
    #[inline]
    pub fn or(self, defaults: Self) -> Self {
        let open = [QUEUE, PERSISTENT, LATEST, QOS, PRIORITY, TTL].into_iter().filter(|&field| self.get(field) == 0);
        Self(self.0 | defaults.0 & open.map(mask).sum::<u64>())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_default_fills_only_what_was_left_open() {
        let (none, [zero, nine]) = (Choices::default(), [0, 9].map(|level| Level::new(level).unwrap()));
        assert_eq!((none.qos().get(), none.priority().get(), none.ttl()), (4, 4, None));

        let policy = none.with_persistent(true).with_latest(true).with_qos(nine).with_ttl(Duration::from_secs(2));
        let merged = none.with_persistent(false).with_qos(zero).or(policy);
        assert_eq!((merged.is_persistent(), merged.is_latest(), merged.is_queue()), (false, true, false));
        assert_eq!((merged.qos(), merged.ttl()), (zero, Some(Duration::from_secs(2))));
        assert_eq!(Choices::parse(merged.bits()), Some(merged));
    }

    #[test]
    fn a_ttl_of_any_length_is_still_a_ttl() {
        let ttl = |ttl| Choices::default().with_ttl(ttl).ttl().unwrap().as_millis();
        assert_eq!([Duration::ZERO, Duration::MAX].map(ttl), [1, (1 << 48) - 1]);
    }

    #[test]
    fn bits_without_a_meaning_are_refused() {
        assert_eq!([0x03, 0x40, 0x0b00, 0xb000].map(Choices::parse), [None; 4]);
    }
}
