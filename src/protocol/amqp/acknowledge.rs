//! basic.ack, nack, reject and recover.

use std::collections::BTreeMap;
use std::mem;

use super::Progress;
use super::channel::{Mode, Turn};
use super::fault::{Fault, fault};
use super::ledger::Delivered;
use crate::message::Disposition;
use crate::wire::amqp::methods::{Ack, Nack, RecoverOk, Reject};
use crate::wire::amqp::{Frame, METHOD, MIN_FRAME, Method};

/// With each message's delivery tag.
type Dispositions = Vec<(u64, Delivered, Disposition)>;

/// Moves the messages that a method settles to `dispositions`. Gives the tag if it is not known, or 0 for another method.
fn take(
    unacknowledged: &mut BTreeMap<u64, Delivered>,
    method: Method<'_>,
    dispositions: &mut Dispositions,
) -> Result<(), u64> {
    let refusal = |requeue| if requeue { Disposition::Retry } else { Disposition::Reject };
    let (tag, is_multiple, disposition) = match method {
        Method::Ack(Ack { tag, multiple }) => (tag, multiple, Disposition::Ack),
        Method::Nack(Nack { tag, multiple, requeue }) => (tag, multiple, refusal(requeue)),
        Method::Reject(Reject { tag, requeue }) => (tag, false, refusal(requeue)),
        _ => return Err(0),
    };
    if !is_multiple {
        dispositions.push((tag, unacknowledged.remove(&tag).ok_or(tag)?, disposition));
        return Ok(());
    }
    let later = match tag {
        0 => BTreeMap::new(),
        _ if unacknowledged.contains_key(&tag) => unacknowledged.split_off(&(tag + 1)),
        _ => return Err(tag),
    };
    dispositions
        .extend(mem::replace(unacknowledged, later).into_iter().map(|(tag, delivered)| (tag, delivered, disposition)));
    Ok(())
}

impl Turn<'_, '_> {
    /// It also takes those that follow in `rest`, so that they reach the log as one record.
    pub fn acknowledge(&mut self, first: Method<'_>, rest: &mut &[u8]) -> Result<(), Fault> {
        self.call.broker.admit(0)?;
        let (mut ledger, mut dispositions) = (self.link.ledger.borrow_mut(), Vec::new());
        let unacknowledged = &mut ledger.book(self.channel.number).unacknowledged;
        take(unacknowledged, first, &mut dispositions)
            .map_err(|tag| fault!(PreconditionFailed, "unknown delivery tag {tag}"))?;
        while let Ok(frame @ Frame { kind: METHOD, channel, payload }) = Frame::parse(rest, MIN_FRAME)
            && channel == self.channel.number
            && Method::decode(payload).is_ok_and(|next| take(unacknowledged, next, &mut dispositions).is_ok())
        {
            *rest = &rest[frame.size()..];
        }
        drop(ledger);
        self.call.broker.count_input(0);
        match &mut self.channel.mode {
            Mode::Transactional(transaction) => transaction.dispositions.extend(dispositions),
            _ => self.pass_on(&dispositions),
        }
        Ok(())
    }

    pub fn pass_on(&mut self, dispositions: &[(u64, Delivered, Disposition)]) {
        for run in dispositions.chunk_by(|a, b| (a.1.subscription, a.2) == (b.1.subscription, b.2)) {
            let (label, ids) = (run[0].1.subscription.to_le_bytes(), run.iter().map(|(_, delivered, _)| delivered.id));
            self.call.broker.settle(&label, run[0].2, ids);
        }
    }

    pub fn recover(&mut self, requeue: bool, no_wait: bool) -> Result<(), Fault> {
        if !requeue {
            return Err(fault!(NotImplemented, "requeue=false"));
        }
        if self.link.progress == Progress::Fresh {
            let all = mem::take(&mut self.link.ledger.borrow_mut().book(self.channel.number).unacknowledged);
            self.pass_on(&Vec::from_iter(all.into_iter().map(|(tag, delivered)| (tag, delivered, Disposition::Retry))));
            self.link.progress = Progress::Applied;
            self.flush()?;
        }
        self.reply(no_wait, RecoverOk {})
    }
}
