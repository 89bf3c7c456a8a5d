//! A handshake in which the client has to wait for the server between steps.

use std::collections::VecDeque;

/// The steps that are still to be sent.
#[derive(Clone, Default)]
pub struct Handshake(VecDeque<Vec<u8>>);

impl Handshake {
    pub fn new(steps: Vec<Vec<u8>>) -> Self {
        Self(steps.into())
    }

    /// Queues `bytes` behind the last step. Returns false if that step has been sent, so that the caller can send them
    /// at once.
    pub fn hold(&mut self, bytes: &[u8]) -> bool {
        self.0.back_mut().map(|last| last.extend_from_slice(bytes)).is_some()
    }

    /// Appends the next step to `out`, if there is one.
    pub fn proceed(&mut self, out: &mut Vec<u8>) {
        out.extend(self.0.pop_front().unwrap_or_default());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_said_meanwhile_follows_the_last_step() {
        let (mut handshake, mut out) = (Handshake::new(vec![b"a".into(), b"b".into()]), Vec::new());
        assert!(handshake.hold(b"1"));
        handshake.proceed(&mut out);
        assert_eq!(out, b"a");
        assert!(handshake.hold(b"2"));
        handshake.proceed(&mut out);
        assert!(!handshake.hold(b"3"));
        assert_eq!(out, b"ab12");
    }
}
