//! Starts a node of a cluster: it founds or joins the cluster if need be, opens the copies, and lets clients in whenever
//! the shards have begun a tenure.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tracing::{error, info, warn};

use super::logging::ALWAYS;
use super::systemd;
use super::udp::Udp;
use crate::access::random_bytes;
use crate::backoffice::{self, Office, Settings, founding_router};
use crate::broker::{ClusterView, Node, Setup};
use crate::catalog::{CONTROLLER, Catalog};
use crate::cli::data::random_seed;
use crate::cli::exit::{Status, WithStatus};
use crate::cluster::{Failover, Founding, NodeId, Seat};
use crate::config::Config;
use crate::data_dir::cluster::{Charter, Holding};
use crate::data_dir::{self, Layout};
use crate::log::Disk;
use crate::peering::founding::Step;
use crate::peering::{Keys, Peering, RETRY_AFTER};
use crate::protocol::Protocol;
use crate::shard::{Controls, Recovered, Service, Stopped};

/// A node that is refused answers for this long before it exits, so that the others find the cause too.
const LAST_ANSWERS: Duration = Duration::from_millis(500);

/// Gets the node as far as its shards can start. Meanwhile the HTTP port says what it is waiting for.
pub async fn open(
    config: &Config,
    keys: &Keys,
    disk: &Arc<dyn Disk>,
    layout: Layout,
    http: Option<(&backoffice::Listener, &Settings)>,
) -> Result<(Setup, Recovered, Option<Peering>)> {
    let (waiting_for, reason) = watch::channel("this node is starting; try again in a moment".to_owned());
    let meanwhile = async {
        match http {
            Some((listener, settings)) => {
                listener.serve_with(founding_router(reason, settings.clone()), || settings.clone()).await
            }
            None => std::future::pending().await,
        }
    };
    let watchdog = tokio::spawn(systemd::feed_watchdog(None));
    let opened = tokio::select! {
        opened = open_copies(config, keys, disk, layout, &waiting_for) => opened,
        () = meanwhile => unreachable!("the listener never ends"),
    };
    watchdog.abort();
    opened
}

async fn open_copies(
    config: &Config,
    keys: &Keys,
    disk: &Arc<dyn Disk>,
    layout: Layout,
    waiting_for: &watch::Sender<String>,
) -> Result<(Setup, Recovered, Option<Peering>)> {
    let (address, peers) =
        (config.cluster.address.as_ref().expect("it has been checked").to_string(), config.cluster.sorted_peers());
    let holding = data_dir::cluster::holding(&**disk, &address)?;
    if let Holding::Cluster(charter) = &holding {
        check_settings(config, charter)?;
    }
    let peering = Peering::start(config, keys, holding.clone())?;
    let charter = match holding {
        Holding::Cluster(charter) => charter,
        _ => found_or_join(config, &peering, disk, layout, waiting_for).await?,
    };
    peering.set_holding(Holding::Cluster(charter.clone()));
    waiting_for.send_replace("this node is reading its logs; try again in a moment".into());
    let (disk, storage) = (disk.clone(), config.storage.clone());
    let copies = spawn_blocking(move || data_dir::cluster::open(&*disk, &storage, random_seed())).await??;

    let own = peers.iter().position(|it| *it == address).expect("it has been checked");
    let founding =
        Founding { id: charter.id, boot: charter.boot, placement: charter.placement(), secret: random_bytes() };
    let failover = |(shard, copy)| {
        let seat = Seat { node: NodeId(own as u8), group: shard, timeout: config.cluster.timeout };
        Failover::new(
            seat,
            &Vec::from_iter((0..peers.len() as u8).map(NodeId)),
            founding.clone(),
            copy,
            random_seed(),
            Instant::now(),
        )
    };
    let shards = founding.placement.shards().zip(copies).map(failover).collect();
    let nodes = peers.iter().map(|address| Node { address: address.clone(), urls: Vec::new() }).collect();
    let view = ClusterView { name: format!("corecast-{:x}", charter.id), nodes, own, ..ClusterView::default() };
    let setup = Failover::standby_setup(&founding, config.into(), &Catalog::default());
    Ok((setup, Recovered::InCluster(shards, view), Some(peering)))
}

