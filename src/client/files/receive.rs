//! Receives transfers into a folder. It decides which offers to accept and when, and leaves fetching the chunks to
//! `download`.

use std::collections::HashMap;
use std::fmt;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::{Semaphore, mpsc};
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{sleep, timeout};

use super::download::Download;
use super::error::writing;
use super::incoming::{DRAINED, Offer, Offers};
use super::progress::{Reporter, Watcher};
use super::staging::{self, Staging};
use super::validator::Validator;
use super::{Progress, TransferError, TransferId, Transferred, blocking, disk, joined};
use crate::client::Client;

/// The most transfers that download at once. Each holds a prefetch of chunks in memory.
const MAX_MOVING: usize = 3;
/// The most transfers that are open, stalled or not. Each holds two file descriptors.
const MAX_OPEN: usize = 256;
/// How often to look whether a transfer has stalled.
const STALL_CHECK_INTERVAL: Duration = Duration::from_millis(500);

type TransferResult = Result<Transferred, TransferError>;

/// A receiver about to be started. Add to it, and await it.
#[must_use = "nothing is received until this is awaited"]
pub struct ReceiveFiles(Settings);

pub(super) struct Settings {
    pub client: Client,
    pub subject: String,
    /// One permit for each transfer that may download at once.
    pub permits: Semaphore,
    overwrite: bool,
    folder: PathBuf,
    count: u64,
    watcher: Watcher,
}

/// Receives transfers in the background. Dropping it leaves the unfinished ones for the next receiver in its folder.
#[derive(Debug)]
pub struct Receiver {
    outcomes: mpsc::Receiver<TransferResult>,
    /// The background task. It returns the number of transfers that it leaves unfinished.
    task: JoinHandle<usize>,
}

impl ReceiveFiles {
    pub(super) fn new(client: Client, subject: String, folder: PathBuf) -> Self {
        let permits = Semaphore::new(MAX_MOVING);
        Self(Settings { client, subject, permits, overwrite: false, folder, count: u64::MAX, watcher: None })
    }

    /// Replaces a file that has a transfer's name, and merges a folder into one.
    pub fn overwrite(self) -> Self {
        Self(Settings { overwrite: true, ..self.0 })
    }

    /// Ends after this many transfers, and leaves the rest to others. Those that their senders give up do not count.
    pub fn count(self, transfers: u64) -> Self {
        Self(Settings { count: transfers, ..self.0 })
    }

    /// Has `watcher` called as each transfer goes on. It must not block.
    pub fn on_progress(self, watcher: impl Fn(Progress<'_>) + Send + Sync + 'static) -> Self {
        Self(Settings { watcher: Some(Arc::new(watcher)), ..self.0 })
    }

    async fn start(self) -> Result<Receiver, TransferError> {
        let (settings, (sender, outcomes)) = (Arc::new(self.0), mpsc::channel(1));
        let offers = Offers::open(&settings.client, &settings.subject).await?;
        let shared = settings.clone();
        let left = blocking(move || {
            if shared.folder.metadata().is_ok_and(|about| !about.is_dir()) {
                return Err(TransferError::NotAFolder(shared.folder.clone()));
            }
            disk::make_folder(&shared.folder).map_err(writing(&shared.folder))?;
            staging::find(&shared.folder, &shared.subject)
        });
        let left = left.await?;
        let mut scheduler = Scheduler {
            due: settings.count,
            settings,
            downloads: JoinSet::new(),
            open: HashMap::new(),
            outcomes: sender,
        };
        let task = tokio::spawn(async move {
            let outcome = scheduler.run(offers, left).await;
            scheduler.downloads.shutdown().await;
            if let Err(error) = outcome {
                _ = scheduler.outcomes.send(Err(error)).await;
            }
            scheduler.open.len()
        });
        Ok(Receiver { outcomes, task })
    }
}

impl IntoFuture for ReceiveFiles {
    type Output = Result<Receiver, TransferError>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.start())
    }
}

impl fmt::Debug for ReceiveFiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReceiveFiles").field("subject", &self.0.subject).field("folder", &self.0.folder).finish()
    }
}

impl Receiver {
    /// Waits until a transfer has its name in the folder, or has failed. Cancelling it loses none.
    ///
    /// It ends after its count, and after any error but [`TransferError::Broken`].
    pub async fn next(&mut self) -> Option<Result<Transferred, TransferError>> {
        self.outcomes.recv().await
    }

