//! Makes the secrets of the UDP transport once, and keeps them beside the logs. Using them is left to
//! `crate::transport`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rcgen::generate_simple_self_signed;

use super::DataDirError;
use crate::access::random_bytes;
use crate::transport::quic::server::ResetKey;

const RESET_KEY: &str = "udp-reset.key";
const CERTIFICATE: &str = "udp-certificate.pem";
pub(super) const FILES: [&str; 2] = [RESET_KEY, CERTIFICATE];

/// Returns the key for stateless resets. A damaged one is replaced, which only makes old clients wait for their
/// timeouts.
pub fn reset_key(dir: &Path) -> Result<ResetKey, DataDirError> {
    if let Some(key) = fs::read(dir.join(RESET_KEY)).ok().and_then(|bytes| bytes.try_into().ok()) {
        return Ok(key);
    }
    let key = random_bytes();
    write_secret(dir, RESET_KEY, &key).map(|()| key)
}

/// Returns the path of a PEM file with the broker's own certificate and its key. Clients pin it, so it is never
/// replaced.
pub fn certificate(dir: &Path) -> Result<PathBuf, DataDirError> {
    let path = dir.join(CERTIFICATE);
    if !path.try_exists().map_err(|error| DataDirError::Unusable(dir.into(), error))? {
        let made = generate_simple_self_signed(["localhost".into()]).expect("ring makes and signs with P-256 keys");
        write_secret(dir, CERTIFICATE, (made.cert.pem() + &made.signing_key.serialize_pem()).as_bytes())?;
    }
    Ok(path)
}

/// Writes a file that appears whole or not at all, and that only its owner may read.
fn write_secret(dir: &Path, name: &str, bytes: &[u8]) -> Result<(), DataDirError> {
    let write = || -> io::Result<()> {
        let new = dir.join(format!("{name}.new"));
        let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&new)?;
        file.write_all(bytes)?;
        file.sync_all()?;
        fs::rename(new, dir.join(name))?;
        File::open(dir)?.sync_all()
    };
    write().map_err(|error| DataDirError::Unusable(dir.into(), error))
}
