//! Acts on PUBLISH and STORE frames, and refuses those that are malformed, too large or forbidden. What becomes of an
//! accepted message is left to the broker.

use super::refusal::refuse;
use crate::connections::Wait;
use crate::context::Counter;
use crate::mesh::AckMode;
use crate::message::stored::Claim;
use crate::message::{Identity, Message, MessageError};
use crate::protocol::conversation::Call;
use crate::protocol::jetstream::{self, JetStream};
use crate::wire::native::{BrokerFrame, ErrorCode, Refusal};

#[derive(Default)]
pub struct Publisher {
    pub identity: Option<Identity>,
    /// The count of PUBLISH frames so far, by which a refusal names one.
    published: u64,
    jetstream: JetStream,
}

impl Publisher {
    /// `numbers` are the sequence number and the floor of a STORE.
    #[inline(always)]
    pub fn publish(&mut self, call: &mut Call<'_>, numbers: Option<(u64, u64)>, bytes: &[u8]) -> Result<(), Wait> {
        let (max_payload, sequence) = (call.broker.limits().max_payload, numbers.map(|(sequence, _)| sequence));
        match Message::parse(bytes) {
            Ok(message) if bytes.len() > max_payload && message.payload().len() > max_payload => {
                self.refuse_oversized(call, sequence, message.payload().len());
            }
            Ok(message) if numbers.is_none() && jetstream::is_request(message.short_address().as_bytes()) => {
                match self.jetstream.serve(&mut call.broker, message)? {
                    Ok(()) => self.published += 1,
                    Err(forbidden) => refuse(call, self.refused(None), ErrorCode::FORBIDDEN, forbidden),
                }
            }
            Ok(message) => {
                call.broker.admit_message(message)?;
                if let Err(forbidden) = call.broker.check_publish(message) {
                    refuse(call, self.refused(sequence), ErrorCode::FORBIDDEN, forbidden);
                    return Ok(());
                }
                let ack = || match numbers {
                    None => AckMode::OnRefusal(self.published + 1),
                    Some((sequence, floor)) => AckMode::Confirm(
                        sequence,
                        self.identity.map(|it| Claim { producer: it.client, sequence, floor }),
                    ),
                };
                call.broker.publish(ack, message);
                self.published += u64::from(numbers.is_none());
            }
            Err(error) => self.refuse_malformed(call, sequence, &error),
        }
        Ok(())
    }

    #[cold]
    fn refuse_malformed(&mut self, call: &mut Call<'_>, sequence: Option<u64>, error: &MessageError) {
        let code = match error {
            MessageError::Subject(_) | MessageError::Channel(_) | MessageError::Reply(_) => ErrorCode::BAD_ADDRESS,
            MessageError::Truncated | MessageError::Header(_) => ErrorCode::BAD_MESSAGE,
            MessageError::UnknownFlags(_) | MessageError::Choices => ErrorCode::UNSUPPORTED,
        };
        refuse(call, self.refused(sequence), code, error);
    }

    /// Lost publishes keep their numbers, so that a later refusal names the right one.
    pub fn note_gap(&mut self, call: &mut Call<'_>, count: u32) {
        self.published += u64::from(count);
        call.broker.count(Counter::Lost, count.into());
        call.reply(|out| BrokerFrame::Lost { count }.encode(out));
    }

    #[cold]
    pub fn refuse_oversized(&mut self, call: &mut Call<'_>, sequence: Option<u64>, len: usize) {
        let max = call.broker.limits().max_payload;
        let text =
            format!("a message of {len} bytes is over the limit of {max}; split it, or raise limits.max_payload");
        refuse(call, self.refused(sequence), ErrorCode::TOO_LARGE, text);
    }

    /// Counts the current frame, and returns how a refusal names it. It is a STORE if it has a sequence number.
    fn refused(&mut self, sequence: Option<u64>) -> Refusal {
        self.published += u64::from(sequence.is_none());
        sequence.map_or(Refusal::Publish { number: self.published }, |sequence| Refusal::Store { sequence })
    }
}
