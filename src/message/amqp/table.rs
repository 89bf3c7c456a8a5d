//! Reads and builds AMQP's field tables, with RabbitMQ's type letters. Each field is encoded as `name length u8 | name
//! | type u8 | value`.

use std::fmt;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::fields::{BigEndian, put_long, put_short};
use crate::message::Reader;

/// How deep tables and arrays may be inside each other.
pub const MAX_DEPTH: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TableError {
    #[error("a field runs past the end of its frame or table; check its length")]
    Truncated,
    #[error("a field table has a value of the unknown type {:?}; use RabbitMQ's types", char::from(*.0))]
    UnknownType(u8),
    #[error("a field table is nested more than {MAX_DEPTH} deep; flatten it")]
    TooDeep,
}

/// A table that is known to be valid, without its length.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Table<'a>(&'a [u8]);

/// A value's type letter, and its bytes without their length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value<'a>(u8, &'a [u8]);

impl<'a> Table<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, TableError> {
        Value(b'F', bytes).check(MAX_DEPTH).map(|()| Self(bytes))
    }

    /// Wraps bytes that came from [`Table::as_bytes`].
    #[inline]
    pub fn trusted(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    pub fn as_bytes(self) -> &'a [u8] {
        self.0
    }

    #[inline]
    pub fn iter(self) -> impl Iterator<Item = (&'a [u8], Value<'a>)> + Clone {
        let mut reader = Reader::new(self.0);
        std::iter::from_fn(move || Some((reader.bytes8()?, Value::read(&mut reader).ok()?)))
    }

    /// The first value of `name`.
    #[inline]
    pub fn get(self, name: impl AsRef<[u8]>) -> Option<Value<'a>> {
        self.iter().find(|field| field.0 == name.as_ref()).map(|field| field.1)
    }

    /// The fields in the order of their names.
    pub fn sorted_fields(self) -> Vec<(&'a [u8], Value<'a>)> {
        let mut fields: Vec<_> = self.iter().collect();
        fields.sort_by_key(|field| field.0);
        fields
    }
}

impl<'a> Value<'a> {
    pub const TRUE: Self = Self(b't', &[1]);

    pub fn from_text(text: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self(b'S', text.as_ref())
    }

    pub fn from_table(table: Table<'a>) -> Self {
        Self(b'F', table.0)
    }

    #[inline]
    fn read(reader: &mut Reader<'a>) -> Result<Self, TableError> {
        let kind = reader.u8().ok_or(TableError::Truncated)?;
        let bytes = match kind {
            b'V' => reader.take(0),
            b't' | b'b' | b'B' => reader.take(1),
            b's' | b'u' => reader.take(2),
            b'I' | b'i' | b'f' => reader.take(4),
            b'D' => reader.take(5),
            b'l' | b'L' | b'd' | b'T' => reader.take(8),
            b'S' | b'x' | b'A' | b'F' => reader.long(),
            unknown => return Err(TableError::UnknownType(unknown)),
        };
        bytes.map(|bytes| Self(kind, bytes)).ok_or(TableError::Truncated)
    }

    fn check(self, depth: usize) -> Result<(), TableError> {
        let Self(kind @ (b'A' | b'F'), bytes) = self else { return Ok(()) };
        let (mut reader, depth) = (Reader::new(bytes), depth.checked_sub(1).ok_or(TableError::TooDeep)?);
        while !reader.is_empty() {
            if kind == b'F' {
                reader.bytes8().ok_or(TableError::Truncated)?;
            }
            Self::read(&mut reader)?.check(depth)?;
        }
        Ok(())
    }

    fn put(self, out: &mut Vec<u8>) {
        out.push(self.0);
        if b"SxAF".contains(&self.0) { put_long(self.1, out) } else { out.extend_from_slice(self.1) }
    }

    pub fn text(self) -> Option<&'a [u8]> {
        (self.0 == b'S').then_some(self.1)
    }

    /// The bytes of a string or a byte array.
    pub fn bytes(self) -> Option<&'a [u8]> {
        b"Sx".contains(&self.0).then_some(self.1)
    }

    pub fn boolean(self) -> Option<bool> {
        (self.0 == b't').then(|| self.1 != [0])
    }

    /// The value of an integer of any width.
    pub fn integer(self) -> Option<i64> {
        let is_signed = b"bsIlL".contains(&self.0);
        let sign = -i64::from(is_signed && self.1[0] >= 0x80);
        (is_signed || b"Bui".contains(&self.0)).then(|| self.1.iter().fold(sign, |sum, &it| sum << 8 | i64::from(it)))
    }

    /// The seconds since 1970, if it is a timestamp.
    pub fn timestamp(self) -> Option<u64> {
        self.1.try_into().ok().filter(|_| self.0 == b'T').map(u64::from_be_bytes)
    }

    pub fn float(self) -> Option<f64> {
        match self.0 {
            b'f' => Some(f32::from_be_bytes(self.1.try_into().ok()?).into()),
            b'd' => Some(f64::from_be_bytes(self.1.try_into().ok()?)),
            _ => None,
        }
    }

    pub fn table(self) -> Option<Table<'a>> {
        (self.0 == b'F').then_some(Table(self.1))
    }

    pub fn is_void(self) -> bool {
        self.0 == b'V'
    }

    pub fn is_array(self) -> bool {
        self.0 == b'A'
    }

    /// The items of an array. Any other value has none.
    pub fn items(self) -> impl Iterator<Item = Self> {
        let mut reader = Reader::new(if self.is_array() { self.1 } else { &[] });
        std::iter::from_fn(move || Self::read(&mut reader).ok())
    }

    /// Whether the two values mean the same, since clients differ in the type that they choose for a number or a
    /// string.
    pub fn is_like(self, other: Self) -> bool {
        self == other
            || self.integer().is_some_and(|it| Some(it) == other.integer())
            || self.float().is_some_and(|it| Some(it) == other.float())
            || b"Sx".contains(&self.0) && b"Sx".contains(&other.0) && self.1 == other.1
    }

    /// The name that RabbitMQ's error messages have for the value's type.
    pub fn type_name(self) -> &'static str {
        match self.0 {
            b'V' => "void",
            b't' => "bool",
            b'b' => "byte",
            b'B' => "unsignedbyte",
            b's' => "short",
            b'u' => "unsignedshort",
            b'I' => "signedint",
            b'i' => "unsignedint",
            b'f' => "float",
            b'd' => "double",
            b'D' => "decimal",
            b'T' => "timestamp",
            b'S' => "longstr",
            b'x' => "binary",
            b'A' => "array",
            b'F' => "table",
            _ => "long",
        }
    }

    /// The value as text, if it is a string, a number or a boolean.
    pub fn plain(self) -> Option<String> {
        let number = self.integer().map(|it| it.to_string()).or_else(|| self.float().map(|it| it.to_string()));
        number.or(self.boolean().map(|it| it.to_string())).or(self.text().map(|it| String::from_utf8_lossy(it).into()))
    }
}

