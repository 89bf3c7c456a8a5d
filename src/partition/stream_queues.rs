//! Moves the messages of stream queues from their backlogs into their streams. Reading them is left to `readers`.
//!
//! A message enters a stream queue as it does any named queue, so confirms, transactions, dead letters and a full disk
//! need nothing of their own. The stream notes the ID of each message that it takes, so a crash moves none twice.

use std::sync::Arc;

use super::engine::Engine;
use super::env::Env;
use super::store::BacklogKey;
use super::streams::{Pause, Streams};
use crate::catalog::stream::Stream;
use crate::context::budget::STEP;

/// Serves the stream queues that have new messages or new limits, for as long as the turn's budget lasts.
pub fn work(engine: &mut Engine, streams: &mut Streams, env: &mut Env<'_>) {
    while !env.cx.is_busy()
        && let Some(key) = engine.stream_queues.pop_front()
    {
        let state = engine.store.backlogs.get(key).map(|_| &mut engine.states[key]);
        let Some(state) = state.filter(|state| state.is_stream()) else { continue };
        state.named().is_in_line = false;
        let version = Some(state.policy_version);
        if std::mem::replace(&mut state.named().stream_version, version) != version {
            let queue = state.named().queue.clone();
            streams.open(&mut engine.store, env, &Arc::new(Stream::of_queue(&queue, &state.config)));
        }
        move_some(engine, streams, env, key);
    }
}

fn move_some(engine: &mut Engine, streams: &mut Streams, env: &mut Env<'_>, key: BacklogKey) {
    let (queue, mut moved) = (engine.states[key].named().queue.id, Vec::new());
    let ids = engine.store.backlogs[key].waiting_from(Default::default(), STEP);
    let outcome = ids.iter().try_for_each(|&id| {
        let message = engine.store.load(id, None).map(|message| message.share()).ok_or(Pause::Disk)?;
        streams.append_queued(&mut engine.store, env, (queue, id), *message.view())?;
        moved.push(id);
        if env.cx.is_busy() { Err(Pause::Step) } else { Ok(()) }
    });
    if !moved.is_empty() {
        engine.remove(env.cx, key, &moved);
    }
    if let Err(Pause::Disk | Pause::Damaged) = outcome {
        ids[moved.len()..].iter().take(64).for_each(|&id| engine.store.fetch(id));
        engine.states.stall(key);
        // Room may also come without a job of the disk, when messages expire or a full disk is tried again.
        engine.states[key].retry_at = Some(env.cx.now + std::time::Duration::from_secs(1));
        engine.states.set_timer(key, engine.states[key].retry_at);
    }
}
