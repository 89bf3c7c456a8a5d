//! The builder of a subscription, and the stream of its messages.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_core::Stream;

use super::engine::{Batch, Interest};
use super::handle::KeepOpen;
use super::scheduling::whole_millis;
use super::{Client, Message, SubscribeError};
use crate::message::Disposition;
use crate::wire::native::FilterKind;

/// Names one of a client's subscriptions in its [`Event`](super::Event)s.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SubscriptionId(pub(super) u32);

/// A durable subscription, as [`Client::durables`] lists it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Durable {
    /// The durable's name.
    pub name: String,
    /// The pattern that the durable collects, with every wildcard shown.
    pub pattern: String,
    /// How many messages wait for a subscriber.
    pub waiting: u64,
    /// The bytes of the waiting messages' payloads.
    pub waiting_bytes: u64,
    /// How many messages have been delivered and are not yet settled.
    pub unsettled: u64,
}

/// A subscription about to be made. Add to it, and await it.
#[derive(Debug)]
#[must_use = "nothing is subscribed until this is awaited"]
pub struct Subscribe<'a> {
    client: &'a Client,
    kind: FilterKind,
    filter: &'a str,
    group: Option<&'a str>,
    durable: Option<&'a str>,
    prefetch: u32,
    manual_ack: bool,
    last_values: bool,
    lossy: bool,
    single_active: bool,
    take_queue: bool,
    tail: bool,
    allow_gaps: bool,
}

impl<'a> Subscribe<'a> {
    pub(super) fn new(client: &'a Client, kind: FilterKind, filter: &'a str) -> Self {
        Self {
            client,
            kind,
            filter,
            group: None,
            durable: None,
            prefetch: 1024,
            manual_ack: false,
            last_values: false,
            lossy: false,
            single_active: false,
            take_queue: false,
            tail: false,
            allow_gaps: false,
        }
    }

    /// Makes a pattern without wildcards match that subject alone, and none beneath it. It changes no channel set.
    pub fn exact(self) -> Self {
        Self { kind: self.kind.exact(), ..self }
    }

    /// Starts with the last `latest` message of every address that matches, and does so again after a reconnection.
    ///
    /// The live messages follow them with no gap and no repeat.
    pub fn last_values(self) -> Self {
        Self { last_values: true, ..self }
    }

    /// Over UDP, has transient messages that fit in a packet come as datagrams, which are never sent again.
    ///
    /// A lost one delays none behind it, and counts as [missed](Subscription::missed). This changes nothing over other
    /// transports, or for a durable subscription.
    pub fn lossy(self) -> Self {
        Self { lossy: true, ..self }
    }

    /// Shares the messages: of the subscriptions with this group name, on any connection, just one gets each.
    pub fn group(self, name: &'a str) -> Self {
        Self { group: Some(name), ..self }
    }

    /// Takes queue messages only while it is the oldest such subscription with its pattern, so that they are worked
    /// on in order. The next takes over once this one has ended, and all that it had is settled or returned.
    pub fn single_active(self) -> Self {
        Self { single_active: true, ..self }
    }

    /// Takes queue messages although the pattern starts with a wildcard. Any other pattern takes them unasked.
    pub fn take_queue(self) -> Self {
        Self { take_queue: true, ..self }
    }

    /// Only watches: it gets a copy of all that passes, queue messages too, and takes none of them from their workers.
    /// A request that only it sees has no responders.
    pub fn tail(self) -> Self {
        Self { tail: true, ..self }
    }

    /// Goes on after messages have been [discarded](Subscription::discarded). Otherwise the stream ends there.
    pub fn allow_gaps(self) -> Self {
        Self { allow_gaps: true, ..self }
    }

    /// Makes or resumes a durable subscription, which collects what matches also while nobody is subscribed.
    ///
    /// Each message comes until it is acknowledged with [`Subscription::ack`], and this client shows it only once.
    /// Several subscribers with one name share the messages.
    pub fn durable(self, name: &'a str) -> Self {
        Self { durable: Some(name), manual_ack: true, ..self }
    }

