//! The real binary, over real sockets.

mod cli;
mod client;
mod harness;
mod nats;
mod protocol;
mod raw;
mod serve;
