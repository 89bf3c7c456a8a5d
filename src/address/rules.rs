//! The rules that subjects and patterns share, and the error that names a broken one.

use super::quote::quote;

pub(super) const MAX_BYTES: usize = 255;
pub(super) const MAX_CHARS: usize = 224;

/// A subject or pattern that breaks a rule.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{what} {text} {rule}")]
pub struct SubjectError {
    what: &'static str,
    text: String,
    pub(super) rule: Rule,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Rule {
    #[error("is too long; use at most {MAX_CHARS} characters and {MAX_BYTES} bytes")]
    TooLong,
    #[error("is not UTF-8; encode it as UTF-8")]
    NotUtf8,
    #[error("has an empty word; put a word on each side of every dot")]
    EmptyWord,
    #[error("has the word \"#\", which is a wildcard; use another word")]
    WildcardWord,
    #[error("has words after \">\"; make it the last word, or use \"*\"")]
    InnerTail,
    #[error("cannot be a stream's filter; put no word after a \"#\", and use no word that NATS reads as a wildcard")]
    NotForStreams,
    #[cfg(feature = "client")]
    #[error("ends with \">\", which is a wildcard there; name one subject")]
    Tail,
    #[error("holds {0:?}; a word may not hold * % , space, tab, CR, LF or NUL")]
    Forbidden(char),
    #[error(
        "is shortened, and no header has the whole of it; send its Corecast-Subject or Corecast-Reply-To header too"
    )]
    Shortened,
}

impl SubjectError {
    pub(crate) fn empty_word(text: &[u8]) -> Self {
        Rule::EmptyWord.broken_by("subject", text)
    }

    pub(crate) fn shortened(text: &[u8]) -> Self {
        Rule::Shortened.broken_by("subject", text)
    }
}

impl Rule {
    #[cold]
    pub(super) fn broken_by(self, what: &'static str, text: &[u8]) -> SubjectError {
        SubjectError { what, text: quote(text), rule: self }
    }
}

pub(super) const fn is_forbidden(byte: u8) -> bool {
    matches!(byte, b'*' | b'%' | b',' | b' ' | b'\t' | b'\r' | b'\n' | 0)
}

/// Checks the length and the encoding of a whole subject or pattern.
pub(super) fn check_text(text: &[u8]) -> Result<&str, Rule> {
    if text.len() > MAX_BYTES {
        return Err(Rule::TooLong);
    }
    let text = str::from_utf8(text).map_err(|_| Rule::NotUtf8)?;
    if text.chars().count() > MAX_CHARS {
        return Err(Rule::TooLong);
    }
    Ok(text)
}

/// Checks a word that is not a wildcard.
pub(super) fn check_word(word: &[u8]) -> Result<(), Rule> {
    match word {
        b"" => Err(Rule::EmptyWord),
        b"#" => Err(Rule::WildcardWord),
        _ => match word.iter().find(|&&byte| is_forbidden(byte)) {
            Some(&byte) => Err(Rule::Forbidden(byte.into())),
            None => Ok(()),
        },
    }
}
