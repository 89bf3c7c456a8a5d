//! A receiver's two kinds of subscription: to the offers, and to one transfer's chunks.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::Poll;
use std::time::Duration;

use futures_core::Stream;
use tokio::time::{Instant, timeout};

use super::chunk::{Chunk, Transfer};
use super::order::Order;
use super::{DEFAULT_TTL, Flaw, TransferError, TransferId, WINDOW};
use crate::address::Subject;
use crate::client::{Client, Message, Subscription};

/// The prefetch leaves room for the chunks that are out of order, for a batch that is being synced, and for the next
/// batch.
const PREFETCH: u32 = 3 * WINDOW as u32;
/// How many chunks are written between two syncs while more keep coming.
pub const BATCH: u64 = WINDOW;
/// A queue counts as empty if no message arrives from it within this time.
pub const DRAINED: Duration = Duration::from_secs(1);
/// A sender counts as stalled after this much silence, which is longer than its pause between attempts to reconnect.
const STALLED: Duration = Duration::from_secs(5);

/// The first chunk of a transfer.
pub struct Offer {
    pub id: TransferId,
    pub chunk: Chunk,
    pub transfer: Transfer,
    pub ttl: Duration,
    message: Message,
}

/// The subscription to a subject's offers. It may hold one offer, which no other receiver gets meanwhile.
pub struct Offers {
    client: Client,
    subscription: Subscription,
}

impl Offers {
    pub async fn open(client: &Client, subject: &str) -> Result<Self, TransferError> {
        Subject::check_literal(subject)?;
        let subscribe = client.subscribe(subject).exact().manual_ack().allow_gaps().prefetch(1);
        Ok(Self { client: client.clone(), subscription: subscribe.await? })
    }

    /// Waits for the next offer. Cancelling it loses none.
    pub async fn next(&mut self) -> Result<Offer, TransferError> {
        let message = next_kept(&self.client, &mut self.subscription).await?;
        let offer = Chunk::parse(message.clone().into_payload()).filter(|(_, chunk)| chunk.number == 0);
        let offer = offer.and_then(|(id, chunk)| Some((id, chunk.transfer()?.clone(), chunk)));
        let (id, transfer, chunk) = offer.ok_or_else(|| TransferError::NotAnOffer(message.address().to_string()))?;
        Ok(Offer { id, chunk, transfer, ttl: message.choices().ttl().unwrap_or(DEFAULT_TTL), message })
    }

    /// Acknowledges an offer, which must be synced to disk first. No other receiver gets the transfer after this.
    pub async fn accept(&self, offer: &Offer) -> Result<(), TransferError> {
        self.subscription.ack(&offer.message);
        confirm(&self.client).await
    }

    pub async fn reject(&self, offer: &Offer) -> Result<(), TransferError> {
        self.subscription.reject(&offer.message);
        confirm(&self.client).await
    }

    pub fn pass_on(&self, offer: &Offer) {
        self.subscription.retry(&offer.message);
    }
}

/// One transfer's chunks, in order and once each.
///
/// If a connection breaks while an offer is accepted, two receivers may both have the transfer. Only one at a time gets
/// chunks, and each acknowledges a chunk only once it has written that and all before it. So one can always finish, and
/// the other misses a chunk.
pub struct Chunks {
    client: Client,
    subscription: Subscription,
    id: TransferId,
    name: String,
    order: Order,
    unacknowledged: BTreeMap<u64, Message>,
}

impl Chunks {
    pub async fn open(
        client: &Client,
        subject: &str,
        id: TransferId,
        name: &str,
        next: u64,
    ) -> Result<Self, TransferError> {
        let subscription = subscribe_to_chunks(client, subject, id, PREFETCH).await?;
        let (client, order, unacknowledged) = (client.clone(), Order::new(next), BTreeMap::new());
        Ok(Self { client, subscription, id, name: name.into(), order, unacknowledged })
    }

    /// Waits for the next chunks, and returns none if the sender has stalled. Cancelling it loses none.
    pub async fn next(&mut self, idle: &mut IdleTimer) -> Result<Vec<Chunk>, TransferError> {
        let batch = idle.wait(self.next_batch()).await?;
        if batch.is_some() {
            (idle.since, idle.before) = (Instant::now(), Duration::ZERO);
        }
        Ok(batch.unwrap_or_default())
    }

    async fn next_batch(&mut self) -> Result<Vec<Chunk>, TransferError> {
        let mut batch: Vec<Chunk> = Vec::new();
        // Batches are small, so that chunks are written while they are still in the processor's cache.
        while batch.len() < 8 && batch.last().is_none_or(|last| !last.end) {
            if let Some(chunk) = self.order.pop() {
                batch.push(chunk);
                continue;
            }
            let message = match batch.is_empty() {
                true => next_kept(&self.client, &mut self.subscription).await?,
                false => match poll_fn(|it| Poll::Ready(Pin::new(&mut self.subscription).poll_next(it))).await {
                    Poll::Ready(Some(message)) if message.id().is_some() => message,
                    _ => break,
                },
            };
            self.add(message).map_err(|flaw| flaw.of(&self.name))?;
        }
        Ok(batch)
    }

