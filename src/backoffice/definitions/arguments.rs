//! Converts the arguments of queues, exchanges and bindings between JSON objects and AMQP tables. What an argument
//! means is left to the broker.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};
use utoipa::ToSchema;

use super::MAX_NAME_BYTES;
use crate::message::amqp::json::{RAW, object_of};
use crate::message::amqp::{Table, TableBuilder};

/// The most bytes that arguments may take, which is what a client could send in a frame.
const MAX_BYTES: usize = 128 * 1024;

/// An AMQP table, in the order of its names. A value that JSON has no type for is written as {"$amqp": base64}.
#[derive(Clone, Debug, Default, Deserialize, Serialize, ToSchema)]
#[serde(try_from = "Json")]
#[schema(value_type = Object)]
pub struct Arguments(pub Map<String, Json>);

impl TryFrom<Json> for Arguments {
    type Error = &'static str;

    /// Accepts a list of pairs too, since RabbitMQ's Erlang does not tell that from an object, nor an empty list from
    /// an empty object.
    fn try_from(json: Json) -> Result<Self, Self::Error> {
        let fields = match json {
            Json::Object(fields) => Some(fields),
            Json::Null => Some(Map::new()),
            pairs => serde_json::from_value::<Vec<(String, Json)>>(pairs).ok().map(Map::from_iter),
        };
        fields.map(Self).ok_or("wrong value; write an object")
    }
}

impl From<&TableBuilder> for Arguments {
    fn from(table: &TableBuilder) -> Self {
        Self(object_of(table.as_table()))
    }
}

impl Arguments {
    pub fn to_table(&self) -> Result<TableBuilder, String> {
        let bytes = fields_of(&self.0)?;
        if bytes.len() > MAX_BYTES {
            return Err("its arguments take more than 128 KiB; shorten them".into());
        }
        let table = Table::parse(&bytes).map_err(|error| error.to_string())?;
        Ok(table.sorted_fields().into_iter().collect())
    }
}

fn fields_of(object: &Map<String, Json>) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    for (name, value) in object {
        if name.len() > MAX_NAME_BYTES {
            return Err("an argument's name has more than 255 bytes; shorten it".into());
        }
        bytes.extend([&[name.len() as u8][..], name.as_bytes(), &bytes_of(value)?].concat());
    }
    Ok(bytes)
}

/// Encodes one value of an AMQP table, starting with the letter of its type.
fn bytes_of(json: &Json) -> Result<Vec<u8>, String> {
    let fixed = |letter: u8, bytes: &[u8]| [&[letter], bytes].concat();
    let sized = |letter: u8, bytes: &[u8]| [&[letter], &(bytes.len() as u32).to_be_bytes()[..], bytes].concat();
    Ok(match json {
        Json::Null => fixed(b'V', &[]),
        Json::Bool(is_true) => fixed(b't', &[u8::from(*is_true)]),
        Json::Number(number) => match (number.as_i64(), number.as_f64().filter(|_| number.is_f64())) {
            (Some(integer), _) => fixed(b'l', &integer.to_be_bytes()),
            (_, Some(float)) => fixed(b'd', &float.to_be_bytes()),
            _ => return Err("an argument is too large for a signed 64-bit integer; lower it".into()),
        },
        Json::String(text) => sized(b'S', text.as_bytes()),
        Json::Array(items) => sized(b'A', &items.iter().map(bytes_of).collect::<Result<Vec<_>, _>>()?.concat()),
        Json::Object(object) => match object.get(RAW) {
            Some(raw) => raw_bytes(raw).ok_or("an argument's $amqp is not the base64 of one value; export it again")?,
            None => sized(b'F', &fields_of(object)?),
        },
    })
}

fn raw_bytes(raw: &Json) -> Option<Vec<u8>> {
    let bytes = BASE64_STANDARD.decode(raw.as_str()?).ok()?;
    let is_one_value = Table::parse(&[&[0], &bytes[..]].concat()).is_ok_and(|table| table.iter().count() == 1);
    is_one_value.then_some(bytes)
}
