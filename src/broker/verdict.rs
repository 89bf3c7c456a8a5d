//! An owner's part when takers come, go, lend credit and say what became of their messages.

use std::mem;
use std::sync::Arc;

use super::Broker;
use super::interest::{Interest, Source, Takes};
use super::matcher::FilterId;
use super::placement::ShardId;
use super::subscription::SubscriptionKey;
use super::takers::{Credit, Rota, TakerKey};
use crate::address::{Address, Filter, Subject};
use crate::message::Verdict;
use crate::store::{BacklogKey, Cause, MessageId, Out, Purpose};

/// The most payload bytes of one loan. One message may overdraw it.
const LOAN_BYTES: usize = 1024 * 1024;

/// One verdict on some of a subscription's messages.
#[derive(Debug)]
pub struct Verdicts {
    pub interest: Arc<Interest>,
    pub verdict: Verdict,
    pub ids: Vec<MessageId>,
}

impl Broker {
    /// `is_first` says that no other taker is in its rota.
    pub(super) fn add_taker(&mut self, home: ShardId, interest: &Interest, filter: FilterId, is_first: bool) {
        let Some(Filter::Subjects(pattern)) = interest.filter().filter(|_| !interest.is_tail()) else { return };
        let durable = interest.durable.and_then(|id| self.store.durable(id));
        let rota = Rota::Filter(filter, interest.takes());
        let joins_now = !interest.is_single_active && interest.takes() != Takes::Nothing;
        let rotas = [joins_now.then_some(rota), durable.map(Rota::Backlog)];
        let key = self.takers.add(home, interest.key, rotas, 0);
        if interest.is_single_active {
            self.takers.join_in_succession(key, rota, pattern.as_str().into());
        }
        if let Some(backlog) = durable {
            self.flows[backlog].subscribers += 1;
            self.report_missed(backlog, key);
        }
        self.takers.take_waiting_for_any().for_each(|queue| self.flows.wake(queue));
        if is_first {
            for (subject, queue) in self.store.queues_from(pattern.literal_start().as_bytes()) {
                let subject = Subject::trusted(subject);
                self.connections.budget.spend_on_matching(Address::from(subject).matching_steps());
                if pattern.matches(subject) {
                    self.flows.wake(queue);
                }
            }
        }
        // A client's old connection may be dead without the broker knowing. What that holds must come first.
        if let Some((lineage, epoch)) = interest.lineage.clone() {
            let replaced = match self.takers.lineages.get(&lineage).copied() {
                Some((other, _)) if other >= epoch => (other > epoch).then_some(key),
                _ => self.takers.lineages.insert(lineage, (epoch, key)).map(|(_, earlier)| earlier),
            };
            if let Some(replaced) = replaced {
                self.dismiss(replaced, Some(Verdict::Retry));
            }
        }
    }

    /// Messages that have departed stay with the subscription, which may still settle them.
    pub(super) fn remove_taker(&mut self, home: ShardId, interest: &Interest) {
        let Some(key) = self.takers.find(home, interest.key) else { return };
        if let Some((lineage, _)) = &interest.lineage
            && self.takers.lineages.get(lineage).is_some_and(|&(_, latest)| latest == key)
        {
            self.takers.lineages.remove(lineage);
        }
        self.dismiss(key, None);
        if let Source::Queue(consumer, _) = &interest.source {
            self.remove_consumer(key, consumer);
        } else if let Some(backlog) = interest.durable.and_then(|id| self.store.durable(id)) {
            self.flows[backlog].subscribers = self.flows[backlog].subscribers.saturating_sub(1);
        }
        self.takers[key].is_registered = false;
        self.takers.remove_if_done(key);
    }

    pub(super) fn on_abandon(&mut self, home: ShardId, subscription: SubscriptionKey, verdict: Verdict) {
        if let Some(key) = self.takers.find(home, subscription) {
            self.dismiss(key, Some(verdict));
        }
    }

    /// Gives a taker nothing more, and takes back what has not departed; with a verdict, all else too.
    pub(super) fn dismiss(&mut self, key: TakerKey, verdict: Option<Verdict>) {
        self.takers.end(key);
        self.wake_waiters(key);
        let mut held = Vec::new();
        for (&backlog, holding) in &mut self.takers[key].holdings {
            let out = &self.store.backlogs[backlog.index()].out;
            self.connections.budget.spend_on_matching(holding.ids.len());
            holding.prune(|id| out.get(id).is_some_and(|out| out.taker == key.0));
            held.push((backlog, holding.ids.iter().partition::<Vec<MessageId>, _>(|id| out[id].departed.is_some())));
        }
        for (backlog, (departed, assigned)) in held {
            self.take_back(backlog, &assigned, Verdict::Unseen);
            if let Some(verdict) = verdict {
                self.take_back(backlog, &departed, verdict);
            }
        }
    }

