//! The life of a connection, and the calls that the driver makes on the engine.
//!
//! ```text
//! Dialing ──► Greeting ──► Online        a failure in any of these leads to Waiting, and then to Dialing;
//!                                        closing or giving up leads to Closed
//! ```

use std::time::{Duration, Instant};

use super::timers::Timers;
use super::{Engine, ServerUrl};
use crate::client::{Closed, ConnectionId, Disconnect, Event, RequestError};
use crate::wire::native::{ClientFrame, Hello, PREFACE, Welcome};

/// What the driver should be doing about a transport.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Link {
    /// The driver should have no transport for now.
    Idle,
    /// The driver should open a transport, and then call [`Engine::opened`] or [`Engine::failed`].
    Dial(ServerUrl),
    /// The driver should carry bytes on the open transport.
    Open,
    /// The client has closed, and the driver should end.
    Finished,
}

pub(super) enum Phase {
    Waiting {
        until: Instant,
    },
    Dialing {
        since: Instant,
    },
    /// Only HELLO is sent until WELCOME comes, so that a failed attempt loses no message.
    Greeting {
        since: Instant,
        hello: Vec<u8>,
    },
    Online {
        connection: ConnectionId,
        timers: Timers,
        /// Whether the application has been told of the connection, which happens once its subscriptions are live.
        announced: bool,
    },
    Closed(Closed),
}

impl Engine {
    pub fn link(&self) -> Link {
        match self.phase {
            Phase::Waiting { .. } => Link::Idle,
            Phase::Dialing { .. } => Link::Dial(self.dialer.server().clone()),
            Phase::Greeting { .. } | Phase::Online { .. } => Link::Open,
            Phase::Closed(_) => Link::Finished,
        }
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        matches!(self.phase, Phase::Closed(_))
    }

    #[inline]
    pub(super) fn is_online(&self) -> bool {
        matches!(self.phase, Phase::Online { .. })
    }

    /// Reports that the transport which [`Link::Dial`] asked for is open.
    pub fn opened(&mut self) {
        let Phase::Dialing { since } = self.phase else { return };
        self.identity.epoch = self.identity.epoch.saturating_add(1);
        let server = self.dialer.server();
        let millis = |interval: Duration| interval.as_millis().clamp(1, u32::MAX.into()) as u32;
        let mut hello = PREFACE.to_vec();
        ClientFrame::Hello(Hello {
            heartbeat_ms: self.options.heartbeat.map_or(0, millis),
            name: self.options.name.as_deref(),
            user: server.user.as_deref(),
            password: server.password.as_deref(),
            identity: Some(self.identity),
            ..Hello::default()
        })
        .encode(&mut hello);
        self.phase = Phase::Greeting { since, hello };
    }

    /// Reports that the transport could not be opened, or has broken.
    pub fn failed(&mut self, now: Instant, reason: Disconnect) {
        self.partial = Vec::new();
        let retry = match self.phase {
            Phase::Waiting { .. } | Phase::Closed(_) => return,
            Phase::Dialing { .. } | Phase::Greeting { .. } => self.dialer.attempt_failed(now, reason),
            Phase::Online { announced, .. } => {
                self.fail_in_flight(&reason);
                if announced {
                    self.emit(Event::Disconnected { reason });
                }
                Ok(self.dialer.connection_lost(now, self.options.retry_reconnect))
            }
        };
        match retry {
            Ok(_) if self.closing => self.abort(),
            Ok(until) => self.phase = Phase::Waiting { until },
            Err(error) => self.shut_down(Closed::GaveUp(error)),
        }
    }

    /// Whether [`Engine::transmit`] would give any bytes.
    #[inline]
    pub fn has_output(&self) -> bool {
        match &self.phase {
            Phase::Greeting { hello, .. } => !hello.is_empty(),
            Phase::Online { .. } => !self.outgoing.is_empty(),
            _ => false,
        }
    }

    /// Replaces `output` with all that is waiting to be sent. If this transport fails, the driver must not send those
    /// bytes on another.
    pub fn transmit(&mut self, now: Instant, output: &mut Vec<u8>) {
        output.clear();
        // This buffer and the send buffer are swapped, and one huge message should not leave either of them huge.
        output.shrink_to(self.options.send_buffer.saturating_mul(2));
        match &mut self.phase {
            Phase::Greeting { hello, .. } => output.append(hello),
            Phase::Online { timers, .. } if !self.outgoing.is_empty() => {
                self.outgoing.swap(output);
                timers.sent(now, self.outgoing.needs_flush());
            }
            _ => {}
        }
    }

