//! Holds the state that a connection's channels share. Each channel's own state is in `channel`.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use super::exchanges::Exchanges;
use super::outbound::Outbound;
use super::rights::Rights;
use super::routes::HostKey;
use super::scheduling::Hold;
use crate::catalog::DurableId;
use crate::placement::ShardId;

#[derive(Default)]
pub struct Shared {
    pub host: HostKey,
    pub host_name: Arc<str>,
    pub exchanges: Rc<Exchanges>,
    /// The queues that the current message goes to, in the order of their owners.
    pub queues: Vec<(ShardId, DurableId)>,
    /// How the current message waits, if it is to be routed later.
    pub hold: Option<Hold>,
    pub rights: Rights,
    pub outbound: Rc<RefCell<Outbound>>,
    /// Counts the subscriptions and the names that the broker has made up.
    pub serial: u64,
    /// Counts the publishes that are to be confirmed.
    pub published: u64,
    /// How far the current method has come, since it may be handled in several calls.
    pub progress: Progress,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Progress {
    #[default]
    Fresh,
    /// The subscription with this number waits for its queue's owner.
    Subscribing(u64),
    /// It settles the deliveries up to this tag, a step at a time.
    Settling(u64),
    /// It has had its effect, and is answered after another flush.
    Applied,
}
