//! Sends queries to homes and owners, on whichever nodes they are, and converts the shards' times. What to ask is left to
//! the routes.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use super::Office;
use super::calls::{self, Call};
use super::cluster::unavailable;
use super::error::ApiError;
use super::queries::{Boot, Commit};
use super::query::{Miss, Query, Seat, Target};
use crate::catalog::NodeId;
use crate::context::Part;
use crate::mesh::codec::from_bytes;
use crate::peering::Peering;
use crate::session::Sessions;
use crate::shard::Stopped;
use crate::time::Time;

/// How soon to look again at something that waits for the disk.
pub const DISK_PAUSE: Duration = Duration::from_millis(1);
/// How soon to look again for a broker that does not answer.
pub const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// For how many of the cluster's timeouts such a broker is waited for, which is enough for an election.
const PATIENCE: u32 = 5;

/// Why one attempt has brought no answer.
enum Failure {
    Missed(Miss),
    /// The query may have run.
    Unanswered(String),
}

/// These calls say which brokers there are, and on which nodes.
impl Office {
    /// Gives this node's number, which is 0 on a single node.
    pub(super) fn node(&self) -> NodeId {
        self.peering.as_ref().map(Peering::node).unwrap_or_default()
    }

    pub(super) fn nodes(&self) -> Vec<NodeId> {
        let of_cluster = |peering: &Peering| peering.roster().nodes.iter().map(|node| node.id).collect();
        self.peering.as_ref().map_or_else(|| vec![self.node()], of_cluster)
    }

    /// Gives a node's address. A single node has none.
    pub(super) fn name_of(&self, node: Option<NodeId>) -> Option<String> {
        Some(self.peering.as_ref()?.roster().node(node?)?.address.clone())
    }

    pub(super) fn homes_of(&self, node: NodeId) -> impl Iterator<Item = Target> + use<> {
        self.controls.shards().map(move |shard| Target::home(node, shard))
    }

    pub(super) fn homes(&self) -> Vec<Target> {
        self.nodes().into_iter().flat_map(|node| self.homes_of(node)).collect()
    }

    pub(super) async fn owners(&self) -> Result<Vec<Target>, Stopped> {
        self.look(|it| it.placement().shards().map(Target::owner).collect()).await
    }

    /// Gives the owners that there are now, for work of several steps that must fail if one of them is replaced.
    pub(super) async fn present_owners(&self) -> Result<Vec<Target>, ApiError> {
        let boots = self.on_all(&self.owners().await?, Boot {}).await?;
        Ok(boots.into_iter().map(|(at, boot)| Target { seat: Seat::SameOwner(boot), ..at }).collect())
    }

    /// Gives the target's node, unless this node has no channel to it.
    pub(super) async fn locate(&self, at: Target) -> Result<Option<NodeId>, Stopped> {
        if self.peering.is_none() || at.home_node() == Some(self.node()) {
            return Ok(Some(self.node()));
        }
        self.look(move |broker| {
            let cluster = broker.cluster.as_ref()?;
            let id = at.home_node().map_or(at.shard, |node| cluster.roster.home(node, at.shard));
            cluster.places.get(&id).copied()
        })
        .await
    }
}

