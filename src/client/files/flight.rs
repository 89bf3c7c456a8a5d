//! A sender's chunks, from their publishing until the broker has stored them.

use std::collections::VecDeque;
use std::time::Duration;

use prost::Message;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

use super::bookmark::Bookmark;
use super::chunk::{Chunk, Transfer};
use super::journal::Sending;
use super::progress::{Reporter, Stage};
use super::{TransferError, TransferId, WINDOW};
use crate::client::{Client, ErrorCode, Receipt, StoreError, Stored};

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// A receiver that is online has made room by then, so a shorter wait is no news.
const NOTABLE_WAIT: Duration = Duration::from_secs(1);
const CANCEL_PATIENCE: Duration = Duration::from_secs(5);

/// Where a sender's chunks go.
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
        // A repeat of one of these could come when its receiver has finished, and so is the broker's to drop.
        Ok(if chunk.number == 0 || chunk.end { publish.id(&own_id) } else { publish }.send().await?)
    }

    /// Tells the receiver, if the broker takes that now. Otherwise the transfer expires.
    pub async fn cancel(&self, id: TransferId, why: &str) {
        let tell = async { self.publish(id, &Chunk::cancelling(id, why)).await?.await };
        _ = tokio::time::timeout(CANCEL_PATIENCE, tell).await;
    }
}

pub struct Flight<'a> {
    pub route: Route<'a>,
    pub sending: Sending,
    pub bookmark: Option<Bookmark>,
    pub reporter: Reporter,
    pub unanswered: VecDeque<(Chunk, Receipt)>,
}

impl Flight<'_> {
    /// Has the broker store those of the chunks that it lacks. Gives the transfer, if they have included the last.
    pub async fn store(&mut self, mut chunks: mpsc::Receiver<Chunk>) -> Result<Option<Transfer>, TransferError> {
        loop {
            let has_room = (self.unanswered.len() as u64) < WINDOW;
            let oldest = self.unanswered.front_mut();
            tokio::select! {
                biased;
                Some(answer) = async { Some((&mut oldest?.1).await) } => {
                    // More chunks would only be refused as well.
                    if self.settle_oldest(answer).await? {
                        self.settle_all().await?;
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
        self.settle_all().await?;
        self.publish(last).await?;
        self.settle_all().await.map(|()| transfer)
    }

    async fn publish(&mut self, chunk: Chunk) -> Result<(), TransferError> {
        if chunk.number >= self.sending.stored {
            let receipt = self.route.publish(self.sending.id(), &chunk).await?;
            self.unanswered.push_back((chunk, receipt));
        }
        Ok(())
    }

    async fn settle_all(&mut self) -> Result<(), TransferError> {
        while let Some((_, receipt)) = self.unanswered.front_mut() {
            let answer = receipt.await;
            self.settle_oldest(answer).await?;
        }
        Ok(())
    }

    /// Sends the oldest chunk again for as long as the broker has no room. Says whether that was needed.
    async fn settle_oldest(&mut self, mut answer: Result<Stored, StoreError>) -> Result<bool, TransferError> {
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
            // Room that comes because the earlier chunks have expired is of no use.
            if since.elapsed() > self.route.ttl / 2 {
                return Err(TransferError::NoRoom(refused));
            }
            if since.elapsed() > NOTABLE_WAIT && !std::mem::replace(&mut has_told, true) {
                self.reporter.tell(Stage::Waiting(&refused));
            }
            if !pause.is_zero() {
                sleep(pause).await;
            }
            pause = (2 * pause).clamp(FIRST_PAUSE, LONGEST_PAUSE);
            answer = self.route.publish(self.sending.id(), &chunk).await?.await;
        }
        self.sending.stored += 1;
        self.sending.bytes += u64::from(chunk.length);
        // Without the bookmark the transfer is as good, and only a later run would repeat more.
        _ = self.bookmark.as_mut().map(|bookmark| bookmark.save(&self.sending));
        self.reporter.moved(self.sending.bytes);
        Ok(was_refused)
    }
}
