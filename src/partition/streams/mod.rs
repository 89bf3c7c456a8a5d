//! Serves the streams that a partition owns: it appends to them, applies their retention, answers requests about them,
//! and gives their messages to consumers and to other streams.
//!
//! What is stored is left to `store::streams`, and what a stream's settings may be to the catalog.

mod acks;
mod agenda;
mod answers;
mod append;
mod back_off;
mod batch;
mod call;
mod consumer;
mod consumers;
mod copy;
mod dead_letters;
mod deliver;
mod filing;
mod firing;
mod handover;
mod headers;
mod latest;
mod order;
mod origin;
mod owner;
mod peers;
mod pulls;
mod receiver;
mod removal;
mod requests;
mod retention;
mod schedules;
mod settling;
mod stream;

pub use owner::Streams;
pub use stream::Pause;
