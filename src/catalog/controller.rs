//! The catalog's controller, which makes changes one at a time.
//!
//! ```text
//! requester ── Request ──► controller ── Log ──► the catalog's partition, which syncs and says Logged
//!           ◄── Finish ───            ── Announce ──► every shard, which applies the update and says Applied
//! ```
//!
//! So a durable or a queue is synced before any message is kept for it, and is on every owner before it is confirmed.
//!
//! In a cluster a change may wait long for a home that is silent. A request that changes nothing passes it, unless the two
//! have [`Concerns`] in common. Those are logged with the change, so a new controller knows what it has to wait for.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::amqp::{Definition, Queue};
use super::cache::CatalogCache;
use super::census::Census;
use super::concerns::Concerns;
use super::durable::DurableId;
use super::entries::Change;
use super::plan::{Plan, Planner};
use super::request::{CatalogError, Reply, Request, Requester, Response, Tally};
use super::setting::Setting;
use super::snapshot::Snapshot;
use crate::placement::{Placement, ShardId, ShardSet};

/// The shard that runs the controller, and whose log has the catalog's records.
pub const CONTROLLER: ShardId = ShardId(0);

/// How many of the low bits of a version, or of a census's number, are a count. The others are the controller's boot.
const COUNT_BITS: u32 = 40;

