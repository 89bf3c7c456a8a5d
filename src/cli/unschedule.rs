//! The `unschedule` command, which cancels a scheduled message by its subject and its schedule ID.

use anyhow::ensure;

use super::connection::{self, Server};
use super::publish::RECONNECT_TIMEOUT;
use crate::address::{Subject, quote};
use crate::client::Options;

#[derive(clap::Args)]
pub struct Args {
    /// The subject that the message was published to
    subject: String,
    /// The ID that it was given with --schedule-id
    id: String,
    #[command(flatten)]
    server: Server,
}

pub fn run(Args { subject, id, server }: Args) -> anyhow::Result<()> {
    Subject::new(&subject)?;
    connection::block_on(async {
        let options = Options::new().name("corecast unschedule").retry_reconnect(RECONNECT_TIMEOUT);
        let client = server.connect(options).await?;
        let was_scheduled = client.unschedule(&subject, &id).await?;
        let (subject, id) = (quote(subject.as_bytes()), quote(id.as_bytes()));
        ensure!(
            was_scheduled,
            "no message with the ID {id} is scheduled for {subject}; check both, or it was due or cancelled already"
        );
        connection::note(format_args!("cancelled the message with the ID {id} for {subject}"));
        Ok(())
    })
}