    /// Leaves queue messages for [`Subscription::ack`].
    ///
    /// Otherwise each is acknowledged when the program asks for the next message, unsubscribes, closes the client, or
    /// drops the subscription without a panic. A program that dies on a message therefore does not lose it.
    pub fn manual_ack(self) -> Self {
        Self { manual_ack: true, ..self }
    }

    /// Sets how many messages from queues and durables may be unacknowledged, from 1 to 65,535 and 1,024 by default.
    ///
    /// A larger prefetch is faster, and a smaller one shares slow work more evenly.
    pub fn prefetch(self, messages: u32) -> Self {
        Self { prefetch: messages, ..self }
    }

    async fn start(self) -> Result<Subscription, SubscribeError> {
        let mut interest = Interest::new(self.kind, self.filter, self.group)?.settling(self.durable, self.prefetch)?;
        interest.last_values = self.last_values;
        interest.lossy = self.lossy;
        interest.single_active = self.single_active;
        interest.take_queue = self.take_queue;
        interest.tail = self.tail;
        // A full durable makes room only by being read, so ending its stream would make it miss more.
        interest.ends_at_gap = !self.allow_gaps && self.durable.is_none();
        let shared = self.client.shared.clone();
        let (id, confirmed) =
            shared.update(|state| state.engine.subscribe(interest).map(|id| (id, state.subscribes.make(id))))?;
        // The subscription is made before the wait, so that cancelling the wait drops it and unsubscribes.
        let subscription =
            Subscription { shared, id, manual_ack: self.manual_ack, has_in_progress: false, batch: Batch::default() };
        confirmed.await.map(|()| subscription)
    }
}

impl<'a> IntoFuture for Subscribe<'a> {
    type Output = Result<Subscription, SubscribeError>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send + 'a>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.start())
    }
}

/// A stream of the messages that match a pattern or a channel set. Dropping it unsubscribes, and returns the
/// messages that it has not acknowledged.
///
/// It lasts through reconnections. It ends after [`unsubscribe`](Self::unsubscribe), when the client closes, if a
/// broker refuses it on a new connection, or before a gap that [`discarded`](Self::discarded) messages have left.
pub struct Subscription {
    pub(super) shared: Arc<KeepOpen>,
    id: SubscriptionId,
    manual_ack: bool,
    /// Whether the last message that was returned is a queue message, to be acknowledged when the next is asked for.
    has_in_progress: bool,
    /// Messages are taken from the engine many at a time, so that most need no lock.
    batch: Batch,
}

impl Subscription {
    /// Waits for the next message. Cancelling it loses none.
    #[inline]
    pub async fn next(&mut self) -> Option<Message> {
        poll_fn(|context| Pin::new(&mut *self).poll_next(context)).await
    }

    /// Waits for the next of the [last values](Subscribe::last_values), and gives `None` at their end.
    pub async fn next_last_value(&mut self) -> Option<Message> {
        poll_fn(|context| {
            loop {
                if let Some(message) = self.batch.clone().next() {
                    return Poll::Ready(message.is_last_value().then(|| self.batch.next()).flatten());
                }
                match ready!(self.poll_batch(context, true)) {
                    Some(batch) => self.batch = batch,
                    None => return Poll::Ready(None),
                }
            }
        })
        .await
    }

    /// Acknowledges one of its messages. [`Client::flush`] waits until the broker has that on disk.
    ///
    /// Like [`retry`](Self::retry) and [`reject`](Self::reject), this does nothing for a message that is not from a
    /// queue or a durable, or is already settled.
    #[inline]
    pub fn ack(&self, message: &Message) {
        self.settle(message, Disposition::Ack);
    }

