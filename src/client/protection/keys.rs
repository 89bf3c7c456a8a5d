//! Generates keys and reads key files. Each line of such a file is `ID:SECRET`, as 8 and 64 hex digits.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;

use chacha20poly1305::{KeyInit, XChaCha20Poly1305};
use hex::FromHex;

use super::KeyError;

const MAX_FILE_BYTES: usize = 1 << 20;
const KEY_BYTES: usize = 8 + 1 + 64;

/// The name of a key. It is not secret: every message that the key seals carries it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct KeyId(pub(super) [u8; 4]);

/// One or more keys. The first seals, and any of them opens. Clones share them.
///
/// Read them from a [file](Self::load), or [parse](str::parse) the same text.
#[derive(Clone)]
pub struct Keys(Arc<[Key]>);

pub(super) struct Key {
    pub id: KeyId,
    pub cipher: XChaCha20Poly1305,
}

impl Keys {
    /// Reads a key file: a key on each line, with any blank lines and `#` comments.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, KeyError> {
        let path = path.as_ref();
        let keys = read(path).and_then(|text| text.parse());
        // The error would name the file, and so would reveal a key that was given as its name.
        if matches!(keys, Err(KeyError::Unreadable(_))) && looks_secret(path) {
            return Err(KeyError::KeyAsPath);
        }
        keys.map_err(|cause| KeyError::File { path: path.into(), cause: cause.into() })
    }

    /// Makes a random key, as a line for a key file without its line end.
    ///
    /// # Panics
    ///
    /// If the operating system has no random numbers.
    pub fn generate() -> String {
        format!("{}:{}", KeyId(random()), hex::encode(random::<32>()))
    }

    /// The keys' IDs, starting with that of the key which seals.
    pub fn ids(&self) -> impl Iterator<Item = KeyId> {
        self.0.iter().map(|key| key.id)
    }

    pub(super) fn sealing(&self) -> &Key {
        &self.0[0]
    }

    pub(super) fn find(&self, id: KeyId) -> Option<&Key> {
        self.0.iter().find(|key| key.id == id)
    }

    /// Whether one is a clone of the other.
    pub(in crate::client) fn is_clone_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl FromStr for Keys {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        let mut keys: Vec<(KeyId, [u8; 32])> = Vec::new();
        for (line, text) in (1..).zip(text.lines().flat_map(|line| line.split('\r'))) {
            if ends_in_joined_key(text) {
                return Err(KeyError::Joined(line));
            }
            // Files that were joined with `cat` have byte order marks on later lines too.
            let text = text.split_once('#').map_or(text, |(key, _)| key).trim_start_matches('\u{feff}').trim();
            if text.is_empty() {
                continue;
            }
            let (id, secret) = parse_key(text).ok_or(KeyError::Malformed(line))?;
            match keys.iter().find(|earlier| earlier.0 == id) {
                Some(earlier) if earlier.1 != secret => return Err(KeyError::SameId { line, id }),
                Some(_) => {}
                None => keys.push((id, secret)),
            }
        }
        if keys.is_empty() {
            return Err(KeyError::Empty);
        }
        Ok(Self(
            keys.iter().map(|(id, secret)| Key { id: *id, cipher: XChaCha20Poly1305::new(secret.into()) }).collect(),
        ))
    }
}

fn parse_key(text: &str) -> Option<(KeyId, [u8; 32])> {
    let (id, secret) = text.split_once(':')?;
    Some((KeyId(FromHex::from_hex(id).ok()?), FromHex::from_hex(secret).ok()?))
}

/// Whether a key is joined to the text before it, as `keygen >> FILE` leaves it when the last line had no line end. In
/// a comment, that key would be lost unnoticed.
fn ends_in_joined_key(line: &str) -> bool {
    let Some((before, key)) = line.split_at_checked(line.len().saturating_sub(KEY_BYTES)) else { return false };
    before.ends_with(|last: char| !last.is_whitespace() && !"#\u{feff}".contains(last)) && parse_key(key).is_some()
}

/// Whether a file's name holds half a secret or more.
fn looks_secret(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    name.split(|byte| !byte.is_ascii_hexdigit()).any(|digits| digits.len() >= 32)
}

fn read(path: &Path) -> Result<String, KeyError> {
    let text = File::open(path).and_then(|file| io::read_to_string(file.take(MAX_FILE_BYTES as u64 + 1)));
    let text = text.map_err(|error| KeyError::Unreadable(error.to_string()))?;
    if text.len() > MAX_FILE_BYTES { Err(KeyError::TooLarge) } else { Ok(text) }
}

/// Returns random bytes. It asks the operating system each time, so that neither a fork nor a restored snapshot repeats
/// a nonce.
pub(super) fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the operating system gives random numbers");
    bytes
}

impl fmt::Display for KeyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:08x}", u32::from_be_bytes(self.0))
    }
}

impl fmt::Debug for KeyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "KeyId({self})")
    }
}

impl fmt::Debug for Keys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Keys").field(&Vec::from_iter(self.ids())).finish()
    }
}
