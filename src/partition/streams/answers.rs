//! Holds back what a stream has to say until the log has committed all that it depends on.

use std::collections::VecDeque;

use crate::address::Address;
use crate::log::{LeadCheck, Log};
use crate::mesh::{AckMode, Hop, Post, Sequence, ToPartition};
use crate::message::{ConnectionId, SharedMessage};
use crate::partition::env::Env;
use crate::placement::ShardId;

/// What an answer costs beside the bytes of its message.
const OVERHEAD: usize = 128;
/// As a position, this says that the answer's record waits for the log to grow, and so has no position yet.
const AFTER_DEFERRED: u64 = u64::MAX;

pub enum Answer {
    Post(ShardId, Post),
    /// It goes to the inbox that is its address.
    Reply(SharedMessage),
    /// It is published, and so may be kept by a stream like any other message.
    Publish(SharedMessage),
}

#[derive(Default)]
pub struct Answers {
    waiting: VecDeque<(u64, LeadCheck, Answer)>,
    bytes: usize,
}

/// Gives the position that covers all that has been logged so far.
#[inline]
pub fn end_of(log: &Log) -> u64 {
    if log.owes() { AFTER_DEFERRED } else { log.end() }
}

impl Answer {
    fn size(&self) -> usize {
        OVERHEAD + if let Self::Reply(it) | Self::Publish(it) = self { it.as_bytes().len() } else { 0 }
    }

    /// Whether the log has come far enough for it. A letter's sender forgets the letter on the strength of the answer,
    /// so that waits for a sync.
    #[inline]
    fn is_safe(&self, log: &mut Log, position: u64) -> bool {
        let needs_sync = matches!(self, Self::Post(_, Post::Partition(ToPartition::DeadLettered(..))));
        if needs_sync { log.sync(position) } else { log.commit(position) }
    }

    pub fn send(self, env: &mut Env<'_>) {
        let (message, may_be_kept) = match self {
            Self::Post(to, post) => return env.cx.send(to, post),
            Self::Reply(message) => (message, false),
            Self::Publish(message) => (message, true),
        };
        let message = &message.view();
        let address: Address<'_> = message.address();
        debug_assert_eq!(message.publisher, ConnectionId::BROKER);
        env.cx.budget.spend_on_input(message.size());
        if let Some(stream) = may_be_kept.then(|| env.catalog.stream_of(address)).flatten() {
            let (owner, hop) = (stream.owner(&env.cx.placement), Hop::Stream(stream.id));
            env.cx.mesh.send_with_ack(owner, hop, AckMode::OnRefusal(0), message);
        }
        env.cx.mesh.send_to_owner(env.cx.placement.owner(address), AckMode::OnRefusal(0), Sequence::NONE, message);
    }
}

impl Answers {
    /// Sends an answer once the log has committed up to `position`, and after the answers that wait already.
    #[inline]
    pub fn push(&mut self, env: &mut Env<'_>, log: &mut Log, position: u64, answer: Answer) {
        let position = if position == AFTER_DEFERRED { end_of(log) } else { position };
        let check = log.check_lead(position);
        let is_safe = position != AFTER_DEFERRED && answer.is_safe(log, position);
        if is_safe && log.is_confirmed(check) && self.waiting.is_empty() {
            return answer.send(env);
        }
        self.bytes += answer.size();
        self.waiting.push_back((position, check, answer));
    }

    /// Sends what is committed, for as long as the turn's budget lasts. Says whether more could be sent at once.
    pub fn send_committed(&mut self, env: &mut Env<'_>, log: &mut Log) -> bool {
        while let Some(&(position, check, ref first)) = self.waiting.front() {
            if position == AFTER_DEFERRED && !log.owes() {
                self.waiting.iter_mut().filter(|it| it.0 == AFTER_DEFERRED).for_each(|it| it.0 = log.end());
            } else if position == AFTER_DEFERRED || !first.is_safe(log, position) || !log.is_confirmed(check) {
                return false;
            } else if env.cx.is_busy() {
                return true;
            } else if let Some((.., answer)) = self.waiting.pop_front() {
                self.bytes -= answer.size();
                answer.send(env);
            }
        }
        self.waiting.shrink_to(1024);
        false
    }

    /// Drops the posts for a peer whose channel has ended.
    pub fn forget(&mut self, peer: ShardId) {
        self.waiting.retain(|(.., answer)| !matches!(answer, Answer::Post(to, _) if *to == peer));
        self.bytes = self.waiting.iter().map(|(.., answer)| answer.size()).sum();
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}
