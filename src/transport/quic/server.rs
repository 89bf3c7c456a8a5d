//! The broker's QUIC settings, and the connection IDs by which a packet finds its shard.

use std::sync::Arc;
use std::time::Duration;

use quinn_proto::crypto::rustls::QuicServerConfig;
use quinn_proto::{ConnectionId, ConnectionIdGenerator, Endpoint, EndpointConfig, InvalidCid, ServerConfig};
use ring::hmac;
use ring::rand::{SystemRandom, generate};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{ALPN, BASE_BYTES, WINDOW_BYTES, transport_config};
use crate::transport::tls::Tls;

/// The key for stateless resets. It outlasts a restart, so that the broker can prove to its old clients that their
/// connections are gone.
pub type ResetKey = [u8; 32];

pub fn config(tls: &Tls) -> Arc<ServerConfig> {
    let mut tls = Arc::unwrap_or_clone(tls.server_config());
    tls.alpn_protocols = vec![ALPN.into()];
    let crypto = QuicServerConfig::try_from(tls).expect("ring has the cipher that QUIC starts with");
    let mut config = ServerConfig::with_crypto(Arc::new(crypto));
    let mut transport = transport_config(WINDOW_BYTES, 1);
    // The stream's window is fixed by the handshake, so it is the connection's window that grows with a lease.
    transport.receive_window((BASE_BYTES as u32).into());
    config.transport_config(Arc::new(transport));
    Arc::new(config)
}

pub fn endpoint(config: Arc<ServerConfig>, key: &ResetKey, shard: usize, shards: usize) -> Endpoint {
    let key = hmac::Key::new(hmac::HMAC_SHA256, key);
    let seed = u64::from_le_bytes(*hmac::sign(&key, b"check").as_ref().first_chunk().expect("a hash is 32 bytes"));
    let ids = Ids { shard, shards, seed };
    let mut settings = EndpointConfig::new(Arc::new(key));
    // After a restart every client needs a reset, so their rate is not limited. That is safe because a reset is smaller
    // than the packet that it answers, and stray packets get none.
    settings.cid_generator(move || Box::new(ids)).min_reset_interval(Duration::ZERO);
    Endpoint::new(Arc::new(settings), Some(config), true, None)
}

/// Generates connection IDs whose first byte names the shard, so that the kernel can route packets by it:
///
/// ```text
/// shard u8 | 7 random bytes | check u32
/// ```
#[derive(Clone, Copy)]
struct Ids {
    shard: usize,
    shards: usize,
    seed: u64,
}

impl Ids {
    /// Computes the check that tells this broker's IDs from noise. It need not be secure, since packets are
    /// authenticated by their keys.
    fn check(&self, front: &[u8]) -> [u8; 4] {
        (xxh3_64_with_seed(front, self.seed) as u32).to_le_bytes()
    }
}

impl ConnectionIdGenerator for Ids {
    fn generate_cid(&mut self) -> ConnectionId {
        let mut front: [u8; 8] = generate(&SystemRandom::new()).expect("the kernel gives random bytes").expose();
        front[0] = self.shard as u8;
        ConnectionId::new(&[&front[..], &self.check(&front)].concat())
    }

    /// Accepts only this shard's IDs, since no other shard may reset a connection that would be this one's.
    fn validate(&self, id: &ConnectionId) -> Result<(), InvalidCid> {
        let (front, check) = id.split_at_checked(8).ok_or(InvalidCid)?;
        let is_own = usize::from(front[0]) % self.shards == self.shard && check == self.check(front);
        is_own.then_some(()).ok_or(InvalidCid)
    }

    fn cid_len(&self) -> usize {
        12
    }

    fn cid_lifetime(&self) -> Option<Duration> {
        None
    }
}
