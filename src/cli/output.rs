//! Messages on stdout.

use std::future::pending;
use std::io::{self, BufWriter, ErrorKind, StdoutLock, Write};

use anyhow::Context;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

use super::json::Record;
use crate::client::Message;
use crate::message::Draft;

/// Prints a message a line, through a buffer.
pub struct Output {
    stdout: BufWriter<StdoutLock<'static>>,
    json: bool,
}

impl Output {
    pub fn new(json: bool) -> Self {
        Self { stdout: BufWriter::with_capacity(64 * 1024, io::stdout().lock()), json }
    }

    pub fn print(&mut self, message: &Message) -> io::Result<()> {
        let payload = message.payload();
        if self.json {
            let (address, choices) = (message.address(), message.choices());
            let parts = Draft { address, choices, reply: message.reply_to(), headers: message.headers(), payload };
            Record::new(&parts, message.is_redelivery(), message.is_last_value()).write(&mut self.stdout)?;
        } else {
            self.stdout.write_all(payload)?;
        }
        self.stdout.write_all(b"\n")
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.stdout.flush()
    }
}

/// Returns when stdout is a pipe whose reader has gone, without a write to find that out.
pub async fn reader_gone() {
    // With no events asked for, poll reports only an error or a hang-up. On a file it waits for ever.
    let watch = || retry_on_intr(|| poll(&mut [PollFd::new(&io::stdout(), PollFlags::empty())], None));
    if !matches!(tokio::task::spawn_blocking(watch).await, Ok(Ok(_))) {
        pending().await
    }
}

/// A reader that has had enough, as `head` does, is not a failure.
pub fn forgive_closed_pipe(outcome: io::Result<()>) -> anyhow::Result<()> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("cannot write to stdout; check where it leads"),
    }
}
