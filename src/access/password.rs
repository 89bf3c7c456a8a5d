//! Hashes and verifies passwords. `Debug` never shows a password or a hash.

use std::fmt;
use std::sync::Arc;

use argon2::password_hash::{PasswordHasher, PasswordVerifier, SaltString};
use argon2::{Algorithm, Argon2, Params};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256, Sha512};
use subtle::ConstantTimeEq;

/// The most memory, in KiB, that checking an imported hash may take.
const MAX_MEMORY: u32 = 256 * 1024;
/// The most work, in KiB times passes, that checking an imported hash may take.
const MAX_WORK: u64 = 1024 * 1024;
const RABBIT_SALT_BYTES: usize = 4;

#[derive(Clone, PartialEq, Eq)]
pub struct Password(Box<[u8]>);

/// An argon2 hash in the PHC format, or one of RabbitMQ's hashes as a prefix such as `$rabbitmq-sha256$` and its
/// base64.
#[derive(Clone, PartialEq, Eq, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct PasswordHash(Arc<str>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RabbitAlgorithm {
    Sha256,
    Sha512,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PasswordError {
    #[error("a password must be 1 to {} bytes, and have no NUL", Password::MAX_BYTES)]
    Unusable,
    #[error("the password hash is not argon2's or RabbitMQ's, or is cut short; set the password anew")]
    UnknownHash,
    #[error("the password hash takes too long or too much memory to check; set the password anew")]
    CostlyHash,
}

impl Password {
    pub const MAX_BYTES: usize = 1024;

    /// Checks a password's length, and that it has no NUL, which AMQP's PLAIN mechanism could not carry.
    pub fn new(bytes: &[u8]) -> Result<Self, PasswordError> {
        let is_usable = (1..=Self::MAX_BYTES).contains(&bytes.len()) && !bytes.contains(&0);
        if is_usable { Ok(Self(bytes.into())) } else { Err(PasswordError::Unusable) }
    }

    pub(super) fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Hashes the password with argon2id, 19 MiB and 2 passes. That takes tens of milliseconds, so no shard may call
    /// it.
    pub fn hash(&self) -> PasswordHash {
        let salt = SaltString::encode_b64(&super::random_bytes::<16>()).expect("16 bytes are a salt");
        let hash = Argon2::default().hash_password(&self.0, &salt).expect("the parameters are the crate's own");
        PasswordHash(hash.to_string().into())
    }
}

impl RabbitAlgorithm {
    fn prefix(self) -> &'static str {
        match self {
            Self::Sha256 => "$rabbitmq-sha256$",
            Self::Sha512 => "$rabbitmq-sha512$",
        }
    }

    fn digest(self, salt: &[u8], password: &[u8]) -> Vec<u8> {
        match self {
            Self::Sha256 => Sha256::new_with_prefix(salt).chain_update(password).finalize().to_vec(),
            Self::Sha512 => Sha512::new_with_prefix(salt).chain_update(password).finalize().to_vec(),
        }
    }
}

impl PasswordHash {
    /// Reads the `password_hash` of a user in RabbitMQ's definitions.
    pub fn of_rabbitmq(algorithm: RabbitAlgorithm, base64: &str) -> Result<Self, PasswordError> {
        format!("{}{base64}", algorithm.prefix()).try_into()
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether this is the hash of `password`. It is as slow as [`Password::hash`], so no shard may call it.
    pub fn is_of(&self, password: &Password) -> bool {
        if let Some((algorithm, bytes)) = self.read_rabbitmq() {
            let (salt, digest) = bytes.split_at(RABBIT_SALT_BYTES);
            return algorithm.digest(salt, &password.0).ct_eq(digest).into();
        }
        argon2::PasswordHash::new(&self.0).is_ok_and(|it| Argon2::default().verify_password(&password.0, &it).is_ok())
    }

    fn read_rabbitmq(&self) -> Option<(RabbitAlgorithm, Vec<u8>)> {
        [RabbitAlgorithm::Sha256, RabbitAlgorithm::Sha512].into_iter().find_map(|algorithm| {
            let bytes = BASE64_STANDARD.decode(self.0.strip_prefix(algorithm.prefix())?).ok()?;
            (bytes.len() == RABBIT_SALT_BYTES + algorithm.digest(&[], &[]).len()).then_some((algorithm, bytes))
        })
    }

    fn read_argon2(&self) -> Option<Params> {
        let hash = argon2::PasswordHash::new(&self.0).ok().filter(|it| it.salt.is_some() && it.hash.is_some())?;
        Algorithm::try_from(hash.algorithm).ok().and(Params::try_from(&hash).ok())
    }
}

impl TryFrom<String> for PasswordHash {
    type Error = PasswordError;

    fn try_from(text: String) -> Result<Self, PasswordError> {
        let hash = Self(text.into());
        if hash.read_rabbitmq().is_none() {
            let params = hash.read_argon2().ok_or(PasswordError::UnknownHash)?;
            if params.m_cost() > MAX_MEMORY || u64::from(params.m_cost()) * u64::from(params.t_cost()) > MAX_WORK {
                return Err(PasswordError::CostlyHash);
            }
        }
        Ok(hash)
    }
}

impl From<PasswordHash> for String {
    fn from(hash: PasswordHash) -> Self {
        hash.as_str().into()
    }
}

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<password>")
    }
}

impl fmt::Debug for PasswordHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<hash>")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hash_is_salted_argon2id_and_takes_only_its_password() {
        let [right, wrong] = [b"right", b"wrong"].map(|it| Password::new(it).unwrap());
        let hash = PasswordHash::try_from(String::from(right.hash())).unwrap();
        assert!(hash.as_str().starts_with("$argon2id$") && hash != right.hash());
        assert!(hash.is_of(&right) && !hash.is_of(&wrong));
        assert_eq!(format!("{right:?} {hash:?}"), "<password> <hash>");
    }

    #[test]
    fn the_hash_in_rabbitmqs_manual_takes_its_password() {
        let hash =
            PasswordHash::of_rabbitmq(RabbitAlgorithm::Sha256, "kI3GCqW5JLMJa4iX1lo7X4D6XbYqlLgxIs30+P6tENUV2POR");
        let takes = |password: &[u8]| hash.as_ref().unwrap().is_of(&Password::new(password).unwrap());
        assert!(takes(b"test12") && !takes(b"test13"));
    }

    #[test]
    fn a_hash_that_is_unknown_short_or_too_costly_is_refused() {
        let read = |text: &str| PasswordHash::try_from(text.to_owned()).unwrap_err();
        for text in ["", "secret", "$rabbitmq-sha512$kI3GCqW5", "$argon2id$v=19$m=19456,t=2,p=1$c29tZXNhbHQ"] {
            assert_eq!(read(text), PasswordError::UnknownHash);
        }
        assert_eq!(
            read("$argon2id$v=19$m=4000000,t=2,p=1$c29tZXNhbHQ$c29tZXNhbHRzb21lc2FsdA"),
            PasswordError::CostlyHash
        );
    }
}
