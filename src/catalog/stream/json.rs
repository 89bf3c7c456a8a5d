//! Reads the settings of streams and consumers as JetStream's clients write them.
//!
//! Clients send null or an empty value for what they do not set, also for settings that are not built here. Those are
//! dropped, and any other value of such a setting is refused by name. Defaults and other checks are left to `complete`.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::config::StreamConfig;
use super::consumer::ConsumerConfig;
use super::error::StreamError;
use super::filter::SubjectFilter;
use super::transform::{Transform, TransformError};
use crate::address::quote;

/// nats-server adds these keys to the metadata that it shows, and clients send them back in an update.
pub const SERVER_METADATA: [&str; 3] = ["_nats.level", "_nats.ver", "_nats.req.level"];

type Object = Map<String, Value>;

/// Reads a request's JSON, in which a null counts as a key that is left out.
pub fn from_json<T: DeserializeOwned>(mut json: Value) -> Result<T, StreamError> {
    drop_nulls(&mut json);
    if !json.is_object() {
        return Err(StreamError::bad_json("expected an object"));
    }
    serde_path_to_error::deserialize(json).map_err(StreamError::bad_json)
}

fn drop_nulls(json: &mut Value) {
    match json {
        Value::Object(object) => {
            object.retain(|_, value| !value.is_null());
            object.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(is_set) => !is_set,
        Value::Number(number) => number.as_i64() == Some(0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(object) => object.values().all(is_empty),
    }
}

/// Removes these keys, and gives the first that had a value.
fn take_unbuilt(object: &mut Object, keys: &[&'static str]) -> Option<&'static str> {
    keys.iter().copied().find(|key| object.remove(*key).is_some_and(|value| !is_empty(&value)))
}

fn unsupported(key: &str) -> String {
    format!("{key} is not supported by corecast; leave it out")
}

fn drop_server_metadata(object: &mut Object) {
    if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
        metadata.retain(|key, _| !SERVER_METADATA.contains(&key.as_str()));
    }
}

fn drop_if(object: &mut Object, key: &str, unset: &str) {
    if object.get(key).is_some_and(|value| value == unset) {
        object.remove(key);
    }
}

/// Gives the text at a key, or each text of a list there.
fn texts<'a>(object: &'a Object, key: &str) -> impl Iterator<Item = &'a str> {
    let value = object.get(key);
    value.into_iter().chain(value.and_then(Value::as_array).into_iter().flatten()).filter_map(Value::as_str)
}

fn bad_filter<'a>(object: &'a Object, key: &str) -> Option<&'a str> {
    texts(object, key).find(|text| SubjectFilter::new(text).is_err())
}

fn ends_of(transform: &Value) -> [&str; 2] {
    ["src", "dest"].map(|key| transform[key].as_str().unwrap_or_default())
}

/// `codes` are the numbers of a bad source and of a bad destination, which depend on whose transform it is.
fn check_transform(transform: &Value, whose: &str, codes: [u16; 2]) -> Result<(), StreamError> {
    let [src, dest] = ends_of(transform);
    Transform::new(src, dest).map(drop).map_err(|error| match error {
        TransformError::Source(_) => {
            StreamError::new(400, codes[0], format_args!("{whose} transform source: invalid subject {src}"))
        }
        TransformError::Destination(_) => StreamError::new(400, codes[1], format_args!("{whose} transform: {error}")),
    })
}

fn prepare_origin(origin: &mut Value, whose: &str, codes: [u16; 2]) -> Result<(), StreamError> {
    if origin.is_null() {
        *origin = Object::new().into();
    }
    let Value::Object(origin) = origin else { return Ok(()) };
    if let Some(key) = take_unbuilt(origin, &["external", "domain", "consumer"]) {
        return Err(StreamError::invalid(unsupported(&format!("a {whose}'s {key}"))));
    }
    drop_if(origin, "filter_subject", "");
    if let Some(text) = bad_filter(origin, "filter_subject") {
        let why = format!("subject filter {} for the {whose}: invalid subject", quote(text.as_bytes()));
        return Err(StreamError::new(500, 10049, why));
    }
    let mut transforms = origin.get("subject_transforms").and_then(Value::as_array).into_iter().flatten();
    transforms.try_for_each(|transform| check_transform(transform, whose, codes))
}

impl StreamConfig {
    pub fn from_json(mut object: Object) -> Result<Self, StreamError> {
        object.retain(|_, value| !value.is_null());
        let unbuilt = ["placement", "template_owner", "allow_msg_counter", "allow_batched"];
        if let Some(key) = take_unbuilt(&mut object, &unbuilt) {
            return Err(StreamError::invalid(unsupported(key)));
        }
        drop_server_metadata(&mut object);
        drop_if(&mut object, "persist_mode", "");
        if bad_filter(&object, "subjects").is_some() {
            return Err(StreamError::invalid("invalid subject"));
        }
        if let Some(mirror) = object.get_mut("mirror") {
            prepare_origin(mirror, "mirror", [10151, 10154])?;
        }
        for source in object.get_mut("sources").and_then(Value::as_array_mut).into_iter().flatten() {
            prepare_origin(source, "source", [10145, 10146])?;
        }
        if let Some([src, dest]) = object.get("republish").map(ends_of)
            && Transform::new(src, dest).is_err()
        {
            let why = format!("stream configuration for republish with transform from '{src}' to '{dest}' not valid");
            return Err(StreamError::invalid(why));
        }
        if let Some(transform) = object.get("subject_transform") {
            check_transform(transform, "stream", [10155, 10156])?;
        }
        from_json(object.into())
    }
}

impl ConsumerConfig {
    pub fn from_json(mut object: Object) -> Result<Self, StreamError> {
        let has_flow_acks = object.get("ack_policy").is_some_and(|policy| policy == "flow_control");
        let unbuilt = take_unbuilt(&mut object, &["direct", "sourcing"]);
        if let Some(key) = unbuilt.or(has_flow_acks.then_some("the ack_policy flow_control")) {
            return Err(StreamError::new(500, 10012, unsupported(key)));
        }
        drop_server_metadata(&mut object);
        for key in ["filter_subject", "deliver_subject", "priority_policy"] {
            drop_if(&mut object, key, "");
        }
        drop_if(&mut object, "deliver_policy", "undefined");
        if bad_filter(&object, "deliver_subject").is_some() {
            return Err(StreamError::new(400, 10112, "invalid push consumer deliver subject"));
        }
        match bad_filter(&object, "filter_subject").or(bad_filter(&object, "filter_subjects")) {
            Some("") => Err(StreamError::new(400, 10139, "consumer filter in FilterSubjects cannot be empty")),
            Some(_) => Err(StreamError::invalid("invalid subject")),
            None => from_json(object.into()),
        }
    }
}
