//! AMQP 0-9-1, through lapin, and through a bare socket where lapin cannot send or show something.

mod alarm;
mod bad_input;
mod bridge;
mod confirms;
mod connections;
mod consumers;
mod content;
mod dead_letters;
mod fixture;
pub mod peer;
mod queues;
mod recovery;
mod routing;
mod scheduling;
mod socket;
mod stream_queues;
mod transactions;
