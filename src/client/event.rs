//! The events that tell an application what happens in the background, and the stream that delivers them.

use std::collections::VecDeque;
use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_core::Stream;

use super::shared::{Shared, Waiter};
use super::{Closed, ConnectionId, Disconnect, Refused, SubscriptionId};

/// Something that happened to a client.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// There is a connection, and every subscription is live on it.
    #[non_exhaustive]
    Connected {
        /// The broker's `host:port`.
        server: String,
        /// The name of this connection in the broker's logs, and in the messages that it publishes.
        connection: ConnectionId,
    },
    /// The connection is lost. Subscriptions miss what is published until the next one, and no count says how much.
    #[non_exhaustive]
    Disconnected {
        /// Why the connection was lost.
        reason: Disconnect,
    },
    /// A subscription fell so far behind that messages were dropped, by the broker or by the client; or its durable had
    /// no room for them; or it is lossy, and they were lost on the way.
    #[non_exhaustive]
    Missed {
        /// The subscription that missed them. It may be the client's own, which receives the answers to requests.
        subscription: SubscriptionId,
        /// How many messages were missed since the last such event.
        count: u64,
    },
    /// Messages that were published as [lossy](super::Publish::lossy) have not reached the broker.
    #[non_exhaustive]
    Lost {
        /// How many messages were lost since the last such event.
        count: u64,
    },
    /// The broker refused a message, or a subscription that was made again on a new connection.
    #[non_exhaustive]
    Refused {
        /// The subscription that was refused and has ended, or `None` if a message was refused.
        subscription: Option<SubscriptionId>,
        /// The broker's reason.
        error: Refused,
    },
    /// The reader of this stream fell behind, and some events are no longer kept.
    #[non_exhaustive]
    Skipped {
        /// How many events were skipped.
        count: u64,
    },
    /// The client has stopped for good. This is the last event.
    #[non_exhaustive]
    Closed {
        /// Why the client has stopped.
        cause: Closed,
    },
}

/// The latest events, numbered from 0, so that each reader need keep only its place.
#[derive(Default)]
pub(super) struct EventLog {
    kept: VecDeque<Event>,
    /// The number of the oldest event that is kept.
    first: u64,
}

impl EventLog {
    const CAPACITY: usize = 256;

    pub fn push(&mut self, event: Event) {
        if self.kept.len() == Self::CAPACITY {
            self.kept.pop_front();
            self.first += 1;
        }
        self.kept.push_back(event);
    }

    /// The number at which a new reader starts. That is the latest connection, so that the reader learns the present
    /// state.
    fn start(&self) -> u64 {
        self.first + self.kept.iter().rposition(|event| matches!(event, Event::Connected { .. })).unwrap_or(0) as u64
    }

    fn read(&self, place: &mut u64) -> Poll<Option<Event>> {
        let Some(index) = place.checked_sub(self.first) else {
            let count = self.first - std::mem::replace(place, self.first);
            return Poll::Ready(Some(Event::Skipped { count }));
        };
        match self.kept.get(index as usize) {
            Some(event) => {
                *place += 1;
                Poll::Ready(Some(event.clone()))
            }
            None if matches!(self.kept.back(), Some(Event::Closed { .. })) => Poll::Ready(None),
            None => Poll::Pending,
        }
    }
}

/// A stream of a client's [`Event`]s. It ends when the client has closed, and does not keep it open.
pub struct Events {
    shared: Arc<Shared>,
    place: u64,
    waiter: Waiter,
}

impl Events {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        let place = shared.lock().events.start();
        Self { shared, place, waiter: Waiter::default() }
    }

    /// Waits for the next event. Cancelling it loses none.
    pub async fn next(&mut self) -> Option<Event> {
        poll_fn(|context| Pin::new(&mut *self).poll_next(context)).await
    }
}

impl Stream for Events {
    type Item = Event;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Event>> {
        let Self { shared, place, waiter } = self.get_mut();
        let mut state = shared.lock();
        let event = state.events.read(place);
        if event.is_pending() {
            state.event_readers.add(waiter, context);
        }
        event
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        self.shared.lock().event_readers.remove(&self.waiter);
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Events").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn missed(count: u64) -> Event {
        Event::Missed { subscription: SubscriptionId(1), count }
    }

    #[test]
    fn a_reader_that_falls_behind_is_told_how_many_events_it_skipped() {
        let (mut log, mut place) = (EventLog::default(), 0);
        (0..EventLog::CAPACITY as u64 + 10).for_each(|count| log.push(missed(count)));
        assert_eq!(log.read(&mut place), Poll::Ready(Some(Event::Skipped { count: 10 })));
        assert_eq!(log.read(&mut place), Poll::Ready(Some(missed(10))));
    }

    #[test]
    fn a_new_reader_starts_at_the_latest_connection_and_ends_after_the_close() {
        let connected = |id| Event::Connected { server: "a:1".into(), connection: ConnectionId(id) };
        let closed = Event::Closed { cause: Closed::ByApplication };
        let mut log = EventLog::default();
        [connected(1), missed(1), connected(2)].into_iter().for_each(|event| log.push(event));

        let mut place = log.start();
        assert_eq!(log.read(&mut place), Poll::Ready(Some(connected(2))));
        assert_eq!(log.read(&mut place), Poll::Pending);
        log.push(closed.clone());
        assert_eq!(log.read(&mut place), Poll::Ready(Some(closed)));
        assert_eq!(log.read(&mut place), Poll::Ready(None));
    }
}
