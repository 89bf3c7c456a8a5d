//! Prints and acknowledges a subscription's messages for `sub` and `tail` until it is time to stop, and ends in good
//! order. The format of a line is left to `output`.

use std::io;
use std::pin::{Pin, pin};
use std::time::Duration;

use anyhow::ensure;
use futures_lite::future::poll_once;
use tokio::time::{sleep, timeout};

use super::output::{self, Output};
use super::{connection, signals};
use crate::client::{Client, FlushError, Message, Opened, SubscribeError, Unopened};

/// How long to wait for the broker to confirm the acknowledgements, which is long enough for it to restart.
pub const CONFIRM_TIMEOUT: Duration = Duration::from_secs(30);
pub const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
/// The extra wait before an idle exit. A process that was paused finds its idle time over before it has read what came
/// meanwhile.
const IDLE_GRACE: Duration = Duration::from_millis(100);
/// Printed payloads are acknowledged once they are this many bytes, so that few come again if stdout blocks for good.
pub const ACK_BYTES: usize = 32 * 1024;

#[derive(clap::Args)]
pub struct PrintFlags {
    /// Exit after this many messages
    #[arg(long, value_name = "N")]
    pub count: Option<u64>,
    /// Exit after this long without a message, such as 2s or 500ms
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    idle_exit: Option<Duration>,
    /// Print each message as a JSON object, with its address and headers
    #[arg(long)]
    pub json: bool,
}

impl PrintFlags {
    /// Waits for the next message, and gives `None` if it is time to stop first.
    pub async fn wait<T>(
        &self,
        next: impl Future<Output = Option<T>>,
        reader_gone: Pin<&mut impl Future>,
    ) -> Option<T> {
        tokio::select! {
            biased;
            next = next => next,
            _ = reader_gone => None,
            () = signals::raised() => None,
            () = idle(self.idle_exit.unwrap_or_default()), if self.idle_exit.is_some() => None,
        }
    }
}

pub struct Printer {
    subscription: Opened,
    output: Output,
    /// Messages from backlogs that may not have left the process yet, and the bytes of their payloads.
    printed: Vec<Message>,
    printed_bytes: usize,
    /// The most printed messages that may wait for their acknowledgement. It is well below the prefetch, so that the
    /// broker never has to wait.
    most_printed: usize,
    has_acked: bool,
    /// The message that could not be opened, at which printing has stopped.
    unopened: Option<Unopened>,
}

impl Printer {
    pub fn new(subscription: Opened, output: Output, prefetch: u32) -> Self {
        let most_printed = prefetch as usize / 4;
        Self { subscription, output, printed: vec![], printed_bytes: 0, most_printed, has_acked: false, unopened: None }
    }

    /// Prints the messages, and then closes the client. With `last_values`, it marks their end on stderr.
    pub async fn run(mut self, client: Client, flags: &PrintFlags, last_values: bool) -> anyhow::Result<()> {
        connection::note("subscribed");
        let reporter = connection::report(client.events());
        let printed = self.print_all(flags, last_values).await.and_then(|()| self.write_out());
        let discarded = self.subscription.discarded();
        // While the subscription lasts, its acknowledgements are sent again after a lost connection.
        let mut confirmed = Ok(());
        if self.has_acked {
            confirmed = timeout(CONFIRM_TIMEOUT, client.flush()).await.unwrap_or(Err(FlushError::AcksLost));
        }
        drop(self.subscription);
        // Closing gives back the messages that were taken ahead. If it fails, the broker takes them back by itself.
        _ = timeout(CLOSE_TIMEOUT, client.close()).await;
        match (timeout(CLOSE_TIMEOUT, reporter).await.unwrap_or(Ok(None))?, self.unopened) {
            (Some(refusal), _) => return Err(SubscribeError::Refused(refusal).into()),
            (None, Some(unopened)) => return Err(unopened.into()),
            (None, None) => output::ignore_broken_pipe(printed).and(confirmed.map_err(Into::into))?,
        }
        ensure!(
            discarded == 0,
            "the output lacks {discarded} message(s), for which there was no room; read faster, or give the broker \
             more room in limits.memory, limits.outbox or the durable's policy"
        );
        Ok(())
    }

    async fn print_all(&mut self, flags: &PrintFlags, last_values: bool) -> io::Result<()> {
        let mut reader_gone = pin!(output::reader_gone());
        let mut left = flags.count.unwrap_or(u64::MAX);
        while last_values && left > 0 && !signals::is_raised() {
            let Some(value) = self.subscription.next_last_value().await else {
                self.output.flush()?;
                connection::note("caught up");
                break;
            };
            if !self.print(value)? {
                return Ok(());
            }
            left -= 1;
        }
        while left > 0 && !signals::is_raised() {
            let next = match poll_once(self.subscription.next()).await {
                Some(next) => next,
                None => {
                    self.write_out()?;
                    flags.wait(self.subscription.next(), reader_gone.as_mut()).await
                }
            };
            if !next.map_or(Ok(false), |next| self.print(next))? {
                break;
            }
            left -= 1;
        }
        Ok(())
    }

    /// Prints one message, and returns whether to go on. A tail shows a message that it cannot open as it came, since
    /// it takes nothing.
    #[inline]
    fn print(&mut self, message: Result<Message, Unopened>) -> io::Result<bool> {
        let message = match message {
            Ok(message) => message,
            Err(unopened) if self.output.is_tail() => unopened.message().clone(),
            Err(unopened) => {
                self.unopened = Some(unopened);
                return Ok(false);
            }
        };
        self.output.print(&message)?;
        if message.id().is_some() {
            (self.has_acked, self.printed_bytes) = (true, self.printed_bytes + message.payload().len());
            self.printed.push(message);
            if self.printed.len() > self.most_printed || self.printed_bytes > ACK_BYTES {
                self.write_out()?;
            }
        }
        Ok(true)
    }

    /// Flushes stdout and then acknowledges what was printed, so that a message is acknowledged only once it has left
    /// the process.
    fn write_out(&mut self) -> io::Result<()> {
        self.output.flush()?;
        self.printed.drain(..).for_each(|message| self.subscription.ack(&message));
        self.printed_bytes = 0;
        Ok(())
    }
}

async fn idle(time: Duration) {
    sleep(time).await;
    sleep(IDLE_GRACE.min(time)).await;
}
