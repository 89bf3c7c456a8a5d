//! Tells the control thread whether a cluster's node serves, and gives it the calls that only a cluster has.
//!
//! A *tenure* is a time in which every shard of the node has a lease.

use std::sync::Arc;

use tokio::sync::watch;

use super::controls::{Controls, Stopped};
use super::links::NewLink;
use crate::catalog::{NodeId, Roster};
use crate::cluster::GroupReport;
use crate::placement::ShardId;
use crate::session::Io;

#[derive(Clone)]
pub struct Tenures {
    state: watch::Sender<State>,
    roster: watch::Sender<Arc<Roster>>,
}

struct State {
    is_leased: Vec<bool>,
    /// It grows whenever a shard loses its lease.
    number: u64,
    /// Whether clients have been let in during this tenure.
    is_open: bool,
}

impl State {
    fn current(&self) -> Option<u64> {
        self.is_leased.iter().all(|&it| it).then_some(self.number)
    }
}

impl Tenures {
    pub(super) fn new(roster: Arc<Roster>) -> Self {
        let state = watch::Sender::new(State { is_leased: vec![false; roster.shards], number: 1, is_open: false });
        Self { state, roster: watch::Sender::new(roster) }
    }

    pub(super) fn set(&self, shard: ShardId, is_leased: bool, roster: &Arc<Roster>) {
        self.state.send_modify(|state| {
            if std::mem::replace(&mut state.is_leased[shard.index()], is_leased) && !is_leased {
                (state.number, state.is_open) = (state.number + 1, false);
            }
        });
        self.roster
            .send_if_modified(|known| (roster.version > known.version).then(|| *known = roster.clone()).is_some());
    }

    async fn wait_for<T>(&self, find: impl Fn(&State) -> Option<T>) -> T {
        let mut changes = self.state.subscribe();
        let state = changes.wait_for(|state| find(state).is_some()).await.expect("the sender is here");
        find(&state).expect("it was found")
    }
}

impl Controls {
    fn tenures(&self) -> &Tenures {
        self.tenures.as_ref().expect("the node is in a cluster")
    }

    /// Waits for a tenure later than `last`, and gives its number.
    pub async fn next_tenure(&self, last: u64) -> Result<u64, Stopped> {
        let number = self.tenures().wait_for(|state| state.current().filter(|&number| number > last)).await;
        self.set_clock(self.run(ShardId(0), |it| it.clock()).await?);
        Ok(number)
    }

    /// Runs `work`, unless the tenure ends first.
    pub async fn during<T>(&self, number: u64, work: impl Future<Output = T>) -> Result<T, Stopped> {
        tokio::select! {
            () = self.tenures().wait_for(|state| (state.current() != Some(number)).then_some(())) => Err(Stopped),
            result = work => Ok(result),
        }
    }

    /// Has every shard let clients in, and fails if the tenure with this number has ended meanwhile.
    pub async fn open_tenure(&self, number: u64) -> Result<(), Stopped> {
        for opened in Vec::from_iter(self.shards().map(|shard| self.enter(shard, |it| it.let_clients_in()))) {
            opened.await?;
        }
        self.tenures().state.send_modify(|state| state.is_open = state.current() == Some(number));
        self.is_serving().then_some(()).ok_or(Stopped)
    }

    /// Whether clients get in. On a node that is in no cluster they always do.
    pub fn is_serving(&self) -> bool {
        self.tenures.as_ref().is_none_or(|tenures| tenures.state.borrow().is_open)
    }

    /// Runs `work` if this node serves clients, and for as long as it does.
    pub async fn while_serving<T>(&self, work: impl Future<Output = T>) -> Result<T, Stopped> {
        let Some(tenures) = &self.tenures else { return Ok(work.await) };
        let number = Some(tenures.state.borrow()).filter(|state| state.is_open).ok_or(Stopped)?.number;
        self.during(number, work).await
    }

    /// Gives the latest roster that the shards know, now and whenever it changes.
    pub fn rosters(&self) -> watch::Receiver<Arc<Roster>> {
        self.tenures().roster.subscribe()
    }

    /// Gives the shards a roster that has been committed. They keep theirs if that is later.
    pub fn set_roster(&self, roster: Arc<Roster>) {
        for (shard, roster) in self.shards().zip(std::iter::repeat(roster)) {
            self.send(shard, move |it| it.set_roster(&roster));
        }
    }

    /// Tells every shard where clients reach a node.
    pub fn set_urls(&self, node: NodeId, urls: Vec<String>) {
        for (shard, urls) in self.shards().zip(std::iter::repeat(urls)) {
            self.send(shard, move |it| {
                it.sessions().broker.cluster.iter_mut().for_each(|view| view.set_urls(node, urls.clone()))
            });
        }
    }

    pub fn adopt_link(&self, shard: ShardId, link: NewLink) {
        self.send(shard, |it| it.adopt_link(link));
    }

    /// Gives what this node says of each partition's group, in their order.
    pub async fn report_groups(&self) -> Result<Vec<GroupReport>, Stopped> {
        let mut reports = Vec::new();
        for some in Vec::from_iter(self.shards().map(|shard| self.enter(shard, |it| it.report_groups()))) {
            reports.extend(some.await?);
        }
        reports.sort_by_key(|&(group, _)| group);
        Ok(reports.into_iter().map(|(_, report)| report).collect())
    }
}
