//! Builds, checks and reads a message's headers. Each is encoded as `name length u8 | name | value length u16 | value`.
//!
//! The rules keep every header safe to write out in a text protocol.

use std::fmt;

use super::Reader;
use crate::address::quote;

/// An ordered list of names and values. Names are case-sensitive, and may repeat.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Headers(Vec<u8>);

/// The headers of a message, borrowed from it.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct HeadersRef<'a>(&'a [u8]);

/// A header that breaks a rule.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum HeaderError {
    /// The name, quoted, is empty, too long, or holds a character that it may not.
    #[error(
        "header name {0} is not allowed; use 1 to 255 printable ASCII characters, with no colon and no space at an end"
    )]
    Name(String),
    /// The value of the quoted name holds a line break.
    #[error("the value of header {0} holds CR or LF; remove or encode them")]
    Value(String),
    /// All the headers together take more than [`Headers::MAX_BYTES`].
    #[error("headers take more than {} bytes; move data to the payload", Headers::MAX_BYTES)]
    TooLarge,
    /// A length points past the end.
    #[error("a header runs past the end of the headers; check its lengths")]
    Truncated,
}

fn check(name: &[u8], value: &[u8]) -> Result<(), HeaderError> {
    let is_printable = name.iter().all(|&byte| matches!(byte, b' '..=b'~') && byte != b':');
    if !(1..=255).contains(&name.len()) || !is_printable || name.trim_ascii().len() < name.len() {
        return Err(HeaderError::Name(quote(name)));
    }
    match memchr::memchr2(b'\r', b'\n', value) {
        Some(_) => Err(HeaderError::Value(quote(name))),
        None => Ok(()),
    }
}

impl Headers {
    /// The most bytes of headers in a message, counting 3 for each beside its name and value.
    pub const MAX_BYTES: usize = u16::MAX as usize;

    /// An empty list.
    pub fn new() -> Self {
        Self::default()
    }

    #[cfg(feature = "server")]
    pub(crate) fn reserve(&mut self, bytes: usize) {
        self.0.reserve(bytes);
    }

    /// Adds a header at the end.
    pub fn append(&mut self, name: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Result<(), HeaderError> {
        let (name, value) = (name.as_ref(), value.as_ref());
        check(name, value)?;
        if self.0.len() + 3 + name.len() + value.len() > Self::MAX_BYTES {
            return Err(HeaderError::TooLarge);
        }
        self.0.push(name.len() as u8);
        self.0.extend_from_slice(name);
        self.0.extend_from_slice(&(value.len() as u16).to_le_bytes());
        self.0.extend_from_slice(value);
        Ok(())
    }

    /// Removes every header.
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Borrows the list for reading.
    pub fn as_ref(&self) -> HeadersRef<'_> {
        HeadersRef(&self.0)
    }
}

impl From<HeadersRef<'_>> for Headers {
    fn from(headers: HeadersRef<'_>) -> Self {
        Self(headers.0.to_vec())
    }
}

impl<'a> From<&'a Headers> for HeadersRef<'a> {
    fn from(headers: &'a Headers) -> Self {
        headers.as_ref()
    }
}

impl<'a> HeadersRef<'a> {
    pub(super) fn parse(bytes: &'a [u8]) -> Result<Self, HeaderError> {
        let mut reader = Reader::new(bytes);
        while !reader.is_empty() {
            let (name, value) = reader.bytes8().zip(reader.bytes16()).ok_or(HeaderError::Truncated)?;
            check(name, value)?;
        }
        Ok(Self(bytes))
    }

    #[inline]
    pub(super) fn trusted(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    #[inline]
    pub(super) fn as_bytes(self) -> &'a [u8] {
        self.0
    }

    /// Whether there are no headers.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    /// The names and values, in order.
    pub fn iter(self) -> impl Iterator<Item = (&'a str, &'a [u8])> + Clone {
        let mut reader = Reader::new(self.0);
        std::iter::from_fn(move || Some((str::from_utf8(reader.bytes8()?).ok()?, reader.bytes16()?)))
    }

    /// The same with the names as bytes, which saves checking them.
    #[cfg(feature = "server")]
    #[inline]
    pub(crate) fn fields(self) -> impl Iterator<Item = (&'a [u8], &'a [u8])> {
        let mut reader = Reader::new(self.0);
        std::iter::from_fn(move || reader.bytes8().zip(reader.bytes16()))
    }

    /// The first value of `name`.
    pub fn get(self, name: &str) -> Option<&'a [u8]> {
        self.iter().find(|header| header.0 == name).map(|header| header.1)
    }
}

impl fmt::Debug for HeadersRef<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter().map(|(name, value)| (name, String::from_utf8_lossy(value)))).finish()
    }
}

impl fmt::Debug for Headers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_ref().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_keep_their_order_and_their_repeats() {
        let pairs = [("b", &b"1"[..]), ("a", b""), ("b", b"\xff")];
        let mut headers = Headers::new();
        pairs.iter().for_each(|(name, value)| headers.append(name, value).unwrap());
        assert_eq!(headers.as_ref().iter().collect::<Vec<_>>(), pairs);
        assert_eq!(headers.as_ref().get("b"), Some(&b"1"[..]));
        assert_eq!(headers.as_ref().get("B"), None);
    }

    #[test]
    fn a_header_that_could_forge_another_is_refused_and_leaves_no_trace() {
        let mut headers = Headers::new();
        for name in ["", "a:b", " a", "a ", "a\tb", "a\r\n", "é", &"n".repeat(256)] {
            assert!(matches!(headers.append(name, "v"), Err(HeaderError::Name(_))), "{name:?}");
        }
        assert!(matches!(headers.append("a", "v\nb: c"), Err(HeaderError::Value(_))));
        assert_eq!(headers.append("a", vec![b'v'; Headers::MAX_BYTES - 3]), Err(HeaderError::TooLarge));
        assert!(headers.as_ref().is_empty());
        assert_eq!(headers.append("a", vec![b'v'; Headers::MAX_BYTES - 4]), Ok(()));
    }
}
