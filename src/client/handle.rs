//! The application's handle on a connection. It starts the driver, and makes the builders for each operation.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::driver::{Driver, now};
use super::engine::{AdminRequest, Engine, ServerUrl};
use super::scheduling::is_key;
use super::shared::Shared;
use super::tls::Connector;
use super::udp::Trust;
use super::{
    Closed, ConnectError, ConnectionId, Durable, Event, Events, FlushError, Forget, Headers, IntoAddress, Message,
    Options, Publish, PublishError, Replay, Request, RequestError, StoreError, Subscribe,
};
use crate::address::Address;
use crate::message::UNSCHEDULE_HEADER;
use crate::wire::native::FilterKind;

/// A connection to a broker, which replaces itself when it breaks.
///
/// Clones share it. It closes when the last clone and the last subscription are dropped, after sending what is
/// buffered if the runtime lasts that long; [`Client::close`] waits for that.
pub struct Client {
    pub(super) shared: Arc<KeepOpen>,
    /// The latest fault that this clone has been told of, so that one clone's flush hides none from another.
    reported: AtomicU64,
}

/// Closes the client when it is dropped.
pub(super) struct KeepOpen(Arc<Shared>);

impl Client {
    /// Connects to the first of `urls` that answers, with the default [`Options`].
    ///
    /// A URL is `corecast://[user:password@]host[:port]`, or just `host[:port]`. Commas separate several.
    /// `corecast+tls://` is the same over TLS, verified against the system's roots. `corecast+ws://` and
    /// `corecast+wss://` are those two over WebSocket, and `corecast+udp://` is QUIC.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime that has I/O and time enabled.
    pub async fn connect(urls: &str) -> Result<Self, ConnectError> {
        Options::new().connect(urls).await
    }

    pub(super) async fn start(urls: &str, options: Options) -> Result<Self, ConnectError> {
        let mut seed = [0; 16];
        getrandom::fill(&mut seed).expect("the operating system gives random numbers");
        let needs_tls = ServerUrl::parse_list(urls)?.iter().any(|server| server.is_tls);
        let tls = needs_tls.then(|| Connector::load(&options)).transpose()?;
        let trust = Trust::new(&options);
        if ServerUrl::parse_list(urls)?.iter().any(|server| server.is_udp) {
            // The files are loaded here so that a bad one fails at once, and not at each attempt to connect.
            trust.load(true)?;
        }
        let shared = Arc::new(Shared::new(Engine::new(now(), urls, options, u128::from_le_bytes(seed))?));
        tokio::spawn(Driver::new(shared.clone(), tls, trust).run());
        let client = Self { shared: Arc::new(KeepOpen(shared)), reported: AtomicU64::new(0) };
        match client.events().next().await {
            Some(Event::Closed { cause: Closed::GaveUp(error) }) => Err(error),
            Some(Event::Closed { .. }) | None => Err(ConnectError::RuntimeStopped),
            Some(_) => Ok(client),
        }
    }

