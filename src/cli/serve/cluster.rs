//! Starts a node of a cluster: it founds or joins the cluster if need be, opens the copies, and lets clients in whenever
//! the shards have begun a tenure.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tracing::{error, info, warn};

use super::logging::ALWAYS;
use super::systemd;
use super::udp::Udp;
use crate::access::random_bytes;
use crate::backoffice::{self, Settings, founding_router};
use crate::broker::Node;
use crate::catalog::CONTROLLER;
use crate::cli::data::random_seed;
use crate::cli::exit::{Status, WithStatus};
use crate::cluster::{self, Founding};
use crate::config::{Cluster, Config};
use crate::data_dir::cluster::{Charter, Founders, Holding, Standing};
use crate::data_dir::{self, Layout};
use crate::log::Disk;
use crate::peering::founding::Step;
use crate::peering::{Keys, PROTOCOLS, Peering, RETRY_AFTER};
use crate::protocol::Protocol;
use crate::shard::{Controls, Recovered, Service, Stopped};

/// A node that is refused answers for this long before it exits, so that the others find the cause too.
const LAST_ANSWERS: Duration = Duration::from_millis(500);
const SAVE_AGAIN_AFTER: Duration = Duration::from_secs(10);
/// How often what is done at a start is tried, since an election or another node's import may get in its way.
const ATTEMPTS: u32 = 5;

/// Gets the node as far as its shards can start. Meanwhile the HTTP port says what it is waiting for.
pub async fn open(
    config: &Config,
    keys: &Keys,
    disk: &Arc<dyn Disk>,
    layout: Layout,
    http: Option<(&backoffice::Listener, &Settings)>,
) -> Result<(Recovered, Option<Peering>)> {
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
) -> Result<(Recovered, Option<Peering>)> {
    let address = config.cluster.address.as_ref().expect("it has been checked").to_string();
    let (holding, mut standing) = (data_dir::cluster::holding(&**disk, &address)?, None);
    if let Holding::Cluster(charter) = &holding {
        check_settings(config, charter)?;
        check_standing(standing.insert(data_dir::cluster::standing(&**disk)?), &address)?;
    }
    let peering = Peering::start(config, keys, holding.clone(), standing)?;
    let charter = match holding {
        Holding::Cluster(charter) => charter,
        _ => {
            let charter = found_or_join(config, &peering, disk, layout, waiting_for).await?;
            peering.enter(charter.clone(), data_dir::cluster::standing(&**disk)?);
            charter
        }
    };
    waiting_for.send_replace("this node is reading its logs; try again in a moment".into());
    let (disk, storage) = (disk.clone(), config.storage.clone());
    let copies = spawn_blocking(move || data_dir::cluster::open(&*disk, &storage, random_seed())).await??;

    let founding =
        Founding { id: charter.id, boot: charter.boot, placement: charter.placement(), secret: random_bytes() };
    let (node, roster, timeout) = (peering.node(), peering.roster(), config.cluster.timeout);
    let start = cluster::Start { founding, node, roster, timeout, copies, seed: random_seed() };
    Ok((Recovered::InCluster(Box::new(start)), Some(peering)))
}

/// Refuses settings that contradict what was fixed at the founding.
fn check_settings(config: &Config, charter: &Charter) -> Result<()> {
    let remedy = "since that changes only by founding a new cluster from a backup";
    let Cluster { partitions, copies, .. } = config.cluster;
    let why = if partitions.is_some_and(|count| count != charter.partitions) {
        anyhow!(
            "the cluster has {} partitions; leave out cluster.partitions or give it that number, {remedy}",
            charter.partitions
        )
    } else if copies.is_some_and(|count| count != charter.copies) {
        anyhow!(
            "the cluster keeps {} copies; leave out cluster.copies or give it that number, {remedy}",
            charter.copies
        )
    } else if config.shards.is_some_and(|count| count != charter.shards) {
        anyhow!("the cluster has {} shards; leave out --shards or give it that number, {remedy}", charter.shards)
    } else if config.spreads() != charter.spreads {
        anyhow!("the cluster's spreads are {:?}; give the [family] tables those, {remedy}", charter.spreads)
    } else {
        return Ok(());
    };
    Err(why).with_status(Status::Settings)
}

