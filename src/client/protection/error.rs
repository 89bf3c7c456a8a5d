//! The errors of reading keys and of opening messages. No text here holds any part of a secret.

use std::path::PathBuf;

use super::KeyId;
use crate::client::Message;

/// Why there are no [`Keys`](super::Keys).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum KeyError {
    /// Something is wrong with a key file.
    #[error("key file {}: {cause}", path.display())]
    #[non_exhaustive]
    File {
        /// The key file's path.
        path: PathBuf,
        /// What is wrong with the file.
        cause: Box<KeyError>,
    },
    /// The operating system gave this error, or the file is not UTF-8.
    #[error("cannot read it ({0}); check the path and its permissions, and that it is saved as UTF-8")]
    Unreadable(String),
    /// A key was given in place of a file's name.
    #[error("a key was given in place of a key file's name; save it in a file, and name that")]
    KeyAsPath,
    /// The file is larger than any key file.
    #[error("it is over 1 MiB; name a file that `corecast keygen` wrote")]
    TooLarge,
    /// This line, counted from 1, is not a key, a comment or blank.
    #[error("line {0} is not a key (8 hex digits, a colon and 64 more); make one with `corecast keygen`")]
    Malformed(usize),
    /// A key was appended to this line, which had no line end.
    #[error("line {0} ends in a key that is joined to the text before it; give that key a line of its own")]
    Joined(usize),
    /// Two different keys have one ID.
    #[error("line {line} has the ID {id} of an earlier, different key; remove one of them")]
    #[non_exhaustive]
    SameId {
        /// The line of the second key, counted from 1.
        line: usize,
        /// The ID that both keys have.
        id: KeyId,
    },
    /// There is no key.
    #[error("it holds no key; make one with `corecast keygen`")]
    Empty,
}

/// Why a payload cannot be opened.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum OpenError {
    /// There are keys, and the payload is not sealed.
    #[error("it is not sealed, and a key is required; give its publisher the key, or receive without one")]
    NotSealed,
    /// The payload is sealed with a key that the receiver does not have.
    #[error("it is sealed with the key {0}, which is not among those given; add that key to the key file")]
    UnknownKey(KeyId),
    /// The payload was altered, was sealed for another address, or was sealed with another key of the same ID. These
    /// cannot be told apart.
    #[error(
        "it was altered, was sealed for another address, or the key {0} is not its publisher's; compare the key files"
    )]
    NotAuthentic(KeyId),
    /// The message says that it is a dead letter, and so was sealed for another subject.
    #[error(
        "it is a dead letter, sealed for the subject that it had; ask for those with --dead-letters or `dead_letters`"
    )]
    DeadLetter,
    /// The payload is in this unknown version of its format.
    #[error("it is in version {0} of the format, which this client does not know; upgrade the client")]
    Version(u8),
    /// The payload is cut short, or a pack's checksum or lengths are wrong.
    #[error("it is cut short or altered; check what passes it on")]
    Damaged,
    /// The payload is a pack that would unpack past the broker's limit on a payload.
    #[error("it would unpack to {len} bytes, over the broker's limit of {max}; publish smaller packs")]
    #[non_exhaustive]
    TooLarge {
        /// The bytes that the pack claims to hold.
        len: usize,
        /// The broker's limit on a payload.
        max: usize,
    },
}

/// A message that could not be opened. It has not been acknowledged.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot open a message to {}: {}", self.message().address(), self.cause())]
pub struct Unopened(Box<(Message, OpenError)>);

impl Unopened {
    pub(super) fn new(message: Message, cause: OpenError) -> Self {
        Self(Box::new((message, cause)))
    }

    /// The message as it came, so that it can be rejected or logged. Nothing in it can be trusted.
    pub fn message(&self) -> &Message {
        &self.0.0
    }

    /// Why the message could not be opened.
    pub fn cause(&self) -> &OpenError {
        &self.0.1
    }
}
