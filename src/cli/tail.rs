//! The `tail` command, which watches messages without taking any. Printing them is left to `printer`.

use super::connection::{self, Server};
use super::filter::FilterArgs;
use super::output::Output;
use super::printer::{PrintFlags, Printer};
use super::protection::OpenFlags;
use crate::client::Options;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    filter: FilterArgs,
    #[command(flatten)]
    print: PrintFlags,
    #[command(flatten)]
    protection: OpenFlags,
    #[command(flatten)]
    server: Server,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    args.filter.check()?;
    let opener = args.protection.load()?;
    connection::block_on(async {
        let client = args.server.connect_until_signal(Options::new().name("corecast tail")).await?;
        let subscription = opener.open(args.filter.subscribe(&client).tail().allow_gaps().await?);
        Printer::new(subscription, Output::for_tail(args.print.json), 0).run(client, &args.print, false).await
    })
}
