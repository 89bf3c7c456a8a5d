//! A worker owns the jobs that it holds. It finishes or retries each after a while, and has flushes confirm that.

use std::mem;
use std::task::Poll;

use fastrand::Rng;

use super::ledger::{Ledger, Order, STUCK, TIMED, Ticket};
use crate::client::SubscriptionId;
use crate::client::engine::{Interest, Notice};
use crate::message::Disposition;
use crate::simulator::peer::Peer;
use crate::wire::native::FilterKind;

/// The family of all the jobs' subjects, which is also the name of the workers' durable and of the stream.
pub const FAMILY: &str = "jobs";

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Stage {
    /// The workers retry some jobs.
    #[default]
    Failing,
    /// They finish every job but those with the stuck key.
    Finishing,
    /// They finish those too.
    Unstuck,
}

struct Hold {
    ticket: Ticket,
    order: Order,
    message: u64,
    /// The connection on which the job has come, unless the loss of an earlier one may have given the job back already.
    wire: Option<usize>,
    until: u64,
}

/// It has a job that the worker has let go of, with the disposition and the time of that.
type Settled = (Hold, Disposition, u64);

pub struct Worker {
    pub peer: Peer,
    pub is_subscribed: bool,
    subscription: SubscriptionId,
    holds: Vec<Hold>,
    settled: Vec<Settled>,
    flush: Option<(u32, Vec<Settled>)>,
}

impl Worker {
    /// Its one subscription shares a durable with the other workers', and takes the family's queue messages too.
    pub fn new(mut peer: Peer, rng: &mut Rng) -> Self {
        // The stuck job may take up one place in any worker's prefetch.
        let (interest, prefetch) = (Interest::new(FilterKind::Pattern, FAMILY, None), rng.choice([2, 5, 100]).unwrap());
        let subscription = peer.engine.subscribe(interest.unwrap().settling(Some(FAMILY), prefetch).unwrap()).unwrap();
        Self { peer, is_subscribed: false, subscription, holds: Vec::new(), settled: Vec::new(), flush: None }
    }

    pub fn is_idle(&self) -> bool {
        self.holds.is_empty() && self.settled.is_empty() && self.flush.is_none()
    }

    /// Call it each time that the peer has been driven, so that it knows on which connection each thing has come.
    pub fn step(&mut self, ledger: &mut Ledger, stage: Stage, rng: &mut Rng) {
        let now = ledger.clocks().time;
        while let Poll::Ready(Some(batch)) = self.peer.engine.read(self.subscription) {
            for message in batch {
                let (ticket, order) = ledger.on_delivery(&message);
                let until = now + rng.u64(..if order.subject == TIMED { 300 } else { 40 });
                let message = message.id().unwrap();
                let wire = self.peer.wire().filter(|&wire| !self.has_stale_disposition(message, wire));
                self.holds.push(Hold { ticket, order, message, wire, until });
            }
        }
        self.take_notices(ledger);
        let is_done = |it: &mut Hold| it.until <= now && (it.order.key != Some(STUCK) || stage == Stage::Unstuck);
        for hold in self.holds.extract_if(.., is_done) {
            let may_fail = stage == Stage::Failing && hold.order.subject != TIMED;
            let disposition = match rng.u8(..8) {
                0 if may_fail => Disposition::Retry,
                1 if may_fail => Disposition::RetryAfter(rng.choice([0, 400, 1200]).unwrap()),
                _ => Disposition::Ack,
            };
            if disposition == Disposition::Ack {
                ledger.on_ack(hold.ticket);
            }
            self.peer.engine.settle(self.subscription, hold.message, disposition);
            self.settled.push((hold, disposition, now));
        }
        if self.flush.is_none() && !self.settled.is_empty() {
            self.flush = Some((self.peer.engine.flush(0), mem::take(&mut self.settled)));
        }
    }

    /// A retry names only its message, so one that is meant for a delivery on a lost connection may hit the next.
    fn has_stale_disposition(&self, message: u64, wire: usize) -> bool {
        let mut unconfirmed = self.settled.iter().chain(self.flush.iter().flat_map(|(_, settled)| settled));
        unconfirmed.any(|(hold, ..)| hold.message == message && hold.wire != Some(wire))
    }

    fn take_notices(&mut self, ledger: &mut Ledger) {
        while let Some(notice) = self.peer.engine.next_notice() {
            match notice {
                Notice::Subscribed(_, outcome) => self.is_subscribed = outcome.map(|()| true).unwrap(),
                Notice::Flushed(token, outcome) => {
                    outcome.unwrap();
                    let (_, settled) = self.flush.take_if(|flush| flush.0 == token).unwrap();
                    // A lost connection has given its jobs back already, so a retry of one of those has done nothing.
                    for (hold, disposition, at) in settled {
                        if hold.wire.is_some() && hold.wire == self.peer.wire() {
                            ledger.on_confirmed(hold.ticket, disposition, at);
                        }
                    }
                }
                _ => {}
            }
        }
    }
}
