//! `corecast pub`

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader};
use std::time::Duration;

use anyhow::{Context, bail};

use super::connection::{self, Server};
use super::headers::HeaderFlags;
use super::json::{self, Record};
use super::lines::Lines;
use crate::address::{Address, Subject};
use crate::client::{Client, FlushError, Headers, Options};

/// Long enough for a broker to restart, while a script whose broker has gone still ends.
const RECONNECT_PATIENCE: Duration = Duration::from_secs(30);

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
    #[command(flatten)]
    headers: HeaderFlags,
    #[command(flatten)]
    server: Server,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let headers = args.headers.parse()?;
    let address = match &args.address {
        Some(channel) if args.channel => Some(Address::Channel(channel.parse()?)),
        Some(subject) => Some(Subject::new(subject)?.into()),
        None => None,
    };
    connection::block_on(async {
        let client =
            args.server.connect(Options::new().name("corecast pub").retry_reconnect(RECONNECT_PATIENCE)).await?;
        let reporter = connection::report(client.events());
        let published = match (address, &args.message) {
            (Some(address), Some(message)) => {
                client.publish(address, message.as_encoded_bytes()).headers(&headers).await.map_err(Into::into)
            }
            _ => publish_stdin(&client, address, &headers).await,
        };
        let finished = finish(&client).await;
        reporter.await?;
        match (published, finished) {
            (published, Ok(())) => published,
            // Publishing stopped for the same cause, and this error also says how much was left.
            (Ok(()), Err(loss)) | (Err(_), Err(loss @ FlushError::Abandoned { .. })) => Err(loss.into()),
            (Err(error), Err(loss)) => bail!("{error:#}; and before that, {loss}"),
        }
    })
}

/// Publishes each line: to `address`, or without one, as JSON.
async fn publish_stdin(client: &Client, address: Option<Address<'_>>, headers: &Headers) -> anyhow::Result<()> {
    let limit = if address.is_some() { client.max_payload() } else { json::longest_line(client.max_payload()) };
    let mut lines = Lines::new(BufReader::with_capacity(64 * 1024, io::stdin().lock()), limit);
    let outcome = publish_lines(client, &mut lines, address, headers).await;
    outcome.with_context(|| format!("line {}", lines.number()))
}

async fn publish_lines(
    client: &Client,
    lines: &mut Lines<impl BufRead>,
    address: Option<Address<'_>>,
    headers: &Headers,
) -> anyhow::Result<()> {
    while let Some(line) = lines.next()? {
        match address {
            Some(address) => client.publish(address, line).headers(headers).await?,
            None if line.trim_ascii().is_empty() => {}
            None => publish_record(client, &Record::parse(line)?, headers.clone()).await?,
        }
    }
    Ok(())
}

async fn publish_record(client: &Client, record: &Record<'_>, mut headers: Headers) -> anyhow::Result<()> {
    record.append_headers(&mut headers)?;
    let (address, payload) = (record.address()?, record.payload()?);
    let mut publish = client.publish(address, &payload).headers(&headers);
    if let Some(reply) = record.reply() {
        publish = publish.reply_to(reply);
    }
    Ok(publish.await?)
}

/// Sends all that is buffered, and closes.
async fn finish(client: &Client) -> Result<(), FlushError> {
    // Without a connection, the first flush reports an earlier loss at once. The second waits to send the rest.
    let (earlier, rest) = (client.flush().await, client.flush().await);
    client.close().await.and(rest).and(earlier)
}
