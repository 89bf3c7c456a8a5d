//! What a partition knows of a stream beside what is stored, with the work that waits its turn there.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::consumer::Consumer;
use crate::access::User;
use crate::catalog::Requester;
use crate::catalog::stream::{ConsumerState, Lookup, OriginState, StoredMessage, Stream, StreamId, StreamRequest};
use crate::mesh::AckMode;
use crate::mesh::stream::{Acks, CopyRequest, Inbox};
use crate::message::SharedMessage;
use crate::partition::backlog_state::WarningLimit;
use crate::placement::ShardId;
use crate::time::Time;

/// What a piece of work costs beside the bytes of its messages.
const OVERHEAD: usize = 256;

pub struct LiveStream {
    pub definition: Arc<Stream>,
    pub consumers: BTreeMap<u64, Consumer>,
    pub consumer_names: BTreeMap<Arc<str>, u64>,
    /// What could not be finished at once, and all that came after it. Only the first may have begun.
    pub work: VecDeque<Work>,
    pub progress: Progress,
    /// Whatever is said of its messages holds once the log has committed up to here.
    pub position: u64,
    /// Messages have come that its consumers have not been woken for.
    pub has_news: bool,
    /// The publisher's own ID for the last message, which is empty if that had none. It is unknown after a start.
    pub last_id: Option<Vec<u8>>,
    /// The messages before this one never expire.
    pub ages_from: u64,
    pub batches: BTreeMap<Box<str>, Batch>,
    /// It has an entry for its mirror or for each source, by its key.
    pub origins: BTreeMap<u64, Origin>,
    /// The requests of other streams that have had all its messages so far, by the stream and its key for this one.
    pub copiers: BTreeMap<(StreamId, u64), CopyRequest>,
    pub firing: Firing,
}

/// How the firing of a stream's schedules stands.
#[derive(Default)]
pub struct Firing {
    /// A [`Work::Fire`] waits or is under way. It does nothing once this has been cleared.
    pub is_planned: bool,
    /// Nothing fires before this time, because the disk was full.
    pub retry_at: Time,
    pub warnings: WarningLimit,
}

pub enum Work {
    /// It has the home of its publisher, unless that is lost.
    Append(Option<ShardId>, AckMode, SharedMessage),
    Request(Option<Requester>, Arc<User>, StreamRequest),
    DirectGet {
        user: Arc<User>,
        lookup: Lookup,
        is_batch: bool,
        inbox: Inbox,
    },
    Copy(CopyRequest),
    Copied {
        key: u64,
        messages: Vec<StoredMessage>,
        next: u64,
    },
    /// Acknowledgements that remove messages whose entries must be read first.
    Acks(Acks),
    /// Removes the oldest messages until the stream is within its limits.
    Trim,
    /// Removes the oldest messages of a subject that is over its limit.
    TrimSubject(Box<[u8]>),
    /// Removes the messages that no consumer needs any more, or that are beyond the limit for their subjects.
    Sweep,
    /// Makes the messages of the schedules that are due.
    Fire,
}

/// How far the first piece of work has come.
#[derive(Default)]
pub struct Progress {
    /// The number of the message or the consumer to go on with.
    pub at: Option<u64>,
    pub count: u64,
    pub bytes: usize,
    /// A purge has found that it ends before this message.
    pub end: Option<u64>,
    pub last_subject: Vec<u8>,
    pub subjects: Vec<(Box<[u8]>, u64)>,
    pub numbers: Vec<u64>,
    pub messages: Vec<StoredMessage>,
    pub consumers: Vec<ConsumerState>,
}

/// Why a piece of work has not finished. It is called again with its progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    /// It has done a step, or the turn's budget is spent.
    Step,
    /// It waits for the disk's next job.
    Disk,
    /// It cannot go on, because what it needs is in a damaged part of a file.
    Damaged,
}

/// The messages of an atomic batch that has not been committed.
pub struct Batch {
    pub messages: Vec<SharedMessage>,
    pub bytes: usize,
    pub ends_at: Time,
}

#[derive(Default)]
pub struct Origin {
    pub state: OriginState,
    pub is_asked: bool,
    /// The partition that was last asked.
    pub owner: ShardId,
    /// When to ask again, after its messages found no room.
    pub retry_at: Option<Time>,
    /// Its messages before this one have been copied or passed over. That may be ahead of what is logged.
    pub next: Option<u64>,
}

impl Pause {
    /// How long the work that never ends waits after it has met damage.
    pub const DAMAGE_RETRY: Duration = Duration::from_secs(5);
}

impl LiveStream {
    pub fn new(definition: Arc<Stream>) -> Self {
        let (consumers, consumer_names, work, progress, position, has_news) = Default::default();
        let (last_id, ages_from, batches, origins, copiers) = Default::default();
        Self {
            definition,
            consumers,
            consumer_names,
            work,
            progress,
            position,
            has_news,
            last_id,
            ages_from,
            batches,
            origins,
            copiers,
            firing: Firing::default(),
        }
    }
}

impl Work {
    /// Whether it removes messages that others have replaced, which may bring the stream within its limits.
    pub fn is_replacing(&self) -> bool {
        matches!(self, Self::TrimSubject(_) | Self::Request(None, ..) | Self::Sweep)
    }
    pub fn size(&self) -> usize {
        OVERHEAD
            + match self {
                Self::Append(.., message) => message.as_bytes().len(),
                Self::Copied { messages, .. } => messages.iter().map(|it| it.message.as_bytes().len()).sum(),
                Self::Acks(it) => size_of_val(&it.acks[..]),
                _ => 0,
            }
    }
}
