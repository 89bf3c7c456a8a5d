//! The broker's side of one WebSocket connection, from the request to the close frame.

use std::mem;

use super::request::{Accepted, check_request};
use super::{Ending, Frames, MAX_HEAD_BYTES, Refusal, Role, Route};
use crate::config::Origins;
use crate::transport::End;

pub struct Server {
    stage: Stage,
    /// The HTTP response, while it waits for room in the socket.
    response: Vec<u8>,
    route: Option<Route>,
}

enum Stage {
    Request { origins: Origins, partial: Vec<u8> },
    Open(Frames),
    Refused,
}

impl Server {
    pub fn new(origins: Origins) -> Self {
        Self { stage: Stage::Request { origins, partial: Vec::new() }, response: Vec::new(), route: None }
    }

    /// Replaces `bytes` with the data that they carry.
    pub fn receive(&mut self, bytes: &mut Vec<u8>) -> Option<End> {
        if let Err(refusal) = self.read_request(bytes) {
            self.refuse(&refusal);
            bytes.clear();
            return Some(End::Failed(format!("WebSocket refused: {refusal}")));
        }
        let frames = match &mut self.stage {
            Stage::Open(frames) if frames.ending().is_none() => frames,
            _ => {
                bytes.clear();
                return None;
            }
        };
        let len = frames.receive(bytes);
        bytes.truncate(len);
        Some(match frames.ending()? {
            Ending::Closed(_) => End::Closed,
            Ending::Failed(fault) => End::Failed(format!("WebSocket failed: {fault}")),
        })
    }

    /// Gathers the HTTP request. If it ends within `bytes`, only the bytes after it are left there.
    fn read_request(&mut self, bytes: &mut Vec<u8>) -> Result<(), Refusal> {
        let Stage::Request { origins, partial } = &mut self.stage else { return Ok(()) };
        let before = partial.len();
        partial.extend_from_slice(&bytes[..bytes.len().min(MAX_HEAD_BYTES - before)]);
        // A request that comes byte by byte is not parsed again for each.
        if (before == 0 || partial.len() == MAX_HEAD_BYTES || partial[before..].contains(&b'\n'))
            && let Some(Accepted { route, response, len }) = check_request(partial, origins)?
        {
            bytes.drain(..len - before);
            *self = Self { stage: Stage::Open(Frames::new(Role::Server)), response, route: Some(route) };
        }
        Ok(())
    }

    pub fn refuse(&mut self, refusal: &Refusal) {
        (self.stage, self.response) = (Stage::Refused, refusal.response());
    }

    /// Returns the protocol that the request has asked for, the first time that it is called after the handshake.
    pub fn take_route(&mut self) -> Option<Route> {
        self.route.take()
    }

    /// Whether data may be sent.
    pub fn is_open(&self) -> bool {
        matches!(&self.stage, Stage::Open(frames) if !frames.is_closed())
    }

    pub fn held_bytes(&self) -> usize {
        self.response.capacity()
            + match &self.stage {
                Stage::Request { partial, .. } => partial.capacity(),
                Stage::Open(frames) => frames.held_bytes(),
                Stage::Refused => 0,
            }
    }

    pub fn has_own_bytes(&self) -> bool {
        !self.response.is_empty() || matches!(&self.stage, Stage::Open(frames) if frames.has_own_bytes())
    }

    pub fn take_own_bytes(&mut self) -> Vec<u8> {
        let mut bytes = mem::take(&mut self.response);
        if let Stage::Open(frames) = &mut self.stage {
            bytes.extend(frames.take_own_bytes());
        }
        bytes
    }

    pub fn close(&mut self) {
        match &mut self.stage {
            Stage::Open(frames) => frames.close(),
            stage => *stage = Stage::Refused,
        }
    }
}
