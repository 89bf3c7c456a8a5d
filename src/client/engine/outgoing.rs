//! Owns the send buffer, and tracks which of the sent messages and dispositions the broker has confirmed.
//!
//! Transient messages are numbered from 1, through all of a client's connections:
//!
//! ```text
//! confirmed or in doubt    | given to the transport | in the buffer
//!                   settled^                    sent^      published^
//! ```
//!
//! A transient message is never sent twice. Persistent messages, acknowledgements and rejections are sent again
//! until the broker confirms them.

use std::collections::VecDeque;
use std::mem;

use super::dispositions::{Dispositions, Settlement};
use super::unanswered::Unanswered;
use super::{Notice, Notices};
use crate::client::{Closed, Disconnect, FlushError, Refused, StoreError, Stored};
use crate::message::Draft;
use crate::wire::native::{ClientFrame, Head, encode_lossy_publish, encode_publish};

/// Once this many dispositions are covered by no flush, the client flushes at once, to bound its memory.
const MAX_UNCOVERED_DISPOSITIONS: u64 = 32 * 1024;

/// A failure of published messages or of dispositions, which a flush reports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    /// The fault's number among the client's faults, counted from 1.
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
    unanswered: Unanswered,
    pub dispositions: Dispositions,
    flushes: VecDeque<Flush>,
    last_token: u32,
    latest_fault: Option<Fault>,
}

struct Flush {
    token: u32,
    /// How many transient messages were published before the flush.
    published: u64,
    /// How many dispositions were given before the flush.
    dispositions: u64,
    /// The sequence number of the first persistent message after the flush.
    sequence: u64,
    /// The serial of the latest fault that the caller knows of, or `None` if the client flushes by itself and nobody
    /// waits.
    reported: Option<u64>,
}

