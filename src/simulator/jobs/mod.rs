//! These clients check scheduling: that no job fires early or twice, that no retry comes early, and that a key's jobs
//! go to one worker at a time and in order. `single` runs them against one node, and `cluster::jobs` against several.

mod clients;
mod ledger;
mod single;
mod worker;

pub use clients::{Clients, config};
pub use ledger::Clocks;
pub use single::run;
pub use worker::{FAMILY, Stage};
