//! Subscribing, and reading what comes.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_core::Stream;

use super::engine::{Batch, Interest};
use super::handle::KeepOpen;
use super::{Client, Message, SubscribeError};
use crate::wire::native::FilterKind;

/// Names one of a client's subscriptions in its [`Event`](super::Event)s.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SubscriptionId(pub(super) u32);

/// A subscription about to be made. Add to it, and await it.
#[derive(Debug)]
#[must_use = "nothing is subscribed until this is awaited"]
pub struct Subscribe<'a> {
    client: &'a Client,
    kind: FilterKind,
    filter: &'a str,
    group: Option<&'a str>,
}

impl<'a> Subscribe<'a> {
    pub(super) fn new(client: &'a Client, kind: FilterKind, filter: &'a str) -> Self {
        Self { client, kind, filter, group: None }
    }

    /// Makes a pattern without wildcards match that subject alone, and none beneath it. It changes no channel set.
    pub fn exact(mut self) -> Self {
        if self.kind == FilterKind::Pattern {
            self.kind = FilterKind::ExactPattern;
        }
        self
    }

    /// Shares the messages: of the subscriptions with this group name, on any connection, just one gets each.
    pub fn group(self, name: &'a str) -> Self {
        Self { group: Some(name), ..self }
    }

    async fn start(self) -> Result<Subscription, SubscribeError> {
        let interest = Interest::new(self.kind, self.filter, self.group)?;
        let shared = self.client.shared.clone();
        let (id, confirmed) =
            shared.update(|state| state.engine.subscribe(interest).map(|id| (id, state.subscribes.make(id))))?;
        // Made before the wait, so that cancelling the wait unsubscribes.
        let subscription = Subscription { shared, id, batch: Batch::default() };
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

/// A stream of the messages that match a pattern or a channel set. Dropping it unsubscribes.
///
/// It lasts through reconnections. It ends after [`unsubscribe`](Self::unsubscribe), when the client closes, or if a
/// broker refuses it on a new connection.
pub struct Subscription {
    shared: Arc<KeepOpen>,
    id: SubscriptionId,
    /// Messages are taken from the engine many at a time, so that most need no lock.
    batch: Batch,
}

impl Subscription {
    /// Waits for the next message. Cancelling it loses none.
    #[inline]
    pub async fn next(&mut self) -> Option<Message> {
        poll_fn(|context| Pin::new(&mut *self).poll_next(context)).await
    }

    /// Asks the broker to stop. The stream gives all that was on its way, and then ends.
    pub fn unsubscribe(&self) {
        self.shared.update(|state| state.engine.unsubscribe(self.id));
    }

    /// How many messages have been dropped because this subscription was too far behind.
    pub fn missed(&self) -> u64 {
        self.shared.lock().engine.missed(self.id)
    }

    /// Its name in the client's events.
    pub fn id(&self) -> SubscriptionId {
        self.id
    }

    fn poll_batch(&self, context: &Context<'_>) -> Poll<Option<Batch>> {
        self.shared.update(|state| {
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
            if let Some(message) = self.batch.next() {
                return Poll::Ready(Some(message));
            }
            match ready!(self.poll_batch(context)) {
                Some(batch) => self.batch = batch,
                None => return Poll::Ready(None),
            }
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.shared.update(|state| {
            state.engine.forget_subscription(self.id);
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
