//! Reads a duration that a client or an operator has written.

use std::time::Duration;

use humantime::DurationError;

/// Reads text such as `2h 30m`. Use it in place of [`humantime::parse_duration`], which panics if the terms add up to
/// exactly 2^64 seconds.
pub fn parse_duration(text: &str) -> Result<Duration, DurationError> {
    // A term ends with the last letter of its unit.
    let terms = text.as_bytes().chunk_by(|a, b| !a.is_ascii_alphabetic() || b.is_ascii_alphabetic());
    let mut terms = terms.filter_map(|term| humantime::parse_duration(str::from_utf8(term).ok()?).ok());
    terms.try_fold(Duration::ZERO, Duration::checked_add).ok_or(DurationError::NumberOverflow)?;
    humantime::parse_duration(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn terms_add_up_and_too_large_a_sum_is_an_error() {
        assert_eq!(parse_duration("1m 1.5s500ms"), Ok(Duration::from_secs(62)));
        for text in ["18446744073709551615s 1000ms", "0.5s18446744073709551615.5s", "1s 18446744073709551615s"] {
            assert_eq!(parse_duration(text), Err(DurationError::NumberOverflow), "{text}");
        }
    }
}
