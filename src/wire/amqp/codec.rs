//! Reads and writes the arguments of AMQP methods, one type at a time. `methods` lists each method's arguments.

use crate::message::Reader;
use crate::message::amqp::{BigEndian, Table, TableError, put_long, put_short};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum MethodError {
    #[error("there is no method {1} of class {0} in AMQP 0-9-1")]
    Unknown(u16, u16),
    #[error("a name is not UTF-8; encode it as UTF-8")]
    NotUtf8,
    #[error("a method frame has bytes after its last argument; check its length")]
    TooLong,
    #[error(transparent)]
    Field(#[from] TableError),
}

/// A long string. `&[u8]` and `&str` are short ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Long<'a>(pub &'a [u8]);

/// The state for packing booleans. Consecutive booleans share a byte, from its lowest bit up.
pub struct Bits {
    byte: u8,
    /// The bit for the next boolean, or 0 if that needs a new byte.
    next: u8,
}

impl Bits {
    pub const NONE: Self = Self { byte: 0, next: 0 };
}

pub trait Argument<'a>: Sized {
    const IS_BIT: bool = false;

    fn read(reader: &mut Reader<'a>, bits: &mut Bits) -> Result<Self, MethodError>;
    fn put(&self, bits: &mut Bits, out: &mut Vec<u8>);
}

#[inline]
pub fn read<'a, T: Argument<'a>>(reader: &mut Reader<'a>, bits: &mut Bits) -> Result<T, MethodError> {
    if !T::IS_BIT {
        *bits = Bits::NONE;
    }
    T::read(reader, bits)
}

#[inline]
pub fn put<'a, T: Argument<'a>>(argument: &T, bits: &mut Bits, out: &mut Vec<u8>) {
    if !T::IS_BIT {
        *bits = Bits::NONE;
    }
    argument.put(bits, out);
}

const TRUNCATED: MethodError = MethodError::Field(TableError::Truncated);

impl Argument<'_> for bool {
    const IS_BIT: bool = true;

    #[inline]
    fn read(reader: &mut Reader<'_>, bits: &mut Bits) -> Result<Self, MethodError> {
        if bits.next == 0 {
            *bits = Bits { byte: reader.u8().ok_or(TRUNCATED)?, next: 1 };
        }
        let is_set = bits.byte & bits.next != 0;
        bits.next <<= 1;
        Ok(is_set)
    }

    #[inline]
    fn put(&self, bits: &mut Bits, out: &mut Vec<u8>) {
        if bits.next == 0 {
            bits.next = 1;
            out.push(0);
        }
        *out.last_mut().expect("the byte is there") |= bits.next * u8::from(*self);
        bits.next <<= 1;
    }
}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl Argument<'_> for $number {
            #[inline]
            fn read(reader: &mut Reader<'_>, _: &mut Bits) -> Result<Self, MethodError> {
                reader.array().map(Self::from_be_bytes).ok_or(TRUNCATED)
            }

            #[inline]
            fn put(&self, _: &mut Bits, out: &mut Vec<u8>) {
                out.extend_from_slice(&self.to_be_bytes());
            }
        }
    )*};
}
numbers!(u8, u16, u32, u64);

impl<'a> Argument<'a> for &'a [u8] {
    #[inline]
    fn read(reader: &mut Reader<'a>, _: &mut Bits) -> Result<Self, MethodError> {
        reader.bytes8().ok_or(TRUNCATED)
    }

    #[inline]
    fn put(&self, _: &mut Bits, out: &mut Vec<u8>) {
        put_short(self, out);
    }
}

impl<'a> Argument<'a> for &'a str {
    fn read(reader: &mut Reader<'a>, _: &mut Bits) -> Result<Self, MethodError> {
        str::from_utf8(reader.bytes8().ok_or(TRUNCATED)?).map_err(|_| MethodError::NotUtf8)
    }

    fn put(&self, _: &mut Bits, out: &mut Vec<u8>) {
        put_short(self.as_bytes(), out);
    }
}

impl<'a> Argument<'a> for Long<'a> {
    fn read(reader: &mut Reader<'a>, _: &mut Bits) -> Result<Self, MethodError> {
        reader.long().map(Self).ok_or(TRUNCATED)
    }

    fn put(&self, _: &mut Bits, out: &mut Vec<u8>) {
        put_long(self.0, out);
    }
}

impl<'a> Argument<'a> for Table<'a> {
    fn read(reader: &mut Reader<'a>, _: &mut Bits) -> Result<Self, MethodError> {
        Ok(Self::parse(reader.long().ok_or(TRUNCATED)?)?)
    }

    fn put(&self, _: &mut Bits, out: &mut Vec<u8>) {
        put_long(self.as_bytes(), out);
    }
}

/// A short string for people to read. It may arrive in any encoding. One that is too long to send is cut between two
/// UTF-8 characters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Words<'a>(pub &'a [u8]);

impl<'a> Argument<'a> for Words<'a> {
    fn read(reader: &mut Reader<'a>, bits: &mut Bits) -> Result<Self, MethodError> {
        Argument::read(reader, bits).map(Self)
    }

    fn put(&self, _: &mut Bits, out: &mut Vec<u8>) {
        if self.0.len() <= 255 {
            return put_short(self.0, out);
        }
        let start = self.0[..252].utf8_chunks().next().map_or("", |chunk| chunk.valid());
        put_short(format!("{start}...").as_bytes(), out);
    }
}
