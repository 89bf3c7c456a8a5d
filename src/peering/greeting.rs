//! What two nodes tell each other first on any connection, and whether they can then work together.
//!
//! A greeting is a length `u32` and JSON. Every release must keep `protocol` and `release`, so that it can say why it
//! refuses another.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::cluster::GroupReport;
use crate::cluster::frame::LinkKind;
use crate::data_dir::cluster::Holding;

/// The version of all that nodes send each other, the log's records included.
pub const PROTOCOL: u32 = 1;
/// The largest greeting, which has room for the reports of the most shards.
pub const MAX_BYTES: usize = 1024 * 1024;
const MAX_URLS: usize = 8;
const MAX_URL_BYTES: usize = 300;
const MAX_SKEW: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Greeting {
    pub protocol: u32,
    pub release: String,
    pub address: String,
    pub peers: Vec<String>,
    pub holding: Holding,
    /// Where clients reach it.
    pub urls: Vec<String>,
    /// What its system's clock shows, in milliseconds since 1970.
    pub wall: u64,
    /// A hash of its config file's policies.
    pub policies: u64,
    /// What the dialer wants. The answer has the same if it is granted.
    pub purpose: Option<Purpose>,
    /// An answer to [`Purpose::Report`] has one for each shard, once those run.
    pub groups: Vec<GroupReport>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    Report,
    /// The connection goes on to carry calls between the control threads.
    Calls,
    /// The connection goes on as a link between the two shards of this number.
    Link(u8, LinkKind),
}

/// Why another node cannot be worked with for now. Its text follows that node's address.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Problem {
    #[error("does not answer ({0}); start it, or check its address and the network")]
    Silent(String),
    #[error("has another key; copy the same key file to every node")]
    WrongKey,
    #[error("runs corecast {0:?}, which cannot work with this release; run the same release on every node")]
    Release(String),
    #[error("has sent a greeting that cannot be read; run the same release on every node")]
    Unreadable,
    #[error("calls itself {0:?}; give each node its own address in --cluster, written as in --peers")]
    Address(String),
    #[error("has the peers {0:?}, which are not this node's; give every node the same --peers")]
    Peers(Vec<String>),
    #[error("belongs to another cluster; start the node that is in the wrong one with an empty data directory")]
    OtherCluster,
    #[error("is not in the cluster any more; try again")]
    Gone,
    #[error("is still starting, or too busy; try again in a moment")]
    NotReady,
    #[error("cannot be sent, or cannot send, more than 80 MiB at once; ask for less")]
    TooLarge,
}

impl Problem {
    pub(super) fn too_slow() -> Self {
        Self::Silent("it takes too long".into())
    }
}

impl Greeting {
    pub fn parse(bytes: &[u8]) -> Result<Self, Problem> {
        #[derive(Deserialize)]
        struct Version {
            protocol: u32,
            release: String,
        }
        let Version { protocol, release } = serde_json::from_slice(bytes).map_err(|_| Problem::Unreadable)?;
        if protocol != PROTOCOL {
            return Err(Problem::Release(release.chars().take(64).collect()));
        }
        let is_url =
            |url: &String| url.len() <= MAX_URL_BYTES && url.bytes().all(|it| it.is_ascii_graphic() && it != b',');
        let is_valid = |it: &Self| {
            let has_charter = if let Holding::Cluster(charter) = &it.holding {
                charter.is_valid() && charter.peers == it.peers
            } else {
                true
            };
            has_charter && it.urls.len() <= MAX_URLS && it.urls.iter().all(is_url)
        };
        serde_json::from_slice(bytes).ok().filter(is_valid).ok_or(Problem::Unreadable)
    }

    /// Checks the greeting of the node that should be at `address`.
    pub fn check(&self, other: &Self, address: &str) -> Result<(), Problem> {
        match (&self.holding, &other.holding) {
            (Holding::Cluster(own), Holding::Cluster(theirs)) if own != theirs => Err(Problem::OtherCluster),
            _ if other.peers != self.peers => Err(Problem::Peers(other.peers.clone())),
            _ if other.address != address || other.address == self.address => {
                Err(Problem::Address(other.address.clone()))
            }
            _ => Ok(()),
        }
    }

    /// Lists what clients would notice if the other node took over.
    pub fn differences(&self, other: &Self) -> Vec<&'static str> {
        let all = [
            (
                self.wall.abs_diff(other.wall) > MAX_SKEW.as_millis() as u64,
                "has a clock that is over 5 s off this node's; run NTP on every node",
            ),
            (
                self.policies != other.policies,
                "has other policies in its config file; give every node the same, or store them with `corecast policy set`",
            ),
        ];
        all.into_iter().filter_map(|(differs, text)| differs.then_some(text)).collect()
    }
}

#[cfg(test)]
pub(super) mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::data_dir::cluster::Charter;

    pub fn greeting(address: &str, holding: Holding) -> Greeting {
        let (peers, release, urls, groups) = (["a", "b", "c"].map(String::from).into(), "1".into(), vec![], vec![]);
        Greeting {
            protocol: PROTOCOL,
            release,
            address: address.into(),
            peers,
            holding,
            urls,
            wall: 0,
            policies: 0,
            purpose: None,
            groups,
        }
    }

    pub fn charter(founding: u64) -> Charter {
        Charter {
            id: 1,
            founding,
            boot: 0,
            shards: 2,
            spreads: [].into(),
            peers: greeting("a", Holding::Nothing).peers,
        }
    }

    #[test]
    fn a_node_that_does_not_belong_is_refused_by_its_cause() {
        let (own, other) = (greeting("a", Holding::Cluster(charter(1))), greeting("b", Holding::Cluster(charter(1))));
        assert_eq!(own.check(&other, "b"), Ok(()));
        assert_eq!(own.check(&greeting("b", Holding::Nothing), "b"), Ok(()));
        assert_eq!(own.check(&greeting("b", Holding::Cluster(charter(2))), "b"), Err(Problem::OtherCluster));
        assert_eq!(own.check(&other, "c"), Err(Problem::Address("b".into())));
        assert_eq!(own.check(&Greeting { peers: vec![], ..other.clone() }, "b"), Err(Problem::Peers(vec![])));
        assert_eq!(own.differences(&Greeting { wall: 5001, policies: 1, ..other }).len(), 2);
    }

    #[test]
    fn a_later_release_is_named_whatever_else_it_sends() {
        assert_eq!(
            Greeting::parse(br#"{"protocol": 2, "release": "9.0", "peers": 7}"#),
            Err(Problem::Release("9.0".into()))
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_greeting_reads_back_only_if_clients_can_be_told_its_urls(url in "[a-z:/, \n]{0,9}", shards in 0..300usize) {
            let holding = Holding::Cluster(Charter { shards, ..charter(1) });
            let sent = Greeting { urls: vec![url.clone()], purpose: Some(Purpose::Link(3, LinkKind::Bulk)), ..greeting("a", holding) };
            let is_good = !url.contains([',', ' ', '\n']) && (1..=256).contains(&shards);
            prop_assert_eq!(Greeting::parse(&serde_json::to_vec(&sent).unwrap()), is_good.then_some(sent).ok_or(Problem::Unreadable));
        }
    }
}
