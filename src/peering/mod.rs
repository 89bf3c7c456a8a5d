//! Finds and greets the other nodes of a cluster, on the control thread: for the founding, for the status, and to give
//! each shard its links. What goes over the links is left to `cluster`.

mod calls;
mod connection;
pub mod founding;
mod greeting;
mod key;
mod status;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use calls::Calls;
pub use calls::{BoxFuture, MAX_CALL_BYTES};
use connection::Connection;
use founding::Step;
pub use greeting::{Greeting, Problem};
use greeting::{PROTOCOL, Purpose};
pub use key::{KeyError, Keys, new_key};
pub use status::{Role, Status};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use crate::catalog::{NodeId, Roster, RosterNode};
use crate::cluster::frame::LinkKind;
use crate::config::Config;
use crate::data_dir::cluster::Holding;
use crate::placement::ShardId;
use crate::shard::control_port::{self, oldest_of_busiest};
use crate::shard::{Controls, StartError, Stopped};
use crate::time::Timestamp;

/// How long to wait before a node is dialed again.
pub const RETRY_AFTER: Duration = Duration::from_millis(100);
/// A new connection beyond this many that have not greeted yet pushes out one of those.
const MAX_UNGREETED: usize = 32;
/// Anyone can connect, so connections that are refused are logged no more often than this.
const WARN_EVERY: Duration = Duration::from_secs(60);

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
    /// Opens the nodes' port, and answers there from now on.
    pub fn start(config: &Config, keys: &Keys, holding: Holding) -> Result<Self, StartError> {
        let cluster = &config.cluster;
        let address = cluster.address.as_ref().expect("the node is in a cluster").to_string();
        let listen = cluster.listen.as_ref().map_or(address.clone(), ToString::to_string);
        let (listener, bound) = control_port::bind(&listen, "--cluster")?;
        let (release, (urls, wall, policies, purpose, groups)) = (env!("CARGO_PKG_VERSION").into(), Default::default());
        let own = Greeting {
            protocol: PROTOCOL,
            release,
            address,
            peers: cluster.sorted_peers(),
            holding,
            urls,
            wall,
            policies,
            purpose,
            groups,
        };
        let (state, controls) = (Mutex::new(State { own, logged: BTreeMap::new(), warned_at: None }), OnceLock::new());
        let (keys, timeout, advertise) = (keys.clone(), cluster.timeout, cluster.advertise.clone());
        let calls = Calls::new(4 * timeout.max(Duration::from_secs(1)));
        let peering = Self(Arc::new(Shared { keys, timeout, advertise, bound, state, calls, controls }));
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

    pub fn set_holding(&self, holding: Holding) {
        self.state().own.holding = holding;
    }

    /// Gives this node's number. It may be asked for only once the node is in a cluster.
    pub fn node(&self) -> NodeId {
        let own = self.greeting();
        NodeId(own.peers.iter().position(|it| *it == own.address).expect("the peers have this node") as u8)
    }

    /// Gives the latest roster that this node knows.
    pub fn roster(&self) -> Arc<Roster> {
        let node = |(address, id)| RosterNode { id: NodeId(id), address, is_leaving: false };
        Arc::new(Roster { nodes: self.greeting().peers.into_iter().zip(0..).map(node).collect(), ..Roster::default() })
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

    /// Asks every other node at once. It gives each one's address with its answer.
    async fn ask_others(&self, purpose: Option<Purpose>) -> Vec<(String, Result<Greeting, Problem>)> {
        let (own, mut answers) = (self.greeting(), Vec::new());
        let ask = |address: &String| {
            let (peering, to) = (self.clone(), address.clone());
            (
                address.clone(),
                tokio::spawn(async move { peering.greet(&to, purpose).await.map(|(_, greeting)| greeting) }),
            )
        };
        for (address, task) in Vec::from_iter(own.peers.iter().filter(|it| **it != own.address).map(ask)) {
            answers.push((address, task.await.unwrap_or_else(|error| Err(Problem::Silent(error.to_string())))));
        }
        answers
    }

    /// Asks the others what they hold, and says what this node, which is in no cluster, is to do.
    pub async fn next_step(&self) -> Step {
        founding::decide(&self.greeting(), &self.ask_others(None).await)
    }

    /// Asks every node how it is doing.
    pub async fn status(&self, controls: &Controls) -> Result<Status, Stopped> {
        let mut answers = self.ask_others(Some(Purpose::Report)).await;
        let own = Greeting { groups: controls.report_groups().await?, ..self.greeting() };
        answers.push((own.address.clone(), Ok(own.clone())));
        answers.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(status::merge(&own, &answers))
    }

    async fn greet(&self, address: &str, purpose: Option<Purpose>) -> Result<(Connection, Greeting), Problem> {
        let own = Greeting { purpose, ..self.greeting() };
        let exchange = async {
            let mut connection = Connection::dial(address, &self.0.keys, self.0.timeout).await?;
            connection.send(&own).await?;
            let other = connection.receive().await?;
            own.check(&other, address).map(|()| (connection, other))
        };
        timeout(self.patience(), exchange).await.unwrap_or_else(|_| Err(Problem::too_slow()))
    }

    /// Logs what has changed about a node since that was last done.
    fn note(&self, address: &str, outcome: Result<&Greeting, &Problem>) {
        let news = match outcome {
            Ok(other) => self.greeting().differences(other).into_iter().map(String::from).collect(),
            Err(Problem::Silent(_)) => vec!["does not answer; start it, or check its address and the network".into()],
            Err(problem) => vec![problem.to_string()],
        };
        let known = self.state().logged.insert(address.into(), news.clone());
        if known.as_ref() != Some(&news) {
            news.iter().for_each(|text| warn!("the node {address} {text}"));
            news.is_empty().then(|| info!("the node {address} is linked"));
        }
    }

    /// Gives the running shards their links from now on. `listeners` has the scheme and the address of each port for clients.
    pub fn link(&self, controls: Controls, listeners: &[(&str, SocketAddr)]) {
        let own = self.greeting();
        let urls = listeners
            .iter()
            .filter_map(|&(scheme, at)| Some(format!("{scheme}://{}", self.advertised(&own.address, at)?)));
        self.state().own.urls = urls.collect();
        let place = own.peers.iter().position(|it| *it == own.address).expect("the peers have this node");
        set_urls(&controls, place, self.greeting().urls);
        _ = self.0.controls.set(controls.clone());
        // Of any two nodes, the one with the lower address dials.
        for (place, address) in own.peers.into_iter().enumerate().skip(place + 1) {
            tokio::spawn(self.clone().keep_linked(controls.clone(), NodeId(place as u8), address));
        }
    }

    /// Gives the `host:port` at which other machines' clients reach a listener, if they can.
    fn advertised(&self, own: &str, listener: SocketAddr) -> Option<String> {
        let (ip, bound) = (listener.ip(), self.0.bound.ip());
        let host = match &self.0.advertise {
            _ if ip.is_loopback() && !bound.is_loopback() => return None,
            Some(host) if host.eq_ignore_ascii_case("off") => return None,
            Some(host) => host,
            None if ip.is_unspecified() || ip == bound => own.rsplit_once(':')?.0,
            None => return Some(listener.to_string()),
        };
        Some(format!("{host}:{}", listener.port()))
    }

    async fn keep_linked(self, controls: Controls, node: NodeId, address: String) {
        let all =
            controls.shards().flat_map(|shard| LinkKind::ALL.map(|kind| (shard, kind, None::<oneshot::Receiver<()>>)));
        let mut links = Vec::from_iter(all);
        loop {
            for (shard, kind, alive) in &mut links {
                if alive.as_mut().is_some_and(|it| it.try_recv() == Err(oneshot::error::TryRecvError::Empty)) {
                    continue;
                }
                let purpose = Some(Purpose::Link(shard.0, *kind));
                let outcome = self.greet(&address, purpose).await;
                // A node that is still starting answers, and takes no link yet.
                let Some(outcome) = outcome.map(|it| (it.1.purpose == purpose).then_some(it)).transpose() else {
                    break;
                };
                self.note(&address, outcome.as_ref().map(|(_, other)| other));
                let (Ok((connection, other)), (sender, receiver)) = (outcome, oneshot::channel()) else { break };
                *alive = Some(receiver);
                adopt(&controls, connection, (node, other), (*shard, *kind), Some(sender));
            }
            sleep(RETRY_AFTER).await;
        }
    }

    async fn listen(self, listener: TcpListener) {
        let mut greeting = Vec::<(IpAddr, JoinHandle<()>)>::new();
        loop {
            let Ok((stream, from)) = listener.accept().await else {
                sleep(RETRY_AFTER).await;
                continue;
            };
            greeting.retain(|(_, task)| !task.is_finished());
            if greeting.len() >= MAX_UNGREETED {
                // The host with the most connections loses its oldest, so a stranger's cannot push out a node's.
                greeting.remove(oldest_of_busiest(greeting.iter().map(|(source, _)| *source))).1.abort();
            }
            let peering = self.clone();
            let task = tokio::spawn(async move {
                if let Ok(Err(problem)) = timeout(peering.patience(), peering.answer(stream)).await {
                    peering.warn_of_refusal(from, &problem);
                }
            });
            greeting.push((from.ip(), task));
        }
    }

    async fn answer(&self, stream: TcpStream) -> Result<(), Problem> {
        let mut connection = Connection::accept(stream, &self.0.keys, self.0.timeout).await?;
        let (received, mut own, controls) = (connection.receive().await, self.greeting(), self.0.controls.get());
        let checked = received.and_then(|other| {
            let place = own.peers.iter().position(|it| *it == other.address);
            own.check(&other, place.map_or("", |place| &own.peers[place]))
                .map(|()| (NodeId(place.unwrap_or(0) as u8), other))
        });
        let mut permit = None;
        if let (Ok((_, other)), Some(controls)) = (&checked, controls) {
            match other.purpose {
                Some(Purpose::Calls) if other.holding == own.holding => {
                    permit = self.0.calls.admit();
                    own.purpose = permit.as_ref().and(other.purpose);
                }
                Some(Purpose::Report) => own.groups = controls.report_groups().await.unwrap_or_default(),
                Some(Purpose::Link(shard, _))
                    if other.holding == own.holding && controls.shards().any(|it| it.0 == shard) =>
                {
                    own.purpose = other.purpose;
                }
                _ => {}
            }
        }
        // A node that is refused gets a greeting too, so that it can tell its own operator why.
        connection.send(&own).await?;
        if permit.is_some() {
            let peering = self.clone();
            tokio::spawn(async move { (peering.0.calls.answer(connection.stream()).await, drop(permit)) });
            return Ok(());
        }
        if let ((node, other), Some(Purpose::Link(shard, kind)), Some(controls)) = (checked?, own.purpose, controls) {
            self.note(&other.address, Ok(&other));
            adopt(controls, connection, (node, other), (ShardId(shard), kind), None);
        }
        Ok(())
    }

    fn warn_of_refusal(&self, from: SocketAddr, problem: &Problem) {
        let mut state = self.state();
        if !matches!(problem, Problem::Silent(_)) && state.warned_at.is_none_or(|at| at.elapsed() >= WARN_EVERY) {
            state.warned_at = Some(Instant::now());
            warn!("the node at {} is refused, since it {problem}", from.ip());
        }
    }
}

fn adopt(
    controls: &Controls,
    connection: Connection,
    (node, other): (NodeId, Greeting),
    (shard, kind): (ShardId, LinkKind),
    alive: Option<oneshot::Sender<()>>,
) {
    if (shard.0, kind) == (0, LinkKind::Control) {
        set_urls(controls, node.index(), other.urls);
    }
    // A socket that has broken already is dropped, and the dialer makes another.
    connection.into_link(node, kind, alive).into_iter().for_each(|link| controls.adopt_link(shard, link));
}

/// Tells every shard where clients reach a node.
fn set_urls(controls: &Controls, node: usize, urls: Vec<String>) {
    for shard in controls.shards() {
        let urls = urls.clone();
        drop(controls.run(shard, move |it| {
            it.broker.cluster.iter_mut().for_each(|view| view.nodes[node].urls.clone_from(&urls))
        }));
    }
}
