//! The part of the catalog that AMQP clients declare: exchanges, named queues and bindings, and what their arguments
//! and policies mean. The rest of the broker sees only a queue's `QueueConfig`.

mod arguments;
mod definition;
mod handover;
mod hash_arguments;
mod policies;
mod stream_arguments;
mod topology;

pub use arguments::{Matching, QUEUE_ARGUMENTS, declared_config, give_default_type, read_arguments, read_timeout};
pub use definition::{Binding, Definition, Destination, Exchange, ExchangeKind, Queue, Resource};
pub use handover::bindings_to_hand_over;
pub use hash_arguments::{HashOn, read_weight};
pub use policies::{Position, QueuePolicies};
pub use stream_arguments::{ReadFilter, ReadFrom, read_age};
pub use topology::Topology;
