//! Reads, checks and writes one policy: defaults for some addresses' messages, and rules for their backlogs. Choosing
//! the policies that apply to an address is left to the broker.

use std::cmp::Ordering;
use std::fmt;
use std::num::{NonZeroU32, NonZeroUsize};
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use serde::ser::Error;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::Number;
use utoipa::openapi::schema::{SchemaType, Type};
use utoipa::openapi::{ObjectBuilder, RefOr, Schema};
use utoipa::{PartialSchema, ToSchema};

use super::amqp_policy::{AmqpRules, AmqpScope, QueueKind, Rank, Target};
use super::values::{put_duration, put_durations, put_level, some_duration, some_durations, some_level, some_size};
use crate::access::NamePattern;
use crate::address::{Address, Channel, ChannelSet, Filter, Pattern, Subject};
use crate::message::{Choices, Headers, Level, MAX_DELAY};

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "PolicyKeys")]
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
    pub amqp: AmqpRules,
    /// Of the policies with a rank that match a queue or an exchange, only the highest applies, as in RabbitMQ.
    pub rank: Option<Rank>,
    written: Box<PolicyKeys>,
}

impl Policy {
    /// Of two policies that are otherwise equal, the one with the lower order wins.
    pub fn order(&self) -> i32 {
        self.written.order.unwrap_or_default()
    }

    pub fn with_order(mut self, order: i32) -> Self {
        self.written.order = Some(order).filter(|&order| order != 0);
        self
    }

    /// Orders policies with the highest rank first, those that have none last, and equals by their order.
    pub fn precedence(&self, other: &Self) -> Ordering {
        let by_rank = match (&self.rank, &other.rank) {
            (Some(own), Some(other)) => own.precedence(other),
            (own, other) => own.is_none().cmp(&other.is_none()),
        };
        by_rank.then(self.order().cmp(&other.order()))
    }

    /// Returns a policy with the same scope and rank and no settings. It keeps the policies of lower ranks from what it
    /// matches.
    pub fn without_settings(&self) -> Self {
        let keys = *self.written.clone();
        let written = PolicyKeys {
            subjects: keys.subjects,
            channels: keys.channels,
            queues: keys.queues,
            exchanges: keys.exchanges,
            virtual_host: keys.virtual_host,
            queue_type: keys.queue_type,
            operator: keys.operator,
            rank: keys.rank,
            order: keys.order,
            name: keys.name,
            ..PolicyKeys::default()
        };
        written.try_into().expect("a policy needs no settings")
    }

    /// Returns this policy with each limit that it has raised so far that no backlog reaches it.
    ///
    /// Taking the limits out instead would let those of another policy act.
    pub fn with_limits_lifted(&self) -> Self {
        const TEN_YEARS: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
        let mut keys = *self.written.clone();
        keys.max_messages = keys.max_messages.and(Some(i64::MAX as u64));
        keys.max_bytes = keys.max_bytes.and(Some(isize::MAX as usize));
        keys.max_deliveries = keys.max_deliveries.and(NonZeroU32::new(i32::MAX as u32));
        // A subject's TTL is only a default for new messages, and drops none that waits.
        if matches!(self.scope, Scope::Amqp(_)) {
            (keys.ttl, keys.expires) = (keys.ttl.and(Some(TEN_YEARS)), keys.expires.and(Some(TEN_YEARS)));
        }
        keys.try_into().expect("a higher limit is as valid as a lower one")
    }
}

/// A policy is serialised with just the keys that it was written with.
impl Serialize for Policy {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let keys = serde_json::to_value(&self.written).map_err(S::Error::custom)?;
        out.collect_map(keys.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()))
    }
}

impl PartialSchema for Policy {
    fn schema() -> RefOr<Schema> {
        PolicyKeys::schema()
    }
}

impl ToSchema for Policy {
    fn schemas(schemas: &mut Vec<(String, RefOr<Schema>)>) {
        PolicyKeys::schemas(schemas);
    }
}

/// What a policy is for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Scope {
    Addresses(Filter),
    Amqp(AmqpScope),
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Addresses(Filter::Subjects(pattern)) => pattern.fmt(f),
            Self::Addresses(Filter::Channels(set)) => write!(f, "the channels {set}"),
            Self::Amqp(scope) => scope.fmt(f),
        }
    }
}

