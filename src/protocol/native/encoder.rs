//! Encodes deliveries and notices as native frames. When they are sent is left to the outbox.

use crate::address::Subject;
use crate::connections::{Encoder, Notice, Output};
use crate::mesh::{AckKind, Confirms};
use crate::message::stored;
use crate::message::{Delivery, Draft, MessageRef};
use crate::wire::native::{BrokerFrame, ErrorCode, Refusal, encode_message_head};

/// A subscription's label is the four bytes of its ID, so the encoder needs no state.
pub struct NativeEncoder;

#[inline]
fn id_of(label: &[u8]) -> u32 {
    u32::from_le_bytes(label.try_into().expect("the label is an ID"))
}

impl Encoder for NativeEncoder {
    fn message(&mut self, label: &[u8], message: &MessageRef<'_>, delivery: &Delivery, out: &mut Output) {
        if message.has_notes() {
            return put_without_notes(id_of(label), message, *delivery, out);
        }
        encode_message_head(id_of(label), message.publisher, *delivery, message.size(), out.bytes());
        out.put_end_of(message, message.size());
    }

    fn reports_discards(&self) -> bool {
        true
    }

    fn notice(&mut self, label: &[u8], notice: &Notice, out: &mut Vec<u8>) {
        let id = || id_of(label);
        let mut refuse = |what, code, text: &str| BrokerFrame::Refused { what, code, text }.encode(out);
        match *notice {
            Notice::Subscribed => BrokerFrame::Subscribed { id: id() }.encode(out),
            Notice::CaughtUp => BrokerFrame::CaughtUp { id: id() }.encode(out),
            Notice::Unsubscribed => BrokerFrame::Unsubscribed { id: id() }.encode(out),
            Notice::Missed(count) => BrokerFrame::Missed { id: id(), count, is_discarded: false }.encode(out),
            Notice::Discarded(count) => BrokerFrame::Missed { id: id(), count, is_discarded: true }.encode(out),
            Notice::NoResponders(ref request) => {
                let reply = request.view().reply().map_or("", Subject::as_str);
                BrokerFrame::NoResponders { id: id(), reply }.encode(out);
            }
            Notice::Deleted => {
                refuse(Refusal::Subscribe { id: id() }, ErrorCode::NOT_FOUND, "the durable has been deleted")
            }
            Notice::Forbidden(ref why) => {
                refuse(Refusal::Subscribe { id: id() }, ErrorCode::FORBIDDEN, &why.to_string())
            }
            Notice::Confirmed(Confirms { first, count, backlogs, is_unroutable }) => {
                BrokerFrame::Stored { first, count, backlogs, is_unroutable }.encode(out)
            }
            Notice::Left(_) | Notice::Blocked(_) => {}
            Notice::Acked(ref answer) => {
                let (what, refusal) = match (answer.kind, answer.result) {
                    (AckKind::OnRefusal(number), Err(refusal)) => (Refusal::Publish { number }, refusal),
                    (AckKind::Confirm(sequence), Err(refusal)) => (Refusal::Store { sequence }, refusal),
                    _ => return,
                };
                refuse(what, code_of(refusal), &format!("{}: {refusal}", answer.message.view().address()));
            }
        }
    }
}

#[cold]
fn put_without_notes(id: u32, message: &MessageRef<'_>, delivery: Delivery, out: &mut Output) {
    let (len, mut start) = (message.payload().len(), Vec::new());
    Draft { payload: &[], ..message.draft() }.encode(&mut start);
    encode_message_head(id, message.publisher, delivery, start.len() + len, out.bytes());
    out.bytes().extend_from_slice(&start);
    out.put_end_of(message, len);
}

fn code_of(refusal: stored::Refusal) -> ErrorCode {
    match refusal {
        stored::Refusal::BacklogFull => ErrorCode::BACKLOG_FULL,
        stored::Refusal::OverMaxBytes => ErrorCode::TOO_LARGE,
        stored::Refusal::DiskFull => ErrorCode::DISK_FULL,
        stored::Refusal::TooManyQueues | stored::Refusal::OutOfWindow | stored::Refusal::ByStream => ErrorCode::LIMIT,
        stored::Refusal::TooLate | stored::Refusal::KeyTooLong | stored::Refusal::TooManyScheduled => ErrorCode::LIMIT,
        stored::Refusal::BadDelay | stored::Refusal::BadTime | stored::Refusal::TwoTimes => ErrorCode::BAD_MESSAGE,
        stored::Refusal::NotOnChannels => ErrorCode::BAD_ADDRESS,
    }
}
