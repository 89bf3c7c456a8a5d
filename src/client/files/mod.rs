//! Sends and receives files, folders and streams of any size, as persistent queue messages. The broker treats those
//! like any others.
//!
//! ```text
//! SUBJECT        chunk 0 of each transfer, its *offer*: whoever acknowledges that has the transfer
//! SUBJECT.<ID>   the other chunks, in a queue of the transfer's own
//! ```
//!
//! ```no_run
//! # async fn run(client: corecast::client::Client) -> Result<(), corecast::client::files::TransferError> {
//! client.send_file("files.in", "report.pdf").await?;
//!
//! let mut receiver = client.receive_files("files.in", "inbox").await?;
//! while let Some(received) = receiver.next().await {
//!     println!("{}", received?.name);
//! }
//! # Ok(())
//! # }
//! ```

mod checksum;
pub mod chunk;
mod chunker;
mod disk;
mod download;
mod error;
mod incoming;
mod journal;
mod name;
mod order;
mod progress;
mod receive;
mod send;
mod source;
mod staging;
mod state_file;
mod stream;
#[cfg(test)]
mod tests;
mod upload;
mod validator;

use std::path::PathBuf;
use std::time::Duration;

pub use error::{Flaw, TransferError};
pub use progress::{Progress, Stage, TransferId, Transferred};
pub use receive::{ReceiveFiles, Receiver};
pub use send::SendFile;
pub use stream::ReceiveStream;
use tokio::io::{AsyncRead, AsyncWrite};

use super::Client;

/// The bytes in a chunk, unless [`SendFile::chunk_size`] says otherwise.
pub const DEFAULT_CHUNK_SIZE: usize = 128 * 1024;
/// The most bytes in a chunk.
pub const MAX_CHUNK_SIZE: usize = 1024 * 1024;
/// How long a transfer waits, unless [`SendFile::ttl`] says otherwise.
pub const DEFAULT_TTL: Duration = Duration::from_secs(7 * 24 * 60 * 60);

/// A chunk is sent only once the chunks that are this far behind it are stored, so that a receiver can tell when one is
/// missing.
const WINDOW: u64 = 32;

impl Client {
    /// Sends a file, or a folder with all that it holds, to one of a subject's receivers, when awaited.
    pub fn send_file<'a>(&'a self, subject: &'a str, path: impl Into<PathBuf>) -> SendFile<'a> {
        SendFile::new(self, subject, path.into(), None)
    }

    /// Sends all that `reader` gives as a file of this name, when awaited.
    pub fn send_stream<'a>(&'a self, subject: &'a str, name: &str, reader: impl AsyncRead + Send + 'a) -> SendFile<'a> {
        SendFile::new(self, subject, name.into(), Some(Box::pin(reader))).name(name)
    }

    /// Starts to receive the files and folders that are sent to a subject into `folder`, when awaited.
    ///
    /// It goes on with the transfers that earlier receivers have left unfinished there.
    pub fn receive_files(&self, subject: &str, folder: impl Into<PathBuf>) -> ReceiveFiles {
        ReceiveFiles::new(self.clone(), subject.into(), folder.into())
    }

    /// Writes the next file that is sent to a subject to `writer`, when awaited.
    pub fn receive_stream<'a>(&'a self, subject: &'a str, writer: impl AsyncWrite + Send + 'a) -> ReceiveStream<'a> {
        ReceiveStream::new(self, subject, writer)
    }
}

/// Runs blocking work on tokio's pool of threads for that.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    joined(tokio::task::spawn_blocking(work).await).await
}

/// Returns a task's result, or resumes its panic. A task is cancelled only by a runtime that is stopping, which is
/// about to drop the caller too.
async fn joined<T>(outcome: Result<T, tokio::task::JoinError>) -> T {
    match outcome.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        Err(Err(_)) => std::future::pending().await,
    }
}
