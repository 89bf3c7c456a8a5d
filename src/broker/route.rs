//! A message's path: to its owner, through the partition if it needs that, and on to its subscribers' shards.

use std::mem;
use std::sync::Arc;

use super::state::Broker;
use crate::address::Subject;
use crate::context::{Context, Counter, Role};
use crate::mesh::stream::Deliveries;
use crate::mesh::{AckMode, Hop, Sequence, ToShard, ToSubscriptions, Transit};
use crate::message::schedule::{Request, Schedule};
use crate::message::stored::Refusal;
use crate::message::{ConnectionId, Draft, Message, MessageRef, Notes, stream_schedule};
use crate::partition::{Forward, Publish};
use crate::placement::{ShardId, ShardSet};
use crate::routing::RequestTag;

/// Whether a message that goes to this many homes is shared among them, so that it reaches each other node only once.
#[inline(always)]
fn is_shared(cx: &Context, homes: impl FnOnce() -> usize) -> bool {
    cx.role == Role::Owner && homes() > 1
}

#[inline(always)]
fn send_copy(cx: &mut Context, is_shared: bool, (to, hop): (ShardId, Hop), message: &MessageRef<'_>) {
    if is_shared { cx.mesh.send_shared(to, hop, message.share()) } else { cx.mesh.send_message(to, hop, message) }
}

impl Broker {
    /// Says whether the message may still be on its way. If this shard is the owner, the message is not copied.
    #[inline(always)]
    pub(super) fn send_to_owner(
        &mut self,
        owner: ShardId,
        ack: AckMode,
        sequence: Sequence,
        message: &MessageRef<'_>,
    ) -> bool {
        self.cx.budget.spend_on_input(message.size());
        if owner != self.cx.shard {
            self.cx.mesh.send_to_owner(owner, ack, sequence, message);
            return true;
        }
        self.route(owner, ack, sequence, message)
    }

