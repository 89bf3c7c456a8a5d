//! basic.qos, consume, cancel and get.

use std::sync::Arc;

use super::Progress;
use super::channel::{Answer, Turn};
use super::fault::{Fault, Named, fault};
use super::ledger::{Role, Subscription};
use crate::access::Right;
use crate::catalog::Reply;
use crate::catalog::{Binding, declared_config};
use crate::catalog::{Definition, DurableId, Queue, Resource};
use crate::config::QueueKind;
use crate::connections::{Prefetch, PrefetchLimit};
use crate::connections::{SubscribeError, SubscribeOptions};
use crate::mesh::{QueueConsumer, QueueRequest};
use crate::message::MAX_PREFETCH;
use crate::protocol::amqp::bridge;
use crate::wire::amqp::methods::{Cancel, CancelOk, Consume, ConsumeOk, Get, GetEmpty, Qos, QosOk};

const REPLY_TO: &str = Resource::REPLY_TO;
/// The most unacknowledged messages of a consumer without a prefetch.
const UNLIMITED: u32 = 1 << 20;

fn window(prefetch: u16) -> u32 {
    if prefetch == 0 { UNLIMITED } else { prefetch.into() }
}

impl Turn<'_, '_> {
    pub fn set_prefetch(&mut self, Qos { prefetch_size, prefetch_count, global }: Qos) -> Result<(), Fault> {
        if prefetch_size != 0 {
            return Err(fault!(NotImplemented, "prefetch_size!=0 ({prefetch_size})"));
        }
        if self.link.progress == Progress::Fresh {
            let (broker, number) = (&mut self.call.broker, self.channel.number);
            if global {
                broker.set_prefetch(
                    number,
                    PrefetchLimit::Together((prefetch_count > 0).then_some(prefetch_count.into())),
                );
            } else {
                self.channel.prefetch = prefetch_count;
                broker.set_prefetch(number, PrefetchLimit::Each(window(prefetch_count)));
            }
            self.link.progress = Progress::Applied;
            self.flush()?;
        }
        self.reply(false, QosOk {})
    }

    /// A new consumer is paused, so that no delivery can come before consume-ok.
    fn prefetch(&self, no_ack: bool) -> Prefetch {
        let (limit, shared) = (!no_ack).then(|| (window(self.channel.prefetch), self.channel.number)).unzip();
        Prefetch { limit, shared, is_paused: true }
    }

    /// Starts a subscription, whose answer is for [`Turn::finish_subscribing`].
    fn subscribe(&mut self, consumer: QueueConsumer, no_ack: bool) -> Fault {
        self.link.serial += 1;
        let mut prefetch = self.prefetch(no_ack);
        if consumer.is_fetcher {
            (prefetch.limit, prefetch.shared) = (prefetch.limit.map(|_| UNLIMITED), None);
        }
        self.link.progress = Progress::Subscribing(self.link.serial);
        match self.call.broker.consume(&self.link.serial.to_le_bytes(), consumer, prefetch) {
            Ok(()) => Fault::Again,
            Err(error) => fault!(PreconditionFailed, "{error}"),
        }
    }

    /// Starts a subscription to the queue messages of subjects, which is live after a flush.
    fn subscribe_to_subjects(&mut self, key: &str, consume: &Consume<'_>) -> Result<u64, Fault> {
        let pattern = Binding::subjects(key).map_err(|error| fault!(PreconditionFailed, "{error}"))?;
        self.link.serial += 1;
        let (serial, mut prefetch) = (self.link.serial, self.prefetch(consume.no_ack));
        prefetch.limit = prefetch.limit.map(|it| it.min(MAX_PREFETCH));
        let (is_single_active, is_queue_only) = (consume.exclusive, true);
        let options = SubscribeOptions { prefetch, is_single_active, is_queue_only, ..SubscribeOptions::new(pattern) };
        match self.call.broker.subscribe(&serial.to_le_bytes(), options) {
            Ok(()) => self.link.progress = Progress::Subscribing(serial),
            Err(SubscribeError::Forbidden(forbidden)) => return Err(fault!(AccessRefused, "{forbidden}")),
            Err(error) => return Err(fault!(PreconditionFailed, "{error}")),
        }
        self.flush().map(|()| serial)
    }

