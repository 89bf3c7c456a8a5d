//! corecast is a thread-per-core message broker for high-throughput feeds.
//!
//! The public API is the `client` module and the [`address`] types that it takes. The hidden modules are the
//! broker's own, exported for its benchmarks and load generator, and may change in any release.

#[cfg(feature = "server")]
#[doc(hidden)]
pub mod access;
pub mod address;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod backoffice;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod broker;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod catalog;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "client")]
pub mod client;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod cluster;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod config;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod connections;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod context;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod data_dir;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod log;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod mesh;
#[doc(hidden)]
pub mod message;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod partition;
#[cfg(feature = "server")]
mod patience;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod peering;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod placement;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod protocol;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod routing;
#[cfg(feature = "server")]
mod sabotage;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod session;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod shard;
#[cfg(all(test, feature = "client", feature = "server"))]
mod simulator;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod time;
#[cfg(feature = "pem")]
#[doc(hidden)]
pub mod transport;
#[doc(hidden)]
pub mod wire;

/// Property tests try the same cases on every run, unless `PROPTEST_RNG_SEED` asks for others.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    let mut config = Config { failure_persistence: None, ..Config::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(7400);
    }
    config
}
