//! The real binary, over real sockets.

mod cli;
mod client;
mod harness;
mod protocol;
mod raw;
mod serve;