/// Refuses settings that contradict what was fixed at the founding.
fn check_settings(config: &Config, charter: &Charter) -> Result<()> {
    let remedy = "since that changes only by founding a new cluster from a backup";
    let why = if charter.peers != config.cluster.sorted_peers() {
        anyhow!("the cluster's nodes are {}; give --peers those, {remedy}", charter.peers.join(","))
    } else if config.shards.is_some_and(|count| count != charter.shards) {
        anyhow!("the cluster has {} shards; leave out --shards or give it that number, {remedy}", charter.shards)
    } else if config.spreads() != charter.spreads {
        anyhow!("the cluster's spreads are {:?}; give the [family] tables those, {remedy}", charter.spreads)
    } else {
        return Ok(());
    };
    Err(why).with_status(Status::Settings)
}

async fn found_or_join(
    config: &Config,
    peering: &Peering,
    disk: &Arc<dyn Disk>,
    layout: Layout,
    waiting_for: &watch::Sender<String>,
) -> Result<Charter> {
    let (own, disk, storage) = (peering.greeting(), disk.clone(), config.storage.clone());
    // The other nodes may not have been started yet, and starting this one must not wait for them.
    systemd::ready();
    loop {
        match peering.next_step().await {
            Step::Wait(why) if waiting_for.send_replace(why.clone()) != why => warn!("waiting for the cluster: {why}"),
            Step::Wait(_) => {}
            Step::Refuse(why) => {
                sleep(LAST_ANSWERS).await;
                return Err(anyhow!(why)).with_status(Status::Settings);
            }
            Step::Found => {
                waiting_for.send_replace("this node is founding the cluster; try again in a moment".into());
                let found = move || {
                    data_dir::cluster::found(&*disk, &layout, &storage, (&own.peers, &own.address), random_seed())
                };
                return Ok(spawn_blocking(found).await?.inspect(|_| info!("founded the cluster"))?);
            }
            Step::Join(charter) => {
                check_settings(config, &charter)?;
                let join =
                    move || data_dir::cluster::join(&*disk, &charter, &own.address, random_seed()).map(|()| charter);
                return Ok(spawn_blocking(join)
                    .await?
                    .inspect(|_| info!("joined the cluster with empty copies, which are being filled"))?);
            }
        }
        sleep(RETRY_AFTER).await;
    }
}

/// Gives the scheme and the address of each port for clients.
pub fn ports(
    tcp: &[(Service, SocketAddr)],
    http: Option<&backoffice::Listener>,
    udp: Option<&Udp>,
) -> Vec<(&'static str, SocketAddr)> {
    let scheme = |service| match service {
        Service::Bare(Protocol::Native) => Node::NATIVE,
        Service::Bare(Protocol::Nats) => Node::NATS,
        Service::Bare(Protocol::Amqp) => "amqp",
        Service::WebSocket => Node::WEBSOCKET,
    };
    let others = http.map(|it| (Node::HTTP, it.address)).into_iter().chain(udp.map(|it| (Node::UDP, it.port.address)));
    tcp.iter().map(|&(service, address)| (scheme(service), address)).chain(others).collect()
}

/// Lets clients in at each tenure. Before the first, `prepare` does what a single node does at its start.
///
/// If that fails, the node serves all the same, unless that would leave it without the administrator that `needs_admin`
/// asks for. Otherwise each node that took over would exit in turn. It returns only if the node cannot go on.
pub async fn open_each_tenure(
    controls: &Controls,
    office: &Office,
    timeout: Duration,
    needs_admin: bool,
    prepare: impl AsyncFn() -> Result<()>,
) -> anyhow::Error {
    let (mut last, mut is_prepared) = (0, false);
    loop {
        let Ok(term) = controls.next_tenure(last).await else { return Stopped.into() };
        last = term;
        if !is_prepared {
            match controls.during(term, prepare()).await {
                Ok(Ok(())) => is_prepared = true,
                Ok(Err(error)) => match controls
                    .during(term, controls.run(CONTROLLER, |it| it.broker.catalog().users().has_administrator()))
                    .await
                {
                    Ok(Ok(false)) if needs_admin => return error,
                    Ok(Ok(_)) => {
                        error!("{error:#}; this node serves without that, and tries again when it next takes over")
                    }
                    Ok(Err(Stopped)) | Err(Stopped) => continue,
                },
                Err(Stopped) => continue,
            }
        }
        office.restart_history();
        if controls.open_tenure(term, timeout).await.is_ok() {
            info!(target: ALWAYS, term, "this node serves");
        }
    }
}
