//! Decides when a stream's messages leave the log for a file, and when a file is written anew without its removed
//! messages. Doing so is left to `store::filing`, which makes one file at a time.

use std::collections::BTreeMap;
use std::time::Duration;

use tracing::warn;

use super::stream::LiveStream;
use crate::catalog::stream::{Compression, StreamId};
use crate::context::Context;
use crate::partition::store::Store;
use crate::partition::store::files::Sizes;
use crate::partition::store::filing::{self, Progress};
use crate::partition::store::streams::{FileId, Messages, StreamFile};
use crate::time::Time;

/// A file is written anew only if it has lost no message for this long, since the work is wasted if it loses another.
const QUIET: Duration = Duration::from_secs(1);
/// How long to wait after a file could not be written.
const RETRY_AFTER: Duration = Duration::from_secs(5);

type Streams = BTreeMap<StreamId, LiveStream>;

#[derive(Default)]
pub struct Filing {
    /// No new file is considered before the log has reached this position.
    next_look: u64,
    /// When to look for files to compact, which are those that are mostly removed messages.
    review_at: Option<Time>,
    /// The files that were found to be so, each with its count of live messages then.
    sparse: BTreeMap<FileId, u64>,
    retry_at: Option<Time>,
    has_failed: bool,
}

/// Whether a stream should take no more for now, because its messages come faster than they can be filed.
#[inline]
pub fn is_behind(store: &Store, cx: &Context, messages: &Messages) -> bool {
    store.filing_for().is_some()
        && !store.log.is_short_of_space()
        && (messages.logged_bytes() > 3 * store.file_sizes().0
            || messages.logged().len() > 2 * Sizes::MAX_MESSAGES
            || store.streams.index_bytes() > cx.memory_share() / 8 * 3 && messages.logged_bytes() > least_bytes(store))
}

/// A stream with less than this in the log stays there, since its files would be tiny.
fn least_bytes(store: &Store) -> u64 {
    store.file_sizes().0 / 64
}

fn compresses(stream: &LiveStream) -> bool {
    stream.definition.config.compression == Compression::On
}

impl Filing {
    /// Notes that files may have lost messages.
    pub fn review_soon(&mut self, now: Time) {
        self.review_at.get_or_insert(now + QUIET);
    }

    pub fn next_deadline(&self, store: &Store) -> Option<Time> {
        self.retry_at.or(self.review_at).filter(|_| store.filing_for().is_none())
    }

    /// Does a turn's share. Says whether a file has come further, after which there may be more to do at once.
    #[inline]
    pub fn work(&mut self, store: &mut Store, cx: &mut Context, streams: &Streams) -> bool {
        if store.filing_for().is_some() {
            return self.advance(store, cx);
        }
        self.retry_at.take_if(|at| *at <= cx.now);
        if self.retry_at.is_none() && self.review_at.is_some_and(|at| at <= cx.now) {
            self.start_compaction(store, cx, streams);
        }
        if self.retry_at.is_none() && store.filing_for().is_none() && store.log.written() >= self.next_look {
            self.start_file(store, cx, streams);
        }
        false
    }

    fn advance(&mut self, store: &mut Store, cx: &mut Context) -> bool {
        let outcome = loop {
            match filing::advance(store, &mut cx.budget) {
                Progress::Waiting => return false,
                Progress::Moving if cx.is_busy() => return true,
                Progress::Moving => {}
                Progress::Ended(outcome) => break outcome,
            }
        };
        if let (Err(error), false) = (&outcome, self.has_failed) {
            warn!("streams keep their messages where they are for now, since no file could be written: {error}");
        }
        (self.has_failed, self.next_look) = (outcome.is_err(), 0);
        self.retry_at = self.has_failed.then(|| cx.now + RETRY_AFTER);
        true
    }

    /// Starts a file for the stream that has most in the log, if the streams together have a file's worth there.
    #[cold]
    fn start_file(&mut self, store: &mut Store, cx: &mut Context, streams: &Streams) {
        let (file_bytes, is_short_of_memory) =
            (store.file_sizes().0, store.streams.index_bytes() > cx.memory_share() / 4);
        self.next_look = store.log.written() + least_bytes(store);
        cx.budget.spend_on_matching(8 * streams.len());
        // A stream that keeps the last few of each subject removes messages from anywhere, which is slow in files.
        let may_be_filed = |stream: &LiveStream| {
            stream.definition.config.max_msgs_per_subject.get().is_none() || compresses(stream) || is_short_of_memory
        };
        let all = store.streams.iter().filter(|(id, _)| streams.get(id).is_some_and(may_be_filed));
        let all = Vec::from_iter(all.map(|(id, it)| (it.messages.logged_bytes(), it.messages.logged().len(), id)));
        let (bytes, count) = all.iter().fold((0, 0), |sum, it| (sum.0 + it.0, sum.1 + it.1));
        let is_due = bytes >= file_bytes || count >= Sizes::MAX_MESSAGES || is_short_of_memory;
        if let Some(&(_, _, id)) = all.iter().max().filter(|it| is_due && it.0 >= least_bytes(store)) {
            filing::start_file(store, id, compresses(&streams[&id]));
        }
    }

    /// Starts to write one file anew, if more than half of it is removed messages and it has lately lost no more.
    #[cold]
    fn start_compaction(&mut self, store: &mut Store, cx: &mut Context, streams: &Streams) {
        let is_sparse = |file: &&StreamFile| {
            cx.budget.spend_on_matching(2);
            file.damage().is_none() && file.summary().is_some_and(|it| 2 * it.bytes < it.layout.bytes)
        };
        let sparse = BTreeMap::from_iter(store.streams.files().filter(is_sparse).map(|it| (it.id, it.live().len())));
        // The smallest goes first, since on a full disk each makes room for the next.
        let quiet = sparse.iter().filter(|&(id, count)| self.sparse.get(id) == Some(count)).min_by_key(|it| it.1);
        if let Some((id, stream)) = quiet.and_then(|(&id, _)| Some((id, streams.get(&id.stream)?))) {
            filing::start_compaction(store, id, compresses(stream));
        }
        if store.filing_for().is_none() {
            (self.review_at, self.sparse) = ((!sparse.is_empty()).then(|| cx.now + QUIET), sparse);
        }
    }
}
