//! Unscrambles and unpacks the messages of a subscription.

use std::fmt;
use std::future::poll_fn;
use std::ops::Deref;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;

use super::pack::{self, Payloads};
use super::{Keys, OpenError, Unopened, seal};
use crate::address::{Address, Subject};
use crate::client::{Message, Subscription};
use crate::message::DEAD_SUBJECT_HEADER;

/// A [`Subscription`] whose messages come unscrambled and unpacked. The subscription's other methods work on it too.
///
/// A message that cannot be opened comes as an error, and the stream goes on. Such a message is never acknowledged
/// for you: if it is from a queue or a durable, [`reject`](Subscription::reject) it, or drop the subscription to
/// return it.
pub struct Opened {
    subscription: Subscription,
    keys: Option<Keys>,
    unpacks: bool,
    opens_dead_letters: bool,
    /// The pack that is being handed out, and what is left of it.
    pack: Option<(Message, Payloads)>,
}

impl Subscription {
    /// Opens every message with one of `keys`: scrambled ones on subjects, and sealed packs on channels. Any other
    /// message is an error.
    pub fn unscramble(self, keys: &Keys) -> Opened {
        Opened::new(self, Some(keys.clone()), true)
    }

    /// Gives the single messages of the packs that come on channels. Plain messages come as they are.
    pub fn unpack(self) -> Opened {
        Opened::new(self, None, true)
    }
}

impl Opened {
    pub(crate) fn new(subscription: Subscription, keys: Option<Keys>, unpacks: bool) -> Self {
        Self { subscription, keys, unpacks, opens_dead_letters: false, pack: None }
    }

    /// Opens a dead letter for the subject in its `Corecast-Dead-Subject` header.
    ///
    /// Any publisher can write that header. So such a message proves that it was sealed for the subject named there,
    /// and not that it was meant for this one, or ever failed.
    #[must_use]
    pub fn dead_letters(self) -> Self {
        Self { opens_dead_letters: true, ..self }
    }

    /// Waits for the next message. Cancelling it loses none.
    #[inline]
    pub async fn next(&mut self) -> Option<Result<Message, Unopened>> {
        poll_fn(|context| Pin::new(&mut *self).poll_next(context)).await
    }

    /// Waits for the next of the [last values](crate::client::Subscribe::last_values), and gives `None` at their end.
    pub async fn next_last_value(&mut self) -> Option<Result<Message, Unopened>> {
        match self.next_in_pack(true) {
            Some(message) => Some(Ok(message)),
            None if self.pack.is_some() => None,
            None => self.subscription.next_last_value().await.map(|message| self.open(message)),
        }
    }

    #[inline]
    fn next_in_pack(&mut self, last_values_only: bool) -> Option<Message> {
        let (pack, payloads) = self.pack.as_mut()?;
        let is_wanted = !last_values_only || pack.is_last_value();
        let message = is_wanted.then(|| payloads.next()).flatten().map(|payload| pack.with_payload(&payload));
        if payloads.is_empty() {
            self.pack = None;
        }
        message
    }

    /// Returns the message unscrambled or, if it is a pack, the first message in it.
    #[inline]
    fn open(&mut self, message: Message) -> Result<Message, Unopened> {
        let is_plain = self.keys.is_none()
            && !(self.unpacks && matches!(message.address(), Address::Channel(_)) && pack::is_pack(message.payload()));
        if is_plain {
            Ok(message)
        } else {
            self.open_protected(message).inspect_err(|_| self.subscription.withhold_ack())
        }
    }

    fn open_protected(&mut self, message: Message) -> Result<Message, Unopened> {
        let Address::Channel(channel) = message.address() else {
            return unscramble(self.keys.as_ref(), self.opens_dead_letters, message);
        };
        let max = self.subscription.shared.lock().engine.max_payload();
        let opened = pack::open(channel, self.keys.as_ref(), message.payload(), max).and_then(|payloads| {
            self.pack = Some((message.clone(), payloads));
            self.next_in_pack(false).ok_or(OpenError::Damaged)
        });
        opened.map_err(|cause| Unopened::new(message, cause))
    }
}

/// Opens a scrambled message that was published to a subject.
pub fn unscramble(keys: Option<&Keys>, opens_dead_letters: bool, message: Message) -> Result<Message, Unopened> {
    let open = |address| seal::open(keys, address, message.payload());
    let plain = match message.headers().get(DEAD_SUBJECT_HEADER) {
        None => open(message.address()),
        // No other subject is tried, since the application will believe the header.
        Some(former) if opens_dead_letters => {
            Subject::escaped(former).map_err(|_| OpenError::Damaged).and_then(|former| open(former.into()))
        }
        Some(_) => open(message.address()).map_err(|cause| match cause {
            OpenError::NotAuthentic(_) => OpenError::DeadLetter,
            other => other,
        }),
    };
    plain.map(|plain| message.with_payload(&plain)).map_err(|cause| Unopened::new(message, cause))
}

pub(super) fn open_reply(keys: &Keys, reply: Message) -> Result<Message, Unopened> {
    match seal::open(Some(keys), reply.address(), reply.payload()) {
        Ok(plain) => Ok(reply.with_payload(&plain)),
        Err(cause) => Err(Unopened::new(reply, cause)),
    }
}

impl Stream for Opened {
    type Item = Result<Message, Unopened>;

    #[inline]
    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if let Some(message) = self.next_in_pack(false) {
            return Poll::Ready(Some(Ok(message)));
        }
        let message = ready!(Pin::new(&mut self.subscription).poll_next(context));
        Poll::Ready(message.map(|message| self.open(message)))
    }
}

/// Only shared access is given, so that no message can be read without being opened.
impl Deref for Opened {
    type Target = Subscription;

    fn deref(&self) -> &Subscription {
        &self.subscription
    }
}

impl fmt::Debug for Opened {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Opened").field("id", &self.id()).field("keys", &self.keys).finish_non_exhaustive()
    }
}
