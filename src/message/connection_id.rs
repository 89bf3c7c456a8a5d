//! The ID of a connection, which every message carries to name its publisher.

use std::fmt;

/// Identifies a connection. No other connection to a broker with the same data directory has had the same ID.
///
/// It is shown as `boot-serial`: the broker's start, counted from 1, and a number unique within that run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "server", derive(serde::Deserialize, serde::Serialize))]
pub struct ConnectionId(pub u64);

impl ConnectionId {
    /// How many of the low bits hold the serial number.
    pub const SERIAL_BITS: u32 = 40;
    /// It stands for the broker itself, as the publisher of a stream's deliveries and of answers to requests.
    #[cfg(feature = "server")]
    pub(crate) const BROKER: Self = Self(0);
}

impl fmt::Display for ConnectionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.0 >> Self::SERIAL_BITS, self.0 & ((1 << Self::SERIAL_BITS) - 1))
    }
}

impl std::str::FromStr for ConnectionId {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (boot, serial) = text.split_once('-').ok_or(())?;
        let (boot, serial): (u64, u64) = boot.parse().ok().zip(serial.parse().ok()).ok_or(())?;
        let fits = boot >> (64 - Self::SERIAL_BITS) == 0 && serial >> Self::SERIAL_BITS == 0;
        fits.then_some(Self(boot << Self::SERIAL_BITS | serial)).ok_or(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_id_shows_its_boot_and_serial() {
        assert_eq!(ConnectionId(3 << 40 | 17).to_string(), "3-17");
    }
}
