//! Subjects, with the quick checks that nearly every published subject passes. The full rules are in `rules`.

use std::fmt;

use super::escape;
use super::rules::{self, SubjectError, check_text, check_word};

/// Words joined by `.`, such as `ICE.A` or `行情.台積電`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Subject<'a>(&'a [u8]);

impl<'a> Subject<'a> {
    /// The most bytes in a subject or pattern.
    pub const MAX_BYTES: usize = rules::MAX_BYTES;
    /// The most characters in a subject or pattern.
    pub const MAX_CHARS: usize = rules::MAX_CHARS;
    /// The most bytes in a NATS subject, before it is escaped.
    pub(crate) const MAX_NATS_BYTES: usize = 4096;
    /// The first word of the subjects that take replies.
    pub const INBOX: &'static str = "_INBOX";

    /// If the subject is beneath [`Subject::INBOX`], returns its second word, which names the inbox.
    #[inline]
    pub fn inbox(self) -> Option<&'a [u8]> {
        self.0.strip_prefix(Self::INBOX.as_bytes())?.strip_prefix(b".")?.split(|&byte| byte == b'.').next()
    }

    /// Checks `text` against the subject rules.
    #[inline]
    pub fn new(text: &'a (impl AsRef<[u8]> + ?Sized)) -> Result<Self, SubjectError> {
        let text = text.as_ref();
        if !is_plain(text) {
            check_closely(text)?;
        }
        Ok(Self(text))
    }

    /// Like [`Subject::new`], and also takes the form in which a NATS client's subject arrives if it breaks the rules.
    ///
    /// That form has `%` and two capital hex digits for each byte that a word may not hold, so `a,b` is `a%2Cb`. It may
    /// be longer than [`Subject::MAX_BYTES`].
    #[inline]
    pub fn escaped(text: &'a (impl AsRef<[u8]> + ?Sized)) -> Result<Self, SubjectError> {
        let text = text.as_ref();
        if is_plain(text) || is_escaped(text) { Ok(Self(text)) } else { Self::new(text) }
    }

    /// Checks that `text` is a subject which, as an exact pattern, matches only itself.
    #[cfg(feature = "client")]
    pub(crate) fn check_literal(text: &'a str) -> Result<(), SubjectError> {
        if Self::new(text)?.is_literal() {
            Ok(())
        } else {
            Err(rules::Rule::Tail.broken_by("subject", text.as_bytes()))
        }
    }

    /// Whether its text, read as an exact pattern, matches only itself. A last word `>` would be a wildcard there.
    #[cfg(any(feature = "client", feature = "server"))]
    pub(super) fn is_literal(self) -> bool {
        self.words().last() != Some(b">")
    }

    /// Whether it is too long for a message's field, and so is shortened there.
    #[inline(always)]
    pub(crate) fn is_long(self) -> bool {
        self.0.len() > Self::MAX_BYTES
    }

    /// Whether it holds a `%`. It looks at eight bytes at a time, since it runs for each delivery to a NATS client.
    #[inline(always)]
    pub(crate) fn has_escapes(self) -> bool {
        let has_one = |&eight: &[u8; 8]| {
            let zero_at_it = u64::from_le_bytes(eight) ^ (b'%' as u64 * ONES);
            zero_at_it.wrapping_sub(ONES) & !zero_at_it & (0x80 * ONES) != 0
        };
        match self.0.last_chunk() {
            Some(last) => has_one(last) || self.0.as_chunks().0.iter().any(has_one),
            None => self.0.contains(&b'%'),
        }
    }

    /// Quickly accepts most subjects, but none with a `$`. For any other text, ask [`Subject::new`].
    #[inline(always)]
    pub(crate) fn plain(text: &'a [u8]) -> Option<Self> {
        is_plain(text).then_some(Self(text))
    }

    /// Quickly accepts most subjects that start with a `$`, as those of JetStream do.
    #[inline]
    pub(crate) fn plain_after_dollar(text: &'a [u8]) -> Option<Self> {
        (text.len() <= Self::MAX_CHARS && text.strip_prefix(b"$").is_some_and(is_plain)).then_some(Self(text))
    }

    /// Wraps bytes that have passed [`Subject::new`] before.
    #[inline]
    pub(crate) fn trusted(text: &'a [u8]) -> Self {
        Self(text)
    }

    /// The text as UTF-8 bytes.
    #[inline]
    pub fn as_bytes(self) -> &'a [u8] {
        self.0
    }

    /// The text.
    pub fn as_str(self) -> &'a str {
        str::from_utf8(self.0).expect("a subject is UTF-8")
    }

    /// The words, as UTF-8 bytes.
    #[inline]
    pub fn words(self) -> impl Iterator<Item = &'a [u8]> + Clone {
        words(self.0)
    }
}

impl fmt::Display for Subject<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl fmt::Debug for Subject<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.as_str(), f)
    }
}

#[inline]
fn words(text: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    text.split(|&byte| byte == b'.')
}

/// Accepts the usual ASCII subject, eight bytes at a time. `false` only means that the full check must decide.
#[inline(always)]
fn is_plain(text: &[u8]) -> bool {
    let mut unusual = match text.last_chunk() {
        Some(&last) => unusual_bytes(u64::from_le_bytes(last)),
        None => unusual_bytes(text.iter().fold(b'a' as u64 * ONES, |eight, &byte| eight << 8 | u64::from(byte))),
    };
    let mut rest = text;
    while let Some(&eight) = rest.first_chunk().filter(|_| rest.len() > 8) {
        unusual |= unusual_bytes(u64::from_le_bytes(eight));
        // The groups of eight overlap by a byte, so that every two adjacent bytes are checked together.
        rest = &rest[7..];
    }
    unusual == 0 && (1..=Subject::MAX_CHARS).contains(&text.len()) && text[0] != b'.' && text[text.len() - 1] != b'.'
}

