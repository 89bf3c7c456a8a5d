//! The flags of `pub` that say when and in what order a message is delivered. The client library writes the headers.

use std::time::{Duration, SystemTime};

use crate::client::Publish;
use crate::message::schedule;
use crate::message::stored::Refusal;

#[derive(clap::Args)]
pub struct SchedulingFlags {
    /// Deliver each message after this long, such as 90s or 10m
    #[arg(long, value_name = "DURATION", value_parser = read_delay)]
    delay: Option<Duration>,
    /// Deliver each message at this time, with its zone, such as 2030-01-31T09:00:00Z
    #[arg(long, value_name = "TIME", value_parser = read_time, conflicts_with = "delay")]
    at: Option<SystemTime>,
    /// Replace the scheduled message that has this ID and address; `unschedule` cancels by it
    #[arg(long, value_name = "ID")]
    schedule_id: Option<String>,
    /// Of a backlog's messages with this key, only the oldest is ever with a receiver
    #[arg(long, value_name = "KEY")]
    order_key: Option<String>,
}

/// What the flags or a line of JSON ask for. It has a delay or a time, and never both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Scheduling<'a> {
    pub delay: Option<Duration>,
    pub at: Option<SystemTime>,
    pub schedule_id: Option<&'a str>,
    pub order_key: Option<&'a str>,
}

pub fn read_delay(text: &str) -> Result<Duration, Refusal> {
    schedule::read_delay(text.as_bytes())
}

pub fn read_time(text: &str) -> Result<SystemTime, Refusal> {
    schedule::read_time(text.as_bytes()).map(|time| SystemTime::UNIX_EPOCH + Duration::from_millis(time.0))
}

impl SchedulingFlags {
    pub fn scheduling(&self) -> Scheduling<'_> {
        let (schedule_id, order_key) = (self.schedule_id.as_deref(), self.order_key.as_deref());
        Scheduling { delay: self.delay, at: self.at, schedule_id, order_key }
    }
}

impl<'a> Scheduling<'a> {
    /// Sets what it has, in place of what the publish had.
    #[inline]
    pub fn apply(self, mut publish: Publish<'a>) -> Publish<'a> {
        if let Some(delay) = self.delay {
            publish = publish.delay(delay);
        }
        if let Some(time) = self.at {
            publish = publish.at(time);
        }
        if let Some(id) = self.schedule_id {
            publish = publish.schedule_id(id);
        }
        if let Some(key) = self.order_key {
            publish = publish.order_key(key);
        }
        publish
    }
}
