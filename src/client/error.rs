//! The client's errors, with one type for each operation.

use std::time::Duration;

use super::{CloseReason, ErrorCode, HeaderError, LevelError, Options, TlsError, Unopened, UrlError};
use crate::address::{ChannelError, SubjectError};
use crate::message::MAX_KEY_BYTES;

/// Why there is no connection to any server.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ConnectError {
    /// A server's URL cannot be used.
    #[error(transparent)]
    Url(#[from] UrlError),
    /// The name in the [`Options`] is too long.
    #[error("the client's name is too long; use at most {} bytes", Options::MAX_NAME_BYTES)]
    NameTooLong,
    /// Every server was tried until the time for that ran out.
    #[error("cannot connect to {}; check the address, and that `corecast serve` runs there", list(failures))]
    #[non_exhaustive]
    Unreachable {
        /// Each server's `host:port`, and how the last attempt on it failed.
        failures: Vec<(String, Disconnect)>,
    },
    /// A CA file, certificate or key cannot be used.
    #[error(transparent)]
    TlsFile(#[from] TlsError),
    /// With every server, a certificate was not accepted or TLS was required. Trying again would not help.
    #[error("cannot connect to {}", list(failures))]
    #[non_exhaustive]
    Tls {
        /// Each server's `host:port`, and what is wrong.
        failures: Vec<(String, Disconnect)>,
    },
    /// Every server has refused the user and password, or their absence. Trying again would not help.
    #[error("cannot log in to {}", list(failures))]
    #[non_exhaustive]
    LoginRefused {
        /// Each server's `host:port`, and its answer.
        failures: Vec<(String, Disconnect)>,
    },
    /// The tokio runtime stopped first.
    #[error("the tokio runtime stopped before the client connected; keep it running")]
    RuntimeStopped,
}

fn list(failures: &[(String, Disconnect)]) -> String {
    failures.iter().map(|(server, reason)| format!("{server} ({reason})")).collect::<Vec<_>>().join(" or ")
}

/// Why a connection ended, or an attempt at one failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Disconnect {
    /// The broker closed the connection, and said why.
    #[error("{reason}: {text}")]
    #[non_exhaustive]
    Broker {
        /// The reason, for programs.
        reason: CloseReason,
        /// The reason, for people.
        text: String,
    },
    /// The other side closed the connection without giving a reason.
    #[error("closed by the other side")]
    Ended,
    /// The network or the operating system reported an error.
    #[error("{text}")]
    #[non_exhaustive]
    Io {
        /// The error, for programs.
        kind: std::io::ErrorKind,
        /// The error, for people.
        text: String,
    },
    /// Nothing arrived for this long.
    #[error("no answer for {0:?}")]
    Silence(Duration),
    /// The bytes that arrived are not the native protocol.
    #[error("not the corecast protocol: {0}")]
    Protocol(String),
    /// One side did not accept the other's certificate. The text has the cause and the remedy.
    #[error("{0}")]
    Certificate(String),
}

impl Disconnect {
    pub(super) fn is_refused_login(&self) -> bool {
        matches!(self, Self::Broker { reason: CloseReason::LOGIN_REFUSED, .. })
    }

    pub(super) fn is_unavailable(&self) -> bool {
        matches!(self, Self::Broker { reason: CloseReason::UNAVAILABLE, .. })
    }

    /// Whether the failure will last until one side's TLS settings are changed.
    pub(super) fn needs_other_tls(&self) -> bool {
        matches!(self, Self::Certificate(_) | Self::Broker { reason: CloseReason::TLS_REQUIRED, .. })
    }
}

impl From<std::io::Error> for Disconnect {
    fn from(error: std::io::Error) -> Self {
        match error.kind() {
            // TLS ended without close_notify. Frames have lengths, so one that is cut short is never used.
            std::io::ErrorKind::UnexpectedEof => Self::Ended,
            kind => super::tls::explain(&error)
                .or_else(|| super::websocket::explain(&error))
                .unwrap_or_else(|| Self::Io { kind, text: error.to_string() }),
        }
    }
}

/// Why a client has stopped for good.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Closed {
    /// The application closed or dropped it, or stopped its runtime.
    #[error("the client is closed; connect a new one")]
    ByApplication,
    /// It could not connect again within [`Options::retry_reconnect`].
    #[error(transparent)]
    GaveUp(ConnectError),
}

/// The broker's refusal of a message or a subscription.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text} ({code})")]
#[non_exhaustive]
pub struct Refused {
    /// The rule that was broken, for programs.
    pub code: ErrorCode,
    /// The rule and the remedy, for people.
    pub text: String,
}

