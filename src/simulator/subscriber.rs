//! This module owns the native subscribers, which consume and check each message as it arrives.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::task::Poll;

use fastrand::Rng;

use super::peer::Peer;
use super::publisher::{Model, Stamp};
use crate::client::engine::{Interest, Notice};
use crate::client::{Message, SubscriptionId};
use crate::message::Disposition;
use crate::wire::native::FilterKind;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It is the only subscriber of its durable, so it must see every message once, and in order.
    Sole,
    /// It shares a queue with others.
    Worker,
    /// It retries or rejects every message.
    Failing,
    /// It gets what is published while it is online.
    Listener,
}

pub struct Subscriber {
    pub peer: Peer,
    pub pattern: &'static str,
    pub role: Role,
    /// It holds every persistent message that any of the subscriber's processes has seen.
    pub seen: BTreeSet<Stamp>,
    pub seen_plain: BTreeSet<Stamp>,
    /// Its next connection may be to a node that does not know what it has had, so the order holds only within one.
    pub is_in_cluster: bool,
    /// A flush has confirmed the acknowledgements of these messages.
    done: BTreeSet<Stamp>,
    process: Process,
}

/// It holds what a subscriber forgets when it restarts.
#[derive(Default)]
struct Process {
    subscription: Option<SubscriptionId>,
    is_subscribed: bool,
    /// It is false if the connection of an earlier process may still hold earlier messages.
    is_ordered: bool,
    seen: BTreeSet<Stamp>,
    latest: BTreeMap<(u8, &'static str), u32>,
    /// It has the latest plain message from each publishing connection, by the wire that the order holds for.
    latest_plain: BTreeMap<(u64, Option<usize>), Stamp>,
    unsettled: VecDeque<(u64, Option<Stamp>)>,
    acked: Vec<Stamp>,
    flush: Option<(u32, Vec<Stamp>)>,
}

impl Subscriber {
    pub fn new(peer: Peer, pattern: &'static str, role: Role) -> Self {
        let process = Process { is_ordered: role == Role::Sole && pattern != "dead", ..Process::default() };
        let (seen, seen_plain, is_in_cluster, done) = Default::default();
        Self { peer, pattern, role, seen, seen_plain, is_in_cluster, done, process }
    }

    pub fn restart(&mut self, peer: Peer, is_ordered: bool) {
        (self.peer, self.process) =
            (peer, Process { is_ordered: is_ordered && self.process.is_ordered, ..Process::default() });
    }

    pub fn is_subscribed(&self) -> bool {
        self.process.is_subscribed
    }

    /// Whether the broker has confirmed a disposition on all that it has seen.
    pub fn is_settled(&self) -> bool {
        self.process.unsettled.is_empty() && self.process.acked.is_empty() && self.process.flush.is_none()
    }

    /// Subscribes if it has not yet, and takes the client's notices.
    pub fn subscribe_and_poll(&mut self, rng: &mut Rng) {
        let process = &mut self.process;
        process.subscription.get_or_insert_with(|| {
            let interest = Interest::new(FilterKind::Pattern, self.pattern, None).unwrap();
            let prefetch = rng.choice([1, 3, 20, 1000]).unwrap();
            let durable = (self.role == Role::Sole).then_some(self.pattern);
            self.peer.engine.subscribe(interest.settling(durable, prefetch).unwrap()).unwrap()
        });
        while let Some(notice) = self.peer.engine.next_notice() {
            match notice {
                Notice::Subscribed(_, outcome) => process.is_subscribed = outcome.map(|()| true).unwrap(),
                Notice::Flushed(token, outcome) => {
                    outcome.unwrap();
                    self.done.extend(process.flush.take_if(|flush| flush.0 == token).unwrap().1);
                }
                _ => {}
            }
        }
    }

    /// Checks the messages that have arrived, and settles some of them. `counts_hold` is false once the disk has been full.
    pub fn consume(&mut self, model: &Model, counts_hold: bool, rng: &mut Rng) -> bool {
        let Some(id) = self.process.subscription else { return false };
        while let Poll::Ready(Some(batch)) = self.peer.engine.read(id) {
            batch.for_each(|message| self.see(&message, model, counts_hold));
        }
        let (had_work, process) = (!self.process.unsettled.is_empty(), &mut self.process);
        for _ in 0..rng.usize(..=process.unsettled.len()) {
            let index = if rng.u8(..8) == 0 { rng.usize(..process.unsettled.len()) } else { 0 };
            let (message, stamp) = process.unsettled.remove(index).unwrap();
            let disposition = if self.role == Role::Failing {
                rng.choice([Disposition::Retry, Disposition::Retry, Disposition::Reject]).unwrap()
            } else {
                Disposition::Ack
            };
            self.peer.engine.settle(id, message, disposition);
            process.acked.extend(stamp.filter(|_| disposition.is_final()));
        }
        if process.flush.is_none() && !process.acked.is_empty() && rng.u8(..4) == 0 {
            process.flush = Some((self.peer.engine.flush(0), std::mem::take(&mut process.acked)));
        }
        had_work
    }

    fn see(&mut self, message: &Message, model: &Model, counts_hold: bool) {
        let ((stamp, sent), process, who) = (model.identify(message), &mut self.process, self.pattern);
        process.unsettled.extend(message.id().map(|id| (id, sent.is_persistent.then_some(stamp))));
        if !sent.is_persistent && message.id().is_none() {
            self.seen_plain.insert(stamp);
            let wire = self.peer.wire().filter(|_| self.is_in_cluster);
            let earlier = process.latest_plain.insert((message.publisher().0, wire), stamp);
            assert!(earlier < Some(stamp), "for {who}, the plain message {stamp:?} was overtaken by {earlier:?}");
        }
        if !sent.is_persistent {
            return;
        }
        assert_ne!(sent.answer, Some(false), "{who} got {stamp:?}, which was refused");
        assert!(process.seen.insert(stamp) || self.role == Role::Failing, "{who} got {stamp:?} twice");
        assert!(!self.done.contains(&stamp), "{who} got {stamp:?} after its acknowledgement was confirmed");
        assert!(
            self.seen.insert(stamp) || message.is_redelivery() || !counts_hold,
            "{who} got {stamp:?} again, unmarked"
        );
        let earlier = process.latest.insert((stamp.0, sent.subject), stamp.1);
        assert!(!process.is_ordered || earlier < Some(stamp.1), "{who} got {stamp:?} after {earlier:?}");
    }
}
