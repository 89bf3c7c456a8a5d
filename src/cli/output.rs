//! Formats messages on stdout. Which messages to print, and when to acknowledge them, is left to `printer`.

use std::future::pending;
use std::io::{self, BufWriter, ErrorKind, StdoutLock, Write};
use std::time::SystemTime;

use anyhow::Context;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

use super::json::Record;
use crate::client::{Message, StreamMessage};
use crate::message::Draft;

/// Prints a message a line, through a buffer.
pub struct Output {
    stdout: BufWriter<StdoutLock<'static>>,
    json: bool,
    /// Whether each line has the time and the address, and the payload is escaped so that it stays on that line.
    is_tail: bool,
}

impl Output {
    pub fn new(json: bool) -> Self {
        Self { stdout: BufWriter::with_capacity(64 * 1024, io::stdout().lock()), json, is_tail: false }
    }

    pub fn for_tail(json: bool) -> Self {
        Self { is_tail: true, ..Self::new(json) }
    }

    pub fn is_tail(&self) -> bool {
        self.is_tail
    }

    pub fn print(&mut self, message: &Message) -> io::Result<()> {
        let payload = message.payload();
        let time = self.is_tail.then(|| humantime::format_rfc3339_millis(SystemTime::now()).to_string());
        if self.json {
            let (address, choices) = (message.address(), message.choices());
            let parts = Draft { address, choices, reply: message.reply_to(), headers: message.headers(), payload };
            let mut record = Record::new(&parts, message.is_redelivery(), message.is_last_value());
            record.time = time;
            record.write(&mut self.stdout)?;
        } else if let Some(time) = time {
            write!(self.stdout, "{time} ")?;
            write_escaped(&mut self.stdout, message.whole_address().to_string().as_bytes())?;
            self.stdout.write_all(b" ")?;
            write_escaped(&mut self.stdout, payload)?;
        } else {
            self.stdout.write_all(payload)?;
        }
        self.stdout.write_all(b"\n")
    }

    /// Prints a stream's message. Its reply address is left out, since that is only the broker's way to number it.
    pub fn print_stored(&mut self, message: &StreamMessage) -> io::Result<()> {
        if !self.json {
            return self.print(message);
        }
        let (address, choices, payload) = (message.address(), message.choices(), message.payload());
        let mut record =
            Record::new(&Draft { address, choices, reply: None, headers: message.headers(), payload }, false, false);
        record.sequence = Some(message.sequence());
        record.time = Some(humantime::format_rfc3339_nanos(message.time()).to_string());
        record.write(&mut self.stdout)?;
        self.stdout.write_all(b"\n")
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.stdout.flush()
    }
}

/// Writes text as it is, and escapes backslashes, control characters and bytes that are not UTF-8.
fn write_escaped(out: &mut impl Write, bytes: &[u8]) -> io::Result<()> {
    let is_special = |character: char| character.is_control() || character == '\\';
    for chunk in bytes.utf8_chunks() {
        for part in chunk.valid().split_inclusive(is_special) {
            let plain = part.strip_suffix(is_special).unwrap_or(part);
            write!(out, "{plain}{}", part.as_bytes()[plain.len()..].escape_ascii())?;
        }
        write!(out, "{}", chunk.invalid().escape_ascii())?;
    }
    Ok(())
}

/// Returns when stdout is a pipe whose reader has gone, without a write to find that out.
pub async fn reader_gone() {
    // With no events asked for, poll reports only an error or a hang-up. On a file it waits for ever.
    let watch = || retry_on_intr(|| poll(&mut [PollFd::new(&io::stdout(), PollFlags::empty())], None));
    if !matches!(tokio::task::spawn_blocking(watch).await, Ok(Ok(_))) {
        pending().await
    }
}

/// Treats a closed pipe as success, since a reader that has had enough, as `head` does, is not a failure.
pub fn ignore_broken_pipe(outcome: io::Result<()>) -> anyhow::Result<()> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("cannot write to stdout; check where it leads"),
    }
}
