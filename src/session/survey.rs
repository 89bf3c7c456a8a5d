//! A shard's connections as an operator sees them, open and lately closed.

use std::collections::VecDeque;
use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::Arc;

use super::{Protocol, Sessions, Stage};
use crate::broker::{ConnectionState, PART, Part, Slot, SubscriptionRow};
use crate::message::ConnectionId;
use crate::time::Time;
use crate::transport::Carrier;
use crate::wire::native::CloseReason;

/// How many a shard remembers of those that it has closed, and of those that have left.
const REMEMBERED: usize = 200;

pub struct ConnectionRow {
    pub state: ConnectionState,
    pub name: Option<Arc<str>>,
    pub address: SocketAddr,
    pub protocol: Protocol,
    pub carrier: Carrier,
    pub connected_at: Time,
    /// It is not being read.
    pub is_blocked: bool,
}

pub struct Departure {
    pub id: ConnectionId,
    pub name: Option<Arc<str>>,
    /// Empty if it never logged in.
    pub user: Arc<str>,
    pub address: SocketAddr,
    pub protocol: Protocol,
    pub at: Time,
    /// `None` if the client has left.
    pub reason: Option<CloseReason>,
    pub text: String,
    pub missed: u64,
}

/// The two kinds are apart, so that clients that come and go do not push out what went wrong.
#[derive(Default)]
pub struct Departures([VecDeque<Arc<Departure>>; 2]);

impl Sessions {
    pub fn connection_row(&self, slot: Slot) -> Option<ConnectionRow> {
        let session = self.sessions.get(slot.index())?.as_ref().filter(|session| session.stage == Stage::Open)?;
        Some(ConnectionRow {
            state: self.broker.connection_state(slot),
            name: self.name_of(slot),
            address: session.address,
            protocol: session.protocol,
            carrier: session.carrier,
            connected_at: session.connected_at,
            is_blocked: session.waiting,
        })
    }

    /// With `only_behind`, just those that have something unsent.
    pub fn survey_connections(&self, from: usize, only_behind: bool) -> Part<ConnectionRow> {
        let (mut rows, mut effort) = (Vec::new(), 0);
        for (index, session) in self.sessions.iter().enumerate().skip(from) {
            if effort >= PART {
                return Part { rows, next: Some(index) };
            }
            let slot = Slot(index as u32);
            let is_wanted = session.is_some() && !(only_behind && self.broker.has_sent_all(slot));
            let row = is_wanted.then(|| self.connection_row(slot)).flatten();
            effort += 1 + row.as_ref().map_or(0, |row| row.state.subscriptions / 4);
            rows.extend(row);
        }
        Part { rows, next: None }
    }

    /// Each with its connection's name.
    pub fn survey_subscriptions(&self, from: usize) -> Part<(SubscriptionRow, Option<Arc<str>>)> {
        let Part { rows, next } = self.broker.survey_subscriptions(from);
        Part {
            rows: rows.into_iter().map(|row| (self.name_of(row.slot), row)).map(|(name, row)| (row, name)).collect(),
            next,
        }
    }

    pub fn departures(&self) -> Vec<Arc<Departure>> {
        self.departures.0.iter().flatten().cloned().collect()
    }

    pub(super) fn note_departure(&mut self, slot: Slot, reason: Option<CloseReason>, text: impl Display) {
        let (losses, session) = (self.broker.losses(slot), self.session(slot));
        let (address, protocol) = (session.address, session.protocol);
        let departure = Departure {
            id: self.broker.connection_id(slot),
            name: self.name_of(slot),
            user: self.broker.user(slot).name.clone(),
            address,
            protocol,
            at: self.broker.now(),
            reason,
            text: text.to_string(),
            missed: losses.missed(),
        };
        let list = &mut self.departures.0[usize::from(reason.is_some())];
        list.truncate(REMEMBERED - 1);
        list.push_front(Arc::new(departure));
    }

    fn name_of(&self, slot: Slot) -> Option<Arc<str>> {
        self.sessions[slot.index()].as_ref()?.conversation.peer()?.name.clone()
    }
}
