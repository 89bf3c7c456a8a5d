//! The arguments that name a set of addresses, which several commands share. Parsing them is left to `crate::address`.

use crate::address::{ChannelSet, Pattern};
use crate::client::{Client, Replay, Subscribe};

#[derive(clap::Args)]
pub struct FilterArgs {
    /// A subject and all beneath it, or a pattern with * (one word), # (any words) or a last > (one or more); with --channel, a channel set
    pub pattern: String,
    /// PATTERN is a channel set, such as abcd or ab,news,0x01-0x1f
    #[arg(long)]
    pub channel: bool,
    /// Match the subject alone, and none beneath it
    #[arg(long, conflicts_with = "channel")]
    pub exact: bool,
}

impl FilterArgs {
    pub fn subscribe<'a>(&'a self, client: &'a Client) -> Subscribe<'a> {
        let subscribe =
            if self.channel { client.subscribe_channels(&self.pattern) } else { client.subscribe(&self.pattern) };
        if self.exact { subscribe.exact() } else { subscribe }
    }

    pub fn replay<'a>(&'a self, client: &'a Client) -> Replay<'a> {
        if self.exact { client.replay(&self.pattern).exact() } else { client.replay(&self.pattern) }
    }

    /// Checks the pattern, so that a mistake in it shows without waiting for a broker.
    pub fn check(&self) -> anyhow::Result<()> {
        if self.channel {
            self.pattern.parse::<ChannelSet>()?;
        } else {
            Pattern::new(&self.pattern)?;
        }
        Ok(())
    }
}
