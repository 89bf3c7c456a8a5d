//! The stream of a replay's messages. It polls one consumer at a time, opens the next when `place` says so, and keeps
//! the pace.

use std::fmt;
use std::future::poll_fn;
use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures_core::Stream;
use tokio::time::{Instant, Sleep, sleep, sleep_until};

use super::ReplayError;
use super::open::{Feed, HEARTBEAT, Opened, Target};
use super::place::{End, Place, Then};
use super::stamp::{Stamp, number};
use crate::client::protection::unscramble;
use crate::client::{Closed, Event, Keys, Message, PublishError, RequestError, SubscribeError};
use crate::wire::nats::headers::VERSION as STATUS_HEADER;

const TRIMMED_HEADER: &str = "Corecast-Trimmed";
/// A consumer that sends nothing for this long, not even a heartbeat, is given up.
const SILENCE: Duration = HEARTBEAT.saturating_mul(3);
/// The wait before a consumer that gave nothing is replaced, so that a lasting fault does not keep the broker busy.
const RETRY_AFTER: Duration = Duration::from_millis(100);
/// A slow pace can put a message later than an `Instant` can say, so it is held for no longer than this.
const LONGEST_HOLD: Duration = Duration::from_secs(10 * 365 * 86_400);

/// A message from a stream. The methods of [`Message`] work on it too, but its reply address is the broker's, so do not
/// answer it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StreamMessage {
    message: Message,
    stamp: Stamp,
    trimmed: u64,
}

impl StreamMessage {
    /// Its number in the stream, which no other message there ever has.
    #[inline]
    pub fn sequence(&self) -> u64 {
        self.stamp.sequence
    }

    /// When the broker stored it.
    pub fn time(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_nanos(self.stamp.time)
    }

    /// How many more messages the broker had for this reader when it sent this one. At 0, the reader has caught up.
    pub fn pending(&self) -> u64 {
        self.stamp.pending
    }

    /// How many messages just ahead of this one were [trimmed](StreamReader::trimmed) before they could be read.
    pub fn trimmed(&self) -> u64 {
        self.trimmed
    }

    /// The message without its place in the stream.
    pub fn into_message(self) -> Message {
        self.message
    }
}

impl Deref for StreamMessage {
    type Target = Message;

    #[inline]
    fn deref(&self) -> &Message {
        &self.message
    }
}

/// The messages of a [replay](crate::client::Client::replay), in the stream's order, each once.
///
/// It lasts through reconnections and restarts of the broker. It ends at the end that was asked for, when the client
/// closes, or after any error other than [`ReplayError::Unopened`].
pub struct StreamReader {
    target: Arc<Target>,
    place: Place,
    state: State,
    /// How many of the trimmed messages the application has been told of with a message.
    trimmed_told: u64,
    pace: Option<Pace>,
    /// The keys, and whether they open dead letters.
    keys: Option<(Keys, bool)>,
}

enum State {
    /// The future is kept here, so that a cancelled call does not start it over.
    Opening(Pin<Box<dyn Future<Output = Result<Opened, ReplayError>> + Send>>),
    Reading(Box<Reading>),
    Ended,
}

struct Reading {
    feed: Feed,
    /// Whether anything has come since `silence` was last set, and whether any message has been given at all.
    is_heard: bool,
    has_given: bool,
    silence: Pin<Box<Sleep>>,
    /// It is due at the reader's end, if that is a time that has yet to come.
    end: Option<Pin<Box<Sleep>>>,
}

/// Holds each message until its time, counted from the first.
struct Pace {
    speed: f64,
    /// When the first message was given, and when it was stored.
    first: Option<(Instant, u64)>,
    held: Option<(StreamMessage, Pin<Box<Sleep>>)>,
}

impl StreamReader {
    pub(super) fn new(target: Arc<Target>, opened: Opened, speed: Option<f64>, keys: Option<(Keys, bool)>) -> Self {
        let pace = speed.map(|speed| Pace { speed, first: None, held: None });
        Self { target, place: opened.0, state: State::of(opened), trimmed_told: 0, pace, keys }
    }

    /// Waits for the next message. Cancelling it loses none.
    #[inline]
    pub async fn next(&mut self) -> Option<Result<StreamMessage, ReplayError>> {
        poll_fn(|context| Pin::new(&mut *self).poll_next(context)).await
    }