    pub(super) fn on_lend(&mut self, home: ShardId, subscription: SubscriptionKey, messages: u32) {
        let Some(key) = self.takers.find(home, subscription) else { return };
        match self.takers[key].credit {
            Credit::Ended => return,
            _ if messages == 0 => {
                self.takers[key].credit = Credit::Refused;
                self.takers.leave_lines(key);
            }
            _ => {
                self.takers[key].credit = Credit::Held { messages, bytes: LOAN_BYTES };
                self.takers.line_up(key);
                self.takers.take_waiting_for_any().for_each(|queue| self.flows.wake(queue));
            }
        }
        self.wake_waiters(key);
    }

    fn wake_waiters(&mut self, key: TakerKey) {
        mem::take(&mut self.takers[key].waiters).into_iter().for_each(|backlog| self.flows.wake(backlog));
    }

    pub(super) fn on_verdicts(&mut self, home: ShardId, Verdicts { interest, verdict, ids }: Verdicts) {
        self.connections.budget.spend_on_matching(8 * ids.len());
        let (taker, durable) =
            (self.takers.find(home, interest.key), interest.durable.and_then(|id| self.store.durable(id)));
        let mut rest = &ids[..];
        while let Some(&first) = rest.first() {
            let key = self.backlog_of(durable, first);
            let len = 1 + rest[1..].iter().take_while(|&&id| self.backlog_of(durable, id) == key).count();
            let (run, others) = rest.split_at(len);
            rest = others;
            let Some(key) = key else { continue };
            let backlog = &self.store.backlogs[key.index()];
            let is_its_own = |subject| {
                !matches!(interest.takes(), Takes::Nothing | Takes::Copies)
                    && interest.filter().is_some_and(|it| self.audiences.reaches(it, Subject::trusted(subject).into()))
            };
            match verdict {
                _ if matches!(&backlog.purpose, Purpose::Queue(subject) if !is_its_own(subject)) => {}
                // These count whoever has the message now: they may come from a new connection, or after a timeout.
                Verdict::Ack => self.remove_messages(key, run),
                Verdict::Reject => self.reject(key, run),
                Verdict::Retry | Verdict::Unseen => {
                    let is_held = |out: &Out| out.departed.is_some() && Some(TakerKey(out.taker)) == taker;
                    let held: Vec<_> =
                        run.iter().copied().filter(|id| backlog.out.get(id).is_some_and(is_held)).collect();
                    self.take_back(key, &held, verdict);
                }
            }
        }
    }

    fn reject(&mut self, key: BacklogKey, ids: &[MessageId]) {
        for &id in ids {
            let backlog = &mut self.store.backlogs[key.index()];
            if let Some(out) = backlog.out.remove(&id) {
                backlog.put_back(id, &out);
                self.takers.release(TakerKey(out.taker), key, 1);
            }
        }
        self.store.reject(key, ids);
        self.flows.wake(key);
    }

    /// The backlog from which a subscription on `durable` would have had a message.
    #[inline]
    fn backlog_of(&self, durable: Option<BacklogKey>, id: MessageId) -> Option<BacklogKey> {
        if self.store.queue_count() == 0 { durable } else { self.store.body(id)?.queue().or(durable) }
    }

    /// Removes messages from a backlog for good.
    pub(super) fn remove_messages(&mut self, key: BacklogKey, ids: &[MessageId]) {
        let (mut logged, mut takers, mut count) = (mem::take(&mut self.scratch.ids), Vec::new(), 0);
        for &id in ids {
            let is_logged = self.store.is_logged(key, id);
            if let Some(taker) = self.store.remove(key, id) {
                logged.extend(is_logged.then_some(id));
                takers.extend(taker);
                count += 1;
            }
        }
        self.flows[key].removals.count(self.now, count);
        for same in takers.chunk_by(|a, b| a == b) {
            self.takers.release(TakerKey(same[0]), key, same.len() as u32);
        }
        self.store.log_removed(self.store.backlogs[key.index()].durable(), &logged);
        logged.clear();
        self.scratch.ids = logged;
        self.flows.wake(key);
    }

    /// Takes messages from their takers. Each returns to its place in line, unless it has had its last chance.
    pub(super) fn take_back(&mut self, key: BacklogKey, ids: &[MessageId], verdict: Verdict) {
        let (max, mut counted) = (self.flows[key].rules.max_deliveries.unwrap_or(u32::MAX), 0);
        for &id in ids {
            let backlog = &mut self.store.backlogs[key.index()];
            let Some(mut out) = backlog.out.remove(&id) else { continue };
            out.deliveries -= u32::from(verdict == Verdict::Unseen);
            match out.expired.then_some(Cause::Expired).or((out.deliveries >= max).then_some(Cause::MaxDeliveries)) {
                Some(cause) => _ = backlog.condemned.insert(id, cause),
                None => backlog.put_back(id, &out),
            }
            if verdict == Verdict::Unseen && self.store.is_logged(key, id) {
                if counted != out.deliveries {
                    self.log_counted(key, mem::replace(&mut counted, out.deliveries));
                }
                self.scratch.ids.push(id);
            }
            self.takers.release(TakerKey(out.taker), key, 1);
        }
        self.log_counted(key, counted);
        if verdict == Verdict::Retry && !ids.is_empty() && self.flows[key].amqp.is_some() && self.is_serving() {
            self.drop_head(key, false);
        }
        self.flows.wake(key);
    }
}
