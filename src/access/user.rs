//! A user and its rights, as the catalog stores them.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroUsize;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{AccessList, NamePattern, PasswordHash, TopicPatterns, Topics};

/// An account. The default value has no rights.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct User {
    pub name: Arc<str>,
    /// Without a hash, nobody can log in as this user.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub password_hash: Option<PasswordHash>,
    pub admin: bool,
    /// Whether the user may inspect the broker over HTTP. A monitor cannot see messages there, or change anything.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub monitor: bool,
    /// Whether the user may change, purge and delete the streams that others have made.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub manage_streams: bool,
    pub disabled: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_connections: Option<NonZeroUsize>,
    pub read: AccessList,
    pub write: AccessList,
    /// The AMQP rights by virtual host, or for [`User::EVERY_HOST`]. The user may open no other host.
    pub amqp: BTreeMap<String, Arc<Patterns>>,
    /// The topic permissions, keyed as `amqp` is. They are a separate field so that a change to `amqp` keeps them.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub topics: BTreeMap<String, Topics>,
}

/// For each of RabbitMQ's three rights, the names of the exchanges and queues that a user has it for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Patterns {
    pub configure: NamePattern,
    pub write: NamePattern,
    pub read: NamePattern,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Right {
    Configure,
    Write,
    Read,
}

impl User {
    /// The user that a client on the broker's machine logs in as, until there is an administrator.
    pub const GUEST: &str = "guest";
    /// The user that a client without a password logs in as, if the config file allows that.
    pub const ANONYMOUS: &str = "anonymous";
    pub const EVERY_HOST: &str = "*";
    pub const MAX_NAME_BYTES: usize = 255;

    /// Makes a user with empty lists, who may use the bridge from AMQP with server-named queues.
    pub fn new(name: &str) -> Self {
        let amqp = [("/".into(), Patterns::all(r"^amq\.gen-"))].into();
        Self { name: name.into(), amqp, ..Self::default() }
    }

    /// Makes a user with every right.
    pub fn administrator(name: &str) -> Self {
        let (read, write) = (AccessList::everything(), AccessList::everything());
        let amqp = [(Self::EVERY_HOST.into(), Patterns::all(".*"))].into();
        Self { name: name.into(), admin: true, read, write, amqp, ..Self::default() }
    }

    /// Checks that a stored user may have this name.
    pub fn check_name(name: &str) -> Result<(), &'static str> {
        if name == Self::ANONYMOUS {
            return Err("the name anonymous is kept for clients without a password; choose another");
        }
        // HTTP's Basic scheme ends a name at its first colon.
        let is_clean = name.trim() == name && !name.contains(|it: char| it.is_control() || it == ':');
        if !is_clean || !(1..=Self::MAX_NAME_BYTES).contains(&name.len()) {
            return Err("a user's name must be 1 to 255 bytes, with no colon, control character or outer blank");
        }
        Ok(())
    }

    pub fn can_administer(&self) -> bool {
        self.admin && !self.disabled && self.password_hash.is_some()
    }

    pub fn may_monitor(&self) -> bool {
        self.admin || self.monitor
    }

    pub fn patterns(&self, host: &str) -> Option<&Arc<Patterns>> {
        self.amqp.get(host).or_else(|| self.amqp.get(Self::EVERY_HOST))
    }

    pub fn topic_patterns(&self, host: &str, exchange: &str) -> Option<&TopicPatterns> {
        [host, Self::EVERY_HOST].into_iter().find_map(|host| self.topics.get(host)?.get(exchange))
    }
}

impl Patterns {
    fn all(regex: &str) -> Arc<Self> {
        let pattern = NamePattern::try_from(regex.to_owned()).expect("it is a regular expression");
        Arc::new(Self { configure: pattern.clone(), write: pattern.clone(), read: pattern })
    }

    pub fn of(&self, right: Right) -> &NamePattern {
        match right {
            Right::Configure => &self.configure,
            Right::Write => &self.write,
            Right::Read => &self.read,
        }
    }
}

impl fmt::Display for Right {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Configure => "configure",
            Self::Write => "write",
            Self::Read => "read",
        })
    }
}
