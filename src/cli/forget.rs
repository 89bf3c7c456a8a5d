//! `corecast forget`

use super::connection::{self, Server};
use super::filter::FilterArgs;
use crate::client::Options;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    filter: FilterArgs,
    #[command(flatten)]
    server: Server,
}

pub fn run(Args { filter, server }: Args) -> anyhow::Result<()> {
    filter.check()?;
    connection::block_on(async {
        let client = server.connect(Options::new().name("corecast forget")).await?;
        let forget =
            if filter.channel { client.forget_channels(&filter.pattern) } else { client.forget(&filter.pattern) };
        Ok(if filter.exact { forget.exact() } else { forget }.await?)
    })
}
