//! Keeps the sessions of the browsers that are signed in, in memory only, so a restart ends them. It reads no clock,
//! and leaves the cookie to `cookie`.
//!
//! Each node of a cluster has its own, so a load balancer must keep a browser on one node.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use sha2::{Digest, Sha256};

use crate::access::{PasswordHash, random_bytes};

const MAX_SESSIONS: usize = 1024;
const MAX_IDLE: Duration = Duration::from_secs(3600);
pub const MAX_AGE: Duration = Duration::from_secs(12 * 3600);

/// The digest of a token, so that the time a look-up takes says nothing of the tokens.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key([u8; 32]);

/// The user that a session belongs to, and the hash that its password matched when it signed in.
#[derive(Clone)]
pub struct SessionUser {
    pub name: Arc<str>,
    pub hash: PasswordHash,
}

struct Session {
    owner: SessionUser,
    opened: Instant,
    used: Instant,
}

#[derive(Default)]
pub struct Sessions(HashMap<Key, Session>);

impl Key {
    /// Hashes a token with its secret. No header can hold a line feed, so no other pair gives the same bytes.
    pub fn of(token: &[u8], secret: &[u8]) -> Self {
        Self(Sha256::digest([token, b"\n", secret].concat()).into())
    }
}

impl Session {
    fn is_live(&self, now: Instant) -> bool {
        now < self.used + MAX_IDLE && now < self.opened + MAX_AGE
    }
}

impl Sessions {
    /// Opens a session and returns its token, which works only together with `secret`.
    pub fn open(&mut self, now: Instant, owner: SessionUser, secret: &[u8]) -> String {
        self.0.retain(|_, session| session.is_live(now));
        if self.0.len() >= MAX_SESSIONS {
            self.make_room();
        }
        let token = BASE64_URL_SAFE_NO_PAD.encode(random_bytes::<32>());
        self.0.insert(Key::of(token.as_bytes(), secret), Session { owner, opened: now, used: now });
        token
    }

    /// Closes the longest-idle session of the user who has the most, so that no user can sign the others out.
    fn make_room(&mut self) {
        let mut counts = HashMap::<&str, usize>::new();
        self.0.values().for_each(|session| *counts.entry(&session.owner.name).or_default() += 1);
        let all = self.0.iter().map(|(key, it)| (*key, (counts[&*it.owner.name], std::cmp::Reverse(it.used))));
        if let Some((key, _)) = all.max_by_key(|(_, rank)| *rank) {
            self.0.remove(&key);
        }
    }

    /// Returns the user of a live session, and restarts its idle time.
    pub fn find(&mut self, now: Instant, key: Key) -> Option<SessionUser> {
        let session = self.0.get_mut(&key).filter(|session| session.is_live(now))?;
        session.used = now;
        Some(session.owner.clone())
    }

    pub fn close(&mut self, key: Key) -> Option<SessionUser> {
        self.0.remove(&key).map(|session| session.owner)
    }

    pub fn owners(&self) -> Vec<(Key, SessionUser)> {
        self.0.iter().map(|(key, session)| (*key, session.owner.clone())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::access::Password;

    const SECOND: Duration = Duration::from_secs(1);

    fn opener() -> impl Fn(&mut Sessions, Instant, &str) -> Key {
        let hash = Password::new(b"p").unwrap().hash();
        move |all, now, name| {
            Key::of(all.open(now, SessionUser { name: name.into(), hash: hash.clone() }, b"").as_bytes(), b"")
        }
    }

    #[test]
    fn a_session_ends_when_it_is_left_idle_and_at_its_age_however_much_it_is_used() {
        let (mut all, start, open) = (Sessions::default(), Instant::now(), opener());
        let (idle, busy) = (open(&mut all, start, "a"), open(&mut all, start, "a"));
        assert!(all.find(start + MAX_IDLE, idle).is_none());
        let mut now = start;
        while now < start + MAX_AGE {
            assert!(all.find(now, busy).is_some());
            now += MAX_IDLE - SECOND;
        }
        assert!(all.find(start + MAX_AGE, busy).is_none());
    }

    #[test]
    fn a_user_who_signs_in_without_end_loses_only_its_own_idlest_sessions() {
        let (mut all, start, open) = (Sessions::default(), Instant::now(), opener());
        let other = open(&mut all, start, "other");
        let own = Vec::from_iter((1..=MAX_SESSIONS as u32).map(|at| open(&mut all, start + at * SECOND, "greedy")));
        assert_eq!(all.owners().len(), MAX_SESSIONS);
        let now = start + MAX_SESSIONS as u32 * SECOND;
        assert_eq!([other, own[0], own[1]].map(|key| all.find(now, key).is_some()), [true, false, true]);
    }
}
