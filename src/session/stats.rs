//! Lists a shard's open connections for operators. Formatting them is left to the HTTP API.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::origin::Origin;
use super::sessions::{Sessions, Stage};
use crate::broker::Admin;
use crate::connections::{ConnectionState, Slot, SubscriptionRow};
use crate::context::{PART, Part};

#[derive(Serialize, Deserialize)]
pub struct ConnectionRow {
    pub state: ConnectionState,
    pub name: Option<Arc<str>>,
    pub origin: Origin,
    /// The broker has told it to wait, so its socket is not being read.
    pub is_blocked: bool,
}

impl ConnectionRow {
    pub fn of(sessions: &mut Sessions, slot: Slot) -> Option<Self> {
        let session = sessions.sessions.get(slot.index())?.as_ref().filter(|session| session.stage == Stage::Open)?;
        let (name, state) = (sessions.name_of(slot), Admin(&mut sessions.broker).connection_state(slot));
        Some(Self { state, name, origin: session.origin, is_blocked: session.waiting })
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
pub fn list_subscriptions(sessions: &mut Sessions, from: usize) -> Part<(Option<Arc<str>>, SubscriptionRow)> {
    let Part { rows, next } = sessions.admin().list_subscriptions(from);
    Part { rows: rows.into_iter().map(|row| (sessions.name_of(row.slot), row)).collect(), next }
}
