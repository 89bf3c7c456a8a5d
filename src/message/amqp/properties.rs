//! Reads and changes an AMQP message's properties. They are encoded as `flags u16`, followed by each property whose
//! flag is set, from the highest bit down.

use std::time::Duration;

use super::fields::{BigEndian, put_long, put_short};
use super::table::{Table, TableError};
use crate::message::Reader;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Property {
    ContentType,
    ContentEncoding,
    Headers,
    DeliveryMode,
    Priority,
    CorrelationId,
    ReplyTo,
    Expiration,
    MessageId,
    Timestamp,
    Type,
    UserId,
    AppId,
    ClusterId,
}

use Property::*;

#[rustfmt::skip]
const ALL: [Property; 14] = [
    ContentType, ContentEncoding, Headers, DeliveryMode, Priority, CorrelationId, ReplyTo, Expiration, MessageId,
    Timestamp, Type, UserId, AppId, ClusterId,
];

impl Property {
    #[inline]
    fn flag(self) -> u16 {
        0x8000 >> self as u16
    }

    #[inline]
    fn read<'a>(self, reader: &mut Reader<'a>) -> Option<&'a [u8]> {
        match self {
            Headers => reader.long(),
            DeliveryMode | Priority => reader.take(1),
            Timestamp => reader.take(8),
            _ => reader.bytes8(),
        }
    }

    fn put(self, value: &[u8], out: &mut Vec<u8>) {
        match self {
            Headers => put_long(value, out),
            DeliveryMode | Priority | Timestamp => out.extend_from_slice(value),
            _ => put_short(value, out),
        }
    }
}

/// Properties that are known to be valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Properties<'a>(&'a [u8]);

impl<'a> Properties<'a> {
    pub const NONE: Self = Self(&[0, 0]);

    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, TableError> {
        let mut reader = Reader::new(bytes);
        // The two lowest flags would announce properties that no class has.
        let flags = reader.be_u16().filter(|flags| flags & 3 == 0).ok_or(TableError::Truncated)?;
        for property in present(flags) {
            let value = property.read(&mut reader).ok_or(TableError::Truncated)?;
            if property == Headers {
                Table::parse(value)?;
            }
        }
        if reader.is_empty() { Ok(Self(bytes)) } else { Err(TableError::Truncated) }
    }

    #[inline]
    pub(super) fn trusted(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    #[inline]
    pub fn as_bytes(self) -> &'a [u8] {
        self.0
    }

    /// A property's bytes, without their length.
    #[inline]
    pub fn get(self, wanted: Property) -> Option<&'a [u8]> {
        let mut reader = Reader::new(self.0);
        let flags = reader.be_u16().filter(|flags| flags & wanted.flag() != 0)?;
        present(flags).find_map(|property| property.read(&mut reader).filter(|_| property == wanted))
    }

    #[inline]
    pub fn headers(self) -> Table<'a> {
        Table::trusted(self.get(Headers).unwrap_or_default())
    }

    #[inline]
    pub fn is_persistent(self) -> bool {
        self.get(DeliveryMode) == Some(&[2])
    }

    pub fn priority(self) -> Option<u8> {
        self.get(Priority).map(|value| value[0])
    }

    /// The expiration, if it is a number of milliseconds.
    #[inline]
    pub fn ttl(self) -> Option<Duration> {
        str::from_utf8(self.get(Expiration)?).ok()?.parse().ok().map(Duration::from_millis)
    }

    /// Replaces `out` with a copy in which each property in `changes` is set to its value, or is left out if that is
    /// `None`.
    pub fn with<'o>(self, changes: &[(Property, Option<&[u8]>)], out: &'o mut Vec<u8>) -> Properties<'o> {
        let mut flags = 0;
        out.clear();
        out.extend([0, 0]);
        for property in ALL {
            let change = changes.iter().find(|change| change.0 == property);
            if let Some(value) = change.map_or_else(|| self.get(property), |change| change.1) {
                flags |= property.flag();
                property.put(value, out);
            }
        }
        out[..2].copy_from_slice(&flags.to_be_bytes());
        Properties(out)
    }
}

#[inline]
fn present(mut flags: u16) -> impl Iterator<Item = Property> {
    std::iter::from_fn(move || ALL.get(flags.leading_zeros() as usize).copied().inspect(|it| flags &= !it.flag()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_change_leaves_the_other_properties_alone() {
        let (mut first, mut second) = (Vec::new(), Vec::new());
        let all = [(ReplyTo, Some(&b"me"[..])), (Expiration, Some(b"250")), (DeliveryMode, Some(&[2]))];
        let before = Properties::NONE.with(&all, &mut first);
        assert_eq!(before.ttl(), Some(Duration::from_millis(250)));
        let after = before.with(&[(Expiration, None), (Priority, Some(&[7]))], &mut second);
        assert_eq!(after.as_bytes(), b"\x1a\x00\x02\x07\x02me");
        assert_eq!((after.is_persistent(), after.priority(), after.ttl()), (true, Some(7), None));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn whatever_parses_is_written_again_byte_for_byte(
            flags in (0..16_u16, 0..16_u16).prop_map(|(a, b): (u16, u16)| 1_u16 << a | 1_u16 << b),
            list in proptest::collection::vec(0..2_u8, 0..6),
        ) {
            let bytes = [&flags.to_be_bytes()[..], &list].concat();
            if let Ok(properties) = Properties::parse(&bytes) {
                prop_assert_eq!(properties.with(&[], &mut Vec::new()).as_bytes().to_vec(), bytes);
            }
        }
    }
}
