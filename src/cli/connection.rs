//! Connects the client commands to the broker, runs them, and reports what happens to the connection. Reconnecting is
//! left to the client library.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use tokio::task::JoinHandle;

use super::signals;
use crate::client::{Client, Event, Events, Fingerprint, Options, Refused};

/// How long to retry the first connection, which is long enough for a broker that a script started on the line before.
pub const FIRST_CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a command may take after a signal to write out and acknowledge what it has.
const TIME_TO_FINISH: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Server {
    /// The broker, as corecast[+tls|+ws|+wss|+udp]://[user:password@]host[:port]; or several, with commas
    #[arg(long, value_name = "URL", env = "CORECAST_URL", hide_env_values = true)]
    #[arg(default_value = "corecast://127.0.0.1:7400")]
    server: String,
    /// For TLS and UDP, trust the CAs in this PEM file [default: the system's]
    #[arg(long, value_name = "FILE", env = "CORECAST_CA")]
    ca: Option<PathBuf>,
    /// For TLS and UDP, trust only the certificate with this SHA-256 hash, which a broker with --udp logs
    #[arg(long, value_name = "HEX", env = "CORECAST_FINGERPRINT")]
    fingerprint: Option<Fingerprint>,
    /// For TLS and UDP, a client certificate in PEM
    #[arg(long, value_name = "FILE", requires = "key")]
    cert: Option<PathBuf>,
    /// The private key of --cert, in PEM
    #[arg(long, value_name = "FILE", requires = "cert")]
    key: Option<PathBuf>,
}

impl Server {
    pub async fn connect(&self, options: Options) -> anyhow::Result<Client> {
        let client = self.dial(options).await?;
        // The kernel ends a dead process's TCP connections. Over UDP, the broker would go on giving it messages.
        if self.server.to_ascii_lowercase().contains("+udp://") {
            signals::watch(client.clone(), Duration::ZERO)?;
        }
        Ok(client)
    }

    /// Connects for a command that watches [`signals::is_raised`], and gives it time to end by itself after a signal.
    pub async fn connect_until_signal(&self, options: Options) -> anyhow::Result<Client> {
        let client = self.dial(options).await?;
        signals::watch(client.clone(), TIME_TO_FINISH)?;
        Ok(client)
    }

    async fn dial(&self, mut options: Options) -> anyhow::Result<Client> {
        if let Some(ca) = &self.ca {
            options = options.ca_file(ca);
        }
        if let Some(fingerprint) = self.fingerprint {
            options = options.fingerprint(fingerprint);
        }
        if let (Some(certificate), Some(key)) = (&self.cert, &self.key) {
            options = options.client_certificate(certificate, key);
        }
        Ok(options.retry_first_connect(FIRST_CONNECT_TIMEOUT).connect(&self.server).await?)
    }
}

pub fn runtime() -> anyhow::Result<tokio::runtime::Runtime> {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
    runtime.context("cannot start the connection's thread; check the limits on threads and files")
}

/// Runs a command on this thread and its connection on another.
///
/// That lets a command block on stdin or stdout, while its messages and heartbeats still go out.
pub fn block_on<T>(command: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = runtime()?;
    let outcome = runtime.block_on(command);
    // A UDP connection says goodbye as it is dropped. A name lookup that hangs must not hold up the exit.
    runtime.shutdown_timeout(Duration::from_millis(200));
    signals::exit_if_raised(outcome.is_err());
    outcome
}

/// Writes a line to stderr in one piece. If nobody reads it, the command goes on.
pub fn note(line: impl Display) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

/// Reports a client's events on stderr until it closes. The task gives the refusal that ended a subscription, if any.
pub fn report(mut events: Events) -> JoinHandle<Option<Refused>> {
    tokio::spawn(async move {
        let (mut was_lost, mut refusal) = (false, None);
        while let Some(event) = events.next().await {
            match event {
                Event::Disconnected { reason } => {
                    was_lost = true;
                    note(format_args!("disconnected ({reason}); trying to reconnect"));
                }
                Event::Connected { server, connection } if was_lost => {
                    note(format_args!("reconnected to {server} as connection {connection}"));
                }
                Event::Missed { count, .. } => note(format_args!("missed {count} message(s), read too slowly or lost")),
                Event::Lost { count } => note(format_args!("lost {count} lossy message(s) on the way to the broker")),
                Event::Skipped { count } => note(format_args!("left out {count} report(s) like these")),
                Event::Refused { subscription: Some(_), error } => refusal = Some(error),
                _ => {}
            }
        }
        refusal
    })
}
