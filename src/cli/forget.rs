//! `corecast forget`

use super::connection::{self, Server};
use crate::client::Options;

#[derive(clap::Args)]
pub struct Args {
    /// A subject and all beneath it, or a pattern; with --channel, a channel set
    pattern: String,
    /// PATTERN is a channel set
    #[arg(long)]
    channel: bool,
    /// Match the subject alone, and none beneath it
    #[arg(long, conflicts_with = "channel")]
    exact: bool,
    #[command(flatten)]
    server: Server,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    connection::block_on(async {
        let client = args.server.connect(Options::new().name("corecast forget")).await?;
        let forget = if args.channel { client.forget_channels(&args.pattern) } else { client.forget(&args.pattern) };
        Ok(if args.exact { forget.exact() } else { forget }.await?)
    })
}
