//! Reads the setting that chooses how much the broker logs. The `serve` command writes the log.

use std::str::FromStr;

use serde::Deserialize;
use tracing::level_filters::LevelFilter;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct LogLevel(pub LevelFilter);

impl Default for LogLevel {
    fn default() -> Self {
        Self(LevelFilter::INFO)
    }
}

impl FromStr for LogLevel {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // tracing would take an empty text for `error`, and so hide every warning.
        let level = Some(text.trim()).filter(|text| !text.is_empty()).and_then(|text| text.parse().ok());
        level.map(Self).ok_or_else(|| format!("log level {text:?} is not known; use error, warn, info, debug or trace"))
    }
}

impl TryFrom<String> for LogLevel {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}
