//! The builder of a request, and the future that waits for its answer.

use std::future::poll_fn;
use std::pin::Pin;
use std::time::Duration;

use super::shared::Shared;
use super::{HeadersRef, Keys, Message, Publish, RequestError};

/// A request about to be made. Add to it, and await it.
#[derive(Debug)]
#[must_use = "nothing is requested until this is awaited"]
pub struct Request<'a> {
    publish: Publish<'a>,
    timeout: Duration,
}

impl<'a> Request<'a> {
    pub(super) fn new(publish: Publish<'a>) -> Self {
        Self { publish, timeout: Duration::from_secs(5) }
    }

    /// Sends headers with it: a `&Headers`, or those of another message.
    pub fn headers(self, headers: impl Into<HeadersRef<'a>>) -> Self {
        Self { publish: self.publish.headers(headers), ..self }
    }

    /// Seals it as [`Publish::scramble`] does, and opens the answer, which must be scrambled with one of `keys`.
    pub fn scramble(self, keys: &'a Keys) -> Self {
        Self { publish: self.publish.scramble(keys), ..self }
    }

    /// Limits the whole wait, for room and a connection as well as for the answer. The default is 5 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }
}

impl<'a> IntoFuture for Request<'a> {
    type Output = Result<Message, RequestError>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send + 'a>>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { publish, timeout } = self;
        Box::pin(async move {
            tokio::time::timeout(timeout, ask(publish)).await.unwrap_or(Err(RequestError::TimedOut(timeout)))
        })
    }
}

async fn ask(mut publish: Publish<'_>) -> Result<Message, RequestError> {
    let (number, answer) = poll_fn(|context| {
        publish.poll_send(context, |state, draft| {
            let number = state.engine.request(draft)?;
            Ok((number, state.requests.make(number)))
        })
    })
    .await?;
    let _pending = Pending { shared: publish.shared, number };
    publish.protection.open_reply(answer.await?)
}

/// Forgets a request when its task stops waiting, for whatever reason.
struct Pending<'a> {
    shared: &'a Shared,
    number: u64,
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        self.shared.update(|state| {
            state.engine.forget_request(self.number);
            state.requests.withdraw(self.number);
        });
    }
}