#[derive(Debug, Serialize, Deserialize)]
pub enum ToController {
    Request(Option<Requester>, Request),
    /// The changes are synced, unless the disk had no room for them.
    Logged(Result<(), CatalogError>),
    /// This version of the catalog is in force at the sender.
    Applied(u64),
    /// Answers the census of this number with a count for each durable, in their order.
    Counted(u64, Vec<Tally>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum CatalogUpdate {
    /// These lead to this version from the one before it.
    Changes(u64, Arc<[Change]>),
    /// A home that joins the controller gets the catalog of this version.
    Whole(u64, Arc<Snapshot>),
    /// Nothing has changed, and the census of this number wants the counts of these durables.
    Census(u64, Arc<[DurableId]>),
}

/// What the controller needs its shard to send.
pub enum Command {
    Answer(Option<Requester>, Answer),
    Log {
        changes: Vec<Change>,
        needs_room: bool,
    },
    /// In a cluster, changes also go to every home that can be reached.
    Announce(ShardSet, CatalogUpdate),
    /// No change is in progress any more.
    Finish(Option<Requester>, Response),
}

/// It ends a request that has changed nothing, so no commit has shown that the controller still leads.
pub enum Answer {
    Respond(Response),
    CountQueue(Arc<Queue>),
}

pub struct Controller {
    planner: Planner,
    is_clustered: bool,
    requests: VecDeque<(Option<Requester>, Request)>,
    current: Option<InProgress>,
    commands: VecDeque<Command>,
    version: u64,
    /// The brokers that have applied that version.
    informed: ShardSet,
    /// The homes of a cluster that may have clients.
    leased: ShardSet,
    censuses: BTreeMap<u64, Census>,
    last_census: u64,
}

struct InProgress {
    requester: Option<Requester>,
    response: Response,
    version: u64,
    changes: Arc<[Change]>,
    concerns: Concerns,
    is_logging: bool,
    /// The shards that are still to be told, in rounds from the last to the first.
    rounds: Vec<ShardSet>,
    /// The shards of the round that is under way.
    awaited: ShardSet,
}

impl Controller {
    pub fn new(boot: u32) -> Self {
        let (requests, current, commands, informed, leased, censuses) = Default::default();
        let (planner, version) = (Planner::alone(boot), u64::from(boot) << COUNT_BITS);
        Self {
            planner,
            is_clustered: false,
            requests,
            current,
            commands,
            version,
            informed,
            leased,
            censuses,
            last_census: version,
        }
    }

    /// `untold` is about the last change in the log, if some home may not have heard of that.
    pub fn of_cluster(boot: u32, untold: Concerns) -> Self {
        let new = Self { planner: Planner::of_cluster(), is_clustered: true, ..Self::new(boot) };
        let (requester, changes, is_logging, rounds, awaited) = Default::default();
        let (response, version) = (Ok(Reply::Done), new.version);
        let inherited =
            InProgress { requester, response, version, changes, concerns: untold, is_logging, rounds, awaited };
        Self { current: Some(inherited).filter(|it| !it.concerns.is_empty()), ..new }
    }

    /// The version of the last change that it has announced. Any later controller's is higher.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// Whether it has no request left. An inherited change is none, since the log passes it on to a successor.
    pub fn is_idle(&self) -> bool {
        let is_changing = self.current.as_ref().is_some_and(|it| !it.changes.is_empty());
        !is_changing && self.requests.is_empty() && self.censuses.is_empty()
    }

    pub fn leased(&self) -> &ShardSet {
        &self.leased
    }

    /// Call [`Controller::next_command`] after this and each of the next two, until it has none.
    pub fn set_leased(&mut self, homes: ShardSet) {
        self.leased = homes;
    }

    /// Asks again for the counts that have been lost with a partition's channel.
    pub fn on_lost(&mut self, peer: ShardId) {
        self.censuses.retain(|&number, census| {
            if !census.due.contains(peer) {
                return true;
            }
            let goes_on = census.survives_loss(peer);
            if goes_on {
                let update = CatalogUpdate::Census(number, census.ids());
                self.commands.push_back(Command::Announce(ShardSet::from_iter([peer]), update));
            }
            goes_on
        });
    }

    pub fn receive(&mut self, catalog: &CatalogCache, placement: &Placement, from: ShardId, post: ToController) {
        match post {
            ToController::Request(requester, request) => {
                let is_apart = |current: &InProgress| !current.concerns.include(&request);
                let may_pass = self.is_clustered && requester.is_some() && self.current.as_ref().is_some_and(is_apart);
                if !may_pass || self.plan(catalog, placement, requester, request.clone()).is_some() {
                    self.requests.push_back((requester, request));
                }
            }
            ToController::Logged(result) => {
                let current = self.current.as_mut().expect("only a change in progress is logged");
                current.is_logging = false;
                if let Err(error) = result {
                    (current.response, current.rounds) = (Err(error), Vec::new());
                }
            }
            ToController::Applied(version) if version == self.version => self.informed.insert(from),
            ToController::Applied(_) => {}
            ToController::Counted(number, tallies) => {
                let Some(census) = self.censuses.get_mut(&number) else { return };
                census.add(from, tallies);
                if census.due.is_empty()
                    && let Some(Census { requester, tallies, .. }) = self.censuses.remove(&number)
                {
                    self.commands.push_back(Command::Answer(requester, Answer::Respond(Ok(Reply::Durables(tallies)))));
                }
            }
        }
    }

    /// `catalog` is this shard's cache. It is up to date whenever a change is planned, since the last one has ended.
    pub fn next_command(&mut self, catalog: &CatalogCache, placement: &Placement) -> Option<Command> {
        loop {
            if let Some(command) = self.commands.pop_front() {
                return Some(command);
            }
            if self.current.is_some() {
                return self.advance();
            }
            let (requester, request) = self.requests.pop_front()?;
            match self.plan(catalog, placement, requester, request.clone()) {
                Some(Plan::First(requests)) => {
                    self.requests.push_front((requester, request));
                    requests.into_iter().for_each(|request| self.requests.push_front((None, request)));
                }
                Some(Plan::Update { logged, needs_room, changes, reply }) => {
                    let (concerns, rounds) = match self.is_clustered {
                        true => (Concerns::of(catalog, &logged), vec![ShardSet::from_iter([CONTROLLER])]),
                        false => (Concerns::default(), rounds_for(&changes, placement)),
                    };
                    let (response, version) = (Ok(reply), self.version + 1);
                    let (is_logging, awaited) = (!logged.is_empty(), ShardSet::default());
                    self.current = Some(InProgress {
                        requester,
                        response,
                        version,
                        changes,
                        concerns,
                        is_logging,
                        rounds,
                        awaited,
                    });
                    self.commands.extend(is_logging.then_some(Command::Log { changes: logged, needs_room }));
                }
                _ => {}
            }
        }
    }

    /// Carries out a request that changes nothing, and gives the plan of any other.
    fn plan(
        &mut self,
        catalog: &CatalogCache,
        placement: &Placement,
        requester: Option<Requester>,
        request: Request,
    ) -> Option<Plan> {
        let command = match self.planner.plan(catalog, requester, request) {
            Err(error) => Command::Answer(requester, Answer::Respond(Err(error))),
            Ok(Plan::Reply(reply)) => Command::Answer(requester, Answer::Respond(Ok(reply))),
            Ok(Plan::CountQueue(queue)) => Command::Answer(requester, Answer::CountQueue(queue)),
            Ok(Plan::Census(tallies)) => {
                self.last_census += 1;
                let census = Census::new(requester, tallies, placement.shards());
                let census = self.censuses.entry(self.last_census).or_insert(census);
                Command::Announce(placement.shards(), CatalogUpdate::Census(self.last_census, census.ids()))
            }
            Ok(plan @ (Plan::First(_) | Plan::Update { .. })) => return Some(plan),
        };
        self.commands.push_back(command);
        None
    }

    /// Takes the next step of the change in progress, unless that waits.
    fn advance(&mut self) -> Option<Command> {
        let current = self.current.as_mut().filter(|it| !it.is_logging)?;
        let mut due = current.awaited.clone().chain(self.leased.clone());
        if current.version == self.version && due.any(|shard| !self.informed.contains(shard)) {
            return None;
        }
        let Some(shards) = current.rounds.pop() else {
            return self.current.take().map(|done| Command::Finish(done.requester, done.response));
        };
        if current.version > self.version {
            (self.version, self.informed) = (current.version, ShardSet::default());
        }
        current.awaited = shards.clone();
        Some(Command::Announce(shards, CatalogUpdate::Changes(current.version, current.changes.clone())))
    }
}

/// A new queue or stream reaches its owner first, so that no other shard can send the owner a message for an unknown one.
fn rounds_for(changes: &[Change], placement: &Placement) -> Vec<ShardSet> {
    let mut all = placement.shards();
    let owner = match changes {
        [Change::Defined(Definition::Queue(queue))] => queue.resource.owner(placement),
        [Change::Set(Setting::Stream(stream))] => stream.owner(placement),
        _ => return vec![all],
    };
    all.remove(owner);
    vec![all, ShardSet::from_iter([owner])]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::{Catalog, SettingName};
    use crate::message::ConnectionId;

    const HOMES: [ShardId; 2] = [ShardId(2), ShardId(3)];

    /// Gives the controller a post, and names the commands that follow.
    fn post(controller: &mut Controller, from: ShardId, post: ToController) -> Vec<&'static str> {
        let (catalog, placement) = (CatalogCache::default(), Placement::new(2, []));
        controller.receive(&catalog, &placement, from, post);
        let name = |command| match command {
            Command::Answer(..) => "answer",
            Command::Log { .. } => "log",
            Command::Announce(..) => "announce",
            Command::Finish(..) => "finish",
        };
        std::iter::from_fn(|| controller.next_command(&catalog, &placement)).map(name).collect()
    }

    fn ask(controller: &mut Controller, request: Request) -> Vec<&'static str> {
        let requester = Requester { home: HOMES[0], id: ConnectionId(1), is_operator: true };
        post(controller, HOMES[0], ToController::Request(Some(requester), request))
    }

