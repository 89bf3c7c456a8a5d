//! Chooses the series about a cluster. Each node gives only what it knows itself, so a scrape waits for no other.

use std::sync::Arc;

use super::scrape::Scrape;
use crate::backoffice::Office;
use crate::catalog::{NodeId, Roster};
use crate::cluster::{CopyReport, CopyState, GroupReport};
use crate::shard::Stopped;

pub struct Figures {
    roster: Arc<Roster>,
    is_serving: bool,
    groups: Vec<GroupReport>,
}

/// Gives what this node knows of its cluster, if it has one.
pub async fn read(office: &Office) -> Result<Option<Figures>, Stopped> {
    let Some(peering) = &office.peering else { return Ok(None) };
    let own = peering.report().await?;
    Ok(Some(Figures { roster: peering.roster(), is_serving: own.is_serving, groups: own.groups }))
}

pub fn add(scrape: &mut Scrape, Figures { roster, is_serving, groups }: &Figures) {
    let count = |holds: fn(&GroupReport) -> bool| groups.iter().filter(|it| holds(it)).count() as f64;
    scrape.one("corecast_cluster_nodes", "Nodes that the cluster has.", roster.nodes.len() as f64);
    scrape.one("corecast_cluster_serving", "1 while this node serves clients.", (*is_serving).into());
    scrape.one("corecast_cluster_led_groups", "Groups that this node leads.", count(|it| !it.copies.is_empty()));
    scrape.one(
        "corecast_cluster_leaderless_groups",
        "Groups that this node keeps, and in which it knows no leader.",
        count(|it| it.has_copy && !it.has_leader),
    );
    scrape.one(
        "corecast_cluster_elections_total",
        "The highest term of a group that this node keeps, which rises with each election.",
        groups.iter().map(|it| it.term).max().unwrap_or(0) as f64,
    );

    let mut each = |name, help, figure: fn(&CopyReport) -> u64| {
        let copies = || groups.iter().flat_map(|it| &it.copies);
        let sum = |node: NodeId| copies().filter(|it| it.node == node).map(figure).reduce(|a, b| a + b);
        let series =
            roster.nodes.iter().filter_map(|it| Some((vec![("node", it.address.clone())], sum(it.id)? as f64)));
        scrape.several(name, help, series);
    };
    each("corecast_cluster_lag_bytes", "What a node's copies lack, in the groups that this node leads.", |it| {
        it.lag_bytes
    });
    each("corecast_cluster_lagging_copies", "A node's copies that are not in step, in those groups.", |it| {
        (it.state != CopyState::InStep).into()
    });
}
