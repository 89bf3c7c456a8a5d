//! Puts together what each node has said of itself, into the status of the whole cluster.

use serde::Serialize;
use utoipa::ToSchema;

use super::greeting::{Answer, Greeting, Problem};
use crate::catalog::{NodeId, Roster, RosterNode};
use crate::cluster::{CopyReport, CopyState, GroupReport};

#[derive(Debug, Serialize, ToSchema)]
#[schema(as = ClusterStatus)]
pub struct Status {
    /// Whether every node has just answered and serves, and every group is healthy.
    pub is_healthy: bool,
    /// How many nodes are to keep each partition.
    pub copies: usize,
    /// The version of their protocol that the nodes use.
    pub protocol: u32,
    pub nodes: Vec<NodeStatus>,
    /// There is one for each partition.
    pub groups: Vec<GroupStatus>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct NodeStatus {
    pub address: String,
    pub role: Role,
    /// Whether it is being removed.
    pub is_leaving: bool,
    /// How many partitions it leads, and how many it has a copy of or is getting one.
    pub leads: usize,
    pub keeps: usize,
    pub release: Option<String>,
    /// The highest version of the protocol that its release supports.
    pub latest_protocol: Option<u32>,
    /// Where clients reach it.
    pub urls: Vec<String>,
    /// What is wrong with it, each with the remedy after a semicolon.
    pub problems: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = NodeRole)]
