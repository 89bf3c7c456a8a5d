//! Decides which login is checked next, and when each gets its reply. It has no thread and reads no clock.
//!
//! An address that keeps failing is slowed, but never locked out. A password that was right before passes without a
//! check, and the other checks take turns by address and name.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use sha2::{Digest, Sha256};

use super::{Admission, ConnectionPermit, LoginError, LoginRequest};
use crate::access::{Password, PasswordHash, User};

/// The least time before a refusal is sent, so that its timing does not reveal what kind of hash was checked.
pub const REFUSAL_DELAY: Duration = Duration::from_millis(250);
/// The least time before a suspect source gets any reply, so that it cannot recognise a wrong guess early.
pub const SUSPECT_DELAY: Duration = Duration::from_secs(1);
/// A source is a suspect once it has this many failures, until it has had none for [`FAILURE_WINDOW`].
pub const MAX_FAILURES: u32 = 5;
pub const FAILURE_WINDOW: Duration = Duration::from_secs(60);
/// The longest that a check may wait for a hashing thread.
pub const QUEUE_TIMEOUT: Duration = Duration::from_secs(8);
/// The most logins from one source that may wait for checks.
pub const MAX_WAITING: usize = 4096;

/// A keyed hash of a name, a stored hash and a password, by which equal attempts are recognised.
pub type Key = [u8; 32];
/// A check's place in its lane, lowest first: how many logins were waiting for its name from its source, how many for
/// its source in all, and its serial number.
type Rank = (usize, usize, u64);
type CheckResult = Result<(), LoginError>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Trusted,
    /// The lane of suspect sources, which gets only the CPU time that nothing else wants.
    Suspect,
}

pub struct Check {
    pub key: Key,
    password: Password,
    hash: Option<PasswordHash>,
}

impl Check {
    /// Returns whether the password is right. It takes as long for an unknown user, so that timing does not reveal
    /// which users exist.
    pub fn run(&self) -> bool {
        let Some(hash) = &self.hash else {
            std::hint::black_box(self.password.hash());
            return false;
        };
        hash.is_of(&self.password)
    }
}

/// The logins that wait for a check or for their reply. `T` is the recipient of a reply.
pub struct LoginQueue<T> {
    secret: [u8; 32],
    /// For each user, the key of the login that was last found right.
    known: HashMap<Arc<str>, Key>,
    permits: HashMap<Arc<str>, ConnectionPermit>,
    sources: HashMap<IpAddr, Source>,
    /// The number of sources at which to look for some that can be forgotten.
    sweep_at: usize,
    /// For each check, the logins that wait for its result.
    waiters: HashMap<Key, Vec<Waiter<T>>>,
    lanes: [BTreeMap<Rank, (IpAddr, Check)>; 2],
    /// The time at which each queued check times out, earliest first.
    timeouts: VecDeque<(Instant, Rank)>,
    replies: BTreeMap<(Instant, u64), (Waiter<T>, CheckResult)>,
    serial: u64,
}

#[derive(Default)]
struct Source {
    failures: u32,
    failed_at: Option<Instant>,
    /// How many of the source's logins wait for a check. `names` has the same count for each name.
    waiting: usize,
    names: HashMap<Box<str>, usize>,
}

struct Waiter<T> {
    came: Instant,
    source: IpAddr,
    name: Box<str>,
    user: Option<Arc<User>>,
    is_connection: bool,
    recipient: T,
}

impl Source {
    fn failures(&self, now: Instant) -> u32 {
        if self.failed_at.is_some_and(|at| now < at + FAILURE_WINDOW) { self.failures } else { 0 }
    }
}

/// Returns the source that an address counts as. One machine may have a whole IPv6 /64, so that is one source.
fn source_of(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() & (u128::MAX << 64)).into(),
        address => address,
    }
}

impl<T> LoginQueue<T> {
    pub fn new(secret: [u8; 32]) -> Self {
        let (known, permits, sources, waiters, lanes, timeouts, replies) = Default::default();
        Self { secret, known, permits, sources, sweep_at: 0, waiters, lanes, timeouts, replies, serial: 0 }
    }