/// Why a message was not published. Nothing of it was sent.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PublishError {
    /// The subject breaks a rule.
    #[error(transparent)]
    Subject(SubjectError),
    /// The reply address breaks a rule.
    #[error("reply {0}")]
    ReplyTo(SubjectError),
    /// A QoS or priority is out of range.
    #[error(transparent)]
    Level(#[from] LevelError),
    /// The message's own ID, its schedule or its order key does not fit in its headers.
    #[error(transparent)]
    Id(#[from] HeaderError),
    /// The delay is too long, or the time too far ahead.
    #[error("the message would be due in more than 3,650 days; schedule it sooner")]
    TooLate,
    /// The schedule ID breaks a rule.
    #[error("the schedule ID is empty, too long or has a line break; use 1 to {MAX_KEY_BYTES} bytes on one line")]
    ScheduleId,
    /// The order key breaks a rule.
    #[error("the order key is empty, too long or has a line break; use 1 to {MAX_KEY_BYTES} bytes on one line")]
    OrderKey,
    /// The message to be answered has no reply address.
    #[error("the message has no reply address; answer only those whose `reply_to` is set")]
    NotARequest,
    /// A scrambled reply was to go to a subject that others may follow. A reply address is not sealed, so whoever
    /// replays a request could have a message sealed for a subject of their choice.
    #[error("a scrambled reply goes only to an inbox; have the requester name a reply address under _INBOX")]
    NotAnInbox,
    /// A message to a subject was to be packed.
    #[error("only channels can be packed; publish to a channel, or to the subject without packing")]
    PackedSubject,
    /// The payload is over the broker's limit.
    #[error("the payload is {len} bytes, over the broker's limit of {max}; split it, or raise max_payload there")]
    #[non_exhaustive]
    TooLarge {
        /// The bytes of the payload.
        len: usize,
        /// The most that the broker takes.
        max: usize,
    },
    /// The client has stopped.
    #[error(transparent)]
    Closed(#[from] Closed),
}

/// Why a persistent message is not known to be stored.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum StoreError {
    /// The message was not sent.
    #[error(transparent)]
    Publish(#[from] PublishError),
    /// The broker has refused the message, and will never store it.
    #[error("the broker refused the message: {0}")]
    Refused(Refused),
    /// The client stopped before the answer came. The message may have been stored.
    #[error("it is not known whether the message was stored: {0}")]
    Unanswered(Closed),
}

/// Why some messages may not have arrived. Where several things went wrong, this is the latest.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FlushError {
    /// The connection broke after messages were sent on it, and before the broker confirmed them.
    #[error("the connection broke ({reason}) with {count} message(s) unconfirmed; publish them again if they matter")]
    #[non_exhaustive]
    Unconfirmed {
        /// How many messages are unconfirmed. Any of them may have arrived.
        count: u64,
        /// Why the connection broke.
        reason: Disconnect,
    },
    /// The client stopped with messages still in its buffer.
    #[error("{count} message(s) were not delivered, or not confirmed: {cause}")]
    #[non_exhaustive]
    Abandoned {
        /// How many messages were not sent, or not confirmed.
        count: u64,
        /// Why the client stopped.
        cause: Closed,
    },
    /// The broker refused a message.
    #[error("the broker refused a message: {0}")]
    Refused(Refused),
    /// A subscription or the client ended, and the connection too, before the broker had confirmed acknowledgements.
    #[error("some acknowledgements were not confirmed, so their messages may come again; flush before leaving")]
    AcksLost,
}

/// Why there is no subscription.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SubscribeError {
    /// The pattern breaks a rule.
    #[error(transparent)]
    Pattern(#[from] SubjectError),
    /// The channel set breaks a rule.
    #[error(transparent)]
    Channels(#[from] ChannelError),
    /// The group's name is empty or too long.
    #[error("the group name is empty or too long; use 1 to 255 bytes")]
    GroupName,
    /// The durable's name is empty or too long.
    #[error("the durable's name is empty or too long; use 1 to 255 bytes")]
    DurableName,
    /// The broker refused the subscription.
    #[error("the broker refused the subscription: {0}")]
    Refused(Refused),
    /// The client has stopped.
    #[error(transparent)]
    Closed(#[from] Closed),
}

/// Why a request has no answer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RequestError {
    /// The request could not be published.
    #[error(transparent)]
    Publish(#[from] PublishError),
    /// The request's pattern or channel set breaks a rule.
    #[error(transparent)]
    Filter(SubscribeError),
    /// No subscription matched the request.
    #[error("no responders: nobody is subscribed to the request's address; check it, or start the service")]
    NoResponders,
    /// No answer came within this time. The request may still be acted on.
    #[error("no reply within {0:?}; check that the subscriber replies, or allow a longer timeout")]
    TimedOut(Duration),
    /// The connection broke after the request was sent. It may have been acted on.
    #[error("the connection broke ({0}) before the reply came; ask again if that is safe")]
    Disconnected(Disconnect),
    /// The broker refused the request, or the subscription for its answer.
    #[error("the broker refused the request: {0}")]
    Refused(Refused),
    /// The request was scrambled, and its answer cannot be opened.
    #[error("cannot open the reply: {}", .0.cause())]
    Unopened(Unopened),
    /// The client stopped while the request waited.
    #[error(transparent)]
    Closed(#[from] Closed),
}
