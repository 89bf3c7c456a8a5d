//! What shards say to each other. Posts from one shard to another arrive in order, and none is dropped.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use super::amqp::Alarm;
use super::clerk;
use super::interest::Interest;
use super::placement::{ShardId, ShardSet};
use super::subscription::SubscriptionKey;
use super::ticket::{Answer, Burial, Confirms, Ticket};
use super::verdict::Verdicts;
use super::window::{Loan, Receipt};
use crate::address::Filter;
use crate::message::{ClientId, ConnectionId, Message, Verdict};
use crate::message::{Held, LARGE, Parcel};
use crate::store::{LastValue, LossCounts, Refusal};

/// Whom a message is for on the shard that it is sent to.
#[derive(Clone, Copy, Debug)]
pub enum Hop {
    /// To its owner, which gives it its place in the family's order. It has the number of a [`Ticket::Plain`].
    Owner(u64),
    /// The same, with the next of the batch's other tickets.
    Ticketed,
    /// From its owner's backlog, on credit that the subscription has lent.
    Backlog(SubscriptionKey, Receipt),
    /// From its owner, for all the subscriptions there that match and are in no group.
    Subscribers,
    /// From its owner, a copy of a queue message for the tails there that match.
    Tails,
    /// From its owner, for the chosen member of a group.
    Member(SubscriptionKey),
}

/// Anything but a message.
#[derive(Debug)]
pub enum Control {
    /// To an owner: start sending what this subscription matches.
    Register(Arc<Interest>),
    /// From an owner: the subscription matches its messages from here on, and starts with these.
    Registered(SubscriptionKey, Vec<LastValue>),
    /// From an owner, instead: the subscription's inbox is another user's.
    Barred(SubscriptionKey),
    Unregister(Arc<Interest>),
    Unregistered(SubscriptionKey),
    /// To an owner: the member of this group that was chosen for the message has left, so choose another.
    Declined(Arc<str>, Held),
    /// From an owner: this request matched nobody.
    NoResponders(Held),
    /// To an owner: answer once this connection's earlier messages are in their outboxes.
    Settle {
        id: ConnectionId,
        has_verdicts: bool,
    },
    Settled(ConnectionId),
    /// From an owner: answer, with this number, once all its earlier messages are in their outboxes.
    Probe(u64),
    Placed(u64),
    /// From an owner: what became of some publishes.
    Stored(ConnectionId, Confirms),
    Answer(Box<Answer>),
    /// From an owner: whether a message of this connection's transaction has been stored.
    Committed(ConnectionId, bool),
    /// From a dead letter's owner: why it has not been stored, if not.
    Buried(Box<Burial>, Option<Refusal>),
    Loan(SubscriptionKey, Loan),
    Verdicts(Verdicts),
    /// To an owner: take back all that this subscription has, with this verdict, and give it no more.
    Abandon(SubscriptionKey, Verdict),
    /// From an owner: this subscription's durable has had no room for so many messages.
    Discarded(SubscriptionKey, u64),
    /// To every shard: these are now the counts that a closed client is to be told when it returns.
    Untold(ClientId, LossCounts),
    /// From an owner: this subscription's queue has been deleted.
    Ended(SubscriptionKey),
    /// To an owner: delete the last values that match.
    Forget(Arc<Filter>),
    /// From an owner: whether its disk is so far behind that persistent messages must wait at their publishers.
    BackedUp(bool),
    Alarm(Alarm),
    /// From an owner: a message of this connection's waits for room on the disk.
    Parked(ConnectionId),
    Catalog(Box<clerk::Post>),
    /// The sender is stopping, and publishes nothing more.
    Quiet,
    /// The sender is stopping, and has forwarded its last message.
    Drained,
}

enum Post {
    /// A small message, which is the next `len` of the batch's bytes.
    Small {
        hop: Hop,
        publisher: ConnectionId,
        len: u32,
    },
    Large(Hop, Held),
    Control(Control),
}

/// One post of a batch.
pub enum Item<'a> {
    Small(Hop, Option<Ticket>, Parcel<'a>),
    Large(Hop, Option<Ticket>, Held),
    Control(Control),
}

/// All that one shard has for another after a turn.
#[derive(Default)]
pub struct Batch {
    posts: VecDeque<Post>,
    bytes: Vec<u8>,
    read: usize,
    /// Apart, so that the posts stay small.
    tickets: VecDeque<Ticket>,
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.posts.is_empty()
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<Item<'_>> {
        let mut ticket = |hop| if let Hop::Ticketed = hop { self.tickets.pop_front() } else { None };
        Some(match self.posts.pop_front()? {
            Post::Small { hop, publisher, len } => {
                let bytes = &self.bytes[self.read..][..len as usize];
                self.read += bytes.len();
                Item::Small(hop, ticket(hop), Parcel::new(publisher, Message::trusted(bytes)))
            }
            Post::Large(hop, message) => Item::Large(hop, ticket(hop), message),
            Post::Control(control) => Item::Control(control),
        })
    }
}

/// The batches that this shard is filling, one for each peer.
pub struct Outgoing {
    batches: Vec<Batch>,
    filled: ShardSet,
    /// Batches from peers, emptied, to be filled again.
    spare: Vec<Batch>,
}

impl Outgoing {
    const MAX_SPARE: usize = 8;
    const MAX_SPARE_BYTES: usize = 1024 * 1024;

    pub fn new(shards: usize) -> Self {
        Self { batches: (0..shards).map(|_| Batch::default()).collect(), filled: ShardSet::default(), spare: vec![] }
    }

    #[inline(always)]
    pub fn message(&mut self, to: ShardId, hop: Hop, parcel: &Parcel<'_>) {
        let batch = self.batch(to);
        if parcel.size() < LARGE {
            batch.bytes.extend_from_slice(parcel.message.as_bytes());
            batch.posts.push_back(Post::Small { hop, publisher: parcel.publisher, len: parcel.size() as u32 });
        } else {
            batch.posts.push_back(Post::Large(hop, parcel.hold()));
        }
    }

    #[inline(always)]
    pub fn for_owner(&mut self, owner: ShardId, ticket: Ticket, parcel: &Parcel<'_>) {
        if let Ticket::Plain(number) = ticket {
            self.message(owner, Hop::Owner(number), parcel);
        } else {
            self.message(owner, Hop::Ticketed, parcel);
            self.batch(owner).tickets.push_back(ticket);
        }
    }

    pub fn control(&mut self, to: ShardId, control: Control) {
        self.batch(to).posts.push_back(Post::Control(control));
    }

    #[inline(always)]
    fn batch(&mut self, to: ShardId) -> &mut Batch {
        let batch = &mut self.batches[to.index()];
        if batch.is_empty() {
            self.filled.insert(to);
            *batch = self.spare.pop().unwrap_or_default();
        }
        batch
    }

    /// Takes a batch that is ready to go.
    pub fn take(&mut self) -> Option<(ShardId, Batch)> {
        let to = self.filled.next()?;
        Some((to, mem::take(&mut self.batches[to.index()])))
    }

    pub fn recycle(&mut self, mut batch: Batch) {
        let size = batch.bytes.capacity()
            + batch.posts.capacity() * size_of::<Post>()
            + batch.tickets.capacity() * size_of::<Ticket>();
        if self.spare.len() < Self::MAX_SPARE && size <= Self::MAX_SPARE_BYTES {
            batch.bytes.clear();
            batch.read = 0;
            self.spare.push(batch);
        }
    }
}
