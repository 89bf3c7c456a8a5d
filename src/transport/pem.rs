//! Reads certificates and keys. No error holds any of a file's content.

use std::fmt::Display;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{Error, RootCertStore};

/// A certificate or key that cannot be used. It names the file, the cause and the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct TlsError(pub(super) String);

impl TlsError {
    pub(super) fn new(what: &str, path: &Path, problem: impl Display) -> Self {
        Self(format!("the {what} file {path:?} {problem}"))
    }
}

/// Returns ring's algorithms, with the fastest cipher first.
pub fn provider() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but is small and builds anywhere")]
    let mut provider = ring::default_provider();
    provider.cipher_suites.sort_by_key(|suite| !suite.suite().as_str().is_some_and(|name| name.contains("AES_128")));
    Arc::new(provider)
}

/// Reads a certificate chain, and the key that belongs to its first certificate.
pub(super) fn identity(certificate: &Path, key: &Path) -> Result<Arc<SingleCertAndKey>, TlsError> {
    let chain = certificates("certificate", certificate)?;
    match CertifiedKey::from_der(chain, private_key(key)?, &provider()) {
        Ok(identity) => Ok(Arc::new(identity.into())),
        Err(Error::InconsistentKeys(_)) => Err(TlsError::new(
            "key",
            key,
            format_args!(
                "does not match the first certificate in {certificate:?}; give the key that it was issued for, and \
                 put intermediate certificates after it"
            ),
        )),
        Err(Error::InvalidCertificate(_)) => Err(TlsError::new(
            "certificate",
            certificate,
            "does not start with a valid X.509 version 3 certificate; issue it again, with a subjectAltName",
        )),
        Err(_) => Err(TlsError::new(
            "key",
            key,
            "holds a damaged or unsupported key; use RSA of 2048 to 4096 bits, ECDSA P-256 or P-384, or Ed25519",
        )),
    }
}

pub(super) fn authorities(path: &Path) -> Result<RootCertStore, TlsError> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates("CA", path)? {
        let problem = "holds a certificate that is not valid X.509; export it again";
        roots.add(certificate).map_err(|_| TlsError::new("CA", path, problem))?;
    }
    Ok(roots)
}

pub(super) fn certificates(what: &str, path: &Path) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    let problem = match CertificateDer::pem_slice_iter(&read(what, path)?).collect::<Result<Vec<_>, _>>() {
        Ok(all) if !all.is_empty() => return Ok(all),
        Ok(_) => "holds no certificate; give a PEM file with a BEGIN CERTIFICATE line",
        Err(_) => DAMAGED,
    };
    Err(TlsError::new(what, path, problem))
}

fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>, TlsError> {
    let text = read("key", path)?;
    let has = |mark: &str| memchr::memmem::find(&text, mark.as_bytes()).is_some();
    let problem = match PrivateKeyDer::pem_slice_iter(&text).next() {
        _ if has("BEGIN ENCRYPTED PRIVATE KEY") || has("Proc-Type: 4,ENCRYPTED") => {
            "is encrypted; decrypt it with `openssl pkey -in FILE -out NEW`, and protect that by its permissions"
        }
        Some(Ok(key)) => return Ok(key),
        Some(Err(_)) => DAMAGED,
        None => "holds no private key; give a PEM file with a BEGIN PRIVATE KEY line",
    };
    Err(TlsError::new("key", path, problem))
}

/// The text for a file that cannot be parsed. The parser's own errors are not shown, since they quote the file.
const DAMAGED: &str = "is damaged or cut short; copy it again, with its BEGIN and END lines";

fn read(what: &str, path: &Path) -> Result<Vec<u8>, TlsError> {
    if path.to_string_lossy().contains("-----") {
        return Err(TlsError(format!("the {what} is given as PEM text; save it in a file, and give that file's path")));
    }
    let bytes = fs::read(path).map_err(|error| {
        TlsError::new(
            what,
            path,
            format_args!("cannot be read: {error}; check the path, and that this user may read it"),
        )
    })?;
    // A file that was concatenated from several may have a byte order mark from each.
    Ok(String::from_utf8_lossy(&bytes).replace('\u{feff}', "").into_bytes())
}
