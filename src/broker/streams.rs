//! What a protocol can ask of streams on behalf of one connection. The streams themselves are left to `partition`.

use std::sync::Arc;

use super::handle::Handle;
use crate::address::{Address, Subject};
use crate::catalog::Forbidden;
use crate::catalog::stream::{Stream, StreamRequest};
use crate::context::Counter;
use crate::mesh::stream::{AckOf, Acks, ToStream};
use crate::mesh::{AckMode, Sequence, ToPartition};
use crate::message::{ConnectionId, Draft, Message, MessageRef};
use crate::placement::ShardId;

/// What a post to a stream counts for against its sender's credit, beside its request's body.
const POST_BYTES: usize = 128;

/// One connection's access to the streams, for one call.
pub struct StreamHandle<'h, 'a>(pub &'h mut Handle<'a>);

impl StreamHandle<'_, '_> {
    /// Whether a stream keeps the address, and stands in for a responder to the requests of JetStream's publishers.
    #[inline]
    pub fn takes_requests(self, address: Address<'_>) -> bool {
        let catalog = &mut self.0.broker.catalog;
        catalog.has_streams()
            && catalog.stream_of(address).is_some_and(|it| !it.config.no_ack || it.config.takes_requests)
    }

    pub fn owner(self, stream: &Stream) -> ShardId {
        stream.owner(&self.0.cx.placement)
    }

    /// Starts a request to a stream's owner.
    pub fn ask(self, stream: &Stream, request: StreamRequest) {
        let owners = [stream.owner(&self.0.cx.placement); 2];
        let requester = self.0.broker.connections.table.start_request(&mut self.0.broker.cx, self.0.slot, owners);
        let post = ToStream::Request(requester, self.0.user().clone(), request);
        self.tell(stream, post, 0);
    }

    /// Sends a post that needs no response, once the `size` bytes that it comes from have been admitted.
    pub fn tell(self, stream: &Stream, post: ToStream, size: usize) {
        let (owner, broker) = (stream.owner(&self.0.cx.placement), &mut *self.0.broker);
        broker.ack_run.send(&mut broker.cx);
        broker.cx.budget.spend_on_stored(4);
        broker.cx.send(owner, ToPartition::Stream(stream.id, Box::new(post)));
        self.0.charge(owner, POST_BYTES + size);
        self.0.broker.drain();
    }

    /// Says what is to become of a consumer's message. With an inbox, an answer follows once that is committed.
    pub fn acknowledge(self, stream: &Stream, consumer: &str, ack: AckOf, inbox: Option<Subject<'_>>) {
        if let Some(inbox) = inbox {
            let (user, inbox) = (self.0.user().clone(), Some(Arc::from(inbox.as_bytes())));
            return self.tell(
                stream,
                ToStream::Acks(Acks { user, consumer: consumer.into(), acks: vec![ack], inbox }),
                0,
            );
        }
        let broker = &mut *self.0.broker;
        let user = &broker.connections.table[self.0.slot].login.user;
        let owner = broker.ack_run.add(&mut broker.cx, user, (stream, consumer), ack);
        self.0.charge(owner, POST_BYTES);
        self.0.broker.drain();
    }

    /// Succeeds if the connection may have the broker write to this reply address.
    pub fn check_answer_to(self, inbox: Subject<'_>) -> Result<(), Box<Forbidden>> {
        let checked = self.0.login().check_answer_to(inbox);
        checked.inspect_err(|_| self.0.count(Counter::RefusedForbidden, 1))
    }

    /// Lets subscribers watch a request that the broker has served, if the connection may write to its subject.
    pub fn show(self, request: Message<'_>) {
        if self.0.login().check_publish(request).is_ok() {
            let mut bytes = Vec::with_capacity(request.as_bytes().len());
            self.answer(Draft::new(request.address(), request.payload()).encode(&mut bytes));
        }
    }

    /// Publishes a message of the broker's own, which answers the connection's request.
    pub fn answer(self, message: Message<'_>) {
        let (owner, message) =
            (self.0.cx.placement.owner(message.address()), MessageRef::new(ConnectionId::BROKER, message));
        self.0.broker.send_to_owner(owner, AckMode::OnRefusal(0), Sequence::NONE, &message);
        self.0.charge(owner, message.size());
        self.0.broker.drain();
    }
}
