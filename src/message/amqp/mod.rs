//! The exchange, routing key and properties that an AMQP message has beside its body. They are kept as they came, in
//! AMQP's own encoding. AMQP's frames are left to `wire`.

mod fields;
pub(crate) mod json;
mod properties;
mod table;

pub use fields::{BigEndian, put_long, put_short};
pub use properties::{Properties, Property};
pub use table::{MAX_DEPTH, Table, TableBuilder, TableError, Value};

use super::{ENVELOPE, Message, Reader};

/// An AMQP message's exchange, routing key and properties, which are encoded like this:
///
/// ```text
/// exchange length u8 | exchange | routing key length u8 | routing key | properties
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Envelope<'a> {
    pub exchange: &'a [u8],
    pub routing_key: &'a [u8],
    pub properties: Properties<'a>,
}

/// The size of what precedes the envelope in a message: the flags, an empty address, and the envelope's length.
const HEAD: usize = 6;

impl<'a> Envelope<'a> {
    /// Reads the envelope of a message in an AMQP queue. Every such message has one, and this panics for any other.
    #[inline]
    pub fn of(message: Message<'a>) -> Self {
        let mut reader = Reader::new(message.parts().envelope);
        let (exchange, routing_key) = reader.bytes8().zip(reader.bytes8()).expect("the message has an envelope");
        Self { exchange, routing_key, properties: Properties::trusted(reader.rest()) }
    }

    /// Starts a message in the empty `out`. Call [`Envelope::finish`], and then append the body.
    #[inline]
    pub fn start(exchange: &[u8], routing_key: &[u8], out: &mut Vec<u8>) {
        out.extend_from_slice(&[ENVELOPE, 0, 0, 0, 0, 0]);
        put_short(exchange, out);
        put_short(routing_key, out);
    }

    #[inline]
    pub fn finish(properties: Properties<'_>, out: &mut Vec<u8>) {
        out.extend_from_slice(properties.as_bytes());
        let len = (out.len() - HEAD) as u32;
        out[2..HEAD].copy_from_slice(&len.to_le_bytes());
    }

    /// Replaces `out` with a whole message.
    pub fn encode<'o>(&self, body: &[u8], out: &'o mut Vec<u8>) -> Message<'o> {
        out.clear();
        Self::start(self.exchange, self.routing_key, out);
        Self::finish(self.properties, out);
        out.extend_from_slice(body);
        Message::trusted(out)
    }

    /// Calls `visit` with the routing key, and then with the keys in the headers `CC` and `BCC`.
    #[inline]
    pub fn for_each_key(&self, mut visit: impl FnMut(&'a [u8])) {
        visit(self.routing_key);
        if !self.properties.headers().as_bytes().is_empty() {
            self.keys_in("CC").chain(self.keys_in("BCC")).for_each(visit);
        }
    }

    /// The further routing keys in the header `CC` or `BCC`.
    pub fn keys_in(&self, header: &str) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        self.properties
            .headers()
            .get(header)
            .into_iter()
            .flat_map(Value::items)
            .filter_map(Value::text)
            .filter(|key| key.len() <= 255)
    }
}
