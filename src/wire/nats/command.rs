//! Parses the commands that a NATS client sends. What is accepted, and what is not, follows nats-server.

use super::{CRLF, MAX_CONTROL_LINE, PARSER_ERROR};
use crate::address::quote;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command<'a> {
    /// A CONNECT, with its JSON text.
    Connect(&'a [u8]),
    Publish(Publish<'a>),
    Subscribe {
        subject: &'a [u8],
        group: Option<&'a [u8]>,
        sid: &'a [u8],
    },
    /// An UNSUB, which takes effect once `max` messages have been delivered since the subscription began. With 0 it
    /// does so at once.
    Unsubscribe {
        sid: &'a [u8],
        max: u64,
    },
    Ping,
    /// A PONG, +OK or INFO, which only shows that the client is alive.
    Remark,
}

/// A PUB or an HPUB. Only its lengths have been checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Publish<'a> {
    pub subject: &'a [u8],
    pub reply: Option<&'a [u8]>,
    pub headers: Option<&'a [u8]>,
    pub payload: &'a [u8],
}

#[derive(Debug, PartialEq, Eq)]
pub enum Parsed<'a> {
    /// A command, and the bytes that it takes.
    Whole(Command<'a>, usize),
    /// The command takes at least this many bytes.
    Need(usize),
}

/// Why some bytes are not a command. Nothing after them can be trusted.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    #[error("{0} is not a NATS command; check the port, and the byte count of the message before it")]
    UnknownVerb(String),
    #[error("a payload is not followed by CRLF where its count says that it ends; count bytes, not characters")]
    WrongCount,
    #[error("a command's line is over the limit of {MAX_CONTROL_LINE} bytes; shorten it")]
    LineTooLong,
    #[error("a message of {len} bytes is over the limit of {max}; split it, or raise limits.max_payload")]
    TooLarge { len: u64, max: usize },
    #[error("the arguments {0} do not fit their command; check their number, and that sizes are digits")]
    Arguments(String),
    #[error("the client gave up with the error {0}")]
    ClientError(String),
}

