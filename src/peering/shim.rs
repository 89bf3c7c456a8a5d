//! Gives the calls that the shards do not have yet.

use std::sync::Arc;

use tokio::sync::watch;

use crate::catalog::{NodeId, Roster};
use crate::shard::Controls;

pub trait Shim {
    fn set_roster(&self, _: Arc<Roster>) {}

    fn rosters(&self) -> watch::Receiver<Arc<Roster>> {
        watch::channel(Arc::default()).1
    }

    fn set_urls(&self, _: NodeId, _: Vec<String>) {}

    fn is_serving(&self) -> bool {
        false
    }
}

impl Shim for Controls {}
