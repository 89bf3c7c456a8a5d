//! The `request` command, which sends one request and prints its reply. Matching the two is left to the client library.

use std::ffi::OsString;
use std::time::Duration;

use super::connection::{self, Server};
use super::headers::HeaderFlags;
use super::output::{self, Output};
use super::protection::KeyFile;
use crate::address::Subject;
use crate::client::Options;

#[derive(clap::Args)]
pub struct Args {
    /// The subject that the service listens on
    subject: String,
    /// The payload; empty without it
    #[arg(allow_negative_numbers = true)]
    message: Option<OsString>,
    /// How long to wait for the reply
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = humantime::parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    headers: HeaderFlags,
    #[command(flatten)]
    keys: KeyFile,
    #[command(flatten)]
    server: Server,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let (subject, headers) = (Subject::new(&args.subject)?, args.headers.parse()?);
    let payload = args.message.unwrap_or_default();
    let keys = args.keys.load()?;
    connection::block_on(async {
        let client = args.server.connect(Options::new().name("corecast request")).await?;
        let mut request = client.request(subject, payload.as_encoded_bytes()).headers(&headers).timeout(args.timeout);
        if let Some(keys) = &keys {
            request = request.scramble(keys);
        }
        let reply = request.await?;
        let mut output = Output::new(false);
        output::ignore_broken_pipe(output.print(&reply).and_then(|()| output.flush()))
    })
}
