//! One accepted transfer's way from the broker to its name in the receiver's folder.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use tokio::task::{JoinHandle, spawn_blocking};

use super::incoming::{BATCH, Chunks};
use super::progress::Reporter;
use super::receive::Settings;
use super::staging::Staging;
use super::{TransferError, Transferred, blocking, joined};

/// How long less than a batch of chunks stays unsynced.
const LINGER: Duration = Duration::from_millis(100);

pub struct Download {
    pub settings: Arc<Settings>,
    pub reporter: Reporter,
    pub is_resumed: bool,
    /// Its sender has been silent for a while.
    pub is_stalled: Arc<AtomicBool>,
}

impl Download {
    pub async fn run(mut self, staging: Staging) -> Result<Transferred, TransferError> {
        let (id, overwrite, mut staging) = (staging.id, self.settings.overwrite, Some(staging));
        let outcome = self.fetch(&mut staging).await;
        let staging = staging.expect("it is away only during a call");
        blocking(move || match outcome {
            Ok(()) => staging.finish(overwrite).map(|transfer| Transferred::new(id, transfer)),
            Err(broken @ TransferError::Broken { .. }) => staging.discard().and(Err(broken)),
            Err(other) => Err(other),
        })
        .await
    }

    /// Ends once the broker has nothing left of the transfer.
    async fn fetch(&mut self, slot: &mut Option<Staging>) -> Result<(), TransferError> {
        let Some(staging) = slot.as_ref().filter(|it| it.next > 1 || !it.checker.has_ended()) else { return Ok(()) };
        let (Settings { client, subject, .. }, has_ended) = (&*self.settings, staging.checker.has_ended());
        let chunks = Chunks::open(client, subject, staging.id, staging.name(), staging.next).await?;
        let mut chunks = chunks.expiring(staging.ttl, staging.age);
        if has_ended {
            chunks.drain().await;
            return chunks.close(Ok(())).await;
        }
        if self.is_resumed {
            lend(slot, Staging::reopen).await?;
        }
        let outcome = self.fill(slot, &mut chunks).await;
        chunks.close(outcome).await
    }

    /// Chunks are written while those before them are synced, and acknowledged after that.
    async fn fill(&mut self, slot: &mut Option<Staging>, chunks: &mut Chunks) -> Result<(), TransferError> {
        let (mut syncing, mut is_quiet) = (None::<JoinHandle<_>>, false);
        while let Some(staging) = slot {
            let (has_ended, uncovered) = (staging.checker.has_ended(), staging.uncovered());
            if syncing.is_none() && (uncovered >= BATCH || uncovered > 0 && (has_ended || is_quiet)) {
                let checkpoint = staging.checkpoint();
                (syncing, is_quiet) = (Some(spawn_blocking(|| checkpoint.make_safe())), false);
            } else if syncing.is_none() && has_ended {
                break;
            }
            let is_lingering = syncing.is_none() && uncovered > 0;
            tokio::select! {
                biased;
                Some(safe) = async { Some(syncing.as_mut()?.await) } => {
                    chunks.acknowledge(joined(safe).await?);
                    syncing = None;
                }
                batch = chunks.next(), if !has_ended => {
                    let batch = batch?;
                    self.is_stalled.store(batch.is_empty(), Relaxed);
                    let append = move |it: &mut Staging| {
                        batch.iter().try_for_each(|chunk| it.append(chunk)).map(|()| it.checker.tally.count.bytes)
                    };
                    self.reporter.moved(lend(slot, append).await?);
                }
                () = tokio::time::sleep(LINGER), if is_lingering => is_quiet = true,
            }
        }
        Ok(())
    }
}

/// Lends the staging to a thread that may block.
async fn lend<T: Send + 'static>(
    slot: &mut Option<Staging>,
    work: impl FnOnce(&mut Staging) -> T + Send + 'static,
) -> T {
    let mut staging = slot.take().expect("it is away only during a call");
    let (result, staging) = blocking(move || (work(&mut staging), staging)).await;
    *slot = Some(staging);
    result
}
