//! Sets of channels, which subscriptions and rights are written in. Indexing many sets is left to the broker's matcher.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use super::channel::{Channel, ChannelError, Rule, check_start, from_hex};

/// A comma list of channel IDs (`abcd`), prefixes (`abc`) and ranges on the last byte given (`abcd-f`, `0x01-0xff`).
///
/// An item that can be read as a range is one, so write an ID such as `ab-d` in hex.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ChannelSet {
    /// The ranges are sorted and without repeats, and there is at least one.
    ranges: Box<[ChannelRange]>,
}

/// One item of a set: the channels that start with some fixed bytes, and then a byte from `low` to `high`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ChannelRange {
    fixed: [u8; 3],
    fixed_len: u8,
    low: u8,
    high: u8,
}

impl ChannelSet {
    /// The most bytes in a set as written.
    pub const MAX_BYTES: usize = 4096;

    /// Whether `channel` is in the set.
    pub fn contains(&self, channel: Channel) -> bool {
        self.ranges.iter().any(|range| range.contains(channel))
    }

    /// The set's items, which may overlap.
    pub fn ranges(&self) -> &[ChannelRange] {
        &self.ranges
    }
}

impl From<Channel> for ChannelSet {
    fn from(channel: Channel) -> Self {
        let [a, b, c, last] = *channel.as_bytes();
        Self { ranges: [ChannelRange { fixed: [a, b, c], fixed_len: 3, low: last, high: last }].into() }
    }
}

impl FromStr for ChannelSet {
    type Err = ChannelError;

    fn from_str(text: &str) -> Result<Self, ChannelError> {
        if text.len() > Self::MAX_BYTES {
            return Err(Rule::SetTooLong { max: Self::MAX_BYTES }.broken_by("channel set", text.as_bytes()));
        }
        let read = |item| ChannelRange::read(item).map_err(|rule| rule.broken_by("channel set item", item.as_bytes()));
        let mut ranges = text.split(',').map(str::trim_ascii).map(read).collect::<Result<Vec<_>, _>>()?;
        ranges.sort_unstable();
        ranges.dedup();
        Ok(Self { ranges: ranges.into() })
    }
}

impl fmt::Display for ChannelSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, range) in self.ranges.iter().enumerate() {
            write!(f, "{}{range}", if index == 0 { "" } else { "," })?;
        }
        Ok(())
    }
}

impl ChannelRange {
    /// The bytes that every channel in the range starts with: none to three.
    pub fn fixed(&self) -> &[u8] {
        &self.fixed[..self.fixed_len.into()]
    }

    /// The values that the byte after the fixed ones may have.
    pub fn next_bytes(&self) -> RangeInclusive<u8> {
        self.low..=self.high
    }

    /// Whether any channel starts with these bytes.
    #[cfg(feature = "server")]
    pub(crate) fn is_start(bytes: &[u8]) -> bool {
        check_start(bytes).is_ok()
    }

    /// Whether `channel` is in the range.
    pub fn contains(&self, channel: Channel) -> bool {
        let (start, rest) = channel.as_bytes().split_at(self.fixed_len.into());
        start == self.fixed() && self.next_bytes().contains(&rest[0])
    }

    /// The channel, if the range holds just one.
    pub fn only(&self) -> Option<Channel> {
        let [a, b, c] = self.fixed;
        (self.fixed_len == 3 && self.low == self.high).then(|| Channel::trusted([a, b, c, self.low]))
    }

    fn read(item: &str) -> Result<Self, Rule> {
        let (start, high) = split_hex(item).or_else(|| split_text(item)).ok_or(Rule::NotAnItem)?;
        let (&low, fixed_part) = start.split_last().ok_or(Rule::NotAnItem)?;
        if start.len() > 4 || high < low {
            return Err(Rule::NotAnItem);
        }
        // A range may span bytes that no channel has, as `0x01-0xff` does.
        check_start(if low == high { &start } else { fixed_part })?;
        let mut fixed = [0; 3];
        fixed[..fixed_part.len()].copy_from_slice(fixed_part);
        Ok(Self { fixed, fixed_len: fixed_part.len() as u8, low, high })
    }
}

