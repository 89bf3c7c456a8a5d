//! Opens the UDP port, and chooses its certificate. The shards serve its connections.

use std::path::Path;

use anyhow::{Result, anyhow};
use tracing::info;

use super::logging::ALWAYS;
use crate::cli::exit::{Status, WithStatus};
use crate::config::{self, Config, Listen, Plain};
use crate::data_dir;
use crate::shard::{Controls, UdpPort};
use crate::transport::quic::server;
use crate::transport::tls::Tls;

/// The open UDP port, and the certificate to show there.
pub struct Udp {
    pub port: UdpPort,
    tls: Tls,
}

impl Udp {
    /// Opens the port if the settings turn it on. The data directory must be locked, since its secrets are kept there.
    pub fn bind(config: &Config, tls: Option<&Tls>, shards: usize) -> Result<Option<Self>> {
        let Listen::On(address) = &config.udp else { return Ok(None) };
        let port = UdpPort::bind(address, shards, data_dir::udp::reset_key(&config.data_dir)?)?;
        Self::new(port, &config.data_dir, tls).map(Some)
    }

    /// Pairs the port with `tls`, or without that, with the broker's self-signed certificate.
    pub fn new(port: UdpPort, data_dir: &Path, tls: Option<&Tls>) -> Result<Self> {
        Ok(Self { port, tls: tls.cloned().map_or_else(|| own_certificate(data_dir), Ok)? })
    }

    pub async fn serve(&self, controls: &Controls) -> Result<()> {
        controls.serve_udp(&self.port, &server::config(&self.tls)).await??;
        info!(target: ALWAYS, "UDP clients may pin the certificate with --fingerprint {}", self.tls.fingerprint());
        Ok(())
    }
}

fn own_certificate(data_dir: &Path) -> Result<Tls> {
    let file = data_dir::udp::certificate(data_dir)?;
    let files = config::Tls { certificate: file.clone(), key: file.clone(), client_ca: None, plain: Plain::default() };
    let loaded = Tls::load(&files).map_err(|_| {
        anyhow!("{file:?} is damaged or cannot be read; restore it, or remove it and give clients the new fingerprint")
    });
    loaded.with_status(Status::Data)
}
