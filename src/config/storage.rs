//! Reads and checks the `[storage]` table of the config file. The logs and stores act on it.

use std::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer};

use super::values::{duration, size};
use crate::message::parse_duration;

const MIB: usize = 1024 * 1024;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Storage {
    /// The time between syncs, in which a power cut may lose what was acknowledged. `None` syncs before every
    /// acknowledgement.
    #[serde(deserialize_with = "sync")]
    pub sync: Option<Duration>,
    /// The memory that each shard has for the bodies of kept messages.
    #[serde(deserialize_with = "size")]
    pub cache: usize,
    /// The size of the files of a new log.
    #[serde(deserialize_with = "size")]
    pub segment: usize,
    /// About how many bytes of messages go into one file of a stream.
    #[serde(deserialize_with = "size")]
    pub stream_file: usize,
    /// How long a publisher's own message ID is remembered.
    #[serde(deserialize_with = "duration")]
    pub id_window: Duration,
}

fn sync<'de, D: Deserializer<'de>>(value: D) -> Result<Option<Duration>, D::Error> {
    let text = String::deserialize(value).unwrap_or_default();
    let interval = (!text.eq_ignore_ascii_case("always")).then(|| parse_duration(&text));
    interval.transpose().map_err(|_| D::Error::custom(r#"not a sync setting; write "always", or a time such as "1s""#))
}

impl Storage {
    pub const MIN_SEGMENT: usize = 64 * 1024;
    pub const MAX_SEGMENT: usize = 1024 * MIB;

    /// Names the first setting that is out of its range.
    pub fn check(&self) -> Result<(), &'static str> {
        let is_segment =
            self.segment.is_power_of_two() && (Self::MIN_SEGMENT..=Self::MAX_SEGMENT).contains(&self.segment);
        if !is_segment {
            Err("storage.segment must be a power of two from 64 KiB to 1 GiB")
        } else if !(4 * 1024..=256 * MIB).contains(&self.stream_file) {
            Err("storage.stream_file must be from 4 KiB to 256 MiB")
        } else {
            Ok(())
        }
    }
}

impl Default for Storage {
    fn default() -> Self {
        Self {
            sync: None,
            cache: 16 * MIB,
            segment: 8 * MIB,
            stream_file: 64 * MIB,
            id_window: Duration::from_secs(600),
        }
    }
}
