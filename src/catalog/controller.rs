//! The catalog's controller, which takes requests one at a time.
//!
//! ```text
//! requester ── Request ──► controller ── Log ──► the catalog's partition, which syncs and says Logged
//!           ◄── Respond ──            ── Announce ──► every shard, which applies the update and says Applied
//! ```
//!
//! So a durable or a queue is synced before any message is kept for it, and is on every owner before it is confirmed.

use std::collections::VecDeque;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::amqp::{Definition, Queue};
use super::cache::CatalogCache;
use super::entries::Change;
use super::plan::{CatalogUpdate, Plan, Planner};
use super::request::{CatalogError, Reply, Request, Requester, Response, Tally};
use super::setting::Setting;
use crate::placement::{Placement, ShardId, ShardSet};

/// The shard that runs the controller, and whose log has the catalog's records.
pub const CONTROLLER: ShardId = ShardId(0);

#[derive(Debug, Deserialize, Serialize)]
pub enum ToController {
    Request(Option<Requester>, Request),
    /// The changes are synced, unless the disk had no room for them.
    Logged(Result<(), CatalogError>),
    /// A shard has applied the update. For a census it gives a count for each durable, in their order.
    Applied(Vec<Tally>),
}

/// What the controller needs its shard to send.
pub enum Command {
    Respond(Option<Requester>, Response),
    CountQueue(Option<Requester>, Arc<Queue>),
    Log { changes: Vec<Change>, needs_room: bool },
    Announce(ShardSet, CatalogUpdate),
}

pub struct Controller {
    planner: Planner,
    requests: VecDeque<(Option<Requester>, Request)>,
    current: Option<InProgress>,
}

struct InProgress {
    requester: Option<Requester>,
    response: Response,
    update: CatalogUpdate,
    /// The shards that are still to be told, in rounds from the last to the first.
    rounds: Vec<ShardSet>,
    answers_due: usize,
}

impl Controller {
    pub fn new(boot: u32) -> Self {
        Self { planner: Planner::new(boot), requests: VecDeque::new(), current: None }
    }

    /// Takes a post. Call [`Controller::next_command`] afterwards, until it has none.
    pub fn receive(&mut self, post: ToController) {
        match (post, &mut self.current) {
            (ToController::Request(requester, request), _) => self.requests.push_back((requester, request)),
            (ToController::Logged(result), Some(current)) => {
                current.answers_due -= 1;
                if let Err(error) = result {
                    (current.response, current.rounds) = (Err(error), Vec::new());
                }
            }
            (ToController::Applied(tallies), Some(current)) => {
                current.answers_due -= 1;
                let Ok(Reply::Durables(durables)) = &mut current.response else { return };
                durables.iter_mut().zip(tallies).for_each(|((_, sum), tally)| *sum = sum.plus(tally));
            }
            (post, None) => unreachable!("{post:?} answers no command"),
        }
    }

    /// `catalog` is this shard's cache. It is up to date whenever a request is planned, since the last one has ended.
    pub fn next_command(&mut self, catalog: &CatalogCache, placement: &Placement) -> Option<Command> {
        loop {
            if let Some(current) = &mut self.current {
                if current.answers_due > 0 {
                    return None;
                }
                let Some(shards) = current.rounds.pop() else {
                    return self.current.take().map(|done| Command::Respond(done.requester, done.response));
                };
                current.answers_due = shards.len();
                return Some(Command::Announce(shards, current.update.clone()));
            }
            let (requester, request) = self.requests.pop_front()?;
            match self.planner.plan(catalog, requester, request.clone()) {
                Err(error) => return Some(Command::Respond(requester, Err(error))),
                Ok(Plan::Reply(reply)) => return Some(Command::Respond(requester, Ok(reply))),
                Ok(Plan::CountQueue(queue)) => return Some(Command::CountQueue(requester, queue)),
                Ok(Plan::First(requests)) => {
                    self.requests.push_front((requester, request));
                    requests.into_iter().for_each(|request| self.requests.push_front((None, request)));
                }
                Ok(Plan::Update { logged, needs_room, update, reply }) => {
                    let (rounds, answers_due) = (rounds_for(&update, placement), usize::from(!logged.is_empty()));
                    self.current = Some(InProgress { requester, response: Ok(reply), update, rounds, answers_due });
                    if answers_due > 0 {
                        return Some(Command::Log { changes: logged, needs_room });
                    }
                }
            }
        }
    }
}

/// A new queue or stream reaches its owner first, so that no other shard can send the owner a message for an unknown one.
fn rounds_for(update: &CatalogUpdate, placement: &Placement) -> Vec<ShardSet> {
    let mut all = placement.shards();
    let CatalogUpdate::Changes(changes) = update else { return vec![all] };
    let owner = match &**changes {
        [Change::Defined(Definition::Queue(queue))] => queue.resource.owner(placement),
        [Change::Set(Setting::Stream(stream))] => stream.owner(placement),
        _ => return vec![all],
    };
    all.remove(owner);
    vec![all, ShardSet::from_iter([owner])]
}
