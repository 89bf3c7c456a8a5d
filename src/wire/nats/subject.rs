//! Converts between NATS subjects and corecast's addresses and filters. The channel `abcd` is the subject `$CH.abcd`.
//!
//! A subject that breaks the native rules is escaped on its way in, and unescaped on its way out.

use std::io::Write;

use crate::address::escape::{check_utf8, escape, unescape};
use crate::address::{Address, ChannelError, Filter, Pattern, Subject, SubjectError};

const CHANNELS: &[u8] = b"$CH.";
const EVERY_CHANNEL: &str = "0x01-0xff";

/// A subject that has an empty word or a misplaced `>`, is not UTF-8, or is beneath `$CH` and names no channel.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Invalid {
    #[error(transparent)]
    Subject(#[from] SubjectError),
    #[error(transparent)]
    Encoding(SubjectError),
    #[error(transparent)]
    Channel(#[from] ChannelError),
}

/// Reads the subject of a PUB. `room` is a buffer for its escaped form.
#[inline(always)]
pub fn address<'a>(text: &'a [u8], room: &'a mut Vec<u8>) -> Result<Address<'a>, Invalid> {
    Subject::plain(text).map_or_else(|| unusual_address(text, room), |subject| Ok(subject.into()))
}

/// Reads a subject that the quick check did not accept. That includes every channel, since the quick check refuses `$`.
#[inline(never)]
fn unusual_address<'a>(text: &'a [u8], room: &'a mut Vec<u8>) -> Result<Address<'a>, Invalid> {
    Ok(match (text.strip_prefix(CHANNELS), Subject::plain_after_dollar(text)) {
        (Some(channel), _) => Address::Channel(String::from_utf8_lossy(channel).parse()?),
        (None, Some(subject)) => subject.into(),
        _ if text.split(|&byte| byte == b'.').any(<[u8]>::is_empty) => {
            return Err(SubjectError::empty_word(text).into());
        }
        _ => Address::Subject(escaped("subject", text, room)?),
    })
}

/// Reads a reply subject, which may have empty words, as on nats-server. `room` is a buffer for its escaped form.
#[inline(always)]
pub fn reply<'a>(text: &'a [u8], room: &'a mut Vec<u8>) -> Result<Subject<'a>, Invalid> {
    Subject::plain(text).map_or_else(|| escaped("reply subject", text, room), Ok)
}

#[inline(never)]
fn escaped<'a>(what: &'static str, text: &[u8], room: &'a mut Vec<u8>) -> Result<Subject<'a>, Invalid> {
    check_utf8(what, text).map_err(Invalid::Encoding)?;
    room.clear();
    escape(text, room);
    Ok(Subject::trusted(room))
}

/// Reads the subject of a SUB.
pub fn filter(text: &[u8]) -> Result<Filter, Invalid> {
    check_utf8("subject", text).map_err(Invalid::Encoding)?;
    Ok(match text.strip_prefix(CHANNELS) {
        Some(b"*" | b">") => Filter::Channels(EVERY_CHANNEL.parse()?),
        Some(set) => Filter::Channels(String::from_utf8_lossy(set).parse()?),
        None => Filter::Subjects(Pattern::nats(text)?),
    })
}

/// Returns a filter that [`filter`] has read, as a NATS client would write it.
pub fn text_of(filter: &Filter) -> String {
    match filter {
        Filter::Subjects(pattern) => {
            let mut text = Vec::new();
            unescape(pattern.to_string().as_bytes(), &mut text);
            String::from_utf8_lossy(&text).into()
        }
        Filter::Channels(set) if set.to_string() == EVERY_CHANNEL => "$CH.>".into(),
        Filter::Channels(set) => format!("$CH.{set}"),
    }
}

/// Appends an address, in a form that [`address`] reads back.
#[inline(always)]
pub fn put(address: Address<'_>, out: &mut Vec<u8>) {
    match address {
        Address::Subject(subject) if subject.has_escapes() => unescape(subject.as_bytes(), out),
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
        subjects.into_iter().filter(|text| filter.matches(address(text.as_bytes(), &mut Vec::new()).unwrap())).collect()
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
        for text in ["a.>", ">", "*.#x", "a.*.#x.>", "a.*.#", "5%,*.>", "$CH.>", "$CH.0x01-0xff,abcd"] {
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
                let mut room = Vec::new();
                prop_assert_eq!(address(&text, &mut room), Ok(channel.into()));
            }
        }

        #[test]
        fn escaping_changes_neither_what_matches_nor_what_a_subscriber_reads(
            wanted in prop::collection::vec("[*#,%]|%2C|a\\*", 1..4),
            has_tail: bool,
            words in prop::collection::vec("[*#,%>]|%2C|a\\*", 1..4),
        ) {
            let (pattern, text) = (wanted.join(".") + if has_tail { ".>" } else { "" }, words.join("."));
            let fits = if has_tail { words.len() > wanted.len() } else { words.len() == wanted.len() };
            let is_wanted = fits && wanted.iter().zip(&words).all(|(wanted, word)| wanted == "*" || wanted == word);
            let (mut room, mut written) = (Vec::new(), Vec::new());
            let address = address(text.as_bytes(), &mut room).unwrap();
            prop_assert_eq!(filter(pattern.as_bytes()).unwrap().matches(address), is_wanted);
            put(address, &mut written);
            prop_assert_eq!(written, text.as_bytes());
        }
    }
}
