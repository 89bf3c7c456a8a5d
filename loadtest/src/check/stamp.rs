//! The start of every payload. The rest is zeros.
//!
//! ```text
//! lane u32 | sequence u32 | time u64          little-endian
//! ```

/// Says which message this is, and when it was due.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    /// The run of messages that this one must stay in order with. The feed's plan says which messages share a lane.
    pub lane: u32,
    /// Counts the lane's messages from 0, and wraps.
    pub sequence: u32,
    /// Nanoseconds on the run's clock, or [`Self::UNTIMED`].
    pub time: u64,
}

impl Stamp {
    pub const SIZE: usize = 16;
    pub const UNTIMED: u64 = 0;

    #[inline]
    pub fn to_bytes(self) -> [u8; Self::SIZE] {
        (u128::from(self.lane) | u128::from(self.sequence) << 32 | u128::from(self.time) << 64).to_le_bytes()
    }

    #[inline]
    pub fn from_bytes(bytes: [u8; Self::SIZE]) -> Self {
        let bits = u128::from_le_bytes(bytes);
        Self { lane: bits as u32, sequence: (bits >> 32) as u32, time: (bits >> 64) as u64 }
    }
}
