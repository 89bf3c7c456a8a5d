//! Reads and writes the optional fields at the end of a frame. Each is encoded as `tag u8 | length u16 | value`.

use crate::message::Reader;

/// Appends a two-byte length and then `bytes`, which must be shorter than 64 KiB.
pub fn put_bytes16(out: &mut Vec<u8>, bytes: &[u8]) {
    let len = u16::try_from(bytes.len()).expect("a field fits its length");
    out.extend_from_slice(&len.to_le_bytes());
    out.extend_from_slice(bytes);
}

/// Appends a field, if it has a value.
pub fn put(out: &mut Vec<u8>, tag: u8, value: Option<impl AsRef<[u8]>>) {
    if let Some(value) = value {
        out.push(tag);
        put_bytes16(out, value.as_ref());
    }
}

/// Hands each remaining field to `take`. Gives `None` if one is cut short, or if `take` does.
pub fn read<'a>(reader: &mut Reader<'a>, mut take: impl FnMut(u8, &'a [u8]) -> Option<()>) -> Option<()> {
    while !reader.is_empty() {
        take(reader.u8()?, reader.bytes16()?)?;
    }
    Some(())
}

pub fn text(value: &[u8]) -> Option<&str> {
    str::from_utf8(value).ok()
}
