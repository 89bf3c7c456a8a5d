//! Reads a stream's history, and goes on into its live feed. This module has the builder. `reader` gives the messages,
//! `place` decides what each delivery means, `open` makes the consumers, and `api` speaks JetStream's API.

mod api;
mod error;
mod open;
mod place;
mod reader;
#[doc(hidden)]
pub mod stamp;

use std::pin::Pin;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

pub use error::ReplayError;
use open::Target;
use place::{End, Place, Start};
pub use reader::{StreamMessage, StreamReader};

use super::{Client, Keys};
use crate::address::Pattern;

/// A reading of a stream that is about to begin. Add to it, and await it.
///
/// ```no_run
/// # use std::time::{Duration, SystemTime};
/// # async fn run(client: corecast::client::Client) -> Result<(), corecast::client::ReplayError> {
/// let mut ships = client.replay("ais").since(SystemTime::now() - Duration::from_secs(600)).await?;
/// while let Some(report) = ships.next().await {
///     let report = report?;
///     println!("{}: {}", report.sequence(), report.payload().escape_ascii());
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
#[must_use = "nothing is read until this is awaited"]
pub struct Replay<'a> {
    client: &'a Client,
    pattern: &'a str,
    is_exact: bool,
    stream: Option<&'a str>,
    start: Start,
    end: Option<End>,
    durable: Option<&'a str>,

    speed: Option<f64>,
    keys: Option<&'a Keys>,
    opens_dead_letters: bool,
}

impl<'a> Replay<'a> {
    pub(super) fn new(client: &'a Client, pattern: &'a str) -> Self {
        Self {
            client,
            pattern,
            is_exact: false,
            stream: None,
            start: Start::First,
            end: None,
            durable: None,
            speed: None,
            keys: None,
            opens_dead_letters: false,
        }
    }

    /// Makes a pattern without wildcards match that subject alone, and none beneath it.
    pub fn exact(self) -> Self {
        Self { is_exact: true, ..self }
    }

    /// Reads this stream. That is needed for a mirror, and where several streams keep parts of the pattern.
    pub fn stream(self, name: &'a str) -> Self {
        Self { stream: Some(name), ..self }
    }

    /// Starts at the first message that was stored at this time or later, by the broker's clock.
    pub fn since(self, time: SystemTime) -> Self {
        Self { start: Start::Time(nanos_of(time)), ..self }
    }

    /// Starts at this sequence number. A stream's first message has 1.
    pub fn from_sequence(self, sequence: u64) -> Self {
        Self { start: Start::Sequence(sequence.max(1)), ..self }
    }

    /// Ends after the last message that was stored by this time, which may be in the future.
    pub fn until(self, time: SystemTime) -> Self {
        Self { end: Some(End::Time(nanos_of(time))), ..self }
    }

    /// Ends after this sequence number, and waits for it if the stream has not come so far.
    pub fn until_sequence(self, sequence: u64) -> Self {
        Self { end: Some(End::Sequence(sequence)), ..self }
    }

    /// Has the broker keep the place under this name, which [`StreamReader::ack`] moves on.
    ///
    /// If the stream has a place of that name, reading goes on from there, and the start that was asked for is ignored.
    /// A place is for one reader at a time.
    pub fn durable(self, name: &'a str) -> Self {
        Self { durable: Some(name), ..self }
    }

    /// Gives the messages at this multiple of the pace at which they were stored. Without it, they come at once.
    pub fn speed(self, factor: f64) -> Self {
        Self { speed: Some(factor), ..self }
    }

    /// Opens every message with one of `keys`, as [`Subscription::unscramble`](super::Subscription::unscramble) does.
    pub fn unscramble(self, keys: &'a Keys) -> Self {
        Self { keys: Some(keys), ..self }
    }

    /// Opens scrambled dead letters too, as [`Opened::dead_letters`](super::Opened::dead_letters) does.
    pub fn dead_letters(self) -> Self {
        Self { opens_dead_letters: true, ..self }
    }

    async fn start(self) -> Result<StreamReader, ReplayError> {
        let pattern = if self.is_exact { Pattern::exact(self.pattern) } else { Pattern::new(self.pattern) };
        let filters = pattern?.to_nats_filters()?;
        self.stream.into_iter().chain(self.durable).try_for_each(api::check_name)?;
        if self.speed.is_some_and(|factor| !(factor.is_finite() && factor > 0.0)) {
            return Err(ReplayError::Speed);
        }
        let mut target = Target::find(self.client.clone(), self.pattern, filters, self.stream).await?;
        let mut place = Place::new(self.start, self.end);
        if let Some(name) = self.durable {
            target.attach(name, &mut place).await?;
        }
        let target = Arc::new(target);
        let opened = target.clone().open(place).await?;
        let keys = self.keys.map(|keys| (keys.clone(), self.opens_dead_letters));
        Ok(StreamReader::new(target, opened, self.speed, keys))
    }
}

impl<'a> IntoFuture for Replay<'a> {
    type Output = Result<StreamReader, ReplayError>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send + 'a>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.start())
    }
}

/// Converts a time to nanoseconds since 1970, or to the nearest that JetStream's times can hold.
fn nanos_of(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_nanos().min(i64::MAX as u128) as u64)
}
