//! Why keys cannot be read, or a message opened. No text here holds any part of a secret.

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
        /// Which.
        path: PathBuf,
        /// What.
        cause: Box<KeyError>,
    },
    /// The operating system gave this error, or the file is not UTF-8.
    #[error("cannot read it ({0}); check the path and its permissions, and that it is saved as UTF-8")]
    Unreadable(String),
    /// What should be a file's name is a key.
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
        /// The second one's line, counted from 1.
        line: usize,
        /// The ID.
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
    /// It is sealed with a key that the receiver does not have.
    #[error("it is sealed with the key {0}, which is not among those given; add that key to the key file")]
    UnknownKey(KeyId),
    /// The seal does not hold. Nothing can tell which of the causes it was.
    #[error(
        "it was altered, was sealed for another address, or the key {0} is not its publisher's; compare the key files"
    )]
    NotAuthentic(KeyId),
    /// It says that it is a dead letter, and so was sealed for another subject.
    #[error(
        "it is a dead letter, sealed for the subject that it had; ask for those with --dead-letters or `dead_letters`"
    )]
    DeadLetter,
    /// It is in this version of a format.
    #[error("it is in version {0} of the format, which this client does not know; upgrade the client")]
    Version(u8),
    /// It is cut short, or a pack's checksum or lengths are wrong.
    #[error("it is cut short or altered; check what passes it on")]
    Damaged,
    /// It is a pack that would unpack past the broker's limit on a payload.
    #[error("it would unpack to {len} bytes, over the broker's limit of {max}; publish smaller packs")]
    #[non_exhaustive]
    TooLarge {
        /// The bytes that it claims to hold.
        len: usize,
        /// The limit.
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

    /// The message as it came, for a verdict or a log. Nothing in it can be trusted.
    pub fn message(&self) -> &Message {
        &self.0.0
    }

    /// What is wrong with it.
    pub fn cause(&self) -> &OpenError {
        &self.0.1
    }
}
