//! Opens a connection on a chosen shard of a corecast broker. Choosing the shard is left to the plan.

use anyhow::{Context, Result, bail};
use corecast::message::ConnectionId;

use crate::net::{ClientId, Network};
use crate::protocol::Protocol;

/// With a `seat`, which is a shard and the count of shards, connects until a connection lands there.
pub fn take<P: Protocol>(
    network: &mut Network<P>,
    seat: Option<(usize, usize)>,
    connect: impl Fn(&mut Network<P>) -> Result<ClientId>,
) -> Result<ClientId> {
    let Some((shard, shards)) = seat else { return connect(network) };
    // The shard with the fewest connections gets the next, so the misses stay open until the end.
    let mut misses = Vec::new();
    while misses.len() < 8 * shards {
        let id = connect(network)?;
        network.flush_and_wait(&[id])?;
        let greeting = network.heard.greeting.as_ref();
        let connection = greeting.and_then(|it| it.connection).context("the server gave no connection ID")?;
        if shard_of(connection, shards) == shard {
            misses.into_iter().for_each(|miss| network.close(miss));
            return Ok(id);
        }
        misses.push(id);
    }
    bail!("no connection landed on shard {shard}; use a broker that has no other clients")
}

/// Works out a connection's shard from its ID, since the shards deal out serial numbers in turn, from 1.
fn shard_of(connection: ConnectionId, shards: usize) -> usize {
    let serial = connection.0 as usize & ((1 << ConnectionId::SERIAL_BITS) - 1);
    (serial + shards - 1) % shards
}