impl Violation {
    /// The text of the -ERR, which clients match on.
    pub fn nats_text(&self) -> &'static str {
        match self {
            Self::UnknownVerb(_) | Self::WrongCount => "Unknown Protocol Operation",
            Self::LineTooLong => "maximum control line exceeded",
            Self::TooLarge { .. } => "Maximum Payload Violation",
            Self::Arguments(_) | Self::ClientError(_) => PARSER_ERROR,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verb {
    Pub,
    Hpub,
    Sub,
    Unsub,
    Ping,
    Connect,
    Remark,
    Error,
}

/// The verbs, with the most frequent first. A space stands for a space or a tab.
const VERBS: [(&[u8], Verb); 10] = [
    (b"pub ", Verb::Pub),
    (b"hpub ", Verb::Hpub),
    (b"sub ", Verb::Sub),
    (b"unsub ", Verb::Unsub),
    (b"ping", Verb::Ping),
    (b"pong", Verb::Remark),
    (b"connect", Verb::Connect),
    (b"+ok", Verb::Remark),
    (b"info", Verb::Remark),
    (b"-err ", Verb::Error),
];

impl<'a> Command<'a> {
    /// Reads the command at the start of `bytes`. A fault is reported as soon as the bytes show it.
    #[inline]
    pub fn parse(bytes: &'a [u8], max_payload: usize) -> Result<Parsed<'a>, Violation> {
        if let Some((publish, size)) = Publish::request(bytes, max_payload) {
            return Ok(Parsed::Whole(Self::Publish(publish), size));
        }
        let Some((verb, start)) = read_verb(bytes)? else { return Ok(Parsed::Need(bytes.len() + 1)) };
        let window = &bytes[start..bytes.len().min(start + MAX_CONTROL_LINE + CRLF.len())];
        let Some(len) = memchr::memchr(b'\n', window) else {
            let has_room = window.len() < MAX_CONTROL_LINE + CRLF.len();
            return if has_room { Ok(Parsed::Need(bytes.len() + 1)) } else { Err(Violation::LineTooLong) };
        };
        let (line, size) = (&window[..len], start + len + 1);
        let misfit = || Violation::Arguments(quote(line.trim_ascii()));
        let command = match verb {
            Verb::Pub | Verb::Hpub => return read_publish(verb, line, bytes, size, max_payload),
            Verb::Sub => match arguments(line) {
                ([subject, sid, ..], 2) => Self::Subscribe { subject, group: None, sid },
                ([subject, group, sid, _], 3) => Self::Subscribe { subject, group: Some(group), sid },
                _ => return Err(misfit()),
            },
            Verb::Unsub => match arguments(line) {
                ([sid, max, ..], 1 | 2) => Self::Unsubscribe { sid, max: number(max).unwrap_or(0) },
                _ => return Err(misfit()),
            },
            Verb::Ping => Self::Ping,
            Verb::Connect => Self::Connect(line),
            Verb::Remark => Self::Remark,
            Verb::Error => return Err(Violation::ClientError(quote(line.trim_ascii()))),
        };
        Ok(Parsed::Whole(command, size))
    }
}

impl<'a> Publish<'a> {
    /// Quickly reads a whole `PUB subject length` and its payload, and returns their size. For anything else, use
    /// [`Command::parse`].
    #[inline(always)]
    pub fn bare(bytes: &'a [u8], max_payload: usize) -> Option<(Self, usize)> {
        let (subject, rest) = word(bytes.strip_prefix(b"PUB ")?)?;
        Self::with_payload(subject, None, (bytes, rest), max_payload)
    }

    /// Like [`Publish::bare`], for a `PUB subject reply length`.
    #[inline]
    fn request(bytes: &'a [u8], max_payload: usize) -> Option<(Self, usize)> {
        let (subject, rest) = word(bytes.strip_prefix(b"PUB ")?)?;
        let (reply, rest) = word(rest)?;
        Self::with_payload(subject, Some(reply), (bytes, rest), max_payload)
    }

    /// Reads the length that starts `rest`, and the payload after it. `bytes` starts with the command.
    #[inline(always)]
    fn with_payload(
        subject: &'a [u8],
        reply: Option<&'a [u8]>,
        (bytes, mut rest): (&[u8], &'a [u8]),
        max_payload: usize,
    ) -> Option<(Self, usize)> {
        let mut len = 0;
        let has_digits = rest.first()?.is_ascii_digit();
        let digits = rest.iter().take(9).take_while(|byte| byte.is_ascii_digit());
        for digit in digits {
            (len, rest) = (10 * len + usize::from(digit - b'0'), &rest[1..]);
        }
        let (payload, rest) = rest.strip_prefix(CRLF)?.split_at_checked(len)?;
        let size = bytes.len() - rest.strip_prefix(CRLF)?.len();
        (has_digits && len <= max_payload).then_some((Self { subject, reply, headers: None, payload }, size))
    }
}

/// Splits off a short word and the one space after it.
#[inline(always)]
fn word(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (word, rest) = bytes.split_at(word_len(bytes).filter(|&len| len > 0)?);
    Some((word, rest.strip_prefix(b" ")?))
}

/// The place of the first blank or control character, if it is near the start. It looks at eight bytes at a time.
#[inline(always)]
fn word_len(bytes: &[u8]) -> Option<usize> {
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    bytes.as_chunks().0.iter().take(32).enumerate().find_map(|(index, &eight)| {
        let eight = u64::from_le_bytes(eight);
        // Only a byte below 0x21 borrows, and the lowest to do so is the first to get its top bit.
        let marks = eight.wrapping_sub(0x21 * ONES) & !eight & (0x80 * ONES);
        (marks != 0).then(|| 8 * index + marks.trailing_zeros() as usize / 8)
    })
}

/// Reads the verb and returns it with its length, or `None` if `bytes` end within it.
#[inline]
fn read_verb(bytes: &[u8]) -> Result<Option<(Verb, usize)>, Violation> {
    if bytes.starts_with(b"PUB ") {
        return Ok(Some((Verb::Pub, 4)));
    }
    let same = |(&wanted, &byte): (&u8, &u8)| wanted == if byte == b'\t' { b' ' } else { byte.to_ascii_lowercase() };
    match VERBS.into_iter().find(|(name, _)| name.iter().zip(bytes).all(same)) {
        Some((name, verb)) => Ok((name.len() <= bytes.len()).then_some((verb, name.len()))),
        None => {
            // Only the first letters are quoted, because another protocol's greeting may go on to a password.
            let letters = bytes.iter().take(16).take_while(|byte| byte.is_ascii_alphabetic()).count();
            Err(Violation::UnknownVerb(quote(&bytes[..letters.max(1)])))
        }
    }
}

/// Reads the arguments and the payload of a PUB or an HPUB. `start` is where its line ends in `bytes`.
#[inline]
fn read_publish<'a>(
    verb: Verb,
    line: &'a [u8],
    bytes: &'a [u8],
    start: usize,
    max: usize,
) -> Result<Parsed<'a>, Violation> {
    let misfit = || Violation::Arguments(quote(line.trim_ascii()));
    let (subject, reply, headers_len, len) = match (verb, arguments(line)) {
        (Verb::Pub, ([subject, len, ..], 2)) => (subject, None, Some(0), number(len)),
        (Verb::Pub, ([subject, reply, len, _], 3)) => (subject, Some(reply), Some(0), number(len)),
        (Verb::Hpub, ([subject, headers, len, _], 3)) => (subject, None, number(headers), number(len)),
        (Verb::Hpub, ([subject, reply, headers, len], 4)) => (subject, Some(reply), number(headers), number(len)),
        _ => return Err(misfit()),
    };
    let (headers_len, len) = headers_len.zip(len).filter(|(headers_len, len)| headers_len <= len).ok_or_else(misfit)?;
    if len > max as u64 {
        return Err(Violation::TooLarge { len, max });
    }
    let end = start + len as usize;
    match bytes.get(end..) {
        Some([b'\r', b'\n', ..]) => {}
        None | Some([] | [b'\r']) => return Ok(Parsed::Need(end.max(bytes.len()) + 1)),
        Some(_) => return Err(Violation::WrongCount),
    }
    let (headers, payload) = bytes[start..end].split_at(headers_len as usize);
    let publish = Publish { subject, reply, headers: (verb == Verb::Hpub).then_some(headers), payload };
    Ok(Parsed::Whole(Command::Publish(publish), end + CRLF.len()))
}

/// The first four arguments, and how many there are.
#[inline]
fn arguments(line: &[u8]) -> ([&[u8]; 4], usize) {
    let (mut found, mut count) = ([&line[..0]; 4], 0);
    for argument in line.split(|byte| matches!(byte, b' ' | b'\t' | b'\r')).filter(|argument| !argument.is_empty()) {
        if let Some(place) = found.get_mut(count) {
            *place = argument;
        }
        count += 1;
    }
    (found, count)
}

#[inline]
fn number(digits: &[u8]) -> Option<u64> {
    let add = |sum: u64, digit: &u8| {
        digit.is_ascii_digit().then(|| sum.saturating_mul(10).saturating_add((digit - b'0').into()))
    };
    digits.iter().try_fold(0, add)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn whole(text: &str) -> Command<'_> {
        match Command::parse(text.as_bytes(), 100) {
            Ok(Parsed::Whole(command, size)) if size == text.len() => command,
            other => panic!("{text:?} gave {other:?}"),
        }
    }

    fn refusal(text: &str) -> &'static str {
        Command::parse(text.as_bytes(), 100).unwrap_err().nats_text()
    }

