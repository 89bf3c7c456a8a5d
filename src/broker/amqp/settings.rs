//! What the arguments of queues, exchanges and bindings mean.
//!
//! An error is in RabbitMQ's words, which people search for.

use std::time::Duration;

use crate::config::{Overflow, Rules};
use crate::message::Choices;
use crate::message::amqp::{Table, Value};
use crate::store::{Exchange, Queue};

/// Ten years: the longest TTL.
pub const MAX_MILLIS: i64 = 315_360_000_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum QueueKind {
    #[default]
    Classic,
    /// It makes every message persistent.
    Quorum,
}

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

    /// Adds what policies say. Of two limits the lower holds, and otherwise the argument.
    pub fn with_policy(self, (defaults, policy): (Choices, Rules)) -> Self {
        fn lower<T: Ord>(own: Option<T>, other: Option<T>) -> Option<T> {
            own.into_iter().chain(other).min()
        }
        let own = &self.rules;
        // A client that sets a limit expects RabbitMQ's default, and an operator that of other policies.
        let usual = if own.max_messages.or(own.max_bytes).is_some() { Overflow::DropOldest } else { Overflow::Refuse };
        let rules = Rules {
            max_messages: lower(own.max_messages, policy.max_messages),
            max_bytes: lower(own.max_bytes, policy.max_bytes),
            max_deliveries: lower(own.max_deliveries, policy.max_deliveries),
            overflow: own.overflow.or(policy.overflow).or(Some(usual)),
            ..Rules::default()
        };
        let dead_letter_exchange = self.dead_letter_exchange.or(policy.dead_letter.map(|it| it.as_bytes().into()));
        Self { rules, defaults, dead_letter_exchange, ttl: lower(self.ttl, defaults.ttl()), ..self }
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