/// These calls ask brokers, on this node or on another.
impl Office {
    /// Runs `task` on the target, which does nothing else meanwhile, if that is on this node.
    pub(super) async fn run_at<T: Send + 'static>(
        &self,
        at: Target,
        task: impl FnOnce(&mut Sessions) -> T + Send + 'static,
    ) -> Result<T, Miss> {
        let task = move |it: &mut Sessions| match at.seat {
            Seat::SameOwner(boot) if boot != it.broker.store().boot() => Err(Miss::Replaced),
            _ => Ok(task(it)),
        };
        match at.seat {
            Seat::Home(_) if self.controls.shards().all(|it| it != at.shard) => Err(Miss::NotHere),
            Seat::Home(_) => self.controls.run(at.shard, task).await?,
            Seat::Owner | Seat::SameOwner(_) => self.controls.run_on_owner(at.shard, task).await?,
        }
    }

    /// Asks one broker, and waits for a while if that is moving or being elected.
    pub(super) async fn query<Q: Query + Into<Call>>(&self, at: Target, query: Q) -> Result<Q::Answer, ApiError> {
        self.query_if_there(at, query).await?.ok_or_else(|| self.refusal(at, &Miss::NotHere.to_string()))
    }

    /// Gives `None` for a home whose node is down, and for an optional target that does not answer at the first attempt.
    pub(super) async fn query_if_there<Q: Query + Into<Call>>(
        &self,
        at: Target,
        query: Q,
    ) -> Result<Option<Q::Answer>, ApiError> {
        let Some(peering) = &self.peering else { return Ok(Some(query.answer(self, at).await.map_err(|_| Stopped)?)) };
        let deadline = self.deadline();
        loop {
            let outcome = match self.locate(at).await? {
                None if at.home_node().is_some() => return Ok(None),
                None => Err(Failure::Missed(Miss::NotHere)),
                Some(node) if node == self.node() => query.clone().answer(self, at).await.map_err(Failure::Missed),
                Some(node) => self.call(peering, node, at, query.clone()).await,
            };
            let (why, may_retry) = match outcome {
                Ok(answer) => return Ok(Some(answer)),
                Err(_) if at.is_optional => return Ok(None),
                Err(Failure::Missed(miss)) => (miss.to_string(), matches!(miss, Miss::NotHere)),
                Err(Failure::Unanswered(why)) if Q::IS_REPEATABLE => (why, true),
                Err(Failure::Unanswered(why)) => (format!("may or may not have done this, and {why}"), false),
            };
            if !may_retry || Instant::now() >= deadline {
                return Err(self.refusal(at, &why));
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn call<Q: Query + Into<Call>>(
        &self,
        peering: &Peering,
        node: NodeId,
        at: Target,
        query: Q,
    ) -> Result<Q::Answer, Failure> {
        // The channels notice a silent node sooner than a call does.
        let lost = async {
            sleep(self.cluster_timeout()).await;
            while self.locate(at).await.is_ok_and(|place| place == Some(node)) {
                sleep(RETRY_PAUSE).await;
            }
        };
        let unanswered = |why: &str| Failure::Unanswered(format!("is on a node that {why}"));
        let bytes = tokio::select! {
            biased;
            answer = peering.call(node, calls::encode(at, query.into())) => {
                // A problem's remedy is left out, since the refusal has its own.
                answer.map_err(|problem| unanswered(problem.to_string().split("; ").next().unwrap_or_default()))?
            }
            () = lost => return Err(unanswered("has fallen silent")),
        };
        let answer = from_bytes::<Result<Q::Answer, Miss>>(&bytes);
        answer.ok_or_else(|| unanswered("has sent an answer that cannot be read"))?.map_err(Failure::Missed)
    }

    pub(super) fn refusal(&self, at: Target, why: &str) -> ApiError {
        let who = match self.name_of(at.home_node()) {
            Some(node) => format!("shard {} of {node}", at.shard),
            None => format!("partition {}", at.shard),
        };
        unavailable(format_args!("{who} {why}; try again, and run `corecast cluster status` if that fails too"))
    }

    /// Asks all the targets at once, and returns the answers of those that are there, in the targets' order.
    pub(super) async fn on_all<Q: Query + Into<Call>>(
        &self,
        targets: &[Target],
        query: Q,
    ) -> Result<Vec<(Target, Q::Answer)>, ApiError> {
        let (mut asked, mut answers) = (Vec::new(), Vec::new());
        for &at in targets {
            asked.push(self.query_if_there(at, query.clone()));
        }
        for (&at, answer) in targets.iter().zip(join_all(asked).await) {
            answers.extend(answer?.map(|answer| (at, answer)));
        }
        Ok(answers)
    }

    /// Reads a list from each home in bounded parts, so that no shard is held up for long, and passes each row to
    /// `take`.
    pub(super) async fn scan<T, Q: Query<Answer = Part<T>> + Into<Call>>(
        &self,
        homes: &[Target],
        part_from: impl Fn(usize) -> Q,
        mut take: impl FnMut(Target, T),
    ) -> Result<(), ApiError> {
        for &home in homes {
            let mut next = Some(0);
            while let Some(from) = next {
                let Some(part) = self.query_if_there(home, part_from(from)).await? else { break };
                part.rows.into_iter().for_each(|row| take(home, row));
                next = part.next.filter(|&next| next > from);
            }
        }
        Ok(())
    }

    /// Returns once all that these [present owners](Self::present_owners) have removed would stay removed after a crash.
    pub(super) async fn commit(&self, owners: &[Target]) -> Result<(), ApiError> {
        for &owner in owners {
            let mut position = None;
            while let Err(known) = self.query(owner, Commit { position }).await? {
                position = known;
                sleep(DISK_PAUSE).await;
            }
        }
        Ok(())
    }
}

/// These calls give deadlines and the brokers' time.
impl Office {
    /// Gives the time until which a broker that is asked now is waited for.
    pub(super) fn deadline(&self) -> Instant {
        Instant::now() + PATIENCE * self.cluster_timeout()
    }

    pub(super) fn cluster_timeout(&self) -> Duration {
        self.settings.borrow().cluster_timeout
    }

    /// Returns the time on the shards' clock.
    pub(super) fn now(&self) -> Time {
        self.controls.now()
    }

    /// Converts a time on the shards' clock to milliseconds since 1970, by the system's clock as it is set now.
    pub(super) fn timestamp(&self, time: Time) -> u64 {
        self.controls.reading().wall_at(time).0
    }
}

pub fn seconds_since(then: Time, now: Time) -> f64 {
    now.0.saturating_sub(then.0) as f64 / 1000.0
}

/// Rounds a rate to a tenth, which is all the precision that its estimate has.
pub fn rounded(rate: f64) -> f64 {
    (rate * 10.0).round() / 10.0
}
