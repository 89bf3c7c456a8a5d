//! Finds the stream for a pattern, and opens a consumer at a reader's place in it.
//!
//! A reader without a durable place gets a passing consumer each time. A durable consumer may have sent messages that
//! never reached this reader, and would send them again late and out of order. So those are read through a passing
//! consumer first, and acknowledged to the durable one.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde_json::json;

use super::api::{self, ConsumerInfo, ConsumerSettings, Names, StreamInfo};
use super::place::{End, Place, Run, Start, Then};
use super::{ReplayError, nanos_of, stamp};
use crate::address::Subject;
use crate::client::{Client, Events, Subscription};
use crate::wire::nats::headers::VERSION as STATUS_HEADER;

/// How many messages one pull asks for. Two are under way, so the broker never waits for the next.
const BATCH: u64 = 8192;
const PULL_EXPIRES: Duration = Duration::from_secs(60);
pub const HEARTBEAT: Duration = Duration::from_secs(5);
/// How long the broker keeps a passing consumer whose reader has gone without a word.
const INACTIVE_THRESHOLD: Duration = Duration::from_secs(30);
const MAX_UNACKED: i64 = 65_536;
/// A reader hides what is sent again, so there is no use in doing that soon.
const ACK_WAIT: Duration = Duration::from_secs(3600);

/// What a reader reads, which stays the same while it lasts.
pub struct Target {
    client: Client,
    pub stream: String,
    info: StreamInfo,
    filters: Vec<String>,
    durable: Option<String>,
}

/// An open consumer, and the subscription that its messages come to.
pub struct Feed {
    target: Arc<Target>,
    consumer: String,
    is_passing: bool,
    inbox: String,
    pub subscription: Subscription,
    pub events: Events,
    pub run: Run,
    /// How many messages have been asked for and have not come.
    due: u64,
}

/// The reader's place after an opening, and its feed unless it has come to its end.
pub type Opened = (Place, Option<Feed>);

impl Target {
    pub async fn find(
        client: Client,
        pattern: &str,
        filters: Vec<String>,
        stream: Option<&str>,
    ) -> Result<Self, ReplayError> {
        let mut names = BTreeSet::from_iter(stream.map(String::from));
        for filter in filters.iter().filter(|_| stream.is_none()) {
            let found = api::call(&client, "STREAM.NAMES", &json!({ "subject": filter }).to_string()).await?;
            names.extend(found.and_then(|it: Names| it.streams).into_iter().flatten());
        }
        if names.len() > 1 {
            return Err(ReplayError::SeveralStreams(names.into_iter().collect()));
        }
        let stream = names.pop_first().ok_or_else(|| ReplayError::NotKept(pattern.into()))?;
        Ok(Self { info: stream_info(&client, &stream).await?, client, stream, filters, durable: None })
    }

    pub fn subjects(&self) -> &[String] {
        &self.info.config.subjects
    }

    /// Whether each filter lies within one of the stream's subjects. A stream that only copies others counts as whole.
    pub fn keeps_all(&self) -> bool {
        let is_kept = |filter: &String| self.subjects().iter().any(|kept| covers(kept, filter));
        self.subjects().is_empty() || self.filters.iter().all(is_kept)
    }

    /// Makes a durable consumer at `place`, or moves `place` to the one that is there.
    pub async fn attach(&mut self, name: &str, place: &mut Place) -> Result<(), ReplayError> {
        self.durable = Some(name.into());
        if let Some(info) = self.consumer_info(name).await? {
            place.next = self.resumption(&info).ok_or_else(|| ReplayError::OtherPlace(name.into()))?;
            place.trimmed += info.corecast_trimmed;
            return Ok(());
        }
        place.skip_trimmed(self.info.state.first_seq);
        let settings = ConsumerSettings {
            durable_name: Some(name.into()),
            ack_wait: Some(ACK_WAIT.as_nanos() as i64),
            max_ack_pending: Some(within(MAX_UNACKED, self.info.config.consumer_limits.max_ack_pending)),
            ..ConsumerSettings::new(place.next, &self.filters, "all")
        };
        self.create(settings).await.map(drop)
    }

