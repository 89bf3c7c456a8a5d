//! Checks logins away from the shards: one thread that decides, and a few that hash.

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

/// The most threads that hash for sources with no failures behind them. Each takes 19 MiB while it does.
const MAX_HASHERS: usize = 4;

/// An attempt to log in.
pub struct LoginRequest {
    pub from: IpAddr,
    pub name: Box<str>,
    /// The user of that name, if there is one.
    pub user: Option<Arc<User>>,
    pub password: Password,
    /// Whether it counts against the user's connections.
    pub takes_seat: bool,
}

#[derive(Clone, Debug)]
pub struct Admission {
    /// The password is right for this hash.
    pub hash: PasswordHash,
    pub seat: Option<Seat>,
}

/// One of a user's connections, for as long as this lives.
#[derive(Clone, Debug, Default)]
pub struct Seat(Arc<()>);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LoginError {
    /// It does not say which, nor that the user is disabled.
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
}

type Callback = Box<dyn FnOnce(Result<Admission, LoginError>) + Send>;

enum Event {
    LoginRequest(LoginRequest, Callback),
    Checked { hasher: usize, key: Key, is_right: bool },
}

/// Its threads last as long as the process.
#[derive(Clone)]
pub struct Authenticator(Sender<Event>);

struct Hasher {
    lane: Lane,
    checks: Sender<Check>,
    is_free: bool,
}

impl Authenticator {
    /// `give_way` is called on the thread that hashes for suspects, to lower its priority.
    pub fn start(give_way: fn()) -> io::Result<Self> {
        let (events, received) = mpsc::channel();
        let count = thread::available_parallelism().map_or(1, usize::from).div_ceil(2).min(MAX_HASHERS);
        let lanes = std::iter::repeat_n(Lane::Trusted, count).chain([Lane::Suspect]).enumerate();
        let hashers = lanes
            .map(|(index, lane)| Hasher::start(index, lane, give_way, events.clone()))
            .collect::<Result<_, _>>()?;
        thread::Builder::new().name("authenticator".into()).spawn(move || decide(&received, hashers))?;
        Ok(Self(events))
    }

    /// Never waits. `answer` is called once, on another thread.
    pub fn submit(&self, request: LoginRequest, answer: impl FnOnce(Result<Admission, LoginError>) + Send + 'static) {
        _ = self.0.send(Event::LoginRequest(request, Box::new(answer)));
    }
}

impl Hasher {
    fn start(hasher: usize, lane: Lane, give_way: fn(), events: Sender<Event>) -> io::Result<Self> {
        let (checks, received) = mpsc::channel::<Check>();
        thread::Builder::new().name(format!("hasher-{hasher}")).spawn(move || {
            if lane == Lane::Suspect {
                give_way();
            }
            for check in received {
                _ = events.send(Event::Checked { hasher, key: check.key, is_right: check.run() });
            }
        })?;
        Ok(Self { lane, checks, is_free: true })
    }
}

fn decide(events: &Receiver<Event>, mut hashers: Vec<Hasher>) {
    let mut queue = LoginQueue::<Callback>::new(super::random_bytes());
    loop {
        let wait = queue.next_deadline().map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
        match events.recv_timeout(wait) {
            Ok(Event::LoginRequest(request, answer)) => queue.submit(Instant::now(), request, answer),
            Ok(Event::Checked { hasher, key, is_right }) => {
                hashers[hasher].is_free = true;
                queue.checked(Instant::now(), key, is_right);
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        let now = Instant::now();
        while let Some((answer, outcome)) = queue.next_answer(now) {
            answer(outcome);
        }
        for hasher in hashers.iter_mut().filter(|hasher| hasher.is_free) {
            if let Some(check) = queue.next_check(now, hasher.lane) {
                hasher.is_free = hasher.checks.send(check).is_err();
            }
        }
    }
}
