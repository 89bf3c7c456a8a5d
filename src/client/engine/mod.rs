//! A client's protocol state. It owns no socket, reads no clock, and takes its randomness from a seed.
//! Only the nonces of sealed packs come from the operating system.
//!
//! The application's calls are in this file. A driver does what [`Engine::link`] asks, feeds in bytes and the time,
//! and hands each [`Notice`] to whoever waits for it. This is not public API, and may change in any release.

mod admin_requests;
mod dialer;
mod dispositions;
mod incoming;
mod link;
mod outgoing;
mod packs;
mod queue;
mod requests;
mod subscriptions;
#[cfg(test)]
mod tests;
mod timers;
mod unanswered;

use std::collections::VecDeque;
use std::task::Poll;
use std::time::Instant;

pub use admin_requests::AdminRequest;
pub use link::Link;
pub use outgoing::Fault;
pub use queue::Batch;
pub use subscriptions::Interest;

use self::admin_requests::AdminRequests;
use self::dialer::Dialer;
use self::dispositions::Settlement;
use self::link::Phase;
use self::outgoing::Outgoing;
use self::packs::Packs;
use self::requests::Requests;
use self::subscriptions::{INBOX, Subscriptions};
pub use super::server_url::ServerUrl;
use super::{
    Closed, ConnectError, ConnectionId, Durable, Event, FlushError, Keys, Message, Options, PublishError, RequestError,
    StoreError, Stored, SubscribeError, SubscriptionId, pack,
};
use crate::address::{Address, Subject};
use crate::message::{ClientId, Disposition, Draft, Identity, SCHEDULE_ID_HEADER};
use crate::wire::native::ClientFrame;

/// Something that the driver must pass on to the application.
#[derive(Debug, PartialEq, Eq)]
pub enum Notice {
    Event(Event),
    /// A subscription whose [`Engine::read`] was pending has messages, or has ended.
    Readable(SubscriptionId),
    Subscribed(SubscriptionId, Result<(), SubscribeError>),
    Flushed(u32, Result<(), Fault>),
    Answered(u64, Result<Message, RequestError>),
    Stored(u64, Result<Stored, StoreError>),
    Done(u32, Result<Vec<Durable>, RequestError>),
}

type Notices = VecDeque<Notice>;

/// One client, through all its connections.
pub struct Engine {
    options: Options,
    phase: Phase,
    /// Whether the application has closed the client, which then only waits for the last flush.
    closing: bool,
    identity: Identity,
    dialer: Dialer,
    max_payload: usize,
    directory_id: u64,
    outgoing: Outgoing,
    packs: Packs,
    /// The start of a frame whose end has not come.
    partial: Vec<u8>,
    subscriptions: Subscriptions,
    requests: Requests,
    admin_requests: AdminRequests,
    notices: Notices,
}

impl Engine {
    /// Starts dialing the first of `urls`. The seed is the client's ID, and decides the jitter and the inbox's name.
    pub fn new(now: Instant, urls: &str, options: Options, seed: u128) -> Result<Self, ConnectError> {
        if options.name.as_ref().is_some_and(|name| name.len() > Options::MAX_NAME_BYTES) {
            return Err(ConnectError::NameTooLong);
        }
        let mut random = fastrand::Rng::with_seed(seed as u64);
        Ok(Self {
            phase: Phase::Dialing { since: now },
            closing: false,
            identity: Identity { client: ClientId(seed.to_le_bytes()), epoch: 0 },
            requests: Requests::new(&mut random),
            admin_requests: AdminRequests::default(),
            dialer: Dialer::new(now, ServerUrl::parse_list(urls)?, options.retry_first_connect, random),
            max_payload: 0,
            directory_id: 0,
            outgoing: Outgoing::default(),
            packs: Packs::default(),
            partial: Vec::new(),
            subscriptions: Subscriptions::new(options.subscription_limit),
            notices: Notices::new(),
            options,
        })
    }

