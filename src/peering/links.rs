//! Answers on the nodes' port, and keeps every shard linked to each other node of the roster.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use super::connection::Connection;
use super::greeting::{Greeting, Problem, Purpose};
use super::{Peering, RETRY_AFTER};
use crate::catalog::NodeId;
use crate::cluster::frame::LinkKind;
use crate::placement::ShardId;
use crate::shard::Controls;
use crate::shard::control_port::oldest_of_busiest;

/// A new connection beyond this many that have not greeted yet pushes out one of those.
const MAX_UNGREETED: usize = 32;
/// Anyone can connect, so connections that are refused are logged no more often than this.
const WARN_EVERY: Duration = Duration::from_secs(60);

impl Peering {
    /// Gives the running shards their links and rosters from now on. `listeners` has the scheme and the address of each
    /// port for clients.
    pub fn link(&self, controls: Controls, listeners: &[(&str, SocketAddr)]) {
        let own = self.greeting().address;
        let urls =
            listeners.iter().filter_map(|&(scheme, at)| Some(format!("{scheme}://{}", self.advertised(&own, at)?)));
        self.state().own.urls = urls.collect();
        controls.set_roster(self.roster());
        controls.set_urls(self.node(), self.greeting().urls);
        _ = self.0.controls.set(controls.clone());
        tokio::spawn(self.clone().follow_shards(controls.clone()));
        tokio::spawn(self.clone().seek_roster(controls.clone()));
        tokio::spawn(self.clone().dial_roster(controls));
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

    /// Keeps one task for each node that this one dials. Of any two nodes, the one with the lower number does.
    async fn dial_roster(self, controls: Controls) {
        let (own, mut rosters) = (self.node(), self.rosters());
        let mut dialers = BTreeMap::<(NodeId, String), JoinHandle<()>>::new();
        loop {
            let roster = rosters.borrow_and_update().clone();
            dialers.extract_if(.., |(node, address), _| !roster.has(*node, address)).for_each(|(_, task)| task.abort());
            self.state().logged.retain(|address, _| roster.find(address).is_some());
            for node in roster.nodes.iter().filter(|node| node.id > own) {
                let dial = || tokio::spawn(self.clone().keep_linked(controls.clone(), node.address.clone()));
                dialers.entry((node.id, node.address.clone())).or_insert_with(dial);
            }
            rosters.changed().await.expect("the sender is here");
        }
    }

    async fn keep_linked(self, controls: Controls, address: String) {
        let all =
            controls.shards().flat_map(|shard| LinkKind::ALL.map(|kind| (shard, kind, None::<oneshot::Receiver<()>>)));
        let mut links = Vec::from_iter(all);
        loop {
            for (shard, kind, alive) in &mut links {
                if alive.as_mut().is_some_and(|it| it.try_recv() == Err(oneshot::error::TryRecvError::Empty)) {
                    continue;
                }
                let purpose = Some(Purpose::Link(shard.0, *kind));
                let (connection, other) = match self.greet(&address, purpose).await {
                    Ok(greeted) => greeted,
                    Err(problem) => {
                        self.note(&address, Err(&problem));
                        break;
                    }
                };
                // A node that is still starting answers, and takes no link yet.
                let Some(node) = self.greeting().fellow(&other).filter(|_| other.purpose == purpose) else { break };
                let (sender, receiver) = oneshot::channel();
                *alive = Some(receiver);
                self.adopt(&controls, connection, (node, other), (*shard, *kind), Some(sender));
            }
            sleep(RETRY_AFTER).await;
        }
    }

    fn adopt(
        &self,
        controls: &Controls,
        connection: Connection,
        (node, other): (NodeId, Greeting),
        (shard, kind): (ShardId, LinkKind),
        alive: Option<oneshot::Sender<()>>,
    ) {
        self.note(&other.address, Ok(&other));
        if (shard.0, kind) == (0, LinkKind::Control) {
            controls.set_urls(node, other.urls);
        }
        // A socket that has broken already is dropped, and the dialer makes another.
        connection.into_link(node, kind, alive).into_iter().for_each(|link| controls.adopt_link(shard, link));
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

    pub(super) async fn listen(self, listener: TcpListener) {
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
        let received = connection.receive().await;
        let other = match received.and_then(|other| self.accept(&other, &other.address).map(|()| other)) {
            Ok(other) => other,
            // A node that is refused gets a greeting too, so that it can tell its own operator why.
            Err(problem) => return connection.send(&self.greeting()).await.map_err(Problem::from).and(Err(problem)),
        };
        let granted = Greeting { purpose: other.purpose, ..self.greeting() };
        let own = match (other.purpose, granted.fellow(&other).zip(self.0.controls.get())) {
            (Some(Purpose::Link(shard, kind)), Some((node, controls))) if controls.shards().any(|it| it.0 == shard) => {
                connection.send(&granted).await?;
                self.adopt(controls, connection, (node, other), (ShardId(shard), kind), None);
                return Ok(());
            }
            (Some(Purpose::Calls), Some(_)) => match self.0.calls.admit() {
                Some(permit) => {
                    connection.send(&granted).await?;
                    let peering = self.clone();
                    tokio::spawn(async move { (peering.0.calls.answer(connection.stream()).await, drop(permit)) });
                    return Ok(());
                }
                None => self.greeting(),
            },
            (Some(Purpose::Report), _) => self.report().await.unwrap_or_else(|_| self.greeting()),
            (Some(Purpose::Join), _) => match self.admit(&other.address).await {
                Ok(()) => Greeting { purpose: other.purpose, ..self.greeting() },
                Err(why) => Greeting { refusal: Some(why), ..self.greeting() },
            },
            _ => self.greeting(),
        };
        Ok(connection.send(&own).await?)
    }

    fn warn_of_refusal(&self, from: SocketAddr, problem: &Problem) {
        let mut state = self.state();
        if !matches!(problem, Problem::Silent(_)) && state.warned_at.is_none_or(|at| at.elapsed() >= WARN_EVERY) {
            state.warned_at = Some(Instant::now());
            warn!("the node at {} is refused, since it {problem}", from.ip());
        }
    }
}