    /// Publishes to a subject or a [`Channel`](crate::address::Channel), when awaited.
    ///
    /// That puts the message in the send buffer, and waits only while the buffer is full. To know that it arrived,
    /// [`flush`](Self::flush).
    #[inline]
    pub fn publish<'a>(
        &'a self,
        address: impl IntoAddress<'a>,
        payload: &'a (impl AsRef<[u8]> + ?Sized),
    ) -> Publish<'a> {
        Publish::new(&self.shared, address.into_address().map_err(PublishError::Subject), payload.as_ref())
    }

    /// Publishes to the reply address of `request`, when awaited.
    pub fn reply<'a>(&'a self, request: &'a Message, payload: &'a (impl AsRef<[u8]> + ?Sized)) -> Publish<'a> {
        let address = request.whole_reply_to().map(Address::Subject).ok_or(PublishError::NotARequest);
        let mut reply = Publish::new(&self.shared, address, payload.as_ref());
        reply.protection.is_reply = true;
        reply
    }

    /// Publishes with a reply address, when awaited, and gives the first answer. With nobody subscribed it fails at
    /// once.
    pub fn request<'a>(
        &'a self,
        address: impl IntoAddress<'a>,
        payload: &'a (impl AsRef<[u8]> + ?Sized),
    ) -> Request<'a> {
        Request::new(self.publish(address, payload))
    }

    /// Cancels the scheduled message with this subject and [schedule ID](Publish::schedule_id), and says whether there
    /// was one. It needs the right to write to the subject.
    ///
    /// Like a [persistent](Publish::persistent) message, it is sent again after a lost connection, and is answered once
    /// it is on the broker's disk.
    pub async fn unschedule(&self, subject: &str, id: &str) -> Result<bool, StoreError> {
        if !is_key(id.as_bytes()) {
            return Err(PublishError::ScheduleId.into());
        }
        let mut headers = Headers::new();
        headers.append(UNSCHEDULE_HEADER, id).map_err(PublishError::from)?;
        let stored = self.publish(subject, "").headers(&headers).persistent().await?;
        Ok(stored.backlogs > 0)
    }

    /// Subscribes to the subjects that match a [`Pattern`](crate::address::Pattern), when awaited.
    ///
    /// Once that has returned, no later publish from any connection is missed.
    pub fn subscribe<'a>(&'a self, pattern: &'a str) -> Subscribe<'a> {
        Subscribe::new(self, FilterKind::Pattern, pattern)
    }

    /// Subscribes to a [`ChannelSet`](crate::address::ChannelSet), such as `abcd` or `ab,news,0x01-0x1f`, when awaited.
    pub fn subscribe_channels<'a>(&'a self, set: &'a str) -> Subscribe<'a> {
        Subscribe::new(self, FilterKind::ChannelSet, set)
    }

    /// Reads the history of a pattern from the stream that keeps it, and then its live messages, when awaited.
    ///
    /// It starts at the stream's first message, unless it is given another start.
    pub fn replay<'a>(&'a self, pattern: &'a str) -> Replay<'a> {
        Replay::new(self, pattern)
    }

    /// Deletes the last values of the subjects that match a pattern, when awaited.
    pub fn forget<'a>(&'a self, pattern: &'a str) -> Forget<'a> {
        Forget { client: self, kind: FilterKind::Pattern, filter: pattern }
    }

    /// Deletes the last values of a set of channels, when awaited.
    pub fn forget_channels<'a>(&'a self, set: &'a str) -> Forget<'a> {
        Forget { client: self, kind: FilterKind::ChannelSet, filter: set }
    }

    /// Lists the durable subscriptions.
    pub async fn durables(&self) -> Result<Vec<Durable>, RequestError> {
        self.run(AdminRequest::ListDurables).await
    }

    /// Deletes a durable subscription and all its messages. Its subscribers' streams end.
    pub async fn delete_durable(&self, name: &str) -> Result<(), RequestError> {
        self.run(AdminRequest::DeleteDurable(name.into())).await.map(drop)
    }

    pub(super) async fn run(&self, request: AdminRequest) -> Result<Vec<Durable>, RequestError> {
        self.shared
            .update(|state| state.engine.send_admin_request(request).map(|token| state.admin_requests.make(token)))?
            .await
    }

    /// Waits until everything published so far, by any clone, is in its receivers' outboxes or stored, and every
    /// acknowledgement is on the broker's disk.
    ///
    /// It fails if a message was refused, or was unconfirmed when a connection broke. Each clone is told of that once.
    /// Messages that are buffered for the next connection make it wait for that connection.
    pub async fn flush(&self) -> Result<(), FlushError> {
        self.flush_and(|_| ()).await
    }

    /// Flushes, and closes the client for all its clones. It does not wait for a lost connection to come back.
    ///
    /// Subscriptions give what they already hold, and then end.
    pub async fn close(&self) -> Result<(), FlushError> {
        self.flush_and(Engine::close).await
    }

    async fn flush_and(&self, then: impl FnOnce(&mut Engine)) -> Result<(), FlushError> {
        let outcome = self.shared.update(|state| {
            let token = state.engine.flush(self.reported.load(Relaxed));
            then(&mut state.engine);
            state.flushes.make(token)
        });
        outcome.await.map_err(|fault| {
            self.reported.fetch_max(fault.serial, Relaxed);
            let mut state = self.shared.lock();
            state.reported = state.reported.max(fault.serial);
            fault.error
        })
    }

    /// A stream of what happens in the background, from the latest [`Event::Connected`] on.
    pub fn events(&self) -> Events {
        Events::new(self.shared.0.clone())
    }

    /// The ID of the present connection, if there is one.
    pub fn connection_id(&self) -> Option<ConnectionId> {
        self.shared.lock().engine.connection_id()
    }

    /// The most bytes in a payload, as the latest broker gave it.
    pub fn max_payload(&self) -> usize {
        self.shared.lock().engine.max_payload()
    }

    /// The ID of the latest broker's data. It lasts through restarts, and changes with a repair or a restored backup.
    pub fn directory_id(&self) -> u64 {
        self.shared.lock().engine.directory_id()
    }
}

impl Clone for Client {
    /// A new clone is not told of a failure that a flush has reported already.
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), reported: AtomicU64::new(self.shared.lock().reported) }
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("connection_id", &self.connection_id()).finish_non_exhaustive()
    }
}

impl Deref for KeepOpen {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

impl Drop for KeepOpen {
    fn drop(&mut self) {
        self.update(|state| state.engine.close());
    }
}
