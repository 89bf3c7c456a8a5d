//! What a partition knows of the scheduled messages that are due and have not arrived yet. None of it is stored.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::backlog_state::WarningLimit;
use crate::catalog::DurableId;
use crate::message::stored::MessageId;

#[derive(Default)]
pub struct Firing {
    /// The messages that are due and have not been sent, in the order of their times. Some may be gone.
    pub due: VecDeque<MessageId>,
    pub unanswered: usize,
    /// The messages that go to a stream or to named queues, until all those have them.
    pub spreading: HashMap<MessageId, Spread>,
    /// When the latest refused message is tried again, in parts of a millisecond.
    pub last_retry: u64,
    pub drop_warnings: WarningLimit,
    pub refusal_warnings: WarningLimit,
}

#[derive(Default)]
pub struct Spread {
    pub answers_due: usize,
    pub is_refused: bool,
    /// The named queues that have the message, and must not get it again when another has refused it.
    pub done: Vec<DurableId>,
}
