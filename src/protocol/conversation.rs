//! The interface between a session and its protocol. The session owns the connection's life, and the protocol owns the
//! meaning of its frames.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use crate::access::LoginError;
use crate::address::quote;
use crate::broker::Handle;
use crate::connections::Wait;
use crate::context::Counter;
use crate::message::{ClientId, Headers};
use crate::transport::tls::Tls;
use crate::wire::native::{CloseReason, MISSED_HEARTBEATS};

/// A protocol's state for one connection. It reads frames, calls the broker and writes replies.
pub trait Conversation {
    /// Sends the protocol's greeting, if the server speaks first in it. `tls` is what the client may still upgrade to.
    fn greet(&self, _call: &mut Call<'_>, _endpoints: Endpoints, _tls: Option<&Tls>) {}

    /// Acts on the frame at the start of `bytes`, and gives its size.
    fn step(&mut self, call: &mut Call<'_>, bytes: &[u8]) -> Result<usize, Stop>;

    /// Acts on whole frames, taking each off the front of `bytes`.
    fn receive(&mut self, call: &mut Call<'_>, bytes: &mut &[u8]) -> Stop {
        loop {
            match self.step(call, bytes) {
                Ok(used) => *bytes = &bytes[used..],
                Err(stop) => return stop,
            }
        }
    }

    /// Does what needs no input, when the broker has woken a session that has none waiting. It may wait or yield.
    fn attend(&mut self, _call: &mut Call<'_>) -> Result<(), Stop> {
        Ok(())
    }

    /// Returns who the client is, once the handshake is done.
    fn peer(&self) -> Option<&Peer>;

    /// Returns the ID by which the client is known on its next connection, if it has one.
    fn client_id(&self) -> Option<ClientId> {
        None
    }

    /// Returns how many bytes of the client's input it holds, which count against the memory budget.
    fn held_bytes(&self) -> usize {
        0
    }

    /// Whether a full disk blocks its publishes, rather than refuse them.
    fn may_be_blocked(&self) -> bool {
        false
    }

    /// Appends a heartbeat.
    fn heartbeat(&self, out: &mut Vec<u8>);

    /// Appends the frame that tells the client why the broker closes the connection.
    fn farewell(&self, close: &Close, out: &mut Vec<u8>);

    /// Returns the bytes with which a client answers [`Conversation::farewell`], if it does. The session waits for
    /// them, since some clients otherwise report the closed socket instead of the reason.
    fn answer_to_farewell(&self) -> Option<&'static [u8]> {
        None
    }
}

/// The two ends of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Endpoints {
    pub local: SocketAddr,
    pub peer: SocketAddr,
}

/// What a conversation may use while it acts on its input.
pub struct Call<'a> {
    pub broker: Handle<'a>,
    /// The client's address.
    pub from: IpAddr,
    pub scratch: &'a mut Scratch,
}

impl Call<'_> {
    /// Logs the client in. A missing name or password is passed as an empty one. After [`Wait`], call it again.
    pub fn log_in(&mut self, name: &[u8], password: &[u8]) -> Result<Result<(), LoginError>, Wait> {
        let outcome = self.broker.log_in(self.from, name, password)?;
        if let Err(LoginError::Unavailable(_)) = outcome {
            return Ok(outcome);
        }
        self.broker.count(Counter::LoginsFailed, outcome.is_err().into());
        // An unknown name is not logged, since it may be a password that was typed in the wrong place.
        if outcome.is_err() && str::from_utf8(name).is_ok_and(|name| self.broker.catalog().users().find(name).is_some())
        {
            tracing::warn!(id = %self.broker.connection_id(), "a login as {} has failed", quote(name));
        }
        Ok(outcome)
    }

    /// Leaves the rest of the work to a later turn, if this turn has done its share.
    #[inline(always)]
    pub fn yield_if_busy(&self) -> Result<(), Stop> {
        if self.broker.is_busy() { Err(Stop::Yield) } else { Ok(()) }
    }

    /// Sends the bytes that `write` appends, after all that is already waiting for the connection.
    pub fn reply(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        self.broker.reply(write);
    }
}

/// Buffers for putting a message into the broker's encoding. A shard's connections share them, so an idle one needs
/// none.
#[derive(Default)]
pub struct Scratch {
    pub message: Vec<u8>,
    pub headers: Headers,
    /// These hold the escaped forms of a NATS message's subject and reply subject.
    pub subjects: [Vec<u8>; 2],
}

impl Scratch {
    const KEPT_BYTES: usize = 1024 * 1024;

    /// Frees the buffer if a huge message has made it grow.
    pub fn tidy(&mut self) {
        if self.message.capacity() > Self::KEPT_BYTES {
            self.message = Vec::new();
        }
    }
}

/// What the handshake has established about the client.
pub struct Peer {
    pub name: Option<Arc<str>>,
    pub heartbeat: Duration,
    /// For how many of those intervals the client may be silent.
    pub patience: u32,
}

impl Peer {
    const MAX_NAME_CHARS: usize = 128;

    pub fn new(name: Option<&str>, heartbeat: Duration) -> Self {
        let name = name.map(|name| name.chars().take(Self::MAX_NAME_CHARS).collect::<String>().into());
        Self { name, heartbeat, patience: MISSED_HEARTBEATS }
    }
}

/// Why a conversation leaves the next frame unread.
pub enum Stop {
    /// The frame is not whole, and takes at least this many bytes.
    Need(usize),
    /// The broker wakes the session when it may go on.
    Wait,
    /// The turn's budget is spent, so the session goes on in a later turn.
    Yield,
    Close(Close),
    /// The client has asked to close the connection, and has been answered.
    Done,
}

/// Why the broker ends a connection.
pub struct Close {
    pub reason: CloseReason,
    pub text: String,
}

impl Close {
    pub fn new(reason: CloseReason, text: impl ToString) -> Self {
        Self { reason, text: text.to_string() }
    }
}

impl From<LoginError> for Close {
    fn from(error: LoginError) -> Self {
        let reason = match error {
            LoginError::Wrong | LoginError::Missing | LoginError::NoGuest => CloseReason::LOGIN_REFUSED,
            LoginError::TooManyConnections(_) | LoginError::Busy => CloseReason::LIMIT,
            LoginError::Unavailable(_) => CloseReason::UNAVAILABLE,
        };
        Self::new(reason, error)
    }
}

impl From<Wait> for Stop {
    fn from(_: Wait) -> Self {
        Self::Wait
    }
}

impl From<Close> for Stop {
    fn from(close: Close) -> Self {
        Self::Close(close)
    }
}
