//! Changes to the catalog, and questions about it. Shard 0 takes them one at a time.
//!
//! ```text
//! home ── Ask ──► shard 0: log, sync ── Announce ──► every shard
//!      ◄─ Reply ─                    ◄─── Heard ────
//! ```
//!
//! So a durable or a queue is synced before any message is kept for it, and is on every owner before it is confirmed.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::amqp::Inquiry;
use super::connection::Slot;
use super::errand::{Asker, CatalogError, Outcome, Reply, Tallies, Tally};
use super::mesh::Control;
use super::placement::{ShardId, ShardSet};
use super::rights::Collector;
use super::takers::Rota;
use super::{Broker, Wait};
use crate::address::{Pattern, quote};
use crate::log::Room;
use crate::message::ConnectionId;
use crate::store::{
    Backlog, Binding, Definition, Durable, DurableId, DurableName, Queue, Record, Resource, Setting, SettingName, Store,
};

const CLERK: ShardId = ShardId(Store::CATALOG_SHARD);

#[derive(Clone, Debug)]
pub enum Request {
    /// Makes the durable, unless it is there.
    Open(DurableName, Pattern),
    Delete(DurableName),
    /// A user's durables.
    List(Box<str>),
    Define(Definition),
    /// Removes a binding, or a queue that its owner has closed, and gives this reply.
    Undefine(Definition, Reply),
    DeleteExchange {
        resource: Resource,
        if_unused: bool,
    },
    /// Deletes a connection's exclusive queues.
    Release(ConnectionId),
    /// Removes just these, and not what is like them.
    Remove(Vec<Definition>),
    /// Gives the administrators a binding like this one, or if they have that, removes this one.
    HandOver(Arc<Binding>),
    /// Adds a setting, or replaces the one of its name.
    Set(Setting),
    /// Removes a setting, if it is there. A user's durables and bindings to the bridge go with it.
    Unset(SettingName),
}

#[derive(Debug)]
pub enum Post {
    Ask(Option<Asker>, Request),
    Announce(News),
    Heard(Vec<(DurableId, Tally)>),
    Inquire(Option<Asker>, Arc<Queue>, Inquiry),
    Reply(ConnectionId, Outcome),
}

#[derive(Clone, Debug)]
pub enum News {
    Declared(Arc<Durable>),
    Deleted(Arc<Durable>),
    Defined(Definition),
    /// Each binding comes ahead of its ends.
    Undefined(Arc<[Definition]>),
    /// With `None` it is gone.
    Setting(SettingName, Option<Setting>),
    /// Nothing has changed, and the counts are wanted.
    Census,
}

/// What the clerk makes of a request.
pub enum Plan {
    Reply(Outcome),
    /// Someone else replies.
    PassedOn,
    /// It is looked at again after these.
    First(Vec<Request>),
    /// Once the log is synced, if it `is_logged`, one shard hears `first`, and then the rest.
    Announce {
        news: News,
        is_logged: bool,
        first: Option<ShardId>,
        reply: Reply,
    },
}

impl Plan {
    pub fn reply(outcome: Outcome) -> Option<Self> {
        Some(Self::Reply(outcome))
    }
}

#[derive(Default)]
pub struct Clerk {
    requests: VecDeque<(Option<Asker>, Request)>,
    /// For the first request.
    announcement: Option<Announcement>,
    /// A request has come since the clerk last looked.
    has_new_request: bool,
}

struct Announcement {
    news: News,
    reply: Reply,
    /// The position to be synced, once the record has one.
    position: Option<u64>,
    first: Option<ShardId>,
    untold: ShardSet,
    answers_due: usize,
    tallies: BTreeMap<DurableId, Tally>,
}

impl Clerk {
    pub fn has_new_request(&self) -> bool {
        self.has_new_request
    }
}

impl Broker {
    /// Makes a request about durables, and gives those that it was about. After [`Wait`], call again.
    pub fn ask_catalog(
        &mut self,
        slot: Slot,
        request: impl FnOnce() -> Request,
    ) -> Result<Result<Tallies, CatalogError>, Wait> {
        let Some(outcome) = self.take_reply(slot)? else {
            self.ask_clerk(slot, request());
            return Err(self.wait(slot));
        };
        Ok(outcome.map(|reply| if let Reply::Durables(durables) = reply { durables } else { Vec::new() }))
    }

    /// Starts an errand.
    pub fn ask_clerk(&mut self, slot: Slot, request: Request) {
        let asker = self.start_errand(slot);
        self.tell_clerk(Some(asker), request);
    }

