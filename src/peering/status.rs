//! Puts together what each node has said of itself, into the status of the whole cluster.

use serde::Serialize;
use utoipa::ToSchema;

use super::greeting::{Greeting, Problem};
use crate::cluster::{CopyReport, CopyState, GroupReport};

#[derive(Debug, Serialize, ToSchema)]
#[schema(as = ClusterStatus)]
pub struct Status {
    /// Whether every node has just answered, one serves, and every group has a leader and all its copies in step.
    pub is_healthy: bool,
    pub nodes: Vec<NodeStatus>,
    /// There is one for each shard's log.
    pub groups: Vec<GroupStatus>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct NodeStatus {
    pub address: String,
    pub role: Role,
    pub release: Option<String>,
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
    Standby,
    /// It is joining the cluster, or reading its logs.
    Starting,
    /// It does not answer, or is refused.
    Down,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct GroupStatus {
    pub group: usize,
    /// The address of its leader's node.
    pub leader: Option<String>,
    pub term: u64,
    /// There is one for each node, if the group has a leader.
    pub copies: Vec<CopyStatus>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct CopyStatus {
    pub node: String,
    pub state: CopyState,
    /// How much of what is committed it is not known to have.
    pub lag_bytes: u64,
}

type Answer = (String, Result<Greeting, Problem>);

/// `answers` has every node in order, and `own` is this one's.
pub fn merge(own: &Greeting, answers: &[Answer]) -> Status {
    let groups = Vec::from_iter((0..own.groups.len()).map(|group| merge_group(group, answers)));
    // A node that has been replaced may not know it yet.
    let serving = groups.first().and_then(|it| it.leader.as_ref());
    let node = |(address, answer): &Answer| {
        let (role, problems) = match answer {
            Err(problem) => (Role::Down, vec![problem.to_string()]),
            Ok(it) if it.groups.is_empty() => (Role::Starting, Vec::new()),
            Ok(it) => {
                let is_serving = serving == Some(address) && it.groups.iter().all(|group| group.is_serving);
                let full =
                    it.groups.iter().any(|group| group.is_disk_full).then_some("has a full disk; free some space");
                (
                    if is_serving { Role::Serving } else { Role::Standby },
                    own.differences(it).into_iter().chain(full).map(String::from).collect(),
                )
            }
        };
        let (release, urls) = answer.as_ref().ok().map(|it| (it.release.clone(), it.urls.clone())).unzip();
        NodeStatus { address: address.clone(), role, release, urls: urls.unwrap_or_default(), problems }
    };
    let nodes = Vec::from_iter(answers.iter().map(node));
    let is_in_step = |it: &GroupStatus| {
        it.copies.len() == nodes.len() && it.copies.iter().all(|copy| copy.state == CopyState::InStep)
    };
    Status {
        is_healthy: nodes.iter().any(|it| it.role == Role::Serving) && groups.iter().all(is_in_step),
        nodes,
        groups,
    }
}

fn merge_group(group: usize, answers: &[Answer]) -> GroupStatus {
    let reports = Vec::from_iter(
        answers.iter().map(|(address, it)| (address, it.as_ref().ok().and_then(|it| it.groups.get(group)))),
    );
    let term = reports.iter().filter_map(|(_, report)| Some((*report)?.term)).max().unwrap_or(0);
    let leader = reports
        .iter()
        .find_map(|&(address, it)| Some(address).zip(it.filter(|it| it.term == term && !it.copies.is_empty())));
    let copy = |(&(node, own), seen): (&(&String, Option<&GroupReport>), &CopyReport)| {
        // The leader may not have noticed yet that the node has died, or has lost the copy that it knows.
        let state = match own {
            None => CopyState::Silent,
            Some(own) if own.id != seen.id && seen.state != CopyState::Silent => CopyState::Filling,
            Some(own) if !own.has_leader && seen.state == CopyState::InStep => CopyState::Behind,
            Some(_) => seen.state,
        };
        CopyStatus { node: node.clone(), state, lag_bytes: seen.lag_bytes }
    };
    let copies = reports.iter().zip(leader.iter().flat_map(|(_, report)| &report.copies)).map(copy).collect();
    GroupStatus { group, leader: leader.map(|(address, _)| address.clone()), term, copies }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data_dir::cluster::Holding;
    use crate::peering::greeting::tests::greeting;

    fn is_healthy(change: impl FnOnce(&mut Vec<Answer>)) -> bool {
        let copies = Vec::from_iter((0..3).map(|id| CopyReport {
            node: crate::catalog::NodeId(id as u8),
            is_wanted: true,
            id,
            state: CopyState::InStep,
            lag_bytes: 0,
        }));
        let answer = |(address, id): (&str, u64)| {
            let copies = if id == 0 { copies.clone() } else { Vec::new() };
            let group =
                GroupReport { id, term: 2, has_leader: true, is_serving: id == 0, copies, ..GroupReport::default() };
            (address.to_owned(), Ok(Greeting { groups: vec![group], ..greeting(address, Holding::Nothing) }))
        };
        let mut answers = Vec::from_iter(["a", "b", "c"].into_iter().zip(0..).map(answer));
        let own = answers[1].1.clone().unwrap();
        change(&mut answers);
        merge(&own, &answers).is_healthy
    }

    fn group(answer: &mut Answer) -> &mut GroupReport {
        &mut answer.1.as_mut().unwrap().groups[0]
    }

    #[test]
    fn a_leaders_word_is_not_enough_for_health() {
        assert!(is_healthy(|_| {}));
        assert!(!is_healthy(|all| all[2].1 = Err(Problem::WrongKey)));
        assert!(!is_healthy(|all| all[2].1.as_mut().unwrap().groups.clear()));
        assert!(!is_healthy(|all| group(&mut all[2]).id = 7));
        assert!(!is_healthy(|all| group(&mut all[2]).term = 3));
        assert!(!is_healthy(|all| group(&mut all[0]).is_serving = false));
        assert!(!is_healthy(|all| group(&mut all[0]).copies[1].state = CopyState::Behind));
    }
}
