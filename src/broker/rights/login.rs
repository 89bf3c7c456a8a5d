//! Logging in. A password goes to the authenticator, and its connection waits.

use std::net::IpAddr;
use std::sync::Arc;

use super::inboxes::Inboxes;
use crate::access::{Admission, Hint, LoginError, LoginRequest, Password, Seat, User};
use crate::broker::amqp::HostKey;
use crate::broker::connection::Slot;
use crate::broker::errand::Reply;
use crate::broker::{Broker, Wait};
use crate::message::ConnectionId;

/// Who a connection is. Until it has logged in, it is a user with no name and no rights.
#[derive(Default)]
pub struct Login {
    pub user: Arc<User>,
    pub(super) hint: Hint,
    pub(super) inboxes: Option<Box<Inboxes>>,
    pub(super) was_refused: bool,
    bars_guest: bool,
    _seat: Option<Seat>,
}

impl Broker {
    pub fn user(&self, slot: Slot) -> &Arc<User> {
        &self.connections[slot].login.user
    }

    pub fn find_user(&self, name: &str) -> Option<&Arc<User>> {
        self.rights.users.get(name)
    }

    pub fn has_administrator(&self) -> bool {
        self.rights.administrators > 0
    }

    /// Whether a client must give a password, or may have one to give.
    pub fn wants_password(&self, from: IpAddr) -> bool {
        !self.rights.users.is_empty() || self.without_password(from).is_none()
    }

    fn without_password(&self, from: IpAddr) -> Option<&Arc<User>> {
        let is_guest = !self.has_administrator() && from.to_canonical().is_loopback();
        is_guest.then_some(&self.rights.guest).or(self.rights.anonymous.as_ref())
    }

    /// Who a client is without the authenticator, or else what to ask it. A client that gives no name has an empty one.
    pub fn identify(
        &self,
        from: IpAddr,
        name: &[u8],
        password: &[u8],
    ) -> Result<Result<Arc<User>, LoginRequest>, LoginError> {
        let is_guest = name == User::GUEST.as_bytes();
        match self.without_password(from) {
            user if name.is_empty() && password.is_empty() => return user.cloned().map(Ok).ok_or(LoginError::Missing),
            Some(user) if is_guest && Arc::ptr_eq(user, &self.rights.guest) && [name, &[]].contains(&password) => {
                return Ok(Ok(user.clone()));
            }
            _ => {}
        }
        let name = str::from_utf8(name).ok().filter(|name| name.len() <= User::MAX_NAME_BYTES);
        let (name, password) = name.zip(Password::new(password).ok()).ok_or(LoginError::Wrong)?;
        // Everyone knows the password that a user named guest is likely to have.
        let user = self.find_user(name).filter(|_| !is_guest || from.to_canonical().is_loopback()).cloned();
        Ok(Err(LoginRequest { from, name: name.into(), user, password, takes_seat: true }))
    }

    /// For a connection that a web page may have made, which comes from loopback whoever wrote the page.
    pub fn bar_guest(&mut self, slot: Slot) {
        self.connections[slot].login.bars_guest = true;
    }

    pub fn bars_guest(&self, slot: Slot) -> bool {
        self.connections[slot].login.bars_guest
    }

    /// After [`Wait`], call again with the same.
    pub fn log_in(
        &mut self,
        slot: Slot,
        from: IpAddr,
        name: &[u8],
        password: &[u8],
    ) -> Result<Result<(), LoginError>, Wait> {
        let admission = match self.take_reply(slot)? {
            Some(Ok(Reply::Admission(Err(error)))) => return Ok(Err(error)),
            Some(Ok(Reply::Admission(Ok(admission)))) => Some(admission),
            _ => None,
        };
        let identity = match (self.bars_guest(slot), name, password) {
            (true, [], []) => self.rights.anonymous.clone().map(Ok).ok_or(LoginError::NoGuest),
            (true, ..) if name == User::GUEST.as_bytes() => Err(LoginError::NoGuest),
            _ => self.identify(from, name, password),
        };
        let (user, seat) = match (identity, admission) {
            (Err(error), _) => return Ok(Err(error)),
            (Ok(Ok(user)), _) => (user, None),
            // The user may have changed while the password was being checked.
            (Ok(Err(LoginRequest { user: Some(user), .. })), Some(Admission { hash, seat }))
                if user.password_hash.as_ref() == Some(&hash) && !user.disabled =>
            {
                (user, seat)
            }
            (Ok(Err(request)), _) => {
                self.start_errand(slot);
                self.rights.login_requests.push((self.connections[slot].id, request));
                return Err(self.wait(slot));
            }
        };
        self.connections[slot].login = Login { user, _seat: seat, ..Login::default() };
        Ok(Ok(()))
    }

    /// The logins for the authenticator. Give each answer to [`Broker::on_admission`].
    pub fn take_login_requests(&mut self) -> impl Iterator<Item = (ConnectionId, LoginRequest)> {
        self.rights.login_requests.drain(..)
    }

    pub fn on_admission(&mut self, id: ConnectionId, admission: Result<Admission, LoginError>) {
        if let Some(slot) = self.connections.find(id) {
            self.connections.answer_errand(slot, Ok(Reply::Admission(admission)));
        }
    }

    /// Puts an AMQP connection in a virtual host, if its user may open it.
    pub fn open_host(&mut self, slot: Slot, name: &str) -> Option<(HostKey, Arc<str>)> {
        let ((key, name), patterns) = (self.find_host(name)?, self.user(slot).patterns(name)?.clone());
        let client = self.connections[slot].amqp();
        client.host = Some((name.clone(), patterns));
        client.writable.clear();
        client.key_patterns = Default::default();
        Some((key, name))
    }
}