    pub(super) fn tell_clerk(&mut self, asker: Option<Asker>, request: Request) {
        self.post(CLERK, Post::Ask(asker, request));
    }

    pub(super) fn post(&mut self, to: ShardId, post: Post) {
        self.tell(to, Control::Catalog(Box::new(post)));
    }

    pub(super) fn on_catalog(&mut self, from: ShardId, post: Post) {
        match post {
            Post::Ask(asker, request) => {
                self.clerk.requests.push_back((asker, request));
                self.clerk.has_new_request = true;
            }
            Post::Announce(news) => {
                let tallies = self.on_news(news);
                self.post(from, Post::Heard(tallies));
            }
            Post::Heard(more) => {
                let Some(Announcement { answers_due, tallies, .. }) = &mut self.clerk.announcement else { return };
                *answers_due -= 1;
                for (id, Tally { waiting, waiting_bytes, unsettled }) in more {
                    let sum = tallies.entry(id).or_default();
                    sum.waiting += waiting;
                    sum.waiting_bytes += waiting_bytes;
                    sum.unsettled += unsettled;
                }
            }
            Post::Inquire(asker, queue, inquiry) => self.on_inquiry(asker, queue, inquiry),
            Post::Reply(id, outcome) => {
                if let Some(slot) = self.connections.find(id) {
                    self.connections.answer_errand(slot, outcome);
                } else if let Some(operator) = self.operators.remove(&id) {
                    operator(outcome);
                }
            }
        }
    }

    /// Takes the requests as far as they can go for now.
    pub(super) fn work_as_clerk(&mut self) {
        self.clerk.has_new_request = false;
        while let Some(&(asker, ref request)) = self.clerk.requests.front() {
            if self.clerk.announcement.is_some() {
                let Some(reply) = self.announce() else { return };
                self.send_reply(asker, Ok(reply));
            } else {
                match self.plan(asker, request.clone()) {
                    None => return,
                    Some(Plan::Reply(outcome)) => self.send_reply(asker, outcome),
                    Some(Plan::PassedOn) => {}
                    Some(Plan::First(requests)) => {
                        requests.into_iter().for_each(|request| self.clerk.requests.push_front((None, request)));
                        continue;
                    }
                    Some(Plan::Announce { news, is_logged, first, reply }) => {
                        let (position, untold) = ((!is_logged).then_some(0), self.placement.shards());
                        let (answers_due, tallies) = Default::default();
                        self.clerk.announcement =
                            Some(Announcement { news, reply, position, first, untold, answers_due, tallies });
                        continue;
                    }
                }
            }
            self.clerk.requests.pop_front();
        }
    }

    /// Gives the reply once every shard has heard.
    fn announce(&mut self) -> Option<Reply> {
        loop {
            let (log, announcement) = (&mut self.store.log, self.clerk.announcement.as_mut()?);
            announcement.position = announcement.position.or((!log.owes()).then(|| log.end()));
            if announcement.answers_due > 0 || !log.sync(announcement.position?) {
                return None;
            }
            let shards = announcement.first.take().map_or(announcement.untold.clone(), |it| ShardSet::from_iter([it]));
            if shards.is_empty() {
                let Announcement { mut reply, tallies, .. } = self.clerk.announcement.take()?;
                if let Reply::Durables(durables) = &mut reply {
                    durables
                        .iter_mut()
                        .for_each(|(it, tally)| *tally = tallies.get(&it.id).copied().unwrap_or_default());
                }
                return Some(reply);
            }
            shards.clone().for_each(|shard| announcement.untold.remove(shard));
            announcement.answers_due = shards.len();
            let news = announcement.news.clone();
            shards.for_each(|shard| self.post(shard, Post::Announce(news.clone())));
        }
    }

