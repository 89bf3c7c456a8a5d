//! What a protocol must provide so that messages and notices can be sent to its connections.

use std::rc::Rc;

use super::output::Output;
use crate::address::Subject;
use crate::catalog::Forbidden;
use crate::mesh::{Confirms, PublishAck};
use crate::message::{Delivery, Message, MessageRef, SharedMessage};

/// A protocol's name for one of its connection's subscriptions. The broker only hands it back.
pub type Label = Rc<[u8]>;

/// Something that a connection is told, other than a message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    /// Every owner knows of the subscription.
    Subscribed,
    /// The last values that the subscription asked for have all come.
    CaughtUp,
    /// Nothing more will come for the subscription.
    Unsubscribed,
    /// This many more of its messages have been shed or have expired, as their publishers or policies allowed.
    Missed(u64),
    /// This many more of its messages have been dropped, though nobody allowed that.
    Discarded(u64),
    /// Nobody was subscribed to this request, of which only the addresses are kept.
    NoResponders(SharedMessage),
    /// Its durable or queue has been deleted. [`Notice::Unsubscribed`] follows.
    Deleted,
    /// Its user may not have it. [`Notice::Unsubscribed`] follows.
    Forbidden(Box<Forbidden>),
    /// The message that it has fetched leaves this many waiting.
    Left(u64),
    /// Says whether the connection's publishes wait for room on the disk. It has no label.
    Blocked(bool),
    /// This and the next are about publishes. They have no label, except for an answer to a reply address.
    Confirmed(Confirms),
    Acked(Box<PublishAck>),
}

pub trait Encoder {
    fn message(&mut self, label: &[u8], message: &MessageRef<'_>, delivery: &Delivery, out: &mut Output);

    fn notice(&mut self, label: &[u8], notice: &Notice, out: &mut Vec<u8>);

    /// Notes that a named queue's consumer has kept a message for too long. Says whether its session must be woken.
    fn note_timeout(&mut self, _label: &[u8]) -> bool {
        false
    }

    /// Whether every client of the protocol notices [`Notice::Discarded`]. If not, the connection is closed instead.
    fn reports_discards(&self) -> bool {
        false
    }

    /// Gives the subject that a message invites its receiver to answer on, if it comes from a named queue.
    fn reply_in_queued<'m>(&self, _message: Message<'m>) -> Option<Subject<'m>> {
        None
    }
}
