//! Writes and reads the fields of posts whose types do not say enough. Each module is for serde's `with`.

/// An inbox is read as a subject, which must be text.
pub mod inbox {
    use std::sync::Arc;

    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};
    use serde_bytes::ByteBuf;

    pub fn serialize<S: Serializer>(inbox: &[u8], out: S) -> Result<S::Ok, S::Error> {
        out.serialize_bytes(inbox)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Arc<[u8]>, D::Error> {
        check(Deserialize::deserialize(input)?)
    }

    pub fn optional<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Arc<[u8]>>, D::Error> {
        Option::<ByteBuf>::deserialize(input)?.map(|inbox| check(&inbox)).transpose()
    }

    type Leading<A, B> = Box<(Arc<[u8]>, A, B)>;

    /// Reads three values, of which the first is an inbox.
    pub fn leading<'de, D, A, B>(input: D) -> Result<Leading<A, B>, D::Error>
    where
        D: Deserializer<'de>,
        A: Deserialize<'de>,
        B: Deserialize<'de>,
    {
        let (inbox, second, third): (ByteBuf, _, _) = Deserialize::deserialize(input)?;
        Ok(Box::new((check(&inbox)?, second, third)))
    }

    fn check<E: Error>(inbox: &[u8]) -> Result<Arc<[u8]>, E> {
        str::from_utf8(inbox).map(|_| inbox.into()).map_err(E::custom)
    }
}

/// Messages that each follow their length, which has four bytes.
pub mod messages {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer};
    pub use serde_bytes::serialize;

    use crate::message::{Message, Reader};

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<u8>, D::Error> {
        let bytes = Deserialize::deserialize(input)?;
        let mut reader = Reader::new(bytes);
        while !reader.is_empty() {
            let message = reader.u32().and_then(|len| reader.take(len as usize)).and_then(Message::from_peer);
            message.ok_or_else(|| D::Error::custom("not a message"))?;
        }
        Ok(bytes.to_vec())
    }
}

/// A `SmallVec` is read by way of a `Vec`, since its own reader reserves whatever length the input claims.
pub mod list {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<S: Serializer, T: Serialize>(list: &[T], out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(list)
    }

    pub fn deserialize<'de, D, T, L>(input: D) -> Result<L, D::Error>
    where
        D: Deserializer<'de>,
        T: Deserialize<'de>,
        L: FromIterator<T> + std::ops::Deref<Target = [T]>,
    {
        Vec::<T>::deserialize(input).map(L::from_iter)
    }
}

/// A user comes with each pull, get and acknowledgement, and reading one compiles its regular expressions. So each
/// thread keeps those that it has read. That also lets a stream's owner tell by address whom it has checked already.
pub mod user {
    use std::cell::RefCell;
    use std::sync::Arc;

    use foldhash::HashMap;
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    use crate::access::User;
    use crate::mesh::format::{from_bytes, to_bytes};

    /// All are forgotten once their encodings together are longer than this.
    const MAX_KNOWN_BYTES: usize = 256 * 1024;

    #[derive(Default)]
    struct Known {
        by_encoding: HashMap<Box<[u8]>, Arc<User>>,
        bytes: usize,
    }

    thread_local!(static KNOWN: RefCell<Known> = RefCell::default());

    pub fn serialize<S: Serializer>(user: &User, out: S) -> Result<S::Ok, S::Error> {
        let mut bytes = Vec::with_capacity(512);
        to_bytes(user, &mut bytes);
        out.serialize_bytes(&bytes)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Arc<User>, D::Error> {
        let bytes: &[u8] = Deserialize::deserialize(input)?;
        KNOWN.with_borrow_mut(|known| {
            if let Some(user) = known.by_encoding.get(bytes) {
                return Ok(user.clone());
            }
            let user: Arc<User> = from_bytes(bytes).ok_or_else(|| D::Error::custom("not a user"))?;
            if known.bytes > MAX_KNOWN_BYTES {
                *known = Known::default();
            }
            known.bytes += bytes.len();
            known.by_encoding.insert(bytes.into(), user.clone());
            Ok(user)
        })
    }
}