    /// `None` if it must wait for the log.
    fn plan(&mut self, asker: Option<Asker>, request: Request) -> Option<Plan> {
        let (catalog, fail) = (&self.store.catalog, |error| Plan::reply(Err(error)));
        let about = |durables: &[&Arc<Durable>]| {
            Reply::Durables(durables.iter().map(|&it| (it.clone(), Tally::default())).collect())
        };
        let (news, reply) = match request {
            // Its user has been removed while it was on its way, and a later user of that name must not inherit it.
            Request::Define(Definition::Binding(binding))
                if binding.user.as_ref().is_some_and(|user| self.is_gone(user))
                    && asker.is_some_and(|asker| !self.operators.contains_key(&asker.id)) =>
            {
                return fail(CatalogError::Revoked);
            }
            Request::Define(definition) => return self.plan_definition(asker, &definition),
            Request::Undefine(Definition::Binding(binding), reply) => {
                let bindings = catalog.topology.bindings_like(&binding).cloned().map(Definition::Binding);
                return self.plan_removal(bindings.collect(), reply);
            }
            Request::Undefine(definition, reply) => return self.plan_removal(vec![definition], reply),
            Request::DeleteExchange { resource, if_unused } => {
                return self.plan_exchange_deletion(&resource, if_unused);
            }
            Request::Release(connection) => return self.plan_release(connection),
            Request::Remove(definitions) => return self.plan_removal(definitions, Reply::Done),
            Request::HandOver(binding) => return self.plan_handover(binding),
            Request::Set(setting) => return self.plan_setting(setting.name(), Some(setting)),
            Request::Unset(name) => return self.plan_setting(name, None),
            Request::List(user) => (News::Census, about(&Vec::from_iter(catalog.durables_of(&user)))),
            Request::Open(name, _) if !name.is_valid() => return fail(CatalogError::BadName),
            Request::Open(name, pattern) if !self.may_collect(&name.user, &pattern.clone().into()) => {
                return fail(CatalogError::Revoked);
            }
            Request::Open(name, pattern) => match catalog.find(&name) {
                Some(durable) if durable.pattern == pattern => return Plan::reply(Ok(about(&[durable]))),
                Some(other) => {
                    let [name, pattern] = [&name.name, other.pattern.as_str()].map(|text| quote(text.as_bytes()));
                    return fail(CatalogError::OtherPattern(name, pattern));
                }
                None if catalog.iter().len() >= self.tuning.limits.durables => {
                    return fail(CatalogError::TooMany(self.tuning.limits.durables));
                }
                None => {
                    let durable = Arc::new(Durable { id: DurableId(catalog.last_id + 1), name, pattern });
                    if let Err(error) = self.commit_to_catalog(Record::Declared(durable.clone()))? {
                        return fail(error);
                    }
                    (News::Declared(durable.clone()), about(&[&durable]))
                }
            },
            Request::Delete(name) => {
                let Some(durable) = catalog.find(&name).cloned() else {
                    return fail(CatalogError::NotFound(quote(name.name.as_bytes())));
                };
                self.on_news(News::Deleted(durable.clone()));
                (News::Deleted(durable.clone()), about(&[&durable]))
            }
        };
        Some(Plan::Announce { is_logged: !matches!(news, News::Census), news, first: None, reply })
    }

    /// `None` if it must wait for the log.
    pub(super) fn commit_to_catalog(&mut self, record: Record<'_>) -> Option<Result<(), CatalogError>> {
        match self.store.room_for_record(self.now, &record) {
            Room::Ready => self.store.commit(record),
            Room::Soon => return None,
            Room::None => return Some(Err(CatalogError::DiskFull)),
        }
        Some(Ok(()))
    }

    /// Hearing of a durable twice changes nothing.
    fn on_news(&mut self, news: News) -> Vec<(DurableId, Tally)> {
        match news {
            News::Declared(durable) => {
                self.store.catalog.insert(durable.clone());
                self.start_collecting(&durable);
            }
            News::Deleted(durable) => {
                if let Some(key) = self.store.durable(durable.id) {
                    self.remove_collector(&durable.name.user, Collector::Durable(durable.id));
                    self.close_flow(key);
                    self.takers.close_rota(Rota::Backlog(key));
                }
                self.store.delete(durable.id);
                self.end_subscriptions_of(durable.id);
            }
            News::Defined(definition) => self.on_defined(&definition),
            News::Undefined(definitions) => definitions.iter().for_each(|definition| self.on_undefined(definition)),
            News::Setting(name, setting) => self.on_setting(&name, setting),
            News::Census => {
                let tally = |backlog: &Backlog| Tally {
                    waiting: backlog.waiting,
                    waiting_bytes: backlog.waiting_bytes,
                    unsettled: backlog.out.len() as u64,
                };
                return self.store.backlogs.iter().filter_map(|(_, it)| Some((it.durable()?, tally(it)))).collect();
            }
        }
        Vec::new()
    }

    /// Gives a durable a backlog here, if this shard can own a subject that it matches.
    pub(super) fn start_collecting(&mut self, durable: &Durable) {
        if self.placement.owners(&durable.pattern.clone().into()).contains(self.shard) {
            self.open_backlog(durable.id);
        }
    }
}
