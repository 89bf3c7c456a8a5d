//! Reads and writes AMQP's big-endian numbers and length-prefixed strings.

use crate::message::Reader;

/// Extends [`Reader`] to fields in network byte order.
pub trait BigEndian<'a> {
    fn be_u16(&mut self) -> Option<u16>;
    fn be_u32(&mut self) -> Option<u32>;
    fn be_u64(&mut self) -> Option<u64>;
    /// Reads a four-byte length and then that many bytes.
    fn long(&mut self) -> Option<&'a [u8]>;
}

impl<'a> BigEndian<'a> for Reader<'a> {
    #[inline]
    fn be_u16(&mut self) -> Option<u16> {
        self.array().map(u16::from_be_bytes)
    }

    #[inline]
    fn be_u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_be_bytes)
    }

    #[inline]
    fn be_u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_be_bytes)
    }

    #[inline]
    fn long(&mut self) -> Option<&'a [u8]> {
        let len = self.be_u32()?;
        self.take(len as usize)
    }
}

/// Appends at most 255 bytes, behind their length.
#[inline]
pub fn put_short(bytes: &[u8], out: &mut Vec<u8>) {
    let bytes = &bytes[..bytes.len().min(255)];
    out.push(bytes.len() as u8);
    out.extend_from_slice(bytes);
}

pub fn put_long(bytes: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(&(bytes.len() as u32).to_be_bytes());
    out.extend_from_slice(bytes);
}
