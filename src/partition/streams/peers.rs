//! What a partition's streams do in a cluster when they start to serve, and when a channel to another broker ends.

use super::owner::Streams;
use super::stream::{Progress, Work};
use crate::partition::dead_letter::RETRY_AFTER;
use crate::partition::env::Env;
use crate::partition::phase::Phase;
use crate::placement::ShardId;
use crate::time::Time;

impl Streams {
    pub fn start_serving(&mut self, now: Time) {
        self.phase = Phase::Serving;
        self.all.values_mut().flat_map(|it| it.consumers.values_mut()).for_each(|it| it.active_at = now);
    }

    /// Stops waiting for the receipts of all deliveries so far, since some may never come.
    pub fn reset_windows(&mut self) {
        for (&id, stream) in &mut self.all {
            for (&number, consumer) in stream.consumers.iter_mut().filter(|(_, it)| !it.receivers.is_empty()) {
                consumer.receivers.iter_mut().for_each(|receiver| receiver.on_received(u64::MAX));
                self.shared.agenda.wake((id, Some(number)));
            }
        }
    }

    /// Answers nothing more of what has come from `peer`, whose channel has ended.
    pub fn forget(&mut self, peer: ShardId) {
        self.shared.answers.forget(peer);
        for (&id, stream) in &mut self.all {
            stream.copiers.retain(|_, request| request.target.0 != peer);
            for work in &mut stream.work {
                match work {
                    Work::Append(home, ..) => _ = home.take_if(|it| *it == peer),
                    Work::Request(requester, ..) => _ = requester.take_if(|it| it.home == peer),
                    _ => {}
                }
            }
            // The target's next owner may have less than this one had, so the answer could leave a gap there.
            let is_its_copy = |work: &Work| matches!(work, Work::Copy(request) if request.target.0 == peer);
            if stream.work.front().is_some_and(is_its_copy) {
                stream.progress = Progress::default();
                self.shared.agenda.wake((id, None));
            }
            self.shared.work_bytes -= stream.work.iter().filter(|it| is_its_copy(it)).map(Work::size).sum::<usize>();
            stream.work.retain(|it| !is_its_copy(it));
        }
        self.reset_windows();
    }

    /// Has the consumers' letters that were on their way to `owner` sent again.
    pub fn resend_letters(&mut self, now: Time, owner: ShardId) {
        for (&id, stream) in &mut self.all {
            for (&number, consumer) in &mut stream.consumers {
                let letters = &mut consumer.dead_letters;
                for (sequence, (cause, size, _)) in letters.under_way.extract_if(.., |_, it| it.2 == owner) {
                    letters.waiting.insert(sequence, cause);
                    (letters.bytes_under_way, letters.retry_at) =
                        (letters.bytes_under_way - size, Some(now + RETRY_AFTER));
                    self.shared.agenda.wake((id, Some(number)));
                }
            }
        }
    }

    /// Asks again for what `owner` kept for these streams: the watches of its inboxes, and the requests for copies.
    pub fn ask_again(&mut self, env: &mut Env<'_>, owner: ShardId) {
        for (&id, stream) in &mut self.all {
            let receivers = stream.consumers.values_mut().flat_map(|consumer| &mut consumer.receivers);
            receivers.for_each(|receiver| receiver.watch_again(env.cx, owner));
            for origin in stream.origins.values_mut().filter(|origin| origin.owner == owner) {
                origin.is_asked = false;
                self.shared.agenda.wake((id, None));
            }
        }
    }
}
