//! The errors of sending and receiving files.

use std::io;
use std::path::{Path, PathBuf};

use crate::address::SubjectError;
use crate::client::{Closed, Refused, StoreError, SubscribeError};

/// Why a transfer was not sent or received. Only after [`Broken`](Self::Broken) is anything of it lost.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TransferError {
    /// The subject breaks a rule, or leaves no room for a transfer's ID.
    #[error(transparent)]
    Subject(#[from] SubjectError),
    /// A file's name or kind does not allow sending it.
    #[error("cannot send {0:?}: {1}")]
    Unsendable(PathBuf, &'static str),
    /// The source cannot be read.
    #[error("cannot read {0:?}: {1}; check that it is there, and readable")]
    Read(PathBuf, io::Error),
    /// The source has changed since its transfer began, so the transfer is cancelled.
    #[error("{0:?} has changed since its transfer began, so that is cancelled; send it again once it is at rest")]
    Changed(PathBuf),
    /// The broker has had no room for half of the transfer's TTL.
    #[error("no receiver has made room in time: {0}")]
    NoRoom(Refused),
    /// A policy's `max_bytes` is less than a chunk of a stream.
    #[error("the broker takes no chunk of this size; use a smaller --chunk-size: {0}")]
    ChunkTooLarge(Refused),
    /// The broker has refused a chunk for good, or the client has stopped.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// A file cannot be written.
    #[error("cannot write {0:?}: {1}; make room or give the right to, and run again to go on")]
    Write(PathBuf, io::Error),
    /// The path to receive into exists, and is not a folder.
    #[error("{0:?} is not a folder; name one to receive into")]
    NotAFolder(PathBuf),
    /// The writer has failed.
    #[error("cannot write the output: {0}; check where it leads, and have the file sent again")]
    Output(io::Error),
    /// The transfer's name is taken. The transfer waits, in the broker or in staging files beside that name.
    #[error("{0:?} exists, and a transfer of that name waits; move it away, or allow overwriting with --overwrite")]
    Exists(PathBuf),
    /// Overwriting would replace a folder with a file, or anything else with a folder. The transfer waits beside it.
    #[error("{0:?} is in the way, and only one of it and what has come is a folder; move it away, and run again")]
    OtherKind(PathBuf),
    /// The next transfer is a folder, which cannot be a stream. It stays in the broker.
    #[error("the next transfer, {0:?}, is a folder; receive it into a folder")]
    Folder(String),
    /// The next message in the subject's queue is not the start of a transfer. It stays in the broker.
    #[error(
        "the next message for {0} does not start a transfer of this version; check the subject, \
         or take the message with `corecast sub {0} --exact --count 1`"
    )]
    NotAnOffer(String),
    /// A transfer cannot be completed, and what had come of it is discarded. A receiver goes on with others.
    #[error("the transfer of {name:?} has failed: {flaw}")]
    #[non_exhaustive]
    Broken {
        /// The name of its file or folder.
        name: String,
        /// Why the transfer cannot be completed.
        flaw: Flaw,
    },
    /// The broker has refused a subscription.
    #[error(transparent)]
    Subscribe(#[from] SubscribeError),
    /// The broker has ended a subscription.
    #[error("the broker has ended the subscription; check that the user may still read the subject")]
    Ended,
    /// The client has stopped.
    #[error(transparent)]
    Closed(#[from] Closed),
}

/// Why a transfer cannot be completed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Flaw {
    /// This name or path is refused, for this reason.
    #[error("the name {0:?} is refused: {1}")]
    Name(String, &'static str),
    /// The chunk with this number will not come.
    #[error("chunk {0} is missing, since it has expired or another subscriber has taken it; have it sent again")]
    Missing(u64),
    /// The size or the hash of what has arrived differs from what the sender has read.
    #[error("its size or SHA-256 hash is wrong; have it sent again")]
    WrongHash,
    /// The files that an earlier run left unfinished have been changed or removed.
    #[error("its unfinished files have been changed or removed; have it sent again")]
    Altered,
    /// The chunk with this number breaks this rule.
    #[error("chunk {0} {1}; check its sender against corecast_file.proto")]
    Malformed(u64, &'static str),
    /// The sender has given up, for this reason.
    #[error("its sender has cancelled it: {0:?}")]
    Cancelled(String),
    /// No chunk has come for its TTL.
    #[error("its sender has abandoned it, and it has expired")]
    Expired,
}

impl Flaw {
    /// Whether the sender has given the transfer up, so that nobody expects it any more.
    pub fn is_withdrawal(&self) -> bool {
        matches!(self, Self::Cancelled(_) | Self::Expired)
    }

    pub(super) fn of(self, name: &str) -> TransferError {
        TransferError::Broken { name: super::name::shorten(name), flaw: self }
    }
}

pub(super) fn reading(path: &Path) -> impl Fn(io::Error) -> TransferError {
    move |error| TransferError::Read(path.into(), error)
}

pub(super) fn writing(path: &Path) -> impl Fn(io::Error) -> TransferError {
    move |error| TransferError::Write(path.into(), error)
}
