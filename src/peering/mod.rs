//! Finds and greets the other nodes of a cluster, on the control thread: to found or join the cluster, to learn and
//! change its roster, for the status, for calls, and to give each shard its links. What goes over the links is left to
//! `cluster`.

mod calls;
mod change;
mod connection;
pub mod founding;
mod greeting;
mod key;
mod links;
mod membership;
mod status;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use calls::Calls;
pub use calls::{BoxFuture, MAX_CALL_BYTES};
pub use change::{Change, ChangeError};
use connection::Connection;
use greeting::{Answer, Purpose};
pub use greeting::{Greeting, PROTOCOLS, Problem};
pub use key::{KeyError, Keys, new_key};
pub use status::{Role, Status};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use crate::catalog::{NodeId, Roster};
use crate::config::Config;
use crate::data_dir::cluster::{Charter, Holding, Standing};
use crate::shard::{Controls, StartError, Stopped, control_port};
use crate::time::Timestamp;

/// How long to wait before a node is dialed again.
pub const RETRY_AFTER: Duration = Duration::from_millis(100);

/// A clone refers to the same state.
#[derive(Clone)]
pub struct Peering(Arc<Shared>);

struct Shared {
    keys: Keys,
    timeout: Duration,
    /// The host that clients are told, if the config file names it, and the address that the nodes' port is bound to.
    advertise: Option<String>,
    bound: SocketAddr,
    state: Mutex<State>,
    /// It has the roster of this node's greeting, and an empty one until the node is in a cluster.
    rosters: watch::Sender<Arc<Roster>>,
    calls: Calls,
    /// The shards, once they run.
    controls: OnceLock<Controls>,
}

struct State {
    own: Greeting,
    /// What was last logged of each node, so that it is not logged again at every attempt.
    logged: BTreeMap<String, Vec<String>>,
    warned_at: Option<Instant>,
}

impl Peering {
    /// Opens the nodes' port, and answers there from now on. A node that holds a cluster has a `standing`.
    pub fn start(
        config: &Config,
        keys: &Keys,
        holding: Holding,
        standing: Option<Standing>,
    ) -> Result<Self, StartError> {
        let cluster = &config.cluster;
        let address = cluster.address.as_ref().expect("the node is in a cluster").to_string();
        let listen = cluster.listen.as_ref().map_or(address.clone(), ToString::to_string);
        let (listener, bound) = control_port::bind(&listen, "--cluster")?;
        let own = Greeting::new(address, cluster.sorted_peers(), holding, standing);
        let peering = Self(Arc::new(Shared {
            keys: keys.clone(),
            timeout: cluster.timeout,
            advertise: cluster.advertise.clone(),
            bound,
            rosters: watch::Sender::new(own.roster().cloned().unwrap_or_default()),
            state: Mutex::new(State { own, logged: BTreeMap::new(), warned_at: None }),
            calls: Calls::new(4 * cluster.timeout.max(Duration::from_secs(1))),
            controls: OnceLock::new(),
        }));
        peering.reload(config);
        tokio::spawn(peering.clone().listen(listener));
        Ok(peering)
    }

    pub fn reload(&self, config: &Config) {
        let policies = serde_json::to_vec(&config.policy).expect("policies are JSON");
        self.state().own.policies = xxhash_rust::xxh3::xxh3_64(&policies);
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn greeting(&self) -> Greeting {
        Greeting { wall: Timestamp::now().millis(), ..self.state().own.clone() }
    }

    /// Gives this node's greeting, with what its shards say of themselves.
    pub async fn report(&self) -> Result<Greeting, Stopped> {
        let controls = self.0.controls.get().ok_or(Stopped)?;
        Ok(Greeting { groups: controls.report_groups().await?, is_serving: controls.is_serving(), ..self.greeting() })
    }

    /// Tells the others from now on that this node has founded or joined a cluster.
    pub fn enter(&self, charter: Charter, standing: Standing) {
        self.0.rosters.send_replace(standing.roster.clone());
        let own = &mut self.state().own;
        (own.holding, own.standing) = (Holding::Cluster(charter), Some(standing));
    }

    /// Gives this node's number. It may be asked for only once the node is in a cluster.
    pub fn node(&self) -> NodeId {
        self.state().own.standing.as_ref().expect("the node is in a cluster").node
    }

    /// Gives the latest roster that this node knows.
    pub fn roster(&self) -> Arc<Roster> {
        self.0.rosters.borrow().clone()
    }

    pub fn rosters(&self) -> watch::Receiver<Arc<Roster>> {
        self.0.rosters.subscribe()
    }

    /// Adopts a committed roster of this node's cluster, if it is later than the one that is known.
    fn learn(&self, roster: &Arc<Roster>) {
        match &mut self.state().own.standing {
            Some(known) if known.roster.version < roster.version => known.roster = roster.clone(),
            _ => return,
        }
        self.0.controls.get().iter().for_each(|controls| controls.set_roster(roster.clone()));
        self.0.calls.keep_only(|address| roster.find(address).is_some());
        self.0.rosters.send_replace(roster.clone());
    }

    /// Checks the greeting of the node that should be at `address`, and learns its roster.
    fn accept(&self, other: &Greeting, address: &str) -> Result<(), Problem> {
        self.state().own.check(other, address)?;
        other.roster().into_iter().for_each(|roster| self.learn(roster));
        Ok(())
    }

    /// Has a node's handler answer a request, which may be this node's own. After an error it may or may not have run.
    pub async fn call(&self, node: NodeId, request: Vec<u8>) -> Result<Vec<u8>, Problem> {
        if node == self.node() {
            return self.0.calls.call_self(request).await;
        }
        let address = self.roster().node(node).ok_or(Problem::Gone)?.address.clone();
        let dial = async {
            let (connection, other) = self.greet(&address, Some(Purpose::Calls)).await?;
            other.purpose.map(|_| connection).ok_or(Problem::NotReady)
        };
        self.0.calls.call(&address, request, dial).await
    }

    /// Sets what answers the calls to this node. Until then they are refused.
    pub fn answer_calls(&self, handler: impl Fn(Vec<u8>) -> BoxFuture<'static, Vec<u8>> + Send + Sync + 'static) {
        self.0.calls.set_handler(Box::new(handler));
    }

    /// How long one node waits for another's greeting.
    fn patience(&self) -> Duration {
        2 * self.0.timeout.max(Duration::from_secs(1))
    }

    /// Asks all these nodes at once, but for this one.
    async fn ask_others(&self, addresses: impl IntoIterator<Item = String>, purpose: Option<Purpose>) -> Vec<Answer> {
        let (own, mut answers) = (self.greeting().address, Vec::new());
        let ask = |address: String| {
            let (peering, to) = (self.clone(), address.clone());
            (address, tokio::spawn(async move { peering.greet(&to, purpose).await.map(|(_, greeting)| greeting) }))
        };
        let tasks = Vec::from_iter(addresses.into_iter().filter(|it| *it != own).map(ask));
        for (address, task) in tasks {
            answers.push((address, task.await.unwrap_or_else(|error| Err(Problem::Silent(error.to_string())))));
        }
        answers
    }

    async fn greet(&self, address: &str, purpose: Option<Purpose>) -> Result<(Connection, Greeting), Problem> {
        let exchange = async {
            let mut connection = Connection::dial(address, &self.0.keys, self.0.timeout).await?;
            connection.send(&Greeting { purpose, ..self.greeting() }).await?;
            let other = connection.receive().await?;
            self.accept(&other, address).map(|()| (connection, other))
        };
        timeout(self.patience(), exchange).await.unwrap_or_else(|_| Err(Problem::too_slow()))
    }
}
