//! The bodies of transient messages in backlogs. They are only in memory, until there are too many or the broker stops.

use smallvec::SmallVec;

use super::backlog::BacklogKey;
use crate::catalog::DurableId;
use crate::message::stored::MessageId;
use crate::message::{IdMap, SharedMessage};
use crate::time::Time;

/// What a message costs beside its bytes and its list of backlogs.
pub const OVERHEAD: usize = 112;

#[derive(Default)]
pub struct Resident {
    messages: IdMap<ResidentMessage>,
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
#[inline]
pub fn keeps_transient(durable: Option<DurableId>) -> bool {
    durable.is_none_or(|id| id.queue().is_none())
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

    #[inline]
    pub fn remove(&mut self, id: MessageId) {
        self.bytes -= self.messages.remove(id).map_or(0, |message| message.size());
    }
}
