//! Holds back what a stream has to say until the log has committed all that it depends on.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use crate::address::Address;
use crate::catalog::stream::StreamId;
use crate::context::Context;
use crate::log::{LeadCheck, Log};
use crate::mesh::stream::{Deliveries, Recipient};
use crate::mesh::{AckMode, Hop, Post, Sequence, ToPartition, ToShard};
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
    /// It sends nothing, but all that its consumer has for receivers from then on waits behind it.
    Round(Box<WaitingRound>),
    /// They go to the partition that has their inbox, whichever broker owns that by then.
    Deliveries(ShardId, Arc<Deliveries>),
}

/// Names a consumer by its stream and its number.
pub type ConsumerId = (StreamId, u64);

/// The messages in one round of a consumer's deliveries that wait for its record.
pub struct WaitingRound {
    pub consumer: ConsumerId,
    pub sequences: Vec<u64>,
}

#[derive(Default)]
pub struct Answers {
    waiting: VecDeque<(u64, LeadCheck, Answer)>,
    bytes: usize,
    /// How many rounds and deliveries wait, for each consumer that has any.
    counts: BTreeMap<ConsumerId, usize>,
    /// The rounds that have been committed since [`Answers::take_committed_round`] last had none.
    committed_rounds: Vec<WaitingRound>,
}

fn consumer_of(recipient: Recipient) -> ConsumerId {
    (recipient.stream, recipient.consumer)
}

/// Gives the position that covers all that has been logged so far.
#[inline]
pub fn end_of(log: &Log) -> u64 {
    if log.owes() { AFTER_DEFERRED } else { log.end() }
}

impl Answer {
    fn size(&self) -> usize {
        match self {
            Self::Reply(it) | Self::Publish(it) => OVERHEAD + it.as_bytes().len(),
            Self::Deliveries(_, it) => OVERHEAD + it.bytes.len(),
            Self::Post(..) | Self::Round(_) => OVERHEAD,
        }
    }

    /// Gives the consumer whose deliveries must not pass it.
    #[inline]
    fn consumer(&self) -> Option<ConsumerId> {
        match self {
            Self::Round(it) => Some(it.consumer),
            Self::Deliveries(_, it) => Some(consumer_of(it.receipt.recipient)),
            Self::Post(..) | Self::Reply(_) | Self::Publish(_) => None,
        }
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
            Self::Deliveries(to, deliveries) => return env.cx.send(to, ToShard::Deliver(deliveries)),
            Self::Round(_) => return,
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

    /// Holds back all that a consumer sends from now on. Call [`Answers::end_round`] once the round is logged.
    pub fn begin_round(&mut self, consumer: ConsumerId) {
        let round = WaitingRound { consumer, sequences: Vec::new() };
        self.hold(consumer, AFTER_DEFERRED, Answer::Round(Box::new(round)));
    }

    /// Has the round that began last wait for all that has been logged. `sequences` are its messages that wait.
    pub fn end_round(&mut self, log: &mut Log, sequences: Vec<u64>) {
        let last = self.waiting.iter_mut().rfind(|it| matches!(it.2, Answer::Round(_)));
        let Some((position, check, Answer::Round(round))) = last else { unreachable!("a round has begun") };
        *position = end_of(log);
        (*check, round.sequences) = (log.check_lead(*position), sequences);
        if *position != AFTER_DEFERRED {
            log.commit(*position);
        }
    }

    /// Whether what is sent to this recipient now would have to wait.
    #[inline]
    pub fn holds_back(&self, recipient: Recipient) -> bool {
        !self.counts.is_empty() && self.counts.contains_key(&consumer_of(recipient))
    }

    /// Sends a receiver's messages and statuses at once, unless earlier ones of its consumer wait.
    #[inline]
    pub fn deliver(&mut self, cx: &mut Context, to: ShardId, deliveries: Arc<Deliveries>) {
        let recipient = deliveries.receipt.recipient;
        if self.holds_back(recipient) {
            // They need no position of their own, since their round is ahead of them.
            self.hold(consumer_of(recipient), 0, Answer::Deliveries(to, deliveries));
        } else {
            cx.send(to, ToShard::Deliver(deliveries));
        }
    }

    fn hold(&mut self, consumer: ConsumerId, position: u64, answer: Answer) {
        *self.counts.entry(consumer).or_default() += 1;
        self.bytes += answer.size();
        self.waiting.push_back((position, LeadCheck::default(), answer));
    }

    #[inline]
    fn release(&mut self, env: &mut Env<'_>, answer: Answer) {
        self.bytes -= answer.size();
        if let Some(consumer) = answer.consumer() {
            env.cx.budget.spend_on_stored(1);
            match self.counts.get_mut(&consumer) {
                Some(count) if *count > 1 => *count -= 1,
                _ => _ = self.counts.remove(&consumer),
            }
        }
        match answer {
            Answer::Round(round) => {
                env.cx.budget.spend_on_stored(round.sequences.len());
                self.committed_rounds.push(*round);
            }
            answer => answer.send(env),
        }
    }

    /// Gives a round whose messages [`Answers::send_committed`] has let go.
    #[inline]
    pub fn take_committed_round(&mut self) -> Option<WaitingRound> {
        self.committed_rounds.pop()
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
                self.release(env, answer);
            }
        }
        self.waiting.shrink_to(1024);
        false
    }

    /// Drops the posts for a peer whose channel has ended. Deliveries stay, since the peer may only have handed over.
    pub fn forget(&mut self, peer: ShardId) {
        self.waiting.retain(|(.., answer)| !matches!(answer, Answer::Post(to, _) if *to == peer));
        self.bytes = self.waiting.iter().map(|(.., answer)| answer.size()).sum();
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}