/// Splits an item in hex into its first bytes and the top of the last one's range.
fn split_hex(item: &str) -> Option<(Vec<u8>, u8)> {
    let (start, end) = item.split_once('-').unwrap_or((item, item));
    let start = from_hex(start)?;
    let end = from_hex(end).or_else(|| from_hex(&format!("0x{end}")))?;
    let (&high, end_fixed) = end.split_last()?;
    (end_fixed.is_empty() || end_fixed == &start[..start.len() - 1]).then_some((start, high))
}

/// Splits an item in characters into its first bytes and the top of the last one's range.
fn split_text(item: &str) -> Option<(Vec<u8>, u8)> {
    match item.as_bytes() {
        _ if !item.is_ascii() => None,
        [fixed @ .., low, b'-', high] if low <= high => Some(([fixed, &[*low]].concat(), *high)),
        whole => Some((whole.to_vec(), *whole.last()?)),
    }
}

impl fmt::Display for ChannelRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let start = [self.fixed(), &[self.low]].concat();
        let legible = start.iter().chain([&self.high]).all(u8::is_ascii_alphanumeric)
            && !start.to_ascii_lowercase().starts_with(b"0x");
        if legible {
            write!(f, "{}", start.escape_ascii())?;
        } else {
            write!(f, "0x{}", hex::encode(&start))?;
        }
        match self.high {
            high if high == self.low => Ok(()),
            high if legible => write!(f, "-{}", char::from(high)),
            high => write!(f, "-{high:#04x}"),
        }
    }
}

/// A set is sent as its ranges, since its text may be longer than a written set may be.
#[cfg(feature = "server")]
impl serde::Serialize for ChannelSet {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(self.ranges.iter().map(ChannelRange::to_string))
    }
}

#[cfg(feature = "server")]
impl<'de> serde::Deserialize<'de> for ChannelSet {
    fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let items = Vec::<String>::deserialize(input)?;
        let ranges: Option<Box<[_]>> = items.iter().map(|item| ChannelRange::read(item).ok()).collect();
        let ranges = ranges.filter(|ranges| !ranges.is_empty() && ranges.is_sorted_by(|a, b| a < b));
        ranges.map(|ranges| Self { ranges }).ok_or_else(|| serde::de::Error::custom("not a channel set"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const CHANNELS: [&str; 7] = ["abcc", "abcd", "abcf", "abcg", "abdd", "TW-1", "0xff010203"];

    fn members(set: &str) -> Vec<&'static str> {
        let set: ChannelSet = set.parse().unwrap();
        CHANNELS.into_iter().filter(|channel| set.contains(channel.parse().unwrap())).collect()
    }

    #[test]
    fn a_set_lists_ids_prefixes_and_ranges() {
        assert_eq!(members("abcd"), ["abcd"]);
        assert_eq!(members("abc"), ["abcc", "abcd", "abcf", "abcg"]);
        assert_eq!(members("abcd-f"), ["abcd", "abcf"]);
        assert_eq!(members("abd-z, 0xff"), ["abdd", "0xff010203"]);
        assert_eq!(members("0x01-0xff"), CHANNELS);
    }

    #[test]
    fn a_hex_range_ends_on_one_byte_or_on_all_of_them() {
        for set in ["0x61626364-0x66", "0x61626364-66", "0x61626364-0x61626366"] {
            assert_eq!(members(set), ["abcd", "abcf"], "{set}");
        }
    }

    #[test]
    fn an_id_with_a_dash_that_cannot_be_a_range_is_an_id() {
        assert_eq!(members("TW-1"), ["TW-1"]);
    }

    #[test]
    fn a_bad_item_is_named() {
        for item in ["", "abcde", "abcf-d", "0x02-0x01", "0x6162-0x6263", "xa", "0x00", "é"] {
            let error = format!("abcd,{item}").parse::<ChannelSet>().unwrap_err().to_string();
            assert!(error.starts_with(&format!("channel set item {item:?}")), "{error}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_set_reads_back_as_it_is_shown(text in r"((0x)?[0-9a-fx é-]{1,6},?){1,2}|[ -~]{1,4}") {
            if let Ok(set) = text.parse::<ChannelSet>() {
                prop_assert_eq!(set.to_string().parse(), Ok(set));
            }
        }
    }
}
