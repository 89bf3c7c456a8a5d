//! Changes to the catalog, and questions about it. Shard 0 takes them one at a time.
//!
//! ```text
//! home ── Ask ──► shard 0: log, sync ── Announce ──► every shard
//!      ◄─ Reply ─                    ◄─── Heard ────
//! ```
//!
//! So a durable is synced before any message is kept for it, and collects on every owner before it is confirmed.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::Arc;

use super::connection::Slot;
use super::mesh::Control;
use super::placement::ShardId;
use super::takers::Rota;
use super::{Broker, Wait};
use crate::address::{Pattern, quote};
use crate::log::Room;
use crate::message::ConnectionId;
use crate::store::{Backlog, Durable, DurableId, DurableName, Record, Store};

const CLERK: ShardId = ShardId(Store::CATALOG_SHARD);

#[derive(Debug)]
pub enum Request {
    /// Makes the durable, unless it is there.
    Open(DurableName, Pattern),
    Delete(DurableName),
    /// A user's durables.
    List(Box<str>),
}

/// The durables that a request was about, with their counts if it was [`Request::List`].
pub type Reply = Result<Vec<(Arc<Durable>, Tally)>, CatalogError>;

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub waiting: u64,
    pub waiting_bytes: u64,
    pub unsettled: u64,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum CatalogError {
    #[error("a durable's name must be 1 to {} bytes, without control characters", DurableName::MAX_BYTES)]
    BadName,
    #[error("durable {0} collects {1}; subscribe with that pattern, or delete it, or choose another name")]
    OtherPattern(String, String),
    #[error("there is no durable {0}; list them with `corecast durables`")]
    NotFound(String),
    #[error("there are {0} durables, the limit; delete some, or raise limits.durables")]
    TooMany(usize),
    #[error("the broker's disk is full; consume or delete backlogs, or free some space")]
    DiskFull,
}

#[derive(Debug)]
pub enum Post {
    Ask(ConnectionId, Request),
    Announce(News),
    Heard(Vec<(DurableId, Tally)>),
    Reply(ConnectionId, Reply),
}

#[derive(Clone, Debug)]
pub enum News {
    Declared(Arc<Durable>),
    Deleted(Arc<Durable>),
    /// Nothing has changed, and the counts are wanted.
    Census,
}

/// A connection's request, as its home knows it.
#[derive(Default)]
pub enum Errand {
    #[default]
    None,
    Asked,
    Answered(Box<Reply>),
}

#[derive(Default)]
pub struct Clerk {
    requests: VecDeque<(ShardId, ConnectionId, Request)>,
    /// Of the first request.
    stage: Stage,
}

#[derive(Default)]
enum Stage {
    #[default]
    New,
    /// The position to be synced, once the record has one.
    Syncing(News, Option<u64>),
    Announced {
        news: News,
        answers_due: usize,
        tallies: BTreeMap<DurableId, Tally>,
    },
}

impl Broker {
    /// Makes a request. After [`Wait`], the same call gives the reply.
    pub fn ask_catalog(&mut self, slot: Slot, request: impl FnOnce() -> Request) -> Result<Reply, Wait> {
        let connection = &mut self.connections[slot];
        match mem::replace(&mut connection.errand, Errand::Asked) {
            Errand::Answered(reply) => {
                connection.errand = Errand::None;
                return Ok(*reply);
            }
            Errand::Asked => {}
            Errand::None => {
                let id = connection.id;
                self.post(CLERK, Post::Ask(id, request()));
            }
        }
        Err(self.wait(slot))
    }

    /// Drops the reply to a request whose caller will not come back for it.
    pub fn forget_errand(&mut self, slot: Slot) {
        self.connections[slot].errand = Errand::None;
    }

    fn post(&mut self, to: ShardId, post: Post) {
        self.tell(to, Control::Catalog(Box::new(post)));
    }

    pub(super) fn on_catalog(&mut self, from: ShardId, post: Post) {
        match post {
            Post::Ask(id, request) => self.clerk.requests.push_back((from, id, request)),
            Post::Announce(news) => {
                let tallies = self.on_news(news);
                self.post(from, Post::Heard(tallies));
            }
            Post::Heard(more) => {
                let Stage::Announced { answers_due, tallies, .. } = &mut self.clerk.stage else { return };
                *answers_due -= 1;
                for (id, Tally { waiting, waiting_bytes, unsettled }) in more {
                    let sum = tallies.entry(id).or_default();
                    sum.waiting += waiting;
                    sum.waiting_bytes += waiting_bytes;
                    sum.unsettled += unsettled;
                }
            }
            Post::Reply(id, reply) => {
                let Some(slot) = self.connections.find(id) else { return };
                self.connections[slot].errand = Errand::Answered(Box::new(reply));
                self.connections.wake(slot);
            }
        }
    }

