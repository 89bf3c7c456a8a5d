//! The queries that a broker answers between two of its turns. The routes merge the answers.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Office;
use super::query::{Miss, Query, Target};
use crate::address::Filter;
use crate::broker::{Catch, FamilyRow};
use crate::connections::SubscriptionRow;
use crate::context::Part;
use crate::message::ConnectionId;
use crate::message::stored::{LastValue, MessageId};
use crate::partition::{BacklogId, BacklogRow, PeekedMessage};
use crate::session::{ConnectionRow, Departure, list_subscriptions};

/// Declares queries, each with its fields, its answer and what its broker does. `once` marks one that is not repeatable.
macro_rules! queries {
    (@is_repeatable) => { true };
    (@is_repeatable once) => { false };
    ($(
        $(#[$doc:meta])*
        $name:ident { $($field:ident: $type:ty),* } $($once:ident)? -> $answer:ty = |$it:ident| $run:expr;
    )*) => {$(
        $(#[$doc])*
        #[derive(Clone, Serialize, Deserialize)]
        pub struct $name { $(pub $field: $type),* }

        impl Query for $name {
            type Answer = $answer;
            const IS_REPEATABLE: bool = queries!(@is_repeatable $($once)?);

            async fn answer(self, office: &Office, at: Target) -> Result<$answer, Miss> {
                let Self { $($field),* } = self;
                office.run_at(at, move |$it| $run).await
            }
        }
    )*};
}

// These are for homes.
queries! {
    ListConnections { from: usize, only_behind: bool } -> Part<ConnectionRow> =
        |it| ConnectionRow::list(it, from, only_behind);
    FindConnection { id: ConnectionId } -> Option<ConnectionRow> =
        |it| it.broker.connections().find(id).and_then(|slot| ConnectionRow::of(it, slot));
    Kick { id: ConnectionId } -> bool = |it| it.admin().kick(id);
    ListDepartures {} -> Vec<Arc<Departure>> = |it| it.departures();
    ListSubscriptions { from: usize } -> Part<(Option<Arc<str>>, SubscriptionRow)> = |it| list_subscriptions(it, from);
}

// These are for owners.
queries! {
    Boot {} -> u32 = |it| it.broker.store().boot();
    NewestId {} -> MessageId = |it| it.broker.store().newest_id();
    Committed {} -> u64 = |it| it.broker.store().log.committed();
    Commit { position: Option<u64> } -> Result<(), Option<u64>> = |it| it.admin().partition().commit(position);
    /// The answer has the owner's boot number, since `from` means something else to another owner.
    ListBacklogs { from: usize, only_busy: bool } -> (u32, Part<BacklogRow>) =
        |it| (it.broker.store().boot(), it.admin().partition().list_backlogs(from, only_busy));
    FindBacklog { id: BacklogId } -> Vec<BacklogRow> = |it| it.admin().partition().find_backlog(&id);
    Peek { backlog: BacklogId, from: MessageId, most: usize } -> Part<PeekedMessage, MessageId> =
        |it| it.admin().partition().peek(&backlog, from, most);
    PurgeSome { backlog: BacklogId, last: MessageId } once -> usize =
        |it| it.admin().partition().purge_some(&backlog, last);
    RemoveWaiting { backlog: BacklogId, ids: Vec<MessageId> } once -> usize =
        |it| it.admin().partition().remove_waiting(&backlog, &ids);
    SendNow { backlog: BacklogId, id: MessageId } once -> usize = |it| it.admin().partition().send_now(&backlog, &[id]);
    ListLastValues { filter: Filter, after: Box<[u8]>, most: usize } -> Part<LastValue, Box<[u8]>> =
        |it| it.admin().partition().list_last_values(&filter, &after, most);
    ForgetLastValues { filter: Filter } once -> () = |it| it.admin().partition().forget_last_values(filter);
    ListFamilies {} -> Vec<FamilyRow> = |it| it.admin().families();
    EmptyTap { id: u64, filter: Filter } -> Catch = |it| it.admin().empty_tap(id, filter);
}