    /// Moves the [durable](super::Replay::durable) place past this message and all before it. Without one, it does
    /// nothing.
    ///
    /// Each call sends a message, so a fast reader acknowledges only now and then. The broker stops sending while
    /// 65,536 messages are unacknowledged.
    pub fn ack(&mut self, message: &StreamMessage) {
        if message.sequence() > self.place.last_acked {
            self.place.last_acked = message.sequence();
            self.target.acknowledge(message.sequence());
        }
    }

    /// Waits until the broker has the acknowledgements on its disk, through a reconnection if need be.
    pub async fn flush(&mut self) -> Result<(), ReplayError> {
        self.target.confirm(self.place.last_acked).await
    }

    /// How many messages the stream's limits or a purge have removed before this reader came to them. The count may
    /// include those of the stream's other subjects.
    #[inline]
    pub fn trimmed(&self) -> u64 {
        self.place.trimmed
    }

    /// The name of the stream.
    pub fn stream(&self) -> &str {
        &self.target.stream
    }

    /// If the stream keeps only a part of the pattern, returns the subjects that it keeps, as NATS writes them.
    pub fn keeps_only(&self) -> Option<&[String]> {
        (!self.target.keeps_all()).then(|| self.target.subjects())
    }

    #[inline]
    fn poll_message(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<StreamMessage, ReplayError>>> {
        loop {
            let outcome = match &mut self.state {
                State::Ended => return Poll::Ready(None),
                State::Reading(reading) => ready!(reading.poll(&mut self.place, context)),
                State::Opening(opening) => ready!(opening.as_mut().poll(context)).map(|opened| {
                    self.place = Place { last_acked: self.place.last_acked, ..opened.0 };
                    self.state = State::of(opened);
                    (None, Then::ReadOn)
                }),
            };
            let (message, then) = match outcome {
                Ok(outcome) => outcome,
                Err(error) => {
                    self.state = State::Ended;
                    return Poll::Ready((!is_closed_by_application(&error)).then_some(Err(error)));
                }
            };
            match then {
                Then::ReadOn => {}
                Then::Reopen => self.reopen(),
                Then::End => self.state = State::Ended,
            }
            if let Some((message, stamp)) = message {
                let trimmed = self.place.trimmed - std::mem::replace(&mut self.trimmed_told, self.place.trimmed);
                return Poll::Ready(Some(Ok(StreamMessage { message, stamp, trimmed })));
            }
        }
    }

    #[cold]
    fn reopen(&mut self) {
        let has_given = matches!(&self.state, State::Reading(reading) if reading.has_given);
        let opening = self.target.clone().open(self.place);
        self.state = State::Opening(Box::pin(async move {
            if !has_given {
                sleep(RETRY_AFTER).await;
            }
            opening.await
        }));
    }

    #[inline]
    fn unscramble(&self, mut message: StreamMessage) -> Result<StreamMessage, ReplayError> {
        if let Some((keys, opens_dead_letters)) = &self.keys {
            message.message = unscramble(Some(keys), *opens_dead_letters, message.message)?;
        }
        Ok(message)
    }
}

fn is_closed_by_application(error: &ReplayError) -> bool {
    matches!(
        error,
        ReplayError::Subscribe(SubscribeError::Closed(Closed::ByApplication))
            | ReplayError::Request(
                RequestError::Closed(Closed::ByApplication)
                    | RequestError::Publish(PublishError::Closed(Closed::ByApplication))
            )
    )
}

impl State {
    fn of((place, feed): Opened) -> Self {
        let Some(feed) = feed else { return Self::Ended };
        let end = match place.end {
            Some(End::Time(last)) if !feed.run.is_last => {
                let left = (UNIX_EPOCH + Duration::from_nanos(last)).duration_since(SystemTime::now());
                Some(Box::pin(sleep(left.unwrap_or_default())))
            }
            _ => None,
        };
        let silence = Box::pin(sleep(SILENCE));
        Self::Reading(Box::new(Reading { feed, is_heard: false, has_given: false, silence, end }))
    }
}

/// A message for the application, if there is one, and what the reader must do next.
type Step = (Option<(Message, Stamp)>, Then);

impl Reading {
    #[inline]
    fn poll(&mut self, place: &mut Place, context: &mut Context<'_>) -> Poll<Result<Step, ReplayError>> {
        let message = match Pin::new(&mut self.feed.subscription).poll_next(context) {
            Poll::Ready(Some(message)) => message,
            Poll::Pending if !self.is_stale(context) => return Poll::Pending,
            _ => return Poll::Ready(Ok((None, Then::Reopen))),
        };
        self.is_heard = true;
        let Some(stamp) = message.whole_reply_to().and_then(|reply| Stamp::read(reply.as_bytes())) else {
            return Poll::Ready(self.take_status(place, &message).map(|then| (None, then)));
        };
        let trimmed = || message.headers().get(TRIMMED_HEADER).and_then(number).unwrap_or(0);
        let (is_given, then) = place.deliver(&mut self.feed.run, stamp, trimmed);
        if then == Then::ReadOn {
            self.feed.ask_for_more(1);
        }
        self.has_given |= is_given;
        Poll::Ready(Ok((is_given.then_some((message, stamp)), then)))
    }

