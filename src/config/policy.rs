//! A `[[policy]]` of the config file: defaults for some addresses' messages, and rules for their backlogs.

use std::fmt;
use std::num::{NonZeroU32, NonZeroU64};
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use serde::ser::Error;
use serde::{Deserialize, Serialize, Serializer};

use super::values::{put_duration, put_level, some_duration, some_level, some_size};
use crate::access::NamePattern;
use crate::address::{Address, Channel, ChannelSet, Filter, Pattern, Subject};
use crate::message::{Choices, Level};

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Written")]
pub struct Policy {
    pub scope: Scope,
    pub defaults: Choices,
    /// Whether every new subscriber gets the last values, asked for or not.
    pub last_values: Option<bool>,
    /// Whether every publish is refused.
    pub disabled: Option<bool>,
    /// The bytes of the only addresses that may be published to.
    pub declared: Option<Arc<HashSet<Box<[u8]>>>>,
    pub rules: Rules,
    written: Box<Written>,
}

/// With the keys that it was written with.
impl Serialize for Policy {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let keys = serde_json::to_value(&self.written).map_err(S::Error::custom)?;
        out.collect_map(keys.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()))
    }
}

/// What a policy is for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Scope {
    Addresses(Filter),
    /// AMQP queues, in one virtual host or in all.
    Queues(NamePattern, Option<String>),
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Addresses(Filter::Subjects(pattern)) => pattern.fmt(f),
            Self::Addresses(Filter::Channels(set)) => write!(f, "the channels {set}"),
            Self::Queues(pattern, None) => write!(f, "the queues {:?}", pattern.as_str()),
            Self::Queues(pattern, Some(host)) => write!(f, "the queues {:?} in {host:?}", pattern.as_str()),
        }
    }
}

/// What is left out has no limit.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rules {
    /// Of the messages that wait, on one shard.
    pub max_messages: Option<u64>,
    pub max_bytes: Option<u64>,
    pub overflow: Option<Overflow>,
    pub max_deliveries: Option<u32>,
    pub ack_timeout: Option<Duration>,
    pub dead_letter: Option<Arc<str>>,
    /// Whether subscribers that cannot acknowledge may take any of a subject's queue messages.
    pub auto_ack: Option<bool>,
}

/// What a full backlog does with another message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Overflow {
    Refuse,
    DropOldest,
}

impl Rules {
    /// Takes what is left out here from `general`.
    pub fn or(self, general: &Self) -> Self {
        Self {
            max_messages: self.max_messages.or(general.max_messages),
            max_bytes: self.max_bytes.or(general.max_bytes),
            overflow: self.overflow.or(general.overflow),
            max_deliveries: self.max_deliveries.or(general.max_deliveries),
            ack_timeout: self.ack_timeout.or(general.ack_timeout),
            dead_letter: self.dead_letter.or_else(|| general.dead_letter.clone()),
            auto_ack: self.auto_ack.or(general.auto_ack),
        }
    }

