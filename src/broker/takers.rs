//! Subscriptions as an owner sees them when it has messages in backlogs: whose turn it is, and who has room.

use std::collections::{BTreeMap, VecDeque};
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use foldhash::HashMap;
use slab::Slab;

use super::interest::Takes;
use super::matcher::FilterId;
use super::placement::ShardId;
use super::subscription::SubscriptionKey;
use crate::message::ClientId;
use crate::store::{BacklogKey, DurableId, MessageId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TakerKey(pub u32);

/// Takers that share messages in turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rota {
    /// All with one filter that may take the same of the queue messages that match it.
    Filter(FilterId, Takes),
    /// All on one durable.
    Backlog(BacklogKey),
    /// It has no takers. A queue that matches very many filters waits here for any taker at all.
    Any,
}

/// A place in one of a rota's two lines, of takers or of backlogs. A lower number has waited longer.
pub type Seat = (Rota, u64);

/// What a taker's home has lent to this owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Credit {
    /// Nothing, and nothing has been asked for.
    None,
    /// The answer is on its way. The taker keeps its turn until then.
    Asked,
    /// The home has no room, and will lend when it has. The taker is out of its lines.
    Refused,
    Held {
        messages: u32,
        bytes: usize,
    },
    /// It takes no more, ever.
    Ended,
}

/// The messages that a taker has from one backlog.
#[derive(Default)]
pub struct Holding {
    pub count: u32,
    /// Those, among some that it no longer has. Settling one does not look for it here.
    pub ids: Vec<MessageId>,
}

impl Holding {
    /// Leaves just those for which `is_held`, each once.
    pub fn prune(&mut self, is_held: impl Fn(&MessageId) -> bool) {
        self.ids.retain(is_held);
        self.ids.sort_unstable();
        self.ids.dedup();
    }
}

pub struct Taker {
    pub home: ShardId,
    pub subscription: SubscriptionKey,
    /// Tells it from a later taker with its key.
    pub serial: u64,
    pub credit: Credit,
    /// Its rotas, and its number in each while it is in line.
    rotas: [Option<(Rota, Option<u64>)>; 2],
    pub holdings: HashMap<BacklogKey, Holding>,
    /// The backlogs that wait for the answer to its `Ask`.
    pub waiters: Vec<BacklogKey>,
    pub is_registered: bool,
    /// The high bits of its numbers in line, so that a higher priority always comes first.
    rank: u64,
    /// If it is single-active, its pattern.
    succession: Option<Arc<str>>,
}

/// One subscription of a client, through all its connections.
pub type Lineage = (ClientId, Option<DurableId>, Box<[u8]>);

#[derive(Default)]
pub struct Takers {
    all: Slab<Taker>,
    by_subscription: HashMap<(ShardId, SubscriptionKey), TakerKey>,
    /// The latest taker of each lineage, and its connection's epoch.
    pub lineages: HashMap<Lineage, (u32, TakerKey)>,
    /// The single-active takers by pattern and serial number, with their rotas. Only each pattern's first has joined.
    successions: BTreeMap<(Arc<str>, u64), (TakerKey, Rota)>,
    /// The takers that may have room.
    ready: BTreeMap<Seat, TakerKey>,
    /// The backlogs that have found none.
    waiting: BTreeMap<Seat, BacklogKey>,
    /// The rotas that may have both.
    roused: VecDeque<Rota>,
    /// Those whose homes want their unused credit back.
    pub recalled: Vec<(ShardId, SubscriptionKey)>,
    /// A single-active taker has joined its rota, which the backlogs that wait for any taker are yet to hear.
    pub has_successor: bool,
    numbers: u64,
}

fn line<T: Copy>(lines: &BTreeMap<Seat, T>, rota: Rota) -> impl Iterator<Item = (Seat, T)> {
    lines.range((rota, 0)..=(rota, u64::MAX)).map(|(&seat, &who)| (seat, who))
}

