//! Converts AMQP's field tables to JSON objects, for the HTTP API and for definitions.
//!
//! A value that JSON has no type for, such as a timestamp, is `{"$amqp": base64}` of its type letter and its bytes.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value as Json, json};

use super::{Table, TableBuilder, Value};

pub const RAW: &str = "$amqp";

pub fn object_of(table: Table<'_>) -> Map<String, Json> {
    let mut object = Map::new();
    for (name, value) in table.iter() {
        object.entry(String::from_utf8_lossy(name)).or_insert_with(|| json_of(value));
    }
    object
}

pub fn json_of(value: Value<'_>) -> Json {
    let plain = (value.is_void().then_some(Json::Null))
        .or_else(|| value.boolean().map(Json::from))
        .or_else(|| value.integer().map(Json::from))
        .or_else(|| value.float().filter(|number| number.is_finite()).map(Json::from))
        .or_else(|| str::from_utf8(value.text()?).ok().map(Json::from))
        .or_else(|| value.table().filter(|table| table.get(RAW).is_none()).map(|table| object_of(table).into()))
        .or_else(|| value.is_array().then(|| value.items().map(json_of).collect()));
    plain.unwrap_or_else(|| {
        let nameless = TableBuilder::default().with("", value);
        json!({ RAW: BASE64_STANDARD.encode(&nameless.as_table().as_bytes()[1..]) })
    })
}
