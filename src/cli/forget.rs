//! The `forget` command, which asks the broker to delete the last values that match a pattern.

use super::connection::{self, Server};
use super::filter::FilterArgs;
use crate::address::Pattern;
use crate::client::Options;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    filter: FilterArgs,
    #[command(flatten)]
    server: Server,
}

pub fn run(Args { filter, server }: Args) -> anyhow::Result<()> {
    if filter.channel || Pattern::of_subject(filter.pattern.as_bytes(), filter.exact).is_none() {
        filter.check()?;
    }
    connection::block_on(async {
        let client = server.connect(Options::new().name("corecast forget")).await?;
        let forget =
            if filter.channel { client.forget_channels(&filter.pattern) } else { client.forget(&filter.pattern) };
        Ok(if filter.exact { forget.exact() } else { forget }.await?)
    })
}