impl Takers {
    pub fn add(
        &mut self,
        home: ShardId,
        subscription: SubscriptionKey,
        rotas: [Option<Rota>; 2],
        priority: i16,
    ) -> TakerKey {
        let (serial, rotas) = (self.number(), rotas.map(|rota| rota.map(|rota| (rota, None))));
        let (holdings, waiters, credit) = (HashMap::default(), Vec::new(), Credit::None);
        let rank = u64::from(i16::MAX.abs_diff(priority)) << 48;
        let taker = Taker {
            home,
            subscription,
            serial,
            credit,
            rotas,
            holdings,
            waiters,
            is_registered: true,
            rank,
            succession: None,
        };
        let key = TakerKey(self.all.insert(taker) as u32);
        self.by_subscription.insert((home, subscription), key);
        self.line_up(key);
        key
    }

    pub fn find(&self, home: ShardId, subscription: SubscriptionKey) -> Option<TakerKey> {
        self.by_subscription.get(&(home, subscription)).copied()
    }

    /// The taker with this key and serial number, unless it has ended.
    #[inline]
    pub fn active(&self, (key, serial): (TakerKey, u64)) -> Option<&Taker> {
        self.all.get(key.0 as usize).filter(|taker| taker.serial == serial && taker.credit != Credit::Ended)
    }

    /// Counts messages that a taker no longer has, and forgets it once nothing is left of it.
    pub fn release(&mut self, key: TakerKey, backlog: BacklogKey, count: u32) {
        let holdings = &mut self[key].holdings;
        let held = holdings.get_mut(&backlog).expect("the taker has messages from there");
        held.count -= count;
        if held.count == 0 {
            holdings.remove(&backlog);
            self.step_down_if_done(key);
            self.remove_if_done(key);
        }
    }

    pub fn remove_if_done(&mut self, key: TakerKey) {
        if !self[key].is_registered && self[key].holdings.is_empty() {
            let taker = self.all.remove(key.0 as usize);
            self.by_subscription.remove(&(taker.home, taker.subscription));
        }
    }

    /// Gives a taker that has no rota one.
    pub fn join(&mut self, key: TakerKey, rota: Rota) {
        self[key].rotas[0] = Some((rota, None));
        // One that has no room lines up when its home lends again.
        if self[key].credit != Credit::Refused {
            self.line_up(key);
        }
    }

    /// Takes a taker out of the rota that it has joined. It keeps its messages and its credit, and may join again.
    pub fn leave(&mut self, key: TakerKey) {
        self.leave_lines(key);
        self[key].rotas[0] = None;
    }

    /// Has a taker that has no rota join one, once the earlier ones with its pattern have gone.
    pub fn join_in_succession(&mut self, key: TakerKey, rota: Rota, pattern: Arc<str>) {
        if self.first_in_succession(&pattern).is_none() {
            self.join(key, rota);
        }
        self.successions.insert((pattern.clone(), self[key].serial), (key, rota));
        self[key].succession = Some(pattern);
    }

    fn first_in_succession(&self, pattern: &Arc<str>) -> Option<(TakerKey, Rota)> {
        self.successions.range((pattern.clone(), 0)..=(pattern.clone(), u64::MAX)).next().map(|(_, &first)| first)
    }

    /// Gives a taker nothing more, ever.
    pub fn end(&mut self, key: TakerKey) {
        self[key].credit = Credit::Ended;
        self.leave_lines(key);
        self.step_down_if_done(key);
    }

    /// A successor must not get later messages while earlier ones may still come back.
    fn step_down_if_done(&mut self, key: TakerKey) {
        let is_done = self[key].credit == Credit::Ended && self[key].holdings.is_empty();
        let Some(pattern) = self[key].succession.take_if(|_| is_done) else { return };
        self.successions.remove(&(pattern.clone(), self[key].serial));
        if let Some((next, rota)) = self.first_in_succession(&pattern)
            && self[next].rotas[0].is_none()
        {
            self.join(next, rota);
            self.has_successor = true;
        }
    }

    /// Puts a taker at the end of those of its lines that it is not in.
    pub fn line_up(&mut self, key: TakerKey) {
        let number = self.number() | self[key].rank;
        for (rota, seat) in self.all[key.0 as usize].rotas.iter_mut().flatten() {
            self.ready.insert((*rota, *seat.get_or_insert(number)), key);
        }
        self.rouse(key);
    }

