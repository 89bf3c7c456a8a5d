//! Remembers the connections that have lately ended, so that an operator can see why.

use std::collections::VecDeque;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::origin::Origin;
use crate::message::ConnectionId;
use crate::time::Time;
use crate::wire::native::CloseReason;

/// How many connections a shard remembers of those that it has closed, and again of those that have left.
const REMEMBERED: usize = 200;

#[derive(Serialize, Deserialize)]
pub struct Departure {
    pub id: ConnectionId,
    pub name: Option<Arc<str>>,
    /// The user's name, which is empty if the client never logged in.
    pub user: Arc<str>,
    pub origin: Origin,
    pub at: Time,
    /// Why the broker closed the connection, or `None` if the client did.
    pub reason: Option<CloseReason>,
    pub text: String,
    pub missed: u64,
}

/// Connections that the broker closed have a list of their own, so that clients that come and go do not push them out.
#[derive(Default)]
pub struct Departures([VecDeque<Arc<Departure>>; 2]);

impl Departures {
    pub fn note(&mut self, departure: Departure) {
        let list = &mut self.0[usize::from(departure.reason.is_some())];
        list.truncate(REMEMBERED - 1);
        list.push_front(Arc::new(departure));
    }

    pub fn list(&self) -> Vec<Arc<Departure>> {
        self.0.iter().flatten().cloned().collect()
    }
}
