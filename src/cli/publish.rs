//! The `pub` command, which publishes one message or each line of stdin. Batching and reconnecting are left to the
//! client library.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader};
use std::time::Duration;

use anyhow::{Context, anyhow, bail};

use super::choices::ChoiceFlags;
use super::connection::{self, Server};
use super::headers::HeaderFlags;
use super::json::{self, Record};
use super::lines::Lines;
use super::protection::{SealFlags, Sealer};
use super::receipts::Receipts;
use super::scheduling::{Scheduling, SchedulingFlags};
use crate::address::{Address, Subject};
use crate::client::{Choices, Client, FlushError, Headers, Options, Publish};

/// How long to keep reconnecting: long enough for a broker to restart, while a script whose broker has gone still ends.
pub const RECONNECT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Args {
    /// A subject, such as quotes.ACME; or with --channel, a channel
    #[arg(required_unless_present = "json")]
    address: Option<String>,
    /// The payload; without it, each line of stdin is a message
    #[arg(allow_negative_numbers = true)]
    message: Option<OsString>,
    /// ADDRESS is a channel: 4 characters, or 0x and 8 hex digits
    #[arg(long)]
    channel: bool,
    /// Read addresses and payloads from stdin, as `sub --json` prints them
    #[arg(long, conflicts_with_all = ["address", "channel"])]
    json: bool,
    /// Over UDP, send transient messages as datagrams: a lost one is counted, and delays no other
    #[arg(long)]
    lossy: bool,
    #[command(flatten)]
    choices: ChoiceFlags,
    #[command(flatten)]
    scheduling: SchedulingFlags,
    #[command(flatten)]
    headers: HeaderFlags,
    #[command(flatten)]
    protection: SealFlags,
    #[command(flatten)]
    server: Server,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let headers = args.headers.parse()?;
    let sealer = args.protection.load()?;
    let address = match &args.address {
        Some(channel) if args.channel => Some(Address::Channel(channel.parse()?)),
        Some(subject) => Some(Subject::new(subject)?.into()),
        None => None,
    };
    if let Some(address) = address {
        sealer.check(address)?;
    }
    connection::block_on(async {
        let client =
            args.server.connect(Options::new().name("corecast pub").retry_reconnect(RECONNECT_TIMEOUT)).await?;
        let reporter = connection::report(client.events());
        let mut publisher = Publisher {
            client: &client,
            headers: &headers,
            choices: args.choices.choices(),
            scheduling: args.scheduling.scheduling(),
            sealer,
            is_lossy: args.lossy,
            receipts: Receipts::default(),
        };
        let published = match (address, &args.message) {
            (Some(address), Some(message)) => {
                let publish = client.publish(address, message.as_encoded_bytes()).headers(&headers);
                publisher.send(0, publish, Default::default()).await
            }
            _ => publisher.send_stdin(address).await,
        };
        let stored = publisher.receipts.finish().await;
        let finished = finish(&client).await;
        reporter.await?;
        // If several of these failed for one cause, the receipts say best what was left, so their error comes first.
        let unroutable = stored?;
        let outcome = match (published, finished) {
            (published, Ok(())) => published,
            // Publishing stopped for the same cause, and this error also says how much was left.
            (Ok(()), Err(loss)) | (Err(_), Err(loss @ FlushError::Abandoned { .. })) => Err(loss.into()),
            (Err(error), Err(loss)) => Err(anyhow!("{error:#}; and before that, {loss}")),
        };
        match (outcome, unroutable) {
            (outcome, None) => outcome,
            (Ok(()), Some(unroutable)) => bail!(unroutable),
            (Err(error), Some(unroutable)) => bail!("{error:#}; besides, {unroutable}"),
        }
    })
}

struct Publisher<'a> {
    client: &'a Client,
    /// The headers from the flags, which every message gets.
    headers: &'a Headers,
    choices: Choices,
    scheduling: Scheduling<'a>,
    sealer: Sealer,
    is_lossy: bool,
    receipts: Receipts,
}

impl Publisher<'_> {
    /// Publishes each line: to `address`, or without one, as JSON. It stops once a persistent message is refused.
    async fn send_stdin(&mut self, address: Option<Address<'_>>) -> anyhow::Result<()> {
        let max_payload = self.client.max_payload();
        let limit = if address.is_some() { max_payload } else { json::longest_line(max_payload) };
        let mut lines = Lines::new(BufReader::with_capacity(64 * 1024, io::stdin().lock()), limit);
        let outcome = self.send_lines(&mut lines, address).await;
        outcome.with_context(|| format!("line {}", lines.number()))
    }

    async fn send_lines(
        &mut self,
        lines: &mut Lines<impl BufRead>,
        address: Option<Address<'_>>,
    ) -> anyhow::Result<()> {
        let (client, mut number) = (self.client, 0);
        while !self.receipts.has_failure()
            && let Some(line) = lines.next()?
        {
            number += 1;
            match address {
                Some(address) => {
                    self.send(number, client.publish(address, line).headers(self.headers), Default::default()).await?
                }
                None if line.trim_ascii().is_empty() => {}
                None => self.send_record(number, &Record::parse(line)?).await?,
            }
        }
        Ok(())
    }

    async fn send_record(&mut self, line: u64, record: &Record<'_>) -> anyhow::Result<()> {
        let mut headers = self.headers.clone();
        record.append_headers(&mut headers)?;
        let (address, payload) = (record.address()?, record.payload()?);
        let mut publish = self.client.publish(address, &payload).headers(&headers);
        if let Some(reply) = record.reply() {
            publish = publish.reply_to(reply);
        }
        self.send(line, publish, (record.choices()?, record.scheduling()?)).await
    }

    /// Publishes one message. The flags win over the message's `own` choices, but not over its own scheduling, since one
    /// schedule ID for all the lines would leave only the last.
    async fn send(&mut self, line: u64, publish: Publish<'_>, own: (Choices, Scheduling<'_>)) -> anyhow::Result<()> {
        let (own_choices, own_scheduling) = own;
        let choices = self.choices.or(own_choices);
        let publish = own_scheduling.apply(self.scheduling.apply(publish));
        let publish = self.sealer.apply(publish.choices(choices));
        if choices.is_persistent() {
            self.receipts.add(line, publish.persistent().send().await?).await;
        } else if self.is_lossy {
            publish.lossy().await?;
        } else {
            publish.await?;
        }
        Ok(())
    }
}

/// Sends all that is buffered, and closes.
async fn finish(client: &Client) -> Result<(), FlushError> {
    // Without a connection, the first flush reports an earlier loss at once. The second waits to send the rest.
    let (earlier, rest) = (client.flush().await, client.flush().await);
    client.close().await.and(rest).and(earlier)
}
