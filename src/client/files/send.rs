//! Sends a file, a folder or a stream, and decides whether to resume an earlier transfer of it.

use std::collections::VecDeque;
use std::fmt;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::mpsc;

use super::chunk::{self, Chunk, Transfer};
use super::chunker::Chunker;
use super::error::{reading, writing};
use super::journal::{self, Sending};
use super::progress::{Reporter, Watcher};
use super::source::Source;
use super::state_file::StateFile;
use super::upload::{Route, Upload};
use super::{
    DEFAULT_CHUNK_SIZE, DEFAULT_TTL, MAX_CHUNK_SIZE, Progress, TransferError, TransferId, Transferred, blocking, name,
};
use crate::address::Subject;
use crate::client::Client;

const CHANGED: &str = "the source has changed";

type Reader<'a> = Pin<Box<dyn AsyncRead + Send + 'a>>;

/// A transfer about to be sent. Await it to wait until the broker has stored all of it.
///
/// It goes on through lost connections and restarts of the broker, and waits while the backlog is full. Such refusals
/// show in the client's events, and in its next `flush`.
#[must_use = "nothing is sent until this is awaited"]
pub struct SendFile<'a> {
    plan: Plan<'a>,
    reader: Option<Reader<'a>>,
}

struct Plan<'a> {
    route: Route<'a>,
    /// The source's path, or the name of a stream.
    path: PathBuf,
    name: Option<String>,
    chunk_size: usize,
    journal: Option<PathBuf>,
    restarts: bool,
    watcher: Watcher,
}

impl<'a> SendFile<'a> {
    pub(super) fn new(client: &'a Client, subject: &'a str, path: PathBuf, reader: Option<Reader<'a>>) -> Self {
        let (route, (name, journal, watcher)) = (Route { client, subject, ttl: DEFAULT_TTL }, Default::default());
        let plan = Plan { route, path, name, chunk_size: DEFAULT_CHUNK_SIZE, journal, restarts: false, watcher };
        Self { plan, reader }
    }

    /// Sets the name that the transfer arrives under, in place of the source's own.
    pub fn name(mut self, name: &str) -> Self {
        self.plan.name = Some(name.into());
        self
    }

    /// Sets the bytes in a chunk. It is limited to [`MAX_CHUNK_SIZE`], and to what the broker takes.
    pub fn chunk_size(mut self, bytes: usize) -> Self {
        self.plan.chunk_size = bytes;
        self
    }

    /// Sets how long a chunk waits for a receiver, and a receiver for the next chunk.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.plan.route.ttl = ttl;
        self
    }

    /// Records the progress of a file or a folder in this folder, and resumes from any record that is there.
    pub fn resume_with(mut self, folder: impl Into<PathBuf>) -> Self {
        self.plan.journal = Some(folder.into());
        self
    }

    /// Cancels the transfer that an earlier run has left, and starts anew.
    pub fn restart(mut self) -> Self {
        self.plan.restarts = true;
        self
    }

    /// Has `watcher` called as the transfer goes on. It must not block.
    pub fn on_progress(mut self, watcher: impl Fn(Progress<'_>) + Send + Sync + 'static) -> Self {
        self.plan.watcher = Some(Arc::new(watcher));
        self
    }
}

impl<'a> Plan<'a> {
    async fn run(mut self, mut reader: Option<Reader<'a>>) -> Result<Transferred, TransferError> {
        Subject::check_literal(self.route.subject)?;
        Subject::new(&TransferId::random().queue(self.route.subject))?;
        let most = self.route.client.max_payload().saturating_sub(chunk::OVERHEAD).min(MAX_CHUNK_SIZE);
        self.chunk_size = self.chunk_size.min(most).max(1);
        if reader.is_none() {
            let about = tokio::fs::metadata(&self.path).await.map_err(reading(&self.path))?;
            if !about.is_file() && !about.is_dir() {
                reader = Some(Box::pin(tokio::fs::File::open(&self.path).await.map_err(reading(&self.path))?));
            }
        }
        let name = self.checked_name().await?;
        match reader {
            Some(reader) => self.send_stream(name, reader).await,
            None => loop {
                match self.send_source(name.clone()).await {
                    // A file or a folder can be read again with smaller chunks, which a stream cannot.
                    Err(TransferError::ChunkTooLarge(_)) if self.chunk_size > 1024 => self.chunk_size /= 2,
                    outcome => return outcome,
                }
            },
        }
    }

    async fn checked_name(&mut self) -> Result<String, TransferError> {
        let own = |path: &Path| Some(path.file_name()?.to_str().map(String::from));
        let name = match self.name.take().map(Some).or_else(|| own(&self.path)) {
            Some(name) => name,
            // A path such as `.` has a name only once it is resolved.
            None => own(&tokio::fs::canonicalize(&self.path).await.map_err(reading(&self.path))?).flatten(),
        };
        let name =
            name.ok_or_else(|| TransferError::Unsendable(self.path.clone(), "it has no UTF-8 name; give it one"))?;
        name::check(&name).map_err(|why| TransferError::Unsendable(name.clone().into(), why))?;
        Ok(name)
    }

