//! Tracks the pending requests that the broker itself answers, such as listing durables. Each is identified by a token.

use std::collections::BTreeMap;

use super::{Interest, Notice, Notices};
use crate::client::{Durable, RequestError};
use crate::wire::native::{ClientFrame, DurableReport};

pub enum AdminRequest {
    ListDurables,
    DeleteDurable(String),
    ForgetLastValues(Interest),
}

impl AdminRequest {
    pub(super) fn frame(&self, token: u32) -> ClientFrame<'_> {
        match self {
            Self::ListDurables => ClientFrame::ListDurables { token },
            Self::DeleteDurable(name) => {
                // The name is cut to fit in a control frame. No durable has such a long name, so the broker still
                // refuses it.
                ClientFrame::DeleteDurable { token, name: &name[..name.floor_char_boundary(1024)] }
            }
            Self::ForgetLastValues(interest) => interest.forget_frame(token),
        }
    }
}

#[derive(Default)]
pub struct AdminRequests {
    waiting: BTreeMap<u32, AdminRequest>,
    last_token: u32,
    /// The durables of the listing that is arriving. The broker finishes one listing before it starts the next.
    listed: Vec<Durable>,
}

impl AdminRequests {
    #[inline]
    pub fn is_awaited(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Registers a request, and returns its token and the frame to send.
    pub fn add(&mut self, request: AdminRequest) -> (u32, ClientFrame<'_>) {
        self.last_token = self.last_token.wrapping_add(1);
        (self.last_token, self.waiting.entry(self.last_token).or_insert(request).frame(self.last_token))
    }

    /// Appends the frames of all pending requests, which were made while there was no connection.
    pub fn encode(&self, out: &mut Vec<u8>) {
        self.waiting.iter().for_each(|(&token, request)| request.frame(token).encode(out));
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
