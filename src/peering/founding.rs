//! Decides whether a node that is in no cluster founds one, joins one, or waits.
//!
//! A founding needs an answer from every node. Otherwise a new node could found a second cluster beside one whose nodes
//! are merely down.

use std::sync::Arc;

use super::greeting::{Answer, Greeting};
use crate::catalog::Roster;
use crate::data_dir::cluster::{Charter, Holding};

#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    /// It founds the cluster with this version of the protocol, the highest that all the founders support.
    Found(u32),
    /// The roster lacks this node, which must ask one of these members to add it.
    Apply(Charter, Vec<String>),
    Join(Charter, Arc<Roster>),
    /// The node waits, for this reason.
    Wait(String),
    /// Only an operator can help.
    Refuse(String),
}

/// `answers` has one for each other peer. `copies` is the number that this node's settings ask for.
pub fn decide(own: &Greeting, answers: &[Answer], copies: Option<usize>) -> Step {
    let others = || answers.iter().filter_map(|(_, answer)| answer.as_ref().ok());
    let members = || {
        others().filter_map(|it| match &it.holding {
            Holding::Cluster(charter) => Some((&it.address, charter, it.roster()?)),
            _ => None,
        })
    };
    if let Some((address, charter, roster)) = members().max_by_key(|(.., roster)| roster.version) {
        return match members().find(|(_, other, _)| *other != charter) {
            _ if own.holding == Holding::Data => Step::Refuse(format!(
                "this node has a single node's data, and {address} is in a cluster already; start this node with an empty \
                 data directory, or all the others with one to found the cluster from this data"
            )),
            Some((other, ..)) => Step::Wait(format!(
                "{address} and {other} belong to different clusters; empty the data directory of the wrong one"
            )),
            None if roster.find(&own.address).is_some() => Step::Join(charter.clone(), roster.clone()),
            None => match roster.with_node(&own.address) {
                Ok(_) => Step::Apply(charter.clone(), members().map(|(address, ..)| address.clone()).collect()),
                Err(error) => Step::Refuse(error.to_string()),
            },
        };
    }
    let with_data =
        Vec::from_iter(others().chain([own]).filter(|it| it.holding == Holding::Data).map(|it| &*it.address));
    if with_data.len() > 1 {
        let why = format!(
            "{} each have a single node's data, and only one node can bring data to a founding; start the others with empty data directories",
            with_data.join(" and ")
        );
        return if own.holding == Holding::Data { Step::Refuse(why) } else { Step::Wait(why) };
    }
    let problems =
        Vec::from_iter(answers.iter().filter_map(|(address, it)| Some(format!("{address} {}", it.as_ref().err()?))));
    if !problems.is_empty() {
        return Step::Wait(problems.join(". "));
    }
    let needed = copies.unwrap_or(3);
    if own.peers.len() < needed || !own.peers.contains(&own.address) {
        return Step::Wait(format!(
            "none of the peers is in a cluster; to found one, give {needed} or more nodes the same --peers, which has the \
             --cluster address of each"
        ));
    }
    if let Some(damaged) = others().chain([own]).find(|it| it.holding == Holding::Remains) {
        let remedy = "run `corecast repair --alone` there, or empty its data directory";
        return Step::Wait(format!(
            "{} has the remains of a cluster that no node knows any more; {remedy}",
            damaged.address
        ));
    }
    match with_data.first().copied().unwrap_or(&own.peers[0]) {
        founder if founder == own.address => {
            Step::Found(others().map(|it| *it.protocols.end()).fold(*own.protocols.end(), u32::min))
        }
        founder => Step::Wait(format!("{founder} is founding the cluster; wait for it")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::peering::greeting::Problem;
    use crate::peering::greeting::tests::{charter, greeting};

    /// Gives what the nodes a, b and c decide. `None` is a node that is down.
    fn steps(holdings: [Option<Holding>; 3]) -> [&'static str; 3] {
        let all = Vec::from_iter(["a", "b", "c"].into_iter().zip(holdings).map(|(it, holding)| {
            (it.to_owned(), holding.map(|holding| greeting(it, holding)).ok_or(Problem::WrongKey))
        }));
        [0, 1, 2].map(|own| {
            let others = Vec::from_iter(all.iter().filter(|it| it.0 != all[own].0).cloned());
            match all[own]
                .1
                .as_ref()
                .ok()
                .filter(|it| !matches!(it.holding, Holding::Cluster(_)))
                .map(|it| decide(it, &others, None))
            {
                None => "",
                Some(Step::Apply(..)) => "apply",
                Some(Step::Found(_)) => "found",
                Some(Step::Join(..)) => "join",
                Some(Step::Wait(_)) => "wait",
                Some(Step::Refuse(_)) => "refuse",
            }
        })
    }

    #[test]
    fn a_node_that_is_not_among_its_peers_applies_and_never_founds() {
        let answers = |holding: Holding| ["a", "b", "c"].map(|it| (it.to_owned(), Ok(greeting(it, holding.clone()))));
        assert!(matches!(decide(&greeting("d", Holding::Data), &answers(Holding::Nothing), None), Step::Wait(_)));
        let step = decide(&greeting("d", Holding::Nothing), &answers(Holding::Cluster(charter(1)))[1..2], None);
        assert_eq!(step, Step::Apply(charter(1), vec!["b".into()]));
        let too_few = decide(&greeting("a", Holding::Nothing), &answers(Holding::Nothing)[1..], Some(5));
        assert!(matches!(too_few, Step::Wait(_)));
    }

    #[test]
    fn one_node_founds_once_all_have_answered_and_no_data_is_ever_passed_over() {
        let (nothing, data, remains) = (|| Some(Holding::Nothing), || Some(Holding::Data), || Some(Holding::Remains));
        let cluster = |founding| Some(Holding::Cluster(charter(founding)));
        assert_eq!(steps([nothing(), nothing(), nothing()]), ["found", "wait", "wait"]);
        assert_eq!(steps([nothing(), nothing(), data()]), ["wait", "wait", "found"]);
        assert_eq!(steps([nothing(), data(), None]), ["wait", "wait", ""]);
        assert_eq!(steps([nothing(), data(), data()]), ["wait", "refuse", "refuse"]);
        assert_eq!(steps([nothing(), remains(), nothing()]), ["wait", "wait", "wait"]);
        assert_eq!(steps([nothing(), None, cluster(1)]), ["join", "", ""]);
        assert_eq!(steps([remains(), data(), cluster(1)]), ["join", "refuse", ""]);
        assert_eq!(steps([nothing(), cluster(2), cluster(1)]), ["wait", "", ""]);
    }
}
