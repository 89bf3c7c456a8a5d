//! Handles the requests that make, show, change and delete one consumer of a stream.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::info;
use super::request::{ApiRequest, Outcome};
use super::streams::check_name;
use crate::catalog::stream::{
    Action, ConsumerConfig, ConsumerState, Stream, StreamError, StreamReply, StreamRequest, SubjectFilter, check_group,
    from_json, refuse_first,
};
use crate::time::Timestamp;

/// What the subject of a request to make a consumer says of that consumer.
pub enum Named<'a> {
    Not,
    /// The filter is empty if the subject has none.
    WithFilter(&'a str, String),
    Durable(&'a str),
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Creation {
    action: String,
    pedantic: bool,
}

/// `serial` makes up the name of a consumer that has none.
pub fn create(request: &mut ApiRequest<'_, '_>, stream: &str, named: Named<'_>, serial: u64) -> Outcome<Value> {
    let mut object = request.object()?;
    check_name(stream, object.remove("stream_name").as_ref())?;
    let config = from_json::<Map<_, _>>(object.remove("config").filter(|it| !it.is_null()).unwrap_or(json!({})))?;
    let (mut config, creation) = (ConsumerConfig::from_json(config)?, from_json::<Creation>(object.into())?);
    let action = match &*creation.action {
        _ if creation.pedantic => {
            return Err(StreamError::new(500, 10012, "pedantic is not supported by corecast; leave it out").into());
        }
        "" => Action::CreateOrUpdate,
        "create" => Action::Create,
        "update" => Action::Update,
        _ => return Err(StreamError::bad_json("action must be create, update or empty").into()),
    };
    check_subject(&named, &config)?;
    config.name = match named {
        Named::Not if config.name.is_empty() => format!("{:X}N{serial}", request.broker.connection_id().0).into(),
        Named::Not => config.name,
        Named::WithFilter(name, _) | Named::Durable(name) => name.into(),
    };
    let stream = request.stream(stream)?;
    config.complete(&stream.config, request.broker.catalog().configured().other_copies)?;
    let state = state(request, &stream, StreamRequest::SetConsumer(Box::new(config), action))?;
    Ok(info::consumer(&stream, &state, request.broker))
}

fn check_subject(named: &Named<'_>, config: &ConsumerConfig) -> Result<(), StreamError> {
    let (name, filter) = match named {
        Named::Not => (None, ""),
        Named::WithFilter(name, filter) => (Some(*name), &**filter),
        Named::Durable(name) => (Some(*name), ""),
    };
    let is_durable = !config.durable_name.is_empty();
    refuse_first([
        (
            is_durable && name.is_none(),
            10020,
            "consumer expected to be ephemeral but a durable name was set in request",
        ),
        (
            !is_durable && matches!(named, Named::Durable(_)),
            10018,
            "consumer expected to be durable but a durable name was not set",
        ),
        (
            is_durable && name != Some(&*config.durable_name),
            10017,
            "consumer name in subject does not match durable name in request",
        ),
        (name.is_some_and(|it| it.contains(['/', '\\'])), 10127, "Consumer name can not contain path separators"),
        (
            !filter.is_empty() && !config.filter_subjects.is_empty(),
            10137,
            "consumer with multiple subject filters cannot use subject based API",
        ),
        (
            !filter.is_empty() && config.filter_subject.as_ref().map(SubjectFilter::as_str) != Some(filter),
            10131,
            "Consumer create request did not match filtered subject from create subject",
        ),
    ])
}

fn state(request: &mut ApiRequest<'_, '_>, stream: &Stream, question: StreamRequest) -> Outcome<ConsumerState> {
    let StreamReply::Consumer(state) = request.ask(stream, question)? else { unreachable!("one was asked for") };
    Ok(state)
}

pub fn info(request: &mut ApiRequest<'_, '_>, stream: &str, name: &str) -> Outcome<Value> {
    let ((), stream) = (request.check_empty()?, request.stream(stream)?);
    let state = state(request, &stream, StreamRequest::Consumer(name.into()))?;
    Ok(info::consumer(&stream, &state, request.broker))
}

pub fn delete(request: &mut ApiRequest<'_, '_>, stream: &str, name: &str) -> Outcome<Value> {
    let ((), stream) = (request.check_empty()?, request.stream(stream)?);
    request.ask(&stream, StreamRequest::DeleteConsumer(name.into())).map(|_| json!({ "success": true }))
}

pub fn pause(request: &mut ApiRequest<'_, '_>, stream: &str, name: &str) -> Outcome<Value> {
    #[derive(Default, Deserialize)]
    #[serde(default, deny_unknown_fields)]
    struct Pause {
        pause_until: Timestamp,
    }
    let (Pause { pause_until }, stream) = (request.read()?, request.stream(stream)?);
    let until = (pause_until.0 > 0).then_some(pause_until);
    let state = state(request, &stream, StreamRequest::Pause(name.into(), until))?;
    let left = info::pause_left(&state, request.broker.wall());
    let mut answer = json!({ "paused": left > 0, "pause_until": info::time_or_none(until) });
    if left > 0 {
        answer["pause_remaining"] = left.into();
    }
    Ok(answer)
}

pub fn reset(request: &mut ApiRequest<'_, '_>, stream: &str, name: &str) -> Outcome<Value> {
    #[derive(Default, Deserialize)]
    #[serde(default, deny_unknown_fields)]
    struct Reset {
        seq: u64,
    }
    let (Reset { seq }, stream) = (request.read()?, request.stream(stream)?);
    let state = state(request, &stream, StreamRequest::Reset(name.into(), (seq > 0).then_some(seq)))?;
    let mut answer = info::consumer(&stream, &state, request.broker);
    answer["reset_seq"] = if seq > 0 { seq } else { state.ack_floor.stream_sequence + 1 }.into();
    Ok(answer)
}

pub fn unpin(request: &mut ApiRequest<'_, '_>, stream: &str, name: &str) -> Outcome<Value> {
    #[derive(Default, Deserialize)]
    #[serde(default, deny_unknown_fields)]
    struct Unpin {
        group: String,
    }
    let Unpin { group } = request.read()?;
    if group.is_empty() {
        return Err(StreamError::bad_json("consumer group not specified").into());
    }
    let ((), stream) = (check_group(&group)?, request.stream(stream)?);
    request.ask(&stream, StreamRequest::Unpin(name.into(), group.into())).map(|_| json!({}))
}
