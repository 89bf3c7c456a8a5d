//! What the arguments of queues, exchanges and bindings mean.
//!
//! An error is in RabbitMQ's words, which people search for.

use std::time::Duration;

use super::definition::Queue;
use super::stream_arguments::{STREAM_ARGUMENTS, read_age};
use crate::catalog::queue_config::{MAX_MILLIS, QueueConfig};
use crate::config::{Overflow, QueueKind};
use crate::message::amqp::{Table, Value};

/// These arguments must be the same when a queue is declared again, beside `x-queue-type`.
pub const QUEUE_ARGUMENTS: [&str; 14] = [
    "x-max-age",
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
pub fn read_arguments(arguments: Table<'_>) -> Result<QueueConfig, (&'static str, String)> {
    let mut config = QueueConfig::default();
    for name in ["x-queue-type"].into_iter().chain(QUEUE_ARGUMENTS) {
        let Some(value) = arguments.get(name) else { continue };
        if config.kind == QueueKind::Stream && !STREAM_ARGUMENTS.contains(&name) {
            return Err((name, "a queue of type rabbit_stream_queue has no such argument".into()));
        }
        read_argument(&mut config, name, value).map_err(|why| (name, why))?;
    }
    // As on RabbitMQ, the strategy counts only for a quorum queue that refuses what it has no room for.
    config.keeps_unroutable = arguments.get("x-dead-letter-strategy").and_then(Value::text) == Some(b"at-least-once")
        && (config.kind, config.rules.overflow) == (QueueKind::Quorum, Some(Overflow::Refuse));
    // A stored queue may have any value here, and must not lose its other arguments for that.
    config.rules.ack_timeout = read_timeout(arguments).ok().flatten().filter(|_| config.kind != QueueKind::Stream);
    Ok(config)
}

/// Reads `x-consumer-timeout`. Clients turn it off with a huge number, so no number is too large.
pub fn read_timeout(arguments: Table<'_>) -> Result<Option<Duration>, (&'static str, String)> {
    const NAME: &str = "x-consumer-timeout";
    let Some(value) = arguments.get(NAME) else { return Ok(None) };
    let millis = number(value, 1, i64::MAX).map_err(|why| (NAME, why + "; give milliseconds, or leave it out"))?;
    Ok(Some(Duration::from_millis(millis.min(MAX_MILLIS) as u64)))
}

fn read_argument(config: &mut QueueConfig, name: &str, value: Value<'_>) -> Result<(), String> {
    let millis = |it| Duration::from_millis(it as u64);
    match name {
        "x-expires" => config.expires = Some(millis(number(value, 1, MAX_MILLIS)?)),
        "x-message-ttl" => config.ttl = Some(millis(number(value, 0, MAX_MILLIS)?)),
        "x-dead-letter-exchange" => config.dead_letter_exchange = Some(text(value)?.into()),
        "x-dead-letter-routing-key" => {
            config.dead_letter_key = Some(text(value)?.into());
            config.dead_letter_exchange.as_ref().ok_or("routing_key_but_no_dlx_defined")?;
        }
        "x-max-length" => config.rules.max_messages = Some(number(value, 0, i64::MAX)? as u64),
        "x-max-length-bytes" => config.rules.max_bytes = Some(number(value, 0, i64::MAX)? as u64),
        "x-max-age" if config.kind == QueueKind::Stream => {
            config.max_age = Some(read_age(text(value)?).ok_or("invalid_max_age")?)
        }
        "x-max-priority" => {
            let max = number(value, 0, i64::MAX)?;
            config.max_priority = max.try_into().map_err(|_| format!("{{max_value_exceeded,{max}}}"))?;
        }
        "x-overflow" => match text(value)? {
            b"drop-head" => config.rules.overflow = Some(Overflow::DropOldest),
            mode @ (b"reject-publish" | b"reject-publish-dlx") => {
                config.rules.overflow = Some(Overflow::Refuse);
                config.dead_letters_refused = mode.ends_with(b"-dlx");
            }
            _ => return Err("invalid_overflow".into()),
        },
        "x-queue-mode" if !matches!(text(value)?, b"default" | b"lazy") => {
            return Err(format!("\"unsupported queue mode '{value}'\""));
        }
        "x-single-active-consumer" => config.is_single_active = value.boolean().ok_or_else(|| unacceptable(value))?,
        // The limit counts redeliveries, and a negative one is none.
        "x-delivery-limit" => {
            let limit = u32::try_from(number(value, i64::MIN, i64::MAX)?).ok();
            config.rules.max_deliveries = limit.and_then(|limit| limit.checked_add(1));
        }
        "x-queue-type" => match text(value)? {
            b"classic" => {}
            b"quorum" => config.kind = QueueKind::Quorum,
            b"stream" => config.kind = QueueKind::Stream,
            _ => return Err(format!("\"unsupported queue type '{value}'\"")),
        },
        _ => {}
    }
    Ok(())
}

/// Gives what the arguments of a queue that has been declared say, without its policies.
pub fn declared_config(queue: &Queue) -> QueueConfig {
    read_arguments(queue.arguments.as_table()).unwrap_or_default()
}

/// Gives a declaration that names no type its virtual host's default, if a queue of that type can be so declared.
///
/// An `existing` queue that has no type is older than the default, and its clients may go on declaring it as they did.
pub fn give_default_type(wanted: &mut Queue, default: QueueKind, existing: Option<&Queue>) {
    let has_type = |queue: &Queue| queue.arguments.as_table().get("x-queue-type").is_some();
    let is_lasting = wanted.is_durable && !wanted.is_auto_delete && wanted.connection.is_none();
    if default != QueueKind::Classic && is_lasting && !has_type(wanted) && existing.is_none_or(has_type) {
        wanted.arguments = std::mem::take(&mut wanted.arguments).with_text("x-queue-type", default.name());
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

/// Reads an argument that is a name, and so has at most 255 bytes.
fn text(value: Value<'_>) -> Result<&[u8], String> {
    let text = value.text().ok_or_else(|| unacceptable(value))?;
    if text.len() <= 255 { Ok(text) } else { Err("{value_too_long,255}".into()) }
}

fn unacceptable(value: Value<'_>) -> String {
    format!("{{unacceptable_type,{}}}", value.type_name())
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
    pub fn matches(self, arguments: Table<'_>, headers: &[(&[u8], Value<'_>)]) -> bool {
        let counts = |name: &[u8]| name != b"x-match" && (self.with_x || !name.starts_with(b"x-"));
        let mut results = arguments.iter().filter(|(name, _)| counts(name)).map(|(name, wanted)| {
            let found = headers.binary_search_by_key(&name, |header| header.0);
            found.is_ok_and(|index| wanted.is_void() || wanted.is_like(headers[index].1))
        });
        if self.is_any { results.any(|is_met| is_met) } else { results.all(|is_met| is_met) }
    }
}
