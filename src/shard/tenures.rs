//! Tells the control thread whether a cluster's node serves, and gives it the calls that only a cluster has.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use super::controls::{Controls, Stopped};
use super::links::NewLink;
use crate::catalog::CONTROLLER;
use crate::cluster::{GroupReport, LEASE};
use crate::placement::ShardId;

#[derive(Clone)]
pub struct Tenures(watch::Sender<State>);

struct State {
    /// The tenure in which each shard serves.
    shards: Vec<Option<u64>>,
    /// The one in which clients get in, and the time by which any other node's lease has run out.
    open: Option<(u64, Instant)>,
}

impl State {
    fn common(&self) -> Option<u64> {
        self.shards[0].filter(|&term| self.shards.iter().all(|&it| it == Some(term)))
    }
}

impl Tenures {
    pub(super) fn new(shards: usize) -> Self {
        Self(watch::Sender::new(State { shards: vec![None; shards], open: None }))
    }

    pub(super) fn set(&self, shard: ShardId, term: Option<u64>) {
        self.0.send_modify(|state| (state.shards[shard.index()], state.open) = (term, None));
    }

    async fn wait_for<T>(&self, find: impl Fn(&State) -> Option<T>) -> T {
        let mut changes = self.0.subscribe();
        let state = changes.wait_for(|state| find(state).is_some()).await.expect("the sender is here");
        find(&state).expect("it was found")
    }
}

impl Controls {
    fn tenures(&self) -> &Tenures {
        self.tenures.as_ref().expect("the node is in a cluster")
    }

    /// Waits until every shard serves in a tenure later than `last`, and gives its term.
    pub async fn next_tenure(&self, last: u64) -> Result<u64, Stopped> {
        let term = self.tenures().wait_for(|state| state.common().filter(|&term| term > last)).await;
        self.set_clock(self.run(CONTROLLER, |it| it.clock()).await?);
        Ok(term)
    }

    /// Runs `work`, unless the tenure ends first.
    pub async fn during<T>(&self, term: u64, work: impl Future<Output = T>) -> Result<T, Stopped> {
        let tenures = self.tenures();
        tokio::select! {
            () = tenures.wait_for(|state| (state.common() != Some(term)).then_some(())) => Err(Stopped),
            // A result from a shard that has stopped serving meanwhile may be that of its empty broker.
            result = work => Some(result).filter(|_| tenures.0.borrow().common() == Some(term)).ok_or(Stopped),
        }
    }

    /// Lets clients in. `timeout` is the cluster's.
    pub async fn open_tenure(&self, term: u64, timeout: Duration) -> Result<(), Stopped> {
        // The founder's first term is 2, and nobody can have served before that.
        let leases_end = Instant::now() + if term > 2 { LEASE * timeout } else { Duration::ZERO };
        self.tenures()
            .0
            .send_modify(|state| state.open = state.common().filter(|&it| it == term).map(|_| (term, leases_end)));
        for opened in Vec::from_iter(self.shards().map(|shard| self.enter(shard, move |it| it.open_tenure(term)))) {
            opened.await?;
        }
        Ok(())
    }

    /// Runs `work` if this node serves clients, and for as long as it does. A node that is in no cluster always does.
    pub async fn while_serving<T>(&self, work: impl Future<Output = T>) -> Result<T, Stopped> {
        let Some(tenures) = &self.tenures else { return Ok(work.await) };
        let (term, _) = tenures.0.borrow().open.ok_or(Stopped)?;
        self.during(term, work).await
    }

    /// Waits until no node that has served before this one can still be serving.
    pub async fn outlast_last_lease(&self) {
        if let Some((_, leases_end)) = self.tenures.as_ref().and_then(|tenures| tenures.0.borrow().open) {
            tokio::time::sleep_until(leases_end).await;
        }
    }

    pub fn adopt_link(&self, shard: ShardId, link: NewLink) {
        self.send(shard, |it| it.adopt_link(link));
    }

    /// Gives what each shard says of its group.
    pub async fn report_groups(&self) -> Result<Vec<GroupReport>, Stopped> {
        let mut reports = Vec::new();
        for report in Vec::from_iter(self.shards().map(|shard| self.enter(shard, |it| it.report_group()))) {
            reports.extend(report.await?);
        }
        Ok(reports)
    }
}
