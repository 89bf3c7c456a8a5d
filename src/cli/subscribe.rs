//! `corecast sub`

use std::io;
use std::pin::pin;
use std::time::Duration;

use futures_lite::future::poll_once;
use tokio::time::timeout;

use super::connection::{self, Server};
use super::filter::FilterArgs;
use super::output::{self, Output};
use super::protection::OpenFlags;
use crate::client::{Client, FlushError, Message, Opened, Options, Subscribe, SubscribeError, Subscription, Unopened};

/// Long enough for a broker to restart.
const CONFIRM_PATIENCE: Duration = Duration::from_secs(30);
const CLOSE_PATIENCE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    filter: FilterArgs,
    /// Share the messages with the other subscribers of this group
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// Make or resume a durable subscription, which collects messages also while nobody is subscribed
    #[arg(long, value_name = "NAME")]
    durable: Option<String>,
    /// Start with the last value of every address that matches; `caught up` on stderr marks their end
    #[arg(long, conflicts_with_all = ["group", "durable"])]
    last_values: bool,
    /// How many messages from queues and durables to take ahead of printing them [default: 256; with --durable, 8192]
    #[arg(long, value_name = "N")]
    prefetch: Option<u32>,
    /// Over UDP, take transient messages as datagrams: a lost one is counted, and delays no other
    #[arg(long)]
    lossy: bool,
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
    protection: OpenFlags,
    #[command(flatten)]
    server: Server,
}

impl Args {
    fn subscribe<'a>(&'a self, client: &'a Client) -> Subscribe<'a> {
        let FilterArgs { pattern, channel, exact } = &self.filter;
        let mut subscribe = if *channel { client.subscribe_channels(pattern) } else { client.subscribe(pattern) };
        if *exact {
            subscribe = subscribe.exact();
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
        subscribe.manual_ack().prefetch(self.prefetch())
    }

    fn prefetch(&self) -> u32 {
        let usual = if self.durable.is_some() { 8192 } else { 256 };
        self.prefetch.unwrap_or(self.count.unwrap_or(usual).clamp(1, usual) as u32)
    }
}

pub fn run(args: Args) -> anyhow::Result<()> {
    args.filter.check()?;
    let open = args.protection.load()?;
    connection::block_on(async {
        let client = args.server.connect(Options::new().name("corecast sub")).await?;
        let mut subscription = open(args.subscribe(&client).await?);
        connection::note("subscribed");

        let reporter = connection::report(client.events());
        let (mut has_acked, mut unopened) = (false, None);
        let printed = print_messages(&mut subscription, &args, &mut has_acked, &mut unopened).await;
        // While the subscription lasts, its acknowledgements are sent again after a lost connection.
        let mut confirmed = Ok(());
        if has_acked {
            confirmed = timeout(CONFIRM_PATIENCE, client.flush()).await.unwrap_or(Err(FlushError::AcksLost));
        }
        drop(subscription);
        // This returns what was taken ahead. If it fails, the broker takes that back by itself.
        _ = timeout(CLOSE_PATIENCE, client.close()).await;
        drop(client);
        match (timeout(CLOSE_PATIENCE, reporter).await.unwrap_or(Ok(None))?, unopened) {
            (Some(refusal), _) => Err(SubscribeError::Refused(refusal).into()),
            (None, Some(unopened)) => Err(unopened.into()),
            (None, None) => output::forgive_closed_pipe(printed).and(confirmed.map_err(Into::into)),
        }
    })
}

/// It stops at a message that cannot be opened, and leaves that in `unopened`.
async fn print_messages(
    subscription: &mut Opened,
    args: &Args,
    has_acked: &mut bool,
    unopened: &mut Option<Unopened>,
) -> io::Result<()> {
    let (mut output, mut printed) = (Output::new(args.json), Vec::new());
    let mut reader_gone = pin!(output::reader_gone());
    let mut left = args.count.unwrap_or(u64::MAX);
    while args.last_values && left > 0 {
        let Some(value) = subscription.next_last_value().await else {
            output.flush()?;
            connection::note("caught up");
            break;
        };
        let Ok(value) = value.map_err(|error| *unopened = Some(error)) else { return output.flush() };
        output.print(&value)?;
        left -= 1;
    }
    for _ in 0..left {
        let next = match poll_once(subscription.next()).await {
            Some(next) => next,
            None => {
                write_out(&mut output, &mut printed, subscription)?;
                tokio::select! {
                    biased;
                    next = subscription.next() => next,
                    () = &mut reader_gone => None,
                    () = tokio::time::sleep(args.idle_exit.unwrap_or_default()), if args.idle_exit.is_some() => None,
                }
            }
        };
        let Some(Ok(message)) = next.map(|next| next.map_err(|error| *unopened = Some(error))) else { break };
        output.print(&message)?;
        *has_acked |= message.id().is_some();
        printed.extend(message.id().map(|_| message));
        if printed.len() > args.prefetch() as usize / 4 {
            write_out(&mut output, &mut printed, subscription)?;
        }
    }
    write_out(&mut output, &mut printed, subscription)
}

/// A message is acknowledged only once it has left the process.
fn write_out(output: &mut Output, printed: &mut Vec<Message>, subscription: &Subscription) -> io::Result<()> {
    output.flush()?;
    printed.drain(..).for_each(|message| subscription.ack(&message));
    Ok(())
}
