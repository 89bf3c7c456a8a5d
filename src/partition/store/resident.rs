//! The bodies of transient messages in backlogs. They are only in memory, until there are too many or the broker stops.

use smallvec::SmallVec;

use super::backlog::BacklogKey;
use super::record::Holder;
use crate::catalog::DurableId;
use crate::log::Log;
use crate::message::stored::MessageId;
use crate::message::{IdMap, SharedMessage};
use crate::time::Time;

/// What a message costs beside its bytes and its list of backlogs.
pub const OVERHEAD: usize = 112;

#[derive(Default)]
pub struct Resident {
    messages: IdMap<ResidentMessage>,
    /// In a cluster, the holders of the messages that some backlog has given another priority or deadline.
    terms: IdMap<Box<[Holder]>>,
    bytes: usize,
}

#[derive(Clone)]
pub struct ResidentMessage {
    pub message: SharedMessage,
    pub deadline: Option<Time>,
    /// The backlogs that took it and would keep it through a restart. It may have left some of them since.
    pub backlogs: SmallVec<[BacklogKey; 4]>,
}

impl ResidentMessage {
    #[inline]
    fn size(&self) -> usize {
        OVERHEAD + self.message.as_bytes().len() + size_of_val(&self.backlogs[..])
    }
}

/// Whether a backlog's transient messages outlast a restart. Those of named queues do not, as on RabbitMQ.
///
/// In a cluster they do, since their partition may move while their consumers stay connected.
#[inline]
pub fn keeps_transient(log: &Log, durable: Option<DurableId>) -> bool {
    durable.is_none_or(|id| id.queue().is_none()) || log.is_replicated()
}

impl Resident {
    #[inline]
    pub fn messages(&self) -> &IdMap<ResidentMessage> {
        &self.messages
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub fn insert(&mut self, id: MessageId, message: ResidentMessage) {
        self.bytes += message.size();
        self.messages.insert(id, message);
    }

    /// Remembers the holders of a message that has just been inserted, unless its own priority and deadline do for all.
    pub fn note_terms(&mut self, id: MessageId, holders: &[Holder]) {
        let own = self.terms_of(id, None);
        if holders.iter().any(|holder| (holder.priority, holder.deadline) != own) {
            self.terms.insert(id, holders.into());
        }
    }

    /// Gives the priority and the deadline that a resident message has in a backlog.
    pub fn terms_of(&self, id: MessageId, durable: Option<DurableId>) -> (u8, Option<Time>) {
        let resident = self.messages.get(id).expect("the message is resident");
        let holder = self.terms.get(id).and_then(|holders| holders.iter().find(|it| it.durable == durable));
        holder.map_or((resident.message.view().choices().priority().get(), resident.deadline), |it| {
            (it.priority, it.deadline)
        })
    }

    #[inline]
    pub fn remove(&mut self, id: MessageId) {
        if !self.terms.is_empty() {
            self.terms.remove(id);
        }
        self.bytes -= self.messages.remove(id).map_or(0, |message| message.size());
    }
}