impl fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.plain().as_deref().unwrap_or(self.type_name()))
    }
}

/// A table that owns its bytes. New fields are added at the end.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TableBuilder(Vec<u8>);

impl TableBuilder {
    pub fn as_table(&self) -> Table<'_> {
        Table(&self.0)
    }

    pub fn as_value(&self) -> Value<'_> {
        Value(b'F', &self.0)
    }

    pub fn with(mut self, name: impl AsRef<[u8]>, value: Value<'_>) -> Self {
        put_short(name.as_ref(), &mut self.0);
        value.put(&mut self.0);
        self
    }

    pub fn with_text(self, name: &str, text: impl AsRef<[u8]>) -> Self {
        self.with(name, Value::from_text(&text))
    }

    pub fn with_integer(self, name: &str, number: i64) -> Self {
        self.with(name, Value(b'l', &number.to_be_bytes()))
    }

    /// Writes a number in 32 bits if it fits in them.
    pub fn with_narrow_integer(self, name: &str, number: i64) -> Self {
        match i32::try_from(number) {
            Ok(narrow) => self.with(name, Value(b'I', &narrow.to_be_bytes())),
            Err(_) => self.with_integer(name, number),
        }
    }

    pub fn with_timestamp(self, name: &str, seconds: u64) -> Self {
        self.with(name, Value(b'T', &seconds.to_be_bytes()))
    }

    pub fn with_array<'a>(self, name: &str, items: impl IntoIterator<Item = Value<'a>>) -> Self {
        let mut bytes = Vec::new();
        items.into_iter().for_each(|item| item.put(&mut bytes));
        self.with(name, Value(b'A', &bytes))
    }
}

impl From<Table<'_>> for TableBuilder {
    fn from(table: Table<'_>) -> Self {
        Self(table.0.into())
    }
}

impl<'a> FromIterator<(&'a [u8], Value<'a>)> for TableBuilder {
    fn from_iter<I: IntoIterator<Item = (&'a [u8], Value<'a>)>>(fields: I) -> Self {
        fields.into_iter().fold(Self::default(), |table, (name, value)| table.with(name, value))
    }
}

impl Serialize for TableBuilder {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_bytes(&self.0)
    }
}

impl<'de> Deserialize<'de> for TableBuilder {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Table::parse(Deserialize::deserialize(input)?).map(Self::from).map_err(D::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn nested(depth: usize) -> TableBuilder {
        (1..depth).fold(TableBuilder::default(), |inner, _| TableBuilder::default().with("n", inner.as_value()))
    }

    #[test]
    fn nesting_is_refused_beyond_the_limit_and_no_sooner() {
        assert!(Table::parse(&nested(MAX_DEPTH).0).is_ok());
        assert_eq!(Table::parse(&nested(MAX_DEPTH + 1).0), Err(TableError::TooDeep));
    }

    #[test]
    fn integers_are_alike_whatever_their_width() {
        let minus_two = [Value(b'b', &[0xfe]), Value(b's', &[0xff, 0xfe]), Value(b'I', &[0xff, 0xff, 0xff, 0xfe])];
        assert!(minus_two.iter().all(|it| it.integer() == Some(-2) && it.is_like(minus_two[0])));
        assert_eq!(Value(b'B', &[0xfe]).integer(), Some(254));
        assert!(!Value(b'B', &[0xfe]).is_like(minus_two[0]));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn whatever_parses_is_written_again_byte_for_byte(
            bytes in proptest::collection::vec(proptest::sample::select(&b"\0\0\0\0\0\x01\x02VtsSAFl"[..]), 0..14),
        ) {
            if let Ok(table) = Table::parse(&bytes) {
                table.iter().for_each(|(_, value)| _ = value.to_string());
                prop_assert_eq!(table.iter().collect::<TableBuilder>().0, bytes);
            }
        }
    }
}
