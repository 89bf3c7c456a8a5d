//! Loads the broker's TLS settings, and says which clients may connect without TLS.

use std::net::IpAddr;
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};

use super::pem;
pub use super::pem::TlsError;
use super::pin::Fingerprint;
use crate::config::{self, Plain};

/// The loaded settings. Clones share the certificates, and a connection keeps the settings that it was accepted with.
#[derive(Clone)]
pub struct Tls {
    server: Arc<ServerConfig>,
    plain: Plain,
    verifies_clients: bool,
    fingerprint: Fingerprint,
}

impl Tls {
    /// Reads the certificate and key files. That blocks, so no shard may call it.
    pub fn load(config: &config::Tls) -> Result<Self, TlsError> {
        let verifier = match &config.client_ca {
            Some(path) => WebPkiClientVerifier::builder_with_provider(pem::authorities(path)?.into(), pem::provider())
                .build()
                .map_err(|error| TlsError::new("CA", path, format_args!("cannot be used: {error}; export it again")))?,
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let mut server = ServerConfig::builder_with_provider(pem::provider())
            .with_safe_default_protocol_versions()
            .expect("ring has TLS 1.2 and 1.3")
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(pem::identity(&config.certificate, &config.key)?);
        // Resuming sessions would take a lock that all shards share.
        server.session_storage = Arc::new(NoServerSessionStorage {});
        server.send_tls13_tickets = 0;
        let fingerprint = Fingerprint::of(&pem::certificates("certificate", &config.certificate)?[0]);
        Ok(Self {
            server: Arc::new(server),
            plain: config.plain,
            verifies_clients: config.client_ca.is_some(),
            fingerprint,
        })
    }

    pub fn fingerprint(&self) -> Fingerprint {
        self.fingerprint
    }

    pub fn server_config(&self) -> Arc<ServerConfig> {
        self.server.clone()
    }

    /// Whether a client at this address may speak without TLS.
    pub fn allows_plain(&self, peer: IpAddr) -> bool {
        match self.plain {
            Plain::Loopback => peer.to_canonical().is_loopback(),
            Plain::Never => false,
            Plain::Always => true,
        }
    }

    /// Whether a TLS client must show a certificate.
    pub fn verifies_clients(&self) -> bool {
        self.verifies_clients
    }
}
