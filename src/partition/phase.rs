//! How much of its work a partition does at present.

use crate::context::{Context, Role};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    /// A cluster's new owner does not know all its consumers yet, so it gives out, expires and deletes nothing.
    Paused,
    #[default]
    Serving,
    /// The broker is stopping, so only what has begun is finished.
    Stopping,
    /// The owner is handing over. It finishes what has begun, and its consumers stay as they are.
    Moving,
    /// It has handed over, and logs nothing more.
    Moved,
}

impl Phase {
    pub fn at_start(cx: &Context) -> Self {
        if cx.role == Role::Owner { Self::Paused } else { Self::Serving }
    }
}
