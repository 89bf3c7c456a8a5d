//! The broker as its shard's loop sees it: a turn, what comes of one, and stopping.

use tracing::warn;

use super::mesh::{Batch, Control, Item};
use super::{Broker, Output, ShardId, Slot};
use crate::log::{Done, Job, Room};
use crate::store::Store;
use crate::time::Time;

impl Broker {
    /// Takes a peer's batch, to be worked through in the coming turns.
    pub fn accept_batch(&mut self, from: ShardId, batch: Batch) {
        self.incoming.push_back((from, batch));
    }

    /// Call after a sleep, before [`Broker::sent`], which goes by how long a send took.
    pub fn set_time(&mut self, now: Time) {
        self.now = now;
        self.connections.meter.now.set(now);
    }

    /// Works through a share of the peers' batches. The connections then get a share of their own.
    pub fn start_turn(&mut self, now: Time) {
        self.set_time(now);
        self.tick_survey();
        self.connections.turn = self.connections.turn.wrapping_add(1);
        self.connections.budget.renew();
        while let Some((from, mut batch)) = self.incoming.pop_front() {
            while !self.is_busy() {
                match batch.pop() {
                    Some(Item::Small(hop, ticket, parcel)) => self.on_message(from, hop, ticket, &parcel),
                    Some(Item::Large(hop, ticket, message)) => self.on_message(from, hop, ticket, &message.parcel()),
                    Some(Item::Control(control)) => self.on_control(from, control),
                    None => break,
                }
            }
            if !batch.is_empty() {
                self.incoming.push_front((from, batch));
                break;
            }
            self.outgoing.recycle(batch);
        }
        self.connections.budget.renew();
    }

    /// Call before taking the turn's batches, outputs and jobs.
    pub fn end_turn(&mut self) {
        self.has_more = false;
        self.connections.budget.renew();
        self.unpark();
        self.open_gate();
        self.work_as_clerk();
        self.lend();
        let entered = self.gate.entered;
        self.connections.budget.renew();
        self.dispatch();
        debug_assert!(self.connections.used_up.is_empty(), "`after_message` follows every delivery");
        self.send_confirms();
        self.start_rounds();
        self.watch_memory();
        self.has_more |= self.store.reclaim(self.now) || self.gate.entered != entered;
        if self.publishing.is_empty()
            && self.forwarding.contains(self.shard)
            && self.gate.is_empty()
            && self.flows.is_quiet()
        {
            self.placement.shards().for_each(|shard| self.tell(shard, Control::Drained));
        }
        self.connections.budget.renew();
    }

    /// Whether another turn has something to do even if nothing new arrives.
    pub fn has_work(&self) -> bool {
        let for_backlogs =
            self.flows.has_due() || self.takers.has_work() || !self.windows.is_empty() || !self.pools.is_empty();
        self.has_more
            || for_backlogs
            || self.clerk.has_new_request()
            || !self.incoming.is_empty()
            || self.connections.has_output()
    }

    /// When another turn has something to do even then.
    pub fn next_deadline(&self) -> Option<Time> {
        [self.flows.next_deadline(), self.store.log.next_deadline(), self.pressure.review_at, self.amqp.unpark_at]
            .into_iter()
            .flatten()
            .min()
    }

    /// The next thing for the disk to do. Give its result to [`Broker::job_done`].
    pub fn next_job(&mut self) -> Option<Job> {
        self.store.log.next_job(self.now)
    }

    /// Call between [`Broker::start_turn`] and [`Broker::end_turn`].
    pub fn job_done(&mut self, done: Done) {
        self.store.log.done(self.now, done);
        self.flows.wake_stalled();
    }

    pub fn next_batch(&mut self) -> Option<(ShardId, Batch)> {
        self.outgoing.take()
    }

    /// The next bytes to send, possibly none. Give each back to [`Broker::sent`].
    pub fn next_output(&mut self) -> Option<(Slot, Output)> {
        self.connections.next_output()
    }

