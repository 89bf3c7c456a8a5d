//! Serves all the connections to one server, on one thread. What to send is left to the feed, and its encoding to the
//! protocol.

mod handshake;
mod laggards;
mod line;
mod poller;
mod session;
mod socket;
mod tls;
mod udp;
mod websocket;

use std::marker::PhantomData;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use handshake::Handshake;
use humantime::format_duration;
pub use laggards::SlowSubscribers;
use line::Line;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use poller::{Poller, Ready};
use session::Session;
pub use session::{Heard, Listener};
use slab::Slab;
pub use tls::Connector;
pub use udp::Dialer;
pub use websocket::Upgrade;

use crate::check::Checker;
use crate::login::Login;
use crate::protocol::Protocol;

/// The size of the shared read buffer: large enough to make the system call cheap, and small enough to stay in a
/// second-level cache.
const READ_BYTES: usize = 256 * 1024;
/// How many connections shake hands at a time, so as not to overflow the server's listen queue.
pub const HANDSHAKES: usize = 128;
/// How often heartbeats and stalls are looked at, and so the longest that a turn sleeps.
pub const TICK: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClientId(usize);

/// Where connections go, and how they get in.
#[derive(Clone)]
pub struct Target {
    pub address: SocketAddr,
    pub login: Login,
    pub tls: Option<Connector>,
    pub websocket: Option<Upgrade>,
    pub udp: Option<Dialer>,
}

struct Client<L> {
    socket: Line,
    session: Session<L>,
}

/// Sends what it is told to, and checks whatever comes. What to send, and when, is left to the feed.
pub struct Network<P, L = Checker> {
    target: Target,
    /// The steps of the handshake, of which each connection starts with a copy.
    handshake: Handshake,
    timeout: Duration,
    clients: Slab<Client<L>>,
    poller: Poller,
    ready: Vec<Ready>,
    buffer: Box<[u8]>,
    /// A buffer for a connection's answers to what it has just read.
    answers: Vec<u8>,
    next_tick: Instant,
    /// No UDP connection has a deadline before this.
    next_due: Option<Instant>,
    pub heard: Heard,
    protocol: PhantomData<P>,
}

impl<P: Protocol> Network<P> {
    /// How many messages have come to a client and passed its checks.
    pub fn received(&self, id: ClientId) -> u64 {
        self.clients[id.0].session.listener.received()
    }

    /// How many lossy messages, from a client or for it, have not arrived.
    pub fn lost(&self, id: ClientId) -> u64 {
        self.clients[id.0].session.lost
    }
}

impl<P: Protocol, L: Listener<P>> Network<P, L> {
    /// Makes sure that the process may hold that many `connections`, and opens none yet.
    pub fn new(target: &Target, connections: usize, timeout: Duration) -> Result<Self> {
        allow_descriptors(connections)?;
        Ok(Self {
            target: target.clone(),
            handshake: Handshake::new(P::handshake(&target.login)),
            timeout,
            clients: Slab::new(),
            poller: Poller::new().context("cannot set up epoll")?,
            ready: Vec::new(),
            buffer: vec![0; READ_BYTES].into(),
            answers: Vec::new(),
            next_tick: Instant::now(),
            next_due: None,
            heard: Heard { greeting: P::silent_greeting(), ..Heard::default() },
            protocol: PhantomData,
        })
    }

    /// Has the connections that are opened from now on go to `address`.
    pub fn redirect(&mut self, address: SocketAddr) {
        self.target.address = address;
    }

    /// Opens a connection and says hello, without waiting for the answer.
    pub fn connect(&mut self, listener: L) -> Result<ClientId> {
        self.connect_saying(listener, P::hello)
    }

    /// Opens a connection and sends what `hello` writes, without waiting for the answer.
    pub fn connect_saying(&mut self, listener: L, hello: fn(&Login, &mut Vec<u8>)) -> Result<ClientId> {
        let mut socket = Line::connect(&self.target, self.timeout).with_context(|| {
            let open = self.clients.len();
            format!("cannot connect with {open} open; check the server's limits and net.ipv4.ip_local_port_range")
        })?;
        if let Line::Tcp(socket) = &mut socket {
            socket.start(&self.target, self.timeout)?;
        }
        self.poller.add(&socket, self.clients.vacant_key())?;
        let id = ClientId(self.clients.insert(Client { socket, session: Session::new(listener, Instant::now()) }));
        let mut out = Vec::new();
        hello(&self.target.login, &mut out);
        self.send(id, &out)?;
        self.clients[id.0].session.handshake = self.handshake.clone();
        Ok(id)
    }

    pub fn listener(&self, id: ClientId) -> &L {
        &self.clients[id.0].session.listener
    }

    pub fn close(&mut self, id: ClientId) {
        self.clients.remove(id.0);
    }

    /// Closes with a TCP reset.
    pub fn reset(&mut self, id: ClientId) -> Result<()> {
        Ok(self.clients.remove(id.0).socket.reset()?)
    }

