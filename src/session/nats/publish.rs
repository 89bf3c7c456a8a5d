//! PUB and HPUB.

use super::{Nats, fail, refuse};
use crate::address::{Address, Subject, quote};
use crate::message::{Draft, Headers};
use crate::session::conversation::{Call, Halt, Scratch};
use crate::session::input::Stop;
use crate::wire::nats::headers::{self, BlockError};
use crate::wire::nats::{Publish, subject};

const JETSTREAM_API: &[u8] = b"$JS.API.";

/// The start of an -ERR, and its cause.
type Refusal = (&'static str, String);

impl Nats {
    #[inline]
    pub(super) fn publish(&self, call: &mut Call<'_>, publish: &Publish<'_>) -> Result<(), Stop<Halt>> {
        if publish.headers.is_some() && !self.options.headers {
            return Err(fail(call, "Parser Error", "HPUB needs headers; ask for them in CONNECT"));
        }
        call.broker.admit(call.slot)?;
        let Call { broker, slot, scratch: Scratch { message, headers } } = call;
        match self.read(publish, headers) {
            Ok(draft) => {
                if self.options.verbose {
                    broker.reply(*slot, |out| out.extend_from_slice(super::OK));
                }
                message.clear();
                let message = draft.encode(message);
                if draft.reply.is_some() && publish.subject.starts_with(JETSTREAM_API) {
                    // A wildcard subscriber would otherwise leave the caller waiting for its timeout.
                    broker.turn_away(*slot, message);
                } else {
                    broker.publish(*slot, message)?;
                }
            }
            Err((start, why)) => {
                call.broker.count_input(publish.payload.len());
                refuse(call, start, why);
            }
        }
        Ok(())
    }

    #[inline]
    fn read<'a>(&self, publish: &Publish<'a>, list: &'a mut Headers) -> Result<Draft<'a>, Refusal> {
        const BAD_SUBJECT: &str = "Invalid Publish Subject";
        let address = subject::address(publish.subject).map_err(|error| (BAD_SUBJECT, error.to_string()))?;
        if self.options.pedantic && matches!(address, Address::Subject(it) if it.words().any(|word| word == b">")) {
            return Err((BAD_SUBJECT, format!("subject {} has a wildcard; use a literal", quote(publish.subject))));
        }
        let reply = publish.reply.map(Subject::new).transpose();
        let reply = reply.map_err(|error| (BAD_SUBJECT, format!("reply {error}")))?;
        list.clear();
        if let Some(block) = publish.headers {
            headers::read(block, |name, value| Ok(list.append(name, value)?))
                .map_err(|error: BlockError| ("Invalid Headers", error.to_string()))?;
        }
        Ok(Draft { address, reply, headers: Headers::as_ref(list), payload: publish.payload })
    }
}
