//! Sessions own the life of a shard's connections, from accept to close, and the [`turn`] that drives the shard.
//!
//! They own no socket and read no clock. What a connection's frames mean is left to `protocol`.

mod closing;
mod departures;
mod origin;
mod sessions;
mod stats;
mod transport;
mod turn;

pub use departures::Departure;
pub use origin::Origin;
pub use sessions::{Action, Phase, Sessions};
pub use stats::{ConnectionRow, list_subscriptions};
pub use turn::{Io, start_actions, turn};
