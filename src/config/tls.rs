//! Reads the `[tls]` table of the config file. Loading the files that it names is left to `crate::transport`.

use std::path::PathBuf;

use serde::Deserialize;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    /// The broker's certificate, and then any intermediate ones.
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// The CAs for clients. If this is set, a TLS client must show a certificate that one of them signed.
    pub client_ca: Option<PathBuf>,
    #[serde(default)]
    pub plain: Plain,
}

/// Who may still speak without TLS.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Plain {
    #[default]
    Loopback,
    Never,
    Always,
}
