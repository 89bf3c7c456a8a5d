//! A wire owns the bytes that are under way on one simulated connection.

use fastrand::Rng;

#[derive(Default)]
pub struct Wire {
    pub to_broker: Vec<u8>,
    pub to_client: Vec<u8>,
    /// The broker finds the connection ended once it has read the rest.
    pub is_hung_up: bool,
    /// The client finds the connection ended once it has read the rest.
    pub is_closed: bool,
    /// Only a node of a cluster may turn its client away as unavailable.
    pub is_to_cluster: bool,
}

/// It holds every connection of a run, including those that have ended.
pub type Wires = Vec<Wire>;

impl Wire {
    /// Breaks the connection. What the client has sent may still arrive, and the broker may not notice for a long time.
    pub fn cut(&mut self, rng: &mut Rng) {
        self.to_broker = take_some(&mut self.to_broker, rng);
        self.is_hung_up = rng.bool();
    }
}

/// Takes all the bytes, or sometimes only the first ones, as a read from a socket does.
pub fn take_some(bytes: &mut Vec<u8>, rng: &mut Rng) -> Vec<u8> {
    let len = if bytes.is_empty() || rng.u8(..4) > 0 { bytes.len() } else { rng.usize(1..=bytes.len()) };
    let rest = bytes.split_off(len);
    std::mem::replace(bytes, rest)
}
