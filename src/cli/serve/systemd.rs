//! Tells the service manager what state the broker is in, and leaves restarts to it. Without `NOTIFY_SOCKET`, none of
//! this does anything.

use std::ffi::OsStr;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;
use std::{env, io};

use sd_notify::NotifyState;
use tracing::warn;

use crate::shard::Controls;

/// How often the watchdog is fed within its timeout, so that one late round is not fatal.
const FEEDS: u32 = 4;

pub fn ready() {
    notify(&[NotifyState::Ready]);
}

/// Reports that a reload has begun. Call [`ready`] when it has ended.
pub fn reloading() {
    let now = NotifyState::monotonic_usec_now().expect("Linux has a monotonic clock");
    notify(&[NotifyState::Reloading, now]);
}

pub fn stopping() {
    notify(&[NotifyState::Stopping]);
}

/// Feeds the watchdog each time that every shard has taken a turn. Without a watchdog it returns at once, and wakes no
/// shard.
///
/// A node that waits for its cluster's founding has no shards yet.
pub async fn feed_watchdog(controls: Option<Controls>) {
    let mut micros = 0;
    if !sd_notify::watchdog_enabled(false, &mut micros) || micros == 0 {
        return;
    }
    loop {
        for turn in Vec::from_iter(controls.iter().flat_map(|it| it.shards().map(|shard| it.run(shard, |_| ())))) {
            let Ok(()) = turn.await else { return };
        }
        notify(&[NotifyState::Watchdog]);
        tokio::time::sleep(Duration::from_micros(micros) / FEEDS).await;
    }
}

fn notify(states: &[NotifyState<'_>]) {
    if let Some(Err(error)) = env::var_os("NOTIFY_SOCKET").map(|socket| send(&socket, states)) {
        warn!("cannot notify systemd: {error}; check NOTIFY_SOCKET");
    }
}

/// Sends the states itself, since `sd_notify::notify` takes every address for a path, but one that starts with `@` is
/// in the abstract namespace.
fn send(socket: &OsStr, states: &[NotifyState<'_>]) -> io::Result<usize> {
    let name = socket.as_bytes().strip_prefix(b"@");
    let address = name.map_or_else(|| SocketAddr::from_pathname(socket), SocketAddr::from_abstract_name)?;
    let lines = states.iter().fold(String::new(), |lines, state| format!("{lines}{state}\n"));
    UnixDatagram::unbound()?.send_to_addr(lines.as_bytes(), &address)
}