    /// Returns how many other transfers the receiver had accepted, which wait for the next receiver in its folder. Call
    /// it once the receiver has ended.
    pub async fn unfinished(mut self) -> usize {
        self.outcomes.close();
        (&mut self.task).await.unwrap_or(0)
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Accepts offers and runs their downloads.
struct Scheduler {
    settings: Arc<Settings>,
    /// How many more transfers to finish before the receiver ends.
    due: u64,
    downloads: JoinSet<(TransferId, Result<Staging, TransferError>)>,
    /// The name of each download, and whether it is stalled.
    open: HashMap<TransferId, (String, Arc<AtomicBool>)>,
    outcomes: mpsc::Sender<TransferResult>,
}

impl Scheduler {
    async fn run(&mut self, offers: Offers, left: Vec<Staging>) -> Result<(), TransferError> {
        let (mut offers, mut offer) = (self.resume(offers, left).await?, None::<Offer>);
        while self.due > 0 {
            let moving = Vec::from_iter(self.open.iter().filter(|(_, (_, is_stalled))| !is_stalled.load(Relaxed)));
            // Two versions of a file must get its name in the order that they were sent.
            let is_next = |offer: &mut Offer| {
                moving.iter().all(|(id, (name, _))| **id == offer.id || *name != offer.transfer.name)
            };
            if moving.len() >= MAX_MOVING || moving.len() as u64 >= self.due || self.open.len() >= MAX_OPEN {
                (offers, offer) = (None, None);
            } else if offers.is_none() {
                offers = Some(Offers::open(&self.settings.client, &self.settings.subject).await?);
            } else if let Some((offers, offer)) = offers.as_ref().zip(offer.take_if(is_next)) {
                if let Err(error) = self.consider(offers, offer).await {
                    self.report(Err(error)).await?;
                }
                continue;
            }
            tokio::select! {
                biased;
                Some(ended) = self.downloads.join_next() => {
                    let ((id, staging), overwrite) = (joined(ended).await, self.settings.overwrite);
                    self.open.remove(&id);
                    let transfer = blocking(move || staging?.finish(overwrite)).await;
                    self.report(transfer.map(|transfer| Transferred::new(id, transfer))).await?;
                }
                Some(next) = async { Some(offers.as_mut()?.next().await) }, if offer.is_none() => offer = Some(next?),
                () = sleep(STALL_CHECK_INTERVAL), if !self.open.is_empty() => {}
            }
        }
        Ok(())
    }

    /// Resumes the transfers that an earlier run has left. If that run did not see its acknowledgement of an offer
    /// confirmed, the offer may be back at the front of the queue, and is accepted again.
    async fn resume(&mut self, mut offers: Offers, mut left: Vec<Staging>) -> Result<Option<Offers>, TransferError> {
        let is_any_in_doubt = left.iter().any(|staging| !staging.is_accepted);
        while left.iter().any(|staging| !staging.is_accepted)
            && let Ok(Ok(offer)) = timeout(DRAINED, offers.next()).await
            && let Some(staging) = left.iter_mut().find(|staging| staging.id == offer.id)
        {
            offers.accept(&offer).await?;
            staging.is_accepted = true;
        }
        left.into_iter().for_each(|staging| self.download(staging, true));
        Ok((!is_any_in_doubt).then_some(offers))
    }

    async fn consider(&mut self, offers: &Offers, offer: Offer) -> Result<(), TransferError> {
        let (settings, id, offer) = (self.settings.clone(), offer.id, Arc::new(offer));
        let shared = offer.clone();
        match blocking(move || stage(&settings, &shared)).await {
            Ok(Some(mut staging)) => {
                offers.accept(&offer).await?;
                staging.is_accepted = true;
                self.download(staging, false);
            }
            Ok(None) if staging::has_offer(&self.settings.folder, id) => offers.accept(&offer).await?,
            Ok(None) => {
                offers.pass_on(&offer);
                sleep(STALL_CHECK_INTERVAL).await;
            }
            Err(broken @ TransferError::Broken { .. }) => return offers.reject(&offer).await.and(Err(broken)),
            Err(other) => return Err(other),
        }
        Ok(())
    }

    fn download(&mut self, staging: Staging, is_resumed: bool) {
        let (id, Validator { transfer, checksum }) = (staging.id, &staging.validator);
        let from = if is_resumed { checksum.count.bytes } else { 0 };
        let reporter = Reporter::start(self.settings.watcher.clone(), id, transfer, from);
        let is_stalled = Arc::<AtomicBool>::default();
        self.open.insert(id, (transfer.name.clone(), is_stalled.clone()));
        let download = Download { settings: self.settings.clone(), reporter, is_resumed, is_stalled };
        self.downloads.spawn(async move { (id, download.run(staging).await) });
    }

    /// Passes a transfer's result to the application. An error that ends the receiver is returned instead.
    async fn report(&mut self, outcome: TransferResult) -> Result<(), TransferError> {
        match &outcome {
            Err(TransferError::Broken { flaw, .. }) if flaw.is_withdrawal() => {}
            Ok(_) | Err(TransferError::Broken { .. }) => self.due -= 1,
            Err(_) => return outcome.map(drop),
        }
        _ = self.outcomes.send(outcome).await;
        Ok(())
    }
}

/// Writes and syncs an offer, or leaves nothing of it. Returns `None` if its transfer is already in the folder. This
/// blocks.
fn stage(settings: &Settings, offer: &Offer) -> Result<Option<Staging>, TransferError> {
    let Settings { folder, subject, overwrite, .. } = settings;
    let validator = Validator::new(&offer.transfer).map_err(|flaw| flaw.of(&offer.transfer.name))?;
    let Some(mut staging) = Staging::create(folder, subject, offer.id, validator, offer.ttl)? else { return Ok(None) };
    let target = folder.join(staging.name());
    let written = match !overwrite && disk::is_taken(&target) {
        true => Err(TransferError::Exists(target)),
        false => staging.append(&offer.chunk).and_then(|()| staging.checkpoint().sync()),
    };
    match written {
        Ok(_) => Ok(Some(staging)),
        Err(error) => staging.discard().and(Err(error)),
    }
}
