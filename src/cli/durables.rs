//! The `durables` command, which lists or deletes the user's own durable subscriptions through the client library.
//! Those of other users are left to `backlogs`.

use std::io::{self, Write};

use super::connection::{self, Server};
use super::output::ignore_broken_pipe;
use crate::client::{Durable, Options};

#[derive(clap::Args)]
pub struct Args {
    /// Delete this durable and all its messages, instead of listing
    #[arg(long, value_name = "NAME")]
    delete: Option<String>,
    /// Print a JSON object for each
    #[arg(long, conflicts_with = "delete")]
    json: bool,
    #[command(flatten)]
    server: Server,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    connection::block_on(async {
        let client = args.server.connect(Options::new().name("corecast durables")).await?;
        match &args.delete {
            Some(name) => Ok(client.delete_durable(name).await?),
            None => ignore_broken_pipe(print(&client.durables().await?, args.json)),
        }
    })
}

fn print(durables: &[Durable], json: bool) -> io::Result<()> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    let width = durables.iter().map(|durable| durable.name.chars().count()).fold("NAME".len(), usize::max);
    if !json {
        writeln!(out, "{:width$}  {:>10}  {:>13}  {:>9}  PATTERN", "NAME", "WAITING", "BYTES", "UNSETTLED")?;
    }
    for Durable { name, pattern, waiting, waiting_bytes, unsettled, .. } in durables {
        if json {
            let object = serde_json::json!({ "name": name, "pattern": pattern, "waiting": waiting, "waiting_bytes": waiting_bytes, "unsettled": unsettled });
            writeln!(out, "{object}")?;
        } else {
            writeln!(
                out,
                "{name:width$}  {waiting:>10}  {waiting_bytes:>13}  {unsettled:>9}  {}",
                pattern.escape_debug()
            )?;
        }
    }
    out.flush()
}