    /// Gives a message of this user's as its owner keeps it, if its headers ask for it to be routed later.
    pub(super) fn as_scheduled<'o>(
        &mut self,
        message: Message<'_>,
        user: &str,
        out: &'o mut Vec<u8>,
    ) -> Result<Option<Message<'o>>, Refusal> {
        let Some(request) = Request::read(message.headers().fields())? else { return Ok(None) };
        if message.headers().get(stream_schedule::SCHEDULE).is_some() {
            return Err(Refusal::TwoTimes);
        }
        let choices = self.catalog.policies_mut().complete(message.address(), message.choices());
        if message.is_on_channel() && (choices.is_persistent() || choices.is_queue()) {
            return Err(Refusal::NotOnChannels);
        }
        let (completed, is_complete) = (&mut Vec::new(), choices == message.choices());
        let message = if is_complete { message } else { Draft { choices, ..message.draft() }.encode(completed) };
        Ok(Some(request.attach(message, user, out)))
    }

    /// Sends a message to the stream that keeps its subject, if there is one. Gives the ack mode with which the message
    /// goes to its family's owner, and the stream's owner.
    #[inline]
    pub(super) fn send_to_stream(&mut self, ack: AckMode, message: &MessageRef<'_>) -> (AckMode, Option<ShardId>) {
        if !self.catalog.has_streams() {
            return (ack, None);
        }
        let stream = self.catalog.stream_of(message.address()).map(|it| (it.id, it.owner(&self.cx.placement)));
        self.cx.budget.spend_on_matching(self.catalog.take_stream_effort());
        let Some((id, owner)) = stream else { return (ack, None) };
        let [own, other] =
            self.joins.split(message.publisher, ack, || [owner, self.cx.placement.owner(message.address())]);
        if owner == self.cx.shard {
            self.with_partition(|partition, env| partition.append(env, (id, owner), own, message));
        } else {
            self.cx.mesh.send_with_ack(owner, Hop::Stream(id), own, message);
        }
        (other, Some(owner))
    }

    /// Passes a stream's deliveries on to the subscribers of their inbox, which this shard owns.
    pub(super) fn forward_deliveries(&mut self, deliveries: Arc<Deliveries>) {
        let mut matched = self.routing.matches(Subject::trusted(&deliveries.inbox).into());
        self.cx.budget.spend_on_matching(matched.choose_members(ConnectionId::BROKER, None, &mut self.members));
        let listeners = matched.shards().map(|home| (home, None));
        let mut is_taken = false;
        for (home, member) in listeners.chain(self.members.drain(..).map(|it| (it.home, Some(it.key)))) {
            self.cx.send(home, ToSubscriptions::Deliveries(member, deliveries.clone()));
            is_taken = true;
        }
        if !is_taken {
            self.cx.mesh.send_receipt(deliveries.receipt);
        }
    }

    /// Takes a message that has come in a batch.
    #[inline(always)]
    pub(super) fn on_message(&mut self, from: ShardId, hop: Hop, ack: Option<AckMode>, message: &MessageRef<'_>) {
        match hop {
            Hop::Owner { number, sequence } => _ = self.route(from, AckMode::OnRefusal(number), sequence, message),
            Hop::OwnerWithAck { sequence } => {
                self.route_with_ack(from, ack.expect("it came with the message"), sequence, message)
            }
            Hop::Stream(id) => {
                let ack = ack.expect("it came with the message");
                self.with_partition(|partition, env| partition.append(env, (id, from), ack, message))
            }
            Hop::Listeners(transit) => {
                let matched = self.routing.matches(message.address());
                self.connections.home(&mut self.cx).deliver(&matched, from, &transit, message);
                self.cx.budget.spend_on_matching(self.routing.take_effort());
            }
            Hop::Member(key, transit) => self.home().deliver_chosen(key, from, transit, message),
            Hop::Tails => {
                let matched = self.routing.matches(message.address());
                self.connections.home(&mut self.cx).deliver_to_tails(&matched, from, message);
            }
            Hop::Consumer(key, receipt) => self.home().deliver_stored(key, from, receipt, message),
        }
    }

    /// Does the owner's part. Says whether the message may still be on its way.
    #[inline(always)]
    fn route(&mut self, home: ShardId, ack: AckMode, sequence: Sequence, message: &MessageRef<'_>) -> bool {
        if matches!(ack, AckMode::OnRefusal(_)) && !self.partition.wants(&mut self.cx, &self.routing, message) {
            // This kind owns nothing, and forgetting it keeps a call to drop it off the hot path.
            mem::forget(ack);
            self.observe(true, message);
            return self.forward(Forward { home, sequence, is_kept: false }, message);
        }
        self.route_with_ack(home, ack, sequence, message);
        true
    }

    #[inline(never)]
    fn route_with_ack(&mut self, home: ShardId, ack: AckMode, sequence: Sequence, message: &MessageRef<'_>) {
        self.observe(ack.queues().is_empty() && Schedule::of(**message).is_none(), message);
        if matches!(ack, AckMode::Stream) && !self.partition.wants(&mut self.cx, &self.routing, message) {
            return self.forward_stored(Forward { home, sequence, is_kept: true }, message);
        }
        let publish = Publish::new(home, message.publisher, ack, sequence);
        if let Some(forward) = self.with_partition(|partition, env| partition.accept(env, publish, message)) {
            self.forward_stored(forward, message);
        }
    }

    #[inline(always)]
    fn observe(&mut self, has_address: bool, message: &MessageRef<'_>) {
        self.cx.counters.add(Counter::Routed, 1);
        if self.families.is_due() {
            self.families.sample_message(&self.cx, has_address, message);
        }
        if !self.taps.is_empty() && has_address && !self.routing.is_private(message.address()) {
            self.taps.copy(self.cx.now, message);
        }
    }

    /// Forwards a message that the partition has let through. A queue message goes only to tails.
    #[inline(never)]
    pub(super) fn forward_stored(&mut self, forward: Forward, message: &MessageRef<'_>) {
        if !message.choices().is_queue() {
            self.forward(forward, message);
            return;
        }
        // A dead letter has no publisher's shard to give it to a stream. It comes here once, however often it was sent.
        if message.has_notes() && Notes::of(**message).source.is_some() {
            self.send_to_stream(AckMode::OnRefusal(0), message);
        }
        let matched = self.routing.matches(message.address());
        let shards = matched.tail_shards();
        let is_shared = is_shared(&self.cx, || shards.len());
        for shard in shards {
            if shard == self.cx.shard {
                self.connections.home(&mut self.cx).deliver_to_tails(&matched, shard, message);
            } else {
                send_copy(&mut self.cx, is_shared, (shard, Hop::Tails), message);
                self.probes.note_sent(shard);
            }
        }
    }

    /// Passes a message to the subscribers that are online. Says whether it went on to another shard.
    #[inline(always)]
    fn forward(&mut self, Forward { home, sequence, is_kept }: Forward, message: &MessageRef<'_>) -> bool {
        if message.choices().is_latest() {
            self.partition.keep_last_value(&mut self.cx, message);
        }
        let (matched, cx) = (self.routing.matches(message.address()), &mut self.cx);
        let transit = Transit { sequence, home, request: RequestTag::default() };
        let is_request = message.reply().is_some() && !is_kept;
        if is_request || matched.has_groups() {
            return self.forward_with_groups(transit, is_request, message);
        }
        let mut has_crossed = false;
        let shards = if cx.has_peers() { matched.shards() } else { ShardSet::default() };
        if sequence.is_numbered() {
            self.probes.note_holders(home, message.publisher, &shards);
        }
        if !sequence.is_numbered() || shards.contains(cx.shard) {
            let shard = cx.shard;
            self.connections.home(cx).deliver(&matched, shard, &transit, message);
        }
        if cx.has_peers() {
            let is_shared = is_shared(cx, || shards.len());
            shards.visit(|shard| {
                if shard != cx.shard {
                    send_copy(cx, is_shared, (shard, Hop::Listeners(transit)), message);
                    self.probes.note_sent(shard);
                    has_crossed = true;
                }
            });
        }
        cx.budget.spend_on_matching(self.routing.take_effort());
        has_crossed
    }

    /// Forwards a message that goes to groups, or is a request whose copies have to be counted.
    #[inline(never)]
    fn forward_with_groups(&mut self, mut transit: Transit, is_request: bool, message: &MessageRef<'_>) -> bool {
        let mut matched = self.routing.matches(message.address());
        let (shards, cx, mut has_crossed) = (matched.shards(), &mut self.cx, false);
        cx.budget.spend_on_matching(matched.choose_members(message.publisher, None, &mut self.members));
        if is_request && shards.is_empty() && self.members.is_empty() {
            cx.send(transit.home, ToSubscriptions::NoResponders(message.addresses()));
        } else if is_request {
            transit.request = self.requests.tag(shards.len() + self.members.len());
        }
        if transit.sequence.is_numbered() {
            self.probes.note_holders(transit.home, message.publisher, &shards);
        }
        let is_shared = is_shared(cx, || shards.len() + self.members.len());
        for shard in shards {
            if shard == cx.shard {
                self.connections.home(cx).deliver(&matched, shard, &transit, message);
            } else {
                send_copy(cx, is_shared, (shard, Hop::Listeners(transit)), message);
                self.probes.note_sent(shard);
                has_crossed = true;
            }
        }
        cx.budget.spend_on_matching(self.routing.take_effort());
        self.send_to_members(transit, is_shared, message) || has_crossed
    }

    /// Sends a message to the members that have been chosen. Says whether it may still be on its way.
    fn send_to_members(&mut self, transit: Transit, is_shared: bool, message: &MessageRef<'_>) -> bool {
        let (cx, mut has_crossed) = (&mut self.cx, false);
        for member in self.members.drain(..) {
            if transit.sequence.is_numbered() {
                self.probes.note_holders(transit.home, message.publisher, &ShardSet::from_iter([member.home]));
            }
            if member.home == cx.shard {
                self.connections.home(cx).deliver_chosen(member.key, member.home, transit, message);
            } else {
                send_copy(cx, is_shared, (member.home, Hop::Member(member.key, transit)), message);
                self.probes.note_sent(member.home);
                has_crossed = true;
            }
        }
        // A member here may have declined the message, which then goes to another by a post.
        has_crossed || cx.mesh.has_local()
    }

    /// Takes back a copy of a message that nobody has taken. One for a group goes to another of its members.
    pub(super) fn on_undelivered(&mut self, group: Option<&str>, transit: Transit, message: &MessageRef<'_>) {
        if group.is_some() {
            let effort =
                self.routing.matches(message.address()).choose_members(message.publisher, group, &mut self.members);
            self.cx.budget.spend_on_matching(effort);
        }
        if !self.members.is_empty() {
            self.send_to_members(transit, false, message);
            self.probes.extend_rounds();
        } else if transit.request.is_request() {
            let copy = (self.cx.shard, transit.request, message.addresses());
            self.cx.send(transit.home, ToShard::Unanswered(Box::new(copy)));
        }
    }
}
