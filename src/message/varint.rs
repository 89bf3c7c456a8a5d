//! Numbers and texts as stored records hold them: a number is a LEB128 varint, and a text follows its length.

use integer_encoding::VarInt;

use super::Reader;

#[inline]
pub fn put(out: &mut Vec<u8>, number: u64) {
    if number < 0x80 {
        return out.push(number as u8);
    }
    let mut bytes = [0; 10];
    let len = number.encode_var(&mut bytes);
    out.extend_from_slice(&bytes[..len]);
}

pub fn put_all(out: &mut Vec<u8>, numbers: &[u64]) {
    numbers.iter().for_each(|&number| put(out, number));
}

/// Starts a record with its kind and its first numbers.
pub fn start(out: &mut Vec<u8>, kind: u8, numbers: &[u64]) {
    out.push(kind);
    put_all(out, numbers);
}

/// Reads items until the bytes end.
pub fn rest<'a, T>(reader: &mut Reader<'a>, mut read: impl FnMut(&mut Reader<'a>) -> Option<T>) -> Option<Vec<T>> {
    std::iter::from_fn(|| (!reader.is_empty()).then(|| read(reader))).collect()
}

#[inline]
pub fn number<T: TryFrom<u64>>(reader: &mut Reader<'_>) -> Option<T> {
    // Most numbers take one byte, and those need no call.
    let (number, len) = match reader.rest() {
        &[small @ ..0x80, ..] => (small.into(), 1),
        bytes => u64::decode_var(bytes)?,
    };
    reader.take(len)?;
    number.try_into().ok()
}

pub fn put_text(out: &mut Vec<u8>, text: &str) {
    put(out, text.len() as u64);
    out.extend(text.as_bytes());
}

pub fn text<'a>(reader: &mut Reader<'a>) -> Option<&'a str> {
    let len = number(reader)?;
    str::from_utf8(reader.take(len)?).ok()
}
