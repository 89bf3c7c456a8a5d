//! All that the components say to each other, by recipient. A post is plain data.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::ack::{Confirms, DeadLetter, PublishAck};
use super::handover::Carried;
use super::registration::Registration;
use super::sequence::Sequence;
use super::stream::{Deliveries, Inbox, PartResult, Recipient, ToStream, Watch};
use crate::address::Filter;
use crate::catalog::stream::StreamId;
use crate::catalog::{CatalogUpdate, Change, Queue, Requester, Response, ToController};
use crate::message::stored::{LastValue, LossCounts, MessageId, Refusal};
use crate::message::{ClientId, ConnectionId, Disposition, SharedMessage};
use crate::placement::{ShardId, ShardSet};
use crate::routing::{RequestTag, SubscriptionKey};

/// Says whom a message is for on the shard that it is sent to.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub enum Hop {
    /// It is for its owner, and has the number of an `AckMode::OnRefusal`.
    Owner { number: u64, sequence: Sequence },
    /// It is for its owner, and has the next of the batch's other ack modes.
    OwnerWithAck { sequence: Sequence },
    /// It is for a stream, and has the next of the batch's other ack modes.
    Stream(StreamId),
    /// It is for all the listeners there that match.
    Listeners(Transit),
    /// It is for the chosen member of a group.
    Member(SubscriptionKey, Transit),
    /// It is a copy of a queue message, for the tails there that match.
    Tails,
    /// It comes from a backlog, on credit that the subscription has granted.
    Consumer(SubscriptionKey, Receipt),
}

/// What an owner sends along with a message that it forwards.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Transit {
    pub sequence: Sequence,
    /// The publisher's shard.
    pub home: ShardId,
    pub request: RequestTag,
}

/// What comes with a message from a backlog.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Receipt {
    pub id: MessageId,
    /// How often the message has been delivered, this time included.
    pub deliveries: u32,
}

/// A subscription that has ended and so declines a message, with the name of its group.
pub type Decliner = (SubscriptionKey, Arc<str>);

/// Anything but a message on its way to a subscriber.
#[derive(Debug, Deserialize, Serialize)]
pub enum Post {
    Shard(ToShard),
    Partition(ToPartition),
    Publishers(ToPublishers),
    Subscriptions(ToSubscriptions),
    Controller(Box<ToController>),
}

/// These concern several components of a shard, so the broker deals them out.
#[derive(Debug, Deserialize, Serialize)]
pub enum ToShard {
    Register(Arc<Registration>),
    Unregister(Arc<Registration>),
    /// Nobody has taken a copy of a message. If a member of a group has declined it, another is chosen.
    Undelivered(Box<(Option<Decliner>, Transit, SharedMessage)>),
    /// Tells a requester's shard that nobody has taken one copy of a request that went through this owner.
    Unanswered(Box<(ShardId, RequestTag, SharedMessage)>),
    /// Asks for [`ToPublishers::Flushed`] once the connection's earlier messages have reached their subscribers'
    /// shards, and with `must_commit` once the log has committed all so far.
    Flush {
        id: ConnectionId,
        must_commit: bool,
    },
    /// Asks for [`ToShard::Probed`] with this number, which shows that all earlier posts have arrived.
    Probe(u64),
    Probed(u64),
    /// Answers one of the two parts of a message that a stream keeps.
    PartDone(Box<PartResult>),
    /// A stream has messages for the subscribers of an inbox that this shard owns.
    Deliver(Arc<Deliveries>),
    /// Asks to hear when an inbox gains or loses its subscribers, or with `None` to hear no more.
    Watch(#[serde(deserialize_with = "super::fields::inbox::leading")] Box<(Inbox, Recipient, Option<Watch>)>),
    Catalog(CatalogUpdate),
    Respond(ConnectionId, Box<Response>),
    /// These are now the counts that a closed client is to be told when it returns.
    Unreported(ClientId, LossCounts),
    /// It comes from the previous owner of the partition, by way of the sender, who does not read it.
    Resume(Box<Carried>),
    /// The sender is stopping, and publishes nothing more.
    Quiet,
    /// The sender is stopping, and has forwarded its last message.
    Drained,
}

#[derive(Debug, Deserialize, Serialize)]
pub enum ToPartition {
    /// The subscription may be sent this many more messages. With 0, it has no room until it grants again.
    Grant(SubscriptionKey, u32),
    /// Another owner needs the credit that this one has not used.
    Recall(SubscriptionKey),
    Settle(Arc<Registration>, Disposition, Vec<MessageId>),
    /// Takes back all that the subscription has not settled, and gives it no more.
    Abandon(SubscriptionKey, Disposition),
    /// The target of a dead letter has stored it, or says why it has not.
    DeadLettered(Box<DeadLetter>, Option<Refusal>),
    /// Deletes the last values that match, on behalf of this connection.
    Forget(ConnectionId, Arc<Filter>),
    Queue(Option<Requester>, Arc<Queue>, QueueRequest),
    Stream(StreamId, Box<ToStream>),
    LogCatalog {
        changes: Vec<Change>,
        needs_room: bool,
    },
}

/// Something that only a named queue's owner knows or may decide.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub enum QueueRequest {
    /// It is answered once the messages that consumers have room for have left.
    Count,
    Purge,
    Delete {
        if_unused: bool,
        if_empty: bool,
    },
    /// Sends one message to a subscription that takes messages only on request.
    Fetch(SubscriptionKey),
}

