//! Splits input into lines, however editors and other systems have saved them. What a line means is left to `publish`.

use std::io::{self, BufRead, Read};

const UTF8_MARK: &[u8] = b"\xef\xbb\xbf";

#[derive(Debug, thiserror::Error)]
pub enum LineError {
    #[error("it is longer than {0} bytes; split it, or raise the broker's max_payload")]
    TooLong(usize),
    #[error("the input is UTF-16 or UTF-32; save it as UTF-8, or convert it with iconv")]
    WideText,
    #[error("cannot read it ({0}); check what stdin is")]
    Io(io::Error),
}

/// A reader that returns lines without their LF or CRLF, and the first without a byte order mark.
pub struct Lines<R> {
    input: R,
    limit: usize,
    line: Vec<u8>,
    number: u64,
}

impl<R: BufRead> Lines<R> {
    pub fn new(input: R, limit: usize) -> Self {
        Self { input, limit, line: Vec::new(), number: 0 }
    }

    /// Returns the number of the latest line, from 1.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// Reads the next line, and returns as soon as it is whole, or known to be too long.
    pub fn next(&mut self) -> Result<Option<&[u8]>, LineError> {
        self.line.clear();
        self.number += 1;
        let most = self.limit as u64 + (UTF8_MARK.len() + b"\r\n".len()) as u64;
        self.input.by_ref().take(most).read_until(b'\n', &mut self.line).map_err(LineError::Io)?;

        let mut line = &self.line[..];
        if self.number == 1 {
            if matches!(line, [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0, 0, 0xfe, 0xff, ..]) {
                return Err(LineError::WideText);
            }
            line = line.strip_prefix(UTF8_MARK).unwrap_or(line);
        }
        if line.is_empty() {
            return Ok(None);
        }
        let line = line.strip_suffix(b"\r\n").or(line.strip_suffix(b"\n")).unwrap_or(line);
        if line.len() > self.limit { Err(LineError::TooLong(self.limit)) } else { Ok(Some(line)) }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn read_all(input: impl BufRead, limit: usize) -> Result<Vec<Vec<u8>>, LineError> {
        let mut lines = Lines::new(input, limit);
        std::iter::from_fn(|| lines.next().map(|line| line.map(<[u8]>::to_vec)).transpose()).collect()
    }

    #[test]
    fn an_endless_line_is_refused_without_reading_it_all() {
        assert!(matches!(read_all(io::BufReader::new(io::repeat(b'a')), 100), Err(LineError::TooLong(100))));
    }

    #[test]
    fn the_limit_counts_neither_the_mark_nor_the_line_end() {
        assert_eq!(read_all(&b"\xef\xbb\xbfabc\r\n\ndef"[..], 3).unwrap(), [&b"abc"[..], b"", b"def"]);
        assert!(matches!(read_all(&b"abcd\n"[..], 3), Err(LineError::TooLong(3))));
    }

    #[test]
    fn utf16_is_named() {
        for input in [b"\xff\xfea\0\n\0", b"\xfe\xff\0a\0\n"] {
            assert!(matches!(read_all(&input[..], 100), Err(LineError::WideText)));
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn lines_read_the_same_however_they_were_saved(
            lines in proptest::collection::vec("[a-c 電\t]{1,5}", 1..6),
            mark in "\u{feff}?",
            end in "\r?\n",
            ends_last_line: bool,
            buffer in 1..9usize,
        ) {
            let saved = mark + &lines.join(&end) + if ends_last_line { &end } else { "" };
            let read = read_all(io::BufReader::with_capacity(buffer, saved.as_bytes()), 15).unwrap();
            prop_assert_eq!(read, lines.iter().map(String::as_bytes).collect::<Vec<_>>());
        }
    }
}