    /// Returns where a durable consumer's reader goes on, unless the consumer is not one that `attach` could have made.
    fn resumption(&self, info: &ConsumerInfo) -> Option<Start> {
        let config = &info.config;
        let filters = BTreeSet::from_iter(config.filter_subject.iter().chain(&config.filter_subjects));
        let fits = filters == self.filters.iter().collect() && config.ack_policy == "all";
        let start = config.start().filter(|_| fits && config.deliver_subject.is_none())?;
        let done = if info.num_ack_pending == 0 { &info.delivered } else { &info.ack_floor };
        Some(if done.consumer_seq == 0 { start } else { Start::Sequence(done.stream_seq.saturating_add(1)) })
    }

    /// Opens a consumer at `place`. It waits for a connection for as long as the client tries to make one.
    pub async fn open(self: Arc<Self>, mut place: Place) -> Result<Opened, ReplayError> {
        while !place.has_ended() {
            let (mut feed, pending) = self.open_once(&mut place).await?;
            let then = if pending == 0 { place.run_dry(&feed.run) } else { Then::ReadOn };
            match then {
                Then::End => break,
                Then::Reopen => {}
                Then::ReadOn => {
                    feed.ask_for_more(0);
                    return Ok((place, Some(feed)));
                }
            }
        }
        Ok((place, None))
    }

    /// Returns a feed that has not pulled yet, and how many messages it has now.
    async fn open_once(self: &Arc<Self>, place: &mut Place) -> Result<(Feed, u64), ReplayError> {
        // Each feed has an inbox of its own, so that nothing of an earlier one can reach it.
        let inbox = format!("{}.{:032x}", Subject::INBOX, fastrand::u128(..));
        let subscription = self.client.subscribe(&inbox).exact().await?;
        let (events, now) = (self.client.events(), nanos_of(SystemTime::now()));
        let StreamInfo { created, config, state } = stream_info(&self.client, &self.stream).await?;
        if created != self.info.created || state.last_seq < place.last_read {
            return Err(ReplayError::Replaced(self.stream.clone()));
        }
        let is_last = place.end.is_some_and(|end| match end {
            End::Sequence(last) => last <= state.last_seq,
            End::Time(last) => last <= now,
        });
        let mut durable = None;
        if let Some(name) = &self.durable {
            // The last acknowledgement may have been lost with a connection.
            self.acknowledge(place.last_acked);
            durable = Some(self.consumer_info(name).await?.ok_or_else(|| ReplayError::NoPlace(name.clone()))?);
        }
        let is_ahead = |it: &mut ConsumerInfo| {
            let has_all = matches!(place.next, Start::Sequence(next) if next > it.delivered.stream_seq);
            it.delivered.consumer_seq > 0 && !has_all
        };
        let repeats_through = durable.take_if(is_ahead).map(|it| it.delivered.stream_seq);
        let is_passing = durable.is_none();
        let info = match durable {
            Some(info) => info,
            None => {
                place.skip_trimmed(state.first_seq);
                let threshold = within(INACTIVE_THRESHOLD.as_nanos() as i64, config.consumer_limits.inactive_threshold);
                let settings = ConsumerSettings::new(place.next, &self.filters, "none");
                self.create(ConsumerSettings { inactive_threshold: Some(threshold), mem_storage: true, ..settings })
                    .await?
            }
        };
        let run = Run { delivery: info.delivered.consumer_seq, repeats_through, is_last };
        let feed =
            Feed { target: self.clone(), consumer: info.name, is_passing, inbox, subscription, events, run, due: 0 };
        Ok((feed, info.num_pending))
    }

