//! What two nodes tell each other first on any connection, and whether they can then work together.
//!
//! A greeting is a length `u32` and JSON. Every release must keep `protocols` and `release`, so that it can say why it
//! refuses another.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::catalog::{NodeId, Roster};
use crate::cluster::GroupReport;
use crate::cluster::frame::LinkKind;
use crate::data_dir::cluster::{Holding, Standing};

/// The versions that this release supports of all that nodes send each other, the log's records included. The roster
/// says which of them is in use.
pub const PROTOCOLS: RangeInclusive<u32> = 1..=1;
/// The largest greeting, which has room for the largest roster and the reports of the most partitions.
pub const MAX_BYTES: usize = 1024 * 1024;
const MAX_URLS: usize = 8;
const MAX_URL_BYTES: usize = 300;
const MAX_SKEW: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Greeting {
    pub protocols: RangeInclusive<u32>,
    pub release: String,
    pub address: String,
    pub peers: Vec<String>,
    pub holding: Holding,
    /// It has this if it holds a cluster. Only committed rosters are ever told.
    pub standing: Option<Standing>,
    /// Where clients reach it.
    pub urls: Vec<String>,
    /// What its system's clock shows, in milliseconds since 1970.
    pub wall: u64,
    /// A hash of its config file's policies.
    pub policies: u64,
    /// What the dialer wants. The answer has the same if it is granted.
    pub purpose: Option<Purpose>,
    /// An answer to [`Purpose::Join`] says here why it is not granted, in words that follow this node's address.
    pub refusal: Option<String>,
    /// An answer to [`Purpose::Report`] has one for each partition once the shards run, and says whether those serve.
    pub groups: Vec<GroupReport>,
    pub is_serving: bool,
}

/// A node's address, and its greeting if that has passed its check.
pub type Answer = (String, Result<Greeting, Problem>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    Report,
    /// The dialer wants to be added to the roster.
    Join,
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
    fn release(release: &str) -> Self {
        Self::Release(release.chars().take(64).collect())
    }

    pub(super) fn too_slow() -> Self {
        Self::Silent("it takes too long".into())
    }
}

