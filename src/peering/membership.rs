//! Gets a node into the roster, keeps its knowledge of the roster current, and commits changes to it. What a new node
//! is to do is left to `founding`, and whether an operator's change may be made to `change`.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tracing::info;

use super::Peering;
use super::change::{Change, ChangeError};
use super::founding::{self, Step};
use super::greeting::{Problem, Purpose};
use super::status::{self, Status};
use crate::catalog::{Reply, Request, Roster};
use crate::shard::{Controls, Stopped};

/// How long a commit is waited for. The commands wait longer than this for their answers.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(20);

impl Peering {
    /// Asks the peers what they hold, and says what this node, which is in no cluster, is to do.
    pub async fn next_step(&self, copies: Option<usize>) -> Step {
        let own = self.greeting();
        founding::decide(&own, &self.ask_others(own.peers.clone(), None).await, copies)
    }

    /// Asks one member after another to add this node to the roster, or says why none has.
    pub async fn apply(&self, members: &[String]) -> Result<(), String> {
        let mut reasons = Vec::new();
        for member in members {
            let why = match self.greet(member, Some(Purpose::Join)).await {
                Ok((_, answer)) if answer.purpose.is_some() => return Ok(()),
                Ok((_, answer)) => answer.refusal.unwrap_or_default(),
                Err(problem) => problem.to_string(),
            };
            reasons.push(format!("{member} {why}"));
        }
        Err(reasons.join(". "))
    }

    /// Adds a node that has applied to the roster, unless it is there already.
    pub(super) async fn admit(&self, address: &str) -> Result<(), String> {
        let refuse = |error: ChangeError| format!("cannot add this node, since {error}");
        self.serving().map_err(refuse)?;
        // A node that the others cannot reach would be given copies that it never gets.
        let reached = timeout(self.patience() / 2, self.greet(address, None)).await;
        if let Err(problem) = reached.unwrap_or_else(|_| Err(Problem::too_slow())) {
            return Err(format!("finds that {address} {problem}"));
        }
        loop {
            let roster = self.roster();
            if roster.find(address).is_some() {
                return Ok(());
            }
            let next = roster.with_node(address).map_err(|error| refuse(error.into()))?;
            if self.commit(next).await.map_err(refuse)? {
                info!("added the node {address} to the cluster");
            }
        }
    }

    /// Takes the next step of an operator's change, if one is due. It gives the status that this was decided on, and
    /// what has been done.
    pub async fn change(&self, change: &Change) -> Result<(Status, Option<String>), ChangeError> {
        self.serving()?;
        loop {
            let (roster, status) = self.survey().await.map_err(|Stopped| ChangeError::Unavailable)?;
            let Some((next, action)) = change.plan(&roster, &status)? else { return Ok((status, None)) };
            if self.commit(next).await? {
                return Ok((status, Some(action)));
            }
        }
    }

    fn serving(&self) -> Result<&Controls, ChangeError> {
        self.0.controls.get().filter(|controls| controls.is_serving()).ok_or(ChangeError::Unavailable)
    }

    /// Says whether `next` is committed. If it is not, another one is, and is known by now.
    async fn commit(&self, next: Roster) -> Result<bool, ChangeError> {
        let (controls, next, mut rosters) = (self.serving()?, Arc::new(next), self.rosters());
        let ask = async {
            let (patience, error) = match controls.ask(Request::SetRoster(next.clone())).await {
                Ok(Ok(Reply::Done)) => return Ok(true),
                Ok(Err(error)) => (self.patience(), ChangeError::Catalog(error)),
                Ok(Ok(_)) | Err(Stopped) => (COMMIT_TIMEOUT, ChangeError::Unavailable),
            };
            // The next roster tells the outcome if the answer was lost, as it may be for a node that removes itself.
            sleep(patience).await;
            Err(error)
        };
        let hear = async { rosters.wait_for(|it| it.version >= next.version).await.is_ok_and(|it| *it == next) };
        let outcome = tokio::select! {
            biased;
            outcome = ask => outcome,
            is_committed = hear => Ok(is_committed),
            () = sleep(COMMIT_TIMEOUT) => Err(ChangeError::Unavailable),
        };
        if matches!(outcome, Ok(true)) {
            self.learn(&next);
        }
        outcome
    }

    /// Asks every node how it is doing.
    pub async fn status(&self) -> Result<Status, Stopped> {
        Ok(self.survey().await?.1)
    }

    /// Gives the status with the roster that it goes by, which is the latest that any node that answers knows.
    async fn survey(&self) -> Result<(Arc<Roster>, Status), Stopped> {
        loop {
            let roster = self.roster();
            let addresses = Vec::from_iter(roster.nodes.iter().map(|it| it.address.clone()));
            let mut answers = self.ask_others(addresses, Some(Purpose::Report)).await;
            let own = self.report().await?;
            if self.roster().version == roster.version {
                answers.push((own.address.clone(), Ok(own.clone())));
                let status = status::merge(&roster, &own, &answers);
                return Ok((roster, status));
            }
        }
    }

    /// Learns each roster that the shards get from the catalog.
    pub(super) async fn follow_shards(self, controls: Controls) {
        let mut rosters = controls.rosters();
        loop {
            let roster = rosters.borrow_and_update().clone();
            self.learn(&roster);
            if rosters.changed().await.is_err() {
                return;
            }
        }
    }

    /// Asks around for a later roster while this node does not serve. It may have been removed, so that nobody dials it,
    /// or the nodes that it knows may have been replaced by those in its `--peers`.
    pub(super) async fn seek_roster(self, controls: Controls) {
        loop {
            if !controls.is_serving() {
                let mut addresses = BTreeSet::from_iter(self.greeting().peers);
                addresses.extend(self.roster().nodes.iter().map(|it| it.address.clone()));
                self.ask_others(addresses, None).await;
            }
            sleep(self.patience() / 2).await;
        }
    }
}
