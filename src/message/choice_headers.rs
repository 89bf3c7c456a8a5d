//! Converts a publisher's choices to and from headers such as `Corecast-Priority: 9`, for protocols that have no field
//! for them.

use std::time::Duration;

use crate::address::quote;
use crate::message::{Choices, Level, parse_duration};

const PREFIX: &str = "Corecast-";

/// A choice whose value cannot be read.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("header {name} has the value {value}; write {expected}")]
pub struct BadChoice {
    name: String,
    value: String,
    expected: &'static str,
}

/// Adds a header to `choices` if it names a choice, in any letter case. Returns whether it did.
#[inline]
pub fn read(name: &[u8], value: &[u8], choices: &mut Choices) -> Result<bool, BadChoice> {
    let Some((_, choice)) =
        name.split_at_checked(PREFIX.len()).filter(|it| it.0.eq_ignore_ascii_case(PREFIX.as_bytes()))
    else {
        return Ok(false);
    };
    let (is, text) =
        (|known: &str| choice.eq_ignore_ascii_case(known.as_bytes()), str::from_utf8(value).unwrap_or_default());
    let bad = |expected| BadChoice { name: quote(name), value: quote(value), expected };
    let switch = || {
        ["false", "true"]
            .iter()
            .position(|it| it.eq_ignore_ascii_case(text))
            .map(|on| on == 1)
            .ok_or_else(|| bad("true or false"))
    };
    let level = || text.parse::<Level>().map_err(|_| bad("a number from 0 to 9"));
    *choices = match () {
        () if is("Persistent") => choices.with_persistent(switch()?),
        () if is("Queue") => choices.with_queue(switch()?),
        () if is("Latest") => choices.with_latest(switch()?),
        () if is("QoS") => choices.with_qos(level()?),
        () if is("Priority") => choices.with_priority(level()?),
        () if is("TTL") => choices.with_ttl(parse_duration(text).map_err(|_| bad("a time such as 30s"))?),
        () => return Ok(false),
    };
    Ok(true)
}

/// Returns the headers for the choices that differ from the defaults. `ttl` is a buffer for the text of the TTL header.
pub fn headers(choices: Choices, ttl: &mut String) -> impl Iterator<Item = (&str, &[u8])> {
    const DIGITS: &[u8; 10] = b"0123456789";
    let switch = |on: bool| on.then_some(&b"true"[..]);
    let digit = |level: Level| &DIGITS[level.get().into()..][..1];
    *ttl = choices.ttl().map(show).unwrap_or_default();
    let all = [
        ("Corecast-Queue", switch(choices.is_queue())),
        ("Corecast-Persistent", switch(choices.is_persistent())),
        ("Corecast-Latest", switch(choices.is_latest())),
        ("Corecast-QoS", choices.chosen_qos().map(digit)),
        ("Corecast-Priority", Some(choices.priority()).filter(|&level| level != Level::DEFAULT).map(digit)),
        ("Corecast-TTL", Some(ttl.as_bytes()).filter(|text| !text.is_empty())),
    ];
    all.into_iter().filter_map(|(name, value)| Some((name, value?)))
}

fn show(ttl: Duration) -> String {
    if ttl.subsec_millis() == 0 { format!("{}s", ttl.as_secs()) } else { format!("{}ms", ttl.as_millis()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn choices_read_in_any_case_and_are_written_back() {
        let (mut choices, mut ttl) = (Choices::default(), String::new());
        for (name, value) in
            [("corecast-qos", "9"), ("Corecast-Ttl", "2m"), ("CORECAST-QUEUE", "True"), ("Corecast-Latest", "false")]
        {
            assert_eq!(read(name.as_bytes(), value.as_bytes(), &mut choices), Ok(true));
        }
        assert_eq!(read(b"Corecast-Id", b"7", &mut choices), Ok(false));
        let expected = [("Corecast-Queue", &b"true"[..]), ("Corecast-QoS", b"9"), ("Corecast-TTL", b"120s")];
        assert_eq!(headers(choices, &mut ttl).collect::<Vec<_>>(), expected);

        let error = read(b"Corecast-Priority", b"10", &mut choices).unwrap_err().to_string();
        assert_eq!(error, r#"header "Corecast-Priority" has the value "10"; write a number from 0 to 9"#);
    }
}
