//! Opens TLS connections to `corecast+tls://` servers, and explains their failures.

use std::io::{self, ErrorKind};

use rustls::pki_types::ServerName;
use rustls::{AlertDescription as Alert, CertificateError as Invalid, Error, InvalidMessage};
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::engine::ServerUrl;
use super::udp::Trust;
use super::{Disconnect, Options, TlsError};

/// A TLS connection. rustls reads 4 KiB at a time, and the buffer saves most of those system calls.
pub(super) type TlsStream = tokio_rustls::client::TlsStream<BufReader<TcpStream>>;

pub(super) struct Connector(TlsConnector);

impl Connector {
    pub fn load(options: &Options) -> Result<Self, TlsError> {
        Ok(Self(Trust::new(options).load(false)?.into()))
    }

    pub async fn connect(&self, server: &ServerUrl, stream: TcpStream, read_bytes: usize) -> io::Result<TlsStream> {
        let name =
            ServerName::try_from(server.host.clone()).map_err(|it| io::Error::new(ErrorKind::InvalidInput, it))?;
        self.0.connect(name, BufReader::with_capacity(read_bytes, stream)).await
    }
}

/// Returns the cause and the remedy of a TLS error, if it is one of those that have a known remedy.
pub(crate) fn explain(error: &io::Error) -> Option<Disconnect> {
    let text = match error.get_ref()?.downcast_ref()? {
        Error::InvalidCertificate(why) => format!("the broker's certificate {}", explain_certificate(why)),
        Error::AlertReceived(Alert::CertificateRequired) => {
            "the broker requires a client certificate; give one with its key (--cert and --key)".into()
        }
        Error::AlertReceived(
            alert @ (Alert::UnknownCA
            | Alert::BadCertificate
            | Alert::DecryptError
            | Alert::CertificateExpired
            | Alert::CertificateUnknown
            | Alert::UnsupportedCertificate),
        ) => {
            format!("the broker refused the client certificate ({alert:?}); give a valid one that its client CA signed")
        }
        // This is not reported as a certificate error, because a full broker refuses without TLS, and may have room
        // later.
        Error::InvalidMessage(InvalidMessage::InvalidContentType) => {
            let text = "the answer is not TLS: the broker has no [tls] settings, or too many connections".into();
            return Some(Disconnect::Io { kind: error.kind(), text });
        }
        _ => return None,
    };
    Some(Disconnect::Certificate(text))
}

fn explain_certificate(why: &Invalid) -> String {
    match why {
        Invalid::UnknownIssuer | Invalid::BadSignature => {
            "is not signed by a trusted CA; give the file of the CA that signed it (--ca)".into()
        }
        Invalid::ApplicationVerificationFailure => {
            "does not have the pinned fingerprint; give the one in its log (--fingerprint)".into()
        }
        Invalid::NotValidForName | Invalid::NotValidForNameContext { .. } => {
            format!("is for another name: {why}; connect by a name that is in it, or issue it for this one")
        }
        Invalid::Expired
        | Invalid::ExpiredContext { .. }
        | Invalid::NotValidYet
        | Invalid::NotValidYetContext { .. } => {
            format!("is not valid now: {why}; renew it, or correct this machine's clock")
        }
        _ => format!("cannot be used: {why}; issue it for a server, with a subjectAltName and CA:FALSE"),
    }
}
