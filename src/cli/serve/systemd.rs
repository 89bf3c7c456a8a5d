//! What the broker tells its service manager. Without `NOTIFY_SOCKET`, none of this does anything.

use std::time::Duration;

use sd_notify::NotifyState;
use tracing::warn;

use crate::shard::Controls;

/// How often the watchdog is fed within its timeout, so that one late round is not fatal.
const FEEDS: u32 = 4;

pub fn ready() {
    notify(&[NotifyState::Ready]);
}

/// Follow it with [`ready`].
pub fn reloading() {
    let now = NotifyState::monotonic_usec_now().expect("Linux has a monotonic clock");
    notify(&[NotifyState::Reloading, now]);
}

pub fn stopping() {
    notify(&[NotifyState::Stopping]);
}

/// Feeds the watchdog each time that every shard has taken a turn. If there is none, it ends, and wakes nobody.
pub async fn feed_watchdog(controls: Controls) {
    let mut micros = 0;
    if !sd_notify::watchdog_enabled(false, &mut micros) || micros == 0 {
        return;
    }
    loop {
        for turn in Vec::from_iter(controls.shards().map(|shard| controls.visit(shard, |_| ()))) {
            let Ok(()) = turn.await else { return };
        }
        notify(&[NotifyState::Watchdog]);
        tokio::time::sleep(Duration::from_micros(micros) / FEEDS).await;
    }
}

fn notify(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(false, states) {
        warn!("cannot notify systemd: {error}; check NOTIFY_SOCKET");
    }
}
