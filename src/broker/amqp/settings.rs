//! What the arguments of queues, exchanges and bindings mean.
//!
//! An error is in RabbitMQ's words, which people search for.

use std::time::Duration;

use crate::config::{Overflow, Policy, QueueKind, Rules};
use crate::message::Choices;
use crate::message::amqp::{Table, Value};
use crate::store::{Exchange, Queue};

/// Ten years: the longest TTL.
pub const MAX_MILLIS: i64 = 315_360_000_000;

/// A queue's arguments.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub kind: QueueKind,
    pub rules: Rules,
    /// Whether a message that finds it full is a dead letter as well as refused.
    pub buries_refused: bool,
    pub ttl: Option<Duration>,
    pub expires: Option<Duration>,
    pub max_priority: u8,
    /// For the messages that do not say.
    pub defaults: Choices,
    pub dead_letter_exchange: Option<Box<[u8]>>,
    pub dead_letter_key: Option<Box<[u8]>>,
    pub has_single_active_consumer: bool,
}

impl Settings {
    /// Those that must be the same when a queue is declared again, beside `x-queue-type`.
    pub const NAMES: [&str; 13] = [
        "x-expires",
        "x-message-ttl",
        "x-dead-letter-exchange",
        "x-dead-letter-routing-key",
        "x-max-length",
        "x-max-length-bytes",
        "x-max-priority",
        "x-overflow",
        "x-queue-mode",
        "x-queue-version",
        "x-single-active-consumer",
        "x-queue-leader-locator",
        "x-delivery-limit",
    ];

    /// An error has the argument's name, and what is wrong with it.
    pub fn read(arguments: Table<'_>) -> Result<Self, (&'static str, String)> {
        let (mut settings, millis) = (Self::default(), |it| Duration::from_millis(it as u64));
        for name in Self::NAMES.into_iter().chain(["x-queue-type"]) {
            let Some(value) = arguments.get(name) else { continue };
            let mut read = || {
                match name {
                    "x-expires" => settings.expires = Some(millis(number(value, 1, MAX_MILLIS)?)),
                    "x-message-ttl" => settings.ttl = Some(millis(number(value, 0, MAX_MILLIS)?)),
                    "x-dead-letter-exchange" => settings.dead_letter_exchange = Some(text(value)?.into()),
                    "x-dead-letter-routing-key" => {
                        settings.dead_letter_key = Some(text(value)?.into());
                        settings.dead_letter_exchange.as_ref().ok_or("routing_key_but_no_dlx_defined")?;
                    }
                    "x-max-length" => settings.rules.max_messages = Some(number(value, 0, i64::MAX)? as u64),
                    "x-max-length-bytes" => settings.rules.max_bytes = Some(number(value, 0, i64::MAX)? as u64),
                    "x-max-priority" => {
                        let max = number(value, 0, i64::MAX)?;
                        settings.max_priority = max.try_into().map_err(|_| format!("{{max_value_exceeded,{max}}}"))?;
                    }
                    "x-overflow" => match text(value)? {
                        b"drop-head" => settings.rules.overflow = Some(Overflow::DropOldest),
                        mode @ (b"reject-publish" | b"reject-publish-dlx") => {
                            settings.rules.overflow = Some(Overflow::Refuse);
                            settings.buries_refused = mode.ends_with(b"-dlx");
                        }
                        _ => return Err("invalid_overflow".into()),
                    },
                    "x-queue-mode" if !matches!(text(value)?, b"default" | b"lazy") => {
                        return Err(format!("\"unsupported queue mode '{value}'\""));
                    }
                    "x-single-active-consumer" => {
                        settings.has_single_active_consumer = value.boolean().ok_or_else(|| unacceptable(value))?;
                    }
                    // The limit counts redeliveries, and a negative one is none.
                    "x-delivery-limit" => {
                        let limit = u32::try_from(number(value, i64::MIN, i64::MAX)?).ok();
                        settings.rules.max_deliveries = limit.and_then(|limit| limit.checked_add(1));
                    }
                    "x-queue-type" => match text(value)? {
                        b"classic" => {}
                        b"quorum" => settings.kind = QueueKind::Quorum,
                        b"stream" => {
                            return Err("\"corecast has no queue type 'stream'; use classic or quorum\"".into());
                        }
                        _ => return Err(format!("\"unsupported queue type '{value}'\"")),
                    },
                    _ => {}
                }
                Ok(())
            };
            read().map_err(|why| (name, why))?;
        }
        Ok(settings)
    }

    /// Of a queue that has been declared.
    pub fn of(queue: &Queue) -> Self {
        Self::read(queue.arguments.as_table()).unwrap_or_default()
    }

    /// Adds what a queue's ranked policies say, by RabbitMQ's rules, and then what its other policies say.
    pub(super) fn with_policies(mut self, mut ranked: Self, others: Self) -> Self {
        // A quorum queue of RabbitMQ's prefers its policy's overflow, and takes `reject-publish-dlx` for `drop-head`.
        if self.kind == QueueKind::Quorum && ranked.rules.overflow.is_some() {
            let overflow = if ranked.buries_refused { Some(Overflow::DropOldest) } else { ranked.rules.overflow };
            (self.rules.overflow, self.buries_refused, ranked.buries_refused) = (overflow, false, false);
        }
        let own = self.limited_by(ranked);
        // A limit in RabbitMQ's style comes with RabbitMQ's default, and any other with that of other policies.
        let has_limit = own.rules.max_messages.or(own.rules.max_bytes).is_some();
        let mut all = own.limited_by(others);
        all.rules.overflow.get_or_insert(if has_limit { Overflow::DropOldest } else { Overflow::Refuse });
        all
    }