    fn add(&mut self, message: Message) -> Result<(), Flaw> {
        let Some((_, chunk)) = Chunk::parse(message.clone().into_payload()).filter(|(id, _)| *id == self.id) else {
            return Err(Flaw::Malformed(self.order.next(), "is too large, or no chunk of this transfer"));
        };
        let number = chunk.number;
        let added = self.order.add(chunk);
        match added {
            // A repeat can be acknowledged at once, since the first copy is either synced or still unacknowledged.
            Ok(false) => self.subscription.ack(&message),
            _ => _ = self.unacknowledged.insert(number, message),
        }
        added.map(drop)
    }

    /// Acknowledges the chunks below this number, which must be synced to disk first.
    pub fn acknowledge(&mut self, below: u64) {
        while let Some(oldest) = self.unacknowledged.first_entry().filter(|it| *it.key() < below) {
            self.subscription.ack(&oldest.remove());
        }
    }

    /// Drops the repeats that wait in the queue of a transfer which is complete.
    pub async fn drain(&mut self) {
        _ = timeout(DRAINED, self.next_batch()).await;
    }

    /// Ends the subscription, and passes `outcome` on. The chunks of a broken transfer are dropped, unless they may be
    /// another receiver's.
    pub async fn close<T>(self, outcome: Result<T, TransferError>) -> Result<T, TransferError> {
        match &outcome {
            Err(TransferError::Broken { flaw, .. }) if !matches!(flaw, Flaw::Missing(_)) => {
                self.unacknowledged.values().for_each(|message| self.subscription.ack(message));
            }
            Err(_) => return outcome,
            Ok(_) => {}
        }
        confirm(&self.client).await.and(outcome)
    }
}

/// Measures how long no chunk of a transfer has arrived, to notice a stalled or an expired transfer.
pub struct IdleTimer {
    client: Client,
    name: String,
    ttl: Duration,
    since: Instant,
    /// How long the transfer had already been idle at `since`.
    before: Duration,
}

impl IdleTimer {
    pub fn new(client: &Client, name: &str, ttl: Duration, before: Duration) -> Self {
        Self { client: client.clone(), name: name.into(), ttl, since: Instant::now(), before }
    }

    /// Waits for `next`. Returns `None` if the sender has stalled, and an error once the transfer has expired.
    async fn wait<T>(&self, next: impl Future<Output = Result<T, TransferError>>) -> Result<Option<T>, TransferError> {
        let mut next = std::pin::pin!(next);
        loop {
            let connection = self.client.connection_id();
            match timeout(self.ttl.clamp(DRAINED, STALLED), &mut next).await {
                Ok(next) => return next.map(Some),
                // The client itself was disconnected, so the silence says nothing about the sender.
                Err(_) if connection.is_none() || connection != self.client.connection_id() => {}
                Err(_) if self.before.saturating_add(self.since.elapsed()) < self.ttl => return Ok(None),
                Err(_) => return Err(Flaw::Expired.of(&self.name)),
            }
        }
    }

    /// Waits until a transfer's queue has a chunk, and leaves it there. At most one chunk is held in memory meanwhile.
    pub async fn end(&self, subject: &str, id: TransferId, on_stall: impl Fn()) -> Result<(), TransferError> {
        let mut subscription = subscribe_to_chunks(&self.client, subject, id, 1).await?;
        while self.wait(next_kept(&self.client, &mut subscription)).await?.is_none() {
            on_stall();
        }
        Ok(())
    }
}

async fn subscribe_to_chunks(
    client: &Client,
    subject: &str,
    id: TransferId,
    prefetch: u32,
) -> Result<Subscription, TransferError> {
    Ok(client
        .subscribe(&id.queue(subject))
        .exact()
        .manual_ack()
        .allow_gaps()
        .single_active()
        .prefetch(prefetch)
        .await?)
}

/// Waits for the next queue message. Plain messages to the subject are no part of a transfer, and are skipped.
async fn next_kept(client: &Client, subscription: &mut Subscription) -> Result<Message, TransferError> {
    while let Some(message) = subscription.next().await {
        if message.id().is_some() {
            return Ok(message);
        }
    }
    client.shared.lock().engine.check_open()?;
    Err(TransferError::Ended)
}

/// Waits until the broker has all the dispositions so far on its disk.
async fn confirm(client: &Client) -> Result<(), TransferError> {
    // A flush reports each failure only once, and the failure may concern any other use of the client, so it is
    // repeated.
    while client.flush().await.is_err() {}
    Ok(client.shared.lock().engine.check_open()?)
}
