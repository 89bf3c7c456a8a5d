//! The `sub` command, which turns its flags into a subscription, or into a replay of a stream. Printing and
//! acknowledging the messages is left to `printer` and `replay`.

use super::connection::{self, Server};
use super::filter::FilterArgs;
use super::output::Output;
use super::printer::{PrintFlags, Printer};
use super::protection::{OpenFlags, Opener};
use super::replay::{self, ReplayFlags};
use crate::client::{Client, Options, StreamReader, Subscribe};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    filter: FilterArgs,
    /// Share the messages with the other subscribers of this group
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// Make or resume a durable subscription, which collects messages also while nobody is subscribed; with --since or --from, a place in the stream
    #[arg(long, value_name = "NAME")]
    durable: Option<String>,
    /// Take queue messages although PATTERN starts with a wildcard; any other pattern takes them unasked
    #[arg(long, conflicts_with = "channel")]
    take_queue: bool,
    /// Start with the last value of every address that matches; `caught up` on stderr marks their end
    #[arg(long, conflicts_with_all = ["group", "durable"])]
    last_values: bool,
    /// How many messages from queues and durables to take ahead of printing them [default: 256; with --durable, 8192]
    #[arg(long, value_name = "N")]
    prefetch: Option<u32>,
    /// Over UDP, take transient messages as datagrams: a lost one is counted, and delays no other
    #[arg(long)]
    lossy: bool,
    #[command(flatten)]
    replay: ReplayFlags,
    #[command(flatten)]
    print: PrintFlags,
    #[command(flatten)]
    protection: OpenFlags,
    #[command(flatten)]
    server: Server,
}

impl Args {
    fn subscribe<'a>(&'a self, client: &'a Client) -> Subscribe<'a> {
        let mut subscribe = self.filter.subscribe(client);
        if self.take_queue {
            subscribe = subscribe.take_queue();
        }
        if let Some(group) = &self.group {
            subscribe = subscribe.group(group);
        }
        if let Some(name) = &self.durable {
            subscribe = subscribe.durable(name);
        }
        if self.last_values {
            subscribe = subscribe.last_values();
        }
        if self.lossy {
            subscribe = subscribe.lossy();
        }
        subscribe.manual_ack().allow_gaps().prefetch(self.prefetch())
    }

    async fn replay(&self, client: &Client, opener: &Opener) -> anyhow::Result<StreamReader> {
        let replay = opener.apply(self.replay.apply(self.filter.replay(client)));
        let replay = self.durable.iter().fold(replay, |replay, name| replay.durable(name));
        replay.await.map_err(|error| replay::explain(error, &self.filter))
    }

    fn prefetch(&self) -> u32 {
        let usual = if self.durable.is_some() { 8192 } else { 256 };
        self.prefetch.unwrap_or(self.print.count.unwrap_or(usual).clamp(1, usual) as u32)
    }
}

pub fn run(args: Args) -> anyhow::Result<()> {
    args.filter.check()?;
    let opener = args.protection.load()?;
    connection::block_on(async {
        let client = args.server.connect_until_signal(Options::new().name("corecast sub")).await?;
        if args.replay.are_given() {
            let reader = args.replay(&client, &opener).await?;
            return replay::print(client, reader, &args.print).await;
        }
        let subscription = opener.open(args.subscribe(&client).await?);
        let printer = Printer::new(subscription, Output::new(args.print.json), args.prefetch());
        printer.run(client, &args.print, args.last_values).await
    })
}
