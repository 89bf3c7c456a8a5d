//! The `send-file` and `recv-file` commands. They read the flags and report progress, and leave the transfers to
//! `crate::client::files`.

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{anyhow, bail};
use bytesize::ByteSize;

use super::admin::screen;
use super::bars::Bars;
use super::connection::{self, Server, note};
use crate::client::files::{DEFAULT_TTL, MAX_CHUNK_SIZE, TransferError};
use crate::client::{Client, Options};

const MIN_CHUNK_SIZE: u64 = 1024;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
/// A receiver's heartbeat interval. One that vanishes holds its offer or its chunks for three of these.
const HEARTBEAT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct SendArgs {
    subject: String,
    /// A file, a folder, or - for stdin
    file: PathBuf,
    /// The name that it arrives under [default: its own, or `stdin`]
    #[arg(long)]
    name: Option<String>,
    /// How long it waits for a receiver, and a receiver for its next chunk [default: 7d]
    #[arg(long, value_name = "DURATION", value_parser = ttl)]
    ttl: Option<Duration>,
    /// The bytes in a chunk, from 1KiB to 1MiB [default: 128KiB]
    #[arg(long, value_name = "SIZE", value_parser = chunk_size)]
    chunk_size: Option<usize>,
    /// Where to note how far it is, so that it can go on after a kill [default: ~/.local/state/corecast]
    #[arg(long, value_name = "DIR", env = "CORECAST_STATE_DIR")]
    state_dir: Option<PathBuf>,
    /// Cancel what an earlier run has left unfinished, and start anew
    #[arg(long)]
    restart: bool,
    #[command(flatten)]
    server: Server,
}

#[derive(clap::Args)]
pub struct ReceiveArgs {
    subject: String,
    /// The folder to receive into, which is made if need be; or - for one file on stdout
    dir: PathBuf,
    /// Exit after this many transfers
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// Replace a file that has a transfer's name, and merge a folder into one
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    server: Server,
}

fn ttl(text: &str) -> anyhow::Result<Duration> {
    Some(humantime::parse_duration(text)?).filter(|ttl| ttl.as_secs() > 0).ok_or_else(|| anyhow!("use 1s or more"))
}

fn chunk_size(text: &str) -> anyhow::Result<usize> {
    match text.parse::<ByteSize>() {
        Ok(ByteSize(bytes)) if (MIN_CHUNK_SIZE..=MAX_CHUNK_SIZE as u64).contains(&bytes) => Ok(bytes as usize),
        _ => bail!("write a size from 1KiB to 1MiB"),
    }
}

fn is_standard_stream(path: &Path) -> bool {
    path.as_os_str() == "-"
}

/// Returns the usual directory for a user's state, if that can be written. Without one, a transfer cannot be resumed.
fn usual_state_dir() -> Option<PathBuf> {
    let base = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|it| it.is_absolute());
    let dir = base.or_else(|| Some(env::home_dir()?.join(".local/state")))?.join("corecast");
    _ = std::fs::create_dir_all(&dir);
    rustix::fs::access(&dir, rustix::fs::Access::WRITE_OK).is_ok().then_some(dir)
}

pub fn send(args: SendArgs) -> anyhow::Result<()> {
    connection::block_on(async {
        let client = args.server.connect(Options::new().name("corecast send-file")).await?;
        connection::report(client.events());
        let mut send = if is_standard_stream(&args.file) {
            client.send_stream(&args.subject, "stdin", tokio::io::stdin())
        } else if let Some(dir) = args.state_dir.or_else(usual_state_dir) {
            client.send_file(&args.subject, &args.file).resume_with(dir)
        } else {
            note("warning: ~/.local/state cannot be written, so this cannot be resumed; name a --state-dir");
            client.send_file(&args.subject, &args.file)
        };
        if let Some(name) = &args.name {
            send = send.name(name);
        }
        if args.restart {
            send = send.restart();
        }
        if let Some(bytes) = args.chunk_size {
            send = send.chunk_size(bytes);
        }
        send.ttl(args.ttl.unwrap_or(DEFAULT_TTL)).on_progress(Bars::watcher()).await?;
        Ok(())
    })
}

pub fn receive(args: ReceiveArgs) -> anyhow::Result<()> {
    if is_standard_stream(&args.dir) && args.count.is_some_and(|count| count != 1) {
        bail!("stdout takes one file; leave out --count, or name a folder");
    }
    connection::block_on(async {
        let client = args.server.connect(Options::new().name("corecast recv-file").heartbeat(HEARTBEAT)).await?;
        connection::report(client.events());
        let outcome = if is_standard_stream(&args.dir) {
            let stream = client.receive_stream(&args.subject, tokio::io::stdout()).on_progress(Bars::watcher());
            stream.await.map(drop).map_err(Into::into)
        } else {
            receive_into_folder(&client, &args).await
        };
        // Closing gives back an offer that was taken ahead. If it fails, the broker takes the offer back by itself.
        _ = tokio::time::timeout(CLOSE_TIMEOUT, client.close()).await;
        outcome
    })
}

async fn receive_into_folder(client: &Client, args: &ReceiveArgs) -> anyhow::Result<()> {
    let count = args.count.unwrap_or(u64::MAX);
    let receive = client.receive_files(&args.subject, &args.dir).count(count).on_progress(Bars::watcher());
    let mut receiver = if args.overwrite { receive.overwrite() } else { receive }.await?;
    note("subscribed");
    let (mut ended, mut failed) = (0, 0);
    while let Some(outcome) = receiver.next().await {
        match outcome {
            Ok(received) => screen::print([args.dir.join(received.name).display().to_string()])?,
            Err(TransferError::Broken { name, flaw }) if flaw.is_withdrawal() => {
                note(format_args!("dropped {name:?}: {flaw}"));
                continue;
            }
            Err(broken @ TransferError::Broken { .. }) if ended + 1 < count => {
                note(format_args!("corecast: {broken}"));
                failed += 1;
            }
            Err(last) => return Err(last.into()),
        }
        ended += 1;
    }
    if let unfinished @ 1.. = receiver.unfinished().await {
        note(format_args!("{unfinished} more transfer(s) are unfinished in {:?}; run again there to go on", args.dir));
    }
    if failed > 0 {
        bail!("{failed} of {ended} transfers have failed; have them sent again");
    }
    Ok(())
}
