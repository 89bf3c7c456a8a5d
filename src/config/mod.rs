//! The broker's settings, and reading and checking them from TOML. Flags and variables are left to `cli`, and acting on
//! the settings to the modules that use them.

mod amqp_policy;
mod anonymous;
pub mod cgroup;
mod cluster;
mod error;
mod limits;
mod log_format;
mod log_level;
mod memory;
mod origins;
mod policy;
mod storage;
mod tls;
mod values;

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::time::Duration;

pub use amqp_policy::{AmqpScope, QueueKind, Rank, Target};
pub use anonymous::Anonymous;
pub use cluster::{Cluster, MAX_PARTITIONS, PeerAddress};
pub use error::{ConfigError, line_of};
pub use limits::Limits;
pub use log_format::LogFormat;
pub use log_level::LogLevel;
pub use origins::Origins;
pub use policy::{OrderBy, Overflow, Policy, Rules, Scope};
use serde::Deserialize;
pub use storage::Storage;
pub use tls::{Plain, Tls};
pub use values::{Listen, some_duration, some_level};

use crate::address::Subject;
use crate::wire::{amqp, native, nats};

pub const DEFAULT_HTTP_PORT: u16 = 7480;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub data_dir: PathBuf,
    /// The number of shards. `None` is as many as the data directory has, or in a new one, one for each core that the
    /// process may use.
    pub shards: Option<usize>,
    /// How long a shard without work looks for more before it sleeps.
    #[serde(deserialize_with = "values::duration")]
    pub busy_poll: Duration,
    /// The native protocol's listener.
    pub listen: Listen,
    pub nats: Listen,
    pub amqp: Listen,
    pub http: Listen,
    /// The listener for the native protocol over QUIC.
    pub udp: Listen,
    /// The names that HTTP clients may know the broker by, beside `localhost` and the one in `http`.
    pub http_hosts: Vec<String>,
    pub websocket: Listen,
    pub websocket_origins: Origins,
    /// AMQP's virtual hosts, beside `/`.
    pub virtual_hosts: Vec<String>,
    /// A file to import at each start.
    pub definitions: Option<PathBuf>,
    pub log_level: LogLevel,
    pub log_format: LogFormat,
    pub anonymous: Option<Anonymous>,
    pub limits: Limits,
    pub storage: Storage,
    pub tls: Option<Tls>,
    pub cluster: Cluster,
    pub policy: Vec<Policy>,
    /// The settings of families, by a subject's first word.
    pub family: BTreeMap<String, Family>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Family {
    /// How many words make a family beneath this first word.
    pub spread: usize,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            data_dir: "corecast-data".into(),
            shards: None,
            busy_poll: Duration::ZERO,
            listen: Listen::loopback(native::DEFAULT_PORT),
            nats: Listen::loopback(nats::DEFAULT_PORT),
            amqp: Listen::loopback(amqp::DEFAULT_PORT),
            http: Listen::loopback(DEFAULT_HTTP_PORT),
            udp: Listen::Off,
            http_hosts: Vec::new(),
            websocket: Listen::Off,
            websocket_origins: Origins::default(),
            virtual_hosts: Vec::new(),
            definitions: None,
            log_level: LogLevel::default(),
            log_format: LogFormat::default(),
            anonymous: None,
            limits: Limits::default(),
            storage: Storage::default(),
            tls: None,
            cluster: Cluster::default(),
            policy: Vec::new(),
            family: BTreeMap::new(),
        }
    }
}

impl Config {
    /// Reads a file's bytes. What the file leaves out has its default.
    pub fn parse(bytes: &[u8]) -> Result<Self, ConfigError> {
        let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
        let text = text.ok_or_else(|| ConfigError("the file is not UTF-8 text; save it as UTF-8".into()))?;
        let reader = toml::de::Deserializer::parse(text).map_err(|error| ConfigError::of_syntax(text, &error))?;
        let config: Self = serde_path_to_error::deserialize(reader).map_err(|it| ConfigError::of_value(text, &it))?;
        config.check(text).map(|()| config)
    }

