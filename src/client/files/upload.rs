//! Publishes a sender's chunks, and repeats each until the broker has stored it. Reading the source is left to the
//! caller.

use std::collections::VecDeque;
use std::time::Duration;

use prost::Message;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

use super::chunk::{Chunk, Transfer};
use super::journal::Sending;
use super::progress::{Reporter, Stage};
use super::state_file::StateFile;
use super::{TransferError, TransferId, WINDOW};
use crate::client::{Client, ErrorCode, Receipt, StoreError, Stored};

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// The application is told of a wait for room only after this long, since an online receiver makes room sooner.
const NOTABLE_WAIT: Duration = Duration::from_secs(1);
const CANCEL_TIMEOUT: Duration = Duration::from_secs(5);

/// The client, the subject and the TTL with which a sender's chunks are published.
#[derive(Clone, Copy)]
pub struct Route<'a> {
    pub client: &'a Client,
    pub subject: &'a str,
    pub ttl: Duration,
}

impl Route<'_> {
    async fn publish(&self, id: TransferId, chunk: &Chunk) -> Result<Receipt, StoreError> {
        let subject = if chunk.number == 0 { self.subject.into() } else { id.queue(self.subject) };
        let (payload, own_id) = (chunk.encode_to_vec(), format!("{id}-{}", chunk.number));
        let publish = self.client.publish(&subject, &payload).queue().ttl(self.ttl).persistent();
        // The first and the last chunk get IDs, so that the broker drops repeats. A repeat of those could arrive after
        // the receiver has finished.
        Ok(if chunk.number == 0 || chunk.end { publish.id(&own_id) } else { publish }.send().await?)
    }

    /// Tells the receiver that the transfer is cancelled. If the broker does not take that in time, the transfer is
    /// left to expire.
    pub async fn cancel(&self, id: TransferId, why: &str) {
        let tell = async { self.publish(id, &Chunk::cancelling(id, why)).await?.await };
        _ = tokio::time::timeout(CANCEL_TIMEOUT, tell).await;
    }
}

pub struct Upload<'a> {
    pub route: Route<'a>,
    pub sending: Sending,
    pub state_file: Option<StateFile>,
    pub reporter: Reporter,
    pub unanswered: VecDeque<(Chunk, Receipt)>,
}

impl Upload<'_> {
    /// Publishes the chunks that the broker does not yet have. Returns the transfer's description if the last chunk was
    /// among them.
    pub async fn store(&mut self, mut chunks: mpsc::Receiver<Chunk>) -> Result<Option<Transfer>, TransferError> {
        loop {
            let has_room = (self.unanswered.len() as u64) < WINDOW;
            let oldest = self.unanswered.front_mut();
            tokio::select! {
                biased;
                Some(answer) = async { Some((&mut oldest?.1).await) } => {
                    // After a refusal, the chunks in flight are finished first, since more would only be refused as
                    // well.
                    if self.confirm_oldest(answer).await? {
                        self.confirm_all().await?;
                    }
                }
                chunk = chunks.recv(), if has_room => match chunk {
                    None => return Ok(None),
                    Some(last) if last.end => return self.finish(last).await,
                    Some(chunk) => self.publish(chunk).await?,
                },
            }
        }
    }

    async fn finish(&mut self, last: Chunk) -> Result<Option<Transfer>, TransferError> {
        let transfer = last.transfer().cloned();
        self.confirm_all().await?;
        self.publish(last).await?;
        self.confirm_all().await.map(|()| transfer)
    }

    async fn publish(&mut self, chunk: Chunk) -> Result<(), TransferError> {
        if chunk.number >= self.sending.stored {
            let receipt = self.route.publish(self.sending.id(), &chunk).await?;
            self.unanswered.push_back((chunk, receipt));
        }
        Ok(())
    }

    async fn confirm_all(&mut self) -> Result<(), TransferError> {
        while let Some((_, receipt)) = self.unanswered.front_mut() {
            let answer = receipt.await;
            self.confirm_oldest(answer).await?;
        }
        Ok(())
    }

    /// Waits until the oldest chunk is stored, and sends it again while the broker has no room. Returns whether it had
    /// to be sent again.
    async fn confirm_oldest(&mut self, mut answer: Result<Stored, StoreError>) -> Result<bool, TransferError> {
        let Some((chunk, _)) = self.unanswered.pop_front() else { return Ok(false) };
        let (was_refused, since, mut pause, mut has_told) = (answer.is_err(), Instant::now(), Duration::ZERO, false);
        while let Err(error) = answer {
            let refused = match error {
                StoreError::Refused(it) if [ErrorCode::BACKLOG_FULL, ErrorCode::DISK_FULL].contains(&it.code) => it,
                StoreError::Refused(it) if it.code == ErrorCode::TOO_LARGE => {
                    return Err(TransferError::ChunkTooLarge(it));
                }
                other => return Err(other.into()),
            };
            // Waiting ends well before the TTL, since room that comes from the earlier chunks expiring is of no use.
            if since.elapsed() > self.route.ttl / 2 {
                return Err(TransferError::NoRoom(refused));
            }
            if since.elapsed() > NOTABLE_WAIT && !std::mem::replace(&mut has_told, true) {
                self.reporter.report(Stage::Waiting(&refused));
            }
            if !pause.is_zero() {
                sleep(pause).await;
            }
            pause = (2 * pause).clamp(FIRST_PAUSE, LONGEST_PAUSE);
            answer = self.route.publish(self.sending.id(), &chunk).await?.await;
        }
        self.sending.stored += 1;
        self.sending.bytes += u64::from(chunk.length);
        // A failure to save the progress does no harm, except that a later run repeats more chunks.
        _ = self.state_file.as_mut().map(|state_file| state_file.save(&self.sending));
        self.reporter.moved(self.sending.bytes);
        Ok(was_refused)
    }
}