    #[inline]
    pub fn next_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }

    pub fn connection_id(&self) -> Option<ConnectionId> {
        match self.phase {
            Phase::Online { connection, .. } => Some(connection),
            _ => None,
        }
    }

    /// The limit on payloads that the latest broker gave, or 0 before the first connection.
    pub fn max_payload(&self) -> usize {
        self.max_payload
    }

    pub fn directory_id(&self) -> u64 {
        self.directory_id
    }

    /// Whether a publish should go ahead rather than wait for room. On a closed client it goes ahead, so that it gets
    /// its error.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.outgoing.has_room(self.options.send_buffer) || self.closing || self.is_closed()
    }

    /// Buffers a message, for this connection or the next.
    #[inline]
    pub fn publish(&mut self, draft: &Draft<'_>) -> Result<(), PublishError> {
        self.check_publish(draft)?;
        self.packs.close_for(draft.address, &mut self.outgoing);
        self.outgoing.publish(draft);
        Ok(())
    }

    /// Like [`Engine::publish`], for a message that the transport may lose.
    #[inline]
    pub fn publish_lossy(&mut self, draft: &Draft<'_>) -> Result<(), PublishError> {
        self.check_publish(draft)?;
        self.outgoing.publish_lossy(draft);
        Ok(())
    }

    /// Adds a message to its channel's pack. Call [`Engine::expire`] once there is an open pack.
    pub fn pack(&mut self, draft: &Draft<'_>, keys: Option<&Keys>) -> Result<(), PublishError> {
        let Address::Channel(channel) = draft.address else { return Err(PublishError::PackedSubject) };
        self.check_open()?;
        let capacity = pack::capacity(self.max_payload);
        // A `latest` message gets a pack of its own, because the broker keeps the whole pack as the last value.
        // So does one with a schedule ID, because the broker replaces a whole pack.
        let is_replaceable = draft.choices.is_latest()
            || draft.headers.iter().any(|(name, _)| name.eq_ignore_ascii_case(SCHEDULE_ID_HEADER));
        if pack::PER_PAYLOAD + draft.payload.len() > capacity || is_replaceable {
            let payload = pack::alone(channel, keys, draft.payload, self.max_payload)?;
            return self.publish(&Draft { payload: &payload, ..*draft });
        }
        self.packs.add(channel, draft, keys, capacity, &mut self.outgoing);
        Ok(())
    }

    pub fn has_open_packs(&self) -> bool {
        !self.packs.is_empty()
    }

    /// Buffers a persistent message, and keeps it until the broker answers. Returns the number that its
    /// [`Notice::Stored`] will have.
    #[inline]
    pub fn store(&mut self, draft: &Draft<'_>) -> Result<u64, PublishError> {
        self.check_publish(draft)?;
        Ok(self.outgoing.store(&Draft { choices: draft.choices.with_persistent(true), ..*draft }))
    }

    /// Gives a message from a backlog its disposition. Only the first disposition of a message counts.
    ///
    /// [`Disposition::Working`] leaves the message unsettled, and is dropped while there is no connection.
    #[inline]
    pub fn settle(&mut self, subscription: SubscriptionId, message: u64, disposition: Disposition) {
        if disposition == Disposition::Working {
            if self.is_online() && self.subscriptions.is_unsettled(subscription, message) {
                self.outgoing.dispositions.report_working(subscription, message);
            }
            return;
        }
        match self.subscriptions.settle(subscription, message, disposition) {
            Some(true) if !self.is_closed() => {
                self.outgoing.dispositions.push(Settlement { subscription, disposition, message })
            }
            Some(_) => self.outgoing.record(FlushError::AcksLost),
            None => {}
        }
    }

    /// Acknowledges the message that the application was working on, if any, and notes that it now has `next`.
    #[inline]
    pub fn ack_and_advance(&mut self, subscription: SubscriptionId, next: Option<u64>) {
        if let Some(done) = self.subscriptions.replace_in_progress(subscription, next) {
            self.settle(subscription, done, Disposition::Ack);
        }
    }

    /// Keeps the message that the application is working on from being acknowledged automatically.
    pub fn withhold_ack(&mut self, subscription: SubscriptionId) {
        self.subscriptions.replace_in_progress(subscription, None);
    }

    /// Sends a request to the broker itself. Returns the token that its [`Notice::Done`] will have.
    pub fn send_admin_request(&mut self, request: AdminRequest) -> Result<u32, Closed> {
        self.check_open()?;
        let is_online = self.is_online();
        let (token, frame) = self.admin_requests.add(request);
        if is_online {
            self.outgoing.control(frame);
        }
        Ok(token)
    }

    /// Publishes with a reply address in the inbox. Returns the number that its [`Notice::Answered`] will have.
    pub fn request(&mut self, draft: &Draft<'_>) -> Result<u64, PublishError> {
        self.check_publish(draft)?;
        if !self.subscriptions.contains(INBOX) {
            self.add_subscription(INBOX, self.requests.interest());
        }
        self.packs.close_for(draft.address, &mut self.outgoing);
        let number = self.outgoing.next_number();
        let reply = self.requests.add(number);
        self.outgoing.publish(&Draft { reply: Some(Subject::trusted(reply.as_bytes())), ..*draft });
        Ok(number)
    }

    /// Stops waiting for an answer.
    pub fn forget_request(&mut self, number: u64) {
        self.requests.remove(number);
    }

    /// Starts a flush, and returns the token that its [`Notice::Flushed`] will have. The flush fails if there is a
    /// fault whose serial is above `reported`.
    pub fn flush(&mut self, reported: u64) -> u32 {
        self.packs.close_all(&mut self.outgoing);
        let token = self.outgoing.flush(Some(reported));
        if !self.is_online() {
            self.outgoing.answer_offline(&mut self.notices);
        }
        token
    }

    /// Starts a subscription. A [`Notice::Subscribed`] will say whether the broker has accepted it.
    pub fn subscribe(&mut self, interest: Interest) -> Result<SubscriptionId, SubscribeError> {
        self.check_open()?;
        let id = self.subscriptions.unused_id();
        self.add_subscription(id, interest);
        Ok(id)
    }

    /// Takes a subscription's oldest messages, or returns `None` once it has ended. After `Pending`, a
    /// [`Notice::Readable`] says when to try again.
    pub fn read(&mut self, id: SubscriptionId) -> Poll<Option<Batch>> {
        self.subscriptions.read(id)
    }

    /// Whether a subscription has nothing queued, and no last value is still to come for it.
    pub fn has_no_last_values(&self, id: SubscriptionId) -> bool {
        self.subscriptions.has_no_last_values(id)
    }

    /// How much the socket may hold unread, if the application has asked for less than is usual.
    pub fn socket_buffer(&self) -> Option<u32> {
        let bytes = self.options.receive_buffer;
        (bytes < Options::new().receive_buffer).then_some(bytes as u32)
    }

    pub fn missed(&self, id: SubscriptionId) -> u64 {
        self.subscriptions.missed(id)
    }

    pub fn discarded(&self, id: SubscriptionId) -> u64 {
        self.subscriptions.discarded(id)
    }

    /// Ends a subscription after the messages that are on their way.
    pub fn unsubscribe(&mut self, id: SubscriptionId) {
        if !self.is_online() {
            self.subscriptions.end(id, &mut self.notices);
            self.check_acks();
        } else if self.subscriptions.leave(id) {
            self.outgoing.control(ClientFrame::Unsubscribe { id: id.0, give_back: false });
        }
    }

    /// Ends a subscription now. `unread` is what the application had taken from it and not looked at.
    ///
    /// Messages from backlogs return there. Those that the application has seen count as failed deliveries, and the
    /// others as never delivered.
    pub fn forget_subscription(&mut self, id: SubscriptionId, unread: Batch) {
        if let Some(seen) = self.subscriptions.seen_and_unsettled(id, unread).filter(|_| self.is_online()) {
            seen.into_iter().for_each(|message| self.settle(id, message, Disposition::Retry));
            self.outgoing.control(ClientFrame::Unsubscribe { id: id.0, give_back: true });
        } else if !self.is_online() {
            self.subscriptions.end(id, &mut self.notices);
            self.check_acks();
        }
        self.subscriptions.remove(id);
        self.announce();
    }

    /// Takes no more work, and closes once what was published is confirmed or there is no connection.
    pub fn close(&mut self) {
        self.subscriptions.ids().into_iter().for_each(|id| self.ack_and_advance(id, None));
        self.closing = true;
        self.packs.close_all(&mut self.outgoing);
        if self.is_online() && self.outgoing.needs_flush() {
            self.outgoing.flush(None);
        }
        if !self.is_online() || !self.outgoing.is_unfinished() {
            self.abort();
        }
    }

    /// Closes at once, and abandons all that is unconfirmed.
    pub fn abort(&mut self) {
        self.shut_down(Closed::ByApplication);
    }

    /// Fails the next flush if an unconfirmed acknowledgement cannot be sent again, because its subscription has ended.
    /// Call it while there is no connection.
    fn check_acks(&mut self) {
        self.subscriptions.cut_off_ended();
        let is_lost = |it: &Settlement| it.disposition.is_final() && !self.subscriptions.is_renewed(it.subscription);
        if self.outgoing.dispositions.iter().any(is_lost) {
            self.outgoing.record(FlushError::AcksLost);
        }
    }

    fn add_subscription(&mut self, id: SubscriptionId, interest: Interest) {
        if self.is_online() {
            self.outgoing.control(interest.frame(id));
        }
        self.subscriptions.add(id, interest);
    }

    #[inline]
    fn check_publish(&self, draft: &Draft<'_>) -> Result<(), PublishError> {
        self.check_open()?;
        let (len, max) = (draft.payload.len(), self.max_payload);
        if len > max { Err(PublishError::TooLarge { len, max }) } else { Ok(()) }
    }

    #[inline]
    pub fn check_open(&self) -> Result<(), Closed> {
        match &self.phase {
            Phase::Closed(cause) => Err(cause.clone()),
            _ if self.closing => Err(Closed::ByApplication),
            _ => Ok(()),
        }
    }

    fn emit(&mut self, event: Event) {
        self.notices.push_back(Notice::Event(event));
    }
}
