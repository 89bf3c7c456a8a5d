//! Who a connection is, and what it may do. Every protocol asks here.

mod collectors;
mod handover;
mod inboxes;
mod login;
mod review;
mod topics;

use std::sync::Arc;

pub use collectors::Collector;
use collectors::Collectors;
use foldhash::HashMap;
use inboxes::Claims;
pub use inboxes::{inbox_in, inbox_of};
pub use login::Login;
pub use topics::KeyPatterns;
use tracing::warn;

use super::Broker;
use super::connection::Slot;
use super::counters::Counter;
use crate::access::{Hint, LoginRequest, Right, User};
use crate::address::{Address, Filter, quote};
use crate::message::{ConnectionId, Message};

/// How many names an AMQP connection is remembered to have the write right to.
const MAX_WRITABLE: usize = 256;

/// A shard's view of the users.
pub struct Rights {
    users: HashMap<Arc<str>, Arc<User>>,
    administrators: usize,
    /// Stands in for a user of that name until there is an administrator.
    guest: Arc<User>,
    anonymous: Option<Arc<User>>,
    /// Logins for the authenticator.
    login_requests: Vec<(ConnectionId, LoginRequest)>,
    /// As the owner of inboxes.
    pub claims: Claims,
    collectors: Collectors,
}

/// The user may not do that.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text}")]
pub struct Forbidden {
    /// If it is a subscription's.
    pub filter: Option<Filter>,
    /// The group of a subscription that it has ended.
    pub group: Option<Arc<str>>,
    text: String,
}

impl Default for Rights {
    fn default() -> Self {
        let (users, administrators, anonymous, login_requests, claims, collectors) = Default::default();
        let guest = Arc::new(User::administrator(User::GUEST));
        Self { users, administrators, guest, anonymous, login_requests, claims, collectors }
    }
}

impl Rights {
    /// Whether clients can be different users. Until then, inboxes are subjects like any other.
    fn guards_inboxes(&self) -> bool {
        !self.users.is_empty() || self.anonymous.is_some()
    }

    /// Whose rights count for what goes under this name.
    fn holder(&self, name: &str) -> Option<&Arc<User>> {
        let user = match name {
            User::ANONYMOUS => self.anonymous.as_ref(),
            User::ADMINISTRATORS => Some(&self.guest),
            // What guest has made goes on collecting, for a user of that name to take over.
            User::GUEST => self.users.get(name).or(Some(&self.guest)),
            _ => self.users.get(name),
        };
        user.filter(|user| !user.disabled)
    }

    /// `collects` says whether it is for a durable or a binding, which outlasts any claim to an inbox.
    fn check_filter(&self, user: &User, filter: &Filter, collects: bool, effort: &mut usize) -> Result<(), Forbidden> {
        let why = match (inbox_in(filter), inboxes::is_in_inboxes(filter) && self.guards_inboxes()) {
            (Some(_), true) if collects => {
                "only a plain subscription may listen on an inbox; use another subject".into()
            }
            (Some(_), _) => return Ok(()),
            (None, true) => "an inbox is private; name one of your own, as in _INBOX.mine".into(),
            (None, false) if user.read.covers(filter, effort) => return Ok(()),
            (None, false) => format!("it may read {}", user.read.summary_for(pattern_in(filter))),
        };
        Err(Forbidden::filter(user, filter, &why))
    }
}

fn pattern_in(filter: &Filter) -> Option<&[u8]> {
    if let Filter::Subjects(pattern) = filter { Some(pattern.as_str().as_bytes()) } else { None }
}

impl Forbidden {
    #[cold]
    fn new(user: &User, action: &str, what: impl ToString, why: &str) -> Box<Self> {
        let [user, what] = [&*user.name, &what.to_string()].map(|text| quote(text.as_bytes()));
        Box::new(Self { filter: None, group: None, text: format!("user {user} may not {action} {what}; {why}") })
    }

    fn filter(user: &User, filter: &Filter, why: &str) -> Self {
        Self { filter: Some(filter.clone()), ..*Self::new(user, "subscribe to", filter, why) }
    }
}

