//! Adds TLS to a socket. Reading and writing the socket after the handshake is left to `socket`.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::net::TcpStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use corecast::transport::trust;
use rustls::client::Resumption;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection};
use serde_json::{Map, Value};

use crate::server::{Scheme, Url};

/// How to start TLS with one server.
#[derive(Clone)]
pub struct Connector {
    config: Arc<ClientConfig>,
    name: ServerName<'static>,
    /// Whether the handshake follows an INFO line, which NATS sends first without TLS.
    follows_info: bool,
}

pub struct Tls(Box<ClientConnection>);

impl Connector {
    pub fn new(url: &Url, ca: Option<&Path>) -> Result<Self> {
        let mut config = Arc::unwrap_or_clone(trust::client_config(ca, None)?);
        // Sessions are not resumed, since each connection stands for a client of its own.
        config.resumption = Resumption::disabled();
        let name = ServerName::try_from(url.bare_host().to_owned()).context("no certificate can name this host")?;
        Ok(Self { config: Arc::new(config), name, follows_info: url.scheme == Scheme::Nats && !url.is_websocket() })
    }

    /// Shakes hands on a blocking stream, and also returns what the server said before that.
    pub fn connect(&self, stream: &mut TcpStream, timeout: Duration) -> Result<(Tls, Vec<u8>)> {
        stream.set_read_timeout(Some(timeout))?;
        let greeting = if self.follows_info { read_info(stream)? } else { Vec::new() };
        let mut connection = ClientConnection::new(self.config.clone(), self.name.clone())?;
        connection.set_buffer_limit(None);
        while connection.is_handshaking() || connection.wants_write() {
            connection.complete_io(stream).map_err(|error| {
                anyhow!("TLS failed: {error}; check that the server has TLS, the host's name, and --ca")
            })?;
        }
        Ok((Tls(Box::new(connection)), greeting))
    }
}

/// Reads the INFO line, and returns it without its demand for TLS, which is about to be met.
fn read_info(stream: &TcpStream) -> Result<Vec<u8>> {
    let mut line = String::new();
    BufReader::new(stream).read_line(&mut line).context("no INFO came; check the URL's scheme and port")?;
    let info = line.strip_prefix("INFO ").and_then(|json| serde_json::from_str::<Map<String, Value>>(json).ok());
    let mut info = info.context("the server does not speak NATS; check the URL's scheme and port")?;
    let offers = ["tls_required", "tls_available"].map(|key| info.remove(key));
    ensure!(offers.contains(&Some(true.into())), "the server offers no TLS; use nats://");
    Ok(format!("INFO {}\r\n", Value::Object(info)).into_bytes())
}

impl Tls {
    /// The most bytes of plaintext that one TLS record holds.
    pub const RECORD_BYTES: usize = 16 * 1024;

    /// Appends the records for `bytes` to `out`.
    pub fn encrypt(&mut self, bytes: &[u8], out: &mut Vec<u8>) {
        self.0.writer().write_all(bytes).expect("the buffer has no limit");
        while self.0.wants_write() {
            self.0.write_tls(out).expect("a vector takes everything");
        }
    }

    /// Decrypts `records` into `plain`, which must be a record longer, and returns the length of the plaintext.
    pub fn decrypt(&mut self, mut records: &[u8], plain: &mut [u8]) -> io::Result<usize> {
        let mut len = 0;
        // Nothing is read behind a close_notify.
        while !records.is_empty() && self.0.read_tls(&mut records)? > 0 {
            let state = self.0.process_new_packets().map_err(|error| io::Error::new(ErrorKind::InvalidData, error))?;
            let more = state.plaintext_bytes_to_read();
            io::Read::read_exact(&mut self.0.reader(), &mut plain[len..][..more])?;
            len += more;
        }
        Ok(len)
    }
}
