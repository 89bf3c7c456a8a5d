//! Makes certificates. The library's and the load generator's tests include this file too.

use std::fs;
use std::path::{Path, PathBuf};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

/// A CA of its own. Dropping it removes its files, and those of all that it has issued.
pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    dir: TempDir,
    /// Its certificate, for whoever is to trust it.
    pub file: PathBuf,
}

/// The PEM files of a server or a client.
pub struct Identity {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

impl Authority {
    pub fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, format!("CA {}", fastrand::u64(..)));
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let dir = TempDir::new().unwrap();
        Self { file: write(&dir.path().join("ca.pem"), &issuer.pem()), issuer, dir }
    }

    /// `name` is a host name or an IP address. Issuing for it again replaces its files, as a renewal does.
    pub fn issue(&self, name: &str) -> Identity {
        let key = KeyPair::generate().unwrap();
        let certificate = CertificateParams::new([name.into()]).unwrap().signed_by(&key, &self.issuer).unwrap();
        Identity {
            certificate: write(&self.dir.path().join(format!("{name}.pem")), &certificate.pem()),
            key: write(&self.dir.path().join(format!("{name}.key")), &key.serialize_pem()),
        }
    }
}

impl Identity {
    /// The lines of a config file with which a broker shows it. More top-level keys may follow.
    pub fn config(&self) -> String {
        format!("tls.certificate = {:?}\ntls.key = {:?}\n", self.certificate, self.key)
    }
}

fn write(path: &Path, text: &str) -> PathBuf {
    fs::write(path, text).unwrap();
    path.into()
}
