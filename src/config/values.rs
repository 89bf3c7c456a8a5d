//! Reads and writes the values that are spelled for people: sizes, durations, levels and listening addresses. Their
//! ranges are left to the settings that use them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::message::{Level, LevelError, parse_duration};

/// Reads a number of bytes, or text such as `"16 MiB"`.
pub fn size<'de, D: Deserializer<'de>>(value: D) -> Result<usize, D::Error> {
    let size = bytesize::ByteSize::deserialize(value).ok().and_then(|size| size.as_u64().try_into().ok());
    size.ok_or_else(|| D::Error::custom(r#"not a size; write a number of bytes, or text such as "16 MiB""#))
}

/// Reads text such as `"30s"`.
pub fn duration<'de, D: Deserializer<'de>>(value: D) -> Result<Duration, D::Error> {
    let duration = String::deserialize(value).ok().and_then(|text| parse_duration(&text).ok());
    duration.ok_or_else(|| D::Error::custom(r#"not a duration; write text such as "30s", in ms, s, m, h or d"#))
}

pub fn some_size<'de, D: Deserializer<'de>>(value: D) -> Result<Option<usize>, D::Error> {
    size(value).map(Some)
}

pub fn some_duration<'de, D: Deserializer<'de>>(value: D) -> Result<Option<Duration>, D::Error> {
    duration(value).map(Some)
}

pub fn some_durations<'de, D: Deserializer<'de>>(value: D) -> Result<Option<Vec<Duration>>, D::Error> {
    #[derive(Deserialize)]
    struct Item(#[serde(deserialize_with = "duration")] Duration);
    Ok(Some(Vec::<Item>::deserialize(value)?.into_iter().map(|item| item.0).collect()))
}

pub fn put_durations<S: Serializer>(durations: &Option<Vec<Duration>>, out: S) -> Result<S::Ok, S::Error> {
    let text = |&duration: &Duration| humantime::format_duration(duration).to_string();
    durations.as_ref().map(|all| Vec::from_iter(all.iter().map(text))).serialize(out)
}

pub fn some_level<'de, D: Deserializer<'de>>(value: D) -> Result<Option<Level>, D::Error> {
    u8::deserialize(value).map_or(Err(LevelError), Level::new).map(Some).map_err(D::Error::custom)
}

pub fn put_duration<S: Serializer>(duration: &Option<Duration>, out: S) -> Result<S::Ok, S::Error> {
    duration.map(|duration| humantime::format_duration(duration).to_string()).serialize(out)
}

pub fn put_level<S: Serializer>(level: &Option<Level>, out: S) -> Result<S::Ok, S::Error> {
    level.map(Level::get).serialize(out)
}

/// Where to listen: `host:port`, or `off`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum Listen {
    Off,
    On(String),
}

impl Listen {
    pub fn loopback(port: u16) -> Self {
        Self::On(format!("127.0.0.1:{port}"))
    }
}

impl FromStr for Listen {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.rsplit_once(':') {
            _ if text.eq_ignore_ascii_case("off") => Ok(Self::Off),
            Some((host, port)) if !host.is_empty() && port.parse::<u16>().is_ok() => Ok(Self::On(text.into())),
            _ => Err(format!("{text:?} is not an address; write host:port, such as 0.0.0.0:7400, or off")),
        }
    }
}

impl TryFrom<String> for Listen {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for Listen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if let Self::On(address) = self { address } else { "off" })
    }
}
