//! A channel: which method goes where, and closing.

use std::mem;
use std::sync::Arc;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use foldhash::HashMap;
use sha2::{Digest, Sha256};

use super::Link;
use super::fault::{Fault, Named, fault};
use super::publish::Content;
use super::transaction::Transaction;
use crate::access::Right;
use crate::catalog::{CatalogError, Reply};
use crate::catalog::{DurableId, Queue, Resource};
use crate::connections::PrefetchLimit;
use crate::mesh::QueueRequest;
use crate::message::Disposition;
use crate::message::amqp::Value;
use crate::protocol::conversation::Call;
use crate::wire::amqp::Frame;
use crate::wire::amqp::methods::*;

/// The reply to a method's request, once it has had one that is not stale.
pub type Answer = Option<Result<Reply, CatalogError>>;

#[derive(Default)]
pub struct Channel {
    pub number: u16,
    state: State,
    pub mode: Mode,
    /// The message that is arriving.
    pub content: Option<Content>,
    /// For each consumer; 0 is no limit.
    pub prefetch: u16,
    /// The queue that an empty name stands for.
    pub last_queue: Option<Arc<str>>,
    /// The subscriptions that basic.get uses, by queue and no-ack.
    pub fetchers: HashMap<(DurableId, bool), u64>,
    /// The queue behind direct reply-to, and its consumer.
    pub reply_queue: Option<(Arc<Queue>, u64)>,
    /// The tags of its consumers of the queue that it is deleting. Clients expect to hear of them after delete-ok.
    pub doomed_consumers: Vec<Box<[u8]>>,
    /// The auto-delete queues that it has left. Each may be gone, which all shards are to know before it goes on.
    pub left_queues: Vec<Arc<Queue>>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Open,
    /// It has let go of everything, and only its closing is left.
    Released,
    Closed,
}

#[derive(Default)]
pub enum Mode {
    #[default]
    Plain,
    Confirming,
    Transactional(Transaction),
}

impl Channel {
    pub fn new(number: u16) -> Self {
        Self { number, ..Self::default() }
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.state == State::Closed
    }

    #[inline]
    pub fn held_bytes(&self) -> usize {
        let transaction = if let Mode::Transactional(transaction) = &self.mode { transaction.bytes } else { 0 };
        transaction + self.content.as_ref().map_or(0, Content::held_bytes)
    }
}

/// What a channel works with while it has a frame.
pub struct Turn<'a, 'c> {
    pub call: &'a mut Call<'c>,
    pub link: &'a mut Link,
    pub channel: &'a mut Channel,
}

impl Turn<'_, '_> {
    #[inline]
    pub fn on_frame(&mut self, frame: Frame<'_>, method: Option<Method<'_>>, rest: &mut &[u8]) -> Result<(), Fault> {
        match method {
            Some(Method::ChannelOpen(_)) => Err(fault!(ChannelError, "second 'channel.open' seen")),
            Some(Method::ChannelClose(_)) if self.channel.content.is_none() => self.close(true),
            Some(Method::ChannelCloseOk(_)) if self.channel.state == State::Released => self.close(false),
            _ if self.channel.state == State::Released => {
                self.call.broker.count_input(frame.size());
                Ok(())
            }
            _ if self.channel.content.is_some() => self.add_content(frame),
            None => Err(fault!(UnexpectedFrame, "expected method frame, got non method frame instead")),
            Some(Method::Publish(publish)) => self.start_content(&publish),
            Some(method @ (Method::Ack(_) | Method::Nack(_) | Method::Reject(_))) => self.acknowledge(method, rest),
            Some(method) => {
                let answer = self.answer()?;
                self.call.broker.count_input(frame.size());
                self.on_method(method, answer)
            }
        }
    }

    /// Waits for the request's response; or without one, until all so far has taken effect.
    fn answer(&mut self) -> Result<Answer, Fault> {
        match self.call.broker.take_response()? {
            None | Some(Ok(Reply::Stale)) => self.flush().map(|()| None),
            answer => Ok(answer),
        }
    }

    fn on_method(&mut self, method: Method<'_>, answer: Answer) -> Result<(), Fault> {
        match method {
            Method::ExchangeDeclare(it) => self.declare_exchange(&it, answer),
            Method::ExchangeDelete(it) => self.delete_exchange(&it, answer),
            Method::ExchangeBind(it) => self.bind_exchange(&it, answer),
            Method::ExchangeUnbind(it) => self.unbind_exchange(&it, answer),
            Method::QueueDeclare(it) => self.declare_queue(&it, answer),
            Method::QueueBind(it) => self.bind_queue(&it, answer),
            Method::QueueUnbind(it) => self.unbind_queue(&it, answer),
            Method::QueuePurge(it) => self.purge_queue(&it, answer),
            Method::QueueDelete(it) => self.delete_queue(&it, answer),
            Method::Qos(it) => self.set_prefetch(it),
            Method::Consume(it) => self.consume(&it, answer),
            Method::Cancel(it) => self.cancel(&it),
            Method::Get(it) => self.get(&it, answer),
            Method::Recover(it) => self.recover(it.requeue, false),
            Method::RecoverAsync(it) => self.recover(it.requeue, true),
            Method::ConfirmSelect(it) => self.select_confirms(it.no_wait),
            Method::TxSelect(_) => self.select_transactions(),
            Method::TxCommit(_) => self.commit(),
            Method::TxRollback(_) => self.roll_back().and_then(|()| self.reply(false, TxRollbackOk {})),
            Method::Flow(Flow { active: true }) => self.reply(false, FlowOk { active: true }),
            Method::Flow(_) => Err(fault!(NotImplemented, "active=false")),
            Method::AccessRequest(_) => self.reply(false, AccessRequestOk { ticket: 1 }),
            // The answer to a cancel of the broker's, which needs none.
            Method::CancelOk(_) => Ok(()),
            _ => Err(fault!(CommandInvalid, "unimplemented method")),
        }
    }

