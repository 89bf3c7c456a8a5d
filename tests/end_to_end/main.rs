//! The real binary, over real sockets.

mod harness;
mod protocol;
mod raw;
mod serve;
