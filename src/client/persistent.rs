//! Publishes persistent messages, which the broker acknowledges once they are on its disk.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};

use super::shared::Promise;
use super::{Headers, Publish, PublishError, StoreError};
use crate::message::{Draft, ID_HEADER};

/// A persistent message about to be published. Await it to wait until it is on the broker's disk.
///
/// The client sends it again after a lost connection or a restart of the broker, which takes it only once. Once it is
/// in the send buffer, cancelling the wait does not take it back.
#[derive(Debug)]
#[must_use = "nothing is published until this is awaited"]
pub struct Persistent<'a> {
    publish: Publish<'a>,
    id: Option<&'a str>,
}

/// The broker's confirmation that a message is on its disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stored {
    /// How many durables keep the message, or 1 for a queue message. With 0, only subscribers who were online have got
    /// it. For a scheduled message it is 1, since that is routed only when it is due.
    pub backlogs: u32,
    /// Whether it reached no subscriber, and neither a backlog nor a last value keeps it. So nobody will ever get it.
    ///
    /// For a repeated message the broker does not know who got the first copy, and goes only by what keeps it.
    pub is_unroutable: bool,
}

/// The answer to a persistent message that is on its way. Await it.
#[derive(Debug)]
#[must_use = "only this says whether the message was stored"]
pub struct Receipt(Promise<Result<Stored, StoreError>>);

impl<'a> Persistent<'a> {
    pub(super) fn new(publish: Publish<'a>) -> Self {
        Self { publish, id: None }
    }

    /// Gives it an ID of your own. The broker takes no second message with that ID and subject within its
    /// `storage.id_window`, so a publisher may send it again after its own restart.
    pub fn id(self, id: &'a str) -> Self {
        Self { id: Some(id), ..self }
    }

    /// Waits only for room in the send buffer. Many messages can then share one sync.
    pub async fn send(mut self) -> Result<Receipt, PublishError> {
        poll_fn(|context| {
            self.publish.poll_send(context, |state, draft| {
                let mut headers = Headers::new();
                if let Some(id) = self.id {
                    headers.append(ID_HEADER, id)?;
                    draft.headers.iter().try_for_each(|(name, value)| headers.append(name, value))?;
                }
                let headers = if self.id.is_some() { headers.as_ref() } else { draft.headers };
                let sequence = state.engine.store(&Draft { headers, ..*draft })?;
                Ok(Receipt(state.receipts.make(sequence)))
            })
        })
        .await
    }
}

impl<'a> IntoFuture for Persistent<'a> {
    type Output = Result<Stored, StoreError>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send + 'a>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async { self.send().await?.await })
    }
}

impl Future for Receipt {
    type Output = Result<Stored, StoreError>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0).poll(context)
    }
}
