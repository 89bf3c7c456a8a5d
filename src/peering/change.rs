//! Decides whether an operator's change to the roster may be made, and what its next step is. It does no I/O.

use super::status::{Role, Status};
use crate::catalog::{CatalogError, Roster, RosterError};

#[derive(Clone, Debug)]
pub enum Change {
    /// The node at this address is first marked as leaving, and is dropped once no group needs it.
    Remove(String),
    Balance,
    Upgrade,
}

#[derive(Debug, thiserror::Error)]
pub enum ChangeError {
    #[error(
        "the node that was asked does not serve, or has had no answer; see `corecast cluster status`, and try again"
    )]
    Unavailable,
    #[error("the cluster has no node {0}; `corecast cluster status` lists those that it has")]
    UnknownNode(String),
    #[error(
        "without {0}, partition {1} would not have most of its copies running and in step; start the nodes that are down, \
         and wait for their copies to catch up"
    )]
    NoMajority(String, usize),
    #[error("{0} is not running in the cluster; start it, or remove it with `corecast cluster remove`")]
    Absent(String),
    #[error("{0} runs an older release than {1}; install the same release on every node first")]
    Older(String, String),
    #[error(transparent)]
    Roster(#[from] RosterError),
    #[error(transparent)]
    Catalog(CatalogError),
}

impl Change {
    /// Gives the roster to commit and the words for the log, or `None` if nothing is to be done now.
    pub fn plan(&self, roster: &Roster, status: &Status) -> Result<Option<(Roster, String)>, ChangeError> {
        match self {
            Self::Remove(address) => plan_removal(address, roster, status),
            Self::Balance => match status.nodes.iter().find(|it| it.role == Role::Down && !it.is_leaving) {
                Some(node) => Err(ChangeError::Absent(node.address.clone())),
                None => Ok(Some((roster.balanced(), "balanced the cluster".into()))),
            },
            Self::Upgrade => plan_upgrade(roster, status),
        }
    }
}

fn plan_removal(address: &str, roster: &Roster, status: &Status) -> Result<Option<(Roster, String)>, ChangeError> {
    let node = roster.find(address).ok_or_else(|| ChangeError::UnknownNode(address.into()))?;
    if node.is_leaving {
        let is_free = status.groups_that_need(address).next().is_none();
        return Ok(is_free.then(|| (roster.dropped(node.id), format!("removed the node {address}"))));
    }
    let next = roster.without_node(node.id)?;
    match status.groups.iter().find(|group| !group.has_majority_without(address, status.copies)) {
        Some(group) => Err(ChangeError::NoMajority(address.into(), group.group)),
        None => Ok(Some((next, format!("began to remove the node {address}")))),
    }
}

fn plan_upgrade(roster: &Roster, status: &Status) -> Result<Option<(Roster, String)>, ChangeError> {
    let mut latest = Vec::new();
    for node in &status.nodes {
        latest.push((node.latest_protocol.ok_or_else(|| ChangeError::Absent(node.address.clone()))?, &node.address));
    }
    let Some((&(protocol, oldest), &(highest, newest))) = latest.iter().min().zip(latest.iter().max()) else {
        return Ok(None);
    };
    if protocol < highest {
        return Err(ChangeError::Older(oldest.clone(), newest.clone()));
    }
    let next = Roster { version: roster.version + 1, protocol, ..roster.clone() };
    Ok((protocol > roster.protocol).then(|| (next, format!("upgraded the cluster's protocol to version {protocol}"))))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::NodeId;
    use crate::peering::greeting::tests::roster;
    use crate::peering::greeting::{Answer, Problem};
    use crate::peering::status::merge;
    use crate::peering::status::tests::answers;

    fn plan(change: &Change, roster: &Roster, answers: &[Answer]) -> Result<Option<Roster>, ChangeError> {
        let status = merge(roster, answers[0].1.as_ref().unwrap(), answers);
        change.plan(roster, &status).map(|step| step.map(|(next, _)| next))
    }

    #[test]
    fn a_node_is_dropped_only_once_no_group_has_it() {
        let (remove, four) = (Change::Remove("d".into()), roster().with_node("d").unwrap());
        let leaving = plan(&remove, &four, &answers(&four)).unwrap().unwrap();
        assert_eq!(plan(&remove, &leaving, &answers(&four)).unwrap(), None);
        let mut moved = answers(&leaving);
        moved[3].1 = Err(Problem::too_slow());
        assert_eq!(plan(&remove, &leaving, &moved).unwrap(), Some(leaving.dropped(NodeId(3))));
    }

    #[test]
    fn a_removal_leaves_enough_nodes_and_every_majority() {
        let (remove, four) = (Change::Remove("b".into()), roster().with_node("d").unwrap());
        assert!(matches!(plan(&remove, &roster(), &answers(&roster())), Err(ChangeError::Roster(_))));
        let mut all = answers(&four);
        all[2].1 = Err(Problem::too_slow());
        assert!(matches!(plan(&remove, &four, &all), Err(ChangeError::NoMajority(..))));
    }

    #[test]
    fn an_upgrade_waits_for_every_node() {
        let (roster, mut all) = (roster(), answers(&roster()));
        assert_eq!(plan(&Change::Upgrade, &roster, &all).unwrap(), None);
        all[..2].iter_mut().for_each(|it| it.1.as_mut().unwrap().protocols = 1..=2);
        assert!(matches!(plan(&Change::Upgrade, &roster, &all), Err(ChangeError::Older(..))));
        all[2].1.as_mut().unwrap().protocols = 1..=2;
        assert_eq!(plan(&Change::Upgrade, &roster, &all).unwrap().map(|it| it.protocol), Some(2));
        all[2].1 = Err(Problem::too_slow());
        assert!(matches!(plan(&Change::Upgrade, &roster, &all), Err(ChangeError::Absent(_))));
    }
}
