//! Lists a shard's open connections for operators. Formatting them is left to the HTTP API.

use std::net::SocketAddr;
use std::sync::Arc;

use super::sessions::{Sessions, Stage};
use crate::broker::Admin;
use crate::connections::SubscriptionRow;
use crate::connections::{ConnectionState, Slot};
use crate::context::{PART, Part};
use crate::protocol::Protocol;
use crate::time::Time;
use crate::transport::Carrier;

pub struct ConnectionRow {
    pub state: ConnectionState,
    pub name: Option<Arc<str>>,
    pub address: SocketAddr,
    pub protocol: Protocol,
    pub carrier: Carrier,
    pub connected_at: Time,
    /// The broker has told it to wait, so its socket is not being read.
    pub is_blocked: bool,
}

impl ConnectionRow {
    pub fn of(sessions: &mut Sessions, slot: Slot) -> Option<Self> {
        let session = sessions.sessions.get(slot.index())?.as_ref().filter(|session| session.stage == Stage::Open)?;
        Some(Self {
            name: sessions.name_of(slot),
            state: Admin(&mut sessions.broker).connection_state(slot),
            address: session.address,
            protocol: session.protocol,
            carrier: session.carrier,
            connected_at: session.connected_at,
            is_blocked: session.waiting,
        })
    }

    /// With `only_behind`, it lists just the connections that have something unsent.
    pub fn list(sessions: &mut Sessions, from: usize, only_behind: bool) -> Part<Self> {
        let (mut rows, mut effort) = (Vec::new(), 0);
        for index in from..sessions.sessions.len() {
            if effort >= PART {
                return Part { rows, next: Some(index) };
            }
            let slot = Slot(index as u32);
            let is_wanted = sessions.sessions[index].is_some() && !(only_behind && sessions.outbox(slot).is_idle());
            let row = is_wanted.then(|| Self::of(sessions, slot)).flatten();
            effort += 1 + row.as_ref().map_or(0, |row| row.state.subscriptions / 4);
            rows.extend(row);
        }
        Part { rows, next: None }
    }
}

/// Lists some of the subscriptions, each with the name that its client has given itself.
pub fn list_subscriptions(sessions: &mut Sessions, from: usize) -> Part<(SubscriptionRow, Option<Arc<str>>)> {
    let Part { rows, next } = sessions.admin().list_subscriptions(from);
    let with_name = |row: SubscriptionRow| {
        let name = sessions.name_of(row.slot);
        (row, name)
    };
    Part { rows: rows.into_iter().map(with_name).collect(), next }
}