    /// `is_sent` says whether the socket took all of it, rather than broke.
    pub fn sent(&mut self, slot: Slot, output: Output, is_sent: bool) {
        if is_sent {
            self.settle_sent(slot, &output.receipts);
        }
        self.connections.sent(slot, output);
        self.unchoke(slot);
    }

    /// A connection that was told to [`Wait`], and may try again. It may have been removed since.
    pub fn next_woken(&mut self) -> Option<Slot> {
        self.connections.next_woken()
    }

    /// Promises that this shard's connections publish nothing more.
    pub fn stop(&mut self) {
        self.placement.shards().for_each(|shard| self.tell(shard, Control::Quiet));
    }

    /// Whether every shard has stopped, and the last message for this one is in its outboxes.
    pub fn is_drained(&self) -> bool {
        self.forwarding.is_empty()
    }

    /// Saves what is only in memory, and syncs the log. Says whether that is done; until then, go on with turns and jobs.
    pub fn close(&mut self) -> bool {
        self.drop_parked();
        self.hand_over_untold_discards();
        type Save = fn(&mut Store, Time) -> Room;
        let saves: [(Save, _); 4] = [
            (Store::save_resident, "transient messages of backlogs"),
            (Store::save_last_values, "last values"),
            (Store::save_missed, "counts of durables' missed messages"),
            (Store::save_untold, "counts of clients' missed messages"),
        ];
        for (save, what) in saves {
            match save(&mut self.store, self.now) {
                Room::Soon => return false,
                Room::None => {
                    warn!(shard = %self.shard, "the disk is full, so some {what} are not saved; free some space")
                }
                Room::Ready => {}
            }
        }
        self.store.log.close();
        self.store.log.is_closed()
    }

    /// A hop to this same shard is a function call.
    pub(super) fn tell(&mut self, to: ShardId, control: Control) {
        if to == self.shard { self.on_control(to, control) } else { self.outgoing.control(to, control) }
    }

    fn on_control(&mut self, from: ShardId, control: Control) {
        match control {
            Control::Register(interest) => self.on_register(from, &interest),
            Control::Registered(key, values) => self.on_registered(from, key, values),
            Control::Barred(key) => self.on_barred(from, key),
            Control::BackedUp(is_backed_up) => self.on_backed_up(from, is_backed_up),
            Control::Alarm(alarm) => self.on_alarm(from, alarm),
            Control::Parked(publisher) => self.on_parked(publisher),
            Control::Discarded(key, count) => self.on_discarded(key, count),
            Control::Untold(client, counts) => self.untold_discards.set(client, counts, from == self.shard),
            Control::Ended(key) => self.end_deleted(key),
            Control::Committed(publisher, is_stored) => self.on_committed(publisher, is_stored),
            Control::Forget(filter) => self.on_forget(&filter),
            Control::Unregister(interest) => self.on_unregister(from, &interest),
            Control::Unregistered(key) => self.on_unregistered(from, key),
            Control::Declined(group, message) => self.on_declined(&group, &message.parcel()),
            Control::NoResponders(request) => self.on_no_responders(request),
            Control::Stored(publisher, confirms) => self.on_stored(publisher, confirms),
            Control::Answer(answer) => self.on_answer(answer),
            Control::Buried(burial, refusal) => self.on_buried(*burial, refusal),
            Control::Loan(key, loan) => self.on_loan(from, key, loan),
            Control::Verdicts(verdicts) => self.on_verdicts(from, verdicts),
            Control::Abandon(key, verdict) => self.on_abandon(from, key, verdict),
            Control::Catalog(post) => self.on_catalog(from, *post),
            Control::Settle { id, has_verdicts } => self.settle_in_order(from, id, has_verdicts),
            Control::Settled(id) => self.on_settled(id),
            Control::Probe(round) => self.tell(from, Control::Placed(round)),
            Control::Placed(round) => self.on_placed(round),
            Control::Quiet => self.publishing.remove(from),
            Control::Drained => self.forwarding.remove(from),
        }
    }
}
