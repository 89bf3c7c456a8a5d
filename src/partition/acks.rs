//! Tells publishers what became of their messages, each by its ack mode.

use super::admission::{Decision, Publish};
use crate::catalog::Reply;
use crate::context::{Context, Counter};
use crate::mesh::stream::PartResult;
use crate::mesh::{
    AckKind, AckMode, Confirms, PublishAck, Report, ToPartition, ToPublishers, ToShard, ToSubscriptions,
};
use crate::message::{ConnectionId, SharedMessage};
use crate::placement::ShardId;

#[derive(Default)]
pub struct Acks {
    /// Confirms with consecutive numbers gather here, so that one post carries them all.
    gathering: Option<(ShardId, ConnectionId, Confirms)>,
}

impl Acks {
    /// `addresses` are needed only for a refusal. Call [`Acks::flush`] before anything that must come after this.
    #[inline]
    pub fn answer(&mut self, cx: &mut Context, publish: Publish, decision: Decision, addresses: Option<SharedMessage>) {
        if publish.is_orphan {
            return;
        }
        let (Publish { home, publisher, ack, .. }, Decision { result, is_unroutable, .. }) = (publish, decision);
        if let (Err(refusal), false) = (result, matches!(ack, AckMode::DeadLetter(_) | AckMode::Part { .. })) {
            cx.counters.add(Counter::of_refusal(refusal), 1);
        }
        // A return reaches the publisher ahead of the message's confirm.
        if let (AckMode::Blocking { mandatory: Some(mandatory), .. }, true) = (&ack, is_unroutable) {
            cx.counters.add(Counter::Unroutable, 1);
            let ack = PublishAck { kind: AckKind::Return(mandatory.0), message: mandatory.1.clone(), result };
            cx.send(home, ToPublishers::Acked(Box::new(ack)));
        }
        let (kind, message) = match (ack, result) {
            (AckMode::Part { join, .. }, _) => {
                return cx
                    .send(home, ToShard::PartDone(Box::new(PartResult { join, result, is_unroutable, addresses })));
            }
            (AckMode::OnRefusal(_) | AckMode::Stream, Ok(_)) | (AckMode::Blocking { report: Report::Never, .. }, _) => {
                return;
            }
            (AckMode::Confirm(first, _) | AckMode::Blocking { report: Report::Confirm(first), .. }, Ok(backlogs)) => {
                return self.confirm(cx, home, publisher, Confirms { first, count: 1, backlogs, is_unroutable });
            }
            (AckMode::Blocking { report: Report::Commit, .. }, _) => {
                return cx.send(home, ToPublishers::Committed(publisher, result.is_ok()));
            }
            (AckMode::DeadLetter(letter), _) => return cx.send(home, ToPartition::DeadLettered(letter, result.err())),
            (AckMode::Operator(_), _) => {
                let response = result.map(|backlogs| Reply::Count(backlogs.into())).map_err(Into::into);
                return cx.send(home, ToShard::Respond(publisher, Box::new(response)));
            }
            (AckMode::Reply(request), _) => (AckKind::Reply, Some(request)),
            (AckMode::Stream, _) => (AckKind::OnRefusal(0), addresses),
            (AckMode::OnRefusal(number), _) => (AckKind::OnRefusal(number), addresses),
            (AckMode::Confirm(number, _) | AckMode::Blocking { report: Report::Confirm(number), .. }, _) => {
                (AckKind::Confirm(number), addresses)
            }
        };
        self.flush(cx);
        let message = message.expect("a refusal has its message's addresses");
        let ack = Box::new(PublishAck { kind, message, result });
        match kind {
            AckKind::Reply => cx.send(home, ToSubscriptions::Reply(ack)),
            _ => cx.send(home, ToPublishers::Acked(ack)),
        }
    }

    #[inline]
    fn confirm(&mut self, cx: &mut Context, home: ShardId, publisher: ConnectionId, next: Confirms) {
        if let Some((_, to, run)) = &mut self.gathering
            && (*to, run.backlogs, run.is_unroutable) == (publisher, next.backlogs, next.is_unroutable)
            && run.first.checked_add(run.count.into()) == Some(next.first)
        {
            run.count += 1;
        } else {
            self.flush(cx);
            self.gathering = Some((home, publisher, next));
        }
    }

    pub fn flush(&mut self, cx: &mut Context) {
        if let Some((home, publisher, run)) = self.gathering.take() {
            cx.send(home, ToPublishers::Confirmed(publisher, run));
        }
    }
}