    #[test]
    fn verbs_take_any_case_and_any_run_of_blanks() {
        let subscribe = Command::Subscribe { subject: b"a.*", group: Some(b"q"), sid: b"7" };
        assert_eq!(whole("sUb\t a.*  q\t\t7 \r\n"), subscribe);
        assert_eq!(whole("unsub 7\n"), Command::Unsubscribe { sid: b"7", max: 0 });
        assert_eq!(whole("UNSUB 7 12\r\n"), Command::Unsubscribe { sid: b"7", max: 12 });
        assert_eq!(whole("Connect{}\n"), Command::Connect(b"{}"));
        assert_eq!(["ping\r\n", "PONG\r\n", "+OK\r\n"].map(whole), [Command::Ping, Command::Remark, Command::Remark]);
    }

    #[test]
    fn a_fault_is_named_before_the_rest_of_its_command_has_come() {
        for text in ["X", "PUX", "\r\n", " PING", "PUB\r", "PUB a 1\r\nxy", "PUB a 1\r\nx\n", "PUB a 1\r\nx\rx"] {
            assert_eq!(refusal(text), "Unknown Protocol Operation", "{text:?}");
        }
        for text in ["PUB a 101\r\n", "HPUB a 12 101\r\n", "PUB a 99999999999999999999999\r\n"] {
            assert_eq!(refusal(text), "Maximum Payload Violation", "{text:?}");
        }
        for text in ["PUB a\r\n", "PUB a b c 1\r\n", "PUB a -1\r\n", "HPUB a 3 2\r\n", "SUB a\r\n", "UNSUB 1 2 3\r\n"] {
            assert_eq!(refusal(text), "Parser Error", "{text:?}");
        }
    }

