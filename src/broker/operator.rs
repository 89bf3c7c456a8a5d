//! What an operator can do to a shard, with no connection.

use std::sync::Arc;

use super::Broker;
use super::amqp::Inquiry;
use super::clerk::Request;
use super::connection::{Eviction, Slot};
use super::errand::{Asker, CatalogError, Outcome, Reply};
use super::survey::{BacklogId, PART};
use super::ticket::Ticket;
use crate::address::{Address, Filter};
use crate::message::{Draft, Message, Parcel};
use crate::store::{DurableId, MessageId, Queue, Refusal};

/// Where the outcome of an operator's errand goes.
pub type Operator = Box<dyn FnOnce(Outcome) + Send>;

impl Broker {
    /// The errand goes under an ID that no connection has.
    fn start_for(&mut self, operator: Operator) -> Asker {
        let id = self.make_id();
        self.operators.insert(id, operator);
        Asker { home: self.shard, id }
    }

    pub fn ask_as_operator(&mut self, request: Request, operator: Operator) {
        let asker = self.start_for(operator);
        self.tell_clerk(Some(asker), request);
    }

    pub fn delete_queue_as_operator(&mut self, queue: Arc<Queue>, operator: Operator) {
        let asker = self.start_for(operator);
        self.send_inquiry(Some(asker), queue, Inquiry::Delete { if_unused: false, if_empty: false });
    }

    /// Publishes a message to its address, or to `only` one durable or AMQP queue. The reply counts the backlogs that
    /// took it.
    pub fn publish_as_operator(&mut self, message: Message<'_>, only: Option<DurableId>, operator: Operator) {
        if !self.is_serving() {
            return;
        }
        let mut bytes = Vec::new();
        let (owner, message) = match only.and_then(DurableId::queue) {
            Some(id) => match self.store.catalog.topology.queue(id) {
                Some(queue) => (self.placement.owner_of_queue(&queue.resource), message),
                None => return operator(Ok(Reply::Count(0))),
            },
            None => {
                let (address, chosen) = (message.address(), message.choices());
                let choices = self.policies.complete(address, chosen);
                if let Err(why) = self.policies.check_open(address) {
                    return operator(Err(CatalogError::Closed(why)));
                }
                if (choices.is_persistent() || choices.is_queue()) && matches!(address, Address::Channel(_)) {
                    return operator(Err(Refusal::NotOnChannels.into()));
                }
                (self.placement.owner(address), Draft { choices, ..message.draft() }.encode(&mut bytes))
            }
        };
        let asker = self.start_for(operator);
        self.send_to(owner, Ticket::Operator(only), &Parcel::new(asker.id, message));
    }

    pub fn kick(&mut self, slot: Slot) {
        self.connections.condemn(slot, Eviction::Operator);
    }

    /// Every message that this shard has kept so far has this ID or a lower one.
    pub fn newest_message(&self) -> MessageId {
        self.store.newest_id()
    }

    /// Removes some of the waiting messages up to `last`, and says how many. Call it until there are none.
    pub fn purge_some(&mut self, backlog: &BacklogId, last: MessageId) -> usize {
        let Some(key) = self.backlog_key(backlog) else { return 0 };
        let ids = Vec::from_iter(self.store.backlogs[key.index()].waiting_through(last).take(PART / 2));
        self.remove_messages(key, &ids);
        ids.len()
    }

    /// Removes those of the messages that are waiting, and says how many.
    pub fn remove_waiting(&mut self, backlog: &BacklogId, ids: &[MessageId]) -> usize {
        let Some(key) = self.backlog_key(backlog) else { return 0 };
        let ids = Vec::from_iter(ids.iter().copied().filter(|&id| self.store.backlogs[key.index()].is_waiting(id)));
        self.remove_messages(key, &ids);
        ids.len()
    }

    pub fn forget_as_operator(&mut self, filter: &Filter) {
        self.on_forget(filter);
    }

    /// For a backup.
    pub fn log(&mut self) -> &mut crate::log::Log {
        &mut self.store.log
    }

    /// Says whether the log has committed up to `position`. If not, gives the position to ask about next.
    pub fn commit_as_operator(&mut self, position: Option<u64>) -> Result<(), Option<u64>> {
        let log = &mut self.store.log;
        let position = position.or((!log.owes()).then(|| log.end()));
        if position.is_some_and(|position| log.commit(position)) { Ok(()) } else { Err(position) }
    }
}
