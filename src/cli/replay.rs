//! The part of `sub` that reads a stream: its flags, and printing and acknowledging the messages. The client library
//! keeps the place and the pace.

use std::pin::pin;
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow};
use futures_lite::future::poll_once;
use tokio::time::timeout;

use super::admin::screen::plain;
use super::connection::{self, note};
use super::filter::FilterArgs;
use super::output::{self, Output};
use super::printer::{ACK_BYTES, CLOSE_TIMEOUT, CONFIRM_TIMEOUT, PrintFlags};
use super::signals;
use crate::client::{Client, Replay, ReplayError, StreamMessage, StreamReader};
use crate::time::Timestamp;

/// Printed messages are acknowledged at least this often, which is well below what a durable place lets be under way.
const ACK_MESSAGES: usize = 4096;

#[derive(clap::Args)]
#[group(conflicts_with_all = ["channel", "group", "take_queue", "last_values", "prefetch", "lossy"])]
pub struct ReplayFlags {
    /// Start in a stream's history, this long ago (10m) or at this time (2026-01-31T09:30:00Z), and go on live
    #[arg(long, value_name = "TIME", value_parser = time)]
    since: Option<SystemTime>,
    /// Start in a stream's history, at this sequence number or at `start`, and go on live
    #[arg(long, value_name = "SEQUENCE", value_parser = sequence, conflicts_with = "since")]
    from: Option<Start>,
    /// Stop reading the stream after this time, which may be `now`, or after this sequence number
    #[arg(long, value_name = "TIME|SEQUENCE", value_parser = end)]
    until: Option<End>,
    /// Replay at this multiple of the pace at which the messages were stored [default: as fast as possible]
    #[arg(long, value_name = "FACTOR", value_parser = speed)]
    speed: Option<f64>,
    /// Read this stream [default: the one that keeps PATTERN]
    #[arg(long, value_name = "NAME")]
    stream: Option<String>,
}

#[derive(Clone, Copy)]
enum Start {
    First,
    Sequence(u64),
}

#[derive(Clone, Copy)]
enum End {
    Time(SystemTime),
    Sequence(u64),
}

fn time(text: &str) -> Result<SystemTime, &'static str> {
    let ago = if text == "now" { Ok(Default::default()) } else { humantime::parse_duration(text) };
    let nanos = match ago {
        Ok(ago) => return Ok(SystemTime::now().checked_sub(ago).unwrap_or(SystemTime::UNIX_EPOCH)),
        Err(_) => Timestamp::try_from(text.to_owned()),
    };
    let time = nanos.map(|it| SystemTime::UNIX_EPOCH + it.since(Timestamp(0)));
    time.map_err(|_| "write how long ago, such as 10m, or a time with its zone, such as 2026-01-31T09:30:00Z")
}

fn sequence(text: &str) -> Result<Start, &'static str> {
    let start = if text == "start" { Ok(Start::First) } else { text.parse().map(Start::Sequence) };
    start.map_err(|_| "write start or a sequence number; for a time, use --since")
}

fn end(text: &str) -> Result<End, String> {
    let time = |_| time(text).map(End::Time).map_err(|why| format!("{why}; or now, or a sequence number"));
    text.parse().map(End::Sequence).or_else(time)
}

fn speed(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|it: &f64| it.is_finite() && *it > 0.0).ok_or("write a number above 0, such as 0.5 or 10")
}

impl ReplayFlags {
    pub fn are_given(&self) -> bool {
        let Self { since, from, until, speed, stream } = self;
        since.is_some() || from.is_some() || until.is_some() || speed.is_some() || stream.is_some()
    }

    pub fn apply<'a>(&'a self, mut replay: Replay<'a>) -> Replay<'a> {
        if let Some(time) = self.since {
            replay = replay.since(time);
        }
        if let Some(Start::Sequence(sequence)) = self.from {
            replay = replay.from_sequence(sequence);
        }
        if let Some(factor) = self.speed {
            replay = replay.speed(factor);
        }
        if let Some(name) = &self.stream {
            replay = replay.stream(name);
        }
        match self.until {
            Some(End::Time(time)) => replay.until(time),
            Some(End::Sequence(sequence)) => replay.until_sequence(sequence),
            None => replay,
        }
    }
}

