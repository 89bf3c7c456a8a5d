//! Serves JetStream's API, which is requests to subjects under `$JS`, for every protocol that can publish to those.
//!
//! It reads each request and writes its answer. Whether a stream may have some settings is left to the catalog, and the
//! stream's messages and consumers to its owner. A request that waits for either leaves its frame unread, and is looked
//! at again with the response.

mod consumers;
mod info;
mod lists;
mod messages;
mod request;
mod streams;

pub use info::API_LEVEL;
use serde_json::{Value, json};

use self::lists::Survey;
use self::request::{ApiRequest, Outcome, Unfinished};
use crate::address::Subject;
use crate::address::escape::nats_text;
use crate::broker::{Handle, StreamHandle};
use crate::catalog::Forbidden;
use crate::connections::Wait;
use crate::message::{Draft, Message};

/// A connection's state in the API.
#[derive(Default)]
pub struct JetStream {
    /// How many requests have been answered, and how many of those with an error.
    calls: (u64, u64),
    survey: Option<Box<Survey>>,
}

/// Whether a message to this subject is for the API, and so for no subscriber to answer.
#[inline(always)]
pub fn is_request(subject: &[u8]) -> bool {
    let Some(rest) = subject.strip_prefix(b"$JS.") else { return false };
    [&b"API."[..], b"ACK.", b"FC."].iter().any(|start| rest.starts_with(start))
}

impl JetStream {
    /// Acts on a message that [`is_request`]. After [`Wait`], call it again with the same message.
    #[inline(never)]
    pub fn serve(&mut self, broker: &mut Handle<'_>, message: Message<'_>) -> Result<Result<(), Box<Forbidden>>, Wait> {
        broker.admit(message.as_bytes().len())?;
        broker.count_input(message.as_bytes().len());
        // The broker answers in the requester's name, so it writes only where the requester could have had it write.
        if let Some(Err(forbidden)) = message.reply().map(|inbox| StreamHandle(broker).check_answer_to(inbox)) {
            broker.take_response()?;
            self.survey = None;
            return Ok(Err(forbidden));
        }
        let address = message.address();
        let subject = Subject::trusted(address.as_bytes()).as_str();
        let is_served = match (subject.strip_prefix("$JS.API."), message.reply()) {
            (None, _) => messages::on_reply_subject(broker, subject, message),
            (Some(name), Some(inbox)) => self.call(broker, name, inbox, message.payload())?,
            (Some(_), None) => true,
        };
        if is_served {
            StreamHandle(broker).show(message);
        } else if message.reply().is_some() {
            broker.turn_away(message);
        }
        Ok(Ok(()))
    }

    /// Says whether there is such a request.
    fn call(&mut self, broker: &mut Handle<'_>, name: &str, inbox: Subject<'_>, body: &[u8]) -> Result<bool, Wait> {
        let name = nats_text(name.as_bytes());
        if let Some(rest) = name.strip_prefix("CONSUMER.MSG.NEXT.") {
            return Ok(messages::pull(broker, rest, inbox, body));
        } else if let Some(rest) = name.strip_prefix("DIRECT.GET.") {
            return Ok(messages::direct_get(broker, rest, inbox, body));
        }
        let words = Vec::from_iter(name.split('.'));
        let request = &mut ApiRequest { response: broker.take_response()?, broker, body };
        let Some((kind, outcome)) = self.dispatch(request, &words) else { return Ok(false) };
        let mut answer = match outcome {
            Ok(answer) => answer,
            Err(Unfinished::Refused(error)) => json!({ "error": error }),
            Err(Unfinished::Asked) => return Err(broker.await_response()),
            Err(Unfinished::Wait) => return Err(Wait),
        };
        (self.survey, self.calls) = (None, (self.calls.0 + 1, self.calls.1 + u64::from(answer.get("error").is_some())));
        answer["type"] = format!("io.nats.jetstream.api.v1.{kind}_response").into();
        StreamHandle(broker).answer(Draft::new(inbox, answer.to_string().as_bytes()).encode(&mut Vec::new()));
        Ok(true)
    }

    /// Gives the type of a request's answer beside the answer.
    fn dispatch(&mut self, request: &mut ApiRequest<'_, '_>, words: &[&str]) -> Option<(&'static str, Outcome<Value>)> {
        use crate::catalog::stream::Action::{Create, Update};

        let Self { calls, survey } = self;
        let create = |request: &mut ApiRequest<'_, '_>, stream, named| {
            ("consumer_create", consumers::create(request, stream, named, calls.0))
        };
        Some(match *words {
            ["INFO"] => ("account_info", lists::account(request, survey.get_or_insert_default(), *calls)),
            ["STREAM", "NAMES"] => ("stream_names", lists::stream_names(request)),
            ["STREAM", "LIST"] => ("stream_list", lists::streams(request, survey.get_or_insert_default())),
            ["STREAM", "CREATE", stream] => ("stream_create", streams::set(request, stream, Create)),
            ["STREAM", "UPDATE", stream] => ("stream_update", streams::set(request, stream, Update)),
            ["STREAM", "INFO", stream] => ("stream_info", streams::info(request, stream)),
            ["STREAM", "DELETE", stream] => ("stream_delete", streams::delete(request, stream)),
            ["STREAM", "PURGE", stream] => ("stream_purge", streams::purge(request, stream)),
            ["STREAM", "MSG", "GET", stream] => ("stream_msg_get", messages::get(request, stream)),
            ["STREAM", "MSG", "DELETE", stream] => ("stream_msg_delete", streams::delete_message(request, stream)),
            ["CONSUMER", "CREATE", stream] => create(request, stream, consumers::Named::Not),
            ["CONSUMER", "CREATE", stream, name, ref filter @ ..] => {
                create(request, stream, consumers::Named::WithFilter(name, filter.join(".")))
            }
            ["CONSUMER", "DURABLE", "CREATE", stream, name] => create(request, stream, consumers::Named::Durable(name)),
            ["CONSUMER", "NAMES", stream] => ("consumer_names", lists::consumers(request, stream, false)),
            ["CONSUMER", "LIST", stream] => ("consumer_list", lists::consumers(request, stream, true)),
            ["CONSUMER", "INFO", stream, name] => ("consumer_info", consumers::info(request, stream, name)),
            ["CONSUMER", "DELETE", stream, name] => ("consumer_delete", consumers::delete(request, stream, name)),
            ["CONSUMER", "PAUSE", stream, name] => ("consumer_pause", consumers::pause(request, stream, name)),
            ["CONSUMER", "RESET", stream, name] => ("consumer_reset", consumers::reset(request, stream, name)),
            ["CONSUMER", "UNPIN", stream, name] => ("consumer_unpin", consumers::unpin(request, stream, name)),
            _ => return None,
        })
    }
}
