//! The named reasons for refusing a frame and for closing a connection.

use std::fmt;

/// Declares an open set of numbered, named codes: one from a newer peer is kept as its number.
macro_rules! codes {
    ($(#[$about:meta])* $name:ident { $($(#[$doc:meta])* $constant:ident = $number:literal, $label:literal;)* }) => {
        $(#[$about])*
        #[derive(Clone, Copy, PartialEq, Eq, Hash)]
        #[cfg_attr(feature = "server", derive(serde::Serialize, serde::Deserialize))]
        pub struct $name(pub u16);

        impl $name {
            $($(#[$doc])* pub const $constant: Self = Self($number);)*
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self.0 {
                    $($number => f.write_str($label),)*
                    other => write!(f, "code-{other}"),
                }
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    };
}

codes! {
    /// Why the broker refused a publish or a subscription. The connection stays open.
    ErrorCode {
        /// A subject, pattern, channel or channel set breaks a rule.
        BAD_ADDRESS = 1, "bad-address";
        /// The payload is over the broker's limit.
        TOO_LARGE = 2, "too-large";
        /// The message's lengths or headers are wrong.
        BAD_MESSAGE = 3, "bad-message";
        /// The broker does not know a flag or an option.
        UNSUPPORTED = 4, "unsupported";
        /// The subscription's ID is in use, or its options are not allowed.
        BAD_SUBSCRIPTION = 5, "bad-subscription";
        /// One of the broker's limits is reached.
        LIMIT = 6, "limit";
        /// A backlog that would take the message is at its policy's limit.
        BACKLOG_FULL = 7, "backlog-full";
        /// The broker's disk is full.
        DISK_FULL = 8, "disk-full";
        /// There is no such durable subscription, or it has been deleted.
        NOT_FOUND = 9, "not-found";
        /// The user has no right to do that.
        FORBIDDEN = 10, "forbidden";
    }
}

codes! {
    /// Why the broker closed a connection.
    CloseReason {
        /// The broker is stopping.
        SHUTDOWN = 1, "shutdown";
        /// The client sent bytes that are not a frame, or a frame out of turn.
        PROTOCOL_ERROR = 2, "protocol-error";
        /// The two sides have no protocol version in common.
        UNSUPPORTED_VERSION = 3, "unsupported-version";
        /// The client did not introduce itself in time.
        HANDSHAKE_TIMEOUT = 4, "handshake-timeout";
        /// The client fell silent.
        HEARTBEAT_TIMEOUT = 5, "heartbeat-timeout";
        /// The client does not read what may not be dropped, or holds the most when memory is short.
        SLOW_CONSUMER = 6, "slow-consumer";
        /// The broker has as many connections as it may.
        LIMIT = 7, "limit";
        /// The client connected without TLS, and may not.
        TLS_REQUIRED = 8, "tls-required";
        /// The user or password is wrong or missing, or the user may no longer log in.
        LOGIN_REFUSED = 9, "login-refused";
        /// An operator has closed it.
        KICKED = 10, "kicked";
        /// This node of a cluster does not serve, and another may.
        UNAVAILABLE = 11, "unavailable";
    }
}