impl Greeting {
    /// Gives the greeting of a node that has nothing else to tell yet.
    pub fn new(address: String, peers: Vec<String>, holding: Holding, standing: Option<Standing>) -> Self {
        Self {
            protocols: PROTOCOLS,
            release: env!("CARGO_PKG_VERSION").into(),
            address,
            peers,
            holding,
            standing,
            urls: Vec::new(),
            wall: 0,
            policies: 0,
            purpose: None,
            refusal: None,
            groups: Vec::new(),
            is_serving: false,
        }
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, Problem> {
        #[derive(Deserialize)]
        struct Version {
            protocols: RangeInclusive<u32>,
            release: String,
        }
        let Version { protocols, release } = serde_json::from_slice(bytes).map_err(|_| Problem::Unreadable)?;
        if !PROTOCOLS.into_iter().any(|version| protocols.contains(&version)) {
            return Err(Problem::release(&release));
        }
        let is_url =
            |url: &String| url.len() <= MAX_URL_BYTES && url.bytes().all(|it| it.is_ascii_graphic() && it != b',');
        let is_valid = |it: &Self| {
            let has_charter = match (&it.holding, it.roster()) {
                (Holding::Cluster(charter), Some(roster)) => charter.is_valid() && charter.admits(roster),
                (holding, roster) => !matches!(holding, Holding::Cluster(_)) && roster.is_none(),
            };
            has_charter && it.urls.len() <= MAX_URLS && it.urls.iter().all(is_url)
        };
        serde_json::from_slice(bytes).ok().filter(is_valid).ok_or(Problem::Unreadable)
    }

    pub fn roster(&self) -> Option<&Arc<Roster>> {
        self.standing.as_ref().map(|it| &it.roster)
    }

    /// Checks the greeting of the node that should be at `address`.
    pub fn check(&self, other: &Self, address: &str) -> Result<(), Problem> {
        let latest = self.roster().into_iter().chain(other.roster()).max_by_key(|it| it.version);
        let is_supported = |it: &Arc<Roster>| [self, other].iter().all(|node| node.protocols.contains(&it.protocol));
        match (&self.holding, &other.holding) {
            (Holding::Cluster(own), Holding::Cluster(theirs)) if own != theirs => Err(Problem::OtherCluster),
            _ if !latest.is_none_or(is_supported) => Err(Problem::release(&other.release)),
            // The lists count only for a founding.
            _ if latest.is_none() && other.peers != self.peers => Err(Problem::Peers(other.peers.clone())),
            _ if other.address != address || other.address == self.address => {
                Err(Problem::Address(other.address.clone()))
            }
            _ => Ok(()),
        }
    }

    /// Gives the other node's number, if both are in this one's cluster and roster.
    pub fn fellow(&self, other: &Self) -> Option<NodeId> {
        let (Standing { node, roster }, theirs) = (self.standing.as_ref()?, other.standing.as_ref()?.node);
        (self.holding == other.holding && roster.has(*node, &self.address) && roster.has(theirs, &other.address))
            .then_some(theirs)
    }

    /// Lists what makes the other node treat clients or messages otherwise than this one.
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

    /// Gives the greeting of a node whose peers, and founders if it is in a cluster, are a, b and c.
    pub fn greeting(address: &str, holding: Holding) -> Greeting {
        let roster = Arc::new(roster());
        let node = roster.find(address).map_or(NodeId(3), |it| it.id);
        let standing = matches!(holding, Holding::Cluster(_)).then_some(Standing { node, roster });
        Greeting::new(address.into(), ["a", "b", "c"].map(String::from).into(), holding, standing)
    }

    pub fn roster() -> Roster {
        Roster::founding(&["a", "b", "c"].map(String::from), 2, 4, 3, 1)
    }

    pub fn charter(founding: u64) -> Charter {
        Charter { id: 1, founding, boot: 0, shards: 2, partitions: 4, copies: 3, spreads: [].into() }
    }

    #[test]
    fn a_removed_node_is_not_taken_for_the_one_that_has_its_number_now() {
        let [mut own, mut removed, new] = ["a", "d", "e"].map(|it| greeting(it, Holding::Cluster(charter(1))));
        for it in [&mut own, &mut removed] {
            it.standing.as_mut().unwrap().roster = roster().with_node("e").unwrap().into();
        }
        assert_eq!([own.fellow(&new), own.fellow(&removed), removed.fellow(&own)], [Some(NodeId(3)), None, None]);
    }

    #[test]
    fn a_node_that_does_not_belong_is_refused_by_its_cause() {
        let (own, other) = (greeting("a", Holding::Cluster(charter(1))), greeting("b", Holding::Cluster(charter(1))));
        assert_eq!(own.check(&other, "b"), Ok(()));
        assert_eq!(own.check(&greeting("b", Holding::Nothing), "b"), Ok(()));
        assert_eq!(own.check(&greeting("b", Holding::Cluster(charter(2))), "b"), Err(Problem::OtherCluster));
        assert_eq!(own.check(&other, "c"), Err(Problem::Address("b".into())));
        let stray = Greeting { peers: vec![], ..greeting("b", Holding::Nothing) };
        assert_eq!(own.check(&stray, "b"), Ok(()));
        assert_eq!(greeting("a", Holding::Nothing).check(&stray, "b"), Err(Problem::Peers(vec![])));
        assert_eq!(own.check(&Greeting { protocols: 1..=2, ..other.clone() }, "b"), Ok(()));
        assert!(matches!(own.check(&Greeting { protocols: 2..=3, ..other.clone() }, "b"), Err(Problem::Release(_))));
        assert_eq!(own.differences(&Greeting { wall: 5001, policies: 1, ..other }).len(), 2);
    }

    #[test]
    fn a_later_release_is_named_whatever_else_it_sends() {
        assert_eq!(
            Greeting::parse(br#"{"protocols": {"start": 2, "end": 3}, "release": "9.0", "peers": 7}"#),
            Err(Problem::Release("9.0".into()))
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_greeting_reads_back_only_if_clients_can_be_told_its_urls(url in "[a-z:/, \n]{0,9}", shards in 0..4usize) {
            let holding = Holding::Cluster(Charter { shards, ..charter(1) });
            let sent = Greeting { urls: vec![url.clone()], purpose: Some(Purpose::Link(3, LinkKind::Bulk)), ..greeting("a", holding) };
            let is_good = !url.contains([',', ' ', '\n']) && shards == 2;
            prop_assert_eq!(Greeting::parse(&serde_json::to_vec(&sent).unwrap()), is_good.then_some(sent).ok_or(Problem::Unreadable));
        }
    }
}
