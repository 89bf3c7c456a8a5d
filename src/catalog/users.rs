//! The users that a shard knows, and what they may read.

use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashMap;

use crate::access::{LoginError, LoginRequest, Password, User};
use crate::address::{Filter, Subject, quote};
use crate::routing::inbox_in;

pub struct Users {
    by_name: HashMap<Arc<str>, Arc<User>>,
    administrators: usize,
    /// It stands in for a user of that name until there is an administrator.
    guest: Arc<User>,
    anonymous: Option<Arc<User>>,
}

/// Who a client is, as far as that can be said without checking a password.
pub enum Identified {
    User(Arc<User>),
    Unchecked(LoginRequest),
}

/// The user may not do that.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text}")]
pub struct Forbidden {
    /// The filter and the group, if it is a subscription that is forbidden.
    pub filter: Option<Filter>,
    pub group: Option<Arc<str>>,
    text: String,
}

impl Forbidden {
    #[cold]
    pub fn new(user: &User, action: &str, what: impl ToString, why: &str) -> Box<Self> {
        let [user, what] = [&*user.name, &what.to_string()].map(|text| quote(text.as_bytes()));
        Box::new(Self { filter: None, group: None, text: format!("user {user} may not {action} {what}; {why}") })
    }

    pub fn subscription(user: &User, filter: &Filter, why: &str) -> Box<Self> {
        Box::new(Self { filter: Some(filter.clone()), ..*Self::new(user, "subscribe to", filter, why) })
    }
}

impl Default for Users {
    fn default() -> Self {
        let guest = Arc::new(User::administrator(User::GUEST));
        Self { by_name: HashMap::default(), administrators: 0, guest, anonymous: None }
    }
}

fn pattern_in(filter: &Filter) -> Option<&[u8]> {
    if let Filter::Subjects(pattern) = filter { Some(pattern.as_str().as_bytes()) } else { None }
}

impl Users {
    /// Adds or replaces a user or anonymous access, or with `None` removes it.
    pub(super) fn set(&mut self, name: &str, user: Option<Arc<User>>) {
        let count = |user: Option<&Arc<User>>| usize::from(user.is_some_and(|user| user.can_administer()));
        self.administrators += count(user.as_ref());
        let old = match user {
            user if name == User::ANONYMOUS => std::mem::replace(&mut self.anonymous, user),
            Some(user) => self.by_name.insert(user.name.clone(), user),
            None => self.by_name.remove(name),
        };
        self.administrators -= count(old.as_ref());
    }

    pub fn find(&self, name: &str) -> Option<&Arc<User>> {
        self.by_name.get(name)
    }

    pub fn has_administrator(&self) -> bool {
        self.administrators > 0
    }

    pub fn administrators(&self) -> usize {
        self.administrators
    }

    /// Whether clients can be different users. Until then, inboxes are subjects like any other.
    pub fn guards_inboxes(&self) -> bool {
        !self.by_name.is_empty() || self.anonymous.is_some()
    }

    /// Whether a client must give a password, or may have one to give.
    pub fn wants_password(&self, from: IpAddr) -> bool {
        !self.by_name.is_empty() || self.without_password(from).is_none()
    }

    fn without_password(&self, from: IpAddr) -> Option<&Arc<User>> {
        let is_guest = self.administrators == 0 && from.to_canonical().is_loopback();
        is_guest.then_some(&self.guest).or(self.anonymous.as_ref())
    }

    /// A client that gives no name has an empty one.
    pub fn identify(&self, from: IpAddr, name: &[u8], password: &[u8]) -> Result<Identified, LoginError> {
        let is_guest = name == User::GUEST.as_bytes();
        match self.without_password(from) {
            user if name.is_empty() && password.is_empty() => {
                return user.cloned().map(Identified::User).ok_or(LoginError::Missing);
            }
            Some(user) if is_guest && Arc::ptr_eq(user, &self.guest) && [name, &[]].contains(&password) => {
                return Ok(Identified::User(user.clone()));
            }
            _ => {}
        }
        let name = str::from_utf8(name).ok().filter(|name| name.len() <= User::MAX_NAME_BYTES);
        let (name, password) = name.zip(Password::new(password).ok()).ok_or(LoginError::Wrong)?;
        // Everyone knows the password that a user named guest is likely to have.
        let user = self.find(name).filter(|_| !is_guest || from.to_canonical().is_loopback()).cloned();
        Ok(Identified::Unchecked(LoginRequest { from, name: name.into(), user, password, is_connection: true }))
    }

    /// Identifies a client that a web page may have made, which comes from loopback whoever wrote the page.
    pub fn identify_without_guest(&self, from: IpAddr, name: &[u8], password: &[u8]) -> Result<Identified, LoginError> {
        match (name, password) {
            ([], []) => self.anonymous.clone().map(Identified::User).ok_or(LoginError::NoGuest),
            _ if name == User::GUEST.as_bytes() => Err(LoginError::NoGuest),
            _ => self.identify(from, name, password),
        }
    }

    /// Gives a logged-in user as it is now, unless it may no longer be connected.
    pub fn current(&self, old: &Arc<User>) -> Option<&Arc<User>> {
        match &*old.name {
            _ if Arc::ptr_eq(old, &self.guest) => Some(&self.guest).filter(|_| self.administrators == 0),
            User::ANONYMOUS => self.anonymous.as_ref(),
            name => self.find(name).filter(|user| !user.disabled),
        }
    }

    /// Gives the user whose rights count for the durables, bindings and streams of this name, even if disabled.
    pub fn holder(&self, name: &str) -> Option<&Arc<User>> {
        match name {
            User::ANONYMOUS => self.anonymous.as_ref(),
            User::ADMINISTRATORS => Some(&self.guest),
            // What guest has made goes on collecting, for a user of that name to take over.
            User::GUEST => self.find(name).or(Some(&self.guest)),
            _ => self.find(name),
        }
    }

    /// Whether a durable or a binding of this user's may collect what a filter matches.
    pub fn may_collect(&self, name: &str, filter: &Filter) -> bool {
        self.holder(name).is_some_and(|user| !user.disabled && self.check_read(user, filter, true, &mut 0).is_ok())
    }

    /// `collects` says whether the filter is a durable's or a binding's, which outlasts any claim to an inbox.
    pub fn check_read(
        &self,
        user: &User,
        filter: &Filter,
        collects: bool,
        effort: &mut usize,
    ) -> Result<(), Box<Forbidden>> {
        let first_word = pattern_in(filter).and_then(|text| text.strip_prefix(Subject::INBOX.as_bytes()));
        let is_in_inboxes = first_word.is_some_and(|rest| rest.starts_with(b"."));
        let why = match (inbox_in(filter), is_in_inboxes && self.guards_inboxes()) {
            (Some(_), true) if collects => {
                "only a plain subscription may listen on an inbox; use another subject".into()
            }
            (Some(_), _) => return Ok(()),
            (None, true) => "an inbox is private; name one of your own, as in _INBOX.mine".into(),
            (None, false) if user.read.covers(filter, effort) => return Ok(()),
            (None, false) => format!("it may read {}", user.read.summary_for(pattern_in(filter))),
        };
        Err(Forbidden::subscription(user, filter, &why))
    }

    /// Succeeds if the user may delete the last values that a filter matches.
    pub fn check_forget(user: &User, filter: &Filter, effort: &mut usize) -> Result<(), Box<Forbidden>> {
        if user.write.covers(filter, effort) {
            return Ok(());
        }
        let why = format!("it may write {}", user.write.summary_for(pattern_in(filter)));
        Err(Forbidden::new(user, "delete the last values of", filter, &why))
    }
}
