//! Escapes NATS subjects that break the rules for words, so that they can be held as ordinary subjects.
//!
//! A byte that a word may not hold is written as `%` and two capital hex digits, so `a,b` is `a%2Cb`. Nothing else is
//! escaped, so each NATS subject has exactly one escaped form, and no escape can hide a dot or a name from a rights list.

use percent_encoding::{percent_decode, percent_encode_byte};

use super::rules::{Rule, SubjectError, is_forbidden};

/// Appends the escaped form of a NATS subject. A dot is escaped only where it would leave a word empty.
pub fn escape(mut raw: &[u8], out: &mut Vec<u8>) {
    while let Some(dot) = raw.get(1..raw.len().saturating_sub(1)).and_then(|inner| memchr::memchr(b'.', inner)) {
        escape_word(&raw[..=dot], out);
        out.push(b'.');
        raw = &raw[dot + 2..];
    }
    escape_word(raw, out);
}

/// Appends the escaped form of one word.
pub fn escape_word(word: &[u8], out: &mut Vec<u8>) {
    for &byte in word {
        if is_forbidden(byte) || byte == b'.' || word == b"#" {
            out.extend_from_slice(percent_encode_byte(byte).as_bytes());
        } else {
            out.push(byte);
        }
    }
}

/// Refuses a NATS subject that is not UTF-8. It has no escaped form, since nats-py stops reading for good at one.
pub fn check_utf8(what: &'static str, raw: &[u8]) -> Result<(), SubjectError> {
    str::from_utf8(raw).map(drop).map_err(|_| Rule::NotUtf8.broken_by(what, raw))
}

/// Appends the NATS subject that `text` stands for.
#[inline(never)]
pub fn unescape(text: &[u8], out: &mut Vec<u8>) {
    out.extend(percent_decode(text));
}

/// Gives a subject as NATS clients write it.
#[cfg(feature = "server")]
pub fn nats_text(subject: &[u8]) -> std::borrow::Cow<'_, str> {
    // Decoding looks at one byte at a time, and nearly no subject needs it.
    let unchanged = memchr::memchr(b'%', subject).is_none().then(|| str::from_utf8(subject).ok()).flatten();
    unchanged.map_or_else(|| percent_decode(subject).decode_utf8_lossy(), Into::into)
}

/// If `text` is what [`escape`] makes of some NATS subject, gives that subject's length.
pub(super) fn raw_len(text: &[u8]) -> Option<usize> {
    let (raw, mut again) = (Vec::from_iter(percent_decode(text)), Vec::with_capacity(text.len()));
    escape(&raw, &mut again);
    // A blank would end the subject in a NATS subscriber's line, and so let a publisher forge the rest of that line.
    let has_blank = raw.iter().any(|byte| matches!(byte, b' ' | b'\t' | b'\r' | b'\n'));
    (again == text && !raw.is_empty() && !has_blank && str::from_utf8(&raw).is_ok()).then_some(raw.len())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn escaped(raw: impl AsRef<[u8]>) -> String {
        let mut text = Vec::new();
        escape(raw.as_ref(), &mut text);
        String::from_utf8(text).unwrap()
    }

    #[test]
    fn only_what_a_word_may_not_hold_is_escaped() {
        assert_eq!(escaped(r#"{"cmd":"sum","role":"user"}"#), r#"{"cmd":"sum"%2C"role":"user"}"#);
        assert_eq!(escaped("5%.a*b.#.c#.電.>"), "5%25.a%2Ab.%23.c#.電.>");
        assert_eq!(escaped("a\0.é"), "a%00.é");
        assert_eq!([".", ".a", "a.", "a..b"].map(escaped), ["%2E", "%2Ea", "a%2E", "a.%2Eb"]);
    }

    #[test]
    fn no_other_spelling_is_an_escaped_subject() {
        for text in ["", "5%", "a%2cb", "a,b", "%61", "a%2Eb", "a%20b", "a%0D%0Ab", "c%23", "%C3%A9", "a..b", "a.#"] {
            assert_eq!(raw_len(text.as_bytes()), None, "{text:?}");
        }
        assert_eq!([raw_len(b"p.%FF"), raw_len(b"%2C.\xff")], [None, None]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn every_nats_subject_reads_back_and_has_no_empty_word(
            raw in "[a2C.#*%,>\\x00é]{1,11}".prop_map(String::into_bytes),
        ) {
            let (text, mut back) = (escaped(&raw), Vec::new());
            unescape(text.as_bytes(), &mut back);
            prop_assert_eq!(raw_len(text.as_bytes()), Some(raw.len()));
            prop_assert!(text.split('.').all(|word| !matches!(word, "" | "#") && !word.contains(['*', ',', '\0'])));
            prop_assert_eq!(back, raw);
        }
    }
}
