//! Downloads one accepted transfer from the broker into its staging files. Giving it its final name is left to the
//! receiver.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use tokio::task::{JoinHandle, spawn_blocking};

use super::incoming::{BATCH, Chunks, IdleTimer};
use super::progress::Reporter;
use super::receive::Settings;
use super::staging::Staging;
use super::{TransferError, blocking, joined};

/// How long fewer chunks than a batch may stay unsynced.
const LINGER: Duration = Duration::from_millis(100);

pub struct Download {
    pub settings: Arc<Settings>,
    pub reporter: Reporter,
    pub is_resumed: bool,
    /// Whether the transfer's sender has been silent for a while.
    pub is_stalled: Arc<AtomicBool>,
}

impl Download {
    /// Returns the transfer once it is whole and synced, and the broker has nothing left of it.
    pub async fn run(mut self, staging: Staging) -> Result<Staging, TransferError> {
        let mut staging = Some(staging);
        let outcome = self.fetch(&mut staging).await;
        let staging = staging.expect("it is away only during a call");
        match outcome {
            Err(broken @ TransferError::Broken { .. }) => blocking(|| staging.discard()).await.and(Err(broken)),
            outcome => outcome.map(|()| staging),
        }
    }

    async fn fetch(&mut self, slot: &mut Option<Staging>) -> Result<(), TransferError> {
        if self.is_resumed {
            lend(slot, Staging::reopen).await?;
        }
        let Some(staging) = slot.as_ref().filter(|it| it.next > 1 || !it.validator.has_ended()) else { return Ok(()) };
        let (settings, id, name) = (self.settings.clone(), staging.id, staging.name().to_owned());
        let Settings { client, subject, permits, .. } = &*settings;
        if staging.validator.has_ended() {
            let _permit = permits.acquire().await;
            let mut chunks = Chunks::open(client, subject, id, &name, staging.next).await?;
            chunks.drain().await;
            return chunks.close(Ok(())).await;
        }
        let (mut idle, mut may_be_idle) = (IdleTimer::new(client, &name, staging.ttl, staging.age), self.is_resumed);
        while let Some(next) = slot.as_ref().filter(|it| !it.validator.has_ended()).map(|it| it.next) {
            if std::mem::replace(&mut may_be_idle, true) {
                idle.end(subject, id, || self.is_stalled.store(true, Relaxed)).await?;
            }
            let _permit = permits.acquire().await;
            let mut chunks = Chunks::open(client, subject, id, &name, next).await?;
            let outcome = self.fill(slot, &mut chunks, &mut idle).await;
            chunks.close(outcome).await?;
        }
        Ok(())
    }

    /// Writes chunks until the last has come or the sender stalls. Chunks are written while earlier ones are synced,
    /// and each is acknowledged after its sync.
    async fn fill(
        &mut self,
        slot: &mut Option<Staging>,
        chunks: &mut Chunks,
        idle: &mut IdleTimer,
    ) -> Result<(), TransferError> {
        let (mut syncing, mut is_quiet) = (None::<JoinHandle<_>>, false);
        while let Some(staging) = slot {
            let (has_ended, uncovered) = (staging.validator.has_ended(), staging.uncovered());
            if syncing.is_none() && (uncovered >= BATCH || uncovered > 0 && (has_ended || is_quiet)) {
                let checkpoint = staging.checkpoint();
                (syncing, is_quiet) = (Some(spawn_blocking(|| checkpoint.sync())), false);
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
                batch = chunks.next(idle), if !has_ended => {
                    let batch = batch?;
                    self.is_stalled.store(batch.is_empty(), Relaxed);
                    if batch.is_empty() && syncing.is_none() && uncovered == 0 {
                        break;
                    }
                    let append = move |it: &mut Staging| {
                        batch.iter().try_for_each(|chunk| it.append(chunk)).map(|()| it.validator.checksum.count.bytes)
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
