//! Handles the requests that make, show, change and delete one stream.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};

use super::info;
use super::request::{ApiRequest, Outcome};
use crate::catalog::stream::{Action, Stream, StreamConfig, StreamError, StreamReply, StreamRequest, SubjectFilter};
use crate::catalog::{Reply, Request};

/// The most subjects that the owner lists in one answer.
const SUBJECTS_IN_A_PAGE: usize = 100_000;
pub const COUNTS: StreamRequest = StreamRequest::State { subjects: None, offset: 0, lists_deleted: false };

/// Reads a filter of a request, where an empty text means none.
pub fn filter_in(text: &str) -> Result<Option<SubjectFilter>, StreamError> {
    let filter = (!text.is_empty()).then(|| SubjectFilter::new(text));
    filter.transpose().map_err(|error| StreamError::new(400, 10003, error))
}

pub fn check_name(in_subject: &str, in_body: Option<&Value>) -> Result<(), StreamError> {
    match in_body.is_some_and(|name| name == in_subject) {
        true => Ok(()),
        false => Err(StreamError::new(400, 10056, "stream name in subject does not match request")),
    }
}

pub fn set(request: &mut ApiRequest<'_, '_>, name: &str, action: Action) -> Outcome<Value> {
    if request.response.is_some() {
        let stream = match &request.response {
            Some(Ok(Reply::Stream(stream))) => Ok(stream.clone()),
            _ => request.stream(name),
        };
        let Ok(stream) = stream else { return Err(request.reply().err().unwrap_or(StreamError::no_stream()).into()) };
        let mut answer = describe(request, &stream, COUNTS)?.0;
        if action == Action::Create {
            answer["did_create"] = true.into();
            // A single nats-server has this only in a stream's info, and programs that were written for one rely on that.
            answer.as_object_mut().and_then(|keys| keys.remove("cluster"));
        }
        return Ok(answer);
    }
    let mut object = request.object()?;
    check_name(name, object.get("name"))?;
    if name.contains(['/', '\\']) {
        return Err(StreamError::new(400, 10128, "Stream name can not contain path separators").into());
    } else if object.remove("pedantic").is_some_and(|is_set| is_set == true) {
        return Err(StreamError::invalid("pedantic is not supported by corecast; leave it out").into());
    }
    let (mut config, user) = (Box::new(StreamConfig::from_json(object)?), request.broker.user().clone());
    let is_as_it_was = |old: &Arc<Stream>| old.config.no_ack && !old.config.takes_requests;
    config.takes_requests = config.no_ack && !request.broker.catalog().find_stream(name).is_some_and(is_as_it_was);
    request.ask_controller(Request::SetStream { user, config, action, now: request.broker.wall() })
}

/// Gives a stream's settings and counts, and how many subjects match the question's filter.
fn describe(request: &mut ApiRequest<'_, '_>, stream: &Stream, question: StreamRequest) -> Outcome<(Value, usize)> {
    let StreamReply::State(state) = request.ask(stream, question)? else { unreachable!("the state was asked for") };
    request.broker.count_matching(16 * state.subjects.len() + state.deleted.len());
    Ok((info::stream(stream, &state, request.broker), state.matching_subjects))
}

pub fn info(request: &mut ApiRequest<'_, '_>, name: &str) -> Outcome<Value> {
    #[derive(Default, Deserialize)]
    #[serde(default, deny_unknown_fields)]
    struct Question {
        subjects_filter: String,
        deleted_details: bool,
        offset: usize,
    }
    let Question { subjects_filter, deleted_details, offset } = request.read()?;
    let (stream, subjects) = (request.stream(name)?, filter_in(&subjects_filter)?);
    let question = StreamRequest::State { subjects, offset, lists_deleted: deleted_details };
    let (mut answer, total) = describe(request, &stream, question)?;
    let page = if total > 0 { [total, offset.min(total), SUBJECTS_IN_A_PAGE] } else { [0; 3] };
    ["total", "offset", "limit"].into_iter().zip(page).for_each(|(name, count)| answer[name] = count.into());
    Ok(answer)
}

pub fn delete(request: &mut ApiRequest<'_, '_>, name: &str) -> Outcome<Value> {
    if request.reply()?.is_some() {
        return Ok(json!({ "success": true }));
    }
    request.check_empty()?;
    request.ask_controller(Request::DeleteStream { user: request.broker.user().clone(), name: name.into() })
}

/// Succeeds if the user may remove messages from the stream, and its settings do not forbid that with `denial`.
fn check_removal(
    request: &ApiRequest<'_, '_>,
    stream: &Stream,
    denial: Option<StreamError>,
) -> Result<(), StreamError> {
    stream.check_change(request.broker.user())?;
    let sealed = stream.config.sealed.then(|| StreamError::new(400, 10109, "invalid operation on sealed stream"));
    sealed.or(denial).map_or(Ok(()), Err)
}

pub fn purge(request: &mut ApiRequest<'_, '_>, name: &str) -> Outcome<Value> {
    #[derive(Default, Deserialize)]
    #[serde(default, deny_unknown_fields)]
    struct Purge {
        filter: String,
        seq: u64,
        keep: u64,
    }
    let Purge { filter, seq, keep } = request.read()?;
    if seq > 0 && keep > 0 {
        return Err(StreamError::bad_request().into());
    }
    let (stream, filters) = (request.stream(name)?, Vec::from_iter(filter_in(&filter)?));
    let denial = stream.config.deny_purge.then(|| StreamError::new(500, 10110, "stream purge not permitted"));
    check_removal(request, &stream, denial)?;
    match request.ask(&stream, StreamRequest::Purge { filters, before: (seq > 0).then_some(seq), keep })? {
        StreamReply::Count(purged) => Ok(json!({ "success": true, "purged": purged })),
        _ => unreachable!("a purge is answered with a count"),
    }
}

pub fn delete_message(request: &mut ApiRequest<'_, '_>, name: &str) -> Outcome<Value> {
    #[derive(Default, Deserialize)]
    #[serde(default, deny_unknown_fields)]
    struct Deletion {
        seq: u64,
        #[serde(rename = "no_erase")]
        _no_erase: bool,
    }
    if request.check_empty().is_ok() {
        return Err(StreamError::bad_request().into());
    }
    let (Deletion { seq, .. }, stream) = (request.read()?, request.stream(name)?);
    let denial = stream.config.deny_delete.then(|| StreamError::new(500, 10057, "message delete not permitted"));
    check_removal(request, &stream, denial)?;
    request.ask(&stream, StreamRequest::Delete(seq)).map(|_| json!({ "success": true }))
}
