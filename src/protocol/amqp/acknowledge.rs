//! Handles basic.ack, nack, reject and recover.
//!
//! One method may cover a million deliveries, so it is worked through in steps, and its frame stays unread until the
//! last of them.

use super::call::ChannelCall;
use super::channel::Mode;
use super::fault::{Fault, Outcome, fault};
use super::shared::Progress;
use super::unacked::{Settlement, Unacked};
use crate::broker::Handle;
use crate::context::budget::STEP;
use crate::message::Disposition;
use crate::wire::amqp::methods::{Ack, Nack, RecoverOk, Reject};
use crate::wire::amqp::{Frame, METHOD, MIN_FRAME, Method};

/// The deliveries that a method is about, and what is to become of them.
#[derive(Clone, Copy)]
struct Selection {
    tag: u64,
    is_multiple: bool,
    disposition: Disposition,
}

impl Selection {
    fn of(method: Method<'_>) -> Option<Self> {
        let refusal = |requeue| if requeue { Disposition::Retry } else { Disposition::Reject };
        let (tag, is_multiple, disposition) = match method {
            Method::Ack(Ack { tag, multiple }) => (tag, multiple, Disposition::Ack),
            Method::Nack(Nack { tag, multiple, requeue }) => (tag, multiple, refusal(requeue)),
            Method::Reject(Reject { tag, requeue }) => (tag, false, refusal(requeue)),
            _ => return None,
        };
        Some(Self { tag, is_multiple, disposition })
    }

    /// Moves the deliveries to `step` until that is full, and says whether none is left.
    fn take(self, unacked: &mut Unacked, step: &mut Vec<Settlement>) -> bool {
        let Self { tag: last, is_multiple, disposition } = self;
        while let Some(tag) = if is_multiple { unacked.first_through(last) } else { Some(last) } {
            if step.len() == STEP {
                return false;
            }
            step.extend(unacked.remove(tag).map(|delivered| Settlement { tag, delivered, disposition }));
            if tag == last {
                break;
            }
        }
        true
    }
}

/// Gives the last tag that a method about all deliveries covers. Those that are made between its steps are left out,
/// since the client has not seen them.
fn last_covered(on: &mut ChannelCall<'_, '_>) -> u64 {
    let last = match on.shared.progress {
        Progress::Settling(last) => last,
        _ => on.outbound().last_tag,
    };
    on.shared.progress = Progress::Settling(last);
    last
}

/// Does one step of a method. It also takes those that follow in `rest`, so that they reach the log as one record.
pub fn acknowledge(on: &mut ChannelCall<'_, '_>, method: Method<'_>, rest: &mut &[u8]) -> Outcome {
    on.call.broker.admit(0)?;
    let mut first = Selection::of(method).expect("the method is an ack, a nack or a reject");
    let covers_all = first.is_multiple && first.tag == 0;
    if covers_all {
        first.tag = last_covered(on);
    }
    let (mut outbound, mut step) = (on.outbound(), Vec::new());
    let unacked = &mut outbound.unacked;
    if !covers_all && !unacked.contains(first.tag) {
        return Err(fault!(PreconditionFailed, "unknown delivery tag {}", first.tag));
    }
    let is_done = first.take(unacked, &mut step);
    while is_done
        && let Ok(frame @ Frame { kind: METHOD, channel, payload }) = Frame::parse(rest, MIN_FRAME)
        && channel == on.channel.number
        && let Some(next) = Method::decode(payload).ok().and_then(Selection::of)
        && unacked.contains(next.tag)
        && next.take(unacked, &mut step)
    {
        *rest = &rest[frame.size()..];
    }
    drop(outbound);
    on.call.broker.count_input(0);
    match &mut on.channel.mode {
        Mode::Transactional(transaction) => {
            count_step(&mut on.call.broker, step.len());
            transaction.settlements.extend(step);
        }
        _ => settle(on, &step),
    }
    if is_done { Ok(()) } else { Err(Fault::Again) }
}

/// Counts deliveries that have only been moved between lists against the turn's budget.
pub fn count_step(broker: &mut Handle<'_>, deliveries: usize) {
    broker.count_matching(4 * deliveries);
}

/// Passes settlements to the broker, in one call for each run of the same subscription and disposition.
pub fn settle(on: &mut ChannelCall<'_, '_>, step: &[Settlement]) {
    let kind = |it: &Settlement| (it.delivered.subscription, it.disposition);
    for run in step.chunk_by(|a, b| kind(a) == kind(b)) {
        let (serial, disposition) = kind(&run[0]);
        on.shared.outbound.borrow_mut().count_settled(serial, run.len());
        on.call.broker.settle(&serial.to_le_bytes(), disposition, run.iter().map(|it| it.delivered.id));
    }
}

pub fn recover(on: &mut ChannelCall<'_, '_>, requeue: bool, no_wait: bool) -> Outcome {
    if !requeue {
        return Err(fault!(NotImplemented, "requeue=false"));
    }
    let all = Selection { tag: last_covered(on), is_multiple: true, disposition: Disposition::Retry };
    while on.outbound().unacked.first_through(all.tag).is_some() {
        on.call.yield_if_busy()?;
        let mut step = Vec::new();
        all.take(&mut on.outbound().unacked, &mut step);
        settle(on, &step);
    }
    on.flush()?;
    on.reply(no_wait, RecoverOk {})
}