/// The rules for a backlog. A limit that is `None` does not apply.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rules {
    /// The most messages that may wait, on one shard.
    pub max_messages: Option<u64>,
    pub max_bytes: Option<u64>,
    pub overflow: Option<Overflow>,
    pub max_deliveries: Option<u32>,
    pub ack_timeout: Option<Duration>,
    pub dead_letter: Option<Arc<str>>,
    /// Whether subscribers that cannot acknowledge may take any of a subject's queue messages.
    pub auto_ack: Option<bool>,
    /// How long a message waits after its first failed delivery, its second, and so on. The last one repeats.
    pub retry_delays: Option<Arc<[Duration]>>,
    /// Where the order key is of a message that names none itself.
    pub order_by: Option<OrderBy>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum OrderBy {
    Header(Arc<str>),
    /// The key is the subject's word with this number, from 1.
    Word(NonZeroUsize),
}

/// What a full backlog does with another message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Overflow {
    Refuse,
    DropOldest,
}

impl Rules {
    /// Fills in the rules that are left out here from `general`.
    pub fn or(self, general: &Self) -> Self {
        Self {
            max_messages: self.max_messages.or(general.max_messages),
            max_bytes: self.max_bytes.or(general.max_bytes),
            overflow: self.overflow.or(general.overflow),
            max_deliveries: self.max_deliveries.or(general.max_deliveries),
            ack_timeout: self.ack_timeout.or(general.ack_timeout),
            dead_letter: self.dead_letter.or_else(|| general.dead_letter.clone()),
            auto_ack: self.auto_ack.or(general.auto_ack),
            retry_delays: self.retry_delays.or_else(|| general.retry_delays.clone()),
            order_by: self.order_by.or_else(|| general.order_by.clone()),
        }
    }

    /// Gives how long a message waits after this many failed deliveries.
    pub fn retry_delay(&self, deliveries: u32) -> Option<Duration> {
        let delays = self.retry_delays.as_deref()?;
        delays.get(deliveries.saturating_sub(1) as usize).or(delays.last()).copied()
    }

    #[inline]
    pub fn order_header(&self) -> Option<&str> {
        if let Some(OrderBy::Header(name)) = &self.order_by { Some(name) } else { None }
    }

    /// Returns whether a backlog may have this much waiting.
    #[inline]
    pub fn allow(&self, messages: u64, bytes: u64) -> bool {
        self.max_messages.is_none_or(|max| messages <= max) && self.max_bytes.is_none_or(|max| bytes <= max)
    }
}

/// The keys of a policy. It needs one of subjects, channels, queues and exchanges. docs/delivery.md explains the keys.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct PolicyKeys {
    subjects: Option<String>,
    channels: Option<String>,
    #[schema(value_type = Option<String>)]
    queues: Option<NamePattern>,
    #[schema(value_type = Option<String>)]
    exchanges: Option<NamePattern>,
    virtual_host: Option<String>,
    queue_type: Option<QueueKind>,
    operator: Option<bool>,
    #[schema(value_type = Option<f64>)]
    rank: Option<Number>,
    order: Option<i32>,
    name: Option<String>,
    queue: Option<bool>,
    persistent: Option<bool>,
    latest: Option<bool>,
    last_values: Option<bool>,
    disabled: Option<bool>,
    declared: Option<Vec<String>>,
    #[serde(default, deserialize_with = "some_level", serialize_with = "put_level")]
    #[schema(value_type = u8, maximum = 9)]
    qos: Option<Level>,
    #[serde(default, deserialize_with = "some_level", serialize_with = "put_level")]
    #[schema(value_type = u8, maximum = 9)]
    priority: Option<Level>,
    #[serde(default, deserialize_with = "some_duration", serialize_with = "put_duration")]
    #[schema(value_type = String, examples("30s"))]
    ttl: Option<Duration>,
    max_messages: Option<u64>,
    #[serde(default, deserialize_with = "some_size")]
    #[schema(schema_with = size_schema)]
    max_bytes: Option<usize>,
    overflow: Option<Overflow>,
    #[schema(value_type = Option<u32>, minimum = 1)]
    max_deliveries: Option<NonZeroU32>,
    #[serde(default, deserialize_with = "some_duration", serialize_with = "put_duration")]
    #[schema(value_type = String, examples("30s"))]
    ack_timeout: Option<Duration>,
    #[serde(default, deserialize_with = "some_durations", serialize_with = "put_durations")]
    #[schema(value_type = Option<Vec<String>>, examples(json!(["1s", "10s", "1m"])))]
    retry_delays: Option<Vec<Duration>>,
    order_header: Option<String>,
    #[schema(value_type = Option<u32>, minimum = 1)]
    order_word: Option<NonZeroUsize>,
    dead_letter: Option<String>,
    auto_ack: Option<bool>,
    dead_letter_key: Option<String>,
    dead_letter_refused: Option<bool>,
    #[serde(default, deserialize_with = "some_duration", serialize_with = "put_duration")]
    #[schema(value_type = String, examples("30s"))]
    expires: Option<Duration>,
    #[serde(default, deserialize_with = "some_duration", serialize_with = "put_duration")]
    #[schema(value_type = String, examples("7days"))]
    max_age: Option<Duration>,
    alternate_exchange: Option<String>,
}

