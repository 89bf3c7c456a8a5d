//! Checks logins away from the shards, on one thread that runs the login queue and a few threads that hash. The caller
//! looks the user up, and acts on the result.

mod login_queue;
#[cfg(test)]
mod tests;

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};
use std::{io, thread};

use login_queue::{Check, Key, Lane, LoginQueue};

use super::{Password, PasswordHash, User};

/// The most threads that hash for sources that are not suspects. Each takes 19 MiB while it hashes.
const MAX_HASHERS: usize = 4;

/// An attempt to log in.
pub struct LoginRequest {
    pub from: IpAddr,
    pub name: Box<str>,
    /// The user of that name, if there is one.
    pub user: Option<Arc<User>>,
    pub password: Password,
    /// Whether the login counts against the user's limit on connections.
    pub is_connection: bool,
}

/// The result of a successful login.
#[derive(Clone, Debug)]
pub struct Admission {
    /// The hash that the password was checked against. The caller must make sure that the user still has it.
    pub hash: PasswordHash,
    pub permit: Option<ConnectionPermit>,
}

/// Counts as one of a user's connections until it is dropped.
#[derive(Clone, Debug, Default)]
pub struct ConnectionPermit(Arc<()>);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LoginError {
    /// The error does not say which of the two is wrong, nor whether the user is disabled.
    #[error("the user or the password is wrong; check both")]
    Wrong,
    #[error("the broker needs a user and a password; give them, or have an administrator run `corecast user add`")]
    Missing,
    #[error(
        "guest does not get in over WebSocket; log in as a user (`corecast user add`), or give the config file an \
         [anonymous] table"
    )]
    NoGuest,
    #[error("user connection limit ({0}) is reached; close some, or raise it with `corecast user set`")]
    TooManyConnections(usize),
    #[error("the broker has too many logins to check; try again later")]
    Busy,
    /// This node of a cluster does not serve.
    #[error("{0}")]
    Unavailable(&'static str),
}

type Callback = Box<dyn FnOnce(Result<Admission, LoginError>) + Send>;

enum Event {
    LoginRequest(LoginRequest, Callback),
    Checked { hasher: usize, key: Key, is_right: bool },
}

/// A handle on the threads that check logins. They last as long as the process.
#[derive(Clone)]
pub struct Authenticator(Sender<Event>);

struct Hasher {
    lane: Lane,
    checks: Sender<Check>,
    is_free: bool,
}

impl Authenticator {
    /// Starts the threads. `lower_priority` is called on the one that hashes for suspects, to lower its priority.
    pub fn start(lower_priority: fn()) -> io::Result<Self> {
        let (events, received) = mpsc::channel();
        let count = thread::available_parallelism().map_or(1, usize::from).div_ceil(2).min(MAX_HASHERS);
        let lanes = std::iter::repeat_n(Lane::Trusted, count).chain([Lane::Suspect]).enumerate();
        let hashers = lanes
            .map(|(index, lane)| Hasher::start(index, lane, lower_priority, events.clone()))
            .collect::<Result<_, _>>()?;
        thread::Builder::new().name("authenticator".into()).spawn(move || run_queue(&received, hashers))?;
        Ok(Self(events))
    }

    /// Queues a login without waiting. `callback` is called once with the result, on another thread.
    pub fn submit(&self, request: LoginRequest, callback: impl FnOnce(Result<Admission, LoginError>) + Send + 'static) {
        _ = self.0.send(Event::LoginRequest(request, Box::new(callback)));
    }
}

impl Hasher {
    fn start(hasher: usize, lane: Lane, lower_priority: fn(), events: Sender<Event>) -> io::Result<Self> {
        let (checks, received) = mpsc::channel::<Check>();
        thread::Builder::new().name(format!("hasher-{hasher}")).spawn(move || {
            if lane == Lane::Suspect {
                lower_priority();
            }
            for check in received {
                _ = events.send(Event::Checked { hasher, key: check.key, is_right: check.run() });
            }
        })?;
        Ok(Self { lane, checks, is_free: true })
    }
}

fn run_queue(events: &Receiver<Event>, mut hashers: Vec<Hasher>) {
    let mut queue = LoginQueue::<Callback>::new(super::random_bytes());
    loop {
        let wait = queue.next_deadline().map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
        match events.recv_timeout(wait) {
            Ok(Event::LoginRequest(request, callback)) => queue.submit(Instant::now(), request, callback),
            Ok(Event::Checked { hasher, key, is_right }) => {
                hashers[hasher].is_free = true;
                queue.checked(Instant::now(), key, is_right);
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        let now = Instant::now();
        while let Some((callback, outcome)) = queue.next_reply(now) {
            callback(outcome);
        }
        for hasher in hashers.iter_mut().filter(|hasher| hasher.is_free) {
            if let Some(check) = queue.next_check(now, hasher.lane) {
                hasher.is_free = hasher.checks.send(check).is_err();
            }
        }
    }
}
