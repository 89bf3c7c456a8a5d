//! The builder of a request to delete last values.

use std::pin::Pin;

use super::engine::{AdminRequest, Interest};
use super::{Client, RequestError};
use crate::wire::native::FilterKind;

/// Last values that are about to be deleted. Await it.
#[derive(Debug)]
#[must_use = "nothing is deleted until this is awaited"]
pub struct Forget<'a> {
    pub(super) client: &'a Client,
    pub(super) kind: FilterKind,
    pub(super) filter: &'a str,
}

impl Forget<'_> {
    /// Makes a pattern without wildcards match that subject alone, and none beneath it.
    pub fn exact(self) -> Self {
        Self { kind: self.kind.exact(), ..self }
    }
}

impl<'a> IntoFuture for Forget<'a> {
    type Output = Result<(), RequestError>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send + 'a>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let interest = Interest::to_forget(self.kind, self.filter).map_err(RequestError::Filter)?;
            self.client.run(AdminRequest::ForgetLastValues(interest)).await.map(drop)
        })
    }
}
