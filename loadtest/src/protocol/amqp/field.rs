//! The strings and tables in a method's arguments.

/// The unused short integer with which many methods start.
pub const RESERVED: &[u8] = &[0; 2];
pub const EMPTY_TABLE: &[u8] = &[0; 4];
/// The value `true` as a table encodes it.
pub const TRUE: &[u8] = b"t\x01";

pub fn short_string(text: &str) -> Vec<u8> {
    let len = u8::try_from(text.len()).expect("names are checked, or are the load generator's own");
    [&[len], text.as_bytes()].concat()
}

pub fn long_string(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

/// Encodes a table. Each value must start with the letter of its type.
pub fn table(entries: &[(&str, &[u8])]) -> Vec<u8> {
    long_string(&entries.iter().flat_map(|(key, value)| [&short_string(key), *value].concat()).collect::<Vec<_>>())
}

pub fn text_value(text: &str) -> Vec<u8> {
    [b"S", &long_string(text.as_bytes())[..]].concat()
}

pub fn table_value(entries: &[(&str, &[u8])]) -> Vec<u8> {
    [b"F", &table(entries)[..]].concat()
}

/// Reads arguments in turn. Each reader gives `None` if too few bytes are left.
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    #[inline]
    pub fn bytes<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    #[inline]
    pub fn short_string(&mut self) -> Option<&'a [u8]> {
        let [len] = self.bytes()?;
        self.0.split_off(..usize::from(len))
    }

    /// Reads a string with a 32-bit length. A table or an array has this form too.
    pub fn long_string(&mut self) -> Option<&'a [u8]> {
        let len = u32::from_be_bytes(self.bytes()?);
        self.0.split_off(..len as usize)
    }
}

/// The text under `key` among a table's `entries`.
pub fn find_text<'a>(entries: &'a [u8], key: &str) -> Option<&'a str> {
    let mut fields = Fields(entries);
    loop {
        let (name, [kind]) = (fields.short_string()?, fields.bytes()?);
        let value = match kind {
            b'S' | b'x' | b'F' | b'A' => fields.long_string(),
            b'V' => fields.0.split_off(..0),
            b't' | b'b' | b'B' => fields.0.split_off(..1),
            b's' | b'u' => fields.0.split_off(..2),
            b'I' | b'i' | b'f' => fields.0.split_off(..4),
            b'D' => fields.0.split_off(..5),
            b'l' | b'd' | b'T' => fields.0.split_off(..8),
            _ => None,
        }?;
        if kind == b'S' && name == key.as_bytes() {
            return str::from_utf8(value).ok();
        }
    }
}
