//! Ends a client command in good order at SIGINT or SIGTERM. The broker's own signals are left to `serve`.

use std::process;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::client::Client;

const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// The exit status that a signal has called for.
static STATUS: OnceLock<i32> = OnceLock::new();
static RAISED: Notify = Notify::const_new();
/// Whether the client was closed while the command still ran, so that the command's errors say nothing new.
static IS_FORCED: AtomicBool = AtomicBool::new(false);

/// At a signal, gives the command `grace` to end by itself, or until a second signal. Then closes the client and exits.
pub fn watch(client: Client, grace: Duration) -> anyhow::Result<()> {
    let listen = |kind| signal(kind).context("cannot watch for signals; check the limit on open files");
    let (mut interrupt, mut terminate) = (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
    let mut next_signal = async move || {
        tokio::select! {
            _ = interrupt.recv() => SignalKind::interrupt(),
            _ = terminate.recv() => SignalKind::terminate(),
        }
    };
    tokio::spawn(async move {
        let kind = next_signal().await;
        let status = *STATUS.get_or_init(|| 128 + kind.as_raw_value());
        RAISED.notify_one();
        _ = timeout(grace, next_signal()).await;
        IS_FORCED.store(true, Ordering::SeqCst);
        _ = timeout(CLOSE_TIMEOUT, client.close()).await;
        // The command may be blocked on stdin or stdout.
        process::exit(status)
    });
    Ok(())
}

#[inline]
pub fn is_raised() -> bool {
    STATUS.get().is_some()
}

/// Waits for a signal. Only one task may call this, since only one is woken.
pub async fn raised() {
    RAISED.notified().await
}

/// After a signal, exits with its status, unless the command has failed for a reason of its own.
pub fn exit_if_raised(has_failed: bool) {
    if let Some(&status) = STATUS.get().filter(|_| !has_failed || IS_FORCED.load(Ordering::SeqCst)) {
        process::exit(status)
    }
}
