//! Receives one file into a writer, without staging it on disk.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncWrite, AsyncWriteExt};

use super::chunk::Chunk;
use super::incoming::{Chunks, IdleTimer, Offers};
use super::progress::{Reporter, Watcher};
use super::validator::Validator;
use super::{Progress, TransferError, Transferred};
use crate::client::Client;

/// A file about to be received into a writer. Await it to wait for a transfer, and until all of it is verified.
///
/// The writer gets the bytes as they come, so after an error it has a part of the file, or a wrong one. A chunk is
/// acknowledged once the writer has flushed it, and a transfer that is left after that cannot be taken up again.
#[must_use = "nothing is received until this is awaited"]
pub struct ReceiveStream<'a> {
    client: &'a Client,
    subject: &'a str,
    writer: Pin<Box<dyn AsyncWrite + Send + 'a>>,
    watcher: Watcher,
}

impl<'a> ReceiveStream<'a> {
    pub(super) fn new(client: &'a Client, subject: &'a str, writer: impl AsyncWrite + Send + 'a) -> Self {
        Self { client, subject, writer: Box::pin(writer), watcher: None }
    }

    /// Has `watcher` called as the transfer goes on. It must not block.
    pub fn on_progress(self, watcher: impl Fn(Progress<'_>) + Send + Sync + 'static) -> Self {
        Self { watcher: Some(Arc::new(watcher)), ..self }
    }

    async fn run(mut self) -> Result<Transferred, TransferError> {
        let mut offers = Offers::open(self.client, self.subject).await?;
        let offer = offers.next().await?;
        let (id, name) = (offer.id, &offer.transfer.name);
        if offer.transfer.is_folder {
            return Err(TransferError::Folder(super::name::shorten(name)));
        }
        let mut validator = match Validator::new(&offer.transfer).and_then(|mut it| it.check(&offer.chunk).map(|()| it))
        {
            Ok(validator) => validator,
            Err(flaw) => return offers.reject(&offer).await.and(Err(flaw.of(name))),
        };
        let mut reporter = Reporter::start(self.watcher.take(), id, &offer.transfer, 0);
        self.write(&offer.chunk).await?;
        offers.accept(&offer).await?;
        drop(offers);

        if !validator.has_ended() {
            let mut chunks = Chunks::open(self.client, self.subject, id, name, 1).await?;
            let mut idle = IdleTimer::new(self.client, name, offer.ttl, Duration::ZERO);
            let copy = async {
                while !validator.has_ended() {
                    for chunk in chunks.next(&mut idle).await? {
                        validator.check(&chunk).map_err(|flaw| flaw.of(name))?;
                        self.write(&chunk).await?;
                        chunks.acknowledge(chunk.number + 1);
                    }
                    reporter.moved(validator.checksum.count.bytes);
                }
                Ok(())
            };
            let outcome = copy.await;
            chunks.close(outcome).await?;
        }
        Ok(Transferred::new(id, validator.transfer))
    }

    async fn write(&mut self, chunk: &Chunk) -> Result<(), TransferError> {
        for piece in &chunk.data {
            self.writer.write_all(&piece.content).await.map_err(TransferError::Output)?;
        }
        self.writer.flush().await.map_err(TransferError::Output)
    }
}

impl<'a> IntoFuture for ReceiveStream<'a> {
    type Output = Result<Transferred, TransferError>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send + 'a>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.run())
    }
}

impl fmt::Debug for ReceiveStream<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReceiveStream").field("subject", &self.subject).finish_non_exhaustive()
    }
}
