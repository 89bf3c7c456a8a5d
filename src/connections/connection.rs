//! What the broker holds for one connection, whatever its protocol.

use std::collections::BTreeMap;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexSet;

use super::credit::Credit;
use super::encoder::Label;
use super::login::Login;
use super::meter::Charge;
use super::window::SharedWindow;
use crate::catalog::Response;
use crate::context::Rate;
use crate::mesh::stream::DeliveryReceipt;
use crate::message::ConnectionId;
use crate::placement::ShardId;
use crate::routing::SubscriptionKey;

/// A connection's place on its shard. It is used again once the connection is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
pub struct Slot(pub u32);

impl Slot {
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// The call did nothing. Make it again once the broker has woken the connection.
#[derive(Debug, PartialEq, Eq)]
pub struct Wait;

/// Why a connection must be closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Eviction {
    /// A message that may not be dropped has found no room in its outbox.
    Outbox,
    /// It holds the most of the memory budget, and nothing of that can be shed.
    Budget,
    /// Its user may no longer log in, or open its virtual host.
    Revoked,
    Operator,
    /// A cluster's partition is lost, and with it something of the connection's.
    Unavailable,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Open,
    /// It gets no more messages, and its session is yet to close it.
    Evicted,
    /// Its subscriptions are being ended. It still gets the answers that it is due.
    Closing,
    /// Its socket is gone. It stays until its subscriptions have ended and its numbered messages are released.
    Removed,
}

/// A connection has one request to the catalog or to a queue's owner at a time, and waits for the response.
#[derive(Default)]
pub enum PendingRequest {
    #[default]
    None,
    Asked(Awaited),
    /// A fetched message is on its way to this subscription.
    Fetching(SubscriptionKey),
    Answered(Box<Response>),
}

/// Says who is to answer a request, so that a cluster's home can tell when no answer will come.
#[derive(Clone, Copy)]
pub struct Awaited {
    /// The partition that was asked, and the one that it may pass the request on to.
    owners: [ShardId; 2],
    reviews: u8,
}

impl Awaited {
    /// A request can be lost between two partitions without its home knowing, so it gets only this many reviews.
    const MAX_REVIEWS: u8 = 3;

    pub fn new(owners: [ShardId; 2]) -> Self {
        Self { owners, reviews: 0 }
    }

    pub fn depends_on(&self, owner: ShardId) -> bool {
        self.owners.contains(&owner)
    }

    /// Counts a review, and says whether the request is to be given up.
    pub fn is_overdue(&mut self) -> bool {
        self.reviews = self.reviews.saturating_add(1);
        self.reviews > Self::MAX_REVIEWS
    }
}

pub struct Connection {
    pub id: ConnectionId,
    pub(super) phase: Phase,
    pub login: Login,
    pub(super) request: PendingRequest,
    /// Its session has been told to wait.
    pub(super) is_waiting: bool,
    /// Something of its own is lost, so its session must act on no more input.
    pub(super) is_cut_off: bool,
    /// What its session holds of frames that are not yet whole.
    pub(super) input: Charge,
    pub(super) publishing: Publishing,
    pub(super) subscribing: Subscribing,
}

#[derive(Default)]
pub struct Publishing {
    pub(super) credit: Credit,
    pub(super) count: u64,
    pub(super) rate: Rate,
    /// It is in the list of publishers that flush at the end of the turn.
    pub(super) is_listed: bool,
    /// It is in the list of a cluster's publishers that may have something under way.
    pub(super) is_watched: bool,
    /// In a cluster, the partition that it has sent to last, while anything is under way. It goes by that one's share.
    pub(super) share: Option<ShardId>,
    /// It has been woken because the shard's credit had room, and has not yet used any.
    pub(super) is_first_in_line: bool,
    /// The last read from its socket was not a small one.
    pub(super) is_heavy: bool,
    /// How many answers its transaction waits for, and whether any so far was a refusal.
    pub(super) uncommitted: usize,
    pub(super) is_refused: bool,
    /// How many of its messages wait for the answers of both their stream and their family's owner.
    pub(super) joins: usize,
}

#[derive(Default)]
pub struct Subscribing {
    /// The subscriptions that it has not ended. A hash table of very many would pause the shard as it grew.
    pub(super) live: BTreeMap<Label, SubscriptionKey>,
    /// The subscriptions that it has ended, until they are forgotten.
    pub(super) ending: IndexSet<SubscriptionKey, RandomState>,
    /// The labels of the ended subscriptions that may still settle their messages.
    pub(super) settling: HashMap<Label, SubscriptionKey>,
    /// What all of its subscriptions count for against `limits.subscriptions`.
    pub(super) weight: usize,
    /// How many are not yet known to all their owners, and how many are not yet forgotten by all.
    pub(super) starting: u32,
    pub(super) stopping: u32,
    /// One of the subscriptions that are starting takes last values.
    pub(super) is_taking_snapshot: bool,
    /// The subscriptions whose windows wait for the outbox to drain.
    pub(super) choked: IndexSet<SubscriptionKey, RandomState>,
    /// The receipts for streams' deliveries, which wait for the same.
    pub(super) receipts: Vec<DeliveryReceipt>,
    /// Its credit has been recalled, and the outbox has not drained since.
    pub(super) is_overfull: bool,
    pub(super) shared_windows: HashMap<u16, SharedWindow>,
    pub(super) order: Order,
    /// Its user has changed, so the rights to its subscriptions are being checked again.
    pub(super) needs_review: bool,
}

/// Whether the numbered messages for a connection must be held, which depends on how many owners it listens to.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Order {
    #[default]
    NoOwner,
    /// One owner's messages are in order already. `has_numbered` says whether any of them had a number.
    OneOwner { owner: ShardId, has_numbered: bool },
    /// The messages are held from this arrival on. It may add no subscription while it `awaits_release`.
    SeveralOwners { since: u64, awaits_release: bool },
}

impl Subscribing {
    /// Finds a subscription that may settle messages.
    #[inline]
    pub fn find(&self, label: &[u8]) -> Option<SubscriptionKey> {
        self.live.get(label).or_else(|| self.settling.get(label)).copied()
    }
}