impl Broker {
    /// Call between [`Broker::admit_message`] and publishing to a subject or a channel.
    #[inline(always)]
    pub fn check_publish(&mut self, slot: Slot, message: Message<'_>) -> Result<(), Box<Forbidden>> {
        let Login { user, hint, .. } = &mut self.connections[slot].login;
        if user.write.allows(message.address(), hint) && message.reply().is_none() && !self.policies.closes_any {
            return Ok(());
        }
        self.check_publish_in_full(slot, message)
    }

    fn check_publish_in_full(&mut self, slot: Slot, message: Message<'_>) -> Result<(), Box<Forbidden>> {
        let (address, choices) = (message.address(), message.choices());
        let Login { user, hint, inboxes, .. } = &mut self.connections[slot].login;
        let was_asked = |address| inboxes.as_ref().is_some_and(|it| it.was_asked(address));
        // The right to answer is no right to have something stored.
        let is_answer = || was_asked(address) && !choices.is_queue() && !choices.is_latest();
        let forbidden = match message.reply() {
            _ if !user.write.allows(address, hint) && !is_answer() => {
                let subject = matches!(address, Address::Subject(_)).then(|| address.as_bytes());
                Forbidden::new(
                    user,
                    "publish to",
                    address,
                    &format!("it may write {}", user.write.summary_for(subject)),
                )
            }
            // Or it could have any inbox written to, by itself or by a responder.
            Some(reply)
                if inbox_of(reply.into()).is_some_and(|word| !inboxes.as_ref().is_some_and(|it| it.owns(word)))
                    && !was_asked(reply.into())
                    && !user.write.allows(reply.into(), &mut Hint::default()) =>
            {
                Forbidden::new(user, "ask for an answer on", reply, "subscribe to that inbox on this connection first")
            }
            _ if self.policies.closes_any => match self.policies.check_open(address) {
                Ok(()) => return Ok(()),
                Err(why) => Forbidden::new(user, "publish to", address, &why),
            },
            _ => return Ok(()),
        };
        self.count(Counter::RefusedForbidden, 1);
        self.log_refusal(slot, &forbidden);
        Err(forbidden)
    }

    /// Call before subscribing. `collects` says whether it is for a durable, or a binding to a bridge.
    pub fn check_read(&mut self, slot: Slot, filter: &Filter, collects: bool) -> Result<(), Forbidden> {
        let mut effort = 0;
        let checked = self.rights.check_filter(self.user(slot), filter, collects, &mut effort);
        self.connections.budget.spend_on_matching(effort);
        checked.inspect_err(|forbidden| self.log_refusal(slot, forbidden))
    }

    /// Call before deleting last values.
    pub fn check_forget(&mut self, slot: Slot, filter: &Filter) -> Result<(), Box<Forbidden>> {
        let (user, mut effort) = (self.user(slot).clone(), 0);
        let is_allowed = user.write.covers(filter, &mut effort);
        self.connections.budget.spend_on_matching(effort);
        let why = || format!("it may write {}", user.write.summary_for(pattern_in(filter)));
        is_allowed.then_some(()).ok_or_else(|| Forbidden::new(&user, "delete the last values of", filter, &why()))
    }

    /// Whether an AMQP connection has a right to an exchange or a queue in its virtual host.
    #[inline]
    pub fn has_right(&mut self, slot: Slot, right: Right, name: &[u8]) -> bool {
        let client = self.connections[slot].amqp();
        if right == Right::Write && client.writable.contains(name) {
            return true;
        }
        let Some(pattern) = client.host.as_ref().map(|(_, patterns)| patterns.of(right)) else { return false };
        let (has_it, effort) = (pattern.matches(name), pattern.cost(name.len()));
        if has_it && right == Right::Write {
            if client.writable.len() == MAX_WRITABLE {
                client.writable.clear();
            }
            client.writable.insert(name.into());
        }
        self.connections.budget.spend_on_matching(effort);
        has_it
    }

    /// Only a connection's first, since a client can cause one with every message.
    #[cold]
    fn log_refusal(&mut self, slot: Slot, forbidden: &Forbidden) {
        let connection = &mut self.connections[slot];
        if !std::mem::replace(&mut connection.login.was_refused, true) {
            warn!(id = %connection.id, "refused: {forbidden}");
        }
    }
}
