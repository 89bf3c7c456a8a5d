//! The flags for what a publisher chooses for its messages. What no flag chooses is left to the broker's policies.

use std::time::Duration;

use crate::client::{Choices, Level};

#[derive(clap::Args)]
pub struct ChoiceFlags {
    /// Point-to-point: exactly one subscriber gets each message, which waits while there is none
    #[arg(long)]
    queue: bool,
    /// Each message is on the broker's disk before it is acknowledged, and is taken once through any restart
    #[arg(long)]
    persistent: bool,
    /// 0 to 8 lets a slow subscriber miss the message, the lowest level first; 9 never does [default: none, so it waits]
    #[arg(long, value_name = "N")]
    qos: Option<Level>,
    /// 0 to 9: higher levels overtake wherever messages wait [default: 4]
    #[arg(long, value_name = "N")]
    priority: Option<Level>,
    /// Drop a message that has waited this long, such as 30s
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    ttl: Option<Duration>,
    /// Replace a waiting message of the same address, and keep this one as its last value
    #[arg(long)]
    latest: bool,
}

impl ChoiceFlags {
    /// Returns the choices that the flags make. A flag that is not given leaves its choice to the broker's policies.
    pub fn choices(&self) -> Choices {
        Choices::default()
            .maybe(Choices::with_queue, self.queue.then_some(true))
            .maybe(Choices::with_persistent, self.persistent.then_some(true))
            .maybe(Choices::with_latest, self.latest.then_some(true))
            .maybe(Choices::with_qos, self.qos)
            .maybe(Choices::with_priority, self.priority)
            .maybe(Choices::with_ttl, self.ttl)
    }
}
