//! The cluster's key file, and the TLS settings that are derived from it.
//!
//! Both ends of a connection present an Ed25519 key that is derived from the file, and accept no other. There are no
//! certificates, so nothing expires and no name is checked.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hex::FromHex;
use ring::hmac;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::ring::sign::any_eddsa_type;
use rustls::crypto::verify_tls13_signature_with_raw_key;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, ServerConfig, SignatureScheme,
};

use crate::access::random_bytes;
use crate::transport::pem::provider;

/// PKCS #8 has these bytes ahead of an Ed25519 seed, as RFC 8410 specifies.
const PKCS8_HEAD: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

#[derive(Clone)]
pub struct Keys {
    pub(super) client: Arc<ClientConfig>,
    pub(super) server: Arc<ServerConfig>,
    pinned: Arc<Pinned>,
}

impl PartialEq for Keys {
    fn eq(&self, other: &Self) -> bool {
        self.pinned.0 == other.pinned.0
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the cluster's key file {0:?} {1}")]
pub struct KeyError(PathBuf, String);

/// Makes the line of a new key file.
pub fn new_key() -> String {
    hex::encode(random_bytes::<32>())
}

/// Reads one key, or two while it is being replaced. No error quotes the file.
fn parse(bytes: &[u8]) -> Result<Vec<[u8; 32]>, &'static str> {
    let text =
        str::from_utf8(bytes).ok().filter(|text| !text.contains('\0')).ok_or("is not UTF-8 text; save it as UTF-8")?;
    let keys =
        text.trim_start_matches('\u{feff}').split_whitespace().map(FromHex::from_hex).collect::<Result<Vec<_>, _>>();
    match keys.map_err(|_| "has a line that is not 64 hex digits; make the file with `corecast cluster key`")? {
        keys if keys.is_empty() => Err("is empty; make it with `corecast cluster key`"),
        keys if keys.len() > 2 => Err("has more than two keys; keep the one in use, and at most the next"),
        keys => Ok(keys),
    }
}

fn derive(key: &[u8; 32]) -> CertifiedKey {
    let seed = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), b"corecast cluster tls 1");
    let private = any_eddsa_type(&[PKCS8_HEAD, seed.as_ref()].concat().into()).expect("any 32 bytes are a seed");
    let public = private.public_key().expect("ring gives the public key").to_vec();
    CertifiedKey::new(vec![public.into()], private)
}

impl Keys {
    pub fn load(path: &Path) -> Result<Self, KeyError> {
        let unreadable = |error| format!("cannot be read: {error}; check the path, and that this user may read it");
        let keys = fs::read(path).map_err(unreadable).and_then(|bytes| parse(&bytes).map_err(String::from));
        keys.map(|keys| Self::new(&keys)).map_err(|why| KeyError(path.into(), why))
    }

    /// The first key is presented, and all are accepted.
    fn new(keys: &[[u8; 32]]) -> Self {
        let (own, pinned) =
            (Arc::new(derive(&keys[0])), Arc::new(Pinned(keys.iter().flat_map(|it| derive(it).cert).collect())));
        let mut client = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])
            .expect("ring has TLS 1.3")
            .dangerous()
            .with_custom_certificate_verifier(pinned.clone())
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(own.clone())));
        let mut server = ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])
            .expect("ring has TLS 1.3")
            .with_client_cert_verifier(pinned.clone())
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(own)));
        (client.resumption, server.send_tls13_tickets) = (Resumption::disabled(), 0);
        Self { client: Arc::new(client), server: Arc::new(server), pinned }
    }
}

/// Whether a connection has failed because one side has not accepted the other's key.
pub fn is_wrong_key(error: &std::io::Error) -> bool {
    let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
    matches!(cause, Some(Error::InvalidCertificate(_) | Error::AlertReceived(rustls::AlertDescription::AccessDenied)))
}

/// The public keys that are accepted.
#[derive(Debug)]
struct Pinned(Vec<CertificateDer<'static>>);

type Signed = Result<HandshakeSignatureValid, Error>;

impl Pinned {
    fn check(&self, key: &CertificateDer<'_>) -> Result<(), Error> {
        self.0.iter().any(|it| it == key).then_some(()).ok_or(CertificateError::ApplicationVerificationFailure.into())
    }
}

/// Implements what the verifiers of the two ends have in common.
macro_rules! verify_signatures {
    () => {
        fn verify_tls12_signature(&self, _: &[u8], _: &CertificateDer<'_>, _: &DigitallySignedStruct) -> Signed {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            key: &CertificateDer<'_>,
            by: &DigitallySignedStruct,
        ) -> Signed {
            let algorithms = provider().signature_verification_algorithms;
            verify_tls13_signature_with_raw_key(message, &key.as_ref().into(), by, &algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(key).map(|()| ServerCertVerified::assertion())
    }

    verify_signatures!();
}

impl ClientCertVerifier for Pinned {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(key).map(|()| ClientCertVerified::assertion())
    }

    verify_signatures!();
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use rustls::{ClientConnection, Connection, ServerConnection};

    use super::*;

    /// Whether a node with the first keys can dial one with the second.
    fn shakes_hands(dialer: &[u8], acceptor: &[u8]) -> bool {
        let [dialer, acceptor] =
            [dialer, acceptor].map(|keys| Keys::new(&Vec::from_iter(keys.iter().map(|&it| [it; 32]))));
        let mut from = Connection::from(ClientConnection::new(dialer.client, "node".try_into().unwrap()).unwrap());
        let mut to = Connection::from(ServerConnection::new(acceptor.server).unwrap());
        while from.is_handshaking() || to.is_handshaking() {
            let mut bytes = Vec::new();
            from.write_tls(&mut bytes).unwrap();
            to.read_tls(&mut &bytes[..]).unwrap();
            if to.process_new_packets().is_err() {
                return false;
            }
            std::mem::swap(&mut from, &mut to);
        }
        true
    }

    #[test]
    fn each_end_must_present_a_key_that_the_other_accepts() {
        assert!(shakes_hands(&[1], &[1]) && shakes_hands(&[1], &[1, 2]) && shakes_hands(&[2, 1], &[1, 2]));
        assert!(!shakes_hands(&[1], &[2]) && !shakes_hands(&[2, 1], &[1]) && !shakes_hands(&[1], &[2, 1]));
    }

    #[test]
    fn a_bad_file_is_named_by_its_cause() {
        let key = new_key();
        for (text, cause) in [
            ("\n", "is empty"),
            (&key[1..], "64 hex digits"),
            (&format!("{key}\n").repeat(3), "more than two"),
            ("a\0b\0", "UTF-8"),
        ] {
            assert!(parse(text.as_bytes()).unwrap_err().contains(cause), "{text:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_file_reads_the_same_however_it_was_saved(keys: [[u8; 32]; 2], start in "\u{feff}?(\r?\n)?", gap in "( ?\r?\n){1,2}") {
            let text = format!("{start}{}{gap}{}{gap}", hex::encode(keys[0]), hex::encode_upper(keys[1]));
            prop_assert_eq!(parse(text.as_bytes()), Ok(keys.to_vec()));
        }
    }
}