#[derive(Debug, Deserialize, Serialize)]
pub enum ToPublishers {
    /// Answers [`ToShard::Flush`], with the shards that were sent numbered messages of this connection.
    Flushed(ConnectionId, ShardSet),
    /// Answers [`ToSubscriptions::Release`], and says whether later messages of the connection are still held.
    Released {
        id: ConnectionId,
        has_more: bool,
    },
    Confirmed(ConnectionId, Confirms),
    Acked(Box<PublishAck>),
    /// Says whether a message of this connection's transaction has been stored.
    Committed(ConnectionId, bool),
    /// A message of this connection waits for room on the disk.
    Parked(ConnectionId),
    Backpressure(Backpressure),
}

/// How far a partition's disk is from keeping up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Backpressure {
    /// The disk is full, and messages are parked.
    pub is_disk_full: bool,
    pub holds_back: HoldBack,
}

/// Which publishes must wait at their publishers. Each level includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub enum HoldBack {
    #[default]
    Nothing,
    Blocking,
    Persistent,
    All,
}

#[derive(Debug, Deserialize, Serialize)]
pub enum ToSubscriptions {
    /// The subscription takes the sender's messages from here on.
    Registered(SubscriptionKey),
    /// It comes instead of `Registered` if the subscription's inbox is another user's.
    Barred(SubscriptionKey),
    /// Some of the subscription's last values, and whether they are the last from this owner.
    LastValues(SubscriptionKey, Vec<LastValue>, bool),
    /// The subscription takes none of the sender's messages from here on.
    Unregistered(SubscriptionKey),
    /// The subscription has had its maximum of messages.
    UsedUp(SubscriptionKey),
    /// The subscription's durable or queue has been deleted.
    Deleted(SubscriptionKey),
    /// The subscription's durable has had no room for this many messages.
    Discarded(SubscriptionKey, u64),
    /// A stream's messages, for this member of a group or else for the listeners on their inbox.
    Deliveries(Option<SubscriptionKey>, Arc<Deliveries>),
    Credit(SubscriptionKey, CreditNews),
    /// All of this connection's messages up to this sequence number have arrived, and may be delivered.
    Release(ConnectionId, Sequence),
    /// Nobody was subscribed to this request, of which only the addresses are kept.
    NoResponders(SharedMessage),
    /// It answers a publish through the requester's subscription to its reply address.
    Reply(Box<PublishAck>),
}

/// What an owner tells a subscription's home about its prefetch window.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub enum CreditNews {
    /// The owner needs a new grant, and gives back what is left of the last.
    Request {
        unused: u32,
    },
    Return(u32),
    /// This message has timed out, and no longer counts against the window. A named queue leaves it with its consumer,
    /// which the home then ends.
    TimedOut(MessageId),
    /// A fetched message is coming as if on credit, and leaves this many waiting.
    Fetched {
        left: u64,
    },
}

macro_rules! posts_from {
    ($($recipient:ident($post:ty)),*) => {$(
        impl From<$post> for Post {
            #[inline]
            fn from(post: $post) -> Self {
                Self::$recipient(post.into())
            }
        }
    )*};
}

posts_from!(
    Shard(ToShard),
    Partition(ToPartition),
    Publishers(ToPublishers),
    Subscriptions(ToSubscriptions),
    Controller(ToController)
);
