//! What the load generator needs of a protocol in which the server keeps messages until they are acknowledged.

use anyhow::Result;
use clap::{Args, ValueEnum, value_parser};
use serde::Serialize;

use super::{Protocol, Template};
use crate::login::Login;

/// Where the server keeps a run's messages.
#[derive(Clone)]
pub struct Backlog {
    pub name: String,
    pub kind: Kind,
    pub queue_type: QueueType,
    pub consumers: u32,
    /// How many messages each consumer may hold unacknowledged.
    pub prefetch: u32,
    /// Whether JetStream's consumer is a pull consumer. The other protocols have no such choice.
    pub pulls: bool,
    pub placement: Placement,
}

/// Where a cluster is to keep JetStream's stream. In the other protocols that is left to the server.
#[derive(Args, Clone, Default, Serialize)]
pub struct Placement {
    /// On nats://, ask for this many copies of the stream, and check that they are there
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=5))]
    pub replicas: Option<u8>,
    /// On nats://, have the node with this server_name lead the stream, and check that it does
    #[arg(long, value_name = "NAME", requires = "replicas")]
    pub leader: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A durable subscription to persistent messages.
    Durable,
    Queue {
        persistent: bool,
    },
}

/// The `x-queue-type` of an AMQP queue. The other protocols have no such choice.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum QueueType {
    Quorum,
    Classic,
}

impl Backlog {
    /// Returns the backlog's subject. Its first word is not that of the transient scenarios, whose messages would wait
    /// behind these.
    pub fn subject(&self) -> String {
        format!("kept.{}", self.name)
    }

    pub fn is_persistent(&self) -> bool {
        self.kind != Kind::Queue { persistent: false }
    }
}

#[derive(Clone, Copy)]
pub enum Request {
    /// Makes the backlog, with nobody consuming.
    Create,
    /// Asks whether it has its [`Placement`].
    Locate,
    /// Asks its leader to hand over to the one that its [`Placement`] names.
    HandOver,
    /// Makes this connection one of its consumers.
    Consume,
    /// Readies a consumer for closing, where a flush does not make its acknowledgements safe.
    Leave,
    /// Asks how many messages it holds, delivered or not; AMQP counts only those that are not.
    Count,
    Remove,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Event<'a> {
    /// `count` publishes in a row are acknowledged, from the number `first`.
    Stored { first: u64, count: u64 },
    /// The payload of a message from the backlog.
    Delivery(&'a [u8]),
    /// Part of the answer to a step of a request, which may say how many messages the backlog holds.
    Answer { holds: Option<u64>, is_last: bool },
    /// The whole answer to [`Request::Locate`].
    Located { is_misplaced: bool },
}

pub trait Keeping: Protocol {
    /// What a connection remembers of the events that it has taken.
    type Receipts: Default;

    /// Writes the first bytes of a connection, in place of [`Protocol::hello`].
    fn introduce(login: &Login, out: &mut Vec<u8>);

    /// The steps of a request; none if it does not apply. Each is sent once the one before has had its answer.
    fn request(request: Request, backlog: &Backlog) -> Vec<Vec<u8>>;

    /// A frame that publishes `size` zeros, and asks for [`Event::Stored`].
    fn store(backlog: &Backlog, size: usize) -> Template;

    /// Numbers a copy of the frame from [`Self::store`], from 1. All publishes before `floor` have been acknowledged.
    fn number(frame: &mut [u8], payload_at: usize, number: u64, floor: u64);

    /// Takes the next frame if it is a whole event. A delivery adds to `receipts`. A refusal is an error, here or
    /// in [`Protocol::take_notice`].
    fn take_event<'a>(
        input: &mut &'a [u8],
        backlog: &Backlog,
        receipts: &mut Self::Receipts,
    ) -> Result<Option<Event<'a>>>;

    /// Acknowledges the deliveries that have added to `receipts` since the last call.
    fn acknowledge(receipts: &mut Self::Receipts, out: &mut Vec<u8>);
}
