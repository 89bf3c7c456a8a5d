//! Finds which of an owner's families are the busiest. It looks at every message while there are few, and then at samples.

use std::time::Duration;

use foldhash::HashMap;

use serde::{Deserialize, Serialize};

use crate::address::{Address, Subject};
use crate::context::{Context, Rate};
use crate::message::MessageRef;
use crate::routing::inbox_of;
use crate::time::Time;

/// Sampling starts afresh this often.
const SLICE: Duration = Duration::from_millis(100);
/// After so many samples in a slice, the gaps between them double.
const SAMPLES_A_STEP: u32 = 32;
const MAX_FAMILIES: usize = 4096;

/// Says whether a family is a channel, and has its bytes.
type Name = (bool, Box<[u8]>);

pub struct Families {
    /// The first map is for subjects and the second for channels. Each family has a rate of messages and one of bytes.
    rates: [HashMap<Box<[u8]>, [Rate; 2]>; 2],
    /// The messages until the next sample, and how many that stands for.
    countdown: u32,
    weight: u32,
    samples: u32,
    slice_ends: Time,
    /// Even gaps could fall in step with a publisher that goes round its subjects.
    random: fastrand::Rng,
}

#[derive(Serialize, Deserialize)]
pub struct FamilyRow {
    pub name: Name,
    pub message_rate: f64,
    pub byte_rate: f64,
}

impl Default for Families {
    fn default() -> Self {
        let random = fastrand::Rng::with_seed(0);
        Self { rates: Default::default(), countdown: 1, weight: 1, samples: 0, slice_ends: Time(0), random }
    }
}

impl Families {
    /// Call once a turn.
    #[inline]
    pub fn tick(&mut self, now: Time) {
        if now >= self.slice_ends {
            (self.slice_ends, self.samples, self.countdown, self.weight) = (now + SLICE, 0, 1, 1);
        }
    }

    /// Counts a message. Says whether to give it to [`Families::sample_message`].
    #[inline]
    pub fn is_due(&mut self) -> bool {
        self.countdown -= 1;
        self.countdown == 0
    }

    #[cold]
    pub fn sample_message(&mut self, cx: &Context, has_address: bool, message: &MessageRef<'_>) {
        let address = has_address.then(|| message.short_address());
        let family = address.as_ref().map(|address| match address {
            // An inbox's word is its user's secret.
            _ if inbox_of(*address).is_some() => (false, Subject::INBOX.as_bytes()),
            Address::Subject(subject) => (false, cx.placement.family(*subject)),
            Address::Channel(channel) => (true, &channel.as_bytes()[..]),
        });
        self.sample(cx.now, family, message.payload().len());
    }

    /// `family` is `None` for a message that has none.
    fn sample(&mut self, now: Time, family: Option<(bool, &[u8])>, payload_len: usize) {
        if let Some((is_channel, name)) = family {
            let all = &mut self.rates[usize::from(is_channel)];
            if !all.contains_key(name) {
                if all.len() == MAX_FAMILIES {
                    forget_quiet_half(all, now);
                }
                all.insert(name.into(), Default::default());
            }
            let [messages, bytes] = all.get_mut(name).expect("it is there by now");
            messages.count(now, self.weight.into());
            bytes.count(now, u64::from(self.weight) * payload_len as u64);
        }
        self.samples += 1;
        self.weight = self.random.u32(1..2 << (self.samples / SAMPLES_A_STEP).min(12));
        self.countdown = self.weight;
    }

    pub fn rows(&self, now: Time) -> Vec<FamilyRow> {
        let rows = [false, true].into_iter().zip(&self.rates).flat_map(|(is_channel, all)| {
            all.iter().filter(move |(_, [messages, _])| messages.per_second(now) > 0.0).map(move |(name, rates)| {
                let [message_rate, byte_rate] = rates.map(|rate| rate.per_second(now));
                FamilyRow { name: (is_channel, name.clone()), message_rate, byte_rate }
            })
        });
        rows.collect()
    }
}

fn forget_quiet_half(all: &mut HashMap<Box<[u8]>, [Rate; 2]>, now: Time) {
    let mut rates = Vec::from_iter(all.values().map(|[messages, _]| messages.per_second(now)));
    let median = *rates.select_nth_unstable_by(MAX_FAMILIES / 2, f64::total_cmp).1;
    all.retain(|_, [messages, _]| messages.per_second(now) > median);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn busy_families_are_estimated_from_few_samples_among_more_quiet_ones_than_are_kept() {
        let (mut families, mut samples) = (Families::default(), 0);
        for (millis, number) in (0..8000).flat_map(|millis| (0..400).map(move |number| (millis, number))) {
            families.tick(Time(millis));
            if families.is_due() {
                let name = ["a", "a", "b", &format!("{millis}.{number}")][number % 4].to_owned();
                families.sample(Time(millis), Some((false, name.as_bytes())), 10);
                samples += 1;
            }
        }
        let rows = families.rows(Time(8000));
        for (name, rate) in [(b"a", 200_000.0), (b"b", 100_000.0)] {
            let row = rows.iter().find(|row| *row.name.1 == *name).unwrap();
            assert!((row.message_rate / rate - 1.0).abs() < 0.15 && row.byte_rate == 10.0 * row.message_rate);
        }
        assert!(samples < 32_000 && rows.len() <= MAX_FAMILIES);
    }
}
