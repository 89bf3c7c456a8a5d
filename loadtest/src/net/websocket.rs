//! Adds WebSocket's handshake and frames to a socket. Reading and writing the socket is left to `socket`.

use std::io::{self, ErrorKind};

use anyhow::Result;
use corecast::transport::websocket::{Dial, Ending, Frames, Role};

/// What to ask a server for.
#[derive(Clone)]
pub struct Upgrade {
    /// The server's `host:port`, for the Host header.
    pub authority: String,
    pub path: &'static str,
}

pub struct WebSocket(Box<Frames>);

impl Upgrade {
    /// Shakes hands through `exchange`, which sends bytes and then waits for some. It also returns the data that came
    /// behind the handshake.
    pub fn connect(&self, mut exchange: impl FnMut(&[u8]) -> Result<Vec<u8>>) -> Result<(WebSocket, Vec<u8>)> {
        let (mut dial, mut request) = Dial::new(&self.authority, self.path);
        let mut early = loop {
            if let Some(early) = dial.receive(&exchange(&std::mem::take(&mut request))?)? {
                break early;
            }
        };
        let mut websocket = WebSocket(Box::new(Frames::new(Role::Client)));
        let len = websocket.unwrap(&mut early)?;
        early.truncate(len);
        Ok((websocket, early))
    }
}

impl WebSocket {
    /// The frames for `bytes`, behind any pongs that are due.
    pub fn wrap(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut frames = self.0.take_own_bytes();
        if !bytes.is_empty() {
            self.0.wrap(bytes, &mut frames);
        }
        frames
    }

    /// Moves the data in `bytes` to the front, and gives its length. A server ends the stream after its close frame.
    pub fn unwrap(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let len = self.0.receive(bytes);
        match self.0.ending() {
            Some(Ending::Failed(fault)) => Err(io::Error::new(ErrorKind::InvalidData, fault)),
            _ => Ok(len),
        }
    }
}