    /// Whether a backlog may have this much waiting.
    #[inline]
    pub fn allow(&self, messages: u64, bytes: u64) -> bool {
        self.max_messages.is_none_or(|max| messages <= max) && self.max_bytes.is_none_or(|max| bytes <= max)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
struct Written {
    subjects: Option<String>,
    channels: Option<String>,
    queues: Option<NamePattern>,
    virtual_host: Option<String>,
    queue: Option<bool>,
    persistent: Option<bool>,
    latest: Option<bool>,
    last_values: Option<bool>,
    disabled: Option<bool>,
    declared: Option<Vec<String>>,
    #[serde(deserialize_with = "some_level", serialize_with = "put_level")]
    qos: Option<Level>,
    #[serde(deserialize_with = "some_level", serialize_with = "put_level")]
    priority: Option<Level>,
    #[serde(deserialize_with = "some_duration", serialize_with = "put_duration")]
    ttl: Option<Duration>,
    max_messages: Option<NonZeroU64>,
    #[serde(deserialize_with = "some_size")]
    max_bytes: Option<usize>,
    overflow: Option<Overflow>,
    max_deliveries: Option<NonZeroU32>,
    #[serde(deserialize_with = "some_duration", serialize_with = "put_duration")]
    ack_timeout: Option<Duration>,
    dead_letter: Option<String>,
    auto_ack: Option<bool>,
}

fn read_declared(filter: &Filter, text: &str) -> Result<Box<[u8]>, String> {
    let address = match filter {
        Filter::Subjects(_) => Subject::escaped(text).map(Address::from).map_err(|error| error.to_string()),
        Filter::Channels(_) => text.parse::<Channel>().map(Address::from).map_err(|error| error.to_string()),
    };
    match address.map_err(|error| format!("declared: {error}"))? {
        address if filter.matches(address) => Ok(address.as_bytes().into()),
        _ => Err(format!("declared: {text:?} is not in {filter}; write each address in full")),
    }
}

impl TryFrom<Written> for Policy {
    type Error = String;

    fn try_from(written: Written) -> Result<Self, String> {
        let addresses = |filter: Result<Filter, String>| filter.map(Scope::Addresses);
        let scope = match (&written.subjects, &written.channels, &written.queues) {
            (_, _, None) if written.virtual_host.is_some() => {
                Err("virtual_host is only for queues; leave it out".into())
            }
            (Some(pattern), None, None) => {
                addresses(Pattern::new(pattern).map(Into::into).map_err(|it| it.to_string()))
            }
            (None, Some(set), None) => {
                addresses(set.parse::<ChannelSet>().map(Into::into).map_err(|it| it.to_string()))
            }
            (None, None, Some(pattern)) => Ok(Scope::Queues(pattern.clone(), written.virtual_host.clone())),
            _ => Err("a policy needs either subjects, channels or queues; give it one of the three".into()),
        }?;
        match (&written.dead_letter, &scope) {
            (Some(exchange), Scope::Queues(..))
                if exchange.len() > 255 || ["amq.subjects", "amq.channels"].contains(&&**exchange) =>
            {
                return Err("dead_letter: name an exchange, other than a bridge, in at most 255 bytes".into());
            }
            (Some(subject), Scope::Addresses(_)) => {
                _ = Subject::new(subject).map_err(|error| format!("dead_letter: {error}"))?
            }
            _ => {}
        }
        if written.ack_timeout.is_some_and(|timeout| timeout < Duration::from_millis(1)) {
            return Err("an ack_timeout must be at least 1ms; leave it out to have none".into());
        }
        let defaults = Choices::default()
            .maybe(Choices::with_queue, written.queue)
            .maybe(Choices::with_persistent, written.persistent)
            .maybe(Choices::with_latest, written.latest)
            .maybe(Choices::with_qos, written.qos)
            .maybe(Choices::with_priority, written.priority)
            .maybe(Choices::with_ttl, written.ttl);
        let rules = Rules {
            max_messages: written.max_messages.map(Into::into),
            max_bytes: written.max_bytes.map(|bytes| bytes as u64),
            overflow: written.overflow,
            max_deliveries: written.max_deliveries.map(Into::into),
            ack_timeout: written.ack_timeout,
            dead_letter: written.dead_letter.as_deref().map(Into::into),
            auto_ack: written.auto_ack,
        };
        if written.channels.is_some() && (defaults.is_queue() || defaults.is_persistent() || rules != Rules::default())
        {
            return Err("channels have no backlogs, and nothing on them is persistent; use subjects".into());
        }
        let is_for_subjects =
            [written.queue, written.latest, written.last_values, written.auto_ack].iter().any(Option::is_some);
        if written.queues.is_some() && (is_for_subjects || written.qos.is_some() || written.ack_timeout.is_some()) {
            return Err(
                "queue, latest, last_values, qos, ack_timeout and auto_ack mean nothing for AMQP queues; leave them out"
                    .into(),
            );
        }
        let declared = match (&scope, &written.declared) {
            (Scope::Addresses(filter), Some(all)) => {
                Some(Arc::new(all.iter().map(|text| read_declared(filter, text)).collect::<Result<_, _>>()?))
            }
            (Scope::Queues(..), declared) if declared.is_some() || written.disabled.is_some() => {
                return Err("declared and disabled are only for subjects and channels; leave them out".into());
            }
            _ => None,
        };
        Ok(Self {
            scope,
            defaults,
            disabled: written.disabled,
            declared,
            last_values: written.last_values,
            rules,
            written: Box::new(written),
        })
    }
}