    /// Takes what is left out here from `other`.
    pub(super) fn or(self, other: Self) -> Self {
        Self {
            buries_refused: if self.rules.overflow.is_some() { self.buries_refused } else { other.buries_refused },
            rules: self.rules.or(&other.rules),
            ttl: self.ttl.or(other.ttl),
            expires: self.expires.or(other.expires),
            defaults: self.defaults.or(other.defaults),
            dead_letter_exchange: self.dead_letter_exchange.or(other.dead_letter_exchange),
            dead_letter_key: self.dead_letter_key.or(other.dead_letter_key),
            ..self
        }
    }

    /// The same, but of two limits the lower holds.
    pub(super) fn limited_by(mut self, other: Self) -> Self {
        fn lower<T: Ord + Copy>(own: &mut Option<T>, other: Option<T>) {
            *own = own.iter().copied().chain(other).min();
        }
        lower(&mut self.rules.max_messages, other.rules.max_messages);
        lower(&mut self.rules.max_bytes, other.rules.max_bytes);
        lower(&mut self.rules.max_deliveries, other.rules.max_deliveries);
        lower(&mut self.ttl, other.ttl);
        lower(&mut self.expires, other.expires);
        self.or(other)
    }
}

impl From<&Policy> for Settings {
    fn from(Policy { defaults, rules, amqp, .. }: &Policy) -> Self {
        let capped = |time: Duration| time.min(Duration::from_millis(MAX_MILLIS as u64));
        Self {
            rules: Rules { dead_letter: None, ..rules.clone() },
            buries_refused: amqp.buries_refused,
            ttl: amqp.ttl.map(capped),
            expires: amqp.expires.map(capped),
            defaults: *defaults,
            dead_letter_exchange: rules.dead_letter.as_ref().map(|name| name.as_bytes().into()),
            dead_letter_key: amqp.dead_letter_key.as_ref().map(|key| key.as_bytes().into()),
            ..Self::default()
        }
    }
}

/// Gives a declaration that names no type its virtual host's default, if a queue of that type can be so declared.
///
/// An `existing` queue that has no type is older than the default, and its clients may go on declaring it as they did.
pub fn give_default_type(wanted: &mut Queue, default: QueueKind, existing: Option<&Queue>) {
    let has_type = |queue: &Queue| queue.arguments.as_table().get("x-queue-type").is_some();
    let can_be_quorum = wanted.is_durable && !wanted.is_auto_delete && wanted.connection.is_none();
    if default == QueueKind::Quorum && can_be_quorum && !has_type(wanted) && existing.is_none_or(has_type) {
        wanted.arguments = std::mem::take(&mut wanted.arguments).with_text("x-queue-type", "quorum");
    }
}

fn number(value: Value<'_>, min: i64, max: i64) -> Result<i64, String> {
    match value.integer().ok_or_else(|| format!("\"expected integer, got {}\"", value.type_name()))? {
        0 if min > 0 => Err("{value_zero,0}".into()),
        number if number < min => Err(format!("{{value_negative,{number}}}")),
        number if number > max => Err(format!("{{value_too_large,{number}}}")),
        number => Ok(number),
    }
}

/// It is to be a name, which has at most 255 bytes.
fn text(value: Value<'_>) -> Result<&[u8], String> {
    let text = value.text().ok_or_else(|| unacceptable(value))?;
    if text.len() <= 255 { Ok(text) } else { Err("{value_too_long,255}".into()) }
}

fn unacceptable(value: Value<'_>) -> String {
    format!("{{unacceptable_type,{}}}", value.type_name())
}

/// Where an exchange sends what it cannot route.
pub fn alternate_of(exchange: &Exchange) -> Option<Value<'_>> {
    exchange.arguments.as_table().get("alternate-exchange")
}

/// How a binding of a headers exchange compares its arguments with a message's headers.
#[derive(Clone, Copy, Default)]
pub struct Matching {
    is_any: bool,
    /// Whether arguments that start with `x-` count.
    with_x: bool,
}

impl Matching {
    pub fn read(arguments: Table<'_>) -> Result<Self, String> {
        let Some(value) = arguments.get("x-match") else { return Ok(Self::default()) };
        match value.text() {
            Some(text @ (b"all" | b"any" | b"all-with-x" | b"any-with-x")) => {
                Ok(Self { is_any: text.starts_with(b"any"), with_x: text.ends_with(b"-x") })
            }
            Some(_) => Err(format!(
                "Invalid x-match field value <<\"{value}\">>; expected all, any, all-with-x, or any-with-x"
            )),
            None => Err(format!("Invalid x-match field type {} (value {value}); expected longstr", value.type_name())),
        }
    }

    /// `headers` are in the order of their names.
    pub(super) fn matches(self, arguments: Table<'_>, headers: &[(&[u8], Value<'_>)]) -> bool {
        let counts = |name: &[u8]| name != b"x-match" && (self.with_x || !name.starts_with(b"x-"));
        let mut results = arguments.iter().filter(|(name, _)| counts(name)).map(|(name, wanted)| {
            let found = headers.binary_search_by_key(&name, |header| header.0);
            found.is_ok_and(|index| wanted.is_void() || wanted.is_like(headers[index].1))
        });
        if self.is_any { results.any(|is_met| is_met) } else { results.all(|is_met| is_met) }
    }
}