/// Refuses a node that the roster has no place for.
fn check_standing(Standing { node, roster }: &Standing, address: &str) -> Result<()> {
    let why = if !roster.has(*node, address) {
        anyhow!("this node has been removed from its cluster; to add it again, start it with an empty data directory")
    } else if !PROTOCOLS.contains(&roster.protocol) {
        anyhow!(
            "the cluster uses version {} of its protocol, which this release does not support; run the other nodes' release",
            roster.protocol
        )
    } else {
        return Ok(());
    };
    Err(why).with_status(Status::Settings)
}

/// Saves each roster that the node learns. It returns only if one of them has no place for this node.
pub async fn keep_rosters(peering: &Peering, disk: &Arc<dyn Disk>) -> Result<()> {
    let (own, mut rosters, mut has_warned) = (peering.greeting(), peering.rosters(), false);
    let Holding::Cluster(charter) = own.holding else { unreachable!("the node has started") };
    loop {
        let standing = Standing { node: peering.node(), roster: rosters.borrow_and_update().clone() };
        let (disk, charter, roster) = (disk.clone(), charter.clone(), standing.roster.clone());
        let saved = spawn_blocking(move || data_dir::cluster::save_roster(&*disk, &charter, &roster)).await?;
        if let Err(error) = &saved
            && !has_warned
        {
            warn!("cannot save the list of the cluster's nodes: {error}. This node goes on, and tries again");
        }
        has_warned = saved.is_err();
        if let Err(error) = check_standing(&standing, &own.address) {
            sleep(LAST_ANSWERS).await;
            return Err(error);
        }
        tokio::select! {
            _ = rosters.changed() => {}
            () = sleep(SAVE_AGAIN_AFTER), if saved.is_err() => {}
        }
    }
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
    let Cluster { partitions, copies, .. } = config.cluster;
    let wait = |why: String| {
        if waiting_for.send_replace(why.clone()) != why {
            warn!("waiting for the cluster: {why}");
        }
    };
    loop {
        match peering.next_step(copies).await {
            Step::Wait(why) => wait(why),
            Step::Apply(charter, members) => {
                // A node that would be refused must not get into the roster.
                check_settings(config, &charter)?;
                peering.apply(&members).await.unwrap_or_else(wait);
            }
            Step::Refuse(why) => {
                sleep(LAST_ANSWERS).await;
                return Err(anyhow!(why)).with_status(Status::Settings);
            }
            Step::Found(protocol) => {
                let founders = Founders { addresses: own.peers, partitions, copies, protocol };
                waiting_for.send_replace("this node is founding the cluster; try again in a moment".into());
                let found = move || {
                    data_dir::cluster::found(&*disk, &layout, &storage, (&founders, &own.address), random_seed())
                };
                return Ok(spawn_blocking(found).await?.inspect(|_| info!("founded the cluster"))?);
            }
            Step::Join(charter, roster) => {
                check_settings(config, &charter)?;
                let join = move || {
                    data_dir::cluster::join(&*disk, &charter, &roster, &own.address, random_seed()).map(|()| charter)
                };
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
/// asks for. Otherwise every node would exit. It returns only if the node cannot go on.
pub async fn open_each_tenure(
    controls: &Controls,
    timeout: Duration,
    needs_admin: bool,
    prepare: impl AsyncFn() -> Result<()>,
) -> anyhow::Error {
    let (mut last, mut is_prepared) = (0, false);
    loop {
        let Ok(term) = controls.next_tenure(last).await else { return Stopped.into() };
        last = term;
        if !is_prepared {
            let attempts = async {
                for _ in 1..ATTEMPTS {
                    if prepare().await.is_ok() {
                        return Ok(());
                    }
                    sleep(timeout).await;
                }
                prepare().await
            };
            match controls.during(term, attempts).await {
                Ok(Ok(())) => is_prepared = true,
                Ok(Err(error)) => match controls
                    .during(term, controls.run(CONTROLLER, |it| it.broker.catalog().users().has_administrator()))
                    .await
                {
                    Ok(Ok(false)) if needs_admin => return error,
                    Ok(Ok(_)) => {
                        error!("{error:#}; this node serves without that, and tries again when it next begins to serve")
                    }
                    Ok(Err(Stopped)) | Err(Stopped) => continue,
                },
                Err(Stopped) => continue,
            }
        }
        if controls.open_tenure(term).await.is_ok() {
            info!(target: ALWAYS, "this node serves");
        }
    }
}
