//! The builder of a publish, and the future that waits for room in the send buffer.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, SystemTime};

use super::protection::Protection;
use super::scheduling::Scheduling;
use super::shared::{Shared, State, Waiter};
use super::{Choices, HeadersRef, Level, Persistent, PublishError};
use crate::address::{Address, Channel, Subject, SubjectError};
use crate::message::Draft;

/// A value that can be published to: text, which is always a subject, or a [`Subject`], [`Channel`] or [`Address`].
pub trait IntoAddress<'a> {
    /// Checks text against the subject rules.
    fn into_address(self) -> Result<Address<'a>, SubjectError>;
}

impl<'a, T: AsRef<str> + ?Sized> IntoAddress<'a> for &'a T {
    #[inline]
    fn into_address(self) -> Result<Address<'a>, SubjectError> {
        Subject::new(self.as_ref()).map(Address::Subject)
    }
}

impl<'a> IntoAddress<'a> for Subject<'a> {
    #[inline]
    fn into_address(self) -> Result<Address<'a>, SubjectError> {
        Ok(self.into())
    }
}

impl<'a> IntoAddress<'a> for Channel {
    #[inline]
    fn into_address(self) -> Result<Address<'a>, SubjectError> {
        Ok(self.into())
    }
}

impl<'a> IntoAddress<'a> for Address<'a> {
    #[inline]
    fn into_address(self) -> Result<Address<'a>, SubjectError> {
        Ok(self)
    }
}

/// A message about to be published. Add to it, and await it.
///
/// If it is cancelled while it waits for room, nothing of it is sent.
#[must_use = "nothing is published until this is awaited"]
pub struct Publish<'a> {
    pub(super) shared: &'a Shared,
    pub(super) draft: Result<Draft<'a>, PublishError>,
    pub(super) waiter: Waiter,
    pub(super) protection: Protection<'a>,
    /// It is boxed so that a publish without it stays small.
    pub(super) scheduling: Option<Box<Scheduling<'a>>>,
    is_lossy: bool,
}

impl<'a> Publish<'a> {
    #[inline]
    pub(super) fn new(shared: &'a Shared, address: Result<Address<'a>, PublishError>, payload: &'a [u8]) -> Self {
        let draft = address.map(|address| Draft::new(address, payload));
        let (waiter, protection) = (Waiter::default(), Protection::default());
        Self { shared, draft, waiter, protection, scheduling: None, is_lossy: false }
    }

    /// Sends headers with it: a `&Headers`, or those of another message.
    #[inline]
    pub fn headers(mut self, headers: impl Into<HeadersRef<'a>>) -> Self {
        if let Ok(draft) = &mut self.draft {
            draft.headers = headers.into();
        }
        self
    }

    /// Names a subject for answers. [`Client::request`](super::Client::request) does that by itself.
    pub fn reply_to(mut self, subject: &'a str) -> Self {
        match (&mut self.draft, Subject::escaped(subject)) {
            (Ok(draft), Ok(subject)) => draft.reply = Some(subject),
            (Ok(_), Err(error)) => self.draft = Err(PublishError::ReplyTo(error)),
            (Err(_), _) => {}
        }
        self
    }

    /// Makes it point-to-point: exactly one subscriber gets it, and it waits while there is none.
    pub fn queue(self) -> Self {
        self.choose(|choices| Ok(choices.with_queue(true)))
    }

    /// Sets the priority, from 0 to 9 and 4 by default. Higher levels overtake lower ones wherever messages wait.
    pub fn priority(self, level: u8) -> Self {
        self.choose(|choices| Ok(choices.with_priority(Level::new(level)?)))
    }

    /// Sets the QoS, from 0 to 9. A level below 9 lets the broker shed the message for a subscriber who is too slow,
    /// the lowest level first. Without a level, the message waits for as long as the broker has memory.
    pub fn qos(self, level: u8) -> Self {
        self.choose(|choices| Ok(choices.with_qos(Level::new(level)?)))
    }

    /// Has it dropped, wherever it waits, once this time has passed.
    pub fn ttl(self, ttl: Duration) -> Self {
        self.choose(|choices| Ok(choices.with_ttl(ttl)))
    }

