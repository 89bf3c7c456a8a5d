//! `corecast sub`

use std::io;
use std::pin::pin;
use std::time::Duration;

use futures_lite::future::poll_once;

use super::connection::{self, Server};
use super::output::{self, Output};
use crate::address::{ChannelSet, Pattern};
use crate::client::{Options, SubscribeError, Subscription};

#[derive(clap::Args)]
pub struct Args {
    /// A subject and all beneath it, or a pattern with * (one word) and # (any words); with --channel, a channel set
    pattern: String,
    /// PATTERN is a channel set, such as abcd or ab,news,0x01-0x1f
    #[arg(long)]
    channel: bool,
    /// Match the subject alone, and none beneath it
    #[arg(long, conflicts_with = "channel")]
    exact: bool,
    /// Share the messages with the other subscribers of this group
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// Exit after this many messages
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// Exit after this long without a message, such as 2s or 500ms
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    idle_exit: Option<Duration>,
    /// Print each message as a JSON object, with its address and headers
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    server: Server,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    // A mistake here should not have to wait for a broker.
    if args.channel {
        args.pattern.parse::<ChannelSet>()?;
    } else {
        Pattern::new(&args.pattern)?;
    }
    connection::block_on(async {
        let client = args.server.connect(Options::new().name("corecast sub")).await?;
        let mut subscribe =
            if args.channel { client.subscribe_channels(&args.pattern) } else { client.subscribe(&args.pattern) };
        if args.exact {
            subscribe = subscribe.exact();
        }
        if let Some(group) = &args.group {
            subscribe = subscribe.group(group);
        }
        let mut subscription = subscribe.await?;
        connection::note("subscribed");

        let reporter = connection::report(client.events());
        let printed = print_messages(&mut subscription, &args).await;
        drop((subscription, client));
        match reporter.await? {
            Some(refusal) => Err(SubscribeError::Refused(refusal).into()),
            None => output::forgive_closed_pipe(printed),
        }
    })
}

async fn print_messages(subscription: &mut Subscription, args: &Args) -> io::Result<()> {
    let mut output = Output::new(args.json);
    let mut reader_gone = pin!(output::reader_gone());
    for _ in 0..args.count.unwrap_or(u64::MAX) {
        let next = match poll_once(subscription.next()).await {
            Some(next) => next,
            None => {
                output.flush()?;
                tokio::select! {
                    biased;
                    next = subscription.next() => next,
                    () = &mut reader_gone => None,
                    () = tokio::time::sleep(args.idle_exit.unwrap_or_default()), if args.idle_exit.is_some() => None,
                }
            }
        };
        let Some(message) = next else { break };
        output.print(&message)?;
    }
    output.flush()
}