    fn leasing(untold: Concerns) -> Controller {
        let mut controller = Controller::of_cluster(7, untold);
        controller.set_leased(ShardSet::from_iter(HOMES));
        controller
    }

    #[test]
    fn a_change_is_answered_once_every_leased_home_has_applied_its_version() {
        let controller = &mut leasing(Concerns::default());
        assert_eq!(ask(controller, Request::Set(Setting::VirtualHost("a".into()))), ["log"]);
        assert_eq!(post(controller, CONTROLLER, ToController::Logged(Ok(()))), ["announce"]);
        let version = controller.version();
        for (from, version) in
            [(CONTROLLER, version), (HOMES[0], version), (HOMES[0], version), (HOMES[1], version - 1)]
        {
            assert!(post(controller, from, ToController::Applied(version)).is_empty());
        }
        assert_eq!(post(controller, HOMES[1], ToController::Applied(version)), ["finish"]);
    }

    #[test]
    fn a_new_controller_holds_back_only_the_answers_that_the_last_change_concerns() {
        let host = |name: &str| SettingName::VirtualHost(name.into());
        let controller = &mut leasing(Concerns::of(&Catalog::default(), &[Change::Unset(host("a"))]));
        assert!(ask(controller, Request::Unset(host("a"))).is_empty());
        assert_eq!(ask(controller, Request::Unset(host("b"))), ["answer"]);
        controller.set_leased(ShardSet::from_iter([HOMES[0]]));
        let applied = ToController::Applied(controller.version());
        assert_eq!(post(controller, HOMES[0], applied), ["finish", "answer"]);
    }

    #[test]
    fn a_census_asks_a_lost_partition_again_and_holds_up_no_change() {
        let controller = &mut leasing(Concerns::default());
        assert_eq!(ask(controller, Request::List("a".into())), ["announce"]);
        assert_eq!(ask(controller, Request::Set(Setting::VirtualHost("a".into()))), ["log"]);
        let counted = || ToController::Counted((7 << COUNT_BITS) + 1, Vec::new());
        controller.on_lost(ShardId(1));
        assert_eq!(post(controller, ShardId(1), counted()), ["announce"]);
        assert!(post(controller, ShardId(1), counted()).is_empty());
        assert_eq!(post(controller, CONTROLLER, counted()), ["answer"]);
    }
}
