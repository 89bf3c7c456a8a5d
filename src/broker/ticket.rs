//! Who is told what became of a publish.

use smallvec::SmallVec;

use super::Broker;
use super::counters::Counter;
use super::errand::{Asker, Reply};
use super::mesh::Control;
use super::outbox::{Label, Notice};
use super::placement::ShardId;
use crate::message::{ConnectionId, Draft, Held, Parcel};
use crate::store::{BacklogKey, Claim, DurableId, Key, MessageId, Outcome};

/// What travels to its owner with a message.
#[derive(Clone, Debug)]
pub enum Ticket {
    /// The publisher hears only of a refusal, which has this number of its session's.
    Plain(u64),
    /// It hears either way, by this number. With a claim, a repeat is answered as the first was.
    Confirm(u64, Option<Claim>),
    /// It hears either way, through its subscription to the reply address of this request.
    Reply(Held),
    DeadLetter(Burial),
    /// It ends an operator's errand. It goes to this durable or AMQP queue alone, or with none to its address.
    Operator(Option<DurableId>),
    /// An AMQP publisher's, which waits out a full disk. It goes to these queues, or with none to its address.
    Patient(Report, SmallVec<[DurableId; 2]>),
    /// The same to its address. If nobody gets it and nothing keeps it, the channel with this number is given back
    /// this message, which is the one that it published.
    Mandatory(Report, u16, Held),
}

/// How an AMQP publisher hears of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Report {
    Never,
    /// As for [`Ticket::Confirm`].
    Confirm(u64),
    /// With the rest of its transaction.
    Commit,
}

/// A dead letter's place at its source, which keeps it until it is safe at its target.
#[derive(Clone, Copy, Debug)]
pub struct Burial {
    pub backlog: BacklogKey,
    pub id: MessageId,
    pub len: u32,
    /// Stops a crash between the two from making a second dead letter.
    pub key: Option<Key>,
    /// The AMQP queue that it goes to, rather than to its address.
    pub queue: Option<DurableId>,
    /// From a feed: that one's shard, and whether it follows a message that has no answer yet.
    pub feed: Option<(ShardId, bool)>,
    /// Another queue does not get the letter, because it would go round for ever.
    pub has_cycle: bool,
}

/// What became of a publish, where [`Notice::Stored`] does not say enough.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    pub kind: AnswerKind,
    /// The message's addresses.
    pub message: Held,
    pub outcome: Outcome,
}

/// By the kind of [`Ticket`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AnswerKind {
    Plain(u64),
    Confirm(u64),
    Reply,
    /// The message is whole, and goes back to the AMQP channel with this number.
    Return(u16),
}

/// Confirms in a row for one connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Confirms {
    pub first: u64,
    pub count: u32,
    /// How many backlogs took each message.
    pub backlogs: u32,
    /// Whether each reached no subscriber, and nothing keeps it.
    pub is_unroutable: bool,
}

impl Ticket {
    #[inline]
    pub fn claim(&self) -> Option<Claim> {
        if let Self::Confirm(_, claim) = self { *claim } else { None }
    }

    #[inline]
    pub fn queues(&self) -> &[DurableId] {
        match self {
            Self::Patient(_, queues) => queues,
            Self::DeadLetter(Burial { queue: only, .. }) | Self::Operator(only) => only.as_slice(),
            _ => &[],
        }
    }

    #[inline]
    pub fn is_patient(&self) -> bool {
        matches!(self, Self::Patient(..) | Self::Mandatory(..))
    }
}

/// A copy of a message without its headers and payload.
pub fn addresses_of(parcel: &Parcel<'_>) -> Held {
    let draft = Draft { reply: parcel.message.reply(), ..Draft::new(parcel.message.address(), &[]) };
    Parcel::new(parcel.publisher, draft.encode(&mut Vec::new())).hold()
}

