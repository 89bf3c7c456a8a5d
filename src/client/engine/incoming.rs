//! The engine's input: it splits the broker's bytes into frames, and acts on each.

use std::mem;
use std::time::Instant;

use bytes::Bytes;

use super::Engine;
use super::link::Phase;
use super::subscriptions::INBOX;
use crate::client::{ConnectionId, Disconnect, Event, Message, Refused, RequestError, Stored, SubscriptionId};
use crate::message::{Delivery, MAX_OVERHEAD, MAX_PAYLOAD, MAX_UNANSWERED, Message as Encoded};
use crate::wire::native::{BrokerFrame, Head, MAX_CONTROL_LEN, Refusal, VERSION};

/// The most capacity that the buffer for split frames keeps while it is empty.
const PARTIAL_KEPT: usize = 64 * 1024;

impl Engine {
    /// Takes bytes as they arrive; a frame may be split anywhere.
    pub fn receive(&mut self, now: Instant, bytes: &[u8]) {
        if !matches!(self.phase, Phase::Greeting { .. } | Phase::Online { .. }) {
            return;
        }
        let outcome = self.take_frames(now, bytes);
        self.subscriptions.report_missed(&mut self.notices);
        while let Some(id) = self.subscriptions.next_at_gap() {
            self.unsubscribe(id);
        }
        if let Err(reason) = outcome {
            self.failed(now, reason);
        } else if self.closing && !self.outgoing.is_unfinished() {
            self.abort();
        }
        let listening = self.wants_input();
        if let Phase::Online { timers, .. } = &mut self.phase {
            timers.heard(now, listening);
        }
    }

    /// Reads whole frames in place, and copies only a frame that is split between two reads.
    fn take_frames(&mut self, now: Instant, mut bytes: &[u8]) -> Result<(), Disconnect> {
        while !self.partial.is_empty() && !bytes.is_empty() {
            let mut partial = mem::take(&mut self.partial);
            let wanted = self.head(&partial)?.map_or(Head::SIZE, |head| head.size) - partial.len();
            let (more, rest) = bytes.split_at(wanted.min(bytes.len()));
            partial.extend_from_slice(more);
            bytes = rest;
            if self.take_frame(now, &partial)?.is_some() {
                partial.clear();
                partial.shrink_to(PARTIAL_KEPT);
            }
            self.partial = partial;
        }
        while let Some(size) = self.take_frame(now, bytes)? {
            bytes = &bytes[size..];
        }
        self.partial.extend_from_slice(bytes);
        Ok(())
    }

    /// Acts on the frame at the start of `bytes` and gives its size, if it is all there.
    #[inline]
    fn take_frame(&mut self, now: Instant, bytes: &[u8]) -> Result<Option<usize>, Disconnect> {
        let Some(head) = self.head(bytes)? else { return Ok(None) };
        let Some(body) = head.body(bytes) else { return Ok(None) };
        self.act_on(now, BrokerFrame::decode(head.kind, body).map_err(violation)?)?;
        Ok(Some(head.size))
    }

    /// Reads a frame's head, and checks its size before any more of the frame is buffered.
    #[inline]
    fn head(&self, bytes: &[u8]) -> Result<Option<Head>, Disconnect> {
        // The broker's present limit is not used, since a stored message may be from a time when it was higher.
        let room_for_message = if self.is_online() { MAX_PAYLOAD + MAX_OVERHEAD } else { 0 };
        match Head::peek(bytes).map_err(violation)? {
            Some(head) if head.size.saturating_sub(room_for_message) > 4 + MAX_CONTROL_LEN => match self.is_online() {
                true => Err(violation(format_args!("a frame of {} bytes is over every broker's limit", head.size))),
                false => Err(violation(format_args!("it began with \"{}\"", bytes[..Head::SIZE].escape_ascii()))),
            },
            head => Ok(head),
        }
    }