    /// Sends at once what the socket has room for, and the rest in later turns. During a handshake, it all waits.
    pub fn send(&mut self, id: ClientId, bytes: &[u8]) -> Result<()> {
        let client = &mut self.clients[id.0];
        if !client.session.handshake.hold(bytes) {
            client.send(id.0, bytes, &self.poller)?;
            client.note_deadline(&mut self.next_due);
        }
        Ok(())
    }

    /// Sends the frames that `encode` appends.
    pub fn say(&mut self, id: ClientId, encode: impl FnOnce(&mut Vec<u8>)) -> Result<()> {
        let mut out = Vec::new();
        encode(&mut out);
        self.send(id, &out)
    }

    /// Starts a flush; [`Self::is_flushed`] says when it is over.
    pub fn flush(&mut self, id: ClientId) -> Result<()> {
        let mut out = Vec::new();
        self.clients[id.0].session.flush::<P>(Instant::now(), &mut out);
        self.send(id, &out)
    }

    /// Returns once all that these clients have sent has taken effect.
    pub fn flush_and_wait(&mut self, ids: &[ClientId]) -> Result<()> {
        for &id in ids {
            self.flush(id)?;
        }
        for &id in ids {
            while !self.is_flushed(id) {
                self.turn(Instant::now() + TICK)?;
            }
        }
        Ok(())
    }

    pub fn is_flushed(&self, id: ClientId) -> bool {
        self.clients[id.0].session.is_flushed()
    }

    pub fn is_blocked(&self, id: ClientId) -> bool {
        self.clients[id.0].socket.is_blocked()
    }

    /// Waits for sockets until `deadline` at most, and serves each ready one once. Returns the time after that.
    pub fn turn(&mut self, deadline: Instant) -> Result<Instant> {
        self.poller.wait(deadline.min(self.next_tick).min(self.next_due.unwrap_or(deadline)), &mut self.ready)?;
        for Ready { key, readable, writable } in self.ready.drain(..) {
            let client = &mut self.clients[key];
            if readable {
                self.answers.clear();
                client.socket.receive(&mut self.buffer, |input| {
                    client.session.receive::<P>(Instant::now(), input, &mut self.heard, &mut self.answers)
                })?;
                client.send(key, &self.answers, &self.poller)?;
            }
            if writable {
                client.resume(key, &self.poller)?;
            }
            client.note_deadline(&mut self.next_due);
        }

        let now = Instant::now();
        if self.next_due.take_if(|due| *due <= now).is_some() {
            for (_, client) in &mut self.clients {
                if client.socket.deadline().is_some_and(|due| due <= now) {
                    client.socket.resume();
                }
                client.note_deadline(&mut self.next_due);
            }
        }
        if now >= self.next_tick {
            self.tick(now)?;
        }
        Ok(now)
    }

    fn tick(&mut self, now: Instant) -> Result<()> {
        self.next_tick = now + TICK;
        let heartbeat = self.heard.greeting.as_ref().and_then(|greeting| greeting.heartbeat);
        for (key, client) in &mut self.clients {
            ensure!(
                !client.session.is_stalled(now, self.timeout),
                "the server stalled: a connection had no answer for {}; see its log, or raise --timeout",
                format_duration(self.timeout),
            );
            if let Some(interval) = heartbeat {
                let mut out = Vec::new();
                client.session.keep_alive::<P>(now, interval, &mut out);
                client.send(key, &out, &self.poller)?;
                client.note_deadline(&mut self.next_due);
            }
        }
        Ok(())
    }
}

/// These methods keep a socket watched for room exactly while it is blocked.
impl<L> Client<L> {
    fn note_deadline(&self, next_due: &mut Option<Instant>) {
        *next_due = self.socket.deadline().into_iter().chain(*next_due).min();
    }

    fn send(&mut self, key: usize, bytes: &[u8], poller: &Poller) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        let was_blocked = self.socket.needs_room();
        self.socket.send(bytes);
        if self.socket.needs_room() && !was_blocked {
            poller.watch_writes(&self.socket, key, true)?;
        }
        Ok(())
    }

    fn resume(&mut self, key: usize, poller: &Poller) -> Result<()> {
        self.socket.resume();
        if !self.socket.is_blocked() {
            poller.watch_writes(&self.socket, key, false)?;
        }
        Ok(())
    }
}

/// Raises the limit on open files as far as it goes.
fn allow_descriptors(connections: usize) -> Result<()> {
    /// The descriptors kept free for the standard streams, the poller, and files in `/proc`.
    const SPARE: u64 = 16;

    let needed = connections as u64 + SPARE;
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    ensure!(needed <= most, "this needs {needed} open files and the limit is {most}; raise it with `ulimit -n`");
    Ok(setrlimit(Resource::RLIMIT_NOFILE, most, most)?)
}
