//! The arguments that name a set of addresses.

use crate::address::{ChannelSet, Pattern};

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
    /// A mistake here should not have to wait for a broker.
    pub fn check(&self) -> anyhow::Result<()> {
        if self.channel {
            self.pattern.parse::<ChannelSet>()?;
        } else {
            Pattern::new(&self.pattern)?;
        }
        Ok(())
    }
}