    #[inline]
    fn act_on(&mut self, now: Instant, frame: BrokerFrame<'_>) -> Result<(), Disconnect> {
        match frame {
            BrokerFrame::Closing { reason, text, nodes } => {
                self.dialer.learn(nodes);
                return Err(Disconnect::Broker { reason, text: text.into() });
            }
            BrokerFrame::Welcome(_) if self.is_online() => return Err(violation("WELCOME came twice")),
            BrokerFrame::Welcome(welcome) if welcome.version != VERSION => {
                return Err(violation(format_args!("version {} was not offered", welcome.version)));
            }
            BrokerFrame::Welcome(welcome) => self.welcomed(now, welcome),
            _ if !self.is_online() => return Err(violation("it did not begin with WELCOME")),
            BrokerFrame::Message { id, publisher, delivery, message } => {
                self.deliver(SubscriptionId(id), publisher, delivery, Encoded::parse(message).map_err(violation)?);
            }
            BrokerFrame::Subscribed { id } => {
                self.subscriptions.confirmed(SubscriptionId(id), &mut self.notices);
                self.announce();
            }
            BrokerFrame::Unsubscribed { id } => {
                self.subscriptions.end(SubscriptionId(id), &mut self.notices);
                self.announce();
            }
            BrokerFrame::Flushed { token } => {
                self.outgoing.flushed(token, &mut self.notices).for_each(|it| self.subscriptions.forget_message(&it));
            }
            BrokerFrame::Stored { first, count, backlogs, is_unroutable } => {
                for sequence in (first..=u64::MAX).take(count.min(MAX_UNANSWERED as u32) as usize) {
                    self.outgoing.answered(sequence, Ok(Stored { backlogs, is_unroutable }), &mut self.notices);
                }
            }
            BrokerFrame::CaughtUp { id } => self.subscriptions.caught_up(SubscriptionId(id), &mut self.notices),
            BrokerFrame::Durable(report) => self.admin_requests.list(report),
            BrokerFrame::Done { token } => self.admin_requests.finish(token, Ok(()), &mut self.notices),
            BrokerFrame::Missed { id, count, is_discarded } => {
                self.subscriptions.miss(SubscriptionId(id), count, is_discarded)
            }
            BrokerFrame::NoResponders { reply, .. } => self.answer(reply.as_bytes(), Err(RequestError::NoResponders)),
            BrokerFrame::Refused { what, code, text } => self.refused(what, Refused { code, text: text.into() }),
            BrokerFrame::Lost { count } => self.emit(Event::Lost { count: count.into() }),
            BrokerFrame::Heartbeat => {}
        }
        Ok(())
    }

    #[inline]
    fn deliver(&mut self, id: SubscriptionId, publisher: ConnectionId, delivery: Delivery, message: Encoded<'_>) {
        if id == INBOX {
            let answer = Message::trusted(publisher, delivery, Bytes::copy_from_slice(message.as_bytes()));
            self.answer(message.address().as_bytes(), Ok(answer));
        } else if let Some(again) = self.subscriptions.deliver(id, publisher, delivery, message, &mut self.notices) {
            self.outgoing.dispositions.push(again);
        }
    }

    fn answer(&mut self, reply: &[u8], outcome: Result<Message, RequestError>) {
        if let Some(number) = self.requests.number_in(reply) {
            self.requests.complete(number, outcome, &mut self.notices);
        }
    }

    fn refused(&mut self, what: Refusal, error: Refused) {
        match what {
            Refusal::Publish { number } => {
                let number = self.outgoing.refused(number, error.clone());
                self.requests.complete(number, Err(RequestError::Refused(error.clone())), &mut self.notices);
                self.emit(Event::Refused { subscription: None, error });
            }
            Refusal::Store { sequence } => {
                if self.outgoing.answered(sequence, Err(error.clone()), &mut self.notices) {
                    self.emit(Event::Refused { subscription: None, error });
                }
            }
            Refusal::Request { token } => {
                self.admin_requests.finish(token, Err(RequestError::Refused(error)), &mut self.notices)
            }
            Refusal::Subscribe { id } if id == INBOX.0 => {
                // The next request subscribes to the inbox again.
                self.subscriptions.remove(INBOX);
                self.requests.fail_through(u64::MAX, RequestError::Refused(error), &mut self.notices);
            }
            Refusal::Subscribe { id } => self.subscriptions.refused(SubscriptionId(id), error, &mut self.notices),
        }
        self.announce();
    }
}

#[cold]
fn violation(what: impl ToString) -> Disconnect {
    Disconnect::Protocol(what.to_string())
}
