//! Questions to the broker about durables, each known by its token.

use std::collections::BTreeMap;

use super::{Notice, Notices};
use crate::client::{Durable, RequestError};
use crate::wire::native::{ClientFrame, DurableReport};

#[derive(Default)]
pub struct Errands {
    /// The name to delete, if that is the errand.
    waiting: BTreeMap<u32, Option<String>>,
    last_token: u32,
    /// The answer that is coming. The broker finishes one before it starts the next.
    listed: Vec<Durable>,
}

impl Errands {
    #[inline]
    pub fn is_awaited(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Gives the token.
    pub fn add(&mut self, delete: Option<&str>) -> u32 {
        self.last_token = self.last_token.wrapping_add(1);
        self.waiting.insert(self.last_token, delete.map(Into::into));
        self.last_token
    }

    pub fn frame(token: u32, delete: Option<&str>) -> ClientFrame<'_> {
        delete.map_or(ClientFrame::ListDurables { token }, |name| ClientFrame::DeleteDurable { token, name })
    }

    /// Appends the frames of those that were made without a connection.
    pub fn encode(&self, out: &mut Vec<u8>) {
        self.waiting.iter().for_each(|(&token, delete)| Self::frame(token, delete.as_deref()).encode(out));
    }

    pub fn list(&mut self, DurableReport { name, pattern, waiting, waiting_bytes, unsettled }: DurableReport<'_>) {
        if self.is_awaited() {
            self.listed.push(Durable { name: name.into(), pattern: pattern.into(), waiting, waiting_bytes, unsettled });
        }
    }

    pub fn finish(&mut self, token: u32, outcome: Result<(), RequestError>, notices: &mut Notices) {
        let listed = std::mem::take(&mut self.listed);
        notices.extend(self.waiting.remove(&token).map(|_| Notice::Done(token, outcome.map(|()| listed))));
    }

    pub fn fail_all(&mut self, error: &RequestError, notices: &mut Notices) {
        while let Some(&token) = self.waiting.keys().next() {
            self.finish(token, Err(error.clone()), notices);
        }
    }
}