    fn consume_subjects(&mut self, key: &str, consume: &Consume<'_>) -> Result<(), Fault> {
        let serial = match self.link.progress {
            Progress::Subscribing(serial) => serial,
            _ => self.check_tag(consume.consumer_tag).and_then(|()| self.subscribe_to_subjects(key, consume))?,
        };
        match self.call.broker.resume(&serial.to_le_bytes()) {
            true => self.enter_consumer(serial, None, consume),
            false => Err(fault!(AccessRefused, "the user may not read '{key}'; choose other subjects")),
        }
    }

    /// Gives the subscription's number and its queue, if the method has started one and that is live.
    fn finish_subscribing(&mut self, answer: &mut Answer, name: &str) -> Result<Option<(u64, Arc<Queue>)>, Fault> {
        let Progress::Subscribing(serial) = self.link.progress else { return Ok(None) };
        let (broker, label) = (&mut self.call.broker, serial.to_le_bytes());
        self.link.progress = Progress::Fresh;
        let answer = answer.take();
        if let Some(queue) =
            (matches!(answer, Some(Ok(_))) && broker.resume(&label)).then(|| broker.queue_of(&label)).flatten()
        {
            return Ok(Some((serial, queue)));
        }
        broker.unsubscribe(&label);
        match answer {
            Some(Err(error)) => Err(fault!(AccessRefused, "{} {error}", Named("queue", &self.queue_named(name)?))),
            _ => Ok(None),
        }
    }

    fn enter(&mut self, serial: u64, queue: Option<Arc<Queue>>, role: Role) {
        let counts_deliveries = queue.as_ref().is_some_and(|queue| declared_config(queue).kind == QueueKind::Quorum);
        let channel = self.channel.number;
        self.link.ledger.borrow_mut().add(serial, Subscription { channel, queue, counts_deliveries, role });
    }

    fn enter_consumer(&mut self, serial: u64, queue: Option<Arc<Queue>>, consume: &Consume<'_>) -> Result<(), Fault> {
        let tag = match consume.consumer_tag {
            [] => self.make_name("amq.ctag-").into_bytes(),
            tag => tag.into(),
        };
        self.enter(serial, queue, Role::Consumer(tag[..].into()));
        self.reply(consume.no_wait, ConsumeOk { consumer_tag: &tag })
    }

    fn check_tag(&mut self, tag: &[u8]) -> Result<(), Fault> {
        match self.link.ledger.borrow_mut().book(self.channel.number).consumers.contains_key(tag) {
            true => Err(fault!(NotAllowed, "attempt to reuse consumer tag '{}'", String::from_utf8_lossy(tag))),
            false => Ok(()),
        }
    }

    pub fn consume(&mut self, consume: &Consume<'_>, mut answer: Answer) -> Result<(), Fault> {
        let Consume { queue: name, consumer_tag, no_ack, exclusive, arguments, .. } = *consume;
        if let Some(key) = bridge::pattern_in(name).filter(|_| &*self.link.host_name == "/") {
            return self.consume_subjects(key, consume);
        }
        if let Some((serial, queue)) = self.finish_subscribing(&mut answer, name)? {
            if name == REPLY_TO {
                self.channel.reply_queue = Some((queue.clone(), serial));
            }
            return self.enter_consumer(serial, Some(queue), consume);
        }
        self.check_tag(consumer_tag)?;
        let queue = if name == REPLY_TO {
            self.make_reply_queue(no_ack, answer)?
        } else {
            self.usable_queue(name, Right::Read)?
        };
        let invalid = |name, why: &str| {
            fault!(PreconditionFailed, "invalid arg '{name}' for {}: {why}", Named("queue", &queue.resource))
        };
        let priority = match arguments.get("x-priority").map(|value| (value.integer(), value.type_name())) {
            Some((None, kind)) => return Err(invalid("x-priority", &format!("\"expected integer, got {kind}\""))),
            Some((Some(priority), _)) => priority.clamp(i16::MIN.into(), i16::MAX.into()) as i16,
            None => 0,
        };
        if arguments.get("x-stream-offset").is_some() {
            return Err(invalid("x-stream-offset", "corecast has no streams"));
        }
        Err(self.subscribe(QueueConsumer { queue, is_fetcher: false, is_exclusive: exclusive, priority }, no_ack))
    }

