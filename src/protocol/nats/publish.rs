//! Turns PUB and HPUB into the broker's messages, and refuses those that it cannot carry. What becomes of an accepted
//! message is left to the broker.

use std::error::Error;

use super::encoder::put_refused_publish;
use super::errors::{fail, refuse_subject};
use super::handshake::Options;
use crate::address::{Address, Subject, quote};
use crate::broker::StreamHandle;
use crate::mesh::AckMode;
use crate::message::{
    Choices, Draft, Headers, Message, MessageRef, REPLY_HEADER, SUBJECT_HEADER, choice_headers, schedule,
};
use crate::protocol::conversation::{Call, Scratch, Stop};
use crate::protocol::jetstream::{self, JetStream};
use crate::wire::nats::subject::Invalid;
use crate::wire::nats::{OK, PARSER_ERROR, Publish, headers, subject};

/// The pedantic mode refuses a subject with a wildcard.
#[derive(Debug, thiserror::Error)]
#[error("subject {0} has a wildcard; use a literal")]
struct Wildcard(String);

/// Sets `is_asking` if the message has a reply subject.
#[inline(always)]
pub fn publish(
    call: &mut Call<'_>,
    options: &Options,
    publish: &Publish<'_>,
    is_asking: &mut bool,
    jetstream: &mut JetStream,
) -> Result<(), Stop> {
    if publish.headers.is_some() && !options.headers {
        return Err(fail(call, true, PARSER_ERROR, "HPUB needs headers; ask for them in CONNECT"));
    }
    let Call { broker, scratch: Scratch { message: bytes, headers, subjects }, .. } = call;
    let mut draft = match read(options, publish, headers, subjects) {
        Ok(draft) => draft,
        Err(refusal) => {
            refuse_publish(call, options, publish, &*refusal);
            return Ok(());
        }
    };
    let (is_for_api, mut stored_request, mut is_for_stream) = (jetstream::is_request(publish.subject), None, false);
    *is_asking |= draft.reply.is_some();
    if draft.reply.is_some() && !is_for_api {
        // A stream cannot answer for a message that it gets later. The schedule does, and must then not lose it.
        if draft.headers.fields().any(|(name, _)| schedule::is_header(name))
            && StreamHandle(broker).takes_requests(draft.address)
        {
            draft.choices = draft.choices.with_persistent(true);
        }
        if draft.choices.is_persistent() {
            // The reply is the broker's acknowledgement, so no receiver may answer it too.
            let request = Draft { reply: draft.reply.take(), ..Draft::new(draft.address, &[]) };
            stored_request = Some(MessageRef::new(broker.connection_id(), encode(&request, bytes)).share());
        } else {
            is_for_stream = StreamHandle(broker).takes_requests(draft.address);
        }
    }
    let message = encode(&draft, bytes);
    let checked = if is_for_api {
        jetstream.serve(broker, message)?
    } else {
        broker.admit_message(message)?;
        broker.check_publish(message)
    };
    if let Err(forbidden) = checked {
        call.reply(|out| put_refused_publish(publish.subject, forbidden, out));
        return Ok(());
    }
    if options.verbose {
        broker.reply(|out| out.extend_from_slice(OK));
    }
    if !is_for_api {
        let ack = || match stored_request {
            Some(request) => AckMode::Reply(request),
            None if is_for_stream => AckMode::Stream,
            None => AckMode::OnRefusal(0),
        };
        broker.publish(ack, message);
    }
    Ok(())
}

#[cold]
fn refuse_publish(call: &mut Call<'_>, options: &Options, publish: &Publish<'_>, why: &(dyn Error + 'static)) {
    call.broker.count_input(publish.subject.len() + publish.headers.map_or(0, <[u8]>::len) + publish.payload.len());
    let is_bad_subject =
        why.is::<Wildcard>() || why.downcast_ref().is_some_and(|it| !matches!(it, Invalid::Encoding(_)));
    // Some clients close for good at this text, so as on nats-server only those that ask for it get it.
    if is_bad_subject && options.pedantic {
        refuse_subject(call, "Invalid Publish Subject", why);
    } else {
        call.reply(|out| put_refused_publish(publish.subject, why, out));
    }
}

#[inline(always)]
fn read<'a>(
    options: &Options,
    publish: &Publish<'a>,
    list: &'a mut Headers,
    [subject_room, reply_room]: &'a mut [Vec<u8>; 2],
) -> Result<Draft<'a>, Box<dyn Error>> {
    let address = subject::address(publish.subject, subject_room)?;
    let is_wildcard = |word: &[u8]| matches!(word, b">" | b"%2A");
    if options.pedantic && matches!(address, Address::Subject(it) if it.words().any(is_wildcard)) {
        return Err(Wildcard(quote(publish.subject)).into());
    }
    let reply = publish.reply.map(|text| subject::reply(text, reply_room)).transpose()?;
    list.clear();
    let mut choices = Choices::default();
    if let Some(block) = publish.headers {
        // The headers with the whole subjects go in first, so that a message with no room for them is refused rather
        // than lose a header.
        let subjects = [(SUBJECT_HEADER, address.as_bytes()), (REPLY_HEADER, reply.map_or(&[], Subject::as_bytes))];
        for (name, whole) in subjects.into_iter().filter(|(_, whole)| whole.len() > Subject::MAX_BYTES) {
            list.append(name, whole)?;
        }
        let take = |name: &[u8], value| -> Result<(), Box<dyn Error>> {
            if !choice_headers::read(name, value, &mut choices)? {
                list.append(name, value)?;
            }
            Ok(())
        };
        headers::read(block, take)?;
    }
    Ok(Draft { address, choices, reply, headers: Headers::as_ref(list), payload: publish.payload })
}

#[inline(always)]
fn encode<'a>(draft: &Draft<'_>, scratch: &'a mut Vec<u8>) -> Message<'a> {
    scratch.clear();
    draft.encode(scratch)
}
