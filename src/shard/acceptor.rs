//! Owns the listening sockets, and shares new connections among the shards. Shard 0 does this for all of them, and
//! leaves serving a connection to the shard that gets it.

use std::io;
use std::net::{Shutdown, SocketAddr, TcpStream, ToSocketAddrs};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::time::{Duration, Instant};

use io_uring::types::Fd;
use io_uring::{cqueue, opcode};
use rustix::process::{Resource, getrlimit};
use socket2::{Domain, SockRef, Socket, Type};
use tracing::warn;

use super::host::room_for_connections;
use super::pace::UNSENT_BYTES;
use super::ring::{Completion, Ring, Token};
use super::{Service, StartError};
use crate::patience::while_busy;
use crate::placement::ShardId;
use crate::protocol::Endpoints;
use crate::session::Sessions;

/// The kernel cuts this to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;
const RETRY_AFTER: Duration = Duration::from_millis(100);
const WARN_EVERY: Duration = Duration::from_secs(10);

pub struct Listener {
    socket: Socket,
    pub service: Service,
    pub address: SocketAddr,
}

impl Listener {
    pub fn bind(service: Service, address: &str, flag: &'static str) -> Result<Self, StartError> {
        bind_socket(address, flag).map(|(socket, address)| Self { socket, service, address })
    }
}

/// `flag` is the option that would change `address`, for the error message.
pub fn bind_socket(address: &str, flag: &'static str) -> Result<(Socket, SocketAddr), StartError> {
    let bind = || {
        let address = address.to_socket_addrs()?.next().ok_or(io::ErrorKind::AddrNotAvailable)?;
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        // Accepted sockets inherit these.
        socket.set_tcp_nodelay(true)?;
        socket.set_tcp_notsent_lowat(UNSENT_BYTES)?;
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        let address = socket.local_addr()?.as_socket().unwrap_or(address);
        Ok((socket, address))
    };
    while_busy(|error| error.kind() == io::ErrorKind::AddrInUse, bind).map_err(|cause| match cause.kind() {
        io::ErrorKind::AddrInUse => StartError::PortInUse { address: address.into(), flag },
        _ => StartError::Listen { address: address.into(), flag, cause },
    })
}

pub struct Acceptor {
    listeners: Vec<Listener>,
    /// How many connections each shard has.
    loads: Vec<usize>,
    /// How many connections there are in all, and how many there are descriptors for.
    count: usize,
    room: usize,
    pub limit: usize,
    /// The listeners that are not accepting, and when to try them again.
    resting: Vec<u32>,
    retry_at: Option<Instant>,
    warned_at: Option<Instant>,
    closed: bool,
}

impl Acceptor {
    pub fn new(listeners: Vec<Listener>, shards: usize, limit: usize) -> Self {
        let resting = (0..listeners.len() as u32).collect();
        let (loads, room) = (vec![0; shards], room_for_connections(shards));
        Self { listeners, loads, count: 0, room, limit, resting, retry_at: None, warned_at: None, closed: false }
    }

    /// How many connections there may be.
    pub fn most(&self) -> usize {
        self.room.min(self.limit)
    }

    pub fn start(&mut self, now: Instant) {
        self.retry_at = (!self.closed).then_some(now);
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.retry_at
    }

    pub fn expire(&mut self, now: Instant, ring: &mut Ring) {
        if self.retry_at.take_if(|at| *at <= now).is_some() {
            for index in self.resting.drain(..) {
                let listener = Fd(self.listeners[index as usize].socket.as_raw_fd());
                let accept = opcode::AcceptMulti::new(listener).flags(libc::SOCK_CLOEXEC).build();
                // SAFETY: it points to no memory, and the listener is kept for as long as the shard runs.
                unsafe { ring.push(Token::Accept(index), accept) };
            }
        }
    }

    /// Takes the result of an accept. Returns the new connection with the shard that is to serve it, which has the
    /// fewest.
    pub fn on_accepted(
        &mut self,
        now: Instant,
        index: u32,
        done: &Completion,
        sessions: &Sessions,
    ) -> Option<(ShardId, TcpStream, Service)> {
        // SAFETY: the result of an accept is a new descriptor, which nothing else owns.
        let accepted = done.result().map(|fd| unsafe { TcpStream::from_raw_fd(fd as RawFd) });
        if self.closed {
            return None;
        }
        if !cqueue::more(done.flags) {
            self.resting.push(index);
            self.retry_at = Some(if accepted.is_ok() { now } else { now + RETRY_AFTER });
        }
        let stream = accepted.inspect_err(|error| self.warn(now, error)).ok()?;
        if self.count >= self.most() {
            if let (Ok(local), Ok(peer)) = (stream.local_addr(), stream.peer_addr()) {
                let (service, endpoints) = (self.listeners[index as usize].service, Endpoints { local, peer });
                let words =
                    service.turn_away(sessions, endpoints, "the broker has too many connections; try again later");
                // A new socket's buffer has room for the refusal, and nothing is lost if the socket is broken.
                _ = SockRef::from(&stream).send_with_flags(&words, libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL);
            }
            self.warn(now, &io::Error::from_raw_os_error(libc::EMFILE));
            return None;
        }
        self.count += 1;
        let (shard, load) = self.loads.iter_mut().enumerate().min_by_key(|(_, load)| **load)?;
        *load += 1;
        Some((ShardId(shard as u8), stream, self.listeners[index as usize].service))
    }

    /// Counts a connection that came straight to a shard, if there is room for it.
    pub fn admit(&mut self, now: Instant, shard: ShardId) -> bool {
        if self.count >= self.most() {
            self.warn(now, &io::Error::from_raw_os_error(libc::EMFILE));
            return false;
        }
        self.count += 1;
        self.loads[shard.index()] += 1;
        true
    }

    /// Keeps this many more descriptors free for other uses.
    pub fn set_aside(&mut self, descriptors: usize) {
        self.room = self.room.saturating_sub(descriptors);
    }

    pub fn on_closed(&mut self, shard: ShardId) {
        self.loads[shard.index()] -= 1;
        self.count -= 1;
    }

    /// Stops listening.
    pub fn close(&mut self) {
        (self.closed, self.retry_at) = (true, None);
        for listener in &self.listeners {
            let _ = listener.socket.shutdown(Shutdown::Both);
        }
    }

    fn warn(&mut self, now: Instant, error: &io::Error) {
        if self.warned_at.is_some_and(|at| now < at + WARN_EVERY) {
            return;
        }
        self.warned_at = Some(now);
        match error.raw_os_error() {
            _ if self.count >= self.limit => {
                warn!("there are {} connections, so new ones are closed; raise limits.connections", self.limit);
            }
            Some(libc::EMFILE) => warn!(
                "out of file descriptors at {}, so new connections are closed; raise the limit with `ulimit -n` or LimitNOFILE=",
                getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX),
            ),
            Some(libc::ENFILE) => warn!("the system is out of files, so new connections wait; raise fs.file-max"),
            _ => warn!("cannot accept a connection, and will try again: {error}"),
        }
    }
}
