//! Reads and writes the header block of HPUB and HMSG.
//!
//! ```text
//! NATS/1.0[ status] CRLF   name: value CRLF ...   CRLF
//! ```
//!
//! A status travels through the broker as a first header that is named `NATS/1.0`.

use super::CRLF;
use crate::address::quote;
use crate::message::HeaderError;

pub const VERSION: &str = "NATS/1.0";

/// Why a block is not headers.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BlockError {
    #[error("headers must start with {VERSION} and end with an empty line; check their byte count")]
    Frame,
    #[error("header line {0} has no colon; write name: value")]
    Line(String),
    #[error(transparent)]
    Header(#[from] HeaderError),
}

/// Hands each of a block's names and values to `take`.
pub fn read<'a, E: From<BlockError>>(
    block: &'a [u8],
    mut take: impl FnMut(&'a [u8], &'a [u8]) -> Result<(), E>,
) -> Result<(), E> {
    if block.is_empty() {
        return Ok(());
    }
    let inside = block.strip_prefix(VERSION.as_bytes()).and_then(|rest| rest.strip_suffix(b"\r\n\r\n"));
    let mut lines = inside.ok_or(BlockError::Frame)?.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
    if let Some(status) = lines.next().filter(|status| !status.is_empty()) {
        take(VERSION.as_bytes(), status)?;
    }
    for line in lines.filter(|line| !line.is_empty()) {
        let colon = memchr::memchr(b':', line).ok_or_else(|| BlockError::Line(quote(line)))?;
        take(line[..colon].trim_ascii_end(), line[colon + 1..].trim_ascii_start())?;
    }
    Ok(())
}

/// Appends a block, or nothing if there are no headers.
pub fn put<'a>(headers: impl IntoIterator<Item = (&'a str, &'a [u8])>, out: &mut Vec<u8>) {
    let mut headers = headers.into_iter().peekable();
    if headers.peek().is_none() {
        return;
    }
    out.extend_from_slice(VERSION.as_bytes());
    if let Some((_, status)) = headers.next_if(|&(name, _)| name == VERSION) {
        out.push(b' ');
        out.extend_from_slice(status);
    }
    for (name, value) in headers {
        [CRLF, name.as_bytes(), b": ", value].iter().for_each(|part| out.extend_from_slice(part));
    }
    out.extend_from_slice(b"\r\n\r\n");
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::message::Headers;

    fn parse(block: &[u8]) -> Result<Headers, BlockError> {
        let mut headers = Headers::new();
        read(block, |name, value| Ok(headers.append(name, value)?)).map(|()| headers)
    }

    #[test]
    fn a_status_and_repeated_names_come_through_as_they_were() {
        let block = b"NATS/1.0 408 Request Timeout\r\nb: 1\r\na c: x: y\r\nb: \r\n\r\n";
        let mut out = Vec::new();
        put(parse(block).unwrap().as_ref().iter(), &mut out);
        assert_eq!(out, block);
    }

    #[test]
    fn a_bad_block_is_named() {
        assert_eq!(parse(b"HTTP/1.1\r\n\r\n"), Err(BlockError::Frame));
        assert_eq!(parse(b"NATS/1.0\r\na: b\r\n"), Err(BlockError::Frame));
        assert_eq!(parse(b"NATS/1.0\r\nab\r\n\r\n"), Err(BlockError::Line(r#""ab""#.into())));
        assert!(matches!(parse(b"NATS/1.0\r\na: b\rc\r\n\r\n"), Err(BlockError::Header(_))));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn what_is_read_and_written_reads_the_same_again(inside in "( 503)?(\r\n|[a: \t\r\n]){0,12}") {
            if let Ok(headers) = parse(format!("{VERSION}{inside}\r\n\r\n").as_bytes()) {
                let mut block = Vec::new();
                put(headers.as_ref().iter(), &mut block);
                prop_assert_eq!(parse(&block), Ok(headers));
            }
        }
    }
}