pub enum Role {
    Serving,
    /// It runs, but has no lease from the leader of partition 0, and so lets no client in.
    Waiting,
    /// It is joining the cluster, or reading its logs.
    Starting,
    /// It does not answer, or is refused.
    Down,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct GroupStatus {
    pub group: usize,
    /// Whether its leader serves, and its members are exactly the wanted copies and are in step.
    pub is_healthy: bool,
    /// The address of its leader's node.
    pub leader: Option<String>,
    /// The address of the node that leads it when the cluster is balanced.
    pub wanted_leader: String,
    pub is_serving: bool,
    pub term: u64,
    /// There is one for each node that has a copy or is to get one, if the group has a leader.
    pub copies: Vec<CopyStatus>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct CopyStatus {
    pub node: String,
    pub state: CopyState,
    /// One that is not wanted goes once those that are wanted have been filled.
    pub is_wanted: bool,
    /// How much of what is committed it is not known to have.
    pub lag_bytes: u64,
}

impl Status {
    /// Gives the groups that have a copy on a node, or may have.
    pub fn groups_that_need(&self, address: &str) -> impl Iterator<Item = &GroupStatus> {
        // A leader stops listing a member before that change is committed, which the others' being in step shows.
        self.groups.iter().filter(move |it| it.is_on(address) || !it.has_majority_without(address, self.copies))
    }
}

impl GroupStatus {
    fn is_on(&self, address: &str) -> bool {
        self.copies.iter().any(|copy| copy.node == address)
    }

    pub(super) fn has_majority_without(&self, address: &str, copies: usize) -> bool {
        self.copies.iter().filter(|it| it.node != address && it.state == CopyState::InStep).count() > copies / 2
    }
}

/// `answers` has one for every node of the roster, and `own` is this one's.
pub fn merge(roster: &Roster, own: &Greeting, answers: &[Answer]) -> Status {
    let answer = |node: &RosterNode| answers.iter().find(|it| it.0 == node.address).map(|it| &it.1);
    let reports = |group: usize| {
        let report = |node| answer(node)?.as_ref().ok()?.groups.get(group);
        Vec::from_iter(roster.nodes.iter().filter_map(|node| Some((node.id, report(node)?))))
    };
    let groups = Vec::from_iter((0..roster.copies.len()).map(|group| merge_group(roster, group, &reports(group))));
    let node = |node: &RosterNode| {
        let answer = answer(node).map_or(Err(&Problem::Gone), Result::as_ref);
        let (role, problems) = match answer {
            Err(problem) => (Role::Down, vec![problem.to_string()]),
            Ok(it) if it.groups.is_empty() => (Role::Starting, Vec::new()),
            Ok(it) => {
                let full =
                    it.groups.iter().any(|group| group.is_disk_full).then_some("has a full disk; free some space");
                let problems = own.differences(it).into_iter().chain(full).map(String::from).collect();
                (if it.is_serving { Role::Serving } else { Role::Waiting }, problems)
            }
        };
        let is_kept = |it: &&GroupStatus| match it.leader {
            Some(_) => it.is_on(&node.address),
            None => roster.copies[it.group].contains(&node.id),
        };
        NodeStatus {
            address: node.address.clone(),
            role,
            is_leaving: node.is_leaving,
            leads: groups.iter().filter(|it| it.leader.as_ref() == Some(&node.address)).count(),
            keeps: groups.iter().filter(is_kept).count(),
            release: answer.ok().map(|it| it.release.clone()),
            latest_protocol: answer.ok().map(|it| *it.protocols.end()),
            urls: answer.map(|it| it.urls.clone()).unwrap_or_default(),
            problems,
        }
    };
    let nodes = Vec::from_iter(roster.nodes.iter().map(node));
    let is_healthy = nodes.iter().all(|it| it.role == Role::Serving) && groups.iter().all(|it| it.is_healthy);
    Status { is_healthy, copies: roster.copy_count(), protocol: roster.protocol, nodes, groups }
}

/// `reports` has what each node that runs says of the group.
fn merge_group(roster: &Roster, group: usize, reports: &[(NodeId, &GroupReport)]) -> GroupStatus {
    let address =
        |id: NodeId| roster.node(id).map_or_else(|| format!("removed node {}", id.0), |it| it.address.clone());
    let wanted = &roster.copies[group];
    let claimant = reports.iter().filter(|(_, it)| !it.copies.is_empty()).max_by_key(|(_, it)| it.term);
    // A leader that has been replaced may not know it yet. The term of a copy that is no member any more does not count.
    let counts = |node: NodeId| claimant.is_none_or(|(_, it)| it.copies.iter().any(|copy| copy.node == node));
    let term = reports.iter().filter(|(node, _)| counts(*node)).map(|(_, it)| it.term).max().unwrap_or(0);
    let leader = claimant.filter(|(_, it)| it.term == term);
    let copy = |seen: &CopyReport| {
        // The leader may not have noticed yet that the node has died, or has lost the copy that it knows.
        let state = match reports.iter().find(|(node, _)| *node == seen.node).map(|(_, own)| own) {
            None => CopyState::Silent,
            Some(own) if own.id != seen.id && seen.state != CopyState::Silent => CopyState::Filling,
            Some(own) if !own.has_leader && seen.state == CopyState::InStep => CopyState::Behind,
            Some(_) => seen.state,
        };
        CopyStatus {
            node: address(seen.node),
            state,
            is_wanted: wanted.contains(&seen.node),
            lag_bytes: seen.lag_bytes,
        }
    };
    let copies = Vec::from_iter(leader.iter().flat_map(|(_, report)| &report.copies).map(copy));
    let is_serving = leader.is_some_and(|(_, it)| it.is_serving);
    let are_whole =
        copies.len() == wanted.len() && copies.iter().all(|it| it.is_wanted && it.state == CopyState::InStep);
    GroupStatus {
        group,
        is_healthy: is_serving && are_whole,
        leader: leader.map(|&(node, _)| address(node)),
        wanted_leader: address(wanted[0]),
        is_serving,
        term,
        copies,
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::data_dir::cluster::Holding;
    use crate::peering::greeting::tests::{greeting, roster};

    /// Gives the answers of a cluster in which all is as the roster wants it.
    pub fn answers(roster: &Roster) -> Vec<Answer> {
        let copy =
            |&node: &NodeId| CopyReport { node, id: 256, is_wanted: true, state: CopyState::InStep, lag_bytes: 0 };
        let answer = |node: &RosterNode| {
            let report = |wanted: &Vec<NodeId>| {
                let (has_copy, is_serving) = (wanted.contains(&node.id), wanted[0] == node.id);
                let copies = wanted.iter().filter(|_| is_serving).map(copy).collect();
                let term = if has_copy { 2 } else { 0 };
                GroupReport {
                    id: 256,
                    has_copy,
                    term,
                    has_leader: has_copy,
                    is_serving,
                    copies,
                    ..GroupReport::default()
                }
            };
            let groups = roster.copies.iter().map(report).collect();
            (
                node.address.clone(),
                Ok(Greeting { groups, is_serving: true, ..greeting(&node.address, Holding::Nothing) }),
            )
        };
        roster.nodes.iter().map(answer).collect()
    }

    fn is_healthy(change: impl FnOnce(&mut Vec<Answer>)) -> bool {
        let mut answers = answers(&roster());
        let own = answers[1].1.clone().unwrap();
        change(&mut answers);
        merge(&roster(), &own, &answers).is_healthy
    }

    fn group(answer: &mut Answer) -> &mut GroupReport {
        &mut answer.1.as_mut().unwrap().groups[0]
    }

    #[test]
    fn a_leaders_word_is_not_enough_for_health() {
        assert!(is_healthy(|_| {}));
        assert!(!is_healthy(|all| all[2].1 = Err(Problem::WrongKey)));
        assert!(!is_healthy(|all| all[2].1.as_mut().unwrap().groups.clear()));
        assert!(!is_healthy(|all| all[2].1.as_mut().unwrap().is_serving = false));
        assert!(!is_healthy(|all| group(&mut all[2]).id = 7));
        assert!(!is_healthy(|all| group(&mut all[2]).term = 3));
        assert!(!is_healthy(|all| group(&mut all[0]).is_serving = false));
        assert!(!is_healthy(|all| group(&mut all[0]).copies[1].state = CopyState::Behind));
    }

    #[test]
    fn a_cluster_is_not_healthy_until_its_copies_are_where_they_are_wanted() {
        let (four, mut all) = (roster().with_node("d").unwrap(), answers(&roster()));
        let own = all[0].1.clone().unwrap();
        assert!(merge(&four, &own, &answers(&four)).is_healthy);
        all.push(("d".into(), Ok(Greeting { groups: vec![GroupReport::default(); 4], ..own.clone() })));
        assert!(!merge(&four, &own, &all).is_healthy);
    }
}
