//! Reads and checks the `[cluster]` table of the config file. Flags may replace its keys, so it is checked after those.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use serde::Deserialize;

use super::Config;
use super::values::duration;

/// No larger message fits in what one node sends another at once.
const MAX_PAYLOAD: usize = 64 * 1024 * 1024;
pub const MAX_PARTITIONS: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Cluster {
    /// Where the other nodes reach this one. Without it there is no cluster.
    pub address: Option<PeerAddress>,
    /// Where this node listens for them, if that is not `address`, as behind NAT.
    pub listen: Option<PeerAddress>,
    /// All the nodes of a founding, or any of those of a cluster that exists.
    pub peers: Vec<PeerAddress>,
    /// How many logs the data is divided among, and how many nodes keep each. The founding fixes both.
    pub partitions: Option<usize>,
    pub copies: Option<usize>,
    pub key_file: Option<PathBuf>,
    /// The host that clients are told for this node, or `off`.
    pub advertise: Option<String>,
    #[serde(deserialize_with = "duration")]
    pub timeout: Duration,
}

impl Default for Cluster {
    fn default() -> Self {
        Self {
            address: None,
            listen: None,
            peers: Vec::new(),
            partitions: None,
            copies: None,
            key_file: None,
            advertise: None,
            timeout: Duration::from_secs(1),
        }
    }
}

/// A node's `host:port`, in lower case, since the nodes compare these as text.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct PeerAddress(String);

/// Whether this is a name, an IPv4 address or an IPv6 address in brackets.
fn is_host(host: &str) -> bool {
    let is_name =
        (1..=253).contains(&host.len()) && host.bytes().all(|it| it.is_ascii_alphanumeric() || b"-._".contains(&it));
    is_name
        || host
            .strip_prefix('[')
            .and_then(|it| it.strip_suffix(']'))
            .is_some_and(|it| it.parse::<std::net::Ipv6Addr>().is_ok())
}

impl PeerAddress {
    pub fn host(&self) -> &str {
        self.0.rsplit_once(':').map_or("", |(host, _)| host)
    }
}

impl FromStr for PeerAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().rsplit_once(':').map(|(host, port)| (host, port.parse::<u16>())) {
            Some((host, Ok(port @ 1..))) if is_host(host) => Ok(Self(format!("{}:{port}", host.to_ascii_lowercase()))),
            _ => Err(format!("{text:?} is not a node's address; write host:port, such as a.example.com:7500")),
        }
    }
}

impl TryFrom<String> for PeerAddress {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for PeerAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Cluster {
    /// Gives the addresses of the peers in the order that numbers them at a founding.
    pub fn sorted_peers(&self) -> Vec<String> {
        let mut peers = Vec::from_iter(self.peers.iter().map(PeerAddress::to_string));
        peers.sort_unstable();
        peers
    }
}

impl Config {
    /// Gives the key of the first setting that a cluster cannot run with, and says why.
    pub fn check_cluster(&self) -> Result<(), (&'static str, &'static str)> {
        let Cluster { address, peers, partitions, copies, key_file, advertise, timeout, .. } = &self.cluster;
        let Some(address) = address else {
            let why =
                "the peers or the key of a cluster are given, but not this node's address; add --cluster host:port";
            return if peers.is_empty() && key_file.is_none() { Ok(()) } else { Err(("cluster", why)) };
        };
        let rules = [
            (
                peers.iter().all(|peer| peer == address),
                "cluster.peers",
                "--peers names no other node; list all three or more nodes of a new cluster, or any of one that exists",
            ),
            (
                self.cluster.sorted_peers().windows(2).any(|it| it[0] == it[1]),
                "cluster.peers",
                "--peers has an address twice; list each node once",
            ),
            (
                partitions.is_some_and(|count| !(1..=MAX_PARTITIONS).contains(&count)),
                "cluster.partitions",
                "cluster.partitions must be from 1 to 64",
            ),
            (copies.is_some_and(|count| ![3, 5].contains(&count)), "cluster.copies", "cluster.copies must be 3 or 5"),
            (
                ["0.0.0.0", "[::]"].contains(&address.host()),
                "cluster.address",
                "no node can be reached at 0.0.0.0 or [::]; use its own address, and put that one in cluster.listen",
            ),
            (
                peers.iter().any(|it| ["0.0.0.0", "[::]"].contains(&it.host())),
                "cluster.peers",
                "no node can be reached at 0.0.0.0 or [::]; use its own address, and put that one in cluster.listen",
            ),
            (
                key_file.is_none(),
                "cluster",
                "a cluster needs a key; run `corecast cluster key > key`, copy that to each node, and add --cluster-key-file key",
            ),
            (
                advertise.as_deref().is_some_and(|it| !is_host(it)),
                "cluster.advertise",
                "cluster.advertise is not a host; leave out any scheme or port",
            ),
            (
                !(Duration::from_millis(100)..=Duration::from_secs(60)).contains(timeout),
                "cluster.timeout",
                "cluster.timeout must be from 100ms to 60s",
            ),
            (
                self.storage.sync.is_some(),
                "storage.sync",
                r#"a cluster could lose what it has acknowledged unless each copy is synced; set storage.sync to "always""#,
            ),
            (
                self.limits.max_payload > MAX_PAYLOAD,
                "limits.max_payload",
                "in a cluster limits.max_payload must be at most 64 MiB; send what is larger with send-file",
            ),
        ];
        rules.into_iter().find(|(is_broken, ..)| *is_broken).map_or(Ok(()), |(_, key, why)| Err((key, why)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_broken_rule_is_named_by_its_key() {
        let good = "[cluster]\naddress = 'A:1'\npeers = ['c:1', ' a:01', 'b:1']\nkey_file = 'key'\n";
        let check = |text: &str| Config::parse(text.as_bytes()).unwrap().check_cluster().map_err(|(key, _)| key);
        assert_eq!((check(good), check("")), (Ok(()), Ok(())));
        for (old, new, key) in [
            ("address = 'A:1'", "", "cluster"),
            ("'c:1', ' a:01', 'b:1'", "'a:1'", "cluster.peers"),
            ("'key'", "'key'\npartitions = 65", "cluster.partitions"),
            ("'key'", "'key'\ncopies = 4", "cluster.copies"),
            ("c:1", "B:1", "cluster.peers"),
            ("c:1", "0.0.0.0:1", "cluster.peers"),
            ("A:1", "[::]:1", "cluster.address"),
            ("key_file = 'key'", "", "cluster"),
            ("'key'", "'key'\nadvertise = 'a:7400'", "cluster.advertise"),
            ("'key'", "'key'\ntimeout = '1ms'", "cluster.timeout"),
            ("[cluster]", "storage.sync = '1s'\n[cluster]", "storage.sync"),
            ("[cluster]", "limits = { max_payload = '65 MiB', memory = '8 GiB' }\n[cluster]", "limits.max_payload"),
        ] {
            assert_eq!(check(&good.replace(old, new)), Err(key), "{new}");
        }
    }

    #[test]
    fn an_address_has_a_host_and_a_port() {
        assert_eq!("[::1]:7500".parse::<PeerAddress>().unwrap().host(), "[::1]");
        for text in ["a", "a:0", ":1", "::1:7500", "tls://a:1", "a b:1"] {
            assert!(text.parse::<PeerAddress>().unwrap_err().contains("write host:port"), "{text}");
        }
    }
}
