//! Tests the core on the real turn, with sockets, mesh and disk in memory. The tests choose when time passes and when
//! each batch arrives.

mod amqp;
mod cluster;
mod credit;
mod delivery;
#[allow(dead_code, reason = "this disk never fails")]
#[path = "../../src/simulator/disk.rs"]
mod disk;
mod limits;
mod order;
mod peer;
mod peers;
mod rig;
mod script;
mod sessions;
mod stream_workers;

use corecast::log;
