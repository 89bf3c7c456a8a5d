//! The store owns what a partition keeps for later: its backlogs, streams and last values, what it remembers of
//! producers, and on the controller's shard the stored catalog. Who gets a message, and when, is left to the rest of
//! `partition`.
//!
//! Every change is a [`Record`], and only `State::apply` carries one out, both live and in recovery.

mod backlog;
mod backlogs;
mod bodies;
mod changes;
mod checkpoint;
pub mod files;
pub mod filing;
mod held;
mod id;
mod jobs;
mod key_order;
mod keys;
mod last_values;
mod producers;
mod reclaim;
mod record;
mod recover;
pub mod replicated;
mod resident;
mod saving;
mod split_map;
mod state;
pub mod streams;
mod timeline;
mod timetable;

pub use backlog::{Backlog, BacklogKey, Cause, Purpose, REJECTED};
pub use backlogs::Taken;
pub use changes::{Arrival, Settings, Store};
pub use checkpoint::Checkpoint;
pub use jobs::{Done, Job};
pub use key_order::KeyOrder;
pub use keys::Sighting;
pub use reclaim::Reclaimer;
pub use record::{Holder, Kept, Record, name_of};
pub use saving::Saving;
pub use timetable::Timetable;
