//! Builds the settings of a TLS client that trusts certificate authorities. Trusting one certificate is left to `pin`.

use std::path::Path;
use std::sync::Arc;

use rustls::{ClientConfig, RootCertStore};

use super::pem::{self, TlsError};

/// Makes client settings that trust only the CAs in the file `ca`, or the system's roots if that is `None`. `identity`
/// names the client's own certificate and key.
pub fn client_config(ca: Option<&Path>, identity: Option<(&Path, &Path)>) -> Result<Arc<ClientConfig>, TlsError> {
    let builder = ClientConfig::builder_with_provider(pem::provider())
        .with_safe_default_protocol_versions()
        .expect("ring has TLS 1.2 and 1.3")
        .with_root_certificates(ca.map_or_else(system_roots, pem::authorities)?);
    Ok(Arc::new(match identity {
        Some((certificate, key)) => builder.with_client_cert_resolver(pem::identity(certificate, key)?),
        None => builder.with_no_client_auth(),
    }))
}

fn system_roots() -> Result<RootCertStore, TlsError> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    if roots.is_empty() {
        return Err(TlsError("this system has no root certificates; install them, or give a CA file (--ca)".into()));
    }
    Ok(roots)
}