/// A number with a 1 in each byte. Multiplying a byte by it repeats that byte eight times.
const ONES: u64 = u64::MAX / 255;

/// Returns 0 if eight bytes have no two dots in a row and are all ASCII from `-` up, which excludes every forbidden
/// byte.
#[inline(always)]
fn unusual_bytes(eight: u64) -> u64 {
    // Subtracting sets the top bit of a byte that is too small.
    let unusual = eight | eight.wrapping_sub(b'-' as u64 * ONES);
    let zero_at_dots = eight ^ (b'.' as u64 * ONES);
    // The top byte has no neighbour here, so it is never zero.
    let zero_at_pairs = zero_at_dots | zero_at_dots >> 8 | 1 << 56;
    (unusual | zero_at_pairs.wrapping_sub(ONES)) & (0x80 * ONES)
}

#[inline(never)]
fn check_closely(text: &[u8]) -> Result<(), SubjectError> {
    if Subject::plain_after_dollar(text).is_some() {
        return Ok(());
    }
    check_text(text).and_then(|_| words(text).try_for_each(check_word)).map_err(|rule| rule.broken_by("subject", text))
}

#[inline(never)]
fn is_escaped(text: &[u8]) -> bool {
    let may_be = text.len() > Subject::MAX_CHARS || Subject(text).has_escapes();
    may_be
        && text.len() <= 3 * Subject::MAX_NATS_BYTES
        && escape::raw_len(text).is_some_and(|len| len <= Subject::MAX_NATS_BYTES)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::rules::Rule;
    use super::*;

    fn broken_rule(text: impl AsRef<[u8]>) -> Option<Rule> {
        Subject::new(&text).err().map(|error| error.rule)
    }

    #[test]
    fn words_of_any_script_are_subjects() {
        for text in ["a", "ICE.A", "行情.台積電", "c#.x", "a.>", "$CH.a-b"] {
            assert_eq!(Subject::new(text).unwrap().as_str(), text);
        }
    }

    #[test]
    fn each_broken_rule_is_named() {
        for text in ["", ".", "a.", ".a", "a..b"] {
            assert_eq!(broken_rule(text), Some(Rule::EmptyWord), "{text:?}");
        }
        for bad in "*%, \t\r\n\0".chars() {
            assert_eq!(broken_rule(format!("a.b{bad}c")), Some(Rule::Forbidden(bad)));
        }
        assert_eq!(broken_rule("a.#"), Some(Rule::WildcardWord));
        assert_eq!(broken_rule(b"a.\xff"), Some(Rule::NotUtf8));
    }

    #[test]
    fn length_is_limited_in_characters_and_in_bytes() {
        assert_eq!(broken_rule("a".repeat(224)), None);
        assert_eq!(broken_rule("a".repeat(225)), Some(Rule::TooLong));
        assert_eq!(broken_rule("電".repeat(85)), None);
        assert_eq!(broken_rule("電".repeat(85) + "a"), Some(Rule::TooLong));
    }

    #[test]
    fn the_quick_check_sees_a_fault_in_any_place_at_any_length() {
        for (len, at) in (2..52).flat_map(|len| (0..len - 1).map(move |at| (len, at))) {
            for pair in (0..=255).flat_map(|byte| [[byte, b'.'], [b'.', byte], [byte, b'a']]) {
                let mut text = vec![b'a'; len];
                text[at..][..2].copy_from_slice(&pair);
                assert!(!is_plain(&text) || check_closely(&text).is_ok(), "{text:?}");
            }
            assert!(is_plain(&vec![b'a'; len]));
        }
    }

    #[test]
    fn escapes_and_long_subjects_are_taken_only_where_they_are_asked_for() {
        for text in ["a%2Cb".into(), "a".repeat(225), "%25".repeat(4096)] {
            assert!(Subject::escaped(&text).is_ok() && Subject::new(&text).is_err(), "{text}");
        }
        for text in ["5%".into(), "a,b".into(), "a%20b".into(), "a".repeat(4097)] {
            assert_eq!(Subject::escaped(&text).err(), Some(Subject::new(&text).unwrap_err()));
        }
    }

    #[test]
    fn a_subject_that_would_be_a_wildcard_in_a_pattern_is_not_literal() {
        assert_eq!(
            ["a.>", ">", "a>", "a.>.b"].map(|text| Subject::check_literal(text).is_ok()),
            [false, false, true, true]
        );
    }

    #[test]
    fn an_escape_is_seen_in_any_place_at_any_length() {
        for (len, at) in (1..40).flat_map(|len| (0..len).map(move |at| (len, at))) {
            for byte in 0..=255 {
                let mut text = vec![b'&'; len];
                text[at] = byte;
                assert_eq!(Subject(&text).has_escapes(), byte == b'%', "{text:?}");
            }
        }
    }

    #[test]
    fn an_error_quotes_the_subject_on_one_short_line() {
        let error = Subject::new(&format!("a\nb{}", "c".repeat(9000))).unwrap_err().to_string();
        assert!(error.starts_with(r#"subject "a\nbccc"#) && error.len() < 200, "{error}");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_quick_check_never_accepts_what_the_rules_refuse(text in "[ab.#*% é]{0,6}") {
            let by_the_rules = words(text.as_bytes()).try_for_each(check_word);
            prop_assert_eq!(broken_rule(&text), by_the_rules.err());
        }
    }
}
