//! NATS subjects as corecast's addresses and filters. The channel `abcd` is the subject `$CH.abcd`.

use std::io::Write;

use crate::address::{Address, ChannelError, Filter, Pattern, Subject, SubjectError};

const CHANNELS: &[u8] = b"$CH.";
const EVERY_CHANNEL: &str = "0x01-0xff";

/// A subject that corecast's rules forbid.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Invalid {
    #[error(transparent)]
    Subject(#[from] SubjectError),
    #[error(transparent)]
    Channel(#[from] ChannelError),
}

/// Reads the subject of a PUB.
#[inline(always)]
pub fn address(text: &[u8]) -> Result<Address<'_>, Invalid> {
    Subject::plain(text).map_or_else(|| unusual_address(text), |subject| Ok(subject.into()))
}

/// Every channel comes here, since a plain subject has no `$`.
#[inline(never)]
fn unusual_address(text: &[u8]) -> Result<Address<'_>, Invalid> {
    Ok(match text.strip_prefix(CHANNELS) {
        Some(channel) => Address::Channel(String::from_utf8_lossy(channel).parse()?),
        None => Address::Subject(Subject::new(text)?),
    })
}

/// Reads the subject of a SUB.
pub fn filter(text: &[u8]) -> Result<Filter, Invalid> {
    Ok(match text.strip_prefix(CHANNELS) {
        Some(b"*" | b">") => Filter::Channels(EVERY_CHANNEL.parse()?),
        Some(set) => Filter::Channels(String::from_utf8_lossy(set).parse()?),
        None => Filter::Subjects(Pattern::nats(text)?),
    })
}

/// A filter that [`filter`] has read, as a client would write it.
pub fn text_of(filter: &Filter) -> String {
    match filter {
        Filter::Subjects(pattern) => {
            pattern.as_str().strip_suffix("*.#").map_or_else(|| pattern.as_str().into(), |head| format!("{head}>"))
        }
        Filter::Channels(set) if set.to_string() == EVERY_CHANNEL => "$CH.>".into(),
        Filter::Channels(set) => format!("$CH.{set}"),
    }
}

/// Appends an address, in a form that [`address`] reads back.
#[inline(always)]
pub fn put(address: Address<'_>, out: &mut Vec<u8>) {
    match address {
        Address::Subject(subject) => out.extend_from_slice(subject.as_bytes()),
        Address::Channel(channel) => {
            out.extend_from_slice(CHANNELS);
            if channel.as_bytes().iter().all(|byte| byte.is_ascii_graphic() && !b".*>".contains(byte)) {
                out.extend_from_slice(channel.as_bytes());
            } else {
                write!(out, "{channel:#}").expect("a vector takes a write");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::address::Channel;

    fn matching(subscription: &str) -> Vec<&'static str> {
        let filter = filter(subscription.as_bytes()).unwrap();
        let subjects = ["a", "a.b", "a.b.c", "$CH.abcd", "$CH.0x01020304"];
        subjects.into_iter().filter(|text| filter.matches(address(text.as_bytes()).unwrap())).collect()
    }

    #[test]
    fn a_literal_is_exact_a_star_is_one_word_and_a_tail_is_one_or_more() {
        assert_eq!(matching("a"), ["a"]);
        assert_eq!(matching("*"), ["a"]);
        assert_eq!(matching("a.*"), ["a.b"]);
        assert_eq!(matching("a.>"), ["a.b", "a.b.c"]);
        assert_eq!(matching(">"), ["a", "a.b", "a.b.c"]);
    }

    #[test]
    fn channels_are_reached_only_beneath_their_prefix() {
        assert_eq!(matching("$CH.abcd"), ["$CH.abcd"]);
        assert_eq!(matching("$CH.ab,news"), ["$CH.abcd"]);
        assert_eq!(matching("$CH.*"), ["$CH.abcd", "$CH.0x01020304"]);
    }

    #[test]
    fn a_forbidden_subject_is_named() {
        for text in ["a..b", "a.>.b", "$CH.abcde"] {
            let error = filter(text.as_bytes()).unwrap_err().to_string();
            assert!(error.contains(text.trim_start_matches("$CH.")), "{error}");
        }
    }

    #[test]
    fn only_a_whole_tail_is_written_back_as_one() {
        for text in ["a.>", ">", "*.#x", "a.*.#x.>", "$CH.>", "$CH.0x01-0xff,abcd"] {
            assert_eq!(text_of(&filter(text.as_bytes()).unwrap()), text);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn every_channel_is_two_literal_words_that_read_back(id in "[a.*> \r\x7f0x]{4}") {
            if let Ok(channel) = Channel::from_bytes(id.as_bytes()) {
                let mut text = Vec::new();
                put(channel.into(), &mut text);
                prop_assert!(text[CHANNELS.len()..].iter().all(u8::is_ascii_alphanumeric));
                prop_assert_eq!(address(&text), Ok(channel.into()));
            }
        }
    }
}
