//! Chooses the series about a cluster. Each node gives only what it knows itself, so a scrape waits for no other.

use super::scrape::Scrape;
use crate::backoffice::Office;
use crate::cluster::{CopyReport, CopyState, GroupReport};
use crate::shard::Stopped;

/// Gives the nodes' addresses, and what each shard says of its group, if there is a cluster.
pub async fn read(office: &Office) -> Result<Option<(Vec<String>, Vec<GroupReport>)>, Stopped> {
    let Some(peering) = &office.peering else { return Ok(None) };
    Ok(Some((peering.greeting().peers, office.controls.report_groups().await?)))
}

pub fn add(scrape: &mut Scrape, addresses: &[String], groups: &[GroupReport]) {
    let count = |holds: fn(&GroupReport) -> bool| groups.iter().filter(|it| holds(it)).count() as f64;
    scrape.one("corecast_cluster_nodes", "Nodes that the cluster has.", addresses.len() as f64);
    scrape.one(
        "corecast_cluster_serving",
        "1 while this node serves clients.",
        groups.iter().all(|it| it.is_serving).into(),
    );
    scrape.one("corecast_cluster_led_groups", "Groups that this node leads.", count(|it| !it.copies.is_empty()));
    scrape.one(
        "corecast_cluster_leaderless_groups",
        "Groups in which this node knows no leader.",
        count(|it| !it.has_leader),
    );
    scrape.one(
        "corecast_cluster_elections_total",
        "The term of group 0, which rises with each election.",
        groups[0].term as f64,
    );

    let mut each = |name, help, figure: fn(&CopyReport) -> u64| {
        let sum = |place: usize| groups.iter().filter_map(|it| it.copies.get(place)).map(figure).reduce(|a, b| a + b);
        let series = addresses
            .iter()
            .enumerate()
            .filter_map(|(place, it)| Some((vec![("node", it.clone())], sum(place)? as f64)));
        scrape.several(name, help, series);
    };
    each("corecast_cluster_lag_bytes", "What a node's copies lack, in the groups that this node leads.", |it| {
        it.lag_bytes
    });
    each("corecast_cluster_lagging_copies", "A node's copies that are not in step, in those groups.", |it| {
        (it.state != CopyState::InStep).into()
    });
}
