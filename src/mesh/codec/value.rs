//! Puts a serde value among other fields, behind its length.

use serde::{Deserialize, Serialize};

use crate::mesh::format::{from_bytes, to_bytes, to_short_bytes};
use crate::message::Reader;

pub fn write(value: &impl Serialize, out: &mut Vec<u8>) {
    with_length(out, |out| to_bytes(value, out));
}

/// Writes it without the names of its fields, on the terms of [`to_short_bytes`].
pub fn write_short(value: &impl Serialize, out: &mut Vec<u8>) {
    with_length(out, |out| to_short_bytes(value, out));
}

pub fn read<'a, T: Deserialize<'a>>(input: &mut Reader<'a>) -> Option<T> {
    input.u32().and_then(|len| input.take(len as usize)).and_then(from_bytes)
}

#[inline(never)]
fn with_length(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    out.extend([0; 4]);
    let start = out.len();
    write(out);
    let len = (out.len() - start) as u32;
    out[start - 4..start].copy_from_slice(&len.to_le_bytes());
}
