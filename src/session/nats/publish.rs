//! PUB and HPUB.

use std::error::Error;

use super::{Nats, refuse};
use crate::address::{Address, Subject, quote};
use crate::broker::Ticket;
use crate::message::{Choices, Draft, Headers, Message, Parcel, choice_headers};
use crate::session::conversation::{Call, Halt, Scratch};
use crate::session::input::Stop;
use crate::wire::nats::{PARSER_ERROR, Publish, headers, subject};

const JETSTREAM_API: &[u8] = b"$JS.API.";

/// The start of an -ERR, and its cause.
type Refusal = (&'static str, String);

impl Nats {
    #[inline(always)]
    pub(super) fn publish(&self, call: &mut Call<'_>, publish: &Publish<'_>) -> Result<(), Stop<Halt>> {
        if publish.headers.is_some() && !self.options.headers {
            return Err(self.fail(call, PARSER_ERROR, "HPUB needs headers; ask for them in CONNECT"));
        }
        let Call { broker, slot, scratch: Scratch { message: bytes, headers }, .. } = call;
        let mut draft = match self.read(publish, headers) {
            Ok(draft) => draft,
            Err((start, why)) => {
                call.broker.count_input(publish.payload.len());
                refuse(call, start, why);
                return Ok(());
            }
        };
        let is_jetstream_call = draft.reply.is_some() && publish.subject.starts_with(JETSTREAM_API);
        let mut ticket = Ticket::Plain(0);
        if draft.reply.is_some() && draft.choices.is_persistent() && !is_jetstream_call {
            // The reply is the broker's acknowledgement, so no receiver may answer it too.
            let request = Draft { reply: draft.reply.take(), ..Draft::new(draft.address, &[]) };
            ticket = Ticket::Reply(Parcel::new(broker.connection_id(*slot), encode(&request, bytes)).hold());
        }
        let message = encode(&draft, bytes);
        broker.admit_message(*slot, message)?;
        if !is_jetstream_call && let Err(forbidden) = broker.check_publish(*slot, message) {
            let subject = String::from_utf8_lossy(publish.subject);
            refuse(call, &format!("Permissions Violation for Publish to \"{subject}\""), forbidden);
            return Ok(());
        }
        if self.options.verbose {
            broker.reply(*slot, |out| out.extend_from_slice(super::OK));
        }
        if is_jetstream_call {
            // A wildcard subscriber would otherwise leave the caller waiting for its timeout.
            broker.turn_away(*slot, message);
        } else {
            broker.publish(*slot, ticket, message);
        }
        Ok(())
    }

    #[inline(always)]
    fn read<'a>(&self, publish: &Publish<'a>, list: &'a mut Headers) -> Result<Draft<'a>, Refusal> {
        const BAD_SUBJECT: &str = "Invalid Publish Subject";
        let address = subject::address(publish.subject).map_err(|error| (BAD_SUBJECT, error.to_string()))?;
        if self.options.pedantic && matches!(address, Address::Subject(it) if it.words().any(|word| word == b">")) {
            return Err((BAD_SUBJECT, format!("subject {} has a wildcard; use a literal", quote(publish.subject))));
        }
        let reply = publish.reply.map(Subject::new).transpose();
        let reply = reply.map_err(|error| (BAD_SUBJECT, format!("reply {error}")))?;
        list.clear();
        let mut choices = Choices::default();
        if let Some(block) = publish.headers {
            let take = |name: &[u8], value| -> Result<(), Box<dyn Error>> {
                if !choice_headers::read(name, value, &mut choices)? {
                    list.append(name, value)?;
                }
                Ok(())
            };
            headers::read(block, take).map_err(|error| ("Invalid Headers", error.to_string()))?;
        }
        Ok(Draft { address, choices, reply, headers: Headers::as_ref(list), payload: publish.payload })
    }
}

#[inline(always)]
fn encode<'a>(draft: &Draft<'_>, scratch: &'a mut Vec<u8>) -> Message<'a> {
    scratch.clear();
    draft.encode(scratch)
}
