//! The kinds of numbers in the settings of streams and consumers, as JetStream's JSON has them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A limit, of which 0 and any negative number mean that there is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Limit(pub i64);

/// A duration in nanoseconds, of which 0 means that there is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct Nanos(pub i64);

impl Limit {
    pub const NONE: Self = Self(-1);

    #[inline]
    pub fn get(self) -> Option<u64> {
        (self.0 > 0).then_some(self.0 as u64)
    }

    #[inline]
    pub fn allows(self, amount: u64) -> bool {
        self.get().is_none_or(|most| amount <= most)
    }
}

impl Nanos {
    #[inline]
    pub fn get(self) -> Option<Duration> {
        (self.0 > 0).then(|| Duration::from_nanos(self.0 as u64))
    }
}

impl From<Duration> for Nanos {
    fn from(duration: Duration) -> Self {
        Self(duration.as_nanos().try_into().unwrap_or(i64::MAX))
    }
}

pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