    /// Takes the requests as far as they can go for now.
    pub(super) fn work_as_clerk(&mut self) {
        while !self.clerk.requests.is_empty() {
            let reply = match mem::take(&mut self.clerk.stage) {
                Stage::New => match self.start_request() {
                    Some(Ok(stage)) => {
                        self.clerk.stage = stage;
                        continue;
                    }
                    Some(Err(reply)) => reply,
                    None => return,
                },
                Stage::Syncing(news, position) => {
                    let position = position.or((!self.store.log.owes()).then(|| self.store.log.end()));
                    if !position.is_some_and(|position| self.store.log.sync(position)) {
                        return self.clerk.stage = Stage::Syncing(news, position);
                    }
                    let (answers_due, tallies) = (self.placement.shard_count(), BTreeMap::new());
                    self.clerk.stage = Stage::Announced { news: news.clone(), answers_due, tallies };
                    self.placement.shards().for_each(|shard| self.post(shard, Post::Announce(news.clone())));
                    continue;
                }
                Stage::Announced { news, answers_due: 0, tallies } => Ok(self.durables_in(news, &tallies)),
                waiting => return self.clerk.stage = waiting,
            };
            if let Some((home, id, _)) = self.clerk.requests.pop_front() {
                self.post(home, Post::Reply(id, reply));
            }
        }
    }

    /// Gives the first request's next stage, or its reply; `None` if it must wait for the log.
    fn start_request(&mut self) -> Option<Result<Stage, Reply>> {
        let (catalog, fail) = (&self.store.catalog, |error| Some(Err(Err(error))));
        let news = match &self.clerk.requests.front()?.2 {
            Request::List(_) => return Some(Ok(Stage::Syncing(News::Census, Some(0)))),
            Request::Open(name, _) if !name.is_valid() => return fail(CatalogError::BadName),
            Request::Open(name, pattern) => match catalog.find(name) {
                Some(durable) if durable.pattern == *pattern => {
                    return Some(Err(Ok(vec![(durable.clone(), Tally::default())])));
                }
                Some(other) => {
                    let [name, pattern] = [&name.name, other.pattern.as_str()].map(|text| quote(text.as_bytes()));
                    return fail(CatalogError::OtherPattern(name, pattern));
                }
                None if catalog.iter().len() >= self.limits.durables => {
                    return fail(CatalogError::TooMany(self.limits.durables));
                }
                None => News::Declared(Arc::new(Durable {
                    id: DurableId(catalog.last_id + 1),
                    name: name.clone(),
                    pattern: pattern.clone(),
                })),
            },
            Request::Delete(name) => match catalog.find(name) {
                Some(durable) => News::Deleted(durable.clone()),
                None => return fail(CatalogError::NotFound(quote(name.name.as_bytes()))),
            },
        };
        if let News::Declared(durable) = &news {
            let record = Record::Declared(durable.clone());
            match self.store.room_for_record(self.now, &record) {
                Room::Ready => self.store.commit(record),
                Room::Soon => return None,
                Room::None => return fail(CatalogError::DiskFull),
            }
        } else {
            self.on_news(news.clone());
        }
        Some(Ok(Stage::Syncing(news, None)))
    }

    fn durables_in(&self, news: News, tallies: &BTreeMap<DurableId, Tally>) -> Vec<(Arc<Durable>, Tally)> {
        let with_tally =
            |durable: &Arc<Durable>| (durable.clone(), tallies.get(&durable.id).copied().unwrap_or_default());
        match (news, self.clerk.requests.front()) {
            (News::Declared(durable) | News::Deleted(durable), _) => vec![with_tally(&durable)],
            (News::Census, Some((.., Request::List(user)))) => {
                self.store.catalog.iter().filter(|durable| durable.name.user == *user).map(with_tally).collect()
            }
            (News::Census, _) => vec![],
        }
    }

    /// Hearing the same news twice changes nothing.
    fn on_news(&mut self, news: News) -> Vec<(DurableId, Tally)> {
        match news {
            News::Declared(durable) => {
                self.store.catalog.insert(durable.clone());
                self.start_collecting(&durable);
            }
            News::Deleted(durable) => {
                if let Some(key) = self.store.durable(durable.id) {
                    self.audiences.remove_durable(&durable.pattern.clone().into(), key);
                    self.close_flow(key);
                    self.takers.close_rota(Rota::Backlog(key));
                }
                self.store.delete(durable.id);
                self.end_subscriptions_of(durable.id);
            }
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
        let is_owner = self.placement.owners(&durable.pattern.clone().into()).contains(self.shard);
        if is_owner && self.store.durable(durable.id).is_none() {
            let key = self.store.open_durable(durable.id);
            self.open_flow(key);
        }
    }
}
