//! Tests of how much QUIC connections can make the broker hold. Their packets pass in memory, on a clock that jumps.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use quinn_proto::crypto::rustls::QuicClientConfig;
use quinn_proto::{ClientConfig, DatagramEvent, Endpoint};

use super::{FAR, Plain, tls_with};
use crate::transport::pin;
use crate::transport::quic::{ALPN, BASE_BYTES, Link, Pools, WINDOW_BYTES, server, transport_config};

const ADDRESS: SocketAddr = SocketAddr::new(FAR, 7400);
const CLIENT: usize = 0;
const BROKER: usize = 1;
const CONNECTIONS: usize = 6;
const POOL_BYTES: usize = 256 * 1024;
/// The most that the connections may hold together in one kind of buffer.
const LIMIT: usize = POOL_BYTES + CONNECTIONS * BASE_BYTES;
const STEP: [u8; 4096] = [0; 4096];

/// Both ends of one connection, indexed by [`CLIENT`] and [`BROKER`].
struct Ends {
    endpoints: [Endpoint; 2],
    links: [Link; 2],
    now: Instant,
}

impl Ends {
    fn connect(pools: &Pools) -> Self {
        let mut tls = Arc::unwrap_or_clone(pin::client_config(None, None).unwrap());
        tls.alpn_protocols = vec![ALPN.into()];
        let mut config = ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls).unwrap()));
        config.transport_config(Arc::new(transport_config(WINDOW_BYTES, 0)));
        let mut client = Endpoint::new(Arc::default(), None, false, None);
        let mut broker = server::endpoint(server::config(&tls_with(Plain::Never)), &[0; 32], 0, 1);

        let (now, mut packet, mut unused) = (Instant::now(), Vec::new(), Vec::new());
        let (_, mut dialed) = client.connect(now, config, ADDRESS, "broker").unwrap();
        assert!(dialed.poll_transmit(now, 1, &mut packet).is_some());
        let event = broker.handle(now, ADDRESS, None, None, packet[..].into(), &mut unused);
        let Some(DatagramEvent::NewConnection(incoming)) = event else { panic!("the first packet opens a connection") };
        let (_, accepted) = broker.accept(incoming, now, &mut unused, None).unwrap();
        let links = [Link::new(dialed, WINDOW_BYTES, &Pools::unlimited()), Link::new(accepted, WINDOW_BYTES, pools)];
        let mut ends = Self { endpoints: [client, broker], links, now };
        // The broker learns of the stream from the client's first bytes.
        ends.links[CLIENT].send(now, &STEP);
        (0..10).for_each(|_| ends.exchange_packets());
        assert_eq!(ends.read(BROKER), STEP.len());
        ends
    }

    fn exchange_packets(&mut self) {
        self.now += Duration::from_millis(1);
        for (from, to) in [(CLIENT, BROKER), (BROKER, CLIENT)] {
            let mut packet = Vec::new();
            self.links[from].expire(self.now);
            while self.links[from].transmit(self.now, 1, &mut packet).is_some() {
                let event = self.endpoints[to].handle(self.now, ADDRESS, None, None, packet[..].into(), &mut vec![]);
                if let Some(DatagramEvent::ConnectionEvent(_, event)) = event {
                    self.links[to].connection.handle_event(event);
                }
                packet.clear();
            }
            self.links[to].poll();
        }
    }

    /// Sends until QUIC takes no more. Returns the bytes of the whole steps that it has taken.
    fn fill(&mut self, side: usize) -> usize {
        let (link, mut sent) = (&mut self.links[side], 0_usize);
        link.push();
        while !link.is_backed_up() {
            link.send(self.now, &STEP);
            sent += STEP.len();
        }
        sent.saturating_sub(STEP.len())
    }

    fn read(&mut self, side: usize) -> usize {
        let mut bytes = Vec::new();
        self.links[side].read(usize::MAX, &mut bytes).unwrap();
        if side == BROKER {
            self.links[side].tune_receive_window(self.now);
        }
        bytes.len()
    }

    /// Sends at full speed for long enough that the windows grow as far as they may.
    fn warm_up(&mut self, from: usize, to: usize) {
        let mut received = 0;
        while received < WINDOW_BYTES as usize {
            self.fill(from);
            self.exchange_packets();
            received += self.read(to);
        }
    }
}

/// Stalls some connections one after the other, and adds up what `stall` finds that the broker holds for each.
fn held_in_all(pools: &Pools, stall: fn(&mut Ends) -> usize) -> usize {
    let mut connections = Vec::from_iter((0..CONNECTIONS).map(|_| Ends::connect(pools)));
    connections.iter_mut().map(stall).sum()
}

/// Checks that the pool is used and not exceeded, that closing refills it, and that it is the pool which limits.
fn assert_is_pooled(stall: fn(&mut Ends) -> usize) {
    let pools = Pools::default();
    pools.limit(16 * POOL_BYTES);
    for _ in 0..2 {
        let held = held_in_all(&pools, stall);
        assert!((LIMIT - POOL_BYTES / 2..=LIMIT).contains(&held), "{held} bytes are held");
    }
    assert!(held_in_all(&Pools::unlimited(), stall) > LIMIT);
}

#[test]
fn clients_that_stop_acknowledging_hold_no_more_than_the_pool() {
    assert_is_pooled(|ends| {
        ends.warm_up(BROKER, CLIENT);
        (0..50).for_each(|_| ends.exchange_packets());
        ends.fill(BROKER)
    });
}

#[test]
fn clients_that_are_not_read_hold_no_more_than_the_pool() {
    assert_is_pooled(|ends| {
        ends.warm_up(CLIENT, BROKER);
        for _ in 0..50 {
            ends.fill(CLIENT);
            ends.exchange_packets();
        }
        ends.read(BROKER)
    });
}
