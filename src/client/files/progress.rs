//! Reports a transfer's progress and result to the application.

use std::fmt;
use std::sync::Arc;

use super::chunk::Transfer;
use crate::client::Refused;

/// Names a transfer. It is shown as 32 hex digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TransferId(pub(super) [u8; 16]);

impl TransferId {
    pub(super) fn random() -> Self {
        let mut bytes = [0; 16];
        getrandom::fill(&mut bytes).expect("the operating system gives random numbers");
        Self(bytes)
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        Some(Self(u128::from_str_radix(text, 16).ok()?.to_be_bytes())).filter(|id| id.to_string() == text)
    }

    /// The subject of the queue in which all the transfer's chunks but the first wait.
    pub(super) fn queue(self, subject: &str) -> String {
        format!("{subject}.{self}")
    }
}

impl fmt::Display for TransferId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

/// A transfer that is wholly stored, or wholly received and verified.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Transferred {
    /// The transfer's ID.
    pub id: TransferId,
    /// The name of its file or folder.
    pub name: String,
    /// The bytes in all its files.
    pub size: u64,
    /// A file's SHA-256, or a folder's hash as the `.proto` defines it.
    pub sha256: Vec<u8>,
}

impl Transferred {
    pub(super) fn new(id: TransferId, Transfer { name, size, sha256, .. }: Transfer) -> Self {
        Self { id, name, size: size.unwrap_or(0), sha256 }
    }
}

/// How far a transfer is.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The transfer's ID.
    pub id: TransferId,
    /// The name of its file or folder. A sender chooses it, so escape it for a terminal.
    pub name: &'a str,
    /// How many bytes the broker has stored, or the receiver has written.
    pub bytes: u64,
    /// The transfer's whole size, unless it is a stream.
    pub size: Option<u64>,
    /// What has happened.
    pub stage: Stage<'a>,
}

/// Why there is a [`Progress`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage<'a> {
    /// The transfer begins, or resumes from an earlier run if `bytes` is above 0.
    Started,
    /// More bytes have been stored or written.
    Moved,
    /// The broker has no room, and the sender waits for a receiver to make some.
    Waiting(&'a Refused),
    /// The transfer has succeeded, failed or been left unfinished.
    Over,
}

pub(super) type Watcher = Option<Arc<dyn Fn(Progress<'_>) + Send + Sync>>;

/// Tells a watcher of one transfer, from its start until this is dropped.
pub(super) struct Reporter {
    watcher: Watcher,
    id: TransferId,
    name: String,
    size: Option<u64>,
    bytes: u64,
}

impl Reporter {
    pub fn start(watcher: Watcher, id: TransferId, transfer: &Transfer, bytes: u64) -> Self {
        let reporter = Self { watcher, id, name: transfer.name.clone(), size: transfer.size, bytes };
        reporter.report(Stage::Started);
        reporter
    }

    pub fn moved(&mut self, bytes: u64) {
        self.bytes = bytes;
        self.report(Stage::Moved);
    }

    pub fn report(&self, stage: Stage<'_>) {
        if let Some(watcher) = &self.watcher {
            watcher(Progress { id: self.id, name: &self.name, bytes: self.bytes, size: self.size, stage });
        }
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        self.report(Stage::Over);
    }
}