impl Outgoing {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty() && !self.dispositions.has_unsent()
    }

    /// Whether another message may be buffered. Unanswered persistent messages may take eight buffers' worth, so that
    /// publishing goes on while the broker syncs.
    #[inline]
    pub fn has_room(&self, send_buffer: usize) -> bool {
        self.buffer.len() < send_buffer && self.unanswered.has_room(send_buffer.saturating_mul(8))
    }

    pub fn next_number(&self) -> u64 {
        self.published + 1
    }

    pub fn sent(&self) -> u64 {
        self.sent
    }

    /// Whether there are transient messages or dispositions that no flush covers.
    pub fn needs_flush(&self) -> bool {
        self.published > self.flushes.back().map_or(self.settled, |flush| flush.published)
            || self.uncovered_dispositions() > 0
    }

    pub fn needs_flush_now(&self) -> bool {
        self.uncovered_dispositions() >= MAX_UNCOVERED_DISPOSITIONS
    }

    fn uncovered_dispositions(&self) -> u64 {
        self.dispositions.total()
            - self.flushes.back().map_or(self.dispositions.confirmed(), |flush| flush.dispositions)
    }

    pub fn is_flushing(&self) -> bool {
        !self.flushes.is_empty()
    }

    /// Whether the broker has yet to answer something that closing must wait for.
    pub fn is_unfinished(&self) -> bool {
        self.is_flushing() || !self.unanswered.is_empty()
    }

    /// Whether the application waits for a flush, or for a persistent message's answer.
    #[inline]
    pub fn is_awaited(&self) -> bool {
        !self.unanswered.is_empty() || self.flushes.iter().any(|flush| flush.reported.is_some())
    }

    #[inline]
    pub fn publish(&mut self, draft: &Draft<'_>) {
        encode_publish(draft, &mut self.buffer);
        self.published += 1;
    }

    #[inline]
    pub fn publish_lossy(&mut self, draft: &Draft<'_>) {
        encode_lossy_publish(draft, &mut self.buffer);
        self.published += 1;
    }

    /// Buffers a persistent message, and returns its sequence number.
    #[inline]
    pub fn store(&mut self, draft: &Draft<'_>) -> u64 {
        self.unanswered.add(draft, &mut self.buffer)
    }

    /// Buffers a frame that carries no message, behind all the dispositions so far.
    pub fn control(&mut self, frame: ClientFrame<'_>) {
        self.dispositions.encode(&mut self.buffer);
        frame.encode(&mut self.buffer);
    }

    pub fn flush(&mut self, reported: Option<u64>) -> u32 {
        let token = self.last_token.wrapping_add(1);
        self.last_token = token;
        self.control(ClientFrame::Flush { token });
        let (published, dispositions, sequence) =
            (self.published, self.dispositions.total(), self.unanswered.next_sequence());
        self.flushes.push_back(Flush { token, published, dispositions, sequence, reported });
        token
    }

    /// Exchanges the buffer for an empty one.
    pub fn swap(&mut self, empty: &mut Vec<u8>) {
        self.dispositions.encode(&mut self.buffer);
        mem::swap(&mut self.buffer, empty);
        self.sent = self.published;
        self.unanswered.mark_sent();
    }

    /// Handles the broker's answer to a flush. Returns the dispositions that are now committed.
    pub fn flushed(&mut self, token: u32, notices: &mut Notices) -> impl Iterator<Item = Settlement> {
        let mut dispositions = 0;
        if self.flushes.front().is_some_and(|flush| flush.token == token)
            && let Some(flush) = self.flushes.pop_front()
        {
            (self.settled, dispositions) = (self.settled.max(flush.published), flush.dispositions);
            notices.extend(flush.notice(self.latest_fault.as_ref()));
        }
        self.dispositions.confirm(dispositions)
    }

    /// Notes the refusal of this connection's `nth` transient message, and gives that message's number.
    pub fn refused(&mut self, nth: u64, error: Refused) -> u64 {
        self.record(FlushError::Refused(error));
        self.connection_start.saturating_add(nth)
    }

    /// Handles the broker's answer to a persistent message. Returns whether that message was still unanswered.
    #[inline]
    pub fn answered(&mut self, sequence: u64, outcome: Result<Stored, Refused>, notices: &mut Notices) -> bool {
        let is_awaited = self.unanswered.answer(sequence);
        if is_awaited {
            if let Err(error) = &outcome {
                self.record(FlushError::Refused(error.clone()));
            }
            notices.push_back(Notice::Stored(sequence, outcome.map_err(StoreError::Refused)));
        }
        is_awaited
    }

    /// Fills the buffer for a new connection with `first`, then what must be sent again, and then what was waiting.
    pub fn start_connection(&mut self, first: &[u8]) {
        self.connection_start = self.sent;
        let waiting = mem::replace(&mut self.buffer, first.to_vec());
        self.dispositions.encode_again(&mut self.buffer);
        self.unanswered.to_resend().for_each(|frame| self.buffer.extend_from_slice(frame));
        let mut rest = &waiting[..];
        while let Ok(Some(head)) = Head::peek(rest) {
            let (frame, after) = rest.split_at(head.size);
            // Only unsent messages are kept. Other frames were about the old connection, or are encoded again here.
            let is_new = match ClientFrame::decode(head.kind, &frame[Head::SIZE..]) {
                Ok(ClientFrame::Store { sequence, .. }) => self.unanswered.is_unsent(sequence),
                other => matches!(other, Ok(ClientFrame::Publish(_))),
            };
            if is_new {
                self.buffer.extend_from_slice(frame);
            }
            rest = after;
        }
        self.flushes.iter().for_each(|flush| ClientFrame::Flush { token: flush.token }.encode(&mut self.buffer));
    }

    /// Reports the unconfirmed transient messages that the transport was given as a fault. They are not sent again,
    /// since any of them may have arrived.
    pub fn end_connection(&mut self, reason: &Disconnect, notices: &mut Notices) {
        if self.sent > self.settled {
            self.record(FlushError::Unconfirmed { count: self.sent - self.settled, reason: reason.clone() });
            self.settled = self.sent;
        }
        self.answer_offline(notices);
    }

    /// Reports all that is unconfirmed or unsent as a fault, because the client is closing.
    pub fn abandon(&mut self, cause: &Closed, notices: &mut Notices) {
        let unanswered = self.unanswered.give_up();
        let count = self.published - self.settled + unanswered.len() as u64;
        if self.dispositions.confirm(self.dispositions.total()).count() > 0 {
            self.record(FlushError::AcksLost);
        }
        if count > 0 {
            self.record(FlushError::Abandoned { count, cause: cause.clone() });
        }
        notices.extend(unanswered.into_iter().map(|it| Notice::Stored(it, Err(StoreError::Unanswered(cause.clone())))));
        (self.buffer, self.sent, self.settled) = (Vec::new(), self.published, self.published);
        self.answer_offline(notices);
    }

    /// Answers the flushes that need no connection, because they must fail or have nothing to confirm.
    pub fn answer_offline(&mut self, notices: &mut Notices) {
        let fault = self.latest_fault.as_ref();
        self.flushes.retain(|flush| {
            let is_covered = flush.published <= self.settled
                && flush.dispositions <= self.dispositions.confirmed()
                && flush.sequence <= self.unanswered.floor();
            let decided = is_covered || flush.unreported(fault).is_some();
            if decided {
                notices.extend(flush.notice(fault));
            }
            !decided
        });
        if self.published == self.sent && self.unanswered.is_empty() {
            self.buffer.clear();
        }
    }

    pub fn record(&mut self, error: FlushError) {
        let serial = self.latest_fault.as_ref().map_or(1, |fault| fault.serial + 1);
        self.latest_fault = Some(Fault { serial, error });
    }
}

impl Flush {
    /// Returns the fault if the flush's caller has not yet been told of it.
    fn unreported<'a>(&self, fault: Option<&'a Fault>) -> Option<&'a Fault> {
        fault.filter(|fault| self.reported.is_some_and(|reported| fault.serial > reported))
    }

    fn notice(&self, fault: Option<&Fault>) -> Option<Notice> {
        self.reported.map(|_| Notice::Flushed(self.token, self.unreported(fault).cloned().map_or(Ok(()), Err)))
    }
}