impl Broker {
    /// Tells whoever should hear of it. `message` is needed only for a refusal.
    ///
    /// Call [`Broker::send_confirms`] before anything that must come after it.
    #[inline]
    pub(super) fn answer(
        &mut self,
        origin: ShardId,
        publisher: ConnectionId,
        ticket: Ticket,
        (outcome, is_unroutable): (Outcome, bool),
        message: Option<Held>,
    ) {
        if let (Err(refusal), false) = (outcome, matches!(ticket, Ticket::DeadLetter(_))) {
            self.count(Counter::of_refusal(refusal), 1);
        }
        if let Ticket::Mandatory(_, channel, published) = &ticket
            && is_unroutable
        {
            self.return_to_publisher(origin, *channel, published.clone());
        }
        let (kind, message) = match (ticket, outcome) {
            (Ticket::Operator(_), _) => {
                let outcome = outcome.map(|backlogs| Reply::Count(backlogs.into())).map_err(Into::into);
                return self.send_reply(Some(Asker { home: origin, id: publisher }), outcome);
            }
            (Ticket::Plain(_), Ok(_))
            | (Ticket::Patient(Report::Never, _) | Ticket::Mandatory(Report::Never, ..), _) => return,
            (
                Ticket::Confirm(number, _)
                | Ticket::Patient(Report::Confirm(number), _)
                | Ticket::Mandatory(Report::Confirm(number), ..),
                Ok(backlogs),
            ) => {
                return self.confirm(origin, publisher, Confirms { first: number, count: 1, backlogs, is_unroutable });
            }
            (Ticket::Patient(Report::Commit, _) | Ticket::Mandatory(Report::Commit, ..), _) => {
                return self.tell(origin, Control::Committed(publisher, outcome.is_ok()));
            }
            (Ticket::DeadLetter(burial), _) => {
                return self.tell(origin, Control::Buried(burial.into(), outcome.err()));
            }
            (Ticket::Reply(request), _) => (AnswerKind::Reply, Some(request)),
            (Ticket::Plain(number), _) => (AnswerKind::Plain(number), message),
            (
                Ticket::Confirm(number, _)
                | Ticket::Patient(Report::Confirm(number), _)
                | Ticket::Mandatory(Report::Confirm(number), ..),
                _,
            ) => (AnswerKind::Confirm(number), message),
        };
        let message = message.expect("a refusal has its message's addresses");
        self.send_confirms();
        self.tell(origin, Control::Answer(Box::new(Answer { kind, message, outcome })));
    }

    /// The return reaches the publisher ahead of the message's confirm.
    #[cold]
    fn return_to_publisher(&mut self, origin: ShardId, channel: u16, message: Held) {
        self.count(Counter::Unroutable, 1);
        let answer = Answer { kind: AnswerKind::Return(channel), message, outcome: Ok(0) };
        self.tell(origin, Control::Answer(Box::new(answer)));
    }

    #[inline]
    fn confirm(&mut self, origin: ShardId, publisher: ConnectionId, next: Confirms) {
        match &mut self.confirms {
            Some((_, to, run))
                if *to == publisher
                    && (run.backlogs, run.is_unroutable) == (next.backlogs, next.is_unroutable)
                    && run.first.checked_add(run.count.into()) == Some(next.first) =>
            {
                run.count += 1;
            }
            _ => {
                self.send_confirms();
                self.confirms = Some((origin, publisher, next));
            }
        }
    }

    pub(super) fn send_confirms(&mut self) {
        if let Some((origin, publisher, run)) = self.confirms.take() {
            self.tell(origin, Control::Stored(publisher, run));
        }
    }

    pub(super) fn on_stored(&mut self, publisher: ConnectionId, run: Confirms) {
        if let Some(slot) = self.connections.find(publisher) {
            self.connections.outbox(slot).notify(&self.no_label, Notice::Stored(run));
        }
    }

    pub(super) fn on_answer(&mut self, answer: Box<Answer>) {
        let to = match answer.kind {
            AnswerKind::Reply => self.inbox_of(&answer.message.parcel()),
            _ => self.connections.find(answer.message.parcel().publisher).map(|slot| (slot, self.no_label.clone())),
        };
        if let Some((slot, label)) = to {
            self.connections.outbox(slot).notify(&label, Notice::Answer(answer));
        }
    }

    /// Tells a requester that nobody listened.
    pub(super) fn on_no_responders(&mut self, request: Held) {
        if let Some((slot, label)) = self.inbox_of(&request.parcel()) {
            self.connections.outbox(slot).notify(&label, Notice::NoResponders(request));
        }
    }

    /// A requester's own subscription to its reply address.
    fn inbox_of(&mut self, request: &Parcel<'_>) -> Option<(super::Slot, Label)> {
        let slot = self.connections.find(request.publisher)?;
        let matched = self.audiences.of(request.message.reply()?.into());
        let listeners = matched.iter().flat_map(|audience| &audience.listeners);
        let mut subscriptions = listeners.map(|key| &self.subscriptions[key.index()]);
        subscriptions
            .find(|it| it.connection == Some(slot) && !it.interest.is_tail())
            .map(|inbox| (slot, inbox.label.clone()))
    }
}