    /// Ends a method well.
    pub fn reply<'m>(&mut self, no_wait: bool, method: impl Into<Method<'m>>) -> Result<(), Fault> {
        if !no_wait {
            self.call.reply(|out| method.into().put(self.channel.number, out));
        }
        Ok(())
    }

    pub fn flush(&mut self) -> Result<(), Fault> {
        Ok(self.call.broker.flush()?)
    }

    /// As RabbitMQ does, it leaves line breaks out.
    pub fn resource(&self, name: &str) -> Resource {
        Resource { host: self.link.host_name.clone(), name: name.replace(['\r', '\n'], "").into() }
    }

    /// Succeeds if the user has a right to the exchange or the queue of this name.
    #[inline]
    pub fn require(&mut self, right: Right, kind: &'static str, name: impl AsRef<[u8]>) -> Result<(), Fault> {
        let name = Some(name.as_ref()).filter(|name| !name.is_empty()).unwrap_or(b"amq.default");
        if self.link.rights.has(&mut self.call.broker, &self.link.host_name, right, name) {
            return Ok(());
        }
        let (resource, user) = (self.resource(&String::from_utf8_lossy(name)), self.call.broker.user());
        Err(fault!(AccessRefused, "{right} access to {} refused for user '{}'", Named(kind, &resource), user.name))
    }

    /// Succeeds if the user has any right to the exchange or the queue of this name, and so may know of it.
    pub fn require_any(&mut self, kind: &'static str, name: &str) -> Result<(), Fault> {
        self.require(Right::Read, kind, name)
            .or_else(|_| self.require(Right::Write, kind, name))
            .or_else(|_| self.require(Right::Configure, kind, name))
    }

    /// Succeeds if the user may make a queue or an exchange that passes messages on to `target`, if it has one.
    pub fn require_forwarding(
        &mut self,
        kind: &'static str,
        name: &str,
        target: Option<Value<'_>>,
    ) -> Result<(), Fault> {
        let Some(target) = target.and_then(Value::text) else { return Ok(()) };
        self.require(Right::Read, kind, name)?;
        self.require(Right::Write, "exchange", target)
    }

    /// A name that nothing else has had in this data directory, and that nobody can guess.
    pub fn make_name(&mut self, prefix: &str) -> String {
        self.link.serial += 1;
        let id = self.call.broker.connection_id().0;
        let numbers = [id, self.link.serial].map(u64::to_le_bytes);
        let hash = Sha256::new_with_prefix(self.call.broker.secret()).chain_update(numbers.as_flattened()).finalize();
        format!("{prefix}{}", BASE64_URL_SAFE_NO_PAD.encode(&hash[..16]))
    }

    fn close(&mut self, is_asked: bool) -> Result<(), Fault> {
        self.answer()?;
        self.release();
        self.await_leaving()?;
        self.channel.state = State::Closed;
        self.reply(!is_asked, ChannelCloseOk {})
    }

    /// Waits until the queues that the channel has left know it, and those that this deleted are gone.
    pub fn await_leaving(&mut self) -> Result<(), Fault> {
        self.flush()?;
        self.channel.left_queues.pop().map_or(Ok(()), |queue| Err(self.ask_queue(queue, QueueRequest::Count)))
    }

    /// Ends its consumers, and returns all that it has not acknowledged to the queues.
    pub fn release(&mut self) {
        if mem::replace(&mut self.channel.state, State::Released) != State::Open {
            return;
        }
        _ = self.roll_back();
        (self.channel.content, self.channel.mode) = (None, Mode::Plain);
        let subscriptions = self.link.ledger.borrow_mut().close(self.channel.number);
        let broker = &mut self.call.broker;
        for (serial, queue) in subscriptions {
            broker.give_back(&serial.to_le_bytes(), Disposition::Retry);
            broker.unsubscribe(&serial.to_le_bytes());
            self.channel.left_queues.extend(queue.filter(|queue| queue.is_auto_delete));
        }
        broker.set_prefetch(self.channel.number, PrefetchLimit::Together(None));
    }
}
