//! The send buffer, and what is known of the fate of the messages that left it.
//!
//! Messages are numbered from 1, through all of a client's connections:
//!
//! ```text
//! confirmed or written off | given to the transport | in the buffer
//!                   settled^                    sent^      published^
//! ```

use std::collections::VecDeque;
use std::mem;

use super::{Notice, Notices};
use crate::client::{Closed, Disconnect, FlushError, Refused};
use crate::message::Draft;
use crate::wire::native::{ClientFrame, Head, encode_publish};

/// Something that went wrong with published messages.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    /// Counts a client's faults from 1.
    pub serial: u64,
    pub error: FlushError,
}

#[derive(Default)]
pub struct Outgoing {
    /// Whole frames, none of which any transport has seen.
    buffer: Vec<u8>,
    published: u64,
    sent: u64,
    settled: u64,
    /// What `sent` was when this connection began, since the broker numbers messages from there.
    connection_start: u64,
    flushes: VecDeque<Flush>,
    last_token: u32,
    latest_fault: Option<Fault>,
}

struct Flush {
    token: u32,
    /// The last message before it.
    covers: u64,
    /// The latest fault that its caller knows of; `None` if it is the client's own, and nobody waits for it.
    reported: Option<u64>,
}

impl Outgoing {
    /// The bytes in the buffer.
    #[inline]
    pub fn len(&self) -> usize {
        self.buffer.len()
    }

    pub fn next_number(&self) -> u64 {
        self.published + 1
    }

    pub fn sent(&self) -> u64 {
        self.sent
    }

    /// Whether there are messages that no flush covers.
    pub fn needs_flush(&self) -> bool {
        self.published > self.flushes.back().map_or(self.settled, |flush| flush.covers)
    }

    pub fn is_flushing(&self) -> bool {
        !self.flushes.is_empty()
    }

    /// Whether the application waits for a flush.
    pub fn is_awaited(&self) -> bool {
        self.flushes.iter().any(|flush| flush.reported.is_some())
    }

    #[inline]
    pub fn publish(&mut self, draft: &Draft<'_>) {
        encode_publish(draft, &mut self.buffer);
        self.published += 1;
    }

    pub fn control(&mut self, frame: ClientFrame<'_>) {
        frame.encode(&mut self.buffer);
    }

    pub fn flush(&mut self, reported: Option<u64>) -> u32 {
        let token = self.last_token.wrapping_add(1);
        self.last_token = token;
        self.control(ClientFrame::Flush { token });
        self.flushes.push_back(Flush { token, covers: self.published, reported });
        token
    }

    /// Exchanges the buffer for an empty one.
    pub fn swap(&mut self, empty: &mut Vec<u8>) {
        mem::swap(&mut self.buffer, empty);
        self.sent = self.published;
    }

    pub fn flushed(&mut self, token: u32, notices: &mut Notices) {
        if self.flushes.front().is_some_and(|flush| flush.token == token)
            && let Some(flush) = self.flushes.pop_front()
        {
            self.settled = flush.covers;
            notices.extend(flush.notice(self.latest_fault.as_ref()));
        }
    }

    /// Notes the refusal of this connection's `nth` message, and gives that message's number.
    pub fn refused(&mut self, nth: u64, error: Refused) -> u64 {
        self.record(FlushError::Refused(error));
        self.connection_start.saturating_add(nth)
    }

    /// Puts `first` ahead of what was buffered for a new connection.
    pub fn start_connection(&mut self, first: &[u8]) {
        self.connection_start = self.sent;
        let waiting = mem::replace(&mut self.buffer, first.to_vec());
        let mut rest = &waiting[..];
        while let Ok(Some(head)) = Head::peek(rest) {
            let (frame, after) = rest.split_at(head.size);
            // Other frames were about the old connection. An answer to a flush that is settled does no harm.
            if let Ok(ClientFrame::Publish(_) | ClientFrame::Flush { .. }) =
                ClientFrame::decode(head.kind, &frame[Head::SIZE..])
            {
                self.buffer.extend_from_slice(frame);
            }
            rest = after;
        }
    }

    /// Writes off what the transport was given. It is never sent again, since any part of it may have arrived.
    pub fn end_connection(&mut self, reason: &Disconnect, notices: &mut Notices) {
        if self.sent > self.settled {
            self.record(FlushError::Unconfirmed { count: self.sent - self.settled, reason: reason.clone() });
            self.settled = self.sent;
        }
        self.answer_offline(notices);
    }

    /// Writes off everything.
    pub fn abandon(&mut self, cause: &Closed, notices: &mut Notices) {
        if self.published > self.settled {
            self.record(FlushError::Abandoned { count: self.published - self.settled, cause: cause.clone() });
        }
        (self.buffer, self.sent, self.settled) = (Vec::new(), self.published, self.published);
        self.answer_offline(notices);
    }

    /// Answers the flushes that a connection could add nothing to: those that must fail, or have nothing to confirm.
    pub fn answer_offline(&mut self, notices: &mut Notices) {
        let fault = self.latest_fault.as_ref();
        self.flushes.retain(|flush| {
            let decided = flush.covers <= self.settled || flush.news(fault).is_some();
            if decided {
                notices.extend(flush.notice(fault));
            }
            !decided
        });
        if self.published == self.sent {
            self.buffer.clear();
        }
    }

    fn record(&mut self, error: FlushError) {
        let serial = self.latest_fault.as_ref().map_or(1, |fault| fault.serial + 1);
        self.latest_fault = Some(Fault { serial, error });
    }
}

impl Flush {
    /// The fault, if the caller has yet to hear of it.
    fn news<'a>(&self, fault: Option<&'a Fault>) -> Option<&'a Fault> {
        fault.filter(|fault| self.reported.is_some_and(|reported| fault.serial > reported))
    }

    fn notice(&self, fault: Option<&Fault>) -> Option<Notice> {
        self.reported.map(|_| Notice::Flushed(self.token, self.news(fault).cloned().map_or(Ok(()), Err)))
    }
}