fn size_schema() -> ObjectBuilder {
    ObjectBuilder::new().schema_type(SchemaType::from_iter([Type::Integer, Type::String])).examples(["10 GiB"])
}

impl PolicyKeys {
    fn amqp_scope(&self, target: Target, pattern: &NamePattern) -> Scope {
        let (host, is_operator) = (self.virtual_host.clone(), self.operator == Some(true));
        Scope::Amqp(AmqpScope { target, pattern: pattern.clone(), host, is_operator })
    }

    /// Returns the rank, which operator policies and those for exchanges have even if none is written.
    fn rank(&self) -> Option<Rank> {
        let is_ranked = self.operator == Some(true) || self.exchanges.is_some();
        let number = self.rank.clone().or_else(|| is_ranked.then(|| 0.into()))?;
        Some(Rank { number, name: self.name.clone() })
    }

    fn order_by(&self) -> Result<Option<OrderBy>, String> {
        match (&self.order_header, self.order_word) {
            (Some(_), Some(_)) => Err("order_header and order_word both name the order key; leave one out".into()),
            (_, Some(_)) if self.queues.is_some() => Err("order_word is only for subjects; use order_header".into()),
            (Some(name), _) => match Headers::new().append(name, "") {
                Ok(()) => Ok(Some(OrderBy::Header(name.as_str().into()))),
                Err(error) => Err(format!("order_header: {error}")),
            },
            (None, word) => Ok(word.map(OrderBy::Word)),
        }
    }

    /// Whether it has no setting that a stream queue lacks.
    fn fits_streams(&self) -> bool {
        let Self { queues, virtual_host, queue_type, operator, rank, order, name, max_bytes, max_age, .. } =
            self.clone();
        *self
            == Self {
                queues,
                virtual_host,
                queue_type,
                operator,
                rank,
                order,
                name,
                max_bytes,
                max_age,
                ..Self::default()
            }
    }

    fn amqp_rules(&self) -> Result<AmqpRules, String> {
        let for_queues = [
            ("queue_type", self.queue_type.is_some()),
            ("operator", self.operator.is_some()),
            ("expires", self.expires.is_some()),
            ("dead_letter_key", self.dead_letter_key.is_some()),
            ("dead_letter_refused", self.dead_letter_refused.is_some()),
            ("a max_messages of 0", self.max_messages == Some(0)),
            ("rank", self.rank.is_some() && self.exchanges.is_none()),
        ];
        if let Some((key, _)) = for_queues.iter().find(|(_, is_given)| *is_given && self.queues.is_none()) {
            return Err(format!("{key} is only for AMQP queues; leave it out"));
        }
        let Self { exchanges, virtual_host, rank, order, name, alternate_exchange, .. } = self.clone();
        let for_exchanges = Self { exchanges, virtual_host, rank, order, name, alternate_exchange, ..Self::default() };
        let (dead_letters_refused, is_for_streams) =
            (self.dead_letter_refused == Some(true), self.queue_type == Some(QueueKind::Stream));
        let faults = [
            (
                self.max_age.is_some() && !is_for_streams,
                "max_age is only for stream queues; add queue_type = \"stream\"",
            ),
            (
                self.max_age.is_some_and(|age| age.is_zero()),
                "max_age must be above 0; leave it out to keep messages for ever",
            ),
            (
                is_for_streams && !self.fits_streams(),
                "the only settings for stream queues are max_age and max_bytes; leave the others out",
            ),
            (
                self.exchanges.is_some() && *self != for_exchanges,
                "the only setting for exchanges is alternate_exchange; leave the others out",
            ),
            (
                self.exchanges.is_none() && self.alternate_exchange.is_some(),
                "alternate_exchange is only for exchanges; leave it out",
            ),
            (
                self.alternate_exchange.as_deref().is_some_and(|name| !may_pass_on_to(name)),
                "alternate_exchange: name an exchange, other than a bridge, in at most 255 bytes",
            ),
            (
                self.name.is_some() && self.rank().is_none(),
                "only a policy with a rank has a name; give it a rank, or leave the name out",
            ),
            (
                self.dead_letter_key.as_ref().is_some_and(|key| key.len() > 255),
                "dead_letter_key has more than 255 bytes; shorten it",
            ),
            (
                dead_letters_refused && self.overflow != Some(Overflow::Refuse),
                "dead_letter_refused needs overflow = \"refuse\"; add that",
            ),
            (
                self.expires.is_some_and(|time| time < Duration::from_millis(1)),
                "expires must be at least 1ms; leave it out to keep the queue",
            ),
        ];
        if let Some((_, why)) = faults.into_iter().find(|(is_faulty, _)| *is_faulty) {
            return Err(why.into());
        }
        Ok(AmqpRules {
            ttl: self.ttl,
            expires: self.expires,
            max_age: self.max_age,
            dead_letter_key: self.dead_letter_key.clone(),
            dead_letters_refused,
            alternate_exchange: for_exchanges.alternate_exchange,
        })
    }
}