    async fn consumer_info(&self, name: &str) -> Result<Option<ConsumerInfo>, ReplayError> {
        api::call(&self.client, &format!("CONSUMER.INFO.{}.{name}", self.stream), "").await
    }

    async fn create(&self, settings: ConsumerSettings) -> Result<ConsumerInfo, ReplayError> {
        let name = settings.durable_name.as_ref().map_or(String::new(), |name| format!(".{name}"));
        let body = json!({ "stream_name": self.stream, "config": settings }).to_string();
        let info = api::call(&self.client, &format!("CONSUMER.CREATE.{}{name}", self.stream), &body).await?;
        info.ok_or_else(|| ReplayError::NoStream(self.stream.clone()))
    }

    /// Returns the subject that acknowledges a message and all before it, if there is a durable place and a message.
    fn ack_subject(&self, sequence: u64) -> Option<String> {
        let name = self.durable.as_ref().filter(|_| sequence > 0)?;
        Some(format!("{}{}.{name}.1.{sequence}.1.0.0", stamp::PREFIX, self.stream))
    }

    pub fn acknowledge(&self, sequence: u64) {
        if let Some(subject) = self.ack_subject(sequence) {
            api::post(&self.client, &subject, None, "");
        }
    }

    /// Acknowledges, and returns once the broker has that on its disk.
    pub async fn confirm(&self, sequence: u64) -> Result<(), ReplayError> {
        let Some(subject) = self.ack_subject(sequence) else { return Ok(()) };
        match api::request(&self.client, &subject, b"").await {
            Ok(answer) if answer.headers().is_empty() => Ok(()),
            Ok(answer) if answer.headers().get(STATUS_HEADER) == Some(b"503 Not Delivered") => {
                Err(ReplayError::Refused(
                    "it stopped before it had stored the place, so some messages will come again".into(),
                ))
            }
            Ok(_) | Err(ReplayError::Unsupported) => {
                Err(ReplayError::NoPlace(self.durable.clone().unwrap_or_default()))
            }
            Err(error) => Err(error),
        }
    }
}

impl Feed {
    /// Notes that `count` of the messages that were asked for have come or will not come, and pulls if few are due.
    #[inline]
    pub fn ask_for_more(&mut self, count: u64) {
        self.due = self.due.saturating_sub(count);
        while self.due <= BATCH {
            self.pull();
        }
    }

    fn pull(&mut self) {
        let (expires, heartbeat) = (PULL_EXPIRES.as_nanos() as u64, HEARTBEAT.as_nanos() as u64);
        let body = json!({ "batch": BATCH, "expires": expires, "idle_heartbeat": heartbeat });
        self.post("MSG.NEXT", &body.to_string());
        self.due += BATCH;
    }

    fn post(&self, request: &str, body: &str) {
        let subject = format!("$JS.API.CONSUMER.{request}.{}.{}", self.target.stream, self.consumer);
        api::post(&self.target.client, &subject, Some(&self.inbox), body);
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        if self.is_passing && self.target.client.connection_id().is_some() {
            self.post("DELETE", "");
        }
    }
}

async fn stream_info(client: &Client, name: &str) -> Result<StreamInfo, ReplayError> {
    api::call(client, &format!("STREAM.INFO.{name}"), "").await?.ok_or_else(|| ReplayError::NoStream(name.into()))
}

/// Lowers a setting to a stream's limit for its consumers, of which 0 and less mean that there is none.
fn within(wanted: i64, limit: i64) -> i64 {
    if limit > 0 { wanted.min(limit) } else { wanted }
}

/// Whether the first of two filters in NATS's notation matches every subject that the second does.
fn covers(wide: &str, narrow: &str) -> bool {
    let mut words = narrow.split('.');
    for step in wide.split('.') {
        match (step, words.next()) {
            (">", Some(_)) => return true,
            (_, None | Some(">")) => return false,
            (step, Some(word)) if step != "*" && step != word => return false,
            _ => {}
        }
    }
    words.next().is_none()
}