    /// Whether the driver should read.
    ///
    /// While the application lags, reading stops, so that its messages wait in the broker. But any reply that it waits
    /// for is behind those messages, so reading goes on while it waits for one.
    #[inline]
    pub fn wants_input(&self) -> bool {
        self.subscriptions.unread() < self.options.receive_buffer
            || !self.is_online()
            || self.closing
            || !self.has_room()
            || self.outgoing.is_awaited()
            || self.subscriptions.is_awaited()
            || self.requests.is_awaited()
            || self.admin_requests.is_awaited()
    }

    /// When to call [`Engine::expire`] next.
    pub fn deadline(&self) -> Option<Instant> {
        match &self.phase {
            Phase::Waiting { until } => Some(*until),
            Phase::Dialing { since } | Phase::Greeting { since, .. } => since.checked_add(self.options.connect_timeout),
            Phase::Online { timers, .. } => self.packs.deadline().into_iter().chain([timers.deadline()]).min(),
            Phase::Closed(_) => None,
        }
    }

    /// Acts on what is due. Call it also whenever [`Engine::wants_input`] may have changed.
    ///
    /// One call changes the [`Link`] at most once, so a driver that looks after each sees every transport end.
    pub fn expire(&mut self, now: Instant) {
        let (due, listening) = (self.deadline().is_some_and(|deadline| deadline <= now), self.wants_input());
        match &mut self.phase {
            Phase::Waiting { .. } if due => self.phase = Phase::Dialing { since: now },
            Phase::Dialing { .. } | Phase::Greeting { .. } if due => {
                self.failed(now, Disconnect::Silence(self.options.connect_timeout));
            }
            Phase::Online { timers, .. } => {
                if let Some(silence) = timers.silence(now, listening) {
                    return self.failed(now, Disconnect::Silence(silence));
                }
                self.packs.expire(now, &mut self.outgoing);
                let is_due = timers.confirmation_due(now) || self.outgoing.needs_flush_now();
                if is_due && self.outgoing.needs_flush() && !self.outgoing.is_flushing() {
                    self.outgoing.flush(None);
                }
                if timers.heartbeat_due(now) && self.outgoing.is_empty() {
                    self.outgoing.control(ClientFrame::Heartbeat);
                }
            }
            _ => {}
        }
    }

    pub(super) fn welcomed(&mut self, now: Instant, welcome: Welcome<'_>) {
        let timers = Timers::new(now, Duration::from_millis(welcome.heartbeat_ms.into()));
        self.phase = Phase::Online { connection: welcome.connection, timers, announced: false };
        self.max_payload = welcome.max_payload as usize;
        self.directory_id = welcome.directory;
        self.dialer.learn(welcome.nodes);
        let mut first = self.subscriptions.renew();
        self.admin_requests.encode(&mut first);
        self.outgoing.start_connection(&first);
        self.announce();
    }

    /// Emits [`Event::Connected`] once the broker has answered every subscription on the new connection.
    pub(super) fn announce(&mut self) {
        if let Phase::Online { connection, announced: announced @ false, .. } = &mut self.phase
            && self.subscriptions.all_answered()
        {
            *announced = true;
            let event = Event::Connected { server: self.dialer.server().to_string(), connection: *connection };
            self.emit(event);
        }
    }

    /// Fails all that was in flight on a connection that has ended.
    fn fail_in_flight(&mut self, reason: &Disconnect) {
        self.requests.fail_through(self.outgoing.sent(), RequestError::Disconnected(reason.clone()), &mut self.notices);
        self.admin_requests.fail_all(&RequestError::Disconnected(reason.clone()), &mut self.notices);
        self.subscriptions.end_leaving(&mut self.notices);
        self.check_acks();
        self.outgoing.end_connection(reason, &mut self.notices);
    }

    pub(super) fn shut_down(&mut self, cause: Closed) {
        if self.is_closed() {
            return;
        }
        self.phase = Phase::Closed(cause.clone());
        self.partial = Vec::new();
        self.requests.fail_through(u64::MAX, cause.clone().into(), &mut self.notices);
        self.admin_requests.fail_all(&cause.clone().into(), &mut self.notices);
        self.packs.close_all(&mut self.outgoing);
        self.outgoing.abandon(&cause, &mut self.notices);
        self.subscriptions.end_all(&cause, &mut self.notices);
        self.emit(Event::Closed { cause });
    }
}