    pub fn submit(
        &mut self,
        now: Instant,
        LoginRequest { from, name, user, password, is_connection }: LoginRequest,
        recipient: T,
    ) {
        let user = user.filter(|user| !user.disabled);
        let hash = user.as_ref().and_then(|user| user.password_hash.clone());
        let parts = [name.as_bytes(), hash.as_ref().map_or(&[], |it| it.as_str().as_bytes()), password.as_bytes()];
        let add = |sum: Sha256, part: &&[u8]| sum.chain_update(part.len().to_le_bytes()).chain_update(part);
        let key: Key = parts.iter().fold(Sha256::new_with_prefix(self.secret), add).finalize().into();
        let waiter = Waiter { came: now, source: source_of(from), name, user, is_connection, recipient };
        if self.known.get(&*waiter.name) == Some(&key) {
            return self.schedule_reply(now, waiter, Ok(()));
        }
        self.sweep(now);
        let source = self.sources.entry(waiter.source).or_default();
        if source.waiting >= MAX_WAITING {
            return self.schedule_reply(now, waiter, Err(LoginError::Busy));
        }
        let of_name = source.names.entry(waiter.name.clone()).or_default();
        self.serial += 1;
        let rank = (*of_name, source.waiting, self.serial);
        (*of_name, source.waiting) = (*of_name + 1, source.waiting + 1);
        let waiters = self.waiters.entry(key).or_default();
        if waiters.is_empty() {
            self.lanes[Lane::Trusted as usize].insert(rank, (waiter.source, Check { key, password, hash }));
            self.timeouts.push_back((now + QUEUE_TIMEOUT, rank));
        }
        waiters.push(waiter);
    }

    /// Returns the next check for a thread of this lane. Give its result to [`LoginQueue::checked`].
    pub fn next_check(&mut self, now: Instant, lane: Lane) -> Option<Check> {
        while let Some((rank, (source, check))) = self.lanes[lane as usize].pop_first() {
            if lane == Lane::Suspect || !self.is_suspect(now, source) {
                return Some(check);
            }
            self.lanes[Lane::Suspect as usize].insert(rank, (source, check));
        }
        None
    }

    pub fn checked(&mut self, now: Instant, key: Key, is_right: bool) {
        if let Some(waiter) = self.waiters.get(&key).and_then(|waiters| waiters.first()).filter(|_| is_right) {
            self.known.insert((*waiter.name).into(), key);
        }
        self.finish_check(now, key, if is_right { Ok(()) } else { Err(LoginError::Wrong) });
    }

    pub fn next_reply(&mut self, now: Instant) -> Option<(T, Result<Admission, LoginError>)> {
        while let Some((_, rank)) = self.timeouts.front().copied().filter(|&(at, _)| at <= now) {
            self.timeouts.pop_front();
            if let Some((_, check)) = self.lanes.iter_mut().find_map(|lane| lane.remove(&rank)) {
                self.finish_check(now, check.key, Err(LoginError::Busy));
            }
        }
        let (waiter, outcome) = self.replies.first_entry().filter(|first| first.key().0 <= now)?.remove();
        Some((waiter.recipient, outcome.and_then(|()| self.admit(waiter.user.as_deref(), waiter.is_connection))))
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.replies.keys().next().map(|key| key.0).into_iter().chain(self.timeouts.front().map(|limit| limit.0)).min()
    }

    fn is_suspect(&self, now: Instant, source: IpAddr) -> bool {
        self.sources.get(&source).is_some_and(|source| source.failures(now) >= MAX_FAILURES)
    }

    fn finish_check(&mut self, now: Instant, key: Key, outcome: CheckResult) {
        for waiter in self.waiters.remove(&key).unwrap_or_default() {
            let source = self.sources.entry(waiter.source).or_default();
            source.waiting -= 1;
            if let Some(count @ 2..) = source.names.remove(&waiter.name) {
                source.names.insert(waiter.name.clone(), count - 1);
            }
            if outcome == Err(LoginError::Wrong) {
                (source.failures, source.failed_at) = (source.failures(now).saturating_add(1), Some(now));
            }
            self.schedule_reply(now, waiter, outcome.clone());
        }
    }

    fn schedule_reply(&mut self, now: Instant, waiter: Waiter<T>, outcome: CheckResult) {
        let delay = match outcome {
            _ if self.is_suspect(now, waiter.source) => SUSPECT_DELAY,
            Ok(()) => Duration::ZERO,
            Err(_) => REFUSAL_DELAY,
        };
        self.serial += 1;
        self.replies.insert((waiter.came + delay, self.serial), (waiter, outcome));
    }

    fn admit(&mut self, user: Option<&User>, is_connection: bool) -> Result<Admission, LoginError> {
        let (user, hash) = user.and_then(|it| Some((it, it.password_hash.clone()?))).ok_or(LoginError::Wrong)?;
        let permit = is_connection.then(|| &*self.permits.entry(user.name.clone()).or_default());
        match permit.zip(user.max_connections) {
            // The count includes the queue's own reference.
            Some((permit, max)) if Arc::strong_count(&permit.0) > max.get() => {
                Err(LoginError::TooManyConnections(max.get()))
            }
            _ => Ok(Admission { hash, permit: permit.cloned() }),
        }
    }

    fn sweep(&mut self, now: Instant) {
        if self.sources.len() >= self.sweep_at {
            self.sources.retain(|_, source| source.waiting > 0 || source.failures(now) > 0);
            self.sweep_at = 1024 + 2 * self.sources.len();
        }
    }
}
