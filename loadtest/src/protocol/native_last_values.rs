//! Last values in corecast's native protocol.

use corecast::message::Message;
use corecast::wire::native::{BrokerFrame, ClientFrame, FilterKind, Head, Subscribe};

use super::Native;

/// What comes to a subscription that asked for last values.
pub enum Joining<'a> {
    Value(&'a [u8]),
    End,
    Live(&'a [u8]),
}

impl Native {
    pub fn subscribe_with_last_values(id: u32, pattern: &str, out: &mut Vec<u8>) {
        let subscribe = Subscribe::new(id, FilterKind::ExactPattern, pattern.as_bytes());
        ClientFrame::Subscribe(Subscribe { last_values: true, ..subscribe }).encode(out);
    }

    pub fn forget(pattern: &str, out: &mut Vec<u8>) {
        ClientFrame::Forget { token: 0, kind: FilterKind::ExactPattern, filter: pattern.as_bytes() }.encode(out);
    }

    /// Takes the next frame if it is whole, and is one that [`Joining`] has a case for.
    pub fn take_joining<'a>(input: &mut &'a [u8]) -> Option<Joining<'a>> {
        let head = Head::peek(input).ok()??;
        let joining = match BrokerFrame::decode(head.kind, head.body(input)?).ok()? {
            BrokerFrame::Message { delivery, message, .. } => {
                let payload = Message::framed(message)?.payload();
                if delivery.last_value.is_some() { Joining::Value(payload) } else { Joining::Live(payload) }
            }
            BrokerFrame::CaughtUp { .. } => Joining::End,
            _ => return None,
        };
        *input = &input[head.size..];
        Some(joining)
    }
}
