//! Deliveries and notices as native frames.

use crate::address::Subject;
use crate::broker::{AnswerKind, Confirms, Encoder, Notice, Output};
use crate::message::{Delivery, Draft, Parcel};
use crate::store;
use crate::wire::native::{BrokerFrame, ErrorCode, Refusal, encode_message_head};

/// A subscription's label is its ID.
pub struct NativeEncoder;

#[inline]
fn id_of(label: &[u8]) -> u32 {
    u32::from_le_bytes(label.try_into().expect("the label is an ID"))
}

impl Encoder for NativeEncoder {
    fn message(&mut self, label: &[u8], parcel: &Parcel<'_>, delivery: &Delivery, out: &mut Output) {
        if parcel.message.has_notes() {
            return put_without_notes(id_of(label), parcel, *delivery, out);
        }
        encode_message_head(id_of(label), parcel.publisher, *delivery, parcel.size(), out.bytes());
        out.put_end_of(parcel, parcel.size());
    }

    fn reports_discards(&self) -> bool {
        true
    }

    fn notice(&mut self, label: &[u8], notice: &Notice, out: &mut Vec<u8>) {
        match notice {
            Notice::Subscribed => BrokerFrame::Subscribed { id: id_of(label) }.encode(out),
            Notice::CaughtUp => BrokerFrame::CaughtUp { id: id_of(label) }.encode(out),
            Notice::Unsubscribed => BrokerFrame::Unsubscribed { id: id_of(label) }.encode(out),
            &Notice::Missed(count) => BrokerFrame::Missed { id: id_of(label), count, is_discarded: false }.encode(out),
            &Notice::Discarded(count) => {
                BrokerFrame::Missed { id: id_of(label), count, is_discarded: true }.encode(out)
            }
            Notice::NoResponders(request) => {
                let reply = request.parcel().message.reply().map_or("", Subject::as_str);
                BrokerFrame::NoResponders { id: id_of(label), reply }.encode(out);
            }
            Notice::Deleted => {
                let (what, text) = (Refusal::Subscribe { id: id_of(label) }, "the durable has been deleted");
                BrokerFrame::Refused { what, code: ErrorCode::NOT_FOUND, text }.encode(out);
            }
            Notice::Forbidden(forbidden) => {
                let (what, text) = (Refusal::Subscribe { id: id_of(label) }, &forbidden.to_string());
                BrokerFrame::Refused { what, code: ErrorCode::FORBIDDEN, text }.encode(out);
            }
            &Notice::Stored(Confirms { first, count, backlogs, is_unroutable }) => {
                BrokerFrame::Stored { first, count, backlogs, is_unroutable }.encode(out)
            }
            Notice::Left(_) | Notice::Blocked(_) => {}
            Notice::Answer(answer) => {
                let (what, refusal) = match (answer.kind, answer.outcome) {
                    (AnswerKind::Plain(number), Err(refusal)) => (Refusal::Publish { number }, refusal),
                    (AnswerKind::Confirm(sequence), Err(refusal)) => (Refusal::Store { sequence }, refusal),
                    _ => return,
                };
                let text = format!("{}: {refusal}", answer.message.parcel().message.address());
                BrokerFrame::Refused { what, code: code_of(refusal), text: &text }.encode(out);
            }
        }
    }
}

#[cold]
fn put_without_notes(id: u32, parcel: &Parcel<'_>, delivery: Delivery, out: &mut Output) {
    let (len, mut start) = (parcel.message.payload().len(), Vec::new());
    Draft { payload: &[], ..parcel.message.draft() }.encode(&mut start);
    encode_message_head(id, parcel.publisher, delivery, start.len() + len, out.bytes());
    out.bytes().extend_from_slice(&start);
    out.put_end_of(parcel, len);
}

fn code_of(refusal: store::Refusal) -> ErrorCode {
    match refusal {
        store::Refusal::BacklogFull => ErrorCode::BACKLOG_FULL,
        store::Refusal::OverMaxBytes => ErrorCode::TOO_LARGE,
        store::Refusal::DiskFull => ErrorCode::DISK_FULL,
        store::Refusal::TooManyQueues | store::Refusal::OutOfWindow => ErrorCode::LIMIT,
        store::Refusal::NotOnChannels => ErrorCode::BAD_ADDRESS,
    }
}
