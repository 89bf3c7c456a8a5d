//! Publishing.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use super::shared::{Shared, State, Waiter};
use super::{HeadersRef, PublishError};
use crate::address::{Address, Channel, Subject, SubjectError};
use crate::message::Draft;

/// What can be published to: text, which is always a subject, or a [`Subject`], [`Channel`] or [`Address`].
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
    draft: Result<Draft<'a>, PublishError>,
    waiter: Waiter,
}

impl<'a> Publish<'a> {
    #[inline]
    pub(super) fn new(shared: &'a Shared, address: Result<Address<'a>, PublishError>, payload: &'a [u8]) -> Self {
        Self { shared, draft: address.map(|address| Draft::new(address, payload)), waiter: Waiter::default() }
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
        match (&mut self.draft, Subject::new(subject)) {
            (Ok(draft), Ok(subject)) => draft.reply = Some(subject),
            (Ok(_), Err(error)) => self.draft = Err(PublishError::ReplyTo(error)),
            (Err(_), _) => {}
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
        self.shared.update(|state| {
            if state.engine.has_room() {
                return Poll::Ready(send(state, draft));
            }
            state.publishers.add(&mut self.waiter, context);
            Poll::Pending
        })
    }
}

impl Future for Publish<'_> {
    type Output = Result<(), PublishError>;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.get_mut().poll_send(context, |state, draft| state.engine.publish(draft))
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