    /// Returns one of its messages to the front of its backlog, for any subscriber to try again. It first waits for
    /// its policy's `retry_delays`, if there are any.
    pub fn retry(&self, message: &Message) {
        self.settle(message, Disposition::Retry);
    }

    /// Like [`retry`](Self::retry), with this delay in place of the policy's. One of more than 49 days is cut to about
    /// that. Other messages pass it meanwhile, unless they have its order key.
    ///
    /// If the connection breaks before the broker has heard this, the policy's delay applies.
    pub fn retry_after(&self, message: &Message, delay: Duration) {
        self.settle(message, Disposition::RetryAfter(whole_millis(delay).try_into().unwrap_or(u32::MAX)));
    }

    /// Says that the work on one of its messages goes on, which starts the policy's `ack_timeout` again. The message
    /// stays unsettled. While there is no connection this does nothing.
    pub fn working(&self, message: &Message) {
        self.settle(message, Disposition::Working);
    }

    /// Gives one of its messages up for good. It goes to its policy's dead-letter subject, if there is one.
    pub fn reject(&self, message: &Message) {
        self.settle(message, Disposition::Reject);
    }

    #[inline]
    fn settle(&self, message: &Message, disposition: Disposition) {
        if let Some(message) = message.id() {
            self.shared.update(|state| state.engine.settle(self.id, message, disposition));
        }
    }

    /// Asks the broker to stop. The stream gives all that was on its way, and then ends.
    pub fn unsubscribe(&self) {
        self.shared.update(|state| {
            state.engine.ack_and_advance(self.id, None);
            state.engine.unsubscribe(self.id);
        });
    }

    /// How many messages have been dropped because this subscription was too far behind.
    pub fn missed(&self) -> u64 {
        self.shared.lock().engine.missed(self.id)
    }

    /// How many of the [missed](Self::missed) messages were dropped for lack of room, without a QoS that allows it.
    ///
    /// The stream gives nothing from beyond the first such gap, and ends, unless it is durable or
    /// [allows gaps](Subscribe::allow_gaps).
    pub fn discarded(&self) -> u64 {
        self.shared.lock().engine.discarded(self.id)
    }

    /// Keeps the last message that the stream gave from being acknowledged for the program.
    pub(super) fn withhold_ack(&self) {
        self.shared.lock().engine.withhold_ack(self.id);
    }

    /// The ID by which the client's events name this subscription.
    pub fn id(&self) -> SubscriptionId {
        self.id
    }

    fn poll_batch(&self, context: &Context<'_>, for_last_values: bool) -> Poll<Option<Batch>> {
        self.shared.update(|state| {
            if for_last_values && state.engine.has_no_last_values(self.id) {
                return Poll::Ready(None);
            }
            let batch = state.engine.read(self.id);
            if batch.is_pending() {
                state.readers.insert(self.id, context.waker().clone());
            }
            batch
        })
    }
}

impl Stream for Subscription {
    type Item = Message;

    #[inline]
    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Message>> {
        loop {
            let message = self.batch.next();
            let in_progress = message.as_ref().and_then(Message::id).filter(|_| !self.manual_ack);
            if std::mem::replace(&mut self.has_in_progress, in_progress.is_some()) || in_progress.is_some() {
                self.shared.update(|state| state.engine.ack_and_advance(self.id, in_progress));
            }
            if message.is_some() {
                return Poll::Ready(message);
            }
            match ready!(self.poll_batch(context, false)) {
                Some(batch) => self.batch = batch,
                None => return Poll::Ready(None),
            }
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let unread = std::mem::take(&mut self.batch);
        self.shared.update(|state| {
            if !std::thread::panicking() {
                state.engine.ack_and_advance(self.id, None);
            }
            state.engine.forget_subscription(self.id, unread);
            state.subscribes.withdraw(self.id);
            state.readers.remove(&self.id);
        });
    }
}

impl fmt::Debug for Subscription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subscription").field("id", &self.id).finish_non_exhaustive()
    }
}
