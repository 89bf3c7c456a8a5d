//! Seals and opens payloads with XChaCha20-Poly1305.
//!
//! ```text
//! mark [3] | version u8 | key ID [4] | nonce [24] | ciphertext | tag [16]
//! ```
//!
//! The associated data is the first 8 bytes and then the address. The mark says whether that is a subject or a
//! channel, so the subject `news` and the channel `news` cannot stand in for each other.

use chacha20poly1305::AeadInPlace;

use super::keys::random;
use super::{KeyId, Keys, OpenError};
use crate::address::{Address, Subject};
use crate::message::Reader;

pub const VERSION: u8 = 1;
/// The marks start with the byte 0xc0, which no UTF-8 text holds, so that text is never taken for a sealed payload.
const SUBJECT_MARK: [u8; 3] = *b"\xc0CS";
pub const CHANNEL_MARK: [u8; 3] = *b"\xc0CC";
const HEAD: usize = 8;
const NONCE: usize = 24;
const TAG: usize = 16;
pub const OVERHEAD: usize = HEAD + NONCE + TAG;

impl Keys {
    /// Scrambles a payload for `subject`, to publish by other means than a [`Client`](crate::client::Client).
    ///
    /// # Panics
    ///
    /// If the operating system has no random numbers.
    pub fn scramble(&self, subject: Subject<'_>, payload: &[u8]) -> Vec<u8> {
        seal(self, subject.into(), payload, random())
    }

    /// Opens a payload that was scrambled for `subject`.
    pub fn unscramble(&self, subject: Subject<'_>, payload: &[u8]) -> Result<Vec<u8>, OpenError> {
        open(Some(self), subject.into(), payload)
    }
}

fn mark(address: Address<'_>) -> [u8; 3] {
    match address {
        Address::Subject(_) => SUBJECT_MARK,
        Address::Channel(_) => CHANNEL_MARK,
    }
}

pub fn seal(keys: &Keys, address: Address<'_>, plain: &[u8], nonce: [u8; NONCE]) -> Vec<u8> {
    let key = keys.sealing();
    let mut sealed = Vec::with_capacity(OVERHEAD + plain.len());
    for part in [&mark(address)[..], &[VERSION], &key.id.0, &nonce, plain] {
        sealed.extend_from_slice(part);
    }
    let bound = [&sealed[..HEAD], address.as_bytes()].concat();
    let tag = key.cipher.encrypt_in_place_detached(&nonce.into(), &bound, &mut sealed[HEAD + NONCE..]);
    sealed.extend_from_slice(&tag.expect("a payload is under the cipher's 256 GiB"));
    sealed
}

/// Opens a sealed payload. Without `keys` it fails with an error that names the key that is needed.
pub fn open(keys: Option<&Keys>, address: Address<'_>, sealed: &[u8]) -> Result<Vec<u8>, OpenError> {
    let mut reader = Reader::new(sealed.strip_prefix(&mark(address)).ok_or(OpenError::NotSealed)?);
    match reader.u8().ok_or(OpenError::Damaged)? {
        VERSION => {}
        other => return Err(OpenError::Version(other)),
    }
    let (id, nonce) = reader.array().map(KeyId).zip(reader.array::<NONCE>()).ok_or(OpenError::Damaged)?;
    let (ciphertext, tag) = reader.rest().split_last_chunk::<TAG>().ok_or(OpenError::Damaged)?;
    let key = keys.and_then(|keys| keys.find(id)).ok_or(OpenError::UnknownKey(id))?;

    let (bound, mut plain) = ([&sealed[..HEAD], address.as_bytes()].concat(), ciphertext.to_vec());
    match key.cipher.decrypt_in_place_detached(&nonce.into(), &bound, &mut plain, tag.into()) {
        Ok(()) => Ok(plain),
        Err(_) => Err(OpenError::NotAuthentic(id)),
    }
}
