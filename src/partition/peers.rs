//! What a partition in a cluster does when its channel to another broker opens or ends.
//!
//! The same peer may be back at once, and use its keys and IDs again. So whatever waits on its behalf goes on without
//! it: its messages are still stored and forwarded, but nothing that it has asked is ever answered.

use super::backlog_state::Task;
use super::dead_letter::Failure;
use super::env::Env;
use super::owner::Partition;
use super::phase::Phase;
use super::{consumption, dead_letter, schedule};
use crate::catalog::{Requester, Response};
use crate::context::Context;
use crate::mesh::LetterSource;
use crate::message::{ConnectionId, Disposition};
use crate::placement::ShardId;

impl Partition {
    pub fn is_paused(&self) -> bool {
        self.engine.phase == Phase::Paused
    }

    /// Ends the pause of a new owner. The time for which a queue or a consumer may be unused starts now.
    pub fn start_serving(&mut self, env: &mut Env<'_>) {
        let engine = &mut self.engine;
        engine.phase = Phase::Serving;
        engine.consumers.start_electing();
        for key in Vec::from_iter(engine.store.backlogs.iter().map(|(key, _)| key)) {
            let state = &mut engine.states[key];
            if state.named.is_some() {
                state.touch(env.cx.now);
            }
            engine.states.wake(key);
        }
        self.streams.start_serving(env.cx.now);
    }

    /// Takes the controller's answer to a request that this owner has made.
    pub fn on_response(&mut self, cx: &mut Context, id: ConnectionId, response: Response) {
        self.engine.closing.on_response(cx, id, response);
    }

    pub fn on_home_joined(&mut self, cx: &mut Context, home: ShardId) {
        self.intake.tell_backpressure(cx, home);
        // While it had no channel, it may have dropped receipts.
        self.streams.reset_windows();
    }

    /// Takes back all that a home's consumers hold. Its subscriptions must have been unregistered.
    pub fn on_home_lost(&mut self, cx: &mut Context, home: ShardId) {
        let engine = &mut self.engine;
        for consumer in engine.consumers.forget_home(home) {
            // The step that is taken for one consumer may finish an earlier one.
            if engine.consumers.get(consumer).is_some() {
                consumption::dismiss(engine, cx, consumer.0, Some(Disposition::Retry));
            }
        }
        let forget = |requester: &mut Option<Requester>| _ = requester.take_if(|it| it.home == home);
        for state in engine.states.iter_mut() {
            for task in &mut state.tasks {
                if let Task::Purge { requester, .. } = task {
                    forget(requester);
                }
            }
            let Some(named) = &mut state.named else { continue };
            named.requests.iter_mut().for_each(|(requester, _)| forget(requester));
            named.replies.iter_mut().for_each(|reply| forget(&mut reply.requester));
        }
        self.scans.forget_home(home);
        engine.closing.forget(cx, home);
        self.stop_answering(cx, home);
    }

    /// Starts again on all that was under way to another partition, any of which may be lost.
    pub fn on_owner_lost(&mut self, cx: &mut Context, owner: ShardId) {
        let engine = &mut self.engine;
        for (key, letter) in engine.letters.sent_to(owner) {
            match letter.source {
                LetterSource::Schedule => schedule::on_answer(engine, cx, owner, &letter, true),
                _ => dead_letter::on_answer(engine, cx, (owner, key), &letter, Some(Failure::Lost)),
            }
        }
        engine.closing.forget(cx, owner);
        self.streams.resend_letters(cx.now, owner);
    }

    /// Makes up for what another partition's owner kept only for its channel, which has ended by a loss or by a move.
    pub fn on_owner_gone(&mut self, env: &mut Env<'_>, owner: ShardId) {
        self.stop_answering(env.cx, owner);
        self.streams.ask_again(env, owner);
    }

    fn stop_answering(&mut self, cx: &mut Context, peer: ShardId) {
        self.intake.forget(cx, peer);
        self.streams.forget(peer);
    }
}
