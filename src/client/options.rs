//! The settings of a client.

use std::path::PathBuf;
use std::time::Duration;

use super::{Client, ConnectError, Fingerprint};

/// How to connect. [`Client::connect`] uses the defaults.
///
/// ```no_run
/// # async fn run() -> Result<(), corecast::client::ConnectError> {
/// let client = corecast::client::Options::new().name("billing").connect("primary:7400,standby:7400").await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(super) name: Option<String>,
    pub(super) heartbeat: Option<Duration>,
    pub(super) connect_timeout: Duration,
    pub(super) retry_first_connect: Duration,
    pub(super) retry_reconnect: Duration,
    pub(super) send_buffer: usize,
    pub(super) receive_buffer: usize,
    pub(super) subscription_limit: usize,
    pub(super) ca_file: Option<PathBuf>,
    pub(super) fingerprint: Option<Fingerprint>,
    pub(super) client_certificate: Option<(PathBuf, PathBuf)>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            name: None,
            heartbeat: None,
            connect_timeout: Duration::from_secs(3),
            retry_first_connect: Duration::ZERO,
            retry_reconnect: Duration::MAX,
            send_buffer: 1 << 20,
            receive_buffer: 1 << 20,
            subscription_limit: 64 << 20,
            ca_file: None,
            fingerprint: None,
            client_certificate: None,
        }
    }
}

impl Options {
    pub(super) const MAX_NAME_BYTES: usize = 255;

    /// Makes the default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// Names the connection in the broker's logs, in at most 255 bytes.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// Asks for a heartbeat interval. Three intervals of silence end a connection. By default the broker chooses.
    pub fn heartbeat(mut self, interval: Duration) -> Self {
        self.heartbeat = Some(interval);
        self
    }

    /// Limits one attempt on one server, handshake included. The default is 3 s.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = timeout;
        self
    }

    /// Keeps trying for a first connection this long. By default each server is tried once.
    pub fn retry_first_connect(mut self, retry_for: Duration) -> Self {
        self.retry_first_connect = retry_for;
        self
    }

    /// Keeps trying to replace a lost connection this long, and then closes the client. By default it never stops.
    pub fn retry_reconnect(mut self, retry_for: Duration) -> Self {
        self.retry_reconnect = retry_for;
        self
    }

    /// Makes publishing wait once this many bytes are waiting to be sent. The default is 1 MiB.
    pub fn send_buffer(mut self, bytes: usize) -> Self {
        self.send_buffer = bytes.max(1);
        self
    }

    /// Stops reading once the subscriptions hold this many unread bytes together, so that the backlog waits in the
    /// broker. Reading goes on while anything else waits for the connection. The default is 1 MiB.
    pub fn receive_buffer(mut self, bytes: usize) -> Self {
        self.receive_buffer = bytes.max(1);
        self
    }

    /// Drops a subscription's new messages, and counts them as missed, while it holds this many unread bytes.
    /// Unless they have a QoS below 9, they are [discarded](super::Subscription::discarded), which ends the stream.
    /// The default is 64 MiB.
    pub fn subscription_limit(mut self, bytes: usize) -> Self {
        self.subscription_limit = bytes.max(1);
        self
    }

    /// Trusts the CAs in this PEM file for TLS and UDP servers, in place of the system's roots.
    pub fn ca_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.ca_file = Some(path.into());
        self
    }

    /// Trusts only the certificate with this fingerprint, whoever signed it and whatever names and dates it has.
    ///
    /// A broker that serves UDP logs its fingerprint. This wins over [`Options::ca_file`].
    pub fn fingerprint(mut self, fingerprint: Fingerprint) -> Self {
        self.fingerprint = Some(fingerprint);
        self
    }

    /// Shows this certificate to a TLS or UDP server that asks for one. Both files are PEM.
    pub fn client_certificate(mut self, certificate: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        self.client_certificate = Some((certificate.into(), key.into()));
        self
    }

    /// Connects as [`Client::connect`] does, with these settings.
    pub async fn connect(self, urls: &str) -> Result<Client, ConnectError> {
        Client::start(urls, self).await
    }
}
