//! A message's place in its publisher's order.

use serde::{Deserialize, Serialize};

/// Of two messages from one publisher, the one with the lower value was sent first.
///
/// An odd value is that of a single *numbered* message, which may have overtaken another and so has to be held. An even
/// one is shared by a run of messages to one owner, which need not be held.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct Sequence(pub u64);

impl Sequence {
    /// It is for a message that has no place in the order across families.
    pub const NONE: Self = Self(0);
    /// It is for a publisher's first run, which no message can precede.
    pub const FIRST_RUN: Self = Self::NONE.next_run();

    #[inline(always)]
    pub const fn is_numbered(self) -> bool {
        self.0 & 1 == 1
    }

    #[inline(always)]
    pub const fn next_number(self) -> Self {
        Self((self.0 + 1) | 1)
    }

    #[inline(always)]
    pub const fn next_run(self) -> Self {
        Self((self.0 | 1) + 1)
    }
}
