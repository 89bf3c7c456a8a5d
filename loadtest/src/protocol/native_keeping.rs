//! Durable subscriptions and queues in corecast's native protocol.

use anyhow::{Context, Result, ensure};
use corecast::address::Subject;
use corecast::message::{Choices, ClientId, Disposition, Draft, Identity, Message};
use corecast::wire::native::{BrokerFrame, ClientFrame, FilterKind, Head, MAX_CONTROL_LEN, Subscribe, encode_store};

use super::native::greet;
use super::{Backlog, Event, Keeping, Kind, Native, Request, Template};
use crate::login::Login;

const SUBSCRIPTION: u32 = 0;
/// How many message IDs fit in one SETTLE, beside the rest of the frame.
const SETTLED_PER_FRAME: usize = MAX_CONTROL_LEN / 8 - 1;

impl Keeping for Native {
    /// The IDs to settle, end to end.
    type Receipts = Vec<u8>;

    fn introduce(login: &Login, out: &mut Vec<u8>) {
        let identity = Some(Identity { client: ClientId(fastrand::u128(..).to_le_bytes()), epoch: 1 });
        greet(login, identity, out);
    }

    fn request(request: Request, backlog: &Backlog) -> Vec<Vec<u8>> {
        let (subject, name) = (backlog.subject(), backlog.name.as_str());
        let subscribe = ClientFrame::Subscribe(Subscribe {
            durable: (backlog.kind == Kind::Durable).then_some(name),
            prefetch: Some(backlog.prefetch),
            ..Subscribe::new(SUBSCRIPTION, FilterKind::ExactPattern, subject.as_bytes())
        });
        let frames = match (request, backlog.kind) {
            (Request::Consume, _) => vec![subscribe],
            (Request::Leave | Request::Locate | Request::HandOver, _) => vec![],
            // A queue is there for as long as it has messages.
            (_, Kind::Queue { .. }) => vec![],
            (Request::Create, _) => vec![subscribe, ClientFrame::Unsubscribe { id: SUBSCRIPTION, give_back: true }],
            (Request::Count, _) => vec![ClientFrame::ListDurables { token: 0 }],
            (Request::Remove, _) => vec![ClientFrame::DeleteDurable { token: 0, name }],
        };
        let encoded = |frame: &ClientFrame| {
            let mut out = Vec::new();
            frame.encode(&mut out);
            out
        };
        frames.iter().map(encoded).collect()
    }

    fn store(backlog: &Backlog, size: usize) -> Template {
        let (subject, payload, mut frame) = (backlog.subject(), vec![0; size], Vec::new());
        let address = Subject::new(&subject).expect("the load generator's subjects are valid");
        let choices =
            Choices::default().with_persistent(backlog.is_persistent()).with_queue(backlog.kind != Kind::Durable);
        encode_store(0, 0, &Draft { choices, ..Draft::new(address, &payload) }, &mut frame);
        let payload_at = frame.len() - size;
        Template { frame, subject_at: payload_at - subject.len(), payload_at }
    }

    #[inline]
    fn number(frame: &mut [u8], _: usize, number: u64, floor: u64) {
        frame[Head::SIZE..][..16].copy_from_slice([number, floor].map(u64::to_le_bytes).as_flattened());
    }

    #[inline]
    fn take_event<'a>(input: &mut &'a [u8], backlog: &Backlog, receipts: &mut Vec<u8>) -> Result<Option<Event<'a>>> {
        let Ok(Some(head)) = Head::peek(input) else { return Ok(None) };
        let Some(Ok(frame)) = head.body(input).map(|body| BrokerFrame::decode(head.kind, body)) else {
            return Ok(None);
        };
        let event = match frame {
            BrokerFrame::Message { delivery, message, .. } => {
                let (id, _) = delivery.to_settle.context("a message came that was not from a backlog")?;
                receipts.extend_from_slice(&id.to_le_bytes());
                Event::Delivery(Message::framed(message).context("the server sent a malformed message")?.payload())
            }
            BrokerFrame::Stored { first, count, backlogs, .. } => {
                ensure!(
                    backlogs > 0,
                    "messages were lost: the server acknowledged number {first}, but no backlog took it"
                );
                Event::Stored { first, count: count.into() }
            }
            BrokerFrame::Durable(it) => {
                Event::Answer { holds: (it.name == backlog.name).then_some(it.waiting + it.unsettled), is_last: false }
            }
            BrokerFrame::Subscribed { .. } | BrokerFrame::Unsubscribed { .. } | BrokerFrame::Done { .. } => {
                Event::Answer { holds: None, is_last: true }
            }
            _ => return Ok(None),
        };
        *input = &input[head.size..];
        Ok(Some(event))
    }

    fn acknowledge(receipts: &mut Vec<u8>, out: &mut Vec<u8>) {
        for messages in receipts.as_chunks().0.chunks(SETTLED_PER_FRAME) {
            ClientFrame::Settle { id: SUBSCRIPTION, disposition: Disposition::Ack, messages }.encode(out);
        }
        receipts.clear();
    }
}