    /// Whether it is no use to wait for this consumer, since the connection has broken, it is silent, or the end has come.
    fn is_stale(&mut self, context: &mut Context<'_>) -> bool {
        while let Poll::Ready(event) = Pin::new(&mut self.feed.events).poll_next(context) {
            if matches!(event, None | Some(Event::Disconnected { .. } | Event::Skipped { .. })) {
                return true;
            }
        }
        while self.silence.as_mut().poll(context).is_ready() {
            if !std::mem::take(&mut self.is_heard) {
                return true;
            }
            self.silence.as_mut().reset(Instant::now() + SILENCE);
        }
        self.end.as_mut().is_some_and(|end| end.as_mut().poll(context).is_ready())
    }

    #[cold]
    fn take_status(&mut self, place: &mut Place, message: &Message) -> Result<Then, ReplayError> {
        let figure = |name| message.headers().get(name).and_then(number);
        let status = String::from_utf8_lossy(message.headers().get(STATUS_HEADER).unwrap_or_default());
        let (code, text) = status.split_once(' ').unwrap_or((&status, ""));
        Ok(match (code, figure("Nats-Pending-Messages")) {
            ("", _) => Then::ReadOn,
            ("100", _) => match figure("Nats-Last-Consumer").zip(figure("Nats-Last-Stream")) {
                Some((delivery, sequence)) => place.heartbeat(&self.feed.run, delivery, sequence),
                None => Then::ReadOn,
            },
            ("408", Some(unfilled)) => {
                self.feed.ask_for_more(unfilled);
                Then::ReadOn
            }
            ("400" | "403" | "500", _) => return Err(ReplayError::Refused(text.into())),
            ("409", _) if text.starts_with("Exceeded") => return Err(ReplayError::Refused(text.into())),
            // The consumer has gone, and opening the next shows whether the stream has too.
            _ => Then::Reopen,
        })
    }
}

impl Pace {
    /// Returns the message if it is due, and otherwise holds it.
    fn admit(&mut self, message: StreamMessage) -> Option<StreamMessage> {
        let now = Instant::now();
        let (began, first) = *self.first.get_or_insert((now, message.stamp.time));
        let seconds = Duration::from_nanos(message.stamp.time.saturating_sub(first)).as_secs_f64() / self.speed;
        let due = began + Duration::from_secs_f64(seconds.min(LONGEST_HOLD.as_secs_f64()));
        if due <= now {
            return Some(message);
        }
        self.held = Some((message, Box::pin(sleep_until(due))));
        None
    }
}

impl Stream for StreamReader {
    type Item = Result<StreamMessage, ReplayError>;

    #[inline]
    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        loop {
            let due = match &mut this.pace {
                Some(Pace { held: held @ Some(_), .. }) => {
                    let Some((message, _)) = held.take_if(|(_, due)| due.as_mut().poll(context).is_ready()) else {
                        return Poll::Pending;
                    };
                    Some(message)
                }
                _ => match (ready!(this.poll_message(context)), &mut this.pace) {
                    (Some(Ok(message)), Some(pace)) => pace.admit(message),
                    (Some(Ok(message)), None) => Some(message),
                    (other, _) => return Poll::Ready(other),
                },
            };
            if let Some(message) = due {
                return Poll::Ready(Some(this.unscramble(message)));
            }
        }
    }
}

impl fmt::Debug for StreamReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StreamReader")
            .field("stream", &self.stream())
            .field("next", &self.place.next)
            .finish_non_exhaustive()
    }
}
