//! Writes and reads any serde value that goes from one node to another.
//!
//! The format is MessagePack. It describes itself as JSON does, so a type whose JSON has skipped, default or flattened
//! fields needs no second form. As in JSON, `Some(None)` and `Some(())` are read as `None`.

use std::io::ErrorKind::UnexpectedEof;
use std::io::{self, Write};

use rmp_serde::config::BytesMode;
use rmp_serde::decode::Error::InvalidMarkerRead;
use rmp_serde::{Deserializer, Serializer};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

/// How deep lists and maps may be inside each other. It leaves room for the JSON of the deepest table of arguments.
const MAX_DEPTH: usize = 128;

/// Appends a value to `out`.
pub fn to_bytes<T: Serialize + ?Sized>(value: &T, out: &mut Vec<u8>) {
    write_named(value, out);
}

/// Like [`to_bytes`], without the names of fields. No type in the value may skip a field only sometimes.
pub fn to_short_bytes(value: &impl Serialize, out: &mut Vec<u8>) {
    let mut out = Serializer::new(out).with_bytes(BytesMode::ForceIterables).with_human_readable();
    value.serialize(&mut out).expect("the value is plain data");
}

/// Gives how many bytes [`to_bytes`] would write, without copying any.
pub fn encoded_len(value: &impl Serialize) -> usize {
    struct Counter(usize);

    impl Write for Counter {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0 += bytes.len();
            Ok(bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    let mut counter = Counter(0);
    write_named(value, &mut counter);
    counter.0
}

fn write_named<T: Serialize + ?Sized>(value: &T, out: impl Write) {
    let out = Serializer::new(out).with_bytes(BytesMode::ForceIterables);
    value.serialize(&mut out.with_human_readable().with_struct_map()).expect("the value is plain data");
}

/// Reads what [`to_bytes`] has written, and gives `None` for any other bytes.
pub fn from_bytes<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Option<T> {
    let mut input = Deserializer::from_read_ref(bytes).with_human_readable();
    input.set_max_depth(MAX_DEPTH);
    let value = T::deserialize(&mut input).ok()?;
    // The reader shows that it is at the end only by failing to start on another value. With a depth of 1 it enters no
    // list, whose own end would look the same.
    input.set_max_depth(1);
    let rest = IgnoredAny::deserialize(&mut input);
    matches!(rest, Err(InvalidMarkerRead(error)) if error.kind() == UnexpectedEof).then_some(value)
}
