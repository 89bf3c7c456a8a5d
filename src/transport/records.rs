//! The broker's side of one TLS connection. It uses rustls's unbuffered API, so it holds no buffer while it is idle.

use std::mem;
use std::sync::Arc;

use rustls::server::{ServerConnectionData, UnbufferedServerConnection};
use rustls::unbuffered::{
    ConnectionState, EncodeError, EncodeTlsData, EncryptError, InsufficientSizeError, UnbufferedStatus, WriteTraffic,
};
use rustls::{Error, ServerConfig};

use super::{End, Scratch};

const RECORD_BYTES: usize = 16 * 1024;
/// The most bytes that any cipher adds to a record.
const RECORD_OVERHEAD: usize = 32;
/// The most bytes that may wait in each direction. The largest handshake message and the start of one more record fit.
const MAX_HELD: usize = 96 * 1024;

pub struct Records {
    connection: UnbufferedServerConnection,
    /// The start of an incomplete record or handshake message. rustls keeps offsets into it, so it must be passed again
    /// unchanged.
    partial: Vec<u8>,
    /// Handshake messages and alerts that wait for the socket.
    own: Vec<u8>,
    is_reading: bool,
    is_writing: bool,
}

impl Records {
    pub fn new(config: Arc<ServerConfig>) -> Result<Self, End> {
        let connection = UnbufferedServerConnection::new(config).map_err(|error| explain(&error))?;
        Ok(Self { connection, partial: Vec::new(), own: Vec::new(), is_reading: true, is_writing: true })
    }

    /// Leaves in `scratch.plain` the content of the records that `bytes` completes.
    pub fn receive(&mut self, bytes: &[u8], Scratch { wrapped, plain }: &mut Scratch) -> Option<End> {
        plain.clear();
        if !self.is_reading {
            return None;
        }
        wrapped.clear();
        wrapped.extend_from_slice(&mem::take(&mut self.partial));
        wrapped.extend_from_slice(bytes);
        let end = match self.decrypt(wrapped, plain) {
            Ok(None) => End::Closed,
            Ok(Some(rest)) if rest.len().max(self.own.len()) <= MAX_HELD => {
                self.partial = rest.to_vec();
                return None;
            }
            Ok(Some(_)) => End::Failed("TLS failed: the handshake is too long; use shorter certificate chains".into()),
            Err(error) => {
                self.collect_alert();
                explain(&error)
            }
        };
        self.is_reading = false;
        self.is_writing &= end == End::Closed;
        Some(end)
    }

    /// Decrypts the whole records into `plain`. Returns the rest of `wrapped`, or `None` at the client's close_notify.
    fn decrypt<'a>(&mut self, mut wrapped: &'a mut [u8], plain: &mut Vec<u8>) -> Result<Option<&'a [u8]>, Error> {
        loop {
            let UnbufferedStatus { mut discard, state } = self.connection.process_tls_records(wrapped);
            match state? {
                ConnectionState::ReadTraffic(mut traffic) => {
                    while let Some(record) = traffic.next_record().transpose()? {
                        discard += record.discard;
                        plain.extend_from_slice(record.payload);
                    }
                }
                ConnectionState::EncodeTlsData(mut data) => encode(&mut data, &mut self.own),
                ConnectionState::TransmitTlsData(data) => data.done(),
                ConnectionState::PeerClosed | ConnectionState::Closed => return Ok(None),
                _ => return Ok(Some(&wrapped[discard..])),
            }
            wrapped = &mut wrapped[discard..];
        }
    }

    /// Queues the alert with which rustls tells the client about an error.
    fn collect_alert(&mut self) {
        while self.connection.wants_write()
            && let Ok(ConnectionState::EncodeTlsData(mut data)) = self.connection.process_tls_records(&mut []).state
        {
            encode(&mut data, &mut self.own);
        }
    }

    pub fn held_bytes(&self) -> usize {
        self.partial.len() + self.own.len()
    }

    pub fn has_own_bytes(&self) -> bool {
        !self.own.is_empty()
    }

    pub fn take_own_bytes(&mut self, out: &mut Vec<u8>) {
        out.extend_from_slice(&mem::take(&mut self.own));
    }

    pub fn encrypt(&mut self, bytes: &[u8], out: &mut Vec<u8>) -> bool {
        // Records must leave in the order in which they were made.
        self.take_own_bytes(out);
        let room = bytes.len() + bytes.len().div_ceil(RECORD_BYTES) * RECORD_OVERHEAD;
        self.write(room, out, |traffic, space| traffic.encrypt(bytes, space))
    }

    /// Adds the records for `bytes` to its own bytes.
    pub fn encrypt_as_own(&mut self, bytes: &[u8]) {
        let mut own = Vec::new();
        self.encrypt(bytes, &mut own);
        self.own = own;
    }

    /// Adds close_notify to its own bytes, once. Later input is ignored.
    pub fn close(&mut self) {
        let mut own = mem::take(&mut self.own);
        self.write(RECORD_OVERHEAD, &mut own, |traffic, space| traffic.queue_close_notify(space));
        (self.own, self.is_writing) = (own, false);
        (self.partial, self.is_reading) = (Vec::new(), false);
    }

    /// Appends what `put` writes, and uses `room` as a first guess at its size. After a failure, nothing more is
    /// written.
    fn write(
        &mut self,
        mut room: usize,
        out: &mut Vec<u8>,
        put: impl Fn(&mut WriteTraffic<'_, ServerConnectionData>, &mut [u8]) -> Result<usize, EncryptError>,
    ) -> bool {
        // `receive` has consumed every whole record, so this call consumes no input.
        if self.is_writing
            && let Ok(ConnectionState::WriteTraffic(mut traffic)) =
                self.connection.process_tls_records(&mut self.partial).state
        {
            let start = out.len();
            loop {
                out.resize(start + room, 0);
                let written = put(&mut traffic, &mut out[start..]);
                out.truncate(start + written.as_ref().map_or(0, |len| *len));
                match written {
                    Ok(_) => return true,
                    Err(EncryptError::InsufficientSize(InsufficientSizeError { required_size })) => {
                        room = required_size
                    }
                    Err(EncryptError::EncryptExhausted) => break,
                }
            }
        }
        self.is_writing = false;
        false
    }
}

fn encode(data: &mut EncodeTlsData<'_, ServerConnectionData>, out: &mut Vec<u8>) {
    if let Err(EncodeError::InsufficientSize(InsufficientSizeError { required_size })) = data.encode(&mut []) {
        let start = out.len();
        out.resize(start + required_size, 0);
        data.encode(&mut out[start..]).expect("it has the room that it asked for");
    }
}

fn explain(error: &Error) -> End {
    let remedy = match error {
        Error::NoCertificatesPresented | Error::InvalidCertificate(_) => {
            "give the client a valid certificate that tls.client_ca signed"
        }
        Error::AlertReceived(_) => {
            "check that the client trusts the broker's certificate, and uses a name that is in it"
        }
        Error::PeerIncompatible(_) => "the client needs TLS 1.2 or 1.3, with ECDHE and AES-GCM or ChaCha20",
        _ => "check the client's TLS settings, and any proxy on the way",
    };
    End::Failed(format!("TLS failed: {error}; {remedy}"))
}