/// Words the remedies of the library's errors as commands and flags.
pub fn explain(error: ReplayError, filter: &FilterArgs) -> anyhow::Error {
    match error {
        ReplayError::NotKept(pattern) => {
            let is_simple = |text: &str, more: &str| text.chars().all(|it| it.is_alphanumeric() || more.contains(it));
            let name = pattern.split('.').next().filter(|word| is_simple(word, "-_")).unwrap_or("history");
            let quoted = format!("'{}'", pattern.replace('\'', r"'\''"));
            let subjects = if is_simple(&pattern, "._") { &pattern } else { &quoted };
            let exact = if filter.exact { " --exact" } else { "" };
            anyhow!(
                "no stream keeps {pattern:?}, or the user may not read all of it; keep it from now on with \
                 `corecast stream add {name} --subjects {subjects}{exact} --max-age 7d`"
            )
        }
        ReplayError::SeveralStreams(_) => anyhow!(plain(&format!("{error} with --stream"))),
        error => error.into(),
    }
}

/// Prints a stream's messages until it is time to stop, and then closes the client.
pub async fn print(client: Client, reader: StreamReader, flags: &PrintFlags) -> Result<()> {
    note("subscribed");
    if let Some(subjects) = reader.keeps_only() {
        note(plain(&format!("stream {:?} keeps only {}, so nothing else comes", reader.stream(), subjects.join(","))));
    }
    let reporter = connection::report(client.events());
    let mut printer = Printer { reader, output: Output::new(flags.json), last: None, weight: 0, trimmed: 0 };
    let mut failure = None;
    let printed = printer.print_all(flags, &mut failure).await.and_then(|()| printer.write_out());
    printer.note_trimmed();
    let confirmed = timeout(CONFIRM_TIMEOUT, printer.reader.flush()).await;
    drop(printer);
    _ = timeout(CLOSE_TIMEOUT, client.close()).await;
    _ = timeout(CLOSE_TIMEOUT, reporter).await;
    failure.map_or(Ok(()), Err)?;
    output::ignore_broken_pipe(printed)?;
    Ok(confirmed
        .ok()
        .context("the broker has not confirmed the durable's place, so some messages may come again")??)
}

struct Printer {
    reader: StreamReader,
    output: Output,
    /// The last message that was printed and may not have left the process yet.
    last: Option<StreamMessage>,
    /// The bytes that have been printed since the last acknowledgement, with a few more for each message.
    weight: usize,
    /// How many trimmed messages have been reported.
    trimmed: u64,
}

impl Printer {
    async fn print_all(&mut self, flags: &PrintFlags, failure: &mut Option<ReplayError>) -> std::io::Result<()> {
        let mut reader_gone = pin!(output::reader_gone());
        let mut left = flags.count.unwrap_or(u64::MAX);
        while left > 0 && !signals::is_raised() {
            let next = match poll_once(self.reader.next()).await {
                Some(next) => next,
                None => {
                    self.write_out()?;
                    self.note_trimmed();
                    flags.wait(self.reader.next(), reader_gone.as_mut()).await
                }
            };
            let Some(Ok(message)) = next else {
                *failure = next.and_then(Result::err);
                break;
            };
            self.note_trimmed();
            self.output.print_stored(&message)?;
            self.weight += message.payload().len() + ACK_BYTES / ACK_MESSAGES;
            self.last = Some(message);
            if self.weight > ACK_BYTES {
                self.write_out()?;
            }
            left -= 1;
        }
        Ok(())
    }

    /// Flushes stdout and then acknowledges what was printed, so that the place never passes a message that has not
    /// left the process.
    fn write_out(&mut self) -> std::io::Result<()> {
        self.output.flush()?;
        if let Some(last) = self.last.take() {
            self.reader.ack(&last);
        }
        self.weight = 0;
        Ok(())
    }

    #[inline]
    fn note_trimmed(&mut self) {
        if let count @ 1.. = self.reader.trimmed() - std::mem::replace(&mut self.trimmed, self.reader.trimmed()) {
            note(format_args!("missed {count} message(s), which the stream no longer has"));
        }
    }
}
