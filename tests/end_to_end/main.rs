//! The real binary, over real sockets.

mod amqp;
mod cli;
mod cli_delivery;
mod client;
mod clients;
mod congestion;
mod damage;
mod durables;
mod fixture;
mod full_disk;
mod harness;
mod kill;
mod last_values;
mod memory;
mod nats;
mod nats_congestion;
mod nats_delivery;
mod policies;
mod protocol;
mod queues;
mod raw;
mod serve;
mod storage;
mod tool;
