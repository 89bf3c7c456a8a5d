//! The native protocol over QUIC, for both ends. It owns no socket and reads no clock, and leaves QUIC itself to
//! quinn-proto.

mod buffers;
mod link;
#[cfg(feature = "server")]
pub mod server;

use std::time::Duration;

pub use buffers::{BASE_BYTES, Pools};
pub use link::{End, Link};
use quinn_proto::{AckFrequencyConfig, TransportConfig, VarInt};

pub const ALPN: &[u8] = b"corecast";
/// The most unread bytes that one end accepts on the stream, and again in datagrams.
pub const WINDOW_BYTES: u32 = 1024 * 1024;
/// The most packets in one send, if the kernel has segmentation offload.
pub const MAX_SEGMENTS: usize = 32;
/// The socket buffer that is asked of the kernel for each direction. It may grant less.
pub const SOCKET_BYTES: usize = 4 * 1024 * 1024;
/// The most that may wait unsent in QUIC. The rest waits in the outbox, where QoS, priority and `latest` act.
const UNSENT_BYTES: usize = 32 * 1024;

/// Returns the settings that both ends use. `streams` is how many streams the peer may open.
pub fn transport_config(window: u32, streams: u8) -> TransportConfig {
    // A probe for a lost packet waits for this on top of the round trip, and the usual 25 ms would dwarf a LAN's.
    let mut acks = AckFrequencyConfig::default();
    acks.max_ack_delay(Some(Duration::from_millis(2)));
    let mut config = TransportConfig::default();
    config
        .max_concurrent_bidi_streams(streams.into())
        .max_concurrent_uni_streams(VarInt::from_u32(0))
        .stream_receive_window(window.into())
        .datagram_receive_buffer_size(Some(window as usize))
        .datagram_send_buffer_size(UNSENT_BYTES)
        .ack_frequency_config(Some(acks))
        .initial_rtt(Duration::from_millis(100))
        // QUIC has no idle timeout, because heartbeats detect a dead peer, as they do over TCP.
        .max_idle_timeout(None);
    config
}