    fn make_reply_queue(&mut self, no_ack: bool, answer: Answer) -> Result<Arc<Queue>, Fault> {
        match answer {
            Some(Ok(Reply::Queue { queue, .. })) => Ok(queue),
            Some(Err(error)) => Err(fault!(PreconditionFailed, "{error}")),
            _ if self.channel.reply_queue.is_some() => Err(fault!(PreconditionFailed, "reply consumer already set")),
            _ if !no_ack => Err(fault!(PreconditionFailed, "reply consumer cannot acknowledge")),
            _ => {
                let name = self.make_name(&format!("{REPLY_TO}."));
                let queue = Queue {
                    id: DurableId(0),
                    resource: self.resource(&name),
                    is_durable: false,
                    is_auto_delete: true,
                    connection: Some(self.call.broker.connection_id()),
                    arguments: Default::default(),
                };
                Err(self.define(Definition::Queue(Arc::new(queue))))
            }
        }
    }

    /// The messages that the consumer has room for come first. It may still acknowledge them afterwards.
    pub fn cancel(&mut self, &Cancel { consumer_tag, no_wait }: &Cancel<'_>) -> Result<(), Fault> {
        let consumer = self.link.ledger.borrow_mut().find_consumer(self.channel.number, consumer_tag);
        if let Some((serial, queue)) = consumer {
            if let (Progress::Fresh, Some(queue)) = (self.link.progress, &queue) {
                self.link.progress = Progress::Applied;
                return Err(self.ask_queue(queue.clone(), QueueRequest::Count));
            }
            self.link.ledger.borrow_mut().book(self.channel.number).consumers.remove(consumer_tag);
            self.call.broker.unsubscribe(&serial.to_le_bytes());
            self.channel.reply_queue.take_if(|(_, consumer)| *consumer == serial);
            self.channel.left_queues.extend(queue.filter(|queue| queue.is_auto_delete));
        }
        self.await_leaving()?;
        self.reply(no_wait, CancelOk { consumer_tag })
    }

    pub fn get(&mut self, &Get { queue: name, no_ack, .. }: &Get<'_>, mut answer: Answer) -> Result<(), Fault> {
        if let Some((serial, queue)) = self.finish_subscribing(&mut answer, name)? {
            let (fetchers, ledger) = (&mut self.channel.fetchers, self.link.ledger.borrow());
            // Those of deleted queues are forgotten before the table grows.
            if fetchers.len() == fetchers.capacity() {
                fetchers.retain(|_, serial| ledger.subscriptions.contains_key(serial));
            }
            fetchers.insert((queue.id, no_ack), serial);
            drop(ledger);
            self.enter(serial, Some(queue), Role::Fetcher(0));
        }
        match answer {
            // The encoder has had the message.
            Some(Ok(Reply::Done)) => return Ok(()),
            Some(_) => return self.reply(false, GetEmpty::default()),
            None => {}
        }
        let queue = self.usable_queue(name, Right::Read)?;
        match self.channel.fetchers.get(&(queue.id, no_ack)) {
            Some(serial) if self.call.broker.fetch(&serial.to_le_bytes()) => Err(Fault::Again),
            _ => {
                Err(self.subscribe(QueueConsumer { queue, is_fetcher: true, is_exclusive: false, priority: 0 }, no_ack))
            }
        }
    }
}