    #[test]
    fn a_line_may_reach_the_limit_and_not_pass_it() {
        let line = |len: usize| format!("SUB a {}\r\n", "1".repeat(len - 2));
        assert!(matches!(whole(&line(MAX_CONTROL_LINE)), Command::Subscribe { .. }));
        assert_eq!(refusal(&line(MAX_CONTROL_LINE + 1)), "maximum control line exceeded");
        assert_eq!(refusal(line(2 * MAX_CONTROL_LINE).trim_end()), "maximum control line exceeded");
    }

    #[test]
    fn the_quick_reading_leaves_a_missing_or_long_length_to_the_full_one() {
        assert!(Publish::bare(b"PUB abc 000000001\r\nx\r\nPING\r\n", 9).is_some());
        assert!(Publish::bare(b"PUB abc 0000000001\r\nx\r\nPING\r\n", 9).is_none());
        assert!(Publish::bare(b"PUB abc \r\n\r\nPING\r\n", 9).is_none());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_quick_reading_of_a_publish_agrees_with_the_full_one(
            line in "PUB [a.電!]{0,20}[ \t\r\x01]?( [ab])? {1,2}0?[0-4]?x?\r?\n", payload in "[a\r]{0,4}",
        ) {
            let bytes = format!("{line}{payload}\r\nPING\r\n").into_bytes();
            if let Some((publish, size)) = Publish::bare(&bytes, 3) {
                prop_assert_eq!(Command::parse(&bytes, 3), Ok(Parsed::Whole(Command::Publish(publish), size)));
            }
            let usual = format!("PUB quotes.{} {}\r\n{payload}\r\nPING\r\n", line.len(), payload.len()).into_bytes();
            let (publish, size) = Publish::bare(&usual, 4).unwrap();
            prop_assert_eq!(Command::parse(&usual, 4), Ok(Parsed::Whole(Command::Publish(publish), size)));
        }

        #[test]
        fn a_publish_reads_back_and_every_start_of_it_asks_for_more(
            subject in "[a-z.]{1,9}",
            reply in proptest::option::of("[a-z]{1,9}"),
            headers in proptest::option::of("[a\r\n]{0,9}"),
            payload in "[PUB 1\r\n]{0,20}",
            blank in "[ \t]{1,3}",
        ) {
            let block = headers.as_deref().unwrap_or_default();
            let (headers_len, len) = (block.len().to_string(), (block.len() + payload.len()).to_string());
            let verb = if headers.is_some() { "HPUB" } else { "pub" };
            let line = [Some(verb), Some(&subject), reply.as_deref(), headers.as_ref().map(|_| &*headers_len), Some(&len)];
            let text = format!("{}\r\n{block}{payload}\r\n", line.into_iter().flatten().collect::<Vec<_>>().join(&blank));

            let (reply, headers) = (reply.as_deref().map(str::as_bytes), headers.as_deref().map(str::as_bytes));
            let publish = Publish { subject: subject.as_bytes(), reply, headers, payload: payload.as_bytes() };
            prop_assert_eq!(whole(&text), Command::Publish(publish));
            for cut in 0..text.len() {
                let Ok(Parsed::Need(need)) = Command::parse(&text.as_bytes()[..cut], 100) else { panic!("at {cut}") };
                prop_assert!(cut < need && need <= text.len());
            }
        }

        #[test]
        fn any_bytes_give_progress_or_a_fault(text in "(H?PUB|SUB|UNSUB|PING|[ \t]|a|[0-3]|\r|\n|\r\n){0,12}") {
            match Command::parse(text.as_bytes(), 100) {
                Ok(Parsed::Whole(_, size)) => prop_assert!((1..=text.len()).contains(&size)),
                Ok(Parsed::Need(need)) => prop_assert!(need > text.len()),
                Err(violation) => prop_assert_eq!(violation.to_string().lines().count(), 1),
            }
        }
    }
}