    /// Has it replace a waiting `latest` message of its address, and be kept as that address's last value.
    pub fn latest(self) -> Self {
        self.choose(|choices| Ok(choices.with_latest(true)))
    }

    /// Has the broker keep it for this long, up to 3,650 days, and route it then. Its TTL starts when it is due.
    ///
    /// It replaces an earlier `delay` or [`at`](Self::at).
    pub fn delay(self, delay: Duration) -> Self {
        self.schedule(|scheduling| scheduling.set_delay(delay))
    }

    /// Like [`delay`](Self::delay), until this time by the broker's clock. A time in the past means now.
    pub fn at(self, time: SystemTime) -> Self {
        self.schedule(|scheduling| scheduling.set_time(time))
    }

    /// Has it replace the scheduled message with this address and ID, of 1 to 255 bytes. Without a delay or a time it
    /// is due at once. [`Client::unschedule`](super::Client::unschedule) cancels by this ID.
    pub fn schedule_id(self, id: &'a str) -> Self {
        self.schedule(|scheduling| scheduling.set_id(id.as_bytes()))
    }

    /// Keeps it in order with the messages that have this key, of 1 to 255 bytes. Of those in one backlog, only the
    /// oldest is ever with a receiver.
    pub fn order_key(self, key: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        self.schedule(|scheduling| scheduling.set_order_key(key.as_ref()))
    }

    /// Over UDP, sends it as a datagram if it fits in a packet and is not persistent, packed or for a queue.
    ///
    /// If it is lost, it delays none behind it, and [`Event::Lost`](super::Event::Lost) says so. Over other transports
    /// this changes nothing.
    #[inline]
    pub fn lossy(mut self) -> Self {
        self.is_lossy = true;
        self
    }

    /// Makes all the choices that `choices` has, such as those of another message.
    #[inline]
    pub fn choices(self, choices: Choices) -> Self {
        self.choose(|earlier| Ok(choices.or(earlier)))
    }

    /// Has the broker sync the message to its disk and acknowledge it. Call this after the other choices.
    pub fn persistent(self) -> Persistent<'a> {
        Persistent::new(self)
    }

    #[inline]
    fn choose(mut self, choose: impl FnOnce(Choices) -> Result<Choices, PublishError>) -> Self {
        if let Ok(draft) = &mut self.draft {
            match choose(draft.choices) {
                Ok(choices) => draft.choices = choices,
                Err(error) => self.draft = Err(error),
            }
        }
        self
    }

    fn schedule(mut self, set: impl FnOnce(&mut Scheduling<'a>) -> Result<(), PublishError>) -> Self {
        if self.draft.is_ok()
            && let Err(error) = set(self.scheduling.get_or_insert_default().as_mut())
        {
            self.draft = Err(error);
        }
        self
    }

    /// Hands the message to `send` once the send buffer has room.
    #[inline]
    pub(super) fn poll_send<T>(
        &mut self,
        context: &Context<'_>,
        send: impl FnOnce(&mut State, &Draft<'_>) -> Result<T, PublishError>,
    ) -> Poll<Result<T, PublishError>> {
        let draft = self.draft.as_ref().map_err(Clone::clone)?;
        let draft = match &mut self.scheduling {
            Some(scheduling) => &scheduling.apply(draft)?,
            None => draft,
        };
        let draft = if self.protection.is_wanted() { &self.protection.apply(draft, self.shared)? } else { draft };
        self.shared.poll_room(&mut self.waiter, context, |state| send(state, draft))
    }
}

impl Future for Publish<'_> {
    type Output = Result<(), PublishError>;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if self.protection.is_packed() {
            return self.get_mut().poll_pack(context);
        }
        let is_lossy = self.is_lossy;
        self.get_mut().poll_send(context, |state, draft| match is_lossy {
            true => state.engine.publish_lossy(draft),
            false => state.engine.publish(draft),
        })
    }
}

impl Drop for Publish<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.waiter.has_waited() {
            self.shared.lock().publishers.remove(&self.waiter);
        }
    }
}

impl fmt::Debug for Publish<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Publish").field("address", &self.draft.as_ref().map(|draft| draft.address)).finish()
    }
}