    pub fn leave_lines(&mut self, key: TakerKey) {
        for (rota, seat) in self.all[key.0 as usize].rotas.iter_mut().flatten() {
            if let Some(number) = seat.take() {
                self.ready.remove(&(*rota, number));
            }
        }
        // The next in line may have room.
        self.rouse(key);
    }

    /// Takes a rota from all its takers, since its name may be used again.
    pub fn close_rota(&mut self, closed: Rota) {
        for rota in self.all.iter_mut().flat_map(|(_, taker)| &mut taker.rotas) {
            if let Some((_, Some(number))) = rota.take_if(|(rota, _)| *rota == closed) {
                self.ready.remove(&(closed, number));
            }
        }
    }

    /// Moves the taker in this seat to the end of its line.
    pub fn take_turn(&mut self, seat: Seat) {
        let key = self.ready.remove(&seat).expect("the seat is taken");
        let number = self.number() | self[key].rank;
        self.ready.insert((seat.0, number), key);
        self[key].rotas.iter_mut().flatten().filter(|(rota, _)| *rota == seat.0).for_each(|it| it.1 = Some(number));
    }

    /// The taker that has waited longest in any of the rotas, and whether it is the only one.
    pub fn first_ready(&self, rotas: &[Rota]) -> Option<(Seat, TakerKey, bool)> {
        let (mut first, mut count) = (None::<(Seat, TakerKey)>, 0);
        for (seat, key) in rotas.iter().flat_map(|&rota| line(&self.ready, rota).take(2)) {
            first = first.filter(|(first, _)| first.1 <= seat.1).or(Some((seat, key)));
            count += 1;
        }
        first.map(|(seat, key)| (seat, key, count == 1))
    }

    /// Puts a backlog in line for a taker of any of its rotas.
    pub fn wait(&mut self, rotas: &[Rota], backlog: BacklogKey) -> Vec<Seat> {
        const MAX_SEATS: usize = 16;
        let (rotas, number) = (if rotas.len() > MAX_SEATS { &[Rota::Any] } else { rotas }, self.number());
        self.waiting.extend(rotas.iter().map(|&rota| ((rota, number), backlog)));
        rotas.iter().map(|&rota| (rota, number)).collect()
    }

    /// Takes those that wait for any taker out of their line.
    pub fn take_waiting_for_any(&mut self) -> impl Iterator<Item = BacklogKey> {
        self.waiting.extract_if((Rota::Any, 0).., |_, _| true).map(|(_, backlog)| backlog)
    }

    pub fn stop_waiting(&mut self, seat: Seat) {
        self.waiting.remove(&seat);
    }

    /// A waiting backlog for which there may be a taker now. They come one at a time, for as long as there is.
    pub fn next_roused(&mut self) -> Option<BacklogKey> {
        while let Some(rota) = self.roused.pop_front() {
            let has_taker = line(&self.ready, rota).next().is_some_and(|(_, key)| self[key].credit != Credit::Asked);
            if let Some((_, backlog)) = line(&self.waiting, rota).next().filter(|_| has_taker) {
                self.roused.push_back(rota);
                return Some(backlog);
            }
        }
        None
    }

    pub fn has_work(&self) -> bool {
        !self.roused.is_empty() || !self.recalled.is_empty() || self.has_successor
    }

    fn rouse(&mut self, key: TakerKey) {
        let mut rotas = self[key].rotas;
        // Neither a durable's own messages nor queue messages always go first.
        rotas.rotate_left((self.number() / 2 % 2) as usize);
        let awaited = rotas.into_iter().flatten().filter(|&(rota, _)| line(&self.waiting, rota).next().is_some());
        self.roused.extend(awaited.map(|(rota, _)| rota));
    }

    fn number(&mut self) -> u64 {
        self.numbers += 1;
        self.numbers
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.all.is_empty() && self.ready.is_empty() && self.lineages.is_empty() && self.successions.is_empty()
    }
}

impl Index<TakerKey> for Takers {
    type Output = Taker;

    #[inline]
    fn index(&self, key: TakerKey) -> &Taker {
        &self.all[key.0 as usize]
    }
}

impl IndexMut<TakerKey> for Takers {
    #[inline]
    fn index_mut(&mut self, key: TakerKey) -> &mut Taker {
        &mut self.all[key.0 as usize]
    }
}
