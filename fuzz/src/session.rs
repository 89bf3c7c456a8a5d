//! Whole sessions: three clients say anything to a broker of two shards.

use std::time::Duration;

use corecast::protocol::Protocol;

use crate::cluster::{self, Cluster};
use crate::disk::FakeDisk;
use crate::{script, steps};

const SHARDS: usize = 2;

/// `frame` wraps a step's bytes, by a choice from 0 to 7. `check` panics unless it is given whole, valid frames.
pub fn run(protocol: Protocol, input: &[u8], frame: fn(u8, &[u8]) -> Vec<u8>, check: fn(&[u8])) {
    let disk = FakeDisk::default();
    let mut cluster = Cluster::new(&disk, SHARDS);
    cluster.connect(0, protocol, script::subscriber(protocol, "a"));
    cluster.connect(1, protocol, script::hello(protocol));
    // This one has to shake hands by itself.
    let stranger = cluster.connect(1, protocol, Vec::new());

    for (what, bytes) in steps(input) {
        let (client, choice) = (usize::from(what & 3), what >> 2 & 7);
        cluster.read_bytes = if what & 0x20 == 0 { usize::MAX } else { 3 };
        match (cluster.clients.get_mut(client), choice) {
            (Some(client), _) => client.to_broker.extend(frame(choice, bytes)),
            (None, 0..3) => cluster.clients[usize::from(choice)].is_hung_up = true,
            (None, 3..6) => {
                cluster.clients[usize::from(choice - 3)].to_broker.extend(script::publish(protocol, "a", "b"))
            }
            (None, _) => cluster.wait(Duration::from_millis(100) * bytes.len() as u32),
        }
        if what & 0x40 == 0 {
            cluster.wait(Duration::ZERO);
        }
    }
    cluster.wait(Duration::ZERO);

    // Whatever they did, the broker still serves others.
    let subscriber = cluster.connect(0, Protocol::Nats, script::subscriber(Protocol::Nats, "by.stander"));
    cluster.connect(
        1,
        Protocol::Native,
        [script::hello(Protocol::Native), script::publish(Protocol::Native, "by.stander", "ok")].concat(),
    );
    assert!(cluster.clients[subscriber].from_broker.ends_with(b"\r\nok\r\n"));

    assert!(cluster.hang_up(), "a connection is never released");
    cluster.clients[..=stranger].iter().for_each(|client| check(&client.from_broker));
    cluster::open(&disk, SHARDS).expect("what the broker has stored can be recovered");
}
