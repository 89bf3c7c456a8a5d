//! Decides which server to try next, and when. The driver opens the sockets.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::ServerUrl;
use crate::client::{ConnectError, Disconnect};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
pub const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// A node that says `unavailable` is alive, and its cluster is likely to have a leader again within a moment.
const ELECTION_PAUSE: Duration = Duration::from_millis(250);
/// At most this many servers are learned from a cluster.
const MAX_LEARNED: usize = 64;

/// Tries the servers in turn. After each round it pauses, for a time that doubles up to a limit.
pub struct Dialer {
    /// The first `given` of these are the application's, and the others have been learned from a cluster.
    servers: Vec<ServerUrl>,
    given: usize,
    current: usize,
    /// How each server tried in this round failed.
    failures: Vec<(String, Disconnect)>,
    /// One of them has refused the login, and can be believed.
    is_refused: bool,
    pause: Duration,
    give_up_at: Option<Instant>,
    has_connected: bool,
    random: fastrand::Rng,
}

fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok_and(|ip| ip.to_canonical().is_loopback())
}

impl Dialer {
    pub fn new(now: Instant, servers: Vec<ServerUrl>, retry_for: Duration, random: fastrand::Rng) -> Self {
        let give_up_at = now.checked_add(retry_for);
        Self {
            given: servers.len(),
            servers,
            current: 0,
            failures: Vec::new(),
            is_refused: false,
            pause: FIRST_PAUSE,
            give_up_at,
            has_connected: false,
            random,
        }
    }

    /// The server in use, or the one to try.
    pub fn server(&self) -> &ServerUrl {
        &self.servers[self.current]
    }

    /// Adds the nodes that the server in use has named, to be reached in the same way and with the same login.
    pub fn learn(&mut self, nodes: Option<&str>) {
        let (from, named) = (self.server().clone(), nodes.and_then(|it| ServerUrl::parse_list(it).ok()));
        let is_alike = |it: &ServerUrl| (it.is_udp, it.is_websocket) == (from.is_udp, from.is_websocket);
        // Another machine's loopback address would lead to whatever runs on this one.
        let is_reachable = |it: &ServerUrl| is_loopback(&from.host) || !is_loopback(&it.host);
        for ServerUrl { host, port, .. } in named.into_iter().flatten().filter(is_alike).filter(is_reachable) {
            let is_known = self.servers.iter().any(|it| is_alike(it) && (&it.host, it.port) == (&host, port));
            if !is_known && self.servers.len() < self.given + MAX_LEARNED {
                self.servers.push(ServerUrl { host, port, ..from.clone() });
            }
        }
    }

    /// Moves to the next server, and returns when to try it. It gives up only at the end of a round, so that every
    /// server is tried.
    pub fn attempt_failed(&mut self, now: Instant, reason: Disconnect) -> Result<Instant, ConnectError> {
        // A learned address may lead to some other broker, whose refusal must not end a client during a failover.
        self.is_refused |= reason.is_refused_login() && (self.current < self.given || !self.has_connected);
        self.failures.push((self.server().to_string(), reason));
        self.move_on();
        if self.failures.len() < self.servers.len() {
            return Ok(now);
        }
        let is_any_unavailable = self.failures.iter().any(|(_, reason)| reason.is_unavailable());
        // A cluster's nodes have the same users, and one that is unavailable checks no login. So one refusal is enough.
        let is_cluster = self.servers.len() > self.given || is_any_unavailable;
        if self.failures.iter().all(|(_, reason)| reason.is_refused_login()) || is_cluster && self.is_refused {
            return Err(ConnectError::LoginRefused { failures: std::mem::take(&mut self.failures) });
        }
        // A certificate error is final only before the first connection. Later it may be a mistake on the broker that
        // is about to be fixed.
        if !self.has_connected && self.failures.iter().all(|(_, reason)| reason.needs_other_tls()) {
            return Err(ConnectError::Tls { failures: std::mem::take(&mut self.failures) });
        }
        if self.give_up_at.is_some_and(|limit| now >= limit) {
            return Err(ConnectError::Unreachable { failures: std::mem::take(&mut self.failures) });
        }
        if is_any_unavailable {
            self.pause = self.pause.min(ELECTION_PAUSE);
        }
        Ok(self.start_round(now))
    }

    /// Starts a new round with the next server, and returns when to try it.
    pub fn connection_lost(&mut self, now: Instant, retry_for: Duration) -> Instant {
        self.has_connected = true;
        (self.pause, self.give_up_at) = (FIRST_PAUSE, now.checked_add(retry_for));
        self.move_on();
        self.start_round(now)
    }

    fn move_on(&mut self) {
        self.current = (self.current + 1) % self.servers.len();
    }

    /// Returns when the next round starts. The jitter keeps a restarted broker's clients from all coming back at once.
    fn start_round(&mut self, now: Instant) -> Instant {
        let start = now + self.pause.mul_f64(0.5 + self.random.f64() / 2.0);
        self.pause = LONGEST_PAUSE.min(self.pause * 2);
        self.failures.clear();
        self.is_refused = false;
        self.give_up_at.map_or(start, |limit| start.min(limit))
    }
}
