//! AMQP 0-9-1, through lapin, and through a bare socket where lapin cannot send or show something.

mod peer;
mod recovery;
mod socket;