    async fn send_stream(self, name: String, mut reader: Reader<'_>) -> Result<Transferred, TransferError> {
        let (sending, path) = (Sending::new(self.chunk_size, Vec::new(), self.route.ttl), self.path.clone());
        self.send(Transfer { name, ..Transfer::default() }, sending, None, async move |mut chunker, chunks| {
            loop {
                let mut content = Vec::with_capacity(chunker.room());
                let mut part = reader.as_mut().take(chunker.room() as u64);
                part.read_to_end(&mut content).await.map_err(reading(&path))?;
                match chunker.add(content.into()) {
                    Some(chunk) => _ = chunks.send(chunk).await,
                    None => return Ok(_ = chunks.send(chunker.finish()).await),
                }
            }
        })
        .await
    }

    async fn send_source(&self, name: String) -> Result<Transferred, TransferError> {
        let path = self.path.clone();
        let source = blocking(move || Source::scan(&path)).await?;
        let (state_file, sending) = self.start_or_resume(&name, &source).await?;
        self.send(Transfer { name, ..source.transfer.clone() }, sending, state_file, async move |chunker, chunks| {
            blocking(move || source.read(chunker, |chunk| chunks.blocking_send(chunk).is_ok())).await
        })
        .await
    }

    /// Starts a transfer, or takes up the one that an earlier run has left.
    async fn start_or_resume(
        &self,
        name: &str,
        source: &Source,
    ) -> Result<(Option<StateFile>, Sending), TransferError> {
        let fresh = Sending::new(self.chunk_size, source.fingerprint.clone(), self.route.ttl);
        let Some(folder) = self.journal.clone() else { return Ok((None, fresh)) };
        let path = tokio::fs::canonicalize(&self.path).await.map_err(reading(&self.path))?;
        tokio::fs::create_dir_all(&folder).await.map_err(writing(&folder))?;
        if tokio::fs::canonicalize(&folder).await.is_ok_and(|folder| folder.starts_with(&path)) {
            let why = "it holds the notes of its own transfer; name a --state-dir outside it";
            return Err(TransferError::Unsendable(self.path.clone(), why));
        }
        let what = format!("{:?}", (self.route.client.directory_id(), self.route.subject, name, path));
        let (mut state_file, earlier) =
            blocking(move || journal::open(&folder, &what).map_err(writing(&folder))).await?;
        if let Some(earlier) = earlier {
            let is_changed = !self.restarts && earlier.fingerprint != fresh.fingerprint;
            if !(self.restarts || is_changed) && earlier.chunk_size <= fresh.chunk_size {
                return Ok((Some(state_file), earlier));
            }
            self.route.cancel(earlier.id(), if is_changed { CHANGED } else { "it is sent anew" }).await;
            if is_changed && earlier.stored > 0 {
                state_file.remove().map_err(writing(state_file.path()))?;
                return Err(TransferError::Changed(self.path.clone()));
            }
        }
        state_file.save(&fresh).map_err(writing(state_file.path()))?;
        Ok((Some(state_file), fresh))
    }

    /// Sends the chunks that `read` makes. Reading and publishing run side by side, so that neither waits for the
    /// other.
    async fn send(
        &self,
        transfer: Transfer,
        sending: Sending,
        state_file: Option<StateFile>,
        read: impl AsyncFnOnce(Chunker, mpsc::Sender<Chunk>) -> Result<(), TransferError>,
    ) -> Result<Transferred, TransferError> {
        let (id, (sender, chunks)) = (sending.id(), mpsc::channel(4));
        let reporter = Reporter::start(self.watcher.clone(), id, &transfer, sending.bytes);
        let chunker = Chunker::new(id, transfer, sending.chunk_size as usize);
        let mut upload = Upload { route: self.route, sending, state_file, reporter, unanswered: VecDeque::new() };
        let outcome = tokio::try_join!(read(chunker, sender), upload.store(chunks));

        let is_changed = matches!(outcome, Err(TransferError::Changed(_)));
        let is_too_large = matches!(outcome, Err(TransferError::ChunkTooLarge(_)));
        let is_resumable = upload.state_file.is_some() && !is_changed && !is_too_large;
        let has_begun = upload.sending.stored > 0 || !upload.unanswered.is_empty() && !is_too_large;
        if outcome.is_err() && !is_resumable && has_begun {
            self.route.cancel(id, if is_changed { CHANGED } else { "the sender has failed" }).await;
        }
        if let Some(state_file) = upload.state_file.filter(|_| outcome.is_ok() || !is_resumable) {
            state_file.remove().map_err(writing(state_file.path()))?;
        }
        outcome.map(|((), transfer)| Transferred::new(id, transfer.expect("a reader ends with the last chunk")))
    }
}

impl<'a> IntoFuture for SendFile<'a> {
    type Output = Result<Transferred, TransferError>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send + 'a>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.plan.run(self.reader))
    }
}

impl fmt::Debug for SendFile<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SendFile").field("subject", &self.plan.route.subject).field("path", &self.plan.path).finish()
    }
}
