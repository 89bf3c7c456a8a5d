//! Why a stream cannot be read.

use crate::address::SubjectError;
use crate::client::{RequestError, SubscribeError, Unopened};

/// Why a stream cannot be read, or cannot be read any further.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ReplayError {
    /// The pattern breaks a rule, or is one that a stream cannot filter by.
    #[error(transparent)]
    Pattern(#[from] SubjectError),
    /// The name of the stream or of the durable place breaks a rule.
    #[error("{0:?} cannot name a stream or a place in one; use 1 to 255 bytes, and no blank or any of . * > / \\")]
    Name(String),
    /// The speed is not a positive number.
    #[error("the speed must be a number above 0, such as 0.5 or 10")]
    Speed,
    /// No stream keeps any subject of this pattern.
    #[error("no stream keeps {0:?}; add one with `corecast stream add`")]
    NotKept(String),
    /// Each of these streams keeps a part of the pattern, and they have no common order.
    #[error("the streams {} each keep a part of the pattern; narrow it, or name one of them", .0.join(", "))]
    SeveralStreams(Vec<String>),
    /// There is no stream of this name, or it has been removed.
    #[error("there is no stream {0:?}; list them with `corecast stream list`")]
    NoStream(String),
    /// This stream has been made again or restored since the reading began, so its sequence numbers mean other messages.
    #[error("stream {0:?} has been made again or restored from a backup; start reading it afresh")]
    Replaced(String),
    /// The stream has no durable place of this name, or it has been removed.
    #[error("the stream has no durable place {0:?}; make one by starting from a time or a sequence number")]
    NoPlace(String),
    /// The stream has a consumer of this name that is for other subjects, or is not a place that a reader has made.
    #[error("the stream's consumer {0:?} has another pattern or other settings; use that pattern, or another name")]
    OtherPlace(String),
    /// The broker has refused a request, for this reason.
    #[error("the broker refused to replay the stream: {0}")]
    Refused(String),
    /// The broker has no streams, or its answer cannot be read.
    #[error("the broker does not answer as one that has streams; upgrade it")]
    Unsupported,
    /// A request could not be made.
    #[error(transparent)]
    Request(RequestError),
    /// The subscription for the messages could not be made.
    #[error(transparent)]
    Subscribe(#[from] SubscribeError),
    /// One message cannot be unscrambled. Only after this error does the reader go on.
    #[error(transparent)]
    Unopened(#[from] Unopened),
}