    /// Checks the rules that a value's type does not. `text` is the file, for the line of the first that is broken.
    fn check(&self, text: &str) -> Result<(), ConfigError> {
        let fail = |path: &[&str], why: &str| Err(ConfigError::at(text, path, why));
        if let Err(rule) = self.limits.check().and(self.storage.check()) {
            // Each of these rules starts with its key.
            return fail(&Vec::from_iter(rule.split(['.', ' ']).take(2)), rule);
        }
        if self.busy_poll > Duration::from_secs(1) {
            return fail(&["busy_poll"], r#"busy_poll must be at most 1s; try "200us""#);
        }
        let mut scopes = HashSet::new();
        if let Some(at) = self.policy.iter().position(|policy| !scopes.insert(policy.scope.to_string())) {
            let why = format!("policy: two policies are for {}; merge them", self.policy[at].scope);
            return fail(&["policy", &at.to_string()], &why);
        }
        if let Some(at) = self.virtual_hosts.iter().position(|host| !(1..=255).contains(&host.len())) {
            let why = format!("virtual_hosts: {:?} must be a name of 1 to 255 bytes", self.virtual_hosts[at]);
            return fail(&["virtual_hosts", &at.to_string()], &why);
        }
        let is_name =
            |host: &str| !host.is_empty() && host.bytes().all(|it| it.is_ascii_alphanumeric() || b"-._".contains(&it));
        if let Some((at, host)) = self.http_hosts.iter().enumerate().find(|(_, host)| !is_name(host)) {
            let why = format!("http_hosts: {host:?} is not a host's name; leave out any scheme, port or *");
            return fail(&["http_hosts", &at.to_string()], &why);
        }
        for (word, family) in &self.family {
            match Subject::new(word).map(|subject| subject.words().count()) {
                Err(error) => return fail(&["family", word], &format!("family: {error}")),
                Ok(2..) => {
                    let why = format!("family {word:?} has several words; name only a subject's first");
                    return fail(&["family", word], &why);
                }
                Ok(_) if family.spread == 0 => {
                    return fail(&["family", word, "spread"], &format!("family.{word}.spread must be at least 1"));
                }
                Ok(_) => {}
            }
        }
        Ok(())
    }

    pub fn spreads(&self) -> BTreeMap<String, usize> {
        self.family.iter().map(|(word, family)| (word.clone(), family.spread)).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const EXAMPLE: &str = include_str!("../../deploy/corecast.toml");

    fn error(text: &str) -> String {
        Config::parse(text.as_bytes()).unwrap_err().to_string()
    }

    #[test]
    fn the_example_file_shows_the_defaults() {
        let uncommented: Vec<_> = EXAMPLE
            .lines()
            .map(|line| line.strip_prefix('#').filter(|rest| !rest.starts_with(' ')).unwrap_or(line))
            .collect();
        let shown = Config::parse(uncommented.join("\n").as_bytes()).unwrap();
        assert_eq!((shown.spreads(), shown.policy.len()), ([("ais".into(), 2)].into(), 1));
        let limits = Limits { memory: Limits::default().memory, last_values: None, ..shown.limits };
        assert_eq!(
            Config {
                shards: None,
                definitions: None,
                anonymous: None,
                limits,
                family: BTreeMap::new(),
                policy: vec![],
                tls: None,
                cluster: Cluster { timeout: shown.cluster.timeout, ..Cluster::default() },
                ..shown
            },
            Config::default()
        );
    }

    #[test]
    fn a_file_from_windows_reads_as_a_clean_one() {
        let text = "\u{feff}listen = \"OFF\"\r\n\r\n[limits]\r\noutbox = \"1 mib\"\r\nheartbeat = \"2m\"\r\n";
        let config = Config::parse(text.as_bytes()).unwrap();
        assert_eq!(config.listen, Listen::Off);
        assert_eq!((config.limits.outbox, config.limits.heartbeat), (Some(1 << 20), Duration::from_secs(120)));
        assert!(Config::parse(b"\xff\xfes\0h\0").unwrap_err().to_string().contains("save it as UTF-8"));
    }

    #[test]
    fn an_unknown_key_is_an_error_that_suggests_the_nearest() {
        assert!(error("\nshard = 2").starts_with(r#"line 2: unknown key "shard"; did you mean "shards"?"#));
        assert!(error("[limits]\nMax-Payload = 2").contains(r#"did you mean "max_payload"?"#));
        assert!(error("foo = 1").starts_with(r#"line 1: unknown key "foo". The keys here are "#));
        assert!(error("[family.a]\nspred = 2").contains(r#"did you mean "spread"?"#));
    }

    #[test]
    fn a_bad_value_is_named_with_its_remedy() {
        assert!(error("listen = \"7400\"").contains("write host:port"));
        assert!(error("http_hosts = ['broker:7480']").contains("leave out any scheme, port"));
        assert!(error("[limits]\nheartbeat = 30").starts_with("line 2: limits.heartbeat: not a duration"));
        assert!(error("[limits]\noutbox = \"lots\"").starts_with("line 2: limits.outbox: not a size"));
        assert!(error("[limits]\nmax_payload = \"2 GiB\"").contains("1 byte to 1 GiB"));
        assert!(error("[family.\"a.b\"]\nspread = 2").contains("only a subject's first"));
        assert!(error("shards =\u{a0}2").ends_with("U+00A0 with a plain space"));
        assert!(error("busy_poll = '2s'").contains("at most 1s"));
        assert!(error("[family.a]\nspread = 0").contains("at least 1"));
        assert!(error("[family.a]\nspread = \"2\"").ends_with("write a whole number above 0"));
        assert!(error("[storage]\nsync = \"never\"").contains(r#"write "always""#));
        assert!(error("[storage]\nsegment = \"3 MiB\"").contains("power of two"));
        assert!(error("[[policy]]\nttl = \"1s\"").contains("either subjects, channels or queues"));
        assert!(error("[[policy]]\nsubjects = \"a\"\nqos = 10").contains("from 0 to 9"));
        assert!(error("[[policy]]\nchannels = \"a\"\npersistent = true").contains("use subjects"));
        assert!(error("[[policy]]\nsubjects = \"a\"\ndead_letter = \"b.*\"").contains("dead_letter: subject"));
        assert!(error(&"[[policy]]\nsubjects = \"a\"\n".repeat(2)).contains("merge them"));
    }

    #[test]
    fn every_bad_value_is_named_by_its_line_and_key() {
        for (text, start) in [
            ("\nlog_level = 'loud'", "line 2: log_level: log level"),
            ("\nlog_level = ''", "line 2: log_level: log level"),
            ("\nlog_level = info", "line 2: log_level: "),
            ("\u{feff}\r\nlog_format = 1", "line 2: log_format: "),
            ("shards = 1\nshards = 2", "line 2: shards: "),
            ("\nlimits = 1", "line 2: limits: invalid type: integer `1`; write a table"),
            ("\nbusy_poll = '2s'", "line 2: busy_poll must"),
            ("virtual_hosts = [\n'a',\n'']", "line 3: virtual_hosts: "),
            ("http_hosts = [\n'a',\n'b:1']", "line 3: http_hosts: "),
            ("\nwebsocket_origins = ['a']", "line 2: websocket_origins: "),
            ("[limits]\n\nmemory = 1", "line 3: limits.memory must"),
            ("\nstorage.segment = 3", "line 2: storage.segment must"),
            ("[family.a]\nspread = 0", "line 2: family.a.spread must"),
            ("\n[family.'a b']\nspread = 1", "line 2: family: "),
            ("[tls]\nplain = 'sometimes'", "line 2: tls.plain: "),
            ("\n[tls]\nkey = 'a'", "line 2: tls: missing field `certificate`"),
            ("[anonymous]\nread = 'a..b'", "line 2: anonymous.read: "),
            ("[[policy]]\nsubjects = 'a'\n[[policy]]\nsubjects = 'a'", "line 3: policy: two"),
            ("[[policy]]\nsubjects = 'a'\nqueue = 'yes'", "line 3: policy.queue: "),
            ("[[policy]]\nttl = '1s'\nsubjects = 'ttl..b'", "line 3: policy.subjects: "),
            (
                "[[policy]]\nsubjects = 'a'\n[[policy]]\nsubjects = 'b'\ndead_letter = '*'",
                "line 5: policy.dead_letter: ",
            ),
            ("[[policy]]\nsubjects = 'a'\nack_timeout = '0s'", "line 3: policy.ack_timeout: "),
        ] {
            assert!(error(text).starts_with(start), "{text:?}: {}", error(text));
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_error_is_one_line(text in r#"((shards|listen|\[limits\]|outbox|"a\\nb"|é)? ?=? ?(1|-1|"1s"|\[)?\n){0,4}"#) {
            if let Err(error) = Config::parse(text.as_bytes()) {
                prop_assert_eq!(error.to_string().lines().count(), 1);
            }
        }
    }
}