/// Returns whether the broker may send dead or unroutable messages to an exchange of this name.
fn may_pass_on_to(exchange: &str) -> bool {
    exchange.len() <= 255 && !["amq.subjects", "amq.channels"].contains(&exchange)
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

impl Policy {
    /// Whether it may apply to a stream queue, where a limit removes messages.
    ///
    /// One with a rank does so as on RabbitMQ, unless it has other settings too. Any other must name stream queues.
    pub fn is_for_streams(&self) -> bool {
        self.written.queue_type == Some(QueueKind::Stream) || self.rank.is_some() && self.written.fits_streams()
    }
}

impl TryFrom<PolicyKeys> for Policy {
    type Error = String;

    fn try_from(written: PolicyKeys) -> Result<Self, String> {
        let addresses = |filter: Result<Filter, String>| filter.map(Scope::Addresses);
        let scope = match (&written.subjects, &written.channels, &written.queues, &written.exchanges) {
            (_, _, None, None) if written.virtual_host.is_some() => {
                Err("virtual_host is only for queues and exchanges; leave it out".into())
            }
            (Some(pattern), None, None, None) => {
                addresses(Pattern::new(pattern).map(Into::into).map_err(|it| it.to_string()))
            }
            (None, Some(set), None, None) => {
                addresses(set.parse::<ChannelSet>().map(Into::into).map_err(|it| it.to_string()))
            }
            (None, None, Some(pattern), None) => Ok(written.amqp_scope(Target::Queues(written.queue_type), pattern)),
            (None, None, None, Some(pattern)) => Ok(written.amqp_scope(Target::Exchanges, pattern)),
            _ => {
                Err("a policy needs either subjects, channels or queues, or else exchanges; give it one of the four"
                    .into())
            }
        }?;
        let amqp = written.amqp_rules()?;
        match (&written.dead_letter, &scope) {
            (Some(exchange), Scope::Amqp(_)) if !may_pass_on_to(exchange) => {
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
        if written.retry_delays.as_ref().is_some_and(|all| all.len() > 100 || all.iter().any(|&it| it > MAX_DELAY)) {
            return Err(
                "retry_delays may have up to 100 delays, of at most 3,650 days each; the last one repeats".into()
            );
        }
        let defaults = Choices::default()
            .maybe(Choices::with_queue, written.queue)
            .maybe(Choices::with_persistent, written.persistent)
            .maybe(Choices::with_latest, written.latest)
            .maybe(Choices::with_qos, written.qos)
            .maybe(Choices::with_priority, written.priority)
            .maybe(Choices::with_ttl, written.ttl);
        let rules = Rules {
            max_messages: written.max_messages,
            max_bytes: written.max_bytes.map(|bytes| bytes as u64),
            overflow: written.overflow,
            max_deliveries: written.max_deliveries.map(Into::into),
            ack_timeout: written.ack_timeout,
            dead_letter: written.dead_letter.as_deref().map(Into::into),
            auto_ack: written.auto_ack,
            retry_delays: written.retry_delays.as_deref().map(Into::into),
            order_by: written.order_by()?,
        };
        if written.channels.is_some() && (defaults.is_queue() || defaults.is_persistent() || rules != Rules::default())
        {
            return Err("channels have no backlogs, and nothing on them is persistent; use subjects".into());
        }
        let is_for_subjects =
            [written.queue, written.latest, written.last_values, written.auto_ack].iter().any(Option::is_some);
        if written.queues.is_some() && (is_for_subjects || written.qos.is_some()) {
            return Err(
                "queue, latest, last_values, qos and auto_ack mean nothing for AMQP queues; leave them out".into()
            );
        }
        let declared = match (&scope, &written.declared) {
            (Scope::Addresses(filter), Some(all)) => {
                Some(Arc::new(all.iter().map(|text| read_declared(filter, text)).collect::<Result<_, _>>()?))
            }
            (Scope::Amqp(_), declared) if declared.is_some() || written.disabled.is_some() => {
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
            amqp,
            rank: written.rank(),
            written: Box::new(written),
        })
    }
}
